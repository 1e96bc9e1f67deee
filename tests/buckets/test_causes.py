"""Outages, services with their own habits, and errors that name their cause."""

import gzip
import itertools
import json
import time
from email.utils import formatdate

import numpy as np
import psutil
import pytest

import agnoload as ag
from agnoload.files.locations import locate
from agnoload.files.remote import clients
from tests.buckets.server import SECRET
from tests.commands import main
from tests.sources.writers import plain, prefetch


def test_only_a_bucket_that_has_answered_is_waited_for_long(server, documents, monkeypatch, caplog):
    monkeypatch.setattr(clients, "FIRST_SECONDS", 0.1)
    monkeypatch.setattr("agnoload.files.remote.url.PATIENT_SECONDS", 0.5)
    quick = {"retry_config": {"backoff": {"max_backoff": 0.05}}}
    source = ag.open_source("s3://corpus/web", cache_limit=0, storage_options=quick)
    ids, retries = np.arange(0, 40, 2), clients.TRAFFIC.get().retries
    assert source.lengths
    server.fault = lambda method, key: 503
    prefetch(source, ids)
    with pytest.raises(OSError, match="no more retries are made: 503"):
        ag.open_source("s3://corpus/web", storage_options=quick)
    ends, fetched = time.monotonic() + 1.5, clients.TRAFFIC.get().bytes_fetched
    server.fault = lambda method, key: 503 if time.monotonic() < ends else None
    server.served.clear()
    assert plain([source[0]]) == plain(documents[:1])
    assert "Still waiting for s3://corpus/web/tokens." in caplog.text
    assert "(503 Service Unavailable, Planted). It is tried again for up to 60 min" in caplog.text
    assert "s3://corpus answers again" in caplog.text
    while len(server.served) < len(ids) and time.monotonic() < ends + 30:
        time.sleep(0.01)
    assert len(server.served) == len(ids)  # The reads ahead went again, before anyone asked.
    assert plain(source[i] for i in ids[1:]) == plain(documents[2:40:2])
    assert clients.TRAFFIC.get().bytes_fetched - fetched == server.bytes_of()
    assert clients.TRAFFIC.get().retries - retries > len(ids)


@pytest.mark.parametrize("fault", [503, 403])
def test_a_read_ahead_that_failed_does_not_fail_its_read(server, documents, fault):
    options = {"retry_config": {"max_retries": 0}}
    source = ag.open_source("s3://corpus/web", cache_limit=0, storage_options=options)
    assert source.lengths
    server.fault = lambda method, key: fault
    prefetch(source, np.arange(20))
    with pytest.raises(OSError, match=str(fault)):
        source[0]
    server.fault = lambda method, key: None
    assert plain(source[i] for i in range(20)) == plain(documents[:20])


def error(status, code, more=""):
    return status, {}, f"<?xml?>\n<Error><Code>{code}</Code>{more}</Error>".encode()


UNPACKED = (
    200,
    {"Content-Length": None, "ETag": 'W/"a"', "Last-Modified": formatdate(0, usegmt=True)},
    b"a",
)
WEST = "<Region>eu-west-3</Region>"


@pytest.mark.parametrize(
    ("scheme", "fault", "message"),
    [
        ("s3", error(400, "ExpiredToken"), "credentials have expired"),
        ("http", error(403, "AccessDenied", "Request has expired"), "expired.*sign it again"),
        ("s3", error(301, "PermanentRedirect"), "in another region. Set AWS_REGION"),
        ("s3", error(400, "AuthorizationHeaderMalformed", WEST), "in the region eu-west-3"),
        ("s3", error(403, "AccessDenied"), "requester pays, pass .*request_payer"),
        ("gs", error(400, "UserProjectMissing"), "is requester pays.*x-goog-user-project"),
        ("s3", error(403, "RequestTimeTooSkewed"), "clock is wrong"),
        ("az", error(409, "BlobArchived"), "it is archived"),
        ("az", error(409, "PublicAccessNotPermitted"), "409 Conflict, PublicAccessNotPermitted"),
        ("gs", UNPACKED, "gzip transcoding"),
    ],
)
def test_each_cause_is_named_at_once(server, documents, scheme, fault, message):
    url = f"{scheme}://{f'127.0.0.1:{server.port}/' * (scheme == 'http')}corpus/web"
    source = ag.open_source(url, cache_limit=0)
    assert source.lengths
    server.fault = lambda method, key: fault
    for attempt in (lambda: ag.open_source(url), lambda: source[0]):
        server.heard.clear()
        with pytest.raises((OSError, ValueError), match=message):
            attempt()
        assert len(server.heard) <= 4


def test_an_object_with_a_content_encoding_is_asked_for_as_it_is_stored(server, bucket):
    (bucket / "a.jsonl").write_bytes(gzip.compress(b'{"tokens": [1, 2]}\n'))

    def transcode(method, key):
        is_unpacked = (
            key.endswith("a.jsonl") and server.heard[-1][1].get("accept-encoding") != "gzip"
        )
        return UNPACKED if is_unpacked else None

    server.fault = transcode
    assert plain(ag.open_source("gs://corpus/*.jsonl")) == [{"tokens": [1, 2]}]
    assert not any("accept-encoding" in h for target, h in server.heard if "list-type" in target)


def test_an_untrusted_certificate_is_named_with_a_way_out(secure, documents, monkeypatch):
    with pytest.raises(OSError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
        ag.open_source(f"https://127.0.0.1:{secure.port}/corpus/web")
    monkeypatch.setenv("SSL_CERT_FILE", secure.certificate)
    assert len(ag.open_source(f"https://127.0.0.1:{secure.port}/corpus/web")) == len(documents)


def test_a_service_with_no_conditional_put_is_written_to(server, documents):
    def refuse(method, key):
        return error(501, "NotImplemented") if "if-none-match" in server.heard[-1][1] else None

    server.fault = refuse
    assert plain(ag.write_store("s3://corpus/new", documents[:3])) == plain(documents[:3])
    with pytest.raises(FileExistsError):
        locate("s3://corpus/new/manifest.json").upload(b"", replace=False)


def test_a_conditional_put_whose_answer_is_lost_is_not_its_own_rival(server):
    def lose_the_first(*request, answer=server.answer, numbers=itertools.count()):  # noqa: B008
        found = answer(*request)
        return found if next(numbers) else (503, {}, b"")

    server.answer = lose_the_first
    (url := locate("s3://corpus/claim")).upload(b"mine", replace=False)
    with pytest.raises(FileExistsError):
        url.upload(b"mine", replace=False)


def test_a_listing_gives_every_status_and_outlasts_writes_elsewhere(server, bucket):
    (bucket / "data").mkdir()
    for size in range(7):
        (bucket / f"data/{size}").write_bytes(bytes(size))
    server.page_size, root = 3, locate("s3://corpus")
    files = list((root / "data").iterdir())
    (root / "out/a").upload(b"a")
    assert [file.stat().st_size for file in files] == list(range(7))
    assert [each.method for each in server.served] == ["LIST"] * 3 + ["PUT"]
    files[0].unlink()
    assert list((root / "data").iterdir()) == files[1:]


def write_lines(folder, count):
    folder.mkdir(parents=True)
    for number in range(count):
        (folder / f"{number:04}.jsonl").write_text(json.dumps({"tokens": [number]}) + "\n")
    return [{"tokens": [number]} for number in range(count)]


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_keys_that_cannot_be_named_do_not_hide_the_others(server, bucket, scheme, caplog):
    examples = write_lines(bucket / "da ta+", 5)
    server.page_size, server.odd_keys = 2, ["da ta+//a", "da ta+/0002\t.jsonl"]
    assert plain(ag.open_source(f"{scheme}://corpus/da ta+")) == examples
    assert "2 of its keys, such as 'da ta+//'" in caplog.text
    assert all("authorization" in headers for _, headers in server.heard)


@pytest.mark.parametrize("path", ["a%2Fb%2Bc/web", "a/b+c/%77eb", "a//b+c/web"])
def test_a_path_is_sent_as_it_was_given(server, bucket, documents, path):
    ag.write_store(bucket / "a/b+c/web", documents[:2])
    source = ag.open_source(f"http://127.0.0.1:{server.port}/corpus/{path}?key=a%2Fb")
    assert plain(source) == plain(documents[:2])
    targets = {target for target, _ in server.heard if "manifest" in target}
    assert targets == {f"/corpus/{path}/manifest.json?key=a%2Fb"}


def test_a_query_says_which_object_it_is_and_a_signature_does_not(server, bucket):
    examples, url = (
        write_lines(bucket / "data", 2),
        f"http://127.0.0.1:{server.port}/corpus/a.jsonl",
    )

    def answer(method, key, query, headers, body):
        code, extra, content = server.read(method, f"corpus/data/000{query['n']}.jsonl", headers)
        return code, {k: v for k, v in extra.items() if k != "ETag"} | {"ETag": '"same"'}, content

    server.answer, server.honours_conditions = answer, False
    assert [plain(ag.open_source(f"{url}?n={n}"))[0] for n in (0, 1)] == examples
    assert plain(ag.open_source([f"{url}?n=0", f"{url}?n=1"])) == examples
    with pytest.raises(ValueError, match="named twice"):
        ag.open_source([f"{url}?n=0&X-Amz-Signature={n}" for n in (1, 2)])


def test_presigned_urls_do_not_each_keep_a_connection(server, bucket):
    examples, root = (
        write_lines(bucket / "data", 100),
        f"http://127.0.0.1:{server.port}/corpus/data",
    )
    urls = [locate(f"{root}/{n:04}.jsonl?X-Amz-Signature={n}") for n in range(100)]
    assert [json.loads(url.read_bytes()) for url in urls[:70]] == examples[:70]
    fetcher = psutil.Process(clients._FETCHER.get()._process.pid)
    before = fetcher.num_fds()
    assert [json.loads(url.read_bytes()) for url in urls[70:]] == examples[70:]
    assert fetcher.num_fds() < before + 5


def test_a_gzip_file_is_fetched_once(server, bucket):
    random = np.random.default_rng(0)
    lines = (json.dumps({"tokens": [n], "text": random.bytes(10_000).hex()}) for n in range(380))
    size = (bucket / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    assert len(ag.open_source("s3://corpus/a.jsonl.gz", features=["tokens"])) == 380
    assert 4e6 < size == server.bytes_of()
    assert len(server.served) <= 8


def test_every_command_takes_storage_options_and_advises_them(server, bucket, capsys):
    (bucket / "a.txt").write_text("Hello\n")
    plan = "s3://corpus/a.plan"
    ag.pack({"tokens": [5]}, max_tokens=8, row_length=8).save(plan)
    server.fault = lambda method, key: 403 if "authorization" in server.heard[-1][1] else None
    for command in [
        ["prepare", "s3://corpus/a.txt", "-o", "s3://corpus/a", "--tokenizer", "bytes"],
        ["plan", "s3://corpus/a", "--max-tokens", "8"],
        ["show", "s3://corpus/a", "--plan", plan],
        ["verify", "s3://corpus/a", plan],
    ]:
        assert main(command) == 1
        assert "pass --storage-option anon=true" in "".join(capsys.readouterr())
        options = ["--storage-option=anon=true", "--storage-option=retry_config.retry_timeout=9"]
        assert main([*command, *options]) == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", "a", "--wrong", "URL"],
        ["show", "a", "--seed", "URL"],
        ["show", "a", "--plan", "URL", "--plan", "b"],
        ["prepare", "a", "-o", "b", "--tokenizer", "bytes", "--beam", "URL"],
        ["verify", "a", "--storage-options", f"secret={SECRET}"],
        ["URL"],
    ],
)
def test_a_mistyped_command_prints_no_password(server, arguments, capsys):
    place = f"127.0.0.1:{server.port}/web"
    assert main(
        [each.replace("URL", f"https://me:{SECRET}@{place}?s={SECRET}") for each in arguments]
    )
    said = capsys.readouterr().err
    assert SECRET not in said and (f"https://{place}" in said or "secret=***" in said)

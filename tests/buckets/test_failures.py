"""What clouds do to a run, and what the user is told."""

import gzip
import importlib.util
import itertools
import json
import os
import pickle
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import pytest

import agnoload as ag
from agnoload.files.remote import clients, copies
from tests.buckets.server import SECRET
from tests.commands import main
from tests.sources.writers import plain, read_columns

SOON = timedelta(milliseconds=5)
QUICK = {
    "client_options": {"read_timeout": "1s"},
    "retry_config": {"max_retries": 4, "backoff": {"init_backoff": SOON, "max_backoff": 2 * SOON}},
}
LIMITS = pytest.mark.parametrize("limit", [0, None])


@pytest.mark.parametrize(("scheme", "limit"), [("s3", 0), ("gs", None)])
@pytest.mark.parametrize("fault", [429, 500, 503, "cut", "drop", "stall", "hang"])
def test_a_passing_fault_changes_nothing(server, documents, scheme, limit, fault):
    source = ag.open_source(f"{scheme}://corpus/web", cache_limit=limit, storage_options=QUICK)
    faults = iter([fault] * (1 if fault in ("stall", "hang") else 2))
    server.fault = lambda method, key: next(faults, None) if "values" in key else None
    assert plain(source) == plain(documents)
    assert next(faults, None) is None


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_listing_that_breaks_off_is_tried_again(server, documents, scheme):
    faults = iter(["cut", "hang" if scheme == "s3" else "cut"])
    server.fault = lambda method, key: next(faults, None) if key == "corpus" else None
    assert len(ag.open_source(f"{scheme}://corpus/web", storage_options=QUICK)) == len(documents)
    assert next(faults, None) is None
    tries = itertools.count(1)
    server.fault = lambda method, key: "cut" if key == "corpus" and next(tries) else None
    with pytest.raises(OSError, match=f"Cannot list {scheme}://corpus/web, and no more retries"):
        ag.open_source(f"{scheme}://corpus/web", storage_options=QUICK)
    assert next(tries) == 6


def leave_out_headers(server, *names):
    def answer(*request, whole=server.answer):
        code, headers, body = whole(*request)
        return code, {name: headers[name] for name in headers if name not in names}, body

    server.answer = answer


def test_a_cut_body_is_tried_again_without_an_etag(server, documents, caplog):
    leave_out_headers(server, "ETag")
    source = ag.open_source(f"http://127.0.0.1:{server.port}/corpus/web", cache_limit=0)
    faults = iter(["cut"])
    server.fault = lambda method, key: next(faults, None) if "values" in key else None
    assert plain([source[7]]) == plain([documents[7]])
    assert next(faults, None) is None
    assert not caplog.text


def test_the_cache_is_not_reused_where_versions_cannot_be_told_apart(
    server, bucket, documents, caplog
):
    leave_out_headers(server, "ETag", "Last-Modified")
    source = ag.open_source(f"http://127.0.0.1:{server.port}/corpus/web")
    assert plain([source[7]]) == plain([documents[7]])
    assert caplog.text.count("neither an ETag nor a date") == 1
    assert plain([pickle.loads(pickle.dumps(source))[8]]) == plain([documents[8]])
    for token in (5, 6):
        np.save(bucket / "rows.npy", np.full((3, 4), token, np.uint16))
        source = ag.open_source(f"http://127.0.0.1:{server.port}/corpus/rows.npy")
        assert source[0]["tokens"].tolist() == [token] * 4


@pytest.mark.parametrize("code", [403, 405])
def test_a_url_that_is_good_for_get_alone_opens(server, bucket, code):
    np.save(bucket / "rows.npy", np.arange(6).reshape(2, 3))
    server.fault = lambda method, key: None if (method, key) == ("GET", "corpus/rows.npy") else code
    source = ag.open_source(f"http://127.0.0.1:{server.port}/corpus/rows.npy?X-Amz-Signature=1")
    assert source[1]["tokens"].tolist() == [3, 4, 5]


def test_a_url_in_a_path_object_shows_no_credential(server):
    with pytest.raises(ValueError, match=r"^http:/127.0.0.1:\d+/web looks like a URL"):
        ag.open_source(Path(f"http://me:{SECRET}@127.0.0.1:{server.port}/web?key={SECRET}"))


def test_leave_to_list_one_folder_is_enough(server, documents):
    server.fault = lambda method, key: 403 if (method, key) == ("HEAD", "corpus/web") else None
    assert len(ag.open_source("s3://corpus/web")) == len(documents)


@LIMITS
@pytest.mark.parametrize("fault", [503, "drop"])
def test_retries_end_in_an_error_that_names_the_object(server, documents, limit, fault):
    source = ag.open_source("s3://corpus/web", cache_limit=limit, storage_options=QUICK)
    tries = itertools.count(1)
    server.fault = lambda method, key: fault if "values" in key and next(tries) else None
    with pytest.raises(
        OSError, match=r"Cannot read s3://corpus/web/tokens.values.*no more retries"
    ):
        source[7]
    assert next(tries) == 6
    server.fault = lambda method, key: None
    assert plain([source[7]]) == plain([documents[7]])


@LIMITS
@pytest.mark.parametrize("honours_conditions", [True, False])
@pytest.mark.parametrize("size", [None, 200])
def test_a_replaced_object_is_never_mixed_in(
    server, bucket, documents, limit, honours_conditions, size
):
    source = ag.open_source("s3://corpus/web", cache_limit=limit)
    pickled, server.honours_conditions = pickle.dumps(source), honours_conditions
    (values,) = bucket.glob("web/*.values.*")
    values.write_bytes(values.read_bytes()[::-1][:size])
    with pytest.raises(ValueError, match=f"{values.name} has changed since it was opened"):
        source[300]
    with pytest.raises(ValueError, match=r"was replaced|bytes instead of"):
        pickle.loads(pickled)


def test_a_store_that_is_written_over_says_so(documents):
    source = ag.open_source("s3://corpus/web", cache_limit=0)
    ag.write_store("s3://corpus/web", [{"tokens": [1]}], overwrite=True)
    with pytest.raises(ValueError, match="s3://corpus/web was replaced by another"):
        source[3]


def test_what_is_missing_is_named(bucket, documents):
    with pytest.raises(FileNotFoundError, match="s3://corpus/wbe"):
        ag.open_source("s3://corpus/wbe")
    with pytest.raises(FileNotFoundError, match=r"no bucket.*gs://corpse"):
        ag.open_source("gs://corpse/web")
    (values,) = bucket.glob("web/*.values.*")
    values.unlink()
    with pytest.raises(ValueError, match=f"s3://corpus/web is damaged: {values.name} is missing"):
        ag.open_source("s3://corpus/web")


@pytest.mark.parametrize("code", [400, 401, 403, 503])
@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_no_credential_reaches_a_message(server, documents, scheme, code, caplog):
    signed = f"http://me:{SECRET}@127.0.0.1:{server.port}/corpus/web?signature=signed-4f9a"
    source = ag.open_source(
        signed if scheme == "http" else f"{scheme}://corpus/web",
        cache_limit=0,
        storage_options=QUICK,
    )
    server.fault = lambda method, key: code
    refused = code in (401, 403)
    message = "Access to .*corpus/web.* was refused" if refused else f"Cannot read .*{code}"
    with pytest.raises(PermissionError if refused else OSError, match=message) as caught:
        source[0]
    shown = "".join(traceback.format_exception(caught.value)) + repr(source) + caplog.text
    assert "4f9a" not in shown


def test_no_credential_reaches_a_state_or_the_cache(server, documents, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    options = {"endpoint": f"http://127.0.0.1:{server.port}", "key": "id-4f9a", "secret": SECRET}
    signed = f"http://127.0.0.1:{server.port}/corpus/web?signature={SECRET}"
    for url in ("s3://corpus/web", signed):
        source = ag.open_source(url, storage_options={"s3": options})
        batches = ag.Batches(source, ag.pack(source.lengths, max_tokens=512, row_length=512))
        assert batches[0]["tokens"].any()
        assert "4f9a" not in repr(batches.state(1)) + repr(batches)
    for file in (tmp_path / "cache").rglob("*"):
        assert b"4f9a" not in os.fsencode(file.name) + (
            file.read_bytes() if file.is_file() else b""
        )


@pytest.mark.parametrize(("scheme", "given"), [("s3a", "s3"), ("s3", "s3a"), ("gs", "gcs")])
def test_options_hold_for_each_name_of_their_cloud(documents, scheme, given):
    with pytest.raises(ValueError, match="regoin"):
        ag.open_source(f"{scheme}://corpus/web", storage_options={given: {"regoin": "x"}})
    assert len(ag.open_source("az://corpus/web", storage_options={given: {"regoin": "x"}})) == 400


def test_compressed_files_past_the_limit_go_into_a_store_as_the_error_says(bucket, tmp_path):
    examples = [{"tokens": [number] * 1000} for number in range(6)]
    urls = [f"s3://corpus/{number}.jsonl.gz" for number in range(6)]
    for number, example in enumerate(examples):
        (bucket / f"{number}.jsonl.gz").write_bytes(gzip.compress(json.dumps(example).encode()))
    with pytest.raises(ValueError, match="needs room for one file at a time"):
        ag.open_source(urls, cache_limit=7000)
    assert main(["cache", "--clear"]) == 0
    chained = (example for url in urls for example in ag.open_source(url, cache_limit=7000))
    assert plain(ag.write_store(tmp_path / "store", chained)) == plain(examples)
    assert sum(size for _, size in copies.copies_in(tmp_path / "cache")) <= 7000


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setattr(clients, "_FETCHER", clients.PerProcess(clients._Fetcher))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"'obstore' is not installed.*agnoload\[cloud\]"):
        ag.open_source("s3://corpus/web")


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://corpus/web", {"storage_options": {"regoin": "x"}}, "regoin"),
        ("s3://corpus/web", {"storage_options": SECRET}, "is a str, and should be a dict"),
        ("s3://corpus/web", {"cache_limit": "20GB"}, "not a number of bytes"),
        ("s3://corpus/web", {"cache_limit": -1}, "not a number of bytes"),
        ("s3:///web", {}, "names no bucket"),
        ("s3:/corpus/web", {}, "lost a slash"),
        ("s4://corpus/web", {}, "needs a package for its scheme"),
    ],
)
def test_bad_input_is_explained(documents, url, options, message):
    with pytest.raises((ValueError, ImportError), match=message):
        ag.open_source(url, **options)


def test_a_fetcher_that_is_killed_is_an_error_once_and_is_started_again(server, documents):
    source = ag.open_source("s3://corpus/web", cache_limit=0)
    assert source.lengths
    fetcher = psutil.Process(clients._FETCHER.get()._process.pid)
    fetcher.terminate()  # As a scheduler does to a whole job, ahead of its end.
    assert plain([source[2]]) == plain([documents[2]])
    server.fault = lambda method, key: fetcher.kill() or "drop"
    with pytest.raises(OSError, match="the process that fetches data ended"):
        read_columns(source, np.array([1]), ["tokens"])
    server.fault = lambda method, key: None
    assert plain([source[1]]) == plain([documents[1]])

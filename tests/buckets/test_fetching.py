"""No byte is fetched twice: by exact ranges, or in blocks that a host's processes share."""

import gc
import itertools
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnoload as ag
from agnoload.core.source import Span
from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.files.remote import copies, hints
from agnoload.files.remote.url import RemoteObject, Status, merge, seekable_file
from agnoload.sources import cache
from tests.commands import main
from tests.sources.writers import plain, prefetch, write_indexed


def test_hosts_fetch_their_own_rows_once_in_one_request_each(server, documents):
    source = ag.open_source("s3://corpus/web", cache_limit=0)
    plan = ag.chunk(source.lengths, max_tokens=8 * 512, row_length=512, row_multiple=4)
    hosts = [ag.Batches(source, plan, shard=(index, 4)) for index in range(4)]
    server.served.clear()
    rows = [row for batches in hosts for batch in batches for row in batch["tokens"] if row.any()]
    assert server.bytes_of("values") == 2 * sum(len(example["tokens"]) for example in documents)
    assert len(server.served) <= len(rows) + 1


def test_a_piece_of_a_long_document_is_fetched_alone(server, bucket):
    ag.write_store(bucket / "book", [{"tokens": np.arange(50_000)}])
    source = ag.open_source("s3://corpus/book", cache_limit=0)
    spans = {"tokens": Span(np.array([700]), np.array([3]))}
    assert source.read(np.array([0]), spans)["tokens"].flatten().tolist() == [700, 701, 702]
    assert server.bytes_of("values") == 2 * 3


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), max_size=12))
def test_merged_ranges_hold_just_the_bytes_asked_for(pairs):
    spans = [(begin, begin + size) for begin, size in pairs]
    merged, numbers = merge(spans)
    assert [n for span in merged for n in range(*span)] == sorted(
        {n for span in spans for n in range(*span)}
    )
    assert all(a[1] < b[0] for a, b in itertools.pairwise(merged))
    for (begin, end), number in zip(spans, numbers, strict=True):
        assert merged[number][0] <= begin < end <= merged[number][1]


def test_hints_are_held_in_bounded_memory(server, documents, monkeypatch):
    monkeypatch.setattr(hints, "MAX_HELD_BYTES", 20_000)
    hints.HINTS.forget()
    source, ids = ag.open_source("s3://corpus/web", cache_limit=0), np.arange(0, 400, 2)
    prefetch(source, ids)
    assert plain([source[1]]) == plain([documents[1]])
    assert server.bytes_of("values") < 20_000
    assert plain(source[i] for i in ids) == plain(documents[::2])
    assert server.bytes_of("values") == 2 * source.lengths["tokens"][[1, *ids]].sum()


def test_hints_that_were_passed_over_make_way(server, documents, monkeypatch):
    monkeypatch.setattr(hints, "MAX_HELD_BYTES", 20_000)
    hints.HINTS.forget()
    source = ag.open_source("s3://corpus/web", cache_limit=0)
    prefetch(source, np.array([399]))
    prefetch(source, np.arange(100))
    prefetch(source, np.array([399]))
    source[399], source[399]
    server.served.clear()
    prefetch(source, np.arange(200, 210))
    assert plain(source[i] for i in range(200, 210)) == plain(documents[200:210])
    start = 128 + 2 * source.lengths["tokens"][:200].sum()
    assert len([got for got in server.gets("values") if got.begin >= start]) == 1


@given(st.lists(st.tuples(st.integers(0, 3 * 2**20), st.integers(0, 2**21)), max_size=5))
def test_a_remote_file_seeks_and_reads_as_a_local_one(moves):
    def start(spans):
        return [lambda span=span: memoryview(CONTENT)[slice(*span)] for span in spans]

    file = seekable_file(len(CONTENT), start)
    for offset, size in moves:
        file.seek(offset)
        assert file.read(size) + file.read(5) == CONTENT[offset : offset + size + 5]


CONTENT = np.random.default_rng(0).bytes(3 * 2**20 - 7)
READ_ALL = """if True:
    import sys, numpy as np, agnoload as ag
    from agnoload.files.remote import copies
    copies.BLOCK_BYTES = 16384
    source = ag.open_source("s3://corpus/web")
    print("ready", flush=True), input()
    print(sum(int(source[i]["tokens"].sum()) for i in np.random.permutation(len(source))))
"""


def test_processes_share_each_block_and_the_next_run_fetches_none(server, bucket, documents):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    total = sum(int(example["tokens"].sum()) for example in documents)
    for count in (3, 1):
        ranks = [subprocess.Popen([sys.executable, "-c", READ_ALL], **pipes) for _ in range(count)]
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * count
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        assert [rank.communicate(timeout=120)[0] for rank in ranks] == [f"{total}\n"] * count
        assert {got.begin % 16384 for got in server.gets("values")} == {0}
        for role in ("values", "lengths"):
            (file,) = bucket.glob(f"web/*.{role}.*")
            assert server.bytes_of(role) == file.stat().st_size


def write_corpora(bucket, names):
    for number, name in enumerate(names):
        write_indexed(bucket / name, [np.full(50_000, number + 1, np.uint16)])


def cached_names(folder):
    addresses = [(path / copies.ADDRESS).read_text() for path, _ in copies.copies_in(folder)]
    return sorted(address[-5] for address in addresses if address.endswith(".bin"))


def test_the_cache_keeps_to_its_limit_and_spares_what_is_in_use(bucket, tmp_path):
    def read(name):
        source = ag.open_source(f"s3://corpus/{name}", cache_limit=250_000)
        assert set(source[0]["tokens"].tolist()) == {"abcd".index(name) + 1}
        return source

    write_corpora(bucket, "abcd")
    folder = tmp_path / "cache"
    (folder / "_remote/mine").mkdir(parents=True)
    (folder / "_remote/mine/data").write_bytes(bytes(300_000))
    held = [read("a")]
    for name, expected in [("b", "ab"), ("c", "ac")]:
        read(name)
        gc.collect()
        assert cached_names(folder) == list(expected)
    held += [read("c"), read("d")]
    assert cached_names(folder) == ["a", "c"]
    assert (folder / "_remote/mine/data").exists()


def test_a_cache_that_fails_costs_only_speed(documents, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(copies, "BLOCK_BYTES", 16384)
    source = ag.open_source("s3://corpus/web")
    source[0]
    (tmp_path / "cache").rename(tmp_path / "gone")
    assert plain(source) == plain(documents)
    (tmp_path / "file").touch()
    assert plain(ag.open_source("s3://corpus/web", cache_dir=tmp_path / "file")) == plain(documents)
    assert caplog.text.count("Cannot keep remote data") == 2


def test_the_cache_command_shows_and_clears_only_its_own(bucket, tmp_path, capsys):
    write_corpora(bucket, "ab")
    folder = tmp_path / "cache"
    held = ag.open_source("s3://corpus/a")
    held[0], ag.open_source("s3://corpus/b")[0]
    assert ag.open_source([{"x": [1]}], cache_key="mine").lengths
    gc.collect()
    (folder / "_notes.txt").write_text("mine")
    assert main(["cache"]) == 0
    shown = capsys.readouterr().out
    assert "4 files  s3://corpus (in use)" in shown
    assert "1 file  measured lengths" in shown
    assert main(["cache", "--clear"]) == 0
    assert cached_names(folder) == ["a"]
    del held
    gc.collect()
    assert main(["cache", "--clear", "--cache-dir", folder.as_uri()]) == 0
    assert capsys.readouterr().out.endswith("is empty.\n")
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["_notes.txt"]


def shared_entry(tmp_path, host):
    folder = locate("s3://corpus/scans", Access(tmp_path / host))
    return cache.entry(folder, "lengths", "test")


def test_of_many_hosts_one_scans_for_all(server, bucket, tmp_path):
    scans = []

    def scan():
        scans.append(1)
        return {"x": np.arange(5)}

    def host(name):
        return cache.cached_arrays(shared_entry(tmp_path, name), scan)["x"].tolist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(host, "abcdef")) == [[0, 1, 2, 3, 4]] * 6
    (shared,) = (bucket / "scans").iterdir()
    assert len(scans) == 1
    shared.write_bytes(shared.read_bytes()[:-1] + b"\1")
    assert host("g") == host("h") == [0, 1, 2, 3, 4]
    assert len(scans) == 2


def test_a_scan_whose_host_died_or_may_not_write_is_made_anyway(
    server, bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "SILENT_SECONDS", 0.3)
    entry = shared_entry(tmp_path, "a")
    server.fault = lambda method, key: 403 if method == "PUT" else None
    assert cache.cached_arrays(entry, lambda: {"x": np.arange(2)})["x"].tolist() == [0, 1]
    server.fault = lambda method, key: None
    entry.with_name(f"{entry.name}.0.lock").upload(b"dead")
    assert len(cache.cached_arrays(shared_entry(tmp_path, "b"), lambda: {"x": np.arange(2)})) == 1
    assert entry.name in os.listdir(bucket / "scans")


@pytest.mark.filterwarnings("ignore")
def test_a_host_with_an_empty_disk_takes_the_scan_from_the_bucket(
    server, bucket, tmp_path, monkeypatch
):
    from tests.sources.writers import write_tfrecord

    path = write_tfrecord(bucket / "data", [{"x": np.arange(n % 200)} for n in range(3000)])
    for host, most in [("a", 2.2), ("b", 0.1)]:
        monkeypatch.setenv("AGNOLOAD_CACHE", str(tmp_path / host))
        server.served.clear()
        source = ag.open_source("gs://corpus/data", cache_dir="gs://corpus/scans", cache_limit=0)
        assert source.lengths["x"].tolist() == [n % 200 for n in range(3000)]
        assert server.bytes_of("data") < most * path.stat().st_size
        assert len(server.gets("data")) < 200


def test_converted_copies_count_towards_the_limit(server, tmp_path):
    def convert(name):
        url = locate(f"s3://corpus/{name}.bin", Access(cache_limit=250))
        with copies.converted_copy(url, name * 32) as path:
            path.write_bytes(bytes(100))
        return url

    held = convert("a")
    for name in "bc":
        convert(name)
    assert cached_names(tmp_path / "cache") == ["a", "c"]
    assert held.access.in_use


def test_a_converted_copy_is_not_evicted_before_its_first_use(server, tmp_path):
    a, b = (locate(f"s3://corpus/{name}.bin", Access(cache_limit=150)) for name in "ab")
    with copies.converted_copy(a, "a" * 32) as first:
        first.write_bytes(bytes(100))
        with copies.converted_copy(b, "b" * 32) as second:
            second.write_bytes(bytes(100))
    assert cached_names(tmp_path / "cache") == ["a", "b"]


@pytest.mark.parametrize("are_held", [False, True])
def test_the_cache_is_not_listed_for_each_of_many_shards(server, tmp_path, monkeypatch, are_held):
    listings, copies_in = [], copies.copies_in
    monkeypatch.setattr(copies, "copies_in", lambda folder: listings.append(1) or copies_in(folder))
    monkeypatch.setattr(copies, "_FULL_SECONDS", 3600)
    folder, opened = locate("s3://corpus", Access(cache_limit=3200)), []
    for number in range(420):
        remote = RemoteObject(folder / str(number), Status(10, "1"))
        if copy := copies.open_copy(remote, is_limited=True):
            opened.append(are_held and copy)
        if number % 7 == 0:
            assert sum(size for _, size in copies_in(tmp_path / "cache")) <= 3200
    assert len(opened) == (320 if are_held else 420)
    assert len(listings) < 25


def test_the_cache_command_counts_what_a_killed_upload_left(server, tmp_path, capsys):
    left = tmp_path / f"cache/.unfinished-{socket.gethostname()[:100]}@abc"
    left.mkdir(parents=True)
    (left / "values").write_bytes(b"1" * 2048)
    assert main(["cache"]) == 0
    assert "2.00 KiB       1 file  unfinished writes" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert capsys.readouterr().out.startswith("Removed 2.00 KiB.")
    assert not left.exists()

"""Many files: several processes that write one store, samples, workers, and stores of any size."""

import gzip
import json
import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import agnoload as ag
from agnoload.preparing import Corpus, cores, ledger, prepare, running
from agnoload.preparing.units import Writer
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.commands import main
from tests.preparing.texts import command, contents, decoded, watch_tokeniser, write, write_lines

TEXTS = [[f"file {n} line {k}" for k in range(20 - n)] for n in range(12)]
EXAMPLES = [(text,) for texts in TEXTS for text in texts]
# The process tells the test once it has finished two files, and waits there to be killed.
PAUSE = """
import itertools, time
from agnoload.preparing import ledger, units
ledger.BEAT_SECONDS, turns = 0.05, itertools.count()
def write(*arguments, real=units.Writer.write):
    if next(turns) >= 2:
        print("paused", flush=True)
        time.sleep(600)
    return real(*arguments)
units.Writer.write = write
"""


def save(folder):
    for n, texts in enumerate(TEXTS):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        write(folder / f"{n:02}.jsonl.gz", gzip.compress(lines.encode()))
    return folder


@pytest.fixture
def files(tmp_path):
    return save(tmp_path / "in")


@pytest.fixture
def written(monkeypatch):
    """The names of the files that this process writes as shards."""
    names, real = [], Writer.write

    def note(writer, unit, encode):
        names.extend(file.found.path.name for file in unit.files)
        return real(writer, unit, encode)

    monkeypatch.setattr(Writer, "write", note)
    return names


def together(count, files, output, **options):
    """Each call's outcome. Threads stand for processes here, as they share only the folder."""
    options = {"tokenizer": "bytes", "progress": False, **options}
    with ThreadPoolExecutor(count) as pool:
        return [
            pool.submit(prepare, files, output, shard=(i, count), **options) for i in range(count)
        ]


@pytest.mark.parametrize("count", [2, 5, 13])
def test_each_process_gets_the_store_that_one_writes(tmp_path, files, written, count):
    stores = [call.result() for call in together(count, files, tmp_path / "store")]
    assert sorted(written) == sorted(os.listdir(files))
    alone = prepare(files, tmp_path / "alone", tokenizer="bytes", shard=(0, 1))
    assert contents(tmp_path / "store") == contents(alone.path)
    assert [decoded(store) for store in stores] == [EXAMPLES] * count
    assert prepare(files, tmp_path / "plain", tokenizer="bytes").identity == alone.identity


def test_shards_go_to_the_bucket_one_by_one(server, bucket, tmp_path):  # noqa: F811
    save(bucket / "in")
    on_disk = []
    server.fault = lambda method, key: on_disk.append(
        sum(".values." in name for *_, names in os.walk(tmp_path / "cache") for name in names)
    )
    for call in together(2, "s3://corpus/in", "s3://corpus/out", eos=True):
        assert [example["tokens"].tolist() for example in call.result()] == [
            [*text.encode(), 257] for (text,) in EXAMPLES
        ]
    assert 0 < max(on_disk) <= 2 * 4 * 2  # Two processes, four shards each, and their checksums.
    assert len([path for path in (bucket / "out").rglob("*") if path.is_file()]) == 12 * 4 + 3

    server.served.clear()
    prepare("s3://corpus/in", "s3://corpus/out", tokenizer="bytes", eos=True, shard=(7, 64))
    assert {got.method for got in server.served} <= {"GET", "HEAD", "LIST"}
    assert {got.key for got in server.gets("in/")} == {"corpus/in/00.jsonl.gz"}

    server.served.clear()
    source = ag.open_source("s3://corpus/out", concatenate=True)
    assert len(source) == 12 and not [got for got in server.served if ".npy" in got.key]


def test_a_dead_process_s_files_are_taken_over(tmp_path, files, written, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "agnoload")
    monkeypatch.setattr(ledger, "BEAT_SECONDS", 0.05)
    job = [files, "-o", tmp_path / "store", "--tokenizer=bytes", "--shard=0/2"]
    with command(*job, setup=PAUSE) as process:
        try:
            assert process.stdout.readline() == "paused\n"
            monkeypatch.setattr(ledger, "MISSED_BEATS", 10_000)
            with pytest.raises(FileExistsError, match=r"Another process .* other options"):
                prepare(files, tmp_path / "store", tokenizer="bytes", eos=True, shard=(1, 2))
        finally:
            process.send_signal(signal.SIGKILL)
    monkeypatch.setattr(ledger, "MISSED_BEATS", 10), written.clear()
    store = prepare(files, tmp_path / "store", tokenizer="bytes", shard=(1, 2))
    assert decoded(store) == EXAMPLES and len(written) == 10
    assert "No word from process 0 of 2" in caplog.text
    assert len(os.listdir(store.path)) == 12 * 4 + 3


def test_a_process_looks_again_after_an_outage(tmp_path, files, monkeypatch):
    """Its first look at the notes takes an hour. The other process then does its share."""
    delay, turns, look, collect = [0], [], ledger.Ledger.look, cores.Cores.collect

    def slow_look(self):
        delay[0] = 3600
        return look(self)

    def wait(self, seconds):
        if not self.running:
            turns.append(seconds)
            assert len(turns) < 400, "It never looked again."
            if len(turns) == 1:
                prepare(files, tmp_path / "store", tokenizer="bytes", shard=(0, 1))
        return collect(self, seconds)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + delay[0])
    monkeypatch.setattr(running, "time", clock)
    monkeypatch.setattr(ledger.Ledger, "look", slow_look)
    monkeypatch.setattr(cores.Cores, "collect", wait)
    assert decoded(prepare(files, tmp_path / "store", tokenizer="bytes", shard=(1, 2))) == EXAMPLES


def test_a_bad_record_is_every_process_s_error_and_costs_only_its_file(tmp_path, files, written):
    sound = (files / "05.jsonl.gz").read_bytes()
    write(files / "05.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"text": 7}\n'))
    for call in together(3, files, tmp_path / "store"):
        with pytest.raises(ValueError, match=r"05\.jsonl\.gz, line 2: 'text' is 7"):
            call.result()
    write(files / "05.jsonl.gz", sound), written.clear()
    assert decoded(prepare(files, tmp_path / "store", tokenizer="bytes")) == EXAMPLES
    assert written == ["05.jsonl.gz"]


@pytest.mark.parametrize("change", ["text", "tokeniser", "eos", "field", "encoding", "template"])
def test_shards_of_another_job_are_never_used(tmp_path, byte_level, change):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é"}]
    record = json.dumps({"a": "café", "b": "tea", "turns": turns}, ensure_ascii=False) + "\n"
    paths = [write(tmp_path / "in/0.jsonl", record), write(tmp_path / "in/1.jsonl", record + "{")]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    reading, job = {"text": "a"}, {"tokenizer": "bytes"}
    if change == "template":
        reading = {"chat": "turns", "chat_template": write(tmp_path / "t.jinja", template)}
        job = {"tokenizer": byte_level}
    with pytest.raises(ValueError, match="line 2"):
        prepare(Corpus(paths, **reading), tmp_path / "store", **job)
    assert list((tmp_path / "store").glob("*.values.*"))
    write(paths[1], record), write(tmp_path / "t.jinja", template.replace(": ", "> "))
    if change == "text":  # Neither its size nor its time of modification tells.
        status = paths[0].stat()
        os.utime(write(paths[0], record.replace("caf", "dec")), ns=(0, status.st_mtime_ns))
    reading |= {"field": {"text": "b"}, "encoding": {"encoding": "cp1252"}}.get(change, {})
    job |= {"tokeniser": {"tokenizer": byte_level}, "eos": {"eos": True}}.get(change, {})
    stores = [prepare(Corpus(paths, **reading), tmp_path / n, **job) for n in ("store", "fresh")]
    assert contents(stores[0].path) == contents(stores[1].path)


def test_a_finished_store_is_opened_only_by_its_own_job(tmp_path, files, written):
    job = {"tokenizer": "bytes", "shard": (0, 1)}
    prepare(files, tmp_path / "store", **job), written.clear()
    assert decoded(prepare(files, tmp_path / "store", overwrite=True, **job)) == EXAMPLES
    assert not written
    for other in ({"eos": True}, {"stop_after": 9}):
        with pytest.raises(FileExistsError, match="made from other files, with other options"):
            prepare(files, tmp_path / "store", **job, **other)
    (files / "00.jsonl.gz").unlink()
    for call in together(2, files, tmp_path / "store", overwrite=True):
        assert decoded(call.result()) == EXAMPLES[20:]
    assert len(os.listdir(tmp_path / "store")) == 11 * 4 + 3


def test_a_shard_that_is_lost_before_the_end_is_written_again(tmp_path, files, written):
    write(files / "12.jsonl", "{")
    with pytest.raises(ValueError, match="line 1"):
        prepare(files, files / "store", tokenizer="bytes")
    one, other, *_ = (files / "store").glob("*.values.*")
    one.unlink(), other.write_bytes(b"cut"), (files / "12.jsonl").unlink(), written.clear()
    assert decoded(prepare(files, files / "store", tokenizer="bytes")) == EXAMPLES
    assert len(written) == 2


def test_a_sample_is_the_same_files_for_any_number_of_processes(tmp_path, files, written, caplog):
    def numbers(store):
        found = sorted({int(text.split()[1]) for (text,) in decoded(store)})
        assert decoded(store) == [(text,) for n in found for text in TEXTS[n]]
        return found

    store = prepare(files, tmp_path / "alone", tokenizer="bytes", stop_after=7e2)
    assert numbers(store) == [3, 6, 7, 9, 11] and len(written) < 12
    tokens = int(store.lengths["tokens"].sum())
    for count in (2, 5):
        for call in together(count, files, tmp_path / str(count), stop_after=700):
            assert call.result().identity == store.identity
        assert contents(tmp_path / str(count)).keys() == contents(store.path).keys()
    job = {"tokenizer": "bytes", "overwrite": True}
    assert numbers(prepare(files, tmp_path / "s", stop_after=tokens, **job)) == numbers(store)
    more = numbers(prepare(files, tmp_path / "s", stop_after=tokens + 1, **job))
    assert len(more) == len(numbers(store)) + 1 and set(more) > set(numbers(store))
    assert decoded(prepare(files, tmp_path / "s", stop_after=10**9, **job)) == EXAMPLES
    assert "fewer than stop_after" in caplog.text

    # A bad file outside the sample is no error, even if some process has read it.
    write(
        files / f"{max(set(more) - set(numbers(store))):02}.jsonl.gz",
        gzip.compress(b'{"text": ""}\n{'),
    )
    for call in together(5, files, tmp_path / "again", stop_after=700):
        assert call.result().identity == store.identity


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shard 2/2", "I from 0 to N - 1"),
        ("--shard 1", "is not I/N"),
        ("--stop-after 0", "is no count"),
        ("--stop-after many", "is no count"),
    ],
)
def test_a_wrong_flag_is_refused(files, capsys, flags, message):
    assert main(["prepare", str(files), "-o", "s", "--tokenizer=bytes", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_counts_may_be_written_short_and_wrong_arguments_are_refused(tmp_path, files):
    for name, count in {"a": "0.7k", "b": "7e2"}.items():
        flags = ["--tokenizer=bytes", "--shard=0/1", f"--stop-after={count}"]
        assert main(["prepare", str(files), "-o", str(tmp_path / name), *flags]) == 0
        prepare(files, tmp_path / name, tokenizer="bytes", shard=(0, 1), stop_after=700)
    for name, value in [("shard", (2, 2)), ("shard", 2), ("stop_after", 0.5), ("shard_bytes", 0)]:
        with pytest.raises(ValueError, match=name):
            prepare(files, tmp_path / "c", tokenizer="bytes", **{name: value})


def test_hundreds_of_small_files_share_shards(tmp_path):
    for n in range(300):
        write(tmp_path / f"in/{n:03}.txt", f"n{n:03}\n")
    store = prepare(tmp_path / "in", tmp_path / "store", tokenizer="bytes", shard_bytes=4000)
    assert decoded(store) == [(f"n{n:03}",) for n in range(300)]
    assert 3 < len(list(store.path.glob("*.values.*"))) < 30


def test_small_files_of_one_name_are_still_divided_among_processes(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"in/{n:03}/part.txt", f"n{n:03}\n") for n in range(300)]
    units, real = [], Writer.write
    monkeypatch.setattr(Writer, "write", lambda *given: units.append(given[1]) or real(*given))
    store = prepare(paths, tmp_path / "store", tokenizer="bytes", shard_bytes=600)
    assert decoded(store) == [(f"n{n:03}",) for n in range(300)]
    assert [len(unit.files) for unit in units] == [120, 120, 60]


def test_empty_files_that_are_links_to_one_are_one_unit_of_work(server, bucket, tmp_path):  # noqa: F811
    empty = write(tmp_path / "blob", "")  # As in Hugging Face's cache.
    write(tmp_path / "in/0.txt", "a\n" * 200_000)
    for n in range(1, 4):
        (tmp_path / f"in/{n}.txt").symlink_to(empty)
    assert len(prepare(tmp_path / "in", "s3://corpus/out", tokenizer="bytes")) == 200_000


def test_workers_take_whole_files_and_the_blocks_of_a_large_one(tmp_path, monkeypatch, caplog):
    for n in range(4):
        write(tmp_path / f"in/{n}.csv", "A title\nid,text\n" + f"1,row {n}\n" * 9)
    path = write_lines(tmp_path / "in/4.jsonl", ({"text": f"line {n}"} for n in range(90_000)))
    corpus, job = (
        Corpus(tmp_path / "in", text="text"),
        {"tokenizer": "bytes", "shard_bytes": 200_000},
    )
    expected = contents(prepare(corpus, tmp_path / "here", **job).path)
    monkeypatch.setattr(cores, "BYTES_PER_WORKER", 1)
    monkeypatch.setattr(cores, "num_cores", lambda: 2)
    encoded, sound = watch_tokeniser(monkeypatch), path.read_bytes()
    write(path, sound + b"{\n")
    caplog.clear()
    with pytest.raises(ValueError, match=r"4\.jsonl, line 90001"):
        prepare(corpus, tmp_path / "store", **job)
    assert "3.csv: passed over the title" in caplog.text
    write(path, sound)
    assert contents(prepare(corpus, tmp_path / "store", **job).path) == expected
    assert not encoded


@pytest.mark.parametrize(
    ("text", "ends", "lengths"),
    [
        ("ab\nc", {"eos": True}, [3, 2]),
        ("ab\nc", {"bos": True}, [3, 2]),
        ("ab\nc", {"bos": True, "eos": True}, [4, 3]),
        ("a.b\nc", {"bos": True, "eos": "."}, [5, 3]),
        ("a.b\nc", {"eos": "."}, None),
        ("ab\nc", {"bos": ".", "eos": "."}, None),
        ("ab\nc", {}, None),
    ],
)
def test_a_store_knows_the_id_that_divides_its_documents(tmp_path, text, ends, lengths):
    prepare(write(tmp_path / "t.txt", text), tmp_path / "store", tokenizer="bytes", **ends)
    if lengths is None:
        with pytest.raises(ValueError, match="does not say which id"):
            ag.open_source(tmp_path / "store", concatenate=True)
        return
    source = ag.open_source(tmp_path / "store", concatenate=True)
    plan = ag.chunk(source.lengths, max_tokens=8, row_length=8, shuffle=False)
    segments = ag.Batches(source, plan)[0]["tokens_segment_ids"][0]
    assert np.bincount(segments)[1:].tolist() == lengths


def test_a_huge_store_is_finished_without_reading_its_shards(server, bucket, tmp_path, monkeypatch):  # noqa: F811
    usual = prepare(save(bucket / "in"), tmp_path / "usual", tokenizer="bytes", eos=True)
    monkeypatch.setattr("agnoload.formats.store.writer.MOST_LENGTHS", 100)
    huge = prepare("s3://corpus/in", "s3://corpus/out", tokenizer="bytes", eos=True)
    assert not server.gets(".npy") and not list(bucket.glob("out/*.lengths.*"))
    assert json.loads((bucket / "out/manifest.json").read_text())["version"] == 2
    assert main(["verify", "s3://corpus/out"]) == 0
    for concatenate in (False, True):
        stores = [huge.path, bucket / "out", usual.path]
        sources = [ag.open_source(path, concatenate=concatenate) for path in stores]
        plans = [ag.chunk(each.lengths, max_tokens=512, row_length=64) for each in sources]
        found = [
            [b["tokens"].tolist() for b in ag.Batches(*each)]
            for each in zip(sources, plans, strict=True)
        ]
        assert found[0] == found[1] == found[2]

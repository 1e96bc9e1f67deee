"""A run that is killed, stopped or out of room leaves no store, and the next one goes on."""

import json
import logging
import random
import signal
import tracemalloc

import pytest

from agnoload import open_source
from agnoload.preparing import prepare
from tests.preparing.texts import command, contents, decoded, watch_tokeniser, write

LINES = [f"line {n} " + "x" * random.Random(n).randrange(60) for n in range(4000)]
JOB = {"tokenizer": "bytes", "shard_bytes": 19_000}
SMALL_STEPS = """
from agnoload.preparing.inputs import files
files.READ_BYTES = 5000
"""
# Tells the test when four shards are noted and the files of a fifth are in place, and waits there.
PAUSE = """
import time
from agnoload.preparing import cores, units
cores._STOP_SECONDS = 0
def note(output, name, shards, real=units.Output.note_shards):
    if len(shards) > 4:
        print("paused", flush=True)
        time.sleep(600)
    real(output, name, shards)
units.Output.note_shards = note
"""


@pytest.fixture
def text(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("agnoload.preparing.inputs.files.READ_BYTES", 5000)
    caplog.set_level(logging.INFO, "agnoload")
    return write(tmp_path / "t.txt", "\n".join(LINES))


def stop(text, store, *more, how=signal.SIGKILL, meanwhile=lambda: None):
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    arguments = [text, "-o", store, "--tokenizer=bytes", "--shard-bytes=19k", *more]
    with command(*arguments, setup=default + SMALL_STEPS + PAUSE) as process:
        try:
            assert process.stdout.readline() == "paused\n"
            meanwhile()
        finally:
            process.send_signal(how)
        return process.wait(), process.stderr.read()


def test_a_killed_run_is_picked_up_and_gives_the_same_store(tmp_path, text, caplog, monkeypatch):
    def start_another():
        with pytest.raises(FileExistsError, match="Another process is preparing"):
            prepare(text, tmp_path / "store", tokenizer="bytes")

    stop(text, tmp_path / "store", meanwhile=start_another)
    assert not (tmp_path / "store" / "manifest.json").exists()
    with pytest.raises(ValueError, match="was interrupted"):
        open_source(tmp_path / "store")
    whole = prepare(text, tmp_path / "whole", **JOB)
    encoded = watch_tokeniser(monkeypatch)
    prepare(text, tmp_path / "store", **JOB)
    assert 1900 < len(encoded) < 2100
    assert f"Picking up after example {4000 - len(encoded):,}" in caplog.text
    assert contents(tmp_path / "store") == contents(whole.path)


def test_ctrl_c_says_how_to_go_on_and_keeps_the_old_store(tmp_path, text):
    prepare(write(tmp_path / "old.txt", "old"), tmp_path / "store", tokenizer="bytes")
    status, message = stop(text, tmp_path / "store", "--overwrite", "-q", how=signal.SIGINT)
    assert status == 130
    assert message.endswith("interrupted. Run the same command to pick up where it stopped.\n")
    assert message.count("\n") == 1
    assert decoded(open_source(tmp_path / "store")) == [("old",)]


@pytest.mark.parametrize("change", ["late line", "early line", "shorter", "options", "damage"])
def test_unfinished_work_is_used_only_where_it_still_fits(tmp_path, text, caplog, change):
    stop(text, tmp_path / "store", *["--eos"] * (change == "options"))
    lines = LINES[:100] if change == "shorter" else LINES.copy()
    if change.endswith("line"):
        lines[5 if change == "early line" else 3000] = "fixed"
    if change == "damage":
        for path in (tmp_path / "store").glob("*.values.*"):
            path.write_bytes(b"")
    store = prepare(write(text, "\n".join(lines)), tmp_path / "store", **JOB)
    assert decoded(store) == [(line,) for line in lines]
    assert ("Picking up" in caplog.text) == (change == "late line")
    assert contents(store.path) == contents(prepare(text, tmp_path / "whole", **JOB).path)


def test_a_bad_line_costs_only_its_own_shard(tmp_path, text, monkeypatch):
    lines = [json.dumps({"text": line}) for line in LINES]
    path = write(
        tmp_path / "t.jsonl", "\n".join([*lines[:3900], "{", *lines[3900:]]).encode() + b"\xff"
    )
    with pytest.raises(ValueError, match=r"t\.jsonl, line 3901: "):
        prepare(path, tmp_path / "store", **JOB)
    encoded = watch_tokeniser(monkeypatch)
    store = prepare(write(path, "\n".join(lines)), tmp_path / "store", **JOB)
    assert decoded(store) == [(line,) for line in LINES] and len(encoded) < 600


def test_a_full_disk_is_explained_and_the_work_is_kept(tmp_path, text, caplog):
    prepare(write(tmp_path / "old.txt", "old"), tmp_path / "store", tokenizer="bytes")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))"
    write(text, "\n".join(lines := [*LINES, "long" * 30_000]))
    job = [text, "-o", tmp_path / "store", "--tokenizer=bytes", "--shard-bytes=19k", "--overwrite"]
    job.append("-q")
    message = command(*job, setup=limit + SMALL_STEPS).communicate()[1]
    assert message.startswith(
        f"agnoload prepare: error: There is no room to write the store {tmp_path}"
    )
    assert decoded(open_source(tmp_path / "store")) == [("old",)]
    store = prepare(text, tmp_path / "store", overwrite=True, **JOB)
    assert decoded(store) == [(line,) for line in lines]
    assert "Picking up" in caplog.text


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr("agnoload.preparing.cores.num_cores", lambda: 1)
    path = write(tmp_path / "t.jsonl", (json.dumps({"text": "word " * 200}) + "\n") * 50_000)
    tracemalloc.start()
    store = prepare(path, tmp_path / "store", tokenizer="bytes")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert store.lengths["tokens"].sum() == 50_000_000
    assert peak < 20_000_000

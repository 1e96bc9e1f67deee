"""A run that is killed, stopped or out of room leaves no store, and the next one goes on."""

import json
import logging
import random
import signal
import tracemalloc

import pytest

from agnoload import open_source
from agnoload.preparing import prepare, running
from tests.preparing.texts import command, contents, decoded, write

LINES = [f"line {n} " + "x" * random.Random(n).randrange(60) for n in range(4000)]
SMALL_STEPS = """
from agnoload.preparing.inputs import files
from agnoload.preparing import running
files.READ_BYTES, running.BLOCK_BYTES_PER_CORE, running.CHECKPOINT_SECONDS = 5000, 1, 0
"""
# Tells the test when some examples are saved and a further block is written, and waits there.
PAUSE = """
import time
from agnoload.preparing.running import UnfinishedStore
def save(work, save=UnfinishedStore.save):
    if work.writer.num_examples > 2000:
        print("paused", flush=True)
        time.sleep(600)
    save(work)
UnfinishedStore.save = save
"""


@pytest.fixture
def text(tmp_path, caplog):
    caplog.set_level(logging.INFO, "agnoload")
    return write(tmp_path / "t.txt", "\n".join(LINES))


def stop(text, store, *more, tokenizer="bytes", how=signal.SIGKILL, meanwhile=lambda: None):
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    arguments = [text, "-o", store, "--tokenizer", tokenizer, *more]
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
    whole = prepare(text, tmp_path / "whole", tokenizer="bytes")
    encoded, encode = [], running.Encoder.__call__
    monkeypatch.setattr(
        running.Encoder, "__call__", lambda s, b: encoded.extend(b[0]) or encode(s, b)
    )
    prepare(text, tmp_path / "store", tokenizer="bytes")
    assert 2000 <= len(encoded) < 2200
    assert f"Picking up after example {4000 - len(encoded):,}" in caplog.text
    assert contents(tmp_path / "store") == contents(whole.path)


def test_a_kill_just_after_the_tokens_were_widened_loses_nothing(tmp_path, tokenizer_json, caplog):
    caplog.set_level(logging.INFO, "agnoload")
    spec = json.loads(tokenizer_json.read_text()) | {"post_processor": None}
    spec["model"]["vocab"] |= {chr(0x400 + n): 43 + n for n in range(300)}
    wide = write(tmp_path / "wide.json", json.dumps(spec))
    text = write(tmp_path / "t.txt", "\n".join([*LINES[:2000], chr(0x400 + 299), *LINES[2000:]]))
    stop(text, tmp_path / "store", tokenizer=wide)
    assert len(list((tmp_path / "store").glob("*/0.values.*"))) == 2
    whole = prepare(text, tmp_path / "whole", tokenizer=wide)
    assert contents(prepare(text, tmp_path / "store", tokenizer=wide).path) == contents(whole.path)
    assert "Picking up" in caplog.text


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
        next((tmp_path / "store").glob("*/0.values.*")).write_bytes(b"")
    store = prepare(write(text, "\n".join(lines)), tmp_path / "store", tokenizer="bytes")
    assert decoded(store) == [(line,) for line in lines]
    assert ("Picking up" if change == "late line" else "Starting over") in caplog.text


def test_a_full_disk_is_explained_and_the_work_is_kept(tmp_path, text, caplog):
    prepare(write(tmp_path / "old.txt", "old"), tmp_path / "store", tokenizer="bytes")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))"
    job = [text, "-o", tmp_path / "store", "--tokenizer", "bytes", "--overwrite", "-q"]
    message = command(*job, setup=limit + SMALL_STEPS).communicate()[1]
    assert message.startswith(
        f"agnoload prepare: error: There is no room to write the store {tmp_path}"
    )
    assert decoded(open_source(tmp_path / "store")) == [("old",)]
    store = prepare(text, tmp_path / "store", tokenizer="bytes", overwrite=True)
    assert decoded(store) == [(line,) for line in LINES]
    assert "Picking up" in caplog.text


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "num_cores", lambda: 2)
    path = write(tmp_path / "t.jsonl", (json.dumps({"text": "word " * 200}) + "\n") * 50_000)
    tracemalloc.start()
    store = prepare(path, tmp_path / "store", tokenizer="bytes")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert store.lengths["tokens"].sum() == 50_000_000
    assert peak < 20_000_000

"""Damage that opening a store does not look for, and what killed writers leave behind."""

import os
import shutil
import time

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import agnoload as ag
from agnoload.files.writing import write_atomically
from agnoload.formats.store.reader import StoreCheck
from tests.commands import main
from tests.sources.test_store import GOLDEN, run_python, write_shards
from tests.sources.writers import flip_byte, write_indexed

EXAMPLES = [{"tokens": np.arange(5000) + n, "loss_mask": np.ones(5000, bool)} for n in range(4)]
ALIGNED = {"loss_mask": "tokens"}


def test_verify_names_each_damaged_file(tmp_path, capsys):
    folder = shutil.copytree(GOLDEN, tmp_path / "store")
    assert main(["verify", str(folder)]) == 0
    assert "no checksum" in capsys.readouterr().out
    flipped, cut, gone, *sound = sorted(folder.glob("*.npy"))
    flip_byte(flipped, -1)
    os.truncate(cut, 130)
    gone.unlink()
    assert main(["verify", str(tmp_path / "none"), str(folder)]) == 1
    report = capsys.readouterr().out
    for line in [f"{flipped} does not match", f"{cut} has 130 bytes", f"{gone} is missing"]:
        assert line in report
    assert "no store or saved plan" in report
    assert not any(file.name in report for file in sound)


def test_any_flipped_bit_of_a_new_manifest_is_found(tmp_path):
    manifest = ag.write_store(tmp_path, [{"x": [1]}]).path / "manifest.json"
    sound = manifest.read_bytes()
    for position in range(len(sound)):
        damaged = bytearray(sound)
        damaged[position] ^= 1 << position % 8
        manifest.write_bytes(damaged)
        (problem,) = StoreCheck(tmp_path).problems(lambda size: None)
        assert problem.startswith(str(manifest))
    manifest.write_bytes(sound.replace(b'"x"', b'"y"'))
    with pytest.raises(ValueError, match="does not match its checksum"):
        ag.open_source(tmp_path)


def test_verify_reads_all_of_a_plan(tmp_path, capsys):
    lengths = np.random.default_rng(0).integers(1, 60, 5000)
    ag.pack(lengths, max_tokens=256, row_length=64).save(path := tmp_path / "a.plan")
    assert main(["verify", str(path)]) == 0
    flip_byte(path, -100)
    assert main(["verify", str(path)]) == 1
    assert str(path) in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("kind", ["store", "shards", "megatron", "arrow", "parquet"])
def test_a_file_that_is_cut_during_a_run_is_an_error(tmp_path, kind):
    if kind == "megatron":
        write_indexed(tmp_path / "data", [example["tokens"] for example in EXAMPLES])
    elif kind in ("arrow", "parquet"):  # What is cut of Parquet is its copy in the cache.
        table = pa.table({"tokens": [example["tokens"] for example in EXAMPLES]})
        (tmp_path / "data").mkdir()
        write = parquet.write_table if kind == "parquet" else feather.write_feather
        compression = {"parquet": "snappy", "arrow": "uncompressed"}[kind]
        write(table, tmp_path / f"data/all.{kind}", compression=compression)
    else:
        runs = [EXAMPLES] if kind == "store" else [EXAMPLES[:2], EXAMPLES[2:]]
        write_shards(tmp_path / "data", runs, ALIGNED)
    code = """if True:
        import os, pathlib, sys, agnoload as ag
        source = ag.open_source(sys.argv[1] + "/data", cache_dir=sys.argv[1] + "/cache")
        batches = ag.Batches(source, ag.pack(source.lengths, max_tokens=5000, row_length=5000))
        list(batches)
        for pattern in ("*.bin", "*.arrow", "tokens.values.*"):
            [os.truncate(file, 200) for file in pathlib.Path(sys.argv[1]).rglob(pattern)]
        for read in (lambda: source[3]["tokens"].sum(), lambda: batches[1]):
            try:
                read()
            except ValueError as error:
                print(error)"""
    assert run_python(code, tmp_path).stdout.count("to 200 bytes while it was being read") == 2


def test_the_next_write_clears_what_a_killed_one_left(tmp_path):
    code = """if True:
        import os, sys, agnoload as ag
        os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
        ag.pack([3, 4], max_tokens=8, row_length=8).save(sys.argv[1])"""
    assert run_python(code, tmp_path / "a.plan").returncode == -9
    assert len(list(tmp_path.rglob("*"))) == 2
    for name, age in [("old", 2 * 86_400), ("recent", 60)]:
        (tmp_path / f".unfinished-elsewhere@{name}").mkdir()
        os.utime(tmp_path / f".unfinished-elsewhere@{name}", (time.time() - age,) * 2)
    with write_atomically(tmp_path / "live") as file:
        file.write(b"live")
        ag.pack([3, 4], max_tokens=8, row_length=8).save(tmp_path / "a.plan")
    assert sorted(os.listdir(tmp_path)) == [".unfinished-elsewhere@recent", "a.plan", "live"]


def test_a_store_declares_its_loss_masks_and_names_its_content(tmp_path):
    store = ag.write_store(tmp_path / "a", EXAMPLES, aligned=ALIGNED)
    assert store.loss_masks == {"loss_mask": "tokens"}
    assert ag.open_source(GOLDEN).loss_masks == {}
    assert ag.write_store(tmp_path / "b", store).identity == store.identity
    assert (
        ag.write_store(tmp_path / "c", EXAMPLES[::-1], aligned=ALIGNED).identity != store.identity
    )

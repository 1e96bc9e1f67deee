"""Damage to data and to their copies, before a run or during it, and what killed writers leave."""

import gzip
import hashlib
import json
import os
import shutil
import struct
import time

import numpy as np
import pytest
import xxhash

import agnoload as ag
from agnoload.files import checksums
from agnoload.files.writing import write_atomically
from agnoload.formats.store.reader import StoreCheck
from tests.commands import main
from tests.sources import writers
from tests.sources.test_every_format import WRITERS
from tests.sources.test_store import GOLDEN, run_python, write_shards
from tests.sources.writers import flip_byte, plain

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


def one_a_step(source):
    return ag.Batches(source, ag.pack(source.lengths, max_tokens=5000, row_length=5000))


def write_mds(path, examples, hash="xxh64"):
    """One shard of uint16 tokens, as Mosaic's writer lays it out."""
    columns = {"column_names": ["tokens"], "column_encodings": ["ndarray:uint16"]}
    config = json.dumps(columns := columns | {"column_sizes": [None]}).encode()
    bodies = [
        struct.pack("<BI", 4 + 2, len(e["tokens"])) + e["tokens"].astype("<u2").tobytes()
        for e in examples
    ]
    samples = [struct.pack("<I", len(body)) + body for body in bodies]
    edges = np.cumsum([4 * len(samples) + 8 + len(config), *map(len, samples)])
    data = b"".join([np.array([len(samples), *edges], "<u4").tobytes(), config, *samples])
    digest = getattr(xxhash if "xxh" in hash else hashlib, hash)(data).hexdigest()
    raw = {"basename": "shard.00000.mds", "bytes": len(data), "hashes": {hash: digest}}
    shard = {"format": "mds", "version": 2, "compression": None, "zip_data": None, "raw_data": raw}
    path.mkdir()
    (path / raw["basename"]).write_bytes(data)
    index = {"shards": [columns | shard | {"samples": len(samples)}]}
    (path / "index.json").write_text(json.dumps(index))


def write_packed_json(path, examples):
    writers.write_json_lines(path, examples)
    path.write_bytes(gzip.compress(path.read_bytes()))


def largest(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=os.path.getsize)


def rot(path, at):
    """Flip a bit as a failing disk does, with no change to the time of the last write."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


TOKENS = [{"tokens": example["tokens"]} for example in EXAMPLES]
EVERY_KIND = WRITERS | {
    "shards": lambda path, rows: write_shards(path, [rows[:1], rows[1:]], {}),
    "mds": write_mds,
    "packed_json": write_packed_json,
    "flat": lambda path, rows: np.save(path, np.array([e["tokens"] for e in rows], np.uint16)),
    "dataset": lambda path, rows: writers.write_arrow(path, rows, stream=True),
}
COPIED = ("parquet", "arrow_lz4", "packed_json")


@pytest.mark.parametrize("change", ["cut", "rewritten", "rewritten, with its old time"])
@pytest.mark.parametrize("kind", [*EVERY_KIND, *(f"{kind} copy" for kind in COPIED)])
def test_a_file_that_changes_during_a_run_is_an_error(tmp_path, kind, change):
    kind, _, copy = kind.partition(" ")
    (data := tmp_path / "data").mkdir()
    EVERY_KIND[kind](data / "part", TOKENS)
    if kind == "dataset":
        from datasets import Dataset

        source = ag.open_source(Dataset.from_file(str(data / "part")))
    else:
        source = ag.open_source(str(data / "part*"), cache_dir=tmp_path / "cache")
    batches = one_a_step(source)
    batches[0], source[len(source) - 1]
    file = largest(tmp_path / "cache" if copy else data)
    status = file.stat()
    time.sleep(0.01)  # The clock of a file system is coarse.
    with file.open("r+b") as open_file:
        # The last page stays, so that a read that is let through fails this test and no other.
        open_file.truncate(status.st_size - 1) if change == "cut" else open_file.write(bytes(99))
    if "old time" in change:
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    reads = [lambda: source[len(source) - 1], lambda: list(batches), lambda: list(source)]
    for read in reads[:2] if copy else reads:  # To iterate, a table is read from its original.
        with pytest.raises(ValueError, match=f"{file.name} (was cut|has changed)"):
            read()


def test_what_leaves_the_bytes_alone_is_no_error(tmp_path):
    writers.write_indexed(tmp_path / "a", [example["tokens"] for example in TOKENS])
    source = ag.open_source(tmp_path / "a")
    assert plain(source) == plain(TOKENS)
    time.sleep(0.01)
    (tmp_path / "a.bin").chmod(0o400)
    os.link(tmp_path / "a.bin", tmp_path / "backup")
    assert plain(source) == plain(TOKENS)
    (tmp_path / "new").write_bytes(b"other")
    (tmp_path / "new").replace(tmp_path / "a.bin")
    assert plain(source) == plain(TOKENS)


@pytest.mark.parametrize("remembered", [True, False])
def test_a_store_is_verified_block_by_block_as_it_is_read(tmp_path, monkeypatch, remembered):
    if not remembered:  # As in a process that has opened terabytes.
        monkeypatch.setattr(checksums.Verified, "_room", -(2**40))
    sizes = np.random.default_rng(0).choice([0, 3, 700, 9000], 300)
    examples = [{"tokens": np.arange(size) + 300} for size in sizes]
    ag.write_store(tmp_path, examples)
    values, edges = largest(tmp_path), 128 + 2 * np.cumsum([0, *sizes])
    for at in [4096, 8191, *range(50_001, edges[-1], 333_333), edges[-1] - 1]:
        rot(values, at)
        store, begin = ag.open_source(tmp_path), at // 4096 * 4096
        touches = (edges[:-1] < begin + 4096) & (edges[1:] > begin) & (sizes > 0)
        for number in np.flatnonzero(touches):
            with pytest.raises(ValueError, match=f"{values.name}, bytes {begin:,} to"):
                store[number]
        assert plain(store.__getitems__(np.flatnonzero(~touches)[:50])) == plain(
            examples[n] for n in np.flatnonzero(~touches)[:50]
        )
        plan = ag.chunk(store.lengths, max_tokens=2**16, row_length=1024)
        with pytest.raises(ValueError, match=values.name):
            list(ag.Batches(store, plan))
        rot(values, at)


def test_damage_to_any_file_of_a_store_is_named(tmp_path, capsys):
    examples = [each | {"label": 7} for each in EXAMPLES]
    ag.write_store(tmp_path, examples, aligned=ALIGNED)
    for file in [*tmp_path.glob("*.npy"), *tmp_path.glob("*.crc")]:
        rot(file, file.stat().st_size - 1)
        with pytest.raises(ValueError, match=f"damaged: in .*{file.name[-24:-4]}"):
            list(one_a_step(ag.open_source(tmp_path)))
        assert main(["verify", str(tmp_path)]) == 1
        assert f"{file} does not" in capsys.readouterr().out
        rot(file, file.stat().st_size - 1)
    file.unlink()
    with pytest.raises(ValueError, match=f"{file.name} is missing"):
        ag.open_source(tmp_path)


@pytest.mark.parametrize("hash", ["xxh64", "sha1"])
def test_an_mds_shard_is_checked_against_its_hash_and_then_by_block(tmp_path, hash):
    write_mds(tmp_path / "data", TOKENS, hash)
    source = ag.open_source(tmp_path / "data")
    rot(tmp_path / "data/shard.00000.mds", 25_000)
    for read in (lambda: source[2], lambda: list(one_a_step(source))):
        with pytest.raises(ValueError, match=r"shard.00000.mds.*24,576 to 28,672 do not match"):
            read()
    with pytest.raises(ValueError, match=f"shard.00000.mds.*its {hash} hash"):
        ag.open_source(tmp_path / "data")


@pytest.mark.parametrize("kind", COPIED)
def test_a_damaged_plain_copy_is_never_read_and_is_made_again(tmp_path, kind):
    def read():
        source = ag.open_source(tmp_path / "part", cache_dir=tmp_path / "cache")
        return plain(source.__getitems__(range(4)))

    EVERY_KIND[kind](tmp_path / "part", TOKENS)
    assert read() == plain(TOKENS)
    copy = largest(tmp_path / "cache")
    for at in (300, copy.stat().st_size // 2):
        rot(copy, at)
        try:
            assert read() == plain(TOKENS)
        except ValueError as error:
            assert "has been deleted" in str(error)
        assert read() == plain(TOKENS)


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

import errno
import fcntl
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from agnoload import open_source
from agnoload.sources import cache, examples
from tests.sources.writers import check_holds, cut, flip_byte, pairs, write_tfrecord

PAIRS = pairs(200)


@pytest.fixture
def path(tmp_path):
    return write_tfrecord(tmp_path / "data", PAIRS)


@pytest.fixture
def scans(monkeypatch):
    """Grows by one with each scan of lengths."""
    counted, scan = [], examples.Examples.scan
    monkeypatch.setattr(examples.Examples, "scan", lambda self: counted.append(1) or scan(self))
    return counted


def test_lengths_are_measured_once_for_each_choice_of_features(path, scans):
    for _ in range(2):
        check_holds(open_source(path), PAIRS)
        for side in ("inputs", "targets"):
            check_holds(open_source(path, features={"x": side}), [{"x": p[side]} for p in PAIRS])
    assert len(scans) == 3


def test_a_change_that_keeps_the_size_and_the_time_is_noticed(path):
    check_holds(open_source(path), PAIRS)
    before = path.stat()
    swapped = [*PAIRS[:100], PAIRS[101], PAIRS[100], *PAIRS[102:]]
    write_tfrecord(path, swapped)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    check_holds(open_source(path), swapped)


def test_a_transform_is_cached_only_under_a_key(path, scans):
    def first(count, **options):
        source = open_source(path, transform=lambda e: e["inputs"][:count], **options)
        assert source.lengths["tokens"].max() == count
        return len(scans)

    assert [first(5), first(5)] == [1, 2]
    assert [first(5, cache_key="a"), first(5, cache_key="a"), first(5, cache_key="b")] == [3, 3, 4]
    assert first(6, cache_key="a") == 5, "The transform changed, and its key did not."


def test_a_transform_with_random_values_is_still_cached(scans):
    random = np.random.default_rng(0)
    for _ in range(2):
        source = open_source(
            PAIRS, transform=lambda e: random.permutation(e["inputs"]), cache_key="a"
        )
        assert source.lengths["tokens"].tolist() == [len(pair["inputs"]) for pair in PAIRS]
    assert len(scans) == 1


@pytest.mark.parametrize(
    "damage", [lambda entry: cut(entry, 30), lambda entry: flip_byte(entry, -9)]
)
def test_a_damaged_entry_is_made_again(path, tmp_path, damage, caplog):
    check_holds(open_source(path, cache_dir=tmp_path / "cache"), PAIRS)
    for kind in ("index", "lengths"):
        damage(next((tmp_path / "cache").glob(f"*.{kind}")))
    check_holds(open_source(path, cache_dir=tmp_path / "cache"), PAIRS)
    assert caplog.text.count("is damaged") == 2


def test_an_unusable_cache_costs_only_time(path, scans, caplog):
    check_holds(open_source(path, cache_dir=path / "cache"), PAIRS)
    assert "Set AGNOLOAD_CACHE" in caplog.text
    assert len(scans) == 1


def test_a_full_disk_leaves_no_entry_and_repeats_no_scan(path, tmp_path, scans, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    check_holds(open_source(path, cache_dir=tmp_path / "cache"), PAIRS)
    assert {entry.suffix for entry in (tmp_path / "cache").rglob("*.*")} == {".lock"}
    assert len(scans) == 1


def test_the_folder_is_the_argument_then_the_variable_then_the_usual_place(monkeypatch, tmp_path):
    monkeypatch.setenv("AGNOLOAD_CACHE", str(tmp_path / "variable"))
    assert cache.cache_folder(tmp_path / "argument") == tmp_path / "argument"
    assert cache.cache_folder(None) == tmp_path / "variable"
    monkeypatch.delenv("AGNOLOAD_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder(None) == tmp_path / "agnoload"


def test_of_many_hosts_that_start_at_once_one_measures(path):
    script = """if True:
        import sys
        from agnoload import open_source
        print("ready", flush=True)
        input()
        calls = []
        transform = lambda example: calls.append(1) or example
        lengths = open_source(sys.argv[1], transform=transform, cache_key="a").lengths
        print(lengths["inputs"].sum(), len(calls) > 200)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([sys.executable, "-c", script, path], **pipes) for _ in range(4)]
    assert [host.stdout.readline() for host in hosts] == ["ready\n"] * 4
    for host in hosts:
        print(file=host.stdin, flush=True)
    total = sum(len(pair["inputs"]) for pair in PAIRS)
    answers = sorted(host.communicate(timeout=120)[0] for host in hosts)
    assert answers == [f"{total} False\n"] * 3 + [f"{total} True\n"]


@pytest.mark.parametrize("lacking", [["flock"], ["flock", "link"]])
def test_hosts_agree_on_a_file_system_without_locks_or_links(tmp_path, monkeypatch, lacking):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for name in lacking:
        monkeypatch.setattr(fcntl if name == "flock" else os, name, unsupported)
    together = threading.Barrier(4)

    def measure():
        together.wait(60)
        return {"x": np.arange(1000)}

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(cache.cached_arrays, [tmp_path / "entry"] * 4, [measure] * 4))
    assert [arrays["x"].tolist() for arrays in found] == [list(range(1000))] * 4
    assert not list(tmp_path.rglob("*.partial"))

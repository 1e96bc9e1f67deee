"""Stores and plans written to a bucket: the project's own server, and moto's S3."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agnoload as ag
from tests.commands import main
from tests.sources.test_store import contents
from tests.sources.writers import plain

EXAMPLES = [{"tokens": np.arange(n % 9 + 1) * n} for n in range(200)]


def test_a_run_moves_between_a_disk_and_s3_with_its_plan_and_state(s3, tmp_path, recwarn):
    local, remote = (ag.write_store(path, EXAMPLES) for path in (tmp_path / "web", f"{s3}/web"))
    plan = ag.pack(local.lengths, max_tokens=64, row_length=32)
    plan.save(f"{s3}/runs/first.plan")
    before = ag.Batches(local, plan)
    for source in (remote, ag.open_source(f"{s3}/w*", cache_limit=0)):
        loaded = ag.Plan.load(f"{s3}/runs/first.plan")
        after, step = ag.Batches(source, loaded).resume(before.state(5))
        assert step == 5
        assert plain([after[5], after[6]]) == plain([before[5], before[6]])
    assert not [warning for warning in recwarn if "agnoload" in warning.filename]
    assert main(["verify", f"{s3}/web", f"{s3}/runs/first.plan"]) == 0


def test_s3_takes_a_large_store_and_replaces_it_only_when_asked(s3):
    large = [{"audio": np.arange(5_000_000, dtype=np.float32)}]
    store = ag.write_store(f"{s3}/web", large)
    assert np.array_equal(store[0]["audio"], large[0]["audio"])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ag.write_store(f"{s3}/web", EXAMPLES)
    store = ag.write_store(f"{s3}/web", EXAMPLES, overwrite=True)
    assert plain(store) == plain(EXAMPLES)
    assert len(list(store.path.iterdir())) == 7
    with pytest.raises(FileExistsError, match="holds other files"):
        ag.write_store(s3, EXAMPLES)


def test_s3_notices_a_replaced_object(s3):
    store = ag.write_store(f"{s3}/web", EXAMPLES)
    source = ag.open_source(f"{s3}/web", cache_limit=0)
    (values,) = [file for file in store.path.iterdir() if ".values." in file.name]
    values.upload(values.read_bytes()[::-1])
    with pytest.raises(ValueError, match="has changed since it was opened"):
        source[5]


@pytest.mark.parametrize("root", ["gs://corpus", "az://corpus", "file"])
def test_a_url_names_the_place_and_makes_no_local_folder(bucket, tmp_path, monkeypatch, root):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    root = bucket.as_uri() if root == "file" else root
    ag.write_store(f"{root}/web", EXAMPLES)
    assert contents(bucket / "web") == contents(ag.write_store(tmp_path / "web", EXAMPLES).path)
    source = ag.open_source(EXAMPLES, cache_dir=f"{root}/scans", cache_key="a")
    ag.pack(source.lengths, max_tokens=64, row_length=32).save(f"{root}/a.plan")
    assert list(bucket.glob("scans/*.lengths"))
    assert ag.Plan.load(bucket / "a.plan").fingerprint == ag.Plan.load(f"{root}/a.plan").fingerprint
    assert not os.listdir()


@pytest.mark.parametrize("last", ["offsets", "manifest"])
def test_a_killed_upload_leaves_no_store_that_opens(server, bucket, tmp_path, last):
    code = "import agnoload; input(); agnoload.write_store('s3://corpus/web', [{'x': [1, 2]}])"
    writer = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE)
    server.fault = lambda method, key: (
        writer.kill() or "drop" if method == "PUT" and last in key else None
    )
    writer.communicate(b"\n", timeout=60)
    assert writer.returncode == -9
    with pytest.raises(ValueError, match="interrupted"):
        ag.open_source("s3://corpus/web")
    server.fault = lambda method, key: 403 if "x." in key and method == "PUT" else None
    assert plain(ag.write_store("s3://corpus/web", EXAMPLES)) == plain(EXAMPLES)
    assert not list(bucket.glob("web/x.*"))
    assert not list((tmp_path / "cache").glob(".*"))


def test_of_many_writers_to_one_url_one_wins_whole(server):
    def write(n):
        try:
            return len(ag.write_store("s3://corpus/web", [{"x": [n]}] * n))
        except FileExistsError:
            return 0

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(write, range(1, 7)))
    assert plain(ag.open_source("s3://corpus/web")) == [{"x": [winner]}] * winner

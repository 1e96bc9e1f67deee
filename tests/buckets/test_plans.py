"""A saved plan at a URL is read by range."""

import pickle
import shutil

import numpy as np
import pytest

import agnoload as ag
from agnoload.planning import paged, plan_file
from tests.buckets.test_damage import hurt_in_transit
from tests.compatibility import cases, stored
from tests.sources.test_damage import rot

LENGTHS = np.random.default_rng(0).integers(1, 200, 3_000_000, np.int32)
# Running sums of these are far from a straight line, and stand still in places.
UNEVEN = np.sort(LENGTHS) ** 2 // 100
URL = "s3://corpus/run.plan"


@pytest.mark.parametrize(
    ("planner", "lengths"), [("chunk", LENGTHS), ("chunk", UNEVEN), ("pack", LENGTHS)]
)
def test_a_step_fetches_a_small_part(server, bucket, tmp_path, planner, lengths):
    plan = getattr(ag, planner)(lengths, max_tokens=2048, row_length=512)
    plan.save(bucket / "run.plan")
    loaded = ag.Plan.load(URL)
    for number in (0, len(plan) // 2, -1):
        assert loaded[number] == plan[number]
    assert server.bytes_of() < (bucket / "run.plan").stat().st_size / 15
    assert not list((tmp_path / "cache").rglob("data"))
    assert pickle.loads(pickle.dumps(loaded))[5] == plan[5]


def test_a_long_run_goes_over_to_a_copy(server, bucket):
    plan = ag.pack(LENGTHS[:600_000], max_tokens=2048, row_length=512)
    plan.save(bucket / "run.plan")
    loaded = ag.Plan.load(URL)
    assert loaded[:300] == plan[:300]
    assert server.bytes_of() < 1.5 * (bucket / "run.plan").stat().st_size
    assert len(server.gets()) < 150


@pytest.mark.parametrize("by_range", [True, False])
def test_blocks_are_verified_and_fetched_again(server, bucket, monkeypatch, by_range):
    if by_range:
        monkeypatch.setattr(paged.DataFile, "has_copy", False)
    plan = ag.chunk(LENGTHS[:300_000], max_tokens=2**15, row_length=512)
    plan.save(path := bucket / "run.plan")
    loaded = ag.Plan.load(URL)
    left = hurt_in_transit(server, monkeypatch, "run.plan", 1)
    assert loaded[:9] == plan[:9] and loaded.kept_examples().size == 300_000 and left == [0]
    rot(path, 1_000_000)
    path.touch()
    with pytest.raises(ValueError, match=f"{URL} is damaged"):
        ag.Plan.load(URL, verify=True)


@pytest.mark.parametrize("name", list(stored.PLANS)[:4])
def test_a_released_plan_is_read_by_range_too(server, bucket, monkeypatch, name):
    plan = ag.Plan.load(
        shutil.copy(cases.GOLDEN / stored.RELEASE / f"{name}.plan", bucket / "run.plan")
    )
    monkeypatch.setattr(paged.DataFile, "has_copy", False)
    monkeypatch.setattr(plan_file, "_PAGED_FROM", 0)
    assert ag.Plan.load(URL)[:20] == plan[:20]

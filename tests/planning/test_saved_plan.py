import gc
import os
import pickle
import resource
import signal

import numpy as np
import psutil
import pytest

import agnoload as ag
from agnoload.planning import plan_file
from agnoload.planning.plan import shareable
from tests.plans import PLANNERS, build, rebudget, sentence_pairs

PAIRS = sentence_pairs(200)
MIXTURE = ag.mix({"a": PAIRS, "b": sentence_pairs(50, 1)}, temperature=3)


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize(("lengths", "shuffle"), [(PAIRS, False), (MIXTURE, True)])
def test_a_saved_plan_is_the_same_plan(tmp_path, planner, lengths, shuffle):
    schedule = ag.Schedule({0: 4, 50: 8}, unit="examples")
    plan = build(planner, lengths, schedule, shuffle=shuffle, num_epochs=2)
    plan = rebudget(plan, len(plan) - 5, 6)
    plan.save(tmp_path / "new folder" / "plan")
    loaded = ag.Plan.load(tmp_path / "new folder" / "plan")
    assert list(loaded) == list(plan) and loaded.report() == plan.report()
    assert loaded.state(3) == plan.state(3)
    pickled = pickle.dumps(rebudget(loaded, 3, 2))
    assert len(pickled) < 1024 and list(pickle.loads(pickled)) == list(rebudget(plan, 3, 2))


def test_a_pickle_notices_that_its_file_was_replaced(tmp_path):
    ag.fixed(9, batch_size=2).save(tmp_path / "plan")
    pickled = pickle.dumps(ag.Plan.load(tmp_path / "plan"))
    ag.fixed(9, batch_size=2, seed=1).save(tmp_path / "plan")
    with pytest.raises(ValueError, match="no longer holds it"):
        pickle.loads(pickled)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    old = ag.fixed(9, batch_size=2)
    old.save(tmp_path / "plan")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    new = ag.bucket(np.arange(10**6) % 50, max_tokens=4096)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(OSError, match="was not saved"):
            new.save(tmp_path / "plan")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in tmp_path.iterdir()] == ["plan"]
    assert list(ag.Plan.load(tmp_path / "plan")) == list(old)


def test_damage_anywhere_gives_an_error_or_the_same_plan(tmp_path):
    plan = build("pack", PAIRS, 8)
    plan.save(tmp_path / "plan")
    content, steps, rng = (tmp_path / "plan").read_bytes(), list(plan), np.random.default_rng(0)
    for trial, at in enumerate([*range(32), *rng.integers(0, len(content), 300)]):
        flipped = content[:at] + bytes([content[at] ^ 1 << trial % 8]) + content[at + 1 :]
        (path := tmp_path / str(trial)).write_bytes(flipped if trial % 5 else content[:at])
        try:
            loaded = ag.Plan.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert list(loaded) == steps


LARGE = np.random.default_rng(0).integers(1, 60, 200_000)


@pytest.mark.parametrize("planner", ["bucket", "chunk"])
def test_damage_in_a_large_plan_stops_the_first_step_that_needs_it(tmp_path, planner):
    options = {"row_length": 4096} if planner == "chunk" else {}
    plan = getattr(ag, planner)(LARGE, max_tokens=2**16, **options)
    plan.save(path := tmp_path / "plan")
    content = path.read_bytes()
    for at in range(50_000, len(content) - 50_000, len(content) // 5):
        path.write_bytes(content[:at] + bytes(4096) + content[at + 4096 :])
        with pytest.raises(ValueError, match="do not match their checksum"):
            ag.Plan.load(path, verify=True)
        with pytest.raises(ValueError, match=f"{path} is damaged"):
            for step, sound in zip(ag.Plan.load(path), plan, strict=True):
                assert step == sound
    path.write_bytes(content)
    loaded = ag.Plan.load(path)
    os.truncate(path, len(content) - 1)
    with pytest.raises(ValueError, match="was cut"):
        loaded[0]


@pytest.mark.parametrize("planner", ["bucket", "pack", "chunk"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_plan_that_is_read_in_blocks_can_do_all_that_others_can(
    tmp_path, monkeypatch, planner, shuffle
):
    def changed(plan):
        lengths = {} if planner == "bucket" else {"row_length": 90}
        plan = plan.rebudget(at_step=3, max_tokens=360, **lengths)
        return plan.remix(at_step=9, weights=[0, 1]).skip(at_step=12, steps=2)

    def facts(plan):
        kept = plan.kept_examples().tolist()
        return list(plan), plan.report(), plan.find(7), kept, plan.state(3), plan.shapes

    monkeypatch.setattr(plan_file, "_PAGED_FROM", 0)
    options = {"shuffle": shuffle, "num_steps": 40, "max_tokens": 256}
    options |= {} if planner == "bucket" else {"row_length": 64}
    plan = getattr(ag, planner)(ag.mix({"a": LARGE[:200] - 1, "b": LARGE[200:250]}), **options)
    plan.save(tmp_path / "first")
    loaded = ag.Plan.load(tmp_path / "first")
    assert facts(loaded) == facts(plan)
    assert facts(pickle.loads(pickle.dumps(changed(loaded)))) == facts(changed(plan))
    changed(loaded).save(tmp_path / "second")
    assert facts(ag.Plan.load(tmp_path / "second")) == facts(changed(plan))


def test_without_proc_the_file_for_workers_is_closed_and_goes_with_the_plan(monkeypatch, tmp_path):
    monkeypatch.setattr("os.path.isdir", lambda path: False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    plan = shareable(ag.bucket(np.arange(10**6) % 50, max_tokens=4096))
    (file,) = tmp_path.iterdir()
    assert str(file) not in [each.path for each in psutil.Process().open_files()]
    assert len(pickle.dumps(plan)) < 1024 and pickle.loads(pickle.dumps(plan))[7] == plan[7]
    del plan
    gc.collect()
    assert not file.exists()

import gc
import pickle
import resource
import signal

import numpy as np
import psutil
import pytest

import agnoload as ag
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


def test_verify_reads_all_of_a_large_plan(tmp_path):
    ag.bucket(np.zeros(5_000_000, np.uint8), max_tokens=64).save(tmp_path / "plan")
    with (tmp_path / "plan").open("r+b") as file:
        file.seek(3 * 2**19)
        file.write(b"\xff" * 4)
    with pytest.raises(ValueError, match="MiB 1 of its arrays"):
        ag.Plan.load(tmp_path / "plan", verify=True)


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

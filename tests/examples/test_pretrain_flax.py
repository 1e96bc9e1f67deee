import os
import re
import signal
import time

import numpy as np
import pytest

import agnoload as ag
from agnoload import views
from tests.examples.scripts import import_example, run, started

ANNEAL_AT, SAVED_AT, LENGTHEN_AT, KILLED_AFTER, STEPS = 4, 8, 11, 13, 24
OPTIONS = [
    *(f"--steps={STEPS}", f"--anneal-at={ANNEAL_AT}", f"--lengthen-at={LENGTHEN_AT}"),
    *("--weights=7,1", "--anneal-weights=1,3", "--tokens=128", "--length=8", "--long-length=32"),
    *("--eos=1", "--vocab-size=24", "--width=16", f"--save-every={SAVED_AT}", "--log-every=1"),
]
# The example as it is, except that it waits to be killed after printing one step.
HALTING = f"""
import threading
import pretrain_flax

def say(text, real=pretrain_flax.say):
    real(text)
    if str(text).startswith("step {KILLED_AFTER}:"):
        threading.Event().wait(600)

pretrain_flax.say = say
pretrain_flax.main()
"""


def printed(output):
    """By step: the loss, the loss of each source, and the checksum."""
    lines = re.findall(r"step (\d+): loss (\S+) \((.*)\) (\w+)", output)
    return {
        int(step): (float(loss), {n: float(x) for n, x in map(str.split, each.split(","))}, mark)
        for step, loss, each, mark in lines
    }


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """One source that counts, which is easy to learn, and one of noise, which is not."""
    folder, random = tmp_path_factory.mktemp("pretrain"), np.random.default_rng(0)
    sizes = random.integers(3, 40, 60)
    ag.write_store(folder / "counting", ({"tokens": np.arange(n) % 4 + 2} for n in sizes))
    ag.write_store(folder / "noise", ({"tokens": random.integers(6, 24, n)} for n in sizes))
    sources = [f"{name}={folder / name}" for name in ("noise", "counting")]
    return [*sources, *OPTIONS, f"--checkpoints={folder / 'saved'}"]


def killed_in_training(arguments, folder):
    """The output of a run that is killed some steps after a checkpoint in the last argument."""
    (script := folder / "halting.py").write_text(HALTING)
    saved, lines = os.path.join(arguments[-1].partition("=")[2], str(SAVED_AT)), []
    with started(script, *arguments) as process:
        for line in process.stdout:
            lines.append(line)
            if line.startswith(f"step {KILLED_AFTER}:"):
                break
        deadline = time.monotonic() + 600
        while not os.path.exists(saved):
            assert process.poll() is None and time.monotonic() < deadline, lines
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    return "".join(lines)


@pytest.fixture(scope="module")
def runs(arguments, tmp_path_factory):
    """The output of two processes that are killed, and of the one that goes on."""
    killed = killed_in_training(arguments, tmp_path_factory.mktemp("script"))
    return killed, run("pretrain_flax.py", *arguments, "--processes=1", "--cpu-devices=1")


def test_one_process_goes_on_as_the_two_that_were_killed_would_have(runs):
    killed, resumed = map(printed, runs)
    assert "2 processes x 2 devices" in runs[0] and f"resuming at step {SAVED_AT}" in runs[1]
    assert list(killed) == list(range(KILLED_AFTER + 1))
    assert list(resumed) == list(range(SAVED_AT, STEPS))
    for step in range(SAVED_AT, KILLED_AFTER + 1):
        assert resumed[step][0] == pytest.approx(killed[step][0], abs=1e-3)
        assert resumed[step][1] == pytest.approx(killed[step][1], abs=1e-3)
        assert resumed[step][2] == killed[step][2]


def test_the_steps_are_those_of_a_plan_that_anneals_and_lengthens_its_rows(runs, arguments):
    example = import_example("pretrain_flax")
    batches = example.make_batches(example.parse(arguments)[1])
    steps = printed(runs[0]) | printed(runs[1])
    counting = []
    for number, batch in enumerate(batches):
        view = views.shift_rows(batch)
        assert view.inputs.shape == ((16, 8) if number < LENGTHEN_AT else (4, 32))
        assert steps[number][2] == f"{example.checksum(view.inputs):08x}"
        counting.append((batch["source_ids"][:, 0] == 1).mean())
    assert np.mean(counting[:ANNEAL_AT]) == pytest.approx(1 / 8, abs=0.05)
    assert np.mean(counting[ANNEAL_AT:]) == pytest.approx(3 / 4, abs=0.05)


def test_the_loss_by_source_shows_which_one_is_learnt(runs):
    first, (loss, last, _) = printed(runs[0])[0][1], printed(runs[1])[STEPS - 1]
    assert last["counting"] < 0.75 * first["counting"]
    assert last["counting"] < loss < last["noise"]

"""How a plan is fitted to MaxText or torchtitan. `make test-trainers` runs those themselves."""

import importlib

import numpy as np
import pytest

import agnoload as ag
from agnoload.adapters.fixed_shape import StepSize, for_evaluation, for_training, shifted
from agnoload.adapters.reading import Place

SOURCE = [{"tokens": np.arange(1, n + 1)} for n in [3, 8, 5, 2, 7] * 20]
LENGTHS = [len(example["tokens"]) for example in SOURCE]


def size(rows, length=8):
    return StepSize(rows, length, "batch", "length")


def packed(**options):
    return ag.Batches(SOURCE, ag.pack(LENGTHS, **{"max_tokens": 32, "row_length": 8} | options))


def fitted(batches, step, total, *shape):
    return for_training(Place(batches, step), size(*shape), step, total, "steps").batches


def ids(batches, steps):
    return sorted(int(n) for step in steps for n in batches.plan[step].indices)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_another_batch_size_repeats_and_misses_nothing(rows):
    before = packed(row_multiple=4)
    after = fitted(before, 5, 6, rows)
    assert after.plan.shapes_from(5) == [{"tokens": (rows, 8)}]
    assert sorted(ids(before, range(5)) + ids(after, range(5, len(after)))) == list(range(100))
    assert before.resume(after.state(6))[0].plan.fingerprint == after.plan.fingerprint


def test_each_stage_of_a_run_is_checked_by_its_own_steps():
    plan = packed(num_steps=20).plan.rebudget(at_step=10, row_length=16)
    batches = ag.Batches(SOURCE, plan)
    assert plan.shapes_from(0, 10) == [{"tokens": (4, 8)}] and plan.shapes_from(10, 10) == []
    assert fitted(batches, 0, 10, 4).plan is plan
    assert fitted(batches, 10, 20, 2, 16).plan is plan
    with pytest.raises(ValueError, match="rows of 16 tokens, but length is 8"):
        fitted(batches, 0, 11, 4)


def test_a_run_may_end_before_a_ramp_does():
    batches = packed(num_steps=20, max_tokens=ag.Schedule({0: 16, 10: 32}))
    for step, total in [(0, 5), (3, 5), (5, 20), (10, 20), (15, 20)]:
        assert fitted(batches, step, total, 4).plan is batches.plan


def test_steps_that_shrink_for_good_are_refused_since_a_restart_would_grow_them():
    batches = packed(num_steps=20, max_tokens=ag.Schedule({0: 32, 10: 16}))
    with pytest.raises(ValueError, match="steps of 2 rows, but batch gives 4"):
        fitted(batches, 0, 20, 4)
    assert fitted(batches, 0, 10, 4).plan is fitted(batches, 10, 20, 2).plan is batches.plan


@pytest.mark.parametrize("step", [3, 10])
def test_the_trainer_does_not_overrule_a_budget_in_the_config(step):
    batches = ag.Batches(SOURCE, packed(num_steps=20).plan.rebudget(at_step=10, max_tokens=64))
    with pytest.raises(ValueError, match=f"rebudget: {{at_step: {step}, max_tokens: 48}}"):
        fitted(batches, step, 20, 6)


@pytest.mark.parametrize("rows", [1, 3, 4, 64])
def test_an_evaluation_has_the_same_examples_at_any_batch_size(rows):
    batches = for_evaluation(packed(), size(rows), -1, "steps")
    assert ids(batches, range(len(batches))) == list(range(100))
    assert batches.plan.shapes == [{"tokens": (rows, 8)}]


def test_an_evaluation_by_steps_is_filled_up_or_refused():
    batches = packed(num_steps=2)
    assert for_evaluation(batches, size(8), 2, "steps") is batches
    with pytest.raises(ValueError, match="would hold other tokens"):
        for_evaluation(batches, size(2), -1, "steps")


def test_several_sequences_and_fractional_weights_are_refused():
    pairs = [{"source": [1, 2], "target": [3]}] * 4
    plan = ag.pack({"source": [2] * 4, "target": [1] * 4}, max_tokens=8, row_length=8)
    with pytest.raises(ValueError, match="one planned sequence"):
        fitted(ag.Batches(pairs, plan), 0, 1, 1)
    weighted = [{"tokens": [1, 2], "loss_mask": np.array([1, 0.5])}]
    with pytest.raises(ValueError, match="other than 0 and 1"):
        shifted(ag.Batches(weighted, ag.pack([2], max_tokens=8, row_length=8))[0], 8, None)


def test_a_missing_trainer_is_named_with_the_version_that_was_tested():
    with pytest.raises(ImportError, match=r"Install torchtitan==0\.4\.0"):
        importlib.import_module("agnoload.adapters.torchtitan")
    with pytest.raises(ImportError, match=r"Install maxtext==0\.2\.7"):
        importlib.import_module("agnoload.adapters.maxtext").main(["data.yaml", "steps=1"])

"""The nine promises, for every planner."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnoload as ag
from tests.plans import (
    PLANNERS,
    assert_once_an_epoch,
    assert_sound,
    build,
    ids,
    sentence_pairs,
    size_of,
    small_lengths,
)

every_planner = pytest.mark.parametrize("planner", PLANNERS)
multiples = st.sampled_from([1, 2, 6, 8])


@every_planner
@settings(max_examples=60)
@given(small_lengths(), multiples, st.integers(1, 5), st.booleans())
def test_every_example_comes_once_an_epoch_within_budget(planner, lengths, multiple, k, shuffle):
    plan = build(
        planner, lengths, k * multiple, row_multiple=multiple, shuffle=shuffle, num_epochs=2
    )
    assert_sound(plan, lengths)
    assert_once_an_epoch(plan, size_of(lengths), 2)
    budget = k * multiple * (1 if planner == "fixed" else 128)
    for shape in plan.shapes:
        assert all(r * w <= budget and r % multiple == 0 for r, w in shape.values())
    assert len(plan.shapes) <= {"bucket": 4, "uncapped": len(plan)}.get(planner, 1)


@every_planner
@settings(max_examples=25)
@given(small_lengths(), st.sampled_from([6, 8]))
def test_shards_join_into_the_step_on_any_number_of_hosts(planner, lengths, multiple):
    for step in build(planner, lengths, 2 * multiple, row_multiple=multiple)[:4]:
        for count in (1, 2, multiple):
            parts = [step.shard(index, count) for index in range(count)]
            each = step.num_rows // count
            assert all(part.shape == parts[0].shape and part.num_rows == each for part in parts)
            assert all(part.num_tokens == step.num_tokens for part in parts)
            assert np.array_equal(ids(parts), step.indices)
            rows = np.concatenate([part.rows + k * each for k, part in enumerate(parts)])
            assert np.array_equal(rows, step.rows)


@every_planner
@settings(max_examples=80)
@given(small_lengths(), multiples, st.integers(2, 9))
def test_no_step_is_a_runt_and_no_shard_is_empty(planner, lengths, multiple, k):
    plan = build(planner, lengths, k * multiple, row_multiple=multiple)
    count = size_of(lengths)
    for step in plan:
        if count >= multiple:
            assert all(len(step.shard(index, multiple).indices) for index in range(multiple))
        if 2 * count >= (k * multiple if planner == "fixed" else multiple):
            assert 2 * len(set(step.rows.tolist())) >= step.num_rows


@pytest.mark.parametrize("planner", ["bucket", "pack"])
def test_long_rows_leave_no_shard_empty_at_one_row_a_shard(planner):
    lengths = {"tokens": np.array([128] * 13 + [100] * 6 + [5] * 200)}
    for step in build(planner, lengths, 8, row_multiple=8):
        assert len(set(step.rows // (step.num_rows // 8))) == 8


@every_planner
def test_batch_mates_are_drawn_anew_each_epoch(planner):
    plan = build(planner, sentence_pairs(12_000), 8, num_epochs=2)
    home = np.zeros((2, 12_000), np.int64)
    for step in plan:
        home[step.epoch, step.indices] = step.number

    def pairs(labels):
        counts = np.unique(labels, return_counts=True)[1]
        return (counts * (counts - 1)).sum()

    repeated = pairs(home[0] * len(plan) + home[1]) / pairs(home[0])
    # Uncapped shapes are about one batch each, so only examples of equal lengths can move.
    assert repeated < (0.8 if planner == "uncapped" else 0.05)


def test_each_shape_is_spread_evenly_over_a_long_epoch():
    plan = ag.bucket(sentence_pairs(30_000), max_tokens=128, max_shapes=8)
    assert len(plan) > 2 * 2048  # steps are ordered in blocks of that size
    steps = list(plan)
    assert np.array_equal(np.sort(ids(steps)), np.arange(30_000))
    for shape in plan.shapes:
        seen = np.cumsum([step.shape == shape for step in steps])
        assert np.abs(seen - np.arange(1, len(steps) + 1) * seen[-1] / len(steps)).max() < 3


@every_planner
def test_concatenated_corpora_are_mixed_throughout(planner):
    order = ids(build(planner, sentence_pairs(8000), 8))
    assert all(abs((part < 4000).mean() - 0.5) < 0.06 for part in np.array_split(order, 8))


@every_planner
def test_steps_do_not_depend_on_the_order_of_access_or_the_length_of_the_run(planner):
    lengths = sentence_pairs(300)
    steps = list(build(planner, lengths, 8, num_epochs=3))
    endless = build(planner, lengths, 8, num_steps=10**12)
    assert len(endless) == 10**12 and endless[-1].number == 10**12 - 1
    for number in np.random.default_rng(0).permutation(len(steps)):
        assert endless[number] == steps[number]
    assert pickle.loads(pickle.dumps(endless))[5] == steps[5]
    assert_sound(build(planner, lengths, 8, num_steps=len(steps) // 2))
    assert_sound(build(planner, lengths, 8, num_steps=1))


@every_planner
def test_seed_and_epoch_are_hashed_together(planner):
    lengths = sentence_pairs(500)
    orders = [
        ids(s for s in build(planner, lengths, 8, seed=seed, num_epochs=2) if s.epoch == epoch)
        for seed in (0, 1)
        for epoch in (0, 1)
    ]
    assert len({order.tobytes() for order in orders}) == 4


@pytest.mark.parametrize("kind", [list, np.uint8, np.int16, np.uint64, ">i4"])
def test_dtype_and_dict_order_change_nothing(kind):
    lengths = sentence_pairs(300)
    other = {
        k: v.tolist() if kind is list else v.astype(kind) for k, v in reversed(lengths.items())
    }
    first, second = (ag.bucket(given, max_tokens=512) for given in (lengths, other))
    assert first.fingerprint == second.fingerprint and list(first) == list(second)


@every_planner
@settings(max_examples=30)
@given(small_lengths(), multiples)
def test_dropping_the_remainder_leaves_no_filler_and_is_counted(planner, lengths, multiple):
    try:
        plan = build(
            planner, lengths, multiple, row_multiple=multiple, remainder="drop", num_epochs=3
        )
    except ValueError as error:
        assert "leaves no steps" in str(error) and (
            planner == "pack" or size_of(lengths) < multiple
        )
        return
    assert_sound(plan, lengths)
    assert all(len(set(step.rows.tolist())) == step.num_rows for step in plan)
    assert len({(step.epoch, k) for step in plan for k in step.indices}) == len(ids(plan))
    assert plan.report().left_out == 3 * size_of(lengths) - len(ids(plan))


def test_the_core_imports_only_numpy():
    code = (
        "import sys, numpy; before = set(sys.modules); import agnoload, agnoload.ports;"
        "new = {name.partition('.')[0] for name in set(sys.modules) - before};"
        "print(sorted(n for n in new - sys.stdlib_module_names - {'numpy'} if n[0] != '_'))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['agnoload']\n"

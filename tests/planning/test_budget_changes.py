"""Schedules and `rebudget`."""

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
    rebudget,
    sentence_pairs,
    size_of,
    small_lengths,
)

every_planner = pytest.mark.parametrize("planner", PLANNERS)
PAIRS = sentence_pairs(240)


def rows_of_budget(step):
    """The step's size in rows of 128 tokens, or of one example in a fixed plan."""
    return max(r * w / (1 if name == "examples" else 128) for name, (r, w) in step.shape.items())


@every_planner
@settings(max_examples=30)
@given(
    small_lengths(),
    st.lists(st.tuples(st.floats(0, 1), st.integers(1, 3), st.integers(1, 4)), max_size=3),
)
def test_rebudget_keeps_the_past_and_repeats_or_misses_nothing(planner, lengths, changes):
    plan = build(planner, lengths, 8, row_multiple=4, num_epochs=2)
    for when, k, multiple in changes:
        at = int(when * len(plan))
        changed = rebudget(plan, at, k * multiple, row_multiple=multiple)
        assert changed[:at] == plan[:at]
        for step in changed[at:]:
            assert rows_of_budget(step) <= k * multiple and step.num_rows % multiple == 0
        plan = changed
    assert_sound(plan, lengths)
    assert_once_an_epoch(plan, size_of(lengths), 2)


@every_planner
def test_rebudget_counts_what_a_dropped_remainder_leaves_out(planner):
    plan = build(planner, PAIRS, 3, remainder="drop", num_epochs=3)
    for at in range(0, len(plan), max(len(plan) // 12, 1)):
        changed = rebudget(plan, at, 7)
        assert_sound(changed)
        assert len({(s.epoch, k) for s in changed for k in s.indices}) == len(ids(changed))
        assert changed.report().left_out == 3 * 240 - len(ids(changed))


@every_planner
@pytest.mark.parametrize("remainder", ["pad", "drop"])
@pytest.mark.parametrize(("unit", "scale"), [("steps", 1), ("examples", 37), ("tokens", 700)])
def test_a_schedule_changes_the_budget_at_its_thresholds(planner, remainder, unit, scale):
    stages = {0: 2, 3 * scale: 4, 3 * scale + 1: 6, 11 * scale: 8, 10**9: 16}
    schedule = ag.Schedule(stages, unit=unit)
    if planner == "fixed" and unit == "tokens":
        with pytest.raises(ValueError, match="unit='examples'"):
            build(planner, PAIRS, schedule)
        return
    plan = build(planner, PAIRS, schedule, row_multiple=2, remainder=remainder, num_epochs=4)
    assert_sound(plan, PAIRS)
    if remainder == "pad":
        assert_once_an_epoch(plan, 240, 4)
    spent, budgets = 0, []
    for step in plan:
        budgets.append(stages[max(at for at in stages if at <= spent)])
        assert rows_of_budget(step) <= budgets[-1]
        assert planner not in ("fixed", "pack") or step.num_rows == budgets[-1]
        spent += {"steps": 1, "examples": len(step.indices), "tokens": budgets[-1] * 128}[unit]
    assert budgets[0] == 2 and budgets[-1] == 8


def test_the_ramp_is_megatrons():
    plan = ag.fixed(10**6, batch_size=ag.Schedule.ramp(start=16, increment=8, final=72, over=5000))
    consumed = 0
    for step in plan[:200]:
        expected = 72 if consumed > 5000 else 16 + 8 * int(consumed / (5000 / 7))
        assert step.num_examples == expected
        consumed += expected


def test_new_hosts_keep_the_schedule_and_a_new_budget_ends_it():
    plan = ag.fixed(1000, batch_size=ag.Schedule({0: 24, 4: 48, 8: 96}), row_multiple=8)
    moved = plan.rebudget(at_step=2, row_multiple=6)
    assert [step.num_rows for step in moved[:9]] == [24] * 4 + [48] * 4 + [96]
    shrunk = moved.rebudget(at_step=5, batch_size=12)
    assert {step.num_rows for step in shrunk[5:]} == {12}
    assert shrunk.shapes_from(5) == [{"examples": (12, 1)}]
    assert {step.num_rows for step in shrunk.rebudget(at_step=3, batch_size=6)[3:]} == {6}
    assert np.array_equal(np.sort(ids(shrunk)), np.arange(1000))


def test_a_ramp_of_very_many_stages_is_answered_or_refused_at_once():
    with pytest.raises(ValueError, match="100,000,000 stages, and the most is 100,000"):
        ag.Schedule.ramp(start=1, increment=1, final=10**8, over=10**12)
    steep = ag.Schedule.ramp(start=1, increment=1, final=10**8, over=3)
    assert steep.stages == ((0, 1), (1, 33_333_334), (2, 66_666_667), (3, 10**8))
    assert ag.Schedule.ramp(start=1, increment=1, final=9, over=0).stages == ((0, 9),)

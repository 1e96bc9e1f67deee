"""`rebudget(row_length=, restart=True)`."""

import json
from itertools import product

import numpy as np
import pytest

import agnoload as ag

LENGTHS = np.random.default_rng(0).integers(100, 900, 60)
EDGES = np.append(0, LENGTHS.cumsum())


def make(planner, is_mixed=False, **options):
    lengths = (
        ag.mix({"a": LENGTHS[:40], "b": LENGTHS[40:]}, weights=[1, 1]) if is_mixed else LENGTHS
    )
    own = {"too_long": "split"} if planner is ag.pack else {}
    return planner(lengths, max_tokens=512, row_length=32, **own, **options)


def uses(steps, of_pass=None):
    counts = np.zeros(EDGES[-1], int)
    for step in steps:
        firsts = EDGES[step.indices] + step.starts["tokens"]
        for first, size, number in zip(firsts, step.lengths["tokens"], step.passes, strict=True):
            counts[first : first + size] += of_pass in (None, number)
    return counts


@pytest.mark.parametrize(
    ("planner", "remainder", "shuffle"),
    list(product([ag.chunk, ag.pack], ["pad", "drop"], [True, False])),
)
def test_a_restart_begins_a_whole_pass_and_counts_what_it_repeats(planner, remainder, shuffle):
    plan = make(planner, remainder=remainder, shuffle=shuffle, num_steps=80)
    changed = plan.rebudget(at_step=45, row_length=256, restart=True)
    assert changed[44] == plan[44] and changed[45].shape == {"tokens": (2, 256)}
    assert {number for step in changed[45:] for number in step.passes} == {1}
    before, after = uses(changed[:45]), uses(changed[45:])
    assert after.max() == 1
    (change,) = changed.report().changes
    assert change.repeated == pytest.approx(before @ after, rel=0.12)
    assert f"about {change.repeated:,} tokens come again" in repr(changed.report())
    longer = make(planner, remainder=remainder, shuffle=shuffle, num_steps=150)
    longer = longer.rebudget(at_step=45, row_length=256, restart=True)
    assert (uses(longer, 1) == 1).mean() >= (1 if remainder == "pad" else 0.98)
    assert longer.report().changes[0].repeated == pytest.approx(before.sum(), rel=0.02)
    assert longer.find(7) == [step.number for step in longer if 7 in step.indices]


@pytest.mark.parametrize("planner", [ag.chunk, ag.pack])
def test_the_report_names_restart_where_only_short_pieces_are_left(planner):
    plan = make(planner)
    at_step = len(plan) * 9 // 10
    short, whole = (
        plan.rebudget(at_step=at_step, row_length=256, restart=r) for r in (False, True)
    )
    assert "restart=True" in repr(short.report())
    for other in (whole, *(plan.rebudget(at_step=0, row_length=n) for n in (16, 256))):
        assert "restart=True" not in repr(other.report())
    means = [np.mean([s.lengths["tokens"].mean() for s in p[at_step:]]) for p in (short, whole)]
    assert means[1] > 3 * means[0]
    assert abs(len(whole) - len(plan)) <= 2


@pytest.mark.parametrize(("planner", "is_mixed"), [*product([ag.chunk, ag.pack], [False, True])])
def test_states_files_and_later_changes_keep_a_restart(planner, is_mixed, tmp_path):
    first = make(planner, is_mixed, num_steps=200)
    plain = first.rebudget(at_step=10, row_length=64)
    assert "restart" not in json.dumps(plain.state(20))
    plan = plain.rebudget(at_step=20, row_length=64, restart=True)
    plan = plan.rebudget(at_step=20, max_tokens=1024).rebudget(at_step=30, row_length=128)
    assert (uses(plan[20:], 1) == 1).all() and uses(plan[20:], 0).sum() == 0
    plan.save(tmp_path / "plan")
    resumed, _ = first.resume(json.loads(json.dumps(plan.state(25))))
    for again in (resumed, ag.Plan.load(tmp_path / "plan")):
        assert again == plan and again[18:34] == plan[18:34]
        assert again.report() == plan.report()


def test_the_first_row_after_a_restart_has_no_context():
    plan = make(ag.chunk, overlap=4, remainder="drop", shuffle=False)
    step = plan.rebudget(at_step=9, row_length=64, restart=True)[9]
    assert step.context[:2].tolist() == [0, 4]


def test_a_restart_needs_a_row_length_and_counts_towards_max_passes():
    with pytest.raises(ValueError, match="Pass row_length too"):
        make(ag.chunk).rebudget(at_step=9, max_tokens=1024, restart=True)
    plan = ag.chunk(ag.mix({"a": LENGTHS}, max_passes=1), max_tokens=512, row_length=32)
    assert plan.rebudget(at_step=0, row_length=64, restart=True).report().changes[0].repeated == 0
    with pytest.raises(ValueError, match="max_passes=1"):
        plan.rebudget(at_step=9, row_length=64, restart=True)

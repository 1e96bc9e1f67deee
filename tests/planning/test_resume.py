import json

import pytest
from hypothesis import given, settings

import agnoload as ag
from tests.plans import PLANNERS, build, rebudget, sentence_pairs, small_lengths

every_planner = pytest.mark.parametrize("planner", PLANNERS)
PAIRS = sentence_pairs(200)


def stored(state):
    return json.loads(json.dumps(state))


@every_planner
@settings(max_examples=6)
@given(small_lengths())
def test_a_run_resumes_at_every_step_and_again_from_there(planner, lengths):
    fresh = build(planner, lengths, ag.Schedule({0: 8, 2: 24}), num_epochs=2)
    plan = rebudget(fresh, len(fresh) // 2, 16)
    steps = list(plan)
    for number in range(len(plan) + 1):
        resumed, start = fresh.resume(stored(plan.state(number)))
        assert start == number and len(resumed) == len(plan)
        assert resumed[start : start + 2] == steps[start : start + 2]
        later = (number + len(plan)) // 2
        again, start = fresh.resume(stored(resumed.state(later)))
        assert start == later and again[start : start + 2] == steps[start : start + 2]
        assert again.fingerprint == plan.fingerprint


@every_planner
@pytest.mark.parametrize("longer", [{"num_epochs": 3}, {"num_steps": 500}])
def test_a_finished_run_can_be_extended(planner, longer):
    short = rebudget(build(planner, PAIRS, 8), 2, 4)
    plan, start = build(planner, PAIRS, 8, **longer).resume(stored(short.state(len(short))))
    assert plan[:start] == list(short) and plan[start].epoch == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"max_tokens": 1024}, "max_tokens was 512, and is now 1024"),
        ({"row_multiple": 2}, "row_multiple"),
        ({"max_shapes": None}, "max_shapes was 16, and is now None"),
        ({"shuffle": False}, "shuffle"),
        ({"too_long": "truncate", "keep_last": True}, "keep_last"),
        ({"lengths": {k: v[::-1] for k, v in PAIRS.items()}}, "lengths differ"),
        ({"lengths": sentence_pairs(201)}, "200 examples, and this has 201"),
        ({"num_steps": 2}, "only 2 steps"),
    ],
)
def test_a_mismatch_is_refused_by_name(change, named):
    options = {"lengths": PAIRS, "max_tokens": 512}
    with pytest.raises(ValueError, match=named):
        ag.bucket(**options | change).resume(ag.bucket(**options).state(3))


def test_a_scripted_rebudget_survives_a_resume_from_before_it():
    plan = ag.fixed(100, batch_size=8)
    scripted = plan.rebudget(at_step=5, batch_size=4)
    for state in (plan.state(3), scripted.state(3), scripted.state(9)):
        assert list(scripted.resume(state)[0]) == list(scripted)
    with pytest.raises(ValueError, match="changes its budget at step 5"):
        scripted.resume(plan.state(9))


def test_the_state_stays_small_with_many_sources_and_stages():
    sources = ag.mix({f"source {k}": 100 + k for k in range(300)}, temperature=2)
    plan = ag.fixed(sources, batch_size=ag.Schedule({k: 8 + k for k in range(200)}))
    assert len(json.dumps(plan.rebudget(at_step=3, batch_size=4).state(5))) < 1024


def test_a_damaged_state_gives_a_clear_error():
    plan = ag.fixed(100, batch_size=8)
    state = stored(plan.rebudget(at_step=5, batch_size=4).state(7))
    for junk in (None, "text", [], -1, 2.5, {"a": 1}, [[1]], 10**30, True):
        with pytest.raises(ValueError, match="not the state"):
            plan.resume(junk)
        for key in state:
            with pytest.raises(ValueError):
                plan.resume({**state, key: junk})
    for key in state.keys() - {"tables"}:  # The first release's states have no "tables".
        with pytest.raises(ValueError):
            plan.resume({k: v for k, v in state.items() if k != key})
    with pytest.raises(ValueError, match="Upgrade"):
        plan.resume({**state, "ordering": 2})


def test_plans_compare_by_value():
    def plan(**options):
        return ag.bucket([3, 9, 4, 10], max_tokens=20, **options)

    assert plan() == plan() and len({plan(), plan()}) == 1
    assert plan() not in (plan(seed=1), plan(num_epochs=2), None)


def test_a_state_notices_tables_that_were_fitted_in_another_way(monkeypatch):
    state = ag.bucket(PAIRS, max_tokens=512).state(3)
    monkeypatch.setattr("agnoload.planning.bucket._SLOTS_TO_STEPS", 0)
    refitted = ag.bucket(PAIRS, max_tokens=512)
    with pytest.raises(ValueError, match="other tables were fitted"):
        refitted.resume(state)
    assert refitted.resume({key: state[key] for key in state.keys() - {"tables"}})[1] == 3


def test_a_new_budget_before_the_resumed_step_is_refused():
    plan = ag.fixed(100, batch_size=8)
    with pytest.raises(ValueError, match=r"resumed at step 6.*at_step=6 or later"):
        plan.resume(plan.state(6))[0].rebudget(at_step=2, batch_size=4)


def test_a_script_may_repeat_the_changes_of_its_state():
    def scripted(plan):
        return plan.rebudget(at_step=2, batch_size=4).skip(at_step=3, steps=1)

    plan = ag.fixed(100, batch_size=8)
    assert scripted(plan.resume(scripted(plan).state(6))[0]) == scripted(plan)


@pytest.mark.parametrize(
    ("count", "named"),
    [(2, r"order \['s0', 's1'\], and are now in the order \['s1', 's0'\]"), (40, "another order")],
)
def test_sources_in_another_order_are_named_as_that(count, named):
    sources = [(f"s{k}", [k + 1] * 3) for k in range(count)]
    old, new = (ag.bucket(ag.mix(dict(each)), max_tokens=64) for each in (sources, sources[::-1]))
    with pytest.raises(ValueError, match=named):
        new.resume(old.state(1))


@pytest.mark.parametrize("overlap", [2, 3, 4])
def test_find_sees_rows_that_reach_into_later_passes(overlap):
    for lengths in ([6, 4, 6, 3, 2, 5], [1, 2]):
        for steps in range(20, 28):
            options = {"remainder": "drop", "num_steps": steps, "seed": 23, "overlap": overlap}
            plan = ag.chunk(lengths, max_tokens=5, row_length=5, **options)
            held = [step.indices for step in plan]
            for example in range(len(lengths)):
                assert plan.find(example) == [n for n in range(steps) if example in held[n]]

"""`too_long` by feature, sources that lack a feature, and what the outline says of a plan."""

import pickle

import pytest

import agnoload as ag
from tests.compatibility import cases
from tests.plans import ids

LENGTHS = {"patches": [2, 9, 2, 9, 0], "tokens": [3, 3, 12, 12, 8]}


def plan_with(planner, lengths=LENGTHS, **options):
    if planner == "pack":
        return ag.pack(lengths, max_tokens=16, row_length=8, **options)
    return ag.bucket(lengths, max_tokens=16, max_length=8, **options)


def spans(plan, name):
    return {
        int(index): (start, length)
        for step in plan
        for index, start, length in zip(
            step.indices, step.starts[name], step.lengths[name], strict=True
        )
    }


def copies(plan, tmp_path):
    plan.save(tmp_path / "plan")
    loaded = ag.Plan.load(tmp_path / "plan")
    plans = [plan, loaded, *(pickle.loads(pickle.dumps(each)) for each in (plan, loaded))]
    changed = [each.rebudget(at_step=1, max_tokens=32) for each in plans]
    changed += [each.remix(at_step=1, weights=[1]) for each in plans]
    return [*plans, *changed, *(each.resume(changed[0].state(1))[0] for each in plans)]


@pytest.mark.parametrize("planner", ["bucket", "pack"])
class TestTooLong:
    def test_each_feature_has_its_own_action(self, planner):
        plan = plan_with(planner, too_long={"tokens": "truncate", "patches": "drop"})
        assert spans(plan, "tokens") == {0: (0, 3), 2: (0, 8), 4: (0, 8)}
        assert (plan.report().too_long, plan.report().truncated) == (2, 1)
        plan = plan_with(planner, too_long={"tokens": "truncate_start", "patches": "truncate"})
        assert (spans(plan, "tokens")[3], spans(plan, "patches")[3]) == ((4, 8), (0, 8))

    def test_a_feature_that_is_left_out_is_an_error(self, planner):
        with pytest.raises(ValueError, match=r"1 example is longer .* in 'patches'.*example 1,"):
            plan_with(planner, too_long={"tokens": "drop"})

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"too_long": {"token": "drop"}}, "unknown feature 'token'"),
            ({"too_long": {"tokens": "cut"}}, "'cut' is unknown"),
            ({"too_long": {"tokens": "split", "patches": "drop"}}, "splits only some"),
            ({"too_long": {"tokens": "drop"}, "keep_last": True}, "about truncation"),
        ],
    )
    def test_bad_input_is_refused(self, planner, options, message):
        with pytest.raises(ValueError, match=message):
            plan_with(planner, **options)

    def test_only_a_string_leaves_truncation_unnamed(self, planner, tmp_path):
        lengths = ag.mix({"a": {"patches": [2, 9, 2], "tokens": [3, 3, 8]}})
        plain = plan_with(planner, lengths, too_long="truncate")
        named = plan_with(planner, lengths, too_long=dict.fromkeys(LENGTHS, "truncate"))
        assert plain.state(1) == named.state(1) and list(plain) == list(named)
        assert {p.outline.truncated_unnamed for p in copies(plain, tmp_path)} == {("patches",)}
        assert {p.outline.truncated_unnamed for p in copies(named, tmp_path)} == {()}


def test_a_new_row_length_applies_each_action_again(tmp_path):
    plan = plan_with("pack", too_long={"tokens": "truncate", "patches": "drop"})
    plan.save(tmp_path / "plan")
    longer = ag.Plan.load(tmp_path / "plan").rebudget(at_step=1, row_length=10)
    assert sorted(ids(longer)) == [0, 1, 2, 3, 4] and spans(longer, "tokens")[3] == (0, 10)
    whole = ag.pack(LENGTHS, max_tokens=12, row_length=12, too_long="truncate")
    assert whole.outline.truncated_unnamed == ()
    assert whole.rebudget(at_step=1, row_length=10).outline.truncated_unnamed == ("tokens",)


@pytest.mark.parametrize("name", cases.SAVED)
def test_a_released_plan_file_has_a_seed_and_no_unnamed_truncation(name):
    plan = ag.Plan.load(cases.GOLDEN / f"{name}.plan")
    assert plan.outline.truncated_unnamed == ()
    assert plan.outline.seed == plan.state(0)["options"].get("seed", 0)


@pytest.mark.parametrize("planner", ["bucket", "pack"])
def test_an_unshuffled_plan_keeps_its_seed_and_ignores_it(planner, tmp_path):
    lengths = ag.mix({"a": [8, 8, 8, 3]})
    first, second = (plan_with(planner, lengths, shuffle=False, seed=seed) for seed in (0, 5))
    assert first.state(1) == second.state(1) and list(first) == list(second)
    outlines = [plan.outline for plan in copies(second, tmp_path)]
    assert {(each.planner, each.seed, each.shuffle) for each in outlines} == {(planner, 5, False)}


@pytest.mark.parametrize("planner", ["bucket", "pack"])
def test_a_sequence_that_a_source_lacks_is_empty(planner):
    images, text = {"patches": [4, 6], "tokens": [3, 5]}, {"tokens": [7, 2, 8]}
    plan = plan_with(planner, ag.mix({"text": text, "images": images}), num_epochs=3)
    filled = ag.mix({"text": {**text, "patches": [0, 0, 0]}, "images": images})
    assert list(plan) == list(plan_with(planner, filled, num_epochs=3))
    assert [spans(plan, "patches")[k][1] for k in range(5)] == [0, 0, 0, 4, 6]
    later = plan.remix(at_step=1, weights=[0, 0, 1], add={"more": [5, 6]})
    assert spans(later, "patches")[6] == (0, 0) and spans(later, "tokens")[6] == (0, 6)
    assert list(plan.resume(later.state(2), add={"more": [5, 6]})[0]) == list(later)
    with pytest.raises(ValueError, match="has the features"):
        plan.remix(at_step=1, weights=[0, 0, 1], add={"more": {"tokens": [5], "audio": [1]}})

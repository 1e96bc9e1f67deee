"""`progress`, and the options of `mix` that say what is shared out and how often."""

import json
import pickle

import numpy as np
import pytest

import agnoload as ag

RNG = np.random.default_rng(0)
SOURCES = {name: RNG.integers(1, 40, size) for name, size in {"a": 300, "b": 60, "c": 90}.items()}
TEXT = {"tokens": np.full(400, 10)}
PICTURES = {"tokens": np.full(400, 10), "patches": np.full(400, 30)}
PLANNERS = {
    "bucket": lambda lengths, **more: ag.bucket(lengths, max_tokens=256, max_shapes=4, **more),
    "pack": lambda lengths, **more: ag.pack(lengths, max_tokens=256, row_length=64, **more),
    "chunk": lambda x, **more: ag.chunk(x, max_tokens=256, row_length=64, overlap=1, **more),
    "fixed": lambda lengths, **more: ag.fixed(lengths, batch_size=12, **more),
}


def two(**options):
    return ag.mix({name: SOURCES[name] for name in "ab"}, **options)


@pytest.mark.parametrize("planner", PLANNERS)
def test_progress_is_what_the_steps_hold(planner):
    plan = PLANNERS[planner](two(weights=[1, 1]), num_steps=60)
    plan = plan.remix(at_step=15, weights=[1, 2, 3], add={"c": SOURCES["c"]})
    plan = plan.skip(at_step=25, steps=4)
    if planner in ("pack", "chunk"):
        plan = plan.rebudget(at_step=35, row_length=128)
        plan = plan.rebudget(at_step=45, row_length=256, restart=True)
    for step in (0, 7, 15, 25, 26, 60, 30, 59):
        told, steps = plan.progress(step), plan[:step]
        assert told == pickle.loads(pickle.dumps(plan)).progress(step) and list(told) == [*"abc"]
        for number, (name, (tokens, examples, passes)) in enumerate(told.items()):
            held = [n for s in steps for n in s.lengths[plan.features[0]][s.sources == number]]
            assert tokens == ({} if planner == "fixed" else {"tokens": sum(held)})
            if planner == "chunk":
                assert passes == pytest.approx(sum(held) / SOURCES[name].sum(), rel=0.02)
            else:
                assert examples == len(held)
            assert passes == pytest.approx(examples / len(SOURCES[name]), abs=0.01)
    with pytest.raises(ValueError, match="step=61 is out of range"):
        plan.progress(61)


def test_progress_far_into_a_run_of_one_data_set():
    plan = ag.chunk([1000] * 8, max_tokens=400, row_length=100, remainder="drop", num_steps=10**12)
    assert plan.progress(10**11) == {"data": ({"tokens": 4 * 10**13}, 4 * 10**10, 5 * 10**9)}


@pytest.mark.parametrize("planner", PLANNERS)
def test_max_passes_refuses_just_the_plans_that_repeat_more(planner):
    def passes(plan):
        return 1 + max(step.passes[step.sources == 1].max(initial=0) for step in plan)

    outcomes = set()
    for num_steps in range(10, 40, 2):
        free = PLANNERS[planner](two(weights=[1, 1]), num_steps=num_steps)
        try:
            capped = PLANNERS[planner](two(weights=[1, 1], max_passes=2), num_steps=num_steps)
        except ValueError as error:
            assert "the source 'b'" in str(error) and "max_passes=2." in str(error)
            assert passes(free) > 2
            outcomes.add("refused")
        else:
            assert capped == free and capped.state(5) == free.state(5)
            assert free.progress(num_steps)["b"].passes < 2.06
            outcomes.add("made")
    assert outcomes == {"refused", "made"}
    for remainder in ("pad", "drop"):
        PLANNERS[planner](two(max_passes=3), num_epochs=3, remainder=remainder)


def test_max_passes_holds_through_changes_groups_and_files(tmp_path):
    PLANNERS["pack"](two(max_passes=1.5), num_steps=32).save(tmp_path / "plan")
    plan = ag.Plan.load(tmp_path / "plan")
    for change, name in [
        (lambda: plan.remix(at_step=5, weights=[0, 1]), "b"),
        (lambda: plan.remix(at_step=5, weights=[0, 0, 1], add={"c": SOURCES["c"]}), "c"),
        (lambda: plan.rebudget(at_step=5, max_tokens=1024), "a"),
        (lambda: plan.skip(at_step=5, steps=30), "a"),
    ]:
        with pytest.raises(ValueError, match=f"through the source '{name}'.*max_passes=1.5"):
            change()
    for outer, inner in [({"ab/b": 1}, None), ({"ab": 1}, None), (9, 1), (None, {"b": 1})]:
        members = {"ab": two(weights=[1, 9], max_passes=inner), "c": SOURCES["c"]}
        with pytest.raises(ValueError, match="the source 'ab/b'"):
            PLANNERS["pack"](ag.mix(members, max_passes=outer))
    PLANNERS["pack"](two(weights=[1, 9], max_passes={"a": 1}))
    for wrong in (0, -1, "2", {"d": 1}):
        with pytest.raises(ValueError, match="max_passes"):
            two(max_passes=wrong)


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_feature_says_whose_tokens_are_shared_out(planner, tmp_path):
    def make(**options):
        mixed = ag.mix({"text": TEXT, "pictures": PICTURES}, weights=[1, 1], **options)
        return PLANNERS[planner](mixed, num_steps=200)

    def text_share(steps):
        return np.mean(np.concatenate([step.sources for step in steps]) == 0)

    summed, plan = make(), make(feature="tokens")
    assert text_share(summed) == pytest.approx(0.8, abs=0.01)
    assert text_share(plan) == pytest.approx(0.5, abs=0.01)
    assert plan.report().sources[0].share == pytest.approx(0.5, abs=0.01)
    if planner != "fixed":
        shares = summed.report().sources[1].feature_shares
        assert shares == pytest.approx({"patches": 1, "tokens": 0.2}, abs=0.01)
        assert "of patches  of tokens" in repr(summed.report())
    with pytest.raises(ValueError, match="mixture was"):
        summed.resume(plan.state(3))
    plan.save(tmp_path / "plan")
    add = {"more": ag.mix({"text": TEXT, "pictures": PICTURES})}
    later = ag.Plan.load(tmp_path / "plan").remix(at_step=9, weights=[2, 0, 2], add=add)
    drawn = np.bincount(np.concatenate([step.sources for step in later[9:]]))
    assert drawn / drawn.sum() == pytest.approx([0.5, 0, 0.25, 0.25], abs=0.02)
    assert plan.resume(json.loads(json.dumps(later.state(20))), add=add)[0] == later


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature": "text"}, "feature='text' is unknown"),
        ({"feature": "patches"}, "'text' has no 'patches'"),
        ({"feature": "tokens", "by": "examples"}, "Leave one out"),
    ],
)
def test_a_feature_that_cannot_be_shared_out(options, message):
    with pytest.raises(ValueError, match=message):
        ag.mix({"text": TEXT, "pictures": PICTURES}, **options)

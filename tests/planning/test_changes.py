"""A run that changes course: new weights and sources, new row lengths, and skips."""

import json
import pickle
from itertools import pairwise

import numpy as np
import pytest

import agnoload as ag
from agnoload.planning.plan import check_same_past
from tests.plans import assert_sound

PLANNERS = ["chunk", "pack", "pack drop", "bucket", "fixed"]


def documents(rng, longest=40):
    count = int(rng.choice([1, 3, 30, 120]))
    lengths = (rng.random(count) ** rng.choice([1, 3]) * longest).astype(int)
    lengths[0] = rng.integers(1, 8)  # Every source has something that every row length holds.
    return lengths


def planned(planner, lengths, **options):
    if planner == "fixed":
        return ag.fixed(lengths, batch_size=4, **options)
    if planner == "bucket":
        return ag.bucket(lengths, max_tokens=256, max_shapes=3, **options)
    options |= {"max_tokens": 128, "row_length": 16}
    if planner == "chunk":
        return ag.chunk(lengths, **options)
    return ag.pack(lengths, too_long="drop" if planner == "pack drop" else "split", **options)


def stored(state):
    return json.loads(json.dumps(state))


def random_course(planner, rng, mixed):
    """A plan after a few random changes, a function that builds its start, and its sources."""
    sources = {name: documents(rng) for name in "abc"[: 3 if mixed else 1]}
    weights = rng.choice([0, 1, 5], 3) + np.array([1, 0, 0]) if rng.random() < 0.6 else None
    lengths = ag.mix(sources, weights=weights) if mixed else sources["a"]
    if planner == "fixed" and not mixed:
        lengths = len(lengths)
    options = {
        "seed": int(rng.integers(99)),
        "shuffle": rng.random() < 0.8,
        "row_multiple": int(rng.choice([1, 2])),
        "remainder": "drop" if (mixed or planner == "chunk") and rng.random() < 0.4 else "pad",
        "ordering": int(rng.choice([1, 2, 2])),
    }
    by_epochs = options["remainder"] == "pad" and rng.random() < 0.5
    options |= {"num_epochs": 3} if by_epochs else {"num_steps": 40}

    def build():
        return planned(planner, lengths, **options)

    plan, at, added, skipped = build(), 0, {}, False
    for _ in range(rng.integers(1, 6)):
        at = int(rng.integers(at, min(at + 12, len(plan)) + 1))
        sorts = ["budget", "skip"] + ["remix", "add"] * mixed
        sort = rng.choice(sorts + ["rows"] * 2 * (planner not in ("bucket", "fixed")))
        if sort == "budget":
            budget = {"batch_size": 6} if planner == "fixed" else {"max_tokens": 192}
            changed = plan.rebudget(at_step=at, **budget)
        elif sort == "rows":
            changed = plan.rebudget(at_step=at, row_length=int(rng.choice([8, 11, 32, 64])))
        elif sort == "skip":
            if at + 3 >= len(plan):
                continue
            changed, skipped = plan.skip(at_step=at, steps=2), True
            moved = zip(changed[at:], plan[at + 2 :], strict=False)
            assert all(np.array_equal(a.indices, b.indices) for a, b in moved)
        else:
            add = {f"new{len(added)}": documents(rng, 90)} if sort == "add" else None
            added |= add or {}
            names = [*sources, *added]
            weights = rng.choice([0, 0.3, 4], len(names))
            weights[rng.integers(len(names))] = 1
            changed = plan.remix(
                at_step=at, weights=dict(zip(names, weights, strict=True)), add=add
            )
        assert changed[:at] == plan[:at]
        plan = changed
    return plan, build, sources, added, skipped


def token_uses(steps, lengths):
    """[passes, tokens]: how often each token comes in each pass."""
    edges = np.r_[0, np.cumsum(lengths)]
    uses = np.zeros((1 + max(int(step.passes.max()) for step in steps), edges[-1] + 1), int)
    for step in steps:
        first = edges[step.indices] + step.starts["tokens"]
        np.add.at(uses, (step.passes, first), 1)
        np.add.at(uses, (step.passes, first + step.lengths["tokens"]), -1)
    return uses.cumsum(axis=1)[:, :-1]


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_random_changes_keep_every_promise_and_resume_at_every_step(planner, mixed, seed, tmp_path):
    rng = np.random.default_rng([seed, mixed, PLANNERS.index(planner)])
    plan, build, sources, added, skipped = random_course(planner, rng, mixed)
    every = [*sources.values(), *added.values()]
    lengths, steps = np.concatenate(every), list(plan)
    source_of = np.repeat(np.arange(len(every)), [len(each) for each in every])
    assert_sound(plan, {"tokens": lengths})
    assert all(np.array_equal(step.sources, source_of[step.indices]) for step in steps)

    # Nothing comes twice in a pass, and a source's next pass starts only when one is complete.
    if planner in ("bucket", "fixed"):
        pairs = np.concatenate([np.array([step.indices, step.passes]) for step in steps], axis=1)
        assert np.unique(pairs, axis=1).shape == pairs.shape
        for example in np.unique(pairs[0]) if not skipped else ():
            passes = pairs[1, pairs[0] == example]
            assert passes.tolist() == list(range(len(passes)))
    else:
        uses, of_token = token_uses(steps, lengths), source_of.repeat(lengths)
        assert uses.max() == 1
        for source in range(len(every)) if not skipped else ():
            own = uses[:, (of_token == source) & (lengths.repeat(lengths) <= 8)]
            own = own if planner == "pack drop" else uses[:, of_token == source]
            started = np.flatnonzero(own.any(axis=1)).max(initial=0)
            assert own[:started].all()
            by_step = [step.passes[step.sources == source] for step in steps]
            by_step = [passes for passes in by_step if len(passes)]
            assert all(a.max() <= b.min() for a, b in pairwise(by_step))

    for example in rng.integers(len(lengths), size=6).tolist():
        holding = [step.number for step in steps if example in step.indices]
        assert plan.find(example) == holding
        start = min(5, len(plan))
        assert plan.find(example, start, 20) == [n for n in holding if start <= n < 20]
    assert plan.kept_examples().tolist() == sorted({k for s in steps for k in s.indices.tolist()})

    resumed = build()
    for number in range(len(plan) + 1):
        start_from = build() if number % 16 == 0 else resumed
        resumed, start = start_from.resume(stored(plan.state(number)), add=added or None)
        assert start == number and resumed == plan
        assert resumed[start : start + 1] == steps[start : start + 1]
    plan.save(tmp_path / "plan")
    loaded = ag.Plan.load(tmp_path / "plan")
    for copy in (loaded, pickle.loads(pickle.dumps(loaded)), pickle.loads(pickle.dumps(plan))):
        assert list(copy) == steps and copy.state(len(plan)) == plan.state(len(plan))
    assert loaded.report() == plan.report()


LONG = np.random.default_rng(0).integers(1, 300, 400)
SOURCES = {"web": LONG, "code": LONG[:90][::-1]}


@pytest.mark.parametrize("planner", ["chunk", "pack"])
@pytest.mark.parametrize("lengths", [LONG, ag.mix(SOURCES)])
@pytest.mark.parametrize("widths", [(64, 8), (5, 100, 17)])
def test_epochs_stay_exact_through_new_row_lengths(planner, lengths, widths):
    plan = planned(planner, lengths, num_epochs=2)
    for width in widths:
        plan = plan.rebudget(at_step=len(plan) * widths.index(width) // 7 + 9, row_length=width)
    joined = LONG if lengths is LONG else np.concatenate(list(SOURCES.values()))
    assert all((step.passes == step.epoch).all() for step in plan)
    assert (token_uses(list(plan), joined) == 1).all()


def test_longer_rows_join_unread_neighbours_and_the_report_says_how_long_they_are():
    plan = ag.pack([4000], max_tokens=400, row_length=100, too_long="split", shuffle=False)
    longer = plan.rebudget(at_step=2, row_length=400)
    assert {int(n) for step in longer[2:] for n in step.lengths["tokens"]} == {400}
    (change,) = longer.report().changes
    assert (change.at_step, change.pieces, change.longest_piece) == (2, 8, 400)
    assert "at step 2: row_length=400; the rest of the pass is 8 pieces" in str(longer.report())


def test_examples_that_short_rows_dropped_come_once_the_rows_hold_them():
    plan = ag.pack(LONG, max_tokens=300, row_length=50, too_long="drop")
    for at_step, width in [(1, 300), (9, 50), (10, 300)]:
        plan = plan.rebudget(at_step=at_step, row_length=width)
    assert np.array_equal(np.sort(np.concatenate([step.indices for step in plan])), np.arange(400))


def test_a_row_length_drops_no_more_than_the_report_counts():
    plan = ag.pack(LONG, max_tokens=1800, row_length=300, remainder="drop", num_epochs=2)
    plan = plan.rebudget(at_step=7, row_length=450)
    assert_sound(plan)
    assert plan.report().left_out == 800 - sum(len(step.indices) for step in plan) > 0


@pytest.mark.parametrize("planner", ["chunk", "pack", "bucket", "fixed"])
@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_weights_hold_when_they_change_at_every_step(planner, remainder):
    sources = {"long": LONG[:40] % 30 + 90, "short": LONG % 7 + 1, "rare": LONG[:5] % 20 + 20}
    plan = planned(planner, ag.mix(sources), num_steps=400, remainder=remainder)
    shapes = None
    for at_step in range(400):
        plan = plan.remix(at_step=at_step, weights=[6 + at_step % 2 / 100, 3, 1])
        shapes = shapes or plan.shapes
    assert plan.shapes == shapes
    report = plan.report()
    assert [source.asked for source in report.sources] == pytest.approx([0.6, 0.3, 0.1], abs=1e-3)
    assert [source.share for source in report.sources] == pytest.approx([0.6, 0.3, 0.1], abs=0.06)


def test_a_thousand_changes_of_a_hundred_sources_fit_a_mebibyte():
    start = ag.fixed(ag.mix({f"s{k}": 50 for k in range(100)}), batch_size=8, num_steps=2000)
    plan, rng = start, np.random.default_rng(0)
    for at_step in range(1000):
        plan = plan.remix(at_step=at_step, weights=rng.random(100))
    state = json.dumps(plan.state(1000))
    assert len(state) < 2**20
    assert start.resume(json.loads(state))[0][1500] == plan[1500]


def test_a_source_added_to_bucket_gets_fitting_shapes_within_max_shapes():
    plan = ag.bucket(ag.mix({"a": LONG % 20 + 1}), max_tokens=2400, max_shapes=6, num_steps=300)
    plan = plan.remix(at_step=50, weights={"a": 1, "b": 1}, add={"b": LONG})
    assert len(plan.shapes_from(50)) <= 6
    assert plan.report().density > 0.7


def test_groups_have_one_weight_and_keep_their_inner_shares():
    web = ag.mix({"en": LONG, "de": LONG[:50]}, weights=[3, 1])
    plan = ag.chunk(
        ag.mix({"web": web, "code": LONG[:99]}, weights={"web": 0, "code": 1}),
        max_tokens=4096,
        row_length=64,
        num_steps=300,
    )
    maths = ag.mix({"x": LONG[:9], "y": LONG[:70]}, weights=[1, 1])
    plan = plan.remix(at_step=100, weights={"web": 4, "code": 4, "maths": 2}, add={"maths": maths})
    plan = plan.remix(at_step=200, weights={"web/en": 0, "web/de": 1, "code": 0, "maths": 1})
    names = [source.name for source in plan.report().sources]
    assert names == ["web/en", "web/de", "code", "maths/x", "maths/y"]
    for first, wanted in [(100, [0.3, 0.1, 0.4, 0.1, 0.1]), (200, [0, 0.5, 0, 0.25, 0.25])]:
        drawn = sum(np.bincount(s.sources, s.lengths["tokens"], 5) for s in plan[first:][:100])
        assert drawn / drawn.sum() == pytest.approx(wanted, abs=0.002)


def test_a_skip_is_counted_and_follows_the_schedule():
    plan = ag.fixed(1000, batch_size=ag.Schedule({0: 4, 12: 8}), num_steps=50)
    skipped = plan.skip(at_step=10, steps=3).skip(at_step=10, steps=2)
    assert len(skipped) == 50 and np.array_equal(skipped[10].indices, plan[15].indices)
    report = skipped.report()
    assert (report.skipped_steps, report.skipped) == (5, 2 * 4 + 3 * 8)
    assert "5 steps, with 32 examples" in str(report)


def test_weights_may_be_array_scalars_and_examples_indices_within_a_source():
    plan = pretraining().remix(at_step=3, weights=[np.array(0.25, np.float32), np.array(3 / 4)])
    assert plan == pretraining().remix(at_step=3, weights=[1, 3])
    assert plan.find(7, source="code") == plan.find(407) != plan.find(7)


def test_a_source_in_place_of_its_lengths_is_refused_unread(tmp_path):
    store = ag.write_store(tmp_path / "store", [{"tokens": [1, 2]}])
    for call in (lambda: planned("chunk", store), lambda: ag.mix({"a": store})):
        with pytest.raises(ValueError, match=r"is a source, where its lengths belong"):
            call()


def annealed(plan):
    return plan.remix(at_step=60, weights={"web": 1, "code": 1, "new": 2}, add={"new": LONG[:30]})


def pretraining():
    return planned("chunk", ag.mix(SOURCES, weights=[3, 1]), num_steps=100)


def test_a_skip_after_a_resume_keeps_the_changes_that_are_still_to_come():
    plan, start = pretraining().resume(annealed(pretraining()).state(20), add={"new": LONG[:30]})
    skipped = plan.skip(at_step=25, steps=9)
    assert skipped == annealed(pretraining().skip(at_step=25, steps=9))
    assert annealed(pretraining()).resume(skipped.state(70))[0] == skipped
    again, _ = annealed(pretraining()).resume(skipped.state(70))
    assert annealed(again) is again
    assert annealed(pretraining().skip(at_step=25, steps=9)).resume(plan.state(start))[0] == skipped


def test_a_script_can_move_a_change_that_the_run_has_not_reached():
    early, late = (pretraining().remix(at_step=at, weights=[1, 9]) for at in (40, 50))
    assert late.resume(early.state(30))[0] == late and early.resume(late.state(30))[0] == early


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.remix(at_step=5, weights={"web": 1}), "none for the source 'code'"),
        (lambda p: p.remix(at_step=5, weights={"web": 1, "code": 1, "x": 1}), "unknown source 'x'"),
        (lambda p: p.remix(at_step=5, weights=[1, 2, 3]), "does not match"),
        (lambda p: p.remix(at_step=5, weights=[0, 0]), "all 0"),
        (lambda p: p.remix(at_step=5, weights=[1, -1]), "non-negative"),
        (lambda p: p.remix(at_step=101, weights=[1, 1]), "at_step=101 is out of range"),
        (lambda p: p.remix(at_step=5, weights=[1, 1], add={"web": LONG}), "named 'web' already"),
        (lambda p: p.remix(at_step=5, weights=[1, 1, 1], add={"x": {"ids": LONG}}), "features"),
        (lambda p: p.remix(at_step=5, weights=[1, 1, 1], add={"x": [0, 0]}), "no tokens left"),
        (lambda p: p.rebudget(at_step=5, row_length=129), "Raise max_tokens to 129"),
        (lambda p: p.skip(at_step=5, steps=0), "steps=0"),
        (lambda p: p.skip(at_step=9, steps=1).remix(at_step=8, weights=[1, 1]), "in the past"),
        (lambda p: p.resume(p.state(9))[0].skip(at_step=8, steps=1), "resumed at step 9"),
        (lambda p: p.skip(at_step=8, steps=1).resume(p.state(9)), "skips data at step 8"),
        (lambda p: p.resume(annealed(p).state(70)), r"add=\{'new': lengths of 30 examples\}"),
        (lambda p: p.resume(annealed(p).state(70), add={"new": LONG[1:31]}), "other lengths"),
        (lambda p: check_same_past(p, annealed(p), 61), "changes its weights at step 60"),
        (lambda p: p.find(490), "example=490 is out of range"),
        (lambda p: planned("pack", LONG).remix(at_step=1, weights=[1]), "one data set"),
        (lambda p: ag.fixed(9, batch_size=2).rebudget(at_step=1, row_length=4), "no row_length"),
        (lambda p: ag.fixed(9, batch_size=2).skip(at_step=3, steps=3), "Skip at most 2"),
        (
            lambda p: ag.pack(LONG, max_tokens=600, row_length=300).rebudget(
                at_step=1, row_length=9
            ),
            "longer than row_length=9",
        ),
    ],
)
def test_a_bad_change_fails_at_the_call_with_the_way_out(call, message):
    with pytest.raises(ValueError, match=message):
        call(pretraining())

from collections import defaultdict

import numpy as np
import pytest

import agnoload as ag
from tests.plans import (
    PLANNERS,
    assert_once_an_epoch,
    assert_sound,
    build,
    ids,
    rebudget,
    sentence_pairs,
)

every_planner = pytest.mark.parametrize("planner", PLANNERS)
SOURCES = {
    "web": sentence_pairs(3000, 1),
    "titles": sentence_pairs(900, 2, longest=10),
    "books": {name: column + 60 for name, column in sentence_pairs(150, 3, longest=60).items()},
}
EDGES = np.array([3000, 3900])
JOINED = {f: np.concatenate([s[f] for s in SOURCES.values()]) for f in ("inputs", "targets")}
WEIGHTS = {"web": 0.5, "titles": 0.2, "books": 0.3}


@every_planner
def test_without_weights_an_epoch_holds_every_example_once(planner):
    plan = build(planner, ag.mix(SOURCES), 16, row_multiple=4, num_epochs=2)
    assert_sound(plan, JOINED)
    assert_once_an_epoch(plan, 4050, 2)


@every_planner
@pytest.mark.parametrize(("by", "remainder"), [("tokens", "pad"), ("examples", "drop")])
def test_shares_hold_over_the_run_and_in_every_hundred_steps(planner, by, remainder):
    mixture = ag.mix(SOURCES, weights=WEIGHTS, by=by)
    plan = build(planner, mixture, 8, row_multiple=2, remainder=remainder, num_steps=1200)
    amount = sum(JOINED.values()) if by == "tokens" else np.ones(4050)
    drawn = np.array(
        [np.bincount(EDGES.searchsorted(s.indices, "right"), amount[s.indices], 3) for s in plan]
    )
    asked, shares = np.array(list(WEIGHTS.values())), drawn.sum(axis=0) / drawn.sum()
    assert np.abs(shares - asked).max() < 0.005
    windows = np.lib.stride_tricks.sliding_window_view(drawn, 100, axis=0).sum(axis=2)
    assert np.abs(windows / windows.sum(axis=1, keepdims=True) - asked).max() < 0.04
    sources = plan.report().sources
    assert [source.share for source in sources] == pytest.approx(shares, abs=1e-3)
    seen = np.bincount(EDGES.searchsorted(ids(plan), "right"))
    assert [source.passes for source in sources] == pytest.approx(seen / [3000, 900, 150])


@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_many_shapes_keep_a_typical_hundred_steps_within_a_point(remainder):
    plan = ag.bucket(
        ag.mix(SOURCES, weights=WEIGHTS), max_tokens=1024, remainder=remainder, num_steps=1200
    )
    tokens = sum(JOINED.values())
    drawn = [
        np.bincount(EDGES.searchsorted(s.indices, "right"), tokens[s.indices], 3) for s in plan
    ]
    windows = np.lib.stride_tricks.sliding_window_view(drawn, 100, axis=0).sum(axis=2)
    errors = np.abs(windows / windows.sum(axis=1, keepdims=True) - list(WEIGHTS.values()))
    assert errors.max(axis=1).mean() < 0.009


def test_dropping_the_remainder_of_an_unweighted_mixture_repeats_nothing():
    seen = ids(ag.bucket(ag.mix(SOURCES), max_tokens=1024, remainder="drop"))
    assert len(set(seen.tolist())) == len(seen)


@every_planner
@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_no_example_comes_again_before_the_rest_of_its_source_and_shape(planner, remainder):
    plan = build(planner, ag.mix(SOURCES, weights=WEIGHTS), 16, remainder=remainder, num_epochs=3)
    plan = rebudget(plan, len(plan) // 2, 6)
    assert_sound(plan, JOINED)
    members = defaultdict(set)
    for step in plan:
        widths = tuple(width for _, width in step.shape.values())
        for example in step.indices.tolist():
            members[widths, int(EDGES.searchsorted(example, "right"))].add(example)
    assert sum(map(len, members.values())) == len(set(ids(plan).tolist()))
    groups = [np.array(list(examples)) for examples in members.values()]
    seen = np.zeros(4050, int)
    for step in plan:
        np.add.at(seen, step.indices, 1)
        if step.number % 7 == 0:
            assert all(np.ptp(seen[group]) <= 1 for group in groups)


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_a_weight_of_one_in_a_million_gets_its_turn(planner):
    mixture = ag.mix({"big": SOURCES["web"], "rare": SOURCES["titles"]}, weights=[1, 1e-6])
    assert (ids(build(planner, mixture, 16)) >= 3000).any()
    rare = build(planner, mixture, 16, num_epochs=10**6).report().sources[1]
    assert rare.share == pytest.approx(1e-6, rel=0.02)


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_tiny_sources_keep_their_shares(planner):
    sources = {"a": [5, 90, 7, 30, 128], "b": [3, 3, 50], "off": [9]}
    plan = build(planner, ag.mix(sources, weights=[1, 2, 0]), 4, row_multiple=2, num_steps=900)
    assert_sound(plan)
    assert [s.share for s in plan.report().sources] == pytest.approx([1 / 3, 2 / 3, 0], abs=0.005)
    assert set(ids(plan).tolist()) == set(range(8))


def test_temperature_flattens_the_shares():
    plan = ag.fixed(ag.mix({"a": 9000, "b": 1000}, temperature=2), batch_size=100)
    assert [source.share for source in plan.report().sources] == pytest.approx(
        [0.75, 0.25], abs=1e-3
    )
    assert "75.00%" in str(plan.report())


def many_small(count, planner, **options):
    """One source at 90%, and `count` that share the rest, in steps of 32 rows."""
    lengths = np.arange(400) % 120 + 1
    sources = {f"s{k}": lengths for k in range(count + 1)}
    mixture = ag.mix(sources, weights=[9 * count] + [1] * count)
    return build(planner, mixture, 32, num_steps=300, **options)


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_small_sources_never_come_in_a_block(planner):
    plan = many_small(100, planner)
    large = np.array([np.average(s.sources == 0, weights=sum(s.lengths.values())) for s in plan])
    assert large.min() > 0.8 and large.max() < 0.95
    source = plan.report().sources[0]
    assert source.step_swing == pytest.approx(abs(large - 0.9).max())
    assert source.hundred_swing < 0.003
    assert many_small(100, planner, ordering=1).report().sources[0].step_swing > 0.3


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_the_orderings_agree_on_each_sources_own_order(planner):
    def own_orders(ordering):
        plan = build(planner, ag.mix(SOURCES, weights=WEIGHTS), 16, ordering=ordering)
        found = defaultdict(list)
        for step in plan:
            for row in np.unique(step.rows):
                key = step.sources[step.rows == row][0], str([w for _, w in step.shape.values()])
                found[key].append(sorted(step.indices[step.rows == row].tolist()))
        return found

    first, second = own_orders(1), own_orders(2)
    for key, rows in first.items():
        count = min(len(rows), len(second[key]))
        if planner == "pack":  # The rows of a step are placed by their cost.
            assert all(
                row in second[key][max(k - 16, 0) : k + 16] for k, row in enumerate(rows[:-16])
            )
        else:
            assert rows[:count] == second[key][:count]


@pytest.mark.parametrize("planner", ["fixed", "pack"])
def test_a_rare_source_reaches_every_host_alike(planner):
    sources = {"a": np.full(999, 16), "b": np.full(999, 32), "rare": np.full(999, 128)}
    mixture = ag.mix(sources, weights=[94, 5, 1], by="examples" if planner == "fixed" else "tokens")
    plan = build(planner, mixture, 64, row_multiple=8, num_steps=1500)
    by_host = np.bincount(np.concatenate([s.rows[s.sources == 2] for s in plan]) // 8, minlength=8)
    assert np.abs(by_host / by_host.mean() - 1).max() < 0.3


def test_only_a_mixture_has_a_second_ordering():
    plain, mixed = SOURCES["web"], ag.mix(SOURCES)
    assert build("pack", plain, 8, ordering=2) == build("pack", plain, 8, ordering=1)
    old, new = build("pack", mixed, 8, ordering=1), build("pack", mixed, 8)
    assert (old.state(0)["ordering"], new.state(0)["ordering"]) == (1, 2) and old[0] != new[0]
    assert new.resume(old.state(3))[0] == old and old.resume(new.state(3))[0] == new


def test_rows_carried_past_the_last_epoch_count_as_left_out():
    plan = ag.fixed(ag.mix({"a": 100, "b": 27}), batch_size=64, remainder="drop")
    assert len(plan) == 1 and plan.report().left_out == 63
    plan = ag.bucket(
        ag.mix(SOURCES), max_tokens=1024, row_multiple=8, remainder="drop", num_epochs=2
    )
    report = plan.report()
    assert report.left_out == 2 * 4050 - len(ids(plan)) > 0
    for name, column in JOINED.items():
        assert report.tokens[name] + report.tokens_left_out[name] == 2 * column.sum()


def test_a_source_that_never_comes_is_counted():
    with pytest.warns(UserWarning, match="'b' has no tokens"):
        report = ag.bucket(ag.mix({"a": [3, 4], "b": [0, 0]}), max_tokens=8).report()
    assert (report.kept, report.dropped, report.no_weight) == (2, 2, 2)
    assert "2 of 4 kept, 2 dropped (0 short, 0 long, 2 in sources with no weight)" in str(report)
    paused = ag.fixed(ag.mix({"a": 5, "b": 3}, weights=[1, 0]), batch_size=2)
    assert paused.report().kept == 5 and paused.remix(at_step=1, weights=[1, 1]).report().kept == 8


def test_a_group_needs_the_same_unit_and_names_of_its_own():
    inner = ag.mix({"x": [3], "y": [4]})
    with pytest.raises(ValueError, match="same by="):
        ag.mix({"g": inner, "b": [5]}, by="examples")
    with pytest.raises(ValueError, match="both be named 'g/x'"):
        ag.mix({"g": inner, "g/x": [5]})

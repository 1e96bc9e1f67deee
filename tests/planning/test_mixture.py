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

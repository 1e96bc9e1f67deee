"""Generated data and plans, and the checks that hold for every step."""

from collections import Counter

import numpy as np
from hypothesis import strategies as st

import agnoload as ag


def sentence_pairs(count, seed=0, longest=120):
    rng = np.random.default_rng(seed)
    inputs = rng.lognormal(2.9, 0.6, count)
    targets = inputs * rng.lognormal(0, 0.15, count)
    return {
        "inputs": np.clip(inputs, 1, longest).astype(np.int32),
        "targets": np.clip(targets, 1, longest).astype(np.int32),
    }


def build(planner, lengths, budget, **options):
    """Any planner over lengths of at most 128, with `budget` in rows of that length."""
    if planner == "fixed":
        size = size_of(lengths) if isinstance(lengths, dict) else lengths
        return ag.fixed(size, batch_size=budget, **options)
    if isinstance(budget, ag.Schedule):
        budget = ag.Schedule({at: rows * 128 for at, rows in budget.stages}, unit=budget.unit)
    else:
        budget *= 128
    if planner == "pack":
        return ag.pack(lengths, max_tokens=budget, row_length=128, **options)
    most = None if planner == "uncapped" else 4
    return ag.bucket(lengths, max_tokens=budget, max_shapes=most, **options)


def rebudget(plan, at_step, rows, **options):
    budget = {"batch_size": rows} if plan.features == ("examples",) else {"max_tokens": rows * 128}
    return plan.rebudget(at_step=at_step, **budget, **options)


PLANNERS = ["bucket", "uncapped", "pack", "fixed"]


def size_of(lengths):
    return len(next(iter(lengths.values())))


@st.composite
def small_lengths(draw, longest=128):
    """One to three features, from a single example up, with empty and equal ones."""
    count = draw(st.one_of(st.integers(1, 12), st.integers(1, 250)))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    tops = draw(st.lists(st.sampled_from([0, 3, 20, longest]), min_size=1, max_size=3))
    skew = draw(st.sampled_from([1, 4]))
    return {
        name: (rng.random(count) ** skew * (top + 1)).astype(np.int64)
        for name, top in zip("abc", tops, strict=False)
    }


def ids(steps):
    return np.concatenate([step.indices for step in steps])


def assert_once_an_epoch(plan, count, epochs):
    by_epoch = [[step for step in plan if step.epoch == epoch] for epoch in range(epochs)]
    assert sum(map(len, by_epoch)) == len(plan)
    for steps in by_epoch:
        assert np.array_equal(np.sort(ids(steps)), np.arange(count))


def assert_sound(plan, lengths=None):
    """Rows hold their entries, and `shapes` and the report say what the steps do."""
    steps = list(plan)
    assert [step.number for step in steps] == list(range(len(plan)))
    for step in steps:
        assert len(step.indices) and (np.diff(step.rows) >= 0).all()
        for name, (rows, width) in step.shape.items():
            used = np.bincount(step.rows, step.lengths[name], rows)
            assert len(used) == rows and used.max() <= width
            assert step.num_tokens[name] == step.lengths[name].sum()
            if lengths is not None and name in lengths:
                assert np.array_equal(step.source_lengths[name], lengths[name][step.indices])
    shapes = Counter(str(step.shape) for step in steps)
    assert sorted(map(str, plan.shapes)) == sorted(shapes)
    report = plan.report()
    assert {str(entry.shape): entry.steps for entry in report.shapes} == shapes
    assert report.tokens == {f: sum(step.num_tokens[f] for step in steps) for f in plan.features}
    slots = sum(rows * width for step in steps for rows, width in step.shape.values())
    assert report.density == sum(report.tokens.values()) / slots
    assert plan.fingerprint in str(report)

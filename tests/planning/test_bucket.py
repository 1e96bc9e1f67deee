from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnoload as ag
from tests.plans import assert_once_an_epoch, assert_sound, ids, sentence_pairs

PAIRS = sentence_pairs(20_000)


@given(
    st.dictionaries(st.integers(1, 60), st.integers(1, 50), min_size=1, max_size=9),
    st.integers(1, 4),
)
def test_widths_for_one_feature_are_the_best_there_are(histogram, most):
    lengths, counts = np.array(sorted(histogram.items())).T

    def slots(widths):
        return (np.array(widths)[np.searchsorted(widths, lengths)] * counts).sum()

    choices = combinations(lengths[:-1], min(most, len(lengths)) - 1)
    plan = ag.bucket(lengths.repeat(counts), max_tokens=60, max_rows=1, max_shapes=most)
    assert sum(step.shape["tokens"][1] for step in plan) == min(
        slots([*c, lengths[-1]]) for c in choices
    )


def test_more_shapes_pad_less_and_beat_quantile_buckets():
    counts = (1, 4, 16, 100, None)
    density = [ag.bucket(PAIRS, max_tokens=1024, max_shapes=k).report().density for k in counts]
    assert density == sorted(density) and density[-1] > 0.97
    longest = np.maximum(*PAIRS.values())
    edges = np.quantile(longest, np.arange(1, 17) / 16, method="higher")
    assert density[2] > sum(PAIRS.values()).sum() / (2 * edges[edges.searchsorted(longest)].sum())


def test_shapes_follow_the_joint_histogram():
    lengths = {"a": [100, 4] * 64, "b": [4, 100] * 64}
    assert ag.bucket(lengths, max_tokens=800, max_shapes=2).report().density == 1


@pytest.mark.parametrize("features", [3, 6, 20])
@pytest.mark.parametrize("max_shapes", [8, None])
def test_many_features_with_wide_ranges(features, max_shapes):
    table = np.random.default_rng(0).integers(0, 100_000, (features, 400))
    lengths = {f"f{k:02}": column for k, column in enumerate(table)}
    plan = ag.bucket(lengths, max_tokens=2_000_000, max_shapes=max_shapes)
    assert_sound(plan, lengths)
    assert_once_an_epoch(plan, 400, 1)


@pytest.mark.parametrize("longest", [200, 10**8])
def test_data_larger_than_one_chunk_of_the_sort(longest):
    lengths = np.random.default_rng(0).integers(0, 200, 300_000) * (longest // 200)
    plan = ag.bucket(lengths, max_tokens=longest * 5000)
    assert_sound(plan, {"tokens": lengths})
    assert_once_an_epoch(plan, 300_000, 1)
    assert plan.report().tokens == {"tokens": sum(lengths.tolist())}


@pytest.mark.parametrize("max_shapes", [8, None])
def test_every_limit_on_a_shape_holds(max_shapes):
    plan = ag.bucket(
        PAIRS,
        max_tokens={"inputs": 4096, "targets": 2048},
        max_shapes=max_shapes,
        row_multiple=4,
        length_multiple={"inputs": 8},
        max_rows=64,
        quadratic_length=100,
    )
    assert_once_an_epoch(plan, 20_000, 1)
    for shape in plan.shapes:
        (rows, inputs), (_, targets) = shape["inputs"], shape["targets"]
        assert rows <= 64 and rows % 4 == 0 and inputs % 8 == 0
        assert rows * (inputs + inputs**2 / 100) <= 4096
        assert rows * (targets + targets**2 / 100) <= 2048


def test_max_rows_may_be_a_function_of_the_shape():
    def plan(memory):
        return ag.bucket(PAIRS, max_tokens=8192, max_rows=lambda n: memory // n["inputs"] ** 2)

    assert all(s["inputs"][0] * s["inputs"][1] ** 2 <= 50_000 for s in plan(50_000).shapes)
    assert plan(50_000).fingerprint == plan(50_000).fingerprint != plan(60_000).fingerprint
    with pytest.raises(ValueError, match="Only 0 rows of"):
        plan(1000)


def test_without_shuffling_each_shape_keeps_data_set_order():
    first, second = (ag.bucket(PAIRS, max_tokens=2048, shuffle=False, seed=s) for s in (0, 1))
    assert list(first) == list(second)
    for shape in first.shapes:
        assert (np.diff(ids(step for step in first if step.shape == shape)) > 0).all()


def test_dropped_and_cut_examples_are_counted():
    lengths = {"a": [0, 2, 5, 9, 30], "b": [3, 3, 12, 3, 3]}
    options = {"max_tokens": 64, "min_length": 1, "max_length": {"a": 8, "b": 10}}
    dropping = ag.bucket(lengths, too_long="drop", **options)
    report = dropping.report()
    assert ids(dropping).tolist() == [1]
    assert (report.kept, report.too_short, report.too_long, report.truncated) == (1, 1, 3, 0)
    assert report.tokens_lost == {"a": 44, "b": 21}
    report = ag.bucket(lengths, too_long="truncate", **options).report()
    assert (report.kept, report.dropped, report.truncated) == (4, 1, 3)
    assert report.tokens_lost == {"a": 23, "b": 5}
    assert "4 of 5 kept, 1 dropped (1 short, 0 long), 3 cut" in str(report)


def test_max_length_defaults_to_what_the_budget_holds():
    plan = ag.bucket(
        [500] * 8, max_tokens=410, row_multiple=4, length_multiple=8, too_long="truncate"
    )
    assert plan.shapes == [{"tokens": (4, 96)}]


def test_the_report_says_how_to_fill_the_steps_of_a_small_data_set():
    def printed(**options):
        return str(ag.bucket(range(1, 40), max_tokens=4096, **options).report())

    assert "a lower max_shapes" in printed()
    assert "a lower max_shapes" not in printed(max_shapes=1)


def test_truncating_the_start_keeps_the_end_of_each_feature():
    lengths = {"inputs": [9, 2], "targets": [3, 7]}
    plan = ag.bucket(lengths, max_tokens=8, max_length=4, too_long="truncate_start", max_shapes=1)
    starts = {name: column[plan[0].indices.argsort()] for name, column in plan[0].starts.items()}
    assert (starts["inputs"].tolist(), starts["targets"].tolist()) == ([5, 0], [0, 3])
    assert plan.report().truncated == 2

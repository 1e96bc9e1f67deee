"""How densely `pack` packs. Counts that no memory holds go straight to the packers."""

import hashlib
from bisect import bisect_left, insort
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnoload as ag
from agnoload.planning.packing.search import find_patterns


def histogram(lengths):
    sizes, counts = np.unique(lengths.reshape(len(lengths), -1), axis=0, return_counts=True)
    return sizes.astype(np.int64), counts.astype(np.int64)


def patterns(*problem):
    pool_of, found = find_patterns(*problem)
    edges = np.append(0, found.segments.cumsum())
    return SimpleNamespace(pool_of=pool_of, repeats=found.repeats, edges=edges, entries=found.pools)


def checked(sizes, counts, capacity, max_segments=None):
    """Find patterns, and check everything that they promise."""
    capacity = np.broadcast_to(capacity, sizes.shape[1]).astype(np.int64)
    found = patterns(sizes, counts, capacity, max_segments)
    assert {array.dtype for array in vars(found).values()} == {np.dtype(np.int64)}
    widths, pools = np.diff(found.edges), found.pool_of.max() + 1
    assert len(found.pool_of) == len(sizes)
    assert np.array_equal(np.unique(found.pool_of), np.arange(pools))
    assert found.edges[0] == 0 and found.edges[-1] == len(found.entries)
    assert found.repeats.min() >= 1
    assert 1 <= widths.min() <= widths.max() <= (max_segments or np.inf)

    largest = np.zeros((pools, sizes.shape[1]), np.int64)
    np.maximum.at(largest, found.pool_of, sizes)
    assert (np.add.reduceat(largest[found.entries], found.edges[:-1]) <= capacity).all()
    unplaced = np.zeros(pools, np.int64)
    np.add.at(unplaced, found.pool_of, counts)
    np.subtract.at(unplaced, found.entries, np.repeat(found.repeats, widths))
    assert not unplaced.any()
    return found


def packed(lengths, capacity, max_segments=None):
    """The number of examples in each row that `pack` makes of [examples, features] lengths."""
    columns = {f"f{k:02}": each for k, each in enumerate(lengths.reshape(len(lengths), -1).T)}
    widths = dict(zip(columns, np.broadcast_to(capacity, len(columns)).tolist(), strict=True))
    plan = ag.pack(columns, max_tokens=2**40, row_length=widths, max_segments=max_segments)
    (step,) = plan
    assert np.array_equal(np.sort(step.indices), np.arange(len(lengths)))
    for name, column in columns.items():
        assert np.bincount(step.rows, column[step.indices]).max() <= widths[name]
    segments = np.unique(step.rows, return_counts=True)[1]
    assert segments.max() <= (max_segments or np.inf)
    return segments


def density(lengths, capacity, max_segments=None):
    """The fewest rows that tokens and segments allow, over the rows used."""
    bound = np.ceil(lengths.sum(axis=0) / capacity).max()
    bound = max(bound, np.ceil(len(lengths) / (max_segments or np.inf)))
    return bound / len(packed(lengths, capacity, max_segments))


def best_fit_rows(lengths, capacity):
    """Textbook best-fit decreasing for one feature, an example at a time."""
    rooms = []
    for length in sorted(lengths.tolist(), reverse=True):
        at = bisect_left(rooms, length)
        insort(rooms, (rooms.pop(at) if at < len(rooms) else capacity) - length)
    return len(rooms)


def best_fit_rows_of_pairs(lengths, capacity):
    rooms, used = np.full(lengths.shape, capacity), 0
    for size in sorted(lengths.tolist(), key=lambda size: (sum(size), size), reverse=True):
        fits = np.flatnonzero((rooms[: used + 1] >= size).all(axis=1))
        row = fits[rooms[fits].sum(axis=1).argmin()]
        rooms[row] -= size
        used = max(used, row + 1)
    return used


def lognormal(count, medians, spread, capacity, correlation=0.0):
    """[examples, features] lengths, without those over `capacity`."""
    normal = np.random.RandomState(0).normal(size=(count, np.size(medians)))
    normal[:, 1:] = correlation * normal[:, :1] + (1 - correlation**2) ** 0.5 * normal[:, 1:]
    lengths = np.ceil(medians * np.exp(spread * normal)).astype(np.int64)
    return lengths[(lengths <= capacity).all(axis=1)]


def uniform(low, high, *shape):
    return np.random.RandomState(0).randint(low, high + 1, shape)


@st.composite
def problems(draw, counts):
    limit = st.integers(1, 40) | st.sampled_from([0, 256, 131_072, 2**24 + 1, 2**50])
    capacity = draw(st.lists(limit, min_size=1, max_size=3))
    kind = st.tuples(*(st.integers(0, size) | st.integers(0, size // 3) for size in capacity))
    kinds = sorted(draw(st.sets(kind, min_size=1, max_size=25)))
    amounts = draw(st.lists(counts, min_size=len(kinds), max_size=len(kinds)))
    return np.array(kinds, np.int64), np.array(amounts, np.int64), np.array(capacity, np.int64)


@settings(max_examples=150)
@given(problems(st.integers(1, 10)), st.none() | st.integers(1, 8))
def test_every_example_gets_one_segment_of_a_row_that_fits(problem, max_segments):
    checked(*problem, max_segments)


@settings(max_examples=25)
@given(problems(st.integers(1, 3) | st.integers(100, 400)), st.none() | st.integers(1, 8))
def test_rows_still_fit_after_merging_and_rematching(problem, max_segments):
    checked(*problem, max_segments)


@settings(max_examples=5)
@given(problems(st.integers(1, 3) | st.integers(10**7, 10**9)), st.integers(1, 16))
def test_billions_of_examples_are_counted_exactly(problem, max_segments):
    checked(*problem, max_segments)


@settings(max_examples=25)
@given(st.integers(4, 3000), st.integers(1, 1000), st.integers(0, 3), st.integers(1, 4))
def test_one_feature_never_takes_more_rows_than_best_fit(capacity, count, low, divisor):
    high = capacity // divisor
    lengths = uniform(high * low // 4, high, count)
    assert len(packed(lengths, capacity)) <= best_fit_rows(lengths, capacity)


@pytest.mark.parametrize(
    ("lengths", "capacity", "target"),
    [
        (lognormal(20_000, 200, 0.8, 1024), 1024, 0.9995),
        (lognormal(20_000, 300, 0.2, 1024), 1024, 0.998),
        (lognormal(5_000, 8000, 1.2, 131_072), 131_072, 0.998),
        (lognormal(20_000, 20, 2.0, 8192), 8192, 0.998),
        (uniform(1, 1024, 20_000), 1024, 0.995),
        (uniform(200, 500, 10_000), 1000, 0.975),
        (np.append(lognormal(9000, 60, 0.3, 1024), lognormal(6000, 400, 0.1, 1024)), 1024, 0.998),
    ],
    ids=["lognormal", "narrow", "sparse", "heavy tail", "uniform", "few a row", "bimodal"],
)
def test_one_feature_is_packed_densely(lengths, capacity, target):
    rows = len(packed(lengths, capacity))
    assert np.ceil(lengths.sum() / capacity) / rows >= target
    assert rows <= best_fit_rows(lengths.ravel(), capacity)


@pytest.mark.parametrize(
    ("medians", "correlation", "capacity", "target"),
    [
        ([20, 20], 0.9, [256, 256], 0.998),
        ([25, 25], 0.9, [96, 96], 0.99),
        ([25, 25], -0.7, [160, 160], 0.99),
        ([200, 25], 0.3, [1024, 128], 0.99),
        ([6, 6], 0.3, [2048, 2048], 1.0),
        ([20, 20, 20], 0.5, [160, 160, 160], 0.985),
    ],
)
def test_several_features_are_packed_densely(medians, correlation, capacity, target):
    lengths = lognormal(6000, medians, 0.6, capacity, correlation)
    assert density(lengths, capacity) >= target


@pytest.mark.parametrize("high", [100, 170, 256])
def test_pairs_take_no_more_rows_than_best_fit(high):
    lengths = uniform(1, high, 1200, 2)
    assert len(packed(lengths, 256)) <= best_fit_rows_of_pairs(lengths, 256)


@pytest.mark.parametrize("features", [1, 2])
@pytest.mark.parametrize("max_segments", [2, 3, 4, 8, 16])
def test_density_holds_when_segments_are_as_scarce_as_tokens(max_segments, features):
    capacity = 25 * max_segments
    lengths = lognormal(2500, [20] * features, 0.5, capacity, 0.9)
    # In the shortest rows the longest examples leave no room for a full set of mates.
    target = {2: 0.95, 3: 0.975}.get(max_segments, 0.985)
    assert density(lengths, capacity, max_segments) >= target


@pytest.mark.parametrize("medians", [[20], [20, 20]])
def test_huge_counts_need_few_patterns_and_lose_no_density(medians):
    sizes, counts = histogram(lognormal(5000, medians, 0.5, 128, 0.9))
    counts = counts * 2_000_003 + np.arange(len(counts))
    found = checked(sizes, counts, 128)
    assert (counts @ sizes).max() / 128 / found.repeats.sum() >= 0.997
    assert len(found.repeats) < 100_000


@pytest.mark.parametrize("features", [1, 2])
def test_short_and_empty_examples_are_spread_over_the_rows(features):
    lengths = np.concatenate(
        [lognormal(2000, [400] * features, 0.6, 2048), uniform(0, 2, 4000, features)]
    )
    # The mean is 13. Left for last, the short examples would make a row of over a thousand.
    assert packed(lengths, 2048).max() <= 128


def test_empty_examples_add_rows_only_when_segments_run_out():
    lengths = np.repeat([0, 8], [10, 5])
    assert packed(lengths, 8).tolist() == [3] * 5
    assert len(packed(lengths, 8, 2)) == 8
    assert len(packed(lengths[:10], 8)) == 1


def test_distinct_lengths_share_pools_so_that_row_mates_can_change():
    sizes, counts = histogram(lognormal(2500, 2000, 1.0, 131_072))
    found = checked(sizes, counts, 131_072)
    alone = (np.bincount(found.pool_of, counts) == 1).sum()
    assert (counts == 1).sum() > 1500 and alone < 100
    assert found.repeats.sum() == np.ceil(counts @ sizes / 131_072)


def test_many_features_are_packed():
    lengths = np.repeat(lognormal(400, 20, 0.5, 128), 30, axis=1)
    assert density(lengths, 128) >= 0.97


def test_no_examples_make_no_rows():
    found = patterns(np.zeros((0, 2), np.int64), np.zeros(0, np.int64), np.array([4, 4]), None)
    assert found.edges.tolist() == [0] and len(found.repeats) == len(found.pool_of) == 0


@pytest.mark.parametrize(
    ("moduli", "scale", "capacity", "max_segments", "digest"),
    [
        ([307], 1, 1000, None, "7d0b86277ce7"),
        ([307], 10**6, 1000, 3, "d4e20af45d6e"),
        ([30_011], 1, 131_072, None, "f0735351a3e9"),
        ([101, 67], 1, 400, None, "5eeef7011cf6"),
        ([31, 23], 10**6, 1000, 4, "0232964358e2"),
    ],
)
def test_patterns_are_the_same_on_every_machine(moduli, scale, capacity, max_segments, digest):
    lengths = np.arange(2000, dtype=np.int64)[:, None] ** 3 % moduli + np.array(moduli) // 2
    sizes, counts = histogram(lengths)
    found = checked(sizes, counts * scale, capacity, max_segments)
    joined = np.concatenate(list(vars(found).values())).astype("<i8")
    assert hashlib.sha256(joined.tobytes()).hexdigest()[:12] == digest

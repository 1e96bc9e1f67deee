"""The way into the packers: it prepares their input, runs some, and keeps the best answer.

How hard it tries depends on the input alone and never on a clock, so that all hosts agree.
"""

from bisect import bisect_right
from functools import partial

import numpy as np

from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges
from agnoload.planning.packing.greedy import best_fit, exact_fit
from agnoload.planning.packing.problem import (
    Packing,
    Problem,
    cohort_size,
    merge_rare,
    pack_coarsely,
)
from agnoload.planning.packing.rematch import rematch
from agnoload.planning.packing.several_features import fill_rows

# Longer rows are measured in coarser units, which keeps every product within 64 bits.
_MAX_ROW_LENGTH = 1 << 24
# More features than this are folded together, since `SizeIndex` has an axis for each.
_MAX_FEATURES = 6


def find_patterns(
    sizes: Ints, counts: Ints, length: Ints, max_segments: int | None
) -> tuple[Ints, Packing]:
    """Pack a histogram into few rows, with the same result on any machine.

    Returns the pool of each size, counted from 0 with no gaps, and the packing of those pools. A
    row fits even if every segment gets its pool's largest example, feature by feature. Over all
    rows, each pool has exactly as many segments as it has examples.

    Args:
        sizes: [sizes, features] The distinct sizes. Each fits in a row.
        counts: [sizes] The examples of each size, at least 1.
        length: [features] The length of a row.
        max_segments: the most examples in a row, or None for no limit.

    >>> find_patterns(np.array([[3], [5]]), np.array([900, 900]), np.array([8]), None)[1]
    Packing(repeats=array([900]), segments=array([2]), pools=array([1, 0]))
    """
    sizes, counts, length = (np.asarray(given, np.int64) for given in (sizes, counts, length))
    examples = max(int(counts.sum()), 1)
    most = min(max_segments or examples, examples)
    filled = sizes.any(axis=1)
    pool_of, rows = np.zeros_like(counts), Packing.listed([], [])
    if filled.any():
        simpler, row_length = _simplify(sizes[filled], length)
        # Pools may be merged, so a search first gives the new pool of each old one.
        search = _search_one if len(row_length) == 1 else _search_several
        pool_of[filled], rows = search(Problem(simpler, counts[filled], row_length, most))
    if not filled.all():
        pool_of[~filled] = pool = int(pool_of[filled].max(initial=-1)) + 1
        rows = _add_empties(rows, pool, int(counts[~filled].sum()), ceil_div(examples, most))
    return pool_of, rows


def _simplify(sizes: Ints, length: Ints) -> tuple[Ints, Ints]:
    """Sizes, as [features, sizes], and a row length that are within the packers' limits.

    Sizes are only ever rounded up, so a row that fits in these terms fits in the real ones.
    """
    unit = np.maximum(ceil_div(length, _MAX_ROW_LENGTH), 1)
    length = np.maximum(length // unit, 1)
    sizes = np.minimum(ceil_div(sizes, unit), length)
    if len(length) > _MAX_FEATURES:
        # The last features count as one, in which an example takes the largest of its shares.
        last = _MAX_FEATURES - 1
        common = length[last:].max()
        folded = ceil_div(sizes[:, last:] * common, length[last:]).max(axis=1)
        sizes = np.column_stack([sizes[:, :last], folded])
        length = np.append(length[:last], common)
    return sizes.T.copy(), length


def _add_empties(rows: Packing, pool: int, count: int, min_rows: int) -> Packing:
    """Add `count` examples of length 0, from `pool`, to the rows that have the fewest segments.

    1. Add empty rows until there are `min_rows`, so that `max_segments` can be kept.
    2. Find the highest number of segments to which all rows can be raised, and raise them.
    3. Give the examples that are left over, one each, to rows with that number.
    """
    rows += Packing.listed([[]], [max(min_rows - len(rows), 0)])
    levels = range(1, (count + int(rows.repeats @ rows.segments)) // len(rows) + 1)
    level = bisect_right(levels, count, key=lambda n: (n - rows.segments).clip(0) @ rows.repeats)
    added = np.maximum(level - rows.segments, 0)
    left = count - added @ rows.repeats
    lifted = np.diff(np.minimum(offsets_of(rows.repeats * (rows.segments <= level)), left))
    repeats, added = np.append(lifted, rows.repeats - lifted), np.append(added + 1, added)
    rows = rows.select(np.tile(np.arange(len(lifted)), 2), repeats)
    segments = rows.segments + added[repeats > 0]
    pools = np.full(segments.sum(), pool, np.int64)
    pools[ranges(offsets_of(segments)[:-1], rows.segments)] = rows.pools
    return Packing(rows.repeats, segments, pools)


# With fewer examples, the thorough packers would take many times as long to save a row or two.
_TINY = 256
# The packers that loop over pools in Python take a second or two at this many.
_MAX_POOLS = 1 << 17
# Coarsening can make a pattern for every pool. This limits the memory that their segments take.
_MAX_SEGMENTS = 1 << 23


def _search_one(problem: Problem) -> tuple[Ints, Packing]:
    """Pack one feature.

    1. Pack by best fit, as a baseline.
    2. Merge rare pools, pack them by exact fit, and rematch.
    3. If that lost to a baseline whose rows have far more segments, try exact fit again: first
       without the padding of merged pools, then saving more short examples for the end.
    4. If it is still not near the bound, rematch the baseline too.
    5. Keep the packing with fewer rows. Exact fit wins a tie, since it spreads short examples
       more evenly over the rows.
    """
    if problem.examples < _TINY:
        return _unmerged(problem, min(exact_fit(problem, 6), best_fit(problem), key=len))
    baseline = best_fit(problem) if len(problem.counts) <= _MAX_POOLS else None
    pool_of, pooled = merge_rare(problem, None if baseline is None else len(baseline), _MAX_POOLS)
    unmerged = np.arange(len(problem.counts), dtype=np.int64)
    if baseline is None:  # There are too many pools to do without merging.
        problem, unmerged, baseline = pooled, pool_of, best_fit(pooled)
    goal = min(_near(pooled, 8192), len(baseline))
    rows = rematch(exact_fit(pooled, 6), pooled, goal)
    for eighths in (6, 5) if len(problem.counts) < 1 << 15 else (5,):
        if len(rows) > len(baseline) and baseline.segments.max() > 4 * rows.segments.max():
            pool_of, rows = unmerged, rematch(exact_fit(problem, eighths), problem, goal)
    if len(rows) > min(_near(problem, 2048), len(baseline)):
        # Where few examples fit in a row, best fit is often the better place to start.
        baseline = rematch(baseline, problem, _near(problem, 8192))
    return (pool_of, rows) if len(rows) <= len(baseline) else (unmerged, baseline)


def _search_several(problem: Problem) -> tuple[Ints, Packing]:
    """Pack several features.

    1. Merge rare pools, and pack them with `fill_rows`, in cohorts if there are many examples.
    2. If that is not near the bound, try again with other values of `lean`.
    3. Rematch the best packing so far.
    4. Try best fit too, which wins where rows hold only about two examples.
    """
    if problem.examples < _TINY:
        return _unmerged(problem, best_fit(problem))
    pools, cohorts = len(problem.counts), problem.examples // cohort_size(problem)
    max_pools = _MAX_SEGMENTS // problem.mean_segments + 2 if cohorts < problem.examples else pools
    pool_of, pooled = merge_rare(problem, None, max_pools)
    rows = pack_coarsely(pooled, partial(fill_rows, lean=0))
    # Lengths that are all near a half or a third of a row defeat one lean, but seldom all three.
    for lean in (800, -100):
        if len(rows) > _near(pooled, 100) + 1 and cohorts < 1 << 18:
            # All rows of cohorts but one stand for as many real rows as a cohort has examples.
            to_beat = ceil_div(len(rows) - 1, cohort_size(pooled)) + 1
            packer = partial(fill_rows, lean=lean, to_beat=to_beat)
            rows = min(rows, pack_coarsely(pooled, packer), key=len)
    rows = rematch(rows, pooled, _near(pooled, 1024))

    # Best fit compares each placement with every open row. Where that is slow, it runs only if
    # the packing so far leaves something to gain.
    placements = min(problem.examples, 4 * pools)
    affordable = 1 << 16 if len(rows) > _near(problem, 1024) else 1 << 12
    if len(rows) > problem.bound and placements <= affordable:
        close = len(rows) + len(rows) // 256
        baseline = best_fit(problem, max_rows=close)
        if len(baseline) <= close:
            baseline = rematch(baseline, problem, _near(problem, 1024))
        if len(baseline) < len(rows):
            return _unmerged(problem, baseline)
    return pool_of, rows


def _near(problem: Problem, parts: int) -> int:
    """The most rows that are within one part in `parts` of the lower bound."""
    return problem.bound + problem.bound // parts


def _unmerged(problem: Problem, rows: Packing) -> tuple[Ints, Packing]:
    return np.arange(len(problem.counts), dtype=np.int64), rows

"""Chooses which packers run, and keeps the best answer.

How hard it tries depends on the input alone and never on a clock, so that all hosts agree.
"""

from functools import partial

import numpy as np

from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.packing.best_fit import best_fit
from agnoload.planning.packing.coarsening import cohort_size, pack_coarsely
from agnoload.planning.packing.exact_fit import exact_fit
from agnoload.planning.packing.pools import merge_rare
from agnoload.planning.packing.rematch import rematch
from agnoload.planning.packing.rows import Demand, Rows
from agnoload.planning.packing.several_features import fill_rows

# With fewer examples, the thorough packers would take many times as long to save a row or two.
_TINY = 256
# The packers that loop over pools in Python take a second or two at this many.
_MAX_POOLS = 1 << 17
# Coarsening can make a pattern for every pool. This limits the memory that their segments take.
_MAX_SEGMENTS = 1 << 23


def search(demand: Demand) -> tuple[Ints, Rows]:
    """A packing of `demand`. Pools may be merged, so first comes the new pool of each old one."""
    return _search_one(demand) if len(demand.row_length) == 1 else _search_several(demand)


def _search_one(demand: Demand) -> tuple[Ints, Rows]:
    """Pack one feature.

    1. Pack by best fit, as a baseline.
    2. Merge rare pools, pack them by exact fit, and rematch.
    3. If that lost to a baseline whose rows have far more segments, try exact fit again: first
       without the padding of merged pools, then saving more short examples for the end.
    4. If it is still not near the bound, rematch the baseline too.
    5. Keep the packing with fewer rows. Exact fit wins a tie, since it spreads short examples
       more evenly over the rows.
    """
    if demand.examples < _TINY:
        return _unmerged(demand, min(exact_fit(demand, 6), best_fit(demand), key=len))
    baseline = best_fit(demand) if len(demand.counts) <= _MAX_POOLS else None
    pool_of, pooled = merge_rare(demand, None if baseline is None else len(baseline), _MAX_POOLS)
    unmerged = np.arange(len(demand.counts), dtype=np.int64)
    if baseline is None:  # There are too many pools to do without merging.
        demand, unmerged, baseline = pooled, pool_of, best_fit(pooled)
    goal = min(_near(pooled, 8192), len(baseline))
    rows = rematch(exact_fit(pooled, 6), pooled, goal)
    for eighths in (6, 5) if len(demand.counts) < 1 << 15 else (5,):
        if len(rows) > len(baseline) and baseline.segments.max() > 4 * rows.segments.max():
            pool_of, rows = unmerged, rematch(exact_fit(demand, eighths), demand, goal)
    if len(rows) > min(_near(demand, 2048), len(baseline)):
        # Where few examples fit in a row, best fit is often the better place to start.
        baseline = rematch(baseline, demand, _near(demand, 8192))
    return (pool_of, rows) if len(rows) <= len(baseline) else (unmerged, baseline)


def _search_several(demand: Demand) -> tuple[Ints, Rows]:
    """Pack several features.

    1. Merge rare pools, and pack them with `fill_rows`, in cohorts if there are many examples.
    2. If that is not near the bound, try again with other values of `lean`.
    3. Rematch the best packing so far.
    4. Try best fit too, which wins where rows hold only about two examples.
    """
    if demand.examples < _TINY:
        return _unmerged(demand, best_fit(demand))
    pools, cohorts = len(demand.counts), demand.examples // cohort_size(demand)
    max_pools = _MAX_SEGMENTS // demand.mean_segments + 2 if cohorts < demand.examples else pools
    pool_of, pooled = merge_rare(demand, None, max_pools)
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
    placements = min(demand.examples, 4 * pools)
    affordable = 1 << 16 if len(rows) > _near(demand, 1024) else 1 << 12
    if len(rows) > demand.bound and placements <= affordable:
        close = len(rows) + len(rows) // 256
        baseline = best_fit(demand, max_rows=close)
        if len(baseline) <= close:
            baseline = rematch(baseline, demand, _near(demand, 1024))
        if len(baseline) < len(rows):
            return _unmerged(demand, baseline)
    return pool_of, rows


def _near(demand: Demand, parts: int) -> int:
    """The most rows that are within one part in `parts` of the lower bound."""
    return demand.bound + demand.bound // parts


def _unmerged(demand: Demand, rows: Rows) -> tuple[Ints, Rows]:
    return np.arange(len(demand.counts), dtype=np.int64), rows

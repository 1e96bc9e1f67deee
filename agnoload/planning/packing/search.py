"""Which packers run, and whose answer is kept. Effort depends on the input, never on a clock."""

from functools import partial

import numpy as np

from agnoload.planning.packing.best_fit import best_fit
from agnoload.planning.packing.coarsening import lot_size, pack_in_lots
from agnoload.planning.packing.exact_fit import exact_fit
from agnoload.planning.packing.pools import merge_rare
from agnoload.planning.packing.rematch import rematch
from agnoload.planning.packing.rows import Demand, Rows
from agnoload.planning.packing.several_features import pack_in_waves
from agnoload.ragged import Ints

# Below this many examples there is a row or two to gain at most, for many times the work.
_TINY = 256
# The packers that loop over pools in Python take a second or two at this many.
_MAX_POOLS = 1 << 17
# Lots make up to a pattern for each pool, and wide patterns take memory.
_MAX_ENTRIES = 1 << 23


def search(demand: Demand) -> tuple[Ints, Rows]:
    """The merged pool of each pool, and rows made of those."""
    return _search_one(demand) if len(demand.capacity) == 1 else _search_several(demand)


def _search_one(demand: Demand) -> tuple[Ints, Rows]:
    """Exact fit spreads short examples, so it wins a tie, but never a row is paid for that."""
    if demand.examples < _TINY:
        return _unmerged(demand, min(exact_fit(demand, 6), best_fit(demand), key=len))
    mark = best_fit(demand) if len(demand.counts) <= _MAX_POOLS else None
    pool_of, pooled = merge_rare(demand, None if mark is None else len(mark), _MAX_POOLS)
    if mark is None:
        mark = best_fit(pooled)
        demand, unmerged = pooled, pool_of
    else:
        unmerged = np.arange(len(demand.counts), dtype=np.int64)
    goal = min(_near(pooled, 8192), len(mark))
    rows = rematch(exact_fit(pooled, 6), pooled, goal)
    # Before settling for the far wider rows of best fit, do without the padding of merged pools,
    # where that is quick, and then save more of the short examples for the end.
    for eighths in (6, 5) if len(demand.counts) < 1 << 15 else (5,):
        if len(rows) > len(mark) and mark.widths.max() > 4 * rows.widths.max():
            pool_of, rows = unmerged, rematch(exact_fit(demand, eighths), demand, goal)
    if len(rows) > min(_near(demand, 2048), len(mark)):
        # Where few examples fit in a row, best fit is often the better place to start.
        mark = rematch(mark, demand, _near(demand, 8192))
    return (pool_of, rows) if len(rows) <= len(mark) else (unmerged, mark)


def _search_several(demand: Demand) -> tuple[Ints, Rows]:
    """Waves are denser than best fit, unless rows hold only about two examples."""
    if demand.examples < _TINY:
        return _unmerged(demand, best_fit(demand))
    pools, lots = len(demand.counts), demand.examples // lot_size(demand)
    max_pools = _MAX_ENTRIES // demand.mean_width + 2 if lots < demand.examples else pools
    pool_of, pooled = merge_rare(demand, None, max_pools)
    rows = pack_in_lots(pooled, partial(pack_in_waves, lean=0))
    # Lengths in a narrow band around a half or a third of a row defeat one lean, but seldom all.
    for lean in (800, -100):
        if len(rows) > _near(pooled, 100) + 1 and lots < 1 << 18:
            rows = min(rows, pack_in_lots(pooled, partial(pack_in_waves, lean=lean)), key=len)
    rows = rematch(rows, pooled, _near(pooled, 1024))

    # Best fit compares each placement with every open row. Where that is slow, it runs only if
    # the waves left it something to gain.
    placements = min(demand.examples, 4 * pools)
    affordable = 1 << 16 if len(rows) > _near(demand, 1024) else 1 << 12
    if len(rows) > demand.bound and placements <= affordable:
        mark = best_fit(demand)
        if len(mark) <= len(rows) + len(rows) // 256:
            mark = rematch(mark, demand, _near(demand, 1024))
        if len(mark) < len(rows):
            return _unmerged(demand, mark)
    return pool_of, rows


def _near(demand: Demand, parts: int) -> int:
    """The most rows that are within one part in `parts` of the bound."""
    return demand.bound + demand.bound // parts


def _unmerged(demand: Demand, rows: Rows) -> tuple[Ints, Rows]:
    return np.arange(len(demand.counts), dtype=np.int64), rows

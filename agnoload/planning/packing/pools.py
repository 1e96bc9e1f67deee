"""Merges rare sizes into common pools, so that an example's row mates change between epochs.

The examples of a pool trade places in every epoch. One that is alone in its pool cannot.
"""

from dataclasses import replace

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.packing.rows import FULL, Demand, sort_order

# In a pool of this many, an example gets other row mates in most epochs.
_ENOUGH = 4
# Merging may pad the rare examples by one part in this many.
_PADDING = 1024
# Bulk loses this many low bits before it is multiplied by counts, so that it cannot overflow.
_SHED = 8


def z_order(demand: Demand) -> Ints:
    """A code for each pool, made by interleaving the bits of its lengths, the highest first.

    Pools whose codes start with the same bits are close in every feature.

    >>> z_order(Demand(np.array([[1, 2, 3], [1, 3, 0]]), np.ones(3, int), np.array([3, 3]), 9))
    array([ 3, 13, 10])
    """
    features = len(demand.row_length)
    bits = int(demand.row_length.max()).bit_length()
    scaled = demand.sizes * demand.row_length.max() // demand.row_length[:, None]
    codes = np.zeros_like(demand.counts)
    for place in range(min(bits * features, 62)):
        bit, feature = divmod(place, features)
        codes <<= 1
        codes |= scaled[feature] >> (bits - 1 - bit) & 1
    return codes


def merge_rare(demand: Demand, max_rows: int | None, max_pools: int) -> tuple[Ints, Demand]:
    """The new pool of each old one, and the demand in which each new pool has its largest size.

    1. Give each rare pool its `z_order` code, and set an allowance of padding.
    2. Drop the last bit of every code. Pools whose codes are now equal form a *cell*.
    3. Merge each cell into one pool. If that would pass the allowance, merge only the cheapest.
    4. Go back to 2 with the pools that are still rare, until the allowance is spent.

    The allowance keeps a packing of `max_rows` rows within reach. While there are more than
    `max_pools` pools, they are merged whatever it costs.
    """
    pools = len(demand.counts)
    enough = max(_ENOUGH, 2 * demand.examples // max_pools if pools > max_pools else 0)
    sizes, counts, codes = demand.sizes.copy(), demand.counts.copy(), z_order(demand)
    rare = sort_order(codes)
    rare = rare[counts[rare] < enough]
    allowance = _allowance(demand, rare, max_rows)
    merges = []
    while len(rare) > 1 and (allowance >= 0 or pools > max_pools):
        codes >>= 1
        meets = np.diff(codes[rare]) == 0
        members = rare[np.append(meets, False) | np.append(False, meets)]
        starts = np.flatnonzero(np.diff(codes[members], prepend=-1))
        spans = np.diff(starts, append=len(members))
        largest = np.maximum.reduceat(sizes[:, members], starts, axis=1)
        padding = demand.bulk(np.repeat(largest, spans, axis=1) - sizes[:, members]) >> _SHED
        costs = np.add.reduceat(padding * counts[members], starts)
        totals = np.add.reduceat(counts[members], starts)
        chosen = np.ones(len(starts), bool)
        if costs.sum() > allowance and pools <= max_pools:
            cheapest = sort_order(costs // totals)
            chosen[cheapest] = np.cumsum(costs[cheapest]) <= allowance
        allowance -= int(costs.sum())
        # The first member of a cell takes over from the others.
        heads, members = members[starts[chosen]], members[np.repeat(chosen, spans)]
        counts[members] = 0
        sizes[:, heads], counts[heads] = largest[:, chosen], totals[chosen]
        merges.append((members, np.repeat(heads, spans[chosen])))
        pools -= len(members) - len(heads)
        rare = rare[(counts[rare] > 0) & (counts[rare] < enough)]
    kept = counts > 0
    pool_of = np.cumsum(kept, dtype=np.int64) - 1
    for members, heads in reversed(merges):
        pool_of[members] = pool_of[heads]
    return pool_of, replace(demand, sizes=sizes[:, kept], counts=counts[kept])


def _allowance(demand: Demand, rare: Ints, max_rows: int | None) -> int:
    """The bulk of padding that merging may add, which is too little to cost rows."""

    def half_the_slack(rows: int) -> int:
        pairs = zip(demand.tokens.tolist(), demand.row_length.tolist(), strict=True)
        slack: int = min(rows * FULL - tokens * FULL // limit for tokens, limit in pairs)
        return slack // 2 >> _SHED

    bulk = (demand.bulk(demand.sizes[:, rare]) >> _SHED) * demand.counts[rare]
    # The room that even the best packing leaves costs nothing. With few rows, that is most of it.
    allowance = max(int(bulk.sum()) // _PADDING, half_the_slack(demand.bound))
    return allowance if max_rows is None else min(allowance, half_the_slack(max_rows))

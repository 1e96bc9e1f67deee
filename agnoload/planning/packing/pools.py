"""Merging rare lengths into pools, so that row mates can change between epochs."""

import numpy as np

from agnoload.planning.packing.rows import FULL, Demand, sort_order
from agnoload.ragged import Ints

# A pool of this many gives an example other mates in most epochs.
_ENOUGH = 4
# Merging may pad the examples that it concerns by one part in this many.
_PADDING = 1024
# Bulk is multiplied by counts, so it sheds these bits first.
_SHED = 8


def z_order(demand: Demand) -> Ints:
    """A code for each pool. Pools whose codes start alike are close in every feature."""
    features = len(demand.capacity)
    bits = int(demand.capacity.max()).bit_length()
    scaled = demand.sizes * demand.capacity.max() // demand.capacity[:, None]
    codes = np.zeros_like(demand.counts)
    for place in range(min(bits * features, 62)):
        bit, feature = divmod(place, features)
        codes <<= 1
        codes |= scaled[feature] >> (bits - 1 - bit) & 1
    return codes


def merge_rare(demand: Demand, max_rows: int | None, max_pools: int) -> tuple[Ints, Demand]:
    """The new pool of each pool, and their demand, in which each has its largest size.

    Neighbours merge in ever wider cells until they are common enough or the padding that it adds
    is no longer negligible, or would put a packing in `max_rows` out of reach. While there are
    more than `max_pools`, they merge at any price.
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
    return pool_of, Demand(sizes[:, kept], counts[kept], demand.capacity, demand.slots)


def _allowance(demand: Demand, rare: Ints, max_rows: int | None) -> int:
    """The bulk of padding that costs next to nothing."""

    def half_the_slack(rows: int) -> int:
        pairs = zip(demand.tokens.tolist(), demand.capacity.tolist(), strict=True)
        slack: int = min(rows * FULL - tokens * FULL // limit for tokens, limit in pairs)
        return slack // 2 >> _SHED

    bulk = (demand.bulk(demand.sizes[:, rare]) >> _SHED) * demand.counts[rare]
    # What the last row would leave empty is free, which counts for much when rows are few.
    allowance = max(int(bulk.sum()) // _PADDING, half_the_slack(demand.bound))
    return allowance if max_rows is None else min(allowance, half_the_slack(max_rows))

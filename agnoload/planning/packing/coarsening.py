"""Packing examples in lots, so that the work does not grow with their number."""

from collections.abc import Callable

import numpy as np

from agnoload.planning.packing.pools import z_order
from agnoload.planning.packing.rows import Demand, Rows, sort_order
from agnoload.ragged import Ints, offsets_of


def lot_size(demand: Demand) -> int:
    """Examples a lot. Most lots should lie within one pool, and a half-empty row cost little."""
    lots = min(max(1 << 17, 32 * len(demand.counts), 4096 * demand.mean_width), 1 << 20)
    return max(min(demand.examples // lots, demand.bound // 64), 1)


def pack_in_lots(demand: Demand, packer: Callable[[Demand], Ints]) -> Rows:
    """Line the examples up by size, cut the line into lots, and pack each as its largest member.

    `packer` gives the row of each lot. That row stands for as many real ones as a lot has
    examples: real row k takes the kth example of each of its lots.
    """
    size = lot_size(demand)
    if size == 1:
        pools = np.repeat(np.arange(len(demand.counts), dtype=np.int64), demand.counts)
        return Rows.placed(pools, packer(_singly(demand, demand.sizes[:, pools])), 1)
    order = sort_order(z_order(demand))
    bounds = offsets_of(demand.counts[order])
    starts = np.arange(0, demand.examples, size, dtype=np.int64)
    # Cutting at both kinds of boundary leaves pieces of one pool and one lot.
    cuts = np.sort(np.append(starts, bounds[:-1]))
    pieces = demand.sizes[:, order[np.searchsorted(bounds, cuts, "right") - 1]]
    row_of = packer(_singly(demand, np.maximum.reduceat(pieces, cuts.searchsorted(starts), axis=1)))

    # A new pattern begins wherever one of a row's lots moves on to another pool, or runs out.
    lots = Rows.placed(starts, row_of, size)
    inside = bounds[bounds % size > 0]
    changes = row_of[inside // size] * size + inside % size
    firsts = np.sort(np.append(np.arange(0, len(lots), size, dtype=np.int64), changes))
    firsts = firsts[np.diff(firsts, prepend=-1) > 0]
    rows = lots.select(firsts // size, np.diff(firsts, append=len(lots)))
    examples = rows.entries + np.repeat(firsts % size, rows.widths)
    real = examples < demand.examples
    widths = np.add.reduceat(real, offsets_of(rows.widths)[:-1], dtype=np.int64)
    pools = order[np.searchsorted(bounds, examples[real], "right") - 1]
    return Rows(rows.repeats[widths > 0], widths[widths > 0], pools)


def _singly(demand: Demand, sizes: Ints) -> Demand:
    return Demand(sizes, np.ones(sizes.shape[1], np.int64), demand.capacity, demand.slots)

"""Packs a large data set as if it were a small one, so that the work does not grow with it.

A *cohort* is a fixed number of examples of about the same size, which is packed as one example.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.packing.pools import z_order
from agnoload.planning.packing.rows import Demand, Rows, sort_order


def cohort_size(demand: Demand) -> int:
    """The examples in a cohort, which is 1 below about 262,000 examples.

    There are enough cohorts that most lie within one pool, and that a half-empty row of them
    wastes little.
    """
    cohorts = min(max(1 << 17, 32 * len(demand.counts), 4096 * demand.mean_segments), 1 << 20)
    return max(min(demand.examples // cohorts, demand.bound // 64), 1)


def pack_coarsely(demand: Demand, packer: Callable[[Demand], Ints]) -> Rows:
    """Pack with a `packer` that takes single examples and gives the row of each.

    1. Line the examples up so that neighbours are alike, and divide the line into cohorts.
    2. Pack each cohort as one example, as large as its largest member in every feature.
    3. Turn each row of cohorts into real rows: the kth takes the kth example of each cohort.
    """

    def pack_singly(sizes: Ints) -> Ints:
        return packer(replace(demand, sizes=sizes, counts=np.ones(sizes.shape[1], np.int64)))

    size = cohort_size(demand)
    if size == 1:
        pools = np.repeat(np.arange(len(demand.counts), dtype=np.int64), demand.counts)
        return Rows.placed(pools, pack_singly(demand.sizes[:, pools]), 1)
    order = sort_order(z_order(demand))
    bounds = offsets_of(demand.counts[order])  # where each pool starts in the line
    starts = np.arange(0, demand.examples, size, dtype=np.int64)  # and where each cohort does
    # Between two neighbouring marks, all examples are of one pool and of one cohort.
    marks = np.sort(np.append(starts, bounds[:-1]))
    sizes = demand.sizes[:, order[np.searchsorted(bounds, marks, "right") - 1]]
    row_of = pack_singly(np.maximum.reduceat(sizes, marks.searchsorted(starts), axis=1))

    # In place of pools, these rows hold the start of each cohort in the line.
    coarse = Rows.placed(starts, row_of, size)
    # A new pattern begins wherever one of a row's cohorts moves on to another pool, or runs out.
    inside = bounds[bounds % size > 0]
    changes = row_of[inside // size] * size + inside % size
    firsts = np.sort(np.append(np.arange(0, len(coarse), size, dtype=np.int64), changes))
    firsts = firsts[np.diff(firsts, prepend=-1) > 0]
    rows = coarse.select(firsts // size, np.diff(firsts, append=len(coarse)))
    examples = rows.pools + np.repeat(firsts % size, rows.segments)
    real = examples < demand.examples  # The last cohort may be short.
    segments = np.add.reduceat(real, offsets_of(rows.segments)[:-1], dtype=np.int64)
    pools = order[np.searchsorted(bounds, examples[real], "right") - 1]
    return Rows(rows.repeats[segments > 0], segments[segments > 0], pools)

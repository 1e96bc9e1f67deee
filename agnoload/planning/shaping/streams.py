"""From an allocation of examples to groups, to the streams of rows that a plan reads."""

from dataclasses import replace

import numpy as np

from agnoload.planning.inputs.histogram import Order
from agnoload.planning.inputs.items import Stock
from agnoload.planning.ordering.row_streams import Layout
from agnoload.planning.shaping.allocation import Allocation
from agnoload.ragged import Ints, offsets_of


def lay_out_groups(
    stock: Stock, allocation: Allocation, order: Order, seed: int | None, *, trading: bool = False
) -> tuple[Layout, Ints, Ints]:
    """The layout, and each stream's group and source.

    With `trading`, examples of a kind that is spread over several groups change groups between
    epochs. Where a group is about one batch, nothing else would change its members. A mixture
    cannot have that, since its groups do not start their passes together.
    """
    num_sources = int(stock.source.max()) + 1
    pairs, streams = np.unique(
        allocation.groups * num_sources + stock.source[allocation.kinds], return_inverse=True
    )
    if trading:
        shares = np.lexsort((allocation.kinds, streams))
        layout = Layout.build(
            stock,
            order,
            seed,
            pool_of=np.arange(len(stock.count)),
            repeats=allocation.counts[shares],
            entry_edges=np.arange(len(shares) + 1),
            entry_pool=allocation.kinds[shares],
            stream_of=streams[shares],
        )
    else:
        shares = np.lexsort((streams, allocation.kinds))
        kinds, counts = allocation.kinds[shares], allocation.counts[shares]
        skip = offsets_of(counts)[:-1] - offsets_of(stock.count)[kinds]
        divided = replace(stock[kinds], skip=skip, count=counts)
        layout = Layout.one_a_row(divided, order, seed, stream_of=streams[shares])
    return layout, pairs // num_sources, pairs % num_sources

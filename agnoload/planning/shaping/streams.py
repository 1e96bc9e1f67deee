"""From an allocation of examples to groups, to the streams of rows that a plan reads."""

from dataclasses import replace

import numpy as np

from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.inputs.histogram import ExampleIds
from agnoload.planning.inputs.items import ItemTable
from agnoload.planning.ordering.row_streams import RowStreams
from agnoload.planning.shaping.allocation import Allocation


def lay_out_streams(
    items: ItemTable,
    allocation: Allocation,
    order: ExampleIds,
    seed: int | None,
    *,
    trading: bool = False,
) -> tuple[RowStreams, Ints, Ints]:
    """The streams of rows, and each stream's group and source.

    With `trading`, examples of a kind that is spread over several groups change groups between
    epochs. Where a group is about one batch, nothing else would change its members. A mixture
    cannot have that, since its groups do not start their passes together.
    """
    num_sources = int(items.source.max()) + 1
    pairs, streams = np.unique(
        allocation.groups * num_sources + items.source[allocation.kinds], return_inverse=True
    )
    if trading:
        shares = np.lexsort((allocation.kinds, streams))
        rows = RowStreams.build(
            items,
            order,
            seed,
            pool_of=np.arange(len(items.count)),
            repeats=allocation.counts[shares],
            segment_edges=np.arange(len(shares) + 1),
            segment_pool=allocation.kinds[shares],
            stream_of=streams[shares],
        )
    else:
        shares = np.lexsort((streams, allocation.kinds))
        kinds, counts = allocation.kinds[shares], allocation.counts[shares]
        skip = offsets_of(counts)[:-1] - offsets_of(items.count)[kinds]
        divided = replace(items[kinds], skip=skip, count=counts)
        rows = RowStreams.one_a_row(divided, order, seed, stream_of=streams[shares])
    return rows, pairs // num_sources, pairs % num_sources

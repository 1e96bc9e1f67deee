"""Exact counts of the items and tokens in a range of steps."""

import numpy as np

from agnoload.planning.ordering.phase import Phase
from agnoload.planning.ordering.row_streams import Layout
from agnoload.ragged import Ints, offsets_of, ranges

_CHUNK = 1 << 15


def tally(layout: Layout, phase: Phase, first_step: int, end_step: int) -> tuple[Ints, Ints]:
    """What these steps of a phase hold, and what `remainder="drop"` leaves out among them.

    Each result is [streams, 1 + features]: the number of items, then their tokens.
    """
    first_epoch, begin = phase.position(first_step)
    if first_step == phase.first_step:
        first_epoch, begin = phase.first_epoch, phase.origin
    end_epoch, end = phase.position(end_step)
    firsts, ends = np.zeros((2, len(layout.stream_rows)), np.int64)
    for group, (low, high) in enumerate(zip(begin.tolist(), end.tolist(), strict=True)):
        streams, firsts[streams] = phase.groups.stream_cursors(group, low)
        _, ends[streams] = phase.groups.stream_cursors(group, high)
    # Any run of whole passes holds the same. Only what sticks out has to be looked at.
    size, every = layout.stream_rows, np.arange(len(firsts))
    head = np.minimum(-firsts % size, ends - firsts)
    passes, tail = np.divmod(ends - firsts - head, size)
    passed = passes[:, None] * _one_pass(layout)
    passed += _scan(layout, every, firsts, head) + _scan(layout, every, ends - tail, tail)
    groups, dropped_firsts, counts = phase.dropped(first_epoch, end_epoch)
    dropped = _scan(layout, phase.groups.streams[groups], dropped_firsts, counts)
    return passed - dropped, dropped


def _amounts(sizes: Ints, counts: Ints | int = 1) -> Ints:
    amounts = np.column_stack([np.ones(len(sizes), np.int64), sizes])
    amounts *= np.reshape(counts, (-1, 1))
    return amounts


def _one_pass(layout: Layout) -> Ints:
    stock, entries = layout.stock, np.diff(layout.entry_edges)
    streams = np.repeat(
        layout.stream_edges.searchsorted(layout.row_edges[:-1], "right") - 1, entries
    )
    totals = np.zeros((len(layout.stream_rows), 1 + stock.size.shape[1]), np.int64)
    if len(layout.pool_edges) == len(layout.kind_edges):
        repeats = np.repeat(np.diff(layout.row_edges), entries)
        np.add.at(totals, streams, _amounts(stock.size[layout.entry_pool], repeats))
    else:
        # Only pools of one kind are ever shared between streams.
        stream_of = np.empty(len(layout.pool_edges) - 1, np.int64)
        stream_of[layout.entry_pool] = streams
        pools = layout.pool_edges.searchsorted(layout.kind_edges[:-1], "right") - 1
        np.add.at(totals, stream_of[pools], _amounts(stock.size, stock.count))
    return totals


def _scan(layout: Layout, streams: Ints, firsts: Ints, counts: Ints) -> Ints:
    totals = np.zeros((len(layout.stream_rows), 1 + layout.stock.size.shape[1]), np.int64)
    if layout.order is None:  # no lengths: a row is one example, and there may be 10^10
        np.add.at(totals, streams, counts[:, None])
        return totals
    edges = offsets_of(counts)
    for start in range(0, int(edges[-1]), _CHUNK):
        low, high = (
            np.clip(edges[:-1], start, start + _CHUNK),
            np.clip(edges[1:], start, start + _CHUNK),
        )
        of_row = np.repeat(streams, high - low)
        drawn = layout.draw(of_row, ranges(firsts + low - edges[:-1], high - low))
        of_item = np.repeat(of_row, drawn.per_row)
        for total, column in zip(totals.T, _amounts(layout.stock.size[drawn.kinds]).T, strict=True):
            np.add.at(total, of_item, column)
    return totals

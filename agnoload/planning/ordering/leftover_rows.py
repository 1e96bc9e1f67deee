"""Packed streams after a change of row length: the rest of a pass, and then whole passes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges
from agnoload.planning.inputs.items import ItemTable, Limits, distinct
from agnoload.planning.inputs.measured import ExampleIds, LengthHistogram
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.ordering.row_supply import (
    Counts,
    Entries,
    Passed,
    RowSupply,
    merge_entries,
    rows_in_blocks,
)


@dataclass(frozen=True, eq=False)
class LeftoverRows(RowSupply):
    """Streams that start, at the cursor 0, with what an earlier row length left of a pass.

    Attributes:
        body: whole passes in the new row length.
        head: the leftovers, packed into the new row length. None if no stream had any.
        head_stream: for each stream, its stream in `head`, or -1.
        head_rows: for each stream, the number of its rows in `head`.
        next_pass: for each stream, the first pass that comes from `body`.
        passed_over: the leftover examples that the new row length drops. They can still come in
            this pass, if the row length grows again.
    """

    body: ItemRows
    head: ItemRows | None
    head_stream: Ints
    head_rows: Ints
    next_pass: Ints
    passed_over: ExampleIds

    @property
    def rows_per_pass(self) -> tuple[Ints, Ints]:
        return self.body.rows_per_pass

    @property
    def most_entries(self) -> int:
        return max(self.body.most_entries, self.head.most_entries if self.head else 0)

    @property
    def body_offset(self) -> Ints:
        """For each stream, what to add to a cursor to get that of the same row in `body`."""
        return self.next_pass * self.body.stream_rows - self.head_rows

    def rows_before_pass(self, number: int) -> Ints:
        later = self.body.rows_before_pass(number) - self.body_offset
        return np.where(number < self.next_pass, 0, later)

    def passes_before(self, cursors: Ints) -> Passed:
        begun, left = self.body.passes_before(cursors + self.body_offset)
        in_head = cursors < self.head_rows
        of_head = np.minimum((self.head_rows - cursors) / self.body.stream_rows, 1)
        return Passed(np.where(in_head, self.next_pass, begun), np.where(in_head, of_head, left))

    def draw(self, streams: Ints, cursors: Ints) -> Entries:
        streams, parts = np.broadcast_to(streams, cursors.shape), []
        in_head = cursors < self.head_rows[streams]
        if self.head and len(rows := np.flatnonzero(in_head)):
            entries = self.head.draw(self.head_stream[streams[rows]], cursors[rows])
            entries.passes[:] = (self.next_pass[streams[rows]] - 1).repeat(entries.per_row)
            parts.append((rows, entries))
        if len(rows := np.flatnonzero(~in_head)):
            moved = cursors[rows] + self.body_offset[streams[rows]]
            parts.append((rows, self.body.draw(streams[rows], moved)))
        return merge_entries(parts)

    def _divide(self, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Two arrays of cursors as those of `head`, and as those of `body`."""
        cursors = np.array([firsts, ends])
        in_head = np.minimum(cursors, self.head_rows)[:, self.head_stream >= 0]
        return in_head, np.maximum(cursors, self.head_rows) + self.body_offset

    def count(self, firsts: Ints, ends: Ints) -> Counts:
        in_head, in_body = self._divide(firsts, ends)
        counts = self.body.count(*in_body)
        if self.head:
            more = self.head.count(*in_head)
            counts.entries[self.head_stream >= 0] += more.entries
            counts.tokens[self.head_stream >= 0] += more.tokens
        return counts

    def find(self, example: int, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        in_head, in_body = self._divide(firsts, ends)
        streams, cursors = self.body.find(example, *in_body)
        cursors = cursors - self.body_offset[streams]
        found = [np.array([streams, cursors])[:, cursors >= self.head_rows[streams]]]
        if self.head:
            streams, cursors = self.head.find(example, *in_head)
            streams = np.flatnonzero(self.head_stream >= 0)[streams]
            found.append(np.array([streams, cursors])[:, cursors < self.head_rows[streams]])
        streams, cursors = np.concatenate(found, axis=1)
        return streams, cursors

    def telling_examples(self) -> list[int]:
        return self.body.telling_examples()

    def fitted_arrays(self) -> list[Ints]:
        head = self.head.fitted_arrays() if self.head else []
        return [*self.body.fitted_arrays(), *head, self.head_rows, self.next_pass]


def find_leftovers(
    rows: ItemRows | LeftoverRows,
    cursors: Ints,
    stream_source: Ints,
    histogram: LengthHistogram,
    limits: Limits,
) -> tuple[ItemTable, ExampleIds, Ints]:
    """Draw each stream from its cursor to the end of its pass. `limits` are those of `rows`.

    An example that the old limit dropped has not come in this pass, so it is left over too.

    Returns the unread examples and pieces before any limit on length, with neighbouring pieces
    joined; the example ids that those refer to; and for each stream, the pass that follows them.
    """
    if isinstance(rows, ItemRows):  # The first row length has no head.
        zeros = np.zeros_like(cursors)
        rows = LeftoverRows(rows, None, zeros - 1, zeros, zeros, zeros[:0])
    in_head, size = cursors < rows.head_rows, rows.body.stream_rows
    next_pass = np.where(in_head, rows.next_pass, ceil_div(cursors + rows.body_offset, size))
    counts = next_pass * size - rows.body_offset - cursors

    unread, pieces = np.zeros(len(histogram.order), bool), []
    for block in rows_in_blocks(np.arange(len(cursors)), cursors, counts):
        entries = rows.draw(*block)
        is_piece = (entries.lengths[0] < entries.source_lengths[0]) & limits.splits
        unread[entries.examples[~is_piece]] = True
        facts = entries.examples, entries.starts, entries.lengths[0], entries.source_lengths[0]
        pieces.append(np.array(facts)[:, is_piece])
    everything, source_edges = ItemTable.of(histogram), offsets_of(np.array(histogram.sizes))
    if "drop" in limits.too_long:
        in_body = np.isin(everything.source, stream_source[(counts > 0) & ~in_head])
        dropped = everything[limits.drops(everything) & in_body]
        unread[examples_of(dropped, histogram.order)] = True
        sources = source_edges.searchsorted(rows.passed_over, "right") - 1
        unread[rows.passed_over[np.isin(sources, stream_source[in_head])]] = True

    items, order = _whole_examples(everything, histogram.order, unread)
    if sum(part.size for part in pieces):
        joined = _join_neighbours(np.concatenate(pieces, axis=1))
        more, ids = _as_items(joined, source_edges, len(histogram.features))
        items = ItemTable.joined([items, replace(more, first=more.first + len(order))])
        order = np.concatenate([order, ids.astype(order.dtype)])
    return items, order, next_pass


def examples_of(items: ItemTable, order: ExampleIds) -> ExampleIds:
    return order[ranges(items.first, items.members)]


def _whole_examples(
    everything: ItemTable, order: ExampleIds, unread: NDArray[np.bool_]
) -> tuple[ItemTable, ExampleIds]:
    """Filtering the ids keeps them sorted by length, so nothing has to be sorted again."""
    kept = unread[order]
    counts = np.add.reduceat(kept, everything.first, dtype=np.int64)
    items = replace(everything, first=offsets_of(counts)[:-1], members=counts, count=counts)
    return items[counts > 0], order[kept]


def _join_neighbours(pieces: Ints) -> Ints:
    """Join pieces that follow each other in one example. The lines of `pieces` are the example,
    the first token, the length, and the length of the whole example.

    >>> _join_neighbours(np.array([[7, 7, 7], [4, 0, 12], [4, 4, 1], [13, 13, 13]]))[1:3]
    array([[ 0, 12],
           [ 8,  1]])
    """
    pieces = pieces[:, np.lexsort(pieces[1::-1])]
    examples, starts, lengths, _ = pieces
    follows = (examples[1:] == examples[:-1]) & (starts[1:] == (starts + lengths)[:-1])
    firsts = np.flatnonzero(np.append(True, ~follows))
    joined = pieces[:, firsts]
    joined[2] = np.add.reduceat(lengths, firsts)
    return joined


def _as_items(pieces: Ints, source_edges: Ints, num_features: int) -> tuple[ItemTable, Ints]:
    """One kind for the pieces of a source that have the same start and lengths."""
    sources = source_edges.searchsorted(pieces[0], "right") - 1
    facts = np.column_stack([sources, *pieces[1:]])
    kinds, counts, kind_of = distinct(facts, np.ones_like(sources))
    lengths, source_lengths = (kinds[:, k : k + 1].repeat(num_features, axis=1) for k in (2, 3))
    items = ItemTable.whole(kinds[:, 0], counts, source_lengths)
    items = replace(items, start=kinds[:, 1], lengths=lengths)
    return items, pieces[0][kind_of.argsort(kind="stable")]

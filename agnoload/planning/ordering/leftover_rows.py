"""Packed streams after a change of row length: the rest of a pass, and then whole passes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints
from agnoload.planning.inputs.histogram import ExampleIds
from agnoload.planning.ordering.row_streams import RowStreams
from agnoload.planning.ordering.row_supply import Counts, Entries, RowSupply, merge_entries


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

    body: RowStreams
    head: RowStreams | None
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

    def fitted_arrays(self) -> list[NDArray[Any]]:
        head = self.head.fitted_arrays() if self.head else []
        return [*self.body.fitted_arrays(), *head, self.head_rows, self.next_pass]

"""Where the rows of a chunked source lie on its token axis.

A source's *token axis* is its tokens, pass after pass without end. Rows are windows on it, `stride`
tokens apart. Each row *belongs* to the pass in which it starts.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.ordering.hashing import Keys, Purpose, keys_for, permute, unpermute


@dataclass(frozen=True, eq=False)
class Windows:
    """The arithmetic of rows and passes. Its arrays have one element for each stream.

    Attributes:
        row_length: the tokens of a full row.
        overlap: how many of them the next row repeats.
        joined: whether a pass's last row is filled up from the next pass. Otherwise it is short,
            and every pass starts with a new row.
        seed: selects the order of each pass's rows. None keeps them in order.
        period: the tokens of one pass. Pass p starts at `p * period`.
        next_pass: the first whole pass. It is 0 until the row length changes.
        head: the tokens that come before that pass, left over from another row length.
        source: the source, which keys the permutations.

    >>> one, zero = np.ones(1, int), np.zeros(1, int)
    >>> rows = Windows(4, 0, True, None, period=10 * one, next_pass=zero, head=zero, source=zero)
    >>> rows.bounds(zero, np.arange(5))[0], rows.pass_of(zero, np.arange(5))
    (array([ 0,  4,  8, 12, 16]), array([0, 0, 0, 1, 1]))
    """

    row_length: int
    overlap: int
    joined: bool
    seed: int | None
    period: Ints
    next_pass: Ints
    head: Ints
    source: Ints

    @property
    def stride(self) -> int:
        return self.row_length - self.overlap

    def rows_for(self, tokens: Ints) -> Ints:
        """How many rows some tokens take, if the last row may be short."""
        return np.maximum(ceil_div(tokens - self.overlap, self.stride), tokens > 0)

    def start(self, streams: Ints) -> Ints:
        """Where on the axis the row at the cursor 0 starts."""
        return self.next_pass[streams] * self.period[streams] - self.head[streams]

    def opens_at(self, streams: Ints, places: Ints) -> NDArray[np.bool_]:
        """Whether a row that starts at each place has no row before it to overlap with."""
        if self.joined:
            return np.asarray(places == 0)
        # A shuffled pass ends with its own first tokens.
        return np.asarray((places % self.period[streams] == 0) & (self.seed is None))

    def first_row(self, streams: Ints, passes: Ints) -> Ints:
        """The cursor of the first row that belongs to each pass."""
        whole = passes - self.next_pass[streams]
        head, period = self.head[streams], self.period[streams]
        if self.joined:
            rows = ceil_div(head + whole * period, self.stride)
        else:
            rows = self.rows_for(head) + whole * self.rows_for(period)
        return np.where(whole < 0, 0, rows)

    def pass_of(self, streams: Ints, cursors: Ints) -> Ints:
        head, period = self.head[streams], self.period[streams]
        if self.joined:
            whole = (cursors * self.stride - head) // period
        else:
            whole = (cursors - self.rows_for(head)) // self.rows_for(period)
        passes: Ints = self.next_pass[streams] + np.maximum(whole, -1)
        return passes

    def pass_rows(self, streams: Ints, passes: Ints) -> tuple[Ints, Ints, Ints]:
        """The rows of each pass: the first one's cursor, their number, and where they start."""
        first = self.first_row(streams, passes)
        if self.joined:
            token = self.start(streams) + first * self.stride
        else:
            is_head = passes < self.next_pass[streams]
            token = np.where(is_head, self.start(streams), passes * self.period[streams])
        return first, self.first_row(streams, passes + 1) - first, token

    def _keys(self, streams: Ints, passes: Ints) -> Keys:
        return keys_for(self.seed or 0, Purpose.ROW, passes, self.source[streams])

    def shuffled(self, streams: Ints, passes: Ints, turns: Ints, num_rows: Ints) -> Ints:
        """Which of a pass's rows comes at each turn. The last one stays last: it is short, or it
        already holds tokens of the next pass.
        """
        if self.seed is None:
            return turns
        others = np.maximum(num_rows - 1, 1)
        moved = permute(np.minimum(turns, others - 1), others, self._keys(streams, passes))
        return np.where(turns < num_rows - 1, moved, turns)

    def cursors_of(self, streams: Ints, rows: Ints) -> Ints:
        """The cursors at which rows come, given their numbers in the order of the axis."""
        if self.seed is None:
            return rows
        passes = self.pass_of(streams, rows)
        first, num_rows, _ = self.pass_rows(streams, passes)
        others, keys = np.maximum(num_rows - 1, 1), self._keys(streams, passes)
        turns = unpermute(np.minimum(rows - first, others - 1), others, keys)
        return np.where(rows - first < num_rows - 1, first + turns, rows)

    def bounds(self, streams: Ints, cursors: Ints) -> tuple[Ints, Ints]:
        """Where on the axis the row at each cursor begins and ends."""
        passes = self.pass_of(streams, cursors)
        if len(streams) == 1 and passes.min() == passes.max():
            passes = passes[:1]
        first, num_rows, token = self.pass_rows(streams, passes)
        begins = token + self.shuffled(streams, passes, cursors - first, num_rows) * self.stride
        if self.joined:
            return begins, begins + self.row_length
        return begins, np.minimum(begins + self.row_length, (passes + 1) * self.period[streams])

    def unread(self, stream: int, cursor: int) -> tuple[int, Ints, Ints]:
        """The pass that a cursor is in, and where the runs of its unread rows begin and end."""
        streams = np.array([stream])
        passes = self.pass_of(streams, np.array([cursor]))
        first, num_rows, token = self.pass_rows(streams, passes)
        count, taken = int(num_rows[0]), cursor - int(first[0])
        edges = np.array([taken, count])
        if self.seed is not None and 0 < taken < count:
            # Whichever are fewer, the read rows or the unread, are looked up.
            few_read = 2 * taken < count
            rows = np.arange(taken) if few_read else np.arange(taken, count)
            for block in np.split(rows, range(1 << 16, len(rows), 1 << 16)):
                block[:] = self.shuffled(streams, passes, block, num_rows)
            rows.sort()
            gaps = np.diff(rows) > 1
            edges = np.column_stack([rows[np.append(True, gaps)], rows[np.append(gaps, True)] + 1])
            edges = np.concatenate([[0], edges.ravel(), [count]]) if few_read else edges
        edges = edges.reshape(-1, 2)
        edges = token + edges[edges[:, 0] < edges[:, 1]].ravel() * self.stride
        ends = np.minimum(edges[1::2] + self.overlap, (passes + 1) * self.period[stream])
        return int(passes[0]), edges[::2], ends

    def tokens_between(self, firsts: Ints, ends: Ints) -> Ints:
        """The tokens in each stream's rows from one cursor up to another."""
        if self.joined:
            return (ends - firsts) * self.row_length
        streams = np.arange(len(firsts))

        def before(cursors: Ints) -> Ints:
            whole = self.pass_of(streams, cursors) - self.next_pass
            missing = self._shortfall(self.head) + whole * self._shortfall(self.period)
            return cursors * self.row_length - np.where(whole < 0, 0, missing)

        return before(ends) - before(firsts)

    def _shortfall(self, tokens: Ints) -> Ints:
        """The padding in the last row of so many tokens."""
        return np.where(tokens > 0, self.rows_for(tokens) * self.stride + self.overlap - tokens, 0)

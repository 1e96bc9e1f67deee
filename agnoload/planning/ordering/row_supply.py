"""What a planner's fitted tables offer: endless streams of rows, with random access.

A *stream* is all rows of one source in one shape. It runs through that data again and again, each
*pass* in a new order. A *cursor* is the number of a row in its stream, counted on through
all passes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, offsets_of, ranges

_ROWS_AT_ONCE = 1 << 15


class Entries(NamedTuple):
    """The entries of some rows, in row order. An *entry* is an example, or a piece of one.

    Attributes:
        per_row: how many entries each row has.
        table: [4 + 2 * features, entries], and one more line if there is `context`. The properties
            name its lines. It is one array so that slicing or reordering is one NumPy call.
    """

    per_row: Ints
    table: Ints

    @classmethod
    def blank(cls, per_row: Ints, count: int, num_features: int, context: bool = False) -> Self:
        """Room for `count` entries of source 0, which the caller fills through the properties."""
        table = np.empty((4 + 2 * num_features + context, count), np.int64)
        table[3] = 0
        return cls(per_row, table)

    @property
    def examples(self) -> Ints:
        return self.table[0]  # type: ignore[no-any-return]

    @property
    def starts(self) -> Ints:
        """The first token of its example that each entry takes."""
        return self.table[1]  # type: ignore[no-any-return]

    @property
    def passes(self) -> Ints:
        return self.table[2]  # type: ignore[no-any-return]

    @property
    def sources(self) -> Ints:
        return self.table[3]  # type: ignore[no-any-return]

    @property
    def lengths(self) -> Ints:
        """[features, entries], the tokens that each entry takes."""
        return self.table[4 : len(self.table) // 2 + 2]

    @property
    def source_lengths(self) -> Ints:
        """[features, entries], the tokens of each entry's whole example."""
        return self.table[len(self.table) // 2 + 2 : len(self.table) // 2 * 2]

    @property
    def context(self) -> Ints | None:
        """How many of each entry's leading tokens are targets in another row."""
        return self.table[-1] if len(self.table) % 2 else None

    def lengths_by_name(self, features: Sequence[str]) -> tuple[dict[str, Ints], dict[str, Ints]]:
        """`lengths` and `source_lengths`, each as a dict by feature."""
        taken, whole = {}, {}
        for line, name in enumerate(features, 4):
            taken[name], whole[name] = self.table[line], self.table[line + len(features)]
        return taken, whole

    def in_order(self, rows: Ints) -> "Entries":
        """The entries of these rows, in this order."""
        if len(self.per_row) == self.table.shape[1]:
            return Entries(self.per_row[: len(rows)], self.table.take(rows, axis=1))
        per_row = self.per_row[rows]
        entries = ranges(offsets_of(self.per_row)[rows], per_row)
        return Entries(per_row, self.table.take(entries, axis=1))


def merge_entries(parts: Sequence[tuple[Ints, Entries]]) -> Entries:
    """Join rows drawn from several tables. Each part comes with the places of its rows."""
    if len(parts) == 1:
        return parts[0][1]
    per_row = np.concatenate([entries.per_row for _, entries in parts])
    table = np.concatenate([entries.table for _, entries in parts], axis=1)
    return Entries(per_row, table).in_order(np.concatenate([at for at, _ in parts]).argsort())


class Counts(NamedTuple):
    """What some rows hold, for each stream.

    Attributes:
        entries: floats, since `chunk` estimates them from the mean length of a document.
        tokens: [streams, features], always exact.
    """

    entries: NDArray[np.float64]
    tokens: Ints


class Passed(NamedTuple):
    """How far each stream has come.

    Attributes:
        begun: the number of the first pass that none of its rows so far belongs to.
        left: the share of the pass before that one which is still to come.
    """

    begun: Ints
    left: NDArray[np.float64]


class RowSupply(ABC):
    """Streams of rows. Arrays named `firsts` and `ends` hold one cursor for each stream."""

    @property
    @abstractmethod
    def rows_per_pass(self) -> tuple[Ints, Ints]:
        """For each stream, the rows of one pass, as a numerator and a denominator."""

    @property
    @abstractmethod
    def most_entries(self) -> int:
        """A number of entries that no row exceeds."""

    @abstractmethod
    def draw(self, streams: Ints, cursors: Ints) -> Entries:
        """The entries of the row at each cursor. `streams` has one element, or one for each."""

    @abstractmethod
    def count(self, firsts: Ints, ends: Ints) -> Counts:
        """What the rows from `firsts` up to `ends` hold."""

    def count_entries(self, firsts: Ints, ends: Ints) -> int:
        """The exact number of entries in those rows."""
        return int(self.count(firsts, ends).entries.sum())

    @abstractmethod
    def find(self, example: int, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The streams and cursors of the rows that hold an example.

        All such rows from `firsts` up to `ends` are among them. Others may be too.
        """

    @abstractmethod
    def rows_before_pass(self, number: int) -> Ints:
        """For each stream, how many of its rows hold nothing of this pass or a later one."""

    @abstractmethod
    def passes_before(self, cursors: Ints) -> Passed:
        """How far through its passes each stream is at a cursor."""

    @abstractmethod
    def telling_examples(self) -> list[int]:
        """The ids of a few examples whose lengths differ as much as can be."""

    @abstractmethod
    def fitted_arrays(self) -> list[Ints]:
        """The results of fitting. States hold a hash of these, so the list must never change."""


def rows_in_blocks(streams: Ints, firsts: Ints, counts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """The stream and cursor of every row in some ranges, in blocks that bound the memory taken.

    Range k is `counts[k]` rows of the stream `streams[k]`, from the cursor `firsts[k]`.
    """
    edges = offsets_of(counts)
    for start in range(0, int(edges[-1]), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        part = slice(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop))
        low, high = np.maximum(edges[:-1][part], start), np.minimum(edges[1:][part], stop)
        cursors = ranges(firsts[part] + low - edges[:-1][part], high - low)
        yield streams[part].repeat(high - low), cursors

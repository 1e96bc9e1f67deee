"""The tables that a planner fitted, joined over all sources that the run has so far."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.inputs.items import LengthLosses
from agnoload.planning.inputs.mixture import nothing_left
from agnoload.planning.ordering.row_supply import Counts, Entries, RowSupply, merge_entries
from agnoload.planning.ordering.shape_groups import RATE_BITS
from agnoload.planning.planner import Measured, Planner, Shapes


@dataclass(frozen=True, eq=False)
class Corpus:
    """The sources that joined the run together: those it started with, or those of one `remix`.

    Attributes:
        names: the sources' names. A plain data set is one source without a name.
        sizes: the examples of each source.
        digest: a hash of their lengths.
        measured: the lengths as the planner keeps them. The first format of saved plans lacks it.
        items: the examples and pieces that the limits on length leave of each source.
        amounts: each source's tokens or items, whichever the shares are of.
        group_shares: each source's share of the inner mixture that holds it.
        losses: what the limits on length did.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    digest: str
    measured: Measured | None
    items: tuple[int, ...]
    amounts: tuple[int, ...]
    group_shares: tuple[float, ...]
    losses: LengthLosses


@dataclass(frozen=True, eq=False)
class Part:
    """Streams that were fitted together. `rows` counts examples from the start of their corpus."""

    corpus: int
    rows: RowSupply


@dataclass(frozen=True, eq=False)
class Tables:
    """All that was fitted. New sources and a new row length give new tables; weights do not.

    Attributes:
        planner: the planner with its options.
        by: what the shares of sources are of: "tokens" or "examples".
        corpora: the sources. Sources and their examples are numbered on through these.
        parts: the streams of rows. Streams are numbered on through these.
        stream_source: each stream's source.
        stream_group: each stream's shape group.
        widths: [groups, features], the padded lengths of each shape group.
        max_rows: the most rows that a step of each group may have.
        pieces: for tables with a new row length, what was left of the current passes: the number
            of pieces, their tokens, and the tokens of the longest.
    """

    planner: Planner[Any]
    by: str
    corpora: tuple[Corpus, ...]
    parts: tuple[Part, ...]
    stream_source: Ints
    stream_group: Ints
    widths: Ints
    max_rows: Ints
    pieces: tuple[int, int, int] | None = None

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.widths, self.max_rows)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for corpus in self.corpora for name in corpus.names)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for corpus in self.corpora for size in corpus.sizes)

    @cached_property
    def amounts(self) -> tuple[int, ...]:
        return tuple(amount for corpus in self.corpora for amount in corpus.amounts)

    @cached_property
    def items(self) -> tuple[int, ...]:
        return tuple(count for corpus in self.corpora for count in corpus.items)

    def first_source(self, corpus: int) -> int:
        return sum(len(earlier.sizes) for earlier in self.corpora[:corpus])

    @cached_property
    def _stream_edges(self) -> Ints:
        return offsets_of(np.array([len(part.rows.rows_per_pass[0]) for part in self.parts]))

    @cached_property
    def _first_examples(self) -> list[int]:
        """For each part, the id of its corpus's first example."""
        firsts = offsets_of(np.array([sum(corpus.sizes) for corpus in self.corpora]))
        return [int(firsts[part.corpus]) for part in self.parts]

    def each_part(self) -> Iterator[tuple[Part, slice]]:
        """Each part, and the numbers of its streams."""
        edges = self._stream_edges.tolist()
        return zip(self.parts, map(slice, edges, edges[1:]), strict=False)

    @cached_property
    def rows_per_pass(self) -> Ints:
        """[2, streams]: the rows of one pass over each stream, as numerators and denominators."""
        return np.concatenate([part.rows.rows_per_pass for part in self.parts], axis=1)

    def rates(self, passes: Sequence[Fraction]) -> NDArray[Any]:
        """Each stream's rows in an epoch that has these passes over each source."""
        scaled = [max((n.numerator << RATE_BITS) // n.denominator, bool(n)) for n in passes]
        rows, per = self.rows_per_pass
        if each_once(passes):
            # A row that straddles two passes would repeat tokens within the epoch, so it waits.
            rows = np.where(rows < per, rows, rows // per * per)
        rates = np.array(scaled, object)[self.stream_source] * rows.astype(object)
        return np.asarray(-(-rates // per.astype(object)))

    def draw(self, streams: Ints, cursors: Ints) -> Entries:
        """The entries of the row at each cursor. `streams` has one element, or one for each."""
        if len(self.parts) == 1:
            entries = self.parts[0].rows.draw(streams, cursors)
        else:
            streams, found = np.broadcast_to(streams, cursors.shape), []
            owners = self._stream_edges.searchsorted(streams, "right") - 1
            for owner in np.unique(owners).tolist():
                rows = np.flatnonzero(owners == owner)
                local = streams[rows] - self._stream_edges[owner]
                found.append((rows, self.parts[owner].rows.draw(local, cursors[rows])))
                found[-1][1].examples[:] += self._first_examples[owner]
            entries = merge_entries(found)
        if len(self.sizes) > 1:
            sources = self.stream_source[streams]
            entries.sources[:] = sources if len(sources) == 1 else sources.repeat(entries.per_row)
        return entries

    def count(self, firsts: Ints, ends: Ints) -> Counts:
        """What each stream's rows hold, from its cursor in `firsts` up to that in `ends`."""
        counts = [part.rows.count(firsts[own], ends[own]) for part, own in self.each_part()]
        return Counts(*map(np.concatenate, zip(*counts, strict=True)))

    def count_entries(self, firsts: Ints, ends: Ints) -> int:
        return sum(p.rows.count_entries(firsts[own], ends[own]) for p, own in self.each_part())

    def find(self, example: int, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The streams and cursors of the rows between these cursors that hold an example."""
        found = [np.zeros((2, 0), np.int64)]
        for (part, own), first in zip(self.each_part(), self._first_examples, strict=True):
            if 0 <= example - first < sum(self.corpora[part.corpus].sizes):
                streams, cursors = part.rows.find(example - first, firsts[own], ends[own])
                found.append(np.array([streams + own.start, cursors]))
        streams, cursors = np.concatenate(found, axis=1)
        between = (firsts[streams] <= cursors) & (cursors < ends[streams])
        return streams[between], cursors[between]

    @cached_property
    def max_segments(self) -> int | None:
        return max(self.planner.max_segments(part.rows) or 0 for part in self.parts) or None

    @cached_property
    def digest(self) -> str:
        """A hash of what was fitted, by which a state notices other rules for fitting."""
        arrays = [self.stream_source, self.stream_group, self.widths]
        arrays += [array for part in self.parts for array in part.rows.fitted_arrays()]
        total = hashlib.sha256()
        for array in arrays:
            total.update(repr(array.shape).encode())
            total.update(np.ascontiguousarray(array, "<i8").ravel().data)
        return total.hexdigest()[:16]


def passes_for(
    shares: Sequence[Fraction], amounts: Sequence[int], names: Sequence[str], by: str
) -> list[Fraction]:
    """The passes over each source in one epoch, which holds as much as the sources together.

    >>> passes_for([Fraction(1, 2)] * 2, [30, 10], ["a", "b"], "tokens")
    [Fraction(2, 3), Fraction(2, 1)]
    """
    if not names:
        return [Fraction(1)]
    for name, share, amount in zip(names, shares, amounts, strict=True):
        if share and not amount:
            raise ValueError(nothing_left(name, by))
    total = sum(amount for amount, share in zip(amounts, shares, strict=True) if share)
    pairs = zip(shares, amounts, strict=True)
    return [Fraction(s.numerator * total, s.denominator * max(n, 1)) for s, n in pairs]


def each_once(passes: Sequence[Fraction]) -> bool:
    """Whether an epoch is exactly one pass over every source that is drawn from."""
    return all(count in (0, 1) for count in passes)

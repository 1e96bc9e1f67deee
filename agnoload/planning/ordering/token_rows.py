"""Streams whose rows are runs of tokens: the tables behind `chunk`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.core.bins import Bins
from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges
from agnoload.planning.inputs.measured import Documents
from agnoload.planning.ordering.hashing import Purpose, keys_for
from agnoload.planning.ordering.row_supply import Counts, Entries, Passed, RowSupply, rows_in_blocks
from agnoload.planning.ordering.windows import Windows


class RowRuns(NamedTuple):
    """Run k is the tokens from `begins[k]` up to `ends[k]`, and it belongs to the row `rows[k]`."""

    rows: Ints
    begins: Ints
    ends: Ints

    def select(self, chosen: Ints) -> "RowRuns":
        return RowRuns(self.rows[chosen], self.begins[chosen], self.ends[chosen])

    def moved(self, by: Ints) -> "RowRuns":
        return RowRuns(self.rows, self.begins + by, self.ends + by)


def _parts(runs: RowRuns, first: Ints, last: Ints) -> tuple[RowRuns, Ints]:
    """Each run once for every number from `first` to `last`, and those numbers."""
    counts = last - first + 1
    if counts.max(initial=1) == 1:
        return runs, first
    return RowRuns(*(column.repeat(counts) for column in runs)), ranges(first, counts)


def cut_at(runs: RowRuns, edges: Ints) -> tuple[RowRuns, Ints]:
    """Cut runs wherever they cross an edge. Returns the pieces, each counted from the edge before
    it, and the number of that edge.

    >>> pieces, numbers = cut_at(RowRuns(*np.array([[0], [2], [7]])), np.array([0, 3, 3, 9]))
    >>> pieces.begins, pieces.ends, numbers
    (array([2, 0]), array([3, 4]), array([0, 2]))
    """
    first = edges.searchsorted(runs.begins, "right") - 1
    runs, numbers = _parts(runs, first, edges.searchsorted(runs.ends) - 1)
    low = edges.take(numbers)
    begins = np.maximum(runs.begins - low, 0)
    pieces = RowRuns(runs.rows, begins, np.minimum(runs.ends, edges.take(numbers + 1)) - low)
    if (filled := pieces.ends > begins).all():
        return pieces, numbers
    return pieces.select(np.flatnonzero(filled)), numbers[filled]


def cut_every(runs: RowRuns, periods: Ints) -> tuple[RowRuns, Ints]:
    """`cut_at`, for edges at the multiples of a period. `periods` has one for each row."""
    period = periods.take(runs.rows)
    runs, numbers = _parts(runs, runs.begins // period, (runs.ends - 1) // period)
    period = periods.take(runs.rows)
    rows, begins, ends = runs.moved(-numbers * period)
    return RowRuns(rows, np.maximum(begins, 0), np.minimum(ends, period)), numbers


@dataclass(frozen=True, eq=False)
class TokenRows(RowSupply):
    """One stream for each source. A row's entries are found in four steps:

    1. `windows` gives the row's place on the token axis.
    2. Where the window lies in the head, it is traced back to the runs that were left over.
    3. Each pass starts at another token and wraps round, which moves the cuts between rows.
    4. A search in the running sum of lengths gives the documents.

    Attributes:
        documents: the sources' documents.
        windows: where rows lie.
        run_edges: the runs that make up all heads, laid end to end: run k is from `run_edges[k]`
            up to `run_edges[k + 1]`.
        run_starts: where on its token axis each of those runs begins.
        bound: a number of entries that no row exceeds.
    """

    documents: Documents
    windows: Windows
    run_edges: Ints
    run_starts: Ints
    bound: int

    @classmethod
    def build(
        cls,
        documents: Documents,
        sources: Ints,
        *,
        row_length: int,
        overlap: int,
        joined: bool,
        seed: int | None,
    ) -> Self:
        # A shuffled pass that ends with a row starts inside a document. It ends with its own first
        # tokens again, or those would never be predicted.
        again = overlap if seed is not None and not joined else 0
        zeros = np.zeros_like(sources)
        windows = Windows(
            row_length=row_length,
            overlap=overlap,
            joined=joined,
            seed=seed,
            period=documents.tokens[sources] + again,
            next_pass=zeros,
            head=zeros,
            source=sources,
        )
        most = max(documents.most_in_window(source, row_length) for source in sources.tolist())
        # A row in which two passes meet has a window in each.
        bound = min(2 * most if joined else most, row_length)
        return cls(documents, windows, np.zeros(1, np.int64), zeros[:0], bound)

    def after(self, old: "TokenRows", cursors: Ints) -> tuple[Self, Ints]:
        """These streams, starting with the runs that `old` has left, and those runs' lengths."""
        passes, lengths, starts = [], [], []
        for stream, cursor in enumerate(cursors.tolist()):
            current, begins, ends = old.windows.unread(stream, cursor)
            runs = old._traced(RowRuns(np.zeros_like(begins), begins, ends), np.array([stream]))
            passes.append(current)
            starts.append(runs.begins)
            lengths.append(runs.ends - runs.begins)
        head = np.array([each.sum() for each in lengths])
        windows = replace(self.windows, next_pass=np.array(passes) + 1, head=head)
        joined = np.concatenate(lengths)
        rows = replace(
            self, windows=windows, run_edges=offsets_of(joined), run_starts=np.concatenate(starts)
        )
        return replace(rows, bound=max(self.bound, rows._most_where_runs_meet())), joined

    def _most_where_runs_meet(self) -> int:
        """The most entries in a row that spans the end of a head's run. Other rows are unbroken."""
        windows, in_order, most = self.windows, replace(self.windows, seed=None), 0
        streams = self._head_edges.searchsorted(self.run_edges[1:]) - 1
        ends = self.run_edges[1:] - self._head_edges[streams]
        firsts = np.maximum(ceil_div(ends - windows.row_length + 1, windows.stride), 0)
        counts = np.maximum((ends - 1) // windows.stride - firsts + 1, 0)
        # Short runs end in the same rows, which need to be looked at only once.
        seen = np.append(0, np.where(streams[1:] == streams[:-1], (firsts + counts)[:-1], 0))
        counts, firsts = firsts + counts - np.maximum(firsts, seen), np.maximum(firsts, seen)
        for of_row, cursors in rows_in_blocks(streams, firsts, np.maximum(counts, 0)):
            runs, _ = self._runs(of_row, *in_order.bounds(of_row, cursors))
            most = max(most, self._most_documents(runs))
        return most

    @cached_property
    def _tokens(self) -> Ints:
        return self.documents.tokens[self.windows.source]

    @cached_property
    def _first_tokens(self) -> Ints:
        return self.documents.token_edges[self.documents.source_edges[self.windows.source]]

    @cached_property
    def _head_edges(self) -> Ints:
        """Where each stream's head lies among `run_edges`."""
        return offsets_of(self.windows.head)

    @property
    def rows_per_pass(self) -> tuple[Ints, Ints]:
        windows = self.windows
        if windows.joined:
            return windows.period, np.full_like(windows.period, windows.stride)
        return windows.rows_for(windows.period), np.ones_like(windows.period)

    @property
    def most_entries(self) -> int:
        return self.bound

    def rows_before_pass(self, number: int) -> Ints:
        windows, streams = self.windows, np.arange(len(self._tokens))
        if not windows.joined:
            return windows.first_row(streams, np.full_like(streams, number))
        rows = (number * windows.period - windows.start(streams)) // windows.stride
        return np.where(number < windows.next_pass, 0, rows)

    def passes_before(self, cursors: Ints) -> Passed:
        windows, streams = self.windows, np.arange(len(cursors))
        begun = np.where(cursors > 0, windows.pass_of(streams, cursors - 1) + 1, windows.next_pass)
        begun = np.maximum(begun, windows.pass_of(streams, cursors))  # A row may hold many passes.
        (rows, per), left = self.rows_per_pass, windows.first_row(streams, begun) - cursors
        return Passed(begun, np.minimum(left * per / rows, 1))

    def draw(self, streams: Ints, cursors: Ints) -> Entries:
        begins, ends = self.windows.bounds(streams, cursors)
        runs, passes = self._runs(streams, begins, ends)
        edges = self.documents.token_edges
        first, last = self._documents_at_ends(runs)
        counts = last - first + 1
        places = offsets_of(counts)
        per_row = np.bincount(runs.rows, counts, len(cursors)).astype(np.int64)
        entries = Entries.blank(
            per_row, int(places[-1]), len(self.documents.features), context=self.windows.overlap > 1
        )
        entries.examples[:], entries.passes[:] = ranges(first, counts), passes.repeat(counts)
        # Every document of a run is whole, except that its first and its last may be cut.
        starts, lengths = entries.starts, entries.lengths[0]
        np.subtract(edges[1:].take(entries.examples), edges.take(entries.examples), out=lengths)
        entries.source_lengths[:], starts[:] = lengths, 0
        starts[places[:-1]] = skipped = runs.begins - edges.take(first)
        lengths[places[1:] - 1] = runs.ends - edges.take(last)
        lengths[places[:-1]] -= skipped
        entries.lengths[1:] = lengths
        if (context := entries.context) is not None:
            context[:] = self._context(np.broadcast_to(streams, begins.shape), begins, entries)
        if self._has_empty and not lengths.all():
            per_row = np.add.reduceat(lengths > 0, offsets_of(per_row)[:-1], dtype=np.int64)
            return Entries(per_row, entries.table.compress(lengths > 0, axis=1))
        return entries

    def _context(self, streams: Ints, begins: Ints, entries: Entries) -> Ints:
        """How many of each entry's leading tokens another row has as targets.

        They are those within `overlap` of the start of their row, or of a run in the head. Only a
        row or run that opens the token axis has none.
        """
        windows, per_row, lengths = self.windows, entries.per_row, entries.lengths[0]
        before = offsets_of(lengths)[:-1]
        places = before + (begins - before[offsets_of(per_row)[:-1]]).repeat(per_row)
        start = windows.start(streams)
        in_head = begins < start + windows.head[streams]
        opens = np.where(in_head, begins == start, windows.opens_at(streams, begins))
        opens |= windows.joined & (begins == start)  # A restart has no head.
        ends = np.where(opens, begins, begins + windows.overlap).repeat(per_row)
        if len(self.run_starts):
            # Where passes are joined, the context of the head's last run can reach past its end.
            streams = streams.repeat(per_row)
            to_head = self._head_edges[streams] - start.repeat(per_row)
            last = np.minimum(places + to_head, self._head_edges[streams + 1] - 1)
            run = self.run_edges.searchsorted(last, "right") - 1
            repeats = ~windows.opens_at(streams, self.run_starts[run])
            repeats &= windows.joined | in_head.repeat(per_row)
            run_ends = self.run_edges[run] - to_head + windows.overlap
            ends = np.where(repeats, np.maximum(ends, run_ends), ends)
        return (ends - places).clip(0, lengths)

    def _documents_at_ends(self, runs: RowRuns) -> tuple[Ints, Ints]:
        """The documents that hold each run's first token, and its last."""
        # Searching for the two in turn finds the second where the first left the cache warm.
        tokens = np.empty((len(runs.rows), 2), np.int64)
        tokens[:, 0], tokens[:, 1] = runs.begins, runs.ends - 1
        first, last = self._documents.of(tokens).T
        return first, last

    @cached_property
    def _documents(self) -> Bins:
        return Bins(self.documents.token_edges)

    @cached_property
    def _has_empty(self) -> bool:
        return bool(self.documents.empty.any())

    def _runs(self, streams: Ints, begins: Ints, ends: Ints) -> tuple[RowRuns, Ints]:
        """The unbroken runs of stored tokens in windows on the token axis, and the pass of each."""
        streams = np.broadcast_to(streams, begins.shape)
        runs = self._traced(RowRuns(np.arange(len(begins)), begins, ends), streams)
        runs, passes = cut_every(runs, self.windows.period[streams])
        of_run = streams[runs.rows]
        numbered = runs._replace(rows=np.arange(len(passes))).moved(self._shifts(of_run, passes))
        parts, _ = cut_every(numbered, self._tokens[of_run])
        parts = parts.moved(self._first_tokens[of_run][parts.rows])
        return parts._replace(rows=runs.rows[parts.rows]), passes[parts.rows]

    def _most_documents(self, runs: RowRuns) -> int:
        """The most documents that the runs of one row touch."""
        if self._has_empty:  # Only cutting the runs leaves the empty documents out.
            return int(np.bincount(cut_at(runs, self.documents.token_edges)[0].rows).max())
        first, last = self._documents_at_ends(runs)
        return int(np.bincount(runs.rows, last - first + 1).max())

    def _traced(self, runs: RowRuns, streams: Ints) -> RowRuns:
        """Replace what lies in a head by the runs that it stands for. `streams` is by row."""
        if not len(self.run_starts):
            return runs
        windows, of_run = self.windows, streams[runs.rows]
        head_end = windows.next_pass[of_run] * windows.period[of_run]
        head = RowRuns(runs.rows, runs.begins, np.minimum(runs.ends, head_end))
        head = head.moved(self._head_edges[of_run + 1] - head_end)
        head, numbers = cut_at(head.select(np.flatnonzero(runs.begins < head_end)), self.run_edges)
        body = RowRuns(runs.rows, np.maximum(runs.begins, head_end), runs.ends)
        parts = (
            head.moved(self.run_starts[numbers]),
            body.select(np.flatnonzero(runs.ends > head_end)),
        )
        both = RowRuns(*np.concatenate(parts, axis=1))
        return both.select(both.rows.argsort(kind="stable"))

    def _shifts(self, streams: Ints, passes: Ints) -> Ints:
        """The token of its source at which each pass starts."""
        windows, edges = self.windows, self.documents.token_edges
        if windows.seed is None:
            return np.zeros_like(passes)
        keys = keys_for(windows.seed, Purpose.PASS_START, passes, windows.source[streams])
        shifts = (keys % self._tokens[streams].view(np.uint64)).view(np.int64)
        if not windows.joined:
            return shifts
        # Joined passes meet inside a row, so they start with a document. But among documents of
        # one length, that could leave every cut where it was in the last pass.
        first = self._first_tokens[streams]
        snapped = edges[edges.searchsorted(first + shifts, "right") - 1] - first
        return np.where(self._is_regular[streams], shifts, snapped)

    @cached_property
    def _is_regular(self) -> NDArray[np.bool_]:
        """For each stream, whether all documents of its source have one length."""
        edges, extremes = self.documents.token_edges, self.documents.extremes
        longest, shortest = (edges[extremes + 1] - edges[extremes]).T
        return np.asarray(longest == shortest)[self.windows.source]

    def count(self, firsts: Ints, ends: Ints) -> Counts:
        windows, documents = self.windows, self.documents
        tokens = windows.tokens_between(firsts, ends)
        filled = (np.diff(documents.source_edges) - documents.empty)[windows.source]
        passes = np.maximum(tokens - windows.overlap * (ends - firsts), 0) / self._tokens
        return Counts(passes * filled, tokens[:, None].repeat(len(documents.features), axis=1))

    def count_entries(self, firsts: Ints, ends: Ints) -> int:
        blocks = rows_in_blocks(np.arange(len(firsts)), firsts, ends - firsts)
        return sum(len(self.draw(*block).examples) for block in blocks)

    def find(self, example: int, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Undo each step of `draw`, for every pass between the cursors."""
        windows, documents = self.windows, self.documents
        stream = np.flatnonzero(
            windows.source == documents.source_edges.searchsorted(example, "right") - 1
        )
        begin, end = documents.token_edges[example : example + 2]
        if not len(stream) or begin == end:
            return stream[:0], stream[:0]
        period, tokens = int(windows.period[stream[0]]), int(self._tokens[stream[0]])
        first_pass, last_pass = windows.pass_of(stream, np.append(firsts[stream], ends[stream]))
        # A row reaches into the passes after its own by as much as it overlaps the next row.
        passes = np.arange(first_pass, last_pass + 1 + ceil_div(windows.overlap, period))
        # A pass can hold the document in several places: it wraps round, and may overlap itself.
        places = begin - self._first_tokens[stream] - self._shifts(stream, passes)
        places = places[:, None] + tokens * np.arange(period // tokens + 2)
        low, high = places.clip(0, period).ravel(), (places + end - begin).clip(0, period).ravel()
        passes = passes.repeat(places.shape[1])
        runs = RowRuns(passes, low, high).moved(passes * period).select(np.flatnonzero(low < high))
        in_head = runs.rows < windows.next_pass[stream]
        parts = [runs.select(np.flatnonzero(~in_head))]
        parts += [self._in_head(stream[0], *run) for run in np.array(runs).T[in_head].tolist()]
        passes, low, high = np.concatenate(parts, axis=1)
        first_row, num_rows, token = windows.pass_rows(stream, passes)
        first = ceil_div(low - token - windows.row_length + 1, windows.stride)
        last = (high - 1 - token) // windows.stride
        if not windows.joined:
            first, last = np.maximum(first, 0), np.minimum(last, num_rows - 1)
        rows = np.unique(ranges(first_row + first, np.maximum(last - first + 1, 0)))
        streams = stream.repeat(np.count_nonzero(rows >= 0))
        return streams, windows.cursors_of(streams, rows[rows >= 0])

    def _in_head(self, stream: int, number: int, begin: int, end: int) -> RowRuns:
        """Where a run of the pass before `next_pass` has gone in a stream's head."""
        first, stop = self.run_edges.searchsorted(self._head_edges[stream : stream + 2])
        edges, starts = self.run_edges[first : stop + 1], self.run_starts[first:stop]
        low, high = np.maximum(begin - starts, 0), np.minimum(end - starts, np.diff(edges))
        places = edges[:-1] - edges[0] + self.windows.start(np.array([stream]))
        runs = RowRuns(np.full_like(low, number), low, high).moved(places)
        return runs.select(np.flatnonzero(low < high))

    def telling_examples(self) -> list[int]:
        return list(dict.fromkeys(self.documents.extremes[self.windows.source[0]].tolist()))

    def fitted_arrays(self) -> list[Ints]:
        return [self.windows.period, self.windows.next_pass, self.run_edges, self.run_starts]

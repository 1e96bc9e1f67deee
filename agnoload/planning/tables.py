"""The tables that a planner fits: at the start of a run, and again for some of its changes."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.core.checks import whole_number
from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.inputs.items import LengthLosses
from agnoload.planning.inputs.mixture import By, Mixture, nothing_left
from agnoload.planning.inputs.options import Run
from agnoload.planning.ordering.hashing import Purpose, key_for
from agnoload.planning.ordering.row_supply import (
    Counts,
    Entries,
    Passed,
    RowSupply,
    merge_entries,
    rows_in_blocks,
)
from agnoload.planning.ordering.source_turns import Rates
from agnoload.planning.ordering.step_index import RATE_BITS, EpochEnd
from agnoload.planning.planner import AnyPlanner, Measured, Passes, Shapes, ShapesInUse


@dataclass(frozen=True, eq=False)
class Corpus:
    """The sources that joined the run together: those it started with, or those of one `remix`.

    Attributes:
        names: the sources' names. A plain data set is one source without a name.
        sizes: the examples of each source.
        digest: a hash of their lengths.
        measured: the lengths as the planner keeps them. The first format of saved plans lacks it.
        group_shares: each source's share of the inner mixture that holds it.
        items: the examples and pieces that the limits on length leave of each source.
        amounts: each source's tokens or items, whichever the shares are of.
        losses: what the limits on length did.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    digest: str
    measured: Measured | None
    group_shares: tuple[float, ...]
    items: tuple[int, ...] = ()
    amounts: tuple[int, ...] = ()
    losses: LengthLosses = LengthLosses(0)  # noqa: RUF009 (it is frozen)

    def surveyed(self, planner: AnyPlanner, run: Run, by: By) -> Self:
        """The corpus under a planner's limits on length, which give its last three attributes."""
        items, tokens, losses = planner.survey(self.data, run)
        amounts = tokens if by == "tokens" else items
        return replace(self, items=tuple(items), amounts=tuple(amounts), losses=losses)

    @property
    def data(self) -> Measured:
        """`measured`, for a change that cannot do without it."""
        if self.measured is None:
            raise ValueError(
                "This plan was loaded from a file of format 1, which lacks the lengths that this "
                "change needs. Build the plan again from its lengths, and resume that from the "
                "state."
            )
        return self.measured


@dataclass(frozen=True, eq=False)
class StreamSet:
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
        stream_sets: the streams of rows. Streams are numbered on through these.
        stream_source: each stream's source.
        stream_group: each stream's shape group.
        widths: [groups, features], the padded lengths of each shape group.
        max_rows: the most rows that a step of each group may have.
        pieces: for tables with a new row length, what was left of the current passes: the number
            of pieces, their tokens, and the tokens of the longest.
    """

    planner: AnyPlanner
    by: By
    corpora: tuple[Corpus, ...]
    stream_sets: tuple[StreamSet, ...]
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
        return offsets_of(np.array([len(each.rows.rows_per_pass[0]) for each in self.stream_sets]))

    @cached_property
    def _first_examples(self) -> list[int]:
        """For each stream set, the id of its corpus's first example."""
        firsts = offsets_of(np.array([sum(corpus.sizes) for corpus in self.corpora]))
        return [int(firsts[stream_set.corpus]) for stream_set in self.stream_sets]

    def each_set(self) -> Iterator[tuple[StreamSet, slice]]:
        """Each stream set, and the numbers of its streams."""
        edges = self._stream_edges.tolist()
        return zip(self.stream_sets, map(slice, edges, edges[1:]), strict=False)

    @cached_property
    def rows_per_pass(self) -> Ints:
        """[2, streams]: the rows of one pass over each stream, as numerators and denominators."""
        return np.concatenate([each.rows.rows_per_pass for each in self.stream_sets], axis=1)

    def passes(self, shares: Sequence[Fraction]) -> Passes:
        return passes_for(shares, self.amounts, self.names, self.planner.feature or self.by)

    def rates(self, passes: Passes) -> Rates:
        """Each stream's rows in an epoch that has these passes over each source."""
        scaled = [max((n.numerator << RATE_BITS) // n.denominator, bool(n)) for n in passes]
        rows, per = self.rows_per_pass
        if each_once(passes):
            # A row that straddles two passes would repeat tokens within the epoch, so it waits.
            rows = np.where(rows < per, rows, rows // per * per)
        rates = np.array(scaled, object)[self.stream_source] * rows.astype(object)
        return np.asarray(-(-rates // per.astype(object)))

    def by_group(self, values: NDArray[Any]) -> NDArray[Any]:
        """For each shape group, the sum of its streams' values."""
        totals = np.zeros(len(self.widths), values.dtype)
        np.add.at(totals, self.stream_group, values)
        return totals

    def draw(self, streams: Ints, cursors: Ints) -> Entries:
        """The entries of the row at each cursor. `streams` has one element, or one for each."""
        if len(self.stream_sets) == 1:
            entries = self.stream_sets[0].rows.draw(streams, cursors)
        else:
            streams, found = np.broadcast_to(streams, cursors.shape), []
            owners = self._stream_edges.searchsorted(streams, "right") - 1
            for owner in np.unique(owners).tolist():
                rows = np.flatnonzero(owners == owner)
                local = streams[rows] - self._stream_edges[owner]
                found.append((rows, self.stream_sets[owner].rows.draw(local, cursors[rows])))
                found[-1][1].examples[:] += self._first_examples[owner]
            entries = merge_entries(found)
        if len(self.sizes) > 1:
            sources = self.stream_source[streams]
            entries.sources[:] = sources if len(sources) == 1 else sources.repeat(entries.per_row)
        return entries

    def count(self, firsts: Ints, ends: Ints) -> Counts:
        """What each stream's rows hold, from its cursor in `firsts` up to that in `ends`."""
        counts = [each.rows.count(firsts[own], ends[own]) for each, own in self.each_set()]
        return Counts(*map(np.concatenate, zip(*counts, strict=True)))

    def passes_before(self, cursors: Ints) -> Passed:
        found = [each.rows.passes_before(cursors[own]) for each, own in self.each_set()]
        return Passed(*map(np.concatenate, zip(*found, strict=True)))

    def count_entries(self, firsts: Ints, ends: Ints) -> int:
        return sum(s.rows.count_entries(firsts[own], ends[own]) for s, own in self.each_set())

    def count_rows(
        self, streams: Ints, firsts: Ints, counts: Ints, before_pass: int | None = None
    ) -> Counts:
        """Draw some ranges of rows, and count what they hold of passes before `before_pass`."""
        totals = np.zeros((1 + len(self.planner.features), len(self.stream_source)), np.int64)
        if not self.planner.knows_lengths:  # A row is one example of length 1.
            np.add.at(totals.T, streams, counts[:, None])
            return Counts(totals[0].astype(np.float64), totals[1:].T)
        for of_row, cursors in rows_in_blocks(streams, firsts, counts):
            entries = self.draw(of_row, cursors)
            counted = 1 if before_pass is None else (entries.passes < before_pass).astype(np.int64)
            of_entry = of_row.repeat(entries.per_row)
            for total, column in zip(totals, [1, *entries.lengths], strict=True):
                np.add.at(total, of_entry, column * counted)
        return Counts(totals[0].astype(np.float64), totals[1:].T)

    def find(self, example: int, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The streams and cursors of the rows between these cursors that hold an example."""
        found = [np.zeros((2, 0), np.int64)]
        for (stream_set, own), first in zip(self.each_set(), self._first_examples, strict=True):
            if 0 <= example - first < sum(self.corpora[stream_set.corpus].sizes):
                streams, cursors = stream_set.rows.find(example - first, firsts[own], ends[own])
                found.append(np.array([streams + own.start, cursors]))
        streams, cursors = np.concatenate(found, axis=1)
        between = (firsts[streams] <= cursors) & (cursors < ends[streams])
        return streams[between], cursors[between]

    @cached_property
    def max_segments(self) -> int | None:
        return max(self.planner.max_segments(each.rows) or 0 for each in self.stream_sets) or None

    @cached_property
    def digest(self) -> str:
        """A hash of what was fitted, by which a state notices other rules for fitting."""
        arrays = [self.stream_source, self.stream_group, self.widths]
        arrays += [array for each in self.stream_sets for array in each.rows.fitted_arrays()]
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


def each_once(passes: Passes) -> bool:
    """Whether an epoch is exactly one pass over every source that is drawn from."""
    return all(count in (0, 1) for count in passes)


# An ordering stands for every rule that decides which example lands where. A release that changes
# one must add a number, and keep the old rules for states and saved plans that carry the old one.
# Ordering 2 differs from 1 only for mixtures, so every other plan counts as ordering 1.
NEWEST_ORDERING = 2


@dataclass(frozen=True, eq=False)
class Recipe:
    """A plan as it is before any change.

    Attributes:
        tables: what the planner fitted.
        run: the options that all planners share.
        ordering: the version of the rules that order examples.
        shares: the share asked of each source.
    """

    tables: Tables
    run: Run
    ordering: int
    shares: tuple[Fraction, ...]

    @property
    def epoch_end(self) -> EpochEnd:
        planner = self.tables.planner
        if self.run.remainder == "drop" and (planner.mixture or planner.carries):
            return "carry"
        return self.run.remainder


def make_recipe(
    planner: AnyPlanner, given: object, data: Measured, run: Run, ordering: int | None
) -> Recipe:
    """Survey the sources, settle their shares, and fit tables to them.

    `given` is the planner's first argument, and `data` is what `planner.measure` made of it.
    """
    ordering = NEWEST_ORDERING if ordering is None else ordering
    ordering = whole_number("ordering", ordering, most=NEWEST_ORDERING)
    mixture = given if isinstance(given, Mixture) else None
    planner = replace(planner, mixture=mixture.describe() if mixture else None)
    if mixture and mixture.max_passes:
        planner = replace(planner, max_passes=mixture.max_passes)
    by: By = mixture.by if mixture else "tokens"
    names, within = (mixture.sources, mixture.shares_within_groups()) if mixture else ((), [1.0])
    corpus = Corpus(tuple(names), data.sizes, data.digest, data, tuple(within))
    corpus = corpus.surveyed(planner, run, by)
    shares = mixture.shares(corpus.amounts) if mixture else [Fraction(1)]
    if mixture and not mixture.weights:
        _warn_of_empty_sources(corpus, by)
    fit = planner.fit(data, passes_for(shares, corpus.amounts, corpus.names, by), run, None)
    tables = Tables(
        planner=planner,
        by=by,
        corpora=(corpus,),
        stream_sets=(StreamSet(0, fit.rows),),
        stream_source=fit.stream_source,
        stream_group=fit.stream_group,
        widths=fit.shapes.widths,
        max_rows=fit.shapes.max_rows,
    )
    return Recipe(tables=tables, run=run, ordering=ordering if mixture else 1, shares=tuple(shares))


def _warn_of_empty_sources(corpus: Corpus, by: str) -> None:
    facts = zip(corpus.names, corpus.items, corpus.amounts, strict=True)
    if empty := [name for name, items, amount in facts if items and not amount]:
        warnings.warn(
            f"The source {empty[0]!r} has no {by}, so it gets no share and none of its examples "
            "come. Remove it from the mixture, or pass by='examples'.",
            stacklevel=4,
        )


def with_corpus(tables: Tables, added: Corpus, run: Run) -> Tables:
    """The tables with more sources, which have no streams yet."""
    check_new_names(added, tables)
    added = added.surveyed(tables.planner, run, tables.by)
    return replace(tables, corpora=(*tables.corpora, added), pieces=None)


def check_new_names(added: Corpus, tables: Tables) -> None:
    if clash := [name for name in added.names if name in tables.names]:
        raise ValueError(
            f"The plan has a source named {clash[0]!r} already. Give the new one another name, or "
            "leave it out of add= if only its weight is to change."
        )


def with_streams(tables: Tables, shares: Sequence[Fraction], run: Run) -> Tables:
    """The tables with streams for every source that has a share. Existing streams stay."""
    fitted = set(tables.stream_source.tolist())
    if all(source in fitted for source, share in enumerate(shares) if share):
        return tables
    passes = tables.passes(shares)
    for number, corpus in enumerate(tables.corpora):
        first = tables.first_source(number)
        own = range(first, first + len(corpus.sizes))
        wanted = [Fraction(0) if source in fitted else passes[source] for source in own]
        if not any(wanted):
            continue
        rows = tables.by_group(tables.rates(passes))
        in_use = ShapesInUse(tables.shapes, (rows >> RATE_BITS).astype(np.int64))
        seeded = _seeded(run, len(tables.stream_sets))
        fit = tables.planner.fit(corpus.data, wanted, seeded, in_use)
        groups = tables.stream_group
        if fit.old_groups is not None:
            groups = fit.old_groups[groups]
        tables = replace(
            tables,
            stream_sets=(*tables.stream_sets, StreamSet(number, fit.rows)),
            stream_source=np.append(tables.stream_source, first + fit.stream_source),
            stream_group=np.append(groups, fit.stream_group),
            widths=fit.shapes.widths,
            max_rows=fit.shapes.max_rows,
            pieces=None,
        )
    return tables


def with_row_length(
    tables: Tables, row_length: tuple[int, ...], cursors: Ints, run: Run, restart: bool
) -> Tables:
    """The same streams in rows of another length, each going on from its cursor.

    With `restart`, each goes on from the start of its next pass.
    """
    planner = tables.planner.with_row_length(row_length)
    new = replace(tables, planner=planner, widths=np.array([row_length]))
    # The budget is checked first, since fitting takes long.
    planner.most_rows(new.shapes, run.last_budget)
    corpora = tuple(corpus.surveyed(planner, run, tables.by) for corpus in tables.corpora)
    stream_sets, pieces = [], []
    for number, (stream_set, own) in enumerate(tables.each_set()):
        corpus = corpora[stream_set.corpus]
        sources = tables.stream_source[own] - tables.first_source(stream_set.corpus)
        if empty := [source for source in sources.tolist() if not corpus.items[source]]:
            raise ValueError(
                f"row_length={max(row_length)} leaves no example of the source "
                f"{corpus.names[empty[0]]!r}. Pass a larger row_length."
            )
        old, seeded = stream_set.rows, _seeded(run, number)
        if restart:
            passes = old.passes_before(cursors[own]).begun
            rows, lengths = planner.restart(corpus.data, old, sources, passes, seeded), sources[:0]
        else:
            rows, lengths = planner.recut(
                corpus.data, old, sources, cursors[own], seeded, tables.planner
            )
        stream_sets.append(StreamSet(stream_set.corpus, rows))
        pieces.append((len(lengths), int(lengths.sum()), int(lengths.max(initial=0))))
    counts, tokens, longest = zip(*pieces, strict=True)
    left = sum(counts), sum(tokens), max(longest)
    return replace(new, corpora=corpora, stream_sets=tuple(stream_sets), pieces=left)


def _seeded(run: Run, stream_set: int) -> Run:
    """Each stream set gets a seed of its own, or sources of one size would be shuffled alike."""
    if run.seed is None or not stream_set:
        return run
    return replace(run, seed=key_for(run.seed, Purpose.CHANGE, stream_set, 0))

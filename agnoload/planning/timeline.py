"""The phases of a run: where its schedule or a change alters the budget, the weights or the rows.

Steps are counted in two ways. A step's *number* is what the user sees. Its *position* also counts
the steps that were skipped before it. Step indices and schedules know only positions.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from agnoload.core.checks import one_of, whole_number
from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.changes import AddedSources, Change, Rebudget, Remix, Skip, only_budget
from agnoload.planning.inputs.options import Budget, Run
from agnoload.planning.ordering.hashing import Purpose, key_for
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.ordering.row_supply import Passed
from agnoload.planning.ordering.step_index import Place, StepIndex
from agnoload.planning.phase import Blend, ChangePoint, Phase, step_rows
from agnoload.planning.step import Step
from agnoload.planning.tables import (
    Corpus,
    Recipe,
    Tables,
    with_corpus,
    with_row_length,
    with_streams,
)


class StepRange(NamedTuple):
    """Steps of one phase with no skip among them, from the position `first` up to `end`.

    `number` is the number of the first of them, or None if they are all skipped.
    """

    phase: Phase
    first: int
    end: int
    number: int | None


@dataclass(frozen=True)
class _Breakpoint:
    """How things stand just after a change, or a new stage of the schedule.

    A changed timeline is laid out from the last of these that it shares with the old one.

    Attributes:
        position: where it is.
        phase: the phase in force.
        applied: how many changes have been applied.
        skipped: how many steps those have skipped.
        skip_step: the step at which the last skip among them came, or 0.
        spent: how many of the schedule's units have gone by.
        tokens: the budget that has replaced the schedule, if one has.
        length: the number of steps in the run, if it ended before this point.
    """

    position: int
    phase: Phase
    applied: int = 0
    skipped: int = 0
    skip_step: int = 0
    spent: int = 0
    tokens: tuple[int, ...] | None = None
    length: int | None = None


_POSITION, _SKIP_STEP = attrgetter("position"), attrgetter("skip_step")


class Cache(NamedTuple):
    """Work that laying out a timeline need not do again.

    Attributes:
        corpora: the lengths of sources that changes add.
        tables: the tables that a change led to, by its place among the changes.
        strides: the results of `_advance` for a schedule that counts examples, by its arguments.
    """

    corpora: dict[AddedSources, Corpus]
    tables: dict[int, Tables]
    strides: dict[tuple[int, int, int], tuple[int, int]]


class Timeline:
    """A recipe, followed through its schedule and its changes to the end of the run."""

    def __init__(
        self,
        recipe: Recipe,
        changes: Sequence[Change] = (),
        cache: Cache | None = None,
        points: Sequence[_Breakpoint] = (),
    ) -> None:
        self.recipe, self.changes = recipe, tuple(changes)
        self.cache = cache or Cache({}, {}, {})  # It is added to, so no two timelines share one.
        self._points = list(points) or [self._breakpoint(None, 0, 0)]
        if not points:
            # Even the budgets that this run never reaches are tried, since it may be extended.
            run, phase = recipe.run, self._points[0].phase
            for tokens in sorted(set(run.budgets)) if phase.blend.tables is recipe.tables else ():
                phase.check_budget(Budget(tokens, run.row_multiple))
        self.num_steps = self._follow()

    def __reduce__(self) -> tuple[object, ...]:
        return Timeline, (self.recipe, self.changes, self.cache)

    @property
    def all_tables(self) -> tuple[Tables, ...]:
        """The first tables, and then those that changes led to."""
        return self.recipe.tables, *self.cache.tables.values()

    @property
    def last_phase(self) -> Phase:
        """The phase after the last change and the last stage of the schedule that is reached."""
        return self._points[-1].phase

    @property
    def last_tokens(self) -> tuple[int, ...]:
        """The budget that the run settles on, even if it ends before it gets there."""
        return self._points[-1].tokens or self.recipe.run.budgets[-1]

    def changed(
        self, changes: Sequence[Change], corpora: Mapping[AddedSources, Corpus]
    ) -> "Timeline":
        """The timeline under other changes. What comes before the first difference is reused."""
        old, changes = self.changes, tuple(changes)
        same = min(len(changes), len(old))
        if changes[:same] != old[:same]:
            same = next(k for k in range(same) if changes[k] != old[k])
        if same == len(changes) == len(old):
            return self
        first = min(each[same].at_step for each in (old, changes) if same < len(each))
        points = self._points.copy()
        while points and (
            points[-1].applied > same or points[-1].position >= first + points[-1].skipped
        ):
            points.pop()
        known, tables, strides = self.cache
        tables = {place: found for place, found in tables.items() if place < same}
        strides = {k: v for k, v in strides.items() if points and k[0] < points[-1].position}
        cache = Cache(known | dict(corpora), tables, strides)
        return Timeline(self.recipe, changes, cache, points)

    def with_ordering(self, ordering: int) -> "Timeline":
        """The timeline under another ordering. Only a mixture has more than one."""
        if ordering == self.recipe.ordering or not self.recipe.tables.names:
            return self
        recipe = replace(self.recipe, ordering=ordering)
        return Timeline(recipe, self.changes, Cache(self.cache.corpora.copy(), {}, {}))

    def with_max_passes(self, max_passes: Mapping[str, float]) -> "Timeline":
        """The same steps, with these caps on passes."""
        tables = self.recipe.tables
        tables = replace(tables, planner=replace(tables.planner, max_passes=max_passes))
        cache = Cache(
            self.cache.corpora.copy(), self.cache.tables.copy(), self.cache.strides.copy()
        )
        return Timeline(replace(self.recipe, tables=tables), self.changes, cache)

    def position(self, number: int) -> int:
        return number + self._points[bisect_right(self._points, number, key=_SKIP_STEP) - 1].skipped

    def phase_at(self, position: int) -> Phase:
        return self._points[bisect_right(self._points, position, key=_POSITION) - 1].phase

    def passed_before(self, step: int) -> tuple[Tables, Passed]:
        """The tables of the step before `step`, and how far that takes each of their streams."""
        end = self.position(step - 1) + 1
        phase = self.phase_at(end - 1)
        return phase.blend.tables, phase.blend.tables.passes_before(phase.stream_cursors(end))

    def before_change(self, number: int) -> tuple[Tables, Ints] | None:
        """The tables that were in force up to a change's step, and their streams' cursors."""
        after = next(k for k, point in enumerate(self._points) if point.applied > number)
        if not after:
            return None
        phase = self._points[after - 1].phase
        return phase.blend.tables, phase.stream_cursors(self._points[after].position)

    def step(self, number: int, lookahead: Lookahead) -> Step:
        position = self.position(number)
        return self.phase_at(position).step(number, position, lookahead)

    def step_ranges(self, start: int = 0, stop: int | None = None) -> Iterator[StepRange]:
        """The steps with the numbers from `start` up to `stop`, and those skipped among them."""
        stop = self.num_steps if stop is None else stop
        position = start and self.position(start - 1) + 1
        inside = [n for n in dict.fromkeys(map(_SKIP_STEP, self._points)) if start < n < stop]
        for first, end in zip([start, *inside], [*inside, stop], strict=True):
            yield from self._by_phase(position, self.position(first), None)
            position = self.position(first) + end - first
            yield from self._by_phase(self.position(first), position, first)
        if stop == self.num_steps and self.recipe.run.num_epochs:
            yield from self._by_phase(position, self.position(stop), None)

    def _by_phase(self, first: int, end: int, number: int | None) -> Iterator[StepRange]:
        while first < end:
            place = bisect_right(self._points, first, key=_POSITION)
            phase = self._points[place - 1].phase
            while place < len(self._points) and self._points[place].phase is phase:
                place += 1
            last = min([end, *map(_POSITION, self._points[place : place + 1])])
            yield StepRange(phase, first, last, number)
            first, number = last, None if number is None else number + last - first

    def _follow(self) -> int:
        """Add each further breakpoint, and return the number of steps in the run."""
        run = self.recipe.run
        while True:
            point = self._points[-1]
            pending = self.changes[point.applied : point.applied + 1]
            stops = [change.at_step + point.skipped for change in pending]
            length = point.length
            if length is None:
                end = point.phase.index.epoch_start(run.num_epochs or 0) - point.skipped
                length = run.num_steps or max(end, point.skip_step)
                stops.append(max(length + point.skipped, point.position))
            stop, spent = min(stops, default=point.position), point.spent
            stage = bisect_right(run.thresholds, spent)
            if point.tokens is None and stage < len(run.thresholds):
                stop, gained = self._advance(point, stop, run.thresholds[stage] - spent)
                spent += gained
            if stop - point.skipped >= length:
                point = replace(point, length=length)
                if all(map(only_budget, self.changes[point.applied :])):
                    self._check_unreached(point)
                    return length
            self._points.append(self._breakpoint(point, stop, spent))

    def _check_unreached(self, point: _Breakpoint) -> None:
        tokens, multiple = point.tokens, point.phase.budget.row_multiple
        for change in self.changes[point.applied :]:
            if isinstance(change, Rebudget):
                tokens, multiple = change.tokens or tokens, change.row_multiple or multiple
                point.phase.check_budget(Budget(tokens or self.recipe.run.budgets[-1], multiple))

    def _breakpoint(self, last: _Breakpoint | None, position: int, spent: int) -> _Breakpoint:
        """Apply the changes and the stage of the schedule that are due at a position."""
        run, before = self.recipe.run, last.phase if last else None
        applied, tokens, length = (
            (last.applied, last.tokens, last.length) if last else (0, None, None)
        )
        skipped, skip_step = (last.skipped, last.skip_step) if last else (0, 0)
        multiple = before.budget.row_multiple if before else run.row_multiple
        due: list[tuple[int, Change]] = []
        while applied < len(self.changes) and self.changes[applied].at_step + skipped == position:
            change = self.changes[applied]
            if isinstance(change, Skip):
                skipped, skip_step = skipped + change.steps, change.at_step
            elif isinstance(change, Rebudget):
                tokens, multiple = change.tokens or tokens, change.row_multiple or multiple
            due.append((applied, change))
            applied += 1
        budgets = (tokens,) if tokens else run.budgets[bisect_right(run.thresholds, spent) - 1 :]
        budget, epoch_end = Budget(budgets[0], multiple), self.recipe.epoch_end
        blend = before.blend if before else Blend.first(self.recipe)
        place = Place(0, np.zeros_like(blend.groups.full_rows))
        if before:
            place = before.index.place_before(position)
        rows = partial(step_rows, budget=budget, epoch_end=epoch_end, before=before)
        # Tables that are fitted here need to suit only the budgets that are still to come.
        now = replace(run, budgets=budgets, row_multiple=multiple)
        for number, change in due:
            key = key_for(run.seed or 0, Purpose.CHANGE, position)
            at = ChangePoint(place, key, run.seed is not None, epoch_end, rows)
            blend, place = self._next_blend(number, change, blend, at, now) or (blend, place)
        phase = before
        if phase is None or blend is not phase.blend or budget != phase.budget:
            tables, groups, even = blend.tables, blend.groups, blend.tables.planner.even_steps
            index = StepIndex(
                groups, tables.widths, rows(tables, groups), epoch_end, even, position, place
            )
            phase = Phase(blend, budget, index)
        if due and len(budgets) > 1:
            phase.check_budget(Budget(budgets[-1], multiple))
        return _Breakpoint(position, phase, applied, skipped, skip_step, spent, tokens, length)

    def _next_blend(
        self, number: int, change: Change, blend: Blend, at: ChangePoint, run: Run
    ) -> tuple[Blend, Place] | None:
        """The blend after a change of weights or of the row length."""
        tables = self.cache.tables.get(number)
        if isinstance(change, Remix):
            shares = change.shares
            if tables is None:
                tables = blend.tables
                if change.added:
                    tables = with_corpus(tables, self._corpus(change, change.added), run)
                if len(shares) != len(tables.sizes):
                    raise ValueError(
                        f"The weights for step {change.at_step} were given for {len(shares)} "
                        f"sources, but the plan has {len(tables.sizes)} by then. Add sources "
                        "before you set the weights of later steps."
                    )
                tables = with_streams(tables, shares, run)
            if tables is not blend.tables:
                self.cache.tables[number] = tables
            return blend.remixed(tables, shares, at)
        if not isinstance(change, Rebudget) or change.row_length is None:
            return None
        if blend.tables.widths.tolist() == [list(change.row_length)] and not change.restart:
            return None
        if tables is None:
            cursors = blend.groups.turns.cursors(at.place.cursors)
            tables = with_row_length(blend.tables, change.row_length, cursors, run, change.restart)
        self.cache.tables[number] = tables
        return blend.recut(tables, at, change.restart)

    def _corpus(self, change: Remix, added: AddedSources) -> Corpus:
        if added not in self.cache.corpora:
            sizes = zip(added.names, added.sizes, strict=True)
            wanted = ", ".join(f"{name!r}: lengths of {size:,} examples" for name, size in sizes)
            other = any(added.names == each.names for each in self.cache.corpora)
            problem = "other lengths, or the same in another order" if other else "none"
            raise ValueError(
                f"The run added {list(added.names)} at step {change.at_step}. A state lacks "
                f"their lengths, and this plan was given {problem}. Call plan.resume(state, "
                f"add={{{wanted}}}), or repeat the call of remix before you resume."
            )
        return self.cache.corpora[added]

    def _advance(self, point: _Breakpoint, limit: int, wanted: int) -> tuple[int, int]:
        """The first position up to `limit` by which `wanted` more units of the schedule are spent,
        and how many are spent by then.
        """
        position, unit = point.position, self.recipe.run.unit
        if unit != "examples":
            each = max(point.phase.budget.tokens) if unit == "tokens" else 1
            end = min(limit, position + ceil_div(wanted, each))
            return end, (end - position) * each
        if (key := (position, limit, wanted)) not in self.cache.strides:
            self.cache.strides[key] = point.phase.advance_by_entries(position, limit, wanted)
        return self.cache.strides[key]


def example_id(timeline: Timeline, example: int, source: str | None) -> int:
    """An example's id in the whole plan, given that id or its index within a source."""
    tables = timeline.last_phase.blend.tables
    if source is None:
        return whole_number("example", example, 0, sum(tables.sizes) - 1)
    number = tables.names.index(one_of("source", source, tables.names))
    first = sum(tables.sizes[:number])
    return first + whole_number("example", example, 0, tables.sizes[number] - 1)


def find_steps(timeline: Timeline, example: int, start: int, stop: int) -> list[int]:
    """The numbers of the steps from `start` up to `stop` that hold an example.

    The tables invert their permutations to give the rows that hold it. Cursors only ever rise, so
    bisection then gives the step that takes each row.
    """
    served = (each for each in timeline.step_ranges(start, stop) if each.number is not None)
    numbers = []
    for tables, grouped in groupby(served, lambda step_range: step_range.phase.blend.tables):
        step_ranges = list(grouped)
        firsts = step_ranges[0].phase.stream_cursors(step_ranges[0].first)
        ends = step_ranges[-1].phase.stream_cursors(step_ranges[-1].end)
        streams, cursors = tables.find(example, firsts, ends)
        for phase, first, end, number in step_ranges if len(streams) else ():
            low, high = phase.stream_cursors(first)[streams], phase.stream_cursors(end)[streams]
            inside = (low <= cursors) & (cursors < high)
            positions = _positions(phase, first, end, streams[inside], cursors[inside])
            numbers += [(number or 0) + position - first for position in positions]
    return numbers


def kept_examples(timeline: Timeline) -> Ints:
    """The ids of the examples in any step. Steps are read only until all that can come have."""
    every = timeline.all_tables
    drawn = set(every[-1].stream_source.tolist())
    items = [tables.items for tables in every]
    possible = sum(
        min(size, max(each[source] for each in items if source < len(each)))
        for source, size in enumerate(every[-1].sizes)
        if source in drawn
    )
    seen, count, lookahead = np.zeros(sum(every[-1].sizes), bool), 0, Lookahead()
    for number in range(timeline.num_steps):
        examples = timeline.step(number, lookahead).indices
        count += len(np.unique(examples[~seen[examples]]))
        seen[examples] = True
        if count >= possible:
            break
    return np.flatnonzero(seen)


def _positions(phase: Phase, first: int, end: int, streams: Ints, cursors: Ints) -> Iterator[int]:
    """The positions of the steps that take these rows, which all lie between `first` and `end`."""
    if not len(streams):
        return
    if end - first == 1:
        # Rows that `remainder="drop"` leaves out lie between two steps, and so belong to none.
        _, group, begin, finish = phase.index.locate(first)
        taken = phase.blend.groups.turns.rows(group, begin, finish)
        same = (np.equal.outer(streams, taken[0])) & np.equal.outer(cursors, taken[1])
        if same.any():
            yield first
        return
    middle = (first + end) // 2
    before = cursors < phase.stream_cursors(middle)[streams]
    yield from _positions(phase, first, middle, streams[before], cursors[before])
    yield from _positions(phase, middle, end, streams[~before], cursors[~before])

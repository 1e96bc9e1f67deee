"""The eras of a run: where its schedule or a change alters the budget, the weights or the rows.

Steps are counted in two ways. A step's *number* is what the user sees. Its *position* also counts
the steps that were skipped before it. Phases and schedules know only positions.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from agnoload.core.ragged import ceil_div
from agnoload.planning.changes import AddedSources, Change, Rebudget, Remix, Skip, only_budget
from agnoload.planning.counting import advance_by_entries
from agnoload.planning.course import Course, Crossing
from agnoload.planning.era import Era, check_budget, start_era, step_rows
from agnoload.planning.inputs.budget import Budget
from agnoload.planning.inputs.run import Run
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.ordering.phase import Place
from agnoload.planning.recipe import Recipe
from agnoload.planning.refitting import with_corpus, with_row_length, with_streams
from agnoload.planning.step import Step
from agnoload.planning.tables import Corpus, Tables


class Span(NamedTuple):
    """Steps of one era with no skip among them, from the position `first` up to `end`.

    `number` is the number of the first of them, or None if they are all skipped.
    """

    era: Era
    first: int
    end: int
    number: int | None


@dataclass(frozen=True)
class _Mark:
    """How things stand just after a stop. A changed timeline is laid out from one of these.

    Attributes:
        position: where the stop is.
        era: the era in force.
        applied: how many changes have been applied.
        skipped: how many steps those have skipped.
        skip_step: the step at which the last skip among them came, or 0.
        spent: how many of the schedule's units have gone by.
        tokens: the budget that has replaced the schedule, if one has.
        length: the number of steps in the run, if it ended before this stop.
    """

    position: int
    era: Era
    applied: int = 0
    skipped: int = 0
    skip_step: int = 0
    spent: int = 0
    tokens: tuple[int, ...] | None = None
    length: int | None = None


_POSITION, _SKIP_STEP = attrgetter("position"), attrgetter("skip_step")


class Known(NamedTuple):
    """Work that laying out a timeline need not do again.

    Attributes:
        corpora: the lengths of sources that changes add.
        tables: the tables that a change led to, by its place among the changes.
        strides: the results of `_advance` for a schedule that counts examples, by its arguments.
    """

    corpora: Mapping[AddedSources, Corpus]
    tables: Mapping[int, Tables]
    strides: Mapping[tuple[int, int, int], tuple[int, int]]


class Timeline:
    """A recipe, followed through its schedule and its changes to the end of the run."""

    def __init__(
        self,
        recipe: Recipe,
        changes: Sequence[Change] = (),
        known: Known | None = None,
        marks: Sequence[_Mark] = (),
    ) -> None:
        self.recipe, self.changes = recipe, tuple(changes)
        self._corpora, self._tables, self._strides = (
            ({}, {}, {}) if known is None else (dict(known[0]), dict(known[1]), dict(known[2]))
        )
        self._marks = list(marks) or [self._stop(None, 0, 0)]
        if not marks:
            # Even the budgets that this run never reaches are tried, since it may be extended.
            run, era = recipe.run, self._marks[0].era
            for tokens in sorted(set(run.budgets)) if era.course.tables is recipe.tables else ():
                check_budget(era, Budget(tokens, run.row_multiple))
        self.num_steps = self._follow()

    @property
    def known(self) -> Known:
        return Known(self._corpora, self._tables, self._strides)

    @property
    def all_tables(self) -> tuple[Tables, ...]:
        """The first tables, and then those that changes led to."""
        return self.recipe.tables, *self._tables.values()

    @property
    def last_era(self) -> Era:
        """The era after the last change and the last stage of the schedule that is reached."""
        return self._marks[-1].era

    @property
    def last_tokens(self) -> tuple[int, ...]:
        """The budget that the run settles on, even if it ends before it gets there."""
        return self._marks[-1].tokens or self.recipe.run.budgets[-1]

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
        marks = self._marks.copy()
        while marks and (
            marks[-1].applied > same or marks[-1].position >= first + marks[-1].skipped
        ):
            marks.pop()
        tables = {place: found for place, found in self._tables.items() if place < same}
        strides = {k: v for k, v in self._strides.items() if marks and k[0] < marks[-1].position}
        known = Known(self._corpora | dict(corpora), tables, strides)
        return Timeline(self.recipe, changes, known, marks)

    def with_ordering(self, ordering: int) -> "Timeline":
        """The timeline under another ordering. Only a mixture has more than one."""
        if ordering == self.recipe.ordering or not self.recipe.tables.names:
            return self
        recipe = replace(self.recipe, ordering=ordering)
        return Timeline(recipe, self.changes, Known(self._corpora, {}, {}))

    def position(self, number: int) -> int:
        return number + self._marks[bisect_right(self._marks, number, key=_SKIP_STEP) - 1].skipped

    def era_at(self, position: int) -> Era:
        return self._marks[bisect_right(self._marks, position, key=_POSITION) - 1].era

    def step(self, number: int, lookahead: Lookahead) -> Step:
        position = self.position(number)
        return self.era_at(position).step(number, position, lookahead)

    def spans(self, start: int = 0, stop: int | None = None) -> Iterator[Span]:
        """The steps with the numbers from `start` up to `stop`, and those skipped among them."""
        stop = self.num_steps if stop is None else stop
        position = start and self.position(start - 1) + 1
        inside = [n for n in dict.fromkeys(map(_SKIP_STEP, self._marks)) if start < n < stop]
        for first, end in zip([start, *inside], [*inside, stop], strict=True):
            yield from self._by_era(position, self.position(first), None)
            position = self.position(first) + end - first
            yield from self._by_era(self.position(first), position, first)
        if stop == self.num_steps and self.recipe.run.num_epochs:
            yield from self._by_era(position, self.position(stop), None)

    def _by_era(self, first: int, end: int, number: int | None) -> Iterator[Span]:
        while first < end:
            place = bisect_right(self._marks, first, key=_POSITION)
            era = self._marks[place - 1].era
            while place < len(self._marks) and self._marks[place].era is era:
                place += 1
            last = min([end, *map(_POSITION, self._marks[place : place + 1])])
            yield Span(era, first, last, number)
            first, number = last, None if number is None else number + last - first

    def _follow(self) -> int:
        """Add a mark for each further stop, and return the number of steps in the run."""
        run = self.recipe.run
        while True:
            mark = self._marks[-1]
            pending = self.changes[mark.applied : mark.applied + 1]
            stops = [change.at_step + mark.skipped for change in pending]
            length = mark.length
            if length is None:
                end = mark.era.phase.epoch_start(run.num_epochs or 0) - mark.skipped
                length = run.num_steps or max(end, mark.skip_step)
                stops.append(max(length + mark.skipped, mark.position))
            stop, spent = min(stops, default=mark.position), mark.spent
            stage = bisect_right(run.thresholds, spent)
            if mark.tokens is None and stage < len(run.thresholds):
                stop, gained = self._advance(mark, stop, run.thresholds[stage] - spent)
                spent += gained
            if stop - mark.skipped >= length:
                mark = replace(mark, length=length)
                if all(map(only_budget, self.changes[mark.applied :])):
                    self._check_unreached(mark)
                    return length
            self._marks.append(self._stop(mark, stop, spent))

    def _check_unreached(self, mark: _Mark) -> None:
        tokens, multiple = mark.tokens, mark.era.budget.row_multiple
        for change in self.changes[mark.applied :]:
            if isinstance(change, Rebudget):
                tokens, multiple = change.tokens or tokens, change.row_multiple or multiple
                check_budget(mark.era, Budget(tokens or self.recipe.run.budgets[-1], multiple))

    def _stop(self, last: _Mark | None, position: int, spent: int) -> _Mark:
        """Apply the changes and the stage of the schedule that are due at a position."""
        run, before = self.recipe.run, last.era if last else None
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
        course = before.course if before else Course.first(self.recipe)
        place = Place(0, np.zeros_like(course.groups.full_rows))
        if before:
            place = before.phase.place_before(position)
        rows = partial(step_rows, budget=budget, epoch_end=epoch_end, before=before)
        for number, change in due:
            at = Crossing(place, position, run.seed, epoch_end, rows)
            now = run.with_budgets(budgets, multiple)
            course, place = self._turn(number, change, course, at, now) or (course, place)
        era = before
        if era is None or course is not era.course or budget != era.budget:
            era = start_era(course, budget, epoch_end, position, place, before)
        if due and len(budgets) > 1:
            check_budget(era, Budget(budgets[-1], multiple))
        return _Mark(position, era, applied, skipped, skip_step, spent, tokens, length)

    def _turn(
        self, number: int, change: Change, course: Course, at: Crossing, run: Run
    ) -> tuple[Course, Place] | None:
        """The course after a change of weights or of the row length."""
        tables = self._tables.get(number)
        if isinstance(change, Remix):
            shares = change.shares
            if tables is None:
                tables = course.tables
                if change.added:
                    tables = with_corpus(tables, self._corpus(change, change.added), run)
                if len(shares) != len(tables.sizes):
                    raise ValueError(
                        f"The weights for step {change.at_step} were given for {len(shares)} "
                        f"sources, but the plan has {len(tables.sizes)} by then. Add sources "
                        "before you set the weights of later steps."
                    )
                tables = with_streams(tables, shares, run)
            if tables is not course.tables:
                self._tables[number] = tables
            return course.remixed(tables, shares, at)
        if not isinstance(change, Rebudget) or change.row_length is None:
            return None
        if course.tables.widths.tolist() == [list(change.row_length)]:
            return None
        if tables is None:
            cursors = course.groups.turns.cursors(at.place.cursors)
            tables = with_row_length(course.tables, change.row_length, cursors, run)
        self._tables[number] = tables
        return course.recut(tables, at)

    def _corpus(self, change: Remix, added: AddedSources) -> Corpus:
        if added not in self._corpora:
            sizes = zip(added.names, added.sizes, strict=True)
            wanted = ", ".join(f"{name!r}: lengths of {size:,} examples" for name, size in sizes)
            other = any(added.names == known.names for known in self._corpora)
            problem = "other lengths, or the same in another order" if other else "none"
            raise ValueError(
                f"The run added {list(added.names)} at step {change.at_step}. A state lacks "
                f"their lengths, and this plan was given {problem}. Call plan.resume(state, "
                f"add={{{wanted}}}), or repeat the call of remix before you resume."
            )
        return self._corpora[added]

    def _advance(self, mark: _Mark, limit: int, wanted: int) -> tuple[int, int]:
        """The first position up to `limit` by which `wanted` more units of the schedule are spent,
        and how many are spent by then.
        """
        position, unit = mark.position, self.recipe.run.unit
        if unit != "examples":
            each = max(mark.era.budget.tokens) if unit == "tokens" else 1
            end = min(limit, position + ceil_div(wanted, each))
            return end, (end - position) * each
        if (key := (position, limit, wanted)) not in self._strides:
            self._strides[key] = advance_by_entries(mark.era, position, limit, wanted)
        return self._strides[key]

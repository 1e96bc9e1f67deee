"""An era: the steps of a run under one budget and one course."""

from dataclasses import dataclass, field

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.course import Course
from agnoload.planning.inputs.budget import Budget
from agnoload.planning.ordering.hashing import Purpose, keys_for
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.ordering.phase import EpochEnd, Phase, Place
from agnoload.planning.ordering.row_supply import Entries
from agnoload.planning.ordering.shape_groups import ShapeGroups
from agnoload.planning.step import Shape, Step, count_tokens
from agnoload.planning.tables import Tables


@dataclass(frozen=True, eq=False)
class Era:
    """Steps under one budget and one course. `phase` says which rows each of them takes."""

    course: Course
    budget: Budget
    phase: Phase
    _shapes: dict[int, Shape] = field(default_factory=dict, init=False, repr=False)

    def step(self, number: int, position: int, lookahead: Lookahead) -> Step:
        """Locate a step's rows, draw their entries, and arrange them."""
        planner = self.course.tables.planner
        epoch, group, begin, end = self.phase.locate(position)
        entries, rows = lookahead.arranged(self.phase, position) or self._arrange(
            position, group, begin, end, lookahead
        )
        features = planner.features
        lengths, source_lengths = entries.lengths_by_name(features)
        starts = dict.fromkeys(features, entries.starts)
        if "truncate_start" in planner.too_long:
            for name, action in zip(features, planner.too_long, strict=True):
                if action == "truncate_start":
                    starts[name] = source_lengths[name] - lengths[name]
        num_tokens, num_next_tokens = count_tokens(lengths)
        return Step(
            number=number,
            epoch=epoch,
            shape=self.shape(group),
            indices=entries.examples,
            rows=rows,
            starts=starts,
            lengths=lengths,
            source_lengths=source_lengths,
            num_tokens=num_tokens,
            num_next_tokens=num_next_tokens,
            num_examples=len(rows),
            sources=entries.sources,
            passes=entries.passes,
            context=entries.context,
        )

    def _arrange(
        self, position: int, group: int, begin: int, end: int, lookahead: Lookahead
    ) -> tuple[Entries, Ints]:
        tables, groups, steps = self.course.tables, self.course.groups, 1
        if tables.planner.arranges_many and groups.turns.by_row:
            part = self.phase.part_at(position)
            full_steps = part.first_step + int(part.full_steps[0]) - position
            steps = max(min(lookahead.steps_to_draw(position, end - begin), full_steps), 1)
            drawn = tables.draw(*groups.turns.rows(group, begin, begin + steps * (end - begin)))
        else:
            drawn = lookahead.draw(position, tables.draw, groups, group, begin, end)
        keys = None
        if groups.shuffles_places:
            positions = np.arange(position, position + steps) if steps > 1 else position
            keys = keys_for(groups.seed or 0, Purpose.PLACE_IN_STEP, positions)
        num_rows, multiple = self.phase.rows.item(group), self.budget.row_multiple
        entries, rows = tables.planner.arrange(drawn, steps, num_rows, multiple, keys)
        return lookahead.keep(self.phase, position, steps, entries, rows)

    def shape(self, group: int) -> Shape:
        if group not in self._shapes:
            tables, rows = self.course.tables, int(self.phase.rows[group])
            widths = zip(tables.planner.features, tables.widths[group].tolist(), strict=True)
            self._shapes[group] = {name: (rows, width) for name, width in widths}
        return self._shapes[group].copy()

    def steps_by_group(self, first: int, end: int) -> Ints:
        """How many of the steps between two positions each group takes."""
        return self.phase.taken_before(end) - self.phase.taken_before(first)

    def stream_cursors(self, position: int) -> Ints:
        """Where every stream stands just before a step."""
        return self.course.groups.turns.cursors(self.phase.place_before(position).cursors)


def start_era(
    course: Course,
    budget: Budget,
    epoch_end: EpochEnd,
    position: int,
    place: Place,
    before: Era | None,
) -> Era:
    phase = Phase(
        groups=course.groups,
        widths=course.tables.widths,
        rows=step_rows(course.tables, course.groups, budget, epoch_end, before),
        epoch_end=epoch_end,
        even_steps=course.tables.planner.even_steps,
        first_step=position,
        origin=place,
    )
    return Era(course, budget, phase)


def step_rows(
    tables: Tables, groups: ShapeGroups, budget: Budget, epoch_end: EpochEnd, before: Era | None
) -> Ints:
    """The rows of a step of each group, in an era that follows `before`."""
    count = groups.most_rows
    rows = tables.planner.step_rows(tables.shapes, count, budget, epoch_end)
    if epoch_end == "drop" and (count < rows).all():
        raise ValueError(
            f"remainder='drop' leaves no steps: there are {count.max()} rows and a step takes "
            f"{rows[count.argmax()]}. Pass remainder='pad', or make steps smaller."
        )
    if before and budget == before.budget and np.array_equal(tables.widths, before.phase.widths):
        # New weights keep the shapes, since every new one is compiled again. Only a group whose
        # steps have become far too small changes, and it goes to the full budget for good.
        most = tables.planner.most_rows(tables.shapes, budget)
        return np.where(2 * before.phase.rows < rows, most, before.phase.rows)
    return rows


def check_budget(era: Era, budget: Budget) -> None:
    """Raise ValueError if the era's rows could not be planned under this budget."""
    step_rows(era.course.tables, era.course.groups, budget, era.phase.epoch_end, None)

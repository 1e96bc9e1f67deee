"""The steps under one budget and one set of weights.

A place in the run is an epoch and one cursor for each shape group. So any step can be found by
arithmetic, and a change only has to divide up what the cursors have not passed.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.ordering.group_turns import NestedTurns, Turns
from agnoload.planning.ordering.shape_groups import ShapeGroups

# What becomes of the rows at an epoch's end that do not fill a step. A mixture never drops them: it
# carries them into the next epoch, or a source's pass would have holes.
EpochEnd = Literal["pad", "drop", "carry"]


class Place(NamedTuple):
    """A place between two steps: the epoch, and the cursor of each group."""

    epoch: int
    cursors: Ints


@dataclass(frozen=True, eq=False)
class EpochPart:
    """The part of one epoch that lies in a phase. Its arrays have one element for each group.

    Attributes:
        epoch: counted from 0.
        first_step: its first step.
        num_steps: how many steps it has.
        turns: which group takes each step.
        begin: the cursor at which it starts.
        rows: the rows of a full step.
        full_steps: how many steps come first and are full.
        shared_rows: how many rows the other steps share evenly.
    """

    epoch: int
    first_step: int
    num_steps: int
    turns: Turns | NestedTurns
    begin: Ints
    rows: Ints
    full_steps: Ints
    shared_rows: Ints

    def cursor(self, group: int, taken: int) -> int:
        """Where a group stands after it has taken this many steps."""
        begin, rows, full_steps, shared_rows, steps = self._by_group[group]
        if taken <= full_steps:
            return begin + taken * rows
        shared = ceil_div((taken - full_steps) * shared_rows, max(steps - full_steps, 1))
        return begin + full_steps * rows + shared

    @cached_property
    def _by_group(self) -> list[list[int]]:
        """The arrays as Python ints, which are faster for one group at a time."""
        table = [self.begin, self.rows, self.full_steps, self.shared_rows, self.turns.steps]
        return list(np.array(table).T.tolist())


@dataclass(eq=False)
class Phase:
    """The steps from `first_step` on, as if nothing changed again.

    Attributes:
        groups: the rows of each epoch.
        widths: [groups, features], the padded lengths of each group.
        rows: the rows of a step of each group, filler included.
        epoch_end: what becomes of rows that do not fill a step.
        even_steps: whether all of a group's steps share an epoch's rows evenly. Otherwise only the
            last step falls short, or the last two where one alone would be mostly filler.
        first_step: the step at which it starts.
        origin: the place at which it starts.
    """

    groups: ShapeGroups
    widths: Ints
    rows: Ints
    epoch_end: EpochEnd
    even_steps: bool
    first_step: int
    origin: Place
    _recent: tuple[EpochPart, ...] = field(default=(), repr=False)

    def _steps_for(self, rows: Ints) -> Ints:
        return ceil_div(rows, self.rows) if self.epoch_end == "pad" else rows // self.rows

    def _taken_before_epoch(self, epoch: int) -> Ints:
        """How many steps each group takes from the start of the phase to that of an epoch."""
        first_epoch, origin = self.origin
        if epoch <= first_epoch:
            return np.zeros_like(self.rows)
        end, usual = self.groups.rows_before(epoch), self.groups.full_rows
        if self.epoch_end == "carry":
            # Always rounding down would leave every group behind, and skew the shares. But without
            # weights, a step that is taken early would repeat examples within their epoch.
            early = self.rows // 2 if self.groups.fraction.any() else 0
            return self._steps_for(np.maximum(end - origin + early, 0))
        first_end, later_epochs = self.groups.rows_before(first_epoch + 1), epoch - first_epoch - 1
        longer = end - first_end - later_epochs * usual  # epochs to which the fraction added a row
        taken = self._steps_for(first_end - origin)
        taken += (later_epochs - longer) * self._steps_for(usual)
        taken += longer * self._steps_for(usual + 1)
        return taken

    def epoch_start(self, epoch: int) -> int:
        """The first step of an epoch."""
        return self.first_step + int(self._taken_before_epoch(epoch).sum())

    def part_at(self, step: int) -> EpochPart:
        for part in self._recent:
            if 0 <= step - part.first_step < part.num_steps:
                return part
        reach = 1
        while self.epoch_start(self.origin.epoch + reach) <= step:
            reach *= 2
        epochs = range(self.origin.epoch + reach // 2, self.origin.epoch + reach)
        part = self._part(epochs[bisect_right(epochs, step, lo=1, key=self.epoch_start) - 1])
        self._recent = (part, *self._recent[:1])
        return part

    def _part(self, epoch: int) -> EpochPart:
        groups, before = self.groups, self._taken_before_epoch(epoch)
        steps = self._taken_before_epoch(epoch + 1) - before
        if self.epoch_end == "carry":
            begin, count = self.origin.cursors + before * self.rows, steps * self.rows
        else:
            begin = self.origin.cursors if epoch == self.origin.epoch else groups.rows_before(epoch)
            count = np.minimum(groups.rows_before(epoch + 1) - begin, steps * self.rows)
        full_steps = np.zeros_like(steps)
        if not self.even_steps:
            runt = 2 * (count - (steps - 1) * self.rows) < self.rows
            full_steps = np.maximum(steps - 1 - runt, 0)
        turns: Turns | NestedTurns = Turns(steps, groups.seed, epoch)
        if groups.nested and len(steps) > 1:
            by_length = np.argsort(self.widths.sum(axis=1), kind="stable")
            turns = NestedTurns(steps, self.rows, by_length, groups.seed)
        return EpochPart(
            epoch=epoch,
            first_step=self.first_step + int(before.sum()),
            num_steps=int(steps.sum()),
            turns=turns,
            begin=begin,
            rows=self.rows,
            full_steps=full_steps,
            shared_rows=count - full_steps * self.rows,
        )

    def locate(self, step: int) -> tuple[int, int, int, int]:
        """A step's epoch, its group, and the group's cursor before and after it."""
        part = self.part_at(step)
        group, turn = part.turns[step - part.first_step]
        return part.epoch, group, part.cursor(group, turn), part.cursor(group, turn + 1)

    def place_before(self, step: int) -> Place:
        part = self.part_at(step)
        taken = part.turns.taken_before(step - part.first_step).tolist()
        return Place(part.epoch, np.array([part.cursor(*each) for each in enumerate(taken)]))

    def taken_before(self, step: int) -> Ints:
        """How many steps each group takes from the start of the phase up to this step."""
        part = self.part_at(step)
        within = part.turns.taken_before(step - part.first_step)
        return self._taken_before_epoch(part.epoch) + within

    def dropped(self, first_epoch: int, end_epoch: int) -> tuple[Ints, Ints, Ints]:
        """The rows left out at the ends of these epochs, as groups, first cursors and counts."""
        usual, origin = self.groups.full_rows, self.origin.cursors
        uneven = np.flatnonzero((usual % self.rows > 0) | (origin != 0))
        if self.epoch_end != "drop" or not len(uneven):
            return uneven[:0], uneven[:0], uneven[:0]
        epochs = np.arange(first_epoch, end_epoch)[:, None]
        ends = (epochs + 1) * usual[uneven]
        begins = np.where(epochs == self.origin.epoch, origin[uneven], ends - usual[uneven])
        counts = (ends - begins) % self.rows[uneven]
        return np.tile(uneven, len(ends)), (ends - counts).ravel(), counts.ravel()

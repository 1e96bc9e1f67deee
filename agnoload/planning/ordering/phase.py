"""Steps under one budget. A position is one cursor a group, so any step can be found by arithmetic,
and a new budget only has to cut up what the cursors have not passed.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from agnoload.planning.ordering.interleave import NestedTurns, Turns
from agnoload.planning.ordering.shape_groups import Budget, Groups
from agnoload.ragged import Ints

# What becomes of rows that do not fill a step. A mixture never drops them: it carries them into
# the next epoch, or a source's pass would have holes.
Leftover = Literal["pad", "drop", "carry"]


@dataclass(frozen=True, eq=False)
class Stretch:
    """The part of one epoch that lies in a phase. Arrays are by group."""

    epoch: int
    first_step: int
    num_steps: int
    turns: Turns | NestedTurns
    begin: Ints
    rows: Ints
    full: Ints  # steps that come first and are full
    shared: Ints  # rows that the other steps share evenly

    def cursors(self, taken: Ints) -> Ints:
        """Where the groups stand after taking this many steps."""
        return np.array([self.cursor(*each) for each in enumerate(taken.tolist())], np.int64)

    def cursor(self, group: int, taken: int) -> int:
        begin, rows, most_full, shared, steps = self._by_group[group]
        full = min(taken, most_full)
        return begin + full * rows - (full - taken) * shared // max(steps - most_full, 1)

    @cached_property
    def _by_group(self) -> list[list[int]]:
        """As plain ints: on one group at a time, NumPy is slower."""
        table = np.array([self.begin, self.rows, self.full, self.shared, self.turns.steps])
        return list(table.T.tolist())


class Phase:
    """A budget from `first_step` on, as if it never ended."""

    def __init__(
        self,
        groups: Groups,
        budget: Budget,
        leftover: Leftover,
        seed: int | None,
        after: tuple["Phase", int] | None = None,
    ) -> None:
        self.groups, self.budget, self.leftover, self.seed = groups, budget, leftover, seed
        self.rows = groups.step_rows(budget, drop=leftover == "drop")
        if leftover == "drop" and (groups.whole < self.rows).all():
            raise ValueError(
                f"remainder='drop' leaves no steps: there are {groups.whole.max()} rows and a "
                f"step takes {self.rows[groups.whole.argmax()]}. Pass remainder='pad', or make "
                "steps smaller."
            )
        self.first_step, self.first_epoch, self.origin = 0, 0, np.zeros_like(groups.whole)
        if after is not None:
            previous, self.first_step = after
            self.first_epoch, self.origin = previous.position(self.first_step)
        self._recent: tuple[Stretch, ...] = ()

    def _steps_for(self, rows: Ints) -> Ints:
        return -(-rows // self.rows) if self.leftover == "pad" else rows // self.rows

    def _taken_before_epoch(self, epoch: int) -> Ints:
        if epoch <= self.first_epoch:
            return np.zeros_like(self.rows)
        end, whole = self.groups.rows_before(epoch), self.groups.whole
        if self.leftover == "carry":
            # Rounding down would leave every group behind, and skew the shares. Without weights
            # it has to be: a step taken early would repeat examples within their epoch.
            early = self.rows // 2 if self.groups.fraction.any() else 0
            return self._steps_for(np.maximum(end - self.origin + early, 0))
        first_end, epochs = self.groups.rows_before(self.first_epoch + 1), epoch - self.first_epoch
        longer = end - first_end - (epochs - 1) * whole  # epochs in which the fraction added a row
        taken = self._steps_for(first_end - self.origin)
        taken += (epochs - 1 - longer) * self._steps_for(whole)
        taken += longer * self._steps_for(whole + 1)
        return taken

    def epoch_start(self, epoch: int) -> int:
        return self.first_step + int(self._taken_before_epoch(epoch).sum())

    def stretch(self, step: int) -> Stretch:
        for stretch in self._recent:
            if 0 <= step - stretch.first_step < stretch.num_steps:
                return stretch
        reach = 1
        while self.epoch_start(self.first_epoch + reach) <= step:
            reach *= 2
        epochs = range(self.first_epoch, self.first_epoch + reach)
        stretch = self._stretch(epochs[bisect_right(epochs, step, key=self.epoch_start) - 1])
        self._recent = (stretch, *self._recent[:1])
        return stretch

    def _stretch(self, epoch: int) -> Stretch:
        before = self._taken_before_epoch(epoch)
        steps = self._taken_before_epoch(epoch + 1) - before
        begin = np.maximum(self.groups.rows_before(epoch), self.origin)
        count = np.minimum(self.groups.rows_before(epoch + 1) - begin, steps * self.rows)
        if self.leftover == "carry":
            begin, count = self.origin + before * self.rows, steps * self.rows
        full = np.zeros_like(steps)
        if self.groups.rule != "bucket":
            # These promise their row count, so only the last step falls short, or the last two
            # where one alone would be mostly filler.
            runt = 2 * (count - (steps - 1) * self.rows) < self.rows
            full = np.maximum(steps - 1 - runt, 0)
        turns: Turns | NestedTurns
        if self.groups.stream_source.any():
            by_length = np.argsort(self.groups.widths.sum(axis=1), kind="stable")
            turns = NestedTurns(steps, self.rows, by_length, self.seed)
        else:
            turns = Turns(steps, self.seed, epoch)
        first, shared = self.first_step + int(before.sum()), count - full * self.rows
        return Stretch(epoch, first, int(steps.sum()), turns, begin, self.rows, full, shared)

    def locate(self, step: int) -> tuple[int, int, int, int]:
        """A step's epoch, its group, and the range of the group's rows that it takes."""
        stretch = self.stretch(step)
        group, turn = stretch.turns[step - stretch.first_step]
        return stretch.epoch, group, stretch.cursor(group, turn), stretch.cursor(group, turn + 1)

    def position(self, step: int) -> tuple[int, Ints]:
        """The epoch and the cursors just before a step."""
        stretch = self.stretch(step)
        return stretch.epoch, stretch.cursors(stretch.turns.taken_before(step - stretch.first_step))

    def taken_before(self, step: int) -> Ints:
        """How many steps each group takes from the start of the phase up to this one."""
        stretch = self.stretch(step)
        within = stretch.turns.taken_before(step - stretch.first_step)
        return self._taken_before_epoch(stretch.epoch) + within

    def dropped(self, first_epoch: int, end_epoch: int) -> tuple[Ints, Ints, Ints]:
        """The rows left out at the ends of these epochs, as groups, first rows and counts."""
        whole = self.groups.whole
        uneven = np.flatnonzero((whole % self.rows > 0) | (self.origin > 0))
        if self.leftover != "drop" or not len(uneven):
            return uneven[:0], uneven[:0], uneven[:0]
        ends = np.arange(first_epoch + 1, end_epoch + 1)[:, None] * whole[uneven]
        counts = np.minimum(ends - self.origin[uneven], whole[uneven]) % self.rows[uneven]
        return np.tile(uneven, len(ends)), (ends - counts).ravel(), counts.ravel()

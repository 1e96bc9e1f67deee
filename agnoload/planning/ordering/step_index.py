"""Which rows each step takes.

A place in the run is an epoch and one cursor for each shape group. So any step can be found by
arithmetic, and a change only has to divide up what the cursors have not passed.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges
from agnoload.planning.ordering.hashing import Purpose, keys_for
from agnoload.planning.ordering.source_turns import Rates, SourceTurns

# A *rate* is a stream's rows in one epoch, as a Python int with this many bits of fraction.
RATE_BITS = 128
_FRACTION_BITS = 32
_MOST_EPOCHS_COUNTED = 2**22


@dataclass(frozen=True, eq=False)
class ShapeGroups:
    """A *group* is all rows that are padded to the same lengths. Every step takes rows from one.

    A group counts its rows on through the epochs. Only a mixture has a fraction of a row in an
    epoch, and rounding that away would skew its shares a little in every epoch.

    Attributes:
        rates: for each group, the sum of its streams' rates.
        turns: which stream supplies each row.
        nested: whether the groups take their steps by `NestedTurns`, as a mixture's do.
        seed: selects the order of the groups' steps, or None for no shuffle.
        shuffles_places: whether the sources' places within a step are shuffled.

    >>> from agnoload.planning.ordering.source_turns import OneStreamEach
    >>> rates = np.array([5 << RATE_BITS - 1], object)  # two and a half rows an epoch
    >>> groups = ShapeGroups(rates, OneStreamEach(), False, None, False)
    >>> [int(groups.rows_before(epoch)[0]) for epoch in range(4)]
    [0, 2, 5, 7]
    """

    rates: Rates
    turns: SourceTurns
    nested: bool
    seed: int | None
    shuffles_places: bool

    @cached_property
    def full_rows(self) -> Ints:
        """For each group, the whole number of its rows in an epoch."""
        return np.asarray(self._rounded_up >> _FRACTION_BITS, np.int64)

    @cached_property
    def fraction(self) -> Ints:
        """The fraction of a row beyond those, in units of 2**-32."""
        return np.asarray(self._rounded_up % 2**_FRACTION_BITS, np.int64)

    @property
    def _rounded_up(self) -> Rates:
        return np.asarray(-(-self.rates >> RATE_BITS - _FRACTION_BITS))

    @property
    def most_rows(self) -> Ints:
        """The most rows that each group has in any epoch."""
        return self.full_rows + (self.fraction > 0)

    def rows_before(self, epoch: int) -> Ints:
        """Each group's cursor at the start of an epoch."""
        high, low = divmod(epoch, 2**_FRACTION_BITS)
        carried = (self.fraction.astype(np.uint64) * np.uint64(low)) >> np.uint64(_FRACTION_BITS)
        rows: Ints = epoch * self.full_rows + high * self.fraction + carried.astype(np.int64)
        return rows


_BITS = 32
_BLOCK = 2048


@dataclass(frozen=True, eq=False)
class GroupTurns:
    """The order in which groups take their steps.

    Think of an epoch as the time from 0 to 1. Turn k of a group with n steps falls at the time
    (k + jitter) / n, and steps are taken in order of time. Only the block of steps that is asked
    about gets sorted, so the cost does not grow with the epoch.

    Attributes:
        steps: how many steps each group takes.
        seed: selects the jitter. None puts every turn in the middle of its interval.
        epoch: selects the jitter too.

    >>> [GroupTurns(np.array([4, 2]), None, 0)[step][0] for step in range(6)]
    [0, 1, 0, 0, 1, 0]
    """

    steps: Ints
    seed: int | None
    epoch: int
    _recent: dict[int, tuple[Ints, Ints, Ints]] = field(default_factory=dict, repr=False)

    def __getitem__(self, step: int) -> tuple[int, int]:
        """The group that takes this step, and how many it has taken before."""
        if len(self.steps) == 1:
            return 0, step
        _, groups, turns = self._block(step // _BLOCK)
        return int(groups[step % _BLOCK]), int(turns[step % _BLOCK])

    def taken_before(self, step: int) -> Ints:
        """How many of the first `step` steps each group takes."""
        if len(self.steps) == 1 or step == 0:
            return np.full(len(self.steps), step)
        before, groups, _ = self._block(step // _BLOCK)
        return before + np.bincount(groups[: step % _BLOCK], minlength=len(self.steps))

    def _block(self, number: int) -> tuple[Ints, Ints, Ints]:
        block = self._recent.get(number)
        if block is None:
            # A few are kept, as workers that read ahead straddle the edge of a block.
            if len(self._recent) >= 4:
                self._recent.clear()
            block = self._recent[number] = self._sort(number * _BLOCK)
        return block

    def _sort(self, first: int) -> tuple[Ints, Ints, Ints]:
        """Each group's turns before step `first`, and the group and turn of each step from it."""
        # By time t a group has had within one of t * n turns, so a margin of one step for each
        # group makes the window [early, late) hold the whole block.
        total, margin = int(self.steps.sum()), len(self.steps) + 1
        early = (max(first - margin, 0) << _BITS) // total
        late = (min(first + _BLOCK + margin, total) << _BITS) // total + 1
        skipped = (early * self.steps) >> _BITS
        counts = np.minimum(((late * self.steps) >> _BITS) + 1, self.steps) - skipped
        groups = np.repeat(np.arange(len(self.steps)), counts)
        turns = ranges(skipped, counts)
        jitter = np.array([1 << (_BITS - 1)])
        if self.seed is not None:
            keys = keys_for(self.seed, Purpose.GROUP_TURN, self.epoch, groups, turns)
            jitter = (keys >> np.uint64(64 - _BITS)).view(np.int64)
        order = np.argsort(((turns << _BITS) + jitter) // self.steps[groups], kind="stable")
        ahead = first - int(skipped.sum())
        before = skipped + np.bincount(groups[order[:ahead]], minlength=len(self.steps))
        chosen = order[ahead : ahead + _BLOCK]
        return before, groups[chosen], turns[chosen]


class NestedTurns:
    """`GroupTurns` for a mixture, whose sources differ in length and so favour different groups.

    `GroupTurns` lets each group run early or late by itself, so a source's errors add up.
    Here the groups, in `order` of length, are split in two again and again, and the two parts
    share their steps as evenly as whole numbers allow. So neighbours make up for each other.
    """

    def __init__(self, steps: Ints, rows: Ints, order: Ints, seed: int | None) -> None:
        self.steps, self._order = steps, order
        self._steps_below: list[int] = offsets_of(steps[order]).tolist()
        self._rows_below: list[int] = offsets_of(rows[order]).tolist()
        # Where each split rounds. It is the same in every epoch, which keeps the spacing even.
        self._roundings: list[int] = [1 << 63] * len(steps)
        if seed is not None:
            self._roundings = keys_for(seed, Purpose.GROUP_SPLIT, np.arange(len(steps))).tolist()

    def __getitem__(self, step: int) -> tuple[int, int]:
        low, high = 0, len(self.steps)
        while high - low > 1:
            split, lower = self._divide(low, high, step)
            if self._divide(low, high, step + 1)[1] > lower:
                high, step = split, lower
            else:
                low, step = split, step - lower
        return int(self._order[low]), step

    def taken_before(self, step: int) -> Ints:
        taken, parts = np.zeros_like(self.steps), [(0, len(self.steps), step)]
        for low, high, count in parts:
            if high - low == 1:
                taken[self._order[low]] = count
            elif count:
                split, lower = self._divide(low, high, count)
                parts += [(low, split, lower), (split, high, count - lower)]
        return taken

    def _divide(self, low: int, high: int, count: int) -> tuple[int, int]:
        """Where these groups are split, and how many of their first `count` steps go below it."""
        # Each split above a group adds to its error, so groups with many rows a step get few.
        rows, steps = self._rows_below, self._steps_below
        ends = rows[low] + rows[high]
        split = bisect_left(rows, ends, low + 1, high - 1, key=lambda below: 2 * below)
        if split > low + 1 and rows[split - 1] + rows[split] >= ends:
            split -= 1
        lower, total = steps[split] - steps[low], steps[high] - steps[low]
        return split, (count * lower + (self._roundings[split] * total >> 64)) // total


# What becomes of the rows at an epoch's end that do not fill a step. A mixture never drops them: it
# carries them into the next epoch, or a source's pass would have holes.
EpochEnd = Literal["pad", "drop", "carry"]


class Place(NamedTuple):
    """A place between two steps: the epoch, and the cursor of each group."""

    epoch: int
    cursors: Ints


@dataclass(frozen=True, eq=False)
class EpochSteps:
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
    turns: GroupTurns | NestedTurns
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
class StepIndex:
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
    _recent: tuple[EpochSteps, ...] = field(default=(), repr=False)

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

    def epoch_at(self, step: int) -> EpochSteps:
        for epoch_steps in self._recent:
            if 0 <= step - epoch_steps.first_step < epoch_steps.num_steps:
                return epoch_steps
        reach = 1
        while self.epoch_start(self.origin.epoch + reach) <= step:
            reach *= 2
        epochs = range(self.origin.epoch + reach // 2, self.origin.epoch + reach)
        epoch_steps = self._epoch_steps(
            epochs[bisect_right(epochs, step, lo=1, key=self.epoch_start) - 1]
        )
        self._recent = (epoch_steps, *self._recent[:1])
        return epoch_steps

    def _epoch_steps(self, epoch: int) -> EpochSteps:
        groups, before = self.groups, self._taken_before_epoch(epoch)
        steps = self._taken_before_epoch(epoch + 1) - before
        if self.epoch_end == "carry":
            begin, count = self.origin.cursors + before * self.rows, steps * self.rows
        else:
            begin = self.origin.cursors if epoch == self.origin.epoch else groups.rows_before(epoch)
            count = np.minimum(groups.rows_before(epoch + 1) - begin, steps * self.rows)
        full_steps = np.zeros_like(steps)
        if not self.even_steps:
            is_small = 2 * (count - (steps - 1) * self.rows) < self.rows
            full_steps = np.maximum(steps - 1 - is_small, 0)
        turns: GroupTurns | NestedTurns = GroupTurns(steps, groups.seed, epoch)
        if groups.nested and len(steps) > 1:
            by_length = np.argsort(self.widths.sum(axis=1), kind="stable")
            turns = NestedTurns(steps, self.rows, by_length, groups.seed)
        return EpochSteps(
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
        epoch_steps = self.epoch_at(step)
        group, turn = epoch_steps.turns[step - epoch_steps.first_step]
        begin, end = epoch_steps.cursor(group, turn), epoch_steps.cursor(group, turn + 1)
        return epoch_steps.epoch, group, begin, end

    def place_before(self, step: int) -> Place:
        epoch_steps = self.epoch_at(step)
        taken = epoch_steps.turns.taken_before(step - epoch_steps.first_step).tolist()
        return Place(
            epoch_steps.epoch, np.array([epoch_steps.cursor(*each) for each in enumerate(taken)])
        )

    def taken_before(self, step: int) -> Ints:
        """How many steps each group takes from the start of the phase up to this step."""
        epoch_steps = self.epoch_at(step)
        within = epoch_steps.turns.taken_before(step - epoch_steps.first_step)
        return self._taken_before_epoch(epoch_steps.epoch) + within

    def dropped(self, first_epoch: int, end_epoch: int) -> tuple[Ints, Ints, Ints]:
        """The rows left out at the ends of these epochs, as groups, first cursors and counts."""
        usual, origin = self.groups.full_rows, self.origin.cursors
        uneven = np.flatnonzero((usual % self.rows > 0) | (origin != 0))
        if self.epoch_end != "drop" or not len(uneven):
            return uneven[:0], uneven[:0], uneven[:0]
        if end_epoch - first_epoch > _MOST_EPOCHS_COUNTED:
            raise ValueError(
                f"These steps span {end_epoch - first_epoch:,} epochs, and what remainder='drop' "
                f"leaves out of each is counted for at most {_MOST_EPOCHS_COUNTED:,}. Run or skip "
                "fewer steps, or pass remainder='pad'."
            )
        epochs = np.arange(first_epoch, end_epoch)[:, None]
        ends = (epochs + 1) * usual[uneven]
        begins = np.where(epochs == self.origin.epoch, origin[uneven], ends - usual[uneven])
        counts = (ends - begins) % self.rows[uneven]
        return np.tile(uneven, len(ends)), (ends - counts).ravel(), counts.ravel()

"""The order in which shape groups take the steps of an epoch: evenly, and with random access."""

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from agnoload.core.ragged import Ints, offsets_of, ranges
from agnoload.planning.ordering.hashing import Purpose, keys_for

_BITS = 32
_BLOCK = 2048


@dataclass(frozen=True, eq=False)
class Turns:
    """The order in which groups take their steps.

    Think of an epoch as the time from 0 to 1. Turn k of a group with n steps falls at the time
    (k + jitter) / n, and steps are taken in order of time. Only the block of steps that is asked
    about gets sorted, so the cost does not grow with the epoch.

    Attributes:
        steps: how many steps each group takes.
        seed: selects the jitter. None puts every turn in the middle of its interval.
        epoch: selects the jitter too.

    >>> [Turns(np.array([4, 2]), None, 0)[step][0] for step in range(6)]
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
    """`Turns` for a mixture, whose sources differ in length and so favour different groups.

    `Turns` lets each group run early or late by itself, and the errors of a source's groups add
    up. Here the groups, in `order` of length, are split in two again and again, and the two parts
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

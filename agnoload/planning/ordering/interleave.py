"""Even interleaving, with random access: of groups over an epoch, and of sources within a group."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from agnoload.planning.ordering.hashing import keys_for
from agnoload.ragged import Ints, offsets_of, ranges

_BITS = 32
_BLOCK = 2048
_TURN_TAG, _CUT_TAG = 1, 5


@dataclass(frozen=True, eq=False)
class Turns:
    """The order in which groups take their steps.

    Turn k of a group with n steps falls at time (k + jitter) / n. Only the block of steps that is
    asked about gets sorted, so the cost does not grow with the epoch.
    """

    steps: Ints  # [groups]
    seed: int | None  # None puts every turn in the middle of its interval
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
            keys = keys_for(self.seed, _TURN_TAG, self.epoch, groups, turns)
            jitter = (keys >> np.uint64(64 - _BITS)).view(np.int64)
        order = np.argsort(((turns << _BITS) + jitter) // self.steps[groups], kind="stable")
        ahead = first - int(skipped.sum())
        before = skipped + np.bincount(groups[order[:ahead]], minlength=len(self.steps))
        chosen = order[ahead : ahead + _BLOCK]
        return before, groups[chosen], turns[chosen]


class NestedTurns:
    """The same for a mixture, whose sources differ in length and so in their groups.

    `Turns` lets each group run early or late by itself, and the errors of a source's groups add
    up. Here the groups, in `order` of length, are cut in two again and again, and two parts share
    their steps as evenly as whole numbers allow. So neighbours make up for each other.
    """

    def __init__(self, steps: Ints, rows: Ints, order: Ints, seed: int | None) -> None:
        self.steps, self._order = steps, order
        self._steps_below: list[int] = offsets_of(steps[order]).tolist()
        self._rows_below: list[int] = offsets_of(rows[order]).tolist()
        # The same in every epoch, so that the spacing holds across an epoch's end.
        self._phases: list[int] = [1 << 63] * len(steps)
        if seed is not None:
            self._phases = keys_for(seed, _CUT_TAG, np.arange(len(steps))).tolist()

    def __getitem__(self, step: int) -> tuple[int, int]:
        low, high = 0, len(self.steps)
        while high - low > 1:
            cut, lower = self._divide(low, high, step)
            if self._divide(low, high, step + 1)[1] > lower:
                high, step = cut, lower
            else:
                low, step = cut, step - lower
        return int(self._order[low]), step

    def taken_before(self, step: int) -> Ints:
        taken, parts = np.zeros_like(self.steps), [(0, len(self.steps), step)]
        for low, high, count in parts:
            if high - low == 1:
                taken[self._order[low]] = count
            elif count:
                cut, lower = self._divide(low, high, count)
                parts += [(low, cut, lower), (cut, high, count - lower)]
        return taken

    def _divide(self, low: int, high: int, count: int) -> tuple[int, int]:
        """Where these groups are cut, and how many of their first `count` steps go below that."""
        # Each cut above a group adds to its error, so those with many rows a step get few cuts.
        rows, steps = self._rows_below, self._steps_below
        ends = rows[low] + rows[high]
        cut = bisect_left(rows, ends, low + 1, high - 1, key=lambda below: 2 * below)
        if cut > low + 1 and rows[cut - 1] + rows[cut] >= ends:
            cut -= 1
        lower, total = steps[cut] - steps[low], steps[high] - steps[low]
        return cut, (count * lower + (self._phases[cut] * total >> 64)) // total


SHARE_ONE = 1 << 62


def share_out(rows: int, shares: Sequence[int], phases: Sequence[int]) -> list[int]:
    """How many of a group's first `rows` rows come from each of its streams.

    Each stream in turn takes `share / SHARE_ONE` of the rows that those before it left, rounded
    at `phase / SHARE_ONE`. Counts never fall as `rows` grows, and any positive share is served.

    >>> share_out(10, [SHARE_ONE // 4, SHARE_ONE], [0, 0])
    [2, 8]
    """
    counts = []
    for share, phase in zip(shares, phases, strict=True):
        counts.append((rows * share + phase) // SHARE_ONE)
        rows -= counts[-1]
    return counts

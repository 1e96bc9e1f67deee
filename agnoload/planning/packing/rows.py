"""The problem that every packer is given, and the form in which it answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from agnoload.ragged import Ints, offsets_of, ranges

# A full row of one feature, in the fixed point that makes features comparable.
FULL = 1 << 32


@dataclass(frozen=True)
class Demand:
    """Place `counts[p]` examples of `sizes[:, p]` in rows of `capacity`, `slots` a row at most.

    `sizes` is [features, pools], and no pool is empty in every feature.
    """

    sizes: Ints
    counts: Ints
    capacity: Ints
    slots: int

    @cached_property
    def examples(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def tokens(self) -> Ints:
        totals: Ints = (self.sizes * self.counts).sum(axis=1)
        return totals

    @cached_property
    def needs(self) -> list[int]:
        """The rows that each feature would fill if it were alone, and then the slots."""
        return [*(-(-self.tokens // self.capacity)).tolist(), -(-self.examples // self.slots)]

    @property
    def bound(self) -> int:
        """No packing has fewer rows."""
        return max(self.needs)

    @property
    def mean_width(self) -> int:
        """Examples a row, rounded up, if the bound is reached."""
        return -(-self.examples // self.bound)

    def bulk(self, sizes: Ints) -> Ints:
        """One number for each of [features, n] sizes: its shares of a `FULL` row, added up."""
        shares: Ints = (sizes * (FULL // self.capacity)[:, None]).sum(axis=0)
        return shares


@dataclass(frozen=True)
class Rows:
    """Pattern p stands for `repeats[p]` rows and takes the next `widths[p]` of `entries`."""

    repeats: Ints
    widths: Ints
    entries: Ints

    @classmethod
    def placed(cls, entries: Ints, row_of: Ints, repeats: int) -> Self:
        """Put each entry in its row. Rows that get none are left out."""
        widths = np.bincount(row_of).astype(np.int64)
        widths = widths[widths > 0]
        return cls(np.full(len(widths), repeats, np.int64), widths, entries[sort_order(row_of)])

    @classmethod
    def listed(cls, patterns: list[list[int]], repeats: list[int]) -> Self:
        entries = [pool for pattern in patterns for pool in pattern]
        widths = [len(pattern) for pattern in patterns]
        return cls(*(np.array(values, np.int64) for values in (repeats, widths, entries)))

    def __len__(self) -> int:
        return int(self.repeats.sum())

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(
            np.concatenate([self.repeats, other.repeats]),
            np.concatenate([self.widths, other.widths]),
            np.concatenate([self.entries, other.entries]),
        )

    def select(self, patterns: Ints, repeats: Ints) -> "Rows":
        """These patterns, which may recur, with new repeats. Those with none are left out."""
        patterns, repeats = patterns[repeats > 0], repeats[repeats > 0]
        widths = self.widths[patterns]
        places = ranges(offsets_of(self.widths)[patterns], widths)
        return Rows(repeats, widths, self.entries[places])


def sort_order(*keys: Ints) -> Ints:
    """A stable argsort by keys of 0 or more, the first one foremost.

    NumPy sorts 16-bit integers by radix, several times faster than wider ones.
    """
    digits = [
        (key >> shift).astype(np.uint16)
        for key in reversed(keys)
        for shift in range(0, int(key.max(initial=1)).bit_length(), 16)
    ]
    return np.lexsort(digits).astype(np.int64, copy=False)


def noise(seed: int, count: int) -> Ints:
    """Numbers below 2**24 that look random. Cheaper than a keyed hash, as millions are drawn."""
    bits = np.arange(count, dtype=np.uint64) + np.uint64(seed << 32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0xD6E8FEB86659FD93)
    return (bits >> np.uint64(40)).view(np.int64)

"""The problem that every packer is given, and the form in which it answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges

# The bulk of a full row of one feature. It is large, so that shares of it can be whole numbers.
FULL = 1 << 32


@dataclass(frozen=True)
class Demand:
    """The examples to be packed, and the rows that they go into.

    Attributes:
        sizes: [features, pools] The size of each pool's examples. None is 0 in every feature.
        counts: [pools] The number of examples in each pool.
        row_length: [features] The length of every row.
        max_segments: the most examples in one row.

    >>> demand = Demand(np.array([[3, 5]]), np.array([10, 2]), np.array([8]), max_segments=2)
    >>> demand.needs, demand.bound
    ([5, 6], 6)
    """

    sizes: Ints
    counts: Ints
    row_length: Ints
    max_segments: int

    @cached_property
    def examples(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def tokens(self) -> Ints:
        """The tokens of all examples, for each feature."""
        return self.sizes @ self.counts

    @cached_property
    def needs(self) -> list[int]:
        """The rows that each feature would fill by itself, and last those that segments need."""
        by_feature = ceil_div(self.tokens, self.row_length).tolist()
        return [*by_feature, ceil_div(self.examples, self.max_segments)]

    @property
    def bound(self) -> int:
        """A lower bound: no packing has fewer rows than this."""
        return max(self.needs)

    @property
    def mean_segments(self) -> int:
        """The examples in a row of a packing that reaches the bound, on average and rounded up."""
        return ceil_div(self.examples, self.bound)

    def bulk(self, sizes: Ints) -> Ints:
        """The bulk of each of [features, n] sizes, in which a row of one feature is `FULL`."""
        shares: Ints = (sizes * (FULL // self.row_length)[:, None]).sum(axis=0)
        return shares


@dataclass(frozen=True)
class Rows:
    """A packing, as a list of patterns. Its `len` is the number of rows.

    Attributes:
        repeats: [patterns] How many rows follow each pattern.
        segments: [patterns] How many segments each pattern has.
        pools: [all segments] The pool of each segment, one pattern after another.

    >>> rows = Rows.listed([[1, 0], [0, 0, 0]], repeats=[2, 4])
    >>> len(rows), rows.segments, rows.pools
    (6, array([2, 3]), array([1, 0, 0, 0, 0]))
    """

    repeats: Ints
    segments: Ints
    pools: Ints

    @classmethod
    def placed(cls, pools: Ints, row_of: Ints, repeats: int) -> Self:
        """The packing in which pattern `row_of[k]` holds `pools[k]`. Empty ones are left out."""
        segments = np.bincount(row_of).astype(np.int64)
        segments = segments[segments > 0]
        return cls(np.full(len(segments), repeats, np.int64), segments, pools[sort_order(row_of)])

    @classmethod
    def listed(cls, patterns: list[list[int]], repeats: list[int]) -> Self:
        """The packing of these patterns, each a list of pools."""
        pools = [pool for pattern in patterns for pool in pattern]
        segments = [len(pattern) for pattern in patterns]
        return cls(*(np.array(values, np.int64) for values in (repeats, segments, pools)))

    def __len__(self) -> int:
        return int(self.repeats.sum())

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(*map(np.append, vars(self).values(), vars(other).values()))

    def select(self, patterns: Ints, repeats: Ints) -> "Rows":
        """The given patterns, which may recur, with new repeats. Those with 0 are left out."""
        patterns, repeats = patterns[repeats > 0], repeats[repeats > 0]
        segments = self.segments[patterns]
        places = ranges(offsets_of(self.segments)[patterns], segments)
        return Rows(repeats, segments, self.pools[places])


def sort_order(*keys: Ints) -> Ints:
    """A stable argsort by keys that are 0 or more. The first key counts most.

    The keys are taken apart into 16-bit digits, which NumPy sorts several times faster.

    >>> sort_order(np.array([1, 0, 1]), np.array([9, 5, 2]))
    array([1, 2, 0])
    """
    if len(keys[0]) < 256:  # Taking so few apart would cost more than it saves.
        return np.lexsort(keys[::-1]).astype(np.int64, copy=False)
    digits = [
        (key >> shift).astype(np.uint16)
        for key in reversed(keys)
        for shift in range(0, int(key.max(initial=1)).bit_length(), 16)
    ]
    return np.lexsort(digits).astype(np.int64, copy=False)


def noise(seed: int, count: int) -> Ints:
    """Numbers below 2**24 that look random. Millions are drawn, so a keyed hash is too slow."""
    bits = np.arange(count, dtype=np.uint64) + np.uint64(seed << 32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0xD6E8FEB86659FD93)
    return (bits >> np.uint64(40)).view(np.int64)

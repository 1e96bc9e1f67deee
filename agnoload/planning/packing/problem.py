"""The problem that every packer is given, the form of its answer, and two ways to shrink it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges

# The bulk of a full row of one feature. It is large, so that shares of it can be whole numbers.
FULL = 1 << 32


@dataclass(frozen=True)
class Problem:
    """The examples to be packed, and the rows that they go into.

    Attributes:
        sizes: [features, pools] The size of each pool's examples. None is 0 in every feature.
        counts: [pools] The number of examples in each pool.
        row_length: [features] The length of every row.
        max_segments: the most examples in one row.

    >>> problem = Problem(np.array([[3, 5]]), np.array([10, 2]), np.array([8]), max_segments=2)
    >>> problem.needs, problem.bound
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
class Packing:
    """A packing, as a list of patterns. Its `len` is the number of rows.

    Attributes:
        repeats: [patterns] How many rows follow each pattern.
        segments: [patterns] How many segments each pattern has.
        pools: [all segments] The pool of each segment, one pattern after another.

    >>> rows = Packing.listed([[1, 0], [0, 0, 0]], repeats=[2, 4])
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

    def __add__(self, other: "Packing") -> "Packing":
        return Packing(*map(np.append, vars(self).values(), vars(other).values()))

    def select(self, patterns: Ints, repeats: Ints) -> "Packing":
        """The given patterns, which may recur, with new repeats. Those with 0 are left out."""
        patterns, repeats = patterns[repeats > 0], repeats[repeats > 0]
        segments = self.segments[patterns]
        places = ranges(offsets_of(self.segments)[patterns], segments)
        return Packing(repeats, segments, self.pools[places])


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


# In a pool of this many, an example gets other row mates in most epochs.
_ENOUGH = 4
# Merging may pad the rare examples by one part in this many.
_PADDING = 1024
# Bulk loses this many low bits before it is multiplied by counts, so that it cannot overflow.
_SHED = 8


def z_order(problem: Problem) -> Ints:
    """A code for each pool, made by interleaving the bits of its lengths, the highest first.

    Pools whose codes start with the same bits are close in every feature.

    >>> z_order(Problem(np.array([[1, 2, 3], [1, 3, 0]]), np.ones(3, int), np.array([3, 3]), 9))
    array([ 3, 13, 10])
    """
    features = len(problem.row_length)
    bits = int(problem.row_length.max()).bit_length()
    scaled = problem.sizes * problem.row_length.max() // problem.row_length[:, None]
    codes = np.zeros_like(problem.counts)
    for place in range(min(bits * features, 62)):
        bit, feature = divmod(place, features)
        codes <<= 1
        codes |= scaled[feature] >> (bits - 1 - bit) & 1
    return codes


def merge_rare(problem: Problem, max_rows: int | None, max_pools: int) -> tuple[Ints, Problem]:
    """The new pool of each old one, and the problem in which each new pool has its largest size.

    The examples of a pool trade places in every epoch. One that is alone in its pool cannot, so
    rare sizes are merged.

    1. Give each rare pool its `z_order` code, and set an allowance of padding.
    2. Drop the last bit of every code. Pools whose codes are now equal form a *cell*.
    3. Merge each cell into one pool. If that would pass the allowance, merge only the cheapest.
    4. Go back to 2 with the pools that are still rare, until the allowance is spent.

    The allowance keeps a packing of `max_rows` rows within reach. While there are more than
    `max_pools` pools, they are merged whatever it costs.
    """
    pools = len(problem.counts)
    enough = max(_ENOUGH, 2 * problem.examples // max_pools if pools > max_pools else 0)
    sizes, counts, codes = problem.sizes.copy(), problem.counts.copy(), z_order(problem)
    rare = sort_order(codes)
    rare = rare[counts[rare] < enough]
    allowance = _allowance(problem, rare, max_rows)
    merges = []
    while len(rare) > 1 and (allowance >= 0 or pools > max_pools):
        codes >>= 1
        meets = np.diff(codes[rare]) == 0
        members = rare[np.append(meets, False) | np.append(False, meets)]
        starts = np.flatnonzero(np.diff(codes[members], prepend=-1))
        spans = np.diff(starts, append=len(members))
        largest = np.maximum.reduceat(sizes[:, members], starts, axis=1)
        padding = problem.bulk(np.repeat(largest, spans, axis=1) - sizes[:, members]) >> _SHED
        costs = np.add.reduceat(padding * counts[members], starts)
        totals = np.add.reduceat(counts[members], starts)
        chosen = np.ones(len(starts), bool)
        if costs.sum() > allowance and pools <= max_pools:
            cheapest = sort_order(costs // totals)
            chosen[cheapest] = np.cumsum(costs[cheapest]) <= allowance
        allowance -= int(costs.sum())
        # The first member of a cell takes over from the others.
        heads, members = members[starts[chosen]], members[np.repeat(chosen, spans)]
        counts[members] = 0
        sizes[:, heads], counts[heads] = largest[:, chosen], totals[chosen]
        merges.append((members, np.repeat(heads, spans[chosen])))
        pools -= len(members) - len(heads)
        rare = rare[(counts[rare] > 0) & (counts[rare] < enough)]
    kept = counts > 0
    pool_of = np.cumsum(kept, dtype=np.int64) - 1
    for members, heads in reversed(merges):
        pool_of[members] = pool_of[heads]
    return pool_of, replace(problem, sizes=sizes[:, kept], counts=counts[kept])


def _allowance(problem: Problem, rare: Ints, max_rows: int | None) -> int:
    """The bulk of padding that merging may add, which is too little to cost rows."""

    def half_the_slack(rows: int) -> int:
        pairs = zip(problem.tokens.tolist(), problem.row_length.tolist(), strict=True)
        slack: int = min(rows * FULL - tokens * FULL // limit for tokens, limit in pairs)
        return slack // 2 >> _SHED

    bulk = (problem.bulk(problem.sizes[:, rare]) >> _SHED) * problem.counts[rare]
    # The room that even the best packing leaves costs nothing. With few rows, that is most of it.
    allowance = max(int(bulk.sum()) // _PADDING, half_the_slack(problem.bound))
    return allowance if max_rows is None else min(allowance, half_the_slack(max_rows))


def cohort_size(problem: Problem) -> int:
    """The examples in a cohort, which is 1 below about 262,000 examples.

    There are enough cohorts that most lie within one pool, and that a half-empty row of them
    wastes little.
    """
    cohorts = min(max(1 << 17, 32 * len(problem.counts), 4096 * problem.mean_segments), 1 << 20)
    return max(min(problem.examples // cohorts, problem.bound // 64), 1)


def pack_coarsely(problem: Problem, packer: Callable[[Problem], Ints]) -> Packing:
    """Pack a large data set as if it were a small one, so that the work does not grow with it.

    `packer` takes single examples and gives the row of each.

    1. Line the examples up so that neighbours are alike, and divide the line into cohorts.
    2. Pack each cohort as one example, as large as its largest member in every feature.
    3. Turn each row of cohorts into real rows: the kth takes the kth example of each cohort.
    """

    def pack_singly(sizes: Ints) -> Ints:
        return packer(replace(problem, sizes=sizes, counts=np.ones(sizes.shape[1], np.int64)))

    size = cohort_size(problem)
    if size == 1:
        pools = np.repeat(np.arange(len(problem.counts), dtype=np.int64), problem.counts)
        return Packing.placed(pools, pack_singly(problem.sizes[:, pools]), 1)
    order = sort_order(z_order(problem))
    bounds = offsets_of(problem.counts[order])  # where each pool starts in the line
    starts = np.arange(0, problem.examples, size, dtype=np.int64)  # and where each cohort does
    # Between two neighbouring marks, all examples are of one pool and of one cohort.
    marks = np.sort(np.append(starts, bounds[:-1]))
    sizes = problem.sizes[:, order[np.searchsorted(bounds, marks, "right") - 1]]
    row_of = pack_singly(np.maximum.reduceat(sizes, marks.searchsorted(starts), axis=1))

    # In place of pools, these rows hold the start of each cohort in the line.
    coarse = Packing.placed(starts, row_of, size)
    # A new pattern begins wherever one of a row's cohorts moves on to another pool, or runs out.
    inside = bounds[bounds % size > 0]
    changes = row_of[inside // size] * size + inside % size
    firsts = np.sort(np.append(np.arange(0, len(coarse), size, dtype=np.int64), changes))
    firsts = firsts[np.diff(firsts, prepend=-1) > 0]
    rows = coarse.select(firsts // size, np.diff(firsts, append=len(coarse)))
    examples = rows.pools + np.repeat(firsts % size, rows.segments)
    real = examples < problem.examples  # The last cohort may be short.
    segments = np.add.reduceat(real, offsets_of(rows.segments)[:-1], dtype=np.int64)
    pools = order[np.searchsorted(bounds, examples[real], "right") - 1]
    return Packing(rows.repeats[segments > 0], segments[segments > 0], pools)

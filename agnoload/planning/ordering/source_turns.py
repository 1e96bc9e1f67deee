"""How the streams of a shape group take turns to supply its rows.

A group counts its rows with one cursor. The classes here say, for any value of that cursor, how
far each of the group's streams has got. This is all that differs between the orderings.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, all_below, offsets_of, ranges
from agnoload.planning.ordering.hashing import Keys, Purpose, keys_for

# A split's share is rounded up to 64 bits, so it runs a little ahead. Rounding no nearer than this
# to a whole row outweighs that, and whole passes end exactly with the epoch.
_MARGIN = 1 << 44
# A part with less than this share of its split gets the first row, so that it is served early.
_RARE = (1 << 64) // 16


Rates = NDArray[np.object_]
"""For each stream, its rows in one epoch, as a Python int on a fixed scale."""


class SourceTurns(ABC):
    """Maps the cursors of groups to the cursors of their streams."""

    # Whether a row's stream is the same whichever range of rows it is asked for in.
    by_row = True

    @abstractmethod
    def cursors(self, group_cursors: Ints) -> Ints:
        """Every stream's cursor, when the groups stand at these."""

    @abstractmethod
    def rows(self, group: int, begin: int, end: int) -> tuple[Ints, Ints]:
        """The streams and cursors of a group's rows. A single stream may be given only once."""


class OneStreamEach(SourceTurns):
    """The turns of a plain data set, in which group k has only stream k."""

    def cursors(self, group_cursors: Ints) -> Ints:
        return group_cursors

    def rows(self, group: int, begin: int, end: int) -> tuple[Ints, Ints]:
        return np.array([group]), np.arange(begin, end)


class TreeTurns(SourceTurns):
    """Ordering 2. A group's streams are split in two by weight, again and again.

    1. The streams are sorted from heavy to light, and split where half of the weight lies.
    2. Of the first n rows that reach a split, the lighter streams get `floor(n * share + offset)`.
    3. The offset is a hash, so that the small sources do not all come at the same time.

    So the two parts of every split share their rows as evenly as whole numbers allow.

    >>> rates = np.array([4, 2, 2], object)
    >>> turns = TreeTurns(np.zeros(3, int), rates, num_groups=1, seed=0, fresh=True)
    >>> turns.rows(0, 0, 8)[0], turns.cursors(np.array([8]))
    (array([2, 0, 1, 0, 2, 0, 1, 0]), array([4, 2, 2]))
    """

    def __init__(
        self, stream_group: Ints, rates: Rates, num_groups: int, seed: int, fresh: bool = False
    ) -> None:
        """`rates` are Python ints on any scale. `fresh` says that the run starts here."""
        self._num_streams = len(rates)
        weights = _within_int64(rates)
        streams = np.lexsort((-weights, stream_group))
        streams = streams[weights[streams] > 0]
        below = offsets_of(weights[streams])
        edges = offsets_of(np.bincount(stream_group[streams], minlength=num_groups))
        # A node stands for the streams from `low` up to `high`. Each round makes one level of all
        # trees, and node k of the first level is the root of group k.
        low, high, levels = edges[:-1], edges[1:], []
        groups, self._depths = np.arange(num_groups), np.zeros(num_groups, np.int64)
        while len(low):
            inner = np.flatnonzero(high - low > 1)
            middle = _halfway(below, low[inner], high[inner])
            levels.append((low, high, middle))
            self._depths[groups[inner]] = len(levels)
            low = np.column_stack([low[inner], middle]).ravel()
            high = np.column_stack([middle, high[inner]]).ravel()
            groups = groups[inner].repeat(2)
        low, high, middle = map(np.concatenate, zip(*levels, strict=True))
        self._inner, self._leaves = np.flatnonzero(high - low > 1), np.flatnonzero(high - low == 1)
        self._level_edges = offsets_of(np.array([len(level[2]) for level in levels])).tolist()
        self._stream = np.append(streams, 0)[low]
        # The heavy child of each node; the light one comes next. A leaf sends all rows to itself.
        self._heavy = np.arange(len(low))
        self._heavy[self._inner] = num_groups + 2 * np.arange(len(self._inner))
        light = (below[high[self._inner]] - below[middle]).astype(object)
        total = (below[high[self._inner]] - below[low[self._inner]]).astype(object)
        self._share = np.zeros(len(low), np.uint64)
        self._share[self._inner] = (light * 2**64 + total - 1) // total
        last = np.uint64(2**64 - _MARGIN)
        keys = keys_for(seed, Purpose.SOURCE_SPLIT, np.arange(len(low)))
        self._offset = keys.clip(np.uint64(_MARGIN), last)
        if fresh:
            self._offset[self._share < np.uint64(_RARE)] = last

    def cursors(self, group_cursors: Ints) -> Ints:
        reached = np.zeros(len(self._heavy), np.int64)
        reached[: len(group_cursors)] = group_cursors
        for first, end in zip(self._level_edges, self._level_edges[1:-1], strict=False):
            nodes = self._inner[first:end]
            light, _ = _scale(reached[nodes], self._share[nodes], self._offset[nodes])
            reached[self._heavy[nodes]] = reached[nodes] - light
            reached[self._heavy[nodes] + 1] = light
        cursors = np.zeros(self._num_streams, np.int64)
        cursors[self._stream[self._leaves]] = reached[self._leaves]
        return cursors

    def rows(self, group: int, begin: int, end: int) -> tuple[Ints, Ints]:
        nodes, cursors = np.array([group]), np.arange(begin, end)
        for _ in range(self._depths[group]):
            share = self._share.take(nodes)
            light, fraction = _scale(cursors, share, self._offset.take(nodes))
            # The row is light if one more share carries the fraction over to a whole row.
            is_light = (fraction + share < fraction).astype(np.int64)
            # A light row's cursor is `light`, and a heavy row's is what that leaves.
            cursors = cursors - light
            cursors += (light - cursors) * is_light
            nodes = self._heavy.take(nodes) + is_light
        return self._stream.take(nodes), cursors


def _within_int64(rates: Rates) -> Ints:
    """The rates, halved until their sum fits 61 bits. A positive rate stays positive."""
    shift = max(int(rates.sum()).bit_length() - 61, 0)
    weights: Ints = ((rates + (1 << shift) - 1) >> shift).astype(np.int64)
    return weights


def _halfway(below: Ints, low: Ints, high: Ints) -> Ints:
    """Where to split each run of streams, so that the weights of its parts are nearest equal."""
    twice = below[low] + below[high]
    middle = below.searchsorted(twice // 2).clip(low + 1, high - 1)
    earlier = (middle > low + 1) & (below[middle - 1] + below[middle] >= twice)
    return np.asarray(middle - earlier)


def _scale(counts: Ints, share: Keys, offset: Keys) -> tuple[Ints, Keys]:
    """`(counts * share + offset) / 2**64`, as its whole part and 64 bits of fraction."""
    count, bits, mask = counts.view(np.uint64), np.uint64(32), np.uint64(2**32 - 1)
    # This is long multiplication, with digits of 32 bits. Most counts have only the low digit.
    is_short = all_below(counts, 2**32)
    count_low = count if is_short else count & mask
    share_high, share_low = share >> bits, share & mask
    low = count_low * share_low + (offset & mask)
    middle = count_low * share_high + (low >> bits) + (offset >> bits)
    whole = middle >> bits
    if not is_short:
        count_high = count >> bits
        whole += count_high * share_high + (count_high * share_low + (middle & mask) >> bits)
    return whole.view(np.int64), count * share + offset


class CascadeTurns(SourceTurns):
    """Ordering 1. From the lightest stream on, each takes its share of the rows that are left.

    Streams of equal weight then come in one block. This is kept so that old runs can go on.
    """

    by_row = False
    _ONE = 1 << 62

    def __init__(
        self, stream_group: Ints, stream_source: Ints, stream_rows: Ints, rates: Sequence[Fraction]
    ) -> None:
        groups, offsets = stream_group.tolist(), self._offsets(stream_source, stream_rows).tolist()
        self._num_streams = len(rates)
        # For each group and from its lightest stream on: the stream, its share and its offset.
        self._steps: list[list[tuple[int, int, int]]] = [[] for _ in range(max(groups) + 1)]
        totals = [Fraction(0)] * len(self._steps)
        for stream in sorted(range(len(rates)), key=lambda k: (rates[k], k), reverse=True):
            if rates[stream]:
                totals[groups[stream]] += rates[stream]
                share = math.ceil(rates[stream] / totals[groups[stream]] * self._ONE)
                self._steps[groups[stream]].append((stream, share, offsets[stream]))
        for steps in self._steps:
            steps.reverse()

    def _offsets(self, stream_source: Ints, stream_rows: Ints) -> Ints:
        """Where each stream rounds its share. A source's largest stream rounds up, so that even a
        tiny weight is served at once. Its others are staggered, so that they do not round alike.
        """
        order = np.lexsort((-stream_rows, stream_source))
        counts = np.bincount(stream_source)
        rank = np.empty_like(order)
        rank[order] = ranges(np.zeros_like(counts), counts)
        margin = self._ONE >> 20
        offsets: Ints = (
            self._ONE - margin - (self._ONE - 2 * margin) // counts[stream_source] * rank
        )
        return offsets

    def _reached(self, group: int, rows: int) -> tuple[Ints, Ints]:
        """A group's streams, and how many of its first `rows` rows each gives."""
        counts = []
        for _, share, offset in self._steps[group]:
            counts.append((rows * share + offset) // self._ONE)
            rows -= counts[-1]
        return np.array([stream for stream, _, _ in self._steps[group]]), np.array(counts)

    def cursors(self, group_cursors: Ints) -> Ints:
        cursors = np.zeros(self._num_streams, np.int64)
        for group, cursor in enumerate(group_cursors.tolist()):
            streams, cursors[streams] = self._reached(group, cursor)
        return cursors

    def rows(self, group: int, begin: int, end: int) -> tuple[Ints, Ints]:
        streams, firsts = self._reached(group, begin)
        if len(streams) == 1:
            return streams, np.arange(begin, end)
        counts = self._reached(group, end)[1] - firsts
        # Each stream's rows are spread evenly over the step.
        halves = 2 * ranges(np.zeros_like(counts), counts) + 1
        order = np.argsort(halves * (end - begin) // np.repeat(counts, counts), kind="stable")
        return np.repeat(streams, counts)[order], ranges(firsts, counts)[order]


@dataclass(frozen=True, eq=False)
class ContinuedTurns(SourceTurns):
    """Turns that start in mid-run, after a change.

    Attributes:
        turns: counts from 0.
        origin: the groups' cursors at the start.
        starts: the streams' cursors at the start.
        then: turns that take over in each group when it reaches their own origin.
    """

    turns: SourceTurns
    origin: Ints
    starts: Ints
    then: "ContinuedTurns | None" = None

    def cursors(self, group_cursors: Ints) -> Ints:
        if self.then is None:
            return self.starts + self.turns.cursors(np.maximum(group_cursors - self.origin, 0))
        before = np.minimum(group_cursors, self.then.origin) - self.origin
        after = self.then.cursors(group_cursors) - self.then.starts
        return self.starts + self.turns.cursors(before) + after

    def rows(self, group: int, begin: int, end: int) -> tuple[Ints, Ints]:
        if self.then is not None and end > (switch := int(self.then.origin[group])):
            if begin >= switch:
                return self.then.rows(group, begin, end)
            parts = self.rows(group, begin, switch), self.then.rows(group, switch, end)
            streams, cursors = np.concatenate(
                [np.broadcast_arrays(*part) for part in parts], axis=1
            )
            return streams, cursors
        origin = int(self.origin[group])
        streams, cursors = self.turns.rows(group, begin - origin, end - origin)
        return streams, cursors + self.starts[streams]

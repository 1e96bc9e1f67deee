"""The examples that have no row yet, filed so that the best one for a room is one look-up."""

from bisect import bisect_right

import numpy as np

from agnoload.planning.packing.rows import sort_order
from agnoload.ragged import Ints


class SizeIndex:
    """Examples in *cells* of like size. Only cells that hold examples have a number.

    Cell 0 is empty and has size 0. It is the answer where nothing fits.

    Attributes:
        sizes: [features, cells] The largest length in each cell, which stands for all in it.
        left: [cells] How many examples of each cell have not been taken.

    >>> index = SizeIndex(np.array([[2, 7, 2], [3, 1, 3]]))
    >>> index.prefer(np.array([1, 2]))
    >>> index.best(np.array([[9, 6, 1], [9, 9, 9]]))
    array([2, 1, 0])
    """

    def __init__(self, sizes: Ints) -> None:
        # `prefer` rebuilds the table at every turn, so a fine one pays only for many examples.
        cells = min(max(2 * sizes.shape[1], 1 << 15), 1 << 17)
        side = bisect_right(range(1, cells + 1), cells, key=lambda side: side ** len(sizes))
        self._shape: list[int] = []
        self._levels: list[Ints] = []  # by feature and room: how many cells along that axis fit
        places = np.zeros(sizes.shape[1], np.int64)
        for lengths in sizes:
            tops = _tops(lengths, side)
            every = np.arange(tops[-1] + 1)
            places = places * (len(tops) + 1) + np.searchsorted(tops, every)[lengths] + 1
            self._shape.append(len(tops) + 1)
            self._levels.append(np.searchsorted(tops, every, "right"))
        self._members = sort_order(places)
        firsts = np.flatnonzero(np.diff(places[self._members], prepend=-1))
        largest = np.maximum.reduceat(sizes[:, self._members], firsts, axis=1)
        self._places = np.append(0, places[self._members[firsts]])
        self._firsts = np.append(0, firsts)
        self.sizes: Ints = np.pad(largest, ((0, 0), (1, 0)))
        self.left: Ints = np.append(0, np.diff(firsts, append=len(places)))

    def prefer(self, cells: Ints) -> None:
        """Let `best` choose among these cells. Of two that fit, it takes the later one."""
        self._ranked = np.append(0, cells)
        table = np.zeros(self._shape, np.int32)
        table.ravel()[self._places[cells]] = np.arange(1, len(cells) + 1)
        for axis in range(table.ndim):
            np.maximum.accumulate(table, axis=axis, out=table)
        self._table = table.ravel()

    def best(self, rooms: Ints) -> Ints:
        """The preferred cell that fits in each of [features, ...] rooms."""
        places = np.zeros(rooms.shape[1:], np.int64)
        for side, levels, room in zip(self._shape, self._levels, rooms, strict=True):
            places *= side
            places += levels.take(room, mode="clip")
        return self._ranked.take(self._table.take(places))

    def take(self, cells: Ints) -> tuple[Ints, Ints]:
        """Take an example for each claim on a cell, in order, for as long as the cell has any.

        Returns the places in `cells` of the claims that were served, and the example of each.
        """
        claims = sort_order(cells)
        cells = cells[claims]
        at = self.left[cells] - 1 - (np.arange(len(cells)) - np.searchsorted(cells, cells))
        served = at >= 0
        np.subtract.at(self.left, cells[served], 1)
        return claims[served], self._members[(self._firsts[cells] + at)[served]]


def _tops(lengths: Ints, count: int) -> Ints:
    """The largest length of each of at most `count` cells along one feature.

    Half are spaced evenly by examples, so cells are fine where most examples are. The others are
    spaced evenly by distinct lengths, so that no cell is very coarse.
    """
    distinct = np.flatnonzero(np.bincount(lengths))
    if len(distinct) <= count:
        return distinct
    half = count // 2
    ends = np.arange(1, half + 1)
    by_examples = np.sort(lengths)[ends * len(lengths) // half - 1]
    return np.union1d(by_examples, distinct[ends * len(distinct) // half - 1])

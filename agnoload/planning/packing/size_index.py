"""The examples that have no row yet, filed so that the best one for a room is one look-up."""

from bisect import bisect_right

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.packing.corner_maxima import CornerMaxima
from agnoload.planning.packing.rows import sort_order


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
        # The table is rebuilt in most turns, so a fine one pays only for many examples.
        cells = min(max(2 * sizes.shape[1], 1 << 15), 1 << 17)
        side = bisect_right(range(1, cells + 1), cells, key=lambda side: side ** len(sizes))
        tops = [_tops(lengths, side) for lengths in sizes]
        self._table = CornerMaxima([len(top) for top in tops], most=sizes.shape[1])
        # By feature and room: what the last cell along that axis that fits adds to a place in the
        # table. Where none fits, the place lies before the table.
        self._steps: list[Ints] = []
        places = np.zeros(sizes.shape[1], np.int64)
        for lengths, top, stride in zip(sizes, tops, self._table.read_strides, strict=True):
            every = np.arange(top[-1] + 1)
            places = places * len(top) + np.searchsorted(top, every)[lengths]
            last = np.searchsorted(top, every, "right") - 1
            self._steps.append(np.where(last < 0, -(1 << 32), last * stride))
        self._steps[0] += 1
        self._members = sort_order(places)
        firsts = np.flatnonzero(np.diff(places[self._members], prepend=-1))
        largest = np.maximum.reduceat(sizes[:, self._members], firsts, axis=1)
        self._places = np.append(0, places[self._members[firsts]])
        self._firsts = np.append(0, firsts)
        # `take` would copy all of an array that is not in C order, at every call.
        self.sizes: Ints = np.ascontiguousarray(np.pad(largest, ((0, 0), (1, 0))))
        self.left: Ints = np.append(0, np.diff(firsts, append=len(places)))

    def prefer(self, cells: Ints) -> None:
        """Let `best` choose among these cells. Of two that fit, it takes the later one."""
        self._ranked = np.concatenate(([0], cells))
        self._spent = np.zeros(len(self.left), bool)  # the cells that have run out since
        self._table.number(self._places.take(cells))

    def best(self, rooms: Ints) -> Ints:
        """The preferred cell with examples left that fits in each of [features, ...] rooms."""
        places = self._steps[0].take(rooms[0], mode="clip")
        for feature in range(1, len(rooms)):
            places += self._steps[feature].take(rooms[feature], mode="clip")
        found: Ints = self._ranked.take(self._table.maxima.take(places, mode="clip"))
        # The table is costly, so it is rebuilt only once it answers with a cell that has run out.
        if np.count_nonzero(self._spent.take(found)):
            self.prefer(self._ranked.compress(self.left.take(self._ranked) > 0))
            found = self._ranked.take(self._table.maxima.take(places, mode="clip"))
        return found

    def take(self, cells: Ints) -> tuple[Ints, Ints]:
        """Take an example for each claim on a cell, in order, for as long as the cell has any.

        Returns the places in `cells` of the claims that were served, and the example of each.
        """
        claims = sort_order(cells)
        cells = cells[claims]
        at = self.left[cells] - 1 - (np.arange(len(cells)) - cells.searchsorted(cells))
        served = at >= 0
        np.subtract.at(self.left, cells[served], 1)
        self._spent[cells[at == 0]] = True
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

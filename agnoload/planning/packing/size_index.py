"""Unplaced examples, filed by size so that the best one for a gap is a single look-up."""

import numpy as np

from agnoload.planning.packing.rows import sort_order
from agnoload.ragged import Ints


class Grid:
    """Examples in cells. A cell counts as large as its largest member, in each feature.

    Only occupied cells are numbered. Cell 0 has no size and no stock, and stands for "nothing".
    """

    def __init__(self, sizes: Ints) -> None:
        # The table is rebuilt at every turn, so only many examples can pay for a fine one.
        cells = min(max(2 * sizes.shape[1], 1 << 15), 1 << 17)
        side = 1
        while (side + 1) ** len(sizes) <= cells:
            side += 1
        self._shape: list[int] = []
        self._levels: list[Ints] = []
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
        self.stock: Ints = np.append(0, np.diff(firsts, append=len(places)))

    def prefer(self, cells: Ints) -> None:
        """Let `best` choose among these cells, the later ones first."""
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
        """Serve one claim on each cell, in order, while stock lasts: which, and with what."""
        claims = sort_order(cells)
        cells = cells[claims]
        at = self.stock[cells] - 1 - (np.arange(len(cells)) - np.searchsorted(cells, cells))
        served = at >= 0
        np.subtract.at(self.stock, cells[served], 1)
        return claims[served], self._members[(self._firsts[cells] + at)[served]]


def _tops(lengths: Ints, count: int) -> Ints:
    """The largest length of each cell along a feature: fine where examples are, never coarse."""
    distinct = np.flatnonzero(np.bincount(lengths))
    if len(distinct) <= count:
        return distinct
    half = count // 2
    ends = np.arange(1, half + 1)
    by_examples = np.sort(lengths)[ends * len(lengths) // half - 1]
    return np.union1d(by_examples, distinct[ends * len(distinct) // half - 1])

"""Best-fit decreasing on a histogram. It is quick, and the other packers must beat it."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.packing.rows import Demand, Rows, sort_order


@dataclass(slots=True)
class _EqualRows:
    """Rows with the same contents. They move together, so the work does not grow with the counts.

    Attributes:
        repeats: how many rows these are.
        pools: the pool of each example that a row holds so far.
        room: what is free in a row, for each feature.
    """

    repeats: int
    pools: list[int]
    room: list[int]


class _SortedRows:
    """The rows that can take more, for one feature. They are sorted by *gap*, their room's bulk."""

    def __init__(self) -> None:
        self.gaps: list[int] = []
        self.by_gap: dict[int, list[_EqualRows]] = {}

    def add(self, gap: int, rows: _EqualRows) -> None:
        if gap not in self.by_gap:
            insort(self.gaps, gap)
        self.by_gap.setdefault(gap, []).append(rows)

    def pop_fullest(self, bulk: int, pool: int) -> tuple[int, _EqualRows] | None:
        """Take out the fullest rows that have room for an example, and give them with their gap."""
        at = bisect_left(self.gaps, bulk)
        if at == len(self.gaps):
            return None
        gap = self.gaps[at]
        peers = self.by_gap[gap]
        if len(peers) == 1:
            del self.gaps[at], self.by_gap[gap]
        return gap, peers.pop()


class _ScannedRows:
    """The same for several features. No one order says what fits, so all rows are compared."""

    def __init__(self, sizes: Ints) -> None:
        self.rows: list[_EqualRows] = []
        self.sizes = np.array(sizes.T[:, :, None], np.int32, order="C")  # a column for each pool
        # Column k holds the room of `rows[k]` in each feature.
        self.rooms = np.empty((len(sizes), 64), np.int32)
        self.gaps = np.empty(64, np.int64)

    def add(self, gap: int, rows: _EqualRows) -> None:
        at = len(self.rows)
        if at == len(self.gaps):
            self.rooms, self.gaps = np.tile(self.rooms, 2), np.tile(self.gaps, 2)
        self.rooms[:, at], self.gaps[at] = rows.room, gap
        self.rows.append(rows)

    def pop_fullest(self, bulk: int, pool: int) -> tuple[int, _EqualRows] | None:
        last = len(self.rows) - 1
        (places,) = np.logical_and.reduce(self.rooms[:, : last + 1] >= self.sizes[pool]).nonzero()
        if not len(places):
            return None
        at = places.item(self.gaps.take(places).argmin())
        found = self.gaps.item(at), self.rows[at]
        self.rooms[:, at], self.gaps[at] = self.rooms[:, last], self.gaps[last]
        self.rows[at] = self.rows[last]
        self.rows.pop()
        return found


def best_fit(demand: Demand, max_rows: int | None = None) -> Rows:
    """Pack by best-fit decreasing.

    1. Go through the pools from the bulkiest down.
    2. Find the fullest rows that have room for the pool's size, or open new ones.
    3. Give each of those rows as many of the pool's examples as fit. If the pool runs out first,
       the rows that got none go on by themselves.

    Once it has more than `max_rows` rows, it gives up and puts every example in a row of its own.

    >>> best_fit(Demand(np.array([[3, 5]]), np.array([4, 2]), np.array([8]), max_segments=9))
    Rows(repeats=array([2, 1]), segments=array([2, 2]), pools=array([1, 0, 0, 0]))
    """
    row_length, sizes = demand.row_length.tolist(), demand.sizes.T.tolist()
    bulks, counts = demand.bulk(demand.sizes), demand.counts.tolist()
    empty_gap, smallest = int(demand.bulk(demand.row_length[:, None])[0]), int(bulks.min())
    order = sort_order(bulks)[::-1]
    packed: list[_EqualRows] = []
    opened = 0
    open_rows = _SortedRows() if len(row_length) == 1 else _ScannedRows(demand.sizes)
    for pool, bulk in zip(order.tolist(), bulks[order].tolist(), strict=True):
        size, count = sizes[pool], counts[pool]
        while count:
            found = open_rows.pop_fullest(bulk, pool)
            gap, rows = found or (empty_gap, _EqualRows(count, [], row_length))
            # A row that takes one copy is still the fullest, so it takes all the copies that fit.
            copies = min(count, demand.max_segments - len(rows.pools), gap // bulk)
            if copies > 1:
                pairs = zip(rows.room, size, strict=True)
                copies = min(copies, *(free // need for free, need in pairs if need))
            served = min(rows.repeats, count // copies)
            if not found:
                packed.append(rows)
                opened += served
                if max_rows is not None and opened > max_rows:
                    return Rows(demand.counts, np.ones_like(order), np.arange(len(order)))
            elif served < rows.repeats:
                packed.append(_EqualRows(rows.repeats - served, rows.pools.copy(), rows.room))
                open_rows.add(gap, packed[-1])
            rows.repeats = served
            count -= served * copies
            gap -= bulk * copies
            rows.pools += [pool] * copies
            if gap >= smallest and len(rows.pools) < demand.max_segments:
                pairs = zip(rows.room, size, strict=True)
                rows.room = [free - need * copies for free, need in pairs]
                open_rows.add(gap, rows)
    return Rows.listed([rows.pools for rows in packed], [rows.repeats for rows in packed])

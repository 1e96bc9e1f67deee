"""Best-fit decreasing on a histogram: quick, and the mark that the other packers must beat."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from agnoload.planning.packing.rows import Demand, Rows, sort_order


@dataclass(slots=True)
class _Group:
    """Equal rows, which move together so that the work does not grow with the counts."""

    repeats: int
    pools: list[int]
    room: list[int]


class _SortedRows:
    """The groups that can take more, for one feature: in order of their gap, the bulk of room."""

    def __init__(self) -> None:
        self.gaps: list[int] = []
        self.groups: dict[int, list[_Group]] = {}

    def add(self, gap: int, group: _Group) -> None:
        if gap not in self.groups:
            self.groups[gap] = []
            insort(self.gaps, gap)
        self.groups[gap].append(group)

    def pop_fullest(self, bulk: int, size: list[int]) -> tuple[int, _Group] | None:
        at = bisect_left(self.gaps, bulk)
        if at == len(self.gaps):
            return None
        gap = self.gaps[at]
        peers = self.groups[gap]
        if len(peers) == 1:
            del self.gaps[at], self.groups[gap]
        return gap, peers.pop()


class _ScannedRows:
    """The same for several features, where no order says what fits and all must be compared."""

    def __init__(self, features: int) -> None:
        self.groups: list[_Group] = []
        # A column for each group: its room in each feature, and then its gap.
        self.table = np.empty((features + 1, 64), np.int64)

    def add(self, gap: int, group: _Group) -> None:
        if len(self.groups) == self.table.shape[1]:
            self.table = np.tile(self.table, 2)
        self.table[:, len(self.groups)] = *group.room, gap
        self.groups.append(group)

    def pop_fullest(self, bulk: int, size: list[int]) -> tuple[int, _Group] | None:
        table = self.table[:, : len(self.groups)]
        fits = table[0] >= size[0]
        for feature in range(1, len(size)):
            fits &= table[feature] >= size[feature]
        (places,) = fits.nonzero()
        if not len(places):
            return None
        at = places[table[-1][places].argmin()]
        found = int(table[-1, at]), self.groups[at]
        table[:, at], self.groups[at] = table[:, -1], self.groups[-1]
        self.groups.pop()
        return found


def best_fit(demand: Demand) -> Rows:
    """Put each example, bulkiest first, in the fullest row that holds it."""
    capacity, sizes = demand.capacity.tolist(), demand.sizes.T.tolist()
    bulks, counts = demand.bulk(demand.sizes), demand.counts.tolist()
    whole, smallest = int(demand.bulk(demand.capacity[:, None])[0]), int(bulks.min())
    order = sort_order(bulks)[::-1]
    groups: list[_Group] = []
    open_rows = _SortedRows() if len(capacity) == 1 else _ScannedRows(len(capacity))
    for pool, bulk in zip(order.tolist(), bulks[order].tolist(), strict=True):
        size, count = sizes[pool], counts[pool]
        while count:
            found = open_rows.pop_fullest(bulk, size)
            gap, group = found or (whole, _Group(count, [], capacity))
            # A row that takes a copy is still the fullest, so it takes all that fit.
            copies = min(count, demand.slots - len(group.pools), gap // bulk)
            if copies > 1:
                pairs = zip(group.room, size, strict=True)
                copies = min(copies, *(free // need for free, need in pairs if need))
            moved = min(group.repeats, count // copies)
            if not found:
                group.repeats = moved
                groups.append(group)
            elif moved < group.repeats:
                groups.append(_Group(group.repeats - moved, group.pools.copy(), group.room))
                open_rows.add(gap, groups[-1])
                group.repeats = moved
            count -= moved * copies
            gap -= bulk * copies
            group.pools += [pool] * copies
            if gap >= smallest and len(group.pools) < demand.slots:
                pairs = zip(group.room, size, strict=True)
                group.room = [free - need * copies for free, need in pairs]
                open_rows.add(gap, group)
    return Rows.listed([group.pools for group in groups], [group.repeats for group in groups])

"""Two quick packers: best-fit decreasing, which all others must beat, and exact fit."""

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass

import numpy as np

from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.packing.problem import Packing, Problem, sort_order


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


def best_fit(problem: Problem, max_rows: int | None = None) -> Packing:
    """Pack by best-fit decreasing.

    1. Go through the pools from the bulkiest down.
    2. Find the fullest rows that have room for the pool's size, or open new ones.
    3. Give each of those rows as many of the pool's examples as fit. If the pool runs out first,
       the rows that got none go on by themselves.

    Once it has more than `max_rows` rows, it gives up and puts every example in a row of its own.

    >>> best_fit(Problem(np.array([[3, 5]]), np.array([4, 2]), np.array([8]), max_segments=9))
    Packing(repeats=array([2, 1]), segments=array([2, 2]), pools=array([1, 0, 0, 0]))
    """
    row_length, sizes = problem.row_length.tolist(), problem.sizes.T.tolist()
    bulks, counts = problem.bulk(problem.sizes), problem.counts.tolist()
    empty_gap, smallest = int(problem.bulk(problem.row_length[:, None])[0]), int(bulks.min())
    order = sort_order(bulks)[::-1]
    packed: list[_EqualRows] = []
    opened = 0
    open_rows = _SortedRows() if len(row_length) == 1 else _ScannedRows(problem.sizes)
    for pool, bulk in zip(order.tolist(), bulks[order].tolist(), strict=True):
        size, count = sizes[pool], counts[pool]
        while count:
            found = open_rows.pop_fullest(bulk, pool)
            gap, rows = found or (empty_gap, _EqualRows(count, [], row_length))
            # A row that takes one copy is still the fullest, so it takes all the copies that fit.
            copies = min(count, problem.max_segments - len(rows.pools), gap // bulk)
            if copies > 1:
                pairs = zip(rows.room, size, strict=True)
                copies = min(copies, *(free // need for free, need in pairs if need))
            served = min(rows.repeats, count // copies)
            if not found:
                packed.append(rows)
                opened += served
                if max_rows is not None and opened > max_rows:
                    return Packing(problem.counts, np.ones_like(order), np.arange(len(order)))
            elif served < rows.repeats:
                packed.append(_EqualRows(rows.repeats - served, rows.pools.copy(), rows.room))
                open_rows.add(gap, packed[-1])
            rows.repeats = served
            count -= served * copies
            gap -= bulk * copies
            rows.pools += [pool] * copies
            if gap >= smallest and len(rows.pools) < problem.max_segments:
                pairs = zip(rows.room, size, strict=True)
                rows.room = [free - need * copies for free, need in pairs]
                open_rows.add(gap, rows)
    return Packing.listed([rows.pools for rows in packed], [rows.repeats for rows in packed])


# How many pairs are tried for the end of a row. Where lengths are dense, the first few fit exactly.
_TRIES = 32


def exact_fit(problem: Problem, eighths: int) -> Packing:
    """Pack one feature, a pattern at a time.

    1. Start a row with the longest example that is left.
    2. Add examples until the row has nearly the number of segments that it aims for.
    3. End it with the example, or the pair, that fills its room best.
    4. Repeat that row for as long as its pools last, and go back to 1.

    A row aims for `eighths` / 8 of the mean number of segments in the rows still to come. With no
    such aim, short examples would pile up in the last rows. With the full mean, the short examples
    that make fits exact would run out early, so it is used only where segments are scarce.

    >>> import numpy as np
    >>> exact_fit(Problem(np.array([[2, 3, 6]]), np.array([7, 7, 7]), np.array([11]), 9), 6)
    Packing(repeats=array([7]), segments=array([3]), pools=array([2, 1, 0]))
    """
    order = sort_order(problem.sizes[0])
    size_of, left = problem.sizes[0].tolist(), problem.counts.tolist()
    # The pools that have examples left, shortest first, and their sizes.
    pools, sizes = order.tolist(), problem.sizes[0, order].tolist()
    length, most = int(problem.row_length[0]), problem.max_segments
    examples, tokens = problem.examples, int(problem.tokens[0])
    patterns, repeats = [], []
    while pools:
        aim = ceil_div(examples * length, max(tokens, length))
        if 2 * aim < most:
            aim = examples * length * eighths // (8 * max(tokens, length))
        crowded, aim = aim >= most, min(aim, most)
        short = tokens // (2 * examples)  # half the mean length

        row: list[int] = []
        taken: dict[int, int] = {}
        room, at, copies = length, len(pools) - 1, 1
        while True:
            pool = pools[at]
            copies = min(copies, left[pool])
            row += [pool] * copies
            room -= sizes[at] * copies
            taken[pool] = taken.get(pool, 0) + copies
            left[pool] -= copies
            if not left[pool]:
                del pools[at], sizes[at]
            if not pools or room < sizes[0] or len(row) == most:
                break
            wanted = min(aim - len(row), room // sizes[0])
            if wanted > 2:
                at, copies = _middle(sizes, room, wanted, max(short, sizes[0]))
            elif len(row) + 1 < most:
                at, copies = _ending(sizes, room, crowded and wanted == 2), 1
            else:
                at, copies = bisect_right(sizes, room) - 1, 1

        if more := min(left[pool] // copies for pool, copies in taken.items()):
            for pool, copies in taken.items():
                left[pool] -= more * copies
                if not left[pool]:
                    at = pools.index(pool, bisect_left(sizes, size_of[pool]))
                    del pools[at], sizes[at]
        examples -= (more + 1) * len(row)
        tokens -= (more + 1) * (length - room)
        patterns.append(row)
        repeats.append(more + 1)
    return Packing.listed(patterns, repeats)


def _middle(sizes: list[int], room: int, wanted: int, short: int) -> tuple[int, int]:
    """The index of the size to take, and how many copies, if `wanted` more should share `room`.

    That is the longest size, as long as examples of length `short` could still make up the
    number. After that it is an even share of the room. Two segments are left for the ending.
    """
    copies = (room - wanted * short) // max(sizes[-1] - short, 1)
    if copies > 0:
        return len(sizes) - 1, min(copies, wanted - 2)
    return max(bisect_right(sizes, room // wanted) - 1, 0), wanted - 2


def _ending(sizes: list[int], room: int, prefer_pair: bool) -> int:
    """The index of the longest size that fits, or of the longer of a pair that fits better."""
    best = bisect_right(sizes, room) - 1
    waste = room if prefer_pair else room - sizes[best]
    first = bisect_right(sizes, room - sizes[0]) - 1
    for at in range(first, max(first - _TRIES, 0), -1):
        if not waste or 2 * sizes[at] <= room - waste:
            break
        left = room - sizes[at]
        left -= sizes[bisect_right(sizes, left, 0, at) - 1]
        if left < waste:
            best, waste = at, left
    return best

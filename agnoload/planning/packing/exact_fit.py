"""The packer for one feature, which builds one row at a time and tries to fill it exactly."""

from bisect import bisect_left, bisect_right

from agnoload.core.ragged import ceil_div
from agnoload.planning.packing.rows import Demand, Rows, sort_order

# How many pairs are tried for the end of a row. Where lengths are dense, the first few fit exactly.
_TRIES = 32


def exact_fit(demand: Demand, eighths: int) -> Rows:
    """Pack one feature, a pattern at a time.

    1. Start a row with the longest example that is left.
    2. Add examples until the row has nearly the number of segments that it aims for.
    3. End it with the example, or the pair, that fills its room best.
    4. Repeat that row for as long as its pools last, and go back to 1.

    A row aims for `eighths` / 8 of the mean number of segments in the rows still to come. With no
    such aim, short examples would pile up in the last rows. With the full mean, the short examples
    that make fits exact would run out early, so it is used only where segments are scarce.

    >>> import numpy as np
    >>> exact_fit(Demand(np.array([[2, 3, 6]]), np.array([7, 7, 7]), np.array([11]), 9), 6)
    Rows(repeats=array([7]), segments=array([3]), pools=array([2, 1, 0]))
    """
    order = sort_order(demand.sizes[0])
    size_of, left = demand.sizes[0].tolist(), demand.counts.tolist()
    # The pools that have examples left, shortest first, and their sizes.
    pools, sizes = order.tolist(), demand.sizes[0, order].tolist()
    length, most = int(demand.row_length[0]), demand.max_segments
    examples, tokens = demand.examples, int(demand.tokens[0])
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
    return Rows.listed(patterns, repeats)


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

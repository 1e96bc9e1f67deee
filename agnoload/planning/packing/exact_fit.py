"""The packer for one feature: a row at a time, each repeated while stock lasts."""

from bisect import bisect_left, bisect_right

from agnoload.planning.packing.rows import Demand, Rows, sort_order

# Pairs tried for the end of a row. Where lengths are dense the first few find an exact fit.
_TRIES = 32


def exact_fit(demand: Demand, eighths: int) -> Rows:
    """Start each row with the longest example left, and end it on an exact fit if there is one.

    Long examples alone would leave the short ones to pile up in the last rows, so a row aims for
    `eighths` / 8 of the mean width of those still to come. With all of it, the short examples
    that make fits exact would run out early. Only a shortage of slots is worth that.
    """
    order = sort_order(demand.sizes[0])
    size_of, stock = demand.sizes[0].tolist(), demand.counts.tolist()
    # The pools that are still in stock, shortest first, and their sizes.
    pools, sizes = order.tolist(), demand.sizes[0, order].tolist()
    capacity, slots = int(demand.capacity[0]), demand.slots
    examples, tokens = demand.examples, int(demand.tokens[0])
    patterns, repeats = [], []
    while pools:
        width = -(-examples * capacity // max(tokens, capacity))
        if 2 * width < slots:
            width = examples * capacity * eighths // (8 * max(tokens, capacity))
        crowded, width = width >= slots, min(width, slots)
        short = tokens // (2 * examples)

        row: list[int] = []
        taken: dict[int, int] = {}
        room, at, copies = capacity, len(pools) - 1, 1
        while True:
            pool = pools[at]
            copies = min(copies, stock[pool])
            row += [pool] * copies
            room -= sizes[at] * copies
            taken[pool] = taken.get(pool, 0) + copies
            stock[pool] -= copies
            if not stock[pool]:
                del pools[at], sizes[at]
            if not pools or room < sizes[0] or len(row) == slots:
                break
            wanted = min(width - len(row), room // sizes[0])
            if wanted > 2:
                at, copies = _middle(sizes, room, wanted, max(short, sizes[0]))
            elif len(row) + 1 < slots:
                at, copies = _ending(sizes, room, crowded and wanted == 2), 1
            else:
                at, copies = bisect_right(sizes, room) - 1, 1

        more = min(stock[pool] // copies for pool, copies in taken.items())
        if more:
            for pool, copies in taken.items():
                stock[pool] -= more * copies
                if not stock[pool]:
                    at = pools.index(pool, bisect_left(sizes, size_of[pool]))
                    del pools[at], sizes[at]
        examples -= (more + 1) * len(row)
        tokens -= (more + 1) * (capacity - room)
        patterns.append(row)
        repeats.append(more + 1)
    return Rows.listed(patterns, repeats)


def _middle(sizes: list[int], room: int, wanted: int, short: int) -> tuple[int, int]:
    """Which size to take, and how often, when `wanted` more examples should share `room`.

    The longest, while `short` ones could still make up the number. After that, an even share.
    """
    copies = (room - wanted * short) // max(sizes[-1] - short, 1)
    if copies > 0:
        return len(sizes) - 1, min(copies, wanted - 2)
    return max(bisect_right(sizes, room // wanted) - 1, 0), wanted - 2


def _ending(sizes: list[int], room: int, prefer_pair: bool) -> int:
    """The longest size that fits, or the longer one of a pair that fills `room` better."""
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

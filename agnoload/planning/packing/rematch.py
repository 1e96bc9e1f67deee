"""Improving a packing: cut rows in two at random, and pair the halves up again more tightly."""

import numpy as np

from agnoload.planning.packing.rows import Demand, Rows, noise, sort_order
from agnoload.ragged import Ints, offsets_of

# Work is counted in entries times rounds. It ends at a limit, or sooner when it stops paying.
_MAX_WORK = 1 << 24
_MAX_IDLE_WORK = 1 << 21
_MAX_IDLE_STAGES = 2


def rematch(rows: Rows, demand: Demand, goal: int) -> Rows:
    """A packing with no more rows, and mostly fewer where only a few examples fit in one.

    No round can add a row, and each gathers the free room in fewer rows until some fall empty.
    A stage moves equal rows `grain` at a time, so its work does not grow with the counts.
    """
    # Slots become one more feature. Unlimited ones are limited, lest short examples pile up.
    sizes = np.vstack([demand.sizes, np.ones_like(demand.counts)])
    capacity = np.append(demand.capacity, min(demand.slots, 2 * int(rows.widths.max()) + 8))
    # Room is only worth gathering in the features that decide the number of rows.
    needs = demand.needs[:-1]
    tight = [feature for feature, need in enumerate(needs) if 10 * need >= 9 * max(needs)]
    sample = min(max(len(rows.entries) // 2, 1 << 12), 1 << 19)
    rounds = min(_MAX_WORK // (8 * sample), 32)
    grain, turn, work, idle_work, idle_stages = len(rows), 0, 0, 0, 0
    while len(rows) > goal and work < _MAX_WORK:
        grain, take = _choose(rows, demand, sample, grain, turn)
        every = np.arange(len(take))
        chosen = rows.select(np.repeat(every, take), np.ones(take.sum(), np.int64))
        before = len(rows)
        if len(chosen):
            row_of = np.repeat(np.arange(len(chosen)), chosen.widths)
            lengths = sizes[:, chosen.entries]
            for _ in range(rounds):
                turn += 1
                main = tight[turn % len(tight)]
                row_of = _round(row_of, len(chosen), lengths, capacity, main, turn)
            work += rounds * len(row_of)
            rest = rows.select(every, rows.repeats - take * grain)
            rows = rest + Rows.placed(chosen.entries, row_of, grain)
        if before - len(rows) > before >> 14:
            idle_work, idle_stages = 0, 0
            continue
        idle_work, idle_stages = idle_work + rounds * len(chosen.entries), idle_stages + 1
        if idle_work > _MAX_IDLE_WORK or idle_stages == _MAX_IDLE_STAGES:
            break
        # What is left to gain may lie in patterns with fewer repeats than a grain.
        grain = max(grain // 4, 1)
    return rows


def _choose(rows: Rows, demand: Demand, sample: int, grain: int, seed: int) -> tuple[int, Ints]:
    """A grain no coarser than `grain`, and how many grains of each pattern to work on.

    Rows with more than the mean free room come first, and as many of the others join them.
    """
    bulks = demand.bulk(demand.sizes)[rows.entries]
    fill = np.add.reduceat(bulks, offsets_of(rows.widths)[:-1]) >> 12
    loose = fill <= (fill * rows.repeats).sum() // len(rows)
    # A power of two, so that what one stage leaves divides evenly for the next.
    grain = min(grain, 1 << (int((rows.repeats * rows.widths)[loose].sum()) // sample).bit_length())
    take = rows.repeats // grain
    # A well-filled row of one example has nothing to trade.
    take[~loose & (rows.widths == 1)] = 0
    for part in (loose, ~loose):
        entries = int((take * rows.widths)[part].sum())
        if entries > sample:
            phase = int(noise(seed, 1)[0]) * entries >> 24
            take[part] = np.diff((offsets_of(take[part]) * sample + phase) // entries)
    return grain, take


def _round(row_of: Ints, count: int, sizes: Ints, capacity: Ints, main: int, seed: int) -> Ints:
    """Cut each row into a host and a guest, and give each guest the tightest host in `main`."""
    draws = noise(seed, len(row_of) + 1)
    half_of = 2 * row_of + (draws[1:] & 1)
    loads = np.zeros((len(sizes), 2 * count), np.int64)
    for load, lengths in zip(loads, sizes, strict=True):
        np.add.at(load, half_of, lengths)
    # Two halves that each fill over half a row can never meet, so those are all hosts.
    hosts = np.arange(0, 2 * count, 2) + (2 * loads[main, 1::2] > capacity[main])
    guests = hosts ^ 1

    # In every other feature, a row names a line that its host stays under and its guest over.
    # Rows that name the same lines can trade freely.
    lines = [
        np.tile(_common_line(load[hosts], limit - load[guests], int(draws[0]) % count), 2)
        for feature, (load, limit) in enumerate(zip(loads, capacity, strict=True))
        if feature != main
    ]
    # Sorted by falling room or size, hosts and guests nest like brackets, as the present pairs
    # prove. A guest closes the last host still open: its neighbour among those of equal depth.
    order = sort_order(*lines, np.append(loads[main, hosts], capacity[main] - loads[main, guests]))
    closes = order >= count
    order = order[sort_order(np.cumsum(np.where(closes, -1, 1)) + closes)]
    new_row = np.empty(2 * count, np.int64)
    new_row[np.append(hosts, guests)[order]] = np.arange(2 * count) >> 1
    return new_row[half_of]


def _common_line(low: Ints, high: Ints, leader: int) -> Ints:
    """A number in each range that many others hold too: the roundest, counted from the leader's."""
    shift = (1 << 30) - (low[leader] + high[leader]) // 2
    differing = (low + shift - 1) ^ (high + shift)
    for bits in (1, 2, 4, 8, 16):
        differing |= differing >> bits
    lines: Ints = ((high + shift) & ~(differing >> 1)) - shift
    return lines

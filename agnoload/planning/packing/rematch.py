"""Improves a packing by breaking rows in two at random and pairing the halves more tightly."""

import numpy as np

from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.packing.problem import Packing, Problem, noise, sort_order

# Work is counted as segments times rounds. It ends at the first limit, or at one of the others
# once it has stopped saving rows.
_MAX_WORK = 1 << 24
_MAX_IDLE_WORK = 1 << 21
_MAX_IDLE_STAGES = 2


def rematch(rows: Packing, problem: Problem, goal: int) -> Packing:
    """A packing that has no more rows than `rows`. It helps most where rows hold few examples.

    It works in stages, until there are only `goal` rows or the work stops paying:

    1. Choose a sample of the rows. Each stands for `scale` equal ones, so that the work does not
       grow with the counts.
    2. Run some rounds on the sample. No round adds a row, and each gathers the free room in fewer
       rows, until some fall empty.
    3. Put the sample back, without its empty rows.
    """
    # Segments count as one more feature. They are always limited, or short examples would pile up.
    sizes = np.vstack([problem.sizes, np.ones_like(problem.counts)])
    limits = np.append(
        problem.row_length, min(problem.max_segments, 2 * int(rows.segments.max()) + 8)
    )
    # Room is only worth gathering in the features that decide the number of rows.
    needs = problem.needs[:-1]
    tight = [feature for feature, need in enumerate(needs) if 10 * need >= 9 * max(needs)]
    sample = min(max(len(rows.pools) // 2, 1 << 12), 1 << 19)
    rounds = min(_MAX_WORK // (8 * sample), 32)
    scale, turn, work, idle_work, idle_stages = len(rows), 0, 0, 0, 0
    while len(rows) > goal and work < _MAX_WORK:
        scale, take = _choose(rows, problem, sample, scale, turn)
        every = np.arange(len(take))
        chosen = rows.select(np.repeat(every, take), np.ones(take.sum(), np.int64))
        before = len(rows)
        if len(chosen):
            row_of = np.repeat(np.arange(len(chosen)), chosen.segments)
            lengths = sizes[:, chosen.pools]
            for _ in range(rounds):
                turn += 1
                main = tight[turn % len(tight)]
                row_of = _round(row_of, len(chosen), lengths, limits, main, turn)
            work += rounds * len(row_of)
            rest = rows.select(every, rows.repeats - take * scale)
            rows = rest + Packing.placed(chosen.pools, row_of, scale)
        if before - len(rows) > before >> 14:
            idle_work, idle_stages = 0, 0
            continue
        idle_work, idle_stages = idle_work + rounds * len(chosen.pools), idle_stages + 1
        if idle_work > _MAX_IDLE_WORK or idle_stages == _MAX_IDLE_STAGES:
            break
        # What is left to gain may lie in patterns with fewer repeats than the scale.
        scale = max(scale // 4, 1)
    return rows


def _choose(
    rows: Packing, problem: Problem, sample: int, scale: int, seed: int
) -> tuple[int, Ints]:
    """A scale of at most `scale`, and how many rows of each pattern the sample takes at it.

    Up to `sample` segments come from the loose rows, which have more than the mean free room, and
    as many again from the others.
    """
    bulks = problem.bulk(problem.sizes)[rows.pools]
    fill = np.add.reduceat(bulks, offsets_of(rows.segments)[:-1]) >> 12
    loose = fill <= (fill * rows.repeats).sum() // len(rows)
    # The scale is a power of two, so that what one stage leaves divides evenly in the next.
    scale = min(scale, 1 << (int(rows.repeats @ (rows.segments * loose)) // sample).bit_length())
    take = rows.repeats // scale
    # A well-filled row of one example has nothing to trade.
    take[~loose & (rows.segments == 1)] = 0
    for part in (loose, ~loose):
        segments = int((take * rows.segments)[part].sum())
        if segments > sample:
            shift = int(noise(seed, 1)[0]) * segments >> 24
            take[part] = np.diff((offsets_of(take[part]) * sample + shift) // segments)
    return scale, take


def _round(row_of: Ints, count: int, sizes: Ints, limits: Ints, main: int, seed: int) -> Ints:
    """The new row of each example, after one round on `count` rows.

    1. Break each row at random into two halves, a host and a guest.
    2. Put together the rows that can trade guests as far as all features but `main` go.
    3. Among those, give each guest the fullest host that has room for it in `main`.
    """
    draws = noise(seed, len(row_of) + 1)
    half_of = 2 * row_of + (draws[1:] & 1)
    loads = np.zeros((len(sizes), 2 * count), np.int64)
    for load, lengths in zip(loads, sizes, strict=True):
        np.add.at(load, half_of, lengths)
    # Two halves that are each over half a row can never be paired, so all such halves are hosts.
    hosts = np.arange(0, 2 * count, 2) + (2 * loads[main, 1::2] > limits[main])
    guests = hosts ^ 1

    # In each other feature, a row picks a line with its host below and its guest above. Any host
    # and any guest that keep to the same lines fit together in those features.
    lines = [
        np.tile(_common_line(load[hosts], limit - load[guests], int(draws[0]) % count), 2)
        for feature, (load, limit) in enumerate(zip(loads, limits, strict=True))
        if feature != main
    ]
    # Sort hosts by their room and guests by their size, largest first. Since every guest fits in
    # its present host, they then nest like opening and closing brackets. Matching brackets are the
    # tightest pairs, and become neighbours when sorted by their depth.
    order = sort_order(*lines, np.append(loads[main, hosts], limits[main] - loads[main, guests]))
    closes = order >= count
    order = order[sort_order(np.cumsum(np.where(closes, -1, 1)) + closes)]
    new_row = np.empty(2 * count, np.int64)
    new_row[np.append(hosts, guests)[order]] = np.arange(2 * count) >> 1
    return new_row[half_of]


def _common_line(low: Ints, high: Ints, leader: int) -> Ints:
    """A number from each range of `low` to `high`, such that many ranges pick the same one.

    Each picks its roundest number in binary, counted from the middle of the range `leader`.
    """
    shift = (1 << 30) - (low[leader] + high[leader]) // 2
    differing = (low + shift - 1) ^ (high + shift)
    for bits in (1, 2, 4, 8, 16):
        differing |= differing >> bits
    lines: Ints = ((high + shift) & ~(differing >> 1)) - shift
    return lines

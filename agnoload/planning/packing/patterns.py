"""Row patterns for a histogram of lengths."""

from dataclasses import dataclass

import numpy as np

from agnoload.planning.packing.rows import Demand, Rows
from agnoload.planning.packing.search import search
from agnoload.ragged import Ints, offsets_of, ranges

# Longer rows are measured in coarser units, which keeps every product within 64 bits.
_MAX_CAPACITY = 1 << 24
# Look-up tables have an axis for each feature.
_MAX_FEATURES = 6


@dataclass(frozen=True)
class Patterns:
    """Which pools of interchangeable examples share a row, and in how many rows.

    A row fits even with the largest example of the pool, feature by feature, in every segment.
    Each pool has as many segments over all rows as it has examples.
    """

    pool_of: Ints
    """[kinds] The pool of each row of the histogram. Pools are numbered from 0 with no gaps."""
    repeats: Ints
    """[patterns] How many rows follow each pattern, at least 1."""
    edges: Ints
    """[patterns + 1] Pattern p is `entries[edges[p] : edges[p + 1]]`, and is never empty."""
    entries: Ints
    """The pool that each segment draws from. A pattern may name a pool several times."""


def find_patterns(sizes: Ints, counts: Ints, capacity: Ints, max_segments: int | None) -> Patterns:
    """Pack a histogram into few rows, with the same result on any machine.

    `sizes` is [kinds, features], distinct and none over `capacity`, which is [features].
    `counts` is [kinds], each at least 1.

    >>> found = find_patterns(np.array([[3], [5]]), np.array([900, 900]), np.array([8]), None)
    >>> found.repeats, found.entries
    (array([900]), array([1, 0]))
    """
    sizes, counts, capacity = (np.asarray(given, np.int64) for given in (sizes, counts, capacity))
    examples = max(int(counts.sum()), 1)
    slots = min(max_segments or examples, examples)
    filled = sizes.any(axis=1)
    pool_of, rows = np.zeros_like(counts), Rows.listed([], [])
    if filled.any():
        lengths, limits = _simplify(sizes[filled], capacity)
        pool_of[filled], rows = search(Demand(lengths, counts[filled], limits, slots))
    if not filled.all():
        pool = int(pool_of[filled].max(initial=-1)) + 1
        pool_of[~filled] = pool
        rows = _add_empties(rows, pool, int(counts[~filled].sum()), -(-examples // slots))
    return Patterns(pool_of, rows.repeats, offsets_of(rows.widths), rows.entries)


def _simplify(sizes: Ints, capacity: Ints) -> tuple[Ints, Ints]:
    """Sizes as [features, kinds] and capacities, within our limits. What fits here fits there."""
    unit = np.maximum(-(-capacity // _MAX_CAPACITY), 1)
    capacity = np.maximum(capacity // unit, 1)
    sizes = np.minimum(-(-sizes // unit), capacity)
    if len(capacity) > _MAX_FEATURES:
        # The last few count as one, in which an example takes the largest of its shares.
        last = _MAX_FEATURES - 1
        common = capacity[last:].max()
        folded = (-(-sizes[:, last:] * common // capacity[last:])).max(axis=1)
        sizes = np.column_stack([sizes[:, :last], folded])
        capacity = np.append(capacity[:last], common)
    return sizes.T.copy(), capacity


def _add_empties(rows: Rows, pool: int, count: int, min_rows: int) -> Rows:
    """Give empty examples to the rows with the fewest segments, adding rows up to `min_rows`."""
    rows += Rows.listed([[]], [max(min_rows - len(rows), 0)])
    # Find the highest level to which all rows can be raised.
    level, above = 0, (count + int((rows.repeats * rows.widths).sum())) // len(rows) + 1
    while above - level > 1:
        middle = (level + above) // 2
        if (np.maximum(middle - rows.widths, 0) * rows.repeats).sum() <= count:
            level = middle
        else:
            above = middle
    added = np.maximum(level - rows.widths, 0)
    # What is left lifts some of the rows at that level by one more.
    left = count - (added * rows.repeats).sum()
    lifted = np.diff(np.minimum(offsets_of(rows.repeats * (rows.widths <= level)), left))
    repeats, added = np.append(lifted, rows.repeats - lifted), np.append(added + 1, added)
    rows = rows.select(np.tile(np.arange(len(lifted)), 2), repeats)
    widths = rows.widths + added[repeats > 0]
    entries = np.full(widths.sum(), pool, np.int64)
    entries[ranges(offsets_of(widths)[:-1], rows.widths)] = rows.entries
    return Rows(rows.repeats, widths, entries)

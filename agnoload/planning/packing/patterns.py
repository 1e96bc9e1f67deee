"""The way into the packers: it prepares their input, and deals with empty examples."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges
from agnoload.planning.packing.rows import Demand, Rows
from agnoload.planning.packing.search import search

# Longer rows are measured in coarser units, which keeps every product within 64 bits.
_MAX_ROW_LENGTH = 1 << 24
# More features than this are folded together, since `SizeIndex` has an axis for each.
_MAX_FEATURES = 6


@dataclass(frozen=True)
class Patterns:
    """Which pools of examples share a row, and in how many rows.

    A row fits even if every segment gets its pool's largest example, feature by feature. Over all
    rows, each pool has exactly as many segments as it has examples.

    Attributes:
        pool_of: [sizes] The pool of each size of the histogram. Pools count from 0, with no gaps.
        repeats: [patterns] How many rows follow each pattern, at least 1.
        edges: [patterns + 1] Pattern p is `entries[edges[p] : edges[p + 1]]`, which is not empty.
        entries: the pool from which each entry of a row is drawn. A pattern may name one twice.
    """

    pool_of: Ints
    repeats: Ints
    edges: Ints
    entries: Ints


def find_patterns(sizes: Ints, counts: Ints, length: Ints, max_segments: int | None) -> Patterns:
    """Pack a histogram into few rows, with the same result on any machine.

    Args:
        sizes: [sizes, features] The distinct sizes. Each fits in a row.
        counts: [sizes] The examples of each size, at least 1.
        length: [features] The length of a row.
        max_segments: the most examples in a row, or None for no limit.

    >>> found = find_patterns(np.array([[3], [5]]), np.array([900, 900]), np.array([8]), None)
    >>> found.repeats, found.entries
    (array([900]), array([1, 0]))
    """
    sizes, counts, length = (np.asarray(given, np.int64) for given in (sizes, counts, length))
    examples = max(int(counts.sum()), 1)
    most = min(max_segments or examples, examples)
    filled = sizes.any(axis=1)
    pool_of, rows = np.zeros_like(counts), Rows.listed([], [])
    if filled.any():
        simpler, row_length = _simplify(sizes[filled], length)
        pool_of[filled], rows = search(Demand(simpler, counts[filled], row_length, most))
    if not filled.all():
        pool_of[~filled] = pool = int(pool_of[filled].max(initial=-1)) + 1
        rows = _add_empties(rows, pool, int(counts[~filled].sum()), ceil_div(examples, most))
    return Patterns(pool_of, rows.repeats, offsets_of(rows.segments), rows.pools)


def _simplify(sizes: Ints, length: Ints) -> tuple[Ints, Ints]:
    """Sizes, as [features, sizes], and a row length that are within the packers' limits.

    Sizes are only ever rounded up, so a row that fits in these terms fits in the real ones.
    """
    unit = np.maximum(ceil_div(length, _MAX_ROW_LENGTH), 1)
    length = np.maximum(length // unit, 1)
    sizes = np.minimum(ceil_div(sizes, unit), length)
    if len(length) > _MAX_FEATURES:
        # The last features count as one, in which an example takes the largest of its shares.
        last = _MAX_FEATURES - 1
        common = length[last:].max()
        folded = ceil_div(sizes[:, last:] * common, length[last:]).max(axis=1)
        sizes = np.column_stack([sizes[:, :last], folded])
        length = np.append(length[:last], common)
    return sizes.T.copy(), length


def _add_empties(rows: Rows, pool: int, count: int, min_rows: int) -> Rows:
    """Add `count` examples of length 0, from `pool`, to the rows that have the fewest segments.

    1. Add empty rows until there are `min_rows`, so that `max_segments` can be kept.
    2. Find the highest number of segments to which all rows can be raised, and raise them.
    3. Give the examples that are left over, one each, to rows with that number.
    """
    rows += Rows.listed([[]], [max(min_rows - len(rows), 0)])
    levels = range(1, (count + int(rows.repeats @ rows.segments)) // len(rows) + 1)
    level = bisect_right(levels, count, key=lambda n: (n - rows.segments).clip(0) @ rows.repeats)
    added = np.maximum(level - rows.segments, 0)
    left = count - added @ rows.repeats
    lifted = np.diff(np.minimum(offsets_of(rows.repeats * (rows.segments <= level)), left))
    repeats, added = np.append(lifted, rows.repeats - lifted), np.append(added + 1, added)
    rows = rows.select(np.tile(np.arange(len(lifted)), 2), repeats)
    segments = rows.segments + added[repeats > 0]
    pools = np.full(segments.sum(), pool, np.int64)
    pools[ranges(offsets_of(segments)[:-1], rows.segments)] = rows.pools
    return Rows(rows.repeats, segments, pools)

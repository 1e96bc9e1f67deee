"""Row patterns for a histogram of lengths."""

from dataclasses import dataclass

import numpy as np

from agnoload.ragged import Ints, offsets_of


@dataclass(frozen=True)
class Patterns:
    """Which pools of interchangeable examples share a row, and in how many rows."""

    pool_of: Ints
    repeats: Ints
    edges: Ints
    entries: Ints


def find_patterns(sizes: Ints, counts: Ints, capacity: Ints, max_segments: int | None) -> Patterns:
    """Fill a row with the largest kinds that fit, and repeat it while stock lasts."""
    stock = counts.copy()
    bulk = ((sizes << 16) // np.maximum(capacity, 1)).sum(axis=1)
    order = np.argsort(-bulk, kind="stable")
    rows, repeats = [], []
    while len(order):
        row: list[int] = []
        room, left, fits = capacity.copy(), stock.copy(), order
        while len(fits) and len(row) != max_segments:
            row.append(int(fits[0]))
            room -= sizes[fits[0]]
            left[fits[0]] -= 1
            fits = fits[(left[fits] > 0) & (sizes[fits] <= room).all(axis=1)]
        kinds, copies = np.unique(row, return_counts=True)
        repeats.append((stock[kinds] // copies).min())
        stock[kinds] -= repeats[-1] * copies
        rows.append(row)
        order = order[stock[order] > 0]
    return Patterns(
        np.arange(len(sizes), dtype=np.int64),
        np.array(repeats, np.int64),
        offsets_of(np.array([len(row) for row in rows], np.int64)),
        np.array([kind for row in rows for kind in row], np.int64),
    )

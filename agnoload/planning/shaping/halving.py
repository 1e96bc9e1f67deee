"""Any number of boxes: the histogram is cut in two, again and again, at whole batches."""

import heapq
from collections.abc import Callable
from itertools import count as counter
from typing import NamedTuple

import numpy as np

from agnoload.planning.ordering.shape_groups import shrunk
from agnoload.ragged import Ints

Capacity = Callable[[Ints], Ints]
"""From [boxes, features] to the most rows of each."""

_CANDIDATES = 24


class Part(NamedTuple):
    """Some examples of some kinds."""

    kinds: Ints
    counts: Ints


def halve(sizes: Ints, counts: Ints, capacity: Capacity, multiple: int, most: int) -> list[Part]:
    """At most `most` parts. The cut that saves most is made first, while any pays off."""
    tie, done = counter(), []
    heap: list[tuple[int, int, Part, list[Part]]] = []
    # Past this, a further shape saves under a part in 200,000 of all slots.
    least_gain = int((sizes.sum(axis=1) * counts).sum()) // 200_000
    fresh = [Part(np.arange(len(counts)), counts)]
    while True:
        for part in fresh:
            gain, halves = _best_cut(sizes[part.kinds], part, capacity, multiple)
            if gain > least_gain:
                heapq.heappush(heap, (-gain, next(tie), part, halves))
            else:
                done.append(part)
        if not heap or len(heap) + len(done) >= most:
            return done + [part for _, _, part, _ in heap]
        fresh = heapq.heappop(heap)[3]


def _best_cut(sizes: Ints, part: Part, capacity: Capacity, multiple: int) -> tuple[int, list[Part]]:
    total, box = int(part.counts.sum()), sizes.max(axis=0, keepdims=True)
    rows = max(int(capacity(box)[0]), multiple)
    if total <= rows or len(sizes) == 1:
        return 0, []
    best: tuple[int, int, Ints] | None = None
    for order in _orders(sizes):
        ordered, ends = sizes[order], np.cumsum(part.counts[order])
        lower = np.maximum.accumulate(ordered)
        upper = np.maximum.accumulate(ordered[::-1])[::-1]
        cuts = _cuts(ends, lower, upper, capacity, multiple)
        boxes = np.concatenate(
            [lower[ends.searchsorted(cuts)], upper[ends.searchsorted(cuts, "right")]]
        )
        price = _price(np.concatenate([cuts, total - cuts]), boxes, capacity, multiple)
        price = price[: len(cuts)] + price[len(cuts) :]
        if len(cuts) and (best is None or price.min() < best[0]):
            best = int(price.min()), int(cuts[price.argmin()]), order
    if best is None:
        return 0, []
    price_after, cut, order = best
    kinds, counts = part.kinds[order], part.counts[order]
    below = np.clip(cut - (np.cumsum(counts) - counts), 0, counts)
    halves = [Part(kinds[share > 0], share[share > 0]) for share in (below, counts - below)]
    return int(_price(np.array([total]), box, capacity, multiple)[0]) - price_after, halves


def _orders(sizes: Ints) -> list[Ints]:
    """By each feature, and then by the sum, so that a cut through one length sorts the rest."""
    sums = sizes.sum(axis=1)
    return [np.lexsort((sums, column)) for column in sizes.T]


def _cuts(ends: Ints, lower: Ints, upper: Ints, capacity: Capacity, multiple: int) -> Ints:
    """Counts near evenly spaced ones that leave a whole number of batches on one side."""
    total = int(ends[-1])
    near = np.maximum(np.arange(1, _CANDIDATES) * total // _CANDIDATES, 1)
    at = ends.searchsorted(near)
    rows = np.maximum(capacity(np.concatenate([lower[at], upper[at]])), multiple)
    sides = np.concatenate([near, total - near])
    whole = np.maximum((sides + rows // 2) // rows, 1) * rows
    cuts = np.concatenate([whole[: len(near)], total - whole[len(near) :]])
    return np.unique(cuts[(cuts > 0) & (cuts < total)])


def _price(counts: Ints, boxes: Ints, capacity: Capacity, multiple: int) -> Ints:
    """Slots, filler included, and a share of the budget that steps leave unused."""
    most = np.maximum(capacity(boxes), multiple)
    steps, rows = shrunk(counts, most, multiple)
    price: Ints = (steps * rows + steps * (most - rows) // 16) * boxes.sum(axis=1)
    return price

"""Fits any number of boxes, by dividing the histogram in two again and again."""

import heapq
from collections.abc import Callable
from itertools import count as counter
from typing import NamedTuple

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.inputs.budget import shrunk

Capacity = Callable[[Ints], Ints]
"""From [boxes, features] to the most rows that a step of each box can have."""

# A part is tried at about this many places along each feature.
_CANDIDATES = 24


class Part(NamedTuple):
    """Some of the histogram: `counts[k]` examples of the kind `kinds[k]`."""

    kinds: Ints
    counts: Ints


def halve(sizes: Ints, counts: Ints, capacity: Capacity, multiple: int, most: int) -> list[Part]:
    """Divide the histogram into at most `most` parts, each of which will get a box.

    1. Start with one part that holds everything.
    2. For each new part, find the two halves that would save the most slots.
    3. Halve the part that saves most, and go back to 2 for as long as that pays.

    Row counts are multiples of `multiple`.

    >>> sizes, counts = np.array([[2], [9]]), np.array([8, 2])
    >>> [part.counts for part in halve(sizes, counts, lambda boxes: 18 // boxes[:, 0], 1, 4)]
    [array([8]), array([2])]
    """
    tie, done = counter(), []
    heap: list[tuple[int, int, Part, list[Part]]] = []
    # One more shape must save at least one in 200,000 of all slots.
    least_gain = int((sizes.sum(axis=1) * counts).sum()) // 200_000
    fresh = [Part(np.arange(len(counts)), counts)]
    while True:
        for part in fresh:
            gain, halves = _halves(sizes[part.kinds], part, capacity, multiple)
            if gain > least_gain:
                heapq.heappush(heap, (-gain, next(tie), part, halves))
            else:
                done.append(part)
        if not heap or len(heap) + len(done) >= most:
            return done + [part for _, _, part, _ in heap]
        fresh = heapq.heappop(heap)[3]


def _halves(sizes: Ints, part: Part, capacity: Capacity, multiple: int) -> tuple[int, list[Part]]:
    """The slots that the best two halves of a part would save, and those halves."""
    total, box = int(part.counts.sum()), sizes.max(axis=0, keepdims=True)
    rows = max(int(capacity(box)[0]), multiple)
    if total <= rows or len(sizes) == 1:
        return 0, []
    best: tuple[int, int, Ints] | None = None
    sums = sizes.sum(axis=1)
    for column in sizes.T:
        # Examples of one length in this feature are sorted by their other features.
        order = np.lexsort((sums, column))
        ordered, ends = sizes[order], np.cumsum(part.counts[order])
        # The box of all kinds up to each one, and the box of all kinds from it on.
        lower = np.maximum.accumulate(ordered)
        upper = np.maximum.accumulate(ordered[::-1])[::-1]
        places = _places(ends, lower, upper, capacity, multiple)
        boxes = np.concatenate(
            [lower[ends.searchsorted(places)], upper[ends.searchsorted(places, "right")]]
        )
        price = _price(np.concatenate([places, total - places]), boxes, capacity, multiple)
        price = price[: len(places)] + price[len(places) :]
        if len(places) and (best is None or price.min() < best[0]):
            best = int(price.min()), int(places[price.argmin()]), order
    if best is None:
        return 0, []
    price_after, place, order = best
    kinds, counts = part.kinds[order], part.counts[order]
    below = np.clip(place - (np.cumsum(counts) - counts), 0, counts)
    halves = [Part(kinds[share > 0], share[share > 0]) for share in (below, counts - below)]
    return int(_price(np.array([total]), box, capacity, multiple)[0]) - price_after, halves


def _places(ends: Ints, lower: Ints, upper: Ints, capacity: Capacity, multiple: int) -> Ints:
    """How many examples to try in the lower half.

    The numbers are about evenly spaced, and each leaves one half with nothing but full steps.
    """
    total = int(ends[-1])
    near = np.maximum(np.arange(1, _CANDIDATES) * total // _CANDIDATES, 1)
    at = ends.searchsorted(near)
    rows = np.maximum(capacity(np.concatenate([lower[at], upper[at]])), multiple)
    sides = np.concatenate([near, total - near])
    rounded = np.maximum((sides + rows // 2) // rows, 1) * rows
    places = np.concatenate([rounded[: len(near)], total - rounded[len(near) :]])
    return np.unique(places[(places > 0) & (places < total)])


def _price(counts: Ints, boxes: Ints, capacity: Capacity, multiple: int) -> Ints:
    """What `counts` examples cost in each box.

    That is their slots, filler rows included, plus a sixteenth of the slots that the budget would
    have allowed their steps beyond those.
    """
    most = np.maximum(capacity(boxes), multiple)
    steps, rows = shrunk(counts, most, multiple)
    price: Ints = (steps * rows + steps * (most - rows) // 16) * boxes.sum(axis=1)
    return price

"""Three ways to fit boxes to a histogram: exactly, by a local search on a grid, and by halving."""

import heapq
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from itertools import count as counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div, offsets_of
from agnoload.planning.inputs.measured import merge_counts
from agnoload.planning.inputs.options import shrunk


def best_widths(lengths: Ints, counts: Ints, most: int) -> Ints:
    """At most `most` of these distinct, ascending lengths, such that the fewest slots are padded.

    1. With one width, the first j lengths cost their examples times the longest of them.
    2. With one width more, they cost the least, over all i, of what the first i cost before, plus
       the other examples times the longest. Note the best i for each j, and repeat.
    3. Follow those notes back from the longest length.

    >>> best_widths(np.array([1, 2, 9, 10]), np.array([5, 5, 5, 5]), 2)
    array([ 2, 10])
    """
    widths, before = lengths.tolist(), offsets_of(counts).tolist()
    cost = [0] + [width * count for width, count in zip(widths, before[1:], strict=True)]
    choices = []
    for _ in range(most - 1):
        cost, choice = _add_width(cost, widths, before)
        choices.append(np.array(choice))
    ends = [len(widths)]
    for choice_array in reversed(choices):
        ends.append(int(choice_array[ends[-1]]))
    return lengths[sorted({end - 1 for end in ends if end})]


def _add_width(
    cost: list[int], widths: list[int], before: list[int]
) -> tuple[list[int], list[int]]:
    """Step 2 of `best_widths`: the new cost of the first j lengths, and the best i, for each j.

    `before[j]` counts the examples of the first j lengths. For a fixed i, the cost is a straight
    line in the width. `hull` keeps the lines that can still be lowest, so one sweep is enough.
    """
    better, choice = [0], [0]
    hull: deque[int] = deque()
    for new, width in enumerate(widths):
        while len(hull) > 1:
            a, b = hull[-2], hull[-1]
            rise, span = cost[b] - cost[a], before[b] - before[a]
            if (cost[new] - cost[a]) * span > rise * (before[new] - before[a]):
                break
            hull.pop()
        hull.append(new)
        while len(hull) > 1 and (
            cost[hull[1]] - cost[hull[0]] <= width * (before[hull[1]] - before[hull[0]])
        ):
            hull.popleft()
        better.append(cost[hull[0]] + width * (before[new + 1] - before[hull[0]]))
        choice.append(hull[0])
    return better, choice


# The most cells of the grid, over all features.
_CELLS = 6400
_MOST_SWEEPS = 12


Price = Callable[[Ints], Ints]
"""From [boxes, features] to what a row of each costs, which rises with every width."""


def search_boxes(sizes: Ints, counts: Ints, price: Price, most: int) -> Ints:
    """At most `most` boxes that hold all `sizes` cheaply, if each example goes to its cheapest.

    1. Start with the one box that holds everything.
    2. Add the box that saves the most, until there are `most` or none saves anything.
    3. Settle: move each box in turn to where it helps most.
    4. Settle with one box too many, take the least useful away, and keep that if it is better.
       Single moves cannot carry a box from a crowded region to a needy one, and this can.

    >>> sizes = np.array([[1, 2], [2, 1], [8, 9], [9, 8]])
    >>> search_boxes(sizes, np.array([5, 5, 1, 1]), lambda boxes: boxes.sum(axis=1), 2).tolist()
    [[2, 2], [9, 9]]
    """
    grid = _Grid(sizes, counts, price)
    boxes = [grid.corner(grid.counts > 0)]
    while len(boxes) < most:
        box, gain = grid.best_addition(boxes)
        if gain <= 0:
            break
        boxes = grid.tighten([*boxes, box])
    boxes = _settle(grid, boxes)
    for _ in range(2 if len(boxes) == most > 1 else 0):
        more = _settle(grid, [*boxes, grid.best_addition(boxes)[0]], sweeps=2)
        fewer = [more[:k] + more[k + 1 :] for k in range(len(more))]
        trial = _settle(grid, min(fewer, key=grid.total))
        if len(trial) > most or grid.total(trial) >= grid.total(boxes):
            break
        boxes = trial
    return np.array([[edges[k] for edges, k in zip(grid.edges, box, strict=True)] for box in boxes])


_Box = tuple[int, ...]


def _settle(grid: "_Grid", boxes: list[_Box], sweeps: int = _MOST_SWEEPS) -> list[_Box]:
    """Put each box in turn where it helps most, until a sweep saves under one part in 4,096."""
    total = grid.total(boxes)
    for _ in range(sweeps):
        for number in range(len(boxes)):
            others = boxes[:number] + boxes[number + 1 :]
            boxes = [*others[:number], grid.best_addition(others)[0], *others[number:]]
        before, total = total, grid.total(boxes)
        if before - total <= total >> 12:
            break
    return boxes


class _Grid:
    """The histogram, with lengths rounded up to a few widths. Here a box is the index of a cell.

    Attributes:
        edges: for each feature, the widths that a box can have.
        counts: the examples in each cell.
        occupied: whether each cell has any.
        cost: the price of a row of each cell's box.
        uncovered: what a cell pays if no box holds it, which is more than any box costs.
    """

    def __init__(self, sizes: Ints, counts: Ints, price: Price) -> None:
        self.edges = _edges(sizes, counts)
        self.counts = np.zeros([len(edges) for edges in self.edges], np.int64)
        cells = tuple(e.searchsorted(column) for e, column in zip(self.edges, sizes.T, strict=True))
        np.add.at(self.counts, cells, counts)
        corners = np.stack(np.meshgrid(*self.edges, indexing="ij"), axis=-1)
        self.cost = price(corners.reshape(-1, len(self.edges))).reshape(self.counts.shape)
        self.uncovered = int(self.cost.max()) + 1
        self.occupied = self.counts > 0
        # When one box moves, most others keep their cells, so their savings can be used again.
        self._savings = lru_cache(maxsize=256)(self._savings_on)

    def paid(self, boxes: list[_Box]) -> Ints:
        """For each cell, the cost of the cheapest box that holds it."""
        paid = np.full_like(self.cost, self.uncovered)
        for box in sorted(boxes, key=self.cost.item, reverse=True):
            paid[_inside(box)] = self.cost[box]
        return paid

    def total(self, boxes: list[_Box]) -> int:
        """What all examples pay under these boxes, or a huge number if some fit in none."""
        paid = self.paid(boxes)
        missed = (self.occupied & (paid == self.uncovered)).any()
        return 2**63 if missed else int((paid * self.counts).sum())

    def corner(self, cells: NDArray[np.bool_]) -> _Box:
        """The smallest box that holds these cells."""
        return tuple(int(axis.max()) for axis in cells.nonzero())

    def tighten(self, boxes: list[_Box]) -> list[_Box]:
        """Shrink each box to the examples that it is the cheapest for."""
        left, tight = self.occupied.copy(), []
        for box in sorted(boxes, key=self.cost.item):
            if (members := left[_inside(box)]).any():
                tight.append(self.corner(members))
                members[...] = False
        return tight

    def _savings_on(self, level: int, cells: bytes) -> Ints:
        """What each possible box would save on some cells, given as bits, that pay `level` now."""
        chosen = np.unpackbits(np.frombuffer(cells, np.uint8), count=self.counts.size)
        held: Ints = self.counts * chosen.reshape(self.counts.shape)
        for axis in range(held.ndim):
            np.cumsum(held, axis=axis, out=held)
        held *= np.maximum(level - self.cost, 0)
        return held

    def best_addition(self, boxes: list[_Box]) -> tuple[_Box, int]:
        """The best box to add, and what it saves. It holds every example that `boxes` miss."""
        paid, gain = self.paid(boxes), np.zeros_like(self.cost)
        for level in {self.uncovered, *map(self.cost.item, boxes)}:
            gain += self._savings(level, np.packbits(paid == level).tobytes())
        missed = self.occupied & (paid == self.uncovered)
        least = self.corner(missed) if missed.any() else (0,) * gain.ndim
        allowed = gain[tuple(slice(k, None) for k in least)]
        best = np.unravel_index(allowed.argmax(), allowed.shape)
        return tuple(int(k) + low for k, low in zip(best, least, strict=True)), int(allowed[best])


def _inside(box: _Box) -> tuple[slice, ...]:
    return tuple(slice(k + 1) for k in box)


def _edges(sizes: Ints, counts: Ints) -> list[Ints]:
    """The grid's widths in each feature. One with few lengths leaves more cells to the others."""
    histograms = [merge_counts([(column, counts)]) for column in sizes.T]
    edges: dict[int, Ints] = {}
    room = _CELLS
    for axis in sorted(range(len(histograms)), key=lambda k: len(histograms[k][0])):
        axes_left = len(histograms) - len(edges)
        side = bisect_right(range(1, room + 1), room, key=lambda side: side**axes_left)
        edges[axis] = _thin(*histograms[axis], side)
        room //= len(edges[axis])
    return [edges[axis] for axis in range(len(histograms))]


def _thin(lengths: Ints, counts: Ints, most: int) -> Ints:
    """At most `most` lengths, the last included, closer together where padding would cost more.

    Padding is least when the density of widths follows the square root of that of examples.
    """
    if len(lengths) <= most:
        return lengths
    gaps = np.diff(lengths, prepend=lengths[0] - 1)
    # This is the same on any machine: IEEE 754 fixes a square root, and the rest is in integers.
    weight = (np.sqrt(counts * gaps) * 16).astype(np.int64)
    weight = np.cumsum(np.minimum(weight, weight.sum() // most))
    chosen = weight.searchsorted(ceil_div(np.arange(1, most + 1) * weight[-1], most))
    return lengths.take(np.unique(np.append(chosen[:-1], len(lengths) - 1)))


Capacity = Callable[[Ints], Ints]
"""From [boxes, features] to the most rows that a step of each box can have."""

# A subset is tried at about this many places along each feature.
_CANDIDATES = 24


class Subset(NamedTuple):
    """Some of the histogram: `counts[k]` examples of the kind `kinds[k]`."""

    kinds: Ints
    counts: Ints


def halve(sizes: Ints, counts: Ints, capacity: Capacity, multiple: int, most: int) -> list[Subset]:
    """Divide the histogram into at most `most` subsets, each of which will get a box.

    1. Start with one subset that holds everything.
    2. For each new subset, find the two halves that would save the most slots.
    3. Halve the subset that saves most, and go back to 2 for as long as that pays.

    Row counts are multiples of `multiple`.

    >>> sizes, counts = np.array([[2], [9]]), np.array([8, 2])
    >>> [subset.counts for subset in halve(sizes, counts, lambda boxes: 18 // boxes[:, 0], 1, 4)]
    [array([8]), array([2])]
    """
    tie, done = counter(), []
    heap: list[tuple[int, int, Subset, list[Subset]]] = []
    # One more shape must save at least one in 200,000 of all slots.
    least_gain = int((sizes.sum(axis=1) * counts).sum()) // 200_000
    fresh = [Subset(np.arange(len(counts)), counts)]
    while True:
        for subset in fresh:
            gain, halves = _halves(sizes[subset.kinds], subset, capacity, multiple)
            if gain > least_gain:
                heapq.heappush(heap, (-gain, next(tie), subset, halves))
            else:
                done.append(subset)
        if not heap or len(heap) + len(done) >= most:
            return done + [subset for _, _, subset, _ in heap]
        fresh = heapq.heappop(heap)[3]


def _halves(
    sizes: Ints, subset: Subset, capacity: Capacity, multiple: int
) -> tuple[int, list[Subset]]:
    """The slots that the best two halves of a subset would save, and those halves."""
    total, box = int(subset.counts.sum()), sizes.max(axis=0, keepdims=True)
    rows = max(int(capacity(box)[0]), multiple)
    if total <= rows or len(sizes) == 1:
        return 0, []
    best: tuple[int, int, Ints] | None = None
    sums = sizes.sum(axis=1)
    for column in sizes.T:
        # Examples of one length in this feature are sorted by their other features.
        order = np.lexsort((sums, column))
        ordered, ends = sizes[order], np.cumsum(subset.counts[order])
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
    kinds, counts = subset.kinds[order], subset.counts[order]
    below = np.clip(place - (np.cumsum(counts) - counts), 0, counts)
    halves = [Subset(kinds[share > 0], share[share > 0]) for share in (below, counts - below)]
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

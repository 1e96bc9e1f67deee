"""Fits a few boxes to several features, by a local search on a grid of widths."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.inputs.histogram import merge_counts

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

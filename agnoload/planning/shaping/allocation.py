"""Which examples go into which box."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.planning.inputs.items import distinct
from agnoload.planning.ordering.shape_groups import shrunk
from agnoload.planning.shaping.grid import Price, search_boxes
from agnoload.planning.shaping.halving import Capacity, halve
from agnoload.planning.shaping.one_feature import best_widths
from agnoload.ragged import Ints

# Past these sizes the searches would take too long, and halving does about as well.
_MOST_SEARCHED = 64
_MOST_LINE_WORK = 5_000_000
_MOST_SHAPES = 4096
# A shape often belongs to one source, so with more the shares would swing from step to step.
_MOST_MIXED_SHAPES = 16


class Allocation(NamedTuple):
    """Share k is `counts[k]` items of `kinds[k]` in group `groups[k]`."""

    kinds: Ints
    groups: Ints
    counts: Ints

    def boxes(self, sizes: Ints) -> Ints:
        boxes = np.zeros((self.groups.max() + 1, sizes.shape[1]), np.int64)
        for box, column in zip(boxes.T, sizes[self.kinds].T, strict=True):
            np.maximum.at(box, self.groups, column)
        return boxes

    def totals(self, weights: Ints) -> Ints:
        totals = np.zeros(self.groups.max() + 1, np.int64)
        np.add.at(totals, self.groups, self.counts * weights[self.kinds])
        return totals

    def tidied(self, sizes: Ints) -> "Allocation":
        """Without empty shares or groups, and with one group for each distinct box."""
        kept = Allocation(*(column[self.counts > 0] for column in self))
        groups = np.unique(kept.groups, return_inverse=True)[1]
        boxes = kept._replace(groups=groups).boxes(sizes)
        return kept._replace(groups=distinct(boxes, boxes[:, 0])[2][groups])


def allocate_freely(sizes: Ints, counts: Ints, capacity: Capacity, multiple: int) -> Allocation:
    """As many boxes as pay off. Examples of one kind may be spread over several."""
    parts = halve(sizes, counts, capacity, multiple, _MOST_SHAPES)
    kinds, shares = map(np.concatenate, zip(*parts, strict=True))
    groups = np.repeat(np.arange(len(parts)), [len(part.kinds) for part in parts])
    return Allocation(kinds, groups, shares).tidied(sizes)


def allocate(
    sizes: Ints,
    counts: Ints,
    weights: Ints,
    most: int | None,
    price: Price,
    capacity: Capacity,
    multiple: int,
) -> Allocation:
    """At most `most` boxes, fitted to `weights` (by kind). Each kind goes to its cheapest."""
    points, mass, _ = distinct(sizes, weights)
    # Features that are always equal, such as tokens and labels, count as one.
    axes, copy_of = _distinct_columns(points)
    most = most or _MOST_MIXED_SHAPES
    if len(points) <= most:
        boxes = points
    elif len(axes) == 1 and len(points) * most <= _MOST_LINE_WORK:
        boxes = best_widths(points[:, 0], mass, most)[:, None][:, copy_of]
    elif most <= _MOST_SEARCHED:
        boxes = search_boxes(points[:, axes], mass, lambda b: price(b[:, copy_of]), most)
        boxes = boxes[:, copy_of]
    else:
        parts = halve(points, mass, capacity, multiple, most)
        boxes = np.array([points[part.kinds].max(axis=0) for part in parts])
    groups = np.zeros(len(sizes), np.int64)
    for group in np.argsort(-boxes.sum(axis=1), kind="stable"):
        groups[_fit(sizes, boxes[group])] = group
    return Allocation(np.arange(len(sizes)), groups, counts).tidied(sizes)


def _distinct_columns(points: Ints) -> tuple[Ints, Ints]:
    columns = points.T
    twin = [
        next(j for j in range(k + 1) if np.array_equal(columns[j], c))
        for k, c in enumerate(columns)
    ]
    return np.unique(twin, return_inverse=True)


def _fit(sizes: Ints, box: Ints) -> NDArray[np.bool_]:
    fits: NDArray[np.bool_] = sizes[:, 0] <= box[0]
    for column, width in zip(sizes.T[1:], box[1:], strict=True):
        fits &= column <= width
    return fits


def fill_up(
    allocation: Allocation, sizes: Ints, weights: Ints, unit: int, capacity: Capacity, multiple: int
) -> Allocation:
    """Put shorter examples where filler rows would be, and merge groups too small for the shards.

    An item of a kind counts as `weights[kind] / unit` rows an epoch.
    """
    while True:
        allocation = _borrow(allocation, sizes, weights, unit, capacity, multiple).tidied(sizes)
        boxes, totals = allocation.boxes(sizes), allocation.totals(weights)
        merged = _merge_one(boxes, totals, multiple * unit, capacity)
        if merged is None:
            return allocation
        groups = np.where(allocation.groups == merged[0], merged[1], allocation.groups)
        allocation = allocation._replace(groups=groups).tidied(sizes)


def _borrow(
    allocation: Allocation, sizes: Ints, weights: Ints, unit: int, capacity: Capacity, multiple: int
) -> Allocation:
    """From the costliest group down, take the longest examples that fit from cheaper groups."""
    boxes, totals = allocation.boxes(sizes), allocation.totals(weights)
    most = np.maximum(capacity(boxes), multiple)
    turns = np.argsort(-boxes.sum(axis=1), kind="stable")
    rank = np.argsort(turns)[allocation.groups]
    order = np.lexsort((-sizes[allocation.kinds].sum(axis=1), rank))
    kinds, groups, counts = (column[order] for column in allocation)
    ends, held, weight = np.cumsum(np.bincount(rank)).tolist(), sizes[kinds], weights[kinds]
    moved = []
    for group, first in zip(turns.tolist(), ends, strict=True):
        if unit == 1:
            steps, rows = shrunk(totals[group : group + 1], most[group : group + 1], multiple)
            wanted = int(steps[0] * rows[0] - totals[group])
        else:  # a mixture's row counts vary by epoch, so only a bare minimum is worth having
            wanted = int(multiple * unit - totals[group])
        reach = 64
        while wanted > 0 and totals[group] and first < len(kinds):
            lenders = first + np.flatnonzero(_fit(held[first : first + reach], boxes[group]))
            offered = counts[lenders] * weight[lenders]
            missing = wanted - (np.cumsum(offered) - offered)
            taken = np.clip(-(-missing // weight[lenders]), 0, counts[lenders])
            lenders, taken = lenders[taken > 0], taken[taken > 0]
            counts[lenders] -= taken
            np.subtract.at(totals, groups[lenders], taken * weight[lenders])
            moved.append((kinds[lenders], np.full(len(lenders), group), taken))
            wanted -= int((taken * weight[lenders]).sum())
            first, reach = first + reach, reach * 4
    return Allocation(*map(np.concatenate, zip((kinds, groups, counts), *moved, strict=True)))


def _merge_one(boxes: Ints, totals: Ints, least: int, capacity: Capacity) -> tuple[int, int] | None:
    """A group with too few rows, and the group that takes it in for the fewest extra slots."""
    for group in np.flatnonzero(totals < least).tolist():
        joint = np.maximum(boxes, boxes[group])
        extra = (joint - boxes).sum(axis=1) * totals + (joint - boxes[group]).sum(axis=1) * totals[
            group
        ]
        hosts = np.flatnonzero((capacity(joint) > 0) & (np.arange(len(boxes)) != group))
        if len(hosts):
            return group, int(hosts[extra[hosts].argmin()])
    return None

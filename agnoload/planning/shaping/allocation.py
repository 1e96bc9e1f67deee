"""Decides which examples go into which box, and lays them out as streams of rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div, offsets_of
from agnoload.planning.inputs.items import ItemTable, distinct
from agnoload.planning.inputs.measured import ExampleIds
from agnoload.planning.inputs.options import shrunk
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.shaping.boxes import Capacity, Price, best_widths, halve, search_boxes

# Past these limits the searches would take too long, and halving does about as well. The first
# counts boxes, and the second boxes times distinct lengths.
_MOST_SEARCHED = 64
_MOST_EXACT_WORK = 5_000_000
# What `max_shapes=None` stands for.
_MOST_SHAPES = 4096
# And in a mixture. A shape often belongs to one source, so more would make the shares swing.
_MOST_MIXED_SHAPES = 16


class Allocation(NamedTuple):
    """Which group each example is in, as a list of *portions*. A kind may have several.

    Attributes:
        kinds: [portions] The kind of a portion's examples.
        groups: [portions] The group that it is in.
        counts: [portions] How many examples it has.

    >>> allocation = Allocation(np.array([0, 1, 1]), np.array([0, 0, 1]), np.array([5, 1, 3]))
    >>> allocation.boxes(np.array([[2], [7]])).tolist(), allocation.totals(np.array([1, 1]))
    ([[7], [7]], array([6, 3]))
    """

    kinds: Ints
    groups: Ints
    counts: Ints

    def boxes(self, sizes: Ints) -> Ints:
        """The smallest box that holds each group, given the [kinds, features] sizes."""
        boxes = np.zeros((self.groups.max() + 1, sizes.shape[1]), np.int64)
        for box, column in zip(boxes.T, sizes[self.kinds].T, strict=True):
            np.maximum.at(box, self.groups, column)
        return boxes

    def totals(self, weights: Ints) -> Ints:
        """The weight of each group, given that of one example of each kind."""
        totals = np.zeros(self.groups.max() + 1, np.int64)
        np.add.at(totals, self.groups, self.counts * weights[self.kinds])
        return totals

    def tidied(self, sizes: Ints) -> "Allocation":
        """The same without empty portions or groups, and with one group for each distinct box."""
        kept = Allocation(*(column[self.counts > 0] for column in self))
        groups = np.unique(kept.groups, return_inverse=True)[1]
        boxes = kept._replace(groups=groups).boxes(sizes)
        return kept._replace(groups=distinct(boxes, boxes[:, 0])[2][groups])


def allocate_freely(sizes: Ints, counts: Ints, capacity: Capacity, multiple: int) -> Allocation:
    """Allocate to as many boxes as pay off. Examples of one kind may be spread over several."""
    subsets = halve(sizes, counts, capacity, multiple, _MOST_SHAPES)
    kinds, portions = map(np.concatenate, zip(*subsets, strict=True))
    groups = np.repeat(np.arange(len(subsets)), [len(subset.kinds) for subset in subsets])
    return Allocation(kinds, groups, portions).tidied(sizes)


def allocate(
    sizes: Ints,
    counts: Ints,
    weights: Ints,
    most: int | None,
    price: Price,
    capacity: Capacity,
    multiple: int,
) -> Allocation:
    """Fit at most `most` boxes to kinds of these `weights`, and put each kind in its cheapest.

    The boxes come from the first of these that applies:

    1. If there are few distinct sizes, each is a box.
    2. For one feature, `best_widths` finds the best.
    3. For up to 64 boxes, `search_boxes` finds good ones.
    4. Otherwise `halve` does.
    """
    points, mass, _ = distinct(sizes, weights)
    # Features that are always equal, such as tokens and labels, count as one.
    axes, copy_of = _distinct_columns(points)
    most = most or _MOST_MIXED_SHAPES
    if len(points) <= most:
        boxes = points
    elif len(axes) == 1 and len(points) * most <= _MOST_EXACT_WORK:
        boxes = best_widths(points[:, 0], mass, most)[:, None][:, copy_of]
    elif most <= _MOST_SEARCHED:
        boxes = search_boxes(points[:, axes], mass, lambda b: price(b[:, copy_of]), most)
        boxes = boxes[:, copy_of]
    else:
        subsets = halve(points, mass, capacity, multiple, most)
        boxes = np.array([points[subset.kinds].max(axis=0) for subset in subsets])
    groups = np.zeros(len(sizes), np.int64)
    for group in np.argsort(-boxes.sum(axis=1), kind="stable"):
        groups[_fit(sizes, boxes[group])] = group
    return Allocation(np.arange(len(sizes)), groups, counts).tidied(sizes)


def _distinct_columns(points: Ints) -> tuple[Ints, Ints]:
    """The numbers of the columns that are no copy of an earlier one, and which of them each is."""
    columns = points.T
    twin = [next(k for k, other in enumerate(columns) if (other == c).all()) for c in columns]
    return np.unique(twin, return_inverse=True)


def _fit(sizes: Ints, box: Ints) -> NDArray[np.bool_]:
    """Whether the box holds each size. A loop over features is faster than `all` along them."""
    fits: NDArray[np.bool_] = sizes[:, 0] <= box[0]
    for column, width in zip(sizes.T[1:], box[1:], strict=True):
        fits &= column <= width
    return fits


def fill_up(
    allocation: Allocation, sizes: Ints, weights: Ints, unit: int, capacity: Capacity, multiple: int
) -> Allocation:
    """Put shorter examples where filler rows would be, and merge groups too small for the shards.

    1. Let each group borrow examples from cheaper groups, to fill its steps.
    2. If a group still has fewer than `multiple` rows, merge it into another and go back to 1.

    An example counts as `weights[kind] / unit` rows an epoch. That is 1, except in a mixture.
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
    """From the costliest group down, let each take the longest that fit from cheaper groups."""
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
        else:  # A mixture's row counts vary by epoch, so only one row for each shard is wanted.
            wanted = int(multiple * unit - totals[group])
        reach = 64  # Lenders are mostly near, so look at a few portions first, and then at more.
        while wanted > 0 and totals[group] and first < len(kinds):
            lenders = first + np.flatnonzero(_fit(held[first : first + reach], boxes[group]))
            offered = counts[lenders] * weight[lenders]
            missing = wanted - (np.cumsum(offered) - offered)
            taken = np.clip(ceil_div(missing, weight[lenders]), 0, counts[lenders])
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
        extra = (joint - boxes).sum(axis=1) * totals
        extra += (joint - boxes[group]).sum(axis=1) * totals[group]
        hosts = np.flatnonzero((capacity(joint) > 0) & (np.arange(len(boxes)) != group))
        if len(hosts):
            return group, int(hosts[extra[hosts].argmin()])
    return None


def lay_out_streams(
    items: ItemTable,
    allocation: Allocation,
    order: ExampleIds,
    seed: int | None,
    *,
    trading: bool = False,
) -> tuple[ItemRows, Ints, Ints]:
    """The streams of rows, and each stream's group and source.

    With `trading`, examples of a kind that is spread over several groups change groups between
    epochs. Where a group is about one batch, nothing else would change its members. A mixture
    cannot have that, since its groups do not start their passes together.
    """
    num_sources = int(items.source.max()) + 1
    pairs, streams = np.unique(
        allocation.groups * num_sources + items.source[allocation.kinds], return_inverse=True
    )
    if trading:
        shares = np.lexsort((allocation.kinds, streams))
        rows = ItemRows.build(
            items,
            order,
            seed,
            pool_of=np.arange(len(items.count)),
            repeats=allocation.counts[shares],
            segment_edges=np.arange(len(shares) + 1),
            segment_pool=allocation.kinds[shares],
            stream_of=streams[shares],
        )
    else:
        shares = np.lexsort((streams, allocation.kinds))
        kinds, counts = allocation.kinds[shares], allocation.counts[shares]
        skip = offsets_of(counts)[:-1] - offsets_of(items.count)[kinds]
        divided = replace(items[kinds], skip=skip, count=counts)
        rows = ItemRows.one_a_row(divided, order, seed, stream_of=streams[shares])
    return rows, pairs // num_sources, pairs % num_sources

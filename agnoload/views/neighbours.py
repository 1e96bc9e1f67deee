"""Finding the token before or after another by segment ids and positions, wherever its slot is.

The neighbour is nearly always in the next slot. It is not once rows have been reordered for context
parallelism, or if a source has padding inside an example.
"""

from agnoload.views.arrays import (
    Array,
    argsort_rows,
    library,
    sharded_like,
    shortcut,
    take_slots,
    whole_rows,
)
from agnoload.views.keys import AnyBatch

OUT_OF_ORDER = (
    "The tokens of an example are not in neighbouring slots, which this view relies on. Apply it "
    "before zigzag or any other reordering, and remove padding from the middle of examples."
)


def roll(values: Array, step: int) -> Array:
    """Each slot takes the value that is `step` slots to its right, going round the row."""
    return sharded_like(library(values).roll(whole_rows(values), -step, 1), values)


def is_in_order(segments: Array, positions: Array) -> Array:
    """A scalar: whether every token but a segment's first has its predecessor to its left."""
    follows = (roll(segments, -1) == segments) & (roll(positions, -1) + 1 == positions)
    starts_rows = whole_rows(positions)[:, :1] == 0
    return (follows | (positions == 0)).all() & starts_rows.all()


def from_neighbours(batch: AnyBatch, feature: str, step: int, *arrays: Array) -> list[Array]:
    """Whether each token has a next (`step` 1) or previous (-1) one, and its value in each array.

    >>> import numpy as np
    >>> batch = {"f_segment_ids": np.array([[1, 1, 1]]), "f_positions": np.array([[0, 2, 1]])}
    >>> [part.tolist() for part in from_neighbours(batch, "f", 1, np.array([[5, 7, 6]]))]
    [[[True, False, True]], [[6, 5, 7]]]
    """
    segments, positions = batch[f"{feature}_segment_ids"], batch[f"{feature}_positions"]

    def by_slot() -> list[Array]:
        exists = roll(positions > 0, 1) if step > 0 else positions > 0
        return [exists, *(roll(values, step) for values in arrays)]

    def by_position() -> list[Array]:
        # Sort by position, then by segment. Neighbours in that order are the candidates.
        order = argsort_rows(whole_rows(positions))
        order = take_slots(order, argsort_rows(take_slots(whole_rows(segments), order)))
        slots = take_slots(roll(order, step), argsort_rows(order))
        exists = take_slots(segments, slots) == segments
        exists = exists & (take_slots(positions, slots) == positions + step)
        return [exists, *(take_slots(values, slots) for values in arrays)]

    return shortcut(is_in_order(segments, positions), by_slot, by_position)

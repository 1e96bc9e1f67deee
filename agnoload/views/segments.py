"""The sequences of a batch, their segments, and the token before or after another.

Neighbours are found by segment ids and positions. One is nearly always in the next slot. It is not
once rows have been reordered for context parallelism, or if a source has padding inside an example.
"""

from collections.abc import Mapping
from typing import TypeAlias

from agnoload.views.arrays import (
    Array,
    argsort_rows,
    is_signed,
    library,
    sharded_like,
    shortcut,
    take_slots,
    where,
    whole_rows,
)

AnyBatch: TypeAlias = Mapping[str, Array]
"""A batch from `Batches` or from any adapter."""


def require_batch(batch: AnyBatch) -> None:
    if not hasattr(batch, "keys"):
        raise ValueError(
            f"This view takes one batch, a dict of arrays, but got a {type(batch).__name__}. Pass "
            "the batch as the loader gave it, not what another view made of it. For "
            "microbatches, split first and then apply the other views to each."
        )


def require_rows(batch: AnyBatch, endings: tuple[str, ...] = ("_segment_ids",)) -> None:
    """Refuse a stack of batches, whose rows a view would take for slots."""
    require_batch(batch)
    for key in batch:
        if key.endswith(endings) and getattr(batch[key], "ndim", 0) > 2:
            raise ValueError(
                f"{key!r} has shape {tuple(batch[key].shape)}, so this is a stack of batches, as "
                "microbatches= and pmap_devices= give. Apply the view to one of them: inside "
                "lax.scan or pmap, or by jax.vmap."
            )


def segmented_features(batch: AnyBatch) -> list[str]:
    require_batch(batch)
    names = [key.removesuffix("_segment_ids") for key in batch if key.endswith("_segment_ids")]
    # A feature of the source may have such a name too, but it has no positions.
    return [name for name in names if f"{name}_positions" in batch] or names


def planned_features(batch: AnyBatch) -> list[str]:
    require_rows(batch)
    return segmented_features(batch)


def planned(batch: AnyBatch, feature: str | None) -> str:
    """`feature` if it has segments. None stands for the only sequence of the batch."""
    names = planned_features(batch)
    if feature is None and len(names) == 1:
        return names[0]
    if feature is not None and f"{feature}_segment_ids" in batch:
        return feature
    if not names:
        raise ValueError(
            f"The batch has the keys {list(batch)}, but no segment ids. Pass it as the loader "
            "gave it, before any renaming."
        )
    advice = (
        " If the others are masks of it, name them in Batches(..., loss_mask=), or plan by one "
        "feature alone: lengths = {name: source.lengths[name]}."
    )
    raise ValueError(
        f"feature={feature!r} names no planned feature. Pass one of {names}."
        + advice * (feature is None)
    )


def is_packed(batch: AnyBatch) -> bool:
    """Whether a row may hold several segments, by the plan or because another tool packed it."""
    return has_places(batch) or any(is_prepacked(batch, f) for f in segmented_features(batch))


def has_places(batch: AnyBatch) -> bool:
    """Whether per-example values are [rows, max_segments], and not [rows]."""
    require_batch(batch)
    return len(batch["example_ids"].shape) == 2


def is_prepacked(batch: AnyBatch, feature: str) -> bool:
    """Whether one example of the source may be several segments."""
    return f"{feature}_entry_ids" in batch


def entry_ids(batch: AnyBatch, feature: str) -> Array:
    """[rows, length]: each slot's place in its row of `example_ids`, from 1. Padding has 0."""
    return batch[
        f"{feature}_entry_ids" if is_prepacked(batch, feature) else f"{feature}_segment_ids"
    ]


def input_tokens(batch: AnyBatch, feature: str) -> Array:
    """The sequence with padding that an embedding can take: 0 in place of a negative id."""
    tokens = batch[feature]
    library(tokens)  # Refuses what is no array.
    if not is_signed(tokens):
        return tokens
    return where(batch[f"{feature}_segment_ids"] > 0, tokens, tokens.clip(0, None))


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

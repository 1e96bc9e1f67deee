"""Moving the slots of each row. Segment ids and positions move along, so other views stay right."""

from collections.abc import Collection, Mapping
from typing import Any

from agnoload.core.checks import whole_number
from agnoload.core.fields import named_leader
from agnoload.views.arrays import (
    Array,
    argsort_rows,
    cast,
    library,
    sharded_like,
    take_slots,
    whole_rows,
)
from agnoload.views.keys import (
    AnyBatch,
    planned,
    planned_features,
    require_rows,
    segmented_features,
)
from agnoload.views.loss import mask_owners

_PER_EXAMPLE_KEYS = ("example_ids", "example_starts", "source_ids")


def zigzag(batch: Any, count: int, *, per_example: Collection[str] = ()) -> Any:
    """Cut each row into `2 * count` parts, in the order 0, last, 1, last but one, and so on.

    Split over `count` devices, each then has an early and a late part, and so as much causal
    attention to compute as the others.

    Args:
        batch: a batch, what another view made of it, or one [rows, length, ...] array.
        per_example: keys to leave as they are, though their second axis is as long as a row.

    >>> import numpy as np
    >>> zigzag(np.arange(8)[None], 2).tolist()
    [[0, 1, 6, 7, 2, 3, 4, 5]]
    """
    count = whole_number("count", count)
    if isinstance(batch, Mapping):
        return {**batch, **{k: zigzag(batch[k], count) for k in _token_keys(batch, per_example)}}
    if hasattr(batch, "_fields"):
        return type(batch)(*(zigzag(part, count) if part.ndim else part for part in batch))
    xp, (size, left) = library(batch), divmod(batch.shape[1], 2 * count)
    if left:
        raise ValueError(
            f"Rows of {batch.shape[1]} do not divide into {2 * count} parts. Plan with a "
            f"row_length or length_multiple that {2 * count} divides; for rows that overlap, "
            "pass the result of shift_rows."
        )
    rows, order = whole_rows(batch), [k for n in range(count) for k in (n, 2 * count - 1 - n)]
    return sharded_like(
        xp.concatenate([rows[:, k * size : (k + 1) * size] for k in order], 1), batch
    )


def pad_left(
    batch: AnyBatch, feature: str | None = None, *, per_example: Collection[str] = ()
) -> dict[str, Array]:
    """Move the padding of each row to its front, so that generation can go on from the last slot.

    Args:
        feature: the sequence to move, with all that is aligned with it. By default, every one.
        per_example: keys to leave as they are, though their second axis is as long as a row.

    >>> import numpy as np
    >>> batch = {"tokens": np.array([[7, 8, 0]]), "tokens_segment_ids": np.array([[1, 1, 0]])}
    >>> pad_left(batch)["tokens"].tolist()
    [[0, 7, 8]]
    """
    features = (planned_features(batch) if feature is None else []) or [planned(batch, feature)]
    orders = {name: tokens_last(batch[f"{name}_segment_ids"]) for name in features}
    owners = {key: _feature_of(batch, key) for key in _token_keys(batch, per_example)}
    moved = {key: take_slots(batch[key], orders[f]) for key, f in owners.items() if f in orders}
    return {**batch, **moved}


def tokens_last(segments: Array) -> Array:
    """The slots of each row: first those of its padding, and then those of its tokens."""
    return argsort_rows(whole_rows(cast(segments > 0, "int32")))


def _token_keys(batch: AnyBatch, per_example: Collection[str]) -> list[str]:
    """The keys whose arrays have a value for each slot."""
    shapes = [v.shape for k, v in batch.items() if k.endswith(("_segment_ids", "_segmentation"))]
    if not shapes:
        planned(batch, None)  # Says that the segment ids are missing.
    require_rows(batch, ("_segment_ids", "_segmentation"))
    others = {*_PER_EXAMPLE_KEYS, *per_example, *(f"{key}_lengths" for key in batch)}
    others |= {key for key in batch if f"{key}_per_example" in batch}
    others -= set(segmented_features(batch))
    keys = [k for k in batch if k not in others and getattr(batch[k], "shape", ())[:2] in shapes]
    if "example_ids" in batch and batch["example_ids"].shape in shapes and not per_example:
        known = {*_own_keys(batch), *mask_owners(batch)}
        if unclear := [key for key in keys if key not in known]:
            raise ValueError(
                f"A row has as many slots as it can have examples, so {unclear} may hold a value "
                "for either. List those with one for each example in per_example=, or pass "
                "per_example=['example_ids'] if there are none."
            )
    return keys


def _own_keys(batch: AnyBatch) -> dict[str, str]:
    ends = ("", "_segment_ids", "_positions")
    return {feature + end: feature for feature in segmented_features(batch) for end in ends}


def _feature_of(batch: AnyBatch, key: str) -> str:
    """The sequence that an array of slots is laid out with."""
    name, sequences = _own_keys(batch).get(key, key), planned_features(batch)
    if name in sequences:
        return name
    alike = [f for f in sequences if batch[f"{f}_segment_ids"].shape == batch[key].shape[:2]]
    if owner := mask_owners(batch).get(name) or (
        alike[0] if len(alike) == 1 else named_leader(name, alike)
    ):
        return owner
    raise ValueError(
        f"{key!r} may be aligned with any of {alike}. Start its name with that feature's, as in "
        f"'{sequences[0]}_{key}', or leave it out of the batch."
    )

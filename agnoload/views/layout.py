"""Choosing among the rows of a batch, and moving the slots within them.

Segment ids and positions move along, so other views stay right.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from agnoload.core.checks import whole_number
from agnoload.core.fields import named_leader, usual_role
from agnoload.views.arrays import (
    Array,
    argsort_rows,
    cast,
    library,
    reshape,
    sharded_like,
    take_slots,
    whole_rows,
)
from agnoload.views.loss import labels_key, mask_key, with_counts_if_whole
from agnoload.views.segments import (
    AnyBatch,
    planned,
    planned_features,
    require_batch,
    require_rows,
    segmented_features,
)


def microbatches(batch: AnyBatch, count: int, *, shards: int = 1) -> list[dict[str, Array]]:
    """Split the rows into `count` batches of one shape. Each keeps the step's global counts.

    So add their losses and gradients up; do not average them. Counts that the batch lacks are
    summed first, if it holds a whole step.

    Args:
        batch: a batch. Split it first, and apply other views to the parts.
        count: the number of microbatches. `row_multiple` must be a multiple of `shards * count`.
        shards: for global `jax.Array`s, the number of parts that their rows are sharded into. Every
            microbatch then takes rows from every part, and no row leaves its device.

    >>> import numpy as np
    >>> batch = {"example_ids": np.arange(8), "num_examples": np.array(8)}
    >>> [part["example_ids"].tolist() for part in microbatches(batch, 2, shards=2)]
    [[0, 1, 4, 5], [2, 3, 6, 7]]
    """
    batch, stacks = _stack_rows(batch, count, shards)
    return [
        {key: stacks[key][number] if key in stacks else value for key, value in batch.items()}
        for number in range(count)
    ]


def stack_microbatches(batch: AnyBatch, count: int, *, shards: int = 1) -> dict[str, Array]:
    """`microbatches` as one dict of [count, rows, ...] arrays, for `lax.scan`.

    Scalars are repeated to [count], so that every slice is a whole batch. `add_counts` and `t2t`
    take a stack whole. Apply the other views to one slice of it.

    Args:
        batch: a batch.
        count: the number of microbatches.
        shards: as in `microbatches`.
    """
    batch, stacks = _stack_rows(batch, count, shards)
    return {
        key: stacks[key] if key in stacks else library(value).stack([value] * count)
        for key, value in batch.items()
    }


def _stack_rows(batch: AnyBatch, count: int, shards: int) -> tuple[AnyBatch, dict[str, Array]]:
    """The batch with any counts that it can sum, and its arrays of rows as [count, rows, ...]."""
    require_batch(batch)
    count, shards = whole_number("count", count), whole_number("shards", shards)
    rows = {key: value.shape[0] for key, value in batch.items() if getattr(value, "ndim", 0)}
    if len(set(rows.values())) != 1:
        raise ValueError(
            f"The arrays of the batch have these numbers of rows: {rows}. Split the batch as the "
            "loader gave it, and apply other views to each microbatch."
        )
    total = next(iter(rows.values()))
    if total % (count * shards):
        raise ValueError(
            f"{total} rows do not divide into {count} microbatches"
            + (f" on each of {shards} shards. " if shards > 1 else ". ")
            + "Plan with a row_multiple of all devices times microbatches."
        )
    each = total // (count * shards)

    def stack(value: Array) -> Array:
        rest, axes = value.shape[1:], range(1, value.ndim)
        split = reshape(value, (shards, count, each, *rest), value, [0, None, None, *axes])
        return reshape(split.swapaxes(0, 1), (count, shards * each, *rest), value, [None, 0, *axes])

    return with_counts_if_whole(batch), {key: stack(batch[key]) for key in rows}


def without_filler(batch: AnyBatch) -> dict[str, Array]:
    """The batch without the rows that hold no example.

    It is for models that average over rows or tokens by themselves, as in regression, CTC or the
    auxiliary loss of a mixture of experts. If all rows are filler, one stays, so that its rank
    still runs a backward pass: multiply that loss by 0.

    Args:
        batch: a batch.

    >>> import numpy as np
    >>> without_filler({"example_ids": np.array([4, -1, 2])})["example_ids"].tolist()
    [4, 2]
    """
    used = used_rows(batch)
    kept = used if used.any() else slice(1)
    return {
        key: value[kept] if getattr(value, "ndim", 0) else value for key, value in batch.items()
    }


def used_rows(batch: AnyBatch) -> Array:
    """[rows]: False for filler. The rows of a dummy batch have tokens but no ids, and are used."""
    require_rows(batch)
    ids = batch["example_ids"]
    used = (ids >= 0).reshape(len(ids), -1).any(1)
    for feature in segmented_features(batch):
        used = used | (batch[f"{feature}_segment_ids"] > 0).any(1)
    return used


_PER_EXAMPLE_KEYS = ("example_ids", "example_starts", "source_ids")


def zigzag(batch: Any, count: int, *, per_example: Collection[str] = ()) -> Any:
    """Cut each row into `2 * count` parts, in the order 0, last, 1, last but one, and so on.

    Split over `count` devices, each then has an early and a late part, and so as much causal
    attention to compute as the others.

    Args:
        batch: a batch, what another view made of it, or one [rows, length, ...] array.
        count: the number of devices that share a row.
        per_example: keys that you added and that must stay as they are, though their second axis is
            as long as a row.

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
    """Move the padding of each row to its front, so that generation goes on from the last slot.

    Args:
        batch: a batch.
        feature: the sequence to move, with all that is aligned with it. By default, every one.
        per_example: keys to leave as they are, though their second axis is as long as a row.

    >>> import numpy as np
    >>> batch = {"tokens": np.array([[7, 8, 0]]), "tokens_segment_ids": np.array([[1, 1, 0]])}
    >>> pad_left(batch)["tokens"].tolist()
    [[0, 7, 8]]
    """
    return _in_order(batch, feature, per_example, tokens_last)


def pad_right(
    batch: AnyBatch, feature: str | None = None, *, per_example: Collection[str] = ()
) -> dict[str, Array]:
    """Move the padding of each row to its end.

    Args:
        batch: a batch.
        feature: as in `pad_left`.
        per_example: as in `pad_left`.
    """
    return _in_order(batch, feature, per_example, tokens_first)


def _in_order(
    batch: AnyBatch,
    feature: str | None,
    per_example: Collection[str],
    order: Callable[[Array], Array],
) -> dict[str, Array]:
    features = (planned_features(batch) if feature is None else []) or [planned(batch, feature)]
    orders = {name: order(batch[f"{name}_segment_ids"]) for name in features}
    owners = {key: _feature_of(batch, key) for key in _token_keys(batch, per_example)}
    moved = {key: take_slots(batch[key], orders[f]) for key, f in owners.items() if f in orders}
    return {**batch, **moved}


def tokens_last(segments: Array) -> Array:
    """The slots of each row: first those of its padding, and then those of its tokens."""
    return argsort_rows(whole_rows(cast(segments > 0, "int32")))


def tokens_first(segments: Array) -> Array:
    return tokens_last(cast(segments == 0, "int32"))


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
        known = {*_own_keys(batch), *(key for key in keys if f"{key}_num_tokens" in batch)}
        if unclear := [key for key in keys if key not in known]:
            raise ValueError(
                f"A row has as many slots as it can have examples, so {unclear} may hold a value "
                "for either. List those with one for each example in per_example=, or pass "
                "per_example=['example_ids'] if there are none."
            )
    return keys


def _own_keys(batch: AnyBatch) -> dict[str, str]:
    """The keys that are known to have the slots of a sequence, each with that sequence."""
    ends, owners = ("", "_segment_ids", "_positions", "_entry_ids"), dict[str, str]()
    for feature in segmented_features(batch):
        owners |= {feature + end: feature for end in ends}
        owners |= {
            key: feature for key in (mask_key(batch, feature), labels_key(batch, feature)) if key
        }
    return owners


def _feature_of(batch: AnyBatch, key: str) -> str:
    """The sequence that an array of slots is laid out with."""
    if owner := _own_keys(batch).get(key):
        return owner
    sequences = planned_features(batch)
    alike = [f for f in sequences if batch[f"{f}_segment_ids"].shape == batch[key].shape[:2]]
    if usual_role(key) == "loss_mask" or f"{key}_num_tokens" in batch:
        alike = [f for f in alike if mask_key(batch, f)] or alike
    if owner := alike[0] if len(alike) == 1 else named_leader(key, alike):
        return owner
    raise ValueError(
        f"{key!r} may be aligned with any of {alike}. Start its name with that feature's, as in "
        f"'{sequences[0]}_{key}', or leave it out of the batch."
    )

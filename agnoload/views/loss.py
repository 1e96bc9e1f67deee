"""The weight of each token of a batch in the loss, and their sums over the global step."""

from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import numpy as np

from agnoload.batching.schema import Schema
from agnoload.core.fields import COUNTS, leader_among, usual_role
from agnoload.views.arrays import Array, arange, cast, checked, is_float, is_traced
from agnoload.views.segments import AnyBatch, planned_features, require_batch, segmented_features

LossMask: TypeAlias = str | Literal[False] | None
"""None for the batch's loss mask, the name of a mask that went into it, or False for none."""


def _has_slots_of(batch: AnyBatch, key: str, feature: str) -> bool:
    shape = getattr(batch.get(key), "shape", None)
    is_own = f"{key}_per_example" in batch or f"{key}_segment_ids" in batch
    return shape == batch[f"{feature}_segment_ids"].shape and not is_own


def mask_key(batch: AnyBatch, feature: str) -> str | None:
    """The key of the loss mask of `feature`, if it has one."""
    keys = [f"{feature}_loss_mask", *["loss_mask"] * (len(segmented_features(batch)) == 1)]
    return next((key for key in keys if _has_slots_of(batch, key, feature)), None)


def labels_key(batch: AnyBatch, feature: str) -> str | None:
    """The key of the labels that went into the loss mask of `feature`, if the batch holds them."""
    sequences = segmented_features(batch)
    for key in batch if mask_key(batch, feature) else ():
        if usual_role(key) == "labels" and _has_slots_of(batch, key, feature):
            alike = [name for name in sequences if _has_slots_of(batch, key, name)]
            if (
                not is_float(batch[key])
                and leader_among(key, "labels", alike, sequences) == feature
            ):
                return key
    return None


def applied_mask(batch: AnyBatch, feature: str, loss_mask: LossMask = None) -> str | None:
    """`mask_key` for a view that makes a loss. It refuses a batch with a mask of unknown role."""
    if loss_mask is False:
        return None
    for marker in (key for key in batch if key.endswith("_unknown_role")):
        name = marker.removesuffix("_unknown_role")
        raise ValueError(
            f"{name!r} is a mask of tokens, but its name does not say whether it marks those that "
            f"carry a loss. If it does, pass Batches(..., loss_mask={name!r}). If not, pass "
            f"aligned={{{name!r}: {feature!r}}}."
        )
    key = mask_key(batch, feature)
    if loss_mask is not None and not (key and _has_slots_of(batch, loss_mask, feature)):
        raise ValueError(_not_applied(loss_mask, feature))
    return key


def _not_applied(name: str, feature: str) -> str:
    return (
        f"loss_mask={name!r} is not a mask of {feature!r} in this batch. Make it with "
        f"Batches(..., loss_mask={name!r}), or pass the feature that the mask is aligned with."
    )


def slot_weights(batch: AnyBatch, feature: str, mask: str | None, count: str) -> Array:
    """[rows, length]: what each slot adds to `count`, one of `COUNTS`.

    It is float32 under a mask of floats, and otherwise bool.
    """
    segments = batch[f"{feature}_segment_ids"]
    on = batch[f"{feature}_positions"] > 0 if count == "num_next_tokens" else segments > 0
    if count == "num_row_targets":
        on = on & (arange(segments.shape[1], segments) > 0)
    if mask is None:
        return on
    return cast(batch[mask], "float32") * on if is_float(batch[mask]) else on & (batch[mask] != 0)


def loss_weights(batch: AnyBatch, feature: str, loss_mask: LossMask, count: str) -> Array:
    """`slot_weights` under the `loss_mask` argument of a view."""
    weights = slot_weights(batch, feature, applied_mask(batch, feature, loss_mask), count)
    has_counts = any(f"{loss_mask}_{kind}" in batch for kind in COUNTS)
    if not loss_mask or (has_counts and len(segmented_features(batch)) == 1):
        return weights
    # Only masks that were applied have counts. Where those do not tell, the values must.
    values = cast(batch[loss_mask], "float32")
    if usual_role(loss_mask) == "labels":
        values = cast(values >= 0, "float32")
    allowed = values > 0 if is_float(weights) or not is_float(batch[loss_mask]) else values == 1
    is_applied = (allowed | (weights == 0)).all()
    if is_traced(is_applied):
        return cast(weights, "float32") / is_applied
    return checked(weights, is_applied, _not_applied(loss_mask, feature))


def without_fractions(values: Array, weights: Array, limit: str) -> Array:
    """`values`, for a view that can only turn a token on or off. It refuses other weights."""
    if not is_float(weights):
        return values
    problem = (
        f"The loss mask has weights other than 0 and 1, and {limit}. Weigh the losses with "
        "views.next_tokens or views.shift_right, or train with agnoload's Trainer. To apply the "
        "weights yourself, pass loss_mask=False."
    )
    return checked(values, ((weights == 0) | (weights == 1)).all(), problem)


def global_count(batch: AnyBatch, feature: str, loss_mask: LossMask, count: str) -> Array:
    """The count that the batch gives or else, if it holds a whole step, the sum over its rows."""
    mask = applied_mask(batch, feature, loss_mask)
    name = mask or feature
    for key in (f"{name}_{count}", f"{loss_mask or name}_{count}"):
        if key in batch:
            return batch[key]
    if "num_examples" not in batch:
        raise ValueError(
            f"The batch has lost its scalars, among them '{name}_{count}', by which the loss is "
            "divided. Keep them, or apply this view before they are left out."
        )
    if count == "num_row_targets" and _lacks_overlap(batch, feature):
        raise ValueError(
            f"The batch has no '{name}_{count}', since its plan's rows do not overlap. Plan with "
            "chunk(..., overlap=1), or call views.add_counts(batch) first."
        )
    problem = (
        f"The batch has no '{name}_{count}', and holds only some rows of its step, so the count "
        "cannot be summed here. Apply this view to what agnoload's PyTorch or JAX loader gives, "
        "call views.add_counts(batch, total=) with a sum over all ranks, or count ahead with "
        "Batches(loss_counts=count_loss_tokens(source, mask))."
    )
    return checked(_sum(slot_weights(batch, feature, mask, count)), _is_whole(batch), problem)


def _lacks_overlap(batch: AnyBatch, feature: str) -> bool:
    return f"{feature}_num_tokens" in batch and f"{feature}_num_row_targets" not in batch


def _sum(weights: Array) -> Array:
    return cast(weights.sum(), "float32" if is_float(weights) else "int32")


def _is_whole(batch: AnyBatch, total: Callable[[Array], Array] = lambda count: count) -> Array:
    is_dummy = batch.get("step", 0) < 0  # The examples of a dummy batch have no ids.
    return ((total(_sum(batch["example_ids"] >= 0)) == batch["num_examples"]) | is_dummy).all()


def add_counts(batch: AnyBatch, total: Callable[[Array], Array] | None = None) -> dict[str, Array]:
    """The batch with the global counts that it lacks, as under `exact_lengths=False`.

    Call it before `microbatches`, or on a whole stack of them, which gets each count in every
    place. It is an error if some of the step's rows are not counted.

    Args:
        batch: a batch.
        total: a function that returns a scalar's sum over all shards, such as by an all-reduce. It
            is not needed for global `jax.Array`s, or on a single host.

    >>> from agnoload import Batches, bucket
    >>> batch = Batches([{"tokens": [7, 8]}], bucket([2], max_tokens=2))[0]
    >>> del batch["tokens_num_tokens"]
    >>> int(add_counts(batch)["tokens_num_tokens"])
    2
    """
    require_batch(batch)
    total = total or (lambda count: count)
    own, is_whole = _absent_counts(batch), _is_whole(batch, total)
    problem = (
        "The rows that were counted are not those of one whole step. Call add_counts before "
        "microbatches, and for one rank's rows pass total=, a function that sums over all ranks."
    )
    # In sorted order, so that all ranks make the same calls to `total`.
    counts = {key: checked(total(own[key]), is_whole, problem) for key in sorted(own)}
    if batch["step"].ndim:
        zeros = batch["step"] * 0
        counts = {
            key: cast(zeros, "float32" if is_float(n) else "int32") + n for key, n in counts.items()
        }
    return {**batch, **counts}


def with_counts_if_whole(batch: AnyBatch) -> AnyBatch:
    """For rows that are about to be split, after which their counts can no longer be summed."""
    if not {"step", "num_examples", "example_ids"} <= batch.keys() or batch["step"].ndim:
        return batch
    if not (own := _absent_counts(batch, as_planned=True)):
        return batch
    is_whole = _is_whole(batch)
    if not is_traced(is_whole) and not is_whole:
        return batch
    return {**batch, **{key: checked(count, is_whole, "") for key, count in own.items()}}


def _absent_counts(batch: AnyBatch, *, as_planned: bool = False) -> dict[str, Array]:
    """The counts that the batch lacks, over the rows that it holds.

    With `as_planned`, row targets are left out where the plan is known to have no overlap.
    """
    if batch["step"].ndim:
        parts = [
            _absent_counts({key: value[number] for key, value in batch.items()})
            for number in range(len(batch["step"]))
        ]
        return {key: sum(part[key] for part in parts) for key in parts[0]}
    own = {}
    for feature in planned_features(batch):
        mask = mask_key(batch, feature)
        masks = {feature: None} | {
            name: mask for name in (mask, labels_key(batch, feature)) if name
        }
        for name, applied in masks.items():
            for count in COUNTS[: 2 if as_planned and _lacks_overlap(batch, feature) else 3]:
                if f"{name}_{count}" not in batch:
                    own[f"{name}_{count}"] = _sum(slot_weights(batch, feature, applied, count))
    for key in batch:
        name = key.removesuffix("_lengths")
        if name != key and name in batch and f"{name}_num_tokens" not in batch:
            own.setdefault(f"{name}_num_tokens", _sum(batch[key]))
    return own


def counts_by_row(batch: AnyBatch, schema: Schema) -> dict[str, Array]:
    """For loaders: what each row of a NumPy batch adds to each of `schema.missing_counts`.

    A count is left out if the batch has it, or no longer has the arrays that it is a sum of.
    """
    found = {}
    for key in (key for key in schema.missing_counts if key not in batch):
        count = next(kind for kind in COUNTS if key.endswith(f"_{kind}"))
        name = key.removesuffix(f"_{count}")
        feature = name if name in schema.planned else schema.features[name].follows or name
        mask = None if name == feature else schema.loss_masks[feature]
        layout = batch if feature in schema.with_segments else _from_lengths(batch, feature, mask)
        if {f"{feature}_segment_ids", f"{feature}_positions", mask} - {None} <= layout.keys():
            weights = slot_weights(layout, feature, mask, count)
            found[key] = weights.sum(1, np.float64 if is_float(weights) else np.int64)
    return found


def _from_lengths(batch: AnyBatch, feature: str, mask: str | None) -> AnyBatch:
    """A batch under `lengths_only`, with the slots that are real and those that start nothing."""
    if not {f"{feature}_lengths", mask} - {None} <= batch.keys():
        return {}
    lengths = batch[f"{feature}_lengths"].reshape(len(batch[f"{feature}_lengths"]), -1)
    ends = lengths.cumsum(1)
    real = np.arange(batch[mask].shape[1] if mask else ends.max(initial=0)) < ends[:, -1:]
    later = real.copy()
    later[np.nonzero(lengths)[0], (ends - lengths)[lengths > 0]] = False
    return {**batch, f"{feature}_segment_ids": real, f"{feature}_positions": later}


def with_totals(batch: AnyBatch, totals: Mapping[str, Array]) -> dict[str, Array]:
    """A NumPy batch with these sums of `counts_by_row`, in the types that `Batches` gives them."""
    whole = getattr(batch.get("step"), "dtype", np.int32)
    counts = {key: np.array(n, np.float32 if is_float(n) else whole) for key, n in totals.items()}
    return {**batch, **counts}

"""Which tokens of a batch carry a loss, and how many of them the global step has."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from agnoload.core.fields import COUNTS
from agnoload.views.arrays import Array, arange, cast, checked
from agnoload.views.keys import AnyBatch, planned_features, require_batch

LossMask: TypeAlias = str | Literal[False] | None
"""None for the masks that `Batches` settled on, the name of one of them, or False for none."""


def masks_of(batch: AnyBatch, feature: str, loss_mask: LossMask = None) -> list[str]:
    """The key of the loss mask of `feature`, if it has one."""
    if loss_mask is False:
        return []
    for name in (
        key.removesuffix("_unknown_role") for key in batch if key.endswith("_unknown_role")
    ):
        raise ValueError(
            f"{name!r} is a mask of tokens, but its name does not say whether it marks those that "
            f"carry a loss. If it does, pass Batches(..., loss_mask={name!r}). If not, pass "
            f"aligned={{{name!r}: {feature!r}}}."
        )
    return [key for key, owner in mask_owners(batch).items() if owner == feature]


def mask_owners(batch: AnyBatch) -> dict[str, str]:
    """Every loss mask of the batch, with the feature that it belongs to."""
    names = planned_features(batch)
    owners = {f"{name}_loss_mask": name for name in names if f"{name}_loss_mask" in batch}
    return {"loss_mask": names[0]} if len(names) == 1 and "loss_mask" in batch else owners


def loss_slots(batch: AnyBatch, feature: str, masks: list[str], count: str) -> Array:
    """[rows, length]: True in the slots that `count`, one of `COUNTS`, counts."""
    segments = batch[f"{feature}_segment_ids"]
    on = batch[f"{feature}_positions"] > 0 if count == "num_next_tokens" else segments > 0
    if count == "num_row_targets":
        on = on & (arange(segments.shape[1], segments) > 0)
    for mask in masks:
        on = on & (batch[mask] != 0)
    return on


def global_count(batch: AnyBatch, feature: str, masks: list[str], count: str) -> Array:
    name = masks[0] if masks else feature
    key = f"{name}_{count}"
    if key not in batch and count == "num_row_targets" and f"{name}_num_tokens" in batch:
        raise ValueError(
            f"The batch has no {key!r}, since its plan's rows do not overlap. Plan with "
            "chunk(..., overlap=1), or call views.add_counts(batch) first."
        )
    if key not in batch:
        raise ValueError(
            f"The batch has no {key!r}, since it could not be known before all hosts had read "
            "their rows. Call views.add_counts(batch) first, on the arrays of the whole step, or "
            "with total= to add up over ranks."
        )
    return batch[key]


def add_counts(batch: AnyBatch, total: Callable[[Array], Array] | None = None) -> dict[str, Array]:
    """The batch with the global counts that it lacks, as under `exact_lengths=False`.

    Call it before `microbatches`, or on a whole stack of them, which gets each count in every
    place. It is an error if some of the step's rows are not counted.

    Args:
        total: adds a scalar up over all shards, as an all-reduce does. It is not needed for global
            `jax.Array`s, or on a single host.

    >>> from agnoload import Batches, bucket
    >>> batch = Batches([{"tokens": [7, 8]}], bucket([2], max_tokens=2))[0]
    >>> del batch["tokens_num_tokens"]
    >>> int(add_counts(batch)["tokens_num_tokens"])
    2
    """
    require_batch(batch)
    own = _own_counts(batch)

    def add_up(key: str) -> Array:
        local = cast(own[key], "int32")
        return local if total is None else total(local)

    is_made_up = batch["step"] < 0  # The examples of a dummy batch have no ids.
    is_whole = ((add_up("num_examples") == batch["num_examples"]) | is_made_up).all()
    problem = (
        "The rows that were counted are not those of one whole step. Call add_counts before "
        "microbatches, and for one rank's rows pass total=, a function that sums over all ranks."
    )
    # In sorted order, so that all ranks make the same calls to `total`.
    counts = {key: checked(add_up(key), is_whole, problem) for key in sorted(own.keys() - batch)}
    if is_made_up.ndim:
        zeros = cast(batch["step"] * 0, "int32")
        counts = {key: zeros + count for key, count in counts.items()}
    return {**batch, **counts}


def _own_counts(batch: AnyBatch) -> dict[str, Array]:
    """`num_examples` and the counts that the batch lacks, over the rows that it holds."""
    if "step" in batch and batch["step"].ndim:
        parts = [
            _own_counts({key: value[number] for key, value in batch.items()})
            for number in range(len(batch["step"]))
        ]
        return {key: sum(part[key] for part in parts) for key in parts[0]}
    own = {"num_examples": batch["example_ids"] >= 0}
    for feature in planned_features(batch):
        masks = masks_of(batch, feature)
        for name, applied in [(feature, []), *((mask, masks) for mask in masks)]:
            for count in COUNTS:
                if f"{name}_{count}" not in batch:
                    own[f"{name}_{count}"] = loss_slots(batch, feature, applied, count)
    for key in batch:
        name = key.removesuffix("_lengths")
        if name != key and name in batch and f"{name}_num_tokens" not in batch:
            own.setdefault(f"{name}_num_tokens", batch[key])
    return {key: values.sum() for key, values in own.items()}

"""Looking up the keys that `Batches` adds, with errors that say what the batch does hold."""

from collections.abc import Mapping
from typing import TypeAlias

from agnoload.views.arrays import Array

AnyBatch: TypeAlias = Mapping[str, Array]
"""A batch from `Batches` or from any adapter."""


def planned_features(batch: AnyBatch) -> list[str]:
    return [key.removesuffix("_segment_ids") for key in batch if key.endswith("_segment_ids")]


def planned(batch: AnyBatch, feature: str | None) -> str:
    """`feature` if it has segments. None stands for the only one that has."""
    names = planned_features(batch)
    if feature is None and len(names) == 1:
        return names[0]
    if feature is not None and feature in names:
        return feature
    if not names:
        raise ValueError(
            f"The batch has the keys {list(batch)}, but no segment ids. Pass it as the loader "
            "gave it, before any renaming."
        )
    raise ValueError(f"feature={feature!r} names no planned feature. Pass one of {names}.")


def is_packed(batch: AnyBatch) -> bool:
    return len(batch["example_ids"].shape) == 2


def loss_tokens(
    batch: AnyBatch, feature: str, loss_mask: str | None, *, first: bool
) -> tuple[Array, Array]:
    """The slots whose tokens are predicted, and their global count.

    `first` says whether the first token of a segment is predicted too.
    """
    on = batch[f"{feature}_segment_ids" if first else f"{feature}_positions"] > 0
    suffix = "num_tokens" if first else "num_next_tokens"
    if loss_mask is None:
        return on, batch[f"{feature}_{suffix}"]
    if f"{loss_mask}_{suffix}" not in batch or loss_mask in planned_features(batch):
        raise ValueError(
            f"The batch has no global count for loss_mask={loss_mask!r}. "
            f"Make it with Batches(..., loss_mask={loss_mask!r})."
        )
    if batch[loss_mask].shape != on.shape:
        raise ValueError(
            f"loss_mask={loss_mask!r} has shape {tuple(batch[loss_mask].shape)}, but {feature!r} "
            f"has {tuple(on.shape)}. Pass the feature that the mask is aligned with."
        )
    return on & (batch[loss_mask] != 0), batch[f"{loss_mask}_{suffix}"]

"""Looking up the keys that `Batches` adds, with errors that say what the batch does hold."""

from collections.abc import Mapping
from typing import TypeAlias

from agnoload.views.arrays import Array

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
    require_batch(batch)
    return len(batch["example_ids"].shape) == 2

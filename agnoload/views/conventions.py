"""A batch under the keys that Tensor2Tensor and MaxText expect."""

from agnoload.views.arrays import Array
from agnoload.views.keys import AnyBatch, planned, segmented_features
from agnoload.views.loss import LossMask, masks_of
from agnoload.views.shifting import ShiftedRows, next_targets


def t2t(batch: AnyBatch, *, scalars: bool = True) -> dict[str, Array]:
    """The same arrays, with Tensor2Tensor's names `f_segmentation` and `f_position`.

    Args:
        scalars: False leaves out the step and the counts, for code that splits every array by rows.
    """
    names = {}
    for name in segmented_features(batch):
        names[f"{name}_segment_ids"] = f"{name}_segmentation"
        names[f"{name}_positions"] = f"{name}_position"
    if taken := sorted(set(names.values()) & set(batch)):
        raise ValueError(f"The batch already has a key {taken[0]!r}. Rename or remove it first.")
    return {names.get(key, key): value for key, value in batch.items() if scalars or value.ndim}


def maxtext(
    batch: AnyBatch | ShiftedRows, feature: str | None = None, *, loss_mask: LossMask = None
) -> dict[str, Array]:
    """MaxText's six arrays: `targets` are shifted left, with segment 0 where there is no loss."""
    if isinstance(batch, ShiftedRows):
        if feature is not None or loss_mask is not None:
            raise ValueError("These rows are shifted. Pass feature and loss_mask to shift_rows.")
        inputs, targets, on, _, segments, positions = batch
    else:
        feature = planned(batch, feature)
        targets, on = next_targets(batch, feature, masks_of(batch, feature, loss_mask))
        inputs, segments, positions = (
            batch[feature + k] for k in ("", "_segment_ids", "_positions")
        )
    return {
        "inputs": inputs,
        "inputs_segmentation": segments,
        "inputs_position": positions,
        "targets": targets,
        "targets_segmentation": segments * (on > 0),
        "targets_position": positions,
    }

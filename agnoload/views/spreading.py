"""From one value for each example to one for each of its tokens."""

from agnoload.views.arrays import Array, sharded_like, take_slots, where, whole_rows
from agnoload.views.keys import AnyBatch, is_packed, planned


def per_token(
    batch: AnyBatch, values: str | Array, feature: str | None = None, *, pad_value: float = 0
) -> Array:
    """[rows, length, ...]: in each slot, the value of the example that the slot belongs to.

    Args:
        values: the key of a per-example value, such as `"source_ids"`, or an array whose leading
            axes are those of `example_ids`.
        pad_value: for the slots that are padding.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9], "label": 4}, {"tokens": [5, 6], "label": 3}]
    >>> batch = Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0]
    >>> per_token(batch, "label", pad_value=-1).tolist()
    [[4, 4, 4, 3, 3, -1]]
    """
    segments = batch[f"{planned(batch, feature)}_segment_ids"]
    if isinstance(values, str):
        if values not in batch:
            raise ValueError(
                f"The batch has no {values!r}. Pass one of {sorted(batch)}, or for each example's "
                "source make it with Batches(..., extra_keys=['source_ids'])."
            )
        values = batch[values]
    wanted = tuple(batch["example_ids"].shape)
    if tuple(values.shape[: len(wanted)]) != wanted:
        raise ValueError(
            f"The values have shape {tuple(values.shape)}. Pass one for each example, as in "
            f"example_ids: {wanted}."
        )
    by_segment = whole_rows(values if is_packed(batch) else values[:, None])
    spread = take_slots(by_segment, whole_rows(segments - 1).clip(0, None))
    return where(segments > 0, sharded_like(spread, segments), pad_value)

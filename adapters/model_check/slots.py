"""Which keys of a batch share their slots, so that tokens can be cut or moved in all of them."""

import numpy as np

from agnoload.batching.batches import Batch
from agnoload.batching.mask_names import usual_feature
from agnoload.batching.schema import Schema
from agnoload.views.keys import is_packed, planned_features, segmented_features
from agnoload.views.loss import mask_owners


def follows(schema: Schema, key: str) -> str | None:
    """The sequence whose slots a key has, or None if it has a value for each example."""
    if key in schema.per_example_keys:
        return None
    if key in schema.features:
        return schema.features[key].follows or key
    return key.removesuffix("_segment_ids").removesuffix("_positions")


def leader(batch: Batch, name: str) -> str:
    """The sequence itself, or for a mask whose lengths were planned, the one that it lies beside.

    Only the leader's segment ids leave out what an `attention_mask` marks as padding.
    """
    planned = planned_features(batch)
    if name in planned:
        return name
    return mask_owners(batch).get(name) or usual_feature(name, planned) or name


def starting_their_rows(schema: Schema, batch: Batch) -> Batch:
    """The batch with all padding after the tokens. A packed batch stays as it is."""
    if is_packed(batch):
        return batch
    moved, leaders = dict(batch), {name: leader(batch, name) for name in segmented_features(batch)}
    for name in planned_features(batch):
        is_padding = batch[f"{name}_segment_ids"] == 0
        if not (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
            continue
        slots = np.arange(len(is_padding))[:, None], is_padding.argsort(axis=1, kind="stable")
        for key, values in batch.items():
            if values.ndim > 1 and leaders.get(follows(schema, key) or "") == name:
                moved[key] = values[slots]
    return moved

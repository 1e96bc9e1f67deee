"""Which keys of a batch share their slots, so that tokens can be cut or moved in all of them."""

import re

import numpy as np

from agnoload.batching.batches import Batch
from agnoload.batching.schema import Schema
from agnoload.views.segments import is_packed, planned_features


def follows(schema: Schema, key: str) -> str | None:
    """The sequence whose slots a key has, or None if it has a value for each example."""
    if key in schema.per_example_keys:
        return None
    if key in schema.features:
        return schema.features[key].follows or key
    return re.sub("_(segment_ids|positions|entry_ids)$", "", key)


def starting_their_rows(schema: Schema, batch: Batch) -> Batch:
    """The batch with all padding after the tokens. A packed batch stays as it is."""
    if is_packed(batch):
        return batch
    moved = dict(batch)
    for name in planned_features(batch):
        is_padding = batch[f"{name}_segment_ids"] == 0
        if not (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
            continue
        slots = np.arange(len(is_padding))[:, None], is_padding.argsort(axis=1, kind="stable")
        for key, values in batch.items():
            if values.ndim > 1 and follows(schema, key) == name:
                moved[key] = values[slots]
    return moved

"""Choosing among the rows of a batch: microbatches, and the rows that are not filler."""

from agnoload.core.checks import whole_number
from agnoload.views.arrays import Array, library, reshape
from agnoload.views.keys import AnyBatch, require_batch, require_rows, segmented_features


def microbatches(batch: AnyBatch, count: int, *, shards: int = 1) -> list[dict[str, Array]]:
    """Split the rows into `count` batches of one shape. Each keeps the step's global counts.

    So add their losses and gradients up; do not average them.

    Args:
        shards: for global `jax.Array`s, the number of parts that their rows are sharded into.
            Every microbatch then takes rows from every part, and no row leaves its device.

    >>> import numpy as np
    >>> batch = {"example_ids": np.arange(8), "num_examples": np.array(8)}
    >>> [part["example_ids"].tolist() for part in microbatches(batch, 2, shards=2)]
    [[0, 1, 4, 5], [2, 3, 6, 7]]
    """
    stacks = _stack_rows(batch, count, shards)
    return [
        {key: stacks[key][number] if key in stacks else value for key, value in batch.items()}
        for number in range(count)
    ]


def stack_microbatches(batch: AnyBatch, count: int, *, shards: int = 1) -> dict[str, Array]:
    """The same microbatches as one dict of [count, rows, ...] arrays, for `lax.scan`.

    Scalars are repeated to [count], so that every slice is a whole batch.
    """
    stacks = _stack_rows(batch, count, shards)
    return {
        key: stacks[key] if key in stacks else library(value).stack([value] * count)
        for key, value in batch.items()
    }


def _stack_rows(batch: AnyBatch, count: int, shards: int) -> dict[str, Array]:
    """The arrays that have rows, as [count, rows, ...]."""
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

    return {key: stack(batch[key]) for key in rows}


def without_filler(batch: AnyBatch) -> dict[str, Array]:
    """The batch without the rows that hold no example. Its shape varies, so this is not for `jit`.

    It is for models that cannot be told to ignore a row. If all rows are filler, one stays, so
    that its rank still runs a backward pass: multiply that loss by 0.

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

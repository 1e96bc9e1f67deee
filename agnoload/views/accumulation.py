"""One step in several parts, for gradient accumulation."""

from agnoload.checks import whole_number
from agnoload.views.arrays import Array
from agnoload.views.keys import AnyBatch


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

    def part(value: Array, number: int) -> Array:
        rest = value.shape[1:]
        return value.reshape(shards, count, each, *rest)[:, number].reshape(shards * each, *rest)

    return [
        {key: part(value, number) if key in rows else value for key, value in batch.items()}
        for number in range(count)
    ]

"""Which tokens may attend to which, as dense masks or in the forms that kernels take."""

from typing import Any

import numpy as np

from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra
from agnoload.planning.plan import Plan
from agnoload.planning.step import check_shard
from agnoload.views.arrays import Array, arange, cast, checked, library, sharded_like, whole_rows
from agnoload.views.loss import applied_mask, slot_weights
from agnoload.views.segments import (
    OUT_OF_ORDER,
    AnyBatch,
    has_places,
    is_in_order,
    is_prepacked,
    planned,
    roll,
)
from agnoload.views.targets import ShiftedRows


def _as_batch(batch: AnyBatch | ShiftedRows) -> AnyBatch:
    if isinstance(batch, ShiftedRows):
        return {"tokens_segment_ids": batch.segment_ids, "tokens_positions": batch.positions}
    return batch


def _pairs(queries: Array, keys: Array) -> tuple[Array, Array]:
    """Two [rows, length] arrays, shaped to broadcast to [rows, 1, query length, key length]."""
    return queries[:, None, :, None], whole_rows(keys)[:, None, None, :]


def self_mask(batch: AnyBatch | ShiftedRows, feature: str | None = None) -> Array:
    """A bool mask of [rows, 1, length, length], True where a query and a key share a segment.

    Padding sees padding, so that no softmax is over nothing.

    Args:
        batch: a batch, or the result of `shift_rows`.
        feature: the sequence, if the batch has several.
    """
    batch = _as_batch(batch)
    feature = planned(batch, feature)
    return cross_mask(batch, queries=feature, keys=feature)


def causal_mask(batch: AnyBatch | ShiftedRows, feature: str | None = None) -> Array:
    """`self_mask`, without the keys whose position is after the query's.

    Args:
        batch: a batch, or the result of `shift_rows`.
        feature: the sequence, if the batch has several.

    >>> causal_mask({"tokens_segment_ids": np.array([[1, 1, 2]])})[0, 0].astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    batch = _as_batch(batch)
    feature = planned(batch, feature)
    segments = batch[f"{feature}_segment_ids"]
    slots = arange(segments.shape[1], segments)
    # Padding has no positions, so its slots stand in for them.
    order = batch.get(f"{feature}_positions", slots) * (segments > 0) + slots * (segments == 0)
    query, key = _pairs(order, order)
    return self_mask(batch, feature) & (key <= query)


def prefix_mask(batch: AnyBatch, feature: str | None = None) -> Array:
    """`causal_mask` for a prefix language model, in which the prefix also sees all of itself.

    An example's prefix is what comes before its first token that carries a loss.

    Args:
        batch: a batch with a loss mask.
        feature: the sequence, if the batch has several.

    >>> from agnoload import Batches, bucket
    >>> source = [{"tokens": [7, 8, 9], "mask": [0, 0, 1]}]
    >>> batch = Batches(source, bucket([3], max_tokens=3), loss_mask="mask")[0]
    >>> prefix_mask(batch)[0, 0].astype(int).tolist()
    [[1, 1, 0], [1, 1, 0], [1, 1, 1]]
    """
    feature = planned(batch, feature)
    if not (mask := applied_mask(batch, feature)):
        raise ValueError(
            f"{feature!r} has no loss mask to show where each prefix ends. Make the batches with "
            "join=[inputs, targets], or with loss_mask=."
        )
    causal, on = causal_mask(batch, feature), slot_weights(batch, feature, mask, "num_tokens") > 0
    is_prefix = ~(causal & _pairs(on, on)[1]).any(3)[:, 0]
    return causal | (self_mask(batch, feature) & _pairs(is_prefix, is_prefix)[1])


def cross_mask(batch: AnyBatch, *, queries: str, keys: str) -> Array:
    """A bool mask of [rows, 1, query length, key length], True within an example.

    Padding sees padding. A query has no key if its example is empty in `keys`, or if it is padding
    and `keys` has none. JAX then averages over the whole row, so zero the result where
    `mask.any(-1)` is False. Rows that another tool packed are refused.

    Args:
        batch: a batch.
        queries: the feature that attends, such as `"targets"`.
        keys: the feature that it attends to, such as `"inputs"`.
    """
    query, key = _pairs(*_paired_segments(batch, queries, keys))
    return query == key


def _paired_segments(batch: AnyBatch, queries: str, keys: str) -> tuple[Array, Array]:
    queries, keys = planned(batch, queries), planned(batch, keys)
    for name in (f for f in (queries, keys) if queries != keys and is_prepacked(batch, f)):
        raise ValueError(
            f"Another tool has packed several examples into each of {name!r}, and the batch does "
            f"not say which segments of {queries!r} and {keys!r} pair up. Give the source one "
            "pair in each example, and pack them with agnoload.pack."
        )
    return batch[f"{queries}_segment_ids"], batch[f"{keys}_segment_ids"]


def splash_segment_ids(
    batch: AnyBatch | ShiftedRows, feature: str | None = None, *, keys: str | None = None
) -> Any:
    """The `SegmentIds(q, kv)` of splash attention, each [rows, length], for `vmap` over rows.

    Args:
        batch: a batch, or the result of `shift_rows`.
        feature: the sequence, if the batch has several.
        keys: for cross attention, the feature that `feature` attends to.
    """
    with needs_extra("jax"):
        from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds
    batch = _as_batch(batch)
    feature = planned(batch, feature)
    query, key = _paired_segments(batch, feature, keys or feature)
    return SegmentIds(q=query, kv=whole_rows(key))


def cu_seqlens(
    batch: AnyBatch | ShiftedRows, feature: str | None = None, *, size: int | None = None
) -> Array:
    """int32 offsets of the segments in the flattened rows, for variable-length kernels.

    Each row gives `max_segments` sequences (1 if not packed), some of them empty, and then its
    padding as one more. So the size depends on the shape alone, and every slot is in a sequence.
    Pass the row length as the kernel's longest sequence.

    The offsets of two features pair up for cross attention, unless padding comes before a token, as
    after `pad_left`. Each run of slots is then a sequence, and `size` may have to be larger.

    Args:
        batch: a batch, or the result of `shift_rows`.
        feature: the sequence, if the batch has several.
        size: the number of sequences, such as `max_sequences(plan)`, for a kernel that takes memory
            even for empty ones. Each row then gives only the examples that it has and its padding,
            and the empty sequences come last. The result of `shift_rows` needs it, and so do
            concatenated data and rows that another tool packed.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> cu_seqlens(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0]).tolist()
    [0, 3, 5, 6]
    """
    if isinstance(batch, ShiftedRows):
        if size is None:
            raise ValueError(
                "Shifted rows do not say how many segments a row can have. Pass "
                "size=views.max_sequences(plan, shards), or twice the rows across documents."
            )
        # Their segment ids alone tell how many sequences each row has.
        no_ids = library(batch.segment_ids).full_like(whole_rows(batch.segment_ids)[:, :1], -1)
        batch = {**_as_batch(batch), "example_ids": no_ids}
    feature = planned(batch, feature)
    if size is None and is_prepacked(batch, feature):
        raise ValueError(
            f"The data in {feature!r} are concatenated, or were packed by another tool, so the "
            "plan does not say how many segments a row can have. Pass size=, the rows times one "
            "more than the most documents in a row."
        )
    keys = f"{feature}_segment_ids", f"{feature}_positions", "example_ids"
    segments, positions, ids = (sharded_like(batch[key], batch[key], []) for key in keys)
    xp, (rows, length) = library(segments), segments.shape
    ids = ids if has_places(batch) else ids[:, None]
    if size is None:
        size, examples = rows * (ids.shape[1] + 1), xp.full_like(segments[:, 0], ids.shape[1])
    else:
        size = whole_number("size", size)
        examples = xp.maximum((ids >= 0).sum(1), xp.amax(segments, 1))
    padding = (examples + 1).cumsum(0)[:, None] - 1
    by_example = xp.where(segments > 0, padding - examples[:, None] + segments - 1, padding)
    # With padding ahead of a token, as after `pad_left`, each run of slots is a sequence instead.
    starts = (segments != roll(segments, -1)) | (arange(length, segments) == 0)
    by_run = starts.reshape(-1).cumsum(0) - 1
    ends_rows = (by_example[:, 1:] >= by_example[:, :-1]).all()
    sequences = xp.where(ends_rows, by_example.reshape(-1), by_run)
    offsets = cast(xp.searchsorted(sequences, arange(size + 1, sequences)), "int32")
    too_few = f"The rows hold more than {size} sequences. Pass a larger size=."
    offsets = checked(offsets, is_in_order(segments, positions), OUT_OF_ORDER)
    return checked(offsets, sequences[-1] < size, too_few)


def max_sequences(plan: Plan, shards: int = 1) -> int:
    """The least `size` for `cu_seqlens` that holds every step. It goes through the plan once.

    A plan does not see the segments of concatenated data, or of rows that another tool packed.
    Choose a `size` for those yourself: `cu_seqlens` refuses one that is too small.

    Args:
        plan: the plan of the batches.
        shards: the number of parts that a step's rows are split into: ranks times microbatches.

    >>> from agnoload import pack
    >>> max_sequences(pack([4, 1, 1, 1, 1], max_tokens=8, row_length=4))
    7
    """
    most = 0
    for step in plan:
        each = step.num_rows // check_shard(0, shards, [step.num_rows])[1]
        most = max(most, int(np.bincount(step.rows // each, minlength=1).max()) + each)
    return most

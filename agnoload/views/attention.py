"""Which tokens may attend to which, as dense masks or as offsets for variable-length kernels."""

from agnoload.views.arrays import Array, arange, cast, library
from agnoload.views.keys import AnyBatch, is_packed, planned


def self_mask(batch: AnyBatch, feature: str | None = None) -> Array:
    """[rows, 1, length, length], True where a query may see a key: within its segment.

    Padding sees padding, so that no softmax is over nothing.
    """
    feature = planned(batch, feature)
    return cross_mask(batch, queries=feature, keys=feature)


def causal_mask(batch: AnyBatch, feature: str | None = None) -> Array:
    """`self_mask`, without the keys that come after the query.

    >>> import numpy as np
    >>> causal_mask({"tokens_segment_ids": np.array([[1, 1, 2]])})[0, 0].astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    mask = self_mask(batch, feature)
    return library(mask).tril(mask)


def cross_mask(batch: AnyBatch, *, queries: str, keys: str) -> Array:
    """[rows, 1, query length, key length], True where both belong to one example or are padding.

    A query has no key if its example is empty in `keys`, or if it is padding and `keys` has none.
    Some libraries then attend to the whole row, so zero the result where `mask.any(-1)` is False.
    """
    asking, asked = (batch[f"{planned(batch, name)}_segment_ids"] for name in (queries, keys))
    return asking[:, None, :, None] == asked[:, None, None, :]


def cu_seqlens(batch: AnyBatch, feature: str | None = None) -> Array:
    """int32 offsets of the segments in the flattened [rows * length] tokens.

    Each row gives `max_segments` sequences (1 if not packed), some of them empty, and then its
    padding as one more. So the size depends on the shape alone, every slot is in a sequence, and
    the offsets of two features pair up for cross attention. No sequence is longer than the row.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> cu_seqlens(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0]).tolist()
    [0, 3, 5, 6]
    """
    segments = batch[f"{planned(batch, feature)}_segment_ids"]
    xp, rows = library(segments), segments.shape[0]
    per_row = 1 + (batch["example_ids"].shape[1] if is_packed(batch) else 1)
    within_row = xp.where(segments > 0, segments, per_row) - 1
    sequence = arange(rows, segments)[:, None] * per_row + within_row
    offsets = xp.searchsorted(sequence.reshape(-1), arange(rows * per_row + 1, sequence))
    return cast(offsets, "int32")

"""Inputs, targets and weights for predicting tokens, also under other code bases' keys."""

from typing import NamedTuple

from agnoload.core.checks import flag, whole_number
from agnoload.views.arrays import (
    Array,
    arange,
    cast,
    checked,
    library,
    sharded_like,
    where,
    whole_rows,
)
from agnoload.views.loss import LossMask, global_count, loss_weights, without_fractions
from agnoload.views.segments import (
    OUT_OF_ORDER,
    AnyBatch,
    from_neighbours,
    input_tokens,
    is_in_order,
    planned,
    segmented_features,
)


class Shifted(NamedTuple):
    """What a decoder reads and predicts. The feature's segment ids and positions still apply.

    Attributes:
        inputs: [rows, length].
        targets: [rows, length], what to predict in each slot; 0 where the weight is.
        weights: [rows, length] float32, what the prediction counts for. Without a mask of floats
            it is 1 or 0.
        num_targets: the sum of the weights over the whole global step.
    """

    inputs: Array
    targets: Array
    weights: Array
    num_targets: Array

    def loss(self, per_token: Array) -> Array:
        """These rows' share of the step's mean loss, from losses of shape [rows, length].

        The shares of all shards and microbatches add up to the mean. Without targets it is 0.
        """
        return _share_of_mean(per_token, self.weights, self.num_targets)


class ShiftedRows(NamedTuple):
    """The fields of `Shifted` for rows that are one slot shorter, and what the model attends by.

    Attributes:
        segment_ids: [rows, length], from 1; 0 is padding.
        positions: [rows, length], from 0 in each segment.
    """

    inputs: Array
    targets: Array
    weights: Array
    num_targets: Array
    segment_ids: Array
    positions: Array

    def loss(self, per_token: Array) -> Array:
        """These rows' share of the step's mean loss, as in `Shifted.loss`."""
        return _share_of_mean(per_token, self.weights, self.num_targets)


def _share_of_mean(per_token: Array, weights: Array, count: Array) -> Array:
    if per_token.shape != weights.shape:
        raise ValueError(
            f"The losses have shape {tuple(per_token.shape)}. Pass one for each slot, "
            f"unreduced: {tuple(weights.shape)}."
        )
    counted = library(per_token).where(weights > 0, per_token, 0) * weights
    # Compiled code reports an error by a count of -1. Dividing by 0 keeps that from being missed.
    return counted.sum() / cast((count + (count == 0)) * (count >= 0), "float32")


def next_tokens(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: LossMask = None
) -> Shifted:
    """For a language model: each token predicts the next one of its segment.

    Only tokens that carry a loss are predicted.

    Args:
        batch: a batch.
        feature: the sequence, if the batch has several.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = next_tokens(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0])
    >>> view.inputs.tolist(), view.targets.tolist(), int(view.num_targets)
    ([[7, 8, 9, 5, 6, 0]], [[8, 9, 0, 6, 0, 0]], 3)
    """
    feature = planned(batch, feature)
    inputs, (targets, weights) = (
        input_tokens(batch, feature),
        next_targets(batch, feature, loss_mask),
    )
    count = global_count(batch, feature, loss_mask, "num_next_tokens")
    return Shifted(inputs, targets, cast(weights, "float32"), count)


def next_targets(batch: AnyBatch, feature: str, loss_mask: LossMask) -> tuple[Array, Array]:
    """The token that each slot predicts, or 0, and the weight of that prediction."""
    weights = loss_weights(batch, feature, loss_mask, "num_next_tokens")
    has_next, tokens, weights = from_neighbours(batch, feature, 1, batch[feature], weights)
    weights = weights * has_next
    return where(weights > 0, tokens, 0), weights


def shift_right(
    batch: AnyBatch, feature: str | None = None, *, bos: int, loss_mask: LossMask = None
) -> Shifted:
    """For a decoder that predicts every token: each segment's inputs start with `bos`.

    Args:
        batch: a batch.
        feature: the sequence, if the batch has several.
        bos: the id of the token that predicts a segment's first.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = shift_right(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0], bos=1)
    >>> view.inputs.tolist(), view.targets.tolist(), int(view.num_targets)
    ([[1, 7, 8, 1, 5, 0]], [[7, 8, 9, 5, 6, 0]], 5)
    """
    feature, bos = planned(batch, feature), whole_number("bos", bos, 0)
    tokens = input_tokens(batch, feature)
    weights = loss_weights(batch, feature, loss_mask, "num_tokens")
    has_previous, previous = from_neighbours(batch, feature, -1, tokens)
    inputs = where(batch[f"{feature}_segment_ids"] > 0, where(has_previous, previous, bos), tokens)
    count = global_count(batch, feature, loss_mask, "num_tokens")
    return Shifted(inputs, where(weights > 0, tokens, 0), cast(weights, "float32"), count)


def shift_rows(
    batch: AnyBatch,
    feature: str | None = None,
    *,
    across_documents: bool = False,
    loss_mask: LossMask = None,
) -> ShiftedRows:
    """Rows of T + 1 tokens, as from `chunk(overlap=1)`, as T inputs and T targets.

    The result stands in for the batch in `self_mask`, `causal_mask`, `splash_segment_ids`,
    `cu_seqlens`, `maxtext` and `zigzag`. Hugging Face models shift by themselves, so give
    `hf_packed` the unshifted batch.

    Args:
        batch: a batch.
        feature: the sequence, if the batch has several.
        across_documents: treat each row as one sequence. A token then sees the documents before its
            own, and the last token of one predicts the first of the next.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = shift_rows(Batches(source, pack([3, 2], max_tokens=5, row_length=5))[0])
    >>> view.inputs.tolist(), view.targets.tolist(), view.segment_ids.tolist()
    ([[7, 8, 9, 5]], [[8, 9, 0, 6]], [[1, 1, 1, 2]])
    """
    feature, across = planned(batch, feature), flag("across_documents", across_documents)
    tokens = input_tokens(batch, feature)
    segments, positions = batch[f"{feature}_segment_ids"], batch[f"{feature}_positions"]
    kind = "num_row_targets" if across else "num_next_tokens"
    weights = loss_weights(batch, feature, loss_mask, kind)
    count = global_count(batch, feature, loss_mask, kind)
    count = checked(count, is_in_order(segments, positions), OUT_OF_ORDER)
    if across:
        segments = segments.clip(None, 1)
        positions = segments * arange(segments.shape[1], segments)

    def part(values: Array, columns: slice) -> Array:
        return sharded_like(whole_rows(values)[:, columns], values)

    earlier, later = slice(-1), slice(1, None)
    return ShiftedRows(
        inputs=part(tokens, earlier),
        targets=part(where(weights > 0, tokens, 0), later),
        weights=part(cast(weights, "float32"), later),
        num_targets=count,
        segment_ids=part(segments, earlier),
        positions=part(positions, earlier),
    )


def t2t(batch: AnyBatch, *, scalars: bool = True) -> dict[str, Array]:
    """The same arrays, with Tensor2Tensor's names `f_segmentation` and `f_position`.

    Args:
        batch: a batch.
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
    """MaxText's `inputs` and `targets`, each with its `_segmentation` and `_position`.

    `targets` are shifted left, and `targets_segmentation` is 0 where there is no loss. So weights
    other than 0 and 1 are refused.

    Args:
        batch: a batch, or the result of `shift_rows`.
        feature: the sequence, if the batch has several.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.
    """
    if isinstance(batch, ShiftedRows):
        if feature is not None or loss_mask is not None:
            raise ValueError("These rows are shifted. Pass feature and loss_mask to shift_rows.")
        inputs, targets, weights, _, segments, positions = batch
    else:
        feature = planned(batch, feature)
        inputs = input_tokens(batch, feature)
        targets, weights = next_targets(batch, feature, loss_mask)
        segments, positions = batch[f"{feature}_segment_ids"], batch[f"{feature}_positions"]
    limit = "MaxText's targets_segmentation only turns a token on or off"
    return {
        "inputs": without_fractions(inputs, weights, limit),
        "inputs_segmentation": segments,
        "inputs_position": positions,
        "targets": without_fractions(targets, weights, limit),
        "targets_segmentation": segments * (weights > 0),
        "targets_position": positions,
    }

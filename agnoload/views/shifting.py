"""Inputs, targets and weights for predicting tokens, never across the edge of a segment."""

from typing import NamedTuple

from agnoload.checks import whole_number
from agnoload.views.arrays import Array, cast, library
from agnoload.views.keys import AnyBatch, loss_tokens, planned


class Shifted(NamedTuple):
    """What a decoder reads and predicts. The feature's segment ids and positions still apply.

    Attributes:
        inputs: [rows, length].
        targets: [rows, length], what to predict in each slot; 0 where the weight is.
        weights: [rows, length] float32, 1 where the prediction counts and 0 elsewhere.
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
        if per_token.shape != self.weights.shape:
            raise ValueError(
                f"The losses have shape {tuple(per_token.shape)}. Pass one for each slot, "
                f"unreduced: {tuple(self.weights.shape)}."
            )
        counted = library(per_token).where(self.weights > 0, per_token, 0) * self.weights
        return counted.sum() / cast(self.num_targets.clip(1, None), "float32")


def next_tokens(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: str | None = None
) -> Shifted:
    """For a language model: each token predicts the next one of its segment.

    With `loss_mask`, only tokens whose own mask is not 0 are predicted.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = next_tokens(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0])
    >>> view.inputs.tolist(), view.targets.tolist(), int(view.num_targets)
    ([[7, 8, 9, 5, 6, 0]], [[8, 9, 0, 6, 0, 0]], 3)
    """
    feature = planned(batch, feature)
    tokens, xp = batch[feature], library(batch[feature])
    on, count = loss_tokens(batch, feature, loss_mask, first=False)
    # What wraps round is the row's first slot, which is never predicted.
    targets, weights = xp.roll(_or_else(on, tokens, 0), -1, 1), xp.roll(on, -1, 1)
    return Shifted(tokens, targets, cast(weights, "float32"), count)


def shift_right(
    batch: AnyBatch, feature: str | None = None, *, bos: int, loss_mask: str | None = None
) -> Shifted:
    """For a decoder that predicts every token: each segment's inputs start with `bos`.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = shift_right(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0], bos=1)
    >>> view.inputs.tolist(), view.targets.tolist(), int(view.num_targets)
    ([[1, 7, 8, 1, 5, 0]], [[7, 8, 9, 5, 6, 0]], 5)
    """
    feature, bos = planned(batch, feature), whole_number("bos", bos, 0)
    tokens, xp = batch[feature], library(batch[feature])
    on, count = loss_tokens(batch, feature, loss_mask, first=True)
    inputs = _or_else(batch[f"{feature}_positions"] > 0, xp.roll(tokens, 1, 1), bos)
    inputs = _or_else(batch[f"{feature}_segment_ids"] > 0, inputs, tokens)
    return Shifted(inputs, _or_else(on, tokens, 0), cast(on, "float32"), count)


def _or_else(keep: Array, tokens: Array, other: Array) -> Array:
    """`where`, for tokens that may have trailing dimensions, such as several codebooks."""
    keep = keep.reshape(*keep.shape, *[1] * (tokens.ndim - 2))
    return library(tokens).where(keep, tokens, other)

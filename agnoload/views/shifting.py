"""Inputs, targets and weights for predicting tokens."""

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
from agnoload.views.keys import AnyBatch, planned
from agnoload.views.loss import LossMask, global_count, loss_slots, masks_of
from agnoload.views.neighbours import OUT_OF_ORDER, from_neighbours, is_in_order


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
    return counted.sum() / cast(count.clip(1, None) * (count >= 0), "float32")


def next_tokens(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: LossMask = None
) -> Shifted:
    """For a language model: each token predicts the next one of its segment, in whichever slot.

    Only tokens that carry a loss are predicted. `loss_mask=False` predicts masked ones too.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = next_tokens(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0])
    >>> view.inputs.tolist(), view.targets.tolist(), int(view.num_targets)
    ([[7, 8, 9, 5, 6, 0]], [[8, 9, 0, 6, 0, 0]], 3)
    """
    feature = planned(batch, feature)
    masks = masks_of(batch, feature, loss_mask)
    targets, on = next_targets(batch, feature, masks)
    count = global_count(batch, feature, masks, "num_next_tokens")
    return Shifted(batch[feature], targets, cast(on, "float32"), count)


def next_targets(batch: AnyBatch, feature: str, masks: list[str]) -> tuple[Array, Array]:
    """The token that each slot predicts, or 0, and whether it predicts one."""
    library(batch[feature])  # Refuses what is no array.
    on = loss_slots(batch, feature, masks, "num_next_tokens")
    has_next, tokens, on = from_neighbours(batch, feature, 1, batch[feature], on)
    return where(has_next & on, tokens, 0), has_next & on


def shift_right(
    batch: AnyBatch, feature: str | None = None, *, bos: int, loss_mask: LossMask = None
) -> Shifted:
    """For a decoder that predicts every token: each segment's inputs start with `bos`.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = shift_right(Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0], bos=1)
    >>> view.inputs.tolist(), view.targets.tolist(), int(view.num_targets)
    ([[1, 7, 8, 1, 5, 0]], [[7, 8, 9, 5, 6, 0]], 5)
    """
    feature, bos = planned(batch, feature), whole_number("bos", bos, 0)
    tokens, masks = batch[feature], masks_of(batch, feature, loss_mask)
    library(tokens)  # Refuses what is no array.
    on = loss_slots(batch, feature, masks, "num_tokens")
    has_previous, previous = from_neighbours(batch, feature, -1, tokens)
    inputs = where(batch[f"{feature}_segment_ids"] > 0, where(has_previous, previous, bos), tokens)
    count = global_count(batch, feature, masks, "num_tokens")
    return Shifted(inputs, where(on, tokens, 0), cast(on, "float32"), count)


def shift_rows(
    batch: AnyBatch,
    feature: str | None = None,
    *,
    across_documents: bool = False,
    loss_mask: LossMask = None,
) -> ShiftedRows:
    """Rows of T + 1 tokens, as from `chunk(overlap=1)`, as T inputs and T targets.

    Args:
        across_documents: treat each row as one sequence. A token then sees the documents before
            its own, and the last token of one predicts the first of the next.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> view = shift_rows(Batches(source, pack([3, 2], max_tokens=5, row_length=5))[0])
    >>> view.inputs.tolist(), view.targets.tolist(), view.segment_ids.tolist()
    ([[7, 8, 9, 5]], [[8, 9, 0, 6]], [[1, 1, 1, 2]])
    """
    feature, across = planned(batch, feature), flag("across_documents", across_documents)
    tokens, masks = batch[feature], masks_of(batch, feature, loss_mask)
    segments, positions = batch[f"{feature}_segment_ids"], batch[f"{feature}_positions"]
    kind = "num_row_targets" if across else "num_next_tokens"
    on = loss_slots(batch, feature, masks, kind)
    count = global_count(batch, feature, masks, kind)
    count = checked(count, is_in_order(segments, positions), OUT_OF_ORDER)
    if across:
        segments = segments.clip(None, 1)
        positions = segments * arange(segments.shape[1], segments)

    def part(values: Array, columns: slice) -> Array:
        return sharded_like(whole_rows(values)[:, columns], values)

    earlier, later = slice(-1), slice(1, None)
    return ShiftedRows(
        inputs=part(tokens, earlier),
        targets=part(where(on, tokens, 0), later),
        weights=part(cast(on, "float32"), later),
        num_targets=count,
        segment_ids=part(segments, earlier),
        positions=part(positions, earlier),
    )

"""A batch as the arguments of a Hugging Face model. Token ids and labels are int64."""

from typing import Any

from agnoload.core.checks import whole_number
from agnoload.core.fields import IGNORED
from agnoload.views.arrays import (
    Array,
    arange,
    cast,
    checked,
    is_float,
    is_signed,
    is_traced,
    library,
    take_slots,
    where,
    whole_rows,
)
from agnoload.views.layout import tokens_first, tokens_last, used_rows, without_filler
from agnoload.views.loss import LossMask, global_count, labels_key, loss_weights, without_fractions
from agnoload.views.segments import (
    OUT_OF_ORDER,
    AnyBatch,
    has_places,
    input_tokens,
    is_in_order,
    is_packed,
    planned,
    planned_features,
)


def hf_padded(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: LossMask = None
) -> dict[str, Array]:
    """For a causal language model, with one example a row.

    It gives `input_ids`, `attention_mask` and `labels` (not shifted; -100 where ignored), and
    `position_ids` if a row starts with padding. `num_items_in_batch` makes the model's loss these
    rows' share of the global mean.

    Args:
        batch: a batch that is not packed.
        feature: the sequence, if the batch has several.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.
    """
    feature = planned(batch, feature)
    inputs = _padded_inputs(
        batch, feature, "Use hf_packed or hf_padding_free, or plan with bucket."
    )
    return {**inputs, **_causal_labels(batch, feature, loss_mask)}


def hf_packed(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: LossMask = None
) -> dict[str, Any]:
    """For a causal language model with eager or SDPA attention, with the rows as they are.

    The model finds the edges of examples from `position_ids`, so there is no `attention_mask`.
    It gives `input_ids`, `position_ids`, `labels`, `num_items_in_batch` and `use_cache=False`.

    Args:
        batch: a batch.
        feature: the sequence, if the batch has several.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}]
    >>> inputs = hf_packed(Batches(source, pack([3, 2], max_tokens=7, row_length=7))[0])
    >>> inputs["position_ids"].tolist(), inputs["labels"].tolist()
    ([[0, 1, 2, 0, 1, 0, 1]], [[-100, 8, 9, -100, 6, -100, -100]])
    """
    feature = planned(batch, feature)
    positions, is_padding = batch[f"{feature}_positions"], batch[f"{feature}_segment_ids"] == 0
    # Padding makes sequences of its own, none of them longer than the model is known to take.
    padding = (whole_rows(is_padding).cumsum(1) - 1) % (positions.max() + 1)
    return {
        "input_ids": _input_ids(batch, feature),
        "position_ids": cast(positions + padding * is_padding, "int64"),
        **_causal_labels(batch, feature, loss_mask),
        # With a cache, which is the default, eager and SDPA attention ignore where examples end.
        "use_cache": False,
    }


def hf_padding_free(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: LossMask = None
) -> dict[str, Any]:
    """For a causal language model with flash attention, with all tokens in one row.

    It gives the keys of `hf_packed` as [1, tokens], so the shape varies by step, and
    `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`. Under eager or SDPA
    attention the model would build a [tokens, tokens] mask, which `hf_packed` avoids. Rows that are
    all filler give one ignored token, so that their rank still runs a backward pass.

    Args:
        batch: a batch.
        feature: the sequence, if the batch has several.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.
    """
    feature = planned(batch, feature)
    real = batch[f"{feature}_segment_ids"].reshape(-1) > 0
    slots = arange(len(real), cast(real[:1], "int32"))
    kept = slots[real] if real.any() else slots[:1]

    def one_row(values: Array) -> Array:
        return cast(values, "int64").reshape(-1)[kept][None]

    segments, positions = (one_row(batch[feature + end]) for end in ("_segment_ids", "_positions"))
    labelled = _causal_labels(batch, feature, loss_mask)
    edges = arange(len(kept) + 1, slots)
    offsets = library(real).concatenate([edges[:-1][positions[0] == 0], edges[-1:]])
    longest = int(positions.max()) + 1
    return {
        "input_ids": checked(
            one_row(input_tokens(batch, feature)), is_in_order(segments, positions), OUT_OF_ORDER
        ),
        "labels": one_row(labelled["labels"]),
        "position_ids": positions,
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "num_items_in_batch": labelled["num_items_in_batch"],
        "use_cache": False,
    }


def hf_seq2seq(
    batch: AnyBatch,
    inputs: str | None = None,
    targets: str | None = None,
    *,
    loss_mask: LossMask = None,
) -> dict[str, Array]:
    """For an encoder-decoder model, such as T5: `input_ids`, `attention_mask` and `labels`.

    Tokens move to the front of their rows, so `unpack` the outputs with `pad_right(batch)`.

    Args:
        batch: a batch that is not packed. With only one sequence, it gives no `labels`.
        inputs: the encoder's feature; by default `inputs` or `input_ids`.
        targets: the decoder's feature; by default `targets` or `labels`.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.
    """
    inputs = _input_feature(batch, inputs)
    found = _padded_inputs(batch, inputs, "Plan with bucket.")
    found = _at_the_front(found)
    others = [name for name in planned_features(batch) if name != inputs]
    if targets is None and not others and "labels_segment_ids" not in batch:
        if "labels" in batch:
            raise ValueError(
                "'labels' is not planned, so the batch does not say where each ends. Plan by the "
                f"lengths of both {inputs!r} and 'labels'."
            )
        return found
    usual = [name for name in ("labels", "targets") if f"{name}_segment_ids" in batch]
    targets = planned(
        batch, targets or (others[0] if len(others) == 1 else next(iter(usual), None))
    )
    weights = loss_weights(batch, targets, loss_mask, "num_tokens")
    labels = _labels(_input_ids(batch, targets), weights)
    # The model feeds its decoder the labels, so a token that is hidden from the loss would be lost.
    problem = (
        f"Some of {targets!r} are masked or padded on the left, and the model would not read the "
        "rest as it is. Make its decoder_input_ids and labels with views.shift_right."
    )
    return {**found, "labels": checked(labels, _start_their_rows(weights > 0), problem)}


def hf_classification(
    batch: AnyBatch,
    feature: str | None = None,
    *,
    labels: str | None = None,
    loss_mask: LossMask = None,
    pad_token_id: int | None = None,
) -> dict[str, Array]:
    """For classification, regression, tagging and masked language models.

    It gives `input_ids`, `attention_mask`, `labels`, and `token_type_ids` if the source has them.
    Filler rows are left out; if all rows are filler, one stays, with -100. Tokens move to the front
    of their rows, so `unpack` the outputs with `pad_right(batch)`.

    Args:
        batch: a batch that is not packed.
        feature: the sequence, if the batch has several.
        labels: the key of a value for each example or each token; by default `labels` or `label`.
        loss_mask: False ignores the batch's mask. A name checks that the batch has applied that
            mask.
        pad_token_id: the model's, which fills the padding. Classifiers such as GPT-2's and Llama's
            find an example's last token by it. So it is needed where examples are classified,
            padding is 0, and there are no `token_type_ids`, which those models do not take.
    """
    feature, batch = _input_feature(batch, feature), without_filler(batch)
    found = _padded_inputs(batch, feature, "Plan with bucket.")
    if "token_type_ids" in batch:
        found["token_type_ids"] = cast(batch["token_type_ids"], "int64")
    if labels is not None and labels not in batch:
        raise ValueError(f"labels={labels!r} is not in the batch, which has {list(batch)}.")
    labels = labels or next((key for key in ("labels", "label") if key in batch), None)
    values = batch[labels] if labels else None
    # Floats with one value a slot may be several labels an example, as many as the row is long.
    is_per_token = (
        values is not None
        and values.shape == batch[feature].shape
        and f"{labels}_per_example" not in batch
        and not is_float(values)
    )
    tokens, is_padding = found["input_ids"], found["attention_mask"] == 0
    if pad_token_id is not None:
        pad = whole_number("pad_token_id", pad_token_id, 0)
        found["input_ids"] = library(tokens).where(is_padding, pad, tokens)
    elif not is_per_token and "token_type_ids" not in found and (tokens[is_padding] == 0).any():
        raise ValueError(
            "The rows are padded with 0. A classifier such as GPT-2's or Llama's finds the last "
            "token by its own padding id, and would score the padding. Pass "
            "pad_token_id=model.config.pad_token_id."
        )
    if is_per_token:
        weights = loss_weights(batch, feature, loss_mask, "num_tokens")
        return _at_the_front({**found, "labels": _labels(values, weights)})
    found = _at_the_front(found)
    if values is None:
        return found
    on = used_rows(batch)[(..., *[None] * (values.ndim - 1))]
    on = on & (values >= 0) if is_signed(values) else on
    values = cast(values, "float32" if is_float(values) else "int64")
    return {**found, "labels": library(values).where(on, values, IGNORED)}


def hf_generation(batch: AnyBatch, feature: str | None = None) -> dict[str, Array]:
    """For `generate` of a causal model: `input_ids` and `attention_mask`, padded on the left.

    Args:
        batch: a batch that is not packed.
        feature: the sequence, if the batch has several.
    """
    feature = _input_feature(batch, feature)
    _refuse_packed(batch, "Plan with bucket.")
    segments = batch[f"{feature}_segment_ids"]
    order = tokens_last(segments)
    return {
        "input_ids": take_slots(_input_ids(batch, feature), order),
        "attention_mask": _attention_mask(take_slots(segments, order), segments.shape[1] - 1),
    }


def _input_feature(batch: AnyBatch, feature: str | None) -> str:
    usual = (name for name in ("input_ids", "inputs") if name in planned_features(batch))
    return planned(batch, feature or next(usual, None))


def _refuse_packed(batch: AnyBatch, advice: str) -> None:
    if is_packed(batch):
        if not has_places(batch):
            advice = "Another tool packed these rows: use hf_packed, or data that are not packed."
        raise ValueError(
            "The batch is packed, and an attention_mask of [rows, length] would let the examples "
            f"of a row see each other. {advice}"
        )


def _padded_inputs(batch: AnyBatch, feature: str, advice: str) -> dict[str, Array]:
    _refuse_packed(batch, advice)
    segments = batch[f"{feature}_segment_ids"]
    found = {
        "input_ids": _input_ids(batch, feature),
        "attention_mask": _attention_mask(segments, 0),
    }
    # Only where they are needed, since not every model takes them.
    if "attention_mask" in batch if is_traced(segments) else not _start_their_rows(segments > 0):
        found["position_ids"] = cast(batch[f"{feature}_positions"], "int64")
    return found


def _at_the_front(inputs: dict[str, Array]) -> dict[str, Array]:
    """For models that take no positions, count them from another number than 0, or read slot 0."""
    if inputs.pop("position_ids", None) is None:
        return inputs
    order = tokens_first(inputs["attention_mask"])
    return {key: take_slots(value, order) for key, value in inputs.items()}


def _start_their_rows(on: Array) -> Array:
    """A scalar: whether the slots that are on come first in every row."""
    return (on == (on.sum(1)[:, None] > arange(on.shape[1], cast(on, "int32")))).all()


def _input_ids(batch: AnyBatch, feature: str) -> Array:
    in_order = is_in_order(batch[f"{feature}_segment_ids"], batch[f"{feature}_positions"])
    return checked(cast(input_tokens(batch, feature), "int64"), in_order, OUT_OF_ORDER)


def _attention_mask(segments: Array, spare_slot: int) -> Array:
    """A row without tokens attends to `spare_slot`, since a softmax over nothing is NaN."""
    real = segments > 0
    spare = ~real.any(1)[:, None] & (arange(segments.shape[1], segments) == spare_slot)
    return cast(real | spare, "int64")


def _labels(values: Array, weights: Array) -> Array:
    """`values` as int64, with -100 where they are negative or have no weight."""
    values = cast(values, "int64")
    labels = where(weights > 0, library(values).where(values < 0, IGNORED, values), IGNORED)
    return without_fractions(labels, weights, "Hugging Face's labels only turn a token on or off")


def _causal_labels(batch: AnyBatch, feature: str, loss_mask: LossMask) -> dict[str, Array]:
    weights = loss_weights(batch, feature, loss_mask, "num_next_tokens")
    count = global_count(batch, feature, loss_mask, "num_next_tokens")
    key = None if loss_mask is False else labels_key(batch, feature)
    return {
        "labels": _labels(batch[key or feature], weights),
        # A step without targets has the loss 0 / 1, where 0 / 0 would ruin the weights.
        "num_items_in_batch": library(weights).where(count == 0, 1, count),
    }

"""A batch under the keys that other code bases expect."""

from typing import Any

from agnoload.views.arrays import Array, arange, cast, library
from agnoload.views.keys import AnyBatch, is_packed, loss_tokens, planned, planned_features
from agnoload.views.shifting import next_tokens

_IGNORED = -100


def t2t(batch: AnyBatch) -> dict[str, Array]:
    """The same arrays, with Tensor2Tensor's names `f_segmentation` and `f_position`."""
    names = {}
    for name in planned_features(batch):
        names[f"{name}_segment_ids"] = f"{name}_segmentation"
        names[f"{name}_positions"] = f"{name}_position"
    if taken := sorted(set(names.values()) & set(batch)):
        raise ValueError(f"The batch already has a key {taken[0]!r}. Rename or remove it first.")
    return {names.get(key, key): value for key, value in batch.items()}


def maxtext(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: str | None = None
) -> dict[str, Array]:
    """MaxText's six arrays: `targets` are shifted left, with segment 0 where there is no loss."""
    feature = planned(batch, feature)
    view = next_tokens(batch, feature, loss_mask=loss_mask)
    segments, positions = batch[f"{feature}_segment_ids"], batch[f"{feature}_positions"]
    return {
        "inputs": view.inputs,
        "inputs_segmentation": segments,
        "inputs_position": positions,
        "targets": view.targets,
        "targets_segmentation": segments * (view.weights > 0),
        "targets_position": positions,
    }


def hf_padded(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: str | None = None
) -> dict[str, Array]:
    """Arguments for a Hugging Face causal language model, with one example a row.

    `input_ids`, `attention_mask` and `labels` (not shifted; -100 where ignored) are int64.
    `num_items_in_batch` makes the model's loss these rows' share of the global mean.
    """
    feature = planned(batch, feature)
    if is_packed(batch):
        raise ValueError(
            "The batch is packed, and an attention_mask of [rows, length] would let the examples "
            "of a row see each other. Use hf_padding_free, or plan with bucket."
        )
    real = batch[f"{feature}_segment_ids"] > 0
    tokens, labels, count = _labelled(batch, feature, loss_mask)
    return {
        "input_ids": tokens,
        "attention_mask": cast(real, "int64"),
        "labels": labels,
        "num_items_in_batch": count,
    }


def hf_padding_free(
    batch: AnyBatch, feature: str | None = None, *, loss_mask: str | None = None
) -> dict[str, Any]:
    """Arguments for a Hugging Face causal language model, with all tokens in one row.

    `input_ids`, `labels` and `position_ids` are [1, tokens] int64, so the shape varies by step.
    Rows that are all filler give one ignored token, so that their rank still runs a backward pass.
    """
    feature = planned(batch, feature)
    real = batch[f"{feature}_segment_ids"].reshape(-1) > 0
    xp = library(real)
    slots = arange(len(real), cast(real[:1], "int32"))
    kept = slots[real] if real.any() else slots[:1]
    tokens, labels, count = _labelled(batch, feature, loss_mask)
    positions = cast(batch[f"{feature}_positions"], "int64").reshape(-1)[kept]
    edges = arange(len(kept) + 1, slots)
    offsets = xp.concatenate([edges[:-1][positions == 0], edges[-1:]])
    longest = int(positions.max()) + 1
    return {
        "input_ids": tokens.reshape(-1)[kept][None],
        "labels": labels.reshape(-1)[kept][None],
        "position_ids": positions[None],
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "num_items_in_batch": count,
        # With a cache, which is the default, eager and SDPA attention ignore where examples end.
        "use_cache": False,
    }


def _labelled(batch: AnyBatch, feature: str, loss_mask: str | None) -> tuple[Array, Array, Array]:
    tokens = cast(batch[feature], "int64")
    xp = library(tokens)
    on, count = loss_tokens(batch, feature, loss_mask, first=False)
    # A step without targets has the loss 0 / 1, where 0 / 0 would ruin the weights.
    return tokens, xp.where(on, tokens, _IGNORED), xp.where(count > 0, count, 1)

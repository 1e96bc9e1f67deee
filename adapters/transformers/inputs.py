"""From a batch of NumPy arrays to the arguments of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from agnoload import views
from agnoload.batching.batches import Batch
from agnoload.batching.schema import Schema
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED
from agnoload.core.ragged import Array
from agnoload.views.loss import applied_mask, labels_key, mask_key, slot_weights
from agnoload.views.segments import entry_ids, is_packed, planned_features

with needs_extra("transformers"):
    import transformers
    from transformers.utils.generic import is_flash_attention_requested

from agnoload.adapters.model_check.samples import starting_their_rows
from agnoload.adapters.model_check.torch_runs import seeded_by
from agnoload.adapters.torch.steps import to_tensors
from agnoload.adapters.transformers.losses import Entry, Microbatch, has_fractions, is_causal

Transform = Callable[[Batch], Mapping[str, Any]]


@dataclass(frozen=True)
class Causal:
    """The transform for a causal language model.

    Attributes:
        packed_view: the view for packed batches.
        shifts: whether the labels are moved left here, for a model that does not shift them itself.
        overlaps: whether the last slot of a row is there only to be predicted.
    """

    packed_view: Callable[[Batch], dict[str, Any]]
    shifts: bool = False
    overlaps: bool = False

    def __call__(self, batch: Batch) -> dict[str, Any]:
        feature, *others = planned_features(batch)
        if others:
            raise ValueError(
                f"The batches have the sequences {[feature, *others]}, and a causal language model "
                "takes one. Plan by the tokens' lengths alone, with bucket or pack, or pass "
                "transform=, to make the model's arguments."
            )
        if "labels" in batch and batch["labels"].shape != batch[feature].shape:
            raise ValueError(
                f"The source's 'labels' have shape {batch['labels'].shape}, and not one for each "
                f"token of {feature!r}, as a causal language model takes. Pass transform=, to make "
                "the model's arguments, or leave them out with Batches(features=[...])."
            )
        inputs = (self.packed_view if is_packed(batch) else views.hf_padded)(batch)
        if self.overlaps and "position_ids" in inputs:
            # Nothing reads what the model makes of this token, and it may have no position for it.
            positions = inputs["position_ids"]
            positions[positions == batch[feature].shape[1] - 1] = 0
        if self.shifts:
            # The first label of a row is always -100, so nothing wraps round.
            inputs["labels"] = np.roll(inputs["labels"], -1, axis=1)
        return inputs


@dataclass(frozen=True)
class Collated:
    """The transform that hands the examples of a batch to the trainer's `data_collator`.

    Its random numbers depend only on `seed` and the batch, so that a resumed run masks alike.
    """

    collator: Callable[[list[dict[str, Any]]], Mapping[str, Any]]
    seed: int

    def __call__(self, batch: Batch) -> Mapping[str, Any]:
        inputs = views.hf_classification(batch, pad_token_id=0)  # The padding is left out below.
        kept = {key: inputs.get(key, batch.get(key)) for key in (*inputs, "special_tokens_mask")}
        examples = [
            {key: rows[row][real].tolist() for key, rows in kept.items() if rows is not None}
            for row, real in enumerate(inputs["attention_mask"] > 0)
        ]
        with seeded_by(self.seed, int(batch["step"]) + 1, int(batch["example_ids"].max()) + 1):
            return self.collator(examples)


def is_masked_model(model: transformers.PreTrainedModel) -> bool:
    return any(kind.__name__.endswith("MaskedLM") for kind in type(model).__mro__)


def default_transform(
    model: transformers.PreTrainedModel, *, overlaps: bool, counts_padding: bool
) -> Transform:
    """The view for this kind of model. `counts_padding` is whether it does so without a mask."""
    if is_causal(model):
        # Flash attention finds the edges of examples only if all tokens are in one row.
        is_known = isinstance(model, transformers.PreTrainedModel)
        flat = not is_known or is_flash_attention_requested(model.config)
        in_rows = _without_padding if counts_padding else views.hf_packed
        return Causal(views.hf_padding_free if flat else in_rows, overlaps=overlaps)
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} reads {model.main_input_name!r}, for which there is no view. "
            "Pass transform=, a function from a microbatch to the model's arguments."
        )
    pad = max(getattr(model.config, "pad_token_id", None) or 0, 0)
    if model.can_generate():
        return partial(_padded_with, pad)
    return partial(views.hf_classification, pad_token_id=pad)


def _without_padding(batch: Batch) -> dict[str, Any]:
    """Packed rows as they are if they are full, and otherwise all their tokens in one row."""
    is_full = all(batch[f"{name}_segment_ids"].all() for name in planned_features(batch))
    return views.hf_packed(batch) if is_full else views.hf_padding_free(batch)


def _padded_with(pad: int, batch: Batch) -> Mapping[str, Any]:
    """Some encoders find their positions by the padding id, and not by the mask."""
    inputs = views.hf_seq2seq(batch)
    return {**inputs, "input_ids": np.where(inputs["attention_mask"] > 0, inputs["input_ids"], pad)}


@dataclass(frozen=True)
class InputBuilder:
    """Cuts a step into microbatches and transforms them. It runs in the loader's workers.

    Attributes:
        transform: makes the model's arguments.
        keeps_filler: whether filler rows stay, so that microbatches have the plan's shapes.
        parts: the microbatches of a step.
        missing_counts: the global counts that a batch lacks unless the loader has summed them.
            Views need some value for them.
        applies_weights: False if the user's transform and loss are to deal with loss weights.
        schema: of the batches, if padding on the left is to be moved to the right. Some models take
            no positions, and others count them from another number than 0.
        shift: an encoder-decoder model's way to make its decoder's inputs from labels, for a loss
            that does not give it the labels. It holds the model, so it is not sent to workers.
    """

    transform: Transform
    keeps_filler: bool
    parts: int
    missing_counts: tuple[str, ...]
    applies_weights: bool
    schema: Schema | None
    shift: Callable[..., Any] | None

    def __call__(self, batch: Batch) -> list[dict[str, Any] | None]:
        return [self.prepared(part) for part in views.microbatches(batch, self.parts)]

    def prepared(self, batch: Batch) -> dict[str, Any] | None:
        """What `as_microbatch` takes, or None for a batch of filler alone."""
        if (batch["example_ids"] < 0).all():
            return None
        batch = batch if self.keeps_filler else views.without_filler(batch)
        batch = batch if self.schema is None else starting_their_rows(self.schema, batch)
        missing = {key: np.array(1) for key in self.missing_counts if key not in batch}
        counted, feature, weights = {**batch, **missing}, _labelled(batch), None
        key = mask_key(batch, feature) if feature and self.applies_weights else None
        if feature and key and has_fractions(batch[key]):
            # Labels can only turn a token on or off, so its weight travels beside them.
            on = (batch[key] > 0).astype(batch[key].dtype)
            inputs = dict(self.transform({**counted, key: on}))
            weights = self._weights_of_labels(batch, feature, batch[key], inputs.get("labels"))
        if weights is None:
            inputs = dict(self.transform(counted))
        if feature and getattr(inputs.get("labels"), "ndim", 0) > 1:
            applied_mask(batch, feature)  # Refuses a mask of unknown role.
        inputs.pop("num_items_in_batch", None)  # The trainer counts the labels that it gets.
        return {"inputs": inputs, "weights": weights, **_entries(batch)}

    def _weights_of_labels(
        self, batch: Batch, feature: str, weights: Array, given: ArrayLike | None
    ) -> Array | None:
        """The loss mask in the layout of the transform's labels, if those are of tokens."""
        if given is None or (labels := np.asarray(given)).ndim < 2 or labels.dtype.kind == "f":
            return None
        values, real = batch[labels_key(batch, feature) or feature], entry_ids(batch, feature) > 0
        if labels.shape != values.shape:  # all tokens in one row, without padding
            values, weights = values[real][None], weights[real][None]
        if isinstance(self.transform, Causal) and self.transform.shifts:
            values, weights = np.roll(values, -1, axis=1), np.roll(weights, -1, axis=1)
        if labels.shape != values.shape or ((labels != values) & (labels != IGNORED)).any():
            raise ValueError(
                f"The loss mask has weights other than 0 and 1, but the labels are no longer the "
                f"slots of {feature!r}, so it is not known which label has which weight. Leave "
                "transform= and data_collator= out, or apply the weights in your own compute_loss."
            )
        return weights.astype(np.float32)

    def with_causal(self, **changes: Any) -> "InputBuilder":
        """The builder with these changes to its transform, if that is `Causal`."""
        if not isinstance(self.transform, Causal):
            return self
        return replace(self, transform=replace(self.transform, **changes))

    def microbatch(self, batch: Batch) -> Microbatch | None:
        """For a trial or a stand-in, in which every label has the same weight."""
        if (prepared := self.prepared(batch)) is None:
            return None
        return self.as_microbatch(to_tensors({**prepared, "weights": None}))

    def as_microbatch(self, prepared: Mapping[str, Any]) -> Microbatch:
        part = Microbatch(prepared["inputs"])
        part.width, part.weights = prepared["width"], prepared["weights"]
        part.entries = [
            Entry(example, start, row, slice(first, stop), bool(has_prompt))
            for example, start, row, first, stop, has_prompt in prepared["entries"].tolist()
        ]
        has_own = part.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}
        if self.shift is not None and "labels" in part and not has_own:
            part["decoder_input_ids"] = self.shift(part["labels"])
        return part


def _labelled(batch: Batch) -> str | None:
    """The sequence whose slots the labels have."""
    sequences = planned_features(batch)
    names = [name for name in ("labels", "targets") if name in sequences] or sequences[-1:]
    return names[0] if names else None


def _entries(batch: Batch) -> dict[str, Any]:
    """The example, first token, row, first slot, end and `has_prompt` of each entry."""
    ids = batch["example_ids"].reshape(len(batch["example_ids"]), -1)
    rows, places = np.nonzero(ids >= 0)
    starts = batch.get("example_starts", np.zeros_like(ids)).reshape(ids.shape)
    first = stop = has_prompt = np.zeros_like(rows)
    width = None
    if feature := _labelled(batch):
        entries = entry_ids(batch, feature)
        own, width = entries[rows] == places[:, None] + 1, entries.shape[1]
        first = own.argmax(axis=1)
        stop = first + own.sum(axis=1)
        weights = slot_weights(batch, feature, mask_key(batch, feature), "num_tokens")
        has_prompt = weights[rows, first] == 0
    table = np.column_stack(
        [ids[rows, places], starts[rows, places], rows, first, stop, has_prompt]
    )
    return {"entries": table, "width": width}

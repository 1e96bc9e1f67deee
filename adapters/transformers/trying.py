"""Trying the model of a `Trainer` before step 0, to find how it must be fed and weighed."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agnoload import views
from agnoload.adapters.model_check.checking import report, until_certain
from agnoload.adapters.model_check.comparisons import Fault, Precision, find_faults
from agnoload.adapters.model_check.made_up import MadeUp
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import torch

from agnoload.adapters.model_check.torch_runs import on_trial, seeded
from agnoload.adapters.transformers.feeding import Causal, Collated, Feeding
from agnoload.adapters.transformers.step_loss import (
    LossKind,
    Microbatch,
    Trial,
    has_own_loss,
    inner_model,
)
from agnoload.adapters.transformers.understudy import understudy

_UNPACK = "Plan with bucket, which gives each example a row of its own."
WAYS_OUT = {
    "random": "Pass check_model=False to train without this warning.",
    "neighbours": _UNPACK,
    "packing": _UNPACK,
    "split": (
        "Gradient accumulation and more ranks would change the result. Return a mean over labels "
        "or examples from compute_loss, or divide its sum by num_items_in_batch."
    ),
    "filler": "Give filler rows the label -100, or train without torch_compile, which keeps them.",
    "padding": "Give the model an attention_mask, and the label -100 for padding.",
    "future": "Load it as a decoder (for BERT, is_decoder=True), or pass transform=.",
}
WAY_ROUND = " To train all the same, pass check_model=False."


def could_not_run(error: Exception) -> None:
    warnings.warn(
        f"The model could not be tried before step 0: {error!r}. So it is not known whether "
        "packing, padding or accumulation change its loss. Pass check_model=False to skip the try.",
        stacklevel=1,
    )


def try_model(
    trainer: Any, batches: Batches, step: int, feeding: Feeding, *, is_split: bool, is_users: bool
) -> tuple[Feeding, LossKind | None]:
    """The feeding under which the model's loss is exact, and its kind if that could be found.

    Raises ValueError if there is none. `is_split` says whether steps are divided at all, and
    `is_users` whether the transform is the user's, which must not notice the try.
    """
    precision = Precision(is_random=isinstance(feeding.transform, Collated))
    try:
        made = MadeUp(batches, step)
        fed = replace(feeding, transform=understudy(feeding.transform)) if is_users else feeding
        with on_trial(trainer.model_wrapped, precision):
            trial = Trial(trainer, precision)
            fed, kind, faults = _tried(trainer, trial, made, fed, is_split)
    except Exception as error:
        could_not_run(error)
        return feeding, None
    name = type(inner_model(trainer)).__name__
    faults = [replace(fault, finding=f"{name}: {fault.finding}") for fault in faults]
    report(faults, WAYS_OUT, WAY_ROUND)
    return replace(fed, transform=feeding.transform) if is_users else fed, kind


def _tried(
    trainer: Any, trial: Trial, made: MadeUp, feeding: Feeding, is_split: bool
) -> tuple[Feeding, LossKind | None, list[Fault]]:
    unpacked, rows = feeding, [[example] for example in made.examples]
    if isinstance(causal := feeding.transform, Causal):
        unpacked = replace(feeding, transform=replace(causal, packed_view=_one_a_row))
        shifts, faults = _try_causal(trainer, trial.precision, unpacked, made)
        if faults:
            return feeding, None, faults
        causal = replace(causal, shifts=shifts)
        feeding = replace(feeding, transform=causal)
        unpacked = replace(feeding, transform=replace(causal, packed_view=_one_a_row))
    whole, *parts = (_fed(unpacked, made.batch(each)) for each in [rows, *([row] for row in rows)])
    if not any(name in whole for name in ("labels", *trainer.label_names)) and not made.is_packed:
        return feeding, None, []  # Without labels, as for a prediction, there may be no loss.
    kind = trial.find_kind(whole, parts)
    if isinstance(causal, Causal) and causal.shifts:
        kind = replace(kind, unit="labels")

    def faults_of(fed: Feeding) -> Iterator[Fault]:
        def loss(batch: Batch, fed: Feeding = fed) -> float:
            with seeded(trial.precision.seed):
                part = fed.microbatch(batch)
            return 0 if part is None else trial.summed(kind, part) / max(kind.count(whole), 1)

        for fault in find_faults(loss, made, trial.precision, lambda b: loss(b, unpacked)):
            is_meant = fault.kind == "random" and isinstance(fed.transform, Collated)
            if fault.kind != "split" and not is_meant:
                yield fault
            elif fault.kind == "split" and is_split:
                # The user may want a loss of the whole batch, as with in-batch negatives.
                yield replace(fault, is_certain=fault.is_certain and not has_own_loss(trainer))

    attempts: list[Fault] = []
    for candidate in _candidates(feeding, made):
        try:
            faults = until_certain(faults_of(candidate))
        except Exception as error:
            if not (made.is_packed and isinstance(causal, Causal)):
                raise
            faults = [Fault("packing", f"The model fails on packed rows, with {error!r}.")]
        if not any(fault.is_certain for fault in faults):
            return candidate, kind, faults
        attempts.append(faults[-1])
    return feeding, kind, attempts[:1]


def _candidates(feeding: Feeding, made: MadeUp) -> Iterator[Feeding]:
    """The ways to feed the model, the cheapest first."""
    yield feeding
    if feeding.keeps_filler:
        yield (feeding := replace(feeding, keeps_filler=False))
    causal = feeding.transform
    if made.is_packed and isinstance(causal, Causal) and causal.packed_view is views.hf_packed:
        yield replace(feeding, transform=replace(causal, packed_view=views.hf_padding_free))


def _fed(feeding: Feeding, batch: Batch) -> Microbatch:
    with seeded(0):
        part = feeding.microbatch(batch)
    assert part is not None  # The batch holds examples.
    return part


def _one_a_row(batch: Batch) -> dict[str, Any]:
    """A packed batch whose rows hold one example each, as if it had been planned with `bucket`."""
    ids = batch["example_ids"].reshape(len(batch["example_ids"]), -1)[:, 0]
    kept = {key: value for key, value in batch.items() if not key.endswith("_entry_ids")}
    return views.hf_padded({**kept, "example_ids": ids})


def _try_causal(
    trainer: Any, precision: Precision, feeding: Feeding, made: MadeUp
) -> tuple[bool, list[Fault]]:
    """Whether the labels must be shifted for this model, and a fault if it sees later tokens."""
    inputs = trainer._prepare_inputs(
        dict(_fed(feeding, made.batch([made.examples[:1]], padded=False)))
    )
    tokens, labels = inputs["input_ids"], inputs["labels"]
    outputs = trainer.model_wrapped(**inputs)
    logits = getattr(outputs, "logits", None)
    if logits is None or logits.shape[:-1] != labels.shape or outputs.loss is None:
        return False, []
    logits, half = logits[0].float(), tokens.shape[1] // 2
    # Any other token that is surely in the vocabulary.
    changed = torch.cat([tokens[:, :half], (tokens[:, half:] - 1).abs()], dim=1)
    later = trainer.model_wrapped(**{**inputs, "input_ids": changed}).logits[0].float()
    effects = (later - logits).abs().nan_to_num(0).amax(dim=1)
    if effects[:half].max() > (0.1 if precision.is_coarse else 1e-4) * effects[half:].max():
        finding = "Its outputs depend on later tokens, so it would see what it is to predict."
        return False, [Fault("future", finding)]
    distances = [
        abs(torch.nn.functional.cross_entropy(logits, targets) - outputs.loss)
        for targets in (labels[0], labels[0].roll(-1))
    ]
    is_close = distances[0] <= precision.tolerance * outputs.loss
    return bool(is_close and distances[0] < distances[1]), []

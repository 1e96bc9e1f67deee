"""Checking the model of a `Trainer` before step 0, to find its inputs and the kind of its loss.

A user's transform is called in a copy, so that the check changes nothing that the real one keeps.
"""

import copy
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from agnoload import views
from agnoload.adapters.model_check.checking import report, until_certain
from agnoload.adapters.model_check.comparisons import Fault, Precision, find_faults
from agnoload.adapters.model_check.samples import SampleStep
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import torch
    import transformers

from agnoload.adapters.model_check.torch_runs import on_trial, seeded
from agnoload.adapters.transformers.inputs import Causal, Collated, InputBuilder
from agnoload.adapters.transformers.losses import (
    LossKind,
    Microbatch,
    Trial,
    has_own_loss,
    inner_model,
)

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_DEPTH = 4
_MOST_ITEMS_FOLLOWED = 64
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


def check_trainer(
    trainer: transformers.Trainer,
    batches: Batches,
    step: int,
    builder: InputBuilder,
    *,
    is_split: bool,
    is_users: bool,
) -> tuple[InputBuilder, LossKind | None]:
    """The inputs under which the model's loss is exact, and its kind if that could be found.

    Raises ValueError if there is none. `is_split` says whether steps are divided at all, and
    `is_users` whether the transform is the user's, which must not notice the try.
    """
    precision = Precision(is_random=isinstance(builder.transform, Collated))
    try:
        sample = SampleStep(batches, step)
        tried = (
            replace(builder, transform=isolated_copy(builder.transform)) if is_users else builder
        )
        with on_trial(trainer.model_wrapped, precision):
            trial = Trial(trainer, precision)
            tried, kind, faults = _checked(trainer, trial, sample, tried, is_split)
    except Exception as error:
        could_not_run(error)
        return builder, None
    name = type(inner_model(trainer)).__name__
    faults = [replace(fault, finding=f"{name}: {fault.finding}") for fault in faults]
    report(faults, WAYS_OUT, WAY_ROUND)
    return replace(tried, transform=builder.transform) if is_users else tried, kind


def _checked(
    trainer: transformers.Trainer,
    trial: Trial,
    sample: SampleStep,
    builder: InputBuilder,
    is_split: bool,
) -> tuple[InputBuilder, LossKind | None, list[Fault]]:
    unpacked, rows = builder, [[example] for example in sample.examples]
    if isinstance(causal := builder.transform, Causal):
        unpacked = replace(builder, transform=replace(causal, packed_view=_one_a_row))
        shifts, faults = _check_causal(trainer, trial.precision, unpacked, sample)
        if faults:
            return builder, None, faults
        causal = replace(causal, shifts=shifts)
        builder = replace(builder, transform=causal)
        unpacked = replace(builder, transform=replace(causal, packed_view=_one_a_row))
    whole, *parts = (
        _microbatch(unpacked, sample.batch(each)) for each in [rows, *([row] for row in rows)]
    )
    if not any(name in whole for name in ("labels", *trainer.label_names)) and not sample.is_packed:
        return builder, None, []  # Without labels, as for a prediction, there may be no loss.
    kind = trial.find_kind(whole, parts)
    if isinstance(causal, Causal) and causal.shifts:
        kind = replace(kind, unit="labels")

    def faults_of(tried: InputBuilder) -> Iterator[Fault]:
        def loss(batch: Batch, tried: InputBuilder = tried) -> float:
            with seeded(trial.precision.seed):
                part = tried.microbatch(batch)
            return 0 if part is None else trial.summed(kind, part) / max(kind.count(whole), 1)

        for fault in find_faults(loss, sample, trial.precision, lambda b: loss(b, unpacked)):
            is_meant = fault.kind == "random" and isinstance(tried.transform, Collated)
            if fault.kind != "split" and not is_meant:
                yield fault
            elif fault.kind == "split" and is_split:
                # The user may want a loss of the whole batch, as with in-batch negatives.
                yield replace(fault, is_certain=fault.is_certain and not has_own_loss(trainer))

    attempts: list[Fault] = []
    for candidate in _candidates(builder, sample):
        try:
            faults = until_certain(faults_of(candidate))
        except Exception as error:
            if not (sample.is_packed and isinstance(causal, Causal)):
                raise
            faults = [Fault("packing", f"The model fails on packed rows, with {error!r}.")]
        if not any(fault.is_certain for fault in faults):
            return candidate, kind, faults
        attempts.append(faults[-1])
    return builder, kind, attempts[:1]


def _candidates(builder: InputBuilder, sample: SampleStep) -> Iterator[InputBuilder]:
    """The ways to make the model's inputs, the cheapest first."""
    yield builder
    if builder.keeps_filler:
        yield (builder := replace(builder, keeps_filler=False))
    causal = builder.transform
    if sample.is_packed and isinstance(causal, Causal) and causal.packed_view is views.hf_packed:
        yield replace(builder, transform=replace(causal, packed_view=views.hf_padding_free))


def _microbatch(builder: InputBuilder, batch: Batch) -> Microbatch:
    with seeded(0):
        part = builder.microbatch(batch)
    assert part is not None  # The batch holds examples.
    return part


def _one_a_row(batch: Batch) -> dict[str, Any]:
    """A packed batch whose rows hold one example each, as if it had been planned with `bucket`."""
    ids = batch["example_ids"].reshape(len(batch["example_ids"]), -1)[:, 0]
    kept = {key: value for key, value in batch.items() if not key.endswith("_entry_ids")}
    return views.hf_padded({**kept, "example_ids": ids})


def _check_causal(
    trainer: transformers.Trainer, precision: Precision, builder: InputBuilder, sample: SampleStep
) -> tuple[bool, list[Fault]]:
    """Whether the labels must be shifted for this model, and a fault if it sees later tokens."""
    inputs = trainer._prepare_inputs(
        dict(_microbatch(builder, sample.batch([sample.examples[:1]], padded=False)))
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


def isolated_copy(transform: Any) -> Any:
    """The transform with variables, collections and random generators of its own.

    They are found in its closure, its globals and its attributes. All else, such as a tokeniser or
    a data set, is shared with the real one, since a deep copy could be of any size.

    >>> seen = []
    >>> isolated_copy(lambda batch: seen.append(batch) or seen)(1), seen
    ([1], [])
    """
    if isinstance(transform, FunctionType | MethodType | partial):
        return _copied(transform, _DEPTH)
    return _with_own_attributes(transform, _DEPTH)


def _copied(value: Any, depth: int) -> Any:
    inner = partial(_copied, depth=depth - 1)
    if not depth or isinstance(value, random.SystemRandom):
        return value
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, FunctionType):
        return _copied_function(value, inner)
    if isinstance(value, MethodType):
        return MethodType(inner(value.__func__), _with_own_attributes(value.__self__, depth))
    if isinstance(value, partial):
        return partial(inner(value.func), *map(inner, value.args), **inner(value.keywords))
    if not isinstance(value, dict | list | set | deque):
        return value
    other = copy.copy(value)
    if isinstance(other, dict) and len(other) <= _MOST_ITEMS_FOLLOWED:
        for key, item in list(other.items()):
            other[key] = inner(item)
    return other


def _copied_function(function: FunctionType, inner: Callable[[Any], Any]) -> FunctionType:
    def copied_cell(cell: CellType) -> CellType:
        try:
            return CellType(inner(cell.cell_contents))
        except ValueError:  # The variable has no value yet.
            return cell

    def is_users(value: Any) -> bool:
        return not isinstance(value, FunctionType) or value.__module__ == function.__module__

    names, code = function.__globals__, function.__code__
    own = {key: inner(names[key]) for key in _names_in(code) & names.keys() if is_users(names[key])}
    other = FunctionType(
        code,
        {**names, **own},
        argdefs=tuple(map(inner, function.__defaults__ or ())),
        closure=tuple(map(copied_cell, function.__closure__ or ())),
    )
    other.__kwdefaults__ = inner(function.__kwdefaults__)
    return other


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


def _with_own_attributes(value: Any, depth: int) -> Any:
    # Do not copy an object that has `__del__`: it could close files that the real one uses.
    if isinstance(value, type) or not hasattr(value, "__dict__") or hasattr(value, "__del__"):
        return value
    other = copy.copy(value)
    if other is not value:
        vars(other).update({key: _copied(item, depth - 1) for key, item in vars(value).items()})
    return other

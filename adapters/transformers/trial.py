"""Trying a trainer's loss before step 0, to learn its kind and to refuse it if it is wrong."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from agnoload.adapters.model_check.comparisons import Fault, Precision, Sample, find_fault
from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import torch
    import transformers

from agnoload.adapters.model_check.torch_runs import measured, on_trial, seeded
from agnoload.adapters.transformers.losses import (
    LossKind,
    Microbatch,
    balances_experts,
    changed,
    compute_loss,
    expected_kind,
    has_own_loss,
    inner_model,
    summed_loss,
    text_config,
)
from agnoload.adapters.transformers.tensor_samples import is_joined

Inputs = Callable[[Any], Microbatch | None]
"""Makes the model's arguments of a sample's batch. It gives None for filler alone."""

_UNPACK = "Plan with bucket, which gives each example a row of its own."
_WAYS_OUT = {
    "random": "Draw its random numbers in the transform or the collator, or only in training mode.",
    "neighbours": _UNPACK,
    "packing": _UNPACK,
    "split": (
        "Gradient accumulation and more ranks would change the result. Return a mean over labels "
        "or examples from compute_loss, or divide its sum by num_items_in_batch. For a mean over "
        "something else, as with class weights, pass mean_over=, a function that counts it."
    ),
    "filler": "Give filler rows the label -100, or train without torch_compile, which keeps them.",
    "padding": (
        "Give the model an attention_mask, and the label -100 for padding. A mean of your own must "
        "not count padding."
    ),
    "future": "Load it as a decoder (for BERT, is_decoder=True), or pass transform=.",
}
_UNCHECKED = (
    "To train all the same, pass check_model=False, and say in mean_over= whether the loss is a "
    "mean over 'labels' or 'examples'."
)


class Trial:
    """Runs a trainer's loss on a few examples, and leaves no trace in the trainer or the model.

    Attributes:
        kind: of the loss, or None if it has not been found.
        inputs: the way of making the model's arguments that passed, where there was a choice.
        ways_out: the advice for each kind of fault.
    """

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer, self.precision, self.ways_out = trainer, Precision(), dict(_WAYS_OUT)
        self.kind: LossKind | None = None
        self.inputs: Any = None
        self._may_ignore_ranks = False

    def run(self, examine: Callable[["Trial"], Fault | None]) -> None:
        """Raise ValueError if `examine` finds a fault, or cannot run."""
        name, declared = type(inner_model(self._trainer)).__name__, self._trainer.mean_over
        try:
            with self._running():
                fault = examine(self)
        except Exception as error:
            raise ValueError(
                f"{name} could not be tried, even on real examples, so it is not known whether "
                f"packing, padding or accumulation change its loss. {type(error).__name__}: "
                f"{str(error).rstrip('.')}. The loss, and any transform or collator, must take a "
                f"few examples in evaluation mode and without gradients. {_UNCHECKED}"
            ) from error
        if fault and fault.kind == "split" and declared is not None:
            raise ValueError(
                f"{name}: {fault.finding} So it is not what mean_over={declared!r} says. Correct "
                "that, or leave it out for the trainer to find."
            )
        if fault:
            raise ValueError(f"{name}: {fault.finding} {self.ways_out[fault.kind]} {_UNCHECKED}")
        self._check_ranks()

    def assume_kind(self, part: Microbatch) -> LossKind:
        """For a model that is not tried. Only a loss of the user's is run, to see how it scales."""
        self.kind = expected_kind(self._trainer, part)
        if has_own_loss(trainer := self._trainer):
            if trainer.compute_loss_func is None and self.kind.reduction == "share":
                # If this is wrong the loss fails for want of its count, and is not too large.
                self.kind = replace(self.kind, reduction="mean")
            with suppress(Exception), self._running():
                self.kind = self._with_reduction(self.kind, part)
        self._check_ranks()
        return self.kind

    def _check_ranks(self) -> None:
        if self._may_ignore_ranks:
            raise ValueError(
                "compute_loss divides by num_items_in_batch, which counts the labels of all ranks, "
                "and it is not known whether it makes up for their gradients being averaged. Let "
                "it return its own mean if num_items_in_batch is None, or use compute_loss_func."
            )

    @contextmanager
    def _running(self) -> Iterator[None]:
        real = self._trainer
        # Trainers such as TRL's collect metrics in dicts of lists whenever they compute a loss.
        self._trainer = copy.copy(real)
        collected = {name: each for name, each in vars(real).items() if isinstance(each, dict)}
        vars(self._trainer).update(_with_own_lists(collected))
        try:
            with (
                on_trial(real.model_wrapped, self.precision),
                real.model_wrapped.register_forward_hook(
                    partial(_without_balancing, real.args.device)
                ),
            ):
                yield
        finally:
            self._trainer = real

    def microbatch(self, inputs: Inputs, batch: Any) -> Microbatch:
        """The model's arguments for a batch that holds examples."""
        with seeded(self.precision.seed):
            part = inputs(batch)
        assert part is not None
        return part

    def find_kind(self, sample: Sample, inputs: Inputs) -> LossKind:
        """The kind under which the losses of the examples come closest to that of all together."""
        whole, declared = self.microbatch(inputs, sample.apart()), self._trainer.mean_over
        expected = self._with_reduction(expected_kind(self._trainer, whole), whole)
        if expected.reduction == "share" or declared not in (None, "labels"):
            return expected
        parts = [self.microbatch(inputs, sample.apart([number])) for number in range(3)]
        together, alone = self.value(whole), [self.value(part) for part in parts]

        def error(kind: LossKind) -> float:
            total = max(kind.count(whole), 1)
            weights = [1 if kind.reduction == "sum" else kind.count(p) / total for p in parts]
            added = sum(w * value for w, value in zip(weights, alone, strict=True) if w)
            return abs(added - together) if math.isfinite(added) else math.inf

        others = [] if declared else [LossKind("examples", "sum"), LossKind("examples", "mean")]
        if expected.unit != "examples":
            others += [LossKind("labels", "mean"), LossKind("next labels", "mean")]
        best = min(others, key=error)
        # Another kind must fit, and fit better than rounding could explain.
        margin = self.precision.tolerance * abs(together)
        is_better = error(best) <= margin < error(expected) and error(expected) > 3 * error(best)
        return best if is_better else expected

    def _with_reduction(self, kind: LossKind, part: Microbatch) -> LossKind:
        """The kind as a share if the loss is divided by `num_items_in_batch`, and must be."""
        trainer = self._trainer
        if not has_own_loss(trainer) and trainer.get_cp_size() == 1:
            return kind
        share, mean = replace(kind, reduction="share"), replace(kind, reduction="mean")
        summed = self.value(part, 1)
        if not math.isclose(summed, 4 * self.value(part, 4), rel_tol=0.3):
            return mean if kind.reduction == "share" else kind
        ignores_ranks = False
        if trainer.args.world_size > trainer.get_tp_size():
            # Under this setting, the losses of transformers and TRL are multiplied by the ranks.
            with changed(trainer.args, average_tokens_across_devices=False):
                ignores_ranks = math.isclose(summed, self.value(part, 1), rel_tol=0.3)
        # A share would count the loss that balances experts once for each microbatch and rank.
        prefers_mean = ignores_ranks or trainer.mean_over or balances_experts(trainer)
        if prefers_mean and trainer.get_cp_size() == 1:
            with suppress(TypeError, AttributeError):  # from a loss that needs the count
                self.value(part)
                return mean
        self._may_ignore_ranks = ignores_ranks
        return share

    def find_fault(
        self, sample: Sample, inputs: Inputs, *, in_rows: Inputs | None = None, is_split: bool
    ) -> Fault | None:
        """What `check_model` finds, with each microbatch weighed as the `kind` asks.

        Args:
            in_rows: makes the model's arguments and is known to join no rows.
            is_split: whether the run splits its steps. If not, a loss may be of the whole batch.
        """
        kind = self.kind
        assert kind is not None
        total = kind.count(self.microbatch(inputs, sample.apart())) or 1

        rows = [0]  # the lengths of packed ones

        def share(inputs: Inputs, batch: Any) -> float:
            with seeded(self.precision.seed):
                part = inputs(batch)
            if part is None:
                return 0
            if is_joined(part):
                rows.append(part["input_ids"].shape[1])
            return summed_loss(self._trainer, kind, part, partial(self.value, part)) / total

        fault = find_fault(
            partial(share, inputs),
            sample,
            self.precision,
            loss_of_rows=partial(share, in_rows) if in_rows else None,
            must_add_up=is_split or self._trainer.mean_over is not None,
        )
        # In 16 bits, what Llama 4 does to the later slots of a row looks like rounding.
        config: Any = text_config(self._trainer) if self.precision.is_coarse else None
        if getattr(config, "attn_temperature_tuning", False) and max(rows) > config.floor_scale:
            finding = (
                f"Beyond slot {config.floor_scale:,} of a row, it scales attention by the slot."
            )
            return fault or Fault("packing", finding)
        return fault

    def value(self, part: Microbatch, count: int | None = None) -> float:
        """The trainer's loss, without that for balancing experts, which is of a whole batch."""
        trainer, part = self._trainer, part.changed()  # A loss may change its inputs in place.
        if balances_experts(trainer):
            part["output_router_logits"] = False
        loss = partial(compute_loss, trainer, trainer.model_wrapped, part, count)
        return measured(loss, self.precision)


def _without_balancing(device: torch.device, model: object, inputs: object, outputs: Any) -> None:
    if isinstance(outputs, transformers.utils.ModelOutput) and hasattr(outputs, "aux_loss"):
        outputs.aux_loss = torch.zeros((), device=device)


def _with_own_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(value) if type(value) is list else value
    other = copy.copy(value)
    other.update({key: _with_own_lists(item) for key, item in value.items()})
    return other

"""Trying a trainer's loss before step 0, to learn its kind and to refuse it if it is wrong."""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from agnoload.adapters.model_check.comparisons import Fault, Judge, Precision, find_faults, report
from agnoload.adapters.model_check.samples import Sample
from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import transformers

from agnoload.adapters.model_check.torch_runs import measured, on_trial, seeded
from agnoload.adapters.transformers.losses import (
    LossKind,
    Microbatch,
    balances_experts,
    compute_loss,
    expected_kind,
    has_own_loss,
    inner_model,
    summed_loss,
)

Inputs = Callable[[Any], Microbatch | None]
"""Makes the model's arguments of a sample's batch. It gives None for filler alone."""

_UNPACK = "Plan with bucket, which gives each example a row of its own."
_WAYS_OUT = {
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


class Trial:
    """Runs a trainer's loss on three short examples, and leaves no trace of it.

    Attributes:
        kind: of the loss, or None if it has not been found.
        inputs: the way of making the model's arguments that passed, where there was a choice.
        ways_out: the advice for each kind of fault.
    """

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer, self.precision, self.ways_out = trainer, Precision(), dict(_WAYS_OUT)
        self.kind: LossKind | None = None
        self.inputs: Any = None

    def run(self, examine: Callable[["Trial"], list[Fault]]) -> None:
        """Raise ValueError if `examine` finds a certain fault, and warn of the others."""
        real = self._trainer
        # Trainers such as TRL's collect metrics in dicts of lists whenever they compute a loss.
        self._trainer = copy.copy(real)
        collected = {name: each for name, each in vars(real).items() if isinstance(each, dict)}
        vars(self._trainer).update(_with_own_lists(collected))
        try:
            with on_trial(real.model_wrapped, self.precision):
                faults = examine(self)
        except Exception as error:
            self.kind, faults = None, []
            warnings.warn(
                f"The model could not be tried before step 0: {error!r}. So it is not known "
                "whether packing, padding or accumulation change its loss. Pass check_model=False "
                "to skip the try.",
                stacklevel=1,
            )
        finally:
            self._trainer = real
        name = type(inner_model(real)).__name__
        named = [replace(fault, finding=f"{name}: {fault.finding}") for fault in faults]
        report(named, self.ways_out, " To train all the same, pass check_model=False.")

    def microbatch(self, inputs: Inputs, batch: Any) -> Microbatch:
        """The model's arguments for a batch that holds examples."""
        with seeded(self.precision.seed):
            part = inputs(batch)
        assert part is not None
        return part

    def find_kind(self, sample: Sample, inputs: Inputs) -> LossKind:
        """The kind under which the losses of the examples come closest to that of all together."""
        whole = self.microbatch(inputs, sample.apart())
        expected = expected_kind(self._trainer, whole)
        if has_own_loss(self._trainer) or self._trainer.get_cp_size() > 1:
            if math.isclose(self._value(whole, 1), 4 * self._value(whole, 4), rel_tol=0.3):
                return self._share_or_mean(expected, whole)
            expected = replace(expected, reduction="mean")
        parts = [self.microbatch(inputs, sample.apart([number])) for number in range(3)]
        together, alone = self._value(whole), [self._value(part) for part in parts]

        def error(kind: LossKind) -> float:
            total = max(kind.count(whole), 1)
            weights = [1 if kind.reduction == "sum" else kind.count(p) / total for p in parts]
            added = sum(w * value for w, value in zip(weights, alone, strict=True) if w)
            return abs(added - together) if math.isfinite(added) else math.inf

        units = ("labels", "next labels") if "labels" in whole else ()
        others = [LossKind("examples", "sum"), LossKind("examples", "mean")]
        others += [LossKind(unit, "mean") for unit in units if expected.unit != "examples"]  # type: ignore[arg-type]
        best = min(others, key=error)
        # Another kind must fit, and fit better than rounding or a random collator could explain.
        margin = self.precision.tolerance * abs(together)
        fits = error(best) <= margin or error(best) < abs(together) / 10 < error(expected) / 3
        return best if fits and error(expected) > max(margin, 3 * error(best)) else expected

    def _share_or_mean(self, kind: LossKind, whole: Microbatch) -> LossKind:
        """A share would count the loss that balances experts once for each microbatch and rank."""
        share, mean = replace(kind, reduction="share"), replace(kind, reduction="mean")
        if balances_experts(inner_model(self._trainer)) and self._trainer.get_cp_size() == 1:
            with suppress(TypeError):  # from a loss that cannot do without the count
                if not self.precision.differ(self._summed(share, whole), self._summed(mean, whole)):
                    return mean
        return share

    def find_faults(
        self, sample: Sample, inputs: Inputs, unpacked: Inputs, judge: Judge
    ) -> list[Fault]:
        """What `check_model` finds, with each microbatch weighed as the `kind` asks.

        `unpacked` makes the model's arguments as a run without packing would.
        """
        kind = self.kind
        assert kind is not None
        total = max(kind.count(self.microbatch(unpacked, sample.apart())), 1)

        def share(batch: Any, inputs: Inputs = inputs) -> float:
            with seeded(self.precision.seed):
                part = inputs(batch)
            return 0 if part is None else self._summed(kind, part) / total

        return find_faults(share, sample, self.precision, partial(share, inputs=unpacked), judge)

    def _value(self, part: Microbatch, count: int | None = None) -> float:
        trainer, model = self._trainer, self._trainer.model_wrapped
        if balances_experts(inner_model(trainer)):
            part = Microbatch(part, output_router_logits=False)
        return measured(lambda: compute_loss(trainer, model, part, count), self.precision)

    def _summed(self, kind: LossKind, part: Microbatch) -> float:
        return summed_loss(self._trainer, kind, part, lambda count: self._value(part, count))


def _with_own_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(value) if type(value) is list else value
    other = copy.copy(value)
    other.update({key: _with_own_lists(item) for key, item in value.items()})
    return other

"""What both trainers share: steps and evaluations whose loss does not depend on their batches."""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from agnoload.adapters.transformers.inputs import has_labels
from agnoload.adapters.transformers.losses import Entry, Microbatch
from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED

with needs_extra("transformers"):
    import torch
    import transformers

from agnoload.adapters.transformers.evaluation import Results
from agnoload.adapters.transformers.losses import (
    COUNT,
    ComputeLoss,
    LossKind,
    compute_loss,
    expected_kind,
    inner_model,
    is_causal,
    is_replaced,
    summed_loss,
    with_token_weights,
)
from agnoload.adapters.transformers.settings import data_shard

CANNOT_TELL = (
    "get_train_dataloader was replaced, so the trainer cannot tell what a microbatch holds. Leave "
    "it as it is, or subclass transformers.Trainer."
)
_MOST_EMPTY_STEPS = 20
_Trainer = transformers.Trainer if TYPE_CHECKING else object


class LossScales(transformers.TrainerCallback):  # type: ignore[misc]
    """Follows the trainer's loop, and not its calls of `training_step`.

    A subclass may call that method twice for one microbatch, or replace it.

    Attributes:
        is_share: whether the loss takes `num_items_in_batch`, and is divided by it.
        is_applying: whether the weight is applied outside the call that is now running.
    """

    def __init__(self) -> None:
        self.start([], [], is_share=False)

    def start(
        self, weights: Iterable[float], losses: Iterable[ComputeLoss | None], *, is_share: bool
    ) -> None:
        """Begin a step, with the factor for the loss of each of its microbatches.

        `losses` has a `compute_loss` for each of those whose labels have weights of their own.
        """
        self._losses, self._is_loss_taken = deque(losses), False
        self._left, self._is_taken = deque(weights), False
        self.is_share, self.is_applying = is_share, False

    @property
    def is_in_step(self) -> bool:
        return bool(self._left)

    def take(self) -> float:
        """The weight of the running microbatch, which the caller must apply."""
        self._is_taken = True
        return self._left[0]

    def take_loss(self) -> ComputeLoss | None:
        """The `compute_loss` that the caller must use for the running microbatch, if any."""
        self._is_loss_taken = True
        return self._losses[0]

    def on_substep_end(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **objects: Any,
    ) -> None:
        if self._losses and self._losses.popleft() and not self._is_loss_taken:
            raise ValueError(
                "The loss mask has weights other than 0 and 1, which a replaced training_step does "
                "not apply. Call super().training_step in it, or replace compute_loss instead."
            )
        if self._left and self._left.popleft() != 1 and not (self._is_taken or self.is_share):
            warnings.warn(
                "training_step was replaced, so microbatches are not weighed by their labels, and "
                "the loss may change with accumulation and the number of ranks. Call "
                "super().training_step in it, or replace compute_loss instead.",
                stacklevel=1,
            )
        self._is_taken = self._is_loss_taken = False

    on_step_end = on_substep_end


def names_its_batches(loader: object) -> bool:
    return isinstance(getattr(loader, "batches", None), Batches)


def check_other_loader(loader: object) -> None:
    """Warn of such a loader, or refuse it if it has no `batches` whose state could be saved."""
    if not names_its_batches(loader):
        raise ValueError(CANNOT_TELL)
    warnings.warn(
        f"get_train_dataloader returned a {type(loader).__name__}, and not agnoload's loader. So "
        "the trainer cannot check that a step of the plan is a step of the optimiser, and it takes "
        "the whole plan for one epoch. To change the model's arguments, pass transform= instead.",
        stacklevel=1,
    )


def as_microbatch(inputs: Mapping[str, Any]) -> Microbatch:
    """An item of such a loader. Only its labels can tell which of its rows are examples."""
    if isinstance(inputs, Microbatch):
        return inputs
    if "labels" not in inputs:
        raise ValueError(
            f"The loader gave the keys {list(inputs)}. Add 'labels', with -100 for padding and for "
            "filler rows, since the loss is divided by their number."
        )
    part, labels = Microbatch(inputs), inputs["labels"]
    rows = labels.ne(IGNORED).reshape(len(labels), -1).any(dim=1).nonzero().flatten().tolist()
    part.entries = [Entry(example=-1, start=0, row=row, slots=None) for row in rows]
    part.stands_in = not has_labels(part)
    return part


class MicrobatchLoader:
    """What a trainer takes for its loader, if the loader gives `Microbatch`es.

    Attributes:
        kind: the kind of the trainer's loss on them. It is known once iteration has started.
        num_examples: the size of the data set.
    """

    kind: LossKind
    num_examples: int

    def __iter__(self) -> Iterator[Microbatch]:
        raise NotImplementedError


class TrainerBase(_Trainer):  # type: ignore[misc, valid-type]
    """Weighs each microbatch by its share of the whole step, on all ranks together.

    The weight is applied outside `compute_loss`, so that it holds for subclasses that replace it.
    """

    _results: Results | None = None
    # Our own loader for training, if a subclass may have put another around it.
    _wrapped: MicrobatchLoader | None = None
    current_gradient_accumulation_steps: float
    model_accepts_loss_kwargs: bool
    loss_is_scaled_for_ga: bool | None
    _empty_steps = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._scales = LossScales()
        self.add_callback(self._scales)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, MicrobatchLoader):
            return dataloader.num_examples
        return int(super().num_examples(dataloader))

    def get_batch_samples(self, iterator: Iterator[Any], count: int, device: torch.device) -> Any:
        self._scales.start([], [], is_share=False)  # A run that failed may have left some.
        parts = list(islice(iterator, count))
        loader = self.callback_handler.train_dataloader
        if isinstance(loader, MicrobatchLoader):
            kind = loader.kind
        elif not names_its_batches(loader):
            raise ValueError(CANNOT_TELL)
        elif not parts:
            return [], None
        else:
            parts = [as_microbatch(part) for part in parts]
            kind = getattr(self._wrapped, "kind", None) or expected_kind(self, parts[0])
        shards = data_shard(self)[1]
        own = [kind.count(part) for part in parts]
        (total,) = self._over_shards([sum(own)])
        self._note_targets(total)
        given = [part.pop(COUNT) for part in parts if COUNT in part]
        if (
            given
            and kind.unit != "examples"
            and not math.isclose(float(given[0]), total or 1, rel_tol=1e-5)
        ):
            total = float(given[0])
            warnings.warn(
                f"The transform's {COUNT} is not the number of labels in the step, and the loss is "
                "divided by it. If the transform changes labels, leave that key out.",
                stacklevel=1,
            )
        total = total or 1
        # Gradients are averaged over the shards, and added up over microbatches.
        weights: dict[str, list[float]] = {
            "mean": [shards * units / total for units in own],
            "sum": [shards * (units > 0) for units in own],
            "share": [not part.stands_in for part in parts],
        }
        is_share, has_own_step = kind.reduction == "share", is_replaced(self, "training_step")
        losses = [
            None
            if part.weights is None
            else with_token_weights(self, kind, part, self.compute_loss)
            for part in parts
        ]
        self._scales.start(weights[kind.reduction], losses, is_share=is_share)
        if not is_share and not has_own_step:
            return [dict(part) for part in parts], None
        for part in parts:
            # Such a step may apply no weight, but the share of a microbatch without labels is 0.
            if is_share and has_own_step and part.stands_in and kind.unit != "examples":
                for key in part.keys() & {"labels", "shift_labels"}:
                    part[key] = torch.full_like(part[key], IGNORED)
        return [dict(part) for part in parts], torch.tensor(total, device=device)

    def _note_targets(self, total: float) -> None:
        self._empty_steps = 0 if total else self._empty_steps + 1
        # After a step that had labels, more may come, as in data that are not shuffled.
        had_none = self._empty_steps > self.state.global_step
        if had_none and self._empty_steps >= min(_MOST_EMPTY_STEPS, self.state.max_steps):
            raise ValueError(
                f"{self._empty_steps} steps in a row have no label other than -100, so nothing is "
                "learnt. Look for truncation that removes the answers, or a mask that is all 0."
            )
        if not total:
            warnings.warn(
                "A step has no label other than -100, so its loss is 0. Look for truncation that "
                "removes the answers, or a mask that is all 0.",
                stacklevel=1,
            )

    def _over_shards(self, values: list[float]) -> list[float]:
        if self.args.world_size == 1:
            return values
        peers = self.args.world_size // data_shard(self)[1]
        # All ranks must send one type, whether or not their labels have weights.
        own = torch.tensor(values, dtype=torch.float32, device=self.args.device)
        return [value / peers for value in self.accelerator.reduce(own, "sum").tolist()]

    def training_step(
        self,
        model: transformers.PreTrainedModel,
        inputs: Any,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        scales = self._scales
        if not scales.is_in_step:
            return super().training_step(model, inputs, num_items_in_batch)
        weight, is_scaled = scales.take(), self.loss_is_scaled_for_ga
        # A loss that is not yet scaled is divided by this number before the backward pass.
        microbatches = self.current_gradient_accumulation_steps
        self.loss_is_scaled_for_ga, scales.is_applying = weight == 1, True
        if weight != 1:
            self.current_gradient_accumulation_steps = 1 / weight if weight else math.inf
        attributes = cast(dict[str, object], vars(self))
        own = attributes.get("compute_loss")
        if weighted := scales.take_loss():
            attributes["compute_loss"] = weighted  # around that of any subclass
        try:
            count = num_items_in_batch if scales.is_share else None
            loss = super().training_step(model, inputs, count)
        finally:
            self.loss_is_scaled_for_ga, scales.is_applying = is_scaled, False
            self.current_gradient_accumulation_steps = microbatches
            attributes.pop("compute_loss", None)
            attributes.update({"compute_loss": own} if own else {})
        return loss if weight else torch.zeros_like(loss)

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **options: Any) -> Any:
        """The loss is the mean over all labels, and outputs are in the order of the data set."""
        if not isinstance(dataloader, MicrobatchLoader):
            return super().evaluation_loop(dataloader, description, *args, **options)
        self._results = results = Results(self, dataloader.num_examples)
        try:
            output = super().evaluation_loop(dataloader, description, *args, **options)
        finally:
            self._results = None
        metrics = results.finish(is_prediction=description == "Prediction")
        loss, count = self._over_shards([float(results.loss), float(results.count)])
        if count:
            metrics["loss"] = loss / count
        elif description != "Prediction" and not metrics:
            raise ValueError(
                "The evaluation data have no label other than -100, so there is no loss. Look for "
                "truncation that removes the answers, or a mask that is all 0."
            )
        prefix = options.get("metric_key_prefix", "eval") + "_"
        named = {prefix + key.removeprefix(prefix): value for key, value in metrics.items()}
        return type(output)(
            predictions=results.predictions,
            label_ids=results.labels,
            metrics={**output.metrics, **named},
            num_samples=output.num_samples,
        )

    def prediction_step(
        self,
        model: transformers.PreTrainedModel,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: Sequence[str] | None = None,
        **more: Any,
    ) -> Any:
        if (results := self._results) is None:
            with self._own_means():
                step = super().prediction_step
                return step(model, inputs, prediction_loss_only, ignore_keys, **more)
        kind, outputs = self.callback_handler.eval_dataloader.kind, None
        names = ("labels", "shift_labels", *self.label_names)
        has_loss = prediction_loss_only or any(name in inputs for name in names)
        predicts = (
            None if prediction_loss_only else self.own_predictions(model, inputs, ignore_keys)
        )
        needs_outputs = not prediction_loss_only and predicts is None

        def loss(count: int | None) -> float:
            nonlocal outputs
            value = compute_loss(self, model, inputs, count, kind=kind, outputs=needs_outputs)
            value, outputs = value if needs_outputs else (value, None)
            return float(value)

        summed = 0.0
        with torch.no_grad():
            if has_loss:
                summed = summed_loss(self, kind, inputs, loss)
                results.loss, results.count = (
                    results.loss + summed,
                    results.count + kind.count(inputs),
                )
            elif needs_outputs:
                with self.compute_loss_context_manager():
                    outputs = model(**self._prepare_inputs(dict(inputs)))
        if needs_outputs:
            predicts = results.outputs_by_example(inputs, outputs, ignore_keys, has_loss)
        if predicts is not None:
            results.add(inputs, predicts, summed / (kind.count(inputs) or 1))
        return None, None, None

    @contextmanager
    def _own_means(self) -> Iterator[None]:
        """Keeps the count from a model that may ignore it, whose mean would grow with the ranks."""
        takes_count = self.model_accepts_loss_kwargs
        self.model_accepts_loss_kwargs = takes_count and is_causal(inner_model(self))
        try:
            yield
        finally:
            self.model_accepts_loss_kwargs = takes_count

    def own_predictions(
        self,
        model: transformers.PreTrainedModel,
        part: Microbatch,
        ignore_keys: Sequence[str] | None,
    ) -> list[Any] | None:
        """A prediction for each entry, or None if they are the outputs of the forward pass."""
        return None

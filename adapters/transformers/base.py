"""What both trainers share: steps and evaluations whose loss does not depend on their batches."""

import math
import warnings
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from agnoload.core.checks import flag
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED

with needs_extra("transformers"):
    import torch
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

from agnoload.adapters.transformers.evaluation import Results
from agnoload.adapters.transformers.loading import STATE_KEY, MicrobatchLoader, Position, data_shard
from agnoload.adapters.transformers.losses import (
    ComputeLoss,
    Microbatch,
    compute_loss,
    inner_model,
    is_causal,
    is_replaced,
    summed_loss,
    with_token_weights,
)
from agnoload.adapters.transformers.trial import Trial

NO_LABELS = "Look for truncation that removes the answers, or a mask or template that marks none."
_MOST_EMPTY_STEPS = 20
_Trainer = transformers.Trainer if TYPE_CHECKING else object


class Weighing(transformers.TrainerCallback):  # type: ignore[misc]
    """Follows the trainer's loop through a step, and sees that each microbatch gets its weight.

    Counting calls of `training_step` would not do: a subclass may call it twice, or replace it.

    Attributes:
        left: for the running microbatch and those after it, the factor for its loss, and a
            `compute_loss` if its labels have weights of their own.
        is_share: whether the loss takes `num_items_in_batch`, and is divided by it.
        applied_by: the methods that have applied the weight of the running microbatch.
        is_applying: whether `training_step` applies it, outside the call that is now running.
    """

    def __init__(self) -> None:
        self.left: deque[tuple[float, ComputeLoss | None]] = deque()
        self.applied_by: set[str] = set()
        self.is_share = self.is_applying = False

    def on_substep_end(self, *args: object, **objects: object) -> None:
        weight, weighted_loss = self.left.popleft() if self.left else (1, None)
        applied_by, self.applied_by = self.applied_by, set()
        way_out = "Call super().training_step in it, or replace compute_loss instead."
        if weighted_loss and "training_step" not in applied_by:
            raise ValueError(
                "The loss mask has weights other than 0 and 1, which a replaced training_step does "
                f"not apply. {way_out}"
            )
        if weight != 1 and not (applied_by or self.is_share):
            warnings.warn(
                "training_step was replaced, so microbatches are not weighed by their labels, and "
                f"the loss may change with accumulation and the number of ranks. {way_out}",
                stacklevel=1,
            )

    on_step_end = on_substep_end


class TrainerBase(_Trainer):  # type: ignore[misc, valid-type]
    """Weighs each microbatch by its share of the whole step, on all ranks together.

    The weight is applied outside `compute_loss`, so that it holds for subclasses that replace it.

    Attributes:
        trials: what trying the model found, for each form of batches.
    """

    _results: Results | None = None
    # While it trains: the loader, and the position in the data that the checkpoint holds.
    _loader: MicrobatchLoader | None = None
    _saved: Any = None
    _empty_steps = 0
    current_gradient_accumulation_steps: float
    model_accepts_loss_kwargs: bool
    loss_is_scaled_for_ga: bool | None

    def __init__(self, *args: Any, check_model: bool, **options: Any) -> None:
        self.checks_model = flag("check_model", check_model)
        self.trials: dict[Hashable, Trial] = {}
        self._weighing = Weighing()
        super().__init__(*args, **options)
        self.add_callback(self._weighing)
        # First, so that all other callbacks see the plan's epoch.
        self.callback_handler.callbacks.insert(0, Position())

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any
    ) -> Any:
        """As in `transformers`. A resumed run takes the plan's changes from its checkpoint."""
        self._saved = _saved_state(self.args, resume_from_checkpoint)
        self.trials.clear()  # The model or the data may have changed.
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            if self._loader is not None:
                self._loader.close()
            self._loader = self._saved = None
            self._weighing.left.clear()  # A run that failed may have left some.

    def set_initial_training_values(
        self, args: transformers.TrainingArguments, dataloader: Any
    ) -> tuple[int, ...]:
        if not isinstance(dataloader, MicrobatchLoader):
            raise ValueError(
                f"get_train_dataloader returned a {type(dataloader).__name__}, so the trainer can "
                "neither try the model nor tell which step it has reached. Return the loader of "
                "super().get_train_dataloader(), and change the model's arguments in transform= or "
                "the collator, or subclass transformers.Trainer."
            )
        self._loader = dataloader
        return tuple(super().set_initial_training_values(args, dataloader))

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, MicrobatchLoader):
            return dataloader.feed.num_examples
        return int(super().num_examples(dataloader))

    def get_batch_samples(self, iterator: Iterator[Any], count: int, device: torch.device) -> Any:
        parts = list(islice(iterator, count))
        kind, shards = self.callback_handler.train_dataloader.kind, data_shard(self)[1]
        (total,) = self._over_shards([sum(map(kind.count, parts))])
        self._note_targets(total)
        total = total or 1
        is_share, has_own_step = kind.reduction == "share", is_replaced(self, "training_step")
        self._weighing.is_share, self._weighing.left = is_share, deque()
        for part in parts:
            # Gradients are averaged over the shards, and added up over microbatches.
            units = kind.count(part)
            weights = {"mean": shards * units / total, "sum": shards * (units > 0)}
            weight = weights.get(kind.reduction, not part.stands_in)
            loss = None
            if part.weights is not None:
                loss = with_token_weights(self, kind, part, self.compute_loss)
            self._weighing.left.append((weight, loss))
            # Such a step may apply no weight, but the share of a microbatch without labels is 0.
            if is_share and has_own_step and part.stands_in and kind.unit != "examples":
                for key in part.keys() & {"labels", "shift_labels"}:
                    part[key] = torch.full_like(part[key], IGNORED)
        given = torch.tensor(total, device=device) if is_share or has_own_step else None
        return [dict(part) for part in parts], given

    def _note_targets(self, total: float) -> None:
        self._empty_steps = empty = 0 if total else self._empty_steps + 1
        # After a step that had labels, more may come, as in data that are not shuffled.
        if empty > self.state.global_step and empty >= min(_MOST_EMPTY_STEPS, self.state.max_steps):
            raise ValueError(f"{empty} steps in a row have no label other than -100. {NO_LABELS}")
        if empty:
            message = f"A step has no label other than -100, so its loss is 0. {NO_LABELS}"
            warnings.warn(message, stacklevel=1)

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
        weighing = self._weighing
        if not weighing.left:
            return super().training_step(model, inputs, num_items_in_batch)
        weight, weighted_loss = weighing.left[0]
        weighing.applied_by.add("training_step")
        changes: dict[str, object] = {"loss_is_scaled_for_ga": weight == 1}
        if weight != 1:
            # A loss that is not yet scaled is divided by this number before the backward pass.
            changes["current_gradient_accumulation_steps"] = 1 / weight if weight else math.inf
        if weighted_loss:
            changes["compute_loss"] = weighted_loss  # around that of any subclass
        with changed(self, **changes), changed(weighing, is_applying=True):
            count = num_items_in_batch if weighing.is_share else None
            loss = super().training_step(model, inputs, count)
        return loss if weight else torch.zeros_like(loss)

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **options: Any) -> Any:
        """The loss is the mean over all labels, and outputs are in the order of the data set."""
        if not isinstance(dataloader, MicrobatchLoader):
            return super().evaluation_loop(dataloader, description, *args, **options)
        results = Results(self, dataloader.feed.num_examples)
        with changed(self, _results=results):
            output = super().evaluation_loop(dataloader, description, *args, **options)
        metrics = results.finish(is_prediction=description == "Prediction")
        loss, count = self._over_shards([float(results.loss), float(results.count)])
        if count:
            metrics["loss"] = loss / count
        elif description != "Prediction" and not metrics:
            raise ValueError(f"The evaluation data have no label other than -100. {NO_LABELS}")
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
            # A model that ignores the count would give a mean that grows with the ranks.
            takes_count = self.model_accepts_loss_kwargs and is_causal(inner_model(self))
            with changed(self, model_accepts_loss_kwargs=takes_count):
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
                results.loss += summed
                results.count += kind.count(inputs)
            elif needs_outputs:
                with self.compute_loss_context_manager():
                    outputs = model(**self._prepare_inputs(dict(inputs)))
        if needs_outputs:
            predicts = results.outputs_by_example(inputs, outputs, ignore_keys, has_loss)
        if predicts is not None:
            results.add(inputs, predicts, summed / (kind.count(inputs) or 1))
        return None, None, None

    def own_predictions(
        self,
        model: transformers.PreTrainedModel,
        part: Microbatch,
        ignore_keys: Sequence[str] | None,
    ) -> list[Any] | None:
        """A prediction for each entry, or None if they are the outputs of the forward pass."""
        return None


@contextmanager
def changed(owner: object, **attributes: object) -> Iterator[None]:
    """Give an object these attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes.keys() & own.keys()}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _saved_state(args: transformers.TrainingArguments, checkpoint: str | bool | None) -> Any:
    """The position in the data that a checkpoint holds, or None if the run does not resume."""
    if args.ignore_data_skip:
        raise ValueError(
            "ignore_data_skip=True would repeat data after a resume. Leave it out: resuming "
            "reads no earlier data."
        )
    if not (folder := get_last_checkpoint(args.output_dir) if checkpoint is True else checkpoint):
        return None
    states = transformers.TrainerState.load_from_json(f"{folder}/trainer_state.json")
    if STATE_KEY not in states.stateful_callbacks:
        raise ValueError(
            "The checkpoint was not written by agnoload's Trainer, so its step says nothing "
            "about these batches. Load its weights, and train without resume_from_checkpoint."
        )
    return states.stateful_callbacks[STATE_KEY]

"""What both trainers share: steps and evaluations whose loss does not depend on their batches."""

import importlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any

from agnoload.core.checks import flag
from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import torch
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

from agnoload.adapters.transformers.evaluation import Results
from agnoload.adapters.transformers.loading import STATE_KEY, MicrobatchLoader, Position, data_shard
from agnoload.adapters.transformers.loss_weighting import LossWeighting
from agnoload.adapters.transformers.losses import (
    MeanOver,
    Microbatch,
    changed,
    compute_loss,
    inner_model,
    is_causal,
    summed_loss,
)
from agnoload.adapters.transformers.trial import Trial

NO_LABELS = "Look for truncation that removes the answers, or a mask or template that marks none."
_MOST_EMPTY_STEPS = 20
_Trainer = transformers.Trainer if TYPE_CHECKING else object


class TrainerBase(_Trainer):  # type: ignore[misc, valid-type]
    """Weighs each microbatch by its share of the whole step, on all ranks together.

    Attributes:
        trials: what trying the model found, for each form of batches.
    """

    _results: Results | None = None
    # While it trains: the loader, and the position in the data that the checkpoint holds.
    _loader: MicrobatchLoader | None = None
    _saved: Any = None
    _empty_steps = 0
    model_accepts_loss_kwargs: bool

    def __init__(self, *args: Any, check_model: bool, mean_over: MeanOver, **options: Any) -> None:
        if mean_over not in (None, "labels", "examples") and not callable(mean_over):
            raise ValueError(
                f"{mean_over=!r} is not known. Pass 'labels' for a mean over the tokens that have "
                "a label, 'examples', or a function that counts in the model's arguments."
            )
        self.checks_model, self.mean_over = flag("check_model", check_model), mean_over
        self.trials: dict[Hashable, Trial] = {}
        self._weighting = LossWeighting(self)
        super().__init__(*args, **options)
        # First, so that all other callbacks see the plan's epoch.
        self.callback_handler.callbacks[:0] = Position(), self._weighting

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any
    ) -> Any:
        """As in `transformers`. A resumed run takes the plan's changes from its checkpoint."""
        self._saved = _saved_state(self.args, resume_from_checkpoint)
        self.trials.clear()  # The model or the data may have changed.
        # Older versions have no get_resumed_dataloader, and call this function in its place.
        resuming = changed(
            importlib.import_module("transformers.trainer"),
            skip_first_batches=self.get_resumed_dataloader,
        )
        is_old = not hasattr(transformers.Trainer, "get_resumed_dataloader")
        try:
            with resuming if is_old and self._saved is not None else nullcontext():
                return super().train(resume_from_checkpoint, *args, **options)
        finally:
            if self._loader is not None:
                self._loader.close()
            self._loader = self._saved = None
            self._weighting.end_step()  # A run that failed may have stopped within one.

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
        self._weighting.begin_step(parts, kind, total or 1, shards)
        return [dict(part) for part in parts], torch.tensor(total or 1, device=device)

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

    def training_step(self, *args: Any, **options: Any) -> Any:
        # The loss is weighed already, and some versions would divide it by this number.
        with changed(self, current_gradient_accumulation_steps=1):
            return super().training_step(*args, **options)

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

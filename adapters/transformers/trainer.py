"""A Hugging Face `Trainer` for which one step of a plan is one step of the optimiser."""

import math
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from agnoload.adapters.reading import require_batches
from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.plan import check_same_past

with needs_extra("transformers"):
    import torch
    import transformers

from agnoload.adapters.transformers.base import TrainerBase
from agnoload.adapters.transformers.evaluation import (
    check_left_padding,
    generate,
    generation_options,
)
from agnoload.adapters.transformers.inputs import Transform
from agnoload.adapters.transformers.loading import MicrobatchLoader
from agnoload.adapters.transformers.losses import MeanOver, Microbatch, changed, inner_model
from agnoload.adapters.transformers.plan_feed import PlanFeed, count_epochs


class Trainer(TrainerBase, transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that takes `Batches` to train on, evaluate and predict.

    One step of the plan is one update, and the trainer shards it. `gradient_accumulation_steps`
    splits it into microbatches, which changes memory use and not the result. The whole plan runs,
    unless `max_steps` stops it earlier. The `"epoch"` strategies and callbacks follow the plan's
    epochs, and its last step ends one. `num_train_epochs`, if set, must be 1 or the plan's.

    Filler rows are removed before a model could count them. For a causal model or under
    `torch_compile`, they stay if they are harmless, to keep the plan's shapes. Labels are shifted
    for a causal model that does not shift them, such as `BartForCausalLM`. A `data_collator` that
    does more than pad, and would not be called, is refused.

    Args:
        *args: those of `transformers.Trainer`.
        transform: turns a microbatch of NumPy arrays into the model's arguments, with labels of
            -100 for padding. The check calls it many times, so take random numbers from
            `batch["step"]`. By default, padding is moved to the right and the model's view is
            applied: `hf_padded`, `hf_packed`, `hf_padding_free` under flash attention, `hf_seq2seq`
            with `decoder_input_ids`, or `hf_classification`.
        check_model: make the comparisons of `check_model` before step 0, and raise ValueError if
            they fail or cannot run. With False, the loss is taken to be a mean over `mean_over`, or
            else over what is usual for the model.
        mean_over: what a microbatch's loss is a mean over: `"labels"`, `"examples"`, or a function
            that counts it in the model's arguments. For class weights, that is
            `lambda inputs: weights[inputs["labels"]].sum()`. The check verifies it, and by default
            finds it.
        **options: those of `transformers.Trainer`.
    """

    train_dataset: Any
    lr_scheduler: Any

    def __init__(
        self,
        *args: Any,
        transform: Transform | None = None,
        check_model: bool = True,
        mean_over: MeanOver = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, check_model=check_model, mean_over=mean_over, **options)
        self._transform = transform
        self._generation: dict[str, Any] | None = None
        self._start_step, self._makes_scheduler = 0, self.lr_scheduler is None

    def get_train_dataloader(self) -> MicrobatchLoader:
        if not isinstance(self.train_dataset, Batches):
            raise ValueError(
                f"train_dataset is a {type(self.train_dataset).__name__}. Pass Batches(source, "
                "plan), or keep your data set and collator with TokenBudgetMixin."
            )
        if self._loader is None:
            self._start_step = 0
            if self._saved is not None:
                self.train_dataset, self._start_step = self.train_dataset.resume(self._saved)
        feed = PlanFeed(self, self.train_dataset, self._transform, trains=True)
        return MicrobatchLoader(self, feed)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # It starts at the trainer's step by itself.

    def set_initial_training_values(
        self, args: transformers.TrainingArguments, dataloader: Any
    ) -> tuple[int, ...]:
        """The loops are given no bounds, since the plan ends each epoch and the run."""
        _, _, examples, _, batch_size, _, _ = super().set_initial_training_values(args, dataloader)
        batches, endless = self.train_dataset, sys.maxsize
        max_steps = self._max_steps(batches, is_running=False)
        epochs = endless if self._start_step < max_steps else 0
        samples = examples * count_epochs(batches.plan) * max_steps // len(batches)
        microbatches = endless * args.gradient_accumulation_steps
        return epochs, endless, examples, samples, batch_size, microbatches, max_steps

    def _max_steps(self, batches: Batches, *, is_running: bool) -> int:
        args, epochs = self.args, count_epochs(batches.plan)
        # The default is told from a 3 that the user has written by being the very same object.
        is_unset = args.num_train_epochs is transformers.TrainingArguments.num_train_epochs
        is_plans = is_unset or is_running or args.num_train_epochs <= 1
        is_plans |= args.num_train_epochs == epochs
        if args.max_steps > len(batches) or (args.max_steps < 0 and not is_plans):
            raise ValueError(
                f"max_steps={args.max_steps} with num_train_epochs={args.num_train_epochs} does "
                f"not fit the plan, which has {len(batches):,} steps in {epochs:,} epoch(s). Leave "
                "both out to run the whole plan, and give the plan num_epochs or num_steps."
            )
        whole = math.ceil(min(args.num_train_epochs, 1) * len(batches))
        return int(args.max_steps if args.max_steps >= 0 else whole)

    def set_batches(self, batches: Batches) -> None:
        """Go on from the step reached with `batches` of a changed plan, as after `plan.remix`.

        Call it on every rank, from a callback's `on_step_end` or `on_evaluate`. The running plan is
        `trainer.train_dataset.plan`. If the number of steps changes, a learning rate schedule that
        the trainer made is stretched to it.

        Raises:
            ValueError: if the new plan differs in steps that have been trained on.
        """
        require_batches(batches)
        if self._loader is not None:
            state = self.state
            check_same_past(self.train_dataset.plan, batches.plan, state.global_step)
            max_steps = self._max_steps(batches, is_running=state.global_step > 0)
            if max_steps != state.max_steps:
                self._stretch_schedule(max_steps)
            self._loader.feed = PlanFeed(self, batches, self._transform, trains=True)
            self._loader.close()
            self._loader.feed.record(state, self.control)
            if max_steps != state.max_steps:
                state.max_steps = max_steps
                self.control.should_training_stop = state.global_step >= max_steps
        self.train_dataset = batches

    def _stretch_schedule(self, max_steps: int) -> None:
        """Give the learning rate the schedule that a run resumed here would have."""
        old = self.lr_scheduler
        if not self._makes_scheduler:
            warnings.warn(
                f"The run now has {max_steps:,} steps. Its learning rate goes on to follow the "
                "scheduler that you passed.",
                stacklevel=3,
            )
            return
        if self.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy", "constant"):
            return  # These do not depend on the number of steps.
        if not isinstance(old, torch.optim.lr_scheduler.LambdaLR):
            raise ValueError(
                f"The new plan has {max_steps:,} steps, and a {type(old).__name__} cannot be "
                "stretched to them. Set max_steps, so that the run keeps its length, or save a "
                "checkpoint and resume it with the new plan."
            )
        self.lr_scheduler = None
        old.lr_lambdas = self.create_scheduler(max_steps).lr_lambdas
        self.lr_scheduler = old
        old.last_epoch -= 1
        old.step()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._loader_of(data) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._loader_of(test_dataset) or super().get_test_dataloader(test_dataset)

    def _loader_of(self, data: Any) -> MicrobatchLoader | None:
        if isinstance(data, Batches):
            return MicrobatchLoader(self, PlanFeed(self, data, self._transform, trains=False))
        if self._generation is not None:
            raise ValueError(
                f"This trainer generates only for Batches, and was given a {type(data).__name__}. "
                "Pass Batches(source, plan), or use Seq2SeqTrainer with TokenBudgetMixin."
            )
        return None

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "eval",
        **options: Any,
    ) -> Any:
        """The metrics of `eval_dataset`. The arguments are like those of `predict`."""
        with self._generating(options):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "test",
        **options: Any,
    ) -> Any:
        """The outputs for every example, in the order of the data set and padded with -100.

        Packed rows are cut up, and the pieces of a split document are joined. Every rank holds all
        outputs in the end, so keep less than the logits with `preprocess_logits_for_metrics`, which
        is called for each example. Under `batch_eval_metrics`, `compute_metrics` is called once.

        Args:
            test_dataset: `Batches`, planned with `bucket` if tokens are to be generated.
            ignore_keys: outputs of the model to leave out.
            metric_key_prefix: the start of each metric's name.
            **options: for `generate`, such as `max_new_tokens`. With any, or with
                `predict_with_generate` among the training arguments, the outputs are generated
                tokens. A causal model gives only its new ones. Its prompt ends before the last
                answer that labels or a mask mark, or else is the whole example. Prompts are padded
                on the left, and a model whose output that changes is refused.
        """
        with self._generating(options):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def _generating(self, options: dict[str, Any]) -> AbstractContextManager[None]:
        self._trusts_left_padding = not self.checks_model
        # `evaluate` calls itself for each of several data sets, without the options.
        return changed(self, _generation=self._generation or generation_options(self.args, options))

    def own_predictions(
        self,
        model: transformers.PreTrainedModel,
        part: Microbatch,
        ignore_keys: Sequence[str] | None,
    ) -> list[Any] | None:
        if self._generation is None:
            return None
        model = self.accelerator.unwrap_model(model)
        if not self._trusts_left_padding:
            check_left_padding(inner_model(self))
            self._trusts_left_padding = True
        with self.accelerator.autocast():
            rows = generate(model, inner_model(self), part, self._generation)
        return [(tokens,) for tokens in rows]

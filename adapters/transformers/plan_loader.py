"""The loader that `Trainer` reads: each step of a plan in microbatches, in the plan's epochs."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agnoload.adapters.reading import has_prepacked_rows
from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED
from agnoload.planning.plan import Plan

with needs_extra("transformers"):
    import torch
    import transformers
    from transformers import DataCollatorWithPadding, default_data_collator

from agnoload.adapters.torch import loader
from agnoload.adapters.transformers.base import MicrobatchLoader
from agnoload.adapters.transformers.checks import check_trainer
from agnoload.adapters.transformers.inputs import (
    Causal,
    Collated,
    InputBuilder,
    Transform,
    default_transform,
    has_labels,
    is_masked_model,
)
from agnoload.adapters.transformers.losses import (
    LossKind,
    Microbatch,
    balances_experts,
    expected_kind,
    has_own_loss,
    inner_model,
)
from agnoload.adapters.transformers.settings import STATE_KEY, data_shard, loader_options

Tried = dict[tuple[Any, ...], tuple[InputBuilder, LossKind | None]]
"""What trying the model found, for each form of batches, so that it is tried once."""


def _has_packed_rows(batches: Batches) -> bool:
    return bool(batches.plan.outline.max_segments) or has_prepacked_rows(batches)


class PlanLoader(MicrobatchLoader):
    """Gives `gradient_accumulation_steps` microbatches for each step.

    A loader for training goes on from the step that the trainer has reached, whenever it is asked.

    Args:
        tried: None if the model is not to be tried.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        batches: Batches,
        transform: Transform | None,
        tried: Tried | None,
        *,
        trains: bool,
    ) -> None:
        self._trainer, self._transform, self._tried = trainer, transform, tried
        self._trains, self._parts = trains, int(trainer.args.gradient_accumulation_steps)
        self.set_batches(batches)

    def set_batches(self, batches: Batches) -> None:
        """Read these batches from the next step on. What was read ahead is discarded."""
        if self._trainer.get_cp_size() > 1 and _has_packed_rows(batches):
            raise ValueError(
                "Context parallelism drops the attention mask, so the examples of a packed row "
                "would see each other. Plan with bucket, or train without context parallelism."
            )
        self.batches = batches.with_shard(*data_shard(self._trainer))
        self.num_examples = batches.plan.num_examples
        self._reading: Iterator[Microbatch] | None = None

    def __len__(self) -> int:
        return len(self.batches) * self._parts

    def __iter__(self) -> Iterator[Microbatch]:
        # The trainer starts anew at each epoch, but one reading serves them all.
        while True:
            if self._reading is None:
                goes_on = self._trains and self._trainer.is_in_train
                self._reading = self._read(self._trainer.state.global_step if goes_on else 0)
            if (part := next(self._reading, None)) is None:
                self._reading = None
                return
            yield part

    def close(self) -> None:
        """End the workers of a reading that was left before its end."""
        self._reading = None

    def _read(self, start: int) -> Iterator[Microbatch]:
        batches, count = self.batches, self.batches.shard[1]
        batches.with_shard(0, count * self._parts).check_start(start)
        builder, kind = self._input_builder(start)
        options = {**loader_options(self._trainer.args), "group": "self" if count == 1 else None}
        steps = loader(batches, start, transform=replace(builder, shift=None), **options)
        for number, step in enumerate(steps, start):
            parts = [None if each is None else builder.as_microbatch(each) for each in step]
            real = [part for part in parts if part is not None] or self._of_others(builder, number)
            self.kind = kind = kind or expected_kind(self._trainer, real[0])
            donor = next(filter(has_labels, real), real[0])
            # All copies are made first, since training may change a microbatch in place.
            yield from [
                self._stand_in(donor)
                if part is None or (self._trains and not has_labels(part))
                else part
                for part in parts
            ]

    def _stand_in(self, donor: Microbatch) -> Microbatch:
        part = donor.stand_in()
        # A loader around this one may hand on a plain dict, in which only the labels tell.
        if self._trains and self._trainer.callback_handler.train_dataloader not in (self, None):
            for key in part.keys() & {"labels", "shift_labels"}:
                part[key] = torch.full_like(part[key], IGNORED)
        return part

    def _of_others(self, builder: InputBuilder, number: int) -> list[Microbatch]:
        """Rows of another shard, for a rank that has only filler. It does not count them."""
        count = self.batches.shard[1] * self._parts
        others = (self.batches.with_shard(index, count) for index in range(count))
        return [next(part for each in others if (part := builder.microbatch(each[number])))]

    def _input_builder(self, start: int) -> tuple[InputBuilder, LossKind | None]:
        trainer, batches = self._trainer, self.batches
        model, transform = inner_model(trainer), self._chosen_transform()
        # Without filler, shapes vary. A compiler minds that, and only some models mind filler.
        is_compiled = trainer.args.torch_compile or trainer.args.device.type == "xla"
        keeps_filler = isinstance(transform, Causal) or (is_compiled and self._tried is not None)
        is_users = self._transform is not None
        # With either of these, transformers keeps the labels from the model.
        hides_labels = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        builder = InputBuilder(
            transform=transform,
            keeps_filler=keeps_filler and not balances_experts(model),
            parts=self._parts,
            missing_counts=tuple(batches.schema.missing_counts),
            applies_weights=not (is_users and has_own_loss(trainer)),
            schema=None if is_users else batches.schema,
            shift=shift if hides_labels or not is_users else None,
        )
        if self._tried is None:
            return builder, None
        outline = batches.plan.outline
        form: tuple[Any, ...] = (*batches.schema.features, *builder.missing_counts)
        form += (outline.max_segments is None, outline.overlap, has_prepacked_rows(batches))
        if form not in self._tried:
            is_split = self._parts * batches.shard[1] > 1
            self._tried[form] = check_trainer(
                trainer, batches, start, builder, is_split=is_split, is_users=is_users
            )
        found, kind = self._tried[form]
        return replace(builder, transform=found.transform, keeps_filler=found.keeps_filler), kind

    def _chosen_transform(self) -> Transform:
        trainer, model = self._trainer, inner_model(self._trainer)
        collator = trainer.data_collator
        only_pads = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        if self._transform is None and is_masked_model(model):
            if not only_pads:
                return Collated(collator, trainer.args.seed)
            if self._trains and "labels" not in self.batches.schema.features:
                raise ValueError(
                    f"{type(model).__name__} has nothing to predict, since no token is masked. "
                    "Pass data_collator=DataCollatorForLanguageModeling(tokenizer)."
                )
        elif not only_pads:
            warnings.warn(
                f"The data_collator, {collator!r:.80}, is not called, since Batches are collated "
                "already. If it changes tokens or labels, do that in transform=, or keep your data "
                "set and collator with agnoload.adapters.transformers.TokenBudgetMixin.",
                stacklevel=1,
            )
        overlaps = self.batches.plan.outline.overlap > 0
        return self._transform or default_transform(model, overlaps=overlaps)


def count_epochs(plan: Plan) -> int:
    return plan[-1].epoch + 1


def steps_of_epoch(plan: Plan, step: int) -> tuple[int, range]:
    """The epoch of a step, and all steps of that epoch.

    >>> from agnoload import fixed
    >>> steps_of_epoch(fixed(6, batch_size=2, num_epochs=3), 4)
    (1, range(3, 6))
    """
    epoch = plan[step].epoch
    first = bisect_left(plan, epoch, hi=step, key=lambda each: each.epoch)
    return epoch, range(first, bisect_right(plan, epoch, lo=step, key=lambda each: each.epoch))


class PlanEpochs(transformers.TrainerCallback):  # type: ignore[misc]
    """Ends the trainer's epoch where the plan's ends, and keeps the position in its state."""

    _plan: Plan | None = None
    _epoch, _steps = 0, range(0)

    def on_train_begin(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **objects: Any,
    ) -> None:
        if isinstance(loader := objects["train_dataloader"], PlanLoader):
            state.num_train_epochs = count_epochs(loader.batches.plan)

    def on_step_end(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **objects: Any,
    ) -> None:
        batches, done = objects["train_dataloader"].batches, state.global_step
        state.stateful_callbacks[STATE_KEY] = batches.state(done)
        if not isinstance(objects["train_dataloader"], PlanLoader):
            return  # Another loader would start again, or lose what it has read ahead.
        if batches.plan is not self._plan or done - 1 not in self._steps:
            self._plan = batches.plan
            self._epoch, self._steps = steps_of_epoch(batches.plan, done - 1)
        state.epoch = self._epoch + (done - self._steps.start) / len(self._steps)
        control.should_epoch_stop = done == self._steps.stop

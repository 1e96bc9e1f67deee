"""What `Trainer` reads: each step of a plan in microbatches, in the plan's epochs."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from agnoload import views
from agnoload.adapters.model_check.comparisons import Fault
from agnoload.adapters.model_check.samples import SampleStep
from agnoload.adapters.reading import has_prepacked_rows
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.plan import Plan

with needs_extra("transformers"):
    import torch
    import transformers
    from transformers import DataCollatorWithPadding, default_data_collator

from agnoload.adapters.torch import loader
from agnoload.adapters.transformers.inputs import (
    Causal,
    Collated,
    InputBuilder,
    Transform,
    default_transform,
    is_masked_model,
)
from agnoload.adapters.transformers.isolation import isolated_copy
from agnoload.adapters.transformers.loading import (
    STATE_KEY,
    Feed,
    data_shard,
    loader_options,
    refuse_packing_in_context,
)
from agnoload.adapters.transformers.losses import (
    Microbatch,
    balances_experts,
    has_own_loss,
    inner_model,
)
from agnoload.adapters.transformers.trial import Trial


class PlanFeed(Feed):
    """Gives `gradient_accumulation_steps` microbatches for each step.

    In training it goes on from the step that the trainer has reached, whenever it is asked.
    """

    spans_epochs = True

    def __init__(
        self,
        trainer: transformers.Trainer,
        batches: Batches,
        transform: Transform | None,
        *,
        trains: bool,
    ) -> None:
        is_packed = batches.plan.outline.max_segments or has_prepacked_rows(batches)
        if is_packed and trainer.get_cp_size() > 1:
            refuse_packing_in_context()
        self._trainer, self._transform, self.trains = trainer, transform, trains
        self.batches = batches.with_shard(*data_shard(trainer))
        self.num_examples = batches.plan.num_examples
        self._parts = int(trainer.args.gradient_accumulation_steps)
        self._all_parts = self._parts * self.batches.shard[1]
        self._epoch, self._steps = 0, range(0)

    def __len__(self) -> int:
        return len(self.batches) * self._parts

    def begin(self) -> Hashable:
        trainer, batches, outline = self._trainer, self.batches, self.batches.plan.outline
        self._start = trainer.state.global_step if self.trains and trainer.is_in_train else 0
        batches.with_shard(0, self._all_parts).check_start(self._start)
        model, transform = inner_model(trainer), self._chosen_transform()
        # Without filler, shapes vary. A compiler minds that, and only some models mind filler.
        is_compiled = trainer.args.torch_compile or trainer.args.device.type == "xla"
        keeps_filler = isinstance(transform, Causal) or (is_compiled and trainer.checks_model)
        is_users = self._transform is not None
        # With either of these, transformers keeps the labels from the model.
        hides_labels = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        self._builder = InputBuilder(
            transform=transform,
            keeps_filler=keeps_filler and not balances_experts(model),
            parts=self._parts,
            missing_counts=tuple(batches.schema.missing_counts),
            applies_weights=not (is_users and has_own_loss(trainer)),
            schema=None if is_users else batches.schema,
            shift=shift if hides_labels or not is_users else None,
        )
        layout = outline.max_segments is None, outline.overlap, has_prepacked_rows(batches)
        return *batches.schema.features, *batches.schema.missing_counts, *layout

    def _chosen_transform(self) -> Transform:
        trainer, model = self._trainer, inner_model(self._trainer)
        collator = trainer.data_collator
        only_pads = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        if self._transform is None and is_masked_model(model):
            if not only_pads:
                return Collated(collator, trainer.args.seed)
            if self.trains and "labels" not in self.batches.schema.features:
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

    def read(self, trial: Trial) -> Iterator[list[Microbatch | None]]:
        builder, batches = self._builder, self.batches
        if found := trial.inputs:
            transform = self._transform or found.transform
            builder = replace(builder, transform=transform, keeps_filler=found.keeps_filler)
        options = loader_options(self._trainer.args)
        options["group"] = "self" if batches.shard[1] == 1 else None
        steps = loader(batches, self._start, transform=replace(builder, shift=None), **options)
        for number, step in enumerate(steps, self._start):
            parts = [None if each is None else builder.as_microbatch(each) for each in step]
            if not any(parts):  # This rank has only filler, and so runs the rows of another.
                others = (batches.with_shard(n, self._all_parts) for n in range(self._all_parts))
                parts[0] = next(
                    filter(None, (builder.microbatch(each[number]) for each in others))
                ).stand_in()
            yield parts

    def record(
        self, state: transformers.TrainerState, control: transformers.TrainerControl
    ) -> None:
        """Also ends the trainer's epoch where the plan's ends."""
        plan, done = self.batches.plan, state.global_step
        state.stateful_callbacks[STATE_KEY] = self.batches.state(done)
        if done - 1 not in self._steps:
            state.num_train_epochs = count_epochs(plan)
            self._epoch, self._steps = steps_of_epoch(plan, max(done - 1, 0))
        state.epoch = self._epoch + (done - self._steps.start) / len(self._steps)
        control.should_epoch_stop = done == self._steps.stop

    def examine(self, trial: Trial) -> list[Fault]:
        """Also finds the cheapest inputs under which the loss is exact."""
        builder, sample = self._builder, SampleStep(self.batches, self._start)
        trial.precision.is_random = isinstance(builder.transform, Collated)
        if self._transform is not None:
            builder = replace(builder, transform=isolated_copy(self._transform))
        shifts, is_causal = False, isinstance(builder.transform, Causal)
        if is_causal:
            batch = sample.batch([sample.examples[:1]], padded=False)
            part = trial.microbatch(builder.with_causal(packed_view=_one_a_row).microbatch, batch)
            sees_future, shifts = _causal_habits(self._trainer, trial, part)
            if sees_future:
                finding = (
                    "Its outputs depend on later tokens, so it would see what it is to predict."
                )
                return [Fault("future", finding)]
        builder = builder.with_causal(shifts=shifts)
        unpacked = builder.with_causal(packed_view=_one_a_row).microbatch
        whole = trial.microbatch(unpacked, sample.apart())
        if not whole.keys() & {"labels", *self._trainer.label_names} and not sample.is_packed:
            return []  # Without labels, as for a prediction, there may be no loss.
        kind = trial.find_kind(sample, unpacked)
        trial.kind = replace(kind, unit="labels") if shifts else kind
        refusals = []
        for candidate in _candidates(builder, sample):
            try:
                faults = trial.find_faults(sample, candidate.microbatch, unpacked, self._judged)
            except Exception as error:
                if not (sample.is_packed and is_causal):
                    raise
                faults = [Fault("packing", f"The model fails on packed rows, with {error!r}.")]
            if not any(fault.is_certain for fault in faults):
                trial.inputs = candidate
                return faults
            refusals.append(faults[-1])
        return refusals[:1]

    def _judged(self, fault: Fault) -> Fault | None:
        if fault.kind == "split":
            # The user may want a loss of the whole batch, as with in-batch negatives.
            is_certain = fault.is_certain and not has_own_loss(self._trainer)
            return replace(fault, is_certain=is_certain) if self._all_parts > 1 else None
        is_meant = fault.kind == "random" and isinstance(self._builder.transform, Collated)
        return None if is_meant else fault


def _candidates(builder: InputBuilder, sample: SampleStep) -> Iterator[InputBuilder]:
    """The ways to make the model's inputs, the cheapest first."""
    yield builder
    if builder.keeps_filler:
        yield (builder := replace(builder, keeps_filler=False))
    causal = builder.transform
    if sample.is_packed and isinstance(causal, Causal) and causal.packed_view is views.hf_packed:
        yield builder.with_causal(packed_view=views.hf_padding_free)


def _one_a_row(batch: Batch) -> dict[str, Any]:
    """A packed batch whose rows hold one example each, as if it had been planned with `bucket`."""
    ids = batch["example_ids"].reshape(len(batch["example_ids"]), -1)[:, 0]
    kept = {key: value for key, value in batch.items() if not key.endswith("_entry_ids")}
    return views.hf_padded({**kept, "example_ids": ids})


def _causal_habits(
    trainer: transformers.Trainer, trial: Trial, part: Microbatch
) -> tuple[bool, bool]:
    """Whether a model sees later tokens, and whether the labels must be shifted for it."""
    inputs = trainer._prepare_inputs(dict(part))
    tokens, labels, outputs = inputs["input_ids"], inputs["labels"], trainer.model_wrapped(**inputs)
    logits = getattr(outputs, "logits", None)
    if logits is None or logits.shape[:-1] != labels.shape or outputs.loss is None:
        return False, False
    logits, half = logits[0].float(), tokens.shape[1] // 2
    # Any other token that is surely in the vocabulary.
    changed = torch.cat([tokens[:, :half], (tokens[:, half:] - 1).abs()], dim=1)
    later = trainer.model_wrapped(**{**inputs, "input_ids": changed}).logits[0].float()
    effects = (later - logits).abs().nan_to_num(0).amax(dim=1)
    noise = (0.1 if trial.precision.is_coarse else 1e-4) * effects[half:].max()
    from_same, from_next = (
        abs(torch.nn.functional.cross_entropy(logits, targets) - outputs.loss)
        for targets in (labels[0], labels[0].roll(-1))
    )
    shifts = from_same <= trial.precision.tolerance * outputs.loss and from_same < from_next
    return bool(effects[:half].max() > noise), bool(shifts)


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

"""What `Trainer` reads: each step of a plan in microbatches, in the plan's epochs."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from agnoload import views
from agnoload.adapters.model_check.comparisons import Fault, on_first_that_runs
from agnoload.adapters.model_check.samples import SampleStep, samples_of
from agnoload.adapters.reading import Facts, Place, has_prepacked_rows
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED
from agnoload.planning.plan import Plan

with needs_extra("transformers"):
    import torch
    import transformers

from agnoload.adapters.model_check.torch_runs import seeded
from agnoload.adapters.torch import loader
from agnoload.adapters.transformers.inputs import (
    Causal,
    Collated,
    InputBuilder,
    Transform,
    default_transform,
    is_masked_model,
)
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
    inner_model,
    may_apply_weights,
)
from agnoload.adapters.transformers.tensor_samples import (
    DRAWS,
    DrawnSample,
    are_alike,
    rows_with_labels,
)
from agnoload.adapters.transformers.trial import Trial

# To leave these out changes nothing, and an ordinary data set for evaluation may need one.
_ONLY_PAD = (
    transformers.default_data_collator,
    transformers.DefaultDataCollator,
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)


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
            keeps_filler=keeps_filler and not balances_experts(trainer),
            parts=self._parts,
            missing_counts=tuple(batches.schema.missing_counts),
            applies_weights=not (is_users and may_apply_weights(trainer)),
            schema=None if is_users else batches.schema,
            shift=shift if hides_labels or not is_users else None,
        )
        layout = outline.max_segments is None, outline.overlap, has_prepacked_rows(batches)
        return *batches.schema.features, *batches.schema.missing_counts, *layout

    def facts(self) -> Facts:
        return Place(self.batches, self._start).facts()

    def _chosen_transform(self) -> Transform:
        trainer, model = self._trainer, inner_model(self._trainer)
        collator = trainer.data_collator
        only_pads = any(collator is each or type(collator) is each for each in _ONLY_PAD)
        if self._transform is None and is_masked_model(model):
            if not only_pads:
                return Collated(collator, trainer.args.seed)
            if self.trains and "labels" not in self.batches.schema.features:
                raise ValueError(
                    f"{type(model).__name__} has nothing to predict, since no token is masked. "
                    "Pass data_collator=DataCollatorForLanguageModeling(tokenizer)."
                )
        elif not only_pads:
            raise ValueError(
                f"The data_collator, {collator!r:.80}, would not be called, since Batches are "
                "collated already. Leave it out. If it changes tokens or labels, do that in "
                "transform=, or keep your data set and collator with TokenBudgetMixin."
            )
        overlaps = self.batches.plan.outline.overlap > 0
        return self._transform or default_transform(
            model, overlaps=overlaps, counts_padding=balances_experts(trainer)
        )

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

    def examine(self, trial: Trial) -> Fault | None:
        samples = samples_of(self.batches, self._start, parts=self._parts)
        return on_first_that_runs(samples, partial(self._examine, trial))

    def _examine(self, trial: Trial, sample: SampleStep) -> Fault | None:
        """Also finds the cheapest inputs under which the loss is exact."""
        trainer, builder, is_split = self._trainer, self._builder, self._all_parts > 1
        whole = trial.microbatch(builder.microbatch, sample.apart())
        has_labels = whole.keys() & {"labels", *trainer.label_names}
        if not (self.trains or has_labels or sample.is_packed):
            return None  # For a prediction there may be no loss.
        if balances_experts(trainer) and (fault := _counted_padding(trial, builder, sample)):
            return fault
        shifts = False
        if isinstance(builder.transform, Causal):
            fault, shifts = _examine_causal(trainer, trial, builder, sample)
            if fault:
                return fault
            builder = builder.with_causal(shifts=shifts)
        elif self._transform is not None or isinstance(builder.transform, Collated):
            without_filler = replace(builder, keeps_filler=False)
            if drawn := self._drawn(trial, without_filler, sample):
                trial.kind = trial.find_kind(drawn, Microbatch.changed)
                trial.inputs = without_filler
                return trial.find_fault(drawn, Microbatch.changed, is_split=is_split)
        in_rows = builder.with_causal(packed_view=views.hf_packed).microbatch
        kind = trial.find_kind(sample, builder.microbatch)
        trial.kind = replace(kind, unit="labels") if shifts and kind.unit == "next labels" else kind

        def fault_of(candidate: InputBuilder) -> Fault | None:
            whole = trial.microbatch(candidate.microbatch, sample.apart())
            sample.joins_rows = len(whole.get("input_ids", ())) == 1
            is_ours = isinstance(builder.transform, Causal)
            rows = in_rows if is_ours else None if sample.joins_rows else candidate.microbatch
            trial.inputs = candidate
            return trial.find_fault(sample, candidate.microbatch, in_rows=rows, is_split=is_split)

        if not (fault := fault_of(builder)):
            return None
        for candidate in _other_inputs(builder, sample):
            with suppress(Exception):  # It is refused for the first fault, then.
                if not (other := fault_of(candidate)):
                    return None
                if fault.kind == "filler":  # Filler can be left out, so that is not the cause.
                    fault = other
        return fault

    def _drawn(self, trial: Trial, builder: InputBuilder, sample: SampleStep) -> DrawnSample | None:
        """A sample of what the transform gives, if that changes with the seed or with the step."""

        def draws(batch: Batch) -> list[Microbatch]:
            parts = [trial.microbatch(builder.microbatch, copy.deepcopy(batch))]
            for number in range(1, DRAWS):
                later = {**copy.deepcopy(batch), "step": np.array(batch["step"] + number)}
                with seeded(number), suppress(LookupError):  # The run may have no such step.
                    parts += filter(None, [builder.microbatch(later)])
            return parts

        batches = [sample.apart()]
        if sample.is_packed:
            batches += sample.batch([sample.examples[:2]]), sample.full_row()
        if all(map(are_alike, found := [draws(batch) for batch in batches])):
            return None
        apart, *joined = (max(parts, key=rows_with_labels) for parts in found)
        labelled = rows_with_labels(apart) >= len(apart.get("labels", ()))
        if sample.is_made_up and not labelled:
            raise FloatingPointError("A short example has no label.")
        return DrawnSample(apart, joined, sample, inner_model(self._trainer))


def _other_inputs(builder: InputBuilder, sample: SampleStep) -> Iterator[InputBuilder]:
    """Dearer ways to make the model's inputs, the cheapest first."""
    if builder.keeps_filler:
        yield (builder := replace(builder, keeps_filler=False))
    causal = builder.transform
    if sample.is_packed and isinstance(causal, Causal) and causal.packed_view is views.hf_packed:
        yield builder.with_causal(packed_view=views.hf_padding_free)


def _counted_padding(trial: Trial, builder: InputBuilder, sample: SampleStep) -> Fault | None:
    """The loss that balances experts counts every slot that no `attention_mask` has off."""
    part = trial.microbatch(builder.microbatch, sample.apart())
    mask = part.get("attention_mask")
    if "input_ids" not in part or getattr(mask, "ndim", 0) == 2:
        return None
    if not 0 < sum(part.lengths) < part["input_ids"].numel():
        return None
    trial.ways_out["padding"] = (
        "Use views.hf_padding_free in the transform, or leave transform out."
    )
    return Fault("padding", "The loss that balances its experts would count the padding.")


def _examine_causal(
    trainer: transformers.Trainer, trial: Trial, builder: InputBuilder, sample: SampleStep
) -> tuple[Fault | None, bool]:
    """Whether a model is no plain causal one, and whether the labels must be shifted for it."""
    part = trial.microbatch(builder.microbatch, sample.apart([0]))
    tokens, slots = part["input_ids"], part.entries[0].slots
    assert slots is not None
    half, labels = slots.stop // 2, part["labels"][0].to(trainer.args.device)

    def outputs_for(tokens: torch.Tensor) -> Any:
        seen: list[object] = [None]
        with trainer.model_wrapped.register_forward_hook(lambda *call: seen.append(call[-1])):
            trial.value(part.changed({"input_ids": tokens}), int(labels.ne(IGNORED).sum()) or 1)
        return seen[-1]

    logits = getattr(outputs := outputs_for(tokens), "logits", None)
    if logits is None or logits.shape[:-1] != tokens.shape:
        return None, False
    # Any other token that is surely in the vocabulary.
    later = outputs_for(torch.cat([tokens[:, :half], (tokens[:, half:] - 1).abs()], dim=1)).logits
    logits, noise = logits[0].float(), 0.1 if trial.precision.is_coarse else 1e-4
    effects = (later[0].float() - logits).abs().nan_to_num(0).amax(dim=1)
    if half and effects[:half].max() > noise * effects[half:].max():
        finding = "Its outputs depend on later tokens, so it would see what it is to predict."
        return Fault("future", finding), False
    if sample.is_packed and _has_other_positions(trainer, tokens[:1, : slots.stop], 10 * noise):
        return Fault("packing", "It does not count positions from 0, as packed rows do."), False
    if (loss := getattr(outputs, "loss", None)) is None:
        return None, False
    from_same, from_next = (
        abs(torch.nn.functional.cross_entropy(logits, targets) - loss)
        for targets in (labels, labels.roll(-1))
    )
    return None, bool(from_same <= trial.precision.tolerance * loss and from_same < from_next)


def _has_other_positions(trainer: transformers.Trainer, tokens: torch.Tensor, noise: float) -> bool:
    """Whether a model gives other logits with positions from 0 than with those of its own."""
    if not isinstance(inner_model(trainer), transformers.PreTrainedModel):
        return False
    inputs = {"input_ids": tokens.to(trainer.args.device), "use_cache": False}
    positions = torch.arange(tokens.shape[1], device=trainer.args.device)[None]
    try:
        own, given = (
            trainer.model_wrapped(**inputs, **more).logits.float().nan_to_num(0, 0, 0)
            for more in ({}, {"position_ids": positions})
        )
    except Exception:
        return False  # A model that needs more than its tokens has no positions of its own.
    return bool((own - given).std() > min(noise, 0.1) * own.std())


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

"""A Hugging Face `Trainer` for which one step of a plan is one step of the optimiser."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from agnoload.batching.batches import Batch, Batches
from agnoload.extras import needs_extra
from agnoload.planning.plan import Plan
from agnoload.views import hf_padded, hf_padding_free, microbatches
from agnoload.views.keys import is_packed, planned_features

with needs_extra("transformers"):
    import torch
    import transformers

from agnoload.adapters.torch.building import loader
from agnoload.adapters.torch.ranks import Group

__all__ = ["Trainer"]

Transform = Callable[[Batch], Mapping[str, Any]]
_COUNT = "num_items_in_batch"
_STATE = "agnoload"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes `Batches` as `train_dataset` and `eval_dataset`, and shards them itself.

    `gradient_accumulation_steps` splits each step into microbatches, so it changes memory use and
    not the result. The plan takes the place of the batch sizes, the sampler and the collator.

    Args:
        transform: turns a microbatch of NumPy arrays into the model's arguments, with `labels`.
            By default `views.hf_padded`, or for packed batches `views.hf_padding_free`, with the
            source's own `labels` if it has them.
    """

    def __init__(self, *args: Any, transform: Transform | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._transform = transform or _for_causal_model
        self._totals: torch.Tensor | None = None
        self.loss_is_scaled_for_ga = True
        self.add_callback(_PlanState())

    def _shard(self) -> tuple[int, int]:
        if self.get_sp_size() > 1 or self.args.n_gpu > 1:
            raise ValueError(
                "Sequence parallelism and DataParallel divide batches in ways of their own. Start "
                "one process a GPU, with torchrun, and without sequence parallelism."
            )
        peers = self.get_tp_size() * self.get_cp_size()
        return self.args.process_index // peers, self.args.world_size // peers

    def _microbatches(self, batches: Batches) -> "_Microbatches":
        args, (index, count) = self.args, self._shard()
        if count > 1 and not args.average_tokens_across_devices:
            raise ValueError(
                "average_tokens_across_devices=False gives the wrong loss where ranks hold "
                "different numbers of tokens. Set it to True."
            )
        options = {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
        }
        parts = args.gradient_accumulation_steps
        return _Microbatches(batches.with_shard(index, count), parts, self._transform, options)

    def get_train_dataloader(self) -> "_Microbatches":
        batches, args = self.train_dataset, self.args
        if not isinstance(batches, Batches):
            raise ValueError(
                f"train_dataset is a {type(batches).__name__}. Pass Batches(source, plan)."
            )
        if args.max_steps > len(batches) or (args.max_steps < 0 and args.num_train_epochs > 1):
            raise ValueError(
                f"max_steps={args.max_steps} with num_train_epochs={args.num_train_epochs} would "
                f"repeat the plan's {len(batches):,} steps in the same order. Pass "
                "num_train_epochs=1, and give the plan num_epochs or num_steps."
            )
        if args.ignore_data_skip:
            raise ValueError(
                "ignore_data_skip=True would repeat data after a resume. Leave it out: resuming "
                "a plan reads no earlier data."
            )
        return self._microbatches(batches)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return replace(dataloader, start_step=num_batches // dataloader.parts)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        if not isinstance(data, Batches):
            return super().get_eval_dataloader(eval_dataset)
        if self.compute_metrics is not None:
            raise ValueError(
                "compute_metrics would be given filler rows and packed examples. Pass an ordinary "
                "data set as eval_dataset; Batches give the loss alone."
            )
        return self._microbatches(data)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Batches):
            raise ValueError(
                "predict would return filler rows, in the plan's order. Pass an ordinary data set, "
                "or loop over a loader and use views.unpack and views.in_dataset_order."
            )
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Microbatches):
            return dataloader.batches.plan.num_examples
        return int(super().num_examples(dataloader))

    def get_batch_samples(self, iterator: Iterator[Any], count: int, device: Any) -> Any:
        parts = [next(iterator) for _ in range(count)]
        given = [part.pop(_COUNT, None) for part in parts]
        if given[0] is not None:
            return parts, torch.as_tensor(given[0]).to(device)
        own = torch.stack([self._num_labels(part) for part in parts]).sum().to(device)
        return parts, self._over_shards(own).clamp(min=1)

    def _over_shards(self, value: torch.Tensor) -> torch.Tensor:
        peers = self.args.world_size // self._shard()[1]
        total: torch.Tensor = self.accelerator.reduce(value, "sum") / peers
        return total

    def _num_labels(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        if "labels" not in inputs:
            raise ValueError(
                f"The transform gave the keys {list(inputs)}. Add 'labels', with -100 for padding "
                "and for filler rows, since the loss is divided by their number."
            )
        labels = inputs["labels"][..., 1:] if self._loss_shifts_labels else inputs["labels"]
        count: torch.Tensor = inputs.get("shift_labels", labels).ne(-100).sum()
        return count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        divides = self._loss_shifts_labels and self.model_accepts_loss_kwargs
        if divides or self.compute_loss_func or num_items_in_batch is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # Many other models ignore the count and return their own mean, which is NaN for no labels.
        own = self._num_labels(inputs)
        mean, outputs = super().compute_loss(model, inputs, True, None)
        loss = torch.where(own > 0, mean, 0) * own * self._shard()[1] / num_items_in_batch
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """For `Batches`, the loss is the mean over all labels, not over the batches' means."""
        if not isinstance(dataloader, _Microbatches):
            return super().evaluation_loop(dataloader, *args, **options)
        self._totals = totals = torch.zeros(2, device=self.args.device)
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self._totals = None
        loss, count = self._over_shards(totals).tolist()
        output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / max(count, 1)
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if self._totals is None:
            return super().prediction_step(model, inputs, *args, **options)
        inputs = self._prepare_inputs({k: v for k, v in inputs.items() if k != _COUNT})
        count = self._num_labels(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss = self.compute_loss(model, inputs, num_items_in_batch=torch.ones_like(count))
        self._totals += torch.stack([loss.float() / self._shard()[1], count.float()])
        return None, None, None


@dataclass(frozen=True)
class _Microbatches:
    """What the trainer takes for its loader: `parts` items for each step of the plan."""

    batches: Batches
    parts: int
    transform: Transform
    options: Mapping[str, Any]
    start_step: int = 0

    def __len__(self) -> int:
        return (len(self.batches) - self.start_step) * self.parts

    def __iter__(self) -> Iterator[Any]:
        count = self.batches.shard[1]
        self.batches.with_shard(0, count * self.parts).check_start(self.start_step)
        split = partial(_split, parts=self.parts, transform=self.transform)
        group: Group = "self" if count == 1 else None
        steps = loader(self.batches, self.start_step, transform=split, group=group, **self.options)
        return (part for step in steps for part in step)


def _split(batch: Batch, parts: int, transform: Transform) -> list[dict[str, Any]]:
    return [dict(transform(part)) for part in microbatches(batch, parts)]


def _for_causal_model(batch: Batch) -> Mapping[str, Any]:
    feature, *others = planned_features(batch)
    if others:
        raise ValueError(
            f"The batches have the sequences {[feature, *others]}, and a causal language model "
            "takes one. Plan by the tokens' lengths alone, with bucket or pack, or pass "
            "transform=, to make the model's arguments."
        )
    masks = [
        name
        for key in batch
        if (name := key.removesuffix("_num_next_tokens")) != key
        and f"{name}_segment_ids" not in batch
    ]
    mask = masks[0] if masks else None
    view = partial(hf_padding_free if is_packed(batch) else hf_padded, loss_mask=mask)
    inputs = view(batch)
    if "labels" not in batch or "labels" in (feature, mask):
        return inputs
    if batch["labels"].shape != batch[feature].shape:
        raise ValueError(
            f"The source's 'labels' have shape {batch['labels'].shape}, and not one for each token "
            f"of {feature!r}, as a causal language model takes. Pass transform=, to make the "
            "model's arguments, or leave them out with Batches(features=[...])."
        )
    # The source's own may ignore a prompt. The plan cannot count them, so the trainer does.
    del inputs[_COUNT]
    return {**inputs, "labels": view({**batch, feature: batch["labels"]})["labels"]}


class _PlanState(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the plan's state in trainer_state.json, and checks it on resume."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._plan: Plan = objects["train_dataloader"].batches.plan
        if not state.global_step:
            return
        if _STATE not in state.stateful_callbacks:
            raise ValueError(
                "The checkpoint was not written by agnoload's Trainer, so its step says nothing "
                "about this plan. Load its weights, and train without resume_from_checkpoint."
            )
        saved = state.stateful_callbacks[_STATE]
        if self._plan.resume(saved)[0].fingerprint != self._plan.fingerprint:
            raise ValueError(
                f"The saved run changed its budget ({saved['changes']}: step, tokens, row "
                "multiple), and this plan does not. Call plan.rebudget as that run did."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        state.stateful_callbacks[_STATE] = self._plan.state(state.global_step)

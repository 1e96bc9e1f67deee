"""A Hugging Face `Trainer` for which one step of a plan is one step of the optimiser."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from agnoload.batching.batches import Batches
from agnoload.extras import needs_extra

with needs_extra("transformers"):
    import torch
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

from agnoload.adapters.transformers.microbatches import (
    COUNT,
    Microbatches,
    Transform,
    for_causal_model,
)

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

    train_dataset: Any

    def __init__(self, *args: Any, transform: Transform | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._transform = transform or for_causal_model
        self._totals: torch.Tensor | None = None
        self.loss_is_scaled_for_ga = True
        self.add_callback(_PlanState())

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """Go on under the plan that the checkpoint records, before its steps are counted."""
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and isinstance(self.train_dataset, Batches):
            saved = transformers.TrainerState.load_from_json(f"{folder}/trainer_state.json")
            if _STATE not in saved.stateful_callbacks:
                raise ValueError(
                    "The checkpoint was not written by agnoload's Trainer, so its step says "
                    "nothing about this plan. Load its weights, and train without "
                    "resume_from_checkpoint."
                )
            self.train_dataset, _ = self.train_dataset.resume(saved.stateful_callbacks[_STATE])
        return super().train(resume_from_checkpoint, *args, **options)

    def _shard(self) -> tuple[int, int]:
        if self.get_sp_size() > 1 or self.args.n_gpu > 1:
            raise ValueError(
                "Sequence parallelism and DataParallel divide batches in ways of their own. Start "
                "one process a GPU, with torchrun, and without sequence parallelism."
            )
        peers = self.get_tp_size() * self.get_cp_size()
        return self.args.process_index // peers, self.args.world_size // peers

    def _microbatches(self, batches: Batches) -> Microbatches:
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
        return Microbatches(batches.with_shard(index, count), parts, self._transform, options)

    def get_train_dataloader(self) -> Microbatches:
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
        if isinstance(dataloader, Microbatches):
            return dataloader.batches.plan.num_examples
        return int(super().num_examples(dataloader))

    def get_batch_samples(self, iterator: Iterator[Any], count: int, device: Any) -> Any:
        parts = [next(iterator) for _ in range(count)]
        given = [part.pop(COUNT, None) for part in parts]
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
        if not isinstance(dataloader, Microbatches):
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
        inputs = self._prepare_inputs({k: v for k, v in inputs.items() if k != COUNT})
        count = self._num_labels(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss = self.compute_loss(model, inputs, num_items_in_batch=torch.ones_like(count))
        self._totals += torch.stack([loss.float() / self._shard()[1], count.float()])
        return None, None, None


class _PlanState(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the state of the batches in trainer_state.json."""

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        batches = objects["train_dataloader"].batches
        state.stateful_callbacks[_STATE] = batches.state(state.global_step)

"""Gives each microbatch its weight in the step, whoever wrote `training_step` or `compute_loss`."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import torch
    import transformers

from agnoload.adapters.transformers.losses import (
    ComputeLoss,
    LossKind,
    Microbatch,
    changed,
    is_replaced,
    with_token_weights,
)


class LossWeighting(transformers.TrainerCallback):  # type: ignore[misc]
    """For the length of a step, wraps the trainer's `compute_loss` so that it applies the weight.

    It follows the loop by callbacks, since a `training_step` may compute a loss twice, and refuses
    a step that would lose the weight before that step changes the model.
    """

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer, self._undo = trainer, ExitStack()
        self._left: deque[Microbatch] = deque()
        self._was_applied = self._is_applying = self._is_first_step = False
        self._factors: list[float] = []  # by which the backward pass has scaled the loss

    def begin_step(
        self, parts: Sequence[Microbatch], kind: LossKind, total: float, shards: int
    ) -> None:
        """`total` is the units of the step, on all `shards` together."""
        self.end_step()  # A callback may have ended the last step early.
        self._left, self._parts, self._kind = deque(parts), len(parts), kind
        self._total, self._shards = total, shards
        self._is_split = shards * self._trainer.args.gradient_accumulation_steps > 1

    def end_step(self) -> None:
        self._undo.close()
        self._left.clear()

    def on_train_begin(self, *args: object, **objects: object) -> None:
        self._is_first_step = True

    def on_step_begin(self, *args: object, **objects: object) -> None:
        trainer = self._trainer
        if not self._left:
            raise ValueError(
                "get_batch_samples was replaced, so the labels of a step are not counted. Call "
                "super().get_batch_samples in it."
            )
        # Only code of the user's can lose the weight. DeepSpeed scales gradients in its own way.
        is_users = is_replaced(trainer, "training_step") and not trainer.is_deepspeed_enabled
        self._checks_scale = is_users and self._is_first_step and self._is_split
        self._was_applied, self._factors = False, []
        loss = partial(self._weighted, trainer.compute_loss)
        self._undo.enter_context(changed(trainer, compute_loss=loss, loss_is_scaled_for_ga=True))

    def on_substep_end(self, *args: object, **objects: object) -> None:
        part, factors = self._left.popleft(), self._factors
        if (self._is_split or part.weights is not None) and not self._was_applied:
            _refuse_step("does not take its loss from self.compute_loss")
        if self._checks_scale and not all(math.isclose(f, 1, rel_tol=1e-2) for f in factors or [0]):
            _refuse_step(f"scales the loss of self.compute_loss by {factors or 0}")
        self._was_applied, self._factors = False, []

    def on_pre_optimizer_step(self, *args: object, **objects: object) -> None:
        self.on_substep_end()
        self.end_step()
        self._is_first_step = False

    def _weighted(
        self,
        plain: ComputeLoss,
        model: transformers.PreTrainedModel,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
        **more: Any,
    ) -> Any:
        trainer, kind, part = self._trainer, self._kind, self._left[0]
        more |= {"return_outputs": True} if return_outputs else {}
        # A callback may evaluate in the middle of a step.
        if self._is_applying or not torch.is_grad_enabled():
            return plain(model, inputs, num_items_in_batch=num_items_in_batch, **more)
        if part.weights is not None:
            plain = with_token_weights(trainer, kind, part, plain)
        # Gradients are averaged over the shards, and added up over microbatches.
        units, count = kind.count(part), None
        weight = self._shards * (units / self._total if kind.reduction == "mean" else units > 0)
        if kind.reduction == "share":
            weight = not part.stands_in
            count = torch.tensor(self._total, device=trainer.args.device)
        with (
            changed(self, _is_applying=True),
            changed(trainer, current_gradient_accumulation_steps=self._parts),
        ):
            result = plain(model, inputs, num_items_in_batch=count, **more)
        loss = result[0] if return_outputs else result
        loss = (loss if weight else loss.nan_to_num(0, 0, 0)) * weight
        if self._checks_scale and loss.requires_grad:
            loss.register_hook(self._note_factor)
        self._was_applied = True
        return (loss, *result[1:]) if return_outputs else loss

    def _note_factor(self, gradient: torch.Tensor) -> None:
        scaler = self._trainer.accelerator.scaler
        self._factors.append(float(gradient.sum()) / (scaler.get_scale() if scaler else 1))


def _refuse_step(cause: str) -> NoReturn:
    raise ValueError(
        f"training_step {cause}, so the update would change with accumulation and the number of "
        "ranks, or lose its loss weights. Call super().training_step in it, or call backward on "
        "what self.compute_loss returns, which is weighed already. Change the loss in compute_loss."
    )

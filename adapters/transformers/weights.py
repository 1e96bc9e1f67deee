"""Keeping track of which microbatch of a step is running, and of its weight."""

import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any

from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import transformers

from agnoload.adapters.transformers.step_loss import ComputeLoss


class Weights(transformers.TrainerCallback):  # type: ignore[misc]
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

    def on_substep_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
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

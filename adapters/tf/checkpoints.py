"""The place in a run as part of a `tf.train.Checkpoint`: as a state, or in an iterator."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from agnoload.adapters.meter import Meter
from agnoload.adapters.reading import require_batches, under_ordering
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.plan import Plan, check_same_past

with needs_extra("tf"):
    import tensorflow as tf

_STRIDE = 2**32
_MOST_STEPS = 2**30
ENDED = "The last step has been read."


class PlanState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Keeps `plan.state(step)` in a `tf.train.Checkpoint`. A restore onto another plan fails.

    Args:
        plan: the run's plan.
        step: the step to start from if nothing is restored.
        add: `{name: lengths}` for the sources that the run may have added, as for `plan.resume`.

    Attributes:
        plan: after a restore, the plan with the changes and the ordering that were saved.
        step: the first step not yet trained on. Set it before saving, and read it after a restore.
    """

    def __init__(self, plan: Plan, step: int = 0, *, add: Mapping[str, Any] | None = None) -> None:
        if not isinstance(plan, Plan):
            raise ValueError(
                f"A {type(plan).__name__} is no plan. Call PlanState(batches.plan), or "
                "BatchesState(batches)."
            )
        self.plan, self.step, self._add = plan, step, add

    def serialize(self) -> str:
        return json.dumps(self.plan.state(_on_host(self.step)))

    def deserialize(self, string_value: str | bytes) -> None:
        self.plan, self.step = self.plan.resume(json.loads(string_value), add=self._add)


class BatchesState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Keeps `batches.state(step)` in a `tf.train.Checkpoint`.

    A restore onto another plan or other data fails. This and `PlanState` each restore what the
    other saved.

    Args:
        batches: the run's batches.
        step: the step to start from if nothing is restored.

    Attributes:
        batches: after a restore, the batches with the changes and the ordering that were saved.
        step: the first step not yet trained on. Set it before saving, and read it after a restore.
    """

    def __init__(self, batches: Batches, step: int = 0) -> None:
        require_batches(batches)
        self.batches, self.step = batches, step

    def serialize(self) -> str:
        return json.dumps(self.batches.state(_on_host(self.step)))

    def deserialize(self, string_value: str | bytes) -> None:
        self.batches, self.step = self.batches.resume(json.loads(string_value))


def _on_host(step: tf.Tensor) -> Any:
    return step.numpy() if tf.is_tensor(step) else step


class IteratorState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Saved along with an iterator, so that it is not restored onto another plan or other data.

    Attributes:
        next_step: the pass's first step, plus the elements that a Python loop has had.
    """

    def __init__(self, positions: "Positions", next_step: int) -> None:
        self._positions, self.next_step, self.is_restored = positions, next_step, False

    def serialize(self) -> str:
        state = self._positions.batches.state(self._positions.reached)
        return json.dumps({**state, "next_step": self.next_step})

    def deserialize(self, string_value: str | bytes) -> None:
        batches, state = self._positions.batches, json.loads(string_value)
        next_step = state.pop("next_step", self.next_step)
        saved, step = batches.resume(state)
        try:
            own = under_ordering(batches, saved.plan.outline.ordering)
            check_same_past(saved.plan, own.plan, step)
        except ValueError as error:
            raise ValueError(
                f"{error} An iterator cannot bring a change back: keep a BatchesState in the "
                "checkpoint, and build the loader from that."
            ) from None
        self._positions.reached, self.next_step, self.is_restored = step, next_step, True


class Positions:
    """The numbers that a tf.data iterator counts through, which are all that its own state holds.

    A restored iterator takes its position from the checkpoint, but its stride and its end from the
    plan. Positions are laid out so that one from another ordering is never past that end, where the
    iterator would stop without a word.

    Under ordering 1 a position is the step's number, as in the first release. A later ordering has
    a mark in the low 32 bits, and counts down from below zero in strides that leave those bits
    alone. With either stride, the step's number is the strides taken plus what the low bits have
    counted.

    Attributes:
        reached: the step after the latest that has been read, which is a few ahead of the loop.
        is_spent: whether a graph has read a pass that left out the first steps, as the next would.
    """

    def __init__(self, batches: Batches, meter: Meter) -> None:
        self.batches, self._ordering = batches, batches.plan.outline.ordering
        self.meter, self.reached, self.is_spent = meter, 0, False
        self._under_ordering = functools.cache(functools.partial(under_ordering, batches))

    def from_step(self, step: int) -> tf.data.Dataset:
        end = len(self.batches)
        if self._ordering == 1:
            return tf.data.Dataset.range(step, end)
        end = min(end, _MOST_STEPS)
        self._check_reach(step, self._ordering)
        first = (self._ordering - 1) * _MOST_STEPS - _STRIDE
        return tf.data.Dataset.range(first - step * _STRIDE, first - end * _STRIDE, -_STRIDE)

    def read(self, position: int) -> Batch:
        ordering, number = _ordering_and_step(position)
        if self.is_spent:
            raise ValueError(
                "A graph has read this loader to its end, and another pass would again leave out "
                "the steps before start_step. Plan with num_epochs and let Keras's fit make one "
                "epoch, or build a new loader for this pass."
            )
        if ordering > self._ordering:
            raise ValueError(
                f"This iterator was saved under ordering {ordering}, but the plan has ordering "
                f"{self._ordering}. Build the plan as the run did: a mixture, with "
                f"ordering={ordering}."
            )
        batches = self._under_ordering(ordering)
        if number >= len(batches):
            # The range of positions stops only where the plan's own positions end.
            raise EOFError(
                f"{ENDED} This iterator is of a run under ordering {ordering}, and can end "
                "without an error only if every plan that it is restored onto has "
                f"ordering={ordering}."
            )
        self._check_reach(number, ordering)
        self.reached = min(max(self.reached, number + 1), len(self.batches))
        return self.meter.read(batches, number)

    def _check_reach(self, step: int, ordering: int) -> None:
        """The last position of a plan that has more steps is an error, and not its end."""
        if ordering > 1 and step >= _MOST_STEPS - 1 and len(self.batches) > _MOST_STEPS:
            raise ValueError(
                f"The plan has {len(self.batches):,} steps, but tf.data gives only the first "
                f"{_MOST_STEPS - 1:,} of a mixture. Lower num_steps, or use another loader."
            )


def _ordering_and_step(position: int) -> tuple[int, int]:
    """What a position stands for.

    >>> _ordering_and_step(5), _ordering_and_step(5 - 2 * _STRIDE)
    ((1, 5), (1, 7))
    >>> _ordering_and_step(_MOST_STEPS - _STRIDE)
    (2, 0)
    """
    if position >= 0:
        return 1, position
    high, low = divmod(position, _STRIDE)
    mark, counted = divmod(low, _MOST_STEPS)
    # A later ordering's step 0 is already one stride below zero.
    return mark + 1, counted - high - (mark > 0)

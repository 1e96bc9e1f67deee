"""The place in a run, as part of a `tf.train.Checkpoint`."""

import json
from collections.abc import Mapping
from typing import Any

from agnoload.adapters.prefetch import require_batches
from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.plan import Plan

with needs_extra("tf"):
    import tensorflow as tf


class PlanState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Keeps `plan.state(step)` in a `tf.train.Checkpoint`. A restore onto another plan fails.

    Args:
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
    """`PlanState` for `batches.state(step)`: a restore also warns if a source has other content.

    Each of the two restores what the other saved.

    Attributes:
        batches: after a restore, the batches with the changes and the ordering that were saved.
        step: as in `PlanState`.
    """

    def __init__(self, batches: Batches, step: int = 0) -> None:
        require_batches(batches)
        self.batches, self.step = batches, step

    def serialize(self) -> str:
        return json.dumps(self.batches.state(_on_host(self.step)))

    def deserialize(self, string_value: str | bytes) -> None:
        self.batches, self.step = self.batches.resume(json.loads(string_value))


def _on_host(step: Any) -> Any:
    return step.numpy() if tf.is_tensor(step) else step

"""Making a trainer's epochs those of its plan, which need not be of one length."""

from bisect import bisect_left, bisect_right
from typing import Any

from agnoload.core.extras import needs_extra
from agnoload.planning.plan import Plan

with needs_extra("transformers"):
    import transformers

from agnoload.adapters.transformers.microbatches import Microbatches
from agnoload.adapters.transformers.settings import STATE_KEY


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

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if isinstance(loader := objects["train_dataloader"], Microbatches):
            state.num_train_epochs = count_epochs(loader.batches.plan)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        batches, done = objects["train_dataloader"].batches, state.global_step
        state.stateful_callbacks[STATE_KEY] = batches.state(done)
        if not isinstance(objects["train_dataloader"], Microbatches):
            return  # Another loader would start again, or lose what it has read ahead.
        if batches.plan is not self._plan or done - 1 not in self._steps:
            self._plan = batches.plan
            self._epoch, self._steps = steps_of_epoch(batches.plan, done - 1)
        state.epoch = self._epoch + (done - self._steps.start) / len(self._steps)
        control.should_epoch_stop = done == self._steps.stop

"""The step numbers that a loader reads, and its place among them."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from agnoload.adapters.prefetch import require_same_past
from agnoload.adapters.torch.agreement import Agreement
from agnoload.adapters.torch.ranks import Group, checked_group, ranks_are_threads, shard_in
from agnoload.adapters.torch.steps import Steps
from agnoload.batching.batches import Batches
from agnoload.planning.step import rows_of


class StepOrder:
    """Every pass runs from `start_step` to the end, except the first after a state is loaded."""

    def __init__(self, steps: Steps, start_step: int, group: Group) -> None:
        self.steps, self._group = steps, checked_group(group)
        self._agreement = Agreement(self._group)
        if ranks_are_threads():
            steps.batches = self._own(steps.batches)
        # `_start` is where every pass starts, `_first` is where the present one does, and
        # `_position` is the step after the last one handed out.
        self._start = self._first = self._position = steps.batches.check_start(start_step)
        self._started = self._was_moved = False
        self._whole_pass_in: int | None = None  # the trainer's epoch of the last whole pass
        self._epoch: int | None = None

    def __len__(self) -> int:
        return len(self.steps) - self._start

    def __iter__(self) -> Iterator[int]:
        if self._started:
            self._go_to(self._start)
        if self._agreement.is_due:
            self._join_ranks()
        return self._pass()

    def _pass(self) -> Iterator[int]:
        self._started = True
        numbers = iter(range(self._first, len(self.steps)))
        if self._was_moved:  # until then, all passes of all ranks start at one step
            facts = {"the start step": self._first}
            numbers = self._agreement.watched(numbers, self.remaining, facts)
        self._warn_of_a_repeat()
        for number in numbers:
            self._position = number + 1
            yield number
        self._whole_pass_in = self._epoch

    def _warn_of_a_repeat(self) -> None:
        is_new_epoch = self._whole_pass_in not in (None, self._epoch)
        if is_new_epoch and self.steps.batches.plan.outline.shuffle:
            warnings.warn(
                "set_epoch gave this loader a new epoch, but every pass repeats its plan in the "
                "same order. For training, give the plan num_epochs and make one pass, or use "
                "TokenBatchSampler. For evaluation, plan with shuffle=False.",
                stacklevel=2,
            )

    def _go_to(self, step: int) -> None:
        self._first, self._position, self._started = step, step, False

    def _own(self, batches: Batches) -> Batches:
        """This rank's shard of batches that have none yet."""
        divides = self._group is not None and batches.shard == (0, 1)
        return batches.with_shard(*shard_in(self._group)) if divides else batches

    def _join_ranks(self) -> None:
        # This waits for the first pass, since trainers start their ranks and load their checkpoint
        # after the loader is built.
        batches = self._own(self.steps.batches)
        if batches.shard != self.steps.batches.shard and ranks_are_threads():
            raise ValueError(
                "This process runs several ranks as threads, and the loader was built before they "
                "started. Build one in each rank; in Lightning, in train_dataloader."
            )
        batches.check_start(self._first)
        facts = {
            "the fingerprint": batches.plan.fingerprint,
            "the number of steps": len(batches),
            "the start step": self._first,
            "the lengths' hash": not batches.plan.outline.knows_lengths and batches.lengths_hash,
        }
        form = f"{batches.fingerprint} {batches.schema.pad_values}"
        self._agreement.check_start(facts, batches.shard, form)
        self.steps.batches = batches

    @property
    def remaining(self) -> int:
        return len(self.steps) - self._first

    @property
    def rank(self) -> int:
        index = self.steps.batches.shard[0]
        return index if isinstance(index, int) else index[0]

    @property
    def most_rows(self) -> int:
        """The most rows in one of this rank's batches, as far as the ranks are known yet."""
        batches = self.steps.batches
        parts = shard_in(self._group)[1] if self._group and batches.shard == (0, 1) else 1
        rows = [rows_of(shape) for shape in batches.shapes if shape]
        return max(max(rows or map(rows_of, batches.plan.shapes)) // parts, 1)

    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None:
        self._epoch = epoch
        # A trainer that was saved at the end of one pass goes on with a whole new one.
        if epoch > 0 and not self.remaining:
            self._go_to(self._start)

    def _reached(self, consumed: int | None) -> int:
        return self._first + consumed if self._started and consumed is not None else self._position

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        return self.steps.batches.state(self._reached(consumed))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._move(*self.steps.batches.resume(state))

    def set_batches(self, batches: Batches, *, consumed: int | None = None) -> None:
        """Go on from the step that was reached, under a changed plan."""
        old, step = self.steps.batches, self._reached(consumed)
        require_same_past(old, batches, step)
        if batches.shard not in ((0, 1), old.shard):
            raise ValueError(
                f"The new batches have shard={batches.shard}, but this loader reads {old.shard}. "
                "Leave the shard out, and the loader keeps its own."
            )
        self._move(batches.with_shard(*old.shard), step)

    def _move(self, batches: Batches, step: int) -> None:
        self._go_to(batches.check_start(step))
        self.steps.batches, self._start = batches, min(self._start, step)
        self._was_moved, self._whole_pass_in = step != self._start, None
        self._agreement.forget()

"""The step numbers that a loader reads, and its place among them."""

from collections.abc import Iterator, Mapping
from typing import Any

from agnoload.adapters.torch.ranks import Group, check_ranks, checked_group, shard_in, world
from agnoload.adapters.torch.steps import Steps


class StepOrder:
    """Every pass runs from `start_step` to the end, except the first after a state is loaded."""

    def __init__(self, steps: Steps, start_step: int, group: Group) -> None:
        self.steps, self._group = steps, checked_group(group)
        # `_start` is where every pass starts, `_first` is where the present one does, and
        # `_position` is the step after the last one handed out.
        self._start = self._first = self._position = steps.batches.check_start(start_step)
        self._started, self._checked_ranks = False, 0

    def __len__(self) -> int:
        return len(self.steps) - self._start

    def __iter__(self) -> Iterator[int]:
        if self._started:
            self._go_to(self._start)
        # A look at one batch before the ranks have started must not settle the shard.
        if self._checked_ranks < world()[1]:
            self._join_ranks()
        return self._pass()

    def _pass(self) -> Iterator[int]:
        self._started = True
        for number in range(self._first, len(self.steps)):
            self._position = number + 1
            yield number

    def _go_to(self, step: int) -> None:
        self._first, self._position, self._started = step, step, False

    def _join_ranks(self) -> None:
        # This waits for the first pass, since trainers start their ranks and load their checkpoint
        # after the loader is built.
        batches = self.steps.batches
        if self._group is not None and batches.shard == (0, 1):
            batches = batches.with_shard(*shard_in(self._group))
        facts = {
            "the fingerprint": batches.plan.fingerprint,
            "the number of steps": len(batches),
            "the start step": self._first,
            "the lengths' hash": not batches.plan.outline.knows_lengths and batches.fingerprint,
        }
        check_ranks(self._group, facts, batches.shard)
        batches.check_start(self._first)
        self.steps.batches, self._checked_ranks = batches, world()[1]

    @property
    def remaining(self) -> int:
        return len(self.steps) - self._first

    @property
    def rank(self) -> int:
        index = self.steps.batches.shard[0]
        return index if isinstance(index, int) else index[0]

    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None:
        # A trainer that was saved at the end of one pass goes on with a whole new one.
        if epoch > 0 and not self.remaining:
            self._go_to(self._start)

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        running = self._started and consumed is not None
        step = self._first + (consumed or 0) if running else self._position
        return self.steps.batches.state(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        batches, step = self.steps.batches.resume(state)
        self._go_to(batches.check_start(step))
        self.steps.batches, self._checked_ranks = batches, 0
        self._start = min(self._start, step)

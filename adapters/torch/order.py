"""The step numbers that a loader reads, and its place among them."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from agnoload.adapters.torch.ranks import Group, check_ranks, shard_in, world
from agnoload.adapters.torch.steps import Steps


class StepOrder:
    """Every pass runs from `start_step` to the end, except the first after a state is loaded."""

    def __init__(self, steps: Steps, start_step: int, group: Group) -> None:
        self._steps, self._group = steps, group
        self._start = self._first = self._position = steps.batches.check_start(start_step)
        self._started, self._checked_ranks = False, 0

    def __len__(self) -> int:
        return len(self._steps) - self._start

    def __iter__(self) -> Iterator[int]:
        if self._started:
            self._go_to(self._start)
        # A look at one batch before the ranks have started must not settle the shard.
        if self._checked_ranks < world()[1]:
            self._join_ranks()
        return self._pass()

    def _pass(self) -> Iterator[int]:
        self._started = True
        for number in range(self._first, len(self._steps)):
            self._position = number + 1
            yield number

    def _go_to(self, step: int) -> None:
        self._first, self._position, self._started = step, step, False

    def _join_ranks(self) -> None:
        # This waits for the first pass, since trainers start their ranks and load their checkpoint
        # after the loader is built.
        batches = self._steps.batches
        if self._group is not None and batches.shard == (0, 1):
            batches = batches.with_shard(*shard_in(self._group))
        facts = {
            "the fingerprint": batches.plan.fingerprint,
            "the number of steps": len(batches),
            "the start step": self._first,
            "the lengths' hash": batches._lengths and batches._lengths.fingerprint(batches.plan),
        }
        check_ranks(self._group, facts, batches.shard)
        batches.check_start(self._first)
        self._steps.batches, self._checked_ranks = batches, world()[1]

    def _remaining(self) -> int:
        return len(self._steps) - self._first

    def _shard_index(self) -> int:
        index = self._steps.batches.shard[0]
        return index if isinstance(index, int) else index[0]

    def _set_epoch(self, epoch: int, consumed: int | None) -> None:
        # A trainer that was saved at the end of one pass, and goes on with another.
        if epoch > 0 and not self._remaining():
            self._go_to(self._start)

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        running = self._started and consumed is not None
        step = self._first + (consumed or 0) if running else self._position
        return self._steps.batches.plan.state(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        batches = copy.copy(self._steps.batches)
        batches.plan, step = batches.plan.resume(state)
        self._go_to(batches.check_start(step))
        self._steps.batches, self._checked_ranks = batches, 0
        self._start = min(self._start, step)

"""Batches as a Grain `IterDataset`, whose iterators know their place in the plan."""

import functools
import json
from typing import Any

from agnoload.adapters.grain.random_access import all_steps
from agnoload.adapters.grain.swapping import Swappable, SwappingIterator
from agnoload.adapters.prefetch import require_batches, require_same_past, under_ordering
from agnoload.batching.batches import Batches
from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra

with needs_extra("grain"):
    import grain


def loader(
    batches: Batches, start_step: int = 0, *, num_threads: int = 1, prefetch: int = 4
) -> grain.IterDataset:
    """An `IterDataset` of the steps from `start_step` on, with exact `len`.

    Its iterators have `set_batches`, and their states bring back the changes made to the plan.

    Args:
        batches: this host's batches.
        start_step: the first step to read.
        num_threads: threads that read. More than one pays off for sources that wait on a disk or
            a network. For sources that compute in Python, add Grain's `mp_prefetch`.
        prefetch: how many steps are read early. With 0, each is read when it is asked for.
    """
    require_batches(batches)
    start_step = batches.check_start(start_step)
    depth = whole_number("prefetch", prefetch, 0)
    threads = whole_number("num_threads", num_threads, 0)
    # A thread can only be busy with a step that has a place in the buffer.
    options = grain.ReadOptions(threads, max(depth, threads)) if depth else grain.ReadOptions(0, 0)
    return _Loader(batches, start_step, options)


def _stream(start_step: int, options: grain.ReadOptions, batches: Batches) -> grain.IterDataset:
    return all_steps(batches).slice(slice(start_step, None)).to_iter_dataset(options)


class _Loader(Swappable):
    def __init__(self, batches: Batches, start_step: int, options: grain.ReadOptions) -> None:
        super().__init__(batches, functools.partial(_stream, start_step, options))
        self.start_step = start_step

    def numbers(self, batches: Batches) -> range:
        """The numbers of its steps. In a worker of `mp_prefetch`, of that worker's share."""
        numbers: range = self.over(batches).parents[0].numbers
        return numbers

    def __len__(self) -> int:
        return len(self.numbers(self.batches))

    def __iter__(self) -> grain.DatasetIterator:
        return _Iterator(self)

    def __str__(self) -> str:
        return "agnoload.loader"


class _Iterator(SwappingIterator):
    """Adds the plan's state and `start_step` to Grain's state, which is only a count."""

    def __init__(self, steps: _Loader) -> None:
        super().__init__(steps)
        self._loader, self._start = steps, steps.start_step
        self._numbers = steps.numbers(self.batches)

    def _move(self, batches: Batches, index: int) -> None:
        super()._move(batches, index)
        self._numbers = self._loader.numbers(batches)

    @property
    def next_step(self) -> int:
        """The step after the one last given."""
        index = self._get_next_index()
        return self._numbers[index - 1] + 1 if index else self._start

    def get_state(self) -> dict[str, Any]:
        return {
            "next_index": self._get_next_index(),
            "fingerprint": self.batches.plan.fingerprint,
            "start_step": self._start,
            # As text, so that a state has the same structure whatever changes the plan has had.
            "plan": json.dumps(self.batches.state(self.next_step)),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        try:
            batches = self._batches_of(state)
        except ValueError as error:
            raise ValueError(
                f"This iterator state does not fit this loader. {error} A state from "
                "plan.state(step) fits any loader: pass the step from plan.resume as start_step."
            ) from error
        self._move(batches, state["next_index"])

    def _batches_of(self, state: dict[str, Any]) -> Batches:
        if (start := state.get("start_step")) != self._start:
            raise ValueError(f"It has start_step={start}, and the loader {self._start}.")
        if "plan" in state:
            batches, step = self.batches.resume(json.loads(state["plan"]))
            batches.check_start(step)
            return batches
        # A state without the plan's is of the first release, which had only ordering 1.
        batches = under_ordering(self.batches, 1)
        if (found := state.get("fingerprint")) != batches.plan.fingerprint:
            raise ValueError(f"It is of plan {found}, and the loader {batches.plan.fingerprint}.")
        return batches

    def set_batches(self, batches: Batches) -> None:
        """Go on from `next_step` under a changed plan, whose earlier steps must be the same."""
        require_same_past(self.batches, batches, self.next_step)
        if batches.shard != self.batches.shard:
            raise ValueError(
                f"These batches have shard={batches.shard}, but the loader has been reading "
                f"shard={self.batches.shard}. Make them with batches.with_plan(plan)."
            )
        batches.check_start(self.next_step)
        self._move(batches, self._get_next_index())

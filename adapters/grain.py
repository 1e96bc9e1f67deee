"""Batches as Grain data sets."""

import builtins
import operator
from typing import Any

from agnoload.adapters.prefetch import read_step, require_batches
from agnoload.batching.batches import Batch, Batches
from agnoload.checks import whole_number
from agnoload.extras import needs_extra

with needs_extra("grain"):
    import grain

__all__ = ["dataset", "loader"]


def dataset(batches: Batches) -> grain.MapDataset:
    """A `MapDataset` whose element i is step i. Unlike Grain's own, it does not wrap at the end."""
    require_batches(batches)
    return _Steps(batches, range(len(batches)))


def loader(
    batches: Batches, start_step: int = 0, *, num_threads: int = 1, prefetch: int = 4
) -> grain.IterDataset:
    """An `IterDataset` of the steps from `start_step` on, with exact `len`.

    Args:
        batches: this host's batches.
        start_step: the first step to read.
        num_threads: threads that read. More than one pays off for sources that wait on a disk or
            a network. For sources that compute in Python, add Grain's `mp_prefetch`.
        prefetch: how many steps are read early. With 0, each is read when it is asked for.
    """
    steps = dataset(batches)[batches.check_start(start_step) :]
    depth = whole_number("prefetch", prefetch, 0)
    threads = whole_number("num_threads", num_threads, 0)
    # A thread can only be busy with a step that has a place in the buffer.
    options = grain.ReadOptions(threads, max(depth, threads)) if depth else grain.ReadOptions(0, 0)
    run = {"fingerprint": batches.plan.fingerprint, "start_step": operator.index(start_step)}
    return _Loader(steps.to_iter_dataset(options), run)


class _Steps(grain.MapDataset):  # type: ignore[misc]
    def __init__(self, batches: Batches, numbers: range) -> None:
        super().__init__()
        self._batches, self._numbers = batches, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int | builtins.slice) -> "Batch | _Steps":
        if isinstance(index, builtins.slice):
            return self.slice(index)
        if not -len(self) <= index < len(self):
            raise IndexError(
                f"Index {index} is out of range: this data set has {len(self)} steps. For a longer "
                "run, raise the plan's num_epochs or num_steps: repeating it would not reshuffle."
            )
        return read_step(self._batches, self._numbers[index])

    def slice(self, sl: builtins.slice) -> "_Steps":
        # An index past the end of one of Grain's own slices would start again from the front.
        return _Steps(self._batches, self._numbers[sl])

    def __str__(self) -> str:
        return f"agnoload.dataset({self._batches!r}, {self._numbers})"


class _Loader(grain.IterDataset):  # type: ignore[misc]
    def __init__(self, parent: grain.IterDataset, run: dict[str, Any]) -> None:
        super().__init__(parent)
        self._run = run

    def __len__(self) -> int:
        # Asked anew each time, since `mp_prefetch` slices the steps in place.
        return len(self._parent.parents[0])

    def __iter__(self) -> grain.DatasetIterator:
        return _Iterator(self._parent.__iter__(), self._run)

    def __str__(self) -> str:
        return "agnoload.loader"


class _Iterator(grain.DatasetIterator):  # type: ignore[misc]
    """Adds the plan's fingerprint and `start_step` to Grain's state, which is only a count."""

    def __init__(self, parent: grain.DatasetIterator, run: dict[str, Any]) -> None:
        super().__init__(parent)
        self._run = run

    def __next__(self) -> Batch:
        try:
            batch: Batch = next(self._parent)
        except StopIteration:
            raise
        except BaseException:
            # The failed step has left the buffer, so a loop that went on would skip it.
            self._parent.set_state(self._parent.get_state())
            raise
        return batch

    def get_state(self) -> dict[str, Any]:
        return {**self._parent.get_state(), **self._run}

    def set_state(self, state: dict[str, Any]) -> None:
        saved = {key: state.get(key) for key in self._run}
        if saved != self._run:
            raise ValueError(
                f"This iterator state is of a loader with {saved}, but this one has {self._run}. "
                "Save plan.state(step) instead, and pass the step from plan.resume as start_step."
            )
        self._parent.set_state({k: v for k, v in state.items() if k not in self._run})

    # Grain's prefetchers use these two to restore a position without reading up to it.
    def _get_next_index(self) -> int:
        return int(self._parent._get_next_index())

    def _set_next_index(self, index: int) -> None:
        self._parent._set_next_index(index)

    def __str__(self) -> str:
        return "agnoload.loader"

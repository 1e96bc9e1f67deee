"""Batches as Grain data sets, whose iterators know their place in the plan."""

import builtins
import functools
import inspect
import json
import warnings
from collections.abc import Callable
from typing import Any

from agnoload.adapters.reading import (
    Place,
    State,
    checked_prefetch,
    read_step,
    require_batches,
    under_ordering,
)
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra

with needs_extra("grain"):
    import grain

__all__ = ["dataset", "loader"]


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
    place = Place.at(batches, start_step)
    threads, depth = checked_prefetch(num_threads, prefetch)
    # A thread can only be busy with a step that has a place in the buffer.
    options = grain.ReadOptions(threads, max(depth, threads)) if depth else grain.ReadOptions(0, 0)
    return _Loader(place, options)


def dataset(batches: Batches) -> grain.MapDataset:
    """A `MapDataset` whose element i is step i. Unlike Grain's own, it does not wrap at the end."""
    require_batches(batches)
    if batches.plan.outline.ordering == 1:
        return _all_steps(batches)
    return _OrderedSteps(batches, _all_steps)


def _all_steps(batches: Batches) -> "_Steps":
    return _Steps(batches, range(len(batches)))


class _Steps(grain.MapDataset):  # type: ignore[misc]
    """The steps with the given `numbers`."""

    def __init__(self, batches: Batches, numbers: range) -> None:
        super().__init__()
        self._batches, self.numbers = batches, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int | builtins.slice) -> "Batch | _Steps":
        if isinstance(index, builtins.slice):
            return self.slice(index)
        if not -len(self) <= index < len(self):
            raise IndexError(
                f"Index {index} is out of range: this data set has {len(self)} steps. For a longer "
                "run, raise the plan's num_epochs or num_steps: repeating it would not reshuffle."
            )
        return read_step(self._batches, self.numbers[index])

    def slice(self, sl: builtins.slice) -> "_Steps":
        # An index past the end of one of Grain's own slices would start again from the front.
        return _Steps(self._batches, self.numbers[sl])

    def __str__(self) -> str:
        return f"agnoload.dataset({self._batches!r}, {self.numbers})"


class _OrderedSteps(grain.MapDataset):  # type: ignore[misc]
    """The data set `build(batches)`, whose iterators' states name the plan's ordering.

    Grain's own state is only a count. One that was saved under ordering 1 would resume a mixture
    of a later ordering onto other batches. `map` and the other methods keep this class.
    """

    def __init__(self, batches: Batches, build: Callable[[Batches], grain.MapDataset]) -> None:
        self._batches, self._build, self._built = batches, build, build(batches)
        super().__init__(self._built)

    def __len__(self) -> int:
        return len(self._built)

    def __getitem__(self, index: int | slice) -> Any:
        return self.slice(index) if isinstance(index, slice) else self._built[index]

    def _chain(self, name: str, *args: Any, **options: Any) -> "_OrderedSteps | _Stream":
        """What the method `name` makes of this data set, with a way to make it of other batches."""

        def build(batches: Batches) -> grain.MapDataset | grain.IterDataset:
            before = self._built if batches is self._batches else self._build(batches)
            return getattr(before, name)(*args, **options)

        return (_Stream if name == "to_iter_dataset" else _OrderedSteps)(self._batches, build)

    def __str__(self) -> str:
        return str(self._built)


for _name, _method in vars(grain.MapDataset).items():
    # `apply` works by calling the other methods.
    if inspect.isfunction(_method) and not _name.startswith("_") and _name != "apply":
        setattr(_OrderedSteps, _name, functools.partialmethod(_OrderedSteps._chain, _name))


class _Stream(grain.IterDataset):  # type: ignore[misc]
    """The data set `build(batches)`, which can be built again when a state brings another plan.

    Attributes:
        batches: those that a new iterator starts with.
    """

    def __init__(self, batches: Batches, build: Callable[[Batches], grain.IterDataset]) -> None:
        super().__init__(build(batches))
        self.batches, self._build = batches, build
        self._slices: list[tuple[slice, bool]] = []

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Under `mp_prefetch`, Grain calls this to give each worker its share of the steps."""
        self._slices = [*self._slices, (sl, sequential_slice)]

    def rebuild(self, batches: Batches) -> grain.IterDataset:
        built = self._build(batches)
        for arguments in self._slices:
            built.set_slice(*arguments)
        return built

    def __iter__(self) -> grain.DatasetIterator:
        return _Iterator(self)

    def __str__(self) -> str:
        return "agnoload.dataset"


class _Iterator(grain.DatasetIterator):  # type: ignore[misc]
    """An iterator of Grain's, which is replaced when a state brings another ordering or plan.

    Attributes:
        batches: those that it now reads.
    """

    def __init__(self, stream: _Stream) -> None:
        super().__init__()
        self._stream, self.batches = stream, stream.batches
        self._built = stream.rebuild(stream.batches)
        self._inner = self._built.__iter__()

    def _move(self, batches: Batches, index: int) -> None:
        """Go on from element `index` of the data set over `batches`. An error changes nothing."""
        if batches is self.batches:
            self._inner.set_state({"next_index": index})
            return
        built = self._stream.rebuild(batches)
        inner = built.__iter__()
        inner.set_state({"next_index": index})
        self._inner.close()
        self._built, self._inner, self.batches = built, inner, batches

    def get_state(self) -> State:
        ordering = self.batches.plan.outline.ordering
        return {"next_index": self._get_next_index(), "ordering": ordering}

    def set_state(self, state: State) -> None:
        if "ordering" not in state:
            # Only a warning can help whoever wrote such a state by hand.
            warnings.warn(
                f"The iterator state {state} names no ordering, so the mixture goes on under "
                "ordering 1, which it had when such states were saved. To start at a step under "
                "the plan's own ordering, slice the data set instead: dataset(batches)[step:].",
                stacklevel=2,
            )
        self._move(under_ordering(self.batches, state.get("ordering", 1)), state["next_index"])

    def __next__(self) -> Any:
        try:
            return next(self._inner)
        except StopIteration:
            raise
        except BaseException:
            # The failed step has left the buffer, so a loop that went on would skip it.
            self._move(self.batches, self._get_next_index())
            raise

    def start_prefetch(self) -> None:
        self._inner.start_prefetch()

    def close(self) -> None:
        super().close()
        self._inner.close()

    # Grain's prefetchers call these two to restore a position without reading up to it. They have
    # no public counterpart. Should Grain rename them, its own raise NotImplementedError.
    def _get_next_index(self) -> int:
        return int(self._inner.get_state()["next_index"])

    def _set_next_index(self, index: int) -> None:
        self._move(self.batches, index)

    def __str__(self) -> str:
        return str(self._stream)


class _Loader(_Stream):
    def __init__(self, start: Place, options: grain.ReadOptions) -> None:
        def build(batches: Batches) -> grain.IterDataset:
            return _Steps(batches, range(start.step, len(batches))).to_iter_dataset(options)

        super().__init__(start.batches, build)
        self.start_step = start.step

    def __len__(self) -> int:
        return len(self.rebuild(self.batches).parents[0])

    def __iter__(self) -> grain.DatasetIterator:
        return _LoaderIterator(self)

    def __str__(self) -> str:
        return "agnoload.loader"


class _LoaderIterator(_Iterator):
    """Adds the plan's state and `start_step` to Grain's state, which is only a count."""

    _stream: _Loader

    @property
    def next_step(self) -> int:
        """The step after the one last given."""
        # In a worker of `mp_prefetch`, these are only that worker's share.
        numbers: range = self._built.parents[0].numbers
        index = self._get_next_index()
        return numbers[index - 1] + 1 if index else self._stream.start_step

    @property
    def _place(self) -> Place:
        return Place(self.batches, self.next_step)

    def get_state(self) -> State:
        return {
            "next_index": self._get_next_index(),
            "fingerprint": self.batches.plan.fingerprint,
            "start_step": self._stream.start_step,
            # As text, so that a state has the same structure whatever changes the plan has had.
            "plan": json.dumps(self._place.state()),
        }

    def set_state(self, state: State) -> None:
        try:
            batches = self._batches_of(state)
        except ValueError as error:
            raise ValueError(
                f"This iterator state does not fit this loader. {error} A state from "
                "plan.state(step) fits any loader: pass the step from plan.resume as start_step."
            ) from error
        self._move(batches, state["next_index"])

    def _batches_of(self, state: State) -> Batches:
        if (start := state.get("start_step")) != self._stream.start_step:
            raise ValueError(f"It has start_step={start}, not {self._stream.start_step}.")
        if "plan" in state:
            return self._place.resumed(json.loads(state["plan"])).batches
        # A state without the plan's is of the first release, which had only ordering 1.
        batches = under_ordering(self.batches, 1)
        if (found := state.get("fingerprint")) != batches.plan.fingerprint:
            raise ValueError(f"It is of plan {found}, and the loader {batches.plan.fingerprint}.")
        return batches

    def set_batches(self, batches: Batches) -> None:
        """Go on from `next_step` under a changed plan, whose earlier steps must be the same."""
        self._move(self._place.changed(batches).batches, self._get_next_index())

"""Batches as Grain data sets, whose iterators know their place in the plan."""

import builtins
import functools
import inspect
import json
import threading
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from agnoload.adapters.meter import Meter, Stats
from agnoload.adapters.reading import (
    Place,
    checked_prefetch,
    require_batches,
    under_ordering,
)
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.state import State

with needs_extra("grain"):
    import grain

__all__ = ["dataset", "loader"]

# The methods of a `MapDataset` that leave every element at its index.
_IN_PLACE = {"map", "map_with_index", "random_map", "seed", "filter", "to_iter_dataset"}


def loader(
    batches: Batches, start_step: int = 0, *, num_threads: int = 1, prefetch: int = 4
) -> grain.IterDataset:
    """An `IterDataset` of the steps from `start_step` on, with an exact `len` and `stats()`.

    Its iterators have Grain's `get_state` and `set_state`. A state brings back the place, whatever
    `start_step` is, and the changes made to the plan. One of another plan or other data is refused.
    Under `mp_prefetch` it is tied to the number of workers, and `grain.checkpoint` ties it to the
    number of hosts. Inside `MapDataset.mix` or `grain.DataLoader` the state is Grain's own and
    names no data, so save `batches.state(step)` beside it.

    The iterators also have `next_step` and `set_batches`, as the JAX loader does. Behind a `map` or
    workers, use the JAX loader's, or build the pipeline again from the step reached.

    Args:
        batches: this host's batches.
        start_step: the first step to read. A loop after a finished one starts at 0.
        num_threads: threads that read. Raise it for sources that wait on a disk or a network. For
            sources that compute in Python, add Grain's `mp_prefetch`.
        prefetch: how many steps are read early. With 0, each is read when it is asked for.
    """
    place = Place.at(batches, start_step)
    threads, depth = checked_prefetch(num_threads, prefetch)
    # A thread can only be busy with a step that has a place in the buffer.
    options = grain.ReadOptions(threads, max(depth, threads)) if depth else grain.ReadOptions(0, 0)
    return _Loader(place, options, Meter())


def dataset(batches: Batches) -> grain.MapDataset:
    """A `MapDataset` whose element i is step i, with `stats()` and states as for `loader`.

    Unlike Grain's own, it raises IndexError past the end, so `repeat()` fails there.

    Args:
        batches: this host's batches.
    """
    require_batches(batches)
    meter = Meter()

    def build(batches: Batches) -> _Steps:
        return _Steps(batches, range(len(batches)), meter)

    return _PlannedSteps(batches, _Recipe(build, (), meter))


class _Recipe(NamedTuple):
    """How to make a data set of any batches.

    Attributes:
        slices: those that choose its steps, or None if it does more than slice them.
    """

    build: Callable[[Batches], Any]
    slices: tuple[slice, ...] | None
    meter: Meter


class _Steps(grain.MapDataset):  # type: ignore[misc]
    """The steps with the given `numbers`."""

    def __init__(self, batches: Batches, numbers: range, meter: Meter) -> None:
        super().__init__()
        self._batches, self.numbers, self._meter = batches, numbers, meter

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
        return self._meter.read(self._batches, self.numbers[index])

    def slice(self, sl: builtins.slice) -> "_Steps":
        # An index past the end of one of Grain's own slices would start again from the front.
        return _Steps(self._batches, self.numbers[sl], self._meter)

    def __str__(self) -> str:
        return f"agnoload.dataset({self._batches!r}, {self.numbers})"


class _PlannedSteps(grain.MapDataset):  # type: ignore[misc]
    """A data set whose iterators' states name the plan and the data.

    Grain's own state is only a count, which would resume onto any batches. `map` and the other
    methods keep this class.
    """

    def __init__(self, batches: Batches, recipe: _Recipe) -> None:
        self._batches, self._recipe, self._built = batches, recipe, recipe.build(batches)
        super().__init__(self._built)

    def stats(self) -> Stats:
        """Totals since the data set was built: batches, seconds, bytes and retries."""
        return self._recipe.meter.stats()

    def __len__(self) -> int:
        return len(self._built)

    def __getitem__(self, index: int | slice) -> Any:
        return self.slice(index) if isinstance(index, slice) else self._built[index]

    def _chain(self, name: str, *args: Any, **options: Any) -> "_PlannedSteps | _Stream":
        """What the method `name` makes of this data set, with a way to make it of other batches."""

        def build(batches: Batches) -> grain.MapDataset | grain.IterDataset:
            before = self._built if batches is self._batches else self._recipe.build(batches)
            return getattr(before, name)(*args, **options)

        slices = self._recipe.slices
        if name == "slice" and slices is not None:
            slices = (*slices, *args, *options.values())
        elif name not in _IN_PLACE:
            slices = None
        recipe = self._recipe._replace(build=build, slices=slices)
        return (_Stream if name == "to_iter_dataset" else _PlannedSteps)(self._batches, recipe)

    def __str__(self) -> str:
        return str(self._built)


for _name, _method in vars(grain.MapDataset).items():
    # `apply` works by calling the other methods.
    if inspect.isfunction(_method) and not _name.startswith("_") and _name != "apply":
        setattr(_PlannedSteps, _name, functools.partialmethod(_PlannedSteps._chain, _name))


class _Stream(grain.IterDataset):  # type: ignore[misc]
    """A data set that can be built again when a state brings another plan.

    Attributes:
        batches: those that a new iterator starts with.
    """

    def __init__(self, batches: Batches, recipe: _Recipe) -> None:
        super().__init__(recipe.build(batches))
        self.batches, self.recipe = batches, recipe
        self._shares: list[tuple[slice, bool]] = []

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Under `mp_prefetch`, Grain calls this to give each worker its share of the steps."""
        self._shares = [*self._shares, (sl, sequential_slice)]

    def rebuild(self, batches: Batches) -> grain.IterDataset:
        built = self.recipe.build(batches)
        for arguments in self._shares:
            built.set_slice(*arguments)
        return built

    def numbers(self, batches: Batches, *, own: bool) -> range | None:
        """The steps of all elements, or of this worker's, if they are known and ascend."""
        if self.recipe.slices is None or (own and any(is_run for _, is_run in self._shares)):
            return None
        numbers = range(len(batches))
        for each in (*self.recipe.slices, *(sl for sl, _ in self._shares if own)):
            numbers = numbers[each]
        return numbers if numbers.step > 0 else None

    def finish(self) -> None:
        """Note that a loop has had the last element."""

    def stats(self) -> Stats:
        """Totals since the data set was built: batches, seconds, bytes and retries."""
        return self.recipe.meter.stats()

    def __iter__(self) -> grain.DatasetIterator:
        return _Iterator(self)

    def __str__(self) -> str:
        return "agnoload.dataset"


class _Loader(_Stream):
    def __init__(self, start: Place, options: grain.ReadOptions, meter: Meter) -> None:
        def build(batches: Batches) -> grain.IterDataset:
            return _Steps(batches, range(start.step, len(batches)), meter).to_iter_dataset(options)

        super().__init__(start.batches, _Recipe(build, (slice(start.step, None),), meter))
        self._start, self._options, self._is_finished = start, options, False

    def finish(self) -> None:
        self._is_finished = not self._shares

    def from_step(self, batches: Batches, step: int) -> "_Loader":
        other = _Loader(Place.at(batches, step), self._options, self.recipe.meter)
        other._shares = self._shares
        return other

    def _next_pass(self) -> _Stream:
        return self.from_step(self.batches, 0) if self._is_finished and self._start.step else self

    def __len__(self) -> int:
        return len(self._next_pass().rebuild(self.batches).parents[0])

    def __iter__(self) -> grain.DatasetIterator:
        return _Iterator(self._next_pass())

    def __str__(self) -> str:
        return "agnoload.loader"


class _Iterator(grain.DatasetIterator):  # type: ignore[misc]
    """An iterator of Grain's with the batches' state. It is replaced if one brings another plan.

    Attributes:
        batches: those that it now reads.
    """

    def __init__(self, stream: _Stream) -> None:
        super().__init__()
        self._stream, self.batches, self._thread = stream, stream.batches, threading.get_ident()
        self._inner, self._finish_pass = stream.rebuild(stream.batches).__iter__(), stream.finish
        numbers = stream.numbers(stream.batches, own=False)
        self._start_step, self._index = 0 if numbers is None else numbers.start, 0

    def _move(self, batches: Batches, index: int, stream: _Stream | None = None) -> None:
        """Go on from element `index` of the data set over `batches`. An error changes nothing."""
        stream = self._stream if stream is None else stream
        is_same = batches is self.batches and stream is self._stream
        inner = self._inner if is_same else stream.rebuild(batches).__iter__()
        inner.set_state({"next_index": index})
        if inner is not self._inner:
            self._inner.close()
        self._stream, self._inner, self.batches, self._index = stream, inner, batches, index

    @property
    def next_step(self) -> int:
        """The step after the one last given. If steps are reordered, any may have been given."""
        numbers, index = self._stream.numbers(self.batches, own=True), self._get_next_index()
        if numbers is None:
            return len(self.batches)
        return numbers[:index][-1] + 1 if numbers[:index] else self._start_step

    def stats(self) -> Stats:
        return self._stream.stats()

    def get_state(self) -> State:
        return {
            "next_index": self._get_next_index(),
            "fingerprint": self.batches.plan.fingerprint,
            "start_step": self._start_step,
            # As text, since Grain would look into a dict.
            "plan": json.dumps(self.batches.state(self.next_step)),
        }

    def set_state(self, state: State) -> None:
        try:
            batches = self._batches_of(state)
        except ValueError as error:
            raise ValueError(f"This iterator state does not fit this data set. {error}") from error
        stream, start = self._stream, state.get("start_step", self._start_step)
        if isinstance(stream, _Loader) and start != self._start_step:
            stream = stream.from_step(batches, start)
        self._move(batches, state["next_index"], stream)
        self._start_step = start

    def _batches_of(self, state: State) -> Batches:
        is_loader = isinstance(self._stream, _Loader)
        start = state.get("start_step", None if is_loader else self._start_step)
        if "next_index" not in state or start is None:
            raise ValueError(
                "Pass what get_state gave for a data set like this one. For a state from "
                "batches.state(step), call loader(*batches.resume(state))."
            )
        if start != self._start_step and not is_loader:
            raise ValueError(f"It has start_step={start}, not {self._start_step}. Slice as it did.")
        if "plan" in state:
            return self.batches.resume(json.loads(state["plan"]))[0]
        # Earlier releases saved less, and the first had only ordering 1.
        batches = under_ordering(self.batches, state.get("ordering", 1))
        if is_loader and (found := state.get("fingerprint")) != batches.plan.fingerprint:
            raise ValueError(f"It is of plan {found}, and the loader {batches.plan.fingerprint}.")
        if not is_loader and "ordering" not in state and batches is not self.batches:
            warnings.warn(
                f"The iterator state {state} names no ordering, so the mixture goes on under "
                "ordering 1, which it had when such states were saved. To start at a step under "
                "the plan's own ordering, slice the data set instead: dataset(batches)[step:].",
                stacklevel=3,
            )
        return batches

    def set_batches(self, batches: Batches) -> None:
        """Go on from `next_step` under a changed plan, whose earlier steps must be the same."""
        place = Place(self.batches, self.next_step).changed(batches)
        self._move(place.batches, self._get_next_index())

    def __next__(self) -> Any:
        asked_at = perf_counter()
        try:
            element = next(self._inner)
        except StopIteration:
            self._finish()
            raise
        except BaseException:
            # The failed step has left the buffer, so a loop that went on would skip it.
            self._move(self.batches, self._get_next_index())
            raise
        self._index += 1
        # A loop may count its batches, and ask for no more.
        if self._index > 1 and self._index == len(self.batches) - self._start_step:
            self._finish()
        self._stream.recipe.meter.gave(asked_at)
        return element

    def _finish(self) -> None:
        # A prefetcher's thread may get here while the loop has only looked at the first batch.
        if threading.get_ident() == self._thread:
            self._finish_pass()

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

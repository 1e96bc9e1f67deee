"""Batches as a Grain `MapDataset`."""

import builtins
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from agnoload.adapters.grain.swapping import Swappable, SwappingIterator
from agnoload.adapters.prefetch import read_step, require_batches, under_ordering
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra

with needs_extra("grain"):
    import grain


def dataset(batches: Batches) -> grain.MapDataset:
    """A `MapDataset` whose element i is step i. Unlike Grain's own, it does not wrap at the end."""
    require_batches(batches)
    return all_steps(batches) if batches.plan.outline.ordering == 1 else _Marked(batches, all_steps)


def all_steps(batches: Batches) -> "Steps":
    return Steps(batches, range(len(batches)))


class Steps(grain.MapDataset):  # type: ignore[misc]
    """The steps with the given `numbers`."""

    def __init__(self, batches: Batches, numbers: range) -> None:
        super().__init__()
        self._batches, self.numbers = batches, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int | builtins.slice) -> "Batch | Steps":
        if isinstance(index, builtins.slice):
            return self.slice(index)
        if not -len(self) <= index < len(self):
            raise IndexError(
                f"Index {index} is out of range: this data set has {len(self)} steps. For a longer "
                "run, raise the plan's num_epochs or num_steps: repeating it would not reshuffle."
            )
        return read_step(self._batches, self.numbers[index])

    def slice(self, sl: builtins.slice) -> "Steps":
        # An index past the end of one of Grain's own slices would start again from the front.
        return Steps(self._batches, self.numbers[sl])

    def __str__(self) -> str:
        return f"agnoload.dataset({self._batches!r}, {self.numbers})"


class _Marked(grain.MapDataset):  # type: ignore[misc]
    """Stands for `build(batches)`. The states of its iterators name the plan's ordering.

    Grain's own state is only a count. One that was saved under ordering 1 would resume a mixture
    of a later ordering onto other batches. What `map` and the other methods return is marked too.
    """

    def __init__(self, batches: Batches, build: Callable[[Batches], grain.MapDataset]) -> None:
        self._batches, self._build, self._built = batches, build, build(batches)
        super().__init__(self._built)

    def __len__(self) -> int:
        return len(self._built)

    def __getitem__(self, index: Any) -> Any:
        return self.slice(index) if isinstance(index, slice) else self._built[index]

    def _then(self, name: str, *args: Any, **options: Any) -> Any:
        """What the method `name` makes of this data set, with a way to make it of other batches."""

        def build(batches: Batches) -> Any:
            before = self._built if batches is self._batches else self._build(batches)
            return getattr(before, name)(*args, **options)

        return (_MarkedStream if name == "to_iter_dataset" else _Marked)(self._batches, build)

    def __str__(self) -> str:
        return str(self._built)


for _name, _method in vars(grain.MapDataset).items():
    # `apply` works by calling the other methods.
    if inspect.isfunction(_method) and not _name.startswith("_") and _name != "apply":
        setattr(_Marked, _name, functools.partialmethod(_Marked._then, _name))


class _MarkedStream(Swappable):
    def __iter__(self) -> grain.DatasetIterator:
        return _MarkedIterator(self)

    def __str__(self) -> str:
        return "agnoload.dataset"


class _MarkedIterator(SwappingIterator):
    def __init__(self, steps: Swappable) -> None:
        super().__init__(steps)
        self._ordering = self.batches.plan.outline.ordering

    def get_state(self) -> dict[str, Any]:
        return {"next_index": self._get_next_index(), "ordering": self._ordering}

    def set_state(self, state: dict[str, Any]) -> None:
        if "ordering" not in state:
            # Only a warning can help whoever wrote such a state by hand.
            warnings.warn(
                f"The iterator state {state} names no ordering, so the mixture goes on under "
                "ordering 1, which it had when such states were saved. To start at a step under "
                "the plan's own ordering, slice the data set instead: dataset(batches)[step:].",
                stacklevel=2,
            )
        ordering = state.get("ordering", 1)
        self._move(under_ordering(self.batches, ordering), state["next_index"])
        self._ordering = ordering

"""A Grain data set whose iterators can move to other batches, as a restored state may ask."""

from collections.abc import Callable
from typing import Any

from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra

with needs_extra("grain"):
    import grain


class Swappable(grain.IterDataset):  # type: ignore[misc]
    """Stands for `build(batches)`, and can build the same data set over other batches.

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

    def over(self, batches: Batches) -> grain.IterDataset:
        built = self._build(batches)
        for arguments in self._slices:
            built.set_slice(*arguments)
        return built


class SwappingIterator(grain.DatasetIterator):  # type: ignore[misc]
    """Gives the elements of an iterator of Grain's, which `_move` replaces.

    Subclasses add to `get_state` what `set_state` needs to choose the batches.

    Attributes:
        batches: those that it now reads.
    """

    def __init__(self, steps: Swappable) -> None:
        super().__init__()
        self._steps, self.batches = steps, steps.batches
        self._inner = steps.over(steps.batches).__iter__()

    def _move(self, batches: Batches, index: int) -> None:
        """Go on from element `index` of the data set over `batches`. An error changes nothing."""
        inner = self._inner if batches is self.batches else self._steps.over(batches).__iter__()
        inner.set_state({"next_index": index})
        if inner is not self._inner:
            self._inner.close()
        self._inner, self.batches = inner, batches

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
        return str(self._steps)

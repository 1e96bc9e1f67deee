"""Python's loops over a data set: timing them, saving them, and making later ones whole.

TensorFlow makes its own iterators and distributed data sets, so they are given a subclass of ours
once they are made.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from agnoload.adapters.meter import Meter, Stats
from agnoload.adapters.reading import Place
from agnoload.adapters.tf.checkpoints import ENDED, IteratorState, Positions
from agnoload.core.extras import needs_extra

with needs_extra("tf"):
    import tensorflow as tf

_CHILD = "agnoload"  # The name of an iterator's `IteratorState` in checkpoints.


class Passes:
    """What a loader's data set shares with all that are made from it.

    Attributes:
        start: the place at which a new pass starts.
    """

    def __init__(self, start: Place) -> None:
        self.start, self.meter = start, Meter()
        self.positions = Positions(start.batches, self.meter)
        self.is_looped = False  # Whether Python has taken an element of the latest pass.

    def watched(self, iterator: Any, *, is_cut: bool = False) -> Any:
        """The same iterator, for a pass that starts now, and that may stop early if `is_cut`."""
        # Keras reads in a graph, and goes by the first pass's length in every epoch.
        if not self.is_looped and self.start.step < self.positions.reached == len(
            self.start.batches
        ):
            self.positions.is_spent = self.start.step > 0
        self.positions.reached, self.is_looped = self.start.step, False
        _become(iterator, _watched_class)
        iterator._passes, iterator._is_cut = self, is_cut
        return self.named(iterator)

    def named(self, iterator: Any) -> Any:
        """The same iterator, whose checkpoints name the plan and the data, if it has any."""
        iterator._state = IteratorState(self.positions, self.start.step)
        if hasattr(iterator, "_restore_from_tensors"):
            _become(iterator, _named_class)
            iterator._positions = self.positions
            iterator._track_trackable(iterator._state, _CHILD)
        return iterator

    def finish(self) -> None:
        if self.positions.reached == len(self.start.batches):
            self.start = self.start._replace(step=0)

    def distributed(self, build: Callable[[int], Any]) -> tf.distribute.DistributedDataset:
        """`build(start_step)`, with `stats` and with whole passes after a finished one."""
        steps = build(self.start.step)
        _become(steps, _distributed_class)
        steps._passes, steps._first, steps._build = self, self.start.step, functools.cache(build)
        return steps


def _become(made: object, subclass_of: Callable[[type], type]) -> None:
    made.__class__ = subclass_of(type(made))


@functools.cache
def _watched_class(base: type) -> type:
    class Iterator(base):  # type: ignore[misc]
        _given = 0

        def __next__(self) -> Any:
            asked_at = perf_counter()
            try:
                element = super().__next__()
            except (StopIteration, tf.errors.OpError) as error:
                # Under an earlier ordering than the plan's, the positions run past the end.
                if isinstance(error, StopIteration) or ENDED in error.message:
                    # That the last step has been read ahead does not make a `take` a whole pass.
                    if not (self._is_cut and self._given):
                        self._passes.finish()
                    raise StopIteration from None
                raise
            if tf.executing_eagerly():
                self._given += 1
                self._passes.is_looped = True
                self._state.next_step += 1
                is_look = self._given == 1 and not self._state.is_restored
                # A loop may count, and ask for no more.
                if self._state.next_step == len(self._passes.start.batches) and not is_look:
                    self._passes.finish()
                self._passes.meter.gave(asked_at)
            return element

    return Iterator


@functools.cache
def _named_class(base: type) -> type:
    class Iterator(base):  # type: ignore[misc]
        _restored_at: int | None = None

        def _restore_from_tensors(self, tensors: Any) -> Any:
            self._restored_at = self._positions.reached
            return super()._restore_from_tensors(tensors)

        def _trackable_children(self, *args: Any, **options: Any) -> dict[str, Any]:
            children = dict(super()._trackable_children(*args, **options))
            # A checkpoint of an earlier release has no such child, which `assert_consumed` minds.
            if self._restored_at == self._positions.reached and not self._state.is_restored:
                del children[_CHILD]
            return children

    return Iterator


@functools.cache
def _distributed_class(base: type) -> type:
    class Dataset(base):  # type: ignore[misc]
        def __iter__(self) -> Any:
            step = self._passes.start.step
            if step == self._first:
                return self._passes.watched(super().__iter__())
            self._cardinality = self._build(step).cardinality
            return self._passes.watched(iter(self._build(step)))

        def stats(self) -> Stats:
            """Totals since the data set was built: batches, seconds, bytes and retries."""
            meter: Meter = self._passes.meter
            return meter.stats()

    return Dataset

"""The numbers that a tf.data iterator counts through, which are all that its checkpoint holds.

A position is a step's number plus an offset that stands for the plan's ordering. Ordering 1 has no
offset, as in the first release. So an iterator that is restored from an earlier ordering finds
itself among that ordering's positions, and reads the batches that were to follow.
"""

import functools
from typing import Any

from agnoload.adapters.prefetch import read_step, under_ordering
from agnoload.batching.batches import Batch, Batches
from agnoload.extras import needs_extra

with needs_extra("tf"):
    import tensorflow as tf

_POSITIONS_PER_ORDERING = 2**56
_ENDED = "The last step has been read."


class Positions:
    """Turns the steps of `batches` into positions, and positions into batches."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._ordering = batches, batches.plan.outline.ordering
        self._under = functools.cache(functools.partial(under_ordering, batches))

    def from_step(self, step: int) -> tf.data.Dataset:
        offset = (self._ordering - 1) * _POSITIONS_PER_ORDERING
        return tf.data.Dataset.range(offset + step, offset + len(self._batches))

    def read(self, position: int) -> Batch:
        offsets, number = divmod(position, _POSITIONS_PER_ORDERING)
        if offsets + 1 == self._ordering:
            return read_step(self._batches, number)
        batches = self._under(offsets + 1)
        if number >= len(batches):
            # The range of positions stops only at the end of the plan's own ordering.
            raise EOFError(
                f"{_ENDED} This iterator was restored from a run under ordering {offsets + 1}, and "
                f"can end without an error only if the plan is built with ordering={offsets + 1}."
            )
        return read_step(batches, number)


def ending_quietly(iterator: tf.data.Iterator) -> tf.data.Iterator:
    """The same iterator, on which a Python loop ends normally under an earlier ordering too."""
    base: Any = type(iterator)
    iterator.__class__ = _quiet_class(base)
    return iterator


@functools.cache
def _quiet_class(base: Any) -> type:
    class Iterator(base):  # type: ignore[misc]
        def __next__(self) -> Any:
            try:
                return super().__next__()
            except tf.errors.OpError as error:
                if _ENDED in error.message:
                    raise StopIteration from None
                raise

    return Iterator

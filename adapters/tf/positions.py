"""The numbers that a tf.data iterator counts through, which are all that its checkpoint holds.

A restored iterator takes its position from the checkpoint, but its stride and its end from the
plan. Positions are laid out so that one from another ordering is never past that end, where the
iterator would stop without a word.

Under ordering 1 a position is the step's number, as in the first release. A later ordering has a
mark in the low 32 bits, and counts down from below zero in strides that leave those bits alone.
With either stride, the step's number is the strides taken plus what the low bits have counted.
"""

import functools
import warnings
from typing import Any

from agnoload.adapters.prefetch import read_step, under_ordering
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra

with needs_extra("tf"):
    import tensorflow as tf

_STRIDE = 2**32
_MOST_STEPS = 2**30
_ENDED = "The last step has been read."


class Positions:
    """Turns the steps of `batches` into positions, and positions into batches."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._ordering = batches, batches.plan.outline.ordering
        self._under = functools.cache(functools.partial(under_ordering, batches))

    def from_step(self, step: int) -> tf.data.Dataset:
        end = len(self._batches)
        if self._ordering == 1:
            return tf.data.Dataset.range(step, end)
        if end > _MOST_STEPS:
            end = _MOST_STEPS
            warnings.warn(
                f"The plan has {len(self._batches):,} steps, but tf.data gives only the first "
                f"{end:,} of a mixture. Lower num_steps or num_epochs.",
                stacklevel=4,
            )
        first = (self._ordering - 1) * _MOST_STEPS - _STRIDE
        return tf.data.Dataset.range(first - step * _STRIDE, first - end * _STRIDE, -_STRIDE)

    def read(self, position: int) -> Batch:
        ordering, number = _ordering_and_step(position)
        if ordering > self._ordering:
            raise ValueError(
                f"This iterator was saved under ordering {ordering}, but the plan has ordering "
                f"{self._ordering}. Build the plan as the run did: a mixture, with "
                f"ordering={ordering}."
            )
        batches = self._under(ordering)
        if number >= len(batches):
            # The range of positions stops only where the plan's own positions end.
            raise EOFError(
                f"{_ENDED} This iterator is of a run under ordering {ordering}, and can end "
                "without an error only if every plan that it is restored onto has "
                f"ordering={ordering}."
            )
        return read_step(batches, number)


def _ordering_and_step(position: int) -> tuple[int, int]:
    """What a position stands for.

    >>> _ordering_and_step(5), _ordering_and_step(5 - 2 * _STRIDE)
    ((1, 5), (1, 7))
    >>> _ordering_and_step(_MOST_STEPS - _STRIDE)
    (2, 0)
    """
    if position >= 0:
        return 1, position
    high, low = divmod(position, _STRIDE)
    mark, counted = divmod(low, _MOST_STEPS)
    # A later ordering's step 0 is already one stride below zero.
    return mark + 1, counted - high - (mark > 0)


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

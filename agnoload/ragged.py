"""Sequences of varying length in one flat array: what sources hand to the batcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Ints, divisor: int | Ints) -> Ints: ...
@overload
def ceil_div(dividend: int, divisor: Ints) -> Ints: ...
def ceil_div(dividend: int | Ints, divisor: int | Ints) -> int | Ints:
    """Divide whole numbers and round up, with no loss of precision.

    >>> ceil_div(7, 2), ceil_div(8, 2)
    (4, 4)
    """
    return -(-dividend // divisor)


def smallest(values: Ints) -> int:
    """The smallest value, or 0 if there are none. On a small array, it is quicker than `min`."""
    return values.item(values.argmin()) if len(values) else 0


def all_below(values: Ints, limit: int) -> bool:
    """Whether all values, which must be int64, are at least 0 and less than `limit`.

    >>> all_below(np.array([0, 4]), 5), all_below(np.array([-1, 4]), 5)
    (True, False)
    """
    unsigned = values.view(np.uint64)  # A negative number becomes a huge one.
    return not len(values) or bool(unsigned.item(unsigned.argmax()) < limit)


def offsets_of(lengths: NDArray[np.integer[Any]]) -> Ints:
    """Where each run starts when they are laid end to end, and then where the last one ends.

    >>> offsets_of(np.array([2, 0, 3]))
    array([0, 2, 2, 5])
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Join `arange(start, start + length)` for every pair, with no Python loop.

    >>> ranges(np.array([10, 0]), np.array([3, 2]))
    array([10, 11, 12,  0,  1])
    """
    offsets = offsets_of(lengths)
    joined = (starts - offsets[:-1]).repeat(lengths)
    joined += np.arange(len(joined))
    return joined


@dataclass(frozen=True)
class Ragged:
    """Sequence i is `values[starts[i] : starts[i] + lengths[i]]`.

    `values` is [tokens, ...] and may hold far more than these sequences, such as a whole
    memory-mapped file, so that nothing is copied before the batch is filled.
    """

    values: NDArray[Any]
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, sequences: Sequence[NDArray[Any]]) -> Self:
        """Copy one or more arrays with the same trailing dimensions into one."""
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return cls(np.concatenate(sequences), offsets_of(lengths)[:-1], lengths)

    def flatten(self) -> NDArray[Any]:
        """The sequences end to end, in a new array.

        >>> Ragged(np.arange(10), np.array([7, 1]), np.array([2, 3])).flatten()
        array([7, 8, 1, 2, 3])
        """
        values, places = self.values, ranges(self.starts, self.lengths)
        if values.flags.c_contiguous and values.flags.aligned:
            return values.take(places, axis=0)
        return values[places]  # This is slower, but `take` would first copy all the values.


Column = Ragged | NDArray[Any]
"""One feature of several examples: sequences, or one value an example as [examples, ...]."""


def merge_columns(parts: Sequence[Column], places: Sequence[Ints]) -> Column:
    """Join columns read from several files. Entry j of `parts[k]` becomes entry `places[k][j]`.

    >>> merge_columns([np.array([5, 6]), np.array([7])], [np.array([2, 0]), np.array([1])])
    array([6, 7, 5])
    """
    order = np.argsort(np.concatenate(places))
    sequences = [part for part in parts if isinstance(part, Ragged)]
    if not sequences:
        return np.concatenate([np.asarray(part) for part in parts])[order]
    lengths = np.concatenate([part.lengths for part in sequences])
    # Sequences that are all empty may not show the dimensions that their tokens would have.
    filled = [flat for part in sequences if len(flat := part.flatten())]
    values = np.concatenate(filled) if filled else sequences[0].flatten()
    return Ragged(values, offsets_of(lengths)[order], lengths[order])

"""Sequences of varying length in one flat array, and how to copy many of them at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_LONG = 96  # From this mean length on, a slice for each run is faster than an index for each item.
_FEW = 4096  # So few items are copied in less time than it takes to lay out blocks.
_NARROWEST, _WIDEST_BYTES = 4, 512  # Blocks outside these limits gain nothing.
_PAGE_BYTES = 4096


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
        values = self.values
        if is_vector(values) and values.flags.aligned:
            return joined_runs(values, self.starts, self.lengths)
        return values[ranges(self.starts, self.lengths)]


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


def is_vector(values: NDArray[Any]) -> bool:
    """Whether these are plain numbers, one after another in memory."""
    return values.ndim == 1 and values.flags.c_contiguous and values.dtype.kind in "biuf"


def windows(values: NDArray[Any], width: int) -> NDArray[Any]:
    """A view in which item i is `values[i : i + width]`, so that NumPy copies it by one memcpy.

    NumPy copies byte strings as they are, zeros included, and faster than void items.
    """
    size = values.itemsize
    return np.ndarray(len(values) - width + 1, f"S{width * size}", values, 0, (size,))


def joined_runs(values: NDArray[Any], starts: Ints, lengths: Ints) -> NDArray[Any]:
    """Each `values[start : start + length]`, end to end in a new array.

    `values` is a contiguous, aligned vector of numbers. The caller checks that the runs lie within
    it, and nothing outside them is read.

    >>> joined_runs(np.arange(99), np.array([50, 1]), np.array([3, 2]))
    array([50, 51, 52,  1,  2])
    """
    if np.count_nonzero(lengths) < len(lengths):
        starts, lengths = starts.compress(lengths), lengths.compress(lengths)
    if not len(lengths):
        return np.empty(0, values.dtype)
    ends, total = starts + lengths, int(np.add.reduce(lengths))
    # A run that starts where the last one ends, as in a row of `chunk`, is copied along with it.
    is_break = np.empty(len(lengths) + 1, bool)
    is_break[0] = is_break[-1] = True
    np.not_equal(starts[1:], ends[:-1], out=is_break[1:-1])
    firsts, stops = starts[is_break[:-1]], ends[is_break[1:]]
    if total >= _LONG * len(firsts):
        _touch(values, firsts, stops)
        return _from_slices(values, firsts.tolist(), stops.tolist())
    if total > _FEW:
        shortest = smallest(lengths)
        if shortest >= _NARROWEST and 4 * shortest * len(lengths) >= total:
            width = min(shortest, _WIDEST_BYTES // values.itemsize)
            return _from_blocks(values, starts, lengths, width)
        _touch(values, firsts, stops)
    return values.take(ranges(starts, lengths))


def _touch(values: NDArray[Any], starts: Ints, ends: Ints) -> None:
    """Read an item from every page of some runs, so that the copy that follows finds them there.

    The processor fetches these side by side. And if a page has to come from a disk, `take` lets
    other threads run meanwhile, which joining slices does not.
    """
    lasts, page = ends - 1, _PAGE_BYTES // values.itemsize
    values.take(lasts)
    spans = lasts - starts
    if spans.item(spans.argmax()) >= page:
        counts = spans // page + 1
        starts = starts.repeat(counts) + page * ranges(np.zeros_like(counts), counts)
    values.take(starts)


def _from_slices(values: NDArray[Any], starts: list[int], ends: list[int]) -> NDArray[Any]:
    """Slices of a `memoryview` are cheaper than those of an array, and one call joins them all."""
    view = values.data
    slices = [view[start:end] for start, end in zip(starts, ends, strict=True)]
    return np.frombuffer(bytearray().join(slices), values.dtype)


def _from_blocks(values: NDArray[Any], starts: Ints, lengths: Ints, width: int) -> NDArray[Any]:
    """Copy runs of at least `width` items in blocks of that width.

    A run's last block is moved back to end with the run, and so copies some items a second time.
    """
    places, counts = offsets_of(lengths), ceil_div(lengths, width)
    blocks = (starts - offsets_of(counts)[:-1] * width).repeat(counts)
    blocks += np.arange(0, len(blocks) * width, width)
    np.minimum(blocks, (starts + lengths - width).repeat(counts), out=blocks)
    out = np.empty(places[-1], values.dtype)
    shifts = (places[:-1] - starts).repeat(counts)
    windows(out, width)[blocks + shifts] = windows(values, width)[blocks]
    return out

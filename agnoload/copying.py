"""Copies many runs of a vector at once, which is most of the work of filling a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.ragged import Ints, ceil_div, offsets_of, ranges

_LONG = 96  # From this mean length on, a slice for each run is faster than an index for each item.
_FEW = 4096  # So few items are copied in less time than it takes to lay out blocks.
_NARROWEST, _WIDEST_BYTES = 4, 512  # Blocks outside these limits gain nothing.


def windows(values: NDArray[Any], width: int) -> NDArray[Any]:
    """A view in which item i is `values[i : i + width]`, so that NumPy copies it by one memcpy.

    NumPy copies byte strings as they are, zeros included, and faster than void items.
    """
    size = values.itemsize
    return np.ndarray(len(values) - width + 1, f"S{width * size}", values, 0, (size,))


def joined_runs(values: NDArray[Any], starts: Ints, lengths: Ints) -> NDArray[Any]:
    """Each `values[start : start + length]`, end to end in a new array.

    `values` is a contiguous vector of numbers, and the caller checks that the runs lie within it.
    Nothing outside the runs is read.

    >>> joined_runs(np.arange(99), np.array([50, 1]), np.array([3, 2]))
    array([50, 51, 52,  1,  2])
    """
    if not len(lengths):
        return np.empty(0, values.dtype)
    ends, total = starts + lengths, int(np.add.reduce(lengths))
    # A run that starts where the last one ends, as in a row of `chunk`, is copied along with it.
    breaks = (starts[1:] != ends[:-1]).nonzero()[0]
    if total > _LONG * len(breaks):
        firsts = [starts.item(0), *starts[1:].take(breaks).tolist()]
        return _from_slices(values, firsts, [*ends.take(breaks).tolist(), ends.item(-1)])
    if total > _FEW:
        shortest = int(lengths.min())
        if shortest >= _NARROWEST and 4 * shortest * len(lengths) >= total:
            width = min(shortest, _WIDEST_BYTES // values.itemsize)
            return _from_blocks(values, starts, lengths, width)
        # Touching both ends of every run first lets the processor fetch them side by side.
        values.take(starts.compress(lengths))
        values.take((ends - 1).compress(lengths))
    return values.take(ranges(starts, lengths))


def _from_slices(values: NDArray[Any], starts: list[int], ends: list[int]) -> NDArray[Any]:
    """A slice of a `memoryview` costs a third of one of an array, and one call joins them all."""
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

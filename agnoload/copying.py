"""Copies many runs of a vector at once, which is most of the work of filling a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.ragged import Ints, all_below, ceil_div, offsets_of, ranges, smallest

_LONG = 96  # From this mean length on, a slice for each run is faster than an index for each item.
_FEW = 4096  # So few items are copied in less time than it takes to lay out blocks.
_NARROWEST, _WIDEST_BYTES = 4, 512  # Blocks outside these limits gain nothing.
_PAGE_BYTES = 4096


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
    starts, lengths = np.asarray(starts, np.int64), np.asarray(lengths, np.int64)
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
    if not all_below(lasts - starts, page):
        counts = ceil_div(ends - starts, page)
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

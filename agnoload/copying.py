"""Copies many runs of a vector at once, which is most of the work of filling a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.ragged import Ints, ceil_div, offsets_of, ranges

_WIDEST_BYTES = 512  # Wider blocks are no faster, and leave more runs that are too short for them.
_NARROWEST = 4
_FEW = 4096  # So few items are copied in less time than it takes to lay out blocks.


def windows(values: NDArray[Any], width: int) -> NDArray[Any]:
    """A view in which item i is `values[i : i + width]`, so that NumPy copies it by one memcpy.

    NumPy copies byte strings as they are, zeros included, and faster than void items.
    """
    size = values.itemsize
    return np.ndarray(len(values) - width + 1, f"S{width * size}", values, 0, (size,))


def copy_runs(
    out: NDArray[Any], places: Ints, values: NDArray[Any], starts: Ints, lengths: Ints
) -> None:
    """Copy each `values[start : start + length]` to its place in `out`, a vector of that dtype.

    Runs are copied in blocks of one width. A run's last block is moved back to end with the run,
    so nothing outside the runs is touched. Runs shorter than a block are copied item by item.

    >>> out = np.zeros(12, int)
    >>> copy_runs(out, np.array([0, 10]), np.arange(99), np.array([50, 1]), np.array([9, 2]))
    >>> out
    array([50, 51, 52, 53, 54, 55, 56, 57, 58,  0,  1,  2])
    """
    if not len(lengths):
        return
    # Runs of about one length, as in a bucket, all get blocks.
    shortest, mean = int(lengths.min()), int(lengths.sum()) // len(lengths)
    width = min(shortest if 4 * shortest >= mean else mean // 3, _WIDEST_BYTES // values.itemsize)
    if width < _NARROWEST:
        out[ranges(places, lengths)] = values.take(ranges(starts, lengths))
        return
    counts, shifts = ceil_div(lengths, width), places - starts
    if shortest < width:
        short = np.flatnonzero(lengths < width)
        items = ranges(starts[short], lengths[short])
        out[items + shifts[short].repeat(lengths[short])] = values.take(items)
        counts[short] = 0
    ends = counts.cumsum()
    blocks = (starts - (ends - counts) * width).repeat(counts)
    blocks += np.arange(0, len(blocks) * width, width)
    np.minimum(blocks, (starts + lengths - width).repeat(counts), out=blocks)
    windows(out, width)[blocks + shifts.repeat(counts)] = windows(values, width)[blocks]


def joined_runs(values: NDArray[Any], starts: Ints, lengths: Ints) -> NDArray[Any]:
    """Each `values[start : start + length]` of a vector, end to end in a new array."""
    offsets = offsets_of(lengths)
    if offsets[-1] <= _FEW:
        return values.take(ranges(starts, lengths))
    out = np.empty(offsets[-1], values.dtype)
    copy_runs(out, offsets[:-1], values, starts, lengths)
    return out

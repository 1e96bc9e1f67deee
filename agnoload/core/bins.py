"""Finds the bin that each of many numbers falls in, such as the shard that holds an example."""

from functools import cached_property

import numpy as np

from agnoload.core.ragged import Ints

_MANY = 256  # For fewer numbers, NumPy's own search is quicker.
_CELLS_A_BIN, _MOST_CELLS = 8, 1 << 16


class Bins:
    """Bin k holds the numbers from `edges[k]` up to `edges[k + 1]`. The first edge is 0.

    For many numbers this is faster than `searchsorted`. The range is cut into equal cells, and a
    table gives each cell's first bin. A short binary search from there runs on all numbers at once.

    >>> Bins(np.array([0, 3, 3, 9])).of(np.array([8, 0, 3]))
    array([2, 0, 2])
    """

    def __init__(self, edges: Ints) -> None:
        self._edges, self._searched = edges, 0
        self._cells = min(_CELLS_A_BIN * len(edges), _MOST_CELLS)

    def of(self, numbers: Ints) -> Ints:
        """The bin of each number. The caller checks that all are from 0 to below the last edge."""
        self._searched += numbers.size
        # The table is built only after as many look-ups as it has cells, so a first step is quick.
        is_saved = not isinstance(self._edges, np.ndarray)  # A table would read all of a file.
        if numbers.size < _MANY or self._searched < self._cells or is_saved:
            return self._edges.searchsorted(numbers, "right") - 1
        shift, firsts, strides = self._table
        bins: Ints = firsts.take(numbers >> shift)
        for stride in strides:
            bins += (self._edges[stride:].take(bins, mode="clip") <= numbers) * stride
        return bins

    @cached_property
    def _table(self) -> tuple[int, Ints, list[int]]:
        """A `shift` for cells of `1 << shift` numbers, their first bins, and the search's steps."""
        total = int(self._edges[-1])
        shift = (total // self._cells).bit_length()
        starts = np.arange(0, total, 1 << shift)
        ends = np.minimum(starts + (1 << shift), total)
        firsts = self._edges.searchsorted(starts, "right") - 1
        widest = int((self._edges.searchsorted(ends) - 1 - firsts).max())
        return shift, firsts, [1 << bit for bit in reversed(range(widest.bit_length()))]

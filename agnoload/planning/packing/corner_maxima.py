"""A running maximum along every axis of a table, which a packer needs anew thousands of times."""

import math

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints

_Table = NDArray[np.unsignedinteger]


class CornerMaxima:
    """For each place of a grid, the highest number at a place that is beyond it on no axis.

    `np.maximum.accumulate` would give this, but it goes element by element. Comparing whole blocks
    is several times faster where they are long, as they are along the leading axes. So the grid is
    transposed once those are done, which brings the other axes to the front.

    Attributes:
        maxima: a 0 that stands for no place, and then the result for each place.
        read_strides: how far apart neighbours along each axis lie in `maxima`.

    >>> table = CornerMaxima([2, 3], most=2)
    >>> table.number(np.array([3, 2]))
    >>> table.read_strides, table.maxima[1:].reshape(3, 2).T.tolist()
    ([1, 2], [[0, 0, 2], [1, 1, 2]])
    """

    def __init__(self, shape: list[int], most: int) -> None:
        """`most` is the largest number of places that will be numbered."""
        half = (len(shape) + 1) // 2
        front, back = shape[:half], shape[half:]
        size = math.prod(shape)
        self._numbers = np.arange(1, min(most, size) + 1, dtype=np.min_scalar_type(min(most, size)))
        self.maxima = np.zeros(size + 1, self._numbers.dtype)
        self._grid = np.zeros((math.prod(front), math.prod(back)), self._numbers.dtype)
        self._turned = self.maxima[1:].reshape(self._grid.T.shape)
        self._before, self._after = _shifts(self._grid, front), _shifts(self._turned, back)
        strides = [math.prod((back + front)[axis + 1 :]) for axis in range(len(shape))]
        self.read_strides = strides[len(back) :] + strides[: len(back)]

    def number(self, places: Ints) -> None:
        """Number these places of the flat grid from 1, let all others be 0, and find the maxima."""
        self._grid.fill(0)
        self._grid.ravel()[places] = self._numbers[: len(places)]
        for later, earlier in self._before:
            np.maximum(later, earlier, out=later)
        self._turned[:] = self._grid.T
        for later, earlier in self._after:
            np.maximum(later, earlier, out=later)


def _shifts(table: _Table, sides: list[int]) -> list[tuple[_Table, _Table]]:
    """Pairs of views that lie 1, 2, 4, ... apart along each leading axis, which have these sides.

    Raising the first of each pair to the second, in this order, leaves the running maximum.
    """
    pairs = []
    for axis, side in enumerate(sides):
        blocks = table.reshape(math.prod(sides[:axis]), side, -1)
        for power in range((side - 1).bit_length()):
            pairs.append((blocks[:, 1 << power :], blocks[:, : -(1 << power)]))
    return pairs

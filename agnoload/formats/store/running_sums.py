"""Where each example starts, from the lengths alone, for a store in many files or in a bucket."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, offsets_of

_STRIDE = 32


class RunningSums:
    """The sum of the lengths before any example. It keeps every 32nd sum, and adds up the rest.

    >>> RunningSums(np.full(100, 3, np.uint8)).before(np.array([0, 33, 100]))
    array([  0,  99, 300])
    """

    def __init__(self, lengths: NDArray[Any]) -> None:
        self._lengths = lengths
        groups = lengths[: len(lengths) // _STRIDE * _STRIDE].reshape(-1, _STRIDE)
        self._kept = offsets_of(groups.sum(axis=1, dtype=np.int64))

    def before(self, indices: Ints) -> Ints:
        groups = indices // _STRIDE
        nearby = groups[:, None] * _STRIDE + np.arange(_STRIDE)
        earlier = self._lengths.take(nearby, mode="clip") * (nearby < indices[:, None])
        sums: Ints = self._kept[groups] + earlier.sum(axis=1, dtype=np.int64)
        return sums

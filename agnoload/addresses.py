"""Reading memory by address, which lets one NumPy call gather from any number of arrays.

Only `agnoload.extents` should use this: an address outside a live array ends the process.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, joined_runs, windows

_NO_BYTES = np.zeros(0, np.uint8)  # On a 32-bit system this stands in, so `holds` is always False.


class _Unprinted(np.ndarray[Any, Any]):
    """A debugger or a traceback may show any array, and that would read its first items."""

    def __repr__(self) -> str:
        return "<all memory>"

    __str__ = __repr__


class Memory:
    """All the memory of the process, of which only the parts behind live arrays may be read.

    A *place* is the number of one of its bytes.
    """

    # Processes use addresses below 2**48. With this size, NumPy allows windows of 4,096 bytes.
    _FIRST, _SIZE = 4096, 2**50

    def __init__(self) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (self._SIZE,),
            "data": (self._FIRST, True),
        }
        self._bytes = np.asarray(self).view(_Unprinted) if sys.maxsize > self._SIZE else _NO_BYTES

    def holds(self, array: NDArray[Any]) -> bool:
        return 0 <= self.place_of(array) < len(self._bytes) - array.nbytes

    def place_of(self, array: NDArray[Any]) -> int:
        return array.ctypes.data - self._FIRST

    def rows_at(self, places: Ints, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """`count` items from each of these bytes on, end to end. They need not be aligned."""
        # Touching the first bytes in one tight loop lets the processor fetch them side by side.
        self._bytes.take(places)
        return windows(self._bytes, count * dtype.itemsize)[places].view(dtype)

    def numbers_at(self, places: Ints, dtype: np.dtype[Any], count: int, unit: int) -> Ints:
        """[count, places]: the integers from each of these bytes on, divided by `unit`."""
        found = self.rows_at(places, count, dtype)
        numbers: Ints = found.reshape(-1, count).T.astype(np.int64, order="C")
        return numbers // unit if unit > 1 else numbers

    def runs_at(self, places: Ints, counts: Ints, dtype: np.dtype[Any]) -> NDArray[Any]:
        """`counts[i]` items from the byte `places[i]` on, for each i, end to end."""
        return np.asarray(joined_runs(self._bytes.view(dtype), places // dtype.itemsize, counts))


MEMORY = Memory()

"""Memory maps that hold no file descriptor, and read-ahead hints for them.

Before Python 3.13, `mmap.mmap` and so `np.memmap` keep a descriptor for as long as any view
lives: one example kept from each of 5,000 shards would exhaust the process's. The system needs
none once the map is made, so it is called directly.
"""

import ctypes
import mmap
import os
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints

# A disk reads through a gap this small in about the time that one more request would take.
_JOIN_GAP_BYTES = 32 * 1024

_libc = None
if os.name == "posix" and ctypes.sizeof(ctypes.c_void_p) == 8:
    _libc = ctypes.CDLL(None, use_errno=True)
    _span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.mmap.argtypes = [*_span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.munmap.argtypes = _span
    _libc.madvise.argtypes = [*_span, ctypes.c_int]


class _Map:
    """The base of every view of one map, which is therefore unmapped after the last of them."""

    def __init__(self, libc: ctypes.CDLL, address: int, size: int) -> None:
        self._libc, self._address, self._size = libc, address, size
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }

    def __del__(self) -> None:
        self._libc.munmap(self._address, self._size)


def map_file(file: FileIO, size: int) -> NDArray[np.uint8]:
    """The first `size` bytes of a file, read-only. The file may be closed afterwards."""
    if size == 0:
        return np.frombuffer(b"", np.uint8)
    if _libc is None:
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map into memory: {os.strerror(code)}", str(file.name))
    return np.asarray(_Map(_libc, address, size))


def page_ranges(begins: Ints, ends: Ints, page: int = mmap.PAGESIZE) -> tuple[Ints, Ints]:
    """Cover byte ranges with few, in order, each starting on a page.

    >>> page_ranges(np.array([900_000, 5000, 100]), np.array([900_010, 6000, 200]), page=4096)
    (array([     0, 897024]), array([  6000, 900010]))
    """
    order = np.argsort(begins)
    begins, ends = begins[order] // page * page, np.maximum.accumulate(ends[order])
    apart = np.flatnonzero(begins[1:] > ends[:-1] + _JOIN_GAP_BYTES)
    return begins[np.append(0, apart + 1)], ends[np.append(apart, -1)]


def read_ahead(values: NDArray[Any], starts: Ints, lengths: Ints | int) -> None:
    """Have the disk fetch each `values[start : start + length]` of a mapped array, without waiting.

    Does nothing where the system takes no such hint.
    """
    if _libc is None or not hasattr(mmap, "MADV_WILLNEED") or not values.flags.c_contiguous:
        return
    ends = np.minimum(np.add(starts, lengths, dtype=np.int64), len(values))
    wanted = ends > starts
    if not wanted.any():
        return
    base, stride = values.ctypes.data, values.nbytes // len(values)
    begins, ends = page_ranges(
        base + starts[wanted].astype(np.int64) * stride, base + ends[wanted] * stride
    )
    for begin, size in zip(begins.tolist(), (ends - begins).tolist(), strict=True):
        _libc.madvise(begin, size, mmap.MADV_WILLNEED)

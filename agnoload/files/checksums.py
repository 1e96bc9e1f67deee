"""A CRC-32 for each block of a file, which is compared when the block is first read.

A block is one page of memory, so checking it reads no more from a disk than using it does.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import IO, NamedTuple

import numpy as np

from agnoload.core.ragged import Array, Ints, ceil_div, has_waited_for_disk, ranges
from agnoload.files.memory_map import read_ahead

BLOCK_BYTES = 4096
SUM = np.dtype("<u4")
SUFFIX = ".crc"
# A process remembers this many blocks, at a byte each. Other files are checked at every read.
_MOST_REMEMBERED = 2**26
_BLOCKS_AT_ONCE = 2**14


class Checksums(NamedTuple):
    """What a file should hold.

    Attributes:
        load: gives the sum of each block. With True, it must not trust a cached copy of them.
        damaged: makes the error, from a phrase that says which bytes are wrong.
    """

    load: Callable[[bool], Array]
    damaged: Callable[[str], Exception]


@cache
def _crc32() -> Callable[[memoryview], int]:
    """ISA-L's is four times as fast as zlib's, and is installed wherever it has wheels."""
    name = "isal.isal_zlib" if find_spec("isal") else "zlib"
    crc32: Callable[[memoryview], int] = import_module(name).crc32
    return crc32


def sums_of(
    data: memoryview, begins: Iterable[int] | None = None, size: int = BLOCK_BYTES
) -> Array:
    """The sums of the blocks that begin at these bytes, or of all.

    >>> sums_of(memoryview(b"123456789")).tolist() == [0xCBF43926]
    True
    """
    # A call for each page keeps the GIL. A longer one would let it go, and might wait 5 ms for it.
    crc32, begins = _crc32(), range(0, len(data), size) if begins is None else begins
    return np.array([crc32(data[at : at + size]) for at in begins], SUM)


class RunningSums:
    """The sums of bytes that come in pieces of any size."""

    def __init__(self) -> None:
        self._sums: list[Array] = []
        self._rest = b""

    def update(self, piece: bytes | memoryview) -> None:
        data = memoryview(piece)
        for at in range(0, len(data), step := _BLOCKS_AT_ONCE * BLOCK_BYTES):
            part = data[at : at + step]
            part = memoryview(self._rest + part) if self._rest else part
            whole = len(part) // BLOCK_BYTES * BLOCK_BYTES
            self._sums.append(sums_of(part[:whole]))
            self._rest = bytes(part[whole:])

    def result(self) -> Array:
        return np.concatenate([*self._sums, sums_of(memoryview(self._rest))], dtype=SUM)


def sums_of_stream(file: IO[bytes], *others: Callable[[bytes], object], read: bytes = b"") -> bytes:
    """The content of the file of sums. `others` get the same pieces, such as for a hash.

    `read` is what has been read of the file already.
    """
    sums = RunningSums()
    sums.update(read)
    while piece := file.read(2**20):
        for update in (sums.update, *others):
            update(piece)
    return sums.result().tobytes()


class Verified:
    """Which blocks of one file this process has found intact. A race only checks one twice."""

    _room = _MOST_REMEMBERED

    def __init__(self, size: int, block: int = BLOCK_BYTES) -> None:
        self.size, self.block, self._shift = size, block, block.bit_length() - 1
        self.count = self.left = ceil_div(size, block)
        self._marks = bytearray()
        if self.count <= Verified._room:
            Verified._room -= self.count
            weakref.finalize(self, _give_back, self.count).atexit = False
            self._marks = bytearray(self.count)
        self._flags = np.frombuffer(self._marks, np.bool_)
        self.is_complete = not size

    def within(self, begin: int, end: int) -> Ints | None:
        """The blocks of one range that are still to be checked, if there are any."""
        first, stop = begin >> self._shift, ceil_div(end, self.block)
        if self.is_complete or end <= begin:
            return None
        if not self._marks:
            return np.arange(first, stop)
        if self._marks.find(0, first, stop) < 0:
            return None
        return first + np.flatnonzero(~self._flags[first:stop])

    def among(self, begins: Ints, sizes: Ints) -> Ints:
        """The blocks of many ranges that are still to be checked, ascending."""
        if np.count_nonzero(sizes) < len(sizes):
            begins, sizes = begins[sizes > 0], sizes[sizes > 0]
        blocks, lasts = begins >> self._shift, (begins + sizes - 1) >> self._shift
        more = lasts - blocks
        if len(long := np.flatnonzero(more > 1)):
            lasts = np.concatenate([lasts, ranges(blocks[long] + 1, more[long] - 1)])
        return self.unchecked(np.concatenate([blocks, lasts]))

    def unchecked(self, blocks: Ints) -> Ints:
        """Those of these blocks that are still to be checked, ascending. It may sort `blocks`."""
        if self._marks:
            blocks = blocks[~self._flags.take(blocks)]
        if len(blocks) < 2:
            return blocks
        blocks.sort()
        is_new = np.ones(len(blocks), bool)
        np.not_equal(blocks[1:], blocks[:-1], out=is_new[1:])
        return blocks[is_new]

    def failing(self, data: Array, sums: Array, blocks: Ints) -> Ints:
        """Check some blocks of a mapped file. Gives those that are damaged."""
        if len(blocks) > _BLOCKS_AT_ONCE:
            parts = np.array_split(blocks, ceil_div(len(blocks), _BLOCKS_AT_ONCE))
            return np.concatenate([self.failing(data, sums, part) for part in parts])
        if len(sums) != self.count:
            return blocks
        begins = blocks << self._shift
        if has_waited_for_disk("checksums"):
            # Ask for just these pages, all at once, and let other threads run while they come.
            read_ahead(data, begins, self.block)
            data.take(begins)
        is_sound = sums_of(data.data, begins.tolist(), self.block) == sums.take(blocks)
        if self._marks:
            self._flags[blocks] = is_sound
            self.left -= int(np.count_nonzero(is_sound))
            self.is_complete = self.left <= 0 and self._marks.find(0) < 0
        return blocks.compress(~is_sound)

    def describe(self, block: int) -> str:
        end = min((block + 1) * self.block, self.size)
        return f"bytes {block * self.block:,} to {end:,} do not match their checksum"


def _give_back(count: int) -> None:
    Verified._room += count

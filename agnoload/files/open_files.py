"""`DataFile`, through which every format reads its bytes, from a disk or from a bucket.

Files are opened on demand, a bounded number at a time, so that a source may have any number.
"""

import builtins
import itertools
import math
import os
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agnoload.core.ragged import Array
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.memory_map import map_file, read_ahead
from agnoload.files.recently_used import OpenFiles
from agnoload.files.remote.reading import COPIES, RemoteFile
from agnoload.files.remote.url import ByteRange, Pending, seekable_file

T = TypeVar("T")

# A map holds no descriptor, but Linux allows a process 65,530 of them by default.
MAPS: OpenFiles[NDArray[np.uint8]] = OpenFiles(40_960, survives_fork=True)
# A reader holds a descriptor, of which macOS allows 256 by default.
READERS: OpenFiles[Any] = OpenFiles(128, survives_fork=False)

_SAMPLE_BYTES = 4096
_HEADER_BYTES = 2**16  # A read up to this size is not worth a whole block of a remote file.
_GAP_BYTES = 2**22
# Reads that are close together share one check, so that a tight loop stays quick. Each check holds
# for a little longer than the one before it, up to a time that is shorter than a training step.
_SOUND_SECONDS, _MOST_SOUND_SECONDS = 2e-5, 5e-3
_keys = itertools.count()


class DataFile:
    """A file as it was when a source opened it. It pickles as its location.

    It is mapped or opened when needed, again after an eviction, and let go with this object.
    `is_index` marks lengths, offsets and plans, which `cache_limit` does not keep off the disk.

    >>> DataFile(__file__).read(4, 8)
    b'DataFile'
    """

    def __init__(self, path: PathLike | Location, *, is_index: bool = False) -> None:
        self.path = locate(path)
        self._remote: RemoteFile | None = None
        self._inode = 0
        self.version: int | str  # The time of the last change, or a remote object's ETag.
        if isinstance(self.path, Path):
            status = self.path.stat()
            self.size, self.version = status.st_size, status.st_mtime_ns
            self._inode = status.st_ino
        else:
            self._remote = RemoteFile(self.path, is_index=is_index)
            self.size, self.version = self._remote.status
        self._enrol()

    def _enrol(self) -> None:
        self._key, self._name = next(_keys), str(self.path)
        self._sound_until, self._sound_for = -math.inf, 0.0
        if self._remote:
            self._remote.key = self._key
        weakref.finalize(self, _forget, self._key).atexit = False

    def __getstate__(self) -> tuple[Any, ...]:
        return self.path, self.size, self.version, self._inode, self._remote

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.path, self.size, self.version, self._inode, remote = state
        self._remote = copy(remote)  # It must not share its key with the original.
        self._enrol()

    @property
    def is_remote(self) -> bool:
        return self._remote is not None

    def read(self, offset: int, size: int) -> builtins.bytes:
        """`size` bytes from `offset` on, or fewer at the end of the file."""
        end = min(offset + size, self.size)
        if end <= offset:
            return b""
        if self._remote and size <= _HEADER_BYTES:
            return self._remote.exactly((offset, end)).tobytes()
        return self.piece(offset, end).tobytes()

    def piece(self, begin: int, end: int) -> memoryview:
        """The bytes of one example, which `will_read` may have announced."""
        if self._remote and begin < end:
            return self._remote.start([(begin, end)])[0]()
        self.check_not_cut()
        return self.bytes().data[begin:end] if begin < end else memoryview(b"")

    def start_reading(self, spans: Sequence[ByteRange]) -> list[Pending]:
        """Start on several pieces at once, none of them empty. Call each result for its bytes."""
        if self._remote:
            return self._remote.start(spans)
        return [partial(self.piece, *span) for span in spans]

    def will_read(self, spans: Sequence[ByteRange]) -> None:
        """Start fetching these pieces, none of them empty, without waiting for them."""
        if self._remote:
            self._remote.hint(spans)
        elif spans:
            begins, ends = np.array(spans).T
            read_ahead(self.bytes(), begins, ends - begins)

    def open(self) -> BinaryIO:
        """The file, seekable and buffered, for a scan or for a library that reads it by itself."""
        if not isinstance(self.path, Path):
            return seekable_file(self.size, lambda *span: self.start_reading([span])[0])
        self._check_unchanged(self.path.stat())
        return self.path.open("rb")

    @contextmanager
    def scan(self) -> Iterator[Callable[[int, int], builtins.bytes]]:
        """A `read(offset, size)` for hopping forwards through a file, from header to header."""
        if self._remote is None:
            data = self.bytes().data
            yield lambda offset, size: builtins.bytes(data[offset : offset + size])
            return
        with self.open() as file:

            def read(offset: int, size: int) -> builtins.bytes:
                gap = offset - file.tell()
                # Reading through a short gap keeps the stream going, and a seek would restart it.
                file.read(gap) if 0 <= gap <= _GAP_BYTES else file.seek(offset)
                return file.read(size)

            yield read

    def bytes(self) -> NDArray[np.uint8]:
        """The whole file, as a read-only view of its memory map. A remote one is fetched first."""
        return MAPS.get(self._key, self._map)

    def pin(self) -> bool:
        """Keep the map for as long as this object lives. False if too many are kept already."""
        return MAPS.pin(self._key, self._map)

    def array(self, dtype: DTypeLike, shape: int | tuple[int, ...], *, offset: int = 0) -> Array:
        """A read-only view of the array that starts `offset` bytes into `bytes()`."""
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        end = offset + count * np.dtype(dtype).itemsize
        if not 0 <= offset <= end <= self.size:
            raise ValueError(
                f"{self.path} has {self.size:,} bytes, but should have at least {end:,}. "
                "It is truncated or corrupt: copy it or write it again."
            )
        return self.bytes()[offset:end].view(dtype).reshape(shape)

    def reader(self, opener: Callable[[Location], T]) -> T:
        """What `opener(path)` returned, in this process. It must close its file when freed."""

        def open_unchanged() -> T:
            if isinstance(self.path, Path):
                self._check_unchanged(self.path.stat())
            return opener(self.path)

        reader: T = READERS.get(self._key, open_unchanged)
        return reader

    def check_fits(self, what: str) -> None:
        """Refuse remote data past their `cache_limit`, for a format that needs them on a disk."""
        if self._remote:
            self._remote.check_fits(what)

    def check_not_cut(self) -> None:
        """Refuse a local file that has shrunk. Reading its map would end the process by SIGBUS."""
        if self._remote is None and (now := time.perf_counter()) > self._sound_until:
            try:
                status = os.stat(self._name)
            except OSError:
                return  # A map outlasts the name of its file.
            if status.st_size < self.size and status.st_ino == self._inode:
                raise ValueError(
                    f"{self.path} was cut from {self.size:,} to {status.st_size:,} bytes while "
                    "it was being read. Copy it or write it again, and resume the run."
                )
            self._sound_for = min(self._sound_for + _SOUND_SECONDS, _MOST_SOUND_SECONDS)
            self._sound_until = now + self._sound_for

    def _map(self) -> NDArray[np.uint8]:
        if self._remote:
            return self._remote.whole()
        with open(self._name, "rb", buffering=0) as file:
            self._check_unchanged(os.fstat(file.fileno()))
            return map_file(file, self.size)

    def _check_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
            raise ValueError(
                f"{self.path} has changed since it was opened, so its lengths may no longer hold. "
                "Open the source again, and plan again."
            )


def checksum_of_ends(path: Location, size: int) -> int:
    """A checksum of the first and the last bytes of a file, which is the same for any copy."""
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        file.seek(max(0, size - _SAMPLE_BYTES))
        return zlib.crc32(head + file.read(_SAMPLE_BYTES))


def _forget(key: int) -> None:
    MAPS.forget(key)
    READERS.forget(key)
    COPIES.forget(key)

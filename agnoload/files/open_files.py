"""`DataFile`, through which every format reads its bytes, from a disk or cloud storage.

Files are opened on demand, a bounded number at a time, so that a source may have any number.
"""

import builtins
import itertools
import math
import os
import time
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agnoload.core.ragged import Array, Ints
from agnoload.files.checksums import BLOCK_BYTES, SUM, Checksums, Verified
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.memory_map import map_file, read_ahead
from agnoload.files.remote.copies import Copy, open_copy
from agnoload.files.remote.hints import HINTS
from agnoload.files.remote.url import ByteRange, Pending, RemoteObject, seekable_file

T = TypeVar("T")

_SAMPLE_BYTES = 4096
_HEADER_BYTES = 2**16  # A read up to this size is not worth a whole block of a remote file.
_GAP_BYTES = 2**22
# Once looking at a file's status has used up its credit, it gets this share of the time, so that a
# tight loop stays quick. No look holds for as long as a training step.
_CREDIT_SECONDS, _LOOKING_SHARE, _MOST_SOUND_SECONDS = 0.25, 0.01, 5e-3
# Looking up which blocks are left takes as long as checking this many. Once that has taken as long
# as the rest of a small file would, the rest is checked too, and later reads cost nothing extra.
_BLOCKS_A_LOOK, _MOST_AT_ONCE = 64, 2048
_keys = itertools.count()


class OpenFiles(Generic[T]):
    """Keeps the `limit` most recently used of something that is costly to open.

    Eviction only drops a reference, so a thread that is still using the value is not disturbed.
    A pinned value is never evicted, and counts towards the limit until it is forgotten. There is
    no lock: each step is one atomic operation on a dict, and a race at worst opens a file twice.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: OrderedDict[int, T] = OrderedDict()
        self._pinned: dict[int, T] = {}
        self._abandoned: list[T] = []

    def get(self, key: int, opener: Callable[[], T]) -> T:
        if key in self._pinned:
            return self._pinned[key]
        try:
            self._open.move_to_end(key)
            return self._open[key]
        except KeyError:
            pass
        value = self._open.setdefault(key, opener())
        with suppress(KeyError):
            while len(self._open) + len(self._pinned) > self.limit:
                self._open.popitem(last=False)
        return value

    def pin(self, key: int, opener: Callable[[], T]) -> bool:
        """Keep a value open, unless that would leave too little room for all the others."""
        if len(self._pinned) + 1 < self.limit - self.limit // 64:
            self._pinned.setdefault(key, self.get(key, opener))
            self._open.pop(key, None)
        return key in self._pinned

    def forget(self, key: int) -> None:
        self._pinned.pop(key, None)
        self._open.pop(key, None)

    def abandon(self) -> None:
        """Neither use nor free what is open. After a fork, a destructor could wait for a thread."""
        self._abandoned += self._open.values()
        self._open.clear()


# A map holds no descriptor, but Linux allows a process 65,530 of them by default.
MAPS: OpenFiles[NDArray[np.uint8]] = OpenFiles(40_960)
# Each has two maps. None stands for a remote object that the cache has no room for.
COPIES: OpenFiles[Copy | None] = OpenFiles(8192)
# A reader holds a descriptor, of which macOS allows 256 by default.
READERS: OpenFiles[Any] = OpenFiles(128)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=READERS.abandon)


class DataFile:
    """A file as it was when a source opened it. It pickles as its location.

    It is mapped or opened when needed, again after an eviction, and let go with this object.
    A remote file is read from a local copy if its source's data fit, and else by range.
    `is_index` marks lengths, offsets and plans, which `cache_limit` does not keep off the disk.
    Once a format sets `checksums`, bytes from the disk are verified at their first read, and a bad
    block of a local copy is fetched again. `bytes()` and `array()` leave the caller to `verify`.

    >>> DataFile(__file__).read(4, 8)
    b'DataFile'
    """

    def __init__(self, path: PathLike | Location, *, is_index: bool = False) -> None:
        self.path, self._is_index = locate(path), is_index
        self.checksums: Checksums | None = None
        self.original: DataFile | None = None  # The file of which this is a converted copy.
        self._remote: RemoteObject | None = None
        self.version: int | str  # The time of the last change, or a remote object's ETag.
        if isinstance(self.path, Path):
            status = self.path.stat()
            self.size, self.version, self._inode = status.st_size, status.st_mtime_ns, status.st_ino
        else:
            self._remote = RemoteObject(self.path, self.path.stat())
            self.size, self.version = self._remote.status
            if not is_index:
                self.path.access.count(str(self.path), self.size)
        self.is_remote, self._name = self._remote is not None, str(self.path)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_verified": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Each object has a key of its own, and starts its checks afresh."""
        vars(self).update(state)
        self._key, self._sound_until = next(_keys), -math.inf
        self._verified: Verified | None = None
        self._allowed = 0
        self._mapped: tuple[int, int, int] | None = None  # The inode, its ctime, and `_ends`.
        weakref.finalize(self, _forget, self._key).atexit = False

    def read(self, offset: int, size: int) -> builtins.bytes:
        """`size` bytes from `offset` on, or fewer at the end of the file."""
        end = min(offset + size, self.size)
        if self._remote and offset < end and size <= _HEADER_BYTES:
            return self._remote.read((offset, end)).tobytes()
        return self.piece(offset, end).tobytes()

    def piece(self, begin: int, end: int) -> memoryview:
        """The bytes of one example, which `will_read` may have announced."""
        if end <= begin:
            return memoryview(b"")
        return self.start_reading([(begin, end)])[0]()

    def start_reading(self, spans: Sequence[ByteRange]) -> list[Pending]:
        """Start on several pieces at once, none of them empty. Call each result for its bytes."""
        if not self._remote:
            self.check_unchanged()
            return [partial(self._mapped_piece, *span) for span in spans]
        if not (copy := self._copy()):
            return HINTS.get().start(self._remote, spans)
        pieces = copy.start(spans)
        if self.is_verified:
            return pieces
        return [
            partial(self._copied_piece, copy, *each) for each in zip(pieces, spans, strict=True)
        ]

    def _mapped_piece(self, begin: int, end: int) -> memoryview:
        self.verify_range(begin, min(end, self.size))
        return self.bytes().data[begin:end]

    def _copied_piece(self, copy: Copy, pending: Pending, span: ByteRange) -> memoryview:
        piece = pending()
        if not copy.has_failed and (blocks := self._progress().within(*span)) is not None:
            try:
                self._compare(copy.bytes, blocks)
            except ValueError:
                if not copy.has_failed:  # Else it could not be fixed, and is no longer used.
                    raise
        return pending() if copy.has_failed else piece

    def will_read(self, spans: Sequence[ByteRange]) -> None:
        """Start fetching these pieces, none of them empty, without waiting for them."""
        if copy := self._copy():
            copy.fetch(spans)
        elif self._remote:
            HINTS.get().add(self._remote, spans)
        elif spans:
            begins, ends = np.array(spans).T
            read_ahead(self.bytes(), begins, ends - begins)

    def open(self) -> BinaryIO:
        """The file, seekable and buffered, for a scan or for a library that reads it by itself."""
        if self._remote:
            return seekable_file(self.size, self.start_reading)
        self.verify_range(0, self.size)
        return self.same_path().open("rb")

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
        self.check_unchanged()
        reader: T = READERS.get(self._key, lambda: opener(self.same_path()))
        return reader

    def check_fits(self, what: str) -> None:
        """Refuse remote data past their `cache_limit`, for a format that needs them on a disk."""
        if self._remote and not self._is_index and not (access := self._remote.url.access).data_fit:
            raise ValueError(
                f"{self.path}: {what} cannot be read by range, so the data need room on the local "
                f"disk. They take {access.data_bytes:,} bytes or more, and cache_limit is "
                f"{access.cache_limit:,}. Raise cache_limit, or copy the data into a store, "
                "which is read by range. write_store(path, (example for url in urls for example "
                "in open_source(url))) needs room for one file at a time. For text, use "
                "`agnoload prepare`."
            )

    def check_unchanged(self) -> None:
        """Refuse a local file that was written to. If it is cut, its map would end the process."""
        if self.original:
            self.original.check_unchanged()
        if self._remote is None and (now := time.perf_counter()) > self._sound_until:
            try:
                status = os.stat(self._name)
            except OSError:
                return  # A map outlasts the name of its file.
            inode, touched, ends = self._mapped or (self._inode, status.st_ctime_ns, 0)
            if status.st_ino == inode:
                if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
                    raise self._changed(status.st_size)
                # A writer can put the mtime back. The ctime also moves with chmod or a new link.
                if status.st_ctime_ns != touched:
                    if checksum_of_ends(self.path, self.size) != ends:
                        raise self._changed(status.st_size)
                    self._mapped = inode, status.st_ctime_ns, ends
            pause = min((time.perf_counter() - now) / _LOOKING_SHARE, _MOST_SOUND_SECONDS)
            self._sound_until = max(self._sound_until, now - _CREDIT_SECONDS) + pause

    def _changed(self, size: int) -> ValueError:
        what = "has changed since it was opened"
        if size < self.size:
            what = f"was cut from {self.size:,} to {size:,} bytes while it was being read"
        return ValueError(
            f"{self.path} {what}. Put it back as it was, or delete it if it is in agnoload's "
            "cache, and resume the run. Or open the source again and plan again. To replace a file "
            "that is in use, rename a new one over it."
        )

    @property
    def is_verified(self) -> bool:
        """Whether nothing is left to compare with checksums."""
        return self.checksums is None or self._progress().is_complete

    def _progress(self) -> Verified:
        if self._verified is None:
            self._verified = Verified(self.size)
        return self._verified

    def verify(self, begins: Ints, sizes: Ints) -> None:
        """Refuse these ranges of `bytes()` if they do not match their checksums."""
        if self.is_verified:
            return
        self._allowed = min(self._allowed + _BLOCKS_A_LOOK, _MOST_AT_ONCE)
        if (progress := self._progress()).left <= self._allowed:
            self.verify_range(0, self.size)
        elif len(blocks := progress.among(begins, sizes)):
            self.check_unchanged()
            self._compare(self.bytes(), blocks)

    def verify_range(self, begin: int, end: int) -> None:
        if self.checksums and (blocks := self._progress().within(begin, end)) is not None:
            self.check_unchanged()
            self._compare(self.bytes(), blocks)
            self._progress().is_complete |= end - begin == self.size

    def _compare(self, data: Array, blocks: Ints) -> None:
        assert self.checksums
        progress, (load, damaged) = self._progress(), self.checksums
        bad = progress.failing(data, load(False), blocks)
        if len(bad) and (copy := self._copy()):  # They or their sums may have been hurt in transit.
            copy.fetch_again(bad * BLOCK_BYTES)
            bad = progress.failing(data, load(True), bad)
        if len(bad):
            raise damaged(progress.describe(bad.item(0)))

    def fetch_again(self, places: Ints | None = None) -> None:
        """Replace the blocks with these bytes in the local copy of a remote file, or all."""
        if copy := self._copy():
            copy.fetch_again(np.arange(0, self.size, BLOCK_BYTES) if places is None else places)

    def as_sums(self, again: bool) -> Array:
        """`Checksums.load`, for a file that holds the sums of another."""
        self.check_unchanged()
        if again:
            self.fetch_again()
        return self.array(SUM, self.size // SUM.itemsize)

    @property
    def has_copy(self) -> bool:
        return self._copy() is not None

    def start_fetching(self, spans: Sequence[ByteRange]) -> list[Pending]:
        """`start_reading` of just these bytes of a remote file, past any local copy."""
        assert self._remote
        return self._remote.start(spans)

    def _copy(self) -> Copy | None:
        """The local copy of a remote file, if it is to have one and the disk allows that."""
        remote, is_limited = self._remote, not self._is_index
        if not remote or not self.size or (is_limited and not remote.url.access.data_fit):
            return None
        copy = COPIES.get(self._key, lambda: open_copy(remote, is_limited=is_limited))
        return None if copy and copy.has_failed else copy

    def _map(self) -> NDArray[np.uint8]:
        if not self._remote:
            with open(self._name, "rb", buffering=0) as file:
                self.same_path(file.fileno())
                status = os.fstat(file.fileno())
                self._mapped = status.st_ino, status.st_ctime_ns, _ends(file, self.size)
                return map_file(file, self.size)
        self.check_fits("The format of this file")
        if (copy := self._copy()) and copy.holds((0, self.size)):
            return copy.bytes
        if self._is_index or not self.size:
            return np.frombuffer(self.open().read(), np.uint8)
        raise ValueError(
            f"{self.path} cannot be read by range, and the cache in "
            f"{self._remote.url.access.cache_folder} has no room for its {self.size:,} bytes "
            "beside the data that are in use. Raise cache_limit, choose another cache_dir, or "
            "copy the data into a store with write_store."
        )

    def same_path(self, descriptor: int | None = None) -> Location:
        """The path, unless it names another file by now. Each request checks a remote one."""
        if not self._remote:
            status = os.stat(descriptor or self._name)
            if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
                raise ValueError(
                    f"{self.path} has changed since it was opened, so its lengths may no longer "
                    "hold. Open the source again, and plan again."
                )
        return self.path


def checksum_of_ends(path: Location, size: int) -> int:
    """A checksum of the first and the last bytes of a file, which is the same for any copy."""
    with path.open("rb") as file:
        return _ends(file, size)


def _ends(file: IO[bytes], size: int) -> int:
    head = file.read(_SAMPLE_BYTES)
    file.seek(max(0, size - _SAMPLE_BYTES))
    return zlib.crc32(head + file.read(_SAMPLE_BYTES))


def _forget(key: int) -> None:
    for kept in (MAPS, COPIES, READERS):
        kept.forget(key)

"""A local copy of a remote object, filled in large blocks by whichever process needs them first."""

import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from io import FileIO
from pathlib import Path

from agnoload.core.ragged import ceil_div
from agnoload.files.locks import locked
from agnoload.files.memory_map import map_file
from agnoload.files.remote.background import Background, PerProcess
from agnoload.files.remote.copies import DATA, FETCHED
from agnoload.files.remote.failures import RemoteError
from agnoload.files.remote.ranges import Span
from agnoload.files.remote.url import Status, Url

BLOCK_BYTES = 8 * 2**20
_LOCKS = 64  # The most blocks of one object that the processes of a host fetch at once.


class DiskError(Exception):
    """The copy could not be written, so the object has to be read in some other way."""


class Copy:
    """`bytes` maps the whole copy. Only the blocks that `fetch` has finished hold data."""

    def __init__(self, url: Url, status: Status, folder: Path, data: FileIO) -> None:
        self._url, self._status, self._folder = url, status, folder
        with data:  # The map keeps the lock that says that the copy is in use.
            self._inode = os.fstat(data.fileno()).st_ino
            self.bytes = map_file(data, status.st_size)
        self._count = ceil_div(status.st_size, BLOCK_BYTES)
        marks = (folder / FETCHED).read_bytes()[: self._count]
        self._missing = set(range(self._count)) - {n for n, mark in enumerate(marks) if mark}

    def missing(self, spans: Iterable[Span]) -> list[int]:
        """The blocks that these spans touch and that are not known to be there, as first needed."""
        if not self._missing:
            return []
        touched = (range(a // BLOCK_BYTES, ceil_div(b, BLOCK_BYTES)) for a, b in spans)
        return list(dict.fromkeys(n for run in touched for n in run if n in self._missing))

    def fetch(self, blocks: Sequence[int]) -> list[Future[None]]:
        """Start to fill these blocks, unless this process is at it already."""
        if not blocks:
            return []
        return [_DOWNLOADS.get().start(self, block) for block in blocks]

    def fill(self, block: int) -> None:
        """Fetch one block, or wait for the process that is fetching it."""
        begin = block * BLOCK_BYTES
        span = begin, min(begin + BLOCK_BYTES, self._status.st_size)
        lock = self._folder / f"{block % _LOCKS}.lock"
        try:
            lock.touch()
            with (
                locked(lock, wait=True),
                open(self._folder / DATA, "r+b") as data,
                open(self._folder / FETCHED, "r+b", buffering=0) as marks,
            ):
                if os.fstat(data.fileno()).st_ino != self._inode:
                    raise DiskError("it was removed")
                marks.seek(block)
                if marks.read(1) != b"\1":
                    data.seek(begin)
                    data.write(self._url.received(*self._url.start_gets(self._status, [span])))
                    data.flush()
                    os.fsync(data.fileno())  # After a crash, no mark stands for lost data.
                    marks.seek(block)
                    marks.write(b"\1")
        except RemoteError:
            raise
        except OSError as error:
            raise DiskError(error.strerror) from error
        self._missing.discard(block)


class _Downloads:
    def __init__(self) -> None:
        self._threads = Background(8)
        self._running: dict[tuple[Copy, int], Future[None]] = {}
        self._lock = threading.Lock()

    def start(self, copy: Copy, block: int) -> Future[None]:
        with self._lock:
            if (copy, block) not in self._running:
                self._running[copy, block] = self._threads.submit(partial(self._run, copy, block))
            return self._running[copy, block]

    def _run(self, copy: Copy, block: int) -> None:
        try:
            copy.fill(block)
        finally:
            with self._lock:
                del self._running[copy, block]


_DOWNLOADS = PerProcess(_Downloads)

"""Local copies of remote objects, and the folder that keeps them within a limit.

Each copy is a folder `_remote/HASH-SIZE`, with the object's bytes in `data`, one byte a block in
`fetched`, and its address in `url`. A copy counts at its full size from the start. A process that
uses one holds a shared lock on `data`, and only copies that no process uses are ever removed.
A converted copy, whose size is not known beforehand, has 0 in its name and counts as it is.

Listing thousands of copies for each new one would take minutes. So `_remote/total` holds a number
of bytes that they do not exceed, and they are only listed when that passes the limit.
"""

import errno
import hashlib
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path

from agnoload.core.ragged import ceil_div
from agnoload.files.access import Access
from agnoload.files.locks import locked
from agnoload.files.memory_map import map_file
from agnoload.files.remote.clients import Background, PerProcess, RemoteError
from agnoload.files.remote.url import ByteRange, Status, Url

FOLDER = "_remote"
DATA, FETCHED, ADDRESS = "data", "fetched", "url"
TOTAL = "total"
BLOCK_BYTES = 8 * 2**20
_LOCKS = 64  # The most blocks of one object that the processes of a host fetch at once.
_SPARE_SHARE = 1 / 64  # Of the limit. This much more is freed, so that the next copies find room.
_FULL_SECONDS = 10.0  # How long a source that has found no room does not look for any.
_NAME = re.compile(r"[0-9a-f]{32}-(\d+)")


def copies_in(cache_folder: Path) -> Iterator[tuple[Path, int]]:
    """Each copy, and the size of its object."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(cache_folder / FOLDER):
            if match := _NAME.fullmatch(name):
                folder = cache_folder / FOLDER / name
                yield folder, int(match[1]) or _size_of(folder / DATA)


def _size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def open_copy(url: Url, status: Status, *, is_limited: bool) -> tuple[Path, FileIO] | None:
    """The folder of an object's copy, and its `data`, which is in use until closed and unmapped.

    A new copy is made empty. None if it `is_limited` and would take the cache past its limit.
    """
    cache, size = url.access.cache_folder, status.st_size
    name = hashlib.sha256(f"{url} {status.version}".encode()).hexdigest()[:32]
    folder = cache / FOLDER / f"{name}-{size}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent, wait=True):
        if not _is_sound(folder, size):
            shutil.rmtree(folder, ignore_errors=True)
            if is_limited and not _make_room(url.access, size):
                return None
            if shutil.disk_usage(folder.parent).free < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            _add_to_total(cache, size)
            folder.mkdir()
            (folder / ADDRESS).write_text(str(url), "utf-8")
            (folder / FETCHED).touch()
            with open(folder / DATA, "wb") as empty:
                empty.truncate(size)
        return folder, _use(folder)


@contextmanager
def converted_copy(url: Url, name: str) -> Iterator[Path]:
    """The path at which to find or write an object in another form. `name` is 32 hex digits.

    After the block it counts towards the limit, and is in use for as long as `url.access` lives.
    """
    access = url.access
    folder = access.cache_folder / FOLDER / f"{name}-0"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent, wait=True):
        folder.mkdir(exist_ok=True)
        if not (folder / ADDRESS).exists():
            (folder / ADDRESS).write_text(str(url), "utf-8")
        address = _use(folder, ADDRESS)  # It stands in for `data`, which may not be there yet.
    with address:
        yield folder / DATA
        with locked(folder.parent, wait=True), _use(folder) as data:
            size = _size_of(folder / DATA)
            access.in_use[name] = map_file(data, min(size, 1))
            with suppress(PermissionError):  # The cache may be another user's.
                _add_to_total(access.cache_folder, size)
                _make_room(access, 0)


def _use(folder: Path, name: str = DATA) -> FileIO:
    with suppress(OSError):  # The cache may be another user's.
        os.utime(folder)
    data = FileIO(folder / name)
    if sys.platform != "win32":  # Windows by itself removes no file that is mapped.
        import fcntl  # filelock has no shared lock on a descriptor.

        with suppress(OSError):
            fcntl.flock(data, fcntl.LOCK_SH)
    return data


def _is_sound(folder: Path, size: int) -> bool:
    with suppress(OSError):
        return (folder / DATA).stat().st_size == size and (folder / FETCHED).exists()
    return False


def _total(cache: Path) -> int:
    with suppress(OSError, ValueError):
        return int((cache / FOLDER / TOTAL).read_bytes())
    return sum(size for _, size in copies_in(cache))


def _set_total(cache: Path, total: int) -> None:
    """Write it in place, since some file systems flush a file that is truncated and rewritten."""
    (cache / FOLDER / TOTAL).touch()
    with open(cache / FOLDER / TOTAL, "r+b") as file:
        file.write(b"%20d" % total)


def _add_to_total(cache: Path, size: int) -> None:
    _set_total(cache, _total(cache) + size)


def _make_room(access: Access, size: int) -> bool:
    """Remove the copies that were opened longest ago, if that lets `size` more bytes fit."""
    cache, allowed = access.cache_folder, access.cache_limit - size
    if _total(cache) <= allowed:
        return True
    if time.time() < access.full_until:
        return False
    sizes = dict(copies_in(cache))
    total, chosen = sum(sizes.values()), []
    least = allowed - _SPARE_SHARE * access.cache_limit
    for folder in sorted(sizes, key=os.path.getmtime) if total > allowed else ():
        if total <= allowed and total - sizes[folder] < least:
            break
        if sizes[folder] and not is_in_use(folder):
            chosen.append(folder)
            total -= sizes[folder]
    if total > allowed:
        total, chosen = sum(sizes.values()), []
        access.full_until = time.time() + _FULL_SECONDS
    for folder in chosen:
        shutil.rmtree(folder)
    _set_total(cache, total)
    return total <= allowed


def is_in_use(folder: Path) -> bool:
    try:
        with locked(folder / DATA, wait=False), locked(folder / ADDRESS, wait=False):
            return False
    except BlockingIOError:
        return True


class DiskError(Exception):
    """The copy could not be written, so the object has to be read in some other way."""


class Copy:
    """A copy that is filled in large blocks, by whichever process needs them first.

    `bytes` maps the whole copy. Only the blocks that `fetch` has finished hold data.
    """

    def __init__(self, url: Url, status: Status, folder: Path, data: FileIO) -> None:
        self._url, self._status, self._folder = url, status, folder
        with data:  # The map keeps the lock that says that the copy is in use.
            self._inode = os.fstat(data.fileno()).st_ino
            self.bytes = map_file(data, status.st_size)
        self._count = ceil_div(status.st_size, BLOCK_BYTES)
        marks = (folder / FETCHED).read_bytes()[: self._count]
        self._missing = set(range(self._count)) - {n for n, mark in enumerate(marks) if mark}

    def missing(self, spans: Iterable[ByteRange]) -> list[int]:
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

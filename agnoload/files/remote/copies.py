"""Local copies of remote objects, and the folder that keeps them within a limit.

Each copy is a folder `_remote/HASH-SIZE`, with the object's bytes in `data`, one byte a block in
`fetched`, the checksums of what was fetched in `sums`, and its address in `url`. A copy counts at
its full size from the start. A process that uses one holds a shared lock on a file of it, and only
copies that no process uses are ever removed.
A converted copy, whose size is not known beforehand, has 0 in its name and counts as it is.

Listing thousands of copies for each new one would take minutes. So `_remote/total` holds a number
of bytes that they do not exceed, and they are only listed when that passes the limit.
"""

import errno
import hashlib
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div
from agnoload.files import checksums
from agnoload.files.access import Access
from agnoload.files.locks import locked
from agnoload.files.memory_map import map_file
from agnoload.files.remote.clients import Background, PerProcess
from agnoload.files.remote.errors import RemoteError
from agnoload.files.remote.url import ByteRange, Pending, RemoteObject, Url

logger = logging.getLogger("agnoload")

FOLDER = "_remote"
DATA, FETCHED, SUMS, ADDRESS = "data", "fetched", "sums", "url"
TOTAL = "total"
BLOCK_BYTES = 8 * 2**20
_LOCKS = 64  # The most blocks of one object that the processes of a host fetch at once.
_SPARE_SHARE = 1 / 64  # Of the limit. This much more is freed, so that the next copies find room.
_FULL_SECONDS = 10.0  # How long a source that has found no room does not look for any.
_NAME = re.compile(r"[0-9a-f]{32}-(\d+)")
_WARNED: dict[tuple[Path, str | None], object] = {}
_THREADS = PerProcess(lambda: Background(8))


class Copy:
    """A copy that is filled in large blocks, by whichever process needs them first.

    Each process verifies what it reads of it, and fetches a damaged block again.

    Attributes:
        bytes: A map of the whole copy. Only the blocks that `fetch` has finished hold data.
        has_failed: Whether the disk has failed, so that the object is better read by range.
    """

    def __init__(self, remote: RemoteObject, folder: Path) -> None:
        self._remote, self._folder, self.has_failed = remote, folder, False
        self.bytes = _use(folder / DATA)
        self._sums = _use(folder / SUMS).view(checksums.SUM)
        self._verified, self._name = checksums.Verified(len(self.bytes)), str(folder / DATA)
        self._inode = (folder / DATA).stat().st_ino
        fetched = {n for n, mark in enumerate((folder / FETCHED).read_bytes()) if mark}
        self._missing = set(range(ceil_div(len(self.bytes), BLOCK_BYTES))) - fetched
        self._fills: dict[tuple[int, int], Future[bool]] = {}  # By process and block.

    def start(self, spans: Sequence[ByteRange]) -> list[Pending]:
        with suppress(OSError):
            status = os.stat(self._name)
            self.has_failed |= status.st_ino == self._inode and status.st_size < len(self.bytes)
        if self.has_failed:
            return self._remote.start(spans)
        return [partial(self._piece, span, self.fetch([span])) for span in spans]

    def _piece(self, span: ByteRange, fills: list[Future[bool]]) -> memoryview:
        is_there = self._is_sound(span, fills)
        return self.bytes.data[slice(*span)] if is_there else self._remote.read(span)

    def holds(self, span: ByteRange) -> bool:
        """Fetch and verify a range of `bytes`. False if the disk fails."""
        return self._is_sound(span, self.fetch([span]))

    def _is_sound(self, span: ByteRange, fills: list[Future[bool]]) -> bool:
        is_filled = all(map(Future.result, fills)) and not self.has_failed
        if is_filled and (pages := self._verified.within(*span)) is not None:
            failing = partial(self._verified.failing, self.bytes, self._sums)
            bad = failing(pages)
            if len(bad) and self.fetch_again(bad * checksums.BLOCK_BYTES) and len(failing(bad)):
                _warn_of_disk(self._folder.parents[1], "it does not keep what is written")
                self.has_failed = True
        return not self.has_failed

    def fetch_again(self, places: Ints) -> bool:
        """Replace the blocks that hold these bytes. False if the disk fails."""
        blocks = np.unique(places // BLOCK_BYTES).tolist()
        return all(self._fill(block, again=True) for block in blocks)

    def fetch(self, spans: Sequence[ByteRange]) -> list[Future[bool]]:
        """Start to fill the blocks that these spans lack, unless this process is at it already."""
        if not self._missing:
            return []
        touched = (n for a, b in spans for n in range(a // BLOCK_BYTES, ceil_div(b, BLOCK_BYTES)))
        keys = [(os.getpid(), block) for block in dict.fromkeys(touched) if block in self._missing]
        for key in keys:
            if key not in self._fills or self._fills[key].done():
                self._fills[key] = _THREADS.get().submit(partial(self._fill, key[1]))
        return [self._fills[key] for key in keys]

    def _fill(self, block: int, *, again: bool = False) -> bool:
        """Fetch one block, or wait for the process that is fetching it. False if the disk fails."""
        begin, lock = block * BLOCK_BYTES, self._folder / f"{block % _LOCKS}.lock"
        end = min(begin + BLOCK_BYTES, len(self.bytes))
        try:
            lock.touch()
            with (
                locked(lock, wait=True),
                open(self._folder / DATA, "r+b") as data,
                open(self._folder / SUMS, "r+b") as sums,
                open(self._folder / FETCHED, "r+b", buffering=0) as marks,
            ):
                if os.fstat(data.fileno()).st_ino != self._inode:
                    raise OSError(errno.ENOENT, "it was removed")
                marks.seek(block)
                if again or marks.read(1) != b"\1":
                    data.seek(begin)
                    data.write(piece := self._remote.read((begin, end)))
                    data.flush()
                    sums.seek(_size_of_sums(begin))
                    sums.write(checksums.sums_of(piece).data)
                    sums.flush()
                    os.fsync(data.fileno())  # After a crash, no mark stands for lost data.
                    marks.seek(block)
                    marks.write(b"\1")
        except RemoteError:
            raise
        except OSError as error:
            _warn_of_disk(self._folder.parents[1], error.strerror)
            self.has_failed = True
            return False
        self._missing.discard(block)
        return True


def open_copy(remote: RemoteObject, *, is_limited: bool) -> Copy | None:
    """An object's copy, which is in use for as long as it lives. A new one is made empty.

    None if the disk fails, or if it `is_limited` and would take the cache past its limit.
    """
    access, size = remote.url.access, remote.status.st_size
    name = hashlib.sha256(str(remote).encode()).hexdigest()[:32]
    try:
        with _turn_at(access, f"{name}-{size}") as folder:
            sizes = {SUMS: _size_of_sums(size), DATA: size}
            if (
                any(_size_of(folder / n) != sizes[n] for n in sizes)
                or not (folder / FETCHED).exists()
            ):
                shutil.rmtree(folder, ignore_errors=True)
                if is_limited and not _make_room(access, size):
                    return None
                if shutil.disk_usage(folder.parent).free < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                _set_total(access, _total(access) + size)
                _begin(folder, remote.url)
                (folder / FETCHED).touch()
                for part, needed in sizes.items():
                    with open(folder / part, "wb") as empty:
                        empty.truncate(needed)
            return Copy(remote, folder)
    except OSError as error:
        _warn_of_disk(access.cache_folder, error.strerror)
        return None


@contextmanager
def converted_copy(url: Url, name: str) -> Iterator[Path]:
    """The path at which to find or write an object in another form. `name` is 32 hex digits.

    It is in use for as long as `url.access` lives, and counts towards the limit after the block.
    """
    access = url.access
    with _turn_at(access, f"{name}-0") as folder:
        _begin(folder, url)
        access.in_use[name] = _use(folder / ADDRESS)  # `data` may not be there yet.
    yield folder / DATA
    with locked(folder.parent, wait=True), suppress(PermissionError):  # It may be another user's.
        _set_total(access, _total(access) + _size_of(folder / DATA))
        _make_room(access, 0)


@contextmanager
def _turn_at(access: Access, name: str) -> Iterator[Path]:
    """The folder of a copy. During the block no other process makes or removes any."""
    (parent := access.cache_folder / FOLDER).mkdir(parents=True, exist_ok=True)
    with locked(parent, wait=True):
        yield parent / name


def _begin(folder: Path, url: Url) -> None:
    if not _size_of(folder / ADDRESS):
        folder.mkdir(exist_ok=True)
        (folder / ADDRESS).write_text(str(url), "utf-8")


def _use(path: Path) -> NDArray[np.uint8]:
    """Map a file of a copy. The map keeps the lock that says that the copy is in use."""
    with suppress(OSError):  # The cache may be another user's.
        os.utime(path.parent)
    with open(path, "rb", buffering=0) as file:
        if sys.platform != "win32":  # Windows by itself removes no file that is mapped.
            import fcntl  # filelock has no shared lock on a descriptor.

            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_SH)
        return map_file(file, path.stat().st_size)


def is_in_use(folder: Path) -> bool:
    try:
        with locked(folder / DATA, wait=False), locked(folder / ADDRESS, wait=False):
            return False
    except BlockingIOError:
        return True


def copies_in(cache_folder: Path) -> Iterator[tuple[Path, int]]:
    """Each copy, and the size of its object."""
    for folder in (cache_folder / FOLDER).glob("*"):
        if match := _NAME.fullmatch(folder.name):
            yield folder, int(match[1]) or _size_of(folder / DATA)


def _size_of_sums(size: int) -> int:
    return ceil_div(size, checksums.BLOCK_BYTES) * checksums.SUM.itemsize


def _size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _total(access: Access) -> int:
    with suppress(OSError, ValueError):
        return int((access.cache_folder / FOLDER / TOTAL).read_bytes())
    return sum(size for _, size in copies_in(access.cache_folder))


def _set_total(access: Access, total: int) -> None:
    """Write it in place, since some file systems flush a file that is truncated and rewritten."""
    (path := access.cache_folder / FOLDER / TOTAL).touch()
    with open(path, "r+b") as file:
        file.write(b"%20d" % total)


def _make_room(access: Access, size: int) -> bool:
    """Remove the copies that were opened longest ago, if that lets `size` more bytes fit."""
    allowed = access.cache_limit - size
    if _total(access) <= allowed:
        return True
    if time.time() < access.full_until:
        return False
    sizes = dict(copies_in(access.cache_folder))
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
    _set_total(access, total)
    return total <= allowed


def _warn_of_disk(folder: Path, cause: str | None) -> None:
    if _WARNED.setdefault((folder, cause), mark := object()) is not mark:  # Once, in any thread.
        return
    logger.warning(
        f"Cannot keep remote data in {folder} ({cause}), so they are fetched each time they are "
        "read. Set AGNOLOAD_CACHE or cache_dir= to a writable folder with free space."
    )

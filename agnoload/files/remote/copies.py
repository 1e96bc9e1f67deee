"""The folder that holds local copies of remote objects, and keeps them within a limit.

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
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from agnoload.files.access import Access
from agnoload.files.locks import locked
from agnoload.files.memory_map import map_file
from agnoload.files.remote.url import Status, Url

FOLDER = "_remote"
DATA, FETCHED, ADDRESS = "data", "fetched", "url"
TOTAL = "total"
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

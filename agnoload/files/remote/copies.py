"""The folder that holds local copies of remote objects, and keeps them within a limit.

Each copy is a folder `_remote/HASH-SIZE`, with the object's bytes in `data`, one byte a block in
`fetched`, and its address in `url`. A copy counts at its full size from the start. A process that
uses one holds a shared lock on `data`, and only copies that no process uses are ever removed.
A converted copy, whose size is not known beforehand, has 0 in its name and counts as it is.
"""

import errno
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from agnoload.files.locks import locked
from agnoload.files.memory_map import map_file
from agnoload.files.remote.url import Status, Url

FOLDER = "_remote"
DATA, FETCHED, ADDRESS = "data", "fetched", "url"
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


def open_copy(url: Url, status: Status, *, limit: int | None) -> tuple[Path, FileIO] | None:
    """The folder of an object's copy, and its `data`, which is in use until closed and unmapped.

    A new copy is made empty. None if it would take the cache past `limit`.
    """
    cache, size = url.access.cache_folder, status.st_size
    name = hashlib.sha256(f"{url} {status.version}".encode()).hexdigest()[:32]
    folder = cache / FOLDER / f"{name}-{size}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent, wait=True):
        if not _is_sound(folder, size):
            shutil.rmtree(folder, ignore_errors=True)
            if limit is not None and not _make_room(cache, limit - size):
                return None
            if shutil.disk_usage(folder.parent).free < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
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
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ADDRESS).exists():
        (folder / ADDRESS).write_text(str(url), "utf-8")
    yield folder / DATA
    with locked(folder.parent, wait=True), _use(folder) as data:
        access.in_use[name] = map_file(data, min(_size_of(folder / DATA), 1))
        _make_room(access.cache_folder, access.cache_limit)


def _use(folder: Path) -> FileIO:
    with suppress(OSError):  # The cache may be another user's.
        os.utime(folder)
    data = FileIO(folder / DATA)
    if sys.platform != "win32":  # Windows by itself removes no file that is mapped.
        import fcntl  # filelock has no shared lock on a descriptor.

        with suppress(OSError):
            fcntl.flock(data, fcntl.LOCK_SH)
    return data


def _is_sound(folder: Path, size: int) -> bool:
    with suppress(OSError):
        return (folder / DATA).stat().st_size == size and (folder / FETCHED).exists()
    return False


def _make_room(cache: Path, allowed: int) -> bool:
    """Remove the copies that were opened longest ago, if that leaves at most `allowed` bytes."""
    sizes = dict(copies_in(cache))
    excess = sum(sizes.values()) - allowed
    if excess <= 0:
        return True
    chosen = []
    for folder in sorted(sizes, key=os.path.getmtime):
        if excess > 0 and sizes[folder] and not is_in_use(folder):
            chosen.append(folder)
            excess -= sizes[folder]
    if excess <= 0:
        for folder in chosen:
            shutil.rmtree(folder)
    return excess <= 0


def is_in_use(folder: Path) -> bool:
    try:
        with locked(folder / DATA, wait=False):
            return False
    except BlockingIOError:
        return True

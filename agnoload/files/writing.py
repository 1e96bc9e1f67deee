"""Writing files so that they appear whole or not at all, and the folders that hold drafts."""

import errno
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from agnoload.files.locations import Location
from agnoload.files.locks import locked

SCRATCH_PREFIX = ".unfinished-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def write_atomically(path: Location, *, replace: bool = True) -> Iterator[BinaryIO]:
    """A new, seekable file that becomes `path` if the block ends without an error.

    Missing folders are made. With `replace=False`, a file that is there by then is kept.
    """
    with scratch_folder(path.parent) as scratch:
        with open(scratch / "draft", "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move_into_place(scratch / "draft", path, replace=replace)
    if isinstance(path, Path):
        sync_folder(path.parent)


def move_into_place(finished: Path, path: Location, *, replace: bool = True) -> None:
    """Make a finished file from `scratch_folder(path.parent)` the file `path`, in one step."""
    if not isinstance(path, Path):
        if replace or not path.is_file():
            path.upload(finished)
        return
    if not replace:
        # Unlike a rename, a link never replaces a file that another host is reading.
        with suppress(OSError):
            os.link(finished, path)
        if path.exists():
            return
    os.replace(finished, path)


@contextmanager
def scratch_folder(parent: Location) -> Iterator[Path]:
    """A local folder for files that will be moved into `parent`. It is gone after the block.

    It is hidden inside `parent`, so on the same disk. Those of killed writers are cleared first.
    For a URL it is in the cache folder.
    """
    if not isinstance(parent, Path):
        parent = parent.access.cache_folder
    is_new = not parent.exists()
    parent.mkdir(parents=True, exist_ok=True)
    _clear_now_and_then(parent)
    folder = Path(tempfile.mkdtemp(prefix=_own_prefix(), dir=parent))
    try:
        with locked(folder, wait=True):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                parent.rmdir()


_next_clearing: dict[Path, float] = {}


def _clear_now_and_then(parent: Path) -> None:
    """Listing a folder before each of thousands of writes into it would take quadratic time."""
    if (start := time.monotonic()) >= _next_clearing.get(parent, start):
        clear_leftovers(parent)
        _next_clearing.clear()
        _next_clearing[parent] = start + 100 * min(time.monotonic() - start, 0.01)


def _own_prefix() -> str:
    return f"{SCRATCH_PREFIX}{socket.gethostname()[:100]}@"


def clear_leftovers(parent: Path) -> None:
    """Remove the scratch folders of writers that were killed.

    A free lock proves that only for this host, since locks may not reach across hosts. Any other
    folder goes once nothing in it has changed for a day.
    """
    for left in parent.glob(f"{SCRATCH_PREFIX}*@*"):
        with suppress(OSError), locked(left, wait=False) as held:
            times = [file.stat().st_mtime for file in (left, *left.iterdir())]
            idle = time.time() - max(times)
            # An empty folder that is only moments old may be about to be locked.
            is_dead = held and left.name.startswith(_own_prefix()) and (len(times) > 1 or idle > 2)
            if is_dead or idle > _ABANDONED_SECONDS:
                shutil.rmtree(left)


def sync_folder(path: Path) -> None:
    """Make the renames within a folder outlast a loss of power, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def temporary_folder(purpose: str) -> Iterator[Path]:
    """A folder that is gone after the block. If its disk fills up, the error says which disk."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno not in _NO_ROOM or error.__cause__:  # That one is explained already.
            raise
        raise OSError(
            f"There is no room for {purpose} in the temporary folder {tempfile.gettempdir()} "
            f"({error.strerror}). Free some space there, or set TMPDIR to a larger disk."
        ) from error

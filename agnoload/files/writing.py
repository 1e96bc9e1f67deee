"""Writing files so that they appear whole or not at all, and locking out other writers."""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from agnoload.files.locations import Location

SCRATCH_PREFIX = ".unfinished-"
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
    sync_folder(path.parent)


def move_into_place(finished: Path, path: Location, *, replace: bool = True) -> None:
    """Make a finished file from `scratch_folder(path.parent)` the file `path`, in one step."""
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
    """
    is_new = not parent.exists()
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{SCRATCH_PREFIX}{socket.gethostname()[:100]}@"
    for left in parent.glob(f"{SCRATCH_PREFIX}*@*"):
        with suppress(OSError), locked(left, wait=False) as held:
            times = [file.stat().st_mtime for file in (left, *left.iterdir())]
            # Locks may not reach across hosts, and an empty folder may be about to be locked.
            is_dead = held and left.name.startswith(prefix) and len(times) > 1
            if is_dead or time.time() - max(times) > _ABANDONED_SECONDS:
                shutil.rmtree(left)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with locked(folder, wait=True):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                parent.rmdir()


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Lock an existing local file or folder until the block or the process ends.

    Yields False where the file system has no locks. Unless it is to `wait`, raises
    BlockingIOError if another process has the lock.
    """
    import filelock

    with ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            stack.callback(os.close, descriptor)
            held = filelock.lock_descriptor(descriptor, blocking=wait, poll_interval=0.01)
        except OSError:
            held = None
        if held is False:
            raise BlockingIOError(f"Another process has locked {path}.")
        if held:  # Closing is not enough: a child forked meanwhile would go on holding the lock.
            stack.callback(filelock.unlock_descriptor, descriptor)
        yield bool(held)


def sync_folder(path: Path) -> None:
    """Make the renames within a folder outlast a loss of power, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

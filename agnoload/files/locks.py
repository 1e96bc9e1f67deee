"""Locks between the processes of a host, which end with the process that holds them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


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

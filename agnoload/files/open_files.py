"""Files opened on demand, a bounded number at a time, so that a source may have any number."""

import builtins
import itertools
import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agnoload.files.locations import Location, locate
from agnoload.files.locations import PathLike as PathLike
from agnoload.files.memory_map import map_file

T = TypeVar("T")


class OpenFiles(Generic[T]):
    """Keeps the `limit` most recently used of something that is costly to open.

    Eviction only drops a reference, so a thread that is still using the value is not disturbed.
    """

    def __init__(self, limit: int, *, survives_fork: bool) -> None:
        self.limit = limit
        self._survives_fork = survives_fork
        self._open: OrderedDict[int, T] = OrderedDict()
        self._inherited: list[T] = []
        # Reentrant, because the garbage collector may call `forget` at any moment.
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def get(self, key: int, opener: Callable[[], T]) -> T:
        with self._lock:
            if key in self._open:
                self._open.move_to_end(key)
                return self._open[key]
        value = opener()  # Outside the lock: a slow disk must not hold up the other threads.
        with self._lock:
            value = self._open.setdefault(key, value)
            while len(self._open) > self.limit:
                self._open.popitem(last=False)
        return value

    def forget(self, key: int) -> None:
        with self._lock:
            self._open.pop(key, None)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if not self._survives_fork:
            # Never used and never freed: a destructor could wait for a thread that was not forked.
            self._inherited.extend(self._open.values())
            self._open.clear()


# A map holds no descriptor, but Linux allows a process 65,530 of them by default.
# Each value holds the views of one map, by dtype, shape and offset; None is the key of the whole.
MAPS: OpenFiles[dict[Any, NDArray[Any]]] = OpenFiles(40_960, survives_fork=True)
# A reader holds a descriptor, of which macOS allows 256 by default.
READERS: OpenFiles[Any] = OpenFiles(128, survives_fork=False)

_VIEWS_KEPT = 8
_keys = itertools.count()


class DataFile:
    """A file as it was when a source opened it. Pickles as its path.

    It is mapped or opened when needed, again after an eviction, and let go with this object.
    """

    def __init__(self, path: PathLike | Location, *, is_index: bool = False) -> None:
        """`is_index` marks lengths, offsets and plans, which are fetched whole from a bucket."""
        self.path = locate(path)
        status = self.path.stat()
        self.size, self.modified_ns = status.st_size, status.st_mtime_ns
        self._enrol()

    def _enrol(self) -> None:
        self._key = next(_keys)
        for files in (MAPS, READERS):
            weakref.finalize(self, files.forget, self._key).atexit = False

    def __getstate__(self) -> tuple[Path, int, int]:
        return self.path, self.size, self.modified_ns

    def __setstate__(self, state: tuple[Path, int, int]) -> None:
        self.path, self.size, self.modified_ns = state
        self._enrol()

    def read(self, offset: int, size: int) -> builtins.bytes:
        """`size` bytes from `offset` on, or fewer at the end of the file."""
        return self.bytes()[offset : offset + size].tobytes()

    def open(self) -> BinaryIO:
        """The file, seekable and buffered, for a library that reads it by itself."""
        self._check_unchanged(self.path.stat())
        return self.path.open("rb")

    def bytes(self) -> NDArray[np.uint8]:
        """The whole file, as a read-only view of its memory map."""
        return MAPS.get(self._key, self._map)[None]

    def array(
        self, dtype: DTypeLike, shape: int | tuple[int, ...], *, offset: int = 0
    ) -> NDArray[Any]:
        """A read-only view of the array that starts `offset` bytes into the file."""
        views, key = MAPS.get(self._key, self._map), (dtype, shape, offset)
        if key in views:
            return views[key]
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        end = offset + count * np.dtype(dtype).itemsize
        if not 0 <= offset <= end <= self.size:
            raise ValueError(
                f"{self.path} has {self.size:,} bytes, but should have at least {end:,}. "
                "It is truncated or corrupt: copy it or write it again."
            )
        view = views[None][offset:end].view(dtype).reshape(shape)
        if len(views) <= _VIEWS_KEPT:
            views[key] = view
        return view

    def reader(self, opener: Callable[[Path], T]) -> T:
        """What `opener(path)` returned, in this process. It must close its file when freed."""

        def open_unchanged() -> T:
            self._check_unchanged(self.path.stat())
            return opener(self.path)

        reader: T = READERS.get(self._key, open_unchanged)
        return reader

    def _map(self) -> dict[Any, NDArray[Any]]:
        with open(self.path, "rb", buffering=0) as file:
            self._check_unchanged(os.fstat(file.fileno()))
            return {None: map_file(file, self.size)}

    def _check_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise ValueError(
                f"{self.path} has changed since it was opened, so its lengths may no longer hold. "
                "Open the source again, and plan again."
            )

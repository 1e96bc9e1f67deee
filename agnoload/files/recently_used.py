"""A bounded set of things that are open, such as maps and readers."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class OpenFiles(Generic[T]):
    """Keeps the `limit` most recently used of something that is costly to open.

    Eviction only drops a reference, so a thread that is still using the value is not disturbed.
    A pinned value is never evicted, and counts towards the limit until it is forgotten.
    """

    def __init__(self, limit: int, *, survives_fork: bool) -> None:
        self.limit = limit
        self._survives_fork = survives_fork
        self._open: OrderedDict[int, T] = OrderedDict()
        self._pinned: dict[int, T] = {}
        self._inherited: list[T] = []
        # Reentrant, because the garbage collector may call `forget` at any moment.
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def get(self, key: int, opener: Callable[[], T]) -> T:
        with self._lock:
            if key in self._pinned:
                return self._pinned[key]
            if key in self._open:
                self._open.move_to_end(key)
                return self._open[key]
        value = opener()  # Outside the lock: a slow disk must not hold up the other threads.
        with self._lock:
            value = self._open.setdefault(key, value)
            while len(self._open) > max(self.limit - len(self._pinned), 0):
                self._open.popitem(last=False)
        return value

    def pin(self, key: int, opener: Callable[[], T]) -> bool:
        """Keep a value open, unless that would leave too little room for all the others."""
        value = self.get(key, opener)
        with self._lock:
            if len(self._pinned) + 1 < self.limit - self.limit // 64:
                self._pinned.setdefault(key, value)
                self._open.pop(key, None)
            return key in self._pinned

    def forget(self, key: int) -> None:
        with self._lock:
            self._pinned.pop(key, None)
            self._open.pop(key, None)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if not self._survives_fork:
            # Never used and never freed: a destructor could wait for a thread that was not forked.
            self._inherited.extend(self._open.values())
            self._open.clear()

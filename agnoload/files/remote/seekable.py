"""A remote object as a seekable file, which reads further ahead the longer it is read in order."""

import io
import os
from collections import deque
from collections.abc import Callable
from typing import Any

Pending = Callable[[], memoryview]
"""Bytes that are on their way. Calling it waits for them."""

_LEAST_BYTES, _MOST_BYTES = 4096, 8 * 2**20
_READ_AHEAD_FROM = 2**20
_PARTS_AHEAD = 4


def seekable_file(size: int, start: Callable[[int, int], Pending]) -> "io.BufferedReader[Any]":
    """`start(begin, end)` is to start fetching those bytes."""
    return io.BufferedReader(_Object(size, start), _LEAST_BYTES)


class _Object(io.RawIOBase):
    def __init__(self, size: int, start: Callable[[int, int], Pending]) -> None:
        self._size, self._start = size, start
        self._position = 0
        self._part, self._part_at = memoryview(b""), 0  # The latest bytes, and where they start.
        self._ahead: deque[Pending] = deque()  # The parts that follow it.
        self._asked_to = 0  # Where the last of those ends.
        self._run_from = 0  # Where reading in order began.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError(f"Cannot seek to byte {position}.")
        self._position = position
        return position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_MOST_BYTES), b""))

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._part_at < len(self._part):
            self._fetch(len(buffer))
        data = self._part[self._position - self._part_at :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        if self._position != self._part_at + len(self._part):
            self._ahead.clear()
            self._asked_to = self._run_from = self._position
        run = self._position - self._run_from
        count, size = (_PARTS_AHEAD, run // 4) if run >= _READ_AHEAD_FROM else (1, 4 * run)
        while len(self._ahead) < count and self._asked_to < self._size:
            end = min(self._asked_to + min(max(size, wanted), _MOST_BYTES), self._size)
            self._ahead.append(self._start(self._asked_to, end))
            self._asked_to = end
        self._part, self._part_at = self._ahead[0](), self._position
        self._ahead.popleft()

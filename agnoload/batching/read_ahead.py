"""Choosing the steps to read early: those that this very process is going to ask for.

A loader with n worker processes gives each of them every n-th step, and tells none of them so.
Threads read neighbouring steps, slightly out of order. Both show in the last few steps that were
read: their differences are all multiples of one *stride*, and they leave few gaps.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from agnoload.planning.step import Step

T = TypeVar("T")
_RECENT = 8
# A step further than this from the last one is a jump, as after a resume, and not a stride.
_LONGEST_STRIDE = 128
_LONGEST_WINDOW = 256


class ReadAhead(Generic[T]):
    """What was prepared for the steps to come. A copy in another process starts empty.

    >>> ahead = ReadAhead()
    >>> [ahead.steps_to_hint(number, depth=3, stop=20) for number in (1, 5, 9, 13)]
    [[1], [5, 9, 13], [17], []]
    """

    def __init__(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._was_read: dict[int, bool] = {}  # for each step that has been hinted
        self.hinted: dict[int, Step] = {}  # Those that are still to be read.
        self._windows: deque[tuple[range, T]] = deque(maxlen=2)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, ()

    def _own_lock(self) -> threading.Lock:
        if self._process != os.getpid():  # A fork has copied the parent's history and its lock.
            ReadAhead.__init__(self)
        return self._lock

    def _note(self, number: int) -> None:
        if self._was_read.get(number) or (
            self._recent and abs(number - self._recent[-1]) > _LONGEST_STRIDE
        ):
            self._recent.clear()
            self._was_read.clear()
        self._recent.append(number)

    def _trend(self, number: int) -> tuple[int, int]:
        """The stride, and how many steps to trust it for: more as more steps bear it out."""
        recent = self._recent
        stride = math.gcd(*(other - number for other in recent))
        if not stride or max(recent) - min(recent) >= 4 * stride * len(recent):
            return 1, 0
        return stride, 2 ** (len(recent) - 1)

    def steps_to_hint(self, number: int, *, depth: int, stop: int) -> list[int]:
        """Note that step `number` is being read. Returns the steps to hint now, each only once."""
        with self._own_lock():
            self._note(number)
            (stride, count), was_read = self._trend(number), self._was_read
            end = max(self._recent) + stride * min(depth, count) + 1 if count else 0
            wanted = [number, *range(number + stride, min(end, stop), stride)]
            new = [step for step in wanted if step not in was_read]
            was_read |= dict.fromkeys(new, False) | {number: True}
            while len(was_read) > 2 * depth + _LONGEST_STRIDE:
                del was_read[next(iter(was_read))]
            return new

    def keep(self, step: Step, *, most: int) -> None:
        """Hold a hinted step for its read, since a large one takes longer to plan than to fill."""
        with self._own_lock():
            self.hinted[step.number] = step
            for number in list(self.hinted)[:-most]:
                self.hinted.pop(number, None)

    def window(
        self, number: int, stop: int, make: Callable[[range], tuple[int, T]]
    ) -> tuple[T, int]:
        """The window that holds a step, and the step's place in it.

        `make` gives a window of the first few of some steps, and says of how many.
        """
        with self._own_lock():
            self._note(number)
            for numbers, window in self._windows:
                if number in numbers:
                    return window, numbers.index(number)
            stride, count = self._trend(number)
            # Each window asks every shard, so windows grow quickly, if the steps go forwards.
            count = min(count**2, _LONGEST_WINDOW) if number > self._recent[0] else 1
            first, last = number, self._windows[-1][0] if self._windows else range(0)
            # Another thread may be about to ask for a step that comes just before this one.
            if (
                last.step == stride
                and number in range(last.stop, stop, stride)[: min(count, _RECENT)]
            ):
                first = last.stop
            while True:
                size, window = make(range(first, min(first + stride * max(count, 1), stop), stride))
                numbers = range(first, first + size * stride, stride)
                self._windows.append((numbers, window))
                if number in numbers:
                    return window, numbers.index(number)
                first = numbers.stop

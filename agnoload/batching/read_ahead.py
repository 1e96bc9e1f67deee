"""Choosing the steps to ask a source for early: those that this very process is going to read.

A loader with n worker processes gives each of them every n-th step, and tells none of them so.
Threads read neighbouring steps, slightly out of order. Both show in the last few steps that were
read: their differences are all multiples of one *stride*, and they leave few gaps.
"""

import math
import os
import threading
from collections import deque
from typing import Any

_RECENT = 8
# A step further than this from the last one is a jump, as after a resume, and not a stride.
_LONGEST_STRIDE = 128


class ReadAhead:
    """
    >>> ahead = ReadAhead()
    >>> [ahead.steps_to_hint(number, depth=3, stop=20) for number in (1, 5, 9, 13)]
    [[1], [5, 9, 13], [17], []]
    """

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._was_read: dict[int, bool] = {}  # for each step that has been hinted

    def steps_to_hint(self, number: int, *, depth: int, stop: int) -> list[int]:
        """Note that step `number` is being read. Returns the steps to hint now, each only once."""
        if self._process != os.getpid():  # A fork has copied the parent's history and its lock.
            self._start_afresh()
        with self._lock:
            recent, was_read = self._recent, self._was_read
            if was_read.get(number) or (recent and abs(number - recent[-1]) > _LONGEST_STRIDE):
                recent.clear()
                was_read.clear()
            recent.append(number)
            stride, last = math.gcd(*(other - number for other in recent)), max(recent)
            wanted = [number]
            if stride and last - min(recent) < 4 * stride * len(recent):
                # Two steps always fit a stride, so trust it only as more steps bear it out.
                count = min(depth, 2 ** (len(recent) - 1))
                wanted += range(number + stride, min(last + stride * count + 1, stop), stride)
            new = [step for step in wanted if step not in was_read]
            was_read |= dict.fromkeys(new, False) | {number: True}
            while len(was_read) > 2 * depth + _LONGEST_STRIDE:
                del was_read[next(iter(was_read))]
            return new

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, ()

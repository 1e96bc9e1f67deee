"""Exact ranges of remote objects that are fetched ahead of their reads, in bounded memory."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from agnoload.files.remote.clients import PerProcess
from agnoload.files.remote.url import ByteRange, Pending, RemoteObject

MAX_HELD_BYTES = 256 * 2**20
_BOOKKEEPING_BYTES = 512  # What Python needs to hold one piece.
_STALE_SECONDS = 60


_Name = tuple[str, int]


def _name(remote: RemoteObject) -> _Name:
    """A source that is opened anew may have other credentials, so it takes no older pieces."""
    return str(remote), id(remote.url.access)


class _Held(NamedTuple):
    pending: Pending
    cost: int
    hinted_at: float
    reads: int  # How many reads have been announced and not yet made.


class Hints:
    """The pieces that one process has asked for. Each is held until it has been read."""

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[_Name, ByteRange], _Held] = OrderedDict()
        self._bytes = 0
        self._read_up_to = 0.0  # When the piece that was read last had been hinted.
        self._lock = threading.Lock()

    def add(self, remote: RemoteObject, spans: Sequence[ByteRange]) -> None:
        """Start fetching as many of these pieces as there is room for."""
        name, now, new = _name(remote), time.monotonic(), {}
        with self._lock:
            for span, reads in Counter(spans).items():
                if held := self._held.pop((name, span), None):
                    self._held[name, span] = held._replace(hinted_at=now, reads=held.reads + reads)
                elif self._has_room(cost := span[1] - span[0] + _BOOKKEEPING_BYTES, now):
                    self._bytes += cost
                    new[span] = cost, now, reads
            for span, pending in zip(new, remote.start(list(new)), strict=True):
                self._held[name, span] = _Held(pending, *new[span])

    def start(self, remote: RemoteObject, spans: Sequence[ByteRange]) -> list[Pending]:
        """Take these pieces for a read, and ask for those that were not hinted."""
        name = _name(remote)
        with self._lock:
            found = [self._take((name, span)) for span in spans]
        missing = [span for span, pending in zip(spans, found, strict=True) if pending is None]
        asked = iter(remote.start(missing))
        return [pending or next(asked) for pending in found]

    def _take(self, key: tuple[_Name, ByteRange]) -> Pending | None:
        if (held := self._held.get(key)) is None:
            return None
        if held.reads > 1:
            self._held[key] = held._replace(reads=held.reads - 1)
        else:
            self._bytes -= self._held.pop(key).cost
            self._read_up_to = held.hinted_at
        return held.pending

    def _has_room(self, cost: int, now: float) -> bool:
        """Make room by dropping pieces that the reads have passed by, or that are long overdue.

        Other pieces are needed sooner than the new one, so then the new one waits for its read.
        """
        while self._bytes + cost > MAX_HELD_BYTES:
            oldest = next(iter(self._held.values()), None)
            if not oldest or oldest.hinted_at >= max(self._read_up_to, now - _STALE_SECONDS):
                return False
            self._bytes -= self._held.popitem(last=False)[1].cost
        return True


HINTS = PerProcess(Hints)

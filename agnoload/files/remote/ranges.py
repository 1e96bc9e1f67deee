"""Exact byte ranges of remote objects, fetched ahead into a bounded amount of memory.

A hint starts the requests for some pieces of an object. Each piece is then held until it is read
once. A read of a piece that was not hinted makes its own request.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from agnoload.files.remote.background import PerProcess
from agnoload.files.remote.seekable import Pending
from agnoload.files.remote.url import Status, Url

Span = tuple[int, int]
"""The first byte of a piece, and the byte after its last."""

MAX_HELD_BYTES = 256 * 2**20
_MAX_REQUEST_BYTES = 8 * 2**20
_BOOKKEEPING_BYTES = 512  # What Python needs to hold one piece.
_STALE_SECONDS = 60


def merge(spans: Sequence[Span]) -> tuple[list[Span], list[int]]:
    """Join spans that touch or overlap. Also gives the number of the joined span that holds each.

    >>> merge([(20, 30), (0, 5), (5, 8)])
    ([(0, 8), (20, 30)], [1, 0, 0])
    """
    merged: list[Span] = []
    numbers = [0] * len(spans)
    for place in sorted(range(len(spans)), key=spans.__getitem__):
        begin, end = spans[place]
        if merged and begin <= merged[-1][1] and end - merged[-1][0] <= _MAX_REQUEST_BYTES:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
        numbers[place] = len(merged) - 1
    return merged, numbers


def _request(url: Url, status: Status, spans: Sequence[Span]) -> list[Pending]:
    if not spans:
        return []
    merged, numbers = merge(spans)
    futures = url.start_gets(status, merged)
    return [
        partial(_piece, url, futures[number], begin - merged[number][0], end - begin)
        for (begin, end), number in zip(spans, numbers, strict=True)
    ]


def _piece(url: Url, future: Future[Any], offset: int, size: int) -> memoryview:
    return url.received(future)[offset : offset + size]


class _Held(NamedTuple):
    pending: Pending
    hinted_at: float
    reads: int  # How many reads have been announced and not yet made.


class HintedPieces:
    """The pieces that one process has asked for and not yet read, oldest first."""

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[str, Span], _Held] = OrderedDict()
        self._bytes = 0
        self._read_up_to = 0.0  # When the piece that was read last had been hinted.
        self._lock = threading.Lock()

    def hint(self, url: Url, status: Status, spans: Sequence[Span]) -> None:
        """Start fetching as many of these pieces as there is room for."""
        name, now = f"{url} {status.version}", time.monotonic()
        with self._lock:
            new: dict[Span, int] = {}
            for span in spans:
                if held := self._held.get((name, span)):
                    self._held[name, span] = _Held(held.pending, now, held.reads + 1)
                    self._held.move_to_end((name, span))
                elif span in new or self._take_room(_cost(span), now):
                    new[span] = new.get(span, 0) + 1
            for span, pending in zip(new, _request(url, status, list(new)), strict=True):
                self._held[name, span] = _Held(pending, now, new[span])

    def start(self, url: Url, status: Status, spans: Sequence[Span]) -> list[Pending]:
        """Take these pieces for a read, and ask for those that were not hinted."""
        name = f"{url} {status.version}"
        with self._lock:
            found = [self._take((name, span)) for span in spans]
        missing = [span for span, pending in zip(spans, found, strict=True) if pending is None]
        asked = iter(_request(url, status, missing))
        return [pending or next(asked) for pending in found]

    def _take(self, key: tuple[str, Span]) -> Pending | None:
        held = self._held.get(key)
        if held is None:
            return None
        if held.reads > 1:
            self._held[key] = held._replace(reads=held.reads - 1)
        else:
            del self._held[key]
            self._bytes -= _cost(key[1])
            self._read_up_to = held.hinted_at
        return held.pending

    def _take_room(self, cost: int, now: float) -> bool:
        """Make room by dropping pieces that the reads have passed by, or that are long overdue.

        Other pieces are needed sooner than the new one, so then the new one waits for its read.
        """
        while self._bytes + cost > MAX_HELD_BYTES and self._held:
            key, oldest = next(iter(self._held.items()))
            if oldest.hinted_at >= max(self._read_up_to, now - _STALE_SECONDS):
                break
            del self._held[key]
            self._bytes -= _cost(key[1])
        if self._bytes + cost > MAX_HELD_BYTES:
            return False
        self._bytes += cost
        return True


def _cost(span: Span) -> int:
    return span[1] - span[0] + _BOOKKEEPING_BYTES


PIECES = PerProcess(HintedPieces)

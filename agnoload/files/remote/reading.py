"""One version of a remote object, read from a local copy if its data fit, and else by range."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.files.recently_used import OpenFiles
from agnoload.files.remote.clients import PerProcess
from agnoload.files.remote.copies import Copy, DiskError, open_copy
from agnoload.files.remote.url import ByteRange, Pending, Status, Url, seekable_file

logger = logging.getLogger("agnoload")

MAX_HELD_BYTES = 256 * 2**20
_MAX_REQUEST_BYTES = 8 * 2**20
_BOOKKEEPING_BYTES = 512  # What Python needs to hold one piece.
_STALE_SECONDS = 60
# By the key of a `DataFile`. None stands for an object that the cache has no room for.
COPIES: OpenFiles[Copy | None] = OpenFiles(16_384, survives_fork=True)


class RemoteFile:
    """The remote side of a `DataFile`. An index is kept on the disk whatever the limit."""

    def __init__(self, url: Url, *, is_index: bool) -> None:
        self.url, self.status, self._is_index = url, url.stat(), is_index
        self.key = -1  # Its `DataFile` sets this in each process.
        if not is_index:
            url.access.count(str(url), self.status.st_size)

    def start(self, spans: Sequence[ByteRange]) -> list[Pending]:
        """Start reading some pieces, none of them empty."""
        copy = self._copy()
        if copy is None:
            return PIECES.get().start(self.url, self.status, spans)
        return [partial(self._from_copy, copy, s, copy.fetch(copy.missing([s]))) for s in spans]

    def hint(self, spans: Sequence[ByteRange]) -> None:
        if copy := self._copy():
            copy.fetch(copy.missing(spans))
        else:
            PIECES.get().hint(self.url, self.status, spans)

    def exactly(self, span: ByteRange) -> memoryview:
        """A few bytes, such as a header, for which no whole block is fetched."""
        return self.url.received(*self.url.start_gets(self.status, [span]))

    def whole(self) -> NDArray[np.uint8]:
        size = self.status.st_size
        self.check_fits("The format of this file")
        copy = self._copy()
        if copy and self._is_filled(copy.fetch(copy.missing([(0, size)]))):
            return copy.bytes
        if self._is_index or not size:
            with seekable_file(size, lambda *span: self.start([span])[0]) as file:
                return np.frombuffer(file.read(), np.uint8)
        raise ValueError(
            f"{self.url} cannot be read by range, and the cache in {self.url.access.cache_folder} "
            f"has no room for its {size:,} bytes beside the data that are in use. Raise "
            "cache_limit, choose another cache_dir, or copy the data into a store with write_store."
        )

    def check_fits(self, what: str) -> None:
        access = self.url.access
        if not (self._is_index or access.data_fit):
            raise ValueError(
                f"{self.url}: {what} cannot be read by range, so the data need room on the local "
                f"disk. They take {access.data_bytes:,} bytes or more, and cache_limit is "
                f"{access.cache_limit:,}. Raise cache_limit, or copy the data into a store, "
                "which is read by range. write_store(path, (example for url in urls for example "
                "in open_source(url))) needs room for one file at a time. For text, use "
                "`agnoload prepare`."
            )

    def _copy(self) -> Copy | None:
        if self.status.st_size and (self._is_index or self.url.access.data_fit):
            return COPIES.get(self.key, self._open_copy)
        return None

    def _open_copy(self) -> Copy | None:
        try:
            opened = open_copy(self.url, self.status, is_limited=not self._is_index)
            return Copy(self.url, self.status, *opened) if opened else None
        except OSError as error:
            _warn_of_disk(self.url.access.cache_folder, error.strerror)
            return None

    def _from_copy(self, copy: Copy, span: ByteRange, blocks: list[Future[None]]) -> memoryview:
        return copy.bytes.data[slice(*span)] if self._is_filled(blocks) else self.exactly(span)

    def _is_filled(self, blocks: list[Future[None]]) -> bool:
        """Wait for some blocks. If the disk fails, the object is read by range from then on."""
        try:
            for block in blocks:
                block.result()
        except DiskError as error:
            _warn_of_disk(self.url.access.cache_folder, str(error))
            COPIES.forget(self.key)
            COPIES.get(self.key, lambda: None)
            return False
        return True


@cache
def _warn_of_disk(folder: Path, cause: str) -> None:
    logger.warning(
        "Cannot keep remote data in %s (%s), so they are fetched each time they are read. Set "
        "AGNOLOAD_CACHE or cache_dir= to a writable folder with free space.",
        folder,
        cause,
    )


def merge(spans: Sequence[ByteRange]) -> tuple[list[ByteRange], list[int]]:
    """Join spans that touch or overlap. Also gives the number of the joined span that holds each.

    >>> merge([(20, 30), (0, 5), (5, 8)])
    ([(0, 8), (20, 30)], [1, 0, 0])
    """
    merged: list[ByteRange] = []
    numbers = [0] * len(spans)
    for place in sorted(range(len(spans)), key=spans.__getitem__):
        begin, end = spans[place]
        if merged and begin <= merged[-1][1] and end - merged[-1][0] <= _MAX_REQUEST_BYTES:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
        numbers[place] = len(merged) - 1
    return merged, numbers


def _request(url: Url, status: Status, spans: Sequence[ByteRange]) -> list[Pending]:
    if not spans:
        return []
    merged, numbers = merge(spans)
    futures = url.start_gets(status, merged)
    return [
        partial(_piece, url, futures[number], begin - merged[number][0], end - begin)
        for (begin, end), number in zip(spans, numbers, strict=True)
    ]


def _piece(url: Url, future: Future[bytes | None], offset: int, size: int) -> memoryview:
    return url.received(future)[offset : offset + size]


class _Held(NamedTuple):
    pending: Pending
    hinted_at: float
    reads: int  # How many reads have been announced and not yet made.


class HintedPieces:
    """The byte ranges that one process has asked for and not yet read, in bounded memory.

    A hint starts the requests for some pieces of an object. Each piece is then held until it is
    read once. A read of a piece that was not hinted makes its own request.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[str, ByteRange], _Held] = OrderedDict()
        self._bytes = 0
        self._read_up_to = 0.0  # When the piece that was read last had been hinted.
        self._lock = threading.Lock()

    def hint(self, url: Url, status: Status, spans: Sequence[ByteRange]) -> None:
        """Start fetching as many of these pieces as there is room for."""
        name, now = f"{url} {status.version}", time.monotonic()
        with self._lock:
            new: dict[ByteRange, int] = {}
            for span in spans:
                if held := self._held.get((name, span)):
                    self._held[name, span] = _Held(held.pending, now, held.reads + 1)
                    self._held.move_to_end((name, span))
                elif span in new or self._take_room(_cost(span), now):
                    new[span] = new.get(span, 0) + 1
            for span, pending in zip(new, _request(url, status, list(new)), strict=True):
                self._held[name, span] = _Held(pending, now, new[span])

    def start(self, url: Url, status: Status, spans: Sequence[ByteRange]) -> list[Pending]:
        """Take these pieces for a read, and ask for those that were not hinted."""
        name = f"{url} {status.version}"
        with self._lock:
            found = [self._take((name, span)) for span in spans]
        missing = [span for span, pending in zip(spans, found, strict=True) if pending is None]
        asked = iter(_request(url, status, missing))
        return [pending or next(asked) for pending in found]

    def _take(self, key: tuple[str, ByteRange]) -> Pending | None:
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


def _cost(span: ByteRange) -> int:
    return span[1] - span[0] + _BOOKKEEPING_BYTES


PIECES = PerProcess(HintedPieces)

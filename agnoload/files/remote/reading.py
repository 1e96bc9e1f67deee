"""One version of a remote object, read from a local copy if its data fit, and else by range."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agnoload.files.recently_used import OpenFiles
from agnoload.files.remote.blocks import Copy, DiskError
from agnoload.files.remote.copies import open_copy
from agnoload.files.remote.ranges import PIECES, Span
from agnoload.files.remote.seekable import Pending, seekable_file
from agnoload.files.remote.url import Url

logger = logging.getLogger("agnoload")

# By the key of a `DataFile`. None stands for an object that the cache has no room for.
COPIES: OpenFiles[Copy | None] = OpenFiles(16_384, survives_fork=True)


class RemoteFile:
    """The remote side of a `DataFile`. An index is kept on the disk whatever the limit."""

    def __init__(self, url: Url, *, is_index: bool) -> None:
        self.url, self.status, self._is_index = url, url.stat(), is_index
        self.key = -1  # Its `DataFile` sets this in each process.
        if not is_index:
            url.access.count(str(url), self.status.st_size)

    def start(self, spans: Sequence[Span]) -> list[Pending]:
        """Start reading some pieces, none of them empty."""
        copy = self._copy()
        if copy is None:
            return PIECES.get().start(self.url, self.status, spans)
        return [partial(self._from_copy, copy, s, copy.fetch(copy.missing([s]))) for s in spans]

    def hint(self, spans: Sequence[Span]) -> None:
        if copy := self._copy():
            copy.fetch(copy.missing(spans))
        else:
            PIECES.get().hint(self.url, self.status, spans)

    def exactly(self, span: Span) -> memoryview:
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

    def _from_copy(self, copy: Copy, span: Span, blocks: list[Future[None]]) -> memoryview:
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

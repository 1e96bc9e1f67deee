"""A progress bar over the bytes of the input files, which is known before they are read."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from agnoload.preparing.inputs.text_files import Disk

# Seconds before and between updates. In a log file each update is a line.
TERMINAL_PAUSE, LOG_PAUSE = 0.2, 5


class _WatchedFile(io.FileIO):
    def __init__(self, path: str, counts: dict[str, int]) -> None:
        super().__init__(path)
        self._counts = counts
        counts[path] = 0

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self._counts[str(self.name)] += count or 0
        return count


class Progress(Disk):
    """A disk that knows how much of each file has been read, and shows it."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._bar: Any = None

    def open(self, path: str) -> IO[bytes]:
        return io.BufferedReader(_WatchedFile(path, self._counts))

    @contextmanager
    def local_copy(self, path: str) -> Iterator[str]:
        yield path
        if os.path.isfile(path):  # Its reader opened it unwatched, so it counts when it is done.
            self._counts[path] = os.path.getsize(path)

    def start(self, paths: Iterable[str]) -> None:
        self._counts.clear()
        total = sum(os.path.getsize(path) for path in set(paths) if os.path.isfile(path))
        with suppress(ImportError):  # Plain bytes need no extra, and then there is no bar.
            from tqdm import tqdm

            pause = TERMINAL_PAUSE if sys.stderr.isatty() else LOG_PAUSE
            self._bar = tqdm(
                desc="Tokenising",
                total=total or None,
                unit="B",
                unit_scale=True,
                mininterval=pause,
                miniters=0,
                delay=pause,
            )

    def show(self, num_examples: int) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"{num_examples:,} examples", refresh=False)
            self._bar.update(min(sum(self._counts.values()), self._bar.total or 0) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

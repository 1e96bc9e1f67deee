"""A cheap name for some content, which does not depend on where it is kept."""

import zlib
from collections.abc import Iterable

import numpy as np

from agnoload.files.open_files import DataFile
from agnoload.sources.cache import digest
from agnoload.sources.source import Source
from agnoload.sources.workers import map_files

_SAMPLED_ROWS = 4


def identity_of(files: Iterable[DataFile]) -> str:
    """Hash each file's size and both its ends."""
    files = list(files)
    remote = any(file.is_remote for file in files)
    return digest(map_files(lambda file: file.content_mark(), files, remote=remote))


def identity_of_rows(source: Source) -> str:
    """Hash the number of examples, and the numbers and texts in a few of them."""
    count, checksum = min(_SAMPLED_ROWS, len(source)), 0
    indices = np.linspace(0, len(source) - 1, count).astype(np.int64)
    if source.is_remote:
        source.will_read(indices)
    for index in indices.tolist():
        for value in source.read(index).values():
            if isinstance(value, np.ndarray | np.generic):
                checksum = zlib.crc32(value.tobytes(), checksum)
            elif isinstance(value, str | bytes):
                checksum = zlib.crc32(value.encode() if isinstance(value, str) else value, checksum)
    return digest(len(source), checksum)

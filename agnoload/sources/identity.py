"""A cheap name for the content of files, which does not depend on where they are."""

import zlib
from collections.abc import Iterable

from agnoload.files.open_files import DataFile
from agnoload.sources.cache import digest

_SAMPLE_BYTES = 4096


def identity_of(files: Iterable[DataFile]) -> str:
    """Hash each file's size and its first, middle and last 4 KiB."""
    marks = []
    for file in files:
        last = max(file.size - _SAMPLE_BYTES, 0)
        samples = [file.read(at, _SAMPLE_BYTES) for at in sorted({0, last // 2, last})]
        marks.append((file.size, zlib.crc32(b"".join(samples))))
    return digest(marks)

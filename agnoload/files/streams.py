"""Reading a file from start to end, through any compression."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from agnoload.files.locations import Location

# Each codec's magic number, and xopen's name for it. xopen's own test would take a text that starts
# with "BZh" for bz2, and does not know the skippable frame with which pzstd starts its files.
_CODECS = {
    "gzip": (rb"\x1f\x8b\x08", "gz"),
    "bz2": (rb"BZh\d(1AY&SY|\x17rE8P\x90)", "bz2"),
    "xz": (rb"\xfd7zXZ\0", "xz"),
    "zstd": (rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", "zst"),
}
_FIRST_BYTES = 4096


@contextmanager
def open_stream(path: Location) -> Iterator[IO[bytes]]:
    """The content of a file, unpacked if its first bytes say gzip, bz2, xz or zstd."""
    with path.open("rb") as file, unpacked(file, path) as content:
        yield content


@contextmanager
def unpacked(file: IO[bytes], name: object) -> Iterator[IO[bytes]]:
    """The content of an open file. Damaged compression raises a ValueError that gives `name`."""
    from xopen import xopen

    content: IO[bytes]
    content = raw = io.BufferedReader(_Explained(file, name))
    if codec := compression_of(raw.peek(10)):
        # A codec asks for half a megabyte to give one line.
        gradual = cast(IO[bytes], _Explained(raw, name, _FIRST_BYTES))
        content = xopen(gradual, "rb", threads=0, format=_CODECS[codec][1])
    with content:
        yield io.BufferedReader(_Explained(content, name), 2**16)


def compression_of(head: bytes) -> str | None:
    """The compression of a file that begins with these bytes.

    >>> compression_of(b"\\x1f\\x8b\\x08"), compression_of(b"BZh is how this text begins")
    ('gzip', None)
    """
    return next((name for name, (magic, _) in _CODECS.items() if re.match(magic, head)), None)


class _Explained(io.RawIOBase):
    """A view of a file. Each codec has error classes of its own, and all become one message.

    A read gives up to `first` bytes, or half as many as have been read if that is more.
    """

    def __init__(self, file: IO[bytes], name: object, first: int = sys.maxsize) -> None:
        self._file, self._name, self._first, self._done = file, name, first, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._file.read(min(len(buffer), max(self._done // 2, self._first)))
        except Exception as error:
            if isinstance(error, MemoryError | ValueError) or getattr(error, "errno", None):
                raise  # The disk or the bucket failed, not the content.
            raise ValueError(
                f"{self._name} is a truncated or corrupt compressed file ({error}). "
                "Download or copy it again."
            ) from None
        buffer[: len(data)] = data
        self._done += len(data)
        return len(data)

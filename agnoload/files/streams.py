"""Reading a file from start to end, through any compression."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from agnoload.files.locations import Location


@contextmanager
def open_stream(path: Location) -> Iterator[IO[bytes]]:
    """The content of a file, unpacked if its first bytes say gzip, bz2, xz or zstd."""
    with path.open("rb") as file, unpacked(file, path) as content:
        yield content


@contextmanager
def unpacked(file: IO[bytes], name: object) -> Iterator[IO[bytes]]:
    """The content of an open file. Damaged compression raises a ValueError that gives `name`."""
    with _open(io.BufferedReader(_Nameless(file))) as content:
        yield io.BufferedReader(_Explained(content, name), 2**16)


def is_compressed(head: bytes) -> bool:
    """Whether a file that begins with these bytes would be unpacked.

    >>> is_compressed(b"\\x1f\\x8b\\x08"), is_compressed(b"text")
    (True, False)
    """
    file = io.BufferedReader(io.BytesIO(head))
    return _open(file) is not file


def _open(file: "io.BufferedReader[Any]") -> IO[bytes]:
    from xopen import xopen

    # pzstd starts its files with a skippable frame, whose magic number xopen does not know.
    known = "zst" if file.peek(4).startswith(b"\x50\x2a\x4d\x18") else None
    return xopen(file, "rb", threads=0, format=known)


class _Nameless(io.RawIOBase):
    """A file without its name, since xopen would trust a wrong extension over the content."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Explained(_Nameless):
    """Unpacked content. Each codec has error classes of its own, and all become one message."""

    def __init__(self, file: IO[bytes], name: object) -> None:
        super().__init__(file)
        self._name = name

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except Exception as error:
            if isinstance(error, MemoryError | ValueError) or getattr(error, "errno", None):
                raise  # The disk or the bucket failed, not the content.
            raise ValueError(
                f"{self._name} is a truncated or corrupt compressed file ({error}). "
                "Download or copy it again."
            ) from None

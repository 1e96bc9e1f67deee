"""TFRecord framing: a u64 length, its masked CRC32C, the record, and the record's masked CRC32C."""

import array
import io
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache
from typing import Any, BinaryIO, Literal

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Ints, Ragged
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.open_files import DataFile
from agnoload.files.streams import unpacked
from agnoload.formats.index import IndexedFiles
from agnoload.sources.cache import Arrays, entry, fingerprint
from agnoload.sources.workers import run_jobs

MAX_RECORD_BYTES = 256 * 2**20

_HEADER = struct.Struct("<QI")
_OVERHEAD = _HEADER.size + 4

Compression = Literal["gzip", "zlib"]


@cache
def _crc32c() -> Callable[[bytes], int]:
    with needs_extra("records"):
        import google_crc32c
    value: Callable[[bytes], int] = google_crc32c.value
    return value


def masked_crc(data: bytes) -> int:
    masked: int = _masked(_crc32c()(data))
    return masked


def _masked(crc: Any) -> Any:
    """Takes an integer or an array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(record: bytes) -> bytes:
    length = len(record).to_bytes(8, "little")
    checksums = (masked_crc(each).to_bytes(4, "little") for each in (length, record))
    return b"".join([length, next(checksums), record, next(checksums)])


def starts_a_record(head: bytes) -> bool:
    """Whether these bytes begin with a length and its checksum."""
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == masked_crc(head[:8])


def compression_of(head: bytes) -> Compression | None:
    """How a TFRecord file that begins so is compressed. None if it is not, or is something else."""
    if starts_a_record(head):  # A length may happen to look like either magic number.
        return None
    kind: Compression = "gzip" if head.startswith(b"\x1f\x8b") else "zlib"
    try:
        inside = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(head, _HEADER.size)
    except zlib.error:
        return None
    return kind if not inside or starts_a_record(inside) else None


def no_random_access(path: PathLike | Location, compression: str) -> ValueError:
    return ValueError(
        f"{path} holds TFRecords compressed with {compression}, which can only be read in order. "
        "Decompress the file, or copy it into a store with `agnoload prepare`."
    )


def _damaged(path: PathLike | Location, number: int, what: str) -> ValueError:
    return ValueError(f"Record {number} of {path} is {what}. Copy the file or write it again.")


def _length(header: bytes, path: PathLike | Location, number: int) -> int:
    if len(header) < _HEADER.size:
        raise _damaged(path, number, "truncated")
    length, checksum = _HEADER.unpack(header)
    if checksum != masked_crc(header[:8]):
        raise _damaged(path, number, "corrupt: its length does not match its checksum")
    if length > MAX_RECORD_BYTES:
        raise ValueError(
            f"Record {number} of {path} has {length:,} bytes, and the limit is "
            f"{MAX_RECORD_BYTES:,}. Write it as several smaller records."
        )
    return int(length)


def _verified(header: bytes, stream: BinaryIO, path: PathLike | Location, number: int) -> bytes:
    """Read the record that follows a header, and verify both of its checksums."""
    record, footer = stream.read(_length(header, path, number)), stream.read(4)
    if len(footer) < 4:
        raise _damaged(path, number, "truncated")
    if int.from_bytes(footer, "little") != masked_crc(record):
        raise _damaged(path, number, "corrupt: it does not match its checksum")
    return record


def _find_records(file: DataFile) -> Arrays:
    """Where each record lies, with its frame."""
    edges, at, path = array.array("q", [0]), 0, file.path
    with file.scan() as read:
        if file.size and (compression := compression_of(read(0, 4096))):
            raise no_random_access(path, compression)
        while at < file.size:
            number = len(edges) - 1
            at += _OVERHEAD + _length(read(at, _HEADER.size), path, number)
            if at > file.size:
                raise _damaged(path, number, "truncated")
            edges.append(at)
    return {"starts": np.array(edges)[:-1], "lengths": np.diff(edges).astype(np.int32)}


class Shards(IndexedFiles):
    """TFRecord or ArrayRecord files. Workers share the walk from each record to the next."""

    def __init__(
        self, paths: Sequence[Location], folder: Location, walk: Callable[[DataFile], Arrays]
    ) -> None:
        files, self.fingerprint = [DataFile(path) for path in paths], fingerprint(paths)
        sizes = [file.size for file in files]
        super().__init__(
            files,
            entry(folder, "index", "records", self.fingerprint, walk.__name__),
            lambda: run_jobs(walk, files, sizes=sizes, label="Indexing records", unit="B"),
        )
        self.mean_bytes = sum(sizes) // max(len(self), 1) + 1


class TFRecordFiles(Shards):
    def __init__(self, paths: Sequence[Location], folder: Location) -> None:
        super().__init__(paths, folder, _find_records)

    def read(self, ids: Ints) -> list[bytes]:
        frames, records = map(io.BytesIO, self.pieces(ids, *self.records(ids))), []
        for frame, (file, number) in zip(frames, map(self.place, ids.tolist()), strict=True):
            header = frame.read(_HEADER.size)
            records.append(_verified(header, frame, self.files[file].path, number))
        return records

    def read_many(self, ids: Ints) -> Ragged | None:
        """Records as runs of bytes. None if one is damaged."""
        frames = self.take(ids, *self.records(ids))
        if not isinstance(frames, Ragged):
            frames = Ragged.end_to_end(frames.flatten(), frames.lengths)
        return unframed(frames)


def unframed(frames: Ragged) -> Ragged | None:
    """The records within these runs of bytes, or None unless all their checksums hold."""
    data, begins, sizes = frames.values, frames.starts + _HEADER.size, frames.lengths - _OVERHEAD
    if np.count_nonzero(sizes < 0):
        return None
    words, ends = np.ndarray(len(data) - 3, "<u4", data, 0, (1,)), begins + sizes
    crc, text = _crc32c(), data.tobytes()
    spans = zip(begins.tolist(), ends.tolist(), strict=True)
    of_records = np.fromiter(map(crc, [text[begin:end] for begin, end in spans]), np.int64)
    of_lengths = np.fromiter(map(_checksum_of_length, sizes.tolist()), np.int64)
    found = words[np.concatenate([begins - 12, begins - 8, begins - 4, ends])]
    expected = np.concatenate([sizes, np.zeros_like(sizes), of_lengths, _masked(of_records)])
    return Ragged(data, begins, sizes) if np.array_equal(found, expected) else None


@lru_cache(maxsize=2**14)
def _checksum_of_length(length: int) -> int:
    return masked_crc(length.to_bytes(8, "little"))


class _Inflated(io.RawIOBase):
    """A zlib stream, inflated no further than it is read. The standard library has only gzip's."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._inflater = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._inflater.eof:
            compressed = self._inflater.unconsumed_tail or self._file.read(2**16)
            if data := self._inflater.decompress(compressed, min(len(buffer), 2**20)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed and not self._inflater.eof:
                raise EOFError("the compressed stream ends early")
        if self._inflater.unused_data or self._file.read(1):
            raise zlib.error("there are bytes after the compressed stream")
        return 0


def iter_records(path: PathLike | Location) -> Iterator[bytes]:
    """Every record of a TFRecord file in order, verified, through any compression."""
    with locate(path).open("rb") as file, ExitStack() as stack:
        head = file.read(4096)
        file.seek(0)
        stream: Any = file
        if compression_of(head) == "zlib":
            stream = io.BufferedReader(_Inflated(file))
        elif not starts_a_record(head):
            stream = stack.enter_context(unpacked(file, path))
        number = 0
        try:
            while header := stream.read(_HEADER.size):
                yield _verified(header, stream, path, number)
                number += 1
        except (EOFError, zlib.error) as error:
            raise _damaged(path, number, f"truncated or corrupt: {error}") from None

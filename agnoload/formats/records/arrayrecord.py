"""ArrayRecord files, read by the array-record library, and their copies in the cache.

The library takes several microseconds for each record, which for a sentence is far longer than all
else that a batch needs. So short records are copied into TFRecords. The copies only save time, and
nothing depends on them.
"""

import logging
import os
import shutil
import struct
import tempfile
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Ints
from agnoload.files.open_files import DataFile
from agnoload.formats.records import tfrecord
from agnoload.sources.cache import entry, load_or_write
from agnoload.sources.workers import run_jobs

logger = logging.getLogger("agnoload")

MAGIC = bytes.fromhex("83af70d10d884a3f")

# The container is Riegeli: chunks, with a header of its own breaking in at every 64 KiB.
_BLOCK, _BLOCK_HEADER = 2**16, 24
_USABLE = _BLOCK - _BLOCK_HEADER
_CHUNK = struct.Struct("<8xQ8xQQ")  # Stored size, kind in a byte and then records, decoded size.


_SUFFIX = "records"
_Job = tuple[DataFile, Path, int]  # A file, the place of its copy, and the bytes that it may take.


def _damaged(path: object, what: str) -> ValueError:
    return ValueError(
        f"{path} is a truncated or corrupt ArrayRecord file: {what}. Copy it or write it again."
    )


def _after(position: int, size: int) -> int:
    """Where `size` bytes of a chunk end, counting the block headers among them."""
    return position + size + (size + (position + _USABLE - 1) % _BLOCK) // _USABLE * _BLOCK_HEADER


class RiegeliChunk(NamedTuple):
    begin: int  # The byte of the file at which it starts.
    end: int  # Where the next one starts.
    first: int  # The number of its first record.
    records: int


def _chunks(file: DataFile) -> Iterator[RiegeliChunk]:
    """Walk a file, and refuse a chunk that is too large. The footer is a chunk of records too.

    The library allocates whatever a chunk says that it decompresses to, and takes no limit.
    """
    at, seen = 0, 0
    with file.scan() as read:
        while at < file.size:
            header = bytearray(read(at, _after(at, _CHUNK.size) - at))
            if (boundary := -at % _BLOCK) < _CHUNK.size:
                del header[boundary : boundary + _BLOCK_HEADER]
            if len(header) < _CHUNK.size:
                raise _damaged(file.path, f"it ends near record {seen}")
            stored, counted, decoded = _CHUNK.unpack(header)
            records, end = counted >> 8, _after(at, _CHUNK.size + stored)
            if end > file.size or records > file.size:
                raise _damaged(file.path, f"it ends near record {seen}")
            if decoded > tfrecord.MAX_RECORD_BYTES:
                raise ValueError(
                    f"Record {seen} of {file.path} is in a group of {decoded:,} bytes, and the "
                    f"limit is {tfrecord.MAX_RECORD_BYTES:,}. Write smaller records, with "
                    "'group_size:1'."
                )
            # A chunk takes at least a byte for each record, and cannot end within a block header.
            padded = at + records
            end = max(end, padded + max(-padded % _BLOCK - _USABLE + 1, 0))
            if records:
                yield RiegeliChunk(at, end, seen, records)
            at, seen = end, seen + records


def walk(file: DataFile) -> Ints:
    """The number of records, how many of them the first chunk holds, and any index of chunks."""
    return _index_chunks(file) if file.is_remote else _count_records(file)


def _count_records(file: DataFile) -> Ints:
    groups = (chunk.records for chunk in _chunks(file))
    group = next(groups, 0)
    deque(groups, maxlen=0)
    count = file.reader(_Reader).count
    return np.array([count, min(group, count)], np.int64)


def _index_chunks(file: DataFile) -> Ints:
    """All that `ChunkIndex` needs to know of a remote file, as one vector for the cache."""
    chunks = np.fromiter(_chunks(file), np.dtype((np.int64, 4)))
    if len(chunks) < 2:
        raise _damaged(file.path, "it has no footer")
    # The last two chunks with records are the footer and the postscript, which points to it.
    begins, ends, firsts, _ = chunks[:-1].T
    tail = zlib.compress(file.read(int(begins[-1]), file.size))
    head = [firsts[-1], min(chunks[0, 3], firsts[-1]), len(begins)]
    words = np.frombuffer(tail + bytes(-len(tail) % 8), np.int64)
    found = np.concatenate([head, begins, ends, firsts, words], dtype=np.int64)
    if _SparseReader(file, ChunkIndex(found)).count != firsts[-1]:
        raise _damaged(file.path, "its footer does not fit its records")
    return found


class ChunkIndex:
    """Where the chunks of a remote file lie, and its footer, from what `walk` found."""

    def __init__(self, found: Ints) -> None:
        count = int(found[2])
        self._begins, self._ends, self._firsts = found[3 : 3 + 3 * count].reshape(3, count)
        self._tail = found[3 + 3 * count :]

    def range_of(self, number: int) -> tuple[int, int]:
        """The bytes of the chunk that holds a record."""
        chunk = self._firsts.searchsorted(number, "right") - 1
        return int(self._begins[chunk]), int(self._ends[chunk])

    def tail(self) -> tuple[int, bytes]:
        """Where the footer starts, and the file from there on."""
        return int(self._begins[-1]), zlib.decompressobj().decompress(self._tail.tobytes())


class _Reader:
    """Reads by seeking, which needs none of the library's threads: those do not survive a fork."""

    def __init__(self, path: object, local_name: str | None = None) -> None:
        with needs_extra("records"):
            from array_record.python.array_record_module import ArrayRecordReader

        self._path, self._name = path, local_name or str(path)
        self._lock = threading.RLock()
        self._reader: Any = None
        self.count = self._open(ArrayRecordReader)

    def _open(self, kind: Any) -> int:
        options = "readahead_buffer_size:0,max_parallelism:0"
        try:
            self._reader = kind(self._name, options, file_reader_buffer_size=2**15)
            if not self._reader.ok():
                self._reader.close()  # This is what raises the reason.
            return int(self._reader.num_records())
        except (RuntimeError, UnicodeDecodeError) as error:
            raise _damaged(self._path, str(error)) from None

    def read(self, number: int) -> bytes:
        with self._lock:
            try:
                self._reader.seek(number)
                return bytes(self._reader.read())
            except (RuntimeError, IndexError, UnicodeDecodeError) as error:
                self._open(type(self._reader))  # After one failure a reader refuses every record.
                raise _damaged(self._path, f"record {number} cannot be read ({error})") from None


class _SparseReader(_Reader):
    """Reads a remote file by range, although the library takes only the name of a local one.

    It is given an empty file of the same size, in memory, into which each chunk is put just before
    it is read. So the library still does all the decoding, and checks every hash.
    """

    def __init__(self, file: DataFile, index: ChunkIndex) -> None:
        self._size, self._index = file.size, index
        if hasattr(os, "memfd_create"):
            self._sparse: Any = FileIO(os.memfd_create("agnoload"), "r+")
        else:
            self._sparse = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._sparse.close)
        super().__init__(file.path, f"/dev/fd/{self._sparse.fileno()}")

    def _hold(self, offset: int, data: bytes | memoryview) -> None:
        self._sparse.truncate(0)
        self._sparse.truncate(self._size)
        os.pwrite(self._sparse.fileno(), data, offset)

    def _open(self, kind: Any) -> int:
        self._hold(*self._index.tail())
        return super()._open(kind)

    def read_from(self, offset: int, chunk: memoryview, number: int) -> bytes:
        with self._lock:
            self._hold(offset, chunk)
            return self.read(number)


def read_record(file: DataFile, number: int) -> bytes:
    return file.reader(_Reader).read(number)


def iter_records(file: DataFile) -> Iterator[bytes]:
    reader = file.reader(_Reader)
    return map(reader.read, range(reader.count))


def read_remote_record(file: DataFile, index: ChunkIndex, number: int) -> bytes:
    begin, end = index.range_of(number)
    reader = file.reader(lambda _: _SparseReader(file, index))
    return reader.read_from(begin, file.piece(begin, end), number)


def warn_of_groups(path: object, group: int) -> None:
    logger.warning(
        "%s keeps %d or more records in a group, so each random read decompresses them all. "
        "Write it with 'group_size:1', or copy it into a store.",
        path,
        group,
    )


class _TooLargeError(Exception):
    """A copy has outgrown its share of the limit."""


def copy_paths(folder: Path, fingerprint: str, count: int) -> list[Path]:
    return [entry(folder, _SUFFIX, fingerprint, number) for number in range(count)]


def make_copies(files: Sequence[DataFile], paths: Sequence[Path], limit: int) -> None:
    """Copy all the files, unless the copies in their folder would then take over `limit` bytes."""
    folder, sizes = paths[0].parent, [file.size for file in files]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = set(folder.glob(f"_*.{_SUFFIX}")) - set(paths)
        room = limit - sum(path.stat().st_size for path in others)
        room, total = min(room, shutil.disk_usage(folder).free // 2), sum(sizes)
        if total <= room:
            jobs = [(f, path, room * f.size // total) for f, path in zip(files, paths, strict=True)]
            run_jobs(_copy, jobs, sizes=sizes, label="Copying records", unit="B")
    except (OSError, _TooLargeError) as error:
        logger.info("No copy of %s is kept in %s: %r.", files[0].path, folder, error)
        for path in paths:
            with suppress(OSError):
                path.unlink()


def _copy(job: _Job) -> None:
    file, path, limit = job

    def write(copy: BinaryIO) -> None:
        size = 0
        for record in iter_records(file):
            size += copy.write(tfrecord.framed(record))
            if size > limit:
                raise _TooLargeError

    load_or_write(path, Path.stat, write)

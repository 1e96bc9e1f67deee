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
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Ints, Ragged
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.formats.format import corrupt_file
from agnoload.formats.records import tfrecord
from agnoload.sources.cache import Arrays, entry, load_or_write, local_folder
from agnoload.sources.workers import run_jobs

logger = logging.getLogger("agnoload")

MAGIC = bytes.fromhex("83af70d10d884a3f")

# The container is Riegeli: chunks, with a header of its own breaking in at every 64 KiB.
_BLOCK, _BLOCK_HEADER = 2**16, 24
_USABLE = _BLOCK - _BLOCK_HEADER
_CHUNK = struct.Struct("<8xQ8xQQ")  # Stored size, kind in a byte and then records, decoded size.

_SHORT_BYTES = 4096  # Records up to this mean size take longer to fetch than to decode.


def _after(position: int, size: int) -> int:
    """Where `size` bytes of a chunk end, counting the block headers among them."""
    return position + size + (size + (position + _USABLE - 1) % _BLOCK) // _USABLE * _BLOCK_HEADER


def _chunks(file: DataFile) -> Iterator[tuple[int, int, int]]:
    """The start, the length and the number of records of each chunk that has any.

    The library allocates whatever a chunk says that it decompresses to, and takes no limit.
    """
    at, seen = 0, 0
    with file.scan() as read:
        while at < file.size:
            header = bytearray(read(at, _after(at, _CHUNK.size) - at))
            if (boundary := -at % _BLOCK) < _CHUNK.size:
                del header[boundary : boundary + _BLOCK_HEADER]
            stored, counted, decoded = _CHUNK.unpack(header.ljust(_CHUNK.size, b"\0"))
            records, end = counted >> 8, _after(at, _CHUNK.size + stored)
            if end > file.size or records > file.size:
                raise corrupt_file(file.path, f"it ends near record {seen}")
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
                yield at, end - at, records
            at, seen = end, seen + records


def _find_chunks(file: DataFile) -> Arrays:
    """Where the chunk of each record lies. A remote file's footer is kept too, compressed."""
    starts, lengths, counts = np.fromiter(_chunks(file), np.dtype((np.int64, 3))).T
    if len(counts) < 2:  # The last two are the footer and the postscript, which points to it.
        raise corrupt_file(file.path, "it has no footer")
    packed = zlib.compress(file.read(starts.item(-2), file.size)) if file.is_remote else b""
    footer, counts = np.frombuffer(packed + bytes(-len(packed) % 8), np.int64), counts[:-2]
    reader = _SparseReader(file, footer) if file.is_remote else file.reader(_Reader)
    if reader.count != counts.sum():
        raise corrupt_file(file.path, "its footer does not fit its records")
    found = {"starts": starts[:-2].repeat(counts), "lengths": lengths[:-2].repeat(counts)}
    return found | {"footer": footer, "group": counts[:1]}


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
            raise corrupt_file(self._path, error) from None

    def read(self, number: int) -> bytes:
        with self._lock:
            try:
                self._reader.seek(number)
                return bytes(self._reader.read())
            except (RuntimeError, IndexError, UnicodeDecodeError) as error:
                self._open(type(self._reader))  # After one failure a reader refuses every record.
                cause = f"record {number} cannot be read ({error})"
                raise corrupt_file(self._path, cause) from None


class _SparseReader(_Reader):
    """Reads a remote file by range, although the library takes only the name of a local one.

    It is given an empty file of the same size, in memory, into which each chunk is put just before
    it is read. So the library still does all the decoding, and checks every hash.
    """

    def __init__(self, file: DataFile, footer: Ints) -> None:
        self._size, self._footer = file.size, footer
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
        footer = zlib.decompressobj().decompress(self._footer.tobytes())
        self._hold(self._size - len(footer), footer)
        return super()._open(kind)

    def read_from(self, offset: int, chunk: memoryview, number: int) -> bytes:
        with self._lock:
            self._hold(offset, chunk)
            return self.read(number)


class ArrayRecordFiles(tfrecord.Shards):
    """The `starts` and `lengths` of a record are those of its chunk."""

    def __init__(self, paths: Sequence[Location], folder: Location) -> None:
        super().__init__(paths, folder, _find_chunks)
        grouped = [n for n in range(len(paths)) if (self.of_file(n, "group") > 1).any()]
        if grouped:
            logger.warning(
                "%s keeps records in groups, so each random read decompresses a whole one. "
                "Write it with 'group_size:1', or copy it into a store.",
                paths[grouped[0]],
            )
        self._is_worth_copying = self.mean_bytes <= _SHORT_BYTES or bool(grouped)
        self._folder = local_folder(folder)
        self._copies = self._open_copies()

    def prefetch(self, ids: Ints, starts: Ints, lengths: Ints) -> None:
        if self.is_remote:  # Local records may well be read from their copies.
            super().prefetch(ids, starts, lengths)

    def read(self, ids: Ints) -> list[bytes]:
        shards = self.files_of(ids)
        numbers = ids - self.edges[shards]
        return list(map(self._record, ids.tolist(), shards.tolist(), numbers.tolist()))

    def _record(self, index: int, shard: int, number: int) -> bytes:
        if not (file := self.files[shard]).is_remote:
            return file.reader(_Reader).read(number)
        start = self.index["starts"].item(index)
        chunk = file.piece(start, start + self.index["lengths"].item(index))
        reader = file.reader(lambda _: _SparseReader(file, self.of_file(shard, "footer")))
        return reader.read_from(start, chunk, number)

    def read_many(self, ids: Ints) -> Ragged:
        """Records as runs of bytes, from the copies if they are there and sound."""
        with suppress(OSError, ValueError):  # The cache may be cleared at any time.
            if found := self._copies is not None and self._copies.read_many(ids):
                return found
        records = self.read(ids)
        sizes = np.array(list(map(len, records)), np.int64)
        return Ragged.end_to_end(np.frombuffer(b"".join(records), np.uint8), sizes)

    def _copy_paths(self) -> list[Path]:
        return [entry(self._folder, "records", self.fingerprint, n) for n in range(len(self.files))]

    def _open_copies(self) -> tfrecord.TFRecordFiles | None:
        try:
            copies = tfrecord.TFRecordFiles(self._copy_paths(), self._folder)
        except (OSError, ValueError):  # They are missing or damaged.
            return None
        return copies if copies.counts == self.counts else None

    def keep_plain_copy(self, limit: int) -> None:
        """Copy all the files, unless the copies in the cache would then take over `limit` bytes."""
        if self._copies is not None or not self._is_worth_copying:
            return
        folder, paths, sizes = self._folder, self._copy_paths(), [file.size for file in self.files]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            taken = sum(path.stat().st_size for path in set(folder.glob("_*.records")) - set(paths))
            room = min(limit - taken, shutil.disk_usage(folder).free // 2)
            if sum(sizes) <= room:
                jobs = list(zip(self.files, paths, strict=True))
                copy = partial(_copy, growth=room / sum(sizes))
                run_jobs(copy, jobs, sizes=sizes, label="Copying records", unit="B")
        except OSError as error:
            logger.info("No copy of %s is kept in %s: %s.", self.files[0].path, folder, error)
            for path in paths:
                with suppress(OSError):
                    path.unlink()
        self._copies = self._open_copies()


def _copy(job: tuple[DataFile, Path], growth: float) -> None:
    """Write a file's records as TFRecords, which may take `growth` times as many bytes."""
    file, path = job

    def write(copy: BinaryIO) -> None:
        reader, left = file.reader(_Reader), growth * file.size
        for number in range(reader.count):
            if (left := left - copy.write(tfrecord.framed(reader.read(number)))) < 0:
                raise OSError("it would outgrow its share of the limit")

    load_or_write(path, Path.stat, write)

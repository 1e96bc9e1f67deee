"""ArrayRecord files, read by the array-record library."""

import logging
import struct
import threading
from pathlib import Path
from typing import Any

import numpy as np

from agnoload.extras import needs_extra
from agnoload.files.open_files import DataFile
from agnoload.ragged import Ints
from agnoload.sources.records import tfrecord

logger = logging.getLogger("agnoload")

MAGIC = bytes.fromhex("83af70d10d884a3f")

# The container is Riegeli: chunks, with a header of its own breaking in at every 64 KiB.
_BLOCK, _BLOCK_HEADER = 2**16, 24
_USABLE = _BLOCK - _BLOCK_HEADER
_CHUNK = struct.Struct("<8xQ8xQQ")  # Stored size, kind in a byte and then records, decoded size.


def _damaged(path: Path, what: str) -> ValueError:
    return ValueError(
        f"{path} is a truncated or corrupt ArrayRecord file: {what}. Copy it or write it again."
    )


def _after(position: int, size: int) -> int:
    """Where `size` bytes of a chunk end, counting the block headers among them."""
    return position + size + (size + (position + _USABLE - 1) % _BLOCK) // _USABLE * _BLOCK_HEADER


def count_records(file: DataFile) -> Ints:
    """The number of records and the largest group of them, once no chunk is found too large.

    The library allocates whatever a chunk says that it decompresses to, and takes no limit.
    """
    data, at, seen, group = file.bytes().data, 0, 0, 0
    while at < file.size:
        header = bytearray(data[at : _after(at, _CHUNK.size)])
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
                f"Record {seen} of {file.path} is in a group of {decoded:,} bytes, and the limit "
                f"is {tfrecord.MAX_RECORD_BYTES:,}. Write smaller records, with 'group_size:1'."
            )
        seen += records
        if not group:  # Later chunks include the footer, which has a record for each chunk.
            group = records
        # A chunk takes at least a byte for each record, and cannot end within a block header.
        padded = at + records
        at = max(end, padded + max(-padded % _BLOCK - _USABLE + 1, 0))
    count = file.reader(_Reader).count
    return np.array([count, min(group, count)], np.int64)


class _Reader:
    """Reads by seeking, which needs none of the library's threads: those do not survive a fork."""

    def __init__(self, path: Path) -> None:
        with needs_extra("records"):
            from array_record.python.array_record_module import ArrayRecordReader

        self._path, self._lock = path, threading.Lock()
        self._reader: Any = None
        self.count = self._open(ArrayRecordReader)

    def _open(self, kind: Any) -> int:
        options = "readahead_buffer_size:0,max_parallelism:0"
        try:
            self._reader = kind(str(self._path), options, file_reader_buffer_size=2**15)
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


def read_record(file: DataFile, number: int) -> bytes:
    return file.reader(_Reader).read(number)


def warn_of_groups(path: Path, group: int) -> None:
    logger.warning(
        "%s keeps %d or more records in a group, so each random read decompresses them all. "
        "Write it with 'group_size:1', or copy it into a store.",
        path,
        group,
    )

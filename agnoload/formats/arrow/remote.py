"""An Arrow file in cloud storage, too large to keep, read by exact ranges.

Arrow lays the numbers of a list end to end, so each row of a column is one range of the file.
To find those ranges, the file is rebuilt in memory with zeros in place of its data: pyarrow needs
only the small message before each batch to say where every buffer lies. The list offsets are then
fetched, and what they say is kept in the cache.
"""

import mmap
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from agnoload.core.ragged import Ints
from agnoload.core.source import Cost, Lengths, no_sequences
from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import ArraySource
from agnoload.formats.arrow.column import bounds_of, has_offsets, storage_of
from agnoload.formats.arrow.table import (
    ChosenColumns,
    naming_damage,
    unfinished_stream,
)
from agnoload.formats.format import corrupt_file
from agnoload.sources.cache import Arrays, cached_arrays, entry, fingerprint
from agnoload.sources.selection import Names

_MESSAGE_BYTES = 2048  # Enough for most messages, so that each takes one request.


class NeedsWholeFileError(Exception):
    """The chosen columns cannot be read by range. The argument says why."""


class RemoteArrowFile(ChosenColumns, ArraySource):
    """Numbers, and lists of numbers, of an uncompressed Arrow file or stream."""

    def __init__(self, file: DataFile, names: Names | None, folder: Location) -> None:
        self._file, self.cost = file, Cost.NETWORK
        with naming_damage(file.path):
            schema = _Outline(file).schema()
        super().__init__(str(file.path), schema, 0, names)
        for name, field in self.types.items():
            if field.dtype is None or field.dtype.kind == "b" or field.shape:
                raise NeedsWholeFileError(f"the column {name!r}, which features= could leave out")
        key = entry(folder, "index", "Arrow rows", fingerprint([file.path]), self.paths)
        self._index = cached_arrays(key, self._find_rows)
        self._size = int(self._index["rows"][0])

    def _find_rows(self) -> Arrays:
        """For each column, the element of the file at which each row starts, and its length."""
        outline = _Outline(self._file)
        with naming_damage(self._file.path):
            table = outline.table()
        index = {"rows": np.array([table.num_rows], np.int64)}
        for name, column in self.columns_of(table).items():
            chunks = [storage_of(chunk) for chunk in column.chunks if len(chunk)]
            outline.fetch([c.buffers()[1] for c in chunks if has_offsets(c)])
            spans = [np.zeros((2, 0), np.int64), *(outline.rows(chunk, name) for chunk in chunks)]
            starts, lengths = np.concatenate(spans, axis=1)
            index |= {f"starts/{name}": starts, f"lengths/{name}": lengths.astype(np.int32)}
        return index

    def find_lengths(self) -> Lengths:
        names = [name for name, field in self.types.items() if field.follows]
        if not names:
            raise no_sequences(self.where, self.types)
        return {name: self._index[f"lengths/{name}"] for name in names}

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        dtype = np.dtype(self.types[name].dtype)
        array = FileArray(self._file, dtype, (self._file.size // dtype.itemsize,))
        lengths = self._index[f"lengths/{name}"][ids].astype(np.int64)
        return array, self._index[f"starts/{name}"][ids], lengths


class _Outline:
    """Memory as large as a file, in which only the parts that were fetched take up room."""

    def __init__(self, file: DataFile) -> None:
        self._file, self._memory = file, mmap.mmap(-1, max(file.size, 1))
        self._buffer = pa.py_buffer(self._memory)
        self._fill(0, 8)
        self._first = 8 if self._memory[:6] == b"ARROW1" else 0  # A file has a stream inside.

    def _fill(self, offset: int, size: int) -> None:
        data = self._file.read(offset, size)
        self._memory[offset : offset + len(data)] = data

    def _messages(self) -> Iterator[pa.Message]:
        """Fetch each message in turn, but not the data that follow it."""
        reader = pa.BufferReader(self._buffer)
        reader.seek(self._first)
        while True:
            at = reader.tell()
            self._fill(at, _MESSAGE_BYTES)
            prefix = self._memory[at : at + 8]
            if len(prefix) < 8 or prefix[:4] != b"\xff" * 4:
                if self._first:
                    raise NeedsWholeFileError("a layout that only its footer describes")
                if not at:
                    raise NeedsWholeFileError("the stream format from before Arrow 0.15")
                raise unfinished_stream(self._file.path)
            if not (size := int.from_bytes(prefix[4:], "little")):
                return
            self._fill(at + _MESSAGE_BYTES, min(8 + size - _MESSAGE_BYTES, 2**26))
            yield pa.ipc.read_message(reader)

    def schema(self) -> pa.Schema:
        next(self._messages(), None)
        # Not `read_schema`, which crashes on a message of another kind.
        return pa.ipc.open_stream(self._buffer[self._first :]).schema

    def table(self) -> pa.Table:
        """The table with all its buffers in place, and zeros in them."""
        for _ in self._messages():
            pass
        try:
            table = pa.ipc.open_stream(self._buffer[self._first :]).read_all()
            table.validate()
        except (pa.ArrowException, OSError):  # Zeros are no valid compressed data.
            raise NeedsWholeFileError("compression") from None
        return table

    def _offset_of(self, buffer: pa.Buffer) -> int:
        offset: int = buffer.address - self._buffer.address
        if not 0 <= offset <= self._file.size - buffer.size:
            raise NeedsWholeFileError("compression")
        return offset

    def fetch(self, buffers: Sequence[pa.Buffer]) -> None:
        spans = [(at, at + b.size) for b in buffers if b.size for at in [self._offset_of(b)]]
        for first in range(0, len(spans), 256):
            some = spans[first : first + 256]
            for (begin, end), pending in zip(some, self._file.start_reading(some), strict=True):
                self._memory[begin:end] = pending()

    def rows(self, chunk: pa.Array, name: str) -> Ints:
        """The element of the file at which each row of a chunk starts, and the rows' lengths."""
        values = chunk.values if chunk.type.num_fields else chunk
        if chunk.null_count or values.null_count:
            raise NeedsWholeFileError(f"nulls in {name!r}")
        bounds = bounds_of(chunk)
        if bounds[0] < 0 or bounds[-1] > len(values) or (np.diff(bounds) < 0).any():
            raise corrupt_file(self._file.path, "the offsets of a list point outside its values")
        width = values.type.bit_width // 8
        first, rest = divmod(self._offset_of(values.buffers()[1]) if len(values) else 0, width)
        if rest:
            raise NeedsWholeFileError("buffers that are not aligned")
        return np.stack([first + bounds[:-1], np.diff(bounds)])

"""Parquet and compressed Arrow files, read through an uncompressed Arrow copy in the cache.

To reach one row of these, a whole group of rows must be decoded. So the chosen columns of a file
are converted once, when its lengths or a row are first asked for. Iterating needs no copy.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from agnoload.core.source import Example, Lengths, blocks
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import identity_of
from agnoload.formats.arrow.column import Guard
from agnoload.formats.arrow.remote import NeedsWholeFileError, RemoteArrowFile
from agnoload.formats.arrow.table import (
    ArrowFile,
    ArrowSource,
    ChosenColumns,
    Columns,
    guard_of,
    map_table,
    naming_damage,
    open_batches,
)
from agnoload.formats.copies import cached_copy
from agnoload.formats.format import Files, Opened, Options, corrupt_file, order_of
from agnoload.sources.cache import digest, fingerprint
from agnoload.sources.join import Join, join
from agnoload.sources.selection import Names
from agnoload.sources.workers import map_files, num_cores, progress

_BATCH_BYTES = 16 * 2**20
_MAX_THREADS = 8


@dataclass(frozen=True)
class RowGroup:
    """Rows that are stored and decoded together.

    Attributes:
        number: The group's place in the file, from 0.
        first_row: How many rows come before it.
        num_rows: How many it holds.
        row_bytes: The mean size of a row in the columns that were asked for, once decompressed.
    """

    number: int
    first_row: int
    num_rows: int
    row_bytes: int


class ParquetReader:
    """Reads an open file in order, with page checksums verified. `name` is for errors."""

    def __init__(self, stream: IO[bytes] | pa.BufferReader, name: object) -> None:
        self._name = name
        with naming_damage(name):
            self._file = parquet.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            self.schema = self._file.schema_arrow
            metadata = self._file.metadata
            self._groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
            # Some writers leave the footer's own total at 0, and readers go by the groups.
            self.num_rows: int = sum(group.num_rows for group in self._groups)
        if metadata.num_rows not in (0, self.num_rows) or any(g.num_rows < 0 for g in self._groups):
            counts = f"it has {self.num_rows:,} rows, and says that it has {metadata.num_rows:,}"
            raise corrupt_file(name, counts)

    def row_groups(self, columns: Sequence[str]) -> list[RowGroup]:
        """The groups of the file, measured in these top-level columns."""
        prefixes = tuple(f"{column}." for column in columns)
        found, first_row = [], 0
        with naming_damage(self._name):
            for number, group in enumerate(self._groups):
                size = sum(
                    chunk.total_uncompressed_size
                    for chunk in map(group.column, range(group.num_columns))
                    if f"{chunk.path_in_schema}.".startswith(prefixes)
                )
                row_bytes = max(size, 0) // max(group.num_rows, 1)
                found.append(RowGroup(number, first_row, group.num_rows, row_bytes))
                first_row += group.num_rows
        return found

    def batches(
        self, group: RowGroup, columns: Sequence[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        """These columns of one group, as record batches of at most `rows` rows."""
        count, place = 0, f"in the {group.num_rows:,} rows from row {group.first_row}"
        with naming_damage(self._name, place):
            unread = self._list_values(group, columns)
            # No threads of pyarrow's own: callers read several files side by side instead.
            for batch in self._file.iter_batches(rows, [group.number], columns, use_threads=False):
                batch.validate()
                count += batch.num_rows
                for name in unread:  # An empty list is stored as one value too.
                    unread[name] -= np.maximum(np.diff(batch[name].offsets.to_numpy()), 1).sum()
                yield batch.select(columns)
        if count != group.num_rows:
            raise corrupt_file(self._name, f"only {count:,} are there {place}")
        for name, values in unread.items():
            if values:  # pyarrow stops at the last row, whether or not values are left.
                raise corrupt_file(self._name, f"the lists of {name!r} do not add up {place}")

    def _list_values(self, group: RowGroup, columns: Sequence[str]) -> dict[str, int]:
        """How many values the group says it has, in each column that holds lists of integers."""
        stored = self._groups[group.number]
        chunks = [stored.column(number) for number in range(stored.num_columns)]
        found = {}
        for field in self.schema:
            is_list = isinstance(field.type, pa.ListType | pa.LargeListType)
            if field.name in columns and is_list and pa.types.is_integer(field.type.value_type):
                own = [c for c in chunks if c.path_in_schema.startswith(f"{field.name}.")]
                if len(own) == 1:
                    found[field.name] = own[0].num_values
        return found


class ConvertedFile(ArrowSource):
    """A compressed Arrow file. `ParquetFile` differs only in how it reads batches in order."""

    def __init__(
        self, file: DataFile, schema: pa.Schema, size: int, names: Names | None, folder: Location
    ) -> None:
        super().__init__(str(file.path), schema, size, names)
        self._file = file
        self._wanted = sorted({path[0] for path in self.paths.values()})
        self._schema = pa.schema([schema.field(name) for name in self._wanted])
        self._folder = folder

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "guard": Guard()}  # The copy may be made again.

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        self._file.check_unchanged()
        with naming_damage(self._file.path):
            for batch in open_batches(self._file)[1]:
                batch.validate()
                yield batch.select(self._wanted)
                self._file.check_unchanged()

    def __iter__(self) -> Iterator[Example]:
        first = 0
        for batch in self._read_batches():
            columns = Columns(self.columns_of(pa.Table.from_batches([batch])), self.where)
            for rows in blocks(batch.num_rows, 64):
                self._file.check_unchanged()
                yield from columns.examples(rows, first + rows, self.locate)
            first += batch.num_rows

    def _write_copy(self, file: BinaryIO) -> None:
        with pa.ipc.new_stream(file, self._schema) as writer:
            for batch in self._read_batches():
                writer.write_batch(batch)

    def _load_copy(self, copy: DataFile) -> pa.Table:
        table = map_table(copy)
        if table.num_rows != len(self) or table.column_names != self._wanted:
            raise corrupt_file(copy.path, f"it is not a copy of {self.where}")
        self.guard = guard_of(copy, table)
        return table

    def load(self) -> pa.Table:
        return cached_copy(
            self._file, self._folder, "arrow", self._wanted, self._load_copy, self._write_copy
        )

    def find_identity(self) -> str:
        paths = [path for name, path in self.paths.items() if name not in self.unasked]
        return digest(identity_of([self._file]), paths)


class ParquetFile(ConvertedFile):
    def __init__(self, file: DataFile, names: Names | None, folder: Location) -> None:
        reader = _open_parquet(file)
        super().__init__(file, reader.schema, reader.num_rows, names, folder)

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        reader = _open_parquet(self._file)
        for group in reader.row_groups(self._wanted):
            rows = min(max(_BATCH_BYTES // (group.row_bytes + 1), 1), 8192)
            for batch in reader.batches(group, self._wanted, rows):
                yield batch
                self._file.check_unchanged()


def _open_parquet(file: DataFile) -> ParquetReader:
    file.check_unchanged()
    return ParquetReader(
        file.open() if file.is_remote else pa.BufferReader(pa.py_buffer(file.bytes())),
        file.path,
    )


def _open_arrow(file: DataFile, names: Names | None, folder: Location) -> ChosenColumns:
    """Map an Arrow file, or convert it if it is compressed and would be unpacked into memory."""
    try:
        file.check_fits("Arrow")
    except ValueError:
        try:
            return RemoteArrowFile(file, names, folder)
        except NeedsWholeFileError as cause:
            reason = str(cause)
        file.check_fits(f"An Arrow file with {reason}")
    with naming_damage(file.path):
        schema, batches = open_batches(file)
        first = next((batch for batch in batches if batch.num_rows), None)
        start = file.bytes().ctypes.data
        buffers = [b for column in first.columns for b in column.buffers() if b] if first else []
        if all(start <= buffer.address < start + file.size for buffer in buffers):
            return ArrowFile(file, names)
        size = sum(batch.num_rows for batch in open_batches(file)[1])
    return ConvertedFile(file, schema, size, names, folder)


class ConvertedFiles(Join):
    """Converts its files side by side when the lengths of all are asked for."""

    def find_lengths(self) -> Lengths:
        pool = ThreadPoolExecutor(min(num_cores(), _MAX_THREADS))
        try:
            with progress("Converting to Arrow", len(self), " rows") as advance:
                converted = pool.map(lambda part: part.lengths, self.parts)
                for part, _ in zip(self.parts, converted, strict=True):
                    advance(len(part))
        finally:
            pool.shutdown(cancel_futures=True)
        return super().find_lengths()


def open_tables(paths: Files, options: Options, is_parquet: bool) -> Opened:
    """Open Parquet files, or else Arrow files."""
    files = [DataFile(path) for path in paths]  # All first: their total size decides how to read.
    opener = ParquetFile if is_parquet else _open_arrow
    parts = map_files(
        lambda file: opener(file, options.names, options.cache), files, remote=files[0].is_remote
    )
    source = join(parts)
    if isinstance(source, Join) and any(isinstance(part, ConvertedFile) for part in parts):
        source = ConvertedFiles(source.parts, source.fields)
    return Opened(source, lambda: fingerprint(paths), order_of(paths, parts))

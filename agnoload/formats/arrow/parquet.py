"""Parquet and compressed Arrow files, read through an uncompressed Arrow copy in the cache.

To reach one row of these, a whole group of rows must be decoded. So the chosen columns of a file
are converted once, when its lengths or a row are first asked for. Iterating needs no copy.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from agnoload.core.source import (
    Example,
    Lengths,
    Source,
)
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import identity_of
from agnoload.formats.arrow.ipc import corrupt_file, map_table, naming_damage, open_batches
from agnoload.formats.arrow.parquet_reader import ParquetReader
from agnoload.formats.arrow.remote import NeedsWholeFileError, RemoteArrowFile
from agnoload.formats.arrow.table import ArrowFile, ArrowSource, ChosenColumns
from agnoload.formats.copies import cached_copy
from agnoload.sources.cache import digest
from agnoload.sources.join import Join, join
from agnoload.sources.selection import (
    Names,
)
from agnoload.sources.workers import map_files, num_cores, progress

_BATCH_BYTES = 16 * 2**20
_MAX_THREADS = 8


class ConvertedFile(ArrowSource):
    """A compressed Arrow file. `ParquetFile` differs only in how it reads batches in order."""

    def __init__(
        self, file: DataFile, schema: Any, size: int, names: Names | None, folder: Location
    ) -> None:
        super().__init__(str(file.path), schema, size, names)
        self._file = file
        self._wanted = sorted({path[0] for path in self.paths.values()})
        self._schema = pa.schema([schema.field(name) for name in self._wanted])
        self._folder = folder

    def _read_batches(self) -> Iterator[Any]:
        with naming_damage(self._file.path):
            for batch in open_batches(self._file)[1]:
                batch.validate()
                yield batch.select(self._wanted)

    def __iter__(self) -> Iterator[Example]:
        index = 0
        for batch in self._read_batches():
            columns = self.columns_of(pa.Table.from_batches([batch]))
            numeric = self.numeric_among(columns)
            for row in np.arange(batch.num_rows)[:, None]:
                yield self.example_at(columns, numeric, row, index)
                index += 1

    def _write_copy(self, file: BinaryIO) -> None:
        with pa.ipc.new_stream(file, self._schema) as writer:
            for batch in self._read_batches():
                writer.write_batch(batch)

    def _load_copy(self, path: Path) -> Any:
        table = map_table(DataFile(path))
        if table.num_rows != len(self) or table.column_names != self._wanted:
            raise corrupt_file(path, f"it is not a copy of {self.where}")
        return table

    def load(self) -> Any:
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

    def _read_batches(self) -> Iterator[Any]:
        reader = _open_parquet(self._file)
        for group in reader.row_groups(self._wanted):
            rows = min(max(_BATCH_BYTES // (group.row_bytes + 1), 1), 8192)
            yield from reader.batches(group, self._wanted, rows)


def _open_parquet(file: DataFile) -> ParquetReader:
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


def open_tables(
    paths: Sequence[Location], is_parquet: bool, names: Names | None, folder: Location
) -> Sequence[Source]:
    """One source for each Parquet file, or else for each Arrow file."""
    files = [DataFile(path) for path in paths]  # All first: their total size decides how to read.
    opener = ParquetFile if is_parquet else _open_arrow
    return map_files(lambda file: opener(file, names, folder), files, remote=files[0].is_remote)


def join_tables(parts: Sequence[Source]) -> Source:
    joined = join(parts)
    if isinstance(joined, Join) and any(isinstance(part, ConvertedFile) for part in parts):
        return ConvertedFiles(joined.parts, joined.fields)
    return joined

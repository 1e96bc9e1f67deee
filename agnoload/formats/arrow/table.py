"""Arrow tables as sources: in memory, mapped from a file, or behind a Hugging Face `Dataset`.

Lengths come from the list offsets, and numbers are read in place.
"""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from agnoload.core.fields import Fields, renamed_field
from agnoload.core.ragged import Column, Ints, Ragged
from agnoload.core.source import Example, Lengths, Source, Spans, no_sequences, split_examples
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import identity_of_rows
from agnoload.formats.arrow.column import Guard, field_of, has_offsets, null_rows, numeric_column
from agnoload.formats.format import corrupt_file
from agnoload.formats.json_columns import has_json, tag_json
from agnoload.sources.examples import fields_of
from agnoload.sources.selection import Names, is_wanted, masks_beside, resolve

if TYPE_CHECKING:
    from datasets import Dataset

ArrowColumns = Mapping[str, pa.ChunkedArray]

_UNGUARDED = Guard()
_FEW_FILES, _WATCHING_SHARE = 4, 0.02
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def unfinished_stream(path: object) -> ValueError:
    return ValueError(
        f"{path} is an Arrow stream with no end marker. Either it is truncated, so copy it again, "
        "or its writer was never closed. To read the rows that are there, pass "
        "pyarrow.ipc.open_stream(path).read_all() to open_source."
    )


@contextmanager
def naming_damage(path: object, place: str = "") -> Iterator[None]:
    """Turn what pyarrow raises about a file's content into an error that names the file."""
    try:
        yield
    except MemoryError:
        raise ValueError(
            f"{path} takes more memory to decode than there is. Either it is corrupt, so copy it "
            "again, or its row groups or batches are too large, so write it with smaller ones."
        ) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # The system's fault, not the file's.
            raise
        raise corrupt_file(path, f"{str(error).strip().rstrip('.')} {place}".strip()) from None


def open_batches(file: DataFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The schema and the record batches of an Arrow file or stream, as views of its map."""
    data = file.bytes()
    if data[:6].tobytes() == b"ARROW1":
        reader = pa.ipc.open_file(pa.py_buffer(data))
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    if not _is_finished(pa.py_buffer(data)):  # Arrow would read what there is, and say nothing.
        raise unfinished_stream(file.path)
    reader = pa.ipc.open_stream(pa.py_buffer(data))
    return reader.schema, iter(reader)


def _is_finished(stream: pa.Buffer) -> bool:
    if stream[:4].to_pybytes() == _END_OF_STREAM[:4]:
        return bool(stream[-8:].to_pybytes() == _END_OF_STREAM)
    # Before Arrow 0.15 the end marker was four zeros, in which the data of a batch may end too.
    reader = pa.BufferReader(stream)
    while (size := stream[reader.tell() :][:4].to_pybytes()) not in (b"", bytes(4)):
        pa.ipc.read_message(reader)
    return bool(size)


def map_table(file: DataFile) -> pa.Table:
    with naming_damage(file.path):
        schema, batches = open_batches(file)
        table = pa.Table.from_batches(batches, schema)
        table.validate()
    return table


def guard_of(file: DataFile, table: pa.Table) -> Guard:
    """Verify all of a mapped table but its lists of numbers, which wait until they are read."""
    if file.is_verified:
        return Guard(file.check_unchanged)
    buffers = [
        chunk.buffers()[-1]
        for column in table.columns
        for chunk in column.chunks
        if has_offsets(chunk) and _is_plain_numbers(chunk)
    ]
    base, at = file.bytes().ctypes.data, 0
    for begin, size in sorted((each.address - base, each.size) for each in buffers if each):
        if at <= begin < file.size:
            file.verify_range(at, begin)
            at = begin + size
    file.verify_range(at, file.size)

    def verify(runs: Ragged) -> None:
        first, width = runs.values.ctypes.data - base, runs.values.itemsize
        if 0 <= first < file.size:  # Else the numbers were copied, from verified bytes.
            file.verify(first + runs.starts * width, runs.lengths * width)

    return Guard(file.check_unchanged, verify)


def _is_plain_numbers(lists: pa.Array) -> bool:
    kind = lists.type.field(0).type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return is_number and not lists.null_count and not lists.values.null_count


def _leaf_columns(
    fields: Iterable[pa.Field], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """The path and the type of each column, with structs opened up."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaf_columns(field.type, (*path, field.name))
        else:
            yield (*path, field.name), field.type


class ChosenColumns(Source):
    """The columns of a schema that the user chose, under their new names.

    Attributes:
        where: The file or table, for errors.
        paths: For each feature, its top-level column and then any struct fields that lead to it.
        types: For each feature, what the schema says of it.
    """

    def __init__(
        self, where: str, schema: Iterable[pa.Field], size: int, names: Names | None
    ) -> None:
        self.where, self._size = where, size
        with naming_damage(where):
            found = list(_leaf_columns(schema))
        columns = {"/".join(path): (path, kind) for path, kind in found}
        if len(columns) != len(found):
            raise ValueError(f"Two columns of {where} have the same name. Rename one.")
        types = {name: field_of(name, kind) for name, (_, kind) in columns.items()}
        names = resolve(names, columns, where) if names else {name: name for name in columns}
        self.unasked = masks = masks_beside(names, types)
        names = names | masks
        self.paths = {new: columns[old][0] for new, old in names.items()}
        self.types = {new: renamed_field(types[old], new, None) for new, old in names.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.where!r})"

    def __len__(self) -> int:
        return self._size

    def find_fields(self) -> Fields:
        fields = dict(self.types)
        if deep := [name for name, field in fields.items() if field.shape]:
            # The schema need not give the shape of the arrays in a list.
            found = fields_of({name: each[name] for name in deep} for each in islice(self, 16))
            fields |= {
                n: fields[n]._replace(shape=f.shape) if f.dtype else f for n, f in found.items()
            }
        return fields

    def find_identity(self) -> str | None:
        # Samples of an Arrow file's bytes might all fall within a mask, so rows are sampled.
        return identity_of_rows(self)

    def columns_of(self, table: pa.Table) -> ArrowColumns:
        """The chosen columns of a table, under their new names."""
        columns = {}
        for name, (top, *within) in self.paths.items():
            column = table.column(top)
            for field in within:
                column = column.flatten()[column.type.get_field_index(field)]
            columns[name] = column
        return columns


class Columns:
    """The chosen columns of a table, in this process's memory.

    Attributes:
        numeric: Those that NumPy can hold as arrays.
        nulls: For those of them that have any, whether each row has a null.
    """

    def __init__(self, columns: ArrowColumns, where: str, guard: Guard = _UNGUARDED) -> None:
        self._columns = columns
        self._with_json = {name for name, column in columns.items() if has_json(column.type)}
        self.numeric: dict[str, Source] = {}
        self.nulls: dict[str, NDArray[np.bool_]] = {}
        for name, column in columns.items():
            if (numbers := numeric_column(name, column, where, guard)) is None:
                continue
            self.numeric[name], first = numbers, 0
            for chunk in column.chunks:
                if len(rows := null_rows(chunk)):
                    self.nulls.setdefault(name, np.zeros(len(column), bool))[first + rows] = True
                first += len(chunk)

    def examples(self, rows: Ints, ids: Ints, locate: Callable[[int], str]) -> list[Example]:
        """Numbers come as arrays. All else, and a value with a null, comes as Python objects."""
        found = split_examples(
            {name: column.read(rows, {name: None})[name] for name, column in self.numeric.items()}
        )
        if len(self.numeric) == len(self._columns) and not self.nulls:
            return found
        examples: list[Example] = [{} for _ in rows]
        for at, row in enumerate(rows.tolist()):
            for name, column in self._columns.items():
                is_null = name in self.nulls and self.nulls[name][row]
                is_array = name in self.numeric and not is_null
                try:
                    examples[at][name] = found[at][name] if is_array else column[row].as_py()
                    if name in self._with_json:
                        examples[at][name] = tag_json(examples[at][name], column.type)
                except UnicodeDecodeError:
                    raise ValueError(
                        f"{locate(ids.item(at))} has invalid UTF-8 in {name!r}. Fix it, or leave "
                        "the column out of features=."
                    ) from None
        return examples


class ArrowSource(ChosenColumns):
    """The chosen columns of a table, which is loaded in each process when it is first needed."""

    _loaded: Columns | None = None

    guard = _UNGUARDED

    @abstractmethod
    def load(self) -> pa.Table:
        """Return the pyarrow Table."""

    def rows(self, indices: Ints) -> Ints:
        """The rows of the table that hold these examples."""
        return indices

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loaded": None}

    def _columns(self) -> Columns:
        if self.guard.check:
            self.guard.check()
        if self._loaded is None:
            table = self.load()
            self._loaded = Columns(self.columns_of(table), self.where, self.guard)
        return self._loaded

    def examples(self, ids: Ints) -> list[Example]:
        return self._columns().examples(self.rows(ids), ids, self.locate)

    def locate(self, index: int) -> str:
        return f"Row {index} of {self.where}"

    def _numbers(self, name: str, ids: Ints) -> Source:
        """A numeric column, in which these examples have no null."""
        columns = self._columns()
        if name not in columns.numeric:
            raise ValueError(
                f"{self.where} has no numeric feature {name!r}. It has {list(columns.numeric)}."
            )
        if name in columns.nulls and len(nulls := ids[columns.nulls[name][self.rows(ids)]]):
            raise ValueError(
                f"{self.locate(nulls.item(0))} has a null in {name!r}. Filter out such rows, fill "
                "them in with transform=, or leave the column out of features=."
            )
        return columns.numeric[name]

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        rows = self.rows(ids)
        return {n: self._numbers(n, ids).read(rows, {n: span})[n] for n, span in spans.items()}

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for name, column in self._columns().numeric.items():
            if name in spans:
                column.prefetch(self.rows(ids), {name: spans[name]})

    def find_lengths(self) -> Lengths:
        lengths, ids = {}, np.arange(len(self))
        # The schema is asked first, so that a file of text is not converted only to be refused.
        has_lists = any(field.follows for field in self.types.values())
        for name in self._columns().numeric if has_lists else ():
            column = self._numbers(name, ids)
            if self.types[name].follows:
                found = column.find_lengths()[name]
                if len(found) and found.min() < 0:
                    cause = f"row {found.argmin()} of {name!r} ends before it starts"
                    raise corrupt_file(self.where, cause)
                lengths[name] = found[self.rows(ids)]
        if not lengths:
            raise no_sequences(self.where, self.types)
        return lengths


class TableSource(ArrowSource):
    """A table, a data frame or a column that the user holds. It pickles with its data."""

    def __init__(self, data: Any, names: Names | None) -> None:
        if not hasattr(data, "schema") and not hasattr(data, "columns"):
            data = {"tokens": data}
        table = data if isinstance(data, pa.Table) else pa.table(data)
        super().__init__("the Arrow table", table.schema, table.num_rows, names)
        self._table = table

    def load(self) -> pa.Table:
        return self._table


class ArrowFile(ArrowSource):
    """An uncompressed Arrow file or stream, memory-mapped."""

    def __init__(self, file: DataFile, names: Names | None) -> None:
        self._file, self.guard = file, Guard(file.check_unchanged)
        table = self.load()
        super().__init__(str(file.path), table.schema, table.num_rows, names)

    def load(self) -> pa.Table:
        return map_table(self._file)


def holds_what_it_shows(dataset: "Dataset", names: Names | None) -> bool:
    """Whether the table is the data, and not the input of `with_transform` or of a decoder."""
    shown = dataset.format["columns"]
    if names:
        shown = [column for column in shown if is_wanted(column, names)]
    decoded = dataset.features._column_requires_decoding
    return dataset.format["type"] != "custom" and not any(decoded[column] for column in shown)


class _Watched:
    """The files of a `Dataset`. If they are many, looking at them gets a share of the time."""

    def __init__(self, files: list[DataFile]) -> None:
        self._files, self._next = files, 0.0
        for file in files:
            file.bytes()  # Mapping a file notes what its ends hold.

    def __reduce__(self) -> tuple[object, ...]:
        return _Watched, (self._files,)

    def __call__(self) -> None:
        if (began := time.perf_counter()) >= self._next or len(self._files) <= _FEW_FILES:
            for file in self._files:
                file.check_unchanged()
            self._next = began + (time.perf_counter() - began) / _WATCHING_SHARE


class DatasetSource(ArrowSource):
    """Pickles as its `Dataset` does: by path, if that is memory-mapped."""

    def __init__(self, dataset: "Dataset", names: Names | None) -> None:
        schema, shown = dataset.data.schema, dataset.format
        fields = [f for f in schema if shown["output_all_columns"] or f.name in shown["columns"]]
        super().__init__("the Hugging Face data set", fields, len(dataset), names)
        self._dataset = dataset
        self._order: Ints | None = None
        names_of_files = [each["filename"] for each in dataset.cache_files]
        if files := [DataFile(name) for name in names_of_files if os.path.isfile(name)]:
            self.guard = Guard(_Watched(files))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_order": None}

    def load(self) -> pa.Table:
        return self._dataset.data.table

    def rows(self, indices: Ints) -> Ints:
        # `select`, `shuffle` and `filter` leave the table alone, and keep a list of its rows.
        if self._dataset._indices is None:
            return indices
        if self._order is None:
            self._order = self._dataset._indices.column(0).to_numpy().astype(np.int64)
        return self._order[indices]

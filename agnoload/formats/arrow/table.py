"""Arrow tables as sources: in memory, mapped from a file, or behind a Hugging Face `Dataset`.

Lengths come from the list offsets, and numbers are read in place.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from agnoload.core.fields import Field, Fields, renamed_field, sequence_field
from agnoload.core.ragged import Array, Check, Column, DType, Ints
from agnoload.core.source import Example, Lengths, Source, Span, Spans, no_sequences, split_examples
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import identity_of_rows
from agnoload.formats.arrow.column import NumericColumn, OffsetError, UnevenError, element_type
from agnoload.sources.examples import fields_of
from agnoload.sources.selection import Names, is_wanted, masks_beside, resolve

if TYPE_CHECKING:
    from datasets import Dataset

ArrowColumns = Mapping[str, pa.ChunkedArray]

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def corrupt_file(path: object, reason: object) -> ValueError:
    return ValueError(f"{path} is truncated or corrupt: {reason}. Copy it or write it again.")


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


def _leaf_columns(
    fields: Iterable[pa.Field], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """The path and the type of each column, with structs opened up."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaf_columns(field.type, (*path, field.name))
        else:
            yield (*path, field.name), field.type


def _field_of(name: str, dtype: DType | None, depth: int) -> Field:
    if dtype is None or not depth:
        return Field(dtype)
    return sequence_field(name, dtype, (0,) * (depth - 1))


class ChosenColumns(Source):
    """The columns of a schema that the user chose, under their new names.

    Attributes:
        where: The file or table, for errors.
        paths: For each feature, its top-level column and then any struct fields that lead to it.
        types: For each feature, its dtype (None if it is not numeric) and how deep its lists nest.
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
        kinds = {name: element_type(kind) for name, (_, kind) in columns.items()}
        self._all = {name: _field_of(name, *kind) for name, kind in kinds.items()}
        names = resolve(names, columns, where) if names else {name: name for name in columns}
        self.unasked = masks = masks_beside(names, self._all)
        self._names = names = names | masks
        self.paths = {new: columns[old][0] for new, old in names.items()}
        self.types = {new: kinds[old] for new, old in names.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.where!r})"

    def __len__(self) -> int:
        return self._size

    def find_fields(self) -> Fields:
        fields = {new: renamed_field(self._all[old], new, None) for new, old in self._names.items()}
        if deep := [name for name, (dtype, depth) in self.types.items() if dtype and depth > 1]:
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


class ArrowSource(ChosenColumns):
    """The chosen columns of a table, which is loaded in each process when it is first needed."""

    _loaded: tuple[ArrowColumns, dict[str, NumericColumn]] | None = None

    check: Check | None = None  # Of the file that the table is mapped from.

    @abstractmethod
    def load(self) -> pa.Table:
        """Return the pyarrow Table."""

    def rows(self, indices: Ints) -> Ints:
        """The rows of the table that hold these examples."""
        return indices

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loaded": None}

    def _columns(self) -> tuple[ArrowColumns, dict[str, NumericColumn]]:
        if self.check:
            self.check()
        if self._loaded is None:
            columns = self.columns_of(self.load())
            self._loaded = columns, self.numeric_among(columns)
        return self._loaded

    @property
    def _numeric(self) -> dict[str, NumericColumn]:
        return self._columns()[1]

    def numeric_among(self, columns: ArrowColumns) -> dict[str, NumericColumn]:
        """Those of the columns that NumPy can hold as arrays."""
        numeric = {}
        for name, (dtype, _) in self.types.items():
            if dtype is not None:
                try:
                    numeric[name] = NumericColumn(columns[name])
                except UnevenError:
                    continue
        return numeric

    def examples(self, ids: Ints) -> list[Example]:
        columns, numeric = self._columns()
        rows = self.rows(ids)
        if numeric.keys() == columns.keys() and not any(len(c.null_rows) for c in numeric.values()):
            return split_examples({name: self._take(c, rows) for name, c in numeric.items()})
        places = zip(rows[:, None], ids.tolist(), strict=True)
        return [self.example_at(columns, numeric, row, index) for row, index in places]

    def example_at(
        self,
        columns: ArrowColumns,
        numeric: Mapping[str, NumericColumn],
        row: Ints,
        index: int,
    ) -> Example:
        """Read one row. Numbers come as arrays; all else, and a value with a null, as objects."""
        example = {}
        for name, column in columns.items():
            if name in numeric and not _null_among(numeric[name], row).any():
                example[name] = split_examples({name: self._take(numeric[name], row)})[0][name]
                continue
            try:
                example[name] = column[int(row[0])].as_py()
            except UnicodeDecodeError:
                raise ValueError(
                    f"{self.locate(index)} has invalid UTF-8 in {name!r}. Fix it, or leave the "
                    "column out of features=."
                ) from None
        return example

    def _take(self, column: NumericColumn, rows: Ints, span: Span | None = None) -> Column:
        try:
            return column.take(rows, span, self.check)
        except OffsetError as error:
            raise corrupt_file(self.where, error) from None

    def locate(self, index: int) -> str:
        return f"Row {index} of {self.where}"

    def _refuse_nulls(self, name: str, indices: Ints) -> None:
        nulls = indices[_null_among(self._numeric[name], self.rows(indices))]
        if len(nulls):
            raise ValueError(
                f"{self.locate(int(nulls[0]))} has a null in {name!r}. Filter out such rows, fill "
                "them in with transform=, or leave the column out of features=."
            )

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        numeric = self._numeric
        for name in spans:
            if name not in numeric:
                raise ValueError(
                    f"{self.where} has no numeric feature {name!r}. It has {list(self._numeric)}."
                )
            if len(numeric[name].null_rows):
                self._refuse_nulls(name, ids)
        rows = self.rows(ids)
        return {name: self._take(numeric[name], rows, span) for name, span in spans.items()}

    def find_lengths(self) -> Lengths:
        # The schema is asked first, so that a file of text is not converted only to be refused.
        if not any(dtype is not None and depth for dtype, depth in self.types.values()):
            raise no_sequences(self.where, self.types)
        lengths = {}
        for name, column in self._numeric.items():
            if len(column.null_rows):
                self._refuse_nulls(name, np.arange(self._size))
            if column.is_sequence:
                found = column.lengths()
                if len(found) and found.min() < 0:
                    raise corrupt_file(
                        self.where, f"row {found.argmin()} of {name!r} ends before it starts"
                    )
                lengths[name] = self.reordered(found)
        if not lengths:
            raise no_sequences(self.where, self.types)
        return lengths

    def reordered(self, by_row: Array) -> Array:
        """Put values that are in the order of the table's rows into the order of the examples."""
        return by_row

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for name in spans.keys() & self._numeric.keys():
            with suppress(OffsetError):  # The read itself will say so.
                self._numeric[name].prefetch(self.rows(ids), spans[name])


def _null_among(column: NumericColumn, rows: Ints) -> NDArray[np.bool_]:
    nulls = column.null_rows
    if not len(nulls):
        return np.zeros(len(rows), bool)
    return np.equal(nulls[np.minimum(nulls.searchsorted(rows), len(nulls) - 1)], rows)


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
        self._file, self.check = file, file.check_not_cut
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


class DatasetSource(ArrowSource):
    """Pickles as its `Dataset` does: by path, if that is memory-mapped."""

    def __init__(self, dataset: "Dataset", names: Names | None) -> None:
        schema, shown = dataset.data.schema, dataset.format
        fields = [f for f in schema if shown["output_all_columns"] or f.name in shown["columns"]]
        super().__init__("the Hugging Face data set", fields, len(dataset), names)
        self._dataset = dataset
        self._order: Ints | None = None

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

    def reordered(self, by_row: Array) -> Array:
        return by_row if self._dataset._indices is None else by_row[self.rows(np.arange(len(self)))]

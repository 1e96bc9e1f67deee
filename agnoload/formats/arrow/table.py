"""Arrow tables as sources: lengths from the list offsets, and batches by gathering."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from agnoload.core.ragged import Column, Ints, Ragged
from agnoload.extents import Extent
from agnoload.files.open_files import DataFile
from agnoload.formats.arrow.chosen import ChosenColumns
from agnoload.formats.arrow.column import NumericColumn, UnevenError
from agnoload.formats.arrow.ipc import corrupt_file, map_table
from agnoload.formats.arrow.runs import OffsetError
from agnoload.sources.features import Names, no_sequences
from agnoload.sources.source import Example, Lengths


class ArrowSource(ChosenColumns):
    """The chosen columns of a table, which is loaded in each process when it is first needed."""

    _loaded: tuple[dict[str, Any], dict[str, NumericColumn]] | None = None

    @abstractmethod
    def load(self) -> Any:
        """Return the pyarrow Table."""

    def rows(self, indices: Ints) -> Ints:
        """The rows of the table that hold these examples."""
        return indices

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loaded": None}

    def _columns(self) -> tuple[dict[str, Any], dict[str, NumericColumn]]:
        if self._loaded is None:
            columns = self.columns_of(self.load())
            self._loaded = columns, self.numeric_among(columns)
        return self._loaded

    @property
    def _numeric(self) -> dict[str, NumericColumn]:
        return self._columns()[1]

    def numeric_among(self, columns: Mapping[str, Any]) -> dict[str, NumericColumn]:
        """Those of the columns that NumPy can hold as arrays."""
        numeric = {}
        for name, (dtype, _) in self.types.items():
            if dtype is not None:
                try:
                    numeric[name] = NumericColumn(columns[name])
                except UnevenError:
                    continue
        return numeric

    def read(self, index: int) -> Example:
        return self.example_at(*self._columns(), self.rows(np.array([index])), index)

    def example_at(
        self,
        columns: Mapping[str, Any],
        numeric: Mapping[str, NumericColumn],
        row: Ints,
        index: int,
    ) -> Example:
        """Read one row. Numbers come as arrays; all else, and a value with a null, as objects."""
        example = {}
        for name, column in columns.items():
            if name in numeric and not _null_among(numeric[name], row).any():
                example[name] = _only(self._take(numeric[name], row))
                continue
            try:
                example[name] = column[int(row[0])].as_py()
            except UnicodeDecodeError:
                raise ValueError(
                    f"{self.locate(index)} has invalid UTF-8 in {name!r}. Mend it, or leave the "
                    "column out of features=."
                ) from None
        return example

    def _take(self, column: NumericColumn, rows: Ints) -> Column:
        try:
            return column.take(rows)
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

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        for name in features:
            if name not in self._numeric:
                raise ValueError(
                    f"{self.where} has no numeric feature {name!r}. It has {list(self._numeric)}."
                )
            if len(self._numeric[name].null_rows):
                self._refuse_nulls(name, indices)
        rows = self.rows(indices)
        return {name: self._take(self._numeric[name], rows) for name in features}

    def extents(self, feature: str) -> list[Extent] | None:
        column = None if self.is_remote else self._numeric.get(feature)
        return None if column is None else column.extents()

    def _find_lengths(self) -> Lengths:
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

    def reordered(self, by_row: Any) -> Any:
        """Put values that are in the order of the table's rows into the order of the examples."""
        return by_row

    def will_read(self, indices: Ints) -> None:
        rows = self.rows(indices)
        for column in self._numeric.values():
            with suppress(OffsetError):  # The read itself will say so.
                column.will_read(rows)


def _null_among(column: NumericColumn, rows: Ints) -> Any:
    nulls = column.null_rows
    if not len(nulls):
        return np.zeros(len(rows), bool)
    return nulls[np.minimum(nulls.searchsorted(rows), len(nulls) - 1)] == rows


def _only(column: Column) -> Any:
    if isinstance(column, Ragged):
        start = int(column.starts[0])
        return column.values[start : start + int(column.lengths[0])]
    return column[0]


class TableSource(ArrowSource):
    """A table, a data frame or a column that the user holds. It pickles with its data."""

    def __init__(self, data: Any, names: Names | None) -> None:
        if not hasattr(data, "schema") and not hasattr(data, "columns"):
            data = {"tokens": data}
        table = data if isinstance(data, pa.Table) else pa.table(data)
        super().__init__("the Arrow table", table.schema, table.num_rows, names)
        self._table = table

    def load(self) -> Any:
        return self._table


class ArrowFile(ArrowSource):
    """An uncompressed Arrow file or stream, memory-mapped."""

    def __init__(self, file: DataFile, names: Names | None) -> None:
        self._file = file
        table = self.load()
        super().__init__(str(file.path), table.schema, table.num_rows, names)

    def load(self) -> Any:
        return map_table(self._file)

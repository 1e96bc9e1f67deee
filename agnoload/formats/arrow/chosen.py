"""What every Arrow source knows from the schema alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from agnoload.formats.arrow.column import element_type
from agnoload.formats.arrow.ipc import naming_damage
from agnoload.sources.features import Names, resolve
from agnoload.sources.identity import identity_of_rows
from agnoload.sources.lazy_lengths import LazyLengths
from agnoload.sources.source import ColumnSource


def _leaf_columns(fields: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The path and the type of each column, with structs opened up."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaf_columns(field.type, (*path, field.name))
        else:
            yield (*path, field.name), field.type


class ChosenColumns(LazyLengths, ColumnSource):
    """The columns of a schema that the user chose, under their new names.

    Attributes:
        where: The file or table, for errors.
        paths: For each feature, its top-level column and then any struct fields that lead to it.
        types: For each feature, its dtype (None if it is not numeric) and how deep its lists nest.
    """

    _identity: str | None = None

    def __init__(self, where: str, schema: Any, size: int, names: Names | None) -> None:
        self.where, self._size = where, size
        with naming_damage(where):
            found = list(_leaf_columns(schema))
        columns = {"/".join(path): (path, kind) for path, kind in found}
        if len(columns) != len(found):
            raise ValueError(f"Two columns of {where} have the same name. Rename one.")
        names = resolve(names, columns, where) if names else {name: name for name in columns}
        self.paths = {new: columns[old][0] for new, old in names.items()}
        self.types = {new: element_type(columns[old][1]) for new, old in names.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.where!r})"

    def __len__(self) -> int:
        return self._size

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any] | None]:
        """The dtype of each feature, or None if it is not numeric, without reading an example."""
        return {name: dtype for name, (dtype, _) in self.types.items()}

    @property
    def identity(self) -> str | None:
        self._identity = self._identity or self._find_identity()
        return self._identity

    def _find_identity(self) -> str | None:
        # Samples of an Arrow file's bytes might all fall within a mask, so rows are sampled.
        return identity_of_rows(self)

    def columns_of(self, table: Any) -> dict[str, Any]:
        """The chosen columns of a table, under their new names."""
        columns = {}
        for name, (top, *within) in self.paths.items():
            column = table.column(top)
            for field in within:
                column = column.flatten()[column.type.get_field_index(field)]
            columns[name] = column
        return columns

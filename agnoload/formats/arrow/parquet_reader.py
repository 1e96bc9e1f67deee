"""The one reader of Parquet files, for `open_source` and for `agnoload prepare`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from agnoload.formats.arrow.ipc import corrupt_file, naming_damage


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

    def __init__(self, stream: Any, name: object) -> None:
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

    def batches(self, group: RowGroup, columns: Sequence[str], rows: int) -> Iterator[Any]:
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

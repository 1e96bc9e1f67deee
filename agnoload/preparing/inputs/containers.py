"""Text in binary files: Parquet, TFRecord, and whatever `open_source` reads, such as TFDS."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from agnoload.extras import needs_extra
from agnoload.preparing.inputs.fields import Records, list_fields
from agnoload.preparing.inputs.lines import READ_BYTES
from agnoload.preparing.inputs.text_files import InputFile
from agnoload.sources.opening import open_source
from agnoload.sources.records.tf_example import iter_examples
from agnoload.sources.source import Source


def read_container(file: InputFile, format: str, fields: Sequence[str]) -> Iterator[Records]:
    """Rows and records count from 0 here, as they do in these formats' own libraries."""
    if format == "parquet":
        yield from _read_parquet(file, fields)
        return
    with file.disk.local_copy(file.path) as path:
        try:
            if format == "tfrecord":
                yield from _gather(iter_examples(path))
            else:
                yield from _gather(_open(path, file.corpus.split, fields))
        except ValueError as error:
            raise ValueError(str(error).replace(path, file.path)) from None


def _open(path: str, split: str | None, fields: Sequence[str]) -> Source:
    split = split if os.path.isdir(path) else None  # For a file, it was chosen by its name.
    names = {re.sub(r"/\d+(/.*)?$", "", field.replace(".", "/")) for field in fields}
    # Naming the features spares decoding images beside the text. If the names are not right,
    # the first record will show that, along with the fields that it has.
    with suppress(ValueError):
        return open_source(path, split=split, features=sorted(names) or None)
    return open_source(path, split=split)


def _gather(examples: Iterable[dict[str, Any]]) -> Iterator[Records]:
    values: list[Any] = []
    first = size = 0
    for example in examples:
        for name, value in example.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
                example[name] = value = value.tolist()  # A sequence of texts, as TFDS gives it.
            size += _size_of(value)
        values.append(example)
        if size >= READ_BYTES:
            yield Records("record", range(first, first + len(values)), values)
            first, values, size = first + len(values), [], 0
    yield Records("record", range(first, first + len(values)), values)


def _size_of(value: Any) -> int:
    if isinstance(value, bytes | str):
        return len(value) + 32
    return sum(map(_size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 32)


def _read_parquet(file: InputFile, fields: Sequence[str]) -> Iterator[Records]:
    with needs_extra("arrow"):
        import pyarrow
        import pyarrow.parquet

    row = 0
    with file.open() as stream:
        try:
            table = pyarrow.parquet.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            columns = _columns_for(file, table.schema_arrow.names, fields)
            for group in range(table.num_row_groups):
                rows = _rows_per_batch(file, table.metadata.row_group(group), columns, row)
                for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                    numbers = range(row, row + len(batch))
                    yield Records("row", numbers, _as_dicts(file, batch, row))
                    row += len(batch)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise file.error(
                f"row {row} or soon after",
                f"the Parquet file is truncated or corrupt ({str(error).strip()}). "
                "Download or copy it again.",
            ) from None


def _columns_for(file: InputFile, names: list[str], fields: Sequence[str]) -> list[str]:
    """The top-level columns that hold the fields; with no fields, all."""
    columns = []
    for field in fields:
        holders = [n for n in names if field == n or field.startswith((f"{n}.", f"{n}/"))]
        if not holders:
            raise ValueError(
                f"{file.path} has no column {field!r}, only {list_fields(names)}. Name one."
            )
        columns += holders
    return list(dict.fromkeys(columns)) or names


def _rows_per_batch(file: InputFile, group: Any, columns: list[str], row: int) -> int:
    chunks = map(group.column, range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    size = sum(
        c.total_uncompressed_size for c in chunks if f"{c.path_in_schema}.".startswith(prefixes)
    )
    row_bytes: int = size // max(group.num_rows, 1)
    if row_bytes > file.corpus.max_record_bytes:
        raise file.too_long(f"row {row} or another of the {group.num_rows} in its group")
    # A dictionary can make long texts look short, so the count has a cap as well.
    return max(1, min(READ_BYTES // (row_bytes + 1), 1024))


def _as_dicts(file: InputFile, batch: Any, first: int) -> list[Any]:
    if batch.nbytes > file.corpus.max_record_bytes:
        for number in range(len(batch)):
            if batch.slice(number, 1).nbytes > file.corpus.max_record_bytes:
                raise file.too_long(f"row {first + number}")
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError:
        for number in range(len(batch)):
            try:
                batch.slice(number, 1).to_pylist()
            except UnicodeDecodeError as error:
                problem = f"invalid UTF-8 ({error}). Mend or remove this row."
                raise file.error(f"row {first + number}", problem) from None
        raise

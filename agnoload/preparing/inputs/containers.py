"""Text in binary files: Parquet, TFRecord, and whatever `open_source` reads, such as TFDS."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.source import Source
from agnoload.files.locations import Location, locate
from agnoload.files.writing import temporary_folder
from agnoload.formats.listing import ListedPath
from agnoload.formats.opening import open_source
from agnoload.formats.records.tf_example import iter_examples
from agnoload.preparing.inputs.fields import Records, list_fields
from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.inputs.lines import READ_BYTES


def read_container(
    file: InputFile, fields: Sequence[str], optional: Sequence[str]
) -> Iterator[Records]:
    """Rows and records count from 0 here, as they do in these formats' own libraries."""
    if file.format == "parquet":
        yield from _read_parquet(file, fields, optional)
        return
    with _readable(file) as path:
        try:
            if file.format == "tfrecord":
                yield from _gather(file, iter_examples(path))
            else:
                # The split of a file was chosen by the file's name.
                split = file.corpus.split if file.is_data_set else None
                # Any of a conversation's optional fields may be there, so all are read.
                choices = [] if file.corpus.chat else [[*fields, *optional], fields]
                yield from _gather(file, _open(path, split, choices))
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), file.path)) from None


@contextmanager
def _readable(file: InputFile) -> Iterator[Location]:
    """A location for readers that take no open file. Beam's files are copied to this machine."""
    if not isinstance(file.location, ListedPath):
        yield file.location
    elif file.is_data_set:
        yield locate(file.path)
    else:
        with _copy(file, file.open_raw) as copy:
            yield Path(copy.name)


@contextmanager
def _copy(file: InputFile, open_file: Callable[[], Any]) -> Iterator[IO[bytes]]:
    with temporary_folder(f"a copy of {file.path}") as folder:
        with open_file() as source, open(folder / "copy", "wb") as target:
            shutil.copyfileobj(source, target)
        with open(folder / "copy", "rb") as copy:
            yield copy


def _open(path: Location, split: str | None, choices: Sequence[Sequence[str]]) -> Source:
    """The source with the first of these choices of fields that it has, or else with all."""
    # Naming the features spares decoding images beside the text. If the names are not right,
    # the first record will show that, along with the fields that it has.
    for fields in choices:
        names = {re.sub(r"/\d+(/.*)?$", "", field.replace(".", "/")) for field in fields}
        with suppress(ValueError):
            return open_source(path, split=split, features=sorted(names) or None)
    return open_source(path, split=split)


def _gather(file: InputFile, examples: Iterable[dict[str, Any]]) -> Iterator[Records]:
    values: list[Any] = []
    first = size = 0
    for example in examples:
        for name, value in example.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
                example[name] = value = value.tolist()  # A sequence of texts, as TFDS gives it.
            size += _size_of(value)
            if isinstance(value, bytes | str) and len(value) > file.corpus.max_record_bytes:
                raise file.too_long(f"record {first + len(values)}")
        values.append(example)
        if size >= READ_BYTES:
            yield Records(file, "record", range(first, first + len(values)), values)
            first, values, size = first + len(values), [], 0
    yield Records(file, "record", range(first, first + len(values)), values)


def _size_of(value: Any) -> int:
    if isinstance(value, bytes | str):
        return len(value) + 32
    return sum(map(_size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 32)


def _read_parquet(
    file: InputFile, fields: Sequence[str], optional: Sequence[str]
) -> Iterator[Records]:
    with needs_extra("arrow"):
        from agnoload.formats.arrow.parquet_reader import ParquetReader

    # Parquet is read from its end, so a file that was compressed as a whole is unpacked first.
    with _copy(file, file.open) if file.content.compression else file.open_raw() as stream:
        reader = ParquetReader(stream, file.path)
        columns = _columns_for(file, reader.schema.names, fields)
        columns += [n for n in optional if n in reader.schema.names and n not in columns]
        for group in reader.row_groups(columns):
            row = group.first_row
            if group.row_bytes > file.corpus.max_record_bytes:
                raise file.too_long(f"row {row} or another of the {group.num_rows} in its group")
            # A dictionary can make long texts look short, so the count has a cap as well.
            rows = max(1, min(READ_BYTES // (group.row_bytes + 1), 1024))
            for batch in reader.batches(group, columns, rows):
                yield Records(
                    file, "row", range(row, row + len(batch)), _as_dicts(file, batch, row)
                )
                row += len(batch)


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

"""From files to records: plain text, JSON in all its layouts, and text in binary files."""

import re
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.source import Example, Source
from agnoload.files.locations import Location, locate
from agnoload.files.streams import unpacked
from agnoload.files.writing import temporary_folder
from agnoload.formats.json_columns import has_json, tag_json
from agnoload.formats.jsonl import parsing
from agnoload.formats.opening import open_source
from agnoload.formats.records.tf_example import iter_examples
from agnoload.preparing.inputs.files import (
    READ_BYTES,
    InputFile,
    Part,
    lines_of,
    read_lines,
    read_runs,
    read_text,
)
from agnoload.preparing.inputs.keys import BEARS_ON_TRAINING
from agnoload.preparing.inputs.records import Records, gathered, list_fields, look_up, nested
from agnoload.preparing.inputs.tables import read_table
from agnoload.preparing.inputs.turns import is_conversation

Unparsed = Callable[[], Records]
"""Records that have been read. What is left to do may be done in another process."""


def scan_part(
    part: Part, fields: Sequence[str], optional: Sequence[str] = ()
) -> Generator[Unparsed, None, None]:
    """The records of a part, with `fields` and any `optional` ones. No fields means all of them."""
    file = part[0]
    some: Iterator[Records | Unparsed]
    if part[1:] or file.format == "text":
        some = _read_plain_text(part, fields)
    elif file.format in ("csv", "tsv"):
        some = read_table(file, fields, optional)
    elif file.format in ("json", "jsonl"):
        some = _read_json(file, fields)
    elif file.format == "parquet":
        some = _read_parquet(file, fields, optional)
    else:
        some = _read_examples(file, fields, optional)
    return (partial(_as_is, each) if isinstance(each, Records) else each for each in some)


def _as_is(records: Records) -> Records:
    return records


def first_records(parts: Sequence[Part], fields: Sequence[str], *optional: str) -> Records:
    """The first records of a corpus, of which there is at least one."""
    for part in parts:
        with closing(scan_part(part, fields, optional)) as reader:
            for parse in reader:
                if (found := parse()).numbers:
                    return found
    raise nothing_found(parts)


def nothing_found(parts: Sequence[Part]) -> ValueError:
    others = f" or the {len(parts) - 1} other files" if parts[1:] else ""
    return ValueError(
        f"There are no examples in {parts[0][0].path}{others}. Check the path, and that the "
        "export or download finished."
    )


def fields_of_plain_text(part: Part) -> list[str]:
    return [str(number + 1) for number in range(len(part))] if part[1:] else ["text"]


def _read_plain_text(part: Part, fields: Sequence[str]) -> Iterator[Records]:
    for side in part:
        if side.format != "text":
            raise ValueError(
                f"--parallel pairs plain text, and {side.path} seems to be {side.format}. Name its "
                "fields with --text, or pass --format text if each line is one text."
            )
    names = fields_of_plain_text(part)
    if unknown := [field for field in fields if field not in names]:
        raise ValueError(
            f"{part[0].path} is read as plain text, which has no field {unknown[0]!r}, only "
            f"{list_fields(names)}. If it is a table or JSON, say so with --format."
        )
    readers = [read_lines(file) for file in part]
    waiting = [next(reader, []) for reader in readers]
    if not part[1:] and part[0].corpus.format is None:
        _refuse_if_not_plain(part[0], waiting[0][:100])
    count = 0
    while ready := min(map(len, waiting)):
        columns = {name: lines[:ready] for name, lines in zip(names, waiting, strict=True)}
        yield Records(part[0], "line", range(count + 1, count + ready + 1), columns=columns)
        waiting = [
            now[ready:] or next(more, []) for now, more in zip(waiting, readers, strict=True)
        ]
        count += ready
    if any(waiting):
        totals = (
            f"{file.path} has {count + len(lines) + sum(map(len, more)):,}"
            for file, lines, more in zip(part, waiting, readers, strict=True)
        )
        raise ValueError(
            f"Parallel files need the same number of lines, but {' and '.join(totals)}, so line "
            f"{count + 1} has no partner. Remove any blank lines at the end, or realign the files."
        )


def _refuse_if_not_plain(file: InputFile, lines: list[str]) -> None:
    """A file called .txt is plain text by its name, but people save anything under that name."""
    tabs = [line.strip().count("\t") for line in lines if line]
    # A cell in quotes may hold line ends, and then only some lines have all the tabs of a row.
    needed = len(tabs) // 2 + 1 if any('\t"' in line for line in lines) else len(tabs)
    if file.found.content.looks_like == "numbers":
        what, way = "only numbers", "If they are token ids already, use open_source"
    elif tabs[1:] and tabs[0] and tabs.count(tabs[0]) >= needed:
        what, way = "columns with tabs between them", "Pass --format tsv to read its fields"
    else:
        return
    raise ValueError(
        f"{file.path} holds {what}, so it may not be plain text. {way}. If each whole line is one "
        "text, pass --format text."
    )


# JSON


def _read_json(file: InputFile, fields: Sequence[str]) -> Iterator[Records | Unparsed]:
    """Read JSON lines or an array. The content says which, as people mix up the extensions."""
    head = next(read_text(file), "").lstrip()
    one_list = file.format == "jsonl" and re.match(r'\[ *"', head) is not None
    if head.startswith("[") and not parsing.LINES_OF_LISTS.match(head) and not one_list:
        return _numbered(file, parsing.read_array(file, read_text(file)))
    rest: Iterator[Records | Unparsed]
    if parsing.INDENTED.match(head):
        rest = some = _numbered(file, parsing.read_values(file, read_text(file)))
    else:
        rest = lines = _scan_json_lines(file)
        some = (parse() for parse in lines)
    # A file that is one object may hold the records, keyed by id or in a list.
    first: list[Records] = []
    for records in some:
        first.append(records)
        if sum(len(each.numbers) for each in first) > 1:
            break
    values = [value for records in first for value in records.values]
    if len(values) == 1 and (inside := _records_in(values[0], fields)):
        first = [Records(file, "record", range(1, len(inside) + 1), inside)]
    return chain(first, rest)


def _numbered(file: InputFile, values: Iterable[tuple[Any, str]]) -> Iterator[Records]:
    sized = ((number, value, len(text)) for number, (value, text) in enumerate(values, 1))
    return gathered(file, "record", sized)


def _records_in(whole: Any, fields: Sequence[str]) -> list[Any]:
    for field in fields or ("text", "inputs", "messages", "conversations", "chosen"):
        with suppress(KeyError):
            look_up(whole, field)
            return []  # The object is a record itself.
    values = list(whole.values()) if isinstance(whole, dict) else []
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1 and not is_conversation(lists[0]):
        return lists[0]
    # Inner keys that are all numbers are the rows of a data frame that was saved by columns.
    are_records = all(isinstance(v, dict) and not "".join(v).isdigit() for v in values)
    return values if values[1:] and are_records else []


def _scan_json_lines(file: InputFile) -> Iterator[Unparsed]:
    return (partial(_parse_lines, file, *each) for each in read_runs(file, allow_cr=True))


def _parse_lines(file: InputFile, first: int, run: bytes) -> Records:
    if len(run) > file.max_values:  # Only a first line can be longer than one read.
        parsing.check_values(file, f"line {first}", lines_of(file, first, run)[0], 0)
    # msgspec is several times as fast as Python's parser, which is left what is not strict JSON.
    with suppress(msgspec.MsgspecError, ValueError, RecursionError):
        values = list(map(msgspec.json.decode, BytesIO(run)))
        return Records(file, "line", range(first, first + len(values)), values, source=run)
    # Files that were joined with `cat` keep a byte-order mark in the middle.
    stripped = enumerate(
        (line.lstrip("\ufeff").strip() for line in lines_of(file, first, run)), first
    )
    parsed = {number: _parse(file, number, line) for number, line in stripped if line}
    return Records(file, "line", list(parsed), list(parsed.values()))


def _parse(file: InputFile, number: int, line: str) -> Any:
    try:
        return parsing.DECODER.decode(line)
    except RecursionError:
        raise file.error(f"line {number}", parsing.TOO_DEEP) from None
    except ValueError as error:
        cause = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
        at = getattr(error, "pos", 0)
        shown = repr(line[:40]) if at < 40 else f"the part that ends {line[at - 30 : at + 1]!r}"
        raise file.error(
            f"line {number}",
            f"{shown} is not valid JSON ({cause}). The file should hold one whole record on "
            "each line, or one array of records and nothing else. Fix or remove the line, or "
            "pass --format text if each line is one text.",
        ) from None


# Parquet, TFRecord, and whatever `open_source` reads, such as TFDS. Rows and records count from 0
# here, as they do in these formats' own libraries.


def _read_examples(
    file: InputFile, fields: Sequence[str], optional: Sequence[str]
) -> Iterator[Records]:
    # These readers take no open file, so Beam's files are copied to this machine.
    is_reachable = isinstance(file.found.path, Location) or file.found.is_folder
    with nullcontext(file.found.path) if is_reachable else _copy(file) as place:
        path = place if isinstance(place, Location) else locate(file.path)
        try:
            is_stream = file.format == "tfrecord"
            examples = iter_examples(path) if is_stream else _open(file, path, fields, optional)
            sized = _sized(file, examples)
            if optional:
                sized = ((number, nested(example), size) for number, example, size in sized)
            yield from gathered(file, "record", sized)
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), file.path)) from None


@contextmanager
def _copy(file: InputFile) -> Iterator[Path]:
    """An unpacked copy on this machine."""
    with temporary_folder(f"a copy of {file.path}") as folder, file.open() as raw:
        with unpacked(raw, file.path) as content, open(folder / "copy", "wb") as target:
            shutil.copyfileobj(content, target)
        yield folder / "copy"


def _open(
    file: InputFile, path: Location, fields: Sequence[str], optional: Sequence[str]
) -> Source:
    """The source with only these fields if it has them, which spares decoding images, say."""
    # The split of a file was chosen by the file's name.
    split = file.corpus.split if file.found.is_folder else None
    if not optional:  # Otherwise any key may bear on training, so all are read.
        names = {re.sub(r"/\d+(/.*)?$", "", field.replace(".", "/")) for field in fields}
        with suppress(ValueError):  # The first record will show which fields it has instead.
            return open_source(path, split=split, features=sorted(names) or None)
    return open_source(path, split=split)


def _sized(file: InputFile, examples: Iterable[Example]) -> Iterator[tuple[int, Example, int]]:
    for number, example in enumerate(examples):
        for name, value in example.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
                example[name] = value.tolist()  # A sequence of texts, as TFDS gives it.
            elif isinstance(value, bytes | str) and len(value) > file.max_bytes:
                raise file.too_long(f"record {number}")
        yield number, example, sum(map(_size_of, example.values()))


def _size_of(value: Any) -> int:
    if isinstance(value, bytes | str):
        return len(value) + 32
    return sum(map(_size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 32)


def _read_parquet(
    file: InputFile, fields: Sequence[str], optional: Sequence[str]
) -> Iterator[Records]:
    with needs_extra("arrow"):
        from agnoload.formats.arrow.parquet import ParquetReader

    with ExitStack() as stack:
        # Parquet is read from its end, so a file that is compressed whole is unpacked first.
        copy = stack.enter_context(_copy(file)) if file.found.content.compression else None
        reader = ParquetReader(
            stack.enter_context(copy.open("rb") if copy else file.open()), file.path
        )
        names = reader.schema.names
        for field in fields:
            if not any(_holds(name, field) for name in names):
                problem = f"{file.path} has no column {field!r}, only {list_fields(names)}."
                raise ValueError(f"{problem} Name one.")
        wanted = [*fields, *optional] or list(names)
        wanted += filter(BEARS_ON_TRAINING.search, names if optional else [])
        columns = [name for name in names if any(_holds(name, field) for field in wanted)]
        for group in reader.row_groups(columns):
            row = group.first_row
            if group.row_bytes > file.max_bytes:
                raise file.too_long(f"row {row} or another of the {group.num_rows} in its group")
            # A dictionary can make long texts look short, so the count has a cap as well.
            rows = max(1, min(READ_BYTES // (group.row_bytes + 1), 1024))
            for batch in reader.batches(group, columns, rows):
                values = _as_dicts(file, batch, row)
                yield Records(file, "row", range(row, row := row + len(batch)), values)


def _holds(column: str, field: str) -> bool:
    return field == column or field.startswith((f"{column}.", f"{column}/"))


def _as_dicts(file: InputFile, batch: Any, first: int) -> list[Any]:
    """The rows of a record batch. If something is wrong, they are taken one by one to find it."""
    try:
        if batch.nbytes <= file.max_bytes:
            rows = list(batch.to_pylist())
            for column in batch.schema:
                if has_json(column.type):
                    for row in rows:
                        row[column.name] = tag_json(row[column.name], column.type)
            return rows
        problem = file.too_long(f"row {first}")
    except UnicodeDecodeError as error:
        problem = file.error(f"row {first}", f"invalid UTF-8 ({error}). Fix or remove this row.")
    if len(batch) == 1:
        raise problem
    return [_as_dicts(file, batch.slice(n, 1), first + n)[0] for n in range(len(batch))]

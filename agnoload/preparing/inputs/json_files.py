"""JSON in all the layouts in which records are saved, of which JSON lines are the usual one."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from agnoload.formats.jsonl.stream import (
    DECODER,
    INDENTED,
    LINES_OF_LISTS,
    TOO_DEEP,
    check_values,
    read_array,
    read_values,
)
from agnoload.preparing.chat.turns import is_conversation
from agnoload.preparing.inputs.fields import Records, look_up
from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.inputs.lines import READ_BYTES, read_lines, read_text

JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
# A number that is not expected to be a line of any file. `_parse_quickly` puts it between lines.
FENCE = 730_914_682_557_301


def read_json(file: InputFile, fields: Sequence[str]) -> Iterator[Records]:
    """Read JSON lines or an array. The content says which, as people mix up the extensions."""
    head = next(read_text(file), "").lstrip()
    one_list = file.format == "jsonl" and re.match(r'\[ *"', head) is not None
    if head.startswith("[") and not LINES_OF_LISTS.match(head) and not one_list:
        return _gathered(file, read_array(file, read_text(file)))
    if INDENTED.match(head):
        return _opening_a_lone_object(_gathered(file, read_values(file, read_text(file))), fields)
    return _opening_a_lone_object(_read_lines(file), fields)


def _gathered(file: InputFile, items: Iterator[tuple[Any, str]]) -> Iterator[Records]:
    first, size, values = 1, 0, []
    for value, text in items:
        values.append(value)
        size += len(text)
        if size >= READ_BYTES:
            yield Records(file, "record", range(first, first + len(values)), values)
            first, size, values = first + len(values), 0, []
    if values:
        yield Records(file, "record", range(first, first + len(values)), values)


def _opening_a_lone_object(some: Iterator[Records], fields: Sequence[str]) -> Iterator[Records]:
    """If a file is one object that holds the records, keyed by id or in a list, give those."""
    some = (records for records in some if records.numbers)
    first = list(islice(some, 1))
    if first and len(first[0].numbers) == 1:
        first += islice(some, 1)
        if not first[1:] and (inside := _records_in(first[0].values[0], fields)):
            first = [Records(first[0].file, "record", range(1, len(inside) + 1), inside)]
    yield from first
    yield from some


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


def _read_lines(file: InputFile) -> Iterator[Records]:
    first = 1
    for lines in read_lines(file, allow_cr=True):
        if len(lines[0]) > file.max_values:  # Only a first line can be longer than one read.
            check_values(file, f"line {first}", lines[0], 0)
        if (values := _parse_quickly(lines)) is not None:
            yield Records(file, "line", range(first, first + len(lines)), values)
        else:
            # Files that were joined with `cat` keep a byte-order mark in the middle.
            stripped = enumerate((line.lstrip("\ufeff").strip() for line in lines), first)
            parsed = {number: _parse(file, number, line) for number, line in stripped if line}
            yield Records(file, "line", list(parsed), list(parsed.values()))
        first += len(lines)


def _parse_quickly(lines: list[str]) -> list[Any] | None:
    """Parse all the lines in one call, or return None unless each holds exactly one value.

    The lines become one array, with `FENCE` after each. A line that holds half a value, or two
    values, moves a fence from its place, and that is how it is noticed.
    """
    try:
        items: list[Any] = DECODER.decode("[" + f",{FENCE},".join(lines) + f",{FENCE}]")
    except (ValueError, RecursionError):
        return None
    return items[::2] if len(items) == 2 * len(lines) == 2 * items[1::2].count(FENCE) else None


def _parse(file: InputFile, number: int, line: str) -> Any:
    try:
        return DECODER.decode(line)
    except RecursionError:
        raise file.error(f"line {number}", TOO_DEEP) from None
    except ValueError as error:
        cause = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
        at = getattr(error, "pos", 0)
        shown = repr(line[:40]) if at < 40 else f"the part that ends {line[at - 30 : at + 1]!r}"
        raise file.error(
            f"line {number}",
            f"{shown} is not valid JSON ({cause}). The file should hold one whole record on "
            "each line, or one array of records and nothing else. Mend or remove the line.",
        ) from None

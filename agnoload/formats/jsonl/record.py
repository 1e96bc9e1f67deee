"""One line of JSON as an example, within limits, and what to say of JSON that is not records."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from agnoload.core.source import Example
from agnoload.sources.examples import (
    as_example,
)

MAX_RECORD_BYTES = 64 * 2**20
# Python needs up to 100 bytes for a value that takes two in the file.
MAX_RECORD_VALUES = 4 * 2**20


@dataclass(frozen=True)
class JsonFile:
    """The limits on the records of the file at `path`, and the errors that name it."""

    path: object
    max_bytes = MAX_RECORD_BYTES
    max_values = MAX_RECORD_VALUES

    def error(self, place: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}, {place}: {problem}")

    def too_long(self, place: str) -> ValueError:
        return self.error(
            place,
            f"it is past the limit of {self.max_bytes:,} bytes and {self.max_values:,} values in a "
            "record. Check that the file holds one record on each line, or split the record.",
        )

    too_many_values = too_long


def lines_within_limits(readline: Callable[[int], bytes], path: object) -> Iterator[bytes]:
    """The lines that `readline` gives, of which none is read or parsed if it is too large."""
    for number, line in enumerate(iter(partial(readline, MAX_RECORD_BYTES + 1), b""), 1):
        is_long = len(line) > MAX_RECORD_VALUES
        if is_long and (
            len(line) > MAX_RECORD_BYTES or sum(map(line.count, b",[{")) > MAX_RECORD_VALUES
        ):
            raise JsonFile(path).too_long(f"line {number}")
        yield line


def parse_record(line: bytes) -> Example:
    """Parse one line. A ValueError says what is wrong with it, but not where it is.

    >>> parse_record(b'{"ids": [4, 2], "meta": {"url": "a.org"}}')
    {'ids': array([4, 2]), 'meta/url': 'a.org'}
    """
    try:
        # Not strict: a raw tab inside a string is against the standard, but has only one meaning.
        record = json.loads(line.decode("utf-8-sig"), strict=False)
        if not isinstance(record, dict | list | str):
            raise ValueError(f"{json.dumps(record)} is not a record")
        return as_example(record)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg} at column {error.pos + 1})") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"not valid UTF-8 ({error.reason} at byte {error.start + 1})") from None
    except (RecursionError, MemoryError):
        raise ValueError("nested too deeply, or too large for memory") from None


def refuse_one_object(text: bytes, path: object, *, is_spread: bool) -> None:
    """Refuse a file that is one JSON object with all the examples inside, saying how to read it."""
    try:
        whole = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return
    if isinstance(whole, dict) and (found := _layout_of(whole, is_spread)):
        layout, way = found
        raise ValueError(
            f"{path} is one JSON object that holds {layout}, and not a record on each line. With "
            f"data = json.load(file), pass {way} to open_source."
        )


def _layout_of(whole: dict[str, Any], is_spread: bool) -> tuple[str, str] | None:
    """How an object holds its examples, and the code that lists them. None for a single record."""
    values = list(whole.values())
    for key, value in whole.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            is_only_list = sum(isinstance(other, list) for other in values) == 1
            if is_only_list or not any(map(_is_numbers, values)):
                return f"a list of records under {key!r}", f"data[{key!r}]"
    rows = "[dict(zip(data, row)) for row in zip(*{})]"
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for value in values for key in value):  # As pandas writes a table.
            return "columns", rows.format("(column.values() for column in data.values())")
        return "records keyed by id", "list(data.values())"
    if values and all(isinstance(value, list) for value in values):
        if any(value and isinstance(value[0], list) for value in values):
            return "columns", rows.format("data.values()")
        if len(values) > 16 or all(key[-1:].isdigit() for key in whole):
            return "sequences keyed by id", "list(data.values())"
    return ("a single record", "[data]") if is_spread else None


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)

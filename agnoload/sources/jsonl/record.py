"""One line of JSON as an example, within limits, and what to say of JSON that is not records."""

import json
from typing import Any

from agnoload.sources.features import as_example
from agnoload.sources.source import Example

MAX_RECORD_BYTES = 64 * 2**20
# Python needs up to 100 bytes for a value that takes two in the file.
MAX_RECORD_VALUES = 4 * 2**20


def count_values(text: bytes) -> int:
    """An upper bound on the values in some JSON, found without parsing it."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def too_large(place: str) -> ValueError:
    return ValueError(
        f"{place} is past the limit of {MAX_RECORD_BYTES:,} bytes and {MAX_RECORD_VALUES:,} values "
        "in a record. Check that the file holds one record on each line, or split the record."
    )


def check_size(line: bytes, place: str) -> None:
    if len(line) > MAX_RECORD_BYTES or count_values(line) > MAX_RECORD_VALUES:
        raise too_large(place)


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


def refuse_one_object(text: bytes, path: object) -> None:
    """Refuse a file that is one JSON object with all the examples inside, saying how to read it."""
    try:
        whole = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return
    if isinstance(whole, dict) and (found := _layout_of(whole, is_spread=b"\n" in text.strip())):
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

"""Records with named fields, whatever file they come from, and the text in those fields."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

from agnoload.preparing.inputs.input_file import InputFile


@dataclass(frozen=True)
class Records:
    """Some consecutive records of one file.

    Attributes:
        unit: What error messages call a record's place: "line", "row" or "record".
        numbers: The number of each record, in that unit.
        values: The records. A row of a CSV or TSV file is a list of texts.
        columns: For such rows, the index of each field within a row.
    """

    unit: str
    numbers: Sequence[int]
    values: list[Any]
    columns: Mapping[str, int] | None = None


def leaves(record: Any, prefix: str = "", depth: int = 8) -> Iterator[tuple[str, Any]]:
    """Each field of a record with its value. List items count from 1, as columns do.

    >>> dict(leaves({"id": 7, "pair": {"en": "cat"}, "turns": ["hi"]}))
    {'id': 7, 'pair.en': 'cat', 'turns.1': 'hi'}
    """
    if isinstance(record, dict | list) and record and depth:
        items = record.items() if isinstance(record, dict) else enumerate(record[:3], 1)
        for key, value in items:
            yield from leaves(value, f"{prefix}{key}.", depth - 1)
    else:
        yield prefix[:-1] if prefix else "text", record


def list_fields(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if names[20:] else "")


def look_up(record: Any, field: str) -> Any:
    """The value of a field, whose parts are joined by "." or "/". Raises KeyError.

    >>> look_up({"turns": [{"a.b": "hi"}]}, "turns.1/a.b")
    'hi'
    """
    if isinstance(record, list):
        record = {str(number): item for number, item in enumerate(record, 1)}
    if isinstance(record, dict):
        for name in (field, field.replace(".", "/")):  # TFDS flattens names with "/".
            if name in record:
                return record[name]
        for cut, character in enumerate(field):
            if character in "./" and field[:cut] in record:
                with suppress(KeyError):
                    return look_up(record[field[:cut]], field[cut + 1 :])
    raise KeyError(field)


def texts_of(file: InputFile, records: Records, field: str) -> list[str]:
    """One field of each record, checked to be text."""
    if records.columns is not None:
        return list(map(itemgetter(records.columns[field]), records.values))
    with suppress(KeyError, TypeError, UnicodeError):
        texts = [record[field] for record in records.values]
        if texts and isinstance(texts[0], bytes):
            return list(map(bytes.decode, texts))
        "".join(texts).encode()  # Fails if any of them is not text, and is faster than a loop.
        return texts
    return [
        _text_of(file, f"{records.unit} {number}", record, field)
        for number, record in zip(records.numbers, records.values, strict=True)
    ]


def _text_of(file: InputFile, place: str, record: Any, field: str) -> str:
    try:
        is_bare = field == "text" and not isinstance(record, dict | list)
        value = record if is_bare else look_up(record, field)
    except KeyError:
        names = [name for name, _ in islice(leaves(record), 21)]
        raise file.error(
            place,
            f"there is no field {field!r}, only {list_fields(names)}. Name another field, or "
            "mend or remove this record.",
        ) from None
    if not isinstance(value, str | bytes):
        shown = "null" if value is None else repr(value)[:60]
        nested = [name for name, _ in islice(leaves(value, f"{field}."), 21) if name != field]
        advice = f"Name a part of it: {list_fields(nested)}." if nested else ""
        raise file.error(
            place,
            f"{field!r} is {shown}, not text. "
            + (advice or "Name another field, or mend or remove this record."),
        )
    try:
        return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError as error:
        raise file.error(
            place, f"{field!r} is not valid UTF-8 text ({error}). Mend or remove this record."
        ) from None

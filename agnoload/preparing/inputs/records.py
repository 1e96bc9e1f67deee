"""Records with named fields, whatever file they come from, and the text in those fields."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from agnoload.preparing.chat.turns import chat_flags, is_conversation
from agnoload.preparing.inputs.files import READ_BYTES, TEXT_FORMATS, InputFile


@dataclass(frozen=True)
class Records:
    """Some consecutive records of one file.

    Attributes:
        unit: What error messages call a record's place: "line", "row" or "record".
        numbers: The number of each record, in that unit.
        values: The records, unless there are `columns`.
        columns: For plain text and tables, which hold only text: the texts of each field.
    """

    file: InputFile
    unit: str
    numbers: Sequence[int]
    values: Sequence[Any] = ()
    columns: Mapping[str, list[str]] | None = None

    def error(self, index: int, problem: str) -> ValueError:
        return self.file.error(f"{self.unit} {self.numbers[index]}", problem)

    def first(self) -> Any:
        if self.columns is None:
            return self.values[0]
        return {name: texts[0] for name, texts in self.columns.items()}

    def column(self, field: str, *, is_optional: bool = False) -> list[Any]:
        """One field of each record, as JSON would hold it. A missing optional one is None."""
        if self.columns is not None:
            return self.columns.get(field) or [None] * len(self.numbers)
        values = [self._look_up(n, field, is_optional) for n in range(len(self.numbers))]
        return values if self.file.format in TEXT_FORMATS else list(map(_as_in_json, values))

    def texts(self, field: str, *, may_be_null: bool = False) -> list[str]:
        """One field of each record, checked to be text. If it may be null, null is ""."""
        if self.columns is not None:
            return self.columns[field]
        with suppress(KeyError, TypeError, UnicodeError):
            texts = [record[field] for record in self.values]
            if texts and isinstance(texts[0], bytes):
                return list(map(bytes.decode, texts))
            "".join(texts).encode()  # Fails if any of them is not text, and is faster than a loop.
            return texts
        return [self._text(index, field, may_be_null) for index in range(len(self.numbers))]

    def _look_up(self, index: int, field: str, is_optional: bool = False) -> Any:
        record = self.values[index]
        try:
            is_bare = field == "text" and not isinstance(record, dict | list)
            is_bare |= field == "messages" and isinstance(record, list) and is_conversation(record)
            return record if is_bare else look_up(record, field)
        except KeyError:
            if is_optional:
                return None
        names = [name for name, _ in islice(leaves(record), 21)]
        raise self.error(
            index,
            f"there is no field {field!r}, only {list_fields(names)}. Name another field, or "
            "fix or remove this record.",
        )

    def _text(self, index: int, field: str, may_be_null: bool) -> str:
        value = self._look_up(index, field)
        if value is None and may_be_null:
            return ""
        if not isinstance(value, str | bytes):
            shown = "null" if value is None else reprlib.repr(value)[:60]
            nested = [name for name, _ in islice(leaves(value, f"{field}."), 21) if name != field]
            advice = "Name another field, or fix or remove this record."
            if is_conversation(value):
                flags = chat_flags(self.values[index]) or f"--chat {field}"
                advice = f"It is a conversation: name the fields with {flags} instead."
            elif nested and isinstance(value, list) and isinstance(value[0], int):
                advice = "If that is tokenised already, it needs no preparing: use open_source."
            elif nested:
                advice = f"Name a part of it: {list_fields(nested)}."
            raise self.error(index, f"{field!r} is {shown}, not text. {advice}")
        try:
            return (value.encode() if isinstance(value, str) else value).decode()
        except UnicodeError as error:
            problem = f"{field!r} is not valid UTF-8 text ({error}). Fix or remove this record."
            raise self.error(index, problem) from None


def gathered(
    file: InputFile, unit: str, sized: Iterable[tuple[int, Any, int]]
) -> Iterator[Records]:
    """Records, each given as its number, its value and its size, in blocks of about one read."""
    numbers, values, held = [], [], 0
    for number, value, size in sized:
        numbers.append(number)
        values.append(value)
        held += size + 64
        if held >= READ_BYTES:
            yield Records(file, unit, numbers, values)
            numbers, values, held = [], [], 0
    yield Records(file, unit, numbers, values)


def _as_in_json(value: Any) -> Any:
    """Binary formats hold text as bytes, and give a dict a null for each key that others have."""
    if isinstance(value, dict):
        return {key: _as_in_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_as_in_json, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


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
        number = re.match(r"[1-9][0-9]{0,9}", field)
        place = int(number[0]) if number else 0
        record = {str(place): record[place - 1]} if 0 < place <= len(record) else {}
    if isinstance(record, dict):
        for name in (field, field.replace(".", "/")):  # TFDS flattens names with "/".
            if name in record:
                return record[name]
        for cut, character in enumerate(field):
            if character in "./" and field[:cut] in record:
                with suppress(KeyError):
                    return look_up(record[field[:cut]], field[cut + 1 :])
    raise KeyError(field)

"""Records with named fields, whatever file they come from, and the text in those fields."""

import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.formats.json_columns import JsonText
from agnoload.preparing.inputs.files import READ_BYTES, TEXT_FORMATS, InputFile
from agnoload.preparing.inputs.turns import chat_flags, is_conversation

OTHER_FIELD = "Name another field, or fix or remove this record."
IDS = "If it is tokenised already, it needs no preparing: use open_source."


@dataclass(frozen=True)
class Records:
    """Some consecutive records of one file.

    Attributes:
        unit: What error messages call a record's place: "line", "row" or "record".
        numbers: The number of each record, in that unit.
        values: The records, unless there are `columns`.
        columns: For plain text and tables, which hold only text: the texts of each field.
        source: The bytes of the `values`, if those are strict JSON, whose texts are all valid.
    """

    file: InputFile
    unit: str
    numbers: Sequence[int]
    values: Sequence[Any] = ()
    columns: Mapping[str, list[str]] | None = None
    source: bytes = b""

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
        if is_optional:
            values = [each.get(field) if isinstance(each, dict) else None for each in self.values]
        else:
            values = [self._look_up(index, field) for index in range(len(self.numbers))]
        return values if self.file.format in TEXT_FORMATS else _as_in_json(values)

    def beside(self, fields: Sequence[str], ignored: Collection[str]) -> list[dict[str, Any]]:
        """The other keys of each record, with those that stand beside a nested field."""
        paths = [re.split(r"[./]", field) for field in fields]
        known = {*ignored, *fields, *(name for path in paths for name in path)}
        parents = {".".join(path[:-1]) for path in paths if path[1:]}
        rows = self.values
        if self.columns is not None:
            cells = zip(*self.columns.values(), strict=True)
            rows = [dict(zip(self.columns, row, strict=True)) for row in cells]
        found = []
        for record in rows:
            holders = [record]
            for parent in parents:
                with suppress(KeyError):
                    holders.append(look_up(record, parent))
            items = (item for one in holders if isinstance(one, dict) for item in one.items())
            found.append({key: value for key, value in items if key not in known})
        return found if self.file.format in TEXT_FORMATS else _as_in_json(found)

    def texts(self, field: str, *, may_be_null: bool = False) -> list[str]:
        """One field of each record, checked to be text. If it may be null, null is ""."""
        if self.columns is not None:
            return self.columns[field]
        with suppress(KeyError, TypeError, UnicodeError):
            texts = [record[field] for record in self.values]
            if not self.source:
                "".join(texts).encode()  # Fails if any is not valid, and is faster than a loop.
            if set(map(type, texts)) <= {str}:
                return texts
        values = ("" if value is None and may_be_null else value for value in self.column(field))
        return [self._checked(index, field, value) for index, value in enumerate(values)]

    def _look_up(self, index: int, field: str) -> Any:
        """A record that is only a text is the field "text", and only a conversation "messages"."""
        record = self.values[index]
        is_bare = field == "text" and not isinstance(record, dict | list)
        is_bare |= field == "messages" and isinstance(record, list) and is_conversation(record)
        try:
            return record if is_bare else look_up(record, field)
        except KeyError:
            problem = f"there is no field {field!r}, only {list_fields(leaves(record))}."
            raise self.error(index, f"{problem} {OTHER_FIELD}") from None

    def _checked(self, index: int, field: str, value: Any) -> str:
        if not isinstance(value, str):
            advice = OTHER_FIELD
            if is_conversation(value):
                flags = chat_flags(self.values[index]) or f"--chat {field}"
                advice = f"It is a conversation: name the fields with {flags} instead."
            elif isinstance(value, dict | list):
                advice = f"Name a part of it: {list_fields(leaves(value, f'{field}.'))}. {IDS}"
            shown = "null" if value is None else reprlib.repr(value)[:60]
            raise self.error(index, f"{field!r} is {shown}, not text. {advice}")
        try:
            value.encode()
        except UnicodeError as error:
            problem = f"{field!r} is not valid UTF-8 text, at character {error.args[2] + 1}."
            raise self.error(index, f"{problem} Fix or remove this record.") from None
        return value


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


def nested(example: Mapping[str, Any]) -> dict[str, Any]:
    """An example with the structs that a source has opened up into features put together again.

    >>> nested({"id": 7, "input/tools": [], "input/seed": 0})
    {'id': 7, 'input': {'tools': [], 'seed': 0}}
    """
    record: dict[str, Any] = {}
    for name, value in example.items():
        top, _, rest = name.partition("/")
        if rest and top not in example:
            record.setdefault(top, {})[rest] = value
        else:
            record[name] = value
    return {key: value if key in example else nested(value) for key, value in record.items()}


def _as_in_json(value: Any) -> Any:
    """Binary formats hold text as bytes, and give a dict a null for each key that others have."""
    if isinstance(value, JsonText):
        with suppress(ValueError, RecursionError):  # `datasets` lets plain text in too.
            return json.loads(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return _as_in_json(value.item())
    if isinstance(value, dict):
        return {key: _as_in_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_as_in_json, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def leaves(record: Any, prefix: str = "", depth: int = 8) -> dict[str, Any]:
    """Each field of a record with its value. List items count from 1, as columns do.

    >>> leaves({"id": 7, "pair": {"en": "cat"}, "turns": ["hi"]})
    {'id': 7, 'pair.en': 'cat', 'turns.1': 'hi'}
    """
    if not (isinstance(record, dict | list) and record and depth):
        return {prefix[:-1] if prefix else "text": record}
    found: dict[str, Any] = {}
    for key, value in record.items() if isinstance(record, dict) else enumerate(record[:3], 1):
        found |= leaves(value, f"{prefix}{key}.", depth - 1)
    return found


def list_fields(fields: Iterable[str]) -> str:
    names = list(fields)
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

"""Parsing JSON records within limits: lines, arrays of any size, and indented objects.

All are parsed a record at a time by Python's own decoder. ijson would refuse a `NaN` or a very
large number in a field that nobody asked for, and put "?" in a text for half a surrogate pair.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from agnoload.core.source import Example
from agnoload.sources.examples import as_example

# Not strict: a raw tab inside a string is against the standard, but can mean only one thing.
DECODER = json.JSONDecoder(strict=False)
TOO_DEEP = "its lists and objects are nested too deeply, by hundreds of levels. Fix or remove it."
CONTENT = re.compile(r"[^ \t\r\n]")
STRING_OR_PUNCTUATION = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
# A line of its own may be a list too, and then the file is not one array.
LINES_OF_LISTS = re.compile(r"\s*\[[^\n]*\]\s*\n\s*\[")
# The start of an object that goes on over several lines, as `jq .` writes it.
INDENTED = re.compile(r'\s*\{(([^\n]*[\[{])?[ \r]*\n|[^\n]*,[ \r]*\n\s*")')

MAX_RECORD_BYTES = 64 * 2**20
# Python needs up to 100 bytes for a value that takes two in the file.
MAX_RECORD_VALUES = 4 * 2**20


class LimitedFile(Protocol):
    """The limits on a file's records, and its errors, which `open_source` and `prepare` word."""

    @property
    def max_bytes(self) -> int: ...

    @property
    def max_values(self) -> int: ...

    def error(self, place: str, problem: str) -> ValueError: ...

    def too_long(self, place: str) -> ValueError: ...

    def too_many_values(self, place: str) -> ValueError: ...


def check_values(file: LimitedFile, place: str, text: str, start: int) -> None:
    """Refuse the JSON value at `start` if parsing it would make too many objects."""
    depth, left = 0, file.max_values
    for token in STRING_OR_PUNCTUATION.finditer(text, start):
        first = text[token.start()]
        depth += (first in "[{") - (first in "]}")
        left -= first in "[{,"
        if left < 0:
            raise file.too_many_values(place)
        if depth <= 0:
            return


class _Cursor:
    """A position in a file's text, of which only the part around that position is in memory.

    Attributes:
        text: The part that is in memory.
        at: The position, as an index into `text`.
        lines_before: How many lines of the file came before `text`.
        record: The number of the record at the position, counting from 1.
    """

    def __init__(self, file: LimitedFile, pieces: Iterator[str]) -> None:
        self.file, self.pieces = file, pieces
        self._max_bytes, self._max_values = file.max_bytes, file.max_values
        self.text, self.at, self.lines_before, self.record = "", 0, 0, 1

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long value takes few tries. False at the end."""
        self.lines_before += self.text.count("\n", 0, self.at)
        pieces, added = [self.text[self.at :]], 0
        wanted = min(len(pieces[0]), self._max_bytes - len(pieces[0]))
        for piece in self.pieces:
            pieces.append(piece)
            added += len(piece)
            if added > max(wanted, 0):
                break
        self.text, self.at = "".join(pieces), 0
        return added > 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := CONTENT.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_more():
                return ""
        self.at = found.start()
        return found.group()

    def value(self) -> tuple[Any, str]:
        """Parse the next value. Returns it and its text."""
        limit = self._max_bytes
        self.peek()
        while True:
            if len(self.text) - self.at > self._max_values:
                check_values(self.file, f"record {self.record}", self.text, self.at)
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # A value that is only cut off fails within its last escape or literal.
                if error.pos < len(self.text) - 16 and "Unterminated" not in error.msg:
                    raise self.error(error.msg, error.pos) from None
                if len(self.text) - self.at > limit:
                    raise self.file.too_long(self._place(self.at)) from None
                ahead = error.pos - self.at
                if not self._read_more():
                    raise self.error(error.msg, ahead) from None
            except RecursionError:
                raise self.file.error(self._place(self.at), TOO_DEEP) from None
            except ValueError as error:
                raise self.error(str(error), self.at) from None
            else:
                text = self.text[self.at : end]
                if 4 * len(text) > limit and len(text.encode(errors="replace")) > limit:
                    raise self.file.too_long(self._place(self.at))
                self.at = end
                return value, text

    def _place(self, at: int) -> str:
        line = self.lines_before + self.text.count("\n", 0, at) + 1
        return f"line {line} (record {self.record})"

    def error(self, cause: str, at: int) -> ValueError:
        near = repr(self.text[at : at + 20]) if self.text[at:].strip() else "the end of the file"
        return self.file.error(
            self._place(at),
            f"not valid JSON at {near} ({cause}). Fix it, or copy a cut-off file again.",
        )


def read_array(file: LimitedFile, pieces: Iterator[str]) -> Iterator[tuple[Any, str]]:
    """Each item of the array that `pieces` spell, with its text."""
    cursor = _Cursor(file, pieces)
    cursor.peek()
    cursor.at += 1
    while cursor.peek() != "]":
        item = cursor.value()
        following = cursor.peek()
        if following not in (",", "]"):
            raise cursor.error("Expecting ',' or ']'", cursor.at)
        cursor.at += following == ","
        cursor.record += 1
        yield item
    cursor.at += 1
    if cursor.peek():
        raise cursor.error("Expecting nothing after the array", cursor.at)


def read_values(file: LimitedFile, pieces: Iterator[str]) -> Iterator[tuple[Any, str]]:
    """Each of the values that follow each other with only white space between, with its text."""
    cursor = _Cursor(file, pieces)
    while cursor.peek():
        yield cursor.value()
        cursor.record += 1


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


def _is_numbers(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)

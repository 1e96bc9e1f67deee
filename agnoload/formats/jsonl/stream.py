"""JSON whose records do not stand one on each line: arrays of any size, and indented objects.

They are parsed a record at a time by Python's own decoder. ijson would refuse a `NaN` or a very
large number in a field that nobody asked for, and put "?" in a text for half a surrogate pair.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Protocol

# Not strict: a raw tab inside a string is against the standard, but can mean only one thing.
DECODER = json.JSONDecoder(strict=False)
TOO_DEEP = "its lists and objects are nested too deeply, by hundreds of levels. Mend or remove it."
CONTENT = re.compile(r"[^ \t\r\n]")
STRING_OR_PUNCTUATION = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
# A line of its own may be a list too, and then the file is not one array.
LINES_OF_LISTS = re.compile(r"\s*\[[^\n]*\]\s*\n\s*\[")
# The start of an object that goes on over several lines, as `jq .` writes it.
INDENTED = re.compile(r'\s*\{(([^\n]*[\[{])?[ \r]*\n|[^\n]*,[ \r]*\n\s*")')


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
            f"not valid JSON at {near} ({cause}). Mend it, or copy a cut-off file again.",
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

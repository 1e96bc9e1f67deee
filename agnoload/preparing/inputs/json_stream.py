"""JSON whose records do not stand one on each line: arrays of any size, and indented objects.

They are parsed a record at a time by Python's own decoder. ijson would refuse a `NaN` or a very
large number in a field that nobody asked for, and put "?" in a text for half a surrogate pair.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from agnoload.preparing.inputs.fields import Records
from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.inputs.lines import READ_BYTES, read_text

# Not strict: a raw tab inside a string is against the standard, but can mean only one thing.
DECODER = json.JSONDecoder(strict=False)
TOO_DEEP = "its lists and objects are nested too deeply, by hundreds of levels. Mend or remove it."
CONTENT = re.compile(r"[^ \t\r\n]")
STRING_OR_PUNCTUATION = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)


def check_size(file: InputFile, place: str, text: str, start: int) -> None:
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

    def __init__(self, file: InputFile) -> None:
        self.file, self.pieces = file, read_text(file)
        self._max_values = file.max_values
        self.text, self.at, self.lines_before, self.record = "", 0, 0, 1

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long value takes few tries. False at the end."""
        self.lines_before += self.text.count("\n", 0, self.at)
        pieces, added = [self.text[self.at :]], 0
        wanted = min(len(pieces[0]), self.file.corpus.max_record_bytes - len(pieces[0]))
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

    def value(self) -> tuple[Any, int]:
        """Parse the next value. Returns it and its size."""
        limit = self.file.corpus.max_record_bytes
        self.peek()
        while True:
            if len(self.text) - self.at > self._max_values:
                check_size(self.file, f"record {self.record}", self.text, self.at)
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
                size = end - self.at
                if 4 * size > limit and len(self.text[self.at : end].encode()) > limit:
                    raise self.file.too_long(self._place(self.at))
                self.at = end
                return value, size

    def _place(self, at: int) -> str:
        line = self.lines_before + self.text.count("\n", 0, at) + 1
        return f"line {line} (record {self.record})"

    def error(self, cause: str, at: int) -> ValueError:
        near = repr(self.text[at : at + 20]) if self.text[at:].strip() else "the end of the file"
        return self.file.error(
            self._place(at),
            f"not valid JSON at {near} ({cause}). Mend it, or copy a cut-off file again.",
        )


def read_array(file: InputFile) -> Iterator[Records]:
    cursor = _Cursor(file)
    cursor.peek()
    cursor.at += 1
    values: list[Any] = []
    size = 0
    while cursor.peek() != "]":
        value, used = cursor.value()
        values.append(value)
        size += used
        following = cursor.peek()
        if following not in (",", "]"):
            raise cursor.error("Expecting ',' or ']'", cursor.at)
        cursor.at += following == ","
        cursor.record += 1
        if size >= READ_BYTES or cursor.peek() == "]":
            yield Records(file, "record", range(cursor.record - len(values), cursor.record), values)
            values, size = [], 0
    cursor.at += 1
    if cursor.peek():
        raise cursor.error("Expecting nothing after the array", cursor.at)


def read_values(file: InputFile) -> Iterator[Records]:
    """Values that follow each other with only white space between them, as `jq .` writes them."""
    cursor = _Cursor(file)
    while cursor.peek():
        values: list[Any] = []
        size = 0
        while size < READ_BYTES and cursor.peek():
            value, used = cursor.value()
            values.append(value)
            size += used
            cursor.record += 1
        yield Records(file, "record", range(cursor.record - len(values), cursor.record), values)

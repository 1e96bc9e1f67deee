"""JSON lines, and JSON arrays of any size, as a stream of records.

Arrays are parsed a record at a time by Python's own decoder. ijson would refuse a `NaN` or a very
large number in a field that nobody asked for, and put "?" in a text for half a surrogate pair.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from agnoload.preparing.inputs.fields import Records
from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.inputs.lines import READ_BYTES, read_lines, read_text

# Not strict: a raw tab inside a string is against the standard, but can mean only one thing.
DECODER = json.JSONDecoder(strict=False)
# A number that is not expected to be a line of any file. `_parse_quickly` puts it between lines.
FENCE = 730_914_682_557_301
CONTENT = re.compile(r"[^ \t\r\n]")


def read_json(file: InputFile, format: str) -> Iterator[Records]:
    """Read JSON lines or an array. The content says which, as people mix up the extensions."""
    head = next(read_text(file), "").lstrip()
    lines_of_lists = re.match(r"\[[^\n]*\]\s*\n\s*\[", head) is not None
    one_list = format == "jsonl" and re.match(r'\[ *"', head) is not None
    is_array = head.startswith("[") and not lines_of_lists and not one_list
    return _read_array(file) if is_array else _read_lines(file)


def _read_lines(file: InputFile) -> Iterator[Records]:
    first = 1
    for lines in read_lines(file, allow_cr=True):
        if (values := _parse_quickly(lines)) is not None:
            yield Records("line", range(first, first + len(lines)), values)
        else:
            # Files that were joined with `cat` keep a byte-order mark in the middle.
            stripped = enumerate((line.lstrip("\ufeff").strip() for line in lines), first)
            parsed = {number: _parse(file, number, line) for number, line in stripped if line}
            yield Records("line", list(parsed), list(parsed.values()))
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
    except (ValueError, RecursionError) as error:
        cause = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
        raise file.error(
            f"line {number}",
            f"{line[:40]!r} is not valid JSON ({cause}). The file should hold one whole record on "
            "each line, or one array of records and nothing else. Mend or remove the line.",
        ) from None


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
            except (ValueError, RecursionError) as error:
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


def _read_array(file: InputFile) -> Iterator[Records]:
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
            yield Records("record", range(cursor.record - len(values), cursor.record), values)
            values, size = [], 0
    cursor.at += 1
    if cursor.peek():
        raise cursor.error("Expecting nothing after the array", cursor.at)

"""From a JSON file as people save it to lines of UTF-8, each of which holds one record."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial

from agnoload.core.source import Example
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.streams import open_stream
from agnoload.formats.format import HEAD_BYTES, Content
from agnoload.formats.jsonl.record import (
    JsonFile,
    lines_within_limits,
    parse_record,
    refuse_one_object,
)
from agnoload.formats.jsonl.stream import INDENTED, LINES_OF_LISTS, read_array, read_values
from agnoload.sources.examples import (
    is_sequence,
)

_ARRAY_START = re.compile(r"\s*\[\s*[][{]")
_READ_CHARACTERS = 2**20


def parsed(line: bytes, place: Callable[[], str]) -> Example:
    try:
        return parse_record(line)
    except ValueError as error:
        raise ValueError(
            f"{place()}: {str(error).rstrip('.')}. The file should hold one whole record on each "
            "line, or one array of records. Mend or remove this one."
        ) from None


def head_of(file: DataFile) -> tuple[str, str]:
    """The start of a file's text, and its encoding."""
    with open_stream(file.path) as stream:
        head = stream.read(16 * HEAD_BYTES)
    encoding = json.detect_encoding(head)
    return head.decode(encoding, "ignore"), encoding


def is_lines(head: str) -> bool:
    """Whether the text has a record on each line, and not one array or indented records."""
    is_array = _ARRAY_START.match(head) and not LINES_OF_LISTS.match(head)
    return not (is_array or INDENTED.match(head))


def unit_of(file: DataFile) -> str:
    """What errors call the place of a record in this file."""
    return "Line" if is_lines(head_of(file)[0]) else "Record"


def utf8_lines(file: DataFile) -> Iterator[bytes]:
    """Each line of a file in UTF-8. If its records are not lines, each of those as a line."""
    head, encoding = head_of(file)
    with open_stream(file.path) as stream:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            if is_lines(head):
                yield from lines_within_limits(
                    lambda size: text.readline(size).encode(errors="surrogateescape"), file.path
                )
                return
            read = read_values if INDENTED.match(head) else read_array
            pieces = iter(partial(text.read, _READ_CHARACTERS), "")
            for record, line in read(JsonFile(file.path), pieces):
                if "\n" in line:
                    line.encode()  # Bytes that were not UTF-8 must not come out as escapes.
                    line = json.dumps(record, separators=(",", ":"))
                yield line.encode(errors="surrogateescape") + b"\n"
        except UnicodeError as error:
            raise ValueError(f"{file.path} is not valid {encoding} ({error}). Mend it.") from None


def first_record(file: DataFile, content: Content) -> Example | None:
    lines = (pair for pair in enumerate(utf8_lines(file), 1) if not is_blank(pair[1]))
    number, first = next(lines, (0, b""))
    if not first:
        return None
    head = head_of(file)[0]
    is_spread = bool(INDENTED.match(head))
    # An object that is alone in its file may be a record, or may hold all the records.
    may_hold_all = is_spread or (content.format == "json" and is_lines(head))
    if may_hold_all and not next(lines, None):
        refuse_one_object(first, file.path, is_spread=is_spread)
    return parsed(first, lambda: f"{unit_of(file)} {number} of {file.path}")


def is_blank(line: bytes) -> bool:
    return len(line) < 2**12 and not line.strip(b" \t\r\n\xef\xbb\xbf")


def refuse_text(first: Example, path: Location) -> None:
    if not any(is_sequence(value) or "duration" in name for name, value in first.items()):
        chats = [name for name in ("messages", "conversations") if name in first]
        command = " --chat ".join(["agnoload prepare", *chats[:1]])
        raise ValueError(
            f"{path} is JSON with no token ids: its first record has {list(first)[:20]}. "
            f"Tokenise it with `{command}`, or pass transform= or features= to read it as it is."
        )

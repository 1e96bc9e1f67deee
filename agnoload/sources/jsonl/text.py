"""From a JSON file as people save it to lines of UTF-8, each of which holds one record."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO

from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.streams import open_stream
from agnoload.sources.features import is_sequence
from agnoload.sources.jsonl import record as limits
from agnoload.sources.jsonl.record import check_size, parse_record, refuse_one_object
from agnoload.sources.sniffing import HEAD_BYTES, Content
from agnoload.sources.source import Example

_ARRAY_START = re.compile(r"\s*\[\s*[][{]")
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder(strict=False)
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


def is_array(head: str) -> bool:
    """Whether the text starts one array of records. A line of its own may be a list too."""
    return bool(_ARRAY_START.match(head)) and not re.match(r"\s*\[[^\n]*\]\s*\n\s*\[", head)


def utf8_lines(file: DataFile) -> Iterator[bytes]:
    """Each line of a file in UTF-8, or each record of its array as a line."""
    head, encoding = head_of(file)
    with open_stream(file.path) as stream:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            if is_array(head):
                yield from _array_items(text, file.path)
                return
            lines = iter(partial(text.readline, limits.MAX_RECORD_BYTES + 1), "")
            for number, line in enumerate(lines, 1):
                data = line.encode(errors="surrogateescape")
                if len(data) > limits.MAX_RECORD_VALUES:
                    check_size(data, f"Line {number} of {file.path}")
                yield data
        except UnicodeError as error:
            raise ValueError(f"{file.path} is not valid {encoding} ({error}). Mend it.") from None


def _array_items(text: IO[str], path: Location) -> Iterator[bytes]:
    """Each record of an array as one line. Only the text around one record is in memory.

    ijson is not used, since its memory grows with the square of a record's nesting.
    """
    held = text.read(_READ_CHARACTERS)
    at, number = held.index("[") + 1, 1
    while True:
        try:
            start = _skip_space(held, at)
            record, end = _DECODER.raw_decode(held, start)
            after = _skip_space(held, end)
            if not held.startswith((",", "]"), after):
                raise json.JSONDecodeError("Expecting ',' or ']'", held, after)
        except (ValueError, RecursionError) as error:
            # A record that is only cut off fails near the end of the text, or within a string.
            is_cut = getattr(error, "pos", 0) > len(held) - 16 or "Unterminated" in str(error)
            held, at = held[at:], 0
            check_size(held.encode(errors="surrogateescape"), f"Record {number} of {path}")
            if is_cut and (more := text.read(max(len(held), _READ_CHARACTERS))):
                held += more
                continue
            raise ValueError(
                f"Record {number} of {path} is not valid JSON, or is nested too deeply "
                f"({getattr(error, 'msg', error)}). Mend it, or copy a cut-off file again."
            ) from None
        line = held[start:end]
        if "\n" in line:
            line.encode()  # Bytes that were not UTF-8 must not come out as escapes.
            line = json.dumps(record, separators=(",", ":"))
        yield line.encode(errors="surrogateescape") + b"\n"
        at, number = after + 1, number + 1
        if held[after] == "]":
            break
    if any(rest.strip() for rest in chain([held[at:]], iter(partial(text.read, 2**16), ""))):
        raise ValueError(f"{path} goes on after its array of records. Remove the rest, or join it.")


def _skip_space(text: str, at: int) -> int:
    found = _NOT_SPACE.search(text, at)
    return found.start() if found else len(text)


def first_record(file: DataFile, content: Content) -> Example | None:
    lines = (pair for pair in enumerate(utf8_lines(file), 1) if not is_blank(pair[1]))
    number, first = next(lines, (0, b""))
    if not first:
        return None
    head = head_of(file)[0]
    is_whole = first.rstrip().endswith(b"}")
    if not is_array(head) and (content.format == "json" or not is_whole):
        # One object, on one line or on many, may be a record or may hold all the records.
        text = bytearray(first)
        for _, line in lines:
            text += line
            if is_whole or len(text) > limits.MAX_RECORD_BYTES:
                break
        if len(text) <= limits.MAX_RECORD_BYTES:
            check_size(bytes(text), f"The JSON object in {file.path}")
            refuse_one_object(bytes(text), file.path)
    return parsed(
        first, lambda: f"{'Record' if is_array(head) else 'Line'} {number} of {file.path}"
    )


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

"""From a file's bytes to its lines, and from the lines of several files to pairs."""

import codecs
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.texts import Block

READ_BYTES = 1 << 19


@contextmanager
def _open_text(file: InputFile) -> Iterator[io.TextIOWrapper]:
    with file.open() as stream:
        head = stream.peek(4)[:4]
        encoding = file.corpus.encoding or json.detect_encoding(head)
        is_marked = head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if is_marked and not codecs.lookup(encoding).name.startswith("utf"):
            raise ValueError(
                f"{file.path} starts with a byte-order mark, so it is Unicode and not {encoding}. "
                "Leave out --encoding, and convert any files that need it to UTF-8."
            )
        with io.TextIOWrapper(stream, encoding, newline="\n") as text:
            yield text


def read_text(file: InputFile) -> Iterator[str]:
    """Yield the file's text, a piece at a time."""
    try:
        with _open_text(file) as text:
            pieces = iter(partial(text.read, READ_BYTES), "")
            if file.corpus.encoding:  # A codec such as "utf-8" leaves a byte-order mark in.
                yield next(pieces, "").removeprefix("\ufeff")
            yield from pieces
    except UnicodeDecodeError as error:
        raise file.error(
            f"line {_first_invalid_line(file)}",
            f"invalid {error.encoding.upper()} (byte 0x{error.object[error.start]:02x}). Mend the "
            "line, or name the file's true encoding, as in --encoding cp1252.",
        ) from None


def _first_invalid_line(file: InputFile) -> int:
    """Read again line by line, since a large read that fails does not say how far it came."""
    number = 1
    try:
        with _open_text(file) as text:
            for line in iter(partial(text.readline, READ_BYTES), ""):
                number += line.endswith("\n")
    except UnicodeDecodeError as error:
        number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return number


def read_lines(file: InputFile, *, allow_cr: bool = False) -> Iterator[list[str]]:
    """Yield lists of lines, without their line ends. Only LF and CRLF end a line.

    With `allow_cr`, a lone CR does too, in a file that has no other line ends.
    """
    pieces = read_text(file)
    first = next(pieces, "")
    pieces = chain([first], pieces)
    if "\n" not in first and (first.count("\r") > 1 or (allow_cr and "\r" in first[:-1])):
        if not allow_cr:
            raise ValueError(
                f"{file.path} seems to end its lines with CR alone, and only a newline ends a "
                r"line here. Convert it, for instance with: tr '\r' '\n'"
            )
        pieces = (piece.replace("\r", "\n") for piece in pieces)
    limit, count = file.corpus.max_record_bytes, 0
    begun: list[str] = []  # A line whose end has not been read yet.
    begun_bytes = 0
    for piece in pieces:
        if "\n" not in piece:
            begun.append(piece)
            begun_bytes += len(piece.encode())
            if begun_bytes > limit:
                raise file.too_long(f"line {count + 1}")
            continue
        text = "".join([*begun, piece])
        *lines, rest = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        begun, begun_bytes = [rest], len(rest.encode())
        if 4 * len(text) > limit:
            for number, line in enumerate([*lines, rest], count + 1):
                if len(line.encode()) > limit:
                    raise file.too_long(f"line {number}")
        count += len(lines)
        yield lines
    if begun_bytes:
        yield ["".join(begun)]


def read_parallel(files: Sequence[InputFile]) -> Iterator[Block]:
    """Yield blocks that hold as many lines of each file. Unequal line counts are an error."""
    readers = [read_lines(file) for file in files]
    waiting: Block = [[] for _ in files]
    count = 0
    while True:
        waiting = [lines or next(more, []) for lines, more in zip(waiting, readers, strict=True)]
        ready = min(map(len, waiting))
        if not ready:
            break
        yield [lines[:ready] for lines in waiting]
        waiting = [lines[ready:] for lines in waiting]
        count += ready
    if any(waiting):
        totals, all_blank = [], True
        for file, lines, more in zip(files, waiting, readers, strict=True):
            total = count
            for extra in chain([lines], more):
                total += len(extra)
                all_blank = all_blank and not any(map(str.strip, extra))
            totals.append(f"{file.path} has {total:,}")
        advice = "Remove the blank lines at the end." if all_blank else "Mend or realign them."
        raise ValueError(
            f"Parallel files need the same number of lines, but {' and '.join(totals)}, "
            f"so line {count + 1} has no partner. {advice}"
        )

"""Bytes to lines, in any Unicode encoding, and lines of several files to pairs."""

import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from agnoload.preparing.inputs.text_files import InputFile

READ_BYTES = 1 << 19
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}

Block = list[list[str]]
"""The texts of some examples, as one list for each field."""


def read_text(file: InputFile) -> Iterator[str]:
    """The file's text, a piece at a time, without its byte-order mark."""
    with file.open() as stream:
        data = stream.read(READ_BYTES)
        mark = next(mark for mark in MARKS if data.startswith(mark))
        if not mark and re.match(rb"([^\0]\0){4}|(\0[^\0]){4}", data):
            raise ValueError(
                f"{file.path} seems to be UTF-16 with no byte-order mark, or not text at all. "
                "Convert it, for instance with: iconv -f UTF-16LE -t UTF-8"
            )
        data, decoder, line = data[len(mark) :], codecs.getincrementaldecoder(MARKS[mark])(), 1
        while True:
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(MARKS[mark]).count("\n")
                raise file.error(
                    f"line {line}",
                    f"invalid {MARKS[mark].upper()} (byte 0x{error.object[error.start]:02x}). Mend "
                    "the line, or convert the file from its true encoding, for instance with: "
                    "iconv -f WINDOWS-1252 -t UTF-8",
                ) from None
            if not data:
                return
            line += text.count("\n")
            yield text
            data = stream.read(READ_BYTES)


def read_lines(file: InputFile, *, allow_cr: bool = False) -> Iterator[list[str]]:
    """Lines without their ends, many at a time. Only LF and CRLF end a line.

    With `allow_cr`, so does CR in a file that uses nothing else, as old Macs wrote them.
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
    """Line i of each file, side by side."""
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

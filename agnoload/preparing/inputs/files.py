"""The files of a corpus: which they are, which are read side by side, and their text and lines."""

import codecs
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import IO, Any

import numpy as np

from agnoload.core.source import FileOrder
from agnoload.files.locations import Location
from agnoload.files.streams import unpacked
from agnoload.formats.finding import SCRIPTS, Found, examine, find, refuse_twice
from agnoload.formats.pairing import check_pairing
from agnoload.formats.store.manifest import is_store_file
from agnoload.formats.table import text_format_of
from agnoload.preparing.corpus import MAX_RECORD_BYTES, Corpus

log = logging.getLogger(__name__)

READ_BYTES = 1 << 19
TEXT_FORMATS = ("text", "csv", "tsv", "json", "jsonl")


@dataclass
class InputFile:
    """One file of a corpus, or the folder of a data set that has its own reader, such as TFDS.

    Attributes:
        found: Where it is, and what its first bytes and its name say that it holds.
        corpus: The options with which it is read.
        bytes_read: How far the latest reading of it has come, before any decompression.
    """

    found: Found
    corpus: Corpus
    bytes_read: int = 0

    @property
    def path(self) -> str:
        return str(self.found.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file as it is stored. What is read from it counts towards `bytes_read`."""
        from tqdm.utils import CallbackIOWrapper

        def count(size: int) -> None:
            self.bytes_read += size

        self.bytes_read = 0
        with self.found.path.open("rb") as raw:
            yield CallbackIOWrapper(count, raw)

    @cached_property
    def format(self) -> str:
        """One of `Corpus.format`'s values, or "source" for what is left to `open_source`."""
        corpus, name = self.corpus, self.found.path.name
        if corpus.format is not None and not self.found.is_folder:
            return corpus.format
        content = self.found.content
        found = content.format
        if found in ("store", "indexed", "npy", "llm.c"):
            raise ValueError(
                f"{self.path} is tokenised already, so it needs no preparing. Use open_source."
            )
        if found == "other" or (found == "binary" and corpus.encoding is None):
            flat = " If it holds token ids, it needs no preparing: use open_source with dtype=."
            raise ValueError(
                f"{self.path} is {content.description}.{flat * (found == 'binary')} If it is "
                "text after all, say which kind with --format."
            )
        if found in ("Parquet", "TFRecord"):
            return found.lower()
        if found not in (*TEXT_FORMATS, "empty", "binary"):
            return "source"
        # A shard that is empty or damaged is left to its own reader, which says what is wrong.
        if binary := re.search(r"\.(parquet|tfrecord)s?(-\d+-of-\d+)?(\.gz)?$", name.lower()):
            return binary[1]
        # One side of parallel text may well be JSON, for a model that learns to write it.
        if found not in TEXT_FORMATS or (corpus.parallel and text_format_of(name) == "text"):
            found = text_format_of(name) or "text"
        if found == "text" and corpus.delimiter is not None and not corpus.parallel:
            return "tsv" if corpus.delimiter == "\t" else "csv"
        return found

    def error(self, place: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}, {place}: {problem}")

    @property
    def max_bytes(self) -> int:
        return self.corpus.max_record_bytes

    @property
    def max_values(self) -> int:
        """The most values in one record. Each takes far more room in memory than in the file."""
        return max(self.max_bytes, MAX_RECORD_BYTES) // 32

    def too_long(self, place: str) -> ValueError:
        return self.error(
            place,
            f"it is longer than the limit of {self.max_bytes:,} bytes, or holds more than "
            f"{self.max_values:,} values. Check the file's format, quotes and line ends, or raise "
            "--max-record-bytes, which allows one value for each 32 bytes.",
        )

    too_many_values = too_long


Part = tuple[InputFile, ...]
"""One file, or one from each side of parallel text."""


def find_parts(
    corpus: Corpus, locate: Callable[[Any], Location], output: Location | None = None
) -> list[Part]:
    """Find the files. `locate` turns a name into a path on the file system that is to be used.

    The shards of an unfinished `output` are left out, as it may lie among the files.
    """
    sides = []
    for pattern in corpus.patterns:
        # Beam pickles each part by itself, so none may carry the names of all the others.
        options = corpus if corpus.parallel else replace(corpus, files=pattern)
        found = find(pattern, corpus.split, "text", locate)
        own = {each for each in found if is_store_file(each.path.name)}
        found = [each for each in found if each not in own or each.path.parent != output] or found
        files = [InputFile(each, options) for each in found]
        _refuse_notes(files)
        # A URL may hold a password.
        sides.append((str(locate(pattern)) if "://" in pattern else pattern, files))
    if corpus.parallel:
        if len({len(files) for _, files in sides}) > 1:
            counts = (f"{name} matches {len(files)}" for name, files in sides)
            raise ValueError(f"Each side needs as many files, but {' and '.join(counts)}.")
        check_pairing(
            {name: FileOrder([file.path for file in files]) for name, files in sides},
            "Check that no file is missing, and name the files of each side alike, as in "
            "train-01.en and train-01.de.",
        )
        return list(zip(*(files for _, files in sides), strict=True))
    files = [file for _, some in sides for file in some]
    refuse_twice([file.found.path for file in files])
    if corpus.parallel is None:
        _refuse_possible_sides(files, len(sides))
    return [(file,) for file in files]


def _refuse_notes(files: list[InputFile]) -> None:
    """Each line of a note or a script among the files of a folder or a glob would be an example."""
    # Opening every file would be slow in a bucket, and notes seldom share the data's ending.
    by_ending = {re.sub(r"^.*\.|\d", "", file.found.path.name): file for file in files}
    if len(by_ending) < 2:
        return
    examine([file.found for file in by_ending.values()])
    some = [file for file in by_ending.values() if file.found.content.format != "empty"]
    for what, paths in [
        ("a script or a log", {bool(SCRIPTS.fullmatch(f.found.path.name)): f.path for f in some}),
        ("plain text", {file.format == "text": file.path for file in some}),
    ]:
        if len(paths) > 1:
            raise ValueError(
                f"{paths[True]} is {what} and {paths[False]} is not, so it may not be part of the "
                "data. Name the files that are, or quote a glob for each kind, such as "
                "'data/*.jsonl'."
            )


def _refuse_possible_sides(files: list[InputFile], num_patterns: int) -> None:
    """Reading train.en and then train.de as one text would be a silent mistake."""
    suspects = [files] if len(files) == num_patterns == 2 else []
    stems: dict[str, InputFile] = {}
    for file in files:
        stem = re.sub(r"\.[A-Za-z_-]+(\.(txt|gz|bz2|xz|zstd?))*$", "", file.path)
        if stems.setdefault(stem, file) is not file:
            suspects.append([stems[stem], file])
            break
    for one, other in suspects:
        if one.format == other.format == "text":
            raise ValueError(
                f"{one.path} and {other.path} may be the two sides of parallel text, or two parts "
                "of one text. Name the sides after --parallel to pair their lines, or pass "
                "--no-parallel to read one after the other."
            )


def check_options_apply(corpus: Corpus, parts: list[Part]) -> None:
    """Refuse an option that applies to none of the files, and warn of one that is needless."""
    first, tables = parts[0][0], ("csv", "tsv")
    kind = (
        first.found.content.description if first.format == "source" else f"read as {first.format}"
    )
    if corpus.parallel is False and not any(file.format == "text" for (file,) in parts):
        log.warning("--no-parallel has no effect, as %s is %s. Leave it out.", first.path, kind)
    for flag, is_given, formats in [
        ("--delimiter", corpus.delimiter is not None, tables),
        ("--no-header", not corpus.header, tables),
        ("--quoting" if corpus.quoting else "--no-quoting", corpus.quoting is not None, tables),
        ("--encoding", corpus.encoding is not None, TEXT_FORMATS),
        ("--format", corpus.format is not None, (corpus.format,)),
    ]:
        if is_given and not any(file.format in formats for part in parts for file in part):
            is_open = formats == tables and first.format == "text" and not corpus.parallel
            raise ValueError(
                f"{flag} cannot apply to {first.path}, which is {kind}. Leave it out"
                + (", or pass --format tsv or --format csv to read a table." if is_open else ".")
            )


def _read_utf8(file: InputFile) -> Iterator[bytes]:
    """Yield the file's text, a piece at a time. If it is stored as UTF-8, it is not checked."""
    with file.open() as raw, unpacked(raw, file.path) as stream:
        data = stream.read(READ_BYTES)
        encoding = codecs.lookup(file.corpus.encoding or json.detect_encoding(data[:4])).name
        is_marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if is_marked and not encoding.startswith("utf"):
            raise ValueError(
                f"{file.path} starts with a byte-order mark, so it is Unicode and not "
                f"{file.corpus.encoding}. Leave out --encoding, and convert any files that need it "
                "to UTF-8."
            )
        pieces: Iterator[bytes] = chain([data], iter(lambda: stream.read(READ_BYTES), b""))
        if not encoding.startswith("utf-8"):
            pieces = map(str.encode, _decoded(file, pieces, encoding))
        yield next(pieces).removeprefix(codecs.BOM_UTF8)
        yield from pieces


def _decoded(file: InputFile, pieces: Iterable[bytes], encoding: str) -> Iterator[str]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for piece in pieces:
            yield (text := decoder.decode(piece))
            line += text.count("\n")
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise _undecodable(file, line, error) from None


def _undecodable(file: InputFile, line: int, error: UnicodeDecodeError) -> ValueError:
    line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return file.error(
        f"line {line}",
        f"invalid {error.encoding.upper()} (byte 0x{error.object[error.start]:02x}). Fix the line, "
        "or name the file's true encoding, as in --encoding cp1252.",
    )


def read_text(file: InputFile) -> Iterator[str]:
    """Yield the file's text, a piece at a time."""
    return _decoded(file, _read_utf8(file), "utf-8")


def read_runs(file: InputFile, *, allow_cr: bool = False) -> Iterator[tuple[int, bytes]]:
    """Yield runs of whole lines, each with the number of its first. Only LF and CRLF end a line.

    With `allow_cr`, a lone CR does too, in a file that has no other line ends.
    """
    pieces = _read_utf8(file)
    first = next(pieces)
    pieces = chain([first], pieces)
    if b"\n" not in first and (first.count(b"\r") > 1 or (allow_cr and b"\r" in first[:-1])):
        if not allow_cr:
            raise ValueError(
                f"{file.path} seems to end its lines with CR alone, and only a newline ends a "
                r"line here. Convert it, for instance with: tr '\r' '\n'"
            )
        pieces = (piece.replace(b"\r", b"\n") for piece in pieces)
    line, begun = 1, list[bytes]()  # A line whose end has not been read yet.
    for piece in pieces:
        if end := piece.rfind(b"\n") + 1:
            run = b"".join([*begun, memoryview(piece)[:end]])
            for number, text in enumerate(
                run.split(b"\n") if len(run) > file.max_bytes else (), line
            ):
                if len(text.removesuffix(b"\r")) > file.max_bytes:
                    raise file.too_long(f"line {number}")
            yield line, run
            line, begun = line + int(np.count_nonzero(np.frombuffer(run, np.uint8) == 10)), []
        begun.append(piece[end:])
        if sum(map(len, begun)) > file.max_bytes:
            raise file.too_long(f"line {line}")
    if any(begun):
        yield line, b"".join(begun)


def lines_of(file: InputFile, first: int, run: bytes) -> list[str]:
    """The lines of a run, without their line ends."""
    try:
        text = run.decode()
    except UnicodeDecodeError as error:
        raise _undecodable(file, first, error) from None
    lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
    return lines if lines[-1] else lines[:-1]


def read_lines(file: InputFile, *, allow_cr: bool = False) -> Iterator[list[str]]:
    return (lines_of(file, *each) for each in read_runs(file, allow_cr=allow_cr))

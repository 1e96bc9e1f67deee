"""JSON records with random access: an index of the lines, and one line parsed for each read.

A file of UTF-8 lines is read where it is. A compressed file, another encoding, one array of
records or indented records are first copied into the cache as such lines.
"""

import array
import functools
import io
import json
import re
from collections.abc import Callable, Iterator

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.core.source import Cost, Example, FileOrder, Spans
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.streams import open_stream
from agnoload.formats.arrays import cost_of, identity_of
from agnoload.formats.copies import cached_copy
from agnoload.formats.format import HEAD_BYTES, Content, Files, Opened, Options
from agnoload.formats.index import IndexedFiles
from agnoload.formats.jsonl.parsing import (
    INDENTED,
    LINES_OF_LISTS,
    JsonFile,
    lines_within_limits,
    parse_record,
    read_array,
    read_values,
    refuse_one_object,
)
from agnoload.sources.cache import Arrays, entry, fingerprint
from agnoload.sources.examples import Examples, is_sequence
from agnoload.sources.workers import map_files, progress

_ARRAY_START = re.compile(r"\s*\[\s*[][{]")
_READ_CHARACTERS = 2**20


class JsonText:
    """A file of JSON, and how its start shows its records to be laid out.

    Attributes:
        is_lines: Whether each line is a record. Else there is one array, or they are indented.
        is_plain: Whether it can be read where it is, as UTF-8 lines.
    """

    def __init__(self, file: DataFile, content: Content) -> None:
        self.file, self._format = file, content.format
        with open_stream(file.path) as stream:
            start = stream.read(16 * HEAD_BYTES)
        self._encoding = json.detect_encoding(start)
        head = start.decode(self._encoding, "ignore")
        self._is_indented = bool(INDENTED.match(head))
        is_array = _ARRAY_START.match(head) and not LINES_OF_LISTS.match(head)
        self.is_lines = not (is_array or self._is_indented)
        ends_with_cr = "\n" not in head and "\r" in head.strip()
        is_utf8 = "utf-8" in self._encoding and not content.compression
        self.is_plain = self.is_lines and is_utf8 and not ends_with_cr

    def locate(self, number: int) -> str:
        return f"{'Line' if self.is_lines else 'Record'} {number} of {self.file.path}"

    def parse(self, number: int, line: bytes) -> Example:
        try:
            return parse_record(line)
        except ValueError as error:
            raise ValueError(
                f"{self.locate(number)}: {str(error).rstrip('.')}. The file should hold one whole "
                "record on each line, or one array of records. Fix or remove this one."
            ) from None

    def lines(self) -> Iterator[bytes]:
        """Each line in UTF-8. If the records are not lines, each of those as a line."""
        path = self.file.path
        with open_stream(path) as stream:
            text = io.TextIOWrapper(stream, self._encoding, errors="surrogateescape")
            try:
                if self.is_lines:
                    yield from lines_within_limits(
                        lambda size: text.readline(size).encode(errors="surrogateescape"), path
                    )
                    return
                read = read_values if self._is_indented else read_array
                pieces = iter(functools.partial(text.read, _READ_CHARACTERS), "")
                for record, line in read(JsonFile(path), pieces):
                    if "\n" in line:
                        line.encode()  # Bytes that were not UTF-8 must not come out as escapes.
                        line = json.dumps(record, separators=(",", ":"))
                    yield line.encode(errors="surrogateescape") + b"\n"
            except UnicodeError as error:
                raise ValueError(
                    f"{path} is not valid {self._encoding} ({error}). Fix it."
                ) from None

    def first_record(self) -> Example | None:
        lines = (pair for pair in enumerate(self.lines(), 1) if not is_blank(pair[1]))
        number, first = next(lines, (0, b""))
        if not first:
            return None
        # An object that is alone in its file may be a record, or may hold all the records.
        may_hold_all = self._is_indented or (self._format == "json" and self.is_lines)
        if may_hold_all and not next(lines, None):
            refuse_one_object(first, self.file.path, is_spread=self._is_indented)
        return self.parse(number, first)

    def plain_file(self, cache: Location) -> DataFile:
        """The file itself if it is plain, and else a copy that is."""
        if self.is_plain:
            return self.file
        return cached_copy(
            self.file,
            cache,
            "jsonl",
            [],
            lambda copy: copy,
            lambda copy: copy.writelines(self.lines()),
        )


class JsonLines(Examples):
    """The records of some files, as a sequence. Blank lines are no records."""

    def __init__(self, texts: list[JsonText], cache: Location) -> None:
        remote = texts[0].file.is_remote
        files = map_files(lambda text: text.plain_file(cache), texts, remote=remote)

        def scan() -> list[Arrays]:
            with progress("Indexing lines", sum(file.size for file in files), "B") as advance:
                return map_files(
                    lambda n: _find_lines(files[n], texts[n].file.path, advance),
                    range(len(files)),
                    remote=files[0].is_remote,
                )

        path = entry(cache, "index", "lines", fingerprint(text.file.path for text in texts))
        self._texts, self.lines = texts, IndexedFiles(files, path, scan)
        self.cost = cost_of(files, Cost.DECODING)

    def find_identity(self) -> str:
        return identity_of(text.file for text in self._texts)

    def __len__(self) -> int:
        return len(self.lines)

    def locate(self, index: int) -> str:
        text = self._texts[self.lines.place(index)[0]]
        return text.locate(self.lines.index["numbers"].item(index))

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        self.lines.prefetch(ids, *self.lines.records(ids))

    def examples(self, ids: Ints) -> list[Example]:
        texts = [self._texts[file] for file in self.lines.files_of(ids).tolist()]
        numbers = self.lines.index["numbers"][ids].tolist()
        lines = self.lines.pieces(ids, *self.lines.records(ids))
        return list(map(JsonText.parse, texts, numbers, lines))


def _find_lines(file: DataFile, path: Location, advance: Callable[[int], object]) -> Arrays:
    """For each line that is not blank: the byte at which it starts, its length and its number."""
    found, at = array.array("q"), 0
    with file.open() as stream:
        for number, line in enumerate(lines_within_limits(stream.readline, path), 1):
            if not is_blank(line):
                found.extend((at, len(line), number))
            at += len(line)
            advance(len(line))
    starts, lengths, numbers = np.frombuffer(found, np.int64).reshape(-1, 3).T
    return {"starts": starts, "lengths": lengths, "numbers": numbers}


def open_json(contents: Files, options: Options) -> Opened:
    files = [DataFile(path) for path in contents]
    text_of = functools.cache(lambda file: JsonText(file, contents[file.path]))
    for text in map(text_of, files):  # Text is refused before any file is copied or indexed.
        if (first := text.first_record()) is not None:
            if not (options.names or options.has_transform):
                refuse_text(first, text.file.path)
            break
    source = JsonLines(map_files(text_of, files, remote=files[0].is_remote), options.cache)
    order = FileOrder(list(map(str, contents)), source.lines.counts)
    return Opened(source, lambda: fingerprint(contents), order)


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

"""Finding input files, opening them through any compression, and telling their format."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, cast

from agnoload.preparing.corpus import Corpus
from agnoload.sources.finding import LFS_POINTER, NOT_PULLED
from agnoload.sources.records import arrayrecord
from agnoload.sources.store.reader import is_store

# Files that come with a data set and are not part of it.
SIDE_FILE = re.compile(r"[._].*|(readme|licen[sc]e)(\..*)?", re.IGNORECASE)
COMPRESSIONS = {rb"\x1f\x8b\x08": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
TOKENISED = "tokenised already, so it needs no preparing. Use open_source"
UNREADABLE = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or compress it with gzip",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"\x80[\x02-\x05]": "a pickle, and those are never loaded. Save its text as JSON lines",
    LFS_POINTER: NOT_PULLED,
    rb"MMIDIDX\0": TOKENISED,
    rb"\x93NUMPY": "a NumPy array. Pass its rows to write_store",
}
JSON_START = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
EXTENSIONS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".txt": "text",
    ".parquet": "parquet",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
}


class Disk:
    """This machine's files. A Beam pipeline puts its own file systems in this place."""

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    @contextmanager
    def local_copy(self, path: str) -> Iterator[str]:
        """A path on this machine, for readers that take no open file."""
        yield path

    def find(self, pattern: str) -> list[str]:
        """The files that a path, folder or glob stands for, sorted. A data set stays whole."""
        if os.path.isdir(pattern):
            if is_store(pattern):
                raise ValueError(f"The store {pattern} is {TOKENISED}.")
            if is_data_set(pattern):
                return [pattern]
            names = [name for name in os.listdir(pattern) if not SIDE_FILE.fullmatch(name)]
            found = [os.path.join(pattern, name) for name in names]
        else:
            found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
            found = [path for path in found if not os.path.isdir(path)]
        for path in found:
            if not os.path.isfile(path):
                raise ValueError(
                    f"{path} is a folder or a pipe, not a file that can be read again after an "
                    "interruption. Name the files, or quote a glob such as 'data/**/*.jsonl'."
                )
        return sorted(found)


def is_data_set(path: str) -> bool:
    """Whether TFDS or Hugging Face wrote this folder, or the versions or splits within it."""
    depths = (os.path.join(glob.escape(path), *"*" * n, "dataset_info.json") for n in range(3))
    return any(map(glob.glob, depths))


@dataclass(frozen=True)
class InputFile:
    """One file of a corpus, with all that is needed to read it."""

    path: str
    corpus: Corpus
    disk: Disk

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The content, decompressed if need be."""
        with self.disk.open(self.path) as raw:
            head = raw.read(16)
            raw.seek(0)
            unpack = next((f for magic, f in COMPRESSIONS.items() if re.match(magic, head)), None)
            if unpack is None:
                yield cast(io.BufferedReader, raw)
                return
            try:
                with unpack(raw) as unpacked:  # type: ignore[operator]
                    yield unpacked
            except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
                if isinstance(error, OSError) and error.errno is not None:
                    raise  # The disk's fault, not the content's.
                raise ValueError(
                    f"{self.path} is a truncated or corrupt compressed file ({error}). "
                    "Download or copy it again."
                ) from None

    def is_empty(self) -> bool:
        with self.open() as file:
            return not file.read(1)

    def format(self) -> str:
        """One of `FORMATS`, or "source" for what is left to `open_source`."""
        if os.path.isdir(self.path):
            return "source"
        if self.corpus.format is not None:
            return self.corpus.format
        with self.open() as file:
            head = file.read(4096)
        for magic, problem in UNREADABLE.items():
            if re.match(magic, head):
                raise ValueError(f"{self.path} is {problem}.")
        if self.path.endswith(".bin") and os.path.exists(f"{self.path[:-4]}.idx"):
            raise ValueError(f"{self.path} is {TOKENISED}.")
        if head.startswith(b"PAR1\x15"):
            return "parquet"
        if head.startswith((arrayrecord.MAGIC, b"ARROW1\0", b"\xff" * 4)):
            return "source"
        with suppress(zlib.error):  # Only TFRecords come as a bare zlib stream.
            head = zlib.decompressobj().decompress(head, 12) or head
        if len(head) >= 12 and head[4:8] == bytes(4):  # The high half of a record's length.
            return "tfrecord"
        name = re.sub(r"(-\d+-of-\d+)?(\.(gz|bz2|xz))?$", "", self.path.lower(), count=1)
        looks_like_json = JSON_START.match(head.replace(b"\0", b""))  # UTF-16 and UTF-32 too.
        return EXTENSIONS.get(os.path.splitext(name)[1], "json" if looks_like_json else "text")

    def error(self, place: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}, {place}: {problem}")

    def too_long(self, place: str) -> ValueError:
        return self.error(
            place,
            f"it is longer than the limit of {self.corpus.max_record_bytes:,} bytes. Check the "
            "file's format, quotes and line ends, or raise --max-record-bytes.",
        )

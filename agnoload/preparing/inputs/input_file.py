"""One input file: its content through any compression, its format, and errors that name it."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, cast

from agnoload.files.streams import unpacked
from agnoload.formats.sniffing import Content, sniff
from agnoload.preparing.corpus import MAX_RECORD_BYTES, Corpus

TOKENISED = "tokenised already, so it needs no preparing. Use open_source"
TEXT_FORMATS = ("text", "csv", "tsv", "json", "jsonl")


@dataclass
class InputFile:
    """One file of a corpus, or the folder of a TFDS or Hugging Face data set.

    Attributes:
        location: A `Location`, or a `BeamPath`, which has the few methods that are used here.
        corpus: The options with which it is read.
        is_data_set: Whether it is such a folder.
        bytes_read: How far the latest reading of it has come, before any decompression.
    """

    location: Any
    corpus: Corpus
    is_data_set: bool = False
    bytes_read: int = 0

    @property
    def path(self) -> str:
        return str(self.location)

    @property
    def size(self) -> int:
        return 0 if self.is_data_set else int(self.location.stat().st_size)

    @contextmanager
    def open_raw(self) -> Iterator[IO[bytes]]:
        """The file as it is stored. What is read from it counts towards `bytes_read`."""
        from tqdm.utils import CallbackIOWrapper

        def count(size: int) -> None:
            self.bytes_read += size

        self.bytes_read = 0
        with self.location.open("rb") as raw:
            yield CallbackIOWrapper(count, raw)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The content, decompressed if need be."""
        with self.open_raw() as raw, unpacked(raw, self.path) as content:
            yield cast(io.BufferedReader, content)

    @cached_property
    def content(self) -> Content:
        """What the file's first bytes and its name say that it holds."""
        with self.location.open("rb") as raw:
            return sniff(self.path, raw)

    @cached_property
    def format(self) -> str:
        """One of `FORMATS`, or "source" for what is left to `open_source`."""
        if self.is_data_set:
            return "source"
        if self.corpus.format is not None:
            return self.corpus.format
        found, name = self.content.format, self.location.name
        has_index = name.endswith(".bin") and (self.location.parent / f"{name[:-4]}.idx").exists()
        if found in ("indexed", "npy", "llm.c") or has_index:
            raise ValueError(f"{self.path} is {TOKENISED}.")
        if found == "other" or (found == "binary" and self.corpus.encoding is None):
            flat = " If it holds token ids, it needs no preparing: use open_source with dtype=."
            raise ValueError(
                f"{self.path} is {self.content.description}.{flat * (found == 'binary')} If it is "
                "text after all, say which kind with --format."
            )
        if found in ("Arrow", "ArrayRecord"):
            return "source"
        if found in ("Parquet", "TFRecord"):
            return found.lower()
        # A shard that is empty or damaged is left to its own reader, which says what is wrong.
        if binary := re.search(r"\.(parquet|tfrecord)s?(-\d+-of-\d+)?(\.gz)?$", name.lower()):
            return binary[1]
        if found not in TEXT_FORMATS:
            found = sniff(name, io.BytesIO(b"\n")).format  # Only its name can tell.
        if found == "text" and self.corpus.delimiter is not None and not self.corpus.parallel:
            return "tsv" if self.corpus.delimiter == "\t" else "csv"
        return found

    @property
    def is_empty(self) -> bool:
        return not self.is_data_set and self.content.format == "empty"

    def error(self, place: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}, {place}: {problem}")

    @property
    def max_bytes(self) -> int:
        return self.corpus.max_record_bytes

    @property
    def max_values(self) -> int:
        """The most values in one record. Each takes far more room in memory than in the file."""
        return max(self.max_bytes, MAX_RECORD_BYTES) // 32

    def too_many_values(self, place: str) -> ValueError:
        return self.error(
            place,
            f"it holds more than the limit of {self.max_values:,} values. Check the file's format "
            "and line ends, or raise --max-record-bytes, which allows one value for each 32 bytes.",
        )

    def too_long(self, place: str) -> ValueError:
        return self.error(
            place,
            f"it is longer than the limit of {self.max_bytes:,} bytes. Check the "
            "file's format, quotes and line ends, or raise --max-record-bytes.",
        )

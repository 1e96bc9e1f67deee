"""What most formats share: each example is a run of an array in a file, and is read in place."""

import zlib
from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from agnoload.core.fields import Fields, sequence_field
from agnoload.core.ragged import Column, Ints
from agnoload.core.source import Cost, Source, Spans
from agnoload.files.arrays import FileArray
from agnoload.files.open_files import DataFile, checksum_of_ends
from agnoload.sources.cache import digest
from agnoload.sources.workers import map_files

_SAMPLED_ROWS = 4


class ArraySource(Source):
    """A subclass says where examples lie. It can then be read on a disk or in cloud storage."""

    @abstractmethod
    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        """The array of a feature, where these examples start in it, and their lengths."""

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for name, span in spans.items():
            array, starts, lengths = self.find(name, ids)
            column = array.take(starts, lengths, span)
            columns[name] = column.flatten() if self.fields[name].follows is None else column
        return columns

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for name, span in spans.items():
            array, starts, lengths = self.find(name, ids)
            array.prefetch(starts, lengths, span)


class TokenFile(ArraySource):
    """Examples with the one feature "tokens", which are runs of the array `tokens`."""

    def __init__(self, tokens: FileArray) -> None:
        self.tokens, self.cost = tokens, cost_of([tokens.file])

    def __repr__(self) -> str:
        return f"FlatTokens({str(self.tokens.file.path)!r})"

    def find_fields(self) -> Fields:
        return {"tokens": sequence_field("tokens", self.tokens.dtype.newbyteorder("="))}

    def find_identity(self) -> str:
        return identity_of([self.tokens.file])


def cost_of(files: Iterable[DataFile], local: Cost = Cost.ARRAYS) -> Cost:
    return Cost.NETWORK if any(file.is_remote for file in files) else local


def identity_of(files: Iterable[DataFile]) -> str:
    """Hash each file's size and both its ends, which are the same wherever it is kept."""
    files = list(files)
    remote = any(file.is_remote for file in files)
    marks = map_files(lambda f: (f.size, checksum_of_ends(f.path, f.size)), files, remote=remote)
    return digest(marks)


def identity_of_rows(source: Source) -> str:
    """Hash the number of examples, and the numbers and texts in a few of them."""
    count, checksum = min(_SAMPLED_ROWS, len(source)), 0
    for example in source.__getitems__(np.linspace(0, len(source) - 1, count).astype(int).tolist()):
        for value in (value for name, value in example.items() if name not in source.unasked):
            if isinstance(value, np.ndarray | np.generic):
                checksum = zlib.crc32(value.tobytes(), checksum)
            elif isinstance(value, str | bytes):
                checksum = zlib.crc32(value.encode() if isinstance(value, str) else value, checksum)
    return digest(len(source), checksum)

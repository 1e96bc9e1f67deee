"""Shards of serialised records, in TFRecord or ArrayRecord files, as one sequence of examples."""

import bisect
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.remote.ranges import Span
from agnoload.ragged import Ints, offsets_of
from agnoload.sources.cache import Arrays, cached_arrays, digest, entry, fingerprint
from agnoload.sources.records import arrayrecord, tfrecord
from agnoload.sources.records.arrayrecord import ChunkIndex
from agnoload.sources.records.tf_example import decode_example, is_example, keep_raw, undecodable
from agnoload.sources.workers import run_jobs

_SAMPLED_RECORDS = 16

Slice = tuple[int, int, int]
"""A file's number, the first record that is taken from it, and how many are."""


class RecordFiles(ABC):
    """Files that have been walked once, record by record. What was found is in the cache."""

    counts: list[int]  # The records in each file.

    def __init__(
        self, paths: Sequence[Location], folder: Location, walk: Callable[[DataFile], Ints]
    ) -> None:
        self.files = [DataFile(path) for path in paths]
        self.is_remote = any(file.is_remote for file in self.files)
        self.fingerprint = fingerprint(paths)

        def walk_all() -> Arrays:
            sizes = [file.size for file in self.files]
            found = run_jobs(walk, self.files, sizes=sizes, label="Indexing records", unit="B")
            starts = offsets_of(np.array([len(part) for part in found]))
            return {"starts": starts, "found": np.concatenate(found)}

        path = entry(folder, "index", type(self).__name__, self.fingerprint)
        self._index = cached_arrays(path, walk_all)
        self._starts: list[int] = self._index["starts"].tolist()

    def _found(self, file: int) -> Ints:
        """What the walk of one file returned."""
        return self._index["found"][self._starts[file] : self._starts[file + 1]]

    @abstractmethod
    def read(self, file: int, number: int) -> bytes: ...

    @abstractmethod
    def span_of(self, file: int, number: int) -> Span | None:
        """The bytes of the file that `read` needs for a record, if they are known."""

    def will_read(self, records: Iterable[tuple[int, int]]) -> None:
        """Hint that these records, each given by its file and its number, are needed soon."""
        spans = defaultdict(list)
        for file, number in records:
            if span := self.span_of(file, number):
                spans[file].append(span)
        for file, some in spans.items():
            self.files[file].will_read(some)


class TFRecordFiles(RecordFiles):
    def __init__(self, paths: Sequence[Location], folder: Location) -> None:
        super().__init__(paths, folder, tfrecord.find_records)
        self.counts = (np.diff(self._starts) - 1).tolist()

    def span_of(self, file: int, number: int) -> Span:
        at = self._starts[file] + number
        begin, end = self._index["found"][at : at + 2].tolist()
        return begin, end

    def read(self, file: int, number: int) -> bytes:
        return tfrecord.record_at(self.files[file], *self.span_of(file, number), number)


class ArrayRecordFiles(RecordFiles):
    def __init__(self, paths: Sequence[Location], folder: Location) -> None:
        super().__init__(paths, folder, arrayrecord.walk)
        firsts = np.array(self._starts[:-1])
        self.counts, groups = (
            self._index["found"][firsts].tolist(),
            self._index["found"][firsts + 1],
        )
        if groups.max() > 1:
            arrayrecord.warn_of_groups(paths[int(groups.argmax())], int(groups.max()))

    def span_of(self, file: int, number: int) -> Span | None:
        is_remote = self.files[file].is_remote
        return ChunkIndex(self._found(file)).span_of(number) if is_remote else None

    def read(self, file: int, number: int) -> bytes:
        if self.files[file].is_remote:
            index = ChunkIndex(self._found(file))
            return arrayrecord.read_remote_record(self.files[file], index, number)
        return arrayrecord.read_record(self.files[file], number)


class Records:
    """The decoded records of some spans of the files; by default, of all of them.

    With no `decode`, the first record says whether they are tf.Examples or plain bytes.
    """

    def __init__(
        self,
        files: RecordFiles,
        *,
        spans: Sequence[Slice] | None = None,
        decode: Callable[[bytes], Any] | None = None,
    ) -> None:
        if spans is None:
            spans = [(file, 0, count) for file, count in enumerate(files.counts)]
        self._files, self._spans = files, list(spans)
        self._bounds: list[int] = offsets_of(np.array([span[2] for span in spans])).tolist()
        if decode is None:
            examples = len(self) and is_example(files.read(*self._find(0)))
            decode = decode_example if examples else keep_raw
        self._decode = decode

    @property
    def fingerprint(self) -> str:
        return digest(self._files.fingerprint, self._spans)

    @property
    def is_remote(self) -> bool:
        return self._files.is_remote

    @cached_property
    def identity(self) -> str:
        """A name for the content, from the size of every file and from a few of the records."""
        steps = range(_SAMPLED_RECORDS if len(self) else 0)
        places = [self._find((len(self) - 1) * k // (_SAMPLED_RECORDS - 1)) for k in steps]
        self._files.will_read(places)
        samples = [zlib.crc32(self._files.read(*place)) for place in places]
        return digest([file.size for file in self._files.files], self._spans, samples)

    def __len__(self) -> int:
        return self._bounds[-1]

    def _find(self, index: int) -> tuple[int, int]:
        span = bisect.bisect_right(self._bounds, index) - 1
        file, first, _ = self._spans[span]
        return file, first + index - self._bounds[span]

    def locate(self, index: int) -> str:
        file, number = self._find(index)
        return f"Record {number} of {self._files.files[file].path}"

    def __getitem__(self, index: int) -> Any:
        record = self._files.read(*self._find(index))
        try:
            return self._decode(record)
        except ValueError as error:
            raise undecodable(self.locate(index), error) from error

    def will_read(self, indices: Ints) -> None:
        self._files.will_read(map(self._find, indices.tolist()))

"""Shards of serialised records, in TFRecord or ArrayRecord files, as one sequence of examples."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agnoload.files.memory_map import read_ahead
from agnoload.files.open_files import DataFile
from agnoload.ragged import Ints, offsets_of
from agnoload.sources.cache import Arrays, cached_arrays, digest, entry, fingerprint
from agnoload.sources.concatenation import by_part
from agnoload.sources.records import arrayrecord, tfrecord
from agnoload.sources.records.tf_example import decode_example, is_example, keep_raw, undecodable
from agnoload.sources.workers import run_jobs

Span = tuple[int, int, int]
"""A file's number, the first record that is taken from it, and how many are."""


class RecordFiles(ABC):
    """Files that have been walked once, record by record. What was found is in the cache."""

    counts: list[int]

    def __init__(self, paths: Sequence[Path], folder: Path, walk: Callable[[DataFile], Ints]):
        self.files = [DataFile(path) for path in paths]
        self.fingerprint = fingerprint(paths)

        def walk_all() -> Arrays:
            sizes = [file.size for file in self.files]
            found = run_jobs(walk, self.files, sizes=sizes, label="Indexing records", unit="B")
            starts = offsets_of(np.array([len(part) for part in found]))
            return {"starts": starts, "found": np.concatenate(found)}

        path = entry(folder, "index", type(self).__name__, self.fingerprint)
        self._index = cached_arrays(path, walk_all)

    @abstractmethod
    def read(self, file: int, number: int) -> bytes: ...

    def will_read(self, files: Ints, numbers: Ints) -> None:  # noqa: B027 (a hint)
        """Hint that record `numbers[i]` of file `files[i]` is needed soon."""


class TFRecordFiles(RecordFiles):
    def __init__(self, paths: Sequence[Path], folder: Path) -> None:
        super().__init__(paths, folder, tfrecord.find_records)
        self._starts = np.array(self._index["starts"])
        self.counts = (np.diff(self._starts) - 1).tolist()

    def read(self, file: int, number: int) -> bytes:
        offset = int(self._index["found"][self._starts[file] + number])
        return tfrecord.record_at(self.files[file], offset, number)

    def will_read(self, files: Ints, numbers: Ints) -> None:
        offsets, entries = self._index["found"], self._starts[files] + numbers
        for file, _, places in by_part(self._starts, entries):
            starts, ends = offsets[entries[places]], offsets[entries[places] + 1]
            read_ahead(self.files[file].bytes(), starts, ends - starts)


class ArrayRecordFiles(RecordFiles):
    def __init__(self, paths: Sequence[Path], folder: Path) -> None:
        super().__init__(paths, folder, arrayrecord.count_records)
        counts, groups = self._index["found"].reshape(-1, 2).T
        self.counts = counts.tolist()
        if groups.max() > 1:
            arrayrecord.warn_of_groups(paths[int(groups.argmax())], int(groups.max()))

    def read(self, file: int, number: int) -> bytes:
        return arrayrecord.read_record(self.files[file], number)


class Records:
    """The decoded records of some spans of the files; by default, of all of them.

    With no `decode`, the first record says whether they are tf.Examples or plain bytes.
    """

    def __init__(
        self,
        files: RecordFiles,
        *,
        spans: Sequence[Span] | None = None,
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
        if len(indices):
            files, numbers = np.array([self._find(index) for index in indices.tolist()]).T
            self._files.will_read(files, numbers)

"""Shards of TFRecord or ArrayRecord files as a source. Numbers are decoded a batch at a time."""

import bisect
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from agnoload.core.ragged import Array, Column, DType, Ints, Ragged, Scattered, offsets_of
from agnoload.core.source import (
    Cost,
    Example,
    FileOrder,
    Lengths,
    Source,
    Spans,
    narrowed,
    sequences,
)
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.remote.url import ByteRange
from agnoload.formats.arrays import cost_of
from agnoload.formats.format import Files, Opened, Options
from agnoload.formats.records import arrayrecord, tfrecord
from agnoload.formats.records.arrayrecord import ChunkIndex, copy_paths, make_copies
from agnoload.formats.records.tf_example import (
    Wanted,
    decode_columns,
    decode_example,
    is_example,
    keep_raw,
    undecodable,
)
from agnoload.sources.cache import Arrays, cached_arrays, digest, entry, fingerprint, local_folder
from agnoload.sources.examples import Examples, Items, LengthsKey, as_example, is_numeric
from agnoload.sources.selection import Names
from agnoload.sources.workers import run_jobs

_SAMPLED_RECORDS = 16
_SHORT_BYTES = 4096  # Records up to this mean size take longer to fetch than to decode.

Slice = tuple[int, int, int]
"""A file's number, the first record that is taken from it, and how many are."""

_SCAN_BYTES, _SCAN_RECORDS = 2**20, 4096  # The most that a scan decodes at once.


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

    def read_many(self, files: Ints, numbers: Ints) -> Ragged | None:
        """Several records, as runs of bytes. None if they have to be read one by one."""
        records = list(map(self.read, files.tolist(), numbers.tolist()))
        sizes = np.array(list(map(len, records)), np.int64)
        return Ragged(np.frombuffer(b"".join(records), np.uint8), offsets_of(sizes)[:-1], sizes)

    def keep_plain_copy(self, limit: int) -> None:  # noqa: B027 (most formats need none)
        """Copy the files into a form that is quicker to read, within `limit` bytes."""

    @property
    def mean_bytes(self) -> int:
        return sum(file.size for file in self.files) // max(sum(self.counts), 1) + 1

    @abstractmethod
    def range_of(self, file: int, number: int) -> ByteRange | None:
        """The bytes of the file that `read` needs for a record, if they are known."""

    def will_read(self, records: Iterable[tuple[int, int]]) -> None:
        """Hint that these records, each given by its file and its number, are needed soon."""
        spans = defaultdict(list)
        for file, number in records:
            if span := self.range_of(file, number):
                spans[file].append(span)
        for file, some in spans.items():
            self.files[file].will_read(some)


class TFRecordFiles(RecordFiles):
    def __init__(self, paths: Sequence[Location], folder: Location) -> None:
        super().__init__(paths, folder, tfrecord.find_records)
        self.counts = (np.diff(self._starts) - 1).tolist()
        self._firsts = np.array(self._starts)

    def read_many(self, files: Ints, numbers: Ints) -> Ragged | None:
        at, offsets = self._firsts[files] + numbers, self._index["found"]
        starts, sizes = offsets[at], offsets[at + 1] - offsets[at]
        used, files = np.unique(files, return_inverse=True)
        own = [self.files[number] for number in used.tolist()]
        runs = np.stack([files, starts, sizes])[:, :, None]
        arrays, checks = [file.bytes() for file in own], [file.check_not_cut for file in own]
        frames = Scattered(arrays, checks, np.dtype(np.uint8), runs, sizes, sizes).compact()
        if not isinstance(frames, Ragged):
            frames = Ragged.end_to_end(frames.flatten(), sizes)
        return tfrecord.unframed(frames)

    def range_of(self, file: int, number: int) -> ByteRange:
        at = self._starts[file] + number
        begin, end = self._index["found"][at : at + 2].tolist()
        return begin, end

    def read(self, file: int, number: int) -> bytes:
        return tfrecord.record_at(self.files[file], *self.range_of(file, number), number)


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
        self._is_worth_copying = self.mean_bytes <= _SHORT_BYTES or groups.max() > 1
        self._folder = local_folder(folder)
        self._copies: TFRecordFiles | None = None
        self._open_copies()

    def _open_copies(self) -> None:
        paths = copy_paths(self._folder, self.fingerprint, len(self.files))
        with suppress(OSError, ValueError):  # They are missing or damaged.
            copies = TFRecordFiles(paths, self._folder)
            self._copies = copies if copies.counts == self.counts else None

    def keep_plain_copy(self, limit: int) -> None:
        if self._is_worth_copying and self._copies is None:
            paths = copy_paths(self._folder, self.fingerprint, len(self.files))
            make_copies(self.files, paths, limit)
            self._open_copies()

    def read_many(self, files: Ints, numbers: Ints) -> Ragged | None:
        with suppress(OSError, ValueError):  # The cache may be cleared at any time.
            if found := self._copies and self._copies.read_many(files, numbers):
                return found
        return super().read_many(files, numbers)

    def range_of(self, file: int, number: int) -> ByteRange | None:
        is_remote = self.files[file].is_remote
        return ChunkIndex(self._found(file)).range_of(number) if is_remote else None

    def read(self, file: int, number: int) -> bytes:
        if self.files[file].is_remote:
            index = ChunkIndex(self._found(file))
            return arrayrecord.read_remote_record(self.files[file], index, number)
        return arrayrecord.read_record(self.files[file], number)


class Records(Examples):
    """The decoded records of some spans of the files; by default, of all of them.

    With no `decode`, the first record says whether they are tf.Examples or plain bytes.
    """

    def __init__(
        self,
        files: RecordFiles,
        *,
        spans: Sequence[Slice] | None = None,
        decode: Callable[[bytes], Example] | None = None,
    ) -> None:
        if spans is None:
            spans = [(file, 0, count) for file, count in enumerate(files.counts)]
        self._files, self._spans = files, list(spans)
        self._bounds: list[int] = offsets_of(np.array([span[2] for span in spans])).tolist()
        self._table = np.array([*zip(*spans, strict=True), self._bounds[:-1]], np.int64)
        self.mean_bytes, self.cost = files.mean_bytes, cost_of(files.files, Cost.DECODING)
        if decode is None:
            examples = len(self) and is_example(files.read(*self._find(0)))
            decode = decode_example if examples else keep_raw
        self._decode = decode

    @property
    def fingerprint(self) -> str:
        return digest(self._files.fingerprint, self._spans)

    def find_identity(self) -> str:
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

    def examples(self, ids: Ints) -> list[Example]:
        return list(map(self._decoded, ids.tolist()))

    def _decoded(self, index: int) -> Example:
        record = self._files.read(*self._find(index))
        try:
            return self._decode(record)
        except ValueError as error:
            raise undecodable(self.locate(index), error) from error

    def read_many(self, indices: Ints) -> Ragged | None:
        """These records, verified but not decoded. None if they have to be read one by one."""
        spans = self._table[-1].searchsorted(indices, "right") - 1
        files, firsts, _, starts = self._table.take(spans, axis=1)
        return self._files.read_many(files, firsts + indices - starts)

    def wanted(self, name: str, first: Array) -> Wanted | None:
        """How a feature is decoded, if it is just the numbers that the records hold by its name.

        `first` is its value in the first example.
        """
        if self._decode is decode_example:
            return Wanted(first.dtype)
        shape = getattr(self._decode, "plain_shapes", {}).get(name)
        if shape is None or len(shape) != first.ndim:
            return None
        return Wanted(first.dtype, shape[0] if shape else 1, is_sequence=bool(shape))

    def keep_plain_copy(self, limit: int) -> None:
        self._files.keep_plain_copy(limit)

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        self._files.will_read(map(self._find, ids.tolist()))


def open_tfrecords(files: Files, options: Options) -> Opened:
    for path, content in files.items():
        if content.compression:
            raise tfrecord.no_random_access(path, content.compression)
    return _opened(files, TFRecordFiles(list(files), options.cache))


def open_array_records(files: Files, options: Options) -> Opened:
    return _opened(files, ArrayRecordFiles(list(files), options.cache))


def _opened(files: Files, shards: RecordFiles) -> Opened:
    records, order = Records(shards), FileOrder(list(map(str, files)), shards.counts)
    return Opened(records, lambda: records.fingerprint, order)


def open_records(
    records: Records, names: Names | None, key: LengthsKey | None, cache_limit: int
) -> Source:
    """The result reads by column if that gives the first example just as its decoder does."""
    source = RecordColumns(records, names, key, cache_limit)
    if records.is_remote or not len(records):
        return source
    try:
        first = as_example(records[0])
    except (ValueError, ImportError):  # Reading it will say so.
        return source
    chosen = source.chosen or {name: name for name in first}
    numeric = {new: old for new, old in chosen.items() if is_numeric(first[old])}
    wanted = {old: records.wanted(old, first[old]) for old in numeric.values()}
    known = {name: kind for name, kind in wanted.items() if kind is not None}
    if len(known) < len(wanted) or not any(kind.is_sequence for kind in known.values()):
        return source
    found = records.read_many(np.zeros(1, np.int64))
    columns = found and decode_columns(found, known)
    if not columns or any(
        _bytes_of(columns[name], first[name].dtype) != first[name].tobytes() for name in known
    ):
        return source
    source.kinds = {new: (old, known[old]) for new, old in numeric.items()}
    return source


def _bytes_of(column: Column, dtype: DType) -> bytes:
    return (column if isinstance(column, np.ndarray) else column.flatten()).astype(dtype).tobytes()


class RecordColumns(Items):
    """A batch that holds an unusual or a damaged record is read record by record instead.

    Attributes:
        kinds: for each feature that is decoded in bulk, its name in the records and its form.
    """

    def __init__(
        self, records: Records, names: Names | None, key: LengthsKey | None, cache_limit: int
    ) -> None:
        super().__init__(records, names, key)
        self._records, self._cache_limit = records, cache_limit
        self.kinds: dict[str, tuple[str, Wanted]] = {}

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        if (columns := self._decoded(ids, list(spans))) is None:
            return super().read(ids, spans)
        spanned = {n: narrowed(sequences(columns[n]), s) for n, s in spans.items() if s is not None}
        return columns | spanned

    def _decoded(self, ids: Ints, names: Sequence[str]) -> dict[str, Column] | None:
        records = self._records.read_many(ids) if self.kinds else None
        columns = records and decode_columns(records, dict(self.kinds[name] for name in names))
        return {name: columns[self.kinds[name][0]] for name in names} if columns else None

    def scan(self) -> Lengths:
        if self.kinds:
            self._records.keep_plain_copy(self._cache_limit)
        return super().scan()

    def measure(self, indices: range) -> Lengths:
        if not self.kinds:
            return super().measure(indices)
        names = [name for name, (_, kind) in self.kinds.items() if kind.is_sequence]
        step = min(max(_SCAN_BYTES // self._records.mean_bytes, 1), _SCAN_RECORDS)
        parts = []
        for begin, end in pairwise([*indices[::step], indices.stop]):
            # With the first example among them, all are known to have as many features as it has.
            columns = self._decoded(np.append(0, np.arange(begin, end)), list(self.kinds))
            if columns is None:
                parts.append(super().measure(range(begin, end)))
            else:
                parts.append({name: sequences(columns[name]).lengths[1:] for name in names})
        return {name: np.concatenate([p[name] for p in parts], dtype=np.int32) for name in names}

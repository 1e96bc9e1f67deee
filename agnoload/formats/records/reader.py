"""Shards of TFRecord or ArrayRecord files as a source. Numbers are decoded a batch at a time."""

import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from agnoload.core.ragged import Array, Column, DType, Ints, offsets_of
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
from agnoload.formats.arrays import cost_of
from agnoload.formats.format import Files, Opened, Options
from agnoload.formats.records.arrayrecord import ArrayRecordFiles
from agnoload.formats.records.tf_example import (
    Wanted,
    decode_columns,
    decode_example,
    decoder_for,
    undecodable,
)
from agnoload.formats.records.tfrecord import TFRecordFiles, no_random_access
from agnoload.sources.cache import digest
from agnoload.sources.examples import Examples, Items, LengthsKey, as_example, is_numeric
from agnoload.sources.selection import Names

_SAMPLED_RECORDS = 16
_SCAN_BYTES, _SCAN_RECORDS = 2**20, 4096  # The most that a scan decodes at once.

Slice = tuple[int, int, int]
"""A file's number, the first record that is taken from it, and how many are."""


class Records(Examples):
    """The decoded records of some slices of the shards; by default, of all of them.

    With no `decode`, the first record says whether they are tf.Examples or plain bytes.
    """

    def __init__(
        self,
        shards: TFRecordFiles | ArrayRecordFiles,
        slices: Sequence[Slice] = (),
        decode: Callable[[bytes], Example] | None = None,
    ) -> None:
        self.shards, self.cost = shards, cost_of(shards.files, Cost.DECODING)
        self._slices = slices or [(file, 0, count) for file, count in enumerate(shards.counts)]
        self.fingerprint = digest(shards.fingerprint, self._slices)
        files, firsts, counts = np.array(self._slices).T
        self._edges = offsets_of(counts)
        self._shifts = shards.edges[files] + firsts - self._edges[:-1]
        self._decode = decode or decoder_for(self._stored(np.array([0]))[0] if len(self) else b"")

    def __len__(self) -> int:
        return self._edges.item(-1)

    def _in_shards(self, ids: Ints) -> Ints:
        shifted: Ints = ids + self._shifts[self._edges.searchsorted(ids, "right") - 1]
        return shifted

    def _stored(self, ids: Ints) -> list[bytes]:
        return self.shards.read(self._in_shards(ids))

    def find_identity(self) -> str:
        """A name for the content, from the size of every file and from a few of the records."""
        ids = (len(self) - 1) * np.arange(_SAMPLED_RECORDS) // (_SAMPLED_RECORDS - 1)
        ids = ids if len(self) else ids[:0]
        self.prefetch(ids, {})
        samples = list(map(zlib.crc32, self._stored(ids)))
        return digest([file.size for file in self.shards.files], self._slices, samples)

    def locate(self, index: int) -> str:
        file, number = self.shards.place(self._in_shards(np.array([index])).item())
        return f"Record {number} of {self.shards.files[file].path}"

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        ids = self._in_shards(ids)
        self.shards.prefetch(ids, *self.shards.records(ids))

    def examples(self, ids: Ints) -> list[Example]:
        return list(map(self._decoded, ids.tolist(), self._stored(ids)))

    def _decoded(self, index: int, record: bytes) -> Example:
        try:
            return self._decode(record)
        except ValueError as error:
            raise undecodable(self.locate(index), error) from error

    def columns(self, ids: Ints, wanted: dict[str, Wanted]) -> dict[str, Column] | None:
        """Numbers of local records, decoded together. None if they have to be read one by one."""
        records = self.shards.read_many(self._in_shards(ids))
        return decode_columns(records, wanted) if records else None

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


def open_tfrecords(files: Files, options: Options) -> Opened:
    for path, content in files.items():
        if content.compression:
            raise no_random_access(path, content.compression)
    return _opened(files, Records(TFRecordFiles(list(files), options.cache)))


def open_array_records(files: Files, options: Options) -> Opened:
    return _opened(files, Records(ArrayRecordFiles(list(files), options.cache)))


def _opened(files: Files, records: Records) -> Opened:
    order = FileOrder(list(map(str, files)), records.shards.counts)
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
    columns = records.columns(np.array([0]), known)
    if not columns or any(
        _bytes_of(columns[name], first[name].dtype) != first[name].tobytes() for name in known
    ):
        return source
    source.kinds = {new: (old, known[old]) for new, old in numeric.items()}
    source.cost = Cost.BULK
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
        columns = self.kinds and self._records.columns(ids, dict(self.kinds[n] for n in names))
        return {name: columns[self.kinds[name][0]] for name in names} if columns else None

    def scan(self) -> Lengths:
        if self.kinds and isinstance(self._records.shards, ArrayRecordFiles):
            self._records.shards.keep_plain_copy(self._cache_limit)
        return super().scan()

    def measure(self, indices: range) -> Lengths:
        if not self.kinds:
            return super().measure(indices)
        names = [name for name, (_, kind) in self.kinds.items() if kind.is_sequence]
        step = min(max(_SCAN_BYTES // self._records.shards.mean_bytes, 1), _SCAN_RECORDS)
        parts = []
        for begin, end in pairwise([*indices[::step], indices.stop]):
            # With the first example among them, all are known to have as many features as it has.
            columns = self._decoded(np.append(0, np.arange(begin, end)), list(self.kinds))
            if columns is None:
                parts.append(super().measure(range(begin, end)))
            else:
                parts.append({name: sequences(columns[name]).lengths[1:] for name in names})
        return {name: np.concatenate([p[name] for p in parts], dtype=np.int32) for name in names}

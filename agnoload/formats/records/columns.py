"""Records of numbers as a source that reads by column, a whole batch at a time."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from agnoload.core.ragged import Column, Ints, Ragged
from agnoload.formats.records.batch_decoding import Wanted, decode_columns
from agnoload.formats.records.shards import Records
from agnoload.sources.features import Names, as_example
from agnoload.sources.scanned import LengthsKey, ScannedSource, sequences_in
from agnoload.sources.source import ColumnSource, Lengths, Source, in_range

_SCAN_BYTES, _SCAN_RECORDS = 2**20, 4096  # The most that a scan decodes at once.


def open_records(
    records: Records, names: Names | None, key: LengthsKey | None, cache_limit: int
) -> Source:
    """The result reads by column if that gives the first example just as its decoder does."""
    source = ScannedSource(records, names=names, key=key)
    if records.is_remote or not len(records):
        return source
    try:
        first = as_example(records[0])
    except (ValueError, ImportError):  # Reading it will say so.
        return source
    chosen = source.names or {name: name for name in first}
    numeric = {new: old for new, old in chosen.items() if _is_numeric(first[old])}
    wanted = {old: records.wanted(old, first[old]) for old in numeric.values()}
    known = {name: kind for name, kind in wanted.items() if kind is not None}
    if len(known) < len(wanted) or not any(kind.is_sequence for kind in known.values()):
        return source
    found = records.read_many(np.zeros(1, np.int64))
    columns = found and decode_columns(found, known)
    if not columns or any(_bytes_of(columns[name]) != first[name].tobytes() for name in known):
        return source
    kinds = {new: (old, known[old]) for new, old in numeric.items()}
    return RecordColumns(records, names, key, kinds, cache_limit)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def _bytes_of(column: Column) -> bytes:
    return (column.flatten() if isinstance(column, Ragged) else column).tobytes()


class RecordColumns(ScannedSource, ColumnSource):
    """A batch that holds an unusual or a damaged record is read record by record instead."""

    reads_whole_examples = True

    def __init__(
        self,
        records: Records,
        names: Names | None,
        key: LengthsKey | None,
        kinds: dict[str, tuple[str, Wanted]],
        cache_limit: int,
    ) -> None:
        """`kinds` has, for each numeric feature, its name in the records and its form."""
        super().__init__(records, names=names, key=key)
        self._records, self._kinds, self._cache_limit = records, kinds, cache_limit

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        for name in features:
            if name not in self._kinds:
                raise ValueError(
                    f"The records have no numeric feature {name!r}. They have {list(self._kinds)}."
                )
        indices = in_range(indices, len(self))
        return self._decoded(indices, features) or self._stacked(indices, features)

    def _decoded(self, indices: Ints, features: Sequence[str]) -> dict[str, Column] | None:
        records = self._records.read_many(indices) if len(indices) else None
        columns = records and decode_columns(records, dict(self._kinds[n] for n in features))
        return {name: columns[self._kinds[name][0]] for name in features} if columns else None

    def _stacked(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        first, examples = sequences_in(self.read(0)), self.__getitems__(indices.tolist())
        for index, example in zip(indices.tolist(), examples, strict=True):
            self._check_alike(example, first, index)
        columns: dict[str, Column] = {}
        for name in features:
            kind, values = self._kinds[name][1], [example[name] for example in examples]
            # An empty feature may have no type of its own.
            arrays = [np.asarray(value, kind.dtype) for value in values]
            columns[name] = Ragged.of(arrays) if kind.is_sequence else np.stack(arrays)
        return columns

    def _scan(self) -> Lengths:
        self._records.keep_plain_copy(self._cache_limit)
        return super()._scan()

    def _measure(self, indices: range) -> Lengths:
        names = [name for name, (_, kind) in self._kinds.items() if kind.is_sequence]
        step = min(max(_SCAN_BYTES // self._records.mean_bytes, 1), _SCAN_RECORDS)
        parts = []
        for begin, end in pairwise([*indices[::step], indices.stop]):
            # With the first example among them, all are known to have as many features as it has.
            columns: Any = self._decoded(np.append(0, np.arange(begin, end)), list(self._kinds))
            if columns is None:
                parts.append(super()._measure(range(begin, end)))
            else:
                parts.append({name: columns[name].lengths[1:] for name in names})
        return {name: np.concatenate([p[name] for p in parts], dtype=np.int32) for name in names}

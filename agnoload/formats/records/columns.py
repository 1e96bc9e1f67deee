"""Records of numbers as a source that reads by column, a whole batch at a time."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from agnoload.core.ragged import Column, Ints
from agnoload.core.source import Lengths, Source, Spans, narrowed, sequences
from agnoload.formats.records.batch_decoding import Wanted, decode_columns
from agnoload.formats.records.shards import Records
from agnoload.sources.examples import (
    Items,
    LengthsKey,
    as_example,
    is_numeric,
)
from agnoload.sources.selection import Names

_SCAN_BYTES, _SCAN_RECORDS = 2**20, 4096  # The most that a scan decodes at once.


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
    if not columns or any(_bytes_of(columns[name]) != first[name].tobytes() for name in known):
        return source
    source.kinds = {new: (old, known[old]) for new, old in numeric.items()}
    return source


def _bytes_of(column: Column) -> bytes:
    return (column if isinstance(column, np.ndarray) else column.flatten()).tobytes()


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

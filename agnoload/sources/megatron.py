"""Megatron's and fairseq's pairs of files: tokens in a .bin, and where they are in an .idx."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.files.memory_map import read_ahead
from agnoload.files.open_files import DataFile
from agnoload.ragged import Column, Ints, Ragged
from agnoload.sources.features import resolve
from agnoload.sources.source import ColumnSource, Example, Lengths

MAGIC = b"MMIDIDX\0\0"

_HEADER = struct.Struct("<9sQBQ")  # Magic, version, dtype code, sequences. Megatron adds a u64.
# Codes 6 and 7 are floats, of a width that differs between releases.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_CHECKED_AT_ONCE = 2**16


class IndexedTokens(ColumnSource):
    """One example for each sequence in the index, as the feature "tokens"."""

    def __init__(self, index_path: Path) -> None:
        self._index = DataFile(index_path)
        try:
            self._data = DataFile(index_path.with_suffix(".bin"))
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{index_path} is an index of {error.filename}, which is missing. "
                "Keep the two files side by side, under one name."
            ) from None
        code = self._read_header()
        sizes, offsets = self._tables()
        last_offset, last_size = (int(offsets[-1]), int(sizes[-1])) if self._count else (0, 0)
        if last_offset < 0 or last_size < 0:
            raise self._corrupt("its last sequence has a negative offset or length")
        if code in (6, 7):
            wide = int(sizes.sum(dtype=np.int64)) * 8 == self._data.size
            self._dtype = np.dtype("<f8" if wide else "<f4")
        elif code in _DTYPES:
            self._dtype = np.dtype(_DTYPES[code])
        else:
            raise self._corrupt(f"it has the unknown dtype code {code}")
        needed = last_offset + last_size * self._dtype.itemsize
        if self._data.size != needed or needed % self._dtype.itemsize:
            cause = "truncated" if self._data.size < needed else "from another run"
            raise ValueError(
                f"{self._data.path} has {self._data.size:,} bytes, but {index_path.name} describes "
                f"{needed:,}. It is {cause}, or the index is corrupt: copy or write both again."
            )
        self._checked = False

    def _read_header(self) -> int:
        head, size = self._index.bytes()[: _HEADER.size + 8].tobytes(), self._index.size
        if len(head) < _HEADER.size or not head.startswith(MAGIC):
            raise self._corrupt("it has no header")
        _, version, code, count = _HEADER.unpack_from(head)
        if version != 1:
            raise self._corrupt(f"it has version {version}, and only version 1 is known")
        # The two formats have one magic number, so only the size tells them apart.
        self._count: int = count
        self._tables_at = _HEADER.size
        if size != _HEADER.size + 12 * count:
            self._tables_at += 8
            documents = int.from_bytes(head[_HEADER.size :], "little")
            modes = size - (self._tables_at + 12 * count + 8 * documents)
            if modes not in (0, count):
                raise self._corrupt(f"{size:,} bytes is not the size for {count:,} sequences")
        return int(code)

    def _corrupt(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._index.path} is not a sound Megatron or fairseq index: {reason}. "
            "Copy it or write it again."
        )

    def _tables(self) -> tuple[NDArray[np.int32], Ints]:
        # Both are unaligned. `take` would copy the whole of such an array; indexing does not.
        return (
            self._index.array("<i4", self._count, offset=self._tables_at),
            self._index.array("<i8", self._count, offset=self._tables_at + 4 * self._count),
        )

    def _tokens(self) -> NDArray[Any]:
        return self._data.array(self._dtype, self._data.size // self._dtype.itemsize)

    def __repr__(self) -> str:
        return f"IndexedTokens({str(self._index.path)!r})"

    def __len__(self) -> int:
        return self._count

    @property
    def lengths(self) -> Lengths:
        sizes, offsets = self._tables()
        if not self._checked:
            # Both writers lay sequences end to end, so any other layout is damage.
            end = 0
            for at in range(0, self._count, _CHECKED_AT_ONCE):
                some = sizes[at : at + _CHECKED_AT_ONCE].astype(np.int64) * self._dtype.itemsize
                ends = end + np.cumsum(some)
                wrong = (some < 0) | (ends - some != offsets[at : at + _CHECKED_AT_ONCE])
                if wrong.any():
                    raise self._corrupt(f"sequence {at + wrong.argmax()} is out of place")
                end = int(ends[-1])
            self._checked = True
        return {"tokens": sizes}

    def read(self, index: int) -> Example:
        column = self._column(np.array([index]))
        start = int(column.starts[0])
        return {"tokens": column.values[start : start + int(column.lengths[0])]}

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        resolve({name: name for name in features}, ["tokens"], str(self._index.path))
        return dict.fromkeys(features, self._column(indices))

    def _column(self, indices: Ints) -> Ragged:
        (sizes, offsets), tokens = self._tables(), self._tokens()
        starts, lengths = offsets[indices] // tokens.itemsize, sizes[indices].astype(np.int64)
        if not self._checked:
            outside = (starts < 0) | (lengths < 0) | (starts > len(tokens) - lengths)
            if outside.any():
                raise self._corrupt(f"sequence {indices[outside][0]} lies outside the .bin")
        return Ragged(tokens, starts, lengths)

    def will_read(self, indices: Ints) -> None:
        column = self._column(indices)
        read_ahead(column.values, column.starts, column.lengths)

"""Megatron's and fairseq's pairs of files: tokens in a .bin, and where they are in an .idx.

There are two kinds of index, and both projects have written both. All numbers are little-endian.
"""

import struct
from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Column, DType, Ints, Ragged, offsets_of
from agnoload.core.source import LONGEST, Lengths, Spans, sequences
from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.remote.url import Url
from agnoload.formats.arrays import TokenFile, identity_of
from agnoload.formats.format import Files, Opened, Options, order_of
from agnoload.sources.cache import fingerprint
from agnoload.sources.join import join
from agnoload.sources.selection import selected
from agnoload.sources.workers import map_files

# Codes 6 and 7 are floats, of a width that differs between releases.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_CHECKED_AT_ONCE = 2**16


def open_indexed(files: Files, options: Options) -> Opened:
    """Open pairs of files by their .idx. Each sequence in an index is an example."""
    remote = any(isinstance(path, Url) for path in files)
    parts = map_files(_open_pair, list(files), remote=remote)
    both = [*files, *(path.with_suffix(".bin") for path in files)]
    source = selected(join(parts), options.names)
    return Opened(source, lambda: fingerprint(both), order_of(files, parts))


def _open_pair(index_path: Location) -> TokenFile:
    index = DataFile(index_path, is_index=True)
    return (LegacyIndexedTokens if index.read(0, 6) == b"TNTIDX" else IndexedTokens)(index)


class _Indexed(TokenFile):
    """The checks that both kinds of index need."""

    _HEADER: struct.Struct
    _count: int
    _checked = False

    def __init__(self, index: DataFile) -> None:
        self._index, data_path = index, index.path.with_suffix(".bin")
        try:
            data = DataFile(data_path)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{index.path} is an index of {data_path}, which is missing. "
                "Keep the two files side by side, under one name."
            ) from None
        head = index.bytes()[: self._HEADER.size + 8].tobytes()
        if len(head) < self._HEADER.size:
            raise self._corrupt("it has no header")
        version, *fields = self._HEADER.unpack_from(head)
        if version != 1:
            raise self._corrupt(f"it has version {version}, and only version 1 is known")
        documents = int.from_bytes(head[self._HEADER.size :], "little")
        dtype, needed = self._read_header(fields, documents, data.size)
        if data.size != needed or needed % dtype.itemsize:
            cause = "truncated" if data.size < needed else "from another run"
            raise ValueError(
                f"{data_path} has {data.size:,} bytes, but {index.path.name} describes "
                f"{needed:,}. It is {cause}, or the index is corrupt: copy or write both again."
            )
        super().__init__(FileArray(data, dtype, (data.size // dtype.itemsize,)))

    @abstractmethod
    def _read_header(self, fields: list[int], documents: int, data_size: int) -> tuple[DType, int]:
        """Find the tables. Return the dtype, and the bytes that the .bin should have.

        `documents` is the number that follows the header, and counts only in Megatron's files.
        """

    @abstractmethod
    def _unchecked_spans(self, indices: Ints) -> tuple[Ints, Ints]: ...

    def _dtype(self, code: int, floats_are_wide: bool) -> DType:
        if code not in (*_DTYPES, 6, 7):
            raise self._corrupt(f"it has the unknown dtype code {code}")
        return np.dtype(_DTYPES.get(code, "<f8" if floats_are_wide else "<f4"))

    def _corrupt(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._index.path} is not a sound Megatron or fairseq index: {reason}. "
            "Copy it or write it again."
        )

    def _wrong_size(self) -> ValueError:
        size = self._index.size
        return self._corrupt(f"{size:,} bytes is not the size for {self._count:,} sequences")

    def find_identity(self) -> str:
        return identity_of([self._index, self.tokens.file])

    def __repr__(self) -> str:
        return f"IndexedTokens({str(self._index.path)!r})"

    def __len__(self) -> int:
        return self._count

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        self._index.check_not_cut()
        starts, lengths = self._unchecked_spans(ids)
        if not self._checked:
            outside = (starts < 0) | (lengths < 0) | (starts > len(self.tokens) - lengths)
            if outside.any():
                raise self._corrupt(f"sequence {ids[outside][0]} lies outside the .bin")
        return self.tokens, starts, lengths


class IndexedTokens(_Indexed):
    """The usual index: a header, int32 lengths, int64 byte offsets, and Megatron's documents."""

    _HEADER = struct.Struct("<9xQBQ")  # Magic, version, dtype code, sequences.

    def _read_header(self, fields: list[int], documents: int, data_size: int) -> tuple[DType, int]:
        code, self._count = fields
        self._tables_at = self._HEADER.size
        # The two projects have one magic number, so only the size tells their files apart.
        if self._index.size != self._tables_at + 12 * self._count:
            self._tables_at += 8
            modes = self._index.size - (self._tables_at + 12 * self._count + 8 * documents)
            if modes not in (0, self._count):
                raise self._wrong_size()
        sizes, offsets = self._tables()
        last_offset, last_size = (int(offsets[-1]), int(sizes[-1])) if self._count else (0, 0)
        if last_offset < 0 or last_size < 0:
            raise self._corrupt("its last sequence has a negative offset or length")
        dtype = self._dtype(code, code in (6, 7) and int(sizes.sum(dtype="i8")) * 8 == data_size)
        return dtype, last_offset + last_size * dtype.itemsize

    def _tables(self) -> tuple[NDArray[np.int32], Ints]:
        # Both are unaligned. `take` would copy the whole of such an array; indexing does not.
        return (
            self._index.array("<i4", self._count, offset=self._tables_at),
            self._index.array("<i8", self._count, offset=self._tables_at + 4 * self._count),
        )

    def _unchecked_spans(self, indices: Ints) -> tuple[Ints, Ints]:
        sizes, offsets = self._tables()
        return offsets[indices] // self.tokens.dtype.itemsize, sizes[indices].astype(np.int64)

    def find_lengths(self) -> Lengths:
        sizes, offsets = self._tables()
        if not self._checked:
            # Both writers lay sequences end to end, so any other layout is damage.
            end, width = 0, self.tokens.dtype.itemsize
            for at in range(0, self._count, _CHECKED_AT_ONCE):
                some = sizes[at : at + _CHECKED_AT_ONCE].astype(np.int64) * width
                ends = end + np.cumsum(some)
                wrong = (some < 0) | (ends - some != offsets[at : at + _CHECKED_AT_ONCE])
                if wrong.any():
                    raise self._corrupt(f"sequence {at + wrong.argmax()} is out of place")
                end = int(ends[-1])
            self._checked = True
        return {"tokens": sizes}


class LegacyIndexedTokens(_Indexed):
    """The older TNTIDX index, which fairseq calls "lazy" and "cached".

    After the header come int64 tables: where each sequence's shape starts among the sizes, where
    its tokens start in the .bin, the sizes, and Megatron's documents.
    """

    # Magic, version, dtype code, bytes in a token, sequences, sizes.
    _HEADER = struct.Struct("<8xQQQQQ")

    def _read_header(self, fields: list[int], documents: int, data_size: int) -> tuple[DType, int]:
        code, width, self._count, num_sizes = fields
        tables, at = 16 * (self._count + 1) + 8 * num_sizes, self._HEADER.size
        is_fairseq = self._index.size == at + tables
        is_megatron = documents > 0 and self._index.size == at + 8 + tables + 8 * documents
        if not (is_fairseq or is_megatron):
            raise self._wrong_size()
        if num_sizes != self._count:
            raise self._corrupt("it holds arrays of several dimensions, and not lists of tokens")
        self._starts_at = at + 8 * (not is_fairseq) + 8 * (self._count + 1)
        dtype = self._dtype(code, width == 8)
        if dtype.itemsize != width:
            raise self._corrupt(f"it gives {width} bytes to a token of {dtype}")
        self._is_fairseq = is_fairseq
        return dtype, int(self._starts()[-1]) * width

    def _starts(self) -> Ints:
        return self._index.array("<i8", self._count + 1, offset=self._starts_at)

    def _unchecked_spans(self, indices: Ints) -> tuple[Ints, Ints]:
        starts = self._starts()
        return starts[indices], starts[indices + 1] - starts[indices]

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        column = sequences(super().read(ids, spans)["tokens"])
        if self._is_fairseq:  # It adds 1 to each id in this format, for Lua, and takes it off.
            values = column.flatten() - 1
            column = Ragged(values, offsets_of(column.lengths)[:-1], column.lengths, column.whole)
        return {"tokens": column}

    def find_lengths(self) -> Lengths:
        starts = self._starts()
        sizes = self._index.array("<i8", self._count, offset=self._starts_at + starts.nbytes)
        if not self._checked:
            wrong = (sizes < 0) | (sizes > LONGEST) | (np.diff(starts) != sizes)
            if starts[0] or wrong.any():
                raise self._corrupt(f"sequence {np.append(wrong, False).argmax()} is out of place")
            self._checked = True
        return {"tokens": sizes}

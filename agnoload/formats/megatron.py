"""Megatron's and fairseq's pairs of files: tokens in a .bin, and where they are in an .idx.

There are two kinds of index, and both projects have written both, with one magic number. Only
Megatron's have documents, so the size tells them apart. All numbers are little-endian.
"""

import struct
from typing import NamedTuple

import numpy as np

from agnoload.core.ragged import Array, Column, Ints, Ragged
from agnoload.core.source import LONGEST, Lengths, Spans, sequences
from agnoload.files.arrays import FileArray
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import TokenFile, identity_of
from agnoload.formats.format import Files, Opened, Options, corrupt_file, order_of
from agnoload.sources.cache import fingerprint
from agnoload.sources.join import join
from agnoload.sources.selection import selected
from agnoload.sources.workers import map_files

# Codes 6 and 7 are floats, of a width that differs between releases.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_HEADER_BYTES = 56
_CHECKED_AT_ONCE = 2**16


def open_indexed(files: Files, options: Options) -> Opened:
    """Open pairs of files by their .idx. Each sequence in an index is an example."""
    indexes = [DataFile(path, is_index=True) for path in files]
    parts = map_files(IndexedTokens, indexes, remote=indexes[0].is_remote)
    both = [*files, *(path.with_suffix(".bin") for path in files)]
    source = selected(join(parts), options.names)
    return Opened(source, lambda: fingerprint(both), order_of(files, parts))


class _Header(NamedTuple):
    """What an index says of itself."""

    version: int
    code: int  # Of the dtype.
    sequences: int
    fits: bool  # Whether the file has the size for that many.
    starts_at: int  # The byte at which the table of starts begins.
    lengths_at: int
    is_legacy: bool = False
    adds_one: bool = False  # To each id, as fairseq does in its older format, for Lua.


def _usual_header(head: bytes, size: int) -> _Header:
    """After it come int32 lengths, int64 starts in bytes, and Megatron's documents and modes."""
    version, code, count, documents = struct.unpack_from("<9xQBQQ", head)
    is_fairseq = size == 26 + 12 * count
    at = 26 if is_fairseq else 34
    fits = is_fairseq or size - (at + 12 * count + 8 * documents) in (0, count)
    return _Header(version, code, count, fits, at + 4 * count, at)


def _legacy_header(head: bytes, size: int) -> _Header:
    """That of TNTIDX, which fairseq calls "lazy" and "cached".

    After it come int64 tables: where each sequence's shape starts among the lengths, the starts in
    tokens, the lengths, and Megatron's documents. Lists of tokens have one length each.
    """
    version, code, _, count, num_lengths, documents = struct.unpack_from("<8x6Q", head)
    table = 8 * (count + 1)
    end = 48 + 2 * table + 8 * count
    is_fairseq = size == end
    at = 48 if is_fairseq else 56
    fits = num_lengths == count and (is_fairseq or (documents and size == end + 8 + 8 * documents))
    return _Header(version, code, count, fits, at + table, at + 2 * table, True, is_fairseq)


def _header_of(index: DataFile) -> _Header:
    head = index.read(0, _HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
    header = (_legacy_header if head.startswith(b"TNTIDX") else _usual_header)(head, index.size)
    if header.version != 1 or header.code not in (*_DTYPES, 6, 7):
        cause = f"its version {header.version} or its dtype code {header.code} is unknown"
        raise corrupt_file(index.path, cause)
    if not header.fits:
        cause = f"{index.size:,} bytes is not the size for {header.sequences:,} sequences"
        raise corrupt_file(index.path, cause)
    return header


def count_sequences(index: DataFile) -> int:
    return _header_of(index).sequences


def token_array(index: DataFile) -> FileArray:
    """All ids in the .bin of an index, of which only the header and the last entry are read."""
    tokens = IndexedTokens(index)
    if tokens.adds_one:
        raise ValueError(
            f"{index.path} is in fairseq's older format, which stores each id plus 1. Leave "
            "concatenate= out, or copy the data into a store with write_store."
        )
    return tokens.tokens


def _entry(table: FileArray, number: int) -> int:
    size = table.dtype.itemsize
    return int.from_bytes(
        table.file.read(table.offset + number * size, size), "little", signed=True
    )


class IndexedTokens(TokenFile):
    """A .bin and its index, whose entries are checked as they are read, or all with the lengths."""

    def __init__(self, index: DataFile) -> None:
        try:
            data = DataFile(path := index.path.with_suffix(".bin"))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{index.path} is an index of {path}, which is missing. "
                "Keep the two files side by side, under one name."
            ) from None
        header = _header_of(index)
        self._index, self._header, self._is_checked = index, header, False
        self.adds_one = header.adds_one
        shape, narrow = (header.sequences,), np.dtype("<i8" if header.is_legacy else "<i4")
        self._starts = FileArray(index, np.dtype("<i8"), shape, header.starts_at)
        self._sizes = FileArray(index, narrow, shape, header.lengths_at)
        is_wide = header.code in (6, 7) and self._sizes.whole().sum(dtype="i8") * 8 == data.size
        dtype = np.dtype(_DTYPES.get(header.code, "<f8" if is_wide else "<f4"))
        self._unit = 1 if header.is_legacy else dtype.itemsize  # What a token adds to a start.
        last = len(self) - 1
        count = self.start_of(last) + _entry(self._sizes, last) if len(self) else 0
        if data.size != (needed := count * dtype.itemsize):
            cause = "truncated" if data.size < needed else "from another run"
            raise ValueError(
                f"{path} has {data.size:,} bytes, but {index.path.name} describes {needed:,}. "
                f"It is {cause}, or the index is corrupt: copy or write both again."
            )
        super().__init__(FileArray(data, dtype, (count,)))

    def __repr__(self) -> str:
        return f"IndexedTokens({str(self._index.path)!r})"

    def __len__(self) -> int:
        return self._header.sequences

    def start_of(self, sequence: int) -> int:
        """The token at which a sequence begins. Only its entry is read."""
        return _entry(self._starts, sequence) // self._unit

    def _tables(self) -> tuple[Ints, Array]:
        """Starts and lengths. They are unaligned, so `take` would copy all of one; `[]` doesn't."""
        return self._starts.whole(), self._sizes.whole()

    def find_identity(self) -> str:
        return identity_of([self._index, self.tokens.file])

    def find_lengths(self) -> Lengths:
        (starts, lengths), end = self._tables(), 0
        # Both writers lay sequences end to end, so any other layout is damage.
        for at in range(0, 0 if self._is_checked else len(self), _CHECKED_AT_ONCE):
            some = lengths[at : at + _CHECKED_AT_ONCE].astype(np.int64)
            ends = end + np.cumsum(some)
            wrong = (ends - some) * self._unit != starts[at : at + _CHECKED_AT_ONCE]
            wrong |= (some < 0) | (some > LONGEST)
            if wrong.any():
                cause = f"sequence {at + wrong.argmax()} is out of place"
                raise corrupt_file(self._index.path, cause)
            end = ends[-1]
        self._is_checked = True
        return {"tokens": lengths}

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        starts, lengths = self._tables()
        starts, lengths = starts[ids] // self._unit, lengths[ids].astype(np.int64)
        if not self._is_checked:
            outside = (starts < 0) | (lengths < 0) | (starts > len(self.tokens) - lengths)
            if outside.any():
                cause = f"sequence {ids[outside][0]} lies outside the .bin"
                raise corrupt_file(self._index.path, cause)
        return self.tokens, starts, lengths

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        columns = super().read(ids, spans)
        if not self.adds_one:
            return columns
        stored = sequences(columns["tokens"])
        tokens = Ragged.end_to_end(stored.flatten() - 1, stored.lengths)
        tokens.cut_from = stored.whole
        return {"tokens": tokens}

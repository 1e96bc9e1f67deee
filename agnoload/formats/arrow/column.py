"""A numeric Arrow column as NumPy sees it, with no copy and no loop over its chunks.

A Hugging Face file has a chunk for every 1,000 rows, so a shuffled batch touches about as many
chunks as it has examples. But all of them lie in one memory map: seen from the start of that
map, the chunks are one array, and a batch is one gather.
"""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from agnoload.core.ragged import (
    Array,
    Check,
    Column,
    DType,
    Ints,
    Ragged,
    merge,
    offsets_of,
    ranges,
)
from agnoload.core.source import Span
from agnoload.files.memory_map import read_ahead
from agnoload.sources.join import by_part

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def element_type(kind: pa.DataType) -> tuple[DType | None, int]:
    """The dtype within a type's lists, or None if it is not numeric, and how deep they nest.

    >>> element_type(pa.list_(pa.int32())), element_type(pa.string())
    ((dtype('int32'), 1), (None, 0))
    """
    depth = 0
    while isinstance(kind := getattr(kind, "storage_type", kind), _LISTS):
        kind, depth = kind.value_type, depth + 1
    if pa.types.is_boolean(kind):
        return np.dtype(bool), depth
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        code = "f" if pa.types.is_floating(kind) else "iu"[pa.types.is_unsigned_integer(kind)]
        return np.dtype(f"{code}{kind.bit_width // 8}"), depth
    return None, depth


class UnevenError(ValueError):
    """The lists within lists differ in length, so the column is no array."""


def _storage_of(array: pa.Array) -> pa.Array:
    """An extension array, such as Hugging Face's `Array2D`, keeps its numbers in a plain one."""
    return getattr(array, "storage", array)


def _bounds(lists: pa.Array) -> Ints:
    """Where each list starts in `lists.values`, and where the last one ends."""
    if isinstance(lists.type, pa.FixedSizeListType):
        return (int(lists.offset) + np.arange(len(lists) + 1)) * int(lists.type.list_size)
    offsets = np.frombuffer(lists.buffers()[1], _offset_dtype(lists), lists.offset + len(lists) + 1)
    return offsets[lists.offset :].astype(np.int64)


def _offset_dtype(lists: pa.Array) -> str:
    return "i8" if isinstance(lists.type, pa.LargeListType) else "i4"


def _rows_with_nulls(array: pa.Array) -> Ints:
    array = _storage_of(array)
    rows = np.zeros(0, np.int64)
    if array.null_count:
        rows = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
    if isinstance(array.type, _LISTS) and len(array):
        inner = _rows_with_nulls(array.values)
        if len(inner):
            owners = _bounds(array).searchsorted(inner, side="right") - 1
            rows = np.union1d(rows, owners[(owners >= 0) & (owners < len(array))])
    return rows


def _allocation_of(buffer: pa.Buffer | None, itemsize: int) -> tuple[pa.Buffer | None, int]:
    """The whole allocation that a buffer is a slice of, and the item at which it starts there."""
    if buffer is None or not buffer.size:
        return None, 0
    whole = buffer
    while whole.parent is not None:
        whole = whole.parent
    start, misaligned = divmod(buffer.address - whole.address, itemsize)
    return (buffer, 0) if misaligned else (whole, start)


class OffsetError(ValueError):
    """A row's offsets point outside its chunk."""


@dataclass
class ChunkLayout:
    """Where the numbers of one Arrow chunk lie in memory.

    Row j starts at element `values_at + offsets[offsets_at + j] * (elements in a token)`.

    Attributes:
        rows: The number of rows in the chunk.
        tokens: The number of tokens in all its rows, which no offset may exceed.
        values: The allocation that holds the numbers: as a rule, the map of a whole file.
        values_at: The element of `values` at which this chunk's numbers begin.
        offsets: The allocation that holds the list offsets. It is None for scalars and for lists
            of a fixed size, whose offset would be `j * size`.
        offsets_at: The element of `offsets` that belongs to the chunk's first row.
    """

    rows: int
    tokens: int
    offsets: pa.Buffer | None
    offsets_at: int
    values: pa.Buffer | None = None
    values_at: int = 0


class ChunkGroup:
    """Consecutive chunks that lie in the same memory: as a rule, all those of one file."""

    def __init__(self, chunks: list[ChunkLayout], dtype: DType, offset_dtype: str) -> None:
        self.starts = offsets_of(np.array([chunk.rows for chunk in chunks]))
        self.values = _view(chunks[0].values, dtype)
        self._offsets = _view(chunks[0].offsets, np.dtype(offset_dtype)) if offset_dtype else None
        self._tokens = np.array([chunk.tokens for chunk in chunks])
        self._values_at = np.array([chunk.values_at for chunk in chunks])
        self._offsets_at = np.array([chunk.offsets_at for chunk in chunks]) - self.starts[:-1]

    def find(self, rows: Ints, fixed_length: int, token_size: int) -> tuple[Ints, Ints]:
        """Return the element of `values` at which each row starts, and its number of tokens."""
        chunks = self.starts.searchsorted(rows, side="right") - 1
        offset_ids = self._offsets_at[chunks] + rows
        if self._offsets is None:
            first, lengths = offset_ids * fixed_length, np.full(len(rows), fixed_length)
        else:
            first = self._offsets[offset_ids].astype(np.int64)
            lengths = self._offsets[offset_ids + 1] - first
            # The whole file is in view, so a corrupt offset would otherwise read another column.
            if ((first < 0) | (lengths < 0) | (lengths > self._tokens[chunks] - first)).any():
                raise OffsetError("the offsets of a list point outside its values")
        return self._values_at[chunks] + first * token_size, lengths


def _view(buffer: pa.Buffer | None, dtype: DType) -> Array:
    data = b"" if buffer is None else buffer
    view = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    view.flags.writeable = False
    return view


class NumericColumn:
    """A column of scalars, of lists of numbers, or of lists of equally shaped arrays.

    Raises:
        UnevenError: The arrays in the lists differ in shape.
    """

    def __init__(self, column: pa.ChunkedArray) -> None:
        dtype, depth = element_type(column.type)
        self.dtype, self.is_sequence = np.dtype(dtype), depth > 0
        self._arrays = [_storage_of(chunk) for chunk in column.chunks if len(chunk)]
        self._token_shape: tuple[int, ...] | None = None
        self._fixed_length, self._offset_dtype = 1, ""
        starts = offsets_of(np.array([len(array) for array in self._arrays], np.int64))
        nulls = [at + _rows_with_nulls(a) for at, a in zip(starts, self._arrays, strict=False)]
        self.null_rows: Ints = np.concatenate([np.zeros(0, np.int64), *nulls])

        chunks = [self._describe(array) for array in self._arrays]
        self._shape = self._token_shape or ()
        self._token_size = math.prod(self._shape)
        self._groups = self._group(chunks)
        if len(self._groups) > 1 and any(_is_in_memory(array) for array in self._arrays):
            chunks = [self._describe(_joined(self._arrays))]
            self._groups = self._group(chunks)
        self._group_starts = offsets_of(
            np.array([group.starts[-1] for group in self._groups], np.int64)
        )

    def _describe(self, array: pa.Array) -> ChunkLayout:
        """Find a chunk's numbers and offsets. This also learns the shape of a token."""
        offsets, offsets_at, first, inner = None, 0, 0, array
        if self.is_sequence:
            inner = _storage_of(array.values)
            if isinstance(array.type, pa.FixedSizeListType):
                self._fixed_length, offsets_at = array.type.list_size, array.offset
            else:
                self._offset_dtype = _offset_dtype(array)
                offsets, offsets_at = _allocation_of(array.buffers()[1], int(self._offset_dtype[1]))
                offsets_at += array.offset
        shape, tokens = [], len(inner)
        while isinstance(inner.type, _LISTS) and len(inner):
            bounds = _bounds(inner)
            shape.append(int(bounds[1] - bounds[0]))
            if (np.diff(bounds) != shape[-1]).any():
                raise UnevenError
            first, inner = first * shape[-1] + int(bounds[0]), _storage_of(inner.values)
        chunk = ChunkLayout(len(array), tokens, offsets=offsets, offsets_at=offsets_at)
        if not len(inner):
            return chunk
        if self._token_shape not in (None, tuple(shape)):
            raise UnevenError
        self._token_shape = tuple(shape)
        values, values_at = _allocation_of(inner.buffers()[1], self.dtype.itemsize)
        values_at *= 8 if self.dtype == bool else 1  # Arrow packs booleans into bits.
        return replace(chunk, values=values, values_at=values_at + inner.offset + first)

    def _group(self, chunks: list[ChunkLayout]) -> list[ChunkGroup]:
        """Join neighbouring chunks that lie in the same allocations."""

        def memory(chunk: ChunkLayout) -> list[tuple[int, int] | None]:
            return [
                None if b is None else (b.address, b.size) for b in (chunk.values, chunk.offsets)
            ]

        dtype = np.dtype(np.uint8) if self.dtype == bool else self.dtype
        return [
            ChunkGroup(list(group), dtype, self._offset_dtype)
            for _, group in groupby(chunks, memory)
        ]

    def lengths(self) -> NDArray[np.int32]:
        """Tokens in each row; negative if the offsets are corrupt."""
        parts = [np.diff(_bounds(array)).astype(np.int32) for array in self._arrays]
        return np.concatenate([np.zeros(0, np.int32), *parts])

    def take(self, rows: Ints, span: Span | None = None, check: Check | None = None) -> Column:
        """These rows, or a span of each. Lists of numbers are not copied."""
        if len(self._groups) == 1:
            return self._take(self._groups[0], rows, span, check)
        order, local, groups = by_part(self._group_starts, rows)
        parts = [
            self._take(
                self._groups[n], local[at], span and Span(*(s[order[at]] for s in span)), check
            )
            for n, at in groups
        ]
        return merge(parts, order.argsort(), self.dtype)

    def _find(self, group: ChunkGroup, rows: Ints, span: Span | None) -> Ragged:
        """Where the rows lie, counted in numbers and not in tokens."""
        size = self._token_size
        starts, lengths = group.find(rows, self._fixed_length, size)
        found = Ragged(group.values, starts, lengths if size == 1 else lengths * size)
        return found if span is None else found.span(span.starts * size, span.lengths * size)

    def _take(
        self, group: ChunkGroup, rows: Ints, span: Span | None, check: Check | None
    ) -> Column:
        found = self._find(group, rows, span)
        if self.dtype == bool:
            bits = ranges(found.starts, found.lengths)
            values: Array = (group.values[bits >> 3] >> (bits & 7) & 1).astype(bool)
        elif self.is_sequence and not self._shape:
            found.check = check
            return found
        else:  # The map cannot be seen as [tokens, ...], since chunks start at any multiple of 8.
            values = found.flatten()
        if not self.is_sequence:
            return values
        lengths, whole = (each // max(self._token_size, 1) for each in (found.lengths, found.whole))
        offsets = offsets_of(lengths)
        return Ragged(values.reshape(offsets[-1], *self._shape), offsets[:-1], lengths, whole)

    def prefetch(self, rows: Ints, span: Span | None) -> None:
        order, local, groups = by_part(self._group_starts, rows)
        for number, at in groups if self.dtype != bool else ():
            own = span and Span(*(each[order[at]] for each in span))
            found = self._find(self._groups[number], local[at], own)
            read_ahead(found.values, found.starts, found.lengths)


def _is_in_memory(array: pa.Array) -> bool:
    """Whether a chunk has memory of its own, and is not a view of a mapped file."""
    last = array.buffers()[-1]
    return last is not None and last.size > 0 and (last.is_mutable or last.parent is None)


def _joined(arrays: list[pa.Array]) -> pa.Array:
    """Chunks that were allocated one by one, copied into one whose offsets cannot overflow."""
    if isinstance(kind := arrays[0].type, pa.ListType):
        arrays = [array.cast(pa.large_list(kind.value_type)) for array in arrays]
    return pa.concat_arrays(arrays)

"""A numeric Arrow column as a source, with no copy and no loop over its chunks.

A Hugging Face file has a chunk for every 1,000 rows, so a shuffled batch touches about as many
chunks as it has examples. But all of them lie in one memory map: seen from the start of that
map, the chunks are one array, and a batch is one gather.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from agnoload.core.fields import Field, sequence_field
from agnoload.core.ragged import Array, Check, Column, DType, Ints, Ragged, offsets_of, ranges
from agnoload.core.source import Lengths, Source, Span, Spans
from agnoload.files.memory_map import read_ahead
from agnoload.formats.format import corrupt_file
from agnoload.sources.join import Join

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def field_of(name: str, kind: pa.DataType) -> Field:
    """The field of a column. A schema need not give the shape of a token, so each axis is 0.

    >>> field_of("audio", pa.list_(pa.list_(pa.float32())))[:3]
    (dtype('float32'), (0,), 'audio')
    """
    depth = 0
    while isinstance(kind := getattr(kind, "storage_type", kind), _LISTS):
        kind, depth = kind.value_type, depth + 1
    if pa.types.is_boolean(kind):
        dtype: DType = np.dtype(bool)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        code = "f" if pa.types.is_floating(kind) else "iu"[pa.types.is_unsigned_integer(kind)]
        dtype = np.dtype(f"{code}{kind.bit_width // 8}")
    else:
        return Field(None)
    return sequence_field(name, dtype, (0,) * (depth - 1)) if depth else Field(dtype)


def storage_of(array: pa.Array) -> pa.Array:
    """An extension array, such as Hugging Face's `Array2D`, keeps its numbers in a plain one."""
    return getattr(array, "storage", array)


def has_offsets(array: pa.Array) -> bool:
    return isinstance(array.type, pa.ListType | pa.LargeListType)


def bounds_of(array: pa.Array) -> Ints:
    """Where each row starts among the array's values, and where the last one ends."""
    if has_offsets(array):
        offsets: Ints = array.offsets.to_numpy().astype(np.int64)
        return offsets
    return (int(array.offset) + np.arange(len(array) + 1)) * _fixed_length(array)


def _fixed_length(array: pa.Array) -> int:
    return getattr(array.type, "list_size", 1)


def null_rows(array: pa.Array) -> Ints:
    """The rows that are null, or have a null within them."""
    array, rows = storage_of(array), np.zeros(0, np.int64)
    if array.null_count:
        rows = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
    if isinstance(array.type, _LISTS) and len(array) and len(inner := null_rows(array.values)):
        owners = bounds_of(array).searchsorted(inner, side="right") - 1
        rows = np.union1d(rows, owners[(owners >= 0) & (owners < len(array))])
    return rows


def _allocation_of(array: pa.Array, dtype: DType) -> tuple[Array, int]:
    """All the memory that an array's own buffer is a slice of, and its first item there."""
    whole = buffer = array.buffers()[1] or pa.py_buffer(b"")
    while whole.parent is not None:
        whole = whole.parent
    start, misaligned = divmod(buffer.address - whole.address, dtype.itemsize)
    if misaligned or not buffer.size:
        whole, start = buffer, 0
    if dtype.kind == "b":  # Arrow packs booleans into bits.
        dtype, start = np.dtype(np.uint8), 8 * start
    view = np.frombuffer(whole, dtype, whole.size // dtype.itemsize)
    view.flags.writeable = False
    return view, start + array.offset


class _Chunk:
    """Where the numbers of one Arrow array lie in memory.

    Row j starts at `values[values_at + offsets[offsets_at + j] * (numbers in a token)]`.

    Attributes:
        tokens: The number of tokens in all its rows, which no offset may exceed.
        values: The allocation that holds the numbers: as a rule, the map of a whole file.
        offsets: The one that holds the list offsets. It is empty for scalars and for lists of a
            fixed size, whose offset would be `j * size`.
        shapes: Those of its tokens: none if it has no number, and several if they are uneven.
    """

    def __init__(self, array: pa.Array, dtype: DType) -> None:
        self.array, self.offsets, self.offsets_at = array, np.zeros(0, np.int32), 0
        if isinstance(array.type, pa.FixedSizeListType):
            self.offsets_at = array.offset
        elif has_offsets(array):
            width = "i8" if isinstance(array.type, pa.LargeListType) else "i4"
            self.offsets, self.offsets_at = _allocation_of(array, np.dtype(width))
        inner = storage_of(array.values) if isinstance(array.type, _LISTS) else array
        self.tokens, first = len(inner), 0
        self.shapes: set[tuple[int, ...]] = {()}
        while isinstance(inner.type, _LISTS) and len(inner):
            bounds = bounds_of(inner)
            sizes = np.diff(bounds)
            self.shapes = {(*s, int(n)) for s in self.shapes for n in (sizes.min(), sizes.max())}
            first, inner = first * sizes.item(0) + bounds.item(0), storage_of(inner.values)
        self.values, self.values_at = np.zeros(0, np.uint8 if dtype.kind == "b" else dtype), 0
        if len(inner):
            self.values, start = _allocation_of(inner, dtype)
            self.values_at = start + first
        elif len(self.shapes) == 1:
            self.shapes = set()

    def memory(self) -> list[tuple[int, int]]:
        return [(view.ctypes.data, view.size) for view in (self.values, self.offsets) if view.size]


class Guard(NamedTuple):
    """For a table that is mapped from files.

    Attributes:
        check: raises if one of them has changed.
        verify: raises if these runs do not match their checksums.
    """

    check: Check | None = None
    verify: Callable[[Ragged], None] | None = None


def numeric_column(name: str, column: pa.ChunkedArray, where: str, guard: Guard) -> Source | None:
    """Scalars, lists of numbers or lists of equally shaped arrays. None for any other column."""
    if (field := field_of(name, column.type)).dtype is None:
        return None
    arrays = [storage_of(array) for array in column.chunks if len(array)]
    chunks = [_Chunk(array, field.dtype) for array in arrays or [pa.array([], pa.int8())]]
    shape, *others = {shape for chunk in chunks for shape in chunk.shapes} or {()}
    if others:
        return None
    groups = [list(group) for _, group in groupby(chunks, _Chunk.memory)]
    if len(groups) > 1 and any(map(_is_in_memory, arrays)):
        if isinstance(kind := arrays[0].type, pa.ListType):  # Its offsets could overflow.
            arrays = [array.cast(pa.large_list(kind.value_type)) for array in arrays]
        groups = [[_Chunk(pa.concat_arrays(arrays), field.dtype)]]
    field = field._replace(shape=shape)
    parts = [_Chunks(name, field, group, where, guard) for group in groups]
    return parts[0] if len(parts) == 1 else Join(parts, {name: field})


def _is_in_memory(array: pa.Array) -> bool:
    """Whether a chunk has memory of its own, and is not a view of a mapped file."""
    last = array.buffers()[-1]
    return last is not None and last.size > 0 and (last.is_mutable or last.parent is None)


class _Chunks(Source):
    """Consecutive chunks that lie in the same memory: as a rule, all those of one file."""

    def __init__(
        self, name: str, field: Field, chunks: Sequence[_Chunk], where: str, guard: Guard
    ) -> None:
        self._name, self._field, self._fields = name, field, {name: field}
        self._where, self._guard = where, guard
        self._arrays = [chunk.array for chunk in chunks]
        self._values, self._offsets = chunks[0].values, chunks[0].offsets
        self._edges = offsets_of(np.array([len(array) for array in self._arrays]))
        self._tokens = np.array([chunk.tokens for chunk in chunks])
        self._values_at = np.array([chunk.values_at for chunk in chunks])
        self._offsets_at = np.array([chunk.offsets_at for chunk in chunks]) - self._edges[:-1]

    def __len__(self) -> int:
        return self._edges.item(-1)

    def find_lengths(self) -> Lengths:
        """They are negative where the offsets are corrupt."""
        each = [np.diff(bounds_of(array)).astype(np.int32) for array in self._arrays]
        return {self._name: np.concatenate(each)}

    def _find(self, rows: Ints, span: Span | None) -> Ragged:
        """Where the rows lie, counted in numbers and not in tokens."""
        chunks = self._edges.searchsorted(rows, side="right") - 1
        places, size = self._offsets_at[chunks] + rows, math.prod(self._field.shape)
        if len(self._offsets):
            first = self._offsets[places].astype(np.int64)
            lengths = self._offsets[places + 1] - first
            # The whole file is in view, so a corrupt offset would otherwise read another column.
            if ((first < 0) | (lengths < 0) | (lengths > self._tokens[chunks] - first)).any():
                raise corrupt_file(self._where, "the offsets of a list point outside its values")
        else:
            lengths = np.full(len(rows), _fixed_length(self._arrays[0]))
            first = places * lengths
        starts = self._values_at[chunks] + first * size
        found = Ragged(self._values, starts, lengths * size, None, self._guard.check)
        return found if span is None else found.span(span.starts * size, span.lengths * size)

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        found, (dtype, shape, follows, *_) = self._find(ids, spans[self._name]), self._field
        if self._guard.verify and dtype != np.bool_:
            self._guard.verify(found)
        if dtype == np.bool_:
            bits = ranges(found.starts, found.lengths)
            values: Array = (self._values[bits >> 3] >> (bits & 7) & 1).astype(bool)
        elif follows and not shape:
            return {self._name: found}
        else:  # The map cannot be seen as [tokens, ...], since chunks start at any multiple of 8.
            values = found.flatten()
        if not follows:
            return {self._name: values}
        lengths, whole = (each // max(math.prod(shape), 1) for each in (found.lengths, found.whole))
        edges = offsets_of(lengths)
        return {self._name: Ragged(values.reshape(edges[-1], *shape), edges[:-1], lengths, whole)}

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        if self._field.dtype != np.bool_:
            with suppress(ValueError):  # The read itself will say what is wrong.
                found = self._find(ids, spans[self._name])
                read_ahead(found.values, found.starts, found.lengths)

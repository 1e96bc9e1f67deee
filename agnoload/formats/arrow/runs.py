"""Where the chunks of a numeric Arrow column lie in memory."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, offsets_of
from agnoload.extents import Layout


class OffsetError(ValueError):
    """A row's offsets point outside its chunk."""


@dataclass
class Chunk:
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
    offsets: Any
    offsets_at: int
    values: Any = None
    values_at: int = 0


class Run:
    """Consecutive chunks that lie in the same memory: as a rule, all those of one file."""

    def __init__(self, chunks: list[Chunk], dtype: np.dtype[Any], offset_dtype: str) -> None:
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

    def layout(
        self, chunk: int, fixed_length: int, shape: tuple[int, ...], *, is_sequence: bool
    ) -> Layout:
        """The arrays of one chunk, whose tokens have this shape."""
        rows = int(self.starts[chunk + 1] - self.starts[chunk])
        tokens, at = int(self._tokens[chunk]), self._offsets_at[chunk] + self.starts[chunk]
        values = self.values[self._values_at[chunk] :][: tokens * math.prod(shape)]
        values = values.reshape(tokens, *shape)
        if self._offsets is not None:
            return Layout(values, self._offsets[at : at + rows + 1])
        return Layout(values[at * fixed_length :][: rows * fixed_length], is_sequence=is_sequence)


def _view(buffer: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    data = b"" if buffer is None else buffer
    view = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    view.flags.writeable = False
    return view

"""Lays the entries of a step out in padded arrays, a whole batch in a few NumPy calls.

A *slot* is one place in a [rows, length] array. It holds a token or padding.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.converting import converted, narrowed
from agnoload.batching.schema import Feature
from agnoload.core.ragged import Column, Ints, Ragged, is_vector, offsets_of, ranges, windows
from agnoload.planning.step import Step

# Rows up to this long are copied from tables, since NumPy spends longer on a row than on its slots.
_NARROW = 128
# From this mean length on, copying entry by entry is faster than with an index for each token.
_LONG = 48


class Slots:
    """Where the entries of a step go, with one example a row."""

    def __init__(self, step: Step) -> None:
        self.step, self._num_rows = step, step.num_rows
        self._place: tuple[Ints, ...] = (step.rows,)
        self._per_row: tuple[int, ...] = ()
        self._ones: dict[str, NDArray[np.int32]] = {}

    def fill(self, name: str, feature: Feature, column: Column | None) -> NDArray[Any]:
        """One feature's array, from a column with one element an entry. None gives padding."""
        step, planned = self.step, feature.follows
        if planned is None:
            if isinstance(column, np.ndarray):
                return self.per_example(converted(column, name, feature, step), feature)
            return self.per_example(None, feature)
        if not isinstance(column, Ragged):
            return self._padding(feature, planned)
        if not self._needs_no_check(column.values, feature):
            column = self._checked(name, column, feature, planned)
        out = self._copy_vector(column, feature, planned) if is_vector(column.values) else None
        return self._copy_entries(column, feature, planned) if out is None else out

    def _needs_no_check(self, values: NDArray[Any], feature: Feature) -> bool:
        return values.shape[1:] == feature.trailing and _can_cast(values.dtype, feature.dtype)

    def _checked(self, name: str, column: Ragged, feature: Feature, planned: str) -> Ragged:
        """The column in the feature's dtype. It is an error if that changes an integer."""
        values = column.values
        at_once = values.shape[1:] == feature.trailing and self._is_small(values, planned)
        if at_once and (narrow := narrowed(column, feature.dtype)) is not None:
            return narrow
        tokens = converted(column.flatten(), name, feature, self.step, column.lengths)
        return Ragged(tokens, offsets_of(column.lengths)[:-1], column.lengths)

    def _padding(self, feature: Feature, planned: str) -> NDArray[Any]:
        return _filled((*self.step.shape[planned], *feature.trailing), feature)

    def _ones_of(self, planned: str) -> NDArray[np.int32]:
        """[rows, length], with 1 in the slots that hold tokens and 0 in the padding."""
        if planned not in self._ones:
            width, used = self.step.shape[planned][1], self._by_row(self.step.lengths[planned])
            if width <= _NARROW:
                self._ones[planned] = _narrow_rows(width)[0].take(used, axis=0)
            else:
                edge = np.array([1, 0], np.int32).repeat(width)
                self._ones[planned] = _windows(edge, width, width - used)
        return self._ones[planned]

    def _by_row(self, values: Ints) -> Ints:
        """Each row's entry's value, and 0 for filler."""
        if len(values) == self._num_rows:
            return values
        by_row = np.zeros(self._num_rows, np.int64)
        by_row[self.step.rows] = values
        return by_row

    def segments_and_positions(self, planned: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        ones = self._ones_of(planned)
        width = ones.shape[1]
        if width > _NARROW:
            return ones, _positions(ones)
        return ones, _narrow_rows(width)[1].take(self._by_row(self.step.lengths[planned]), axis=0)

    def _copy_vector(self, column: Ragged, feature: Feature, planned: str) -> NDArray[Any] | None:
        """The fast way for a contiguous vector of numbers, or None where it does not apply.

        Every row is copied whole, with whatever follows its entry, and the padding is then blanked.
        """
        values, starts, width = column.values, column.starts, self.step.shape[planned][1]
        if feature.dtype.kind != "i" or not len(values):
            return None
        if starts.item(starts.argmax()) > len(values) - width:
            if not self._is_small(values, planned):
                return None
            values = np.concatenate([values, np.zeros(width, values.dtype)])
            starts = starts.clip(0, len(values) - width)  # An empty entry may start anywhere.
        out = _windows(values, width, self._by_row(starts)).astype(feature.dtype, copy=False)
        if feature.pad:
            return np.where(self._ones_of(planned), out, feature.pad)
        out *= self._ones_of(planned)
        return out

    def _copy_entries(self, column: Ragged, feature: Feature, planned: str) -> NDArray[Any]:
        """This works for any values. Long entries are copied as slices, and short ones by index."""
        out, firsts = self._padding(feature, planned), self._first_slots(planned)
        slots = out.reshape(out.shape[0] * out.shape[1], *feature.trailing)
        if not (total := column.lengths.sum()):
            return out
        if total < _LONG * len(firsts):
            slots[ranges(firsts, column.lengths)] = column.flatten()
            return out
        values = np.asarray(column.values)
        spans = firsts.tolist(), column.starts.tolist(), column.lengths.tolist()
        for first, start, length in zip(*spans, strict=True):
            slots[first : first + length] = values[start : start + length]
        return out

    def _is_small(self, values: NDArray[Any], planned: str) -> bool:
        """Whether these values were gathered for this batch, and are not a whole file."""
        rows, width = self.step.shape[planned]
        return len(values) <= 2 * rows * width

    def _first_slots(self, planned: str) -> Ints:
        """Each entry's first slot, counted through all rows."""
        return self.step.rows * self.step.shape[planned][1]

    def per_example(self, values: NDArray[Any] | None, feature: Feature) -> NDArray[Any]:
        if values is not None and not self._per_row and len(values) == self._num_rows:
            return values.astype(feature.dtype, order="C", subok=False)
        out = _filled((self._num_rows, *self._per_row, *feature.trailing), feature)
        if values is not None:
            out[self._place] = values
        return out


_can_cast = cache(np.can_cast)  # NumPy takes longer to answer than to copy a row.


def _filled(shape: tuple[int, ...], feature: Feature) -> NDArray[Any]:
    """`np.full`, in half the time for a small array."""
    out = np.empty(shape, feature.dtype)
    out.fill(feature.pad)
    return out


@lru_cache(maxsize=_NARROW)
def _narrow_rows(width: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Row n of these holds the ones, and the positions, of a row with n tokens."""
    ones = np.tri(width + 1, width, -1, np.int32)
    return ones, _positions(ones)


def _positions(ones: NDArray[np.int32]) -> NDArray[np.int32]:
    positions: NDArray[np.int32] = np.multiply(ones, np.arange(ones.shape[1], dtype=np.int32))
    return positions


def _windows(values: NDArray[Any], width: int, starts: Ints) -> NDArray[Any]:
    """[starts, width], with `values[start : start + width]` for each start."""
    return windows(values, width)[starts].view(values.dtype).reshape(len(starts), width)


def without_padding(
    segments: NDArray[np.int32], positions: NDArray[np.int32], is_real: NDArray[np.bool_]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Make padding of the slots that a source had padded itself. Positions count real tokens.

    >>> without_padding(np.array([[1, 1, 1]]), np.array([[0, 1, 2]]), np.array([[0, 1, 1]]) > 0)
    (array([[0, 1, 1]]), array([[0, 0, 1]], dtype=int32))
    """
    real_before = is_real.cumsum(axis=1, dtype=np.int32) - is_real
    first_slots = np.arange(positions.shape[1]) - positions
    positions = real_before - np.take_along_axis(real_before, first_slots, axis=1)
    return segments * is_real, positions * is_real

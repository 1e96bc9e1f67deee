"""Lays the entries of a step out in padded arrays, a whole batch in a few NumPy calls.

A *slot* is one place in a [rows, length] array. It holds a token or padding.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.converting import converted, narrowed
from agnoload.batching.schema import Feature
from agnoload.copying import copy_runs, windows
from agnoload.planning.step import Step
from agnoload.ragged import Column, Ints, Ragged

# Rows up to this long are copied from tables, since NumPy spends longer on a row than on its slots.
_NARROW = 128
# From this mean length on, copying entry by entry is faster than with an index for each token.
_LONG = 48
# With more entries than this, a slice for each takes longer than copying all of them in blocks.
_MANY = 100


class Slots:
    """Where the entries of a step go, with one example a row."""

    def __init__(self, step: Step) -> None:
        self.step, self._num_rows = step, step.num_rows
        self._place: tuple[Ints, ...] = (step.rows,)
        self._per_row: tuple[int, ...] = ()
        self._ones: dict[str, NDArray[np.int32]] = {}
        self._lengths: dict[str, Ints] = {}

    def fill(self, name: str, feature: Feature, column: Column | None) -> NDArray[Any]:
        """One feature's array, from a column with one element an entry. None gives padding."""
        step, planned = self.step, feature.follows
        if planned is None:
            if isinstance(column, np.ndarray):
                return self.per_example(converted(column, name, feature, step), feature)
            return self.per_example(None, feature)
        if not isinstance(column, Ragged):
            return self._padding(feature, planned)
        out = self._copy_unchanged(column, feature, planned)
        if out is None:
            out = self._padding(feature, planned)
            tokens = converted(column.flatten(), name, feature, step, column.lengths)
            if len(tokens):
                out[self.ones(planned) > 0] = tokens
        return out

    def _padding(self, feature: Feature, planned: str) -> NDArray[Any]:
        shape = (*self.step.shape[planned], *feature.trailing)
        return np.full(shape, feature.pad, feature.dtype)

    def ones(self, planned: str) -> NDArray[np.int32]:
        """[rows, length], with 1 in the slots that hold tokens and 0 in the padding."""
        if planned not in self._ones:
            width, used = self.step.shape[planned][1], self._used(planned)
            if width <= _NARROW:
                self._ones[planned] = _narrow_rows(width)[0].take(used, axis=0)
            else:
                edge = np.zeros(2 * width, np.int32)
                edge[:width] = 1
                self._ones[planned] = _windows(edge, width, width - used)
        return self._ones[planned]

    def _used(self, planned: str) -> Ints:
        if planned not in self._lengths:
            self._lengths[planned] = self._by_row(self.step.lengths[planned])
        return self._lengths[planned]

    def _by_row(self, values: Ints) -> Ints:
        """Each row's entry's value, and 0 for filler."""
        if len(values) == self._num_rows:
            return values
        by_row = np.zeros(self._num_rows, np.int64)
        by_row[self.step.rows] = values
        return by_row

    def segments_and_positions(self, planned: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        ones = self.ones(planned)
        width = ones.shape[1]
        if width <= _NARROW:
            return ones, _narrow_rows(width)[1].take(self._used(planned), axis=0)
        return ones, _positions(ones)

    def _copy_with_overrun(
        self, values: NDArray[Any], starts: Ints, planned: str
    ) -> NDArray[Any] | None:
        """Copy each entry's tokens to its slots, and let the padding hold whatever follows them.

        Returns None if that would read past the end of `values`, and they are too many to pad.
        """
        width = self.step.shape[planned][1]
        if np.count_nonzero(starts > len(values) - width):
            if not self._is_small(values, planned):
                return None
            values = np.concatenate([values, np.zeros(width, values.dtype)])
            starts = starts.clip(0, len(values) - width)  # An empty entry may start anywhere.
        return _windows(values, width, self._by_row(starts))

    def _is_small(self, values: NDArray[Any], planned: str) -> bool:
        """Whether these values were gathered for this batch, and are not a whole file."""
        rows, width = self.step.shape[planned]
        return len(values) <= 2 * rows * width

    def _first_slots(self, planned: str) -> Ints:
        """Each entry's first slot, counted through all rows."""
        return self.step.rows * self.step.shape[planned][1]

    def _joined_neighbours(self, column: Ragged, planned: str) -> tuple[Ints, Ragged]:
        """Join entries that are neighbours in the values and in the slots, as those of a chunk are.

        Returns the first slot of each run, and the runs.
        """
        firsts, starts, lengths = self._first_slots(planned), column.starts, column.lengths
        ends, is_new = firsts + lengths, np.ones(len(starts) + 1, bool)
        is_new[1:-1] = (starts[1:] != (starts + lengths)[:-1]) | (firsts[1:] != ends[:-1])
        at = np.flatnonzero(is_new)
        firsts = firsts[at[:-1]]
        return firsts, Ragged(column.values, starts[at[:-1]], ends[at[1:] - 1] - firsts)

    def _copy_runs(
        self, firsts: Ints, runs: Ragged, feature: Feature, planned: str
    ) -> NDArray[Any]:
        shape, values = self.step.shape[planned], np.asarray(runs.values)
        is_full = runs.lengths.sum() == shape[0] * shape[1]
        if len(firsts) > _MANY and _is_plain(values, feature) and (is_full or not feature.pad):
            slots = np.zeros(shape[0] * shape[1], values.dtype)
            copy_runs(slots, firsts, values, runs.starts, runs.lengths)
            return slots.astype(feature.dtype, copy=False).reshape(shape)
        size = (*shape, *feature.trailing)
        out = np.empty(size, feature.dtype) if is_full else self._padding(feature, planned)
        slots = out.reshape(-1, *feature.trailing)
        spans = firsts.tolist(), runs.starts.tolist(), runs.lengths.tolist()
        for first, start, length in zip(*spans, strict=True):
            slots[first : first + length] = values[start : start + length]
        return out

    def _copy_unchanged(
        self, column: Ragged, feature: Feature, planned: str
    ) -> NDArray[Any] | None:
        """The fast ways, for values that need no check. Returns None if neither of them applies.

        Long entries are copied as runs. Short ones, if they are plain integers, fill every slot
        at once, and then the padding is blanked.
        """
        if not np.can_cast(column.values.dtype, feature.dtype):
            is_small = self._is_small(column.values, planned)
            if not is_small or (narrow := narrowed(column, feature.dtype)) is None:
                return None
            column = narrow
        values = column.values
        if values.shape[1:] != feature.trailing or not len(values):
            return None
        is_plain = _is_plain(values, feature)
        # With one entry a row, plain integers are copied a row at a time anyway.
        if self._per_row or not is_plain:
            firsts, runs = self._joined_neighbours(column, planned)
            if runs.lengths.sum() >= _LONG * len(firsts):
                return self._copy_runs(firsts, runs, feature, planned)
        copied = self._copy_with_overrun(values, column.starts, planned) if is_plain else None
        if copied is None:
            return None
        out = copied.astype(feature.dtype, copy=False)
        if feature.pad:
            return np.where(self.ones(planned), out, feature.pad)
        out *= self.ones(planned)
        return out

    def per_example(self, values: NDArray[Any] | None, feature: Feature) -> NDArray[Any]:
        out = np.full(
            (self._num_rows, *self._per_row, *feature.trailing), feature.pad, feature.dtype
        )
        if values is not None:
            out[self._place] = values
        return out


def _is_plain(values: NDArray[Any], feature: Feature) -> bool:
    return values.ndim == 1 and feature.dtype.kind == "i" and values.flags.c_contiguous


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

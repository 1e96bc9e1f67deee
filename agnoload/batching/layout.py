"""Where the entries of some steps go in their rows. Indices are worked out for all steps at once.

A *slot* is one place in a [rows, length] array. It holds a token or padding.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.schema import Feature
from agnoload.core.ragged import (
    Array,
    DType,
    Ints,
    Ragged,
    Runs,
    Sequences,
    offsets_of,
    ranges,
    windows,
)
from agnoload.planning.step import Step

Int32s = NDArray[np.int32]
# Rows up to this long are copied from tables, since NumPy spends longer on a row than on its slots.
_NARROW = 128


class Places:
    """The rows and entries of some steps, counted through all of them.

    Attributes:
        rows: each entry's row.
        segments: for packed rows, each entry's place in its row.
        row_edges, edges: these divide the rows, and the entries, into steps.
    """

    def __init__(self, steps: Sequence[Step], entries: Step, is_packed: bool) -> None:
        self.steps, self.rows, self.is_packed = steps, entries.rows, is_packed
        self.row_edges = offsets_of(np.array([step.num_rows for step in steps]))
        self.edges = offsets_of(np.array([len(step.rows) for step in steps]))
        self._edges = self.edges.tolist()
        if is_packed:
            self.by_row = self.rows.searchsorted(np.arange(self.row_edges[-1] + 1))
            self.segments = np.arange(len(self.rows)) - self.by_row.take(self.rows)

    def entries(self, k: int) -> slice:
        return slice(self._edges[k], self._edges[k + 1])

    def per_example(
        self, k: int, width: int | None, values: Array | None, feature: Feature
    ) -> Array:
        """[rows, ...] or [rows, width, ...], from a value for each entry of step k."""
        step = self.steps[k]
        rows = step.num_rows
        if values is not None and width is None and len(values) == rows:
            return values.astype(feature.dtype, order="C")
        out = filled((rows, *([width] if width else []), *feature.trailing), feature)
        if values is not None:
            out[(step.rows, self.segments[self.entries(k)]) if width else step.rows] = values
        return out


class Slots:
    """The slots of one planned feature, whose entries have these lengths."""

    def __init__(self, places: Places, name: str, lengths: Ints) -> None:
        self.places, self.lengths = places, lengths
        self.shapes = [step.shape[name] for step in places.steps]
        self._rows = places.row_edges.tolist()
        before = offsets_of(lengths)
        self._tokens = np.diff(before.take(places.edges)).tolist()
        if not places.is_packed:
            self.used = self._by_row(lengths)
            return
        # Each entry is a run of slots, and each row ends with a run of padding.
        self.used = np.diff(before.take(places.by_row))
        widths = np.array([width for _, width in self.shapes]).repeat(np.diff(places.row_edges))
        self.gaps = widths - self.used
        runs = np.arange(len(lengths)) + places.rows
        gap_runs = places.by_row[1:] + np.arange(len(widths))
        self._sizes = np.empty(len(lengths) + len(widths), np.int64)
        self._sizes[runs], self._sizes[gap_runs] = lengths, self.gaps
        self._segments = np.zeros(len(self._sizes), np.int32)
        self._segments[runs] = places.segments + 1
        run_edges, firsts = places.edges + places.row_edges, offsets_of(self._sizes)
        firsts = firsts[:-1] - firsts.take(run_edges[:-1]).repeat(np.diff(run_edges))
        self._firsts, self._gap_firsts = firsts.astype(np.int32), firsts.take(gap_runs)
        self._runs = run_edges.tolist()

    def _by_row(self, values: Ints) -> Ints:
        """Each row's one entry's value, and 0 for filler."""
        if len(values) == self._rows[-1]:
            return values
        by_row = np.zeros(self._rows[-1], np.int64)
        by_row[self.places.rows] = values
        return by_row

    def segments_and_positions(self, k: int) -> tuple[Int32s, Int32s]:
        (rows, width), own = self.shapes[k], slice(self._rows[k], self._rows[k + 1])
        if not self.places.is_packed and width <= _NARROW:
            ones, positions = _narrow_rows(width)
            return ones.take(self.used[own], axis=0), positions.take(self.used[own], axis=0)
        if not self.places.is_packed:
            ones = _rows_at(np.array([1, 0], np.int32).repeat(width), width, width - self.used[own])
            return ones, ones * _counting(width)
        runs = slice(self._runs[k], self._runs[k + 1])
        segments = self._segments[runs].repeat(self._sizes[runs])
        # A slot's position is its own number, less that of the first slot of its run.
        positions = self._firsts[runs].repeat(self._sizes[runs])
        np.subtract(_counting(rows * width), positions, out=positions)
        if self._tokens[k] < rows * width:
            positions[ranges(self._gap_firsts[own], self.gaps[own])] = 0
        return segments.reshape(rows, width), positions.reshape(rows, width)

    def filler(
        self, name: str, feature: Feature, column: Sequences
    ) -> Callable[[int, Int32s], Array]:
        """A function that gives a feature's array in step k, given its segment ids."""
        edges = self.places.edges
        runs: list[Runs] = []

        def convert(k: int, values: Array, lengths: Ints) -> Array:
            return converted(values, name, feature, self.places.steps[k].indices, lengths)

        def copy(k: int, segments: Int32s) -> Array:
            runs[:] = runs or [Runs(column, edges)]
            tokens, shape = runs[0].copy(k), (*self.shapes[k], *feature.trailing)
            if not len(tokens):
                return filled(shape, feature)
            if not _can_cast(tokens.dtype, feature.dtype):
                tokens = convert(k, tokens, self.lengths[self.places.entries(k)])
            if len(tokens) == segments.size:
                return tokens.astype(feature.dtype, copy=False).reshape(shape)
            out = filled(shape, feature)
            out[segments > 0] = tokens
            return out

        is_one_array = isinstance(column, Ragged) and not self.places.is_packed
        if not (is_one_array and isinstance(column, Ragged) and _is_ids(column.values, feature)):
            return copy
        values, starts, check = column.values, self._by_row(column.starts), column.check

        def gather(k: int, segments: Int32s) -> Array:
            """Every row is copied whole, with whatever follows its entry, which is then blanked."""
            width, own = self.shapes[k][1], starts[self._rows[k] : self._rows[k + 1]]
            array = values
            if own.item(own.argmax()) > len(values) - width:
                if len(values) > 2 * segments.size:
                    return copy(k, segments)
                array = np.concatenate([values, np.zeros(width, values.dtype)])
            if check:
                check()
            out = _rows_at(array, width, own)
            if _can_cast(out.dtype, feature.dtype):
                out = out.astype(feature.dtype, copy=False)
                out *= segments
            else:
                out *= segments > 0
                entries = self.places.steps[k].rows
                slots = np.diff(entries, append=len(out), prepend=0)[1:] * width
                slots[:1] += entries[:1] * width
                out = convert(k, out.ravel(), slots).reshape(out.shape)
            return np.where(segments, out, feature.pad) if feature.pad else out

        return gather


def converted(values: Array, name: str, feature: Feature, ids: Ints, sizes: Ints | None) -> Array:
    """`values` in the feature's dtype, if that changes no integer. Each of `ids` has `sizes`."""
    with np.errstate(invalid="ignore"):
        result = values.astype(feature.dtype, copy=False)
    if feature.dtype.kind in "biu" and not _can_cast(values.dtype, feature.dtype):
        changed = result != values
        if changed.any():
            at = tuple(np.argwhere(changed)[0])
            entry = at[0] if sizes is None else offsets_of(sizes).searchsorted(at[0], "right") - 1
            raise ValueError(
                f"Example {ids[entry]} has the value {values[at]} in {name!r}, which does not "
                f"fit {feature.dtype}. Pass dtypes={{{name!r}: np.{values.dtype}}}."
            )
    return result


def _is_ids(values: Array, feature: Feature) -> bool:
    is_plain = values.ndim == 1 and values.flags.c_contiguous and values.dtype.kind in "biu"
    return is_plain and not feature.trailing and feature.dtype.kind == "i"


@cache
def _can_cast(stored: DType, wanted: DType) -> bool:
    return bool(np.can_cast(stored, wanted))  # NumPy takes longer to answer than to copy a row.


def filled(shape: tuple[int, ...], feature: Feature) -> Array:
    """`np.full`, in half the time for a small array."""
    out = np.empty(shape, feature.dtype)
    out.fill(feature.pad)
    return out


def _rows_at(values: Array, width: int, starts: Ints) -> Array:
    """[starts, width], with `values[start : start + width]` for each start."""
    rows: Array = windows(values, width)[starts].view(values.dtype)
    return rows.reshape(len(starts), width)


@lru_cache(maxsize=_NARROW)
def _narrow_rows(width: int) -> tuple[Int32s, Int32s]:
    """Row n of these holds the ones, and the positions, of a row with n tokens."""
    ones = np.tri(width + 1, width, -1, np.int32)
    return ones, ones * np.arange(width, dtype=np.int32)


@lru_cache(maxsize=32)
def _counting(size: int) -> Int32s:
    return np.arange(size, dtype=np.int32)

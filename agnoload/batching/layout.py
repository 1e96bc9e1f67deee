"""Where the entries of some steps go in their rows. Indices are worked out for all steps at once.

A *slot* is one place in a [rows, length] array. It holds a token or padding.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.schema import Feature
from agnoload.core.ragged import (
    Array,
    DType,
    Ints,
    Ragged,
    Runs,
    Scattered,
    Sequences,
    offsets_of,
    ranges,
    rows_at,
)
from agnoload.planning.step import Step

Int32s = NDArray[np.int32]
# Rows up to this long are copied from tables, since NumPy spends longer on a row than on its slots.
_NARROW = 128


class Places:
    """The rows and entries of some steps, counted through all of them.

    Attributes:
        widths: for each step, the width of its per-example arrays, or None if rows are not packed.
        rows: each entry's row.
        segments: for packed rows, each entry's place in its row.
        row_edges, edges: these divide the rows, and the entries, into steps.
    """

    def __init__(self, steps: Sequence[Step], rows: Ints, widths: Sequence[int | None]) -> None:
        self.steps, self.rows, self.widths, self.is_packed = steps, rows, widths, bool(widths[0])
        self.row_edges = offsets_of(np.array([step.num_rows for step in steps]))
        self.edges = offsets_of(np.array([len(step.rows) for step in steps]))
        self.entries_of = [slice(*ends) for ends in pairwise(self.edges.tolist())]
        self.rows_of = [slice(*ends) for ends in pairwise(self.row_edges.tolist())]
        if self.is_packed:
            self.by_row = rows.searchsorted(np.arange(self.row_edges[-1] + 1))
            self.segments = np.arange(len(rows)) - self.by_row.take(rows)

    def spread(self, values: Array | None, feature: Feature, k: int | None = None) -> Array:
        """[rows, ...] or [rows, width, ...], from a value for each entry: of step k, or of all."""
        at = slice(None) if k is None else self.entries_of[k]
        count = self.rows_of[-1].stop if k is None else self.steps[k].num_rows
        rows = self.rows if k is None else self.steps[k].rows
        width = max(w or 0 for w in self.widths) if k is None else self.widths[k]
        if values is not None and not width and len(values) == count:
            return values.astype(feature.dtype, order="C")
        out = filled((count, *([width] if width else []), *feature.trailing), feature)
        if values is not None:
            out[(rows, self.segments[at]) if width else rows] = values
        return out

    def part(self, spread: Array, k: int) -> Array:
        """Step k of what `spread` gave for all steps."""
        rows = self.rows_of[k]
        return (spread[rows, : self.widths[k]] if self.is_packed else spread[rows]).copy()


class Layout(NamedTuple):
    """The slots of one step. `padding` lists those of packed rows that hold no token."""

    segments: Int32s
    positions: Int32s
    padding: Ints | None = None


class Slots:
    """The slots of one planned feature, whose entries have these lengths.

    Attributes:
        used, gaps: the tokens, and for packed rows the padding, of each row.
    """

    def __init__(self, places: Places, name: str, lengths: Ints) -> None:
        self.places, self.lengths = places, lengths
        self.shapes = [step.shape[name] for step in places.steps]
        before = offsets_of(lengths)
        self.tokens = np.diff(before.take(places.edges)).tolist()
        if not places.is_packed:
            self.used = self.by_row(lengths)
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
        self._gap_firsts = firsts.take(gap_runs)
        self._firsts = np.zeros(len(self._sizes), np.int32)  # Within its row.
        self._firsts[runs] = before[:-1] - before.take(places.by_row).take(places.rows)
        self._runs_of = [slice(*ends) for ends in pairwise(run_edges.tolist())]

    def by_row(self, values: Ints) -> Ints:
        """Each row's one entry's value, and 0 for filler."""
        count = self.places.rows_of[-1].stop
        if len(values) == count:
            return values
        by_row = np.zeros(count, np.int64)
        by_row[self.places.rows] = values
        return by_row

    def layout(self, k: int) -> Layout:
        (rows, width), own = self.shapes[k], self.places.rows_of[k]
        if not self.places.is_packed and width <= _NARROW:
            ones, positions = _narrow_rows(width)
            return Layout(ones.take(self.used[own], axis=0), positions.take(self.used[own], axis=0))
        if not self.places.is_packed:
            ones = rows_at(np.array([1, 0], np.int32).repeat(width), width, width - self.used[own])
            return Layout(ones, ones * _counting(width))
        runs, padding = self._runs_of[k], None
        sizes = self._sizes[runs]
        # A slot's position is its column, less that of the first slot of its run.
        positions = self._firsts[runs].repeat(sizes).reshape(rows, width)
        np.subtract(_counting(width), positions, out=positions)
        if self.tokens[k] < rows * width:
            padding = ranges(self._gap_firsts[own], self.gaps[own])
            positions.ravel()[padding] = 0
        segments = self._segments[runs].repeat(sizes)
        return Layout(segments.reshape(rows, width), positions, padding)


class Filler:
    """Copies one feature into the slots of each step.

    The tokens of a step are first put end to end, unless each row is a run of one array already.
    Rows of ids are then copied whole, with whatever follows them, which is blanked.
    """

    def __init__(self, slots: Slots, name: str, feature: Feature, column: Sequences) -> None:
        if isinstance(column, Scattered) and not slots.places.is_packed:
            column = column.compact()
        self._slots, self._name, self._feature, self._column = slots, name, feature, column
        self._runs: Runs | None = None
        self._in_place: Ragged | None = None
        self._is_ids = feature.dtype.kind == "i" and not feature.trailing
        fits = self._is_ids and _can_cast(column.dtype, feature.dtype)
        if isinstance(column, Ragged) and fits and not slots.places.is_packed:
            values, starts = np.ascontiguousarray(column.values), slots.by_row(column.starts)
            self._in_place = Ragged(values, starts, slots.used, None, column.check)

    def _tokens(self, k: int) -> Array:
        """The tokens of a step, end to end, in a type that the feature's can hold."""
        places, feature = self._slots.places, self._feature
        if self._runs is None:
            self._runs = Runs(self._column, places.edges)
        tokens = self._runs.copy(k)
        if _can_cast(tokens.dtype, feature.dtype):
            return tokens
        lengths, ids = self._slots.lengths[places.entries_of[k]], places.steps[k].indices
        return converted(tokens, self._name, feature, lambda at: ids.repeat(lengths).item(at))

    def fill(self, k: int, layout: Layout) -> Array:
        slots, feature, segments = self._slots, self._feature, layout.segments
        shape, width = segments.shape + feature.trailing, segments.shape[1]
        rows, known = slots.places.rows_of[k], self._in_place
        if not slots.tokens[k]:
            return filled(shape, feature)
        if known and (starts := known.starts[rows]).item(starts.argmax()) + width <= len(
            known.values
        ):
            values = known.values
            if known.check:
                known.check()
        elif slots.tokens[k] == segments.size:
            return self._tokens(k).astype(feature.dtype, copy=False).reshape(shape)
        elif self._is_ids:
            values, starts = self._tokens(k), offsets_of(slots.used[rows])[:-1]
            values = np.concatenate([values, np.zeros(width, values.dtype)])
        else:
            out = filled(shape, feature)
            out[segments > 0] = self._tokens(k)
            return out
        out = rows_at(values, width, starts).astype(feature.dtype, copy=False)
        if layout.padding is not None:
            out.ravel()[layout.padding] = feature.pad
        elif feature.pad:
            out = np.where(segments, out, feature.pad)
        else:
            out *= segments
        return out


def converted(values: Array, name: str, feature: Feature, example: Callable[[int], int]) -> Array:
    """`values` in the feature's dtype, if that changes no integer. `example` says whose each is."""
    if _can_cast(values.dtype, feature.dtype):
        return values.astype(feature.dtype, copy=False)
    with np.errstate(invalid="ignore"):
        result = values.astype(feature.dtype)
    if feature.dtype.kind in "biu" and (changed := result != values).any():
        at = tuple(np.argwhere(changed)[0])
        raise ValueError(
            f"Example {example(at[0])} has the value {values[at]} in {name!r}, which does not "
            f"fit {feature.dtype}. Pass dtypes={{{name!r}: np.{values.dtype}}}."
        )
    return result


@cache
def _can_cast(stored: DType, wanted: DType) -> bool:
    return bool(np.can_cast(stored, wanted))  # NumPy takes longer to answer than to copy a row.


def filled(shape: tuple[int, ...], feature: Feature) -> Array:
    """`np.full`, in half the time for a small array."""
    out = np.empty(shape, feature.dtype)
    out.fill(feature.pad)
    return out


@lru_cache(maxsize=_NARROW)
def _narrow_rows(width: int) -> tuple[Int32s, Int32s]:
    """Row n of these holds the ones, and the positions, of a row with n tokens."""
    ones = np.tri(width + 1, width, -1, np.int32)
    return ones, np.multiply(ones, _counting(width))


@lru_cache(maxsize=32)
def _counting(size: int) -> Int32s:
    return np.arange(size, dtype=np.int32)

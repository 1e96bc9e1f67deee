"""Columns of examples to padded arrays, a whole batch in a few NumPy calls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.reading import shape_mismatch
from agnoload.batching.schema import Feature
from agnoload.planning.step import Step
from agnoload.ragged import Ints, Ragged, offsets_of, ranges


class Slots:
    """Where the entries of a step go. `max_segments` is None for one example a row."""

    def __init__(self, step: Step, max_segments: int | None) -> None:
        self.step, self.max_segments = step, max_segments
        self.place: tuple[Ints, ...] = (step.rows,)
        if max_segments is not None:
            per_row = np.bincount(step.rows, minlength=step.num_rows)
            self.place = (step.rows, ranges(np.zeros_like(per_row), per_row))
        self._real: dict[str, NDArray[np.bool_]] = {}

    def real(self, planned: str) -> NDArray[np.bool_]:
        """[rows, length]: the slots that hold tokens, which in row order are the entries'."""
        if planned not in self._real:
            rows, width = self.step.shape[planned]
            used = np.zeros(rows, np.int64)
            np.add.at(used, self.step.rows, self.step.lengths[planned])
            self._real[planned] = _windows(np.arange(2 * width) < width, width, width - used)
        return self._real[planned]

    def copy_rows(self, column: Ragged, feature: Feature, planned: str) -> NDArray[Any] | None:
        """The short way for plain tokens, one example a row: copy a full row's worth from each
        example's start, and blank what lies past its end. None where that does not apply.
        """
        values, (rows, width) = column.values, self.step.shape[planned]
        plain = values.ndim == 1 and not feature.trailing and values.flags.c_contiguous
        exact = feature.dtype.kind in "iu" and np.can_cast(values.dtype, feature.dtype)
        if self.max_segments is not None or not (plain and exact):
            return None
        starts = np.zeros(rows, np.int64)
        starts[self.step.rows] = column.starts + self.step.starts[planned]
        if starts.max() + width > len(values):
            return None
        copied = _windows(values, width, starts)
        copied *= self.real(planned)
        out = copied.astype(feature.dtype, copy=False)
        return np.where(self.real(planned), out, feature.pad) if feature.pad else out

    def segments_and_positions(self, planned: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        real, lengths = self.real(planned), self.step.lengths[planned]
        if self.max_segments is None:
            segments = real.astype(np.int32)
            positions = np.arange(real.shape[1], dtype=np.int32)[None].repeat(len(real), axis=0)
            positions *= segments
            return segments, positions
        segments, positions = np.zeros(real.shape, np.int32), np.zeros(real.shape, np.int32)
        segments[real] = np.repeat((self.place[1] + 1).astype(np.int32), lengths)
        within = np.repeat(-offsets_of(lengths)[:-1].astype(np.int32), lengths)
        within += np.arange(len(within), dtype=np.int32)
        positions[real] = within
        return segments, positions

    def per_example(self, values: NDArray[Any] | None, feature: Feature) -> NDArray[Any]:
        segments = () if self.max_segments is None else (self.max_segments,)
        out = np.full(
            (self.step.num_rows, *segments, *feature.trailing), feature.pad, feature.dtype
        )
        if values is not None:
            out[self.place] = values
        return out

    def per_token(
        self, values: NDArray[Any] | None, feature: Feature, planned: str
    ) -> NDArray[Any]:
        out = np.full((*self.step.shape[planned], *feature.trailing), feature.pad, feature.dtype)
        if values is not None and len(values):
            out[self.real(planned)] = values
        return out


def _windows(values: NDArray[Any], width: int, starts: Ints) -> NDArray[Any]:
    """`values[start : start + width]` for each start. As one opaque item, a row is one memcpy."""
    size = values.itemsize
    rows = np.ndarray(len(values) - width + 1, f"V{width * size}", values, 0, (size,))
    return rows[starts].view(values.dtype).reshape(len(starts), width)


def check_lengths(column: Ragged, name: str, planned: str, step: Step) -> None:
    expected = step.source_lengths[planned]
    if (column.lengths != expected).any():
        odd = (column.lengths != expected).argmax()
        advice = (
            "Plan from the lengths of this very source, in its order, after any transform."
            if name == planned
            else f"It follows {planned!r}; if it is not meant to, say so in aligned={{...}}."
        )
        raise ValueError(
            f"Example {step.indices[odd]} has length {column.lengths[odd]} in {name!r}, "
            f"but the plan has {expected[odd]}. {advice}"
        )


def take_tokens(column: Ragged, planned: str, step: Step, keep_last: bool) -> NDArray[Any]:
    """The tokens that the step's entries take from their examples, end to end."""
    expected, lengths = step.source_lengths[planned], step.lengths[planned]
    places = ranges(column.starts + step.starts[planned], lengths)
    if keep_last:
        cut = np.flatnonzero(lengths < expected)
        places[offsets_of(lengths)[cut + 1] - 1] = (column.starts + expected - 1)[cut]
    return column.values.take(places, axis=0)


def converted(
    values: NDArray[Any], name: str, feature: Feature, step: Step, lengths: Ints | None = None
) -> NDArray[Any]:
    """`values` in the feature's dtype, if that changes no integer. `lengths` is for sequences."""

    def example(row: int) -> int:
        entry = row if lengths is None else offsets_of(lengths).searchsorted(row, "right") - 1
        return int(step.indices[entry])

    if len(values) and values.shape[1:] != feature.trailing:
        shapes = values.shape[1:], feature.trailing
        raise ValueError(shape_mismatch(name, example(0), *shapes, lengths is not None))
    with np.errstate(invalid="ignore"):
        result = values.astype(feature.dtype, copy=False)
    if feature.dtype.kind in "biu" and not np.can_cast(values.dtype, feature.dtype):
        changed = result != values
        if changed.any():
            at = tuple(np.argwhere(changed)[0])
            raise ValueError(
                f"Example {example(at[0])} has the value {values[at]} in {name!r}, which does not "
                f"fit {feature.dtype}. Pass dtypes={{{name!r}: np.{values.dtype}}}."
            )
    return result

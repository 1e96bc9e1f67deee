"""Lays out rows that hold several entries."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.filling import Slots
from agnoload.batching.schema import Feature
from agnoload.core.ragged import Ints, Ragged, joined_runs, offsets_of, ranges
from agnoload.planning.step import Step

# If under one slot in this many is padding, a list of them is quicker to use than a mask.
_SPARSE = 32


class _Runs(NamedTuple):
    """One feature's slots, counted through all rows, as a series of *runs*.

    Each entry has a run. Unless all rows are full, each row then ends with one for its padding.
    So one `np.repeat` spreads a value for each run over a whole array.

    Attributes:
        sizes: the slots of each run.
        firsts: the first slot of each run.
        entries: the run of each entry. None if all rows are full.
        padding: the slots of padding, as their numbers or as a mask. None if there are none.
    """

    sizes: Ints
    firsts: Ints
    entries: Ints | None = None
    padding: NDArray[Any] | None = None

    def of_entries(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value for each run, from one for each entry. Runs of padding get 0."""
        if self.entries is None:
            return values
        by_run = np.zeros(len(self.sizes), values.dtype)
        by_run[self.entries] = values
        return by_run

    def blank_padding(self, slots: NDArray[Any], pad: Any) -> NDArray[Any]:
        if self.padding is not None:
            slots[self.padding] = pad
        return slots


class PackedSlots(Slots):
    """Where the entries of a step go, with several in a row."""

    def __init__(self, step: Step, max_segments: int) -> None:
        super().__init__(step)
        self._row_edges = step.rows.searchsorted(np.arange(self._num_rows + 1))
        self._numbers = np.arange(len(step.rows))
        self._place = (step.rows, self._numbers - self._row_edges.take(step.rows))
        self._per_row = (max_segments,)
        self._runs: dict[str, _Runs] = {}

    def _runs_of(self, planned: str) -> _Runs:
        if planned not in self._runs:
            self._runs[planned] = self._find_runs(planned)
        return self._runs[planned]

    def _find_runs(self, planned: str) -> _Runs:
        (rows, width), lengths = self.step.shape[planned], self.step.lengths[planned]
        before = offsets_of(lengths)
        if not (unused := rows * width - before.item(-1)):
            return _Runs(lengths, before[:-1])
        before_row = before.take(self._row_edges)
        gaps = before_row[:-1] - before_row[1:] + width
        entries, gap_runs = self._numbers + self.step.rows, self._row_edges[1:] + np.arange(rows)
        sizes = np.empty(len(lengths) + rows, np.int64)
        sizes[entries], sizes[gap_runs] = lengths, gaps
        firsts = offsets_of(sizes)[:-1]
        if unused * _SPARSE < rows * width:
            return _Runs(sizes, firsts, entries, ranges(firsts.take(gap_runs), gaps))
        is_gap = np.bincount(gap_runs, minlength=len(sizes)) > 0
        return _Runs(sizes, firsts, entries, is_gap.repeat(sizes))

    def _first_slots(self, planned: str) -> Ints:
        runs = self._runs_of(planned)
        return runs.firsts if runs.entries is None else runs.firsts.take(runs.entries)

    def segments_and_positions(self, planned: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        runs, shape = self._runs_of(planned), self.step.shape[planned]
        segments = runs.of_entries((self._place[1] + 1).astype(np.int32)).repeat(runs.sizes)
        # A slot's position is its own number, less that of the first slot of its run.
        positions = runs.firsts.astype(np.int32).repeat(runs.sizes)
        np.subtract(_counting(len(positions)), positions, out=positions)
        return segments.reshape(shape), runs.blank_padding(positions, 0).reshape(shape)

    def _copy_vector(self, column: Ragged, feature: Feature, planned: str) -> NDArray[Any] | None:
        """Copy run after run. Padding is filled from the start of the values, and then blanked."""
        runs, shape = self._runs_of(planned), self.step.shape[planned]
        if len(column.values) < shape[1] or not column.values.flags.aligned:
            return None
        copied = joined_runs(column.values, runs.of_entries(column.starts), runs.sizes)
        return runs.blank_padding(np.asarray(copied, feature.dtype), feature.pad).reshape(shape)


@lru_cache(maxsize=8)
def _counting(size: int) -> NDArray[np.int32]:
    """A packed plan has one shape, so every batch needs the same few of these."""
    return np.arange(size, dtype=np.int32)

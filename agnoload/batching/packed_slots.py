"""Lays out rows that hold several entries."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.filling import Slots
from agnoload.planning.step import Step
from agnoload.ragged import Ints


class PackedSlots(Slots):
    """Where the entries of a step go, with several in a row.

    A row is a series of *runs* of slots: one for each entry, and then one for its padding. Runs are
    numbered through all rows, so that one `np.repeat` spreads a value a run over a whole array.
    """

    def __init__(self, step: Step, max_segments: int) -> None:
        super().__init__(step)
        per_row = np.bincount(step.rows, minlength=step.num_rows)
        self._entry_runs = np.arange(len(step.rows)) + step.rows
        self._padding_runs = (per_row + 1).cumsum() - 1
        self._first_runs = self._padding_runs - per_row
        self._place = (step.rows, self._entry_runs - self._first_runs.take(step.rows))
        self._per_row = (max_segments,)
        self._segments = self._by_run(self._place[1] + 1, np.int32)
        self._runs: dict[str, tuple[Ints, Ints]] = {}

    def _used(self, planned: str) -> Ints:
        used: Ints = self.step.shape[planned][1] - self._runs_of(planned)[0][self._padding_runs]
        return used

    def _first_slots(self, planned: str) -> Ints:
        return self._runs_of(planned)[1].take(self._entry_runs)

    def _runs_of(self, planned: str) -> tuple[Ints, Ints]:
        """The size of each run, and its first slot, counted through all rows."""
        if planned not in self._runs:
            sizes = self._by_run(self.step.lengths[planned], np.int64)
            used = np.add.reduceat(sizes, self._first_runs)
            sizes[self._padding_runs] = self.step.shape[planned][1] - used
            self._runs[planned] = sizes, sizes.cumsum() - sizes
        return self._runs[planned]

    def _spread(self, by_run: NDArray[Any], planned: str, *, counting: bool) -> NDArray[Any]:
        """[rows, length]: each run's value in its slots, rising by one a slot if `counting`."""
        sizes, firsts = self._runs_of(planned)
        spread: NDArray[Any]
        if counting:
            spread = (by_run - firsts).astype(by_run.dtype, copy=False).repeat(sizes)
            spread += _counting(len(spread), spread.dtype)
        else:
            spread = by_run.repeat(sizes)
        return spread.reshape(self.step.shape[planned])

    def _by_run(self, values: Ints, dtype: Any) -> NDArray[Any]:
        by_run = np.zeros(len(self._entry_runs) + self._num_rows, dtype)
        by_run[self._entry_runs] = values
        return by_run

    def segments_and_positions(self, planned: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        positions = self._spread(np.zeros_like(self._segments), planned, counting=True)
        if np.count_nonzero(self._runs_of(planned)[0][self._padding_runs]):
            positions *= self.ones(planned)
        return self._spread(self._segments, planned, counting=False), positions

    def _copy_with_overrun(self, values: NDArray[Any], starts: Ints, planned: str) -> NDArray[Any]:
        # Touching both ends of every entry first lets the processor fetch them side by side.
        values.take(starts, mode="clip")
        values.take(starts + self.step.lengths[planned], mode="clip")
        places = self._spread(self._by_run(starts, np.int64), planned, counting=True)
        # Only padding lies past the end. Wrapping is faster than clipping, unless `values` is tiny.
        return values.take(places, mode="wrap" if len(values) >= places.shape[1] else "clip")


@lru_cache(maxsize=8)
def _counting(size: int, dtype: Any) -> NDArray[Any]:
    """A packed plan has one shape, so every batch needs the same few of these."""
    return np.arange(size, dtype=dtype)

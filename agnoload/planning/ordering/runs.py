"""Runs of tokens, and cutting them at the edges of passes and documents."""

from typing import NamedTuple

import numpy as np

from agnoload.core.ragged import Ints, ranges


class Runs(NamedTuple):
    """Run k is the tokens from `begins[k]` up to `ends[k]`, and it belongs to the row `rows[k]`."""

    rows: Ints
    begins: Ints
    ends: Ints

    def select(self, chosen: Ints) -> "Runs":
        return Runs(self.rows[chosen], self.begins[chosen], self.ends[chosen])

    def moved(self, by: Ints) -> "Runs":
        return Runs(self.rows, self.begins + by, self.ends + by)


def _parts(runs: Runs, first: Ints, last: Ints) -> tuple[Runs, Ints]:
    """Each run once for every number from `first` to `last`, and those numbers."""
    counts = last - first + 1
    if counts.max(initial=1) == 1:
        return runs, first
    return Runs(*(column.repeat(counts) for column in runs)), ranges(first, counts)


def cut_at(runs: Runs, edges: Ints) -> tuple[Runs, Ints]:
    """Cut runs wherever they cross an edge. Returns the pieces, each counted from the edge before
    it, and the number of that edge.

    >>> pieces, numbers = cut_at(Runs(*np.array([[0], [2], [7]])), np.array([0, 3, 3, 9]))
    >>> pieces.begins, pieces.ends, numbers
    (array([2, 0]), array([3, 4]), array([0, 2]))
    """
    first = edges.searchsorted(runs.begins, "right") - 1
    runs, numbers = _parts(runs, first, edges.searchsorted(runs.ends) - 1)
    low = edges.take(numbers)
    begins = np.maximum(runs.begins - low, 0)
    pieces = Runs(runs.rows, begins, np.minimum(runs.ends, edges.take(numbers + 1)) - low)
    if (filled := pieces.ends > begins).all():
        return pieces, numbers
    return pieces.select(np.flatnonzero(filled)), numbers[filled]


def cut_every(runs: Runs, periods: Ints) -> tuple[Runs, Ints]:
    """`cut_at`, for edges at the multiples of a period. `periods` has one for each row."""
    period = periods.take(runs.rows)
    runs, numbers = _parts(runs, runs.begins // period, (runs.ends - 1) // period)
    period = periods.take(runs.rows)
    rows, begins, ends = runs.moved(-numbers * period)
    return Runs(rows, np.maximum(begins, 0), np.minimum(ends, period)), numbers

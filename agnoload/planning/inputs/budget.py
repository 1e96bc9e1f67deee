"""The budget of a step, and how many rows it holds."""

from dataclasses import dataclass

import numpy as np

from agnoload.core.ragged import Ints, ceil_div

NO_LIMIT = 2**62


@dataclass(frozen=True)
class Budget:
    """What one global step may take.

    Attributes:
        tokens: for each feature, the most slots, padding included.
        row_multiple: the number that its row count must be a multiple of.
    """

    tokens: tuple[int, ...]
    row_multiple: int


def row_cost(widths: Ints, quadratic_length: int | None) -> Ints:
    """What one row of each padded length takes from the budget.

    >>> row_cost(np.array([10, 100]), 100)
    array([ 11, 200])
    """
    if quadratic_length is None:
        return widths
    return widths + ceil_div(widths * widths, quadratic_length)


def capacity(widths: Ints, budget: Budget, quadratic_length: int | None, max_rows: Ints) -> Ints:
    """The most rows that fit the budget, for each row of `widths` ([shapes, features]).

    Row counts are rounded down to a multiple of `row_multiple`, so the result can be 0.

    >>> capacity(np.array([[10], [30]]), Budget((100,), 2), None, np.array(NO_LIMIT))
    array([10,  2])
    """
    rows = (np.array(budget.tokens) // row_cost(widths, quadratic_length)).min(axis=1)
    allowed: Ints = np.minimum(rows, max_rows) // budget.row_multiple * budget.row_multiple
    return allowed


def unless_mostly_filler(count: Ints, most: Ints, multiple: int) -> Ints:
    """`most` rows a step, unless all `count` rows would fill under half of one. Then just enough.

    >>> unless_mostly_filler(np.array([3, 4]), np.array([8, 8]), multiple=2)
    array([4, 8])
    """
    return np.where(2 * count < most, shrunk(count, most, multiple)[1], most)


def shrunk(count: Ints, most: Ints, multiple: int) -> tuple[Ints, Ints]:
    """The fewest steps that hold `count` rows, and the fewest rows that each then needs.

    Ten rows take two steps of at most eight, and two steps of six are enough:

    >>> shrunk(np.array([10]), np.array([8]), multiple=2)
    (array([2]), array([6]))
    """
    steps = np.maximum(ceil_div(count, most), 1)
    return steps, np.maximum(ceil_div(count, steps * multiple), 1) * multiple

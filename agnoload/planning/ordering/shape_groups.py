"""How many rows of each shape an epoch has, and which streams supply them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints
from agnoload.planning.ordering.source_turns import SourceTurns

# A *rate* is a stream's rows in one epoch, as a Python int with this many bits of fraction.
RATE_BITS = 128
_FRACTION_BITS = 32


@dataclass(frozen=True, eq=False)
class ShapeGroups:
    """A *group* is all rows that are padded to the same lengths. Every step takes rows from one.

    A group counts its rows on through the epochs. Only a mixture has a fraction of a row in an
    epoch, and rounding that away would skew its shares a little in every epoch.

    Attributes:
        full_rows: for each group, the whole number of its rows in an epoch.
        fraction: the fraction of a row beyond those, in units of 2**-32.
        turns: which stream supplies each row.
        nested: whether the groups take their steps by `NestedTurns`, as a mixture's do.
        seed: selects the order of the groups' steps, or None for no shuffle.
        shuffles_places: whether the sources' places within a step are shuffled.

    >>> from agnoload.planning.ordering.source_turns import OneStreamEach
    >>> rates = np.array([5 << RATE_BITS - 1], object)  # two and a half rows an epoch
    >>> groups = ShapeGroups.build(np.array([0]), rates, 1, OneStreamEach(), seed=None)
    >>> [int(groups.rows_before(epoch)[0]) for epoch in range(4)]
    [0, 2, 5, 7]
    """

    full_rows: Ints
    fraction: Ints
    turns: SourceTurns
    nested: bool
    seed: int | None
    shuffles_places: bool

    @classmethod
    def build(
        cls,
        stream_group: Ints,
        rates: NDArray[Any],
        num_groups: int,
        turns: SourceTurns,
        *,
        seed: int | None,
        nested: bool = False,
        shuffles_places: bool = False,
    ) -> Self:
        totals = np.zeros(num_groups, object)
        np.add.at(totals, stream_group, rates)
        rounded_up = -(-totals >> RATE_BITS - _FRACTION_BITS)
        return cls(
            full_rows=(rounded_up >> _FRACTION_BITS).astype(np.int64),
            fraction=(rounded_up % 2**_FRACTION_BITS).astype(np.int64),
            turns=turns,
            nested=nested,
            seed=seed,
            shuffles_places=shuffles_places,
        )

    @property
    def most_rows(self) -> Ints:
        """The most rows that each group has in any epoch."""
        return self.full_rows + (self.fraction > 0)

    def rows_before(self, epoch: int) -> Ints:
        """Each group's cursor at the start of an epoch."""
        high, low = divmod(epoch, 2**_FRACTION_BITS)
        carried = (self.fraction.astype(np.uint64) * np.uint64(low)) >> np.uint64(_FRACTION_BITS)
        rows: Ints = epoch * self.full_rows + high * self.fraction + carried.astype(np.int64)
        return rows

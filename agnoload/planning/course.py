"""Where a run is heading between two changes, and how new weights or rows alter that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np

from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.inputs.run import LONGEST_RUN
from agnoload.planning.ordering.hashing import Purpose, key_for, keys_for
from agnoload.planning.ordering.phase import EpochEnd, Place
from agnoload.planning.ordering.shape_groups import RATE_BITS, ShapeGroups
from agnoload.planning.ordering.source_turns import (
    CascadeTurns,
    ContinuedTurns,
    OneStreamEach,
    SourceTurns,
    TreeTurns,
)
from agnoload.planning.recipe import Recipe
from agnoload.planning.tables import Tables, each_once, passes_for


@dataclass(frozen=True, eq=False)
class Course:
    """The tables and weights in force.

    Attributes:
        tables: the streams of rows.
        shares: the share asked of each source.
        groups: the rows that those shares give each shape in an epoch.
        whole_passes: whether every epoch is exactly one pass over the data.
    """

    tables: Tables
    shares: tuple[Fraction, ...]
    groups: ShapeGroups
    whole_passes: bool

    @classmethod
    def first(cls, recipe: Recipe) -> Self:
        """The course at step 0. This is where the ordering has its effect."""
        tables, seed = recipe.tables, recipe.run.seed
        passes = passes_for(recipe.shares, tables.amounts, tables.names, tables.by)
        rates, epochs = tables.rates(passes), recipe.run.num_epochs or 1
        if epochs * ((rates.sum() >> RATE_BITS) + 1) > LONGEST_RUN * 2**10:
            raise ValueError(
                f"num_epochs={epochs} makes more rows than a plan can count. Pass num_steps."
            )
        turns: SourceTurns
        if not tables.names:
            turns = OneStreamEach()
        elif recipe.ordering == 1:
            rows, per = tables.rows_per_pass
            streams = zip(rows.tolist(), per.tolist(), tables.stream_source.tolist(), strict=True)
            exact = [Fraction(n, d) * passes[source] for n, d, source in streams]
            turns = CascadeTurns(tables.stream_group, tables.stream_source, rows, exact)
        else:
            num_groups = len(tables.widths)
            turns = TreeTurns(
                tables.stream_group, rates, num_groups=num_groups, seed=seed or 0, fresh=True
            )
        groups = ShapeGroups.build(
            tables.stream_group,
            rates,
            len(tables.widths),
            turns,
            seed=seed,
            nested=bool(tables.stream_source.any()),
            shuffles_places=recipe.ordering > 1 and seed is not None,
        )
        return cls(tables, recipe.shares, groups, each_once(passes) and not groups.fraction.any())

    def remixed(
        self, tables: Tables, shares: tuple[Fraction, ...], at: "Crossing"
    ) -> tuple["Course", Place]:
        """New weights, perhaps with more streams. Every stream goes on from its cursor."""
        cursors = self.groups.turns.cursors(at.place.cursors)
        starts = np.pad(cursors, (0, len(tables.stream_source) - len(cursors)))
        return self._continued(tables, shares, starts, at)

    def recut(self, tables: Tables, at: "Crossing") -> tuple["Course", Place]:
        """A new row length. The new streams start with what is left of their passes."""
        starts = np.zeros_like(tables.stream_source)
        if not self.whole_passes:
            return self._continued(tables, self.shares, starts, at)
        # The epoch must still end with the pass, so its rest is shared out by the rows left.
        next_pass = self._next_pass(at.place)
        left = np.concatenate([part.rows.rows_before_pass(next_pass) for part in tables.parts])
        amounts = [n * bool(share) for n, share in zip(tables.amounts, self.shares, strict=True)]
        total = sum(amounts)
        shares = tuple(Fraction(n, total) for n in amounts) if tables.names else self.shares
        groups = _groups(tables, shares, at)
        end = groups.rows_before(next_pass)
        origin = end - left.sum()
        rest = TreeTurns(tables.stream_group, left, num_groups=1, seed=at.key, fresh=False)
        turns = ContinuedTurns(rest, origin, starts, then=ContinuedTurns(groups.turns, end, left))
        course = Course(tables, shares, replace(groups, turns=turns), not groups.fraction.any())
        return course, Place(at.place.epoch, origin)

    def _next_pass(self, place: Place) -> int:
        """The pass after the one that the cursor is in. Rows carried over can lag their epoch."""
        cursor, turns = int(place.cursors[0]), self.groups.turns
        if isinstance(turns, ContinuedTurns) and turns.then:
            cursor = max(cursor, int(turns.then.origin[0]) - 1)
        return cursor // int(self.groups.full_rows[0]) + 1

    def _continued(
        self, tables: Tables, shares: tuple[Fraction, ...], starts: Ints, at: "Crossing"
    ) -> tuple["Course", Place]:
        """Go on under these shares, as far into the epoch as the run had come."""
        epoch, groups = at.place.epoch, _groups(tables, shares, at)
        first, end = (int(self.groups.rows_before(n).sum()) for n in (epoch, epoch + 1))
        total = max(end - first, 1)
        done = min(max(int(at.place.cursors.sum()) - first, 0), total)
        begin = groups.rows_before(epoch)
        # All rounding is by a hash, so that it favours no group however often the weights change.
        below = offsets_of(groups.rows_before(epoch + 1) - begin).astype(object)
        origin = begin + np.diff((below * done + at.key % total) // total).astype(np.int64)
        if at.epoch_end == "carry" and len(origin) > 1:
            rows = at.step_rows(tables, groups)
            hashes = keys_for(at.key, np.arange(len(rows))) % rows.astype(np.uint64)
            origin += np.where(groups.most_rows > 0, rows // 2 - hashes.view(np.int64), 0)
        turns = ContinuedTurns(groups.turns, origin, starts)
        course = Course(tables, shares, replace(groups, turns=turns), whole_passes=False)
        return course, Place(epoch, origin)


@dataclass(frozen=True)
class Crossing:
    """The point at which a course changes.

    Attributes:
        place: where the run stands under the old course.
        position: the number of steps before it, skipped ones included.
        seed: the plan's seed.
        epoch_end: what becomes of rows that do not fill a step.
        step_rows: gives the rows of a step of each group under the new course.
    """

    place: Place
    position: int
    seed: int | None
    epoch_end: EpochEnd
    step_rows: Callable[[Tables, ShapeGroups], Ints]

    @property
    def key(self) -> int:
        return key_for(self.seed or 0, Purpose.CHANGE, self.position)


def _groups(tables: Tables, shares: Sequence[Fraction], at: Crossing) -> ShapeGroups:
    rates = tables.rates(passes_for(shares, tables.amounts, tables.names, tables.by))
    num_groups = len(tables.widths)
    return ShapeGroups.build(
        tables.stream_group,
        rates,
        num_groups,
        TreeTurns(tables.stream_group, rates, num_groups=num_groups, seed=at.key, fresh=False),
        seed=at.key,
        nested=True,
        shuffles_places=bool(tables.names) and at.seed is not None,
    )

"""A phase: the steps of a run under one budget and one blend of sources."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Self

import numpy as np

from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.inputs.options import LONGEST_RUN, Budget
from agnoload.planning.ordering.hashing import Purpose, keys_for
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.ordering.row_supply import Counts, Entries
from agnoload.planning.ordering.source_turns import (
    CascadeTurns,
    ContinuedTurns,
    OneStreamEach,
    SourceTurns,
    TreeTurns,
)
from agnoload.planning.ordering.step_index import RATE_BITS, EpochEnd, Place, ShapeGroups, StepIndex
from agnoload.planning.step import Shape, Step, count_tokens
from agnoload.planning.tables import Recipe, Tables, each_once


@dataclass(frozen=True, eq=False)
class Blend:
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
        """The blend at step 0. This is where the ordering has its effect."""
        tables, seed = recipe.tables, recipe.run.seed
        passes = tables.passes(recipe.shares)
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
            turns = TreeTurns(tables.stream_group, rates, len(tables.widths), seed or 0, fresh=True)
        nested = bool(tables.stream_source.any())
        shuffles = recipe.ordering > 1 and seed is not None
        groups = ShapeGroups(tables.by_group(rates), turns, nested, seed, shuffles)
        return cls(tables, recipe.shares, groups, each_once(passes) and not groups.fraction.any())

    def remixed(
        self, tables: Tables, shares: tuple[Fraction, ...], at: "ChangePoint"
    ) -> tuple["Blend", Place]:
        """New weights, perhaps with more streams. Every stream goes on from its cursor."""
        cursors = self.groups.turns.cursors(at.place.cursors)
        starts = np.pad(cursors, (0, len(tables.stream_source) - len(cursors)))
        return self._continued(tables, shares, starts, at)

    def recut(self, tables: Tables, at: "ChangePoint", restart: bool) -> tuple["Blend", Place]:
        """A new row length. The new streams start with what is left of their passes.

        After a `restart` nothing is, and the new passes supply the rest of the epoch.
        """
        starts = np.zeros_like(tables.stream_source)
        if restart or not self.whole_passes:
            return self._continued(tables, self.shares, starts, at)
        # The epoch must still end with the pass, so its rest is shared out by the rows left.
        next_pass = self._next_pass(at.place)
        left = np.concatenate(
            [each.rows.rows_before_pass(next_pass) for each in tables.stream_sets]
        )
        amounts = [n * bool(share) for n, share in zip(tables.amounts, self.shares, strict=True)]
        total = sum(amounts)
        shares = tuple(Fraction(n, total) for n in amounts) if tables.names else self.shares
        groups = _groups(tables, shares, at)
        end = groups.rows_before(next_pass)
        origin = end - left.sum()
        rates = left.astype(object)
        rest = TreeTurns(tables.stream_group, rates, num_groups=1, seed=at.key)
        turns = ContinuedTurns(rest, origin, starts, then=ContinuedTurns(groups.turns, end, left))
        blend = Blend(tables, shares, replace(groups, turns=turns), not groups.fraction.any())
        return blend, Place(at.place.epoch, origin)

    def _next_pass(self, place: Place) -> int:
        """The pass after the one that the cursor is in. Rows carried over can lag their epoch."""
        cursor, turns = int(place.cursors[0]), self.groups.turns
        if isinstance(turns, ContinuedTurns) and turns.then:
            cursor = max(cursor, int(turns.then.origin[0]) - 1)
        return cursor // int(self.groups.full_rows[0]) + 1

    def _continued(
        self, tables: Tables, shares: tuple[Fraction, ...], starts: Ints, at: "ChangePoint"
    ) -> tuple["Blend", Place]:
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
        blend = Blend(tables, shares, replace(groups, turns=turns), whole_passes=False)
        return blend, Place(epoch, origin)


@dataclass(frozen=True)
class ChangePoint:
    """The point at which a blend changes.

    Attributes:
        place: where the run stands under the old blend.
        key: a hash of the plan's seed and of the number of steps before it, skipped ones included.
        shuffle: whether the plan is shuffled.
        epoch_end: what becomes of rows that do not fill a step.
        step_rows: gives the rows of a step of each group under the new blend.
    """

    place: Place
    key: int
    shuffle: bool
    epoch_end: EpochEnd
    step_rows: Callable[[Tables, ShapeGroups], Ints]


def _groups(tables: Tables, shares: Sequence[Fraction], at: ChangePoint) -> ShapeGroups:
    rates = tables.rates(tables.passes(shares))
    turns = TreeTurns(tables.stream_group, rates, len(tables.widths), at.key)
    shuffles = bool(tables.names) and at.shuffle
    return ShapeGroups(
        tables.by_group(rates), turns, nested=True, seed=at.key, shuffles_places=shuffles
    )


@dataclass(frozen=True, eq=False)
class Phase:
    """Steps under one budget and one blend. `index` says which rows each of them takes."""

    blend: Blend
    budget: Budget
    index: StepIndex
    _shapes: dict[int, Shape] = field(default_factory=dict, init=False, repr=False)

    def step(self, number: int, position: int, lookahead: Lookahead) -> Step:
        """Locate a step's rows, draw their entries, and arrange them."""
        planner = self.blend.tables.planner
        epoch, group, begin, end = self.index.locate(position)
        entries, rows = lookahead.arranged(self.index, position) or self._arrange(
            position, group, begin, end, lookahead
        )
        features = planner.features
        lengths, source_lengths = entries.lengths_by_name(features)
        starts = dict.fromkeys(features, entries.starts)
        if "truncate_start" in planner.too_long:
            for name, action in zip(features, planner.too_long, strict=True):
                if action == "truncate_start":
                    starts[name] = source_lengths[name] - lengths[name]
        num_tokens, num_next_tokens = count_tokens(lengths)
        return Step(
            number=number,
            epoch=epoch,
            shape=self.shape(group),
            indices=entries.examples,
            rows=rows,
            starts=starts,
            lengths=lengths,
            source_lengths=source_lengths,
            num_tokens=num_tokens,
            num_next_tokens=num_next_tokens,
            num_examples=len(rows),
            sources=entries.sources,
            passes=entries.passes,
            context=entries.context,
        )

    def _arrange(
        self, position: int, group: int, begin: int, end: int, lookahead: Lookahead
    ) -> tuple[Entries, Ints]:
        tables, groups, steps = self.blend.tables, self.blend.groups, 1
        if tables.planner.arranges_many and groups.turns.by_row:
            epoch_steps = self.index.epoch_at(position)
            full_steps = epoch_steps.first_step + int(epoch_steps.full_steps[0]) - position
            steps = max(min(lookahead.steps_to_draw(position, end - begin), full_steps), 1)
            drawn = tables.draw(*groups.turns.rows(group, begin, begin + steps * (end - begin)))
        else:
            drawn = lookahead.draw(position, tables.draw, groups, group, begin, end)
        keys = None
        if groups.shuffles_places:
            positions = np.arange(position, position + steps) if steps > 1 else position
            keys = keys_for(groups.seed or 0, Purpose.PLACE_IN_STEP, positions)
        num_rows, multiple = self.index.rows.item(group), self.budget.row_multiple
        entries, rows = tables.planner.arrange(drawn, steps, num_rows, multiple, keys)
        return lookahead.keep(self.index, position, steps, entries, rows)

    def shape(self, group: int) -> Shape:
        if group not in self._shapes:
            tables, rows = self.blend.tables, int(self.index.rows[group])
            widths = zip(tables.planner.features, tables.widths[group].tolist(), strict=True)
            self._shapes[group] = {name: (rows, width) for name, width in widths}
        return self._shapes[group].copy()

    def steps_by_group(self, first: int, end: int) -> Ints:
        """How many of the steps between two positions each group takes."""
        return self.index.taken_before(end) - self.index.taken_before(first)

    def stream_cursors(self, position: int) -> Ints:
        """Where every stream stands just before a step."""
        return self.blend.groups.turns.cursors(self.index.place_before(position).cursors)

    def check_budget(self, budget: Budget) -> None:
        """Raise ValueError if the phase's rows could not be planned under this budget."""
        step_rows(self.blend.tables, self.blend.groups, budget, self.index.epoch_end, None)

    def count_between(self, first: int, end: int) -> tuple[Counts, Counts]:
        """For each stream: what the steps between two positions hold, and what `remainder="drop"`
        leaves out among them.
        """
        begin, finish, dropped = self._ends(first, end)
        entries, tokens = self.blend.tables.count(begin, finish)
        return Counts(entries - dropped.entries, tokens - dropped.tokens), dropped

    def entries_between(self, first: int, end: int) -> int:
        """The exact number of entries in the steps between two positions."""
        if self.blend.tables.max_segments is None and self.index.epoch_end != "drop":
            # Every row is one entry, so the cursors say it all.
            place = self.index.place_before
            return int((place(end).cursors - place(first).cursors).sum())
        begin, finish, dropped = self._ends(first, end)
        return self.blend.tables.count_entries(begin, finish) - int(dropped.entries.sum())

    def advance_by_entries(self, position: int, limit: int, wanted: int) -> tuple[int, int]:
        """The first position up to `limit` by which `wanted` more entries have come, and how many
        have come by then.
        """
        # Strides double and then halve. Each counts only new steps, since that can be a scan.
        gained, stride, overshot = 0, 1, False
        while position < limit and gained < wanted:
            stride = min(stride, limit - position)
            more = self.entries_between(position, position + stride)
            if gained + more < wanted or stride == 1:
                position, gained = position + stride, gained + more
            else:
                overshot = True
            stride = max(stride // 2, 1) if overshot else stride * 2
        return position, gained

    def _ends(self, first: int, end: int) -> tuple[Ints, Ints, Counts]:
        """The streams' cursors at two positions, and what the dropped rows between them hold."""
        index, turns = self.index, self.blend.groups.turns
        begin = index.origin if first == index.first_step else index.place_before(first)
        finish = index.place_before(end)
        cursors = turns.cursors(begin.cursors)
        # Only a plain data set drops rows, and there each group is the stream of the same number.
        streams, firsts, counts = index.dropped(begin.epoch, finish.epoch)
        firsts = firsts + cursors[streams] - begin.cursors[streams]
        dropped = self.blend.tables.count_rows(streams, firsts, counts)
        return cursors, turns.cursors(finish.cursors), dropped


def step_rows(
    tables: Tables, groups: ShapeGroups, budget: Budget, epoch_end: EpochEnd, before: Phase | None
) -> Ints:
    """The rows of a step of each group, in a phase that follows `before`."""
    count = groups.most_rows
    rows = tables.planner.step_rows(tables.shapes, count, budget, epoch_end)
    if epoch_end == "drop" and (count < rows).all():
        raise ValueError(
            f"remainder='drop' leaves no steps: there are {count.max()} rows and a step takes "
            f"{rows[count.argmax()]}. Pass remainder='pad', or make steps smaller."
        )
    if before and budget == before.budget and np.array_equal(tables.widths, before.index.widths):
        # New weights keep the shapes, since every new one is compiled again. Only a group whose
        # steps have become far too small changes, and it goes to the full budget for good.
        most = tables.planner.most_rows(tables.shapes, budget)
        return np.where(2 * before.index.rows < rows, most, before.index.rows)
    return rows

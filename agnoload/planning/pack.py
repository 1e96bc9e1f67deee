"""The planner for several examples a row."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import Self

import numpy as np

from agnoload.core.checks import PerFeature, per_feature, whole_number
from agnoload.core.ragged import Ints, ceil_div, offsets_of
from agnoload.planning.inputs.items import (
    ItemTable,
    Limits,
    TooLongOption,
    apply_limits,
    check_too_long,
    cut_to_limits,
    distinct,
)
from agnoload.planning.inputs.lengths import LONGEST, LengthsLike
from agnoload.planning.inputs.measured import ExampleIds, LengthHistogram, measure
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.options import (
    NO_LIMIT,
    Budget,
    MaxRows,
    Remainder,
    RowLimit,
    Run,
    Schedule,
    capacity,
    unless_mostly_filler,
)
from agnoload.planning.ordering.hashing import Keys
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.ordering.leftover_rows import LeftoverRows, examples_of, find_leftovers
from agnoload.planning.ordering.placement import balance, shuffle_shards
from agnoload.planning.ordering.row_supply import Entries, RowSupply
from agnoload.planning.ordering.step_index import EpochEnd
from agnoload.planning.packing import Patterns, find_patterns
from agnoload.planning.plan import Plan
from agnoload.planning.planner import (
    Planner,
    Shapes,
    ShapesInUse,
    Streams,
    Survey,
    drawn_from,
    survey_items,
)
from agnoload.planning.tables import make_recipe


def pack(
    lengths: LengthsLike | Mixture,
    *,
    max_tokens: PerFeature | Schedule,
    row_length: PerFeature,
    max_segments: int | None = None,
    row_multiple: int = 1,
    max_rows: MaxRows = None,
    too_long: TooLongOption = "error",
    keep_last: bool = False,
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
    ordering: int | None = None,
) -> Plan:
    """Plan several examples a row, in one shape, packed over the whole data set.

    Args:
        row_length: the length of every row, for all features or by feature. An example has the
            same row and segment number in all its features.
        max_segments: the most examples in a row, and the width of per-example arrays. By default
            there is no limit, and the fullest row sets the width.

    The other options are those of `bucket`, with `row_length` in place of `max_length`. In a
    mixture, a row holds one source.

    >>> step = pack([5, 3, 4, 4], max_tokens=16, row_length=8, shuffle=False)[0]
    >>> step.shape, step.indices.tolist(), step.rows.tolist()
    ({'tokens': (2, 8)}, [0, 1, 2, 3], [0, 0, 1, 1])
    """
    histogram = measure(lengths)
    features = histogram.features
    run = Run.check(
        "max_tokens",
        max_tokens,
        features,
        row_multiple=row_multiple,
        remainder=remainder,
        shuffle=shuffle,
        seed=seed,
        num_epochs=num_epochs,
        num_steps=num_steps,
    )
    longest = per_feature("row_length", row_length, features, most=LONGEST)
    allowed = int(RowLimit(max_rows, features)(np.array([longest]))[0])
    options = {
        "row_length": longest,
        "max_segments": None
        if max_segments is None
        else whole_number("max_segments", max_segments),
        "max_rows": None if allowed == NO_LIMIT else allowed,
        "too_long": check_too_long(too_long, keep_last, features),
        "keep_last": bool(keep_last),
    }
    planner = PackPlanner(features, options, plain_too_long=isinstance(too_long, str))
    return Plan(make_recipe(planner, lengths, histogram, run, ordering))


class PackPlanner(Planner[LengthHistogram]):
    """Each source is packed by itself into patterns of rows, and is one stream."""

    name = "pack"
    arranges_many = True
    measure = staticmethod(measure)

    @property
    def _limits(self) -> Limits:
        longest = self.options["row_length"]
        names = tuple(f"row_length={length}" for length in longest)
        return Limits(longest, names, "row_length", self.too_long)

    def survey(self, data: LengthHistogram, run: Run) -> Survey:
        return survey_items(*apply_limits(data, self._limits), data)

    def fit(
        self,
        data: LengthHistogram,
        passes: Sequence[Fraction],
        run: Run,
        in_use: ShapesInUse | None,
    ) -> Streams:
        items = drawn_from(apply_limits(data, self._limits)[0], passes)
        rows, sources = self._pack(items, data.order, run)
        return Streams(rows, sources, np.zeros_like(sources), self.one_shape)

    def _pack(self, items: ItemTable, order: ExampleIds, run: Run) -> tuple[ItemRows, Ints]:
        """One stream for each source that has items, and those sources."""
        items = items[np.argsort(items.source, kind="stable")]
        sources, firsts = np.unique(items.source, return_index=True)
        widths, max_rows = self.one_shape
        parts = []
        for first, end in pairwise([*firsts.tolist(), len(items.source)]):
            lengths, counts, place = distinct(items.lengths[first:end], items.count[first:end])
            found = find_patterns(lengths, counts, widths[0], self.options["max_segments"])
            parts.append(replace(found, pool_of=found.pool_of[place]))
        most = int(capacity(widths, run.last_budget, None, max_rows)[0])
        if most and run.remainder == "pad" and not self.mixture:
            used = int(parts[0].repeats.sum())
            parts[0] = _loosen(parts[0], ceil_div(used, most) * run.row_multiple - used)
        return _lay_out(items, parts, order, run.seed), sources

    def step_rows(self, shapes: Shapes, count: Ints, budget: Budget, epoch_end: EpochEnd) -> Ints:
        """The full budget, unless a whole epoch would fill less than half of one step."""
        most = self.most_rows(shapes, budget)
        return (
            most if epoch_end == "drop" else unless_mostly_filler(count, most, budget.row_multiple)
        )

    def arrange(
        self, entries: Entries, steps: int, num_rows: int, row_multiple: int, keys: Keys | None
    ) -> tuple[Entries, Ints]:
        """Rows are placed so that all shards have about the same cost of attention."""
        firsts = offsets_of(entries.per_row)[:-1]
        costs = np.add.reduceat(np.square(entries.lengths), firsts, axis=1).sum(axis=0)
        places = balance(costs.reshape(steps, -1), num_rows, row_multiple)
        if keys is not None:
            places = shuffle_shards(places, num_rows, row_multiple, keys)
        row_at = np.full(steps * num_rows, -1)
        row_at[(places + num_rows * np.arange(steps)[:, None]).ravel()] = np.arange(places.size)
        order = row_at if places.size == len(row_at) else row_at[row_at >= 0]
        entries = entries.in_order(order)
        return entries, places.take(order).repeat(entries.per_row)

    def max_segments(self, rows: RowSupply) -> int:
        return self.options["max_segments"] or rows.most_entries

    def with_row_length(self, row_length: tuple[int, ...]) -> Self:
        return replace(self, options={**self.options, "row_length": row_length})

    def recut(
        self, data: LengthHistogram, old: Streams, cursors: Ints, run: Run, before: Self
    ) -> tuple[Streams, Ints]:
        assert isinstance(old.rows, ItemRows | LeftoverRows)
        sources, limits = old.stream_source, self._limits
        items = apply_limits(data, limits)[0]
        body, _ = self._pack(items[np.isin(items.source, sources)], data.order, run)
        left, order, next_pass = find_leftovers(old.rows, cursors, sources, data, before._limits)
        items = cut_to_limits(left, limits, self.features)
        head, head_stream, head_rows = None, np.full(len(sources), -1), np.zeros_like(sources)
        if len(items.count):
            head, head_sources = self._pack(items, order, run)
            head_stream[sources.searchsorted(head_sources)] = np.arange(len(head_sources))
            head_rows[head_stream >= 0] = head.stream_rows
        dropped = left[limits.drops(left)]
        rows = LeftoverRows(
            body=body,
            head=head,
            head_stream=head_stream,
            head_rows=head_rows,
            next_pass=next_pass,
            passed_over=examples_of(dropped, order),
        )
        pieces = items.lengths.max(axis=1, initial=0).repeat(items.count)
        return old._replace(rows=rows, shapes=self.one_shape), pieces


def _loosen(patterns: Patterns, extra: int) -> Patterns:
    """Halve up to `extra` rows, where a shard would otherwise have only filler. It adds no step."""
    if extra <= 0:
        return patterns
    rows = np.split(patterns.entries, patterns.edges[1:-1])
    repeats = patterns.repeats.tolist()
    for number, row in enumerate(rows):  # This also visits the halves that it appends.
        halved = min(extra, repeats[number]) if len(row) > 1 else 0
        if halved:
            rows += [row[::2], row[1::2]]
            repeats += [halved, halved]
            repeats[number] -= halved
            extra -= halved
    rows = [row for row, count in zip(rows, repeats, strict=True) if count]
    edges = offsets_of(np.array([len(row) for row in rows]))
    return Patterns(
        patterns.pool_of, np.array([n for n in repeats if n]), edges, np.concatenate(rows)
    )


def _lay_out(
    items: ItemTable, parts: list[Patterns], order: ExampleIds, seed: int | None
) -> ItemRows:
    """One stream for each source's patterns. `items` is sorted by source."""
    first_pools = offsets_of(np.array([part.pool_of.max() + 1 for part in parts]))
    numbered = list(zip(parts, first_pools[:-1], strict=True))
    return ItemRows.build(
        items,
        order,
        seed,
        pool_of=np.concatenate([part.pool_of + first for part, first in numbered]),
        repeats=np.concatenate([part.repeats for part in parts]),
        segment_edges=offsets_of(np.concatenate([np.diff(part.edges) for part in parts])),
        segment_pool=np.concatenate([part.entries + first for part, first in numbered]),
        stream_of=np.repeat(np.arange(len(parts)), [len(part.repeats) for part in parts]),
    )

"""The planner for several examples a row."""

from dataclasses import replace
from itertools import pairwise
from typing import Self

import numpy as np

from agnoload.core.checks import PerFeature, per_feature, whole_number
from agnoload.core.ragged import Ints, ceil_div, offsets_of
from agnoload.planning.inputs.items import (
    ItemTable,
    LengthLosses,
    Limits,
    TooLongOption,
    check_too_long,
    distinct,
)
from agnoload.planning.inputs.lengths import LONGEST, LengthsLike
from agnoload.planning.inputs.measured import ExampleIds, LengthHistogram, measure
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.options import (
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
from agnoload.planning.packing.problem import Packing
from agnoload.planning.packing.search import find_patterns
from agnoload.planning.plan import Plan
from agnoload.planning.planner import (
    ItemPlanner,
    Passes,
    PlannerOptions,
    Shapes,
    ShapesInUse,
    Streams,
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

    An example that fits a row is never cut. A step's rows are ordered so that its shards have about
    the same attention cost (the sum of squared lengths). In a mixture, a row holds one source.

    Args:
        lengths: `{feature: tokens per example}`, one array (the feature `"tokens"`), or a `mix`.
        max_tokens: the most slots of one global step, for each feature. It sets the number of rows.
        row_length: the length of every row, for all features or by feature. An example has the same
            row and segment number in all its features.
        max_segments: the most examples in a row, and the width of per-example arrays. By default
            there is no limit, and the fullest row sets the width.
        row_multiple: the number of rows is a multiple of this: devices times microbatches.
        max_rows: as in `bucket`.
        too_long: what happens to an example that is longer than a row, as in `bucket`. With
            `"split"`, each piece is a segment of its own, is shuffled on its own, has positions
            from 0 and repeats the per-example values. Pieces do not overlap, so nothing predicts
            the first token of one.
        keep_last: a truncated example keeps its final token, usually EOS, as its last.
        remainder: as in `bucket`.
        shuffle: False turns the shuffle off, and makes the order independent of the seed.
        seed: selects the order. All hosts pass the same.
        num_epochs: the length of the run; 1 by default.
        num_steps: the length of the run instead, through as many epochs as it takes.
        ordering: as in `bucket`.

    >>> step = pack([5, 3, 4, 4], max_tokens=16, row_length=8, shuffle=False)[0]
    >>> step.shape, step.indices.tolist(), step.rows.tolist()
    ({'tokens': (2, 8)}, [0, 1, 2, 3], [0, 0, 1, 1])
    """
    histogram = measure(lengths)
    features = histogram.features
    run = Run.check(
        max_tokens, features, row_multiple, remainder, shuffle, seed, num_epochs, num_steps
    )
    longest = per_feature("row_length", row_length, features, most=LONGEST)
    if max_segments is not None:
        max_segments = whole_number("max_segments", max_segments)
    options: PlannerOptions = {
        "row_length": longest,
        "max_segments": max_segments,
        "max_rows": RowLimit(max_rows, features).for_one_shape(longest),
        "too_long": check_too_long(too_long, keep_last, features),
        "keep_last": bool(keep_last),
    }
    planner = PackPlanner(features, options, plain_too_long=isinstance(too_long, str))
    return Plan(make_recipe(planner, lengths, histogram, run, ordering))


class PackPlanner(ItemPlanner):
    """Each source is packed by itself into patterns of rows, and is one stream."""

    name = "pack"
    arranges_many = True

    @property
    def _limits(self) -> Limits:
        longest = self.options["row_length"]
        names = tuple(f"row_length={length}" for length in longest)
        return Limits(longest, names, "row_length", self.too_long)

    def items(self, data: LengthHistogram, run: Run) -> tuple[ItemTable, LengthLosses]:
        return self._limits.apply(data)

    def fit(
        self, data: LengthHistogram, passes: Passes, run: Run, in_use: ShapesInUse | None
    ) -> Streams:
        items = self.items(data, run)[0].drawn_from(passes)
        rows, sources = self._pack(items, data.order, run)
        return Streams(rows, sources, np.zeros_like(sources), self.one_shape)

    def _pack(self, items: ItemTable, order: ExampleIds, run: Run) -> tuple[ItemRows, Ints]:
        """One stream for each source that has items, and those sources."""
        items = items[np.argsort(items.source, kind="stable")]
        sources, firsts = np.unique(items.source, return_index=True)
        widths, max_rows = self.one_shape
        pool_of, packings, pools = np.empty_like(items.count), [], 0
        for first, end in pairwise([*firsts.tolist(), len(items.source)]):
            lengths, counts, place = distinct(items.lengths[first:end], items.count[first:end])
            own, packing = find_patterns(lengths, counts, widths[0], self.options["max_segments"])
            # Pools are numbered on through the sources.
            pool_of[first:end] = pools + own[place]
            packings.append(replace(packing, pools=pools + packing.pools))
            pools += own.max() + 1
        most = int(capacity(widths, run.last_budget, None, max_rows)[0])
        if most and run.remainder == "pad" and not self.mixture:
            used = len(packings[0])
            packings[0] = _loosen(packings[0], ceil_div(used, most) * run.row_multiple - used)
        rows = ItemRows.build(
            items,
            order,
            run.seed,
            pool_of=pool_of,
            repeats=np.concatenate([each.repeats for each in packings]),
            segment_edges=offsets_of(np.concatenate([each.segments for each in packings])),
            segment_pool=np.concatenate([each.pools for each in packings]),
            stream_of=np.arange(len(packings)).repeat([len(each.repeats) for each in packings]),
        )
        return rows, sources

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
        self,
        data: LengthHistogram,
        old: RowSupply,
        sources: Ints,
        cursors: Ints,
        run: Run,
        before: Self,
    ) -> tuple[RowSupply, Ints]:
        assert isinstance(old, ItemRows | LeftoverRows)
        limits = self._limits
        body = self._whole_passes(data, sources, run)
        left, order, next_pass = find_leftovers(old, cursors, sources, data, before._limits)
        items = limits.cut(left, self.features)
        head, head_stream, head_rows = None, np.full(len(sources), -1), np.zeros_like(sources)
        if len(items.count):
            head, head_sources = self._pack(items, order, run)
            head_stream[sources.searchsorted(head_sources)] = np.arange(len(head_sources))
            head_rows[head_stream >= 0] = head.stream_rows
        passed_over = examples_of(left[limits.drops(left)], order)
        rows = LeftoverRows(body, head, head_stream, head_rows, next_pass, passed_over)
        pieces = items.lengths.max(axis=1, initial=0).repeat(items.count)
        return rows, pieces

    def restart(
        self, data: LengthHistogram, old: RowSupply, sources: Ints, passes: Ints, run: Run
    ) -> RowSupply:
        body, zeros = self._whole_passes(data, sources, run), np.zeros_like(sources)
        return LeftoverRows(body, None, zeros - 1, zeros, passes, zeros[:0])

    def _whole_passes(self, data: LengthHistogram, sources: Ints, run: Run) -> ItemRows:
        items = self.items(data, run)[0]
        return self._pack(items[np.isin(items.source, sources)], data.order, run)[0]


def _loosen(packing: Packing, extra: int) -> Packing:
    """Halve up to `extra` rows, where a shard would otherwise have only filler. It adds no step."""
    if extra <= 0:
        return packing
    rows = np.split(packing.pools, packing.segments.cumsum()[:-1])
    repeats = packing.repeats.tolist()
    for number, row in enumerate(rows):  # This also visits the halves that it appends.
        halved = min(extra, repeats[number]) if len(row) > 1 else 0
        if halved:
            rows += [row[::2], row[1::2]]
            repeats += [halved, halved]
            repeats[number] -= halved
            extra -= halved
    kept = [row.tolist() for row, count in zip(rows, repeats, strict=True) if count]
    return Packing.listed(kept, [count for count in repeats if count])

"""The planner for several examples a row."""

from dataclasses import replace

import numpy as np

from agnoload.checks import PerFeature, per_feature, whole_number
from agnoload.planning.inputs.histogram import Order, take_census
from agnoload.planning.inputs.items import Limits, Stock, TooLong, distinct, take_stock
from agnoload.planning.inputs.lengths import LONGEST, LengthsLike
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.row_limit import MaxRows, RowLimit
from agnoload.planning.inputs.schedule import Schedule
from agnoload.planning.ordering.row_streams import Layout
from agnoload.planning.ordering.shape_groups import NO_LIMIT, Groups, capacity
from agnoload.planning.packing import Patterns, find_patterns
from agnoload.planning.plan import Plan
from agnoload.planning.recipe import Recipe, Remainder, Run, Sources, drawn_from, mixture_option
from agnoload.ragged import Ints, offsets_of


def pack(
    lengths: LengthsLike | Mixture,
    *,
    max_tokens: PerFeature | Schedule,
    row_length: PerFeature,
    max_segments: int | None = None,
    row_multiple: int = 1,
    max_rows: MaxRows = None,
    too_long: TooLong = "error",
    keep_last: bool = False,
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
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
    census = take_census(lengths)
    features = census.features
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
    if max_segments is not None:
        max_segments = whole_number("max_segments", max_segments)
    names = tuple(f"row_length={length}" for length in longest)
    limits = Limits(longest, names, "row_length", too_long, keep_last)
    stock, ledger = take_stock(census, limits, np.zeros(len(census.counts), bool))
    sources, passes = Sources.weigh(lengths, stock, census)
    stock = drawn_from(stock, passes)
    widths, limit = np.array([longest]), RowLimit(max_rows, features)
    allowed = limit(widths)

    present = np.unique(stock.source)
    parts = [_pack(stock[stock.source == source], widths[0], max_segments) for source in present]
    most = int(capacity(widths, run.last_budget, None, allowed)[0])
    if most and run.remainder == "pad" and not sources.names:
        used = int(parts[0].repeats.sum())
        parts[0] = _loosen(parts[0], -(-used // most) * run.row_multiple - used)
    layout = _lay_out(stock[np.argsort(stock.source, kind="stable")], parts, census.order, run.seed)
    groups = Groups.build(
        "pack",
        features,
        widths,
        stream_group=np.zeros_like(present),
        stream_source=present,
        stream_rows=layout.stream_rows,
        passes=passes,
        max_rows=allowed,
    )
    options = {
        "row_length": longest,
        "max_segments": max_segments,
        "max_rows": None if allowed[0] == NO_LIMIT else int(allowed[0]),
        "too_long": too_long,
        "keep_last": bool(keep_last),
        "mixture": mixture_option(lengths),
    }
    return Plan(Recipe(layout, groups, run, sources, ledger, census.digest, options))


def _pack(stock: Stock, widths: Ints, max_segments: int | None) -> Patterns:
    sizes, counts, place = distinct(stock.size, stock.count)
    patterns = find_patterns(sizes, counts, widths, max_segments)
    return replace(patterns, pool_of=patterns.pool_of[place])


def _loosen(patterns: Patterns, extra: int) -> Patterns:
    """Halve up to `extra` rows, where a shard would otherwise have only filler. It adds no step."""
    if extra <= 0:
        return patterns
    rows = np.split(patterns.entries, patterns.edges[1:-1])
    repeats = patterns.repeats.tolist()
    for number, row in enumerate(rows):  # also visits the halves that it appends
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


def _lay_out(stock: Stock, parts: list[Patterns], order: Order, seed: int | None) -> Layout:
    """One stream for each source's patterns. `stock` is sorted by source."""
    first_pools = offsets_of(np.array([part.pool_of.max() + 1 for part in parts]))
    numbered = list(zip(parts, first_pools[:-1], strict=True))
    return Layout.build(
        stock,
        order,
        seed,
        pool_of=np.concatenate([part.pool_of + first for part, first in numbered]),
        repeats=np.concatenate([part.repeats for part in parts]),
        entry_edges=offsets_of(np.concatenate([np.diff(part.edges) for part in parts])),
        entry_pool=np.concatenate([part.entries + first for part, first in numbered]),
        stream_of=np.repeat(np.arange(len(parts)), [len(part.repeats) for part in parts]),
    )

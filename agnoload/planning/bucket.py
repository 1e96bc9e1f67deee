"""The planner for one example a row, in a few shapes fitted to the data."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from functools import partial

import numpy as np

from agnoload.checks import PerFeature, per_feature, whole_number
from agnoload.planning.inputs.histogram import take_census
from agnoload.planning.inputs.items import Limits, Stock, TooLong, take_stock
from agnoload.planning.inputs.lengths import LONGEST, LengthsLike
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.row_limit import MaxRows, RowLimit
from agnoload.planning.inputs.schedule import Schedule
from agnoload.planning.ordering.shape_groups import NO_LIMIT, Budget, Groups, capacity, charged
from agnoload.planning.plan import Plan
from agnoload.planning.recipe import Recipe, Remainder, Run, Sources, drawn_from, mixture_option
from agnoload.planning.shaping.allocation import Allocation, allocate, allocate_freely, fill_up
from agnoload.planning.shaping.grid import Price
from agnoload.planning.shaping.halving import Capacity
from agnoload.planning.shaping.streams import lay_out_groups
from agnoload.planning.state import digest
from agnoload.ragged import Ints

# A mixture's weights, in rows an epoch, are kept as multiples of one over this.
_WEIGHT_UNIT = 1024
_SLOTS_TO_STEPS = 8


def bucket(
    lengths: LengthsLike | Mixture,
    *,
    max_tokens: PerFeature | Schedule,
    max_shapes: int | None = 16,
    row_multiple: int = 1,
    length_multiple: PerFeature = 1,
    max_rows: MaxRows = None,
    quadratic_length: int | None = None,
    min_length: PerFeature = 0,
    max_length: PerFeature | None = None,
    too_long: TooLong = "error",
    keep_last: bool = False,
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
) -> Plan:
    """Plan one example a row, in a few shapes fitted to the lengths.

    Args:
        lengths: `{feature: tokens per example}`, one array (the feature `"tokens"`), or a `mix`.
        max_tokens: the most padded slots of one global step, for each feature.
        max_shapes: the most shapes, each of which XLA compiles once. None takes as many as pay off,
            which for a mixture is 16: with more, its shares swing further over a hundred steps.
        row_multiple: row counts are multiples of this. Make it devices times microbatches, at the
            largest scale that the run should reach.
        length_multiple: padded lengths are multiples of this: 8 for tensor cores, 128 for TPUs.
        max_rows: the most rows of a global step, or a function that gives it for a
            `{feature: padded length}`.
        quadratic_length: for memory that grows with length squared. A row of length n takes
            n + n * n / quadratic_length from the budget.
        min_length: examples that are shorter in any feature are dropped, and counted.
        max_length: by default, the longest of which `row_multiple` rows fit the budget.
        too_long: what happens to longer examples. `"split"` makes full pieces and a remainder.
        keep_last: a truncated example keeps its final token, usually EOS, as its last.
        remainder: `"pad"` makes up steps with filler rows. `"drop"` leaves out, in each epoch,
            the examples that do not fill one.
        shuffle: with False, each shape takes its examples in data set order, in every epoch.
        seed: selects the order. All hosts pass the same.
        num_epochs: the length of the run; 1 by default.
        num_steps: the length of the run instead, through as many epochs as it takes.

    >>> bucket([3, 9, 4, 10, 3, 4], max_tokens=20, max_shapes=2).shapes
    [{'tokens': (2, 10)}, {'tokens': (4, 4)}]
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
    if max_shapes is not None:
        max_shapes = whole_number("max_shapes", max_shapes)
    if quadratic_length is not None:
        quadratic_length = whole_number("quadratic_length", quadratic_length)
    ones, zeros = [1] * len(features), [0] * len(features)
    grain = per_feature("length_multiple", length_multiple, features, most=LONGEST, default=ones)
    shortest = per_feature("min_length", min_length, features, least=0, default=zeros)
    limits = _limits(run, features, grain, quadratic_length, max_length, too_long, keep_last)
    stock, ledger = take_stock(census, limits, (census.sizes - shortest).min(axis=1) < 0)
    sources, passes = Sources.weigh(lengths, stock, census)
    stock = drawn_from(stock, passes)

    row_limit = RowLimit(max_rows, features)
    padded = np.maximum(-(-stock.size // np.array(grain)), 1) * np.array(grain)

    def most_rows(boxes: Ints) -> Ints:
        return capacity(boxes, run.last_budget, quadratic_length, row_limit(boxes))

    price = partial(_row_price, run.last_budget, quadratic_length)
    allocation = _allocate(stock, padded, passes, max_shapes, price, most_rows, run.row_multiple)
    widths = allocation.boxes(padded)
    trading = max_shapes is None and not sources.names
    layout, stream_group, stream_source = lay_out_groups(
        stock, allocation, census.order, run.seed, trading=trading
    )
    groups = Groups.build(
        "bucket",
        features,
        widths,
        stream_group=stream_group,
        stream_source=stream_source,
        stream_rows=layout.stream_rows,
        passes=passes,
        max_rows=row_limit(widths),
        quadratic_length=quadratic_length,
    )
    # A function cannot be compared, but what it allowed can.
    allowed = digest([widths.tolist(), groups.max_rows.tolist()])
    options = {
        "max_shapes": max_shapes,
        "length_multiple": grain,
        "max_rows": f"function {allowed}" if callable(max_rows) else row_limit.number,
        "quadratic_length": quadratic_length,
        "min_length": shortest,
        "max_length": None if max_length is None else limits.longest,
        "too_long": too_long,
        "keep_last": bool(keep_last),
        "mixture": mixture_option(lengths),
    }
    return Plan(Recipe(layout, groups, run, sources, ledger, census.digest, options))


def _limits(
    run: Run,
    features: tuple[str, ...],
    grain: tuple[int, ...],
    quadratic_length: int | None,
    max_length: PerFeature | None,
    too_long: TooLong,
    keep_last: bool,
) -> Limits:
    def charge(width: int) -> int:
        return int(charged(np.array([width]), quadratic_length)[0]) * run.row_multiple

    fitting, names = [], []
    for feature, tokens, multiple in zip(features, run.least_tokens, grain, strict=True):
        widths = range(0, min(tokens, LONGEST + multiple - 1) + 1, multiple)
        fitting.append(widths[bisect_right(widths, tokens, key=charge) - 1])
        if not fitting[-1]:
            raise ValueError(
                f"max_tokens={tokens} is too small for row_multiple={run.row_multiple} rows of "
                f"even length {multiple} in {feature!r}. Raise max_tokens, or lower row_multiple."
            )
        names.append(
            f"{fitting[-1]} tokens, the most at which max_tokens={tokens} holds "
            f"row_multiple={run.row_multiple} rows,"
        )
    if max_length is None:
        return Limits(tuple(fitting), tuple(names), "max_tokens", too_long, keep_last)
    longest = per_feature("max_length", max_length, features, default=fitting)
    for place, feature in enumerate(features):
        if not isinstance(max_length, Mapping) or feature in max_length:
            names[place] = f"max_length={longest[place]}"
    return Limits(longest, tuple(names), "max_length", too_long, keep_last)


def _row_price(budget: Budget, quadratic_length: int | None, boxes: Ints) -> Ints:
    """A row's slots, plus a part of its share of a step.

    By slots alone, a box just too long for one more `row_multiple` of rows looks as good as one
    just short enough, though its steps can leave half the budget unused.
    """
    rows = capacity(boxes, budget, quadratic_length, np.array(NO_LIMIT))
    share = min(budget.tokens) * len(budget.tokens) // np.maximum(rows, budget.row_multiple)
    price: Ints = _SLOTS_TO_STEPS * boxes.sum(axis=1) + share
    return price


def _allocate(
    stock: Stock,
    padded: Ints,
    passes: list[Fraction],
    max_shapes: int | None,
    price: Price,
    most_rows: Capacity,
    multiple: int,
) -> Allocation:
    unit = 1 if all(count in (0, 1) for count in passes) else _WEIGHT_UNIT
    weights = np.array([math.ceil(count * unit) for count in passes])[stock.source]
    if max_shapes is None and len(passes) == 1:
        allocation = allocate_freely(padded, stock.count, most_rows, multiple)
    else:
        mass = -(-stock.count * weights // unit)
        allocation = allocate(padded, stock.count, mass, max_shapes, price, most_rows, multiple)
    return fill_up(allocation, padded, weights, unit, most_rows, multiple)

"""The planner for one example a row, in a few shapes fitted to the data."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from agnoload.core.checks import PerFeature, per_feature, whole_number
from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.inputs.items import (
    ItemTable,
    LengthLosses,
    Limits,
    TooLongOption,
    check_too_long,
)
from agnoload.planning.inputs.lengths import LONGEST, LengthsLike
from agnoload.planning.inputs.measured import LengthHistogram, measure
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
    row_cost,
    shrunk,
)
from agnoload.planning.ordering.step_index import EpochEnd
from agnoload.planning.plan import Plan
from agnoload.planning.planner import (
    ItemPlanner,
    Passes,
    PlannerOptions,
    Shapes,
    ShapesInUse,
    Streams,
)
from agnoload.planning.shaping.allocation import (
    Allocation,
    allocate,
    allocate_freely,
    fill_up,
    lay_out_streams,
)
from agnoload.planning.state import digest
from agnoload.planning.tables import each_once, make_recipe

# A mixture's weights, in rows an epoch, are kept as multiples of one over this.
_WEIGHT_UNIT = 1024
# When shapes are chosen, a padded slot counts this many times as much as an unused one.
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
    too_long: TooLongOption = "error",
    keep_last: bool = False,
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
    ordering: int | None = None,
) -> Plan:
    """Plan one example a row, in a few shapes fitted to the lengths.

    `max_tokens`, `length_multiple`, `min_length` and `max_length` each take one number, or a dict
    by feature.

    Args:
        lengths: `{feature: tokens per example}`, one array (the feature `"tokens"`), or a `mix`.
        max_tokens: the most slots of one global step, padding included, for each feature.
        max_shapes: the most shapes, each of which XLA compiles once. None takes as many as pay off,
            which for a mixture is 16: with more, its shares swing further over a hundred steps.
        row_multiple: row counts are multiples of this. Make it devices times microbatches, at the
            largest scale that the run should reach.
        length_multiple: padded lengths are rounded up to multiples of this, also past `max_length`:
            8 for tensor cores, 128 for TPUs.
        max_rows: the most rows of a global step, or a function that gives it for a
            `{feature: padded length}`.
        quadratic_length: for memory that grows with length squared. A row of length n takes
            `n + n * n / quadratic_length` from the budget.
        min_length: examples that are shorter in any feature are dropped, and counted.
        max_length: the longest example. By default, the longest of which `row_multiple` rows fit
            the budget.
        too_long: a longer example is an `"error"`, or else `"drop"` drops it, `"truncate"` keeps
            its start, `"truncate_start"` keeps its end, and `"split"` makes full pieces and a
            remainder. A dict gives this by feature, with `"error"` for those that it leaves out; an
            example that one feature drops is dropped. `"split"` applies to all features or to none,
            and their lengths must be equal.
        keep_last: a truncated example keeps its final token, usually EOS, as its last.
        remainder: `"pad"` completes steps with filler rows. `"drop"` leaves out, in each epoch, the
            examples that do not fill one. In a mixture they join the next epoch, so only the last
            epoch leaves any out.
        shuffle: with False, each shape takes its examples in data set order, in every epoch.
        seed: selects the order. All hosts pass the same.
        num_epochs: the length of the run; 1 by default.
        num_steps: the length of the run instead, through as many epochs as it takes.
        ordering: the version of the rules that order examples; by default the newest. Only a
            mixture differs between 1 and 2. `resume` takes the state's ordering by itself.

    >>> bucket([3, 9, 4, 10, 3, 4], max_tokens=20, max_shapes=2).shapes
    [{'tokens': (2, 10)}, {'tokens': (4, 4)}]
    """
    histogram = measure(lengths)
    features = histogram.features
    run = Run.check(
        max_tokens, features, row_multiple, remainder, shuffle, seed, num_epochs, num_steps
    )
    if max_shapes is not None:
        max_shapes = whole_number("max_shapes", max_shapes)
    if quadratic_length is not None:
        quadratic_length = whole_number("quadratic_length", quadratic_length)
    ones, zeros = [1] * len(features), [0] * len(features)
    multiples = per_feature(
        "length_multiple", length_multiple, features, most=LONGEST, default=ones
    )
    longest = None
    if max_length is not None:
        fitting = _longest_that_fit(run, features, multiples, quadratic_length)
        longest = per_feature("max_length", max_length, features, default=fitting)
    row_limit = RowLimit(max_rows, features)
    options: PlannerOptions = {
        "max_shapes": max_shapes,
        "length_multiple": multiples,
        "max_rows": row_limit.number,
        "quadratic_length": quadratic_length,
        "min_length": per_feature("min_length", min_length, features, least=0, default=zeros),
        "max_length": longest,
        "too_long": check_too_long(too_long, keep_last, features),
        "keep_last": bool(keep_last),
    }
    unlimited = set(features) - set(max_length) if isinstance(max_length, Mapping) else set()
    planner = BucketPlanner(
        features,
        options,
        plain_too_long=isinstance(too_long, str),
        row_limit=row_limit,
        unlimited=frozenset(unlimited),
    )
    recipe = make_recipe(planner, lengths, histogram, run, ordering)
    tables = recipe.tables
    if callable(max_rows):  # A function cannot be compared or saved, but what it allowed can.
        allowed = digest([tables.widths.tolist(), tables.max_rows.tolist()])
        options["max_rows"] = f"function {allowed}"
    mixture, max_passes = tables.planner.mixture, tables.planner.max_passes
    settled = BucketPlanner(features, options, mixture, planner.plain_too_long, max_passes)
    return Plan(replace(recipe, tables=replace(tables, planner=settled)))


@dataclass(frozen=True)
class BucketPlanner(ItemPlanner):
    """Shapes are fitted to the histogram, and each source has one stream in each of its shapes.

    Attributes:
        row_limit: the `max_rows` that was passed. It is there only while `bucket` runs.
        unlimited: the features that a dict in `max_length` left out, for the wording of an error.
    """

    row_limit: RowLimit | None = None
    unlimited: frozenset[str] = frozenset()

    name = "bucket"
    even_steps = True

    def items(self, data: LengthHistogram, run: Run) -> tuple[ItemTable, LengthLosses]:
        options, given = self.options, self.options["max_length"]
        fitting = _longest_that_fit(
            run, self.features, options["length_multiple"], options["quadratic_length"]
        )
        names = [
            f"max_length={given[k]}"
            if given and feature not in self.unlimited
            else f"{fitting[k]} tokens, the most at which max_tokens={run.least_tokens[k]} holds "
            f"row_multiple={run.row_multiple} rows,"
            for k, feature in enumerate(self.features)
        ]
        option = "max_length" if given else "max_tokens"
        limits = Limits(given or fitting, tuple(names), option, self.too_long)
        return limits.apply(data, (data.lengths < options["min_length"]).any(axis=1))

    def fit(
        self, data: LengthHistogram, passes: Passes, run: Run, in_use: ShapesInUse | None
    ) -> Streams:
        items = self.items(data, run)[0].drawn_from(passes)
        multiples = np.array(self.options["length_multiple"])
        max_shapes = self.options["max_shapes"]
        padded = np.maximum(ceil_div(items.lengths, multiples), 1) * multiples
        quadratic_length, multiple = self.options["quadratic_length"], run.row_multiple
        row_limit = self.row_limit or self._row_limit_later(in_use)

        def most_rows(widths: Ints) -> Ints:
            return capacity(widths, run.last_budget, quadratic_length, row_limit(widths))

        price = partial(_row_price, run.last_budget, quadratic_length)
        unit = 1 if each_once(passes) else _WEIGHT_UNIT
        weights = np.array([math.ceil(count * unit) for count in passes])[items.source]
        counts, mass, old_groups = items.count, ceil_div(items.count * weights, unit), None
        if in_use is not None:
            # A shape that is in use counts as one more kind of example. It can be widened or merged
            # with another, but not divided, so its streams go on as they are.
            old = len(in_use.rows)
            padded = np.concatenate([padded, in_use.shapes.widths])
            counts, mass = np.append(counts, np.ones(old, int)), np.append(mass, in_use.rows + 1)
            found = allocate(padded, counts, mass, max_shapes, price, most_rows, multiple)
            widths, old_groups = found.boxes(padded), found.groups[-old:]
            allocation = Allocation(*(column[:-old] for column in found))
        else:
            if max_shapes is None and len(passes) == 1:
                allocation = allocate_freely(padded, counts, most_rows, multiple)
            else:
                allocation = allocate(padded, counts, mass, max_shapes, price, most_rows, multiple)
            allocation = fill_up(allocation, padded, weights, unit, most_rows, multiple)
            widths = allocation.boxes(padded)
        trading = max_shapes is None and not self.mixture
        rows, groups, sources = lay_out_streams(
            items, allocation, data.order, run.seed, trading=trading
        )
        if not (max_rows := row_limit(widths)).all() and in_use is not None:
            raise ValueError(
                f"The new source needs rows of {widths[max_rows.argmin()].tolist()} tokens, longer "
                "than any that the function in max_rows was asked about. Cut its examples to the "
                "plan's longest shape, or plan with a number as max_rows."
            )
        return Streams(rows, sources, groups, Shapes(widths, max_rows), old_groups)

    def _row_limit_later(self, in_use: ShapesInUse | None) -> Callable[[Ints], Ints]:
        """`max_rows` in mid-run. Of a function, only its answers for the shapes in use are known,
        and each of those is taken to hold for all shorter rows.
        """
        if not isinstance(max_rows := self.options["max_rows"], str):
            return RowLimit(max_rows, self.features)
        assert in_use is not None
        known, allowed = in_use.shapes
        return lambda widths: ((widths[:, None] <= known).all(axis=2) * allowed).max(axis=1)

    def step_rows(self, shapes: Shapes, count: Ints, budget: Budget, epoch_end: EpochEnd) -> Ints:
        """The fewest rows that still take no more steps, or that drop the fewest examples."""
        most, multiple = self.most_rows(shapes, budget), budget.row_multiple
        steps, need = shrunk(count, most, multiple)
        if epoch_end != "drop":
            return need
        fewer = np.maximum(count // (steps * multiple), 1) * multiple
        return np.where(count % fewer < count % most, fewer, most)


def _longest_that_fit(
    run: Run, features: tuple[str, ...], multiples: tuple[int, ...], quadratic_length: int | None
) -> tuple[int, ...]:
    """For each feature, the longest padded length of which every budget holds `row_multiple`."""

    def cost(width: int) -> int:
        return int(row_cost(np.array([width]), quadratic_length)[0]) * run.row_multiple

    fitting = []
    for feature, tokens, multiple in zip(features, run.least_tokens, multiples, strict=True):
        widths = range(0, min(tokens, LONGEST + multiple - 1) + 1, multiple)
        fitting.append(widths[bisect_right(widths, tokens, key=cost) - 1])
        if not fitting[-1]:
            raise ValueError(
                f"max_tokens={tokens} is too small for row_multiple={run.row_multiple} rows of "
                f"even length {multiple} in {feature!r}. Raise max_tokens, or lower row_multiple."
            )
    return tuple(fitting)


def _row_price(budget: Budget, quadratic_length: int | None, widths: Ints) -> Ints:
    """What a row of each shape costs: its slots, plus a part of its share of a step.

    By slots alone, a shape just too long for one more `row_multiple` of rows looks as good as one
    just short enough, though its steps can leave half the budget unused.
    """
    rows = capacity(widths, budget, quadratic_length, np.array(NO_LIMIT))
    share = min(budget.tokens) * len(budget.tokens) // np.maximum(rows, budget.row_multiple)
    price: Ints = _SLOTS_TO_STEPS * widths.sum(axis=1) + share
    return price

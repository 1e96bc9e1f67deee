"""Buckets with given boundaries and batch sizes, as in tf.data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from agnoload.core.checks import per_feature, whole_number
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
from agnoload.planning.inputs.options import Remainder, Run
from agnoload.planning.plan import Plan
from agnoload.planning.planner import (
    ItemPlanner,
    Passes,
    PlannerOptions,
    Shapes,
    ShapesInUse,
    Streams,
)
from agnoload.planning.shaping.allocation import Allocation, lay_out_streams
from agnoload.planning.tables import make_recipe


def bucket_by_sequence_length(
    lengths: LengthsLike | Mixture,
    *,
    bucket_boundaries: Sequence[int],
    bucket_batch_sizes: Sequence[int],
    row_multiple: int = 1,
    min_length: int = 0,
    max_length: int | None = None,
    too_long: TooLongOption = "error",
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
    ordering: int | None = None,
    truncate_to: Mapping[str, int] | None = None,
) -> Plan:
    """The buckets of `tf.data.Dataset.bucket_by_sequence_length`, as a plan.

    An example's length is that of its longest feature.

    Args:
        lengths: `{feature: tokens per example}`, one array (the feature `"tokens"`), or a `mix`.
        bucket_boundaries: exclusive upper bounds. Every feature is padded to one under its
            bucket's. The last bucket has none, and is padded to `max_length` or else to the longest
            example.
        bucket_batch_sizes: the rows of a global step, for each bucket. `rebudget` can lower them,
            but not raise them.
        row_multiple: row counts are multiples of this: devices times microbatches.
        min_length: shorter examples are dropped, and counted.
        max_length: the longest example.
        too_long: what happens to a longer one, as in `bucket`.
        remainder: `"pad"` completes a bucket's last batch with filler rows, or shares its examples
            with the one before if it would be mostly filler. `"drop"` leaves it out.
        shuffle: False turns the shuffle off, and makes the order independent of the seed.
        seed: selects the order. All hosts pass the same.
        num_epochs: the length of the run; 1 by default.
        num_steps: the length of the run instead, through as many epochs as it takes.
        ordering: as in `bucket`.
        truncate_to: `{feature: length}`, to cut some features before all else applies.

    >>> options = {"bucket_boundaries": [4], "bucket_batch_sizes": [2, 1]}
    >>> bucket_by_sequence_length([1, 3, 4, 6], **options).shapes
    [{'tokens': (1, 6)}, {'tokens': (2, 3)}]
    """
    row_multiple = whole_number("row_multiple", row_multiple)
    boundaries, sizes = _checked(bucket_boundaries, bucket_batch_sizes, row_multiple)
    histogram = measure(lengths)
    features = histogram.features
    if max_length is not None:
        max_length = whole_number("max_length", max_length, most=LONGEST)
    options: PlannerOptions = {
        "bucket_boundaries": tuple(boundaries),
        "bucket_batch_sizes": tuple(sizes),
        "min_length": whole_number("min_length", min_length, 0),
        "max_length": max_length,
        "too_long": check_too_long(too_long, False, features),
    }
    if truncate_to:
        actions = too_long.values() if isinstance(too_long, Mapping) else [too_long]
        if "split" in actions or "truncate_start" in actions:
            raise ValueError(
                f"truncate_to keeps the start of an example, but too_long={too_long!r} keeps its "
                "end too. Pass only one of the two."
            )
        unlimited = [LONGEST] * len(features)
        options["truncate_to"] = per_feature(
            "truncate_to", truncate_to, features, default=unlimited
        )
    # The budget is whatever the largest bucket takes, which is known only after fitting.
    run = Run.check(1, features, row_multiple, remainder, shuffle, seed, num_epochs, num_steps)
    planner = BoundariesPlanner(features, options, plain_too_long=isinstance(too_long, str))
    recipe = make_recipe(planner, lengths, histogram, run, ordering)
    tokens = int((recipe.tables.max_rows * recipe.tables.widths[:, 0]).max())
    return Plan(replace(recipe, run=replace(run, budgets=((tokens,) * len(features),))))


class BoundariesPlanner(ItemPlanner):
    """Each bucket that has examples is a shape group, with the batch size that it was given."""

    name = "boundaries"

    def items(self, data: LengthHistogram, run: Run) -> tuple[ItemTable, LengthLosses]:
        limit, count = self.options["max_length"] or LONGEST, len(self.features)
        names = (f"max_length={limit}",) * count
        limits = Limits((limit,) * count, names, "max_length", self.too_long)
        lengths = np.minimum(data.lengths, self.options.get("truncate_to", LONGEST))
        return limits.apply(data, lengths.max(axis=1) < self.options["min_length"], lengths)

    def fit(
        self, data: LengthHistogram, passes: Passes, run: Run, in_use: ShapesInUse | None
    ) -> Streams:
        items = self.items(data, run)[0].drawn_from(passes)
        boundaries, limit = self.options["bucket_boundaries"], self.options["max_length"]
        longest, kinds = items.lengths.max(axis=1), len(items.count)
        if in_use is not None:
            longest = np.append(longest, in_use.shapes.widths[:, 0])
        buckets = np.searchsorted(boundaries, longest, "right")
        used, groups = np.unique(buckets, return_inverse=True)
        widths = [*(boundary - 1 for boundary in boundaries), limit or longest.max()]
        padded = np.clip(widths, 1, limit or LONGEST)[used, None].repeat(len(self.features), axis=1)
        shapes = Shapes(padded, np.array(self.options["bucket_batch_sizes"])[used])
        allocation = Allocation(np.arange(kinds), groups[:kinds], items.count)
        rows, stream_group, sources = lay_out_streams(items, allocation, data.order, run.seed)
        return Streams(rows, sources, stream_group, shapes, groups[kinds:])


def _checked(
    boundaries: Sequence[int], sizes: Sequence[int], row_multiple: int
) -> tuple[list[int], list[int]]:
    boundaries = [whole_number("bucket boundary", n, most=LONGEST) for n in boundaries]
    sizes = [whole_number("bucket batch size", n, most=LONGEST) for n in sizes]
    if any(first >= second for first, second in pairwise(boundaries)):
        raise ValueError(f"bucket_boundaries={boundaries} do not rise. Sort them, each once.")
    if len(sizes) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} boundaries make {len(boundaries) + 1} buckets, but there are "
            f"{len(sizes)} batch sizes. Give one for each bucket, the unbounded last included."
        )
    if odd := [size for size in sizes if size % row_multiple]:
        raise ValueError(
            f"The batch size {odd[0]} is not a multiple of row_multiple={row_multiple}. "
            "Batch sizes are global: multiply those of one device by the number of devices."
        )
    return boundaries, sizes

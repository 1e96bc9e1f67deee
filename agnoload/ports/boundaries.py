"""Buckets with given boundaries and batch sizes, as in tf.data."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from agnoload.checks import whole_number
from agnoload.planning.inputs.histogram import take_census
from agnoload.planning.inputs.items import Limits, TooLong, take_stock
from agnoload.planning.inputs.lengths import LONGEST, LengthsLike
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.ordering.shape_groups import Groups
from agnoload.planning.plan import Plan
from agnoload.planning.recipe import Recipe, Remainder, Run, Sources, drawn_from, mixture_option
from agnoload.planning.shaping.allocation import Allocation
from agnoload.planning.shaping.streams import lay_out_groups


def bucket_by_sequence_length(
    lengths: LengthsLike | Mixture,
    *,
    bucket_boundaries: Sequence[int],
    bucket_batch_sizes: Sequence[int],
    row_multiple: int = 1,
    min_length: int = 0,
    max_length: int | None = None,
    too_long: TooLong = "error",
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
) -> Plan:
    """The buckets of `tf.data.Dataset.bucket_by_sequence_length`, as a plan.

    An example's length is that of its longest feature, for `min_length` too. Boundaries are
    exclusive upper bounds, and every feature is padded to one under its bucket's. The last bucket
    has no boundary, and is padded to `max_length` or else to the longest example. Batch sizes are
    of the global step. The other options are those of `bucket`.

    >>> options = {"bucket_boundaries": [4], "bucket_batch_sizes": [2, 1]}
    >>> bucket_by_sequence_length([1, 3, 4, 6], **options).shapes
    [{'tokens': (1, 6)}, {'tokens': (2, 3)}]
    """
    row_multiple = whole_number("row_multiple", row_multiple)
    boundaries, sizes = _checked(bucket_boundaries, bucket_batch_sizes, row_multiple)
    census = take_census(lengths)
    features, min_length = census.features, whole_number("min_length", min_length, 0)
    limit = LONGEST if max_length is None else whole_number("max_length", max_length, most=LONGEST)
    names = (f"max_length={limit}",) * len(features)
    limits = Limits((limit,) * len(features), names, "max_length", too_long, keep_last=False)
    stock, ledger = take_stock(census, limits, census.sizes.max(axis=1) < min_length)
    sources, passes = Sources.weigh(lengths, stock, census)
    stock = drawn_from(stock, passes)

    longest = stock.size.max(axis=1)
    used, group = np.unique(np.searchsorted(boundaries, longest, "right"), return_inverse=True)
    last = longest.max() if max_length is None else limit
    widths = np.clip([*(boundary - 1 for boundary in boundaries), last], 1, limit)[used]
    rows = np.array(sizes)[used]
    run = Run.check(
        "max_tokens",
        int((rows * widths).max()),
        features,
        row_multiple=row_multiple,
        remainder=remainder,
        shuffle=shuffle,
        seed=seed,
        num_epochs=num_epochs,
        num_steps=num_steps,
    )
    allocation = Allocation(np.arange(len(group)), group, stock.count)
    layout, stream_group, stream_source = lay_out_groups(stock, allocation, census.order, run.seed)
    groups = Groups.build(
        "boundaries",
        features,
        np.repeat(widths[:, None], len(features), axis=1),
        stream_group=stream_group,
        stream_source=stream_source,
        stream_rows=layout.stream_rows,
        passes=passes,
        max_rows=rows,
    )
    options = {
        "bucket_boundaries": boundaries,
        "bucket_batch_sizes": sizes,
        "min_length": min_length,
        "max_length": None if max_length is None else limit,
        "too_long": too_long,
        "mixture": mixture_option(lengths),
    }
    return Plan(Recipe(layout, groups, run, sources, ledger, census.digest, options))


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

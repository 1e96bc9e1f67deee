"""Where to search, as told by a draft plan."""

from typing import Any

import numpy as np

from agnoload.batching.batches import Batches
from agnoload.checks import per_feature

# The share of examples that may be shorter than the ladder's first length.
_SHORT_SHARE = 0.1


def search_options(batches: Batches, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `fit_budget`: those `given`, and the rest from the plan of `batches`."""
    plan = batches.plan
    recipe, features = plan._recipe, plan.features
    if recipe.groups.rule == "fixed":
        raise ValueError(
            "A plan from `fixed` has no lengths to fit. Pass batches of a plan from `bucket` or "
            "`pack`, with any budget."
        )
    longest = tuple(recipe.groups.widths.max(axis=0).tolist())
    start = max(longest)
    if recipe.groups.rule != "pack":
        stock = recipe.layout.stock
        sizes = stock.size.max(axis=1)
        order = np.argsort(sizes)
        ends = np.cumsum(stock.count[order])
        start = max(int(sizes[order[ends.searchsorted(ends[-1] * _SHORT_SHARE)]]), 1)
    if given.get("max_length") is not None:
        longest = per_feature("max_length", given["max_length"], features, default=longest)
    grains = recipe.options.get("length_multiple", [1] * len(features))
    return {
        "start_length": start,
        "row_multiple": plan._timeline.phases[-1].budget.row_multiple,
        "length_multiple": dict(zip(features, grains, strict=True)),
        **given,
        "max_length": dict(zip(features, longest, strict=True)),
    }

"""Takes the options of the search from a *draft*: a plan of the same data, with any budget."""

from typing import Any

from agnoload.batching.batches import Batches
from agnoload.core.checks import per_feature
from agnoload.planning.plan import short_length

# The share of examples that may be shorter than the first length that is tried.
_SHORT_SHARE = 0.1


def search_options(batches: Batches, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `fit_budget`: those `given`, and the rest from the plan of `batches`."""
    outline, features = batches.plan.outline, batches.plan.features
    if not outline.knows_lengths:
        raise ValueError(
            "A plan from `fixed` has no lengths to fit. Pass batches of a plan from `bucket`, "
            "`pack` or `chunk`, with any budget."
        )
    longest = outline.longest
    if given.get("max_length") is not None:
        longest = per_feature("max_length", given["max_length"], features, default=longest)
    return {
        "start_length": short_length(batches.plan, _SHORT_SHARE),
        "row_multiple": outline.row_multiple,
        "length_multiple": dict(zip(features, outline.length_multiple, strict=True)),
        **given,
        "max_length": dict(zip(features, longest, strict=True)),
    }

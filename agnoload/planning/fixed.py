"""The planner for a fixed number of examples a step."""

import numpy as np

from agnoload.core.checks import whole_number
from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.inputs.items import ItemTable, LengthLosses
from agnoload.planning.inputs.lengths import SourceSizes
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.options import NO_LIMIT, Budget, Remainder, Run, Schedule
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.plan import Plan
from agnoload.planning.planner import Passes, Planner, Shapes, ShapesInUse, Streams, Survey
from agnoload.planning.state import digest
from agnoload.planning.tables import make_recipe

_FEATURES = ("examples",)


def fixed(
    num_examples: int | Mixture,
    *,
    batch_size: int | Schedule,
    row_multiple: int = 1,
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
    ordering: int | None = None,
) -> Plan:
    """Plan `batch_size` examples a global step. It needs no lengths, and no memory for examples.

    Steps have the one feature `"examples"`, in which every example has length 1. If the source has
    `lengths`, or is a list, `Batches` pads sequences to the longest in the data set. Otherwise
    every feature must have one shape, and is stacked.

    Args:
        num_examples: the size of the data set, or a `mix`.
        batch_size: the examples of one global step.
        row_multiple: the number of rows is a multiple of this: devices times microbatches.
        remainder: `"pad"` completes an epoch's last step with filler rows; where that would be over
            half of it, the last two steps share what is left. `"drop"` leaves that step out.
        shuffle: False turns the shuffle off, and makes the order independent of the seed.
        seed: selects the order. All hosts pass the same.
        num_epochs: the length of the run; 1 by default.
        num_steps: the length of the run instead, through as many epochs as it takes.
        ordering: as in `bucket`.

    >>> [step.indices.tolist() for step in fixed(9, batch_size=4, shuffle=False)]
    [[0, 1, 2, 3], [4, 5, 6], [7, 8]]
    """
    run = Run.check(
        batch_size,
        _FEATURES,
        row_multiple,
        remainder,
        shuffle,
        seed,
        num_epochs,
        num_steps,
        "batch_size",
    )
    if run.unit == "tokens":
        raise ValueError(
            "The schedule has unit='tokens', but a fixed plan knows no lengths. "
            "Divide the thresholds by the sequence length, and pass unit='examples'."
        )
    sizes = FixedPlanner.measure(num_examples)
    return Plan(make_recipe(FixedPlanner(_FEATURES, {}), num_examples, sizes, run, ordering))


class FixedPlanner(Planner[SourceSizes]):
    """Each source is one stream of examples that all count as length 1."""

    name = "fixed"
    budget_name = "batch_size"
    knows_lengths = False

    @staticmethod
    def measure(lengths: int | Mixture) -> SourceSizes:
        if isinstance(lengths, Mixture):
            sizes, amounts = tuple(lengths.sizes()), tuple(lengths.amounts())
            return SourceSizes(_FEATURES, sizes, amounts, digest([sizes, amounts]))
        sizes = (whole_number("num_examples", lengths, most=2**48),)
        return SourceSizes(_FEATURES, sizes, sizes, digest([sizes, []]))

    def survey(self, data: SourceSizes, run: Run) -> Survey:
        total = sum(data.sizes)
        losses = LengthLosses(examples=total, tokens=(total,), tokens_lost=(0,))
        return Survey(list(data.sizes), list(data.amounts), losses)

    def fit(
        self, data: SourceSizes, passes: Passes, run: Run, in_use: ShapesInUse | None
    ) -> Streams:
        sources, ones = np.arange(len(data.sizes)), np.ones((len(data.sizes), 1), np.int64)
        items = ItemTable.whole(sources, np.array(data.sizes), ones).drawn_from(passes)
        rows = ItemRows.one_a_row(items, None, run.seed, stream_of=np.arange(len(items.count)))
        shapes = Shapes(ones[:1], np.array([NO_LIMIT]))
        return Streams(rows, items.source, np.zeros_like(items.source), shapes)

    def most_rows(self, shapes: Shapes, budget: Budget) -> Ints:
        (size,), multiple = budget.tokens, budget.row_multiple
        if size % multiple:
            raise ValueError(
                f"batch_size={size} is not a multiple of row_multiple={multiple}. "
                f"Pass one that is, such as {ceil_div(size, multiple) * multiple}."
            )
        return np.array([size])

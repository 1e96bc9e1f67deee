"""The planner for a fixed number of examples a step."""

import numpy as np

from agnoload.checks import whole_number
from agnoload.planning.inputs.items import Ledger, Stock
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.schedule import Schedule
from agnoload.planning.ordering.row_streams import Layout
from agnoload.planning.ordering.shape_groups import Groups
from agnoload.planning.plan import Plan
from agnoload.planning.recipe import Recipe, Remainder, Run, Sources, drawn_from, mixture_option
from agnoload.planning.state import digest
from agnoload.ragged import offsets_of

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
) -> Plan:
    """Plan `batch_size` examples a global step. It needs no lengths, and no memory for examples.

    Steps have the one feature `"examples"`, in which every example has length 1. An epoch's last
    step is made up with filler rows; where that would be over half of it, the last two steps share
    what is left. The other options are those of `bucket`.

    >>> [step.indices.tolist() for step in fixed(9, batch_size=4, shuffle=False)]
    [[0, 1, 2, 3], [4, 5, 6], [7, 8]]
    """
    run = Run.check(
        "batch_size",
        batch_size,
        _FEATURES,
        row_multiple=row_multiple,
        remainder=remainder,
        shuffle=shuffle,
        seed=seed,
        num_epochs=num_epochs,
        num_steps=num_steps,
    )
    if run.unit == "tokens":
        raise ValueError(
            "The schedule has unit='tokens', but a fixed plan knows no lengths. "
            "Divide the thresholds by the sequence length, and pass unit='examples'."
        )
    if isinstance(num_examples, Mixture):
        sizes, identity = np.array(num_examples.sizes()), num_examples.amounts()
    else:
        sizes, identity = np.array([whole_number("num_examples", num_examples, most=2**48)]), []
    zeros, ones = np.zeros_like(sizes), np.ones((len(sizes), 1), np.int64)
    firsts = offsets_of(sizes)[:-1]
    stock = Stock(np.arange(len(sizes)), firsts, sizes, zeros, sizes, zeros, ones, ones)
    sources, passes = Sources.weigh(num_examples, stock)
    stock = drawn_from(stock, passes)
    each = np.arange(len(stock.count))
    layout = Layout.one_a_row(stock, None, run.seed, stream_of=each)
    groups = Groups.build(
        "fixed",
        _FEATURES,
        ones[:1],
        stream_group=np.zeros_like(each),
        stream_source=stock.source,
        stream_rows=stock.count,
        passes=passes,
    )
    ledger = Ledger(examples=sum(sources.sizes), tokens=(sum(sources.sizes),), tokens_lost=(0,))
    options = {"mixture": mixture_option(num_examples)}
    return Plan(
        Recipe(layout, groups, run, sources, ledger, digest([sources.sizes, identity]), options)
    )

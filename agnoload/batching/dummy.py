"""Made-up steps, for trying a shape before any data is read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agnoload.core.checks import whole_number
from agnoload.planning.plan import Plan
from agnoload.planning.step import Shape, Step, count_tokens, rows_of


def checked_shape(plan: Plan, shape: Any) -> Shape:
    pairs = isinstance(shape, Mapping) and all(np.shape(size) == (2,) for size in shape.values())
    if not pairs or set(shape) != set(plan.features) or len({r for r, _ in shape.values()}) > 1:
        raise ValueError(
            f"shape={shape!r} is no shape for these batches. Pass (rows, length) for each "
            f"feature, with equal rows, as in {plan.shapes[0]}."
        )
    rows = whole_number("rows", rows_of(shape))
    return {name: (rows, whole_number("length", shape[name][1])) for name in plan.features}


def full_step(shape: Shape) -> Step:
    """A global step whose rows are each one example of full length: the worst case for memory."""
    rows = rows_of(shape)
    lengths = {name: np.full(rows, width) for name, (_, width) in shape.items()}
    tokens, next_tokens = count_tokens(lengths)
    return Step(
        number=-1,
        epoch=0,
        shape=shape,
        indices=np.full(rows, -1),
        rows=np.arange(rows),
        starts=dict.fromkeys(shape, np.zeros(rows, np.int64)),
        lengths=lengths,
        source_lengths=lengths,
        num_tokens=tokens,
        num_next_tokens=next_tokens,
        num_examples=rows,
        sources=np.zeros(rows, np.int64),
        passes=np.zeros(rows, np.int64),
    )

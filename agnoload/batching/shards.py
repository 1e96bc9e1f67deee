"""The part of every step that one host reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agnoload.core.checks import whole_number
from agnoload.planning.plan import Plan, row_counts_by_multiple
from agnoload.planning.step import Shape, check_shard, rows_of

Shard = tuple[int | Sequence[int], int]


def checked_shard(plan: Plan, shard: Any) -> Shard:
    if not isinstance(shard, Sequence) or len(shard) != 2 or np.size(shard[0]) == 0:
        raise ValueError(f"shard={shard!r} names no shard. Pass (index, count), such as (0, 8).")
    # After a rebudget onto other hosts, the steps before it need not divide among the new ones.
    eras = row_counts_by_multiple(plan)
    count = whole_number("shard count", shard[1])
    rows = next((era for era in eras if all(n % count == 0 for n in era)), eras[-1])
    if np.ndim(shard[0]) == 0:
        return check_shard(shard[0], count, rows)
    return tuple(check_shard(index, count, rows)[0] for index in shard[0]), count


def local_shape(shape: Shape, shard: Shard) -> Shape:
    """The shape of one shard's rows of a step.

    >>> local_shape({"tokens": (8, 50)}, ((0, 3), 4))
    {'tokens': (4, 50)}
    """
    rows = rows_of(shape) // shard[1] * int(np.size(shard[0]))
    return {name: (rows, width) for name, (_, width) in shape.items()}

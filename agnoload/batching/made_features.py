"""Features that a source does not hold, and that are made from those it does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.core.ragged import Ragged, merge_columns, offsets_of
from agnoload.planning.plan import Plan

JOIN_MASK = "loss_mask"


@dataclass(frozen=True)
class MadeFeature:
    """`make` takes the columns of the sequences named in `inputs`, and gives the feature's."""

    inputs: tuple[str, ...]
    make: Callable[..., Ragged]


def joined_features(join: Sequence[str], plan: Plan) -> dict[str, MadeFeature]:
    """The planned feature as the sequences of `join` end to end, and a mask of the last of them."""
    if isinstance(join, str) or len(join) < 2:
        raise ValueError(f"join={join!r} joins nothing. Pass names, such as ['inputs', 'targets'].")
    if len(plan.features) > 1 or not plan.outline.knows_lengths:
        raise ValueError(
            f"join makes one sequence, but the plan has {list(plan.features)}. Plan with bucket, "
            f"pack or chunk, by the sum of the lengths of {list(join)}."
        )
    return {
        plan.features[0]: MadeFeature(tuple(join), end_to_end),
        JOIN_MASK: MadeFeature(tuple(join), _mask_of_last),
    }


def declared_masks(parts: Sequence[Any]) -> dict[str, str]:
    found = (getattr(part, "loss_masks", None) for part in parts)
    return {k: v for masks in found if isinstance(masks, Mapping) for k, v in masks.items()}


def end_to_end(*columns: Ragged) -> Ragged:
    """Each example's sequences, joined.

    >>> first, second = Ragged.of([[1, 2], [3]]), Ragged.of([[8], [9]])
    >>> end_to_end(first, second).flatten().tolist()
    [1, 2, 8, 3, 9]
    """
    if len(columns) == 1:
        return columns[0]
    count, size = len(columns), len(columns[0].lengths)
    merged = merge_columns(columns, [np.arange(size) * count + k for k in range(count)])
    assert isinstance(merged, Ragged)  # as its parts are
    lengths = merged.lengths.reshape(size, count).sum(axis=1)
    return Ragged(merged.flatten(), offsets_of(lengths)[:-1], lengths)


def _mask_of_last(*columns: Ragged) -> Ragged:
    return end_to_end(*(filled(0, column) for column in columns[:-1]), filled(1, columns[-1]))


def filled(value: int, like: Ragged) -> Ragged:
    """Sequences as long as those of `like`. They all share one run of values."""
    values = np.full(like.lengths.max(initial=0), value, np.int32)
    return Ragged(values, np.zeros_like(like.lengths), like.lengths)

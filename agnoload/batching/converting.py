"""Giving values the dtype of their feature, without changing an integer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.examples import shape_mismatch
from agnoload.batching.schema import Feature
from agnoload.core.ragged import Ints, Ragged, offsets_of
from agnoload.planning.step import Step


def narrowed(column: Ragged, dtype: np.dtype[Any]) -> Ragged | None:
    """A column of wider integers in this dtype, or None unless all its values fit."""
    wide = column.values
    if wide.dtype.kind not in "iu" or dtype.kind != "i":
        return None
    narrow = wide.astype(dtype)
    return Ragged(narrow, column.starts, column.lengths) if (narrow == wide).all() else None


def converted(
    values: NDArray[Any], name: str, feature: Feature, step: Step, lengths: Ints | None = None
) -> NDArray[Any]:
    """`values` in the feature's dtype, if that changes no integer. `lengths` is for sequences."""

    def example(row: int) -> int:
        entry = row if lengths is None else offsets_of(lengths).searchsorted(row, "right") - 1
        return int(step.indices[entry])

    if len(values) and values.shape[1:] != feature.trailing:
        shapes = values.shape[1:], feature.trailing
        raise ValueError(shape_mismatch(name, example(0), *shapes, lengths is not None))
    with np.errstate(invalid="ignore"):
        result = values.astype(feature.dtype, copy=False)
    if feature.dtype.kind in "biu" and not np.can_cast(values.dtype, feature.dtype):
        changed = result != values
        if changed.any():
            at = tuple(np.argwhere(changed)[0])
            raise ValueError(
                f"Example {example(at[0])} has the value {values[at]} in {name!r}, which does not "
                f"fit {feature.dtype}. Pass dtypes={{{name!r}: np.{values.dtype}}}."
            )
    return result

"""What each feature of a source is: planned, aligned with a planned one, or one value an example.

All hosts must agree, even one whose rows are all filler. So this is decided once, from a few
examples that the plan alone picks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agnoload.batching.reading import Reader, as_array, shape_mismatch


@dataclass(frozen=True)
class Feature:
    """How one feature of the source is laid out in a batch.

    Attributes:
        follows: the planned feature whose lengths it has, or None for a per-example value.
        dtype: its type in the batch.
        trailing: the shape of one token, or of one example's value.
        pad: what padding and filler hold.
    """

    follows: str | None
    dtype: np.dtype[Any]
    trailing: tuple[int, ...]
    pad: Any


@dataclass(frozen=True)
class Schema:
    """What the batches of a run hold. Adapters get it from `batches.schema`.

    Attributes:
        features: the features that are read from the source, in sorted order.
        planned: the features whose padded lengths are in `batches.shapes`.
        id_type: the type of `example_ids`.
    """

    features: Mapping[str, Feature]
    planned: tuple[str, ...]
    id_type: np.dtype[Any]

    @property
    def per_example_keys(self) -> set[str]:
        """The keys whose arrays have no axis of tokens, so that only their rows can be sharded."""
        values = (name for name, feature in self.features.items() if feature.follows is None)
        return {"example_ids", "example_starts", *values}


class Samples:
    """A few examples that the plan picks for their different lengths. Each is read when needed."""

    def __init__(self, reader: Reader, ids: Sequence[int]) -> None:
        self.ids, self._reader = ids, reader
        self._read = {ids[0]: reader.example(ids[0])}
        self.names = list(self._read[ids[0]])

    def array(self, name: str, number: int) -> NDArray[Any]:
        if number not in self._read:
            self._read[number] = self._reader.example(number)
        return as_array(self._read[number], number, name)

    def first(self, name: str) -> NDArray[Any]:
        """A value with something in it, if there is one: an empty list does not tell its dtype."""
        arrays = (self.array(name, number) for number in self.ids)
        return next((array for array in arrays if array.size), self.array(name, self.ids[0]))

    def shapes(self, name: str) -> list[tuple[int, ...]]:
        return [self.array(name, number).shape for number in self.ids]


def find_features(
    samples: Samples,
    planned: Sequence[str],
    names: Sequence[str],
    aligned: Mapping[str, str | None],
    pad_value: float | Mapping[str, float],
    dtypes: Mapping[str, DTypeLike],
) -> dict[str, Feature]:
    pads = pad_value if isinstance(pad_value, Mapping) else dict.fromkeys(names, pad_value)
    for option, given in (("aligned", aligned), ("pad_value", pads), ("dtypes", dtypes)):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(
                f"{option} names the unknown feature {unknown[0]!r}. Batches hold {list(names)}."
            )
    features = {}
    for name in names:
        sample = samples.first(name)
        follows = name if name in planned else _follows(samples, name, planned, aligned)
        if follows and not sample.ndim:
            raise ValueError(
                f"{name!r} is a single number in example {samples.ids[0]}, so it has no length. "
                "Plan and align sequences only."
            )
        is_tokens = follows and sample.ndim == 1 and (sample.dtype.kind in "iu" or not sample.size)
        # Stores hold tokens as uint16 or less, which embeddings reject, and JAX has no int64.
        dtype = np.dtype(
            dtypes.get(name, np.int32 if is_tokens else sample.dtype.newbyteorder("="))
        )
        trailing = sample.shape[1:] if follows else sample.shape
        features[name] = Feature(follows, dtype, trailing, _pad(name, pads.get(name, 0), dtype))
    return features


def _follows(
    samples: Samples, name: str, planned: Sequence[str], aligned: Mapping[str, str | None]
) -> str | None:
    if name in aligned:
        if aligned[name] is not None and aligned[name] not in planned:
            raise ValueError(
                f"{name!r} is aligned with {aligned[name]!r}, which the plan does not have. "
                f"Align it with one of {list(planned)}, or leave it out with features=[...]."
            )
        return aligned[name]
    if not samples.first(name).ndim:
        return None
    shapes = samples.shapes(name)
    for other in planned:
        if [shape[:1] for shape in samples.shapes(other)] == [shape[:1] for shape in shapes]:
            return other
    for number, shape in zip(samples.ids, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(shape_mismatch(name, number, shape, shapes[0], False))
    return None


def _pad(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    given = np.asarray(value)
    if given.ndim == 0 and given.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            pad = given.astype(dtype)
        if dtype.kind not in "biu" or pad.item() == given.item():
            return pad[()]
    raise ValueError(
        f"pad_value={value!r} does not fit {name!r}, which is {dtype}. "
        "Give pad values by feature, as a dict, or set its type in dtypes={...}."
    )

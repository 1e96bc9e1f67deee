"""`write_store`: any stream of examples, checked and gathered into columns for a store."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ragged, offsets_of
from agnoload.core.source import (
    Source,
    masks_in,
)
from agnoload.files.access import Access
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.writing import scratch_folder
from agnoload.formats.store.arrays import BLOCK_BYTES, ShardWriter, exact_dtype
from agnoload.formats.store.folder import check_folder, explain_full_disk, publish
from agnoload.formats.store.manifest import DTYPES
from agnoload.formats.store.reader import Store

BLOCK_EXAMPLES = 4096


def write_store(
    path: PathLike | Location,
    examples: Iterable[Mapping[str, Any]],
    *,
    aligned: Mapping[str, str] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """Write examples to the folder `path` in bounded memory, and return the opened store.

    A feature is a sequence of numbers, shape [length, ...], or one number an example. Flat
    integer sequences are stored in the narrowest dtype that holds them; all else keeps its dtype.

    `aligned={"loss_mask": "tokens"}` says that one feature always has the length of another, so
    that only the other is planned. If `examples` is a source, the store keeps what it knows
    of that, and its masks stay masks under any name.

    The store appears whole or not at all. One that is there already is replaced only with
    `overwrite=True`, and stays as it is if writing fails.

    `path` may be a URL, for which `storage_options` are as in `open_source`. The store is then
    written in the local cache folder, and uploaded.
    """
    if isinstance(examples, Mapping):
        raise ValueError(
            "examples is one dict, and should be an iterable with a dict for each example. "
            'For a dict of columns, pass ({"tokens": row} for row in columns["tokens"]).'
        )
    if not isinstance(aligned, Mapping | None):
        raise ValueError(f"aligned={aligned!r} should be a dict like {{'loss_mask': 'tokens'}}.")
    source = examples if isinstance(examples, Source) and len(examples) else None
    roles = {name: field.role for name, field in masks_in(source.fields).items()} if source else {}
    aligned = {**(source.aligned if source else {}), **(aligned or {})}
    folder = locate(path, Access(storage_options=storage_options))
    check_folder(folder, overwrite=overwrite)
    with explain_full_disk(folder, "and write it again"), scratch_folder(folder) as scratch:
        writer = ShardWriter(scratch, aligned)
        for columns in _blocks(examples, aligned):
            writer.append(columns)
        if not writer.num_examples:
            raise ValueError(
                f"There are no examples to write to {folder}. Was the iterator used up before?"
            )
        publish(folder, writer, overwrite=overwrite, roles=roles)
    return Store(folder)


class _Feature:
    """The values of one feature that wait to be written, and the form they all must have."""

    def __init__(self, name: str, first: Any) -> None:
        self.name = name
        self.is_sequence = self._numbers(first, 0).ndim > 0
        self.trailing: tuple[int, ...] | None = None
        self.arrays: list[NDArray[Any]] = []
        self.lengths: list[int] = []
        # An empty list has no dtype or trailing shape, so such values only count if all are empty.
        self.empty: NDArray[Any] = np.zeros(0, np.uint8)

    def _numbers(self, value: Any, number: int) -> NDArray[Any]:
        try:
            array = np.asarray(value).copy()  # The caller may fill the same buffer again.
            if array.dtype.kind in "biu" or array.dtype.name in DTYPES:
                return array
        except (ValueError, TypeError):
            pass
        raise ValueError(
            f"{self.name!r} of example {number} is {repr(value)[:60]}, and a store holds only "
            "numbers and rectangular arrays of them (bool, integers, or floats, up to 64 bits). "
            "Tokenise or convert this feature, or leave it out."
        )

    def add(self, value: Any, number: int) -> int:
        """Take the value of example `number`, and return its size in bytes."""
        array = self._numbers(value, number)
        if self.is_sequence != (array.ndim > 0):
            kinds = ("one number", "a sequence")
            raise ValueError(
                f"{self.name!r} is {kinds[array.ndim > 0]} in example {number} but "
                f"{kinds[self.is_sequence]} in example 0. Give it the same form in all."
            )
        if not self.is_sequence:
            self.arrays.append(array[None])
            return array.nbytes
        self.lengths.append(len(array))
        if array.shape != (0,):
            if self.trailing is None:
                self.trailing = array.shape[1:]
            if array.shape[1:] != self.trailing or 0 in self.trailing:
                raise ValueError(
                    f"{self.name!r} of example {number} has the shape {array.shape}, and the "
                    f"feature's trailing dimensions are {self.trailing}. Only the first dimension "
                    "may vary or be 0: transpose the feature, or pad the others."
                )
        if len(array):
            self.arrays.append(array)
        elif array.ndim > 1 or (self.trailing is None and hasattr(value, "dtype")):
            self.empty = array
        return array.nbytes

    def _joined(self) -> NDArray[Any]:
        joined = np.concatenate(self.arrays)
        if joined.dtype.kind != "f":
            return joined
        # NumPy makes floats of integers that meet floats, and of uint64 that meets int64.
        integers = [array for array in self.arrays if array.dtype.kind != "f"]
        if not integers:
            return joined
        low, high = min(int(a.min()) for a in integers), max(int(a.max()) for a in integers)
        dtype = exact_dtype(self.name, low, high, with_floats=len(integers) < len(self.arrays))
        return np.concatenate(self.arrays, dtype=dtype, casting="unsafe")

    def take(self) -> Ragged | NDArray[Any]:
        values = self._joined() if self.arrays else self.empty
        lengths = np.array(self.lengths, np.int64)
        self.arrays, self.lengths = [], []
        return Ragged(values, offsets_of(lengths)[:-1], lengths) if self.is_sequence else values


def _blocks(
    examples: Iterable[Mapping[str, Any]], aligned: Mapping[str, str]
) -> Iterator[dict[str, Ragged | NDArray[Any]]]:
    features: dict[str, _Feature] = {}
    count = size = 0
    for number, example in enumerate(examples):
        if not isinstance(example, Mapping) or not example:
            raise ValueError(
                f"Example {number} is {repr(example)[:60]}, and should be a dict of features, "
                "such as {'tokens': [5, 8, 2]}."
            )
        features = features or _features_of(example, aligned)
        if example.keys() != features.keys():
            raise ValueError(
                f"Example {number} has the features {list(example)}, but example 0 has "
                f"{list(features)}. Give all examples the same ones."
            )
        for name, feature in features.items():
            size += feature.add(example[name], number)
        for name, leader in aligned.items():
            if features[name].lengths[-1] != features[leader].lengths[-1]:
                raise ValueError(
                    f"Example {number} has {features[name].lengths[-1]} values in {name!r} and "
                    f"{features[leader].lengths[-1]} in {leader!r}, which are said to be aligned. "
                    f"Give them one length, or take {name!r} out of aligned."
                )
        count += 1
        if count == BLOCK_EXAMPLES or size >= BLOCK_BYTES:
            yield {name: feature.take() for name, feature in features.items()}
            count = size = 0
    if count:
        yield {name: feature.take() for name, feature in features.items()}


def _features_of(first: Mapping[str, Any], aligned: Mapping[str, str]) -> dict[str, _Feature]:
    for name in first:
        if not isinstance(name, str):
            raise ValueError(f"The feature name {name!r} is not a string. Rename it.")
    features = {name: _Feature(name, value) for name, value in first.items()}
    sequences = [name for name, feature in features.items() if feature.is_sequence]
    for name, leader in aligned.items():
        if name not in sequences or leader not in sequences or leader in aligned:
            raise ValueError(
                f"aligned has {name!r}: {leader!r}. It should map one sequence feature to another "
                f"that is not itself aligned. The sequence features are {sequences}."
            )
    return features

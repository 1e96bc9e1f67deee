"""An array inside a file, of which a format reads a few runs at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agnoload.core.ragged import Ints, Ragged, offsets_of
from agnoload.extents import Layout
from agnoload.files.memory_map import read_ahead
from agnoload.files.open_files import DataFile
from agnoload.files.remote.url import Pending, Span


@dataclass(frozen=True)
class FileArray:
    """Runs are counted along the first axis, and the caller checks that they lie within it."""

    file: DataFile
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0  # The byte of the file at which the array starts.

    def __len__(self) -> int:
        return self.shape[0]

    def whole(self) -> NDArray[Any]:
        """A read-only view of the array. For a file in a bucket, this fetches all of it."""
        self.file.check_not_cut()
        return self.file.array(self.dtype, self.shape, offset=self.offset)

    def take(self, starts: Ints, lengths: Ints) -> Ragged:
        """Each `array[start : start + length]`. From a local file nothing is copied."""
        if self.file.is_remote:
            return take_from([self], np.zeros(len(starts), np.int64), starts, lengths, self.dtype)
        return Ragged(self.whole(), starts, lengths)

    def will_take(self, starts: Ints, lengths: Ints) -> None:
        """Start fetching these runs, without waiting for them."""
        if self.file.is_remote:
            will_take_from([self], np.zeros(len(starts), np.int64), starts, lengths)
        else:
            read_ahead(self.whole(), starts, lengths)


def pinned_layout(
    values: FileArray, offsets: FileArray | None = None, *, unit: int = 1, is_sequence: bool = True
) -> Layout | None:
    """The layout of arrays in local files, or None if their maps cannot be kept."""
    files = [values.file, *([offsets.file] if offsets else [])]
    try:
        if not all(file.pin() for file in files):
            return None
    except FileNotFoundError:  # The format knows better what that means, and will say so.
        return None
    return Layout(
        values=values.whole(),
        offsets=offsets.whole() if offsets else None,
        unit=unit,
        is_sequence=is_sequence,
        checks=[file.check_not_cut for file in files],
    )


Numbered = Sequence[FileArray] | Mapping[int, FileArray]
"""Arrays with the same trailing dimensions, numbered from 0."""


def take_from(
    arrays: Numbered, numbers: Ints, starts: Ints, lengths: Ints, dtype: DTypeLike
) -> Ragged:
    """Copy run i from `arrays[numbers[i]]`, for every i. Remote runs are all fetched at once."""
    needed = {number: arrays[number] for number in set(numbers.tolist())}
    if not any(array.file.is_remote for array in needed.values()):
        maps = {number: array.whole() for number, array in needed.items()}
        runs = zip(numbers.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        parts = [maps[number][start:end] for number, start, end in runs]
        values = np.concatenate(parts or [np.empty((0, *arrays[0].shape[1:]), dtype)], dtype=dtype)
        return Ragged(values, offsets_of(lengths)[:-1], lengths)
    pieces: list[Any] = [b""] * len(numbers)
    waiting: list[tuple[int, Pending]] = []
    by_array = _spans(arrays, numbers, starts, lengths)
    for number, (places, spans) in by_array.items():
        waiting += zip(places, arrays[number].file.start_reading(spans), strict=True)
    for place, pending in waiting:
        pieces[place] = pending()
    for number, (places, _) in by_array.items():
        if (stored := arrays[number].dtype) != dtype:
            for place in places:
                pieces[place] = np.frombuffer(pieces[place], stored).astype(dtype).data
    offsets = offsets_of(lengths)
    values = np.frombuffer(b"".join(pieces), dtype).reshape(offsets[-1], *arrays[0].shape[1:])
    return Ragged(values, offsets[:-1], lengths)


def will_take_from(arrays: Numbered, numbers: Ints, starts: Ints, lengths: Ints) -> None:
    """Start fetching what `take_from` will be asked for, without waiting for it."""
    for number, (_, spans) in _spans(arrays, numbers, starts, lengths).items():
        arrays[number].file.will_read(spans)


def _spans(
    arrays: Numbered, numbers: Ints, starts: Ints, lengths: Ints
) -> dict[int, tuple[list[int], list[Span]]]:
    """For each array that is needed, the places of its runs among all, and their bytes."""
    found: dict[int, tuple[list[int], list[Span]]] = defaultdict(lambda: ([], []))
    width = math.prod(arrays[0].shape[1:])
    runs = zip(numbers.tolist(), starts.tolist(), lengths.tolist(), strict=True)
    for place, (number, start, length) in enumerate(runs):
        if length:
            array, (places, spans) = arrays[number], found[number]
            stride = width * array.dtype.itemsize
            begin = array.offset + start * stride
            places.append(place)
            spans.append((begin, begin + length * stride))
    return found

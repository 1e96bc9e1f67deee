"""Several sources, such as the shards of a data set, read as one."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from agnoload.core.ragged import Column, Ints, merge_columns, offsets_of
from agnoload.extents import Extent, ExtentTables
from agnoload.sources.cache import digest
from agnoload.sources.lazy_lengths import LazyLengths
from agnoload.sources.source import (
    ByFeature,
    ColumnSource,
    Example,
    Lengths,
    Source,
    as_dtype,
    examples_in,
    in_range,
)
from agnoload.sources.workers import map_files


def by_part(offsets: Ints, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """For each part that holds some of `indices`: its number, their ids in it, and their places.

    >>> list(by_part(np.array([0, 10, 20]), np.array([12, 3, 11])))
    [(0, array([3]), array([1])), (1, array([2, 1]), array([0, 2]))]
    """
    indices = np.asarray(indices, np.int64)
    if not len(indices):
        return
    owners = offsets.searchsorted(indices, side="right") - 1
    order = np.argsort(owners, kind="stable")
    owners = owners[order]
    local = indices[order] - offsets[owners]
    cuts = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(order)]
    for begin, end in pairwise(cuts):
        yield int(owners[begin]), local[begin:end], order[begin:end]


def read_many(source: Any, indices: Sequence[int]) -> list[Any]:
    """Several examples, in one call where the source has one for that."""
    if callable(getattr(source, "__getitems__", None)):
        examples = source.__getitems__(list(indices))
        # A torch Dataset may return a collated batch instead, which is of no use here.
        if isinstance(examples, list) and len(examples) == len(indices):
            return examples
    return [source[index] for index in indices]


class Concatenation(LazyLengths):
    """The examples of each part in turn. Where their dtypes differ, examples have the widest."""

    def __init__(self, parts: Sequence[Source]) -> None:
        # Empty parts are left out, as they may not know their features.
        self.parts = [part for part in parts if len(part)] or list(parts[:1])
        self._offsets = offsets_of(np.array([len(part) for part in self.parts], np.int64))
        self._widened = _widened(self.parts) if len(self.parts) > 1 else {}
        self._is_remote = any(part.is_remote for part in self.parts)
        self._identity: str | None = None
        self._tables, self._dtypes = ExtentTables(), self.dtypes if len(self) else {}

    def __repr__(self) -> str:
        return f"Concatenation({self.parts[0]!r} and {len(self.parts) - 1:,} more)"

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def read(self, index: int) -> Example:
        part = bisect.bisect_right(self._offsets, index) - 1
        return self._widen(self.parts[part].read(index - int(self._offsets[part])))

    def _widen(self, example: Example) -> Example:
        for name, dtype in self._widened.items():
            if isinstance(example[name], np.ndarray | np.generic):
                example = {**example, name: example[name].astype(dtype, copy=False)}
        return example

    def _gathered(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column] | None:
        """Read from all parts at once, if all of them lie in memory."""
        found = self._tables.take(self.extents, indices, starts, lengths, features)
        return found and {name: as_dtype(found[0][name], self._dtypes[name]) for name in features}

    def extents(self, feature: str) -> list[Extent] | None:
        extents = []
        for part in self.parts:
            if (more := part.extents(feature)) is None:
                return None
            extents += more
        return extents

    def locate(self, index: int) -> str:
        number = bisect.bisect_right(self._offsets, index) - 1
        part, local = self.parts[number], index - int(self._offsets[number])
        return part.locate(local) if hasattr(part, "locate") else f"Example {local} of {part!r}"

    def __iter__(self) -> Iterator[Example]:
        return map(self._widen, chain.from_iterable(self.parts))

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        ids = in_range(indices, len(self))
        # A scan reads neighbours, and should open only the parts that hold them.
        owners = self._offsets.searchsorted(ids, "right")
        is_scattered = len(ids) > 0 and np.ptp(owners) > 1
        if is_scattered and (columns := self._gathered(ids, {}, {}, list(self._dtypes))):
            return examples_in(columns)
        examples: dict[int, Example] = {}
        for part, local, places in by_part(self._offsets, ids):
            found = read_many(self.parts[part], local.tolist())
            examples.update(zip(places.tolist(), found, strict=True))
        return [self._widen(examples[place]) for place in range(len(examples))]

    def _find_lengths(self) -> Lengths:
        each = map_files(lambda part: part.lengths, self.parts, remote=self._is_remote)
        for part, lengths in zip(self.parts, each, strict=True):
            if set(lengths) != set(each[0]):
                raise ValueError(
                    f"{part!r} has the sequence features {sorted(lengths)}, but {self.parts[0]!r} "
                    f"has {sorted(each[0])}. Pass features= to keep those that they share."
                )
        return {name: np.concatenate([lengths[name] for lengths in each]) for name in each[0]}

    @property
    def aligned(self) -> Mapping[str, str]:
        return self.parts[0].aligned

    @property
    def loss_masks(self) -> Mapping[str, str]:
        # All parts have the same features, so a mask that one of them declares is a mask in all.
        masks: dict[str, str] = {}
        for part in self.parts:
            for mask, feature in part.loss_masks.items():
                if masks.setdefault(mask, feature) != feature:
                    raise ValueError(
                        f"{mask!r} masks {feature!r} in {part!r}, but {masks[mask]!r} in the data "
                        "joined to it. Give the features the same meanings with features=."
                    )
        return masks

    @property
    def identity(self) -> str | None:
        if self._identity is None:
            # The original of a local copy may be remote, and it is the original that is sampled.
            remote = self._is_remote or any(
                getattr(p, "has_remote_file", False) for p in self.parts
            )
            names = map_files(lambda part: part.identity, self.parts, remote=remote)
            self._identity = None if None in names else digest(names)
        return self._identity

    @property
    def is_remote(self) -> bool:
        return self._is_remote

    def sample(self) -> Example:
        return self._widen(self.parts[0].sample())

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any] | None]:
        return {**dtypes_of(self.parts[0]), **self._widened}

    def will_read(self, indices: Ints) -> None:
        for part, local, _ in by_part(self._offsets, indices):
            self.parts[part].will_read(local)

    def will_read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> None:
        for part, local, places in by_part(self._offsets, indices):
            spans = _at(starts, places), _at(lengths, places)
            self.parts[part].will_read_ranges(local, *spans, features)


def _at(numbers: ByFeature, places: Ints) -> ByFeature:
    return {name: values[places] for name, values in numbers.items()}


class ColumnConcatenation(Concatenation, ColumnSource):
    """A concatenation whose parts all read by column."""

    parts: list[ColumnSource]  # type: ignore[assignment]

    def __init__(self, parts: Sequence[Source]) -> None:
        super().__init__(parts)
        self.reads_whole_examples = any(part.reads_whole_examples for part in self.parts)

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        return self.read_ranges(indices, {}, {}, features)

    def read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column]:
        if columns := self._gathered(indices, starts, lengths, features):
            return columns
        read, places = [], []
        for part, local, place in by_part(self._offsets, indices):
            spans = _at(starts, place), _at(lengths, place)
            read.append(self.parts[part].read_ranges(local, *spans, features))
            places.append(place)
        if len(read) == 1 and not self._widened:
            return read[0]
        columns = {name: merge_columns([part[name] for part in read], places) for name in features}
        return {name: as_dtype(column, self._widened.get(name)) for name, column in columns.items()}


def dtypes_of(source: Source) -> Mapping[str, np.dtype[Any] | None]:
    """The features of a source, each with its dtype if it is numeric."""
    if hasattr(source, "dtypes"):  # It knows without reading, which may be slow.
        return dict(source.dtypes)
    found = {name: getattr(value, "dtype", None) for name, value in source.sample().items()}
    return {name: d if d is not None and d.kind in "biufc" else None for name, d in found.items()}


def _widened(parts: Sequence[Source]) -> dict[str, np.dtype[Any]]:
    """Check that the parts have the same features, and give a dtype where theirs differ."""
    each = [dtypes_of(part) for part in parts]
    for part, dtypes in zip(parts, each, strict=True):
        if dtypes.keys() != each[0].keys():
            advice = (
                "Pass features= to keep those that they share. If only some have a loss mask, "
                "open each by itself and plan them with mix, which keeps it."
            )
            if not dtypes.keys() & each[0].keys():
                advice = "They share none: open each by itself, or name only one's files."
            raise ValueError(
                f"{part!r} has the features {sorted(dtypes)}, but {parts[0]!r} has "
                f"{sorted(each[0])}. {advice}"
            )
    kinds = {name: {d for dtypes in each if (d := dtypes[name]) is not None} for name in each[0]}
    widened = {name: np.result_type(*dtypes) for name, dtypes in kinds.items() if len(dtypes) > 1}
    for name, dtype in widened.items():
        # NumPy makes floats of uint64 and a signed integer.
        if dtype.kind == "f" and all(kind.kind != "f" for kind in kinds[name]):
            raise ValueError(
                f"{name!r} is {' or '.join(sorted(map(str, kinds[name])))} in {parts[0]!r} and "
                "the data joined to it, and no integer dtype holds both. Cast it to int64 in all."
            )
    return widened


def concatenate(parts: Sequence[Source]) -> Source:
    """Join one or more sources. The result reads by column if all of them do."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, ColumnSource) for part in parts):
        return ColumnConcatenation(parts)
    return Concatenation(parts)

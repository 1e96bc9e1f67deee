"""What Megatron's, fairseq's and flat files share: sequences that are runs of one array."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agnoload.core.ragged import Column, Ints, Ragged, offsets_of
from agnoload.extents import Extent, Layout
from agnoload.files.arrays import FileArray, take_from, will_take_from
from agnoload.sources.concatenation import ColumnConcatenation, by_part, concatenate
from agnoload.sources.features import resolve
from agnoload.sources.identity import identity_of
from agnoload.sources.source import (
    ByFeature,
    ColumnSource,
    Example,
    Source,
    check_ranges,
    examples_in,
    in_range,
)

LONGEST = 2**31 - 1  # Plans hold lengths as int32.
_SAMPLE_TOKENS = 8


class TokenFile(ColumnSource):
    """Examples with the one feature "tokens". A subclass says where in the array each lies.

    Attributes:
        tokens: All the ids of the file, end to end.
        stored_above: How much is added to each id in the file.
    """

    tokens: FileArray
    stored_above = 0
    _identity: str | None = None

    @abstractmethod
    def spans(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return where these examples start in `tokens`, and their lengths."""

    @abstractmethod
    def _layout(self) -> Layout | None:
        """The same for all examples at once."""

    def extents(self, feature: str) -> list[Extent] | None:
        is_gathered = self.gives_views and feature == "tokens"
        return [Extent(len(self), self._layout)] if is_gathered else None

    def _find_identity(self) -> str:
        return identity_of([self.tokens.file])

    @property
    def identity(self) -> str:
        self._identity = self._identity or self._find_identity()
        return self._identity

    @property
    def is_remote(self) -> bool:
        return self.tokens.file.is_remote

    @property
    def gives_views(self) -> bool:
        return self.tokens.dtype.isnative and not self.stored_above and not self.is_remote

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        return {"tokens": self.tokens.dtype.newbyteorder("=")}

    def sample(self) -> Example:
        starts, lengths = self.spans(np.array([0]))
        return {"tokens": self._take(starts, np.minimum(lengths, _SAMPLE_TOKENS)).flatten()}

    def read(self, index: int) -> Example:
        column = self._take(*self.spans(np.array([index])))
        start = int(column.starts[0])
        return {"tokens": column.values[start : start + int(column.lengths[0])]}

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        return examples_in({"tokens": self._take(*self.spans(in_range(indices, len(self))))})

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        return self.read_ranges(indices, {}, {}, features)

    def read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column]:
        if list(features) != ["tokens"]:
            resolve({name: name for name in features}, ["tokens"], repr(self))
        return dict.fromkeys(
            features, self._take(*_narrowed(*self.spans(indices), starts, lengths))
        )

    def will_read(self, indices: Ints) -> None:
        self.tokens.will_take(*self.spans(indices))

    def will_read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> None:
        self.tokens.will_take(*_narrowed(*self.spans(indices), starts, lengths))

    def _take(self, starts: Ints, lengths: Ints) -> Ragged:
        column = self.tokens.take(starts, lengths)
        if self.tokens.dtype.isnative and not self.stored_above:
            return column
        values = column.flatten().astype(self.dtypes["tokens"])
        values -= self.stored_above
        return Ragged(values, offsets_of(lengths)[:-1], lengths)


def _narrowed(
    firsts: Ints, whole: Ints, starts: ByFeature, lengths: ByFeature
) -> tuple[Ints, Ints]:
    """From where examples start and their lengths, the same of the ranges that were asked for."""
    if "tokens" not in starts:
        return firsts, whole
    check_ranges(whole, starts["tokens"], lengths["tokens"], "tokens")
    return firsts + starts["tokens"], lengths["tokens"]


class _JoinedTokenFiles(ColumnConcatenation):
    """Copies a batch from all its files in one go, so that remote ones are fetched together."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        super().__init__(files)
        self._files = [file for file in files if len(file)]
        self._arrays = [file.tokens for file in self._files]
        self._dtype = np.dtype(self.dtypes["tokens"])

    def _runs(self, indices: Ints, starts: ByFeature, lengths: ByFeature) -> tuple[Ints, ...]:
        """For each example: the number of its file, and the start and length of its range there."""
        numbers, firsts, whole = np.empty((3, len(indices)), np.int64)
        for number, local, places in by_part(self._offsets, indices):
            numbers[places] = number
            firsts[places], whole[places] = self._files[number].spans(local)
        return numbers, *_narrowed(firsts, whole, starts, lengths)

    def read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column]:
        if columns := self._gathered(indices, starts, lengths, features):
            return columns
        resolve({name: name for name in features}, ["tokens"], repr(self))
        numbers, firsts, counts = self._runs(indices, starts, lengths)
        return dict.fromkeys(
            features, take_from(self._arrays, numbers, firsts, counts, self._dtype)
        )

    def will_read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> None:
        will_take_from(self._arrays, *self._runs(indices, starts, lengths))


def join_token_files(files: Sequence[TokenFile]) -> Source:
    if sum(map(bool, map(len, files))) < 2 or any(file.stored_above for file in files):
        return concatenate(files)
    return _JoinedTokenFiles(files)

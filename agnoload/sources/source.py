"""What every source offers."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Column, Ints, Ragged
from agnoload.extents import Extent

# When iterating over a remote source, this many examples are asked for at a time.
_ITERATION_HINT = 1024

Example = dict[str, Any]
Lengths = Mapping[str, NDArray[np.integer[Any]]]
ByFeature = Mapping[str, Ints]
"""For each sequence feature, one number for each example that is being read."""


@dataclass(frozen=True)
class FileOrder:
    """The files of one side.

    Attributes:
        names: Their paths, in the order in which they are read.
        counts: The number of examples in each, if that is known.
        is_as_given: False if the user listed them in another order.
    """

    names: Sequence[str] = ()
    counts: Sequence[int] | None = None
    is_as_given: bool = True


class Source(ABC):
    """Examples with random access. A source is safe to read from several threads and after a
    fork, and pickles without its data.
    """

    # Set by `open_source` for data in several files, so that a later pairing can check it.
    file_order = FileOrder()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Example:
        """Example `index`, which is known to be in range."""

    @property
    @abstractmethod
    def lengths(self) -> Lengths:
        """Tokens per example, for each sequence feature that is not in `aligned`."""

    @property
    def aligned(self) -> Mapping[str, str]:
        """Features known to run in step with one in `lengths`, as `{"loss_mask": "tokens"}`."""
        return {}

    @property
    def loss_masks(self) -> Mapping[str, str]:
        """The features that say which tokens of another carry a loss, as `{mask: feature}`."""
        return {}

    @property
    def identity(self) -> str | None:
        """A name for the content, or None if there is no cheap one.

        It stays the same when the data are copied, to another disk or to a bucket.
        """
        return None

    @property
    def is_remote(self) -> bool:
        """Whether a read may wait for a network, so that hints should come many steps ahead."""
        return False

    def sample(self) -> Example:
        """The first example, to show the features. Its sequences may be cut short."""
        return self[0]

    def extents(self, feature: str) -> list[Extent] | None:
        """Where a feature of all the examples lies in memory, in order, or None if it does not.

        This lets a join or a mixture read from all its sources at once.
        """
        return None

    def will_read(self, indices: Ints) -> None:  # noqa: B027 (a hint, which a format may ignore)
        """Hint that these examples are needed soon, so that they can be fetched meanwhile."""

    def will_read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> None:
        """Hint, without waiting, that `read_ranges` will soon be called with these arguments."""
        self.will_read(indices)

    def __getitem__(self, index: SupportsIndex) -> Example:
        number, size = operator.index(index), len(self)
        if not -size <= number < size:
            raise IndexError(f"Example {number} is out of range: the source has {size}.")
        return self.read(number % size)

    def __iter__(self) -> Iterator[Example]:
        for index in range(len(self)):
            if not index % _ITERATION_HINT and self.is_remote:
                self.will_read(np.arange(index, min(index + _ITERATION_HINT, len(self))))
            yield self.read(index)


class ColumnSource(Source):
    """A source that reads many examples in a few NumPy calls."""

    # True if `read_ranges` has to decode whole examples, so that asking for ranges saves nothing.
    reads_whole_examples = False

    @property
    def gives_views(self) -> bool:
        """Whether `read_columns` gives views, so that a whole example costs no more than a part."""
        return False

    @abstractmethod
    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        """These numeric features of one or more examples, in the order given. Ids may repeat."""

    def read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column]:
        """Read as `read_columns` does, but only `lengths` tokens from `starts` of each example.

        A feature that is not in `starts` comes whole. A remote source fetches no other tokens.
        """
        columns = self.read_columns(indices, features)
        for name, column in columns.items():
            if name in starts:
                columns[name] = part_of(column, starts[name], lengths[name], name)
        return columns


def examples_in(columns: Mapping[str, Column]) -> list[Example]:
    """The examples that these columns hold. Their sequences are read-only views.

    >>> ids = Ragged(np.arange(5), np.array([3, 0]), np.array([2, 1]))
    >>> examples_in({"ids": ids})
    [{'ids': array([3, 4])}, {'ids': array([0])}]
    """
    examples: list[Example] = []
    for name, column in columns.items():
        values: Any = column
        if isinstance(column, Ragged):
            tokens = column.values.view()
            tokens.flags.writeable = False
            ends = column.starts + column.lengths
            spans = zip(column.starts.tolist(), ends.tolist(), strict=True)
            values = [tokens[start:end] for start, end in spans]
        examples = examples or [{} for _ in range(len(values))]
        for example, value in zip(examples, values, strict=True):
            example[name] = value
    return examples


def in_range(indices: Sequence[int] | Ints, size: int) -> Ints:
    """Check ids as `source[i]` does, and count negative ones from the end."""
    ids = np.asarray(indices, np.int64)
    outside = ids[(ids < -size) | (ids >= size)]
    if len(outside):
        raise IndexError(f"Example {outside[0]} is out of range: the source has {size}.")
    return np.where(ids < 0, ids + size, ids)


def as_dtype(column: Column, dtype: np.dtype[Any] | None) -> Column:
    if dtype is None:
        return column
    if isinstance(column, Ragged):
        return Ragged(column.values.astype(dtype, copy=False), column.starts, column.lengths)
    return column.astype(dtype, copy=False)


def part_of(column: Column, starts: Ints, lengths: Ints, name: str) -> Ragged:
    """Narrow each sequence of the feature `name` to a range, with no copy.

    >>> whole = Ragged(np.arange(10), np.array([0, 5]), np.array([5, 5]))
    >>> part_of(whole, np.array([1, 3]), np.array([2, 1]), "tokens").flatten()
    array([1, 2, 8])
    """
    column = as_ragged(column)
    check_ranges(column.lengths, starts, lengths, name)
    return Ragged(column.values, column.starts + starts, lengths)


def as_ragged(column: Column) -> Ragged:
    """A source may hold sequences of one length as a table, [examples, tokens, ...]."""
    if isinstance(column, Ragged):
        return column
    count, length = column.shape[:2]
    values = column.reshape(count * length, *column.shape[2:])
    return Ragged(values, np.arange(count) * length, np.full(count, length))


def check_ranges(whole: Ints, starts: Ints, lengths: Ints, name: str) -> None:
    """Refuse a range that leaves its sequence, since it would read a neighbour's tokens."""
    outside = (starts < 0) | (lengths < 0) | (starts + lengths > whole)
    if outside.any():
        at = outside.argmax()
        raise ValueError(
            f"Tokens {starts[at]} to {starts[at] + lengths[at]} of {name!r} were asked for, in an "
            f"example that has {whole[at]}. Plan from the lengths of this very source."
        )

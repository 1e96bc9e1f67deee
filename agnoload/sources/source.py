"""What every source offers."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from agnoload.ragged import Column, Ints

Example = dict[str, Any]
Lengths = Mapping[str, NDArray[np.integer[Any]]]


class Source(ABC):
    """Examples with random access. A source is safe to read from several threads and after a
    fork, and pickles without its data.
    """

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

    def will_read(self, indices: Ints) -> None:  # noqa: B027 (a hint, which a format may ignore)
        """Hint that these examples are needed soon, so that the disk can fetch them meanwhile."""

    def __getitem__(self, index: SupportsIndex) -> Example:
        number, size = operator.index(index), len(self)
        if not -size <= number < size:
            raise IndexError(f"Example {number} is out of range: the source has {size}.")
        return self.read(number % size)

    def __iter__(self) -> Iterator[Example]:
        # Not `map`, which would take a StopIteration from a read for the end of the data.
        return (self.read(index) for index in range(len(self)))


class ColumnSource(Source):
    """A source that reads many examples in a few NumPy calls."""

    @abstractmethod
    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        """These numeric features of one or more examples, in the order given. Ids may repeat."""

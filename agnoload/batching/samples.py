"""The few examples from which the features of a source are learned."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.examples import Example, as_array
from agnoload.batching.reading import Reader


class Samples:
    """Examples that the plan picks for their different lengths. Each is read when it is needed.

    Attributes:
        ids: the examples.
        head: the example that shows the names and types of the features.
    """

    def __init__(self, reader: Reader, ids: Sequence[int]) -> None:
        self.ids, self._reader = ids, reader
        self._read: dict[int, Example] = {}
        # The longest example of a remote source may be huge, and its tables tell as much.
        has_tables = all(hasattr(part, "sample") for part in reader.parts)
        self._by_tables = reader.is_remote and has_tables and not reader.is_augmented
        if self._by_tables:
            owner = next(reader.by_part(np.array(ids[:1])))[0]
            self.head = reader.with_made_features(reader.parts[owner].sample(), owner, ids[0])
        else:
            self.head = self._read[ids[0]] = reader.example(ids[0])

    def _array(self, name: str, number: int) -> NDArray[Any]:
        if number not in self._read:
            self._read[number] = self._reader.example(number)
        return as_array(self._read[number], number, name)

    def first(self, name: str) -> NDArray[Any]:
        """A value with something in it, if there is one: an empty list does not tell its dtype."""
        head = as_array(self.head, self.ids[0], name)
        arrays = (self._array(name, number) for number in self.ids)
        return head if head.size else next((array for array in arrays if array.size), head)

    def shapes(self, name: str) -> list[tuple[int, ...]]:
        parts = self._reader.parts
        if self._by_tables and all(name in part.lengths for part in parts):
            tables, trailing = [part.lengths[name] for part in parts], self.first(name).shape[1:]
            return [
                (n, *trailing) for n in self._reader.look_up(tables, np.array(self.ids)).tolist()
            ]
        return [self._array(name, number).shape for number in self.ids]

    def whole_shape(self, name: str) -> tuple[int, ...]:
        """The shape of a per-example array, which `head` may hold only the start of."""
        return self.shapes(name)[0] if self._by_tables else self.first(name).shape

    def are_as_long(self, name: str, other: str) -> bool:
        return [s[:1] for s in self.shapes(name)] == [s[:1] for s in self.shapes(other)]

"""An array inside a file, of which a format reads a few runs at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.files.memory_map import read_ahead
from agnoload.files.open_files import DataFile
from agnoload.ragged import Ints, Ragged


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
        return self.file.array(self.dtype, self.shape, offset=self.offset)

    def take(self, starts: Ints, lengths: Ints) -> Ragged:
        """Each `array[start : start + length]`. From a local file nothing is copied."""
        return Ragged(self.whole(), starts, lengths)

    def will_take(self, starts: Ints, lengths: Ints) -> None:
        """Start fetching these runs, without waiting for them."""
        read_ahead(self.whole(), starts, lengths)

"""An array inside a file, of which a format reads a few runs at a time."""

import math

import numpy as np

from agnoload.core.ragged import Array, DType, Ints, Ragged
from agnoload.core.source import Span
from agnoload.files.memory_map import read_ahead
from agnoload.files.open_files import DataFile


class FileArray:
    """Runs are counted along the first axis, and the caller checks that they lie within it.

    `offset` is the byte of the file at which the array starts.
    """

    def __init__(self, file: DataFile, dtype: DType, shape: tuple[int, ...], offset: int = 0):
        self.file, self.dtype, self.shape, self.offset = file, dtype, shape, offset
        self._kept: Array | None = None
        self._stride = math.prod(shape[1:]) * dtype.itemsize

    def __reduce__(self) -> tuple[object, ...]:
        return FileArray, (self.file, self.dtype, self.shape, self.offset)

    def __len__(self) -> int:
        return self.shape[0]

    def whole(self) -> Array:
        """A read-only view of the array, all verified. In cloud storage, this fetches all of it."""
        view = self._unverified()
        self.file.verify_range(0, self.file.size)
        return view

    def pairs(self, places: Ints) -> tuple[Array, Array]:
        """The items at these places, and those after them."""
        view = self._unverified()
        if not self.file.is_verified:
            self._verify(places, np.full_like(places, 2))
        return view.take(places), view[1:].take(places)

    def _unverified(self) -> Array:
        self.file.check_unchanged()
        return self._view() if self._kept is None else self._kept

    def _verify(self, starts: Ints, lengths: Ints) -> None:
        self.file.verify(self.offset + starts * self._stride, lengths * self._stride)

    def _view(self) -> Array:
        view = self.file.array(self.dtype, self.shape, offset=self.offset)
        if not self.file.is_remote and self.file.pin():
            self._kept = view
        return view

    def take(self, starts: Ints, lengths: Ints, span: Span | None = None) -> Ragged:
        """Each `array[start : start + length]`, or a span of each. A local file is not copied."""
        if self.file.is_remote:
            runs = _runs(starts, lengths, span)
            pieces = [pending() for pending in self.file.start_reading(self._bytes_of(runs))]
            values = np.frombuffer(b"".join(pieces), self.dtype).reshape(-1, *self.shape[1:])
        else:
            view = self._view() if self._kept is None else self._kept
            runs = Ragged(view, starts, lengths, None, self.file.check_unchanged)
            runs = runs if span is None else runs.span(*span)
            if not self.file.is_verified:
                self._verify(runs.starts, runs.lengths)
            if self._kept is not None and self.dtype.isnative:
                return runs
            values = runs.flatten()  # A map that is not kept must be free to go.
        column = Ragged.end_to_end(
            values.astype(self.dtype.newbyteorder("="), copy=False), runs.lengths
        )
        column.cut_from = lengths
        return column

    def prefetch(self, starts: Ints, lengths: Ints, span: Span | None = None) -> None:
        """Start fetching what `take` will be asked for, without waiting for it."""
        runs = _runs(starts, lengths, span)
        if self.file.is_remote:
            self.file.will_read(self._bytes_of(runs))
        else:
            read_ahead(self._unverified(), runs.starts, runs.lengths)

    def _bytes_of(self, runs: Ragged) -> list[tuple[int, int]]:
        stride, filled = self._stride, runs.lengths > 0
        begins = self.offset + runs.starts[filled] * stride
        ends = begins + runs.lengths[filled] * stride
        return list(zip(begins.tolist(), ends.tolist(), strict=True))


def _runs(starts: Ints, lengths: Ints, span: Span | None) -> Ragged:
    runs = Ragged(np.empty(0), starts, lengths)
    return runs if span is None else runs.span(*span)

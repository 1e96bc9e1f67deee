"""Sequences of varying length as runs of flat arrays, and the one way in which they are copied.

A read says where its tokens lie, as a `Ragged` or a `Scattered`, and copies nothing if they are in
memory maps. `Runs` copies them when a batch is filled.
"""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

if sys.platform == "linux":
    import resource

Ints = NDArray[np.int64]
Array = NDArray[Any]
DType = np.dtype[Any]
Check = Callable[[], None]
"""Raises if the file behind an array has been cut, since reading it would end the process."""

_LONG = 64  # From this mean length on, a slice for each run is faster than an index for each item.
_SHORT_BYTES = 256  # Runs of many arrays are gathered into one up to this mean size.
_FEW = 64  # So few runs are sliced in less time than it takes to measure them.
_WORTH_A_CALL = 512  # From this mean length on, a NumPy call for each sequence beats a copy of all.
_PAGE_BYTES = 4096
# With more arrays than this, checks would take longer than copies, so they get a share of the time.
_ALWAYS_CHECKED, _CHECKING_SHARE = 4, 0.05


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Ints, divisor: int | Ints) -> Ints: ...
@overload
def ceil_div(dividend: int, divisor: Ints) -> Ints: ...
def ceil_div(dividend: int | Ints, divisor: int | Ints) -> int | Ints:
    """Divide whole numbers and round up, with no loss of precision.

    >>> ceil_div(7, 2), ceil_div(8, 2)
    (4, 4)
    """
    return -(-dividend // divisor)


def smallest(values: Ints) -> int:
    """The smallest value, or 0 if there are none. On a small array, it is quicker than `min`."""
    return values.item(values.argmin()) if len(values) else 0


def all_below(values: Ints, limit: int) -> bool:
    """Whether all values, which must be int64, are at least 0 and less than `limit`.

    >>> all_below(np.array([0, 4]), 5), all_below(np.array([-1, 4]), 5)
    (True, False)
    """
    unsigned = values.view(np.uint64)  # A negative number becomes a huge one.
    return not len(values) or bool(unsigned.item(unsigned.argmax()) < limit)


def offsets_of(lengths: NDArray[np.integer[Any] | np.bool_]) -> Ints:
    """Where each run starts when they are laid end to end, and then where the last one ends.

    >>> offsets_of(np.array([2, 0, 3]))
    array([0, 2, 2, 5])
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def are_long(lengths: Ints) -> bool:
    """Whether sequences are best worked on one at a time, where they lie."""
    return bool(lengths.sum() > _WORTH_A_CALL * len(lengths))


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Join `arange(start, start + length)` for every pair, with no Python loop.

    >>> ranges(np.array([10, 0]), np.array([3, 2]))
    array([10, 11, 12,  0,  1])
    """
    offsets = offsets_of(lengths)
    joined = (starts - offsets[:-1]).repeat(lengths)
    joined += np.arange(len(joined))
    return joined


@dataclass(slots=True)
class Ragged:
    """Sequence i is `values[starts[i] : starts[i] + lengths[i]]`.

    Attributes:
        values: [tokens, ...]. It may hold far more than these sequences, such as a whole file.
        cut_from: if the sequences are spans of longer ones, the lengths of those.
    """

    values: Array
    starts: Ints
    lengths: Ints
    cut_from: Ints | None = None
    check: Check | None = None

    @classmethod
    def of(cls, sequences: Sequence[Array]) -> Self:
        """Copy one or more arrays with the same trailing dimensions into one."""
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return cls.end_to_end(np.concatenate(sequences), lengths)

    @classmethod
    def end_to_end(cls, values: Array, lengths: Ints) -> Self:
        return cls(values, offsets_of(lengths)[:-1], lengths)

    @classmethod
    def filled(cls, value: int, dtype: DType, lengths: Ints) -> Self:
        """Sequences of one value. They all share one run."""
        return cls(np.full(lengths.max(initial=0), value, dtype), np.zeros_like(lengths), lengths)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def whole(self) -> Ints:
        """The length of each whole example."""
        return self.lengths if self.cut_from is None else self.cut_from

    def span(self, starts: Ints, lengths: Ints) -> "Ragged":
        """Part of each sequence. As in a slice, what lies past its end is left out.

        >>> Ragged(np.arange(10), np.array([0, 5]), np.array([5, 5])).span(
        ...     np.array([1, 3]), np.array([2, 9])
        ... ).flatten()
        array([1, 2, 8, 9])
        """
        starts = np.minimum(starts, self.lengths)
        lengths = np.minimum(lengths, self.lengths - starts)
        return Ragged(self.values, self.starts + starts, lengths, self.whole, self.check)

    def scattered(self) -> "Scattered":
        runs = np.zeros((3, len(self.starts), 1), np.int64)
        runs[1, :, 0], runs[2, :, 0] = self.starts, self.lengths
        return Scattered([self.values], [self.check], self.dtype, runs, self.lengths, self.whole)

    def flatten(self) -> Array:
        """The sequences end to end, in a new array."""
        if self.check:
            self.check()
        return _copy([self.values], None, self.starts, self.starts + self.lengths, self.dtype)

    def split(self) -> list[Array]:
        """Each sequence, as a read-only view."""
        if self.check:
            self.check()
        values = self.values.view()
        values.flags.writeable = False
        spans = zip(self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True)
        return [values[start:end] for start, end in spans]


@dataclass(slots=True)
class Scattered:
    """Sequences that are each made of a few runs, of any number of arrays.

    Attributes:
        runs: [3, sequences, runs in each]: the number of the array, the start and the length.
        dtype: the type that holds the values of all arrays.
        whole: the length of each whole example.
    """

    arrays: list[Array]
    checks: list[Check | None]
    dtype: DType
    runs: Ints
    lengths: Ints
    whole: Ints

    @classmethod
    def of(cls, arrays: list[Array], lengths: Ints) -> Self:
        """Each array as a sequence, with no copy. They must all have one dtype."""
        runs = np.zeros((3, len(arrays), 1), np.int64)
        runs[0, :, 0], runs[2, :, 0] = np.arange(len(arrays)), lengths
        return cls(arrays, [None] * len(arrays), arrays[0].dtype, runs, lengths, lengths)

    def span(self, starts: Ints, lengths: Ints) -> "Scattered":
        """Part of each sequence, as in `Ragged.span`."""
        runs, skip, left = self.runs.copy(), starts, lengths
        for k in range(runs.shape[2]):
            firsts, sizes = runs[1, :, k], runs[2, :, k]
            skipped = np.minimum(skip, sizes)
            firsts += skipped
            np.minimum(sizes - skipped, left, out=sizes)
            skip, left = skip - skipped, left - sizes
        return Scattered(self.arrays, self.checks, self.dtype, runs, lengths - left, self.whole)

    def scattered(self) -> "Scattered":
        return self

    def compact(self) -> "Sequences":
        """Short runs of many arrays, gathered into one. A slice for each would take longer.

        They are copied in whole blocks, along with what follows them.
        """
        numbers, starts, lengths = runs = self.runs.reshape(3, -1)
        apart = np.count_nonzero(starts[1:] != starts[:-1] + lengths[:-1]) + 1
        total = int(lengths.sum())
        is_short = 0 < total * self.dtype.itemsize <= _SHORT_BYTES * apart
        is_plain = all(array.ndim == 1 and array.flags.c_contiguous for array in self.arrays)
        if not is_short or not is_plain:
            return self
        order = numbers.astype(np.min_scalar_type(len(self.arrays))).argsort(kind="stable")
        numbers, starts, lengths = runs.take(order, axis=1)
        block = total // len(lengths) * 3 // 2 + 1
        sizes, counts = np.array([len(array) for array in self.arrays]), ceil_div(lengths, block)
        # Near the end of an array, blocks start early. An array too short for that is padded.
        firsts = np.minimum(starts, sizes.take(numbers) - counts * block)
        np.maximum(firsts, 0, out=firsts)
        places = offsets_of(counts)
        blocks = (firsts - places[:-1] * block).repeat(counts) + np.arange(places[-1]) * block
        edges = places.take(numbers.searchsorted(np.arange(len(sizes) + 1))).tolist()
        values, longest = np.empty((len(blocks), block), self.dtype), int(counts.max()) * block
        for array, check, (first, end) in zip(
            self.arrays, self.checks, pairwise(edges), strict=True
        ):
            if first < end:
                if check:
                    check()
                if len(array) < longest:
                    array = np.concatenate([array, np.zeros(block, array.dtype)])
                values[first:end] = rows_at(array, block, blocks[first:end])
        moved = np.empty_like(order)
        moved[order] = places[:-1] * block + (starts - firsts) * (counts > 0)
        if self.runs.shape[2] == 1:
            return Ragged(values.ravel(), moved, self.lengths, self.whole)
        table = np.stack([np.zeros_like(moved), moved, runs[2]]).reshape(self.runs.shape)
        return Scattered([values.ravel()], [None], self.dtype, table, self.lengths, self.whole)

    def flatten(self) -> Array:
        return Runs(self, np.array([0, len(self.lengths)])).copy(0)

    def split(self) -> list[Array]:
        """Each sequence, read-only. It is a view if it is one run."""
        if self.runs.shape[2] > 1:
            return Ragged.end_to_end(self.flatten(), self.lengths).split()
        for check in filter(None, self.checks):
            check()
        arrays, (numbers, starts, lengths) = self.arrays, self.runs[:, :, 0]
        runs = zip(numbers.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        sequences = [arrays[number][start:end] for number, start, end in runs]
        if {sequence.dtype for sequence in sequences} != {self.dtype}:
            sequences = [sequence.astype(self.dtype, copy=False) for sequence in sequences]
        for sequence in sequences:
            sequence.setflags(False)
        return sequences


Sequences = Ragged | Scattered
Column = Sequences | Array
"""One feature of several examples: sequences, or one value an example as [examples, ...]."""


def concatenate(columns: Sequence[Sequences], dtype: DType) -> Scattered:
    """For each example, its sequences in all these columns as one.

    >>> first, second = Ragged.of([[1, 2], [3]]), Ragged.of([[8], [9]])
    >>> concatenate([first, second], np.dtype(int)).flatten()
    array([1, 2, 8, 3, 9])
    """
    parts = [column.scattered() for column in columns]
    runs = np.concatenate([part.runs for part in parts], axis=2)
    arrays: list[Array] = []
    checks: list[Check | None] = []
    first, lengths = 0, np.zeros_like(parts[0].lengths)
    for part in parts:
        runs[0, :, first : first + part.runs.shape[2]] += len(arrays)
        arrays += part.arrays
        checks += part.checks
        first += part.runs.shape[2]
        lengths += part.lengths
    return Scattered(arrays, checks, dtype, runs, lengths, lengths)


def merge(columns: Sequence[Column], order: Ints, dtype: DType | None) -> Column:
    """Columns of different examples as one. Its entry i is number `order[i]` among all of theirs.

    >>> merge([np.array([5, 6]), np.array([7])], np.array([1, 2, 0]), np.dtype(int))
    array([6, 7, 5])
    """
    parts = [column for column in columns if not isinstance(column, np.ndarray)]
    if not parts or dtype is None:
        return np.concatenate([np.asarray(c) for c in columns], dtype=dtype, casting="unsafe")[
            order
        ]
    lengths = np.concatenate([part.lengths for part in parts]).take(order)
    whole = np.concatenate([part.whole for part in parts]).take(order)
    counts = [len(part.lengths) for part in parts]
    if len(plain := [part for part in parts if isinstance(part, Ragged)]) == len(parts):
        numbers = np.arange(len(parts)).repeat(counts).take(order)
        starts = np.concatenate([part.starts for part in plain]).take(order)
        arrays, checks = [part.values for part in plain], [part.check for part in plain]
        runs = np.stack([numbers, starts, lengths])[:, :, None]
        return Scattered(arrays, checks, dtype, runs, lengths, whole)
    scattered, arrays, checks = [part.scattered() for part in parts], [], []
    runs = np.zeros((3, len(order), max(part.runs.shape[2] for part in scattered)), np.int64)
    for part, first in zip(scattered, offsets_of(np.array(counts)).tolist(), strict=False):
        own = runs[:, first : first + len(part.lengths), : part.runs.shape[2]]
        own[:] = part.runs
        own[0] += len(arrays)
        arrays += part.arrays
        checks += part.checks
    return Scattered(arrays, checks, dtype, runs.take(order, axis=1), lengths, whole)


class Runs:
    """A column, ready to be copied a batch at a time. `edges` divides its sequences into batches.

    Runs that follow one another in an array, as the documents of a row of `chunk` do, become one.
    """

    def __init__(self, column: Sequences, edges: Ints) -> None:
        column = column.scattered()
        self._arrays, self._checks, self._dtype = column.arrays, column.checks, column.dtype
        self._next_check = 0.0
        runs = column.runs.reshape(3, -1)
        kept, edges = np.flatnonzero(runs[2]), edges * column.runs.shape[2]
        if len(kept) < runs.shape[1]:
            runs, edges = runs.take(kept, axis=1), kept.searchsorted(edges)
        numbers, starts, ends = runs[0], runs[1], runs[1] + runs[2]
        is_break = np.ones(len(starts) + 1, bool)
        is_break[1:-1] = (starts[1:] != ends[:-1]) | (numbers[1:] != numbers[:-1])
        is_break[edges] = True
        breaks = np.flatnonzero(is_break)
        self._numbers, self._starts = numbers.take(breaks[:-1]), starts.take(breaks[:-1])
        self._ends, self._edges = ends.take(breaks[1:] - 1), breaks.searchsorted(edges).tolist()
        self._views = _views_of(self._arrays, self._dtype)

    def copy(self, batch: int) -> Array:
        """The tokens of one batch, end to end in a new array."""
        part = slice(self._edges[batch], self._edges[batch + 1])
        numbers, began = self._numbers[part], time.perf_counter()
        if began >= self._next_check or len(self._arrays) <= _ALWAYS_CHECKED:
            for number in set(numbers.tolist()) if len(self._arrays) > 1 else (0,):
                if check := self._checks[number]:
                    check()
            self._next_check = began + (time.perf_counter() - began) / _CHECKING_SHARE
        starts, ends = self._starts[part], self._ends[part]
        return _copy(self._arrays, numbers, starts, ends, self._dtype, self._views)


def _views_of(arrays: Sequence[Array], dtype: DType) -> list[memoryview] | None:
    """The arrays' memory, if their bytes can be joined as they are."""
    if dtype.kind in "biuf" and dtype.isbuiltin == 1:
        views = [array.data for array in arrays if array.dtype == dtype or not len(array)]
        if len(views) == len(arrays) and all(view.c_contiguous for view in views):
            return views
    return None


def _copy(
    arrays: Sequence[Array],
    numbers: Ints | None,
    starts: Ints,
    ends: Ints,
    dtype: DType,
    views: list[memoryview] | None = None,
) -> Array:
    """Each `arrays[number][start:end]`, end to end. Slices cannot leave their arrays."""
    first = arrays[0 if numbers is None or not len(numbers) else numbers[0]]
    if not len(starts) or (len(arrays) == 1 and len(starts) > _FEW):
        lengths = ends - starts
        if np.add.reduce(lengths) <= _LONG * len(starts):
            return _gather(first, ranges(starts, lengths)).astype(dtype, copy=False)
    numbers = np.zeros_like(starts) if numbers is None else numbers
    runs = zip(numbers.tolist(), starts.tolist(), ends.tolist(), strict=True)
    if (views := views or _views_of(arrays, dtype)) is None:
        slices = [arrays[number][start:end] for number, start, end in runs]
        return np.concatenate(slices, dtype=dtype, casting="unsafe")
    if has_waited_for_disk("copy"):
        _touch(arrays, numbers, starts, ends)
    joined = bytearray().join([views[number][start:end] for number, start, end in runs])
    return np.frombuffer(joined, dtype).reshape(-1, *first.shape[1:])


def _gather(values: Array, places: Ints) -> Array:
    """`take` is faster than an index, but would copy the whole of an array that is not plain."""
    is_plain = values.flags.c_contiguous and values.flags.aligned
    return values.take(places, axis=0) if is_plain else values[places]


_thread = threading.local()


def has_waited_for_disk(asker: str) -> bool:
    """Whether this thread has had to wait for a page since `asker` last asked."""
    if sys.platform != "linux":
        return False
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    before = getattr(_thread, asker, faults)
    setattr(_thread, asker, faults)
    return faults > before


def _touch(arrays: Sequence[Array], numbers: Ints, starts: Ints, ends: Ints) -> None:
    """Read from every page of some runs. Unlike joining slices, this lets other threads run."""
    for number in np.unique(numbers[ends > starts]).tolist():
        values, own = arrays[number], (numbers == number) & (ends > starts)
        page = max(_PAGE_BYTES // values.strides[0], 1)
        counts = (ends[own] - starts[own]) // page + 2
        places = starts[own].repeat(counts) + page * ranges(np.zeros_like(counts), counts)
        _gather(values, np.minimum(places, (ends[own] - 1).repeat(counts)))


def windows(values: Array, width: int) -> Array:
    """A view in which item i is `values[i : i + width]`, so that NumPy copies it by one memcpy.

    NumPy copies byte strings as they are, zeros included, and faster than void items.
    """
    size = values.itemsize
    return np.ndarray(len(values) - width + 1, f"S{width * size}", values, 0, (size,))


def rows_at(values: Array, width: int, starts: Ints) -> Array:
    """[starts, width], with `values[start : start + width]` for each start."""
    rows: Array = windows(values, width)[starts].view(values.dtype)
    return rows.reshape(len(starts), width)

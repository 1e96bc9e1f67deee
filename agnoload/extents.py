"""Gathers a batch from any number of shards or sources, in the same few NumPy calls.

An *extent* is a run of consecutive examples whose values, for one feature, lie in one array: as a
rule, a shard. A table keeps the address in memory of each extent's arrays. Seen from its first
address, all memory is one array, so a batch is one gather wherever its examples lie.

Every place that is read has first been checked to lie within an array that the table keeps alive.
Whatever does not check out makes the table return None. Its caller then reads shard by shard,
which gives the same values or else the error that names the damaged file.
"""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.addresses import MEMORY
from agnoload.core.bins import Bins
from agnoload.core.ragged import (
    Column,
    Ints,
    Ragged,
    all_below,
    merge_columns,
    offsets_of,
    smallest,
)

# With up to this many extents, every read checks that no file was cut short. With more, that would
# take longer than the read, so the checks are spaced out to take this share of the time.
_ALWAYS_CHECKED, _CHECKING_SHARE = 4, 0.05
_EVEN_BYTES = 4096  # Runs up to this size may all be copied at the length of the longest.

Gathered = tuple[dict[str, Column], dict[str, Ints]]
"""By feature: what was read of some examples, and their whole lengths."""

Take = Callable[[Ints, Ints | None, Ints | None], tuple[Column, Ints] | None]
"""A function like `ExtentTable.take`."""
Finish = Callable[[Take, Ints, Ints | None, Ints | None], tuple[Column, Ints] | None]
"""Does what `take` should, given a `take` for the stored values. It must be hashable."""


class Layout(NamedTuple):
    """Example j of an extent is `values[offsets[j] // unit : offsets[j + 1] // unit]`.

    Attributes:
        values: [tokens, ...].
        offsets: One for each example and one for the end, which is `len(values)` if it is missing.
            None if the examples share `values` equally.
        unit: What a token adds to an offset. It is more than 1 for offsets that count bytes.
        is_sequence: False for a feature that has one value an example.
        checks: Functions that raise if a file behind the arrays can no longer be read.
    """

    values: NDArray[Any]
    offsets: NDArray[Any] | None = None
    unit: int = 1
    is_sequence: bool = True
    checks: Sequence[Callable[[], None]] = ()


class Extent(NamedTuple):
    """Some consecutive examples, whose values lie in one array.

    Attributes:
        size: The number of its examples.
        open: Called at the first read. It gives None if the arrays cannot stay mapped.
        finish: For examples that differ from what is stored, as those with `eos=` do.
    """

    size: int
    open: Callable[[], Layout | None]
    finish: Finish | None = None


class _Form(NamedTuple):
    """What extents must have in common to be read by one gather."""

    dtype: np.dtype[Any]
    offset_dtype: np.dtype[Any] | None
    has_last_offset: bool
    unit: int
    trailing: tuple[int, ...]
    is_sequence: bool


class ExtentTable:
    """One feature of the examples of some extents, which are numbered through all of them.

    >>> first = Layout(np.array([1, 2, 3]), offsets=np.array([0, 1, 3]))
    >>> second = Layout(np.array([7, 8]))
    >>> table = ExtentTable([Extent(2, lambda: first), Extent(1, lambda: second)])
    >>> column, whole = table.take(np.array([2, 1]), np.array([1, 0]), np.array([1, 2]))
    >>> column.flatten(), whole
    (array([8, 2, 3]), array([2, 2]))
    """

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = [extent for extent in extents if extent.size]
        self._edges = offsets_of(np.array([extent.size for extent in self._extents], np.int64))
        self._bins = Bins(self._edges)
        # For each extent: its first example, the places of its values and of its offsets, its
        # tokens, and then its number of offsets or, if it has none, the length of its examples.
        self._facts = np.zeros((5, len(self._extents)), np.int64)
        self._form_numbers = np.full(len(self._extents), -1)  # -1 until the extent is opened.
        self._forms: dict[_Form, int] = {}
        self._new_number = itertools.count()
        self._kept: list[Layout] = []
        self._checks: dict[int, Sequence[Callable[[], None]]] = {}
        self._next_check = -math.inf
        finishes = {extent.finish for extent in self._extents}
        self._is_usable, self._finish = len(finishes) == 1, next(iter(finishes), None)

    def take(
        self, indices: Ints, starts: Ints | None = None, lengths: Ints | None = None
    ) -> tuple[Column, Ints] | None:
        """A copy of these examples, or of a range of each, and their whole lengths."""
        if self._finish is not None:
            return self._finish(self._take_stored, indices, starts, lengths)
        return self._take_stored(indices, starts, lengths)

    def _take_stored(
        self, indices: Ints, starts: Ints | None, lengths: Ints | None
    ) -> tuple[Column, Ints] | None:
        indices = np.asarray(indices, np.int64)
        if not (self._is_usable and len(indices)):
            return None
        if not all_below(indices, self._edges.item(-1)):
            return None
        numbers = self._bins.of(indices)
        known = self._form_numbers.take(numbers)
        if smallest(known) < 0 and not all(map(self._open, set(numbers[known < 0].tolist()))):
            self._is_usable = False
            return None
        forms = dict(self._forms)  # Another thread may add one.
        if len({(form.trailing, form.is_sequence) for form in forms}) > 1:
            return None
        self._check(numbers)
        if len(forms) == 1:
            return self._gather(next(iter(forms)), numbers, indices, starts, lengths)
        columns, places, whole = [], [], np.empty(len(indices), np.int64)
        for form, number in forms.items():
            if len(at := np.flatnonzero(self._form_numbers.take(numbers) == number)):
                wanted = (None if each is None else each[at] for each in (starts, lengths))
                if (found := self._gather(form, numbers[at], indices[at], *wanted)) is None:
                    return None
                columns.append(found[0])
                places.append(at)
                whole[at] = found[1]
        return merge_columns(columns, places), whole

    def _open(self, number: int) -> bool:
        size, layout = self._extents[number].size, self._extents[number].open()
        if layout is None:
            return False
        values, offsets = layout.values, layout.offsets
        is_plain = (
            values.flags.c_contiguous and values.dtype.isnative and not values.dtype.hasobject
        )
        if not is_plain or (values.size and values.ctypes.data % values.itemsize):
            return False
        if not all(MEMORY.holds(array) for array in (values, offsets) if array is not None):
            return False
        if offsets is not None and not (offsets.flags.c_contiguous and len(offsets) >= size):
            return False
        form = _Form(
            dtype=values.dtype,
            offset_dtype=None if offsets is None else offsets.dtype,
            has_last_offset=offsets is not None and len(offsets) > size,
            unit=layout.unit,
            trailing=values.shape[1:],
            is_sequence=layout.is_sequence,
        )
        self._kept.append(layout)
        self._checks[number] = layout.checks
        self._facts[:, number] = (
            self._edges[number],
            MEMORY.place_of(values),
            0 if offsets is None else MEMORY.place_of(offsets),
            len(values),
            len(values) // size if offsets is None else len(offsets),
        )
        # This comes last, since it tells other threads that the facts are there.
        self._form_numbers[number] = self._forms.setdefault(form, next(self._new_number))
        return True

    def _check(self, numbers: Ints) -> None:
        start = time.perf_counter()
        if start >= self._next_check or len(self._extents) <= _ALWAYS_CHECKED:
            for number in set(numbers.tolist()):
                for check in self._checks[number]:
                    check()
            self._next_check = start + (time.perf_counter() - start) / _CHECKING_SHARE

    def _gather(
        self, form: _Form, numbers: Ints, indices: Ints, starts: Ints | None, lengths: Ints | None
    ) -> tuple[Column, Ints] | None:
        firsts, values_at, offsets_at, tokens, counts = self._facts.take(numbers, axis=1)
        local = indices - firsts
        if form.offset_dtype is None:
            begins, whole = local * counts, counts
        else:
            width = form.offset_dtype.itemsize
            places = offsets_at + local * width
            if form.has_last_offset:
                begins, ends = MEMORY.numbers_at(places, form.offset_dtype, 2, form.unit)
            else:
                is_last = local + 1 == counts
                [begins] = MEMORY.numbers_at(places, form.offset_dtype, 1, form.unit)
                [ends] = MEMORY.numbers_at(
                    places + ~is_last * width, form.offset_dtype, 1, form.unit
                )
                ends = np.where(is_last, tokens, ends)
            if np.count_nonzero((begins < 0) | (ends < begins) | (ends > tokens)):
                return None
            whole = ends - begins
        if starts is None or lengths is None:
            lengths = whole
        elif not form.is_sequence or np.count_nonzero(
            (starts < 0) | (lengths < 0) | (starts > whole) | (lengths > whole - starts)
        ):
            return None
        else:
            begins = begins + starts
        column = _copied(form, values_at, tokens, begins, lengths)
        return (column if form.is_sequence else column.values), whole


def _copied(form: _Form, values_at: Ints, tokens: Ints, begins: Ints, lengths: Ints) -> Ragged:
    """Copy run i from the array that is at `values_at[i]` and has `tokens[i]` tokens."""
    size, widest = math.prod(form.trailing), int(lengths.max())
    stride = size * form.dtype.itemsize
    is_even = 0 < widest * len(lengths) <= 2 * lengths.sum() and widest * stride <= _EVEN_BYTES
    if is_even and not form.trailing and widest <= tokens.min():
        # It is quickest to copy as much for every run. Near the end of an array, start earlier.
        firsts = np.minimum(begins, tokens - widest)
        values = MEMORY.rows_at(values_at + firsts * stride, widest, form.dtype)
        return Ragged(values, np.arange(0, len(values), widest) + (begins - firsts), lengths)
    offsets, counts = offsets_of(lengths), np.multiply(lengths, size, dtype=np.int64)
    values = MEMORY.runs_at(values_at + begins * stride, counts, form.dtype)
    return Ragged(values.reshape(offsets[-1], *form.trailing), offsets[:-1], lengths)


class ExtentTables:
    """The table of each feature, made when it is first needed. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._tables: dict[str, ExtentTable] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ExtentTables, ()

    def take(
        self,
        extents_of: Callable[[str], Sequence[Extent] | None],
        indices: Ints,
        starts: Mapping[str, Ints],
        lengths: Mapping[str, Ints],
        features: Sequence[str],
    ) -> Gathered | None:
        """`ExtentTable.take` for several features. One that is not in `starts` comes whole."""
        columns, whole = {}, {}
        for name in features:
            if name not in self._tables:
                self._tables[name] = ExtentTable(extents_of(name) or ())
            found = self._tables[name].take(indices, starts.get(name), lengths.get(name))
            if found is None:
                return None
            columns[name], whole[name] = found
        return columns, whole

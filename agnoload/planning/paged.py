"""The arrays of a saved plan, of which only the blocks that are used are read and verified."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from agnoload.core.bins import Bins
from agnoload.core.ragged import Array, DType, Ints, ceil_div
from agnoload.files.checksums import SUM, Verified, sums_of
from agnoload.files.open_files import DataFile

_HELD_BYTES = 2**26  # Of a remote plan, in each process.
_FETCHED_AT_ONCE = 2**25
# A remote file is copied whole once its ranges have cost as much. A request costs at least this.
_REQUEST_BYTES, _COPIED_AT_ONCE = 2**14, 2**20
_SUMS_A_REQUEST = 256


class Blocks:
    """The `size` bytes from `start` on in a file. Offsets count from there.

    `sums` has a checksum for each `block` bytes, or is the byte of the file at which they lie.
    """

    def __init__(
        self,
        file: DataFile,
        start: int,
        size: int,
        block: int,
        sums: Array | int,
        damaged: Callable[[str], Exception],
    ) -> None:
        self._file, self._start, self._sums, self._damaged = file, start, sums, damaged
        self._verified, self.block = Verified(size, block), block
        self._held: dict[int, bytes] = {}
        self._held_sums: dict[int, Array] = {}
        self._spent, self._map = _COPIED_AT_ONCE, None if file.is_remote else file.bytes()

    def mapped(self, wanted: int = 0) -> Array | None:
        """The bytes, unverified. None if it is cheaper to fetch `wanted` blocks by range."""
        cost = self._spent + wanted * max(self.block, _REQUEST_BYTES)
        if self._map is None and cost >= self._file.size and self._file.has_copy:
            self._map, self._held = self._file.bytes(), {}
        self._file.check_unchanged()
        return None if self._map is None else self._map[self._start :][: self._verified.size]

    def _compare(self, blocks: Ints | None) -> None:
        if blocks is None or not len(blocks):
            return
        data, sums = self.mapped(), self._sums
        assert data is not None and self._map is not None
        if isinstance(sums, int):
            sums = self._map[sums:].view(SUM)
        bad = self._verified.failing(data, sums, blocks)
        if len(bad) and self._file.is_remote:
            places = [self._start + bad * self.block, self._start + (bad + 1) * self.block - 1]
            places += [self._sums + bad * SUM.itemsize] if isinstance(self._sums, int) else []
            self._file.fetch_again(np.concatenate(places).clip(0, self._file.size - 1))
            bad = self._verified.failing(data, sums, bad)
        if len(bad):
            raise self._damaged(f"in its arrays, {self._verified.describe(bad.item(0))}")

    def read(self, begin: int, end: int) -> Array:
        """A verified, read-only range."""
        if (data := self.mapped((end - begin) // max(self.block, _REQUEST_BYTES))) is not None:
            self._compare(self._verified.within(begin, end))
            return data[begin:end]
        blocks = np.arange(begin // self.block, ceil_div(end, self.block))
        joined = b"".join(part for _, part in self._parts(blocks))
        return np.frombuffer(joined, np.uint8)[begin % self.block :][: end - begin]

    def will_read(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Ask for several ranges at once, if they are remote."""
        blocks = {n for a, b in ranges for n in range(a // self.block, ceil_div(b, self.block))}
        if self.mapped(len(blocks)) is None and len(blocks) * self.block <= _FETCHED_AT_ONCE:
            self._fetched(sorted(blocks))

    def items(self, offsets: Ints, dtype: DType) -> Array:
        """The verified numbers at these offsets, each of which is a multiple of their size."""
        if self._map is None:
            blocks, numbers = np.unique(offsets // self.block, return_inverse=True)
            if self.mapped(sum(n not in self._held for n in blocks.tolist())) is None:
                places = (numbers * self.block + offsets % self.block) // dtype.itemsize
                found = np.empty(len(offsets), dtype)
                for first, part in self._parts(blocks):
                    values = np.frombuffer(part, dtype)
                    own = places - first * self.block // dtype.itemsize
                    is_here = (own >= 0) & (own < len(values))
                    found[is_here] = values[own[is_here]]
                return found
        data = self.mapped()
        assert data is not None
        if not self._verified.is_complete:
            self._compare(self._verified.unchecked(offsets // self.block))
        return data.view(dtype).take(offsets // dtype.itemsize)

    def _parts(self, blocks: Ints) -> Iterator[tuple[int, bytes]]:
        """Remote blocks end to end, a few megabytes at a time, and how many came before."""
        for first in range(0, len(blocks), step := _FETCHED_AT_ONCE // self.block):
            yield first, b"".join(self._fetched(blocks[first : first + step].tolist()))

    def _fetched(self, blocks: list[int]) -> list[bytes]:
        held = self._held
        found = {n: each for n in blocks if (each := held.pop(n, None)) is not None}
        missing = [n for n in blocks if n not in found]
        for _ in range(2):  # A block or its checksum may be hurt in transit.
            if missing:
                found |= self._sound(missing)
                missing = [n for n in missing if n not in found]
        held |= found
        with suppress(KeyError, RuntimeError):  # Another thread is at it too.
            for oldest in list(held)[: max(len(held) - _HELD_BYTES // self.block, 0)]:
                del held[oldest]
        if missing:
            raise self._damaged(f"in its arrays, {self._verified.describe(missing[0])}")
        return [found[n] for n in blocks]

    def _sound(self, blocks: list[int]) -> dict[int, bytes]:
        """Fetch blocks and their checksums side by side. Gives those that match."""
        start, size, block = self._start, self._verified.size, self.block
        self._spent += len(blocks) * max(block, _REQUEST_BYTES)
        spans = [(start + n * block, start + min((n + 1) * block, size)) for n in blocks]
        pieces, sums = self._file.start_fetching(spans), self._sums_of(blocks)
        found = {}
        for number, piece, expected in zip(blocks, pieces, sums, strict=True):
            if sums_of(data := piece(), size=block)[0] == expected:
                found[number] = bytes(data)
            else:
                self._held_sums.pop(number // _SUMS_A_REQUEST, None)
        return found

    def _sums_of(self, blocks: list[int]) -> list[int]:
        if not isinstance(at := self._sums, int):
            return list(at[blocks].tolist())
        size = _SUMS_A_REQUEST * SUM.itemsize
        if len(self._held_sums) * size > _HELD_BYTES // 2:
            self._held_sums = {}
        wanted, held = {n // _SUMS_A_REQUEST for n in blocks}, self._held_sums
        found = {n: each for n in wanted if (each := held.get(n)) is not None}
        new = sorted(wanted - found.keys())
        spans = [(at + n * size, min(at + (n + 1) * size, self._file.size)) for n in new]
        for number, piece in zip(new, self._file.start_fetching(spans), strict=True):
            held[number] = found[number] = np.frombuffer(bytes(piece()), SUM)
        return [found[n // _SUMS_A_REQUEST].item(n % _SUMS_A_REQUEST) for n in blocks]


class PagedArray(NDArrayOperatorsMixin):
    """Stands in for a long vector of integers. Finding a step needs only `take`, indices, slices
    and `searchsorted`, which read a few blocks. Anything else reads all of it.
    """

    ndim = 1

    def __init__(self, blocks: Blocks, offset: int, dtype: DType, size: int) -> None:
        self._blocks, self._offset, self.dtype, self.size = blocks, offset, dtype, size
        self.shape, self.itemsize = (size,), dtype.itemsize
        self._bins: Bins | None = None

    def __len__(self) -> int:
        return self.size

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        data = self._blocks.read(self._offset, self._offset + self.size * self.itemsize)
        return data.view(self.dtype).astype(dtype or self.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(each) if isinstance(each, PagedArray) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (np.asarray(self),)

    def __iter__(self) -> Iterator[np.generic]:
        return iter(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            if (part := range(self.size)[key]).step == 1:
                offset = self._offset + part.start * self.itemsize
                return PagedArray(self._blocks, offset, self.dtype, len(part))
        elif not isinstance(key, tuple) and np.asarray(key).dtype.kind in "iu":
            return self.take(key)
        return np.asarray(self)[key]

    def take(self, indices: ArrayLike) -> Any:
        places = np.asarray(indices, np.int64)
        if places.size and not 0 <= places.min() <= places.max() < self.size:
            places = np.where(places < 0, places + self.size, places)
            if not 0 <= places.min() <= places.max() < self.size:
                raise IndexError(f"An index is out of range for {self.size} items.")
        offsets = self._offset + places.ravel() * self.itemsize
        return self._blocks.items(offsets, self.dtype).reshape(places.shape)[()]

    def searchsorted(self, values: ArrayLike, side: Literal["left", "right"] = "left") -> Any:
        numbers = np.asarray(values, np.int64).ravel() - (side == "left")
        if not self.size or not len(numbers):
            found = np.zeros_like(numbers)
        elif (data := self._blocks.mapped()) is None:
            found = self._search_remote(numbers)
        else:
            view = data[self._offset :][: self.size * self.itemsize].view(self.dtype)
            # If the two items around an answer are sound, so is it, whatever lay on the way there.
            found = self._search_mapped(view, numbers)
            below, above = self.take(np.stack([found - 1, found]).clip(0, self.size - 1))
            is_between = ((found == 0) | (below <= numbers)) & (
                (found == self.size) | (numbers < above)
            )
            if not is_between.all():  # A block has been fetched again.
                found = np.asarray(self).searchsorted(numbers, "right")
        return found.reshape(np.shape(values))[()]

    def _search_mapped(self, view: Array, numbers: Ints) -> Ints:
        least, most = self.take([0, -1]).tolist()
        if not least == 0 <= numbers.min() <= numbers.max() < most:
            return view.searchsorted(numbers, "right")
        self._bins = self._bins or Bins(view)
        return (self._bins.of(numbers) + 1).clip(1, self.size - 1)

    def _search_remote(self, numbers: Ints) -> Ints:
        """Running sums grow about evenly, so guessing by proportion takes a few round trips.

        Every third guess halves the range, for those that do not.
        """
        least, most = self.take([0, -1]).tolist()
        found = np.where(numbers < least, 0, self.size)
        left = np.flatnonzero((numbers >= least) & (numbers < most))
        # For each number that is left: two places, and the items there, which enclose it.
        state = np.array([[0], [self.size - 1], [least], [most]]).repeat(len(left), axis=1)
        width, first = self._blocks.block // self.itemsize, self._offset // self.itemsize
        turn = 0
        while len(left):
            (low, high, below, above), wanted, turn = state, numbers[left], turn + 1
            share = 0.5 if turn % 3 == 0 else (wanted - below) / (above - below)
            guess = low + ((high - low) * share).astype(np.int64)
            begin = (first + guess) // width * width - first
            places = np.stack([low, high, begin, begin + width - 1, guess, guess + 1])
            places[2:] = places[2:].clip(low + 1, high - 1).clip(low, high)
            items = np.concatenate([state[2:], self.take(places[2:])])
            lower = np.where(items <= wanted, places, -1).argmax(axis=0)
            upper = np.where(items > wanted, places, self.size).argmin(axis=0)
            each = np.arange(len(left))
            state = np.stack(
                [table[row, each] for table in (places, items) for row in (lower, upper)]
            )
            found[left] = state[1]
            is_open = state[1] - state[0] > 1
            left, state = left[is_open], state[:, is_open]
        return found

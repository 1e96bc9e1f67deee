"""Reading a store: a manifest and .npy files, mapped from a disk or fetched from a bucket."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from agnoload.core.ragged import Column, Ints, Ragged, all_below, offsets_of, smallest
from agnoload.extents import Extent, ExtentTables, Layout
from agnoload.files.arrays import pinned_layout, take_from, will_take_from
from agnoload.files.locations import Location, PathLike, locate
from agnoload.formats.store.files import ByShard, StoreFiles
from agnoload.formats.store.files import is_store as is_store
from agnoload.formats.store.manifest import damaged
from agnoload.formats.store.running_sums import RunningSums
from agnoload.sources.source import (
    ByFeature,
    ColumnSource,
    Example,
    Lengths,
    as_dtype,
    check_ranges,
    examples_in,
    in_range,
    part_of,
)

_LOSS_MASK = re.compile(r"(.*_)?loss_mask")
_SAMPLE_TOKENS = 16


class _Runs(NamedTuple):
    """Where one feature of some examples lies."""

    shards: Ints  # The number of each example's shard.
    starts: Ints  # Its first token within that shard's values.
    lengths: Ints  # Its tokens, or 1 for a feature that is one number an example.


class Store(ColumnSource):
    """The examples that `write_store` or `agnoload prepare` wrote. Its arrays are read-only."""

    def __init__(self, path: PathLike | Location) -> None:
        self.__setstate__(StoreFiles(locate(path)))
        if not self.is_remote:
            for array in self._manifest.arrays:
                self._files.check_size(array)

    def __getstate__(self) -> StoreFiles:
        return self._files

    def __setstate__(self, files: StoreFiles) -> None:
        self.path, self._files, self._manifest = files.folder, files, files.manifest
        shards = files.manifest.shards
        self._bounds = offsets_of(np.array([shard.num_examples for shard in shards]))
        self._dtypes = {name: files.manifest.dtype_of(name) for name in shards[0].values}
        self._values = {n: ByShard(files, [s.values[n] for s in shards]) for n in shards[0].values}
        self._offsets = {
            n: ByShard(files, [s.offsets[n] for s in shards]) for n in shards[0].offsets
        }
        self._is_one_map = len(shards) == 1 and not files.is_remote
        self._sums: dict[str, tuple[RunningSums, Ints]] = {}
        self._tables = ExtentTables()
        self._layouts: dict[str, Layout | None] = {}
        if not self.is_remote:
            # Mapping these now lets a store of one shard be read to the end, even if it is
            # replaced meanwhile.
            for array in [*files.manifest.lengths.values(), *shards[0].arrays]:
                files.open(array)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}: {len(self):,} examples of {', '.join(self._dtypes)})"

    def __len__(self) -> int:
        return self._bounds.item(-1)

    @property
    def lengths(self) -> Lengths:
        return {name: self._lengths_of(name) for name in self._manifest.lengths}

    @property
    def aligned(self) -> Mapping[str, str]:
        return dict(self._manifest.aligned)

    @property
    def loss_masks(self) -> Mapping[str, str]:
        return {name: other for name, other in self.aligned.items() if _LOSS_MASK.fullmatch(name)}

    @property
    def identity(self) -> str:
        return self._manifest.identity

    @property
    def is_remote(self) -> bool:
        return self._files.is_remote

    @property
    def gives_views(self) -> bool:
        return self._is_one_map

    def read(self, index: int) -> Example:
        if self.is_remote:
            return self.__getitems__([index])[0]
        shard = int(self._bounds.searchsorted(index, "right")) - 1
        local = index - int(self._bounds[shard])
        return {
            name: self._local_value(shard, name, local).astype(dtype, copy=False)
            for name, dtype in self._dtypes.items()
        }

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        return examples_in(self.read_columns(in_range(indices, len(self)), list(self._dtypes)))

    def sample(self) -> Example:
        if not self.is_remote:
            return self[0]
        first = np.zeros(1, np.int64)
        cut = {
            n: self._runs(n, first, {}, {}).lengths.clip(0, _SAMPLE_TOKENS) for n in self._offsets
        }
        columns = self.read_ranges(first, dict.fromkeys(cut, first), cut, list(self._dtypes))
        return examples_in(columns)[0]

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        return self.read_ranges(indices, {}, {}, features)

    def read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column]:
        indices = self._checked(indices, features)
        if self._is_one_map:
            if views := self._views(indices, starts, lengths, features):
                return views
        elif found := self._tables.take(self.extents, indices, starts, lengths, features):
            return {name: as_dtype(found[0][name], self._dtypes[name]) for name in features}
        try:
            runs = {name: self._runs(name, indices, starts, lengths) for name in features}
            return {name: self._column(name, runs[name]) for name in features}
        except FileNotFoundError as error:
            raise self._files.missing(error.filename) from None

    def _views(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column] | None:
        """Columns of the only shard, by the shortest way. None if its maps cannot be kept."""
        columns: dict[str, Column] = {}
        for name in features:
            if name not in self._layouts:
                self._layouts[name] = _layout(self._values[name], self._offsets.get(name), 0)
            if (layout := self._layouts[name]) is None:
                return None
            for check in layout.checks:
                check()
            if layout.offsets is None:
                columns[name] = layout.values[indices]
                continue
            columns[name] = Ragged(layout.values, *self._bounds_in(layout.offsets, name, indices))
            if name in starts:
                columns[name] = part_of(columns[name], starts[name], lengths[name], name)
        return columns

    def _bounds_in(self, offsets: Ints, name: str, indices: Ints) -> tuple[Ints, Ints]:
        """Where examples start in the only shard, and their lengths."""
        first, end = offsets.take(indices), offsets[1:].take(indices)
        whole, size = end - first, int(self._values[name].sizes[0])
        if not all_below(end, size + 1) or smallest(first | whole) < 0:
            raise self._bad_offsets(0, name)
        return first, whole

    def extents(self, feature: str) -> list[Extent] | None:
        if self.is_remote or feature not in self._values:
            return None
        layout = partial(_layout, self._values[feature], self._offsets.get(feature))
        sizes = enumerate(shard.num_examples for shard in self._manifest.shards)
        return [Extent(size, partial(layout, shard)) for shard, size in sizes]

    def will_read(self, indices: Ints) -> None:
        self.will_read_ranges(indices, {}, {}, list(self._dtypes))

    def will_read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> None:
        indices = self._checked(indices, features)
        for name in features:
            if self._is_one_map and name in self._offsets and len(indices) > 1:
                # So that the pages of the offsets come together, not in turn.
                self._offsets[name][0].will_take(indices, np.full(len(indices), 2))
            runs = self._runs(name, indices, starts, lengths)
            if self._is_one_map:
                self._values[name][0].will_take(runs.starts, runs.lengths)
            else:
                will_take_from(self._values[name], *runs)

    def _checked(self, indices: Ints, features: Sequence[str]) -> Ints:
        for name in features:
            if name not in self._dtypes:
                raise ValueError(
                    f"The store {self.path} has no feature {name!r}. It has {list(self._dtypes)}."
                )
        indices = np.asarray(indices, np.int64)
        if not all_below(indices, len(self)):
            raise IndexError(f"An example id is out of range: {self.path} has {len(self)}.")
        return indices

    def _runs(self, name: str, indices: Ints, starts: ByFeature, lengths: ByFeature) -> _Runs:
        if self._is_one_map and name in self._offsets:
            shards = np.zeros(len(indices), np.int64)
            first, whole = self._bounds_in(self._offsets[name][0].whole(), name, indices)
        else:
            shards = self._bounds.searchsorted(indices, "right") - 1
            if name not in self._offsets:
                return _Runs(shards, indices - self._bounds[shards], np.ones_like(indices))
            # This takes a few NumPy calls, however many shards there are and wherever they lie.
            leader = self._manifest.aligned.get(name, name)
            whole = self._lengths_of(leader)[indices].astype(np.int64)
            sums, shard_starts = self._running_sums(leader)
            first = sums.before(indices) - shard_starts[shards]
        if name not in starts:
            return _Runs(shards, first, whole)
        check_ranges(whole, starts[name], lengths[name], name)
        return _Runs(shards, first + starts[name], lengths[name])

    def _column(self, name: str, runs: _Runs) -> Column:
        if self._is_one_map:
            column = self._values[name][0].take(runs.starts, runs.lengths)
        else:  # A shard may happen to have a narrower dtype than the others.
            column = take_from(self._values[name], *runs, self._dtypes[name])
        return column if name in self._offsets else column.values[column.starts]

    def _local_value(self, shard: int, name: str, local: int) -> Any:
        values = self._values[name][shard].whole()
        if name not in self._offsets:
            return values[local]
        start, end = self._offsets[name][shard].whole()[local : local + 2].tolist()
        if not 0 <= start <= end <= len(values):
            raise self._bad_offsets(shard, name)
        return values[start:end]

    def _lengths_of(self, name: str) -> Any:
        return self._files.open(self._manifest.lengths[name]).whole()

    def _running_sums(self, name: str) -> tuple[RunningSums, Ints]:
        """The sums of a feature's lengths, and the tokens before each shard."""
        if name not in self._sums:
            lengths = self._lengths_of(name)
            sums = RunningSums(lengths)
            shard_starts = sums.before(self._bounds)
            fits = np.array_equal(np.diff(shard_starts), self._values[name].sizes)
            if not fits or (lengths.dtype.kind == "i" and lengths.min() < 0):
                file = self._manifest.lengths[name].file
                raise damaged(self.path, f"{file} does not add up to the tokens of {name!r}")
            self._sums[name] = sums, shard_starts
        return self._sums[name]

    def _bad_offsets(self, shard: int, name: str) -> ValueError:
        file = self._manifest.shards[shard].offsets[name].file
        return damaged(self.path, f"{file} points outside {name!r}")


def _layout(values: ByShard, offsets: ByShard | None, shard: int) -> Layout | None:
    if offsets is None:
        return pinned_layout(values[shard], is_sequence=False)
    return pinned_layout(values[shard], offsets[shard])

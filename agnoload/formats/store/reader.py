"""Reading a store: a manifest and .npy files, mapped from a disk or fetched from cloud storage."""

from typing import Any

import numpy as np

from agnoload.core.fields import Field, Fields, sequence_field
from agnoload.core.ragged import Array, Column, Ints, all_below, offsets_of, smallest
from agnoload.core.source import Cost, Lengths, Spans
from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.remote.url import Url
from agnoload.formats.arrays import ArraySource
from agnoload.formats.format import Files, Opened, Options
from agnoload.formats.store.files import StoreFiles
from agnoload.formats.store.manifest import Manifest, Shard, damaged
from agnoload.sources.join import Join
from agnoload.sources.selection import selected
from agnoload.sources.workers import map_files

_STRIDE = 32


class Store(Join):
    """The examples that `write_store` or `agnoload prepare` wrote. Its arrays are read-only."""

    def __init__(self, path: PathLike | Location) -> None:
        self.__setstate__({"files": StoreFiles(locate(path))})
        if not self.is_remote:
            for array in self._files.manifest.arrays:
                self._files.check_size(array)

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self._files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._files: StoreFiles = state["files"]
        self.path, manifest = self._files.folder, self._files.manifest
        fields, shards = _fields_of(manifest), manifest.shards
        firsts = offsets_of(np.array([shard.num_examples for shard in shards])).tolist()
        super().__init__(
            [_Shard(self._files, fields, *each) for each in zip(shards, firsts, strict=False)],
            fields,
        )
        if not self.is_remote:
            # Mapping these now lets a store of one shard be read to the end, even if it is
            # replaced meanwhile.
            for array in [*manifest.lengths.values(), *shards[0].arrays]:
                self._files.open(array)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}: {len(self):,} examples of {', '.join(self.fields)})"

    def find_lengths(self) -> Lengths:
        files = self._files
        return {name: files.open(array).whole() for name, array in files.manifest.lengths.items()}

    def find_identity(self) -> str:
        return self._files.manifest.identity

    def locate(self, index: int) -> str:
        return f"Example {index} of {self.path}"


def _fields_of(manifest: Manifest) -> Fields:
    first, fields = manifest.shards[0], {}
    for name, array in first.values.items():
        dtype, shape = manifest.dtype_of(name), array.shape[1:]
        field = sequence_field(name, dtype, shape) if name in first.offsets else Field(dtype, shape)
        follows = manifest.aligned.get(name, field.follows)
        fields[name] = field._replace(follows=follows, role=manifest.roles.get(name, field.role))
    return fields


class _Shard(ArraySource):
    """The examples from number `first` on. Its files are opened when they are first read."""

    def __init__(self, files: StoreFiles, fields: Fields, shard: Shard, first: int) -> None:
        self._files, self._fields, self._shard, self._first = files, fields, shard, first
        self.cost = Cost.NETWORK if files.is_remote else Cost.ARRAYS
        self._sums: dict[str, Ints] = {}

    def __len__(self) -> int:
        return self._shard.num_examples

    def find_lengths(self) -> Lengths:
        return {name: self._lengths_of(name) for name in self._files.manifest.lengths}

    def _lengths_of(self, name: str) -> Array:
        whole = self._files.open(self._files.manifest.lengths[name]).whole()
        return whole[self._first : self._first + len(self)]

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        try:
            return super().read(ids, spans)
        except FileNotFoundError as error:
            raise self._files.missing(error.filename) from None

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        values, entry = self._files.open(self._shard.values[name]), self._shard.offsets.get(name)
        if entry is None:
            return values, ids, np.ones_like(ids)
        if self.cost is Cost.NETWORK:
            return values, *self._from_lengths(self.fields[name].follows or name, ids)
        offsets = self._files.open(entry).whole()
        starts, ends = offsets.take(ids), offsets[1:].take(ids)
        lengths = ends - starts
        if not all_below(ends, values.shape[0] + 1) or smallest(starts | lengths) < 0:
            raise damaged(self._files.folder, f"{entry.file} points outside {name!r}")
        return values, starts, lengths

    def _from_lengths(self, name: str, ids: Ints) -> tuple[Ints, Ints]:
        """Offsets are not fetched. Every 32nd is kept, and the lengths give those between."""
        lengths = self._lengths_of(name)
        if name not in self._sums:
            whole = len(lengths) // _STRIDE * _STRIDE
            sums = offsets_of(lengths[:whole].reshape(-1, _STRIDE).sum(axis=1, dtype=np.int64))
            total = sums[-1] + lengths[whole:].sum(dtype=np.int64)
            if total != self._shard.values[name].shape[0] or lengths.min() < 0:
                file = self._files.manifest.lengths[name].file
                cause = f"{file} does not add up to the tokens of {name!r}"
                raise damaged(self._files.folder, cause)
            self._sums[name] = sums
        groups = ids // _STRIDE
        nearby = groups[:, None] * _STRIDE + np.arange(_STRIDE)
        earlier = lengths.take(nearby, mode="clip") * (nearby < ids[:, None])
        starts = self._sums[name][groups] + earlier.sum(axis=1, dtype=np.int64)
        return starts, lengths[ids].astype(np.int64)


def open_stores(files: Files, options: Options) -> Opened:
    def behind() -> list[Location]:
        paths: list[Location] = [path for folder in files for path in folder.iterdir()]
        return sorted((path for path in paths if path.is_file()), key=str)

    remote = any(isinstance(path, Url) for path in files)
    parts = map_files(lambda path: selected(Store(path), options.names), list(files), remote=remote)
    return Opened.of_parts(files, parts, behind)

"""Reading a store: a folder of memory-mapped .npy files and a manifest."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.files.locations import locate
from agnoload.files.memory_map import read_ahead
from agnoload.files.open_files import DataFile
from agnoload.ragged import Column, Ints, Ragged, merge_columns, offsets_of
from agnoload.sources.concatenation import by_part
from agnoload.sources.source import ColumnSource, Example, Lengths
from agnoload.sources.store.manifest import (
    FILE_NAME,
    FORMAT,
    HEADER_BYTES,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    ArrayFile,
    Manifest,
    Shard,
    damaged,
    npy_header,
)

# With fewer examples than this from each shard, a loop over them beats NumPy calls on each shard.
_FEW_EXAMPLES = 12


def is_store(path: str | os.PathLike[str]) -> bool:
    """Whether this folder is a store, sound or damaged, rather than some other data."""
    try:
        with open(Path(path, MANIFEST), "rb") as file:
            return FORMAT.encode() in file.read(4096) or _has_arrays(Path(path))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False


def _has_arrays(path: Path) -> bool:
    return any(map(FILE_NAME.fullmatch, os.listdir(path)))


def _read_manifest(path: Path) -> bytes:
    try:
        with open(path / MANIFEST, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_MANIFEST_BYTES) + 1)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if not path.exists():
            raise FileNotFoundError(f"There is no store at {path}: no such folder.") from None
        raise ValueError(
            f"{path} is not a store, or not a finished one: it has no {MANIFEST}. "
            "If writing it was interrupted, run the same job again."
        ) from None


class Store(ColumnSource):
    """The examples that `write_store` or `agnoload prepare` wrote. Its arrays are read-only."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._load(locate(path))
        for array in self._manifest.arrays:
            self._check_size(array)

    def _load(self, path: Path, expected: str | None = None) -> None:
        self.path = path
        data = _read_manifest(path)
        self._digest = hashlib.sha256(data).hexdigest()
        if expected not in (None, self._digest):
            raise self._replaced()
        self._manifest = manifest = Manifest.from_bytes(data, path)
        self._bounds = offsets_of(np.array([shard.num_examples for shard in manifest.shards]))
        self._dtypes = {name: manifest.dtype_of(name) for name in manifest.shards[0].values}
        self._files: dict[str, DataFile] = {}
        # Holding on to these maps lets a store of one shard be read to the end, even if it is
        # replaced meanwhile. Further shards are mapped when needed, a bounded number at a time.
        held = [*manifest.lengths.values(), *manifest.shards[0].arrays]
        self._held = {array.file: self._open(array) for array in held}

    def __getstate__(self) -> tuple[str, str]:
        return str(self.path), self._digest

    def __setstate__(self, state: tuple[str, str]) -> None:
        self._load(Path(state[0]), expected=state[1])

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}: {len(self):,} examples of {', '.join(self._dtypes)})"

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @property
    def lengths(self) -> Lengths:
        return {name: self._map(array) for name, array in self._manifest.lengths.items()}

    @property
    def aligned(self) -> Mapping[str, str]:
        return dict(self._manifest.aligned)

    def read(self, index: int) -> Example:
        number = int(self._bounds.searchsorted(index, "right")) - 1
        shard, local = self._manifest.shards[number], index - int(self._bounds[number])
        return {
            name: self._value(shard, name, local).astype(dtype, copy=False)
            for name, dtype in self._dtypes.items()
        }

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        for name in features:
            if name not in self._dtypes:
                raise ValueError(
                    f"The store {self.path} has no feature {name!r}. It has {list(self._dtypes)}."
                )
        indices, shards = self._checked(indices), self._manifest.shards
        if len(shards) == 1 or not len(indices):
            return {name: self._column(shards[0], name, indices) for name in features}
        if len(indices) < _FEW_EXAMPLES * len(shards):
            places = self._places(indices)
            return {name: self._gather(places, name) for name in features}
        numbers, local, spots = zip(*by_part(self._bounds, indices), strict=True)
        needed = [(shards[number], ids) for number, ids in zip(numbers, local, strict=True)]
        return {
            name: merge_columns([self._column(shard, name, ids) for shard, ids in needed], spots)
            for name in features
        }

    def will_read(self, indices: Ints) -> None:
        for number, local, _ in by_part(self._bounds, self._checked(indices)):
            shard = self._manifest.shards[number]
            for name, array in shard.values.items():
                if name in shard.offsets:
                    offsets = self._map(shard.offsets[name])
                    if len(local) > 1:  # So that the pages come together, not in turn.
                        read_ahead(offsets, local, 2)
                    starts = np.maximum(offsets[local], 0)
                    read_ahead(self._map(array), starts, offsets[local + 1] - starts)
                else:
                    read_ahead(self._map(array), local, 1)

    def _checked(self, indices: Ints) -> Ints:
        indices = np.asarray(indices, np.int64)
        if np.count_nonzero(indices.view(np.uint64) >= len(self)):  # negative ones too
            raise IndexError(f"An example id is out of range: {self.path} has {len(self)}.")
        return indices

    def _places(self, indices: Ints) -> list[tuple[Shard, int]]:
        numbers = self._bounds.searchsorted(indices, "right") - 1
        shards = map(self._manifest.shards.__getitem__, numbers.tolist())
        return list(zip(shards, (indices - self._bounds[numbers]).tolist(), strict=True))

    def _value(self, shard: Shard, name: str, local: int) -> Any:
        values = self._map(shard.values[name])
        if name not in shard.offsets:
            return values[local]
        start, end = self._map(shard.offsets[name])[local : local + 2].tolist()
        if not 0 <= start <= end <= len(values):
            raise self._bad_offsets(shard, name)
        return values[start:end]

    def _gather(self, places: list[tuple[Shard, int]], name: str) -> Column:
        values = [self._value(shard, name, local) for shard, local in places]
        if name not in self._manifest.shards[0].offsets:
            return np.array(values, self._dtypes[name])
        column = Ragged.of(values)
        return replace(column, values=column.values.astype(self._dtypes[name], copy=False))

    def _column(self, shard: Shard, name: str, local: Ints) -> Column:
        values, dtype = self._map(shard.values[name]), self._dtypes[name]
        if name not in shard.offsets:
            return values[local].astype(dtype, copy=False)
        offsets = self._map(shard.offsets[name])
        starts, ends = offsets.take(local), offsets[1:].take(local)
        column = Ragged(values, starts, ends - starts)
        if np.count_nonzero((starts < 0) | (ends < starts) | (ends > len(values))):
            raise self._bad_offsets(shard, name)
        if values.dtype == dtype:
            return column
        # This shard happened to fit a narrower dtype than the others.
        packed = offsets_of(column.lengths)[:-1]
        return Ragged(column.flatten().astype(dtype), packed, column.lengths)

    def _map(self, array: ArrayFile) -> NDArray[Any]:
        if array.file in self._held:
            return self._held[array.file]
        with suppress(KeyError, FileNotFoundError, ValueError):  # Opening it again says why.
            return self._files[array.file].array(array.dtype, array.shape, offset=HEADER_BYTES)
        return self._open(array)

    def _open(self, array: ArrayFile) -> NDArray[Any]:
        self._check_size(array)
        file = DataFile(self.path / array.file)
        if file.read(0, HEADER_BYTES) != npy_header(array.numpy_dtype, array.shape):
            wanted = f"{array.dtype}{list(array.shape)}"
            raise damaged(self.path, f"the header of {array.file} does not say {wanted}")
        self._files[array.file] = file
        return file.array(array.numpy_dtype, array.shape, offset=HEADER_BYTES)

    def _check_size(self, array: ArrayFile) -> None:
        try:
            size = os.stat(f"{self.path}/{array.file}").st_size
        except FileNotFoundError:
            if hashlib.sha256(_read_manifest(self.path)).hexdigest() != self._digest:
                raise self._replaced() from None
            raise damaged(self.path, f"{array.file} is missing") from None
        if size != array.size:
            raise damaged(self.path, f"{array.file} has {size:,} bytes instead of {array.size:,}")

    def _bad_offsets(self, shard: Shard, name: str) -> ValueError:
        return damaged(self.path, f"{shard.offsets[name].file} points outside {name!r}")

    def _replaced(self) -> ValueError:
        return ValueError(
            f"The store {self.path} was replaced by another one after it was opened. "
            "Open it again and make a new plan, or write new data to a new folder."
        )

"""Reading a store, from a disk or from cloud storage, and checking every byte of one."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from agnoload.core.fields import Field, Fields, sequence_field
from agnoload.core.ragged import Array, Column, Ints, all_below, offsets_of, smallest
from agnoload.core.source import Cost, Lengths, Spans
from agnoload.files.arrays import FileArray
from agnoload.files.checksums import Checksums, sums_of_stream
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.open_files import DataFile
from agnoload.files.remote.url import Url
from agnoload.formats.arrays import ArraySource
from agnoload.formats.format import Files, Opened, Options, order_of
from agnoload.formats.store.manifest import (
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
from agnoload.sources.cache import fingerprint
from agnoload.sources.join import Join, join
from agnoload.sources.selection import selected
from agnoload.sources.workers import map_files

_NO_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

_STRIDE = 32


def is_store(folder: Location) -> bool:
    """Whether this folder is a store, intact or damaged, rather than some other data."""
    try:
        with (folder / MANIFEST).open("rb") as file:
            if FORMAT.encode() in file.read(4096):
                return True
        return any(FILE_NAME.fullmatch(child.name) for child in folder.iterdir())
    except _NO_FILE:
        return False


def read_manifest(folder: Location) -> bytes:
    try:
        with (folder / MANIFEST).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            return file.read(min(size, MAX_MANIFEST_BYTES) + 1)
    except _NO_FILE:
        if not folder.exists():
            raise FileNotFoundError(f"There is no store at {folder}: no such folder.") from None
        raise ValueError(
            f"{folder} is not a store, or not a finished one: it has no {MANIFEST}. "
            "If writing it was interrupted, run the same job again."
        ) from None


class StoreFiles:
    """The files that one manifest names, each opened when it is first needed.

    It pickles as its location, and is refused on the other side if the store was replaced.
    """

    def __init__(self, folder: Location, expected: str | None = None) -> None:
        self.folder, self.is_remote = folder, isinstance(folder, Url)
        if isinstance(folder, Url):
            with suppress(OSError):  # One listing, where it is allowed, saves a request a file.
                folder.iterdir()
        self._text = read_manifest(folder)
        self.manifest = Manifest.from_bytes(self._text, folder)
        self._opened: dict[str, FileArray] = {}
        self._sums: dict[str, DataFile] = {}
        version = hashlib.sha256(self._text)
        if isinstance(folder, Url):
            # Offsets are not fetched if they follow from the lengths.
            values = [array for shard in self.manifest.shards for array in shard.values.values()]
            for array in [*self.manifest.lengths.values(), *values]:
                version.update(str(self.open(array).file.version).encode())
        self._version = version.hexdigest()
        if expected not in (None, self._version):
            raise self._replaced()

    def __reduce__(self) -> tuple[object, ...]:
        return StoreFiles, (self.folder, self._version)

    def open(self, array: ArrayFile) -> FileArray:
        if (opened := self._opened.get(array.file)) is None:
            self.check_size(array)
            file = DataFile(self.folder / array.file, is_index=".values." not in array.file)
            header = npy_header(array.numpy_dtype, array.shape)
            # The manifest says all that a header does, so none is worth a request.
            if not self.is_remote and file.read(0, HEADER_BYTES) != header:
                wanted = f"{array.dtype}{list(array.shape)}"
                raise damaged(self.folder, f"the header of {array.file} does not say {wanted}")
            if self.manifest.has_sums:
                file.checksums = Checksums(partial(self.sums, array), partial(self._damaged, array))
            opened = FileArray(file, array.numpy_dtype, array.shape, HEADER_BYTES)
            self._opened[array.file] = opened
        return opened

    def sums(self, array: ArrayFile, again: bool = False) -> Array:
        try:
            if (file := self._sums.get(array.file)) is None:
                file = DataFile(self.folder / array.sums_file, is_index=True)
                if file.size != array.sums_size:
                    cause = f"has {file.size:,} bytes instead of {array.sums_size:,}"
                    raise damaged(self.folder, f"{array.sums_file} {cause}")
                self._sums[array.file] = file
            return file.as_sums(again)
        except FileNotFoundError:
            raise self.missing(array.sums_file) from None

    def _damaged(self, array: ArrayFile, cause: str) -> ValueError:
        return damaged(self.folder, f"in {array.file}, {cause}")

    def check_size(self, array: ArrayFile) -> None:
        try:
            size = (self.folder / array.file).stat().st_size
        except FileNotFoundError:
            raise self.missing(array.file) from None
        if size != array.size:
            raise damaged(self.folder, f"{array.file} has {size:,} bytes instead of {array.size:,}")

    def missing(self, name: object) -> ValueError:
        """The error for a file that is gone, which is what a new store does to the old one's."""
        if isinstance(self.folder, Url):
            self.folder.refresh()
        if read_manifest(self.folder) != self._text:
            return self._replaced()
        return damaged(self.folder, f"{name} is missing")

    def _replaced(self) -> ValueError:
        return ValueError(
            f"The store {self.folder} was replaced by another one after it was opened. "
            "Open it again and make a new plan, or write new data to a new folder."
        )


class Store(Join):
    """The examples that `write_store` or `agnoload prepare` wrote. Its arrays are read-only."""

    def __init__(self, path: PathLike | Location) -> None:
        self.__setstate__({"files": StoreFiles(locate(path))})
        if not self.is_remote:
            for array in self.files.manifest.arrays:
                self.files.check_size(array)

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.files: StoreFiles = state["files"]
        self.path, manifest = self.files.folder, self.files.manifest
        self.tokenizer = manifest.tokenizer
        fields, shards = _fields_of(manifest), manifest.shards
        firsts = offsets_of(np.array([shard.num_examples for shard in shards])).tolist()
        super().__init__(
            [_Shard(self.files, fields, *each) for each in zip(shards, firsts, strict=False)],
            fields,
        )
        if not self.is_remote:
            # Mapping these now lets a store of one shard be read to the end, even if it is
            # replaced meanwhile.
            for array in [*manifest.lengths.values(), *shards[0].arrays]:
                self.files.open(array)
                if manifest.has_sums:
                    self.files.sums(array)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}: {len(self):,} examples of {', '.join(self.fields)})"

    def find_lengths(self) -> Lengths:
        files = self.files
        if not files.manifest.lengths:
            return super().find_lengths()
        return {name: files.open(array).whole() for name, array in files.manifest.lengths.items()}

    def find_identity(self) -> str:
        return self.files.manifest.identity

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
        self._files, self._shard, self._first = files, shard, first
        self._fields = {  # Its dtypes may be narrower than those of the whole store.
            name: field._replace(dtype=np.dtype(shard.values[name].dtype))
            for name, field in fields.items()
        }
        self.cost = Cost.NETWORK if files.is_remote else Cost.ARRAYS
        self._sums: dict[str, Ints] = {}

    def __len__(self) -> int:
        return self._shard.num_examples

    def find_lengths(self) -> Lengths:
        return {name: self._lengths_of(name) for name in self._files.manifest.planned}

    def _lengths_of(self, name: str) -> Array:
        if not self._files.manifest.lengths:
            lengths = np.diff(self._files.open(self._shard.offsets[name]).whole())
            return lengths.astype(np.int32) if all_below(lengths, 2**31) else lengths
        whole = self._files.open(self._files.manifest.lengths[name]).whole()
        return whole[self._first : self._first + len(self)]

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        try:
            return super().read(ids, spans)
        except FileNotFoundError as error:
            raise self._files.missing(error.filename) from None

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        try:
            super().prefetch(ids, spans)
        except FileNotFoundError as error:
            raise self._files.missing(error.filename) from None

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        values, entry = self._files.open(self._shard.values[name]), self._shard.offsets.get(name)
        if entry is None:
            return values, ids, np.ones_like(ids)
        if self.cost is Cost.NETWORK and self._files.manifest.lengths:
            return values, *self._from_lengths(self.fields[name].follows or name, ids)
        starts, ends = self._files.open(entry).pairs(ids)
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
    def name() -> str:
        paths: list[Location] = [path for folder in files for path in folder.iterdir()]
        return fingerprint(sorted((path for path in paths if path.is_file()), key=str))

    remote = any(isinstance(path, Url) for path in files)
    parts = map_files(lambda path: selected(Store(path), options.names), list(files), remote=remote)
    return Opened(join(parts), name, order_of(files, parts))


class StoreCheck:
    """The files of a store that are to be read. If its manifest is damaged, all that are there."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._manifest_problem = folder, ""
        self._arrays: dict[str, ArrayFile | None] = {}
        self.has_sums, text = False, read_manifest(folder)
        try:
            manifest = Manifest.from_bytes(text, folder)
        except ValueError as error:
            self._manifest_problem = f"cannot be used. {error}"
            files = [file for file in folder.iterdir() if FILE_NAME.fullmatch(file.name)]
            self._arrays = dict.fromkeys(sorted(file.name for file in files))
            self.num_files = len(files) + 1
            self.has_checksum, self.size = False, sum(file.stat().st_size for file in files)
            return
        entry, expected = json.loads(text), json.loads(manifest.to_bytes())
        self.has_checksum, self.has_sums = "checksum" in entry, manifest.has_sums
        if not self.has_checksum and expected["checksum"] in entry.values():
            self._manifest_problem = "has its checksum under a damaged key."
        self._arrays = {array.file: array for array in manifest.arrays}
        self.num_files = len(manifest.files) + 1
        self.size = sum(array.size for array in set(manifest.arrays))

    def problems(self, advance: Callable[[int], object]) -> Iterator[str]:
        """A sentence for each damaged file. `advance` is told of the bytes as they are read."""
        if self._manifest_problem:
            yield f"{self._folder / MANIFEST} {self._manifest_problem}"
        for name, array in self._arrays.items():
            problem, sums = _problem_of(self._folder / name, array, advance)
            if problem:
                yield f"{self._folder / name} {problem}."
            elif array and self.has_sums:
                if not (path := self._folder / array.sums_file).is_file():
                    yield f"{path} is missing."
                elif path.read_bytes() != sums:
                    yield f"{path} does not hold the checksums of {name}, which is intact."


def _problem_of(
    path: Location, array: ArrayFile | None, advance: Callable[[int], object]
) -> tuple[str, bytes]:
    """What is wrong with a file, or else the checksums that it should have."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            digest.update(header := file.read(HEADER_BYTES))
            advance(len(header))
            sums = sums_of_stream(file, digest.update, lambda data: advance(len(data)), read=header)
            size = file.tell()
    except FileNotFoundError:
        return "is missing", b""
    except OSError as error:
        return f"cannot be read ({error.strerror})", b""
    if array and size != array.size:
        return f"has {size:,} bytes instead of {array.size:,}", b""
    if digest.hexdigest()[:20] != path.name.split(".")[2]:
        return "does not match the hash in its name", b""
    if array and header != npy_header(array.numpy_dtype, array.shape):
        return f"is not the {array.dtype}{list(array.shape)} that {MANIFEST} says", b""
    return "", sums

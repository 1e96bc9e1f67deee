"""Writing a store: `write_store`, and the steps that `agnoload prepare` shares with it.

The .npy files are written as streams. They go into the store's folder first, and one rename of the
manifest then makes them count.
"""

import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from agnoload.core.fields import MASKS, Role, sequence_field
from agnoload.core.ragged import Array, Column, Ragged, offsets_of
from agnoload.core.source import Source, masks_in
from agnoload.files.access import Access
from agnoload.files.checksums import SUFFIX, sums_of_stream
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.locks import locked
from agnoload.files.writing import move_into_place, scratch_folder, sync_folder, write_atomically
from agnoload.formats.store.manifest import (
    BLOCK_BYTES,
    BLOCK_CHECKSUMS,
    DTYPES,
    FILE_NAME,
    HEADER_BYTES,
    MANIFEST,
    ArrayFile,
    Manifest,
    Shard,
    TokeniserName,
    is_store_file,
    npy_header,
)
from agnoload.formats.store.reader import Store, is_store
from agnoload.sources.workers import map_files

BLOCK_EXAMPLES = 4096
# One host reads all shards' offsets to make the files of lengths. A larger store goes without.
MOST_LENGTHS = 2**28
_SHARDS_AT_ONCE = 32

# int32 comes before uint32 because every framework takes it.
INTEGER_DTYPES = ("uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "uint64")


def write_store(
    path: PathLike | Location,
    examples: Iterable[Mapping[str, Any]],
    *,
    aligned: Mapping[str, str] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """Write examples to a store in bounded memory, and return the opened store.

    The store appears whole or not at all. If writing fails, an old one stays as it was.

    Args:
        path: The folder. For a URL, the store is written in the local cache folder and uploaded.
        examples: Dicts with the same keys. A feature is one number, or a sequence of shape
            [length, ...], which may be empty. Flat integer sequences are stored in the narrowest
            dtype that holds them. All else keeps its dtype, or if examples differ, gets one that
            holds every value exactly. A source's masks and aligned features stay so.
        aligned: `{"loss_mask": "tokens"}` says that one feature always has the length of another.
            That is checked, and only the other is in `lengths`.
        overwrite: Whether to replace a store at `path`. Both need room until the new one is whole.
        storage_options: For a URL, as in `open_source`.

    Raises:
        FileExistsError: If `path` holds a store and `overwrite` is False, or holds other files and
            no store. Only a store's own files are ever deleted.
        ValueError: If there are no examples, or one has text, other objects or other keys.
    """
    if isinstance(examples, Mapping):
        raise ValueError(
            "examples is one dict, and should be an iterable with a dict for each example. "
            'For a dict of columns, pass ({"tokens": row} for row in columns["tokens"]).'
        )
    if not isinstance(aligned, Mapping | None):
        raise ValueError(f"aligned={aligned!r} should be a dict like {{'loss_mask': 'tokens'}}.")
    source = examples if isinstance(examples, Source) and len(examples) else None
    if source and source.is_concatenated:
        raise ValueError(
            f"The examples of {source!r} are whole files, and a store would take each for one "
            "document. Open the data without concatenate=."
        )
    roles = {name: field.role for name, field in masks_in(source.fields).items()} if source else {}
    aligned = {**(source.aligned if source else {}), **(aligned or {})}
    folder = locate(path, Access(storage_options=storage_options))
    check_folder(folder, overwrite=overwrite)
    with explain_full_disk(folder, "and write it again"), scratch_folder(folder) as scratch:
        writer = ShardWriter(scratch, aligned)
        for columns in _blocks(examples, aligned):
            writer.append(columns)
        if not writer.num_examples:
            raise ValueError(
                f"There are no examples to write to {folder}. Was the iterator used up before?"
            )
        made_by = source.tokenizer if isinstance(source, Store) else None
        manifest, lengths = make_manifest(
            [writer.finish()],
            aligned,
            scratch,
            lambda name: writer.files[name].open("rb"),
            roles,
            made_by,
        )
        publish(folder, manifest, writer.files | lengths, overwrite=overwrite)
    return Store(folder)


class _Feature:
    """The values of one feature that wait to be written, and the form they all must have."""

    def __init__(self, name: str, first: ArrayLike) -> None:
        self.name = name
        self.is_sequence = self._numbers(first, 0).ndim > 0
        self.trailing: tuple[int, ...] | None = None
        self.arrays: list[Array] = []
        self.lengths: list[int] = []
        # An empty list has no dtype or trailing shape, so such values only count if all are empty.
        self.empty: Array = np.zeros(0, np.uint8)

    def _numbers(self, value: ArrayLike, number: int) -> Array:
        try:
            array = np.asarray(value).copy()  # The caller may fill the same buffer again.
            if array.dtype.kind in "biu" or array.dtype.name in DTYPES:
                return array
        except (ValueError, TypeError):
            pass
        raise ValueError(
            f"{self.name!r} of example {number} is {repr(value)[:60]}, and a store holds only "
            "numbers and rectangular arrays of them (bool, integers, or floats, up to 64 bits). "
            "Tokenise or convert this feature, or leave it out."
        )

    def add(self, value: ArrayLike, number: int) -> int:
        """Take the value of example `number`, and return its size in bytes."""
        array = self._numbers(value, number)
        if self.is_sequence != (array.ndim > 0):
            kinds = ("one number", "a sequence")
            raise ValueError(
                f"{self.name!r} is {kinds[array.ndim > 0]} in example {number} but "
                f"{kinds[self.is_sequence]} in example 0. Give it the same form in all."
            )
        if not self.is_sequence:
            self.arrays.append(array[None])
            return array.nbytes
        self.lengths.append(len(array))
        if array.shape != (0,):
            if self.trailing is None:
                self.trailing = array.shape[1:]
            if array.shape[1:] != self.trailing or 0 in self.trailing:
                raise ValueError(
                    f"{self.name!r} of example {number} has the shape {array.shape}, and the "
                    f"feature's trailing dimensions are {self.trailing}. Only the first dimension "
                    "may vary or be 0: transpose the feature, or pad the others."
                )
        if len(array):
            self.arrays.append(array)
        elif array.ndim > 1 or (self.trailing is None and hasattr(value, "dtype")):
            self.empty = array
        return array.nbytes

    def _joined(self) -> Array:
        joined = np.concatenate(self.arrays)
        if joined.dtype.kind != "f":
            return joined
        # NumPy makes floats of integers that meet floats, and of uint64 that meets int64.
        integers = [array for array in self.arrays if array.dtype.kind != "f"]
        if not integers:
            return joined
        low, high = min(int(a.min()) for a in integers), max(int(a.max()) for a in integers)
        dtype = exact_dtype(self.name, low, high, with_floats=len(integers) < len(self.arrays))
        return np.concatenate(self.arrays, dtype=dtype, casting="unsafe")

    def take(self) -> Ragged | Array:
        values = self._joined() if self.arrays else self.empty
        lengths = np.array(self.lengths, np.int64)
        self.arrays, self.lengths = [], []
        return Ragged(values, offsets_of(lengths)[:-1], lengths) if self.is_sequence else values


def _blocks(
    examples: Iterable[Mapping[str, Any]], aligned: Mapping[str, str]
) -> Iterator[dict[str, Ragged | Array]]:
    features: dict[str, _Feature] = {}
    count = size = 0
    for number, example in enumerate(examples):
        if not isinstance(example, Mapping) or not example:
            raise ValueError(
                f"Example {number} is {repr(example)[:60]}, and should be a dict of features, "
                "such as {'tokens': [5, 8, 2]}."
            )
        features = features or _features_of(example, aligned)
        if example.keys() != features.keys():
            raise ValueError(
                f"Example {number} has the features {list(example)}, but example 0 has "
                f"{list(features)}. Give all examples the same ones."
            )
        for name, feature in features.items():
            size += feature.add(example[name], number)
        for name, leader in aligned.items():
            if features[name].lengths[-1] != features[leader].lengths[-1]:
                raise ValueError(
                    f"Example {number} has {features[name].lengths[-1]} values in {name!r} and "
                    f"{features[leader].lengths[-1]} in {leader!r}, which are said to be aligned. "
                    f"Give them one length, or take {name!r} out of aligned."
                )
        count += 1
        if count == BLOCK_EXAMPLES or size >= BLOCK_BYTES:
            yield {name: feature.take() for name, feature in features.items()}
            count = size = 0
    if count:
        yield {name: feature.take() for name, feature in features.items()}


def _features_of(first: Mapping[str, Any], aligned: Mapping[str, str]) -> dict[str, _Feature]:
    for name in first:
        if not isinstance(name, str):
            raise ValueError(f"The feature name {name!r} is not a string. Rename it.")
    features = {name: _Feature(name, value) for name, value in first.items()}
    sequences = [name for name, feature in features.items() if feature.is_sequence]
    for name, leader in aligned.items():
        if name not in sequences or leader not in sequences or leader in aligned:
            raise ValueError(
                f"aligned has {name!r}: {leader!r}. It should map one sequence feature to another "
                f"that is not itself aligned. The sequence features are {sequences}."
            )
    return features


def exact_dtype(feature: str, low: int, high: int, *, with_floats: bool = False) -> str:
    """The smallest dtype that holds the integers from `low` to `high`, and floats if need be.

    >>> exact_dtype("tokens", 0, 50_256), exact_dtype("labels", -100, 50_256)
    ('uint16', 'int32')
    """
    if with_floats and max(-low, high) <= 2**53:
        return "float64"
    for name in () if with_floats else INTEGER_DTYPES:
        if np.iinfo(name).min <= low and high <= np.iinfo(name).max:
            return name
    raise ValueError(
        f"No dtype holds every value of {feature!r} exactly: it has integers from {low} to "
        f"{high}{', and floats' if with_floats else ''}. Give it one dtype."
    )


def read_blocks(file: IO[bytes], dtype: str) -> Iterator[Array]:
    """The flat values of a store's file, a few megabytes at a time."""
    file.seek(HEADER_BYTES)
    while block := file.read(BLOCK_BYTES):
        yield np.frombuffer(block, np.dtype(dtype).newbyteorder("<"))


@dataclass(frozen=True)
class ArrayState:
    """What has been written to one file. `low` and `high` bound the integers among it."""

    dtype: str = "uint8"
    shape: tuple[int, ...] = (0,)
    low: int = 0
    high: int = 0


class ArrayWriter:
    """One growing .npy file, which is rewritten in a wider dtype when new values need one."""

    def __init__(self, stem: Path, feature: str, role: str, *, narrow: bool = False) -> None:
        self.stem, self.feature, self.role, self.narrow = stem, feature, role, narrow
        self.state = ArrayState()

    def append(self, values: Array) -> None:
        old = self.state
        if old.shape[0] and not len(values):
            return
        low, high = old.low, old.high
        if values.size and values.dtype.kind in "biu":
            low, high = min(low, int(values.min())), max(high, int(values.max()))
        shape = (old.shape[0] + len(values), *values.shape[1:])
        new = ArrayState(self._dtype_for(values, low, high), shape, low, high)
        if not old.shape[0]:
            self._path(new).write_bytes(npy_header(np.dtype(new.dtype), shape))
        elif new.dtype != old.dtype:
            self._widen(old, new)
        with open(self._path(new), "ab") as file:
            file.write(_little_endian(values, new.dtype))
        self.state = new

    def _dtype_for(self, values: Array, low: int, high: int) -> str:
        dtype = values.dtype
        kinds = {dtype.kind}
        if self.state.shape[0]:
            kinds.add(np.dtype(self.state.dtype).kind)
            dtype = np.promote_types(dtype, self.state.dtype)
        if kinds in ({"f"}, {"b"}):
            return dtype.name
        if dtype.kind == "f" or (self.narrow and values.ndim == 1):
            return exact_dtype(self.feature, low, high, with_floats="f" in kinds)
        return dtype.name

    def _widen(self, old: ArrayState, new: ArrayState) -> None:
        with open(self._path(old), "rb") as source, open(self._path(new), "wb") as target:
            target.write(bytes(HEADER_BYTES))
            for block in read_blocks(source, old.dtype):
                target.write(_little_endian(block, new.dtype))
        self._path(old).unlink()

    def finish(self) -> tuple[ArrayFile, Path]:
        """Complete the file. Returns its entry for the manifest, and where it lies for now.

        Its checksums are written beside it.
        """
        entry, path = ArrayFile("", self.state.dtype, self.state.shape), self._path(self.state)
        with open(path, "r+b") as file:
            file.write(npy_header(entry.numpy_dtype, entry.shape))
            file.seek(0)
            sums = sums_of_stream(file, (digest := hashlib.sha256()).update)
            os.fsync(file.fileno())
        with open(f"{path}{SUFFIX}", "wb") as beside:
            beside.write(sums)
            beside.flush()
            os.fsync(beside.fileno())
        label = re.sub(r"[^A-Za-z0-9_]", "_", self.feature)[:40] or "_"
        return replace(entry, file=f"{label}.{self.role}.{digest.hexdigest()[:20]}.npy"), path

    def _path(self, state: ArrayState) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{self.role}.{state.dtype}.part")


def _little_endian(values: Array, dtype: str) -> memoryview:
    flat = np.ascontiguousarray(values, np.dtype(dtype).newbyteorder("<")).reshape(-1)
    return flat.view(np.uint8).data


class ShardWriter:
    """Appends columns to the files of one shard, in the scratch folder `folder`.

    After `finish`, `files` says where each file that the manifest names can be found.
    """

    def __init__(self, folder: Path, aligned: Mapping[str, str]) -> None:
        self.folder, self.aligned = folder, dict(aligned)
        self.num_examples = 0
        self.files: dict[str, Path] = {}
        self._values: dict[str, ArrayWriter] = {}
        self._offsets: dict[str, ArrayWriter] = {}

    def _add_feature(self, name: str, *, is_sequence: bool) -> None:
        stem = self.folder / str(len(self._values))
        self._values[name] = ArrayWriter(stem, name, "values", narrow=is_sequence)
        if is_sequence and name not in self.aligned:
            self._offsets[name] = ArrayWriter(stem, name, "offsets")

    def append(self, columns: Mapping[str, Column]) -> None:
        """Add examples. Every call has the same features, and each `Ragged` is gap-free."""
        if not self._values:
            for name, column in columns.items():
                self._add_feature(name, is_sequence=not isinstance(column, np.ndarray))
            for offsets in self._offsets.values():
                offsets.append(np.zeros(1, np.int64))
        for name, column in columns.items():
            writer = self._values[name]
            if not isinstance(column, np.ndarray):
                if name in self._offsets:
                    self._offsets[name].append(column.lengths.cumsum() + writer.state.shape[0])
                writer.append(column.values if isinstance(column, Ragged) else column.flatten())
                count = len(column.lengths)
            else:
                writer.append(column)
                count = len(column)
        self.num_examples += count

    def finish(self) -> Shard:
        values, offsets = _finish(self._values, self.files), _finish(self._offsets, self.files)
        offsets |= {name: offsets[leader] for name, leader in self.aligned.items()}
        return Shard(self.num_examples, values, offsets)


def _finish(writers: Mapping[str, ArrayWriter], files: dict[str, Path]) -> dict[str, ArrayFile]:
    entries = {}
    for name, writer in writers.items():
        entries[name], path = writer.finish()
        files |= {entries[name].file: path, entries[name].sums_file: Path(f"{path}{SUFFIX}")}
    return entries


def make_manifest(
    shards: Sequence[Shard],
    aligned: Mapping[str, str],
    folder: Path,
    open_file: Callable[[str], IO[bytes]],
    roles: Mapping[str, Role] | None = None,
    tokenizer: TokeniserName | None = None,
) -> tuple[Manifest, dict[str, Path]]:
    """Write the lengths of all shards into `folder`. Returns the manifest and the new files.

    It records the role of each mask: that in `roles`, or else the one that its name gives it.
    """

    def opened(array: ArrayFile) -> IO[bytes]:
        if array.size > BLOCK_BYTES:
            return open_file(array.file)
        with open_file(array.file) as file:
            return BytesIO(file.read())

    writers = {}
    has_lengths = not shards[1:] or sum(shard.num_examples for shard in shards) <= MOST_LENGTHS
    for number, name in enumerate(n for n in shards[0].offsets if has_lengths and n not in aligned):
        writers[name] = ArrayWriter(folder / str(number), name, "lengths", narrow=True)
        for at in range(0, len(shards), _SHARDS_AT_ONCE):
            some = [shard.offsets[name] for shard in shards[at : at + _SHARDS_AT_ONCE]]
            for file in map_files(opened, some, remote=True):
                last = np.zeros(0, np.int64)
                with file:
                    for offsets in read_blocks(file, "int64"):
                        writers[name].append(np.diff(offsets, prepend=last))
                        last = offsets[-1:]
    files: dict[str, Path] = {}
    arrays = {name: shards[0].values[name] for name in shards[0].offsets}
    usual = {n: sequence_field(n, a.numpy_dtype, a.shape[1:]).role for n, a in arrays.items()}
    masks = {name: role for name, role in (usual | dict(roles or {})).items() if role in MASKS}
    lengths = _finish(writers, files)
    return Manifest(dict(aligned), lengths, tuple(shards), masks, tokenizer, BLOCK_CHECKSUMS), files


def refresh(path: Location) -> None:
    """Forget what is known of a folder in a bucket."""
    if not isinstance(path, Path):
        path.refresh()


def _holds_a_store(path: Location) -> FileExistsError:
    return FileExistsError(
        f"{path} already holds a store. Choose another folder, or pass overwrite=True "
        "(--overwrite on the command line) to replace it."
    )


def check_folder(path: Location, *, overwrite: bool) -> None:
    """Refuse to write into a folder if that could lose anything."""
    refresh(path)
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a store is a folder. Choose another path.")
    names = [child.name for child in path.iterdir()] if path.exists() else []
    if MANIFEST in names and is_store(path):
        if not overwrite:
            raise _holds_a_store(path)
        return
    own = (n for n in names if FILE_NAME.match(n) or is_store_file(n))
    if foreign := {n for n in names if not n.startswith((".", "lost+found"))}.difference(own):
        raise FileExistsError(
            f"{path} is not a store and holds other files, such as {min(foreign)!r}. "
            "Choose a new or empty folder."
        )


@contextmanager
def explain_full_disk(path: object, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f"There is no room to write the store {path} ({os.strerror(error.errno)}). Nothing "
            f"that was stored there is lost. Free some space or choose another disk, {advice}.",
        ) from error


def put_files(path: Location, files: Mapping[str, Path], *, replace: bool = True) -> None:
    """Move finished files from a scratch folder into the store's, each in one step.

    Without `replace`, a file of the same name stays: it has the same bytes, and may be in use.
    """

    def put(name: str) -> None:
        if isinstance(target := path / name, Path):
            move_into_place(files[name], target, replace=replace)
        else:
            with suppress(FileExistsError):
                target.upload(files[name], replace=replace)

    map_files(put, list(files), remote=not isinstance(path, Path))
    if isinstance(path, Path):
        sync_folder(path)


def publish(
    path: Location,
    manifest: Manifest,
    files: Mapping[str, Path],
    *,
    overwrite: bool,
    replace: bool = True,
) -> None:
    """Put in the last `files`, and then the manifest. Until then, an older store stays whole.

    A bucket has no locks, so of several writers there the one that creates the manifest wins.
    """
    text = manifest.to_bytes()
    with locked(path, wait=True) if isinstance(path, Path) else nullcontext():
        check_folder(path, overwrite=overwrite)
        before: list[Location] = list(path.iterdir())
        put_files(path, files, replace=replace)
        if isinstance(path, Path):
            with write_atomically(path / MANIFEST) as draft:
                draft.write(text)
            sync_folder(path.parent)
        else:
            try:
                (path / MANIFEST).upload(text, replace=overwrite)
            except FileExistsError:
                path.refresh()
                if (path / MANIFEST).read_bytes() != text:  # Else a retry met its own first try.
                    raise _holds_a_store(path) from None
        remove_unused(before, manifest)


def remove_unused(found: Iterable[Location], manifest: Manifest) -> None:
    """Remove the files of an older store, and those that an interrupted writer moved in."""
    used = manifest.files
    remove([file for file in found if is_store_file(file.name) and file.name not in used])


def remove(files: Sequence[Location]) -> None:
    def unlink(file: Location) -> None:
        with suppress(OSError):  # Windows keeps a file that a reader has mapped.
            file.unlink()

    map_files(unlink, files, remote=not all(isinstance(file, Path) for file in files))

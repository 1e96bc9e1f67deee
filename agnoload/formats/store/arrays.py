"""Writing the .npy files of a store as streams, with checkpoints to go back to."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.fields import MASKS, Role, sequence_field
from agnoload.core.ragged import Ragged
from agnoload.formats.store.manifest import HEADER_BYTES, ArrayFile, Manifest, Shard, npy_header

BLOCK_BYTES = 8 << 20
# int32 comes before uint32 because every framework takes it.
INTEGER_DTYPES = ("uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "uint64")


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


def read_blocks(file: IO[bytes], dtype: str) -> Iterator[NDArray[Any]]:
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
        self.state = self._saved = ArrayState()

    def append(self, values: NDArray[Any]) -> None:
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

    def _dtype_for(self, values: NDArray[Any], low: int, high: int) -> str:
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
        if not (self._saved.shape[0] and old.dtype == self._saved.dtype):
            self._path(old).unlink()  # Otherwise the last checkpoint still needs it.

    def checkpoint(self) -> dict[str, Any]:
        with open(self._path(self.state), "ab") as file:
            os.fsync(file.fileno())
        self._saved = self.state
        return asdict(self.state)

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Go back to a checkpoint, forgetting what was written after it."""
        state = replace(ArrayState(**saved), shape=tuple(saved["shape"]))
        size = ArrayFile("", state.dtype, state.shape).size
        if self._path(state).stat().st_size < size:
            raise ValueError(f"{self._path(state)} is shorter than its checkpoint says.")
        os.truncate(self._path(state), size)
        self.state = self._saved = state

    def finish(self) -> tuple[ArrayFile, Path]:
        """Complete the file. Returns its entry for the manifest, and where it lies for now."""
        entry, path = ArrayFile("", self.state.dtype, self.state.shape), self._path(self.state)
        with open(path, "r+b") as file:
            file.write(npy_header(entry.numpy_dtype, entry.shape))
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())
        label = re.sub(r"[^A-Za-z0-9_]", "_", self.feature)[:40] or "_"
        return replace(entry, file=f"{label}.{self.role}.{digest[:20]}.npy"), path

    def _path(self, state: ArrayState) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{self.role}.{state.dtype}.part")


def _little_endian(values: NDArray[Any], dtype: str) -> memoryview:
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

    def append(self, columns: Mapping[str, Ragged | NDArray[Any]]) -> None:
        """Add examples. Every call has the same features, and each `Ragged` is gap-free."""
        if not self._values:
            for name, column in columns.items():
                self._add_feature(name, is_sequence=isinstance(column, Ragged))
            for offsets in self._offsets.values():
                offsets.append(np.zeros(1, np.int64))
        for name, column in columns.items():
            writer = self._values[name]
            if isinstance(column, Ragged):
                if name in self._offsets:
                    self._offsets[name].append(column.lengths.cumsum() + writer.state.shape[0])
                writer.append(column.values)
                count = len(column.lengths)
            else:
                writer.append(column)
                count = len(column)
        self.num_examples += count

    def checkpoint(self) -> dict[str, Any]:
        """Make what was appended durable, and return plain data that `restore` takes."""
        return {
            "num_examples": self.num_examples,
            "values": {name: writer.checkpoint() for name, writer in self._values.items()},
            "offsets": {name: writer.checkpoint() for name, writer in self._offsets.items()},
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name, state in saved["values"].items():
            self._add_feature(name, is_sequence=name in saved["offsets"] or name in self.aligned)
            self._values[name].restore(state)
        for name, state in saved["offsets"].items():
            self._offsets[name].restore(state)
        self.num_examples = saved["num_examples"]

    def finish(self) -> Shard:
        values, offsets = _finish(self._values, self.files), _finish(self._offsets, self.files)
        offsets |= {name: offsets[leader] for name, leader in self.aligned.items()}
        return Shard(self.num_examples, values, offsets)


def _finish(writers: Mapping[str, ArrayWriter], files: dict[str, Path]) -> dict[str, ArrayFile]:
    entries = {}
    for name, writer in writers.items():
        entries[name], path = writer.finish()
        files[entries[name].file] = path
    return entries


def make_manifest(
    shards: Sequence[Shard],
    aligned: Mapping[str, str],
    folder: Path,
    open_file: Callable[[str], IO[bytes]],
    roles: Mapping[str, Role] | None = None,
) -> tuple[Manifest, dict[str, Path]]:
    """Write the lengths of all shards into `folder`. Returns the manifest and the new files.

    It records the role of each mask: that in `roles`, or else the one that its name gives it.
    """
    writers = {}
    for number, name in enumerate(name for name in shards[0].offsets if name not in aligned):
        writers[name] = ArrayWriter(folder / str(number), name, "lengths", narrow=True)
        for shard in shards:
            last = np.zeros(0, np.int64)
            with open_file(shard.offsets[name].file) as file:
                for offsets in read_blocks(file, "int64"):
                    writers[name].append(np.diff(offsets, prepend=last))
                    last = offsets[-1:]
    files: dict[str, Path] = {}
    arrays = {name: shards[0].values[name] for name in shards[0].offsets}
    usual = {n: sequence_field(n, a.numpy_dtype, a.shape[1:]).role for n, a in arrays.items()}
    masks = {name: role for name, role in (usual | dict(roles or {})).items() if role in MASKS}
    return Manifest(dict(aligned), _finish(writers, files), tuple(shards), masks), files

"""The store's manifest and .npy headers, as docs/reference/stored-formats.md describes them."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Self, TypeVar, get_args

import numpy as np

from agnoload.core.fields import Role, Separator
from agnoload.core.ragged import DType, ceil_div
from agnoload.files import checksums

FORMAT = "agnoload-store"
VERSION = 2  # Only a store without files of lengths says 2. Any other says 1.
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 << 20
# Optional keys, which are no part of the identity of a store.
NOTES = ("roles", "tokenizer", "block_checksums", "separator", "job")
BLOCK_CHECKSUMS = "crc32/4096"
HEADER_BYTES = 128
BLOCK_BYTES = 8 << 20  # How much of a file is held at a time, to write it or to check it.
# A file is named after its content, so two versions of a store can never be mixed up, and a
# writer that is run twice writes the same files.
FILE_NAME = re.compile(r"[A-Za-z0-9_-]{1,40}\.(values|offsets|lengths)\.[0-9a-f]{20}\.npy")
_SUMS_NAME = re.compile(r"[0-9a-f]{20}\.crc")
DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)

T = TypeVar("T")


def npy_header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    """What `numpy.save` puts before such an array. Readers compare it, so nothing is evaluated.

    >>> npy_header(np.dtype("uint16"), (3,))[10:].strip()
    b"{'descr': '<u2', 'fortran_order': False, 'shape': (3,), }"
    """
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    size = HEADER_BYTES - 10
    if len(text) >= size:
        raise ValueError(f"The shape {shape} has too many dimensions for a store: flatten some.")
    return b"\x93NUMPY\x01\x00" + size.to_bytes(2, "little") + f"{text:{size - 1}}\n".encode()


@dataclass(frozen=True)
class ArrayFile:
    """One .npy file of a store."""

    file: str  # Its name within the store's folder, which holds a hash of its content.
    dtype: str  # One of DTYPES.
    shape: tuple[int, ...]  # The first axis counts tokens, or else examples.

    @property
    def numpy_dtype(self) -> DType:
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return HEADER_BYTES + math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def sums_file(self) -> str:
        """The name of the file beside it that has a checksum for each of its blocks."""
        return self.file.split(".")[2] + checksums.SUFFIX

    @property
    def sums_size(self) -> int:
        return ceil_div(self.size, checksums.BLOCK_BYTES) * checksums.SUM.itemsize

    @classmethod
    def parse(cls, entry: object) -> Self:
        file, dtype = _field(entry, "file", str), _field(entry, "dtype", str)
        _require(FILE_NAME.fullmatch(file) is not None, f"{file[:80]!r} is not a store's file")
        _require(dtype in DTYPES, f"{file} has the unknown dtype {dtype[:80]!r}")
        shape = tuple(_field(entry, "shape", list))
        _require(all(type(n) is int and 0 <= n < 2**62 for n in shape), f"{file} has a bad shape")
        _require(len(shape) > 0 and all(shape[1:]), f"{file} has a bad shape")
        return cls(file, dtype, shape)


@dataclass(frozen=True)
class Shard:
    """A run of examples. Only sequence features have offsets."""

    num_examples: int
    values: Mapping[str, ArrayFile]  # By feature: its sequences end to end, or its numbers.
    offsets: Mapping[str, ArrayFile]  # By feature: where each sequence starts, and the last ends.

    @property
    def arrays(self) -> list[ArrayFile]:
        return [*self.values.values(), *self.offsets.values()]

    @classmethod
    def parse(cls, entry: object) -> Self:
        count = _field(entry, "num_examples", int)
        values, offsets = _arrays(entry, "values"), _arrays(entry, "offsets")
        _require(count > 0 and len(values) > 0, "a shard is empty")
        _require(offsets.keys() <= values.keys(), "a shard has offsets without values")
        for name, array in values.items():
            _require(name in offsets or array.shape[0] == count, f"{array.file} has a bad shape")
        for array in offsets.values():
            fits = (array.dtype, array.shape) == ("int64", (count + 1,))
            _require(fits, f"{array.file} does not fit a shard of {count} examples")
        return cls(count, values, offsets)


@dataclass(frozen=True)
class TokeniserName:
    """The tokeniser that made a store."""

    name: str  # As `--tokenizer` takes it.
    checksum: str  # Of its model, which tells whether the name still means the same one.


@dataclass(frozen=True)
class Manifest:
    """Everything a store holds. `lengths` covers all shards, so that it is one memory map.

    A store of very many examples has no `lengths`, and its offsets give them.
    """

    aligned: Mapping[str, str]  # Features that have the lengths of another, and that other.
    lengths: Mapping[str, ArrayFile]  # For each sequence feature that is not aligned.
    shards: tuple[Shard, ...]  # In the order of their examples.
    # Those of the masks. A feature that is not here goes by its name.
    roles: Mapping[str, Role] = field(default_factory=dict)
    tokenizer: TokeniserName | None = None
    block_checksums: str = ""  # BLOCK_CHECKSUMS, if every array has its `sums_file`.
    separator: Separator | None = None  # An id that ends, or begins, each example and nothing else.
    job: str = ""  # A digest of the files and options from which `prepare(shard=)` made it.

    @property
    def planned(self) -> list[str]:
        """The sequence features that are not aligned with another."""
        return [name for name in self.shards[0].offsets if name not in self.aligned]

    @property
    def num_examples(self) -> int:
        return sum(shard.num_examples for shard in self.shards)

    @property
    def arrays(self) -> list[ArrayFile]:
        return [*self.lengths.values(), *(a for shard in self.shards for a in shard.arrays)]

    @property
    def has_sums(self) -> bool:
        return self.block_checksums == BLOCK_CHECKSUMS

    @property
    def files(self) -> set[str]:
        """The names of all files but the manifest."""
        arrays = self.arrays
        return {a.file for a in arrays} | {a.sums_file for a in arrays if self.has_sums}

    def dtype_of(self, feature: str) -> DType:
        """The dtype that holds this feature in every shard."""
        return np.result_type(*{shard.values[feature].dtype for shard in self.shards})

    @cached_property
    def identity(self) -> str:
        """A name for the content, since the name of each file holds the hash of its own."""
        return _checksum({"aligned": self.aligned, "lengths": self.lengths, "shards": self.shards})

    def to_bytes(self) -> bytes:
        version = VERSION if self.planned and not self.lengths else 1
        head = {"format": FORMAT, "version": version, "num_examples": self.num_examples}
        entry = head | {
            key: value for key, value in asdict(self).items() if value or key not in NOTES
        }
        return json.dumps(entry | {"checksum": _checksum(entry)}, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, path: object) -> Self:
        """Check and parse the manifest of the store at `path`."""
        try:
            _require(len(data) <= MAX_MANIFEST_BYTES, f"it is over {MAX_MANIFEST_BYTES >> 20} MiB")
            entry = json.loads(data)
            _require(_field(entry, "format", str) == FORMAT, f"its format is not {FORMAT!r}")
            version = _field(entry, "version", int)
            _require(version >= 1, f"its version is {version}")
            if version <= VERSION:
                manifest, checksum = cls._parse(entry), entry.pop("checksum", None)
                _require(checksum in (None, _checksum(entry)), "it does not match its checksum")
                return manifest
        except (ValueError, RecursionError) as error:
            raise damaged(path, f"{MANIFEST} cannot be used ({error})") from None
        raise ValueError(
            f"The store {path} has format version {version}, and this agnoload reads up to "
            f"version {VERSION}. Upgrade agnoload, or write the store again with this one."
        )

    @classmethod
    def _parse(cls, entry: object) -> Self:
        shards = tuple(map(Shard.parse, _field(entry, "shards", list)))
        roles = _field(entry, "roles", dict) if isinstance(entry, dict) and "roles" in entry else {}
        _require(all(role in get_args(Role) for role in roles.values()), "it has an unknown role")
        made_by = None
        if isinstance(entry, dict) and (named := entry.get("tokenizer")) is not None:
            made_by = TokeniserName(_field(named, "name", str), _field(named, "checksum", str))
        aligned = _field(entry, "aligned", dict)
        sums = str(entry.get("block_checksums", "")) if isinstance(entry, dict) else ""
        separator = None
        if isinstance(entry, dict) and (pair := entry.get("separator")) is not None:
            fits = isinstance(pair, list) and list(map(type, pair)) == [int, bool]
            _require(fits, "its separator is not an id and a truth value")
            separator = Separator(*pair)
        job = str(entry.get("job", "")) if isinstance(entry, dict) else ""
        lengths = _arrays(entry, "lengths")
        self = cls(aligned, lengths, shards, roles, made_by, sums, separator, job)
        count = _field(entry, "num_examples", int)
        _require(0 < count == self.num_examples, f"its shards do not hold {count} examples")
        planned = list(lengths) if _field(entry, "version", int) == 1 else self.planned
        _require(not lengths or lengths.keys() == set(planned), "lengths are missing")
        for array in self.lengths.values():
            fits = "int" in array.dtype and array.shape == (count,)
            _require(fits, f"{array.file} does not hold {count} lengths")
        for name, leader in self.aligned.items():
            fits = isinstance(leader, str) and leader in planned and name not in planned
            _require(fits, f"{name!r} is aligned with a feature that has no lengths")
        arrays = self.arrays
        one_each = len(set(arrays)) == len({array.file for array in arrays})
        _require(one_each, "it describes one file in two ways")
        first = shards[0].values
        for shard in shards:
            _require(shard.values.keys() == first.keys(), "its shards have different features")
            _require(shard.offsets.keys() == {*planned, *self.aligned}, "offsets are missing")
            for name, array in shard.values.items():
                _require(array.shape[1:] == first[name].shape[1:], f"{array.file} has a bad shape")
            for name, leader in self.aligned.items():
                _require(shard.offsets[name] == shard.offsets[leader], f"{name!r} is not aligned")
        return self


def is_store_file(name: str) -> bool:
    """Whether this is the name of an array of some store, or of its checksums."""
    return bool(FILE_NAME.fullmatch(name) or _SUMS_NAME.fullmatch(name))


def damaged(path: object, cause: str) -> ValueError:
    return ValueError(f"The store {path} is damaged: {cause}. Copy it again, or write it again.")


def _checksum(entry: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(entry, default=vars).encode()).hexdigest()[:32]


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _field(entry: object, key: str, kind: type[T]) -> T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind:
        raise ValueError(f"{key!r} is missing or is no {kind.__name__}")
    return value


def _arrays(entry: object, key: str) -> dict[str, ArrayFile]:
    return {name: ArrayFile.parse(array) for name, array in _field(entry, key, dict).items()}

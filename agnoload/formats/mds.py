"""Mosaic's MDS: a folder of shards, and an index.json that lists them.

A shard holds the number of its samples, the byte at which each starts, its columns as JSON, and
then the samples. A sample holds the size of each column that has no fixed one, and then the
columns. Counts and sizes are little-endian uint32.

One scan of the shards finds where each column of each sample lies, and that is kept in the cache.
It compares each shard with its hash in index.json, and keeps block checksums for later reads.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar, cast

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.fields import Field, sequence_field
from agnoload.core.ragged import Array, Column, Ints, Ragged, offsets_of
from agnoload.core.source import (
    LONGEST,
    Cost,
    Example,
    Lengths,
    Source,
    Span,
    Spans,
    no_sequences,
    split_examples,
)
from agnoload.files.checksums import SUM, Checksums, RunningSums
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.streams import open_stream
from agnoload.formats.arrays import cost_of, identity_of_rows
from agnoload.formats.copies import cached_copy
from agnoload.formats.format import HEAD_BYTES, Files, Opened, Options, corrupt_file, order_of
from agnoload.formats.index import IndexedFiles, concatenated
from agnoload.sources.cache import Arrays, digest, entry, fingerprint
from agnoload.sources.examples import Examples, LengthsKey, as_example
from agnoload.sources.join import join
from agnoload.sources.selection import Names, is_wanted, resolve, selected
from agnoload.sources.workers import map_files, progress

T = TypeVar("T")

INDEX = "index.json"
_SCAN_BYTES = 2**23
_MOST_AXES = 64
# An array's dtype has a code: its number of bits, plus 1 if it is signed, or plus 2 for a float.
_DTYPES = {
    bits + k: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for k, kind in enumerate("uif")
    if (bits, kind) != (8, "f")
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()}
_ARRAY = re.compile(rf"ndarray(?::({'|'.join(_CODES)})?(?::([1-9]\d*(?:,[1-9]\d*){{0,63}}))?)?")
# Any other column, such as an image, comes as the bytes that are stored.
_DECODERS: dict[str, Callable[[bytes], object]] = {
    "str": bytes.decode,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
}
# The hashes that Mosaic writes, the quickest first.
_HASHES = ["xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", "md5"]
_HASHES += sorted(name for name in hashlib.algorithms_guaranteed if "shake" not in name)
_ARROW_CODECS = {"br": "brotli", "snappy": "snappy"}


def is_mds(folder: Location) -> bool:
    if not (folder / INDEX).is_file():
        return False
    with (folder / INDEX).open("rb") as file:
        head = file.read(HEAD_BYTES)
    return (
        re.search(rb'"shards":\s*\[\s*(\]|\{.*"column_(names|encodings)")', head, re.S) is not None
    )


def open_mds(files: Files, options: Options) -> Opened:
    read: list[Location] = []

    def open_folder(folder: Location) -> Source:
        """Sub-folders whose indexes were merged may differ as joined sources may."""
        shards = _read_index(folder)
        chosen = {c: _choose(c, options.names, folder) for c in {each.columns for each in shards}}
        # All are found first, since their total size decides how to read.
        found = map_files(partial(_find, folder), shards, remote=not isinstance(folder, Path))
        read.extend(file.path for file in found)
        alike = groupby(zip(shards, found, strict=True), lambda pair: chosen[pair[0].columns])
        parts = [Mds(folder, dict(some), columns, options.cache) for columns, some in alike]
        return join([selected(part, options.names) for part in parts])

    sources = list(map(open_folder, files))
    return Opened(join(sources), lambda: fingerprint(read), order_of(files, sources))


class _Encoding(NamedTuple):
    """How one column is stored.

    Attributes:
        size: its bytes in every sample, or None if each sample says.
        code: that of its dtype, if it holds numbers of a fixed one.
        shape: if that is fixed. It is () for one number.
    """

    name: str
    kind: str
    size: int | None
    code: int | None = None
    shape: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, name: str, text: str, size: int | None) -> Self:
        if type(name) is not str or not (size is None or (type(size) is int and 0 < size < 2**32)):
            raise ValueError(f"the column {name!r} has a bad name or size")
        if array := _ARRAY.fullmatch(text):
            shape = tuple(map(int, array[2].split(","))) if array[2] else None
            return cls(name, "ndarray", size, _CODES.get(array[1]), shape)
        if code := _CODES.get("int64" if text == "int" else text):
            return cls(name, "number", size, code, ())
        if text.startswith("ndarray"):
            raise ValueError(f"the column {name!r} has the unknown encoding {text!r}")
        return cls(name, text, size)

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("ndarray", "number")


_Encodings = tuple[_Encoding, ...]


def _encodings_in(config: dict[str, list[str]]) -> _Encodings:
    lists = [config[f"column_{key}"] for key in ("names", "encodings", "sizes")]
    if len(set(lists[0])) < len(lists[0]) or not lists[0]:
        raise ValueError("it has no column, or two of one name")
    return tuple(_Encoding.parse(*column) for column in zip(*lists, strict=True))


class _Shard(NamedTuple):
    """A file as index.json describes it. `size` is its bytes once it is unpacked."""

    name: str
    packed_name: str
    codec: str
    size: int
    samples: int
    columns: _Encodings
    hash: tuple[str, str] | None  # The name and the value of one, of the unpacked bytes.

    @classmethod
    def parse(cls, shard: dict[str, Any]) -> Self:
        name, size = shard["raw_data"]["basename"], shard["raw_data"]["bytes"]
        packed = (shard["zip_data"] or {}).get("basename") or name
        for path in map(PurePosixPath, [name, packed]):
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{str(path)!r} lies outside the folder")
        if not all(type(count) is int and 0 <= count < 2**32 for count in (size, shard["samples"])):
            raise ValueError(f"{name} has a bad size or number of samples")
        codec = (shard["compression"] or "").partition(":")[0]
        hashes = shard["raw_data"].get("hashes") or {}
        hash = next(((kind, hashes[kind].lower()) for kind in _HASHES if kind in hashes), None)
        return cls(name, packed, codec, size, shard["samples"], _encodings_in(shard), hash)


def _read_index(folder: Location) -> list[_Shard]:
    """The shards that have any samples."""
    path = folder / INDEX
    with path.open("rb") as file:
        text = file.read()
    try:
        entries = json.loads(text)["shards"]
        others = {(each["format"], each["version"]) for each in entries} - {("mds", 2)}
        shards = [] if others else list(map(_Shard.parse, entries))
        if len({shard.name for shard in shards}) < len(shards):
            raise ValueError("it lists a shard twice")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else error
        raise corrupt_file(path, cause) from None
    for format, version in others:
        raise ValueError(
            f"{path} lists shards of Mosaic's format {format!r}, version {version}, and only "
            "'mds', version 2, is read. Pass streaming.LocalDataset(folder) to open_source."
        )
    if not any(shard.samples for shard in shards):
        raise ValueError(f"{path} lists no samples. Write the data set again.")
    return [shard for shard in shards if shard.samples]


def _choose(columns: _Encodings, names: Names | None, folder: Location) -> _Encodings:
    """The columns that were asked for, and those that may be their masks."""
    everything = [column.name for column in columns]
    named = set() if names else set(everything)
    for old in (names or {}).values():  # It may name a group of columns, or a field within JSON.
        holders = [name for name in everything if old.startswith(f"{name}/")]
        named.update(holders or resolve({old: old}, everything, str(folder)).values())
    has_numbers = any(c.name in named and c.kind in ("ndarray", "json") for c in columns)
    chosen = [c for c in columns if c.name in named or (has_numbers and is_wanted(c.name, {}))]
    for column in chosen:
        if column.kind == "pkl":
            way = "Leave it out with features=, or write it again as an ndarray or as JSON"
            if column.name not in named:
                way = "It may be a mask, so it cannot be left out. Write it again as an ndarray"
            raise ValueError(
                f"The column {column.name!r} of {folder / INDEX} is pickled, and pickles are never "
                f"loaded. {way}."
            )
    return tuple(chosen)


def _find(folder: Location, shard: _Shard) -> DataFile:
    """Mosaic's own loader unpacks shards where they lie, and deletes the packed ones."""
    is_plain = shard.packed_name == shard.name or (folder / shard.name).is_file()
    path = folder / (shard.name if is_plain else shard.packed_name)
    try:
        return DataFile(path)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"The shard {path} is missing. Copy or write the data set again."
        ) from None


def _plain_file(shard: _Shard, file: DataFile, cache: Location) -> DataFile:
    """The file itself, or its unpacked copy."""

    def check(size: int) -> None:
        if size != shard.size:
            raise corrupt_file(file.path, f"it does not hold the {shard.size:,} bytes in {INDEX}")

    def load(copy: DataFile) -> DataFile:
        check(copy.size)
        return copy

    def write(copy: BinaryIO) -> None:
        for block in _blocks_of(file, shard):
            copy.write(block)
            if copy.tell() > shard.size:
                break
        check(copy.tell())

    if file.path.name != PurePosixPath(shard.name).name:
        return cached_copy(file, cache, "mds", [], load, write)
    check(file.size)
    return file


def _blocks_of(file: DataFile, shard: _Shard) -> Iterator[bytes]:
    if shard.codec not in _ARROW_CODECS:
        with open_stream(file.path) as stream:
            yield from iter(lambda: stream.read(_SCAN_BYTES), b"")
        return
    with needs_extra("arrow"):
        import pyarrow as pa

    packed = file.read(0, file.size)
    try:
        block = pa.decompress(packed, shard.size, _ARROW_CODECS[shard.codec], asbytes=True)
    except (pa.ArrowException, OSError) as error:
        raise corrupt_file(file.path, str(error).rstrip(".")) from None
    yield block


def _numbers_at(data: Array, places: Ints, widths: Ints | int) -> Ints:
    """Unsigned numbers of `widths` bytes each. The caller checks that they lie within the data.

    >>> _numbers_at(np.array([7, 1, 1], np.uint8), np.array([0, 1]), np.array([1, 2]))
    array([  7, 257])
    """
    numbers = np.zeros_like(places)
    for k in range(np.max(widths)):
        numbers |= (data.take(places + k, mode="clip") * (k < widths)).astype(np.int64) << 8 * k
    return numbers


def _scan_twice(shard: _Shard, path: Location, file: DataFile, chosen: _Encodings) -> Arrays:
    """A remote shard that fails may have been hurt in transit, so it is fetched once more."""
    try:
        return _scan(shard, path, file, chosen)
    except ValueError:
        if not file.is_remote:
            raise
    file.fetch_again()
    return _scan(shard, path, file, chosen)


def _hasher(name: str) -> "hashlib._Hash":
    if not name.startswith("xxh"):
        return cast("hashlib._Hash", hashlib.new(name, usedforsecurity=False))
    import xxhash

    return cast("hashlib._Hash", getattr(xxhash, name)())


def _scan(shard: _Shard, path: Location, file: DataFile, chosen: _Encodings) -> Arrays:
    """Find the chosen columns of each sample in `file`, which is `path` or its unpacked copy.

    A column `c` ends at the byte `ends/c`, and has `sizes/c` bytes. Numbers also have `lengths/c`
    and the `codes/c` of their dtypes. For each block of samples there are the `dtypes/c` that
    occur in it, and the least and the greatest of its tokens' `shapes/c`, filled up with -1.
    `sums` are the checksums of the file's blocks.
    """
    table = 4 * (shard.samples + 2)
    head = file.read(0, table)
    if len(head) < table or int.from_bytes(head[:4], "little") != shard.samples:
        raise corrupt_file(path, f"it does not hold the {shard.samples:,} samples in {INDEX}")
    edges = np.frombuffer(head, "<u4", offset=4).astype(np.int64)
    if edges[0] < table or edges[-1] != file.size or (np.diff(edges) <= 0).any():
        raise corrupt_file(path, "its samples are out of place")
    try:
        columns = _encodings_in(json.loads(file.read(table, edges.item(0) - table)))
    except (ValueError, KeyError, TypeError, RecursionError):
        columns = ()
    if columns != shard.columns:
        raise corrupt_file(path, f"its columns are not those in {INDEX}")

    sums, hasher = RunningSums(), shard.hash and _hasher(shard.hash[0])

    def hashed(begin: int, end: int) -> memoryview:
        sums.update(piece := file.piece(begin, end))
        if hasher:
            hasher.update(piece)
        return piece

    def scan_block(first: int, stop: int) -> Arrays:
        def require(holds: Array, problem: str) -> None:
            if not holds.all():
                raise corrupt_file(path, f"in sample {first + holds.argmin()}, {problem}")

        begin, sizes = edges.item(first), {}
        data = np.frombuffer(hashed(begin, edges.item(stop)), np.uint8)
        at, ends = edges[first:stop] - begin, edges[first + 1 : stop + 1] - begin
        for column in columns:
            if column.size is None:
                sizes[column], at = _numbers_at(data, at, 4), at + 4
            else:
                sizes[column] = np.full_like(at, column.size)
        require(at + sum(sizes.values()) == ends, "the columns do not add up")
        index: dict[str, Array] = {}
        for column, size in sizes.items():
            starts, at, name = at, at + size, column.name
            if column in chosen:
                index |= {f"ends/{name}": begin + at, f"sizes/{name}": size}
            if column in chosen and column.is_numeric:
                codes, shapes, starts = _array_headers(column, data, starts)
                needed = np.where(shapes == -1, 1, shapes).prod(axis=1, dtype=float) * (codes // 8)
                fits = np.isin(codes, list(_DTYPES)) & (needed == at - starts)
                fits &= (shapes >= -1).all(axis=1) & (shapes[:, 0] >= 0) & (shapes[:, 0] <= LONGEST)
                require(fits, f"{name!r} is not the array that it says")
                extremes = np.full((2, _MOST_AXES), -1)
                extremes[:, : shapes.shape[1]] = shapes.min(axis=0), shapes.max(axis=0)
                index[f"lengths/{name}"] = shapes[:, 0].astype(np.int32)
                index[f"codes/{name}"] = codes.astype(np.int32)
                index |= {f"dtypes/{name}": np.unique(codes), f"shapes/{name}": extremes.ravel()}
        return index

    cuts = np.unique(edges[:-1] // _SCAN_BYTES, return_index=True)[1].tolist()
    hashed(0, edges.item(0))
    found = concatenated([scan_block(*block) for block in pairwise([*cuts, shard.samples])])
    if shard.hash and hasher and hasher.hexdigest() != shard.hash[1]:
        raise corrupt_file(path, f"it does not match its {shard.hash[0]} hash in {INDEX}")
    return {**found, "sums": sums.result().view("<i4")}


def _sums(index: Arrays, first: int, stop: int, again: bool) -> Array:
    return index["sums"][first:stop].view(SUM)


def _array_headers(column: _Encoding, data: Array, at: Ints) -> tuple[Ints, Ints, Ints]:
    """For the arrays that start `at`: their dtypes' codes, their shapes, and where values start.

    What the encoding leaves open comes first: a byte for the dtype, then a byte for the number of
    axes and the width of each, and the axes. A shape with fewer axes than others is filled with -1.
    """
    if column.code is None:
        codes, at = _numbers_at(data, at, 1), at + 1
    else:
        codes = np.full_like(at, column.code)
    if column.shape is not None:
        return codes, np.tile(column.shape or (1,), (len(at), 1)), at
    axes, widths = np.divmod(_numbers_at(data, at, 1), 4)
    widths = 1 << widths
    shapes = [
        np.where(k < axes, _numbers_at(data, at + 1 + k * widths, widths), -1)
        for k in range(max(axes.max(), 1))
    ]
    return codes, np.stack(shapes, axis=1), at + 1 + axes * widths


def _field_of(column: _Encoding, index: Arrays) -> Field | None:
    """The form of a column that can be read in place, or None if it has no one form."""
    if not column.is_numeric:
        return None
    shapes = index[f"shapes/{column.name}"].reshape(-1, _MOST_AXES)[:, 1:]
    dtypes = {_DTYPES[code] for code in index[f"dtypes/{column.name}"].tolist()}
    dtype = np.result_type(*dtypes).newbyteorder("=")
    is_exact = dtype.kind != "f" or any(each.kind == "f" for each in dtypes)
    if (shapes != shapes[0]).any() or not shapes.all() or not is_exact:
        return None
    shape = tuple(shapes[0, shapes[0] > 0].tolist())
    return sequence_field(column.name, dtype, shape) if column.shape != () else Field(dtype)


def _decode(column: _Encoding, data: bytes) -> object:
    if not column.is_numeric:
        return _DECODERS.get(column.kind, bytes)(data)
    stored = np.frombuffer(data, np.uint8)
    codes, shapes, starts = _array_headers(column, stored, np.zeros(1, np.int64))
    return np.frombuffer(data[starts[0] :], _DTYPES[codes.item()]).reshape(shapes[0])


class _Decoded(Examples):
    """The columns that are not read in place: text, JSON, and arrays of several shapes."""

    def __init__(self, files: IndexedFiles, paths: list[Location], columns: list[_Encoding]):
        self._files, self._paths, self._columns = files, paths, columns
        self.cost = cost_of(files.files, Cost.DECODING)

    def __len__(self) -> int:
        return len(self._files)

    def locate(self, index: int) -> str:
        file, number = self._files.place(index)
        return f"Sample {number} of {self._paths[file]}"

    def _runs(self, name: str, ids: Ints) -> tuple[Ints, Ints]:
        sizes = self._files.index[f"sizes/{name}"][ids]
        return self._files.index[f"ends/{name}"][ids] - sizes, sizes

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for column in self._columns:
            self._files.prefetch(ids, *self._runs(column.name, ids))

    def examples(self, ids: Ints) -> list[Example]:
        examples: list[Example] = [{} for _ in ids]
        for column in self._columns:
            for at, data in enumerate(self._files.pieces(ids, *self._runs(column.name, ids))):
                try:
                    examples[at] |= as_example({column.name: _decode(column, data)})
                except (ValueError, ArithmeticError, RecursionError) as error:
                    cause = f"{column.name!r} is no valid {column.kind} ({error})"
                    raise corrupt_file(self.locate(ids.item(at)), cause) from None
        return examples


class Mds(Source):
    """Shards with the same chosen columns. Numbers are read in place, and all else is decoded."""

    def __init__(
        self, folder: Location, shards: dict[_Shard, DataFile], columns: _Encodings, cache: Location
    ) -> None:
        self._folder, self._sizes = folder, [shard.size for shard in shards]
        paths, remote = [file.path for file in shards.values()], not isinstance(folder, Path)

        def for_each(label: str, work: Callable[[_Shard], T]) -> list[T]:
            with progress(label, sum(self._sizes), "B") as advance:

                def work_on(shard: _Shard) -> T:
                    result = work(shard)
                    advance(shard.size)
                    return result

                return map_files(work_on, list(shards), remote=remote)

        files = for_each("Unpacking shards", lambda s: _plain_file(s, shards[s], cache))
        plain = dict(zip(shards, files, strict=True))

        def scan() -> list[Arrays]:
            return for_each(
                "Indexing shards", lambda s: _scan_twice(s, shards[s].path, plain[s], columns)
            )

        name = digest(fingerprint(paths), list(shards), columns)
        self._files = IndexedFiles(files, entry(cache, "index", "MDS", name), scan)
        for file, ends in zip(
            files, pairwise(self._files.index["edges/sums"].tolist()), strict=True
        ):
            sums = partial(_sums, self._files.index, *ends)
            file.checksums = file.checksums or Checksums(sums, partial(corrupt_file, file.path))
        forms = {column: _field_of(column, self._files.index) for column in columns}
        self._in_place = {column.name: field for column, field in forms.items() if field}
        self._decoded = _Decoded(self._files, paths, [c for c in columns if forms[c] is None])
        self._decoded.key = LengthsKey(cache, name)
        self._fields = {**self._in_place, **self._decoded.fields}
        is_decoded = any(field.dtype is not None for field in self._decoded.fields.values())
        self.cost = self._decoded.cost if is_decoded else cost_of(files)

    def __repr__(self) -> str:
        return f"Mds({str(self._folder)!r})"

    def __len__(self) -> int:
        return len(self._files)

    def locate(self, index: int) -> str:
        return self._decoded.locate(index)

    def find_identity(self) -> str:
        return digest(self._sizes, identity_of_rows(self))

    def find_lengths(self) -> Lengths:
        index = self._files.index
        lengths = {n: index[f"lengths/{n}"] for n, field in self._in_place.items() if field.follows}
        if any(field.follows for field in self._decoded.fields.values()):
            lengths |= self._decoded.lengths
        if not lengths:
            raise no_sequences(str(self._folder), self.fields)
        return lengths

    def _runs(self, name: str, ids: Ints, span: Span | None) -> tuple[Ragged, Ints]:
        """Where the values of a column lie, and how many bytes a token of each example takes."""
        ends, lengths, codes = (
            self._files.index[f"{key}/{name}"][ids].astype(np.int64)
            for key in ("ends", "lengths", "codes")
        )
        widths = codes // 8 * math.prod(self.fields[name].shape)
        runs = Ragged(np.empty(0), ends - lengths * widths, lengths * widths)
        return runs if span is None else runs.span(*(each * widths for each in span)), widths

    def _numbers(self, name: str, ids: Ints, span: Span | None) -> Column:
        runs, widths = self._runs(name, ids, span)
        data = self._files.take(ids, runs.starts, runs.lengths)
        # Arrays start at any byte, so those bytes are copied before they are seen as numbers.
        field, codes = self.fields[name], self._files.index[f"codes/{name}"][ids]
        if (codes == codes[0]).all():
            values = data.flatten().view(_DTYPES[codes.item(0)]).astype(field.dtype, copy=False)
        else:
            each = map(np.frombuffer, data.split(), map(_DTYPES.__getitem__, codes.tolist()))
            values = np.concatenate(list(each), dtype=field.dtype)
        values, lengths = values.reshape(-1, *field.shape), runs.lengths // widths
        if field.follows is None:
            return values
        return Ragged(values, offsets_of(lengths)[:-1], lengths, runs.whole // widths)

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        columns = {n: self._numbers(n, ids, s) for n, s in spans.items() if n in self._in_place}
        rest = {name: span for name, span in spans.items() if name not in columns}
        return columns | self._decoded.read(ids, rest) if rest else columns

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for name in spans.keys() & self._in_place.keys():
            runs = self._runs(name, ids, spans[name])[0]
            self._files.prefetch(ids, runs.starts, runs.lengths)
        if spans.keys() - self._in_place.keys():
            self._decoded.prefetch(ids, spans)

    def examples(self, ids: Ints) -> list[Example]:
        examples = self._decoded.examples(ids)
        if not self._in_place:
            return examples
        numbers = split_examples(self.read(ids, dict.fromkeys(self._in_place)))
        return [own | rest for own, rest in zip(numbers, examples, strict=True)]

"""Mosaic's MDS: a folder of shards, and an index.json that lists them.

A shard holds the number of its samples, the byte at which each starts, its columns as JSON, and
then the samples. A sample holds the size of each column that has no fixed one, and then the
columns. Counts and sizes are little-endian uint32.

One scan of a shard finds where each column of each sample lies, and that is kept in the cache.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import groupby, pairwise
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.fields import Field, Fields, sequence_field
from agnoload.core.ragged import Array, Column, DType, Ints, Ragged, offsets_of
from agnoload.core.source import (
    LONGEST,
    Cost,
    Example,
    Lengths,
    Source,
    Span,
    Spans,
    no_sequences,
    sequences,
    split_examples,
)
from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.streams import open_stream
from agnoload.formats.arrays import cost_of, identity_of_rows
from agnoload.formats.copies import cached_copy
from agnoload.formats.format import HEAD_BYTES, Files, Opened, Options, corrupt_file, order_of
from agnoload.sources.cache import Arrays, cached_arrays, digest, entry, fingerprint
from agnoload.sources.examples import Examples, LengthsKey, as_example
from agnoload.sources.join import Join, join
from agnoload.sources.selection import Names, is_wanted, resolve, selected
from agnoload.sources.workers import map_files, progress

INDEX = "index.json"
_SCAN_BYTES = 2**23
_BYTES = np.dtype(np.uint8)
# An array's dtype has a code: its number of bits, plus 1 if it is signed, or plus 2 for a float.
_DTYPES = {
    bits + k: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for k, kind in enumerate("uif")
    if (bits, kind) != (8, "f")
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()}
_ARRAY = re.compile(rf"ndarray(?::({'|'.join(_CODES)})?(?::([1-9]\d*(?:,[1-9]\d*)*))?)?")
# Any other column, such as an image, comes as the bytes that are stored.
_DECODERS: dict[str, Callable[[bytes], object]] = {
    "str": bytes.decode,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
}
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
    """Open folders. Sub-folders whose indexes were merged may differ as joined sources may."""
    sources, read = [], []
    for folder in files:
        listed = _read_index(folder)
        chosen = {c: _choose(c, options.names, folder) for c in {each.columns for each in listed}}
        shards = _open_shards(folder, listed, chosen, options.cache)
        read += [shard.path for shard in shards]
        alike = groupby(shards, lambda shard: shard.columns)
        parts = [Mds(folder, list(some), options.cache) for _, some in alike]
        sources.append(join([selected(part, options.names) for part in parts]))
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


class _Listed(NamedTuple):
    """A shard as index.json describes it. `size` is its bytes once it is unpacked."""

    name: str
    size: int
    samples: int
    columns: _Encodings
    packed_name: str | None
    codec: str


def _read_index(folder: Location) -> list[_Listed]:
    """The shards that have any samples."""
    path, listed = folder / INDEX, []
    with path.open("rb") as file:
        text = file.read()
    try:
        shards = json.loads(text)["shards"]
        others = [(s["format"], s["version"]) for s in shards]
        others = [form for form in others if form != ("mds", 2)]
        for shard in [] if others else shards:
            raw, packed = shard["raw_data"], (shard["zip_data"] or {}).get("basename")
            for name in map(PurePosixPath, filter(None, [raw["basename"], packed])):
                if name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"{str(name)!r} lies outside the folder")
            counts = raw["bytes"], shard["samples"]
            if not all(type(count) is int and 0 <= count < 2**32 for count in counts):
                raise ValueError(f"{raw['basename']} has a bad size or number of samples")
            codec = (shard["compression"] or "").partition(":")[0]
            listed.append(_Listed(raw["basename"], *counts, _encodings_in(shard), packed, codec))
        if len({each.name for each in listed}) < len(listed):
            raise ValueError("it lists a shard twice")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else error
        raise corrupt_file(path, cause) from None
    for format, version in others:
        raise ValueError(
            f"{path} lists shards of Mosaic's format {format!r}, version {version}, and only "
            "'mds', version 2, is read. Pass streaming.LocalDataset(folder) to open_source."
        )
    if not any(each.samples for each in listed):
        raise ValueError(f"{path} lists no samples. Write the data set again.")
    return [each for each in listed if each.samples]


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


def _open_shards(
    folder: Location, listed: list[_Listed], chosen: dict[_Encodings, _Encodings], cache: Location
) -> list["_Shard"]:
    def find(shard: _Listed) -> tuple[_Listed, DataFile, bool]:
        # Mosaic's own loader unpacks shards where they lie, and deletes the packed ones.
        is_packed = shard.packed_name is not None and not (folder / shard.name).is_file()
        path = folder / (shard.packed_name if is_packed and shard.packed_name else shard.name)
        try:
            return shard, DataFile(path), is_packed
        except FileNotFoundError:
            raise FileNotFoundError(
                f"The shard {path} is missing. Copy or write the data set again."
            ) from None

    def open_one(found: tuple[_Listed, DataFile, bool]) -> _Shard:
        shard, file, is_packed = found
        plain = _unpacked(file, shard, cache) if is_packed else _of_size(file, shard.size)
        opened = _Shard(file.path, plain, shard, chosen[shard.columns], cache)
        advance(shard.samples)
        return opened

    remote = not isinstance(folder, Path)
    # All are found first, since their total size decides how to read.
    found = map_files(find, listed, remote=remote)
    with progress("Indexing shards", sum(each.samples for each in listed), " samples") as advance:
        return map_files(open_one, found, remote=remote)


def _of_size(file: DataFile, size: int) -> DataFile:
    if file.size != size:
        raise corrupt_file(file.path, f"it has {file.size:,} bytes, and {INDEX} says {size:,}")
    return file


def _unpacked(file: DataFile, shard: _Listed, cache: Location) -> DataFile:
    def write(copy: BinaryIO) -> None:
        size = 0
        for block in _blocks_of(file, shard):
            if (size := size + copy.write(block)) > shard.size:
                break
        if size != shard.size:
            raise corrupt_file(
                file.path, f"it does not unpack to the {shard.size:,} bytes in {INDEX}"
            )

    return cached_copy(file, cache, "mds", [], lambda p: _of_size(DataFile(p), shard.size), write)


def _blocks_of(file: DataFile, shard: _Listed) -> Iterator[bytes]:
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


class _Shard(Source):
    """The chosen columns of one file. Those `in_place` are read as numbers, and others as bytes.

    For each column `c`, the index has the byte at which it ends in each sample (`ends/c`) and its
    size (`sizes/c`). For numbers it also has their `lengths/c` and the `codes/c` of their dtypes,
    and then the `dtypes/c` that occur and the `shape/c` of a token, which is [-1] if that varies.
    """

    def __init__(
        self, path: Location, file: DataFile, listed: _Listed, columns: _Encodings, cache: Location
    ) -> None:
        self.path, self.listed, self.columns, self.cost = path, listed, columns, cost_of([file])
        self._bytes = FileArray(file, _BYTES, (file.size,))
        self.fingerprint = digest(fingerprint([path]), listed, columns)
        self.index = cached_arrays(entry(cache, "index", "MDS", self.fingerprint), self._scan)
        self.in_place: Fields = {}

    def __len__(self) -> int:
        return self.listed.samples

    def _sample_edges(self) -> Ints:
        file, table = self._bytes.file, 4 * (len(self) + 2)
        head = np.frombuffer(file.read(0, table).ljust(4, b"\0"), "<u4", min(table, file.size) // 4)
        if head.nbytes < table or head[0] != len(self):
            raise corrupt_file(self.path, f"it does not hold the {len(self):,} samples in {INDEX}")
        edges = head[1:].astype(np.int64)
        if edges[0] < table or edges[-1] != file.size or (np.diff(edges) <= 0).any():
            raise corrupt_file(self.path, "its samples are out of place")
        try:
            columns = _encodings_in(json.loads(file.read(table, edges.item(0) - table)))
        except (ValueError, KeyError, TypeError, RecursionError):
            columns = ()
        if columns != self.listed.columns:
            raise corrupt_file(self.path, f"its columns are not those in {INDEX}")
        return edges

    def _scan(self) -> Arrays:
        edges = self._sample_edges()
        cuts = np.unique(edges[:-1] // _SCAN_BYTES, return_index=True)[1].tolist()
        blocks = [self._scan_block(edges[a : b + 1], a) for a, b in pairwise([*cuts, len(self)])]
        index = {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
        for name in (column.name for column in self.columns if column.is_numeric):
            shapes = {tuple(block[f"shape/{name}"].tolist()) for block in blocks}
            index[f"shape/{name}"] = np.array(shapes.pop() if len(shapes) == 1 else [-1], np.int64)
            index[f"dtypes/{name}"] = np.unique(index[f"codes/{name}"])
        return index

    def _scan_block(self, edges: Ints, first: int) -> dict[str, Array]:
        """The index of the samples between these bytes, of which the first has this number."""

        def require(holds: Array, problem: str) -> None:
            if not holds.all():
                raise corrupt_file(self.path, f"in sample {first + holds.argmin()}, {problem}")

        data = np.frombuffer(self._bytes.file.piece(edges.item(0), edges.item(-1)), np.uint8)
        at, sizes = edges[:-1] - edges[0], {}
        for column in self.listed.columns:
            if column.size is None:
                sizes[column], at = _numbers_at(data, at, 4), at + 4
            else:
                sizes[column] = np.full_like(at, column.size)
        require(at + sum(sizes.values()) == edges[1:] - edges[0], "the columns do not add up")
        index: dict[str, Array] = {}
        for column, size in sizes.items():
            starts, at, name = at, at + size, column.name
            if column in self.columns:
                index |= {f"ends/{name}": at + edges[0], f"sizes/{name}": size}
            if column in self.columns and column.is_numeric:
                codes, shapes, starts = _array_headers(column, data, starts)
                needed = np.where(shapes == -1, 1, shapes).prod(axis=1, dtype=float) * (codes // 8)
                fits = np.isin(codes, list(_DTYPES)) & (needed == at - starts)
                fits &= (shapes >= -1).all(axis=1) & (shapes[:, 0] >= 0) & (shapes[:, 0] <= LONGEST)
                require(fits, f"{name!r} is not the array that it says")
                shape = shapes[0, 1:] if (shapes[:, 1:] == shapes[0, 1:]).all() else np.array([-1])
                index[f"lengths/{name}"] = shapes[:, 0].astype(np.int32)
                index |= {f"codes/{name}": codes.astype(np.int32), f"shape/{name}": shape}
        return index

    def locate(self, index: int) -> str:
        return f"Sample {index} of {self.path}"

    def find_fields(self) -> Fields:
        return {c.name: sequence_field(c.name, _BYTES) for c in self.columns} | dict(self.in_place)

    def find_lengths(self) -> Lengths:
        return {n: self.index[f"lengths/{n}"] for n, f in self.in_place.items() if f.follows}

    def _find(self, name: str, ids: Ints, span: Span | None) -> tuple[Ragged, Ints]:
        """Where the bytes of a column lie, and how many of them a token of each example takes."""
        ends = self.index[f"ends/{name}"][ids]
        if name in self.in_place:
            widths = self.index[f"codes/{name}"][ids].astype(np.int64) // 8
            widths *= math.prod(self.fields[name].shape)
            sizes = self.index[f"lengths/{name}"][ids] * widths
        else:
            sizes, widths = self.index[f"sizes/{name}"][ids], np.ones_like(ids)
        runs = Ragged(np.empty(0), ends - sizes, sizes)
        return runs if span is None else runs.span(*(each * widths for each in span)), widths

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        return {name: self._column(name, ids, span) for name, span in spans.items()}

    def _column(self, name: str, ids: Ints, span: Span | None) -> Column:
        runs, widths = self._find(name, ids, span)
        data = self._bytes.take(runs.starts, runs.lengths)
        if name not in self.in_place:
            return data
        # Arrays start at any byte, so those bytes are copied before they are seen as numbers.
        field, codes = self.fields[name], self.index[f"codes/{name}"][ids]
        if (codes == codes[0]).all():
            values = data.flatten().view(_DTYPES[codes.item(0)]).astype(field.dtype, copy=False)
        else:
            each = map(np.frombuffer, data.split(), map(_DTYPES.__getitem__, codes.tolist()))
            values = np.concatenate(list(each), dtype=field.dtype)
        values, lengths = values.reshape(-1, *field.shape), runs.lengths // widths
        if field.follows is None:
            return values
        return Ragged(values, offsets_of(lengths)[:-1], lengths, runs.whole // widths)

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for name, span in spans.items():
            runs = self._find(name, ids, span)[0]
            self._bytes.prefetch(runs.starts, runs.lengths)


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


def _field_of(column: _Encoding, shards: Sequence[_Shard]) -> Field | None:
    """The form of a column that can be read in place, or None if it has no one form."""
    if not column.is_numeric:
        return None
    shape, *others = {tuple(shard.index[f"shape/{column.name}"].tolist()) for shard in shards}
    dtypes = {_DTYPES[c] for shard in shards for c in shard.index[f"dtypes/{column.name}"].tolist()}
    dtype: DType = np.result_type(*dtypes).newbyteorder("=")
    is_exact = dtype.kind != "f" or any(each.kind == "f" for each in dtypes)
    if others or min(shape, default=1) < 1 or not is_exact:
        return None
    return sequence_field(column.name, dtype, shape) if column.shape != () else Field(dtype)


def _decode(column: _Encoding, data: Array) -> object:
    if not column.is_numeric:
        return _DECODERS.get(column.kind, bytes)(data.tobytes())
    codes, shapes, starts = _array_headers(column, data, np.zeros(1, np.int64))
    return np.frombuffer(data[starts[0] :].tobytes(), _DTYPES[codes.item()]).reshape(shapes[0])


class _Decoded(Examples):
    """The columns that are not read in place: text, JSON, and arrays of several shapes."""

    def __init__(self, shards: Source, columns: _Encodings, key: LengthsKey) -> None:
        self._shards, self._columns, self.key = shards, columns, key
        self._whole: Spans = dict.fromkeys(column.name for column in columns)
        self.cost = max(Cost.DECODING, shards.cost)

    def __len__(self) -> int:
        return len(self._shards)

    def locate(self, index: int) -> str:
        return self._shards.locate(index)

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        self._shards.prefetch(ids, self._whole)

    def examples(self, ids: Ints) -> list[Example]:
        stored = self._shards.read(ids, self._whole)
        examples: list[Example] = [{} for _ in ids]
        for column in self._columns:
            for at, data in enumerate(sequences(stored[column.name]).split()):
                try:
                    examples[at] |= as_example({column.name: _decode(column, data)})
                except (ValueError, ArithmeticError, RecursionError) as error:
                    cause = f"{column.name!r} is no valid {column.kind} ({error})"
                    raise corrupt_file(self.locate(ids.item(at)), cause) from None
        return examples


class Mds(Source):
    """Shards with the same columns. Numbers are read in place, and all else is decoded."""

    def __init__(self, folder: Location, shards: list[_Shard], cache: Location) -> None:
        self._folder, self._sizes = folder, [shard.listed.size for shard in shards]
        forms = {column: _field_of(column, shards) for column in shards[0].columns}
        in_place = {column.name: field for column, field in forms.items() if field}
        for shard in shards:
            shard.in_place = in_place
        self._numbers, stored = Join(shards, in_place), Join(shards, shards[0].fields)
        key = LengthsKey(cache, digest([shard.fingerprint for shard in shards]))
        self._decoded = _Decoded(stored, tuple(c for c in forms if forms[c] is None), key)
        self._fields = {**in_place, **self._decoded.fields}
        is_decoded = any(field.dtype is not None for field in self._decoded.fields.values())
        self.cost = (self._decoded if is_decoded else self._numbers).cost

    def __repr__(self) -> str:
        return f"Mds({str(self._folder)!r})"

    def __len__(self) -> int:
        return len(self._numbers)

    def locate(self, index: int) -> str:
        return self._decoded.locate(index)

    def find_identity(self) -> str:
        return digest(self._sizes, identity_of_rows(self))

    def find_lengths(self) -> Lengths:
        lengths = dict(self._numbers.lengths)
        if any(field.follows for field in self._decoded.fields.values()):
            lengths |= self._decoded.lengths
        if not lengths:
            raise no_sequences(str(self._folder), self.fields)
        return lengths

    def _reads(self, spans: Spans) -> Iterator[tuple[Source, Spans]]:
        for side in (self._numbers, self._decoded):
            if own := {name: span for name, span in spans.items() if name in side.fields}:
                yield side, own

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        return {n: c for side, own in self._reads(spans) for n, c in side.read(ids, own).items()}

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for side, own in self._reads(spans):
            side.prefetch(ids, own)

    def examples(self, ids: Ints) -> list[Example]:
        examples = self._decoded.examples(ids)
        if not self._numbers.fields:
            return examples
        numbers = split_examples(self._numbers.read(ids, dict.fromkeys(self._numbers.fields)))
        return [own | rest for own, rest in zip(numbers, examples, strict=True)]

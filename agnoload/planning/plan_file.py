"""A plan as one file that processes map into memory and share.

The file starts with `MAGIC` and three little-endian numbers: a u32 format, a u32 CRC-32 of the
header, and a u64 size of the header. A JSON header follows. The arrays start at the next multiple
of 4,096, each at a multiple of 64. The header holds the records that `RECORDS` lists, and the
plan's changes. The file ends with a CRC-32 for each 4,096 bytes of the arrays. Formats 1 and 2 have
one for each MiB instead, in the header.
"""

import json
import math
import os
import struct
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import ceil_div
from agnoload.files.access import Access
from agnoload.files.checksums import BLOCK_BYTES, SUM, RunningSums
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.open_files import DataFile
from agnoload.files.writing import write_atomically
from agnoload.planning.changes import AddedSources, from_json
from agnoload.planning.inputs.items import ItemTable, LengthLosses
from agnoload.planning.inputs.lengths import SourceSizes
from agnoload.planning.inputs.measured import Documents, LengthHistogram
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.options import Run
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.ordering.leftover_rows import LeftoverRows
from agnoload.planning.ordering.token_rows import TokenRows
from agnoload.planning.ordering.windows import Windows
from agnoload.planning.paged import Blocks, PagedArray
from agnoload.planning.planner import AnyPlanner, Planner, planner_named
from agnoload.planning.tables import NEWEST_ORDERING, Corpus, Recipe, StreamSet, Tables
from agnoload.planning.timeline import Cache, Timeline


class Record(NamedTuple):
    """One kind of record.

    Attributes:
        kind: the class that is written as this record, or None for one that is only read.
        fields: its fields, separated by spaces. `stored:attribute` is a field whose name in the
            file differs from that in the code. One that ends with "?" is left out if it is None.
        build: makes the value from its attributes, where calling `kind` does not.

    No field of a class is left out of the file:

    >>> classes = [r for r in RECORDS.values() if hasattr(r.kind, "__match_args__")]
    >>> [f for r in classes for f in r.kind.__match_args__ if f not in r.attributes.values()]
    []
    """

    kind: type | None
    fields: str
    build: Callable[..., Any] | None = None

    @property
    def attributes(self) -> dict[str, str]:
        """For each field's name in the file, its name in the code."""
        fields = self.fields.replace("?", "").split()
        return {field.split(":")[0]: field.split(":")[-1] for field in fields}


def _planner(name: str, **fields: Any) -> AnyPlanner:
    return planner_named(name)(**fields)


def _first_format(
    *,
    layout: ItemRows,
    groups: SimpleNamespace,
    run: Run,
    sources: SimpleNamespace,
    ledger: LengthLosses,
    lengths_digest: str,
    options: Mapping[str, Any],
) -> Recipe:
    """The recipe of a file of format 1, which is always of ordering 1.

    Its groups' rows an epoch and their streams' shares are not read. They follow from the weights.
    """
    options = dict(options)
    mixture = options.pop("mixture")
    amounts = tuple(
        round(n * mean) for n, mean in zip(sources.items, sources.per_item, strict=True)
    )
    shares = [Fraction(1)]
    if mixture:
        weights = mixture["weights"] and tuple(map(Fraction, mixture["weights"]))
        members = dict.fromkeys(sources.names)
        weighed = Mixture({}, members, weights, Fraction(mixture["temperature"]), sources.by)
        shares = weighed.shares(amounts)
    stream_group = np.empty_like(groups.streams)
    stream_group[groups.streams] = np.arange(len(groups.widths)).repeat(
        np.diff(groups.stream_edges)
    )
    within = (1.0,) * len(amounts)
    corpus = Corpus(
        sources.names, sources.sizes, lengths_digest, None, within, sources.items, amounts, ledger
    )
    tables = Tables(
        planner=_planner(groups.rule, features=groups.features, options=options, mixture=mixture),
        by=sources.by,
        corpora=(corpus,),
        stream_sets=(StreamSet(0, layout),),
        stream_source=groups.stream_source,
        stream_group=stream_group,
        widths=groups.widths,
        max_rows=groups.max_rows,
    )
    return Recipe(tables=tables, run=run, ordering=1, shares=tuple(shares))


# The names on the left, and before a colon, are the file format and never change. A field that is
# added needs a default, which it has in the files that lack it.
RECORDS = {
    # All formats have these.
    "Layout": Record(
        ItemRows,
        "seed order stock:items kind_edges pool_edges row_edges entry_edges:segment_edges "
        "entry_pool:segment_pool entry_slot:segment_seat stream_edges stream_mixed row_order",
    ),
    "Stock": Record(
        ItemTable, "source first members skip count start size:lengths whole:source_lengths"
    ),
    "Run": Record(
        Run, "thresholds budgets unit row_multiple remainder seed num_epochs num_steps given_seed"
    ),
    "Ledger": Record(
        LengthLosses,
        "examples too_short too_long truncated split tokens tokens_lost truncated_features",
    ),
    # Only format 1 has these.
    "Recipe": Record(
        None, "layout groups run sources ledger lengths_digest options", _first_format
    ),
    "Groups": Record(
        None,
        "rule features widths max_rows quadratic_length whole fraction stream_edges streams shares "
        "phases stream_source",
        SimpleNamespace,
    ),
    "Sources": Record(None, "names sizes items asked per_item by", SimpleNamespace),
    # Formats 2 and 3 have these.
    "Start": Record(Recipe, "tables run ordering shares"),
    "Fraction": Record(Fraction, "numerator denominator"),
    "Planner": Record(
        Planner, "name features options mixture plain_too_long max_passes?", _planner
    ),
    "Tables": Record(
        Tables,
        "planner by corpora parts:stream_sets stream_source stream_group widths max_rows pieces",
    ),
    "Corpus": Record(Corpus, "names sizes digest measured items amounts group_shares losses"),
    "Part": Record(StreamSet, "corpus rows"),
    "Histogram": Record(LengthHistogram, "features lengths counts source order digest"),
    "Sizes": Record(SourceSizes, "features sizes amounts digest"),
    "Documents": Record(Documents, "features token_edges source_edges empty extremes digest"),
    "LeftoverRows": Record(LeftoverRows, "body head head_stream head_rows next_pass passed_over"),
    "TokenRows": Record(TokenRows, "documents tape:windows run_edges run_starts bound"),
    "Tape": Record(Windows, "row_length overlap joined seed period next_pass head source"),
}


MAGIC = b"AGNOPLAN"
FORMAT = 3

_PREFIX = struct.Struct("<8sIIQ")
_OLD_BLOCK, _HEAD_BYTES, _VERIFIED_AT_ONCE = 1 << 20, 1 << 14, 1 << 26
# The fields that grow with the examples. From this size on they are read only where they are used.
_PAGED, _PAGED_FROM = ("order", "row_order", "token_edges", "run_edges", "run_starts"), 1 << 18
# A plan smaller than this is quicker to copy than to share.
_SHARE_FROM = 1 << 20
_DTYPES = ("<i8", "<u4", "|b1")


class PlanFile(NamedTuple):
    """A file, and the tables in it: the first ones, and those that changes led to."""

    path: Location
    tables: tuple[Tables, ...]


class _Encoder:
    """Turns records into JSON nodes and a list of arrays. What occurs twice is written once."""

    def __init__(self, timeline: Timeline) -> None:
        self.arrays: list[NDArray[np.generic]] = []
        self.size = 0
        self._numbers: dict[int, int] = {}
        cache = timeline.cache
        self.header = {
            "ordering": timeline.recipe.ordering,
            "recipe": self._encode(timeline.recipe),
            "changes": [change.as_json() for change in timeline.changes],
            "tables": [[number, self._encode(tables)] for number, tables in cache.tables.items()],
            "strides": [[*key, *value] for key, value in cache.strides.items()],
        }

    def _encode(self, value: Any) -> Any:
        if isinstance(value, tuple) and value and self._name_of(value[0]):
            return {"list": [self._encode(each) for each in value]}
        name = self._name_of(value)
        if name is None and not isinstance(value, np.ndarray | PagedArray):
            return {"value": value}
        if id(value) in self._numbers:
            return {"same": self._numbers[id(value)]}
        number = self._numbers[id(value)] = len(self._numbers)
        if name is not None:
            fields = {
                stored: self._encode(getattr(value, own))
                for stored, own in RECORDS[name].attributes.items()
                if getattr(value, own) is not None or f"{own}?" not in RECORDS[name].fields
            }
            return {"record": name, "fields": fields, "number": number}
        array = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        self.arrays.append(array)
        offset, self.size = self.size, self.size + _padded_size(array)
        return {"array": array.dtype.str, "shape": value.shape, "offset": offset, "number": number}

    @staticmethod
    def _name_of(value: object) -> str | None:
        names = (name for name, (kind, *_) in RECORDS.items() if kind and isinstance(value, kind))
        return next(names, None)

    def write(self, file: IO[bytes]) -> None:
        text = json.dumps({**self.header, "size": self.size}).encode()
        file.write(_PREFIX.pack(MAGIC, FORMAT, zlib.crc32(text), len(text)) + text)
        file.write(bytes(-(_PREFIX.size + len(text)) % 4096))
        sums = RunningSums()
        for piece in self._pieces():
            file.write(piece)
            sums.update(piece)
        file.write(sums.result().data)
        file.flush()

    def _pieces(self) -> Iterator[memoryview]:
        for array in self.arrays:
            yield array.reshape(-1).view(np.uint8).data
            yield memoryview(bytes(_padded_size(array) - array.nbytes))


def _padded_size(array: NDArray[np.generic]) -> int:
    return ceil_div(array.nbytes, 64) * 64


def _arrays_in(node: Any, name: str = "") -> Iterator[tuple[dict[str, Any], str]]:
    """The nodes of all arrays within a part of the header, and the names of their fields."""
    if isinstance(node, list):
        for child in node:
            yield from _arrays_in(child, name)
    elif isinstance(node, dict) and "array" in node:
        yield node, name
    elif isinstance(node, dict) and "value" not in node:
        for key, child in node.items():
            yield from _arrays_in(child, key)


def _load_arrays(header: dict[str, Any], blocks: Blocks) -> dict[int, Any]:
    """Each array, by the `id` of its node. Small ones are read at once, into memory."""
    arrays: dict[int, Any] = {}
    small = []
    for node, name in _arrays_in([header["recipe"], header.get("tables", [])]):
        dtype, shape = np.dtype(_DTYPES[_DTYPES.index(node["array"])]), node["shape"]
        span = node["offset"], node["offset"] + math.prod(shape) * dtype.itemsize
        if not 0 <= span[0] <= span[1] <= header["size"]:
            raise IndexError("an array lies outside it")
        if name in _PAGED and len(shape) == 1 and span[1] - span[0] >= _PAGED_FROM:
            arrays[id(node)] = PagedArray(blocks, span[0], dtype, shape[0])
        else:
            small.append((node, dtype, span))
    blocks.will_read([span for _, _, span in small])
    for node, dtype, span in small:
        arrays[id(node)] = np.frombuffer(blocks.read(*span).tobytes(), dtype).reshape(node["shape"])
    return arrays


def _decode(node: Any, data: dict[int, Any], seen: dict[int, Any]) -> Any:
    if "same" in node:
        return seen[node["same"]]
    if "list" in node:
        return tuple(_decode(child, data, seen) for child in node["list"])
    if "value" in node:
        return _tuples(node["value"])
    if "array" in node:
        value = data[id(node)]
    else:
        record, stored = RECORDS[node["record"]], node["fields"]
        names = record.attributes.items()
        fields = {own: _decode(stored[name], data, seen) for name, own in names if name in stored}
        value = (record.build or record.kind or dict)(**fields)
    seen[node.get("number", -1)] = value
    return value


def _tuples(value: Any) -> Any:
    """JSON has only lists, where the records had tuples."""
    if isinstance(value, dict):
        return {key: _tuples(each) for key, each in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def save(timeline: Timeline, path: PathLike, storage_options: Mapping[str, Any] | None) -> None:
    target = locate(path, Access(storage_options=storage_options))
    try:
        with write_atomically(target) as file:
            _Encoder(timeline).write(file)
    except OSError as error:
        error.add_note(f"The plan was not saved, and {target} is as it was.")
        raise


def load(
    name: PathLike | Location, verify: bool, storage_options: Mapping[str, Any] | None
) -> tuple[Timeline, PlanFile]:
    path = locate(name, Access(storage_options=storage_options))
    header, blocks = _open(path)
    try:
        for at in range(0, header["size"] if verify else 0, _VERIFIED_AT_ONCE):
            blocks.read(at, min(at + _VERIFIED_AT_ONCE, header["size"]))
        data = _load_arrays(header, blocks)
        seen: dict[int, Any] = {}
        recipe = _decode(header["recipe"], data, seen)
        tables = {number: _decode(node, data, seen) for number, node in header.get("tables", ())}
        added = [corpus for each in tables.values() for corpus in each.corpora[1:]]
        cache = Cache(
            corpora={AddedSources(c.names, c.sizes, c.digest): c for c in added},
            tables=tables,
            strides={(a, b, c): (d, e) for a, b, c, d, e in header.get("strides", ())},
        )
        timeline = Timeline(recipe, [from_json(entry) for entry in header["changes"]], cache)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        if str(path) in str(error):
            raise
        raise _damaged(path, str(error)) from error
    return timeline, PlanFile(path, timeline.all_tables)


def _open(path: Location) -> tuple[dict[str, Any], Blocks]:
    """The header of a saved plan, and the bytes of its arrays."""
    file = DataFile(path, is_index=True)
    content = file.read(0, _HEAD_BYTES)
    if len(content) < _PREFIX.size or content[: len(MAGIC)] != MAGIC:
        raise ValueError(f"{path} is not a saved plan. Pass a file that plan.save wrote.")
    _, version, checksum, size = _PREFIX.unpack(content[: _PREFIX.size])
    if not 1 <= version <= FORMAT:
        raise ValueError(
            f"{path} has format version {version}, but this release of agnoload reads up to "
            f"{FORMAT}. Upgrade agnoload."
        )
    if len(content) < (end := _PREFIX.size + size) <= file.size:
        start_reading = file.start_fetching if file.is_remote else file.start_reading
        content += start_reading([(len(content), end)])[0]()
    text = content[_PREFIX.size : end]
    if len(text) != size or zlib.crc32(text) != checksum:
        raise _damaged(path, "its header fails its checksum")
    header = json.loads(text)
    if header.get("ordering") not in range(1, NEWEST_ORDERING + 1):
        raise ValueError(
            f"{path} has ordering version {header.get('ordering')}, but this release of agnoload "
            f"knows up to {NEWEST_ORDERING}. Upgrade agnoload."
        )
    start, size = ceil_div(end, 4096) * 4096, header["size"]
    block, sums, needed = BLOCK_BYTES, start + size, start + size
    if "checksums" in header:
        block, sums = _OLD_BLOCK, np.array(header["checksums"], SUM)
    else:
        needed += ceil_div(size, block) * SUM.itemsize
    if file.size != needed:
        raise _damaged(path, f"it has {file.size:,} bytes, not {needed:,}")
    return header, Blocks(file, start, size, block, sums, partial(_damaged, path))


def _damaged(path: Location, reason: str) -> ValueError:
    return ValueError(
        f"The saved plan {path} is damaged: {reason}. Build it again: the same lengths and options "
        "give the same plan."
    )


_shared: weakref.WeakKeyDictionary[Tables, Location | None] = weakref.WeakKeyDictionary()
_sharing = threading.Lock()


def share(timeline: Timeline) -> PlanFile | None:
    """A temporary file with the tables, if they are large. It lasts as long as they do."""
    tables = timeline.all_tables
    with _sharing:
        if tables[-1] not in _shared:
            encoder = _Encoder(timeline)
            is_large = encoder.size >= _SHARE_FROM
            _shared[tables[-1]] = _write_temporary(encoder, tables[-1]) if is_large else None
        path = _shared[tables[-1]]
    return None if path is None else PlanFile(path, tables)


def _write_temporary(encoder: _Encoder, owner: Tables) -> Location:
    descriptors = f"/proc/{os.getpid()}/fd"
    if os.path.isdir(descriptors):
        # On Linux the file has no name, so even a killed job leaves nothing behind.
        unnamed = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed along with its owner)
        weakref.finalize(owner, unnamed.close)
        encoder.write(unnamed)
        return locate(f"{descriptors}/{unnamed.fileno()}")
    # Windows lets a worker open the file only once it is closed here.
    with tempfile.NamedTemporaryFile(prefix="agnoload-", delete=False) as named:
        weakref.finalize(owner, _remove, named.name, os.getpid())
        encoder.write(named)
    return locate(named.name)


def _remove(path: str, creator: int) -> None:
    if os.getpid() == creator:  # A forked worker must leave it alone.
        with suppress(OSError):
            os.remove(path)

"""`concatenate=True`: each token file, or shard of a store, as one example, however long.

Its length follows from its size, so opening reads no lengths, index or scan. In cloud storage a few
files stand for all, and each of the others is checked when it is first read.
"""

from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from typing import NamedTuple, TypeVar

import numpy as np

from agnoload.core.fields import Field, Fields, Separator, sequence_field
from agnoload.core.ragged import Array, Column, Ints
from agnoload.core.source import Cost, Lengths, Source, Spans, spread
from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.remote.clients import Background, PerProcess
from agnoload.files.remote.url import Url
from agnoload.formats import flat, megatron
from agnoload.formats.arrays import ArraySource
from agnoload.formats.finding import SAMPLED_FILES
from agnoload.formats.format import Files, Opened, Options, Reader
from agnoload.formats.store.manifest import Shard
from agnoload.formats.store.reader import Store, StoreFiles, open_stores
from agnoload.formats.table import sniff, unreadable
from agnoload.sources.cache import digest
from agnoload.sources.join import Join, join
from agnoload.sources.selection import Names, resolve, selected
from agnoload.sources.workers import map_files

T = TypeVar("T")

# The tokens that are looked at: at each end of a sampled file, and then if no separator is there.
_END_TOKENS, _SEARCHED_TOKENS = 2**11, 2**22
_HEAD_BYTES = 2**10  # Any header of token ids is within these.
_CHECKS = PerProcess(lambda: Background(16))
_RUN_ACROSS = "split_at=False to let attention and the loss run across documents"


def open_concatenated(reader: Reader, files: Files, options: Options) -> Opened:
    """`reader` is the function that would open these files as documents."""
    path, content = next(iter(files.items()))
    if reader is open_stores:
        stores = map_files(
            partial(_store, options=options), list(files), remote=isinstance(path, Url)
        )
        return Opened(join(stores))
    if reader not in (flat.open_flat, megatron.open_indexed):
        raise ValueError(
            f"concatenate=True is for stores, Megatron files and flat token files, but {path} is "
            f"{content.description}. Leave it out, or copy the data into a store with write_store."
        )
    return Opened(selected(_token_files(files, options), options.names))


class _WholeFile(ArraySource):
    """A source of one example. `array(feature)` gives its tokens.

    `check` must pass before it is read. It starts along with the first fetch.
    """

    def __init__(self, path: Location, size: int, array: Callable[[str], FileArray]) -> None:
        self.path, self.size, self.array = path, size, array
        self.cost = Cost.NETWORK if isinstance(path, Url) else Cost.ARRAYS
        self.check: Callable[[], object] | None = None
        self._is_checking = False

    def __len__(self) -> int:
        return 1

    def holds(self, fields: Fields) -> None:
        self._fields = fields

    def find_lengths(self) -> Lengths:
        return {}  # `Concatenated` has them all.

    def locate(self, index: int) -> str:
        return str(self.path)

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        return self.array(name), ids, ids + self.size

    def _require_sound(self) -> None:
        if check := self.check:
            check()
            self.check = None

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        if self.check and not self._is_checking:
            self._is_checking = True
            _CHECKS.get().submit(self._require_sound)  # If it fails, `read` tries again.
        super().prefetch(ids, spans)

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        self._require_sound()
        return super().read(ids, spans)


class Concatenated(Join):
    """Example i is all the tokens of a file, whose path `locate(i)` gives."""

    def __init__(self, files: Sequence[_WholeFile], fields: Fields, content: str) -> None:
        for file in files:
            file.holds(fields)
        super().__init__(files, fields)
        (name,) = (name for name, field in fields.items() if field.separator)
        self._sizes = {name: np.array([file.size for file in files], np.int64)}
        self._identity = digest(content, fields[name].separator)

    def __repr__(self) -> str:
        return f"Concatenated({self.locate(0)!r} and {len(self) - 1:,} more)"

    def find_lengths(self) -> Lengths:
        return self._sizes


# Stores


def _store(path: Location, options: Options) -> Source:
    store = Store(path)
    manifest, name = store.files.manifest, _sequence_of(store, options.names)
    fields = {n: field for n, field in store.fields.items() if field.follows == name}
    files = [
        _WholeFile(
            path / shard.values[name].file,
            shard.values[name].shape[0],
            partial(_array_of_shard, store.files, shard),
        )
        for shard in manifest.shards
    ]
    known = manifest.separator if len(manifest.planned) == 1 else None
    if known and options.split_at is None and not options.runs_across:
        separator = known
    else:
        arrays = [file.array(name) for file in _sampled(files)]
        separator = _separator(arrays, _ends_of(arrays), options, holds_documents=True)
    fields[name] = fields[name]._replace(separator=separator)
    return selected(Concatenated(files, fields, digest(manifest.identity, name)), options.names)


def _array_of_shard(files: StoreFiles, shard: Shard, name: str) -> FileArray:
    return files.open(shard.values[name])


def _sequence_of(store: Store, names: Names | None) -> str:
    """The one sequence that is concatenated. Those that are aligned with it come along."""
    fields = store.fields
    chosen = list(resolve(names, fields, repr(store)).values()) if names else list(fields)
    for name in (name for name in chosen if names and not fields[name].follows):
        raise ValueError(
            f"{name!r} is one value for each example of {store.path}, but concatenate=True does "
            "not locate examples. Leave one of the two out."
        )
    leaders = sorted({leader for name in chosen if (leader := fields[name].follows)})
    if len(leaders) != 1 or not fields[leaders[0]].holds_ids:
        raise ValueError(
            f"concatenate=True joins one sequence of token ids, but {store.path} has the sequences "
            f"{leaders}. Name one with features=[...]."
        )
    return leaders[0]


# Flat files, and Megatron's


def _token_files(contents: Files, options: Options) -> Source:
    paths, first = list(contents), next(iter(contents.values()))
    is_remote, is_indexed = isinstance(paths[0], Url), first.format == "indexed"

    def whole(array: FileArray) -> _WholeFile:
        return _WholeFile(array.file.path, len(array), partial(_only, array))

    def opened(some: Sequence[Location]) -> list[FileArray]:
        return map_files(partial(_token_array, options=options), some, remote=is_remote)

    samples = _sampled(paths) if is_remote else paths
    found = dict(zip(samples, opened(samples), strict=True))
    if len({(array.dtype, array.offset) for array in found.values()}) > 1:
        others = [path for path in paths if path not in found]
        found |= zip(others, opened(others), strict=True)
    like, files = found[paths[0]], []
    for path in paths:
        if (array := found.get(path)) is not None:
            files.append(whole(array))
            continue
        file = DataFile(path.with_suffix(".bin") if is_indexed else path)
        count = max(file.size - like.offset, 0) // like.dtype.itemsize
        files.append(whole(array := FileArray(file, like.dtype, (count,), like.offset)))
        files[-1].check = partial(_require_like, path, array, options)
        if like.offset + count * like.dtype.itemsize != file.size or not count:
            _require_like(path, array, options)
    dtype = np.result_type(*{array.dtype.newbyteorder("=") for array in found.values()})
    if dtype.kind not in "iu":
        raise ValueError(f"{paths[0]} and the files with it hold {dtype}, and not token ids.")
    arrays = [found[path] for path in _sampled(paths)]
    ends = _ends_of(arrays)
    separator = _separator(
        arrays, ends, options, holds_documents=is_indexed, begins=first.format == "llm.c"
    )
    field: Field = sequence_field("tokens", dtype)._replace(separator=separator)
    content = digest(
        [file.size for file in files], [part.tolist() for each in ends for part in each]
    )
    return Concatenated(files, {"tokens": field}, content)


def _only(array: FileArray, name: str) -> FileArray:
    return array


def _token_array(path: Location, options: Options) -> FileArray:
    """The tokens of a flat file, or of the .bin that belongs to an index."""
    if path.suffix == ".idx":
        return megatron.token_array(DataFile(path, is_index=True))
    file = DataFile(path)
    head = file.read(0, _HEAD_BYTES)
    content = sniff(str(path), BytesIO(head))
    is_bare = options.dtype is not None and content.format in ("binary", "text")
    if content.compression or (content.format not in ("npy", "llm.c") and not is_bare):
        raise unreadable(path, content)
    array, rows = flat.token_array(file, head, content.format, options)
    if rows > 1:
        raise ValueError(f"{path} has rows, and each is an example. Leave concatenate= out.")
    return array


def _require_like(path: Location, assumed: FileArray, options: Options) -> None:
    found = _token_array(path, options)
    if (found.dtype, found.offset) != (assumed.dtype, assumed.offset):
        raise ValueError(
            f"{path} holds {found.dtype} ids from byte {found.offset} on, but the files that were "
            f"sampled hold {assumed.dtype} from byte {assumed.offset}. Open the files of each kind "
            "by themselves, and pass a list of the sources to open_source."
        )


# The separator


class _Ends(NamedTuple):
    head: Array
    tail: Array


def _sampled(items: Sequence[T]) -> list[T]:
    return [items[k] for k in spread(len(items), SAMPLED_FILES).tolist()]


def _tokens(array: FileArray, start: int, count: int) -> Array:
    size = array.dtype.itemsize
    count = min(count, len(array) - start)
    return np.frombuffer(array.file.read(array.offset + start * size, count * size), array.dtype)


def _ends_of(arrays: Sequence[FileArray]) -> list[_Ends]:
    """The first and last few tokens of each array that has any."""
    places = [(a, at) for a in arrays if len(a) for at in (0, max(len(a) - _END_TOKENS, 0))]
    parts = map_files(
        lambda place: _tokens(*place, _END_TOKENS), places, remote=arrays[0].file.is_remote
    )
    return list(map(_Ends, parts[::2], parts[1::2]))


def _separator(
    arrays: Sequence[FileArray],
    ends: Sequence[_Ends],
    options: Options,
    *,
    holds_documents: bool,
    begins: bool = False,
) -> Separator:
    """The separator that the user has named, if the sampled files bear it out.

    Args:
        holds_documents: whether each file is known to start and to end with a document.
        begins: whether the format puts its separator first.
    """
    wanted, path = options.split_at, arrays[0].file.path
    if options.runs_across or not ends:
        return Separator(None)
    if wanted is None:
        raise ValueError(
            f"concatenate=True reads no lengths, and {path} does not say which id divides its "
            f"documents. Pass that id as split_at=, or {_RUN_ACROSS}."
        )
    starts, stops = ([each[at][-at] == wanted for each in ends] for at in (0, 1))
    if options.split_side:
        begins = options.split_side == "before"
    elif holds_documents:
        begins = all(starts) and not all(stops)
    else:
        begins = begins or bool(starts[0] and not stops[-1])
    if holds_documents and not all(starts if begins else stops):
        firsts, lasts = (sorted({int(each[at][-at]) for each in ends}) for at in (0, 1))
        raise ValueError(
            f"split_at={wanted} does not {'begin' if begins else 'end'} the documents of {path}: "
            f"those that were sampled begin with {firsts} and end with {lasts}. Pass the id that "
            "divides them. If there is none, open them without concatenate= and add one with "
            f"eos=, or pass {_RUN_ACROSS}."
        )
    is_seen = any(wanted in part for each in ends for part in each)
    if not is_seen and not any(wanted in _tokens(a, 0, _SEARCHED_TOKENS) for a in arrays):
        raise ValueError(
            f"split_at={wanted} is not among the first {_SEARCHED_TOKENS:,} ids of {path}"
            f"{' or of the other files that were sampled' * (len(arrays) > 1)}. Check the id and "
            f"the dtype. If the data have no separator, pass {_RUN_ACROSS}."
        )
    return Separator(wanted, begins)

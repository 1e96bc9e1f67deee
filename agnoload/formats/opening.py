"""`open_source`: from paths, dicts, data sets and sequences to a source."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from agnoload.core.checks import PerFeature, whole_number
from agnoload.core.extras import needs_extra
from agnoload.core.ragged import DType
from agnoload.core.source import Source, find_leaders, masks_in
from agnoload.files.access import Access
from agnoload.files.locations import Location, PathLike, locate
from agnoload.formats.concatenated import open_concatenated
from agnoload.formats.finding import Wanted, find_source
from agnoload.formats.format import Opened, Options
from agnoload.formats.jsonl.reader import JsonLines
from agnoload.formats.pairing import check_pairing
from agnoload.formats.records import tfds
from agnoload.formats.records.reader import Records, open_records
from agnoload.formats.slicing import bounds_for
from agnoload.formats.splits import USUAL, choose_split, refuse_split
from agnoload.formats.store.reader import Store
from agnoload.formats.table import FORMATS
from agnoload.sources.cache import cache_folder, digest, fingerprint
from agnoload.sources.examples import Items, LengthsKey, Transformed
from agnoload.sources.join import join
from agnoload.sources.selection import Features, checked_names, keep_masks, select, selected
from agnoload.sources.separators import checked_ids, with_separators
from agnoload.sources.slices import Slice, Sliced, SlicedItems, parse_split, sliced

_PATHS = (str, os.PathLike, Location)
_OR_CONCATENATED = ", and for files that concatenate=True opens"
_SET_THE_ORDER = (
    "To set the order yourself, open each file by itself and pass a list of the sources: "
    "[open_source(path) for path in paths]."
)


def open_source(
    data: Any,
    *,
    features: Features | None = None,
    transform: Callable[[Any], Any] | None = None,
    split: str | None = None,
    cache_dir: PathLike | None = None,
    cache_key: str | None = None,
    bos: PerFeature | None = None,
    eos: PerFeature | None = None,
    dtype: DTypeLike | None = None,
    split_at: int | Mapping[str, int] | Literal[False] | None = None,
    concatenate: bool = False,
    cache_limit: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Open data where they are, as a source with `len()`, `[i]` and `lengths`.

    >>> source = open_source([{"ids": [7, 8, 9]}, {"ids": [5]}], features={"tokens": "ids"})
    >>> source[1], source.lengths
    ({'tokens': array([5])}, {'tokens': array([3, 1], dtype=int32)})

    Args:
        data: A path, a URL, a glob or a list of them: stores, TFDS, MDS or Hugging Face folders,
            TFRecord, ArrayRecord, Parquet, Arrow, JSON lines, Megatron, fairseq or flat token
            files. Or a TFDS builder or data source, a Hugging Face `Dataset`, an Arrow table, or
            any sequence of examples. A dict `{feature: data}` pairs data up, and a list of
            sources, `Dataset`s or tables joins them.
        features: The names to keep, or `{new name: old name}`. Nested ones are called "a/b", and
            "a" stands for all that is in it. A feature's masks and labels come along with it.
        transform: Makes each example, after `features`, into the one to train on: a tokeniser,
            say. It runs at every read, and must give an example the same lengths each time. It
            gets integer sequences as int32 or wider. A mask that it does not return still applies,
            unless it makes a loss mask itself. If it changes the length of tokens that are partly
            masked, it must return the mask.
        split: The split of a data set or a folder that has several, or a slice of any data in
            TFDS's notation: "[:99%]", "train[-1000:]" or "[:5%]+[95%:]". Nothing is copied. It
            holds the same documents with `concatenate` as without. For that, a percentage of flat
            token files is of their tokens, up to the next separator.
        cache_dir: Where lengths, indexes and copies of Parquet files are kept. By default
            $AGNOLOAD_CACHE, or else the user's cache folder. With a URL, hosts share their scans.
        cache_key: Your name for the transform, and for data that are not files. Lengths that
            depend on these are cached only if it is given. Change it whenever they change.
        bos: An id to put before each sequence of token ids as it is read, after `transform`, or
            `{feature: id}`, which is needed if other lists of integers stand beside the tokens.
            Masks and labels grow with the ids, and no new scan is made. It is refused for examples
            that have the id already, padding or `position_ids`.
        eos: The same, to put after each sequence.
        dtype: The dtype of a flat file of token ids that has no header, such as "uint16".
        split_at: The id after which each document of a flat file ends, or `{"before": id}` if
            the id begins documents. Without it, each file is one document. A document may have
            up to 2^31 - 1 tokens, unless `concatenate` is set.
        concatenate: For `chunk` on any amount of data: read stores, Megatron files and flat files
            as token streams, in which each file or shard is one example. Batches find the
            documents in each row, by `split_at`, which a store from `prepare` knows by itself. A
            bare id begins documents if the files show that, and `{"after": id}` says that it ends
            them. `split_at=False` lets rows run across documents.
        cache_limit: The bytes of local disk that remote data may take, 20 GiB by default.
            Larger data are read by exact ranges. It also bounds copies of ArrayRecord files.
        storage_options: Credentials, endpoints and other settings for cloud storage, as obstore
            takes them, or such a dict for each URL scheme. A `credential_provider` that cannot be
            pickled, such as a boto3 session, serves only workers on the same machine.

    Raises:
        FileNotFoundError: If the data are missing.
        PermissionError: If access is refused, or credentials are missing or have expired.
        ValueError: If the data are broken or ambiguous, or an option cannot apply to them. A fault
            within a file may show only when `lengths` or that example is read.
    """
    names = checked_names(features)
    if transform is not None and not callable(transform):
        raise ValueError(
            f"transform={transform!r} cannot be called. Pass a function of an example."
        )
    if cache_key is not None and not (isinstance(cache_key, str) and cache_key):
        raise ValueError(
            f"cache_key={cache_key!r} is not a name. Pass a string, such as 'gpt2-v1'."
        )
    bos, eos = checked_ids("bos", bos), checked_ids("eos", eos)
    cache = cache_folder(cache_dir, storage_options)
    if not isinstance(concatenate, bool):
        raise ValueError(f"concatenate={concatenate!r} is no truth value. Pass True or False.")
    separator, side = _checked_split_at(split_at)
    opener = Opener(
        names=names,
        split=split,
        cache=cache,
        access=Access(cache, cache_limit, storage_options),
        cache_key=cache_key,
        dtype=None if dtype is None else _checked_dtype(dtype),
        split_at=separator,
        split_side=side,
        runs_across=split_at is False,
        concatenate=concatenate,
        has_transform=transform is not None,
    )
    data = _paths_among(data) if isinstance(data, Iterator) else data
    slices = opener.slices(data)
    opener = replace(opener, split=slices[0].name) if slices else opener
    opened = opener.open(data)
    is_open_already = getattr(opened.items, "is_remote", False) and not opener.access.data_bytes
    if is_open_already and (cache_limit is not None or storage_options is not None):
        raise ValueError(
            "cache_limit= and storage_options= cannot change a source that is open already. Pass "
            "them in the call that opens its URL."
        )
    changes = {"transform": transform, "bos": bos, "eos": eos}
    for option in (name for name, value in changes.items() if value is not None):
        if isinstance(opened.items, Source) and opened.items.is_concatenated:
            raise ValueError(
                f"{option}= changes each document, but concatenate=True does not locate "
                "them. Leave one of the two out. For data that hold a separator, pass split_at=."
            )
    order = replace(opened.file_order, counts=None) if slices else opened.file_order
    if slices:
        others = {part.name for part in slices} - {opener.split}
        wholes = {name: replace(opener, split=name).open(data) for name in others}
        parts = [opener.cut(wholes.get(part.name, opened), transform, part) for part in slices]
    source = join(parts) if slices else opener.finish(opened, transform)
    source = with_separators(source, bos, eos)
    if len(order.names) > 1:
        source.file_order = order
    if opened.bounds and not slices and all(value is None for value in changes.values()):
        source.slice_bounds = opened.bounds
    return source


@dataclass(frozen=True)
class Opener(Options):
    """Tells apart what `open_source` takes, and opens the data or a part of them."""

    access: Access
    cache_key: str | None
    concatenate: bool

    def finish(
        self,
        opened: Opened,
        transform: Callable[[Any], Any] | None = None,
        part: Sequence[Any] = (),
    ) -> Source:
        """Make a source of open data. Its lengths are cached if there is a safe name for them."""
        items, key = opened.items, None
        whole = items.inner if isinstance(items, Sliced) else items
        is_chosen = isinstance(items, Source) and not isinstance(whole, Records | JsonLines)
        if is_chosen and transform is None:
            return keep_masks(items, self.names)
        if self.cache_key or (opened.fingerprint and transform is None):
            files = opened.fingerprint() if opened.fingerprint else None
            users_name = None if files and transform is None else self.cache_key
            name = digest(files, self.names, users_name, transform is not None, *part)
            key = LengthsKey(self.cache, name)
        if transform is None and isinstance(items, Records):
            items = open_records(items, self.names, key, self.access.cache_limit)
        elif not is_chosen:
            items = Items(items, self.names, key)
        source = keep_masks(items, self.names)
        if transform is None:
            return source
        is_raw = not is_chosen and not self.names
        return Transformed(
            source, transform, key, is_raw=is_raw, is_new=is_chosen, cache_key=self.cache_key
        )

    def cut(self, opened: Opened, transform: Callable[[Any], Any] | None, part: Slice) -> Source:
        """As `finish`, for a slice. It shares the whole's lengths, unless it is transformed."""
        if transform is None:
            key = self.cache_key and digest(self.cache_key, part.name)
            return sliced(replace(self, cache_key=key).finish(opened), part, opened.bounds)
        items = opened.items
        is_source = isinstance(items, Source)
        items = sliced(items, part, opened.bounds) if is_source else SlicedItems(items, part)
        return self.finish(replace(opened, items=items), transform, part)

    def slices(self, data: Any) -> list[Slice]:
        """The slices that `split` asks for. TFDS cuts its named splits itself."""
        if not isinstance(self.split, str) or "[" not in self.split:
            return []
        name = self.split.partition("[")[0].strip()
        if name and replace(self, split=name)._is_tfds(data):
            return []
        return parse_split(self.split)

    def _is_tfds(self, data: Any) -> bool:
        if isinstance(data, Mapping):
            return len(data) > 0 and all(map(self._is_tfds, data.values()))
        named = list(data[:1]) if isinstance(data, list | tuple) else [data]
        if named and isinstance(named[0], _PATHS) and self.dtype is None and not self.concatenate:
            return find_source(named, self.split, "tokens", self.access)[0] is FORMATS["TFDS"].open
        return _is_a(data, "tensorflow_datasets.core.dataset_builder", "DatasetBuilder")

    def open(self, data: Any) -> Opened:
        if isinstance(data, _PATHS):
            return self._paths([data])
        if isinstance(data, Iterator):
            data = _paths_among(data)
        if isinstance(data, list | tuple) and data and isinstance(data[0], _PATHS):
            if not all(isinstance(entry, _PATHS) for entry in data):
                raise ValueError("The list holds both paths and other things. Pass only one kind.")
            return self._paths(data)
        if isinstance(data, Mapping):
            return self._dict(data)
        is_list = isinstance(data, list | tuple) and data and all(map(_holds_examples, data))
        if self.concatenate and isinstance(data, Store):
            return self._paths([data.path])
        if not (self.concatenate and is_list):
            self._refuse_flat_options(f"a {type(data).__name__} is no file")
        if self.concatenate and not is_list and not getattr(data, "is_concatenated", False):
            raise ValueError(
                "concatenate=True is for stores, Megatron files and flat token files, and not for "
                f"a {type(data).__name__}. Pass their path, or leave concatenate= out."
            )
        if _is_a(data, "tensorflow_datasets.core.dataset_builder", "DatasetBuilder"):
            return tfds.open_tfds(
                locate(str(data.data_dir), self.access), self.split, self.names, self.cache
            )
        refuse_split(self.split, f"this {type(data).__name__}")
        is_tfds = _is_a(data, "tensorflow_datasets.core.data_sources.base", "BaseDataSource")
        if is_tfds and (folder := tfds.folder_behind(data)):
            return tfds.open_tfds(folder, data.split, self.names, self.cache)
        if isinstance(data, Source):
            return Opened(selected(data, self.names), None, data.file_order, data.slice_bounds)
        if is_list:
            return Opened(join([self._part(n, part) for n, part in enumerate(data)]))
        if _is_a(data, "datasets", "Dataset"):
            return self._hugging_face(data)
        if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
            with needs_extra("arrow"):
                from agnoload.formats.arrow.table import TableSource
            return Opened(TableSource(data, self.names))
        return Opened(_checked_sequence(data))

    def _part(self, number: int, data: Any) -> Source:
        opener = replace(self, cache_key=self.cache_key and digest(self.cache_key, number))
        return opener.finish(opener.open(data))

    def _hugging_face(self, dataset: Any) -> Opened:
        from agnoload.formats.arrow.table import DatasetSource, holds_what_it_shows

        if not holds_what_it_shows(dataset, self.names):
            return Opened(dataset)
        files = [Path(entry["filename"]) for entry in dataset.cache_files]
        source = DatasetSource(dataset, self.names)
        return Opened(source, lambda: digest(dataset._fingerprint, fingerprint(files)))

    def _paths(self, named: Sequence[PathLike | Location]) -> Opened:
        wanted: Wanted = "tokens" if self.dtype is None else "flat"
        if self.concatenate:
            wanted = "runs" if self.dtype is None else "flat runs"
        reader, files, is_as_given = find_source(named, self.split, wanted, self.access)
        if reader is not FORMATS["npy"].open:
            path, content = next(iter(files.items()))
            given = replace(self, split_at=None) if self.concatenate else self
            given._refuse_flat_options(f"{path} is {content.description}")
        bounds = bounds_for(reader, files, self, self.concatenate)
        if self.concatenate:
            return replace(open_concatenated(reader, files, self), bounds=bounds)
        opened = replace(reader(files, self), bounds=bounds)
        return replace(opened, file_order=replace(opened.file_order, is_as_given=is_as_given))

    def _refuse_flat_options(self, what: str) -> None:
        if self.dtype is not None or self.split_at is not None:
            name = "split_at" if self.dtype is None else "dtype"
            raise ValueError(
                f"{name}= is for flat files of token ids{_OR_CONCATENATED * (name != 'dtype')}, "
                f"but {what}. Leave it out."
            )

    def _dict(self, data: Mapping[Any, Any]) -> Opened:
        """Open splits, as in a `DatasetDict`, or features that are to be paired up."""
        of_splits = _is_a(data, "datasets", "DatasetDict")
        if of_splits or self.split in data or (data and USUAL.issuperset(data)):
            chosen = data[choose_split(list(data), self.split, "The dict")]
            return replace(self, split=None).open(chosen)
        if not data or not all(isinstance(name, str) for name in data):
            raise ValueError(
                f"The dict's keys are {list(data)[:5]}, but should be the names of features, as in "
                "{'inputs': path, 'targets': path}."
            )
        if self.concatenate and len(data) > 1:
            raise ValueError(
                f"concatenate=True joins one sequence, and cannot pair {list(data)}. Write tokens "
                "and their masks into one store. For a mixture, open each source by itself."
            )
        parts, sides = [], {}
        for name, value in data.items():
            key = self.cache_key and digest(self.cache_key, name)
            opener = replace(self, names=None, cache_key=key)
            sides[name] = opener.open(value)
            source = opener.finish(sides[name])
            parts.append((source, {name: _feature_for(name, source)}))
        sizes = {name: len(source) for name, (source, _) in zip(data, parts, strict=True)}
        if len(set(sizes.values())) > 1:
            raise ValueError(
                f"The features have unequal numbers of examples, {sizes}, so they cannot be "
                "paired. Check that they are the same split of the same data."
            )
        check_pairing({name: side.file_order for name, side in sides.items()}, _SET_THE_ORDER)
        known = {name: side.fingerprint for name, side in sides.items() if side.fingerprint}
        return Opened(
            selected(select(parts), self.names),
            (lambda: digest({n: f() for n, f in known.items()}))
            if known.keys() == sides.keys()
            else None,
            next(iter(sides.values())).file_order,
            next(iter(sides.values())).bounds if len(sides) == 1 else None,
        )


def _checked_dtype(dtype: DTypeLike) -> DType:
    with suppress(TypeError, ValueError, SyntaxError):
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype)
    raise ValueError(f"dtype={dtype!r} is not one of token ids. Pass one such as 'uint16'.")


def _checked_split_at(split_at: object) -> tuple[int | None, Literal["after", "before"] | None]:
    if split_at is None or split_at is False:
        return None, None
    if not isinstance(split_at, Mapping):
        return whole_number("split_at", split_at, least=0), None
    if list(split_at) not in (["after"], ["before"]):
        raise ValueError(
            f"split_at={split_at!r} names no side. Pass an id, {{'after': id}} or {{'before': id}}."
        )
    ((side, separator),) = split_at.items()
    return whole_number("split_at", separator, least=0), side


def _is_a(data: object, module: str, name: str) -> bool:
    """Whoever holds such an object has imported its module, so nothing is imported to ask."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _holds_examples(data: Any) -> bool:
    """Whether an item of a list is a data set, and cannot be meant as one example."""
    is_table = _is_a(data, "pyarrow", "Table") or _is_a(data, "datasets", "Dataset")
    return is_table or isinstance(data, Source)


def _paths_among(items: Iterator[Any]) -> Any:
    """What `Path.glob` gives, as a list. Any other stream is left to be refused."""
    if hasattr(items, "__getitem__") or hasattr(items, "__arrow_c_stream__"):
        return items
    first = next(items, None)
    return sorted([first, *items], key=str) if isinstance(first, os.PathLike) else items


def _feature_for(name: str, source: Source) -> str:
    available = list(source.fields) if len(source) else ["tokens"]
    if name in available:
        return name
    if len(available) > 1:  # Masks come along with their tokens.
        masks = find_leaders(source, masks_in(source.fields))
        available = [name for name in available if name not in masks]
    if len(available) != 1:
        raise ValueError(
            f"The data for {name!r} have the features {available}. Choose one, by passing "
            "open_source(data, features=[...]) in their place."
        )
    return available[0]


def _checked_sequence(data: Any) -> Any:
    if isinstance(data, bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ValueError(
            f"A {type(data).__name__} is not a path, and has no len() and [i]. A plan needs random "
            "access: write a stream into a store with write_store, and open that."
        )
    if len(data) >= sys.maxsize:
        raise ValueError(
            f"The {type(data).__name__} is infinite. Leave out repeat(), and give the plan "
            "num_epochs= or num_steps= instead."
        )
    return data

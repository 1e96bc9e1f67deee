"""`open_source`: from whatever the user has to a source."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from agnoload.checks import PerFeature
from agnoload.extras import needs_extra
from agnoload.files.locations import Location, PathLike, locate
from agnoload.sources.cache import cache_folder, digest, fingerprint
from agnoload.sources.concatenation import concatenate, dtypes_of
from agnoload.sources.features import Features, Names, checked_names
from agnoload.sources.file_sources import Opened, open_files, open_tfds
from agnoload.sources.finding import find_data
from agnoload.sources.flat_layout import FlatOptions
from agnoload.sources.pairing import check_pairing
from agnoload.sources.records import tfds
from agnoload.sources.scanned import LengthsKey, ScannedSource
from agnoload.sources.selection import select, selected
from agnoload.sources.separator_rules import checked_ids
from agnoload.sources.separators import with_separators
from agnoload.sources.source import Source
from agnoload.sources.splits import USUAL, choose_split, refuse_split

_PATHS = (str, os.PathLike, Location)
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
    split_at: int | None = None,
) -> Source:
    """Open data where they are, as a source with `len()`, `[i]` and `lengths`.

    >>> source = open_source([{"ids": [7, 8, 9]}, {"ids": [5]}], features={"tokens": "ids"})
    >>> source[1], source.lengths
    ({'tokens': array([5])}, {'tokens': array([3, 1], dtype=int32)})

    Args:
        data: A path, a glob or a list of them: stores, TFDS or Hugging Face folders, TFRecord,
            ArrayRecord, Parquet, Arrow, JSON lines, Megatron, fairseq or flat token files. Or a
            TFDS builder or data source, a Hugging Face `Dataset`, an Arrow table, or any sequence
            of examples. A dict `{feature: data}` pairs data up, and a list of sources, `Dataset`s
            or tables joins them.
        features: The names to keep, or `{new name: old name}`. Nested ones are called "a/b".
        transform: Makes each example, after `features`, into the one to train on: a tokeniser,
            say. It runs at every read, and must give an example the same lengths each time.
        split: The split of a data set or a folder that has several. TFDS also takes slices.
        cache_dir: Where lengths, indexes and copies of Parquet files are kept. By default
            $AGNOLOAD_CACHE, or else the user's cache folder.
        cache_key: Your name for the transform, and for data that are not files. Lengths that
            depend on these are cached only if it is given. Change it whenever they change.
        bos: An id to put before each sequence of token ids as it is read, after `transform`, or
            `{feature: id}`. Masks and labels that run in step with the ids grow with them.
        eos: The same, to put after each sequence.
        dtype: The dtype of a flat file of token ids that has no header, such as "uint16".
        split_at: The id after which each document of a flat file ends. Without it, each file is
            one document.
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
    request = _Request(
        names=names,
        split=split,
        cache=cache_folder(cache_dir),
        cache_key=cache_key,
        flat=FlatOptions.of(dtype, split_at),
        has_transform=transform is not None,
    )
    opened = request.open(data)
    source = with_separators(request.finish(opened, transform), bos, eos)
    if len(opened.file_order.names) > 1:
        source.file_order = opened.file_order
    return source


@dataclass(frozen=True)
class _Request:
    """The options of one call, as they apply to the data or to a part of them."""

    names: Names | None
    split: str | None
    cache: Location
    cache_key: str | None
    flat: FlatOptions
    has_transform: bool

    def finish(self, opened: Opened, transform: Callable[[Any], Any] | None = None) -> Source:
        """Make a source of open data. Its lengths are cached if there is a safe name for them."""
        is_source = isinstance(opened.items, Source)
        if is_source and transform is None:
            source: Source = opened.items
            return source
        key = None
        if self.cache_key or (opened.fingerprint and transform is None):
            files = opened.fingerprint() if opened.fingerprint else None
            users_name = None if files and transform is None else self.cache_key
            name = digest(files, self.names, users_name, transform is not None)
            key = LengthsKey(self.cache, name)
        names = None if is_source else self.names
        return ScannedSource(opened.items, names=names, transform=transform, key=key)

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
        self.flat.refuse(f"a {type(data).__name__} is no file")
        if tfds.is_builder(data):
            return open_tfds(locate(data.data_dir), self.split, self.names, self.cache)
        refuse_split(self.split, f"this {type(data).__name__}")
        if tfds.is_data_source(data) and (folder := tfds.folder_behind(data)):
            return open_tfds(folder, data.split, self.names, self.cache)
        if isinstance(data, Source):
            return Opened(selected(data, self.names), file_order=data.file_order)
        if isinstance(data, list | tuple) and data and all(map(_holds_examples, data)):
            return Opened(concatenate([self._part(n, part) for n, part in enumerate(data)]))
        if _is_hugging_face(data):
            return self._hugging_face(data)
        if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
            with needs_extra("arrow"):
                from agnoload.sources.arrow.table import TableSource
            return Opened(TableSource(data, self.names))
        return Opened(_checked_sequence(data))

    def _part(self, number: int, data: Any) -> Source:
        request = replace(self, cache_key=self.cache_key and digest(self.cache_key, number))
        return request.finish(request.open(data))

    def _hugging_face(self, dataset: Any) -> Opened:
        from agnoload.sources.arrow.huggingface import DatasetSource, holds_what_it_shows

        if not holds_what_it_shows(dataset, self.names):
            return Opened(dataset)
        files = [Path(entry["filename"]) for entry in dataset.cache_files]
        source = DatasetSource(dataset, self.names)
        return Opened(source, lambda: digest(dataset._fingerprint, fingerprint(files)))

    def _paths(self, named: Any) -> Opened:
        return open_files(
            find_data(named, self.split, wants_flat=self.flat.dtype is not None),
            names=self.names,
            split=self.split,
            cache=self.cache,
            flat=self.flat,
            has_transform=self.has_transform,
        )

    def _dict(self, data: Mapping[Any, Any]) -> Opened:
        """Open splits, as in a `DatasetDict`, or features that are to be paired up."""
        of_splits = isinstance(data, getattr(sys.modules.get("datasets"), "DatasetDict", ()))
        if of_splits or self.split in data or (data and USUAL.issuperset(data)):
            chosen = data[choose_split(list(data), self.split, "The dict")]
            return replace(self, split=None).open(chosen)
        if not data or not all(isinstance(name, str) for name in data):
            raise ValueError(
                f"The dict's keys are {list(data)[:5]}, but should be the names of features, as in "
                "{'inputs': path, 'targets': path}."
            )
        parts, sides = [], {}
        for name, value in data.items():
            key = self.cache_key and digest(self.cache_key, name)
            request = replace(self, names=None, cache_key=key)
            sides[name] = request.open(value)
            source = request.finish(sides[name])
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
        )


def _is_hugging_face(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _holds_examples(data: Any) -> bool:
    """Whether an item of a list is a data set, and cannot be meant as one example."""
    is_table = isinstance(data, getattr(sys.modules.get("pyarrow"), "Table", ()))
    return is_table or isinstance(data, Source) or _is_hugging_face(data)


def _paths_among(items: Iterator[Any]) -> Any:
    """What `Path.glob` gives, as a list. Any other stream is left to be refused."""
    if hasattr(items, "__getitem__") or hasattr(items, "__arrow_c_stream__"):
        return items
    first = next(items, None)
    return [first, *items] if isinstance(first, os.PathLike) else items


def _feature_for(name: str, source: Source) -> str:
    available = list(dtypes_of(source)) if len(source) else ["tokens"]
    if name in available:
        return name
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

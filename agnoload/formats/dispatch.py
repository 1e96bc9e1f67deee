"""Telling apart the things that `open_source` takes: paths, dicts, data sets and sequences."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agnoload.core.extras import needs_extra
from agnoload.core.source import (
    Source,
    find_leaders,
    masks_in,
)
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.formats.file_sources import Opened, open_files, open_tfds
from agnoload.formats.finding import find_data
from agnoload.formats.flat_layout import FlatOptions
from agnoload.formats.jsonl.lines import JsonLines
from agnoload.formats.pairing import check_pairing
from agnoload.formats.records import tfds
from agnoload.formats.records.columns import open_records
from agnoload.formats.records.shards import Records
from agnoload.formats.splits import USUAL, choose_split, refuse_split
from agnoload.sources.cache import digest, fingerprint
from agnoload.sources.examples import (
    Items,
    LengthsKey,
    Transformed,
)
from agnoload.sources.join import join
from agnoload.sources.selection import (
    Names,
    keep_masks,
    select,
    selected,
)

_PATHS = (str, os.PathLike, Location)
_SET_THE_ORDER = (
    "To set the order yourself, open each file by itself and pass a list of the sources: "
    "[open_source(path) for path in paths]."
)


@dataclass(frozen=True)
class Opener:
    """The options of one call, as they apply to the data or to a part of them."""

    names: Names | None
    split: str | None
    cache: Location
    access: Access
    cache_key: str | None
    flat: FlatOptions
    has_transform: bool

    def finish(self, opened: Opened, transform: Callable[[Any], Any] | None = None) -> Source:
        """Make a source of open data. Its lengths are cached if there is a safe name for them."""
        items, key = opened.items, None
        is_chosen = isinstance(items, Source) and not isinstance(items, Records | JsonLines)
        if is_chosen and transform is None:
            return keep_masks(items, self.names)
        if self.cache_key or (opened.fingerprint and transform is None):
            files = opened.fingerprint() if opened.fingerprint else None
            users_name = None if files and transform is None else self.cache_key
            name = digest(files, self.names, users_name, transform is not None)
            key = LengthsKey(self.cache, name)
        if transform is None and isinstance(items, Records):
            items = open_records(items, self.names, key, self.access.cache_limit)
        elif not is_chosen:
            items = Items(items, self.names, key)
        source = keep_masks(items, self.names)
        if transform is None:
            return source
        is_raw = not is_chosen and not self.names
        return Transformed(source, transform, key, is_raw=is_raw, is_new=is_chosen)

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
            return open_tfds(
                locate(str(data.data_dir), self.access), self.split, self.names, self.cache
            )
        refuse_split(self.split, f"this {type(data).__name__}")
        if tfds.is_data_source(data) and (folder := tfds.folder_behind(data)):
            return open_tfds(folder, data.split, self.names, self.cache)
        if isinstance(data, Source):
            return Opened(selected(data, self.names), file_order=data.file_order)
        if isinstance(data, list | tuple) and data and all(map(_holds_examples, data)):
            return Opened(join([self._part(n, part) for n, part in enumerate(data)]))
        if _is_hugging_face(data):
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
        from agnoload.formats.arrow.huggingface import DatasetSource, holds_what_it_shows

        if not holds_what_it_shows(dataset, self.names):
            return Opened(dataset)
        files = [Path(entry["filename"]) for entry in dataset.cache_files]
        source = DatasetSource(dataset, self.names)
        return Opened(source, lambda: digest(dataset._fingerprint, fingerprint(files)))

    def _paths(self, named: Any) -> Opened:
        return open_files(
            find_data(named, self.access, self.split, wants_flat=self.flat.dtype is not None),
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

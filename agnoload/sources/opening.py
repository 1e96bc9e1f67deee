"""`open_source`: from whatever the user has to a source."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agnoload.extras import needs_extra
from agnoload.files.open_files import PathLike
from agnoload.sources.cache import cache_folder, digest, fingerprint
from agnoload.sources.concatenation import concatenate, dtypes_of
from agnoload.sources.features import Features, Names, checked_names, resolve
from agnoload.sources.finding import find_data
from agnoload.sources.megatron import IndexedTokens
from agnoload.sources.records import tfds
from agnoload.sources.records.shards import ArrayRecordFiles, Records, TFRecordFiles
from agnoload.sources.scanned import LengthsKey, ScannedSource
from agnoload.sources.selection import select
from agnoload.sources.source import Source
from agnoload.sources.splits import USUAL, choose_split, refuse_split
from agnoload.sources.store.reader import Store


def open_source(
    data: Any,
    *,
    features: Features | None = None,
    transform: Callable[[Any], Any] | None = None,
    split: str | None = None,
    cache_dir: PathLike | None = None,
    cache_key: str | None = None,
) -> Source:
    """Open data where they are, as a source with `len()`, `[i]` and `lengths`.

    >>> source = open_source([{"ids": [7, 8, 9]}, {"ids": [5]}], features={"tokens": "ids"})
    >>> source[1], source.lengths
    ({'tokens': array([5])}, {'tokens': array([3, 1], dtype=int32)})

    Args:
        data: A path, a glob or a list of them: stores, TFDS or Hugging Face folders, TFRecord,
            ArrayRecord, Parquet, Arrow, Megatron or fairseq files. Or a TFDS builder or data
            source, a Hugging Face `Dataset`, an Arrow table, or any sequence of examples.
            A dict `{feature: data}` pairs data up, and a list of sources, `Dataset`s or tables
            joins them.
        features: The names to keep, or `{new name: old name}`. Nested ones are called "a/b".
        transform: Makes each example, after `features`, into the one to train on: a tokeniser,
            say. It runs at every read, and must give an example the same lengths each time.
        split: The split of a data set or a folder that has several. TFDS also takes slices.
        cache_dir: Where lengths, indexes and copies of Parquet files are kept. By default
            $AGNOLOAD_CACHE, or else the user's cache folder.
        cache_key: Your name for the transform, and for data that are not files. Lengths that
            depend on these are cached only if it is given. Change it whenever they change.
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
    request = _Request(names, split, cache_folder(cache_dir), cache_key)
    return request.finish(request.open(data), transform)


@dataclass(frozen=True)
class _Opened:
    """A source, whose features have been chosen, or a sequence, whose have not."""

    items: Any
    # Names the data as they are now, if they are files. Only asked when lengths are to be cached.
    identity: Callable[[], str] | None = None


@dataclass(frozen=True)
class _Request:
    names: Names | None
    split: str | None
    cache: Path
    cache_key: str | None

    def finish(self, opened: _Opened, transform: Callable[[Any], Any] | None = None) -> Source:
        is_source = isinstance(opened.items, Source)
        if is_source and transform is None:
            source: Source = opened.items
            return source
        key = None
        if self.cache_key or (opened.identity and transform is None):
            identity = opened.identity() if opened.identity else None
            vouched = None if identity and transform is None else self.cache_key
            name = digest(identity, self.names, vouched, transform is not None)
            key = LengthsKey(self.cache, name)
        names = None if is_source else self.names
        return ScannedSource(opened.items, names=names, transform=transform, key=key)

    def open(self, data: Any) -> _Opened:
        if isinstance(data, str | os.PathLike):
            return self._paths([data])
        if isinstance(data, Iterator):
            data = _paths_among(data)
        if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
            if not all(isinstance(entry, str | os.PathLike) for entry in data):
                raise ValueError("The list holds both paths and other things. Pass only one kind.")
            return self._paths(data)
        if isinstance(data, Mapping):
            return self._dict(data)
        if tfds.is_builder(data):
            return self._tfds(Path(data.data_dir), self.split)
        refuse_split(self.split, f"this {type(data).__name__}")
        if tfds.is_data_source(data) and (folder := tfds.folder_behind(data)):
            return self._tfds(folder, data.split)
        if isinstance(data, Source):
            return _Opened(self._selected(data))
        if isinstance(data, list | tuple) and data and all(map(_holds_examples, data)):
            return _Opened(concatenate([self._part(n, part) for n, part in enumerate(data)]))
        if _is_hugging_face(data):
            return self._hugging_face(data)
        if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
            with needs_extra("arrow"):
                from agnoload.sources.arrow.table import TableSource
            return _Opened(TableSource(data, self.names))
        return _Opened(_checked_sequence(data))

    def _part(self, number: int, data: Any) -> Source:
        request = replace(self, cache_key=self.cache_key and digest(self.cache_key, number))
        return request.finish(request.open(data))

    def _selected(self, source: Source) -> Source:
        if not self.names or not len(source):
            return source
        return select([(source, resolve(self.names, dtypes_of(source), repr(source)))])

    def _tfds(self, folder: Path, split: Any) -> _Opened:
        records, identity = tfds.open_tfds(folder, split, self.names, self.cache)
        return _Opened(records, lambda: identity)

    def _hugging_face(self, dataset: Any) -> _Opened:
        from agnoload.sources.arrow.huggingface import DatasetSource, holds_what_it_shows

        if not holds_what_it_shows(dataset, self.names):
            return _Opened(dataset)
        files = [Path(entry["filename"]) for entry in dataset.cache_files]
        source = DatasetSource(dataset, self.names)
        return _Opened(source, lambda: digest(dataset._fingerprint, fingerprint(files)))

    def _paths(self, named: Any) -> _Opened:
        kind, paths = find_data(named, self.split)
        if kind == "TFDS":
            if len(paths) > 1:
                raise ValueError(
                    f"{paths[0]} and {paths[1]} are separate TFDS data sets. Name one, or open "
                    "each by itself and pass a list of the sources."
                )
            return self._tfds(paths[0], self.split)
        if kind in ("TFRecord", "ArrayRecord"):
            files = TFRecordFiles if kind == "TFRecord" else ArrayRecordFiles
            records = Records(files(paths, self.cache))
            return _Opened(records, lambda: records.fingerprint)
        if kind == "store":
            source = concatenate([self._selected(Store(path)) for path in paths])
            paths = [file for path in paths for file in sorted(path.iterdir()) if file.is_file()]
        elif kind == "indexed":
            source = self._selected(concatenate([IndexedTokens(path) for path in paths]))
            paths = [*paths, *(path.with_suffix(".bin") for path in paths)]
        else:
            with needs_extra("arrow"):
                from agnoload.sources.arrow.parquet import open_tables
            source = open_tables(paths, kind == "Parquet", self.names, self.cache)
        return _Opened(source, lambda: fingerprint(paths))

    def _dict(self, data: Mapping[Any, Any]) -> _Opened:
        """Splits, as in a `DatasetDict`, or features that are to be paired up."""
        of_splits = isinstance(data, getattr(sys.modules.get("datasets"), "DatasetDict", ()))
        if of_splits or self.split in data or (data and USUAL.issuperset(data)):
            chosen = data[choose_split(list(data), self.split, "The dict")]
            return _Request(self.names, None, self.cache, self.cache_key).open(chosen)
        if not data or not all(isinstance(name, str) for name in data):
            raise ValueError(
                f"The dict's keys are {list(data)[:5]}, but should be the names of features, as in "
                "{'inputs': path, 'targets': path}."
            )
        parts, identities = [], []
        for name, value in data.items():
            key = self.cache_key and digest(self.cache_key, name)
            request = _Request(None, self.split, self.cache, key)
            opened = request.open(value)
            source = request.finish(opened)
            parts.append((source, {name: _feature_for(name, source)}))
            identities.append((name, opened.identity))
        sizes = {name: len(source) for name, (source, _) in zip(data, parts, strict=True)}
        if len(set(sizes.values())) > 1:
            raise ValueError(
                f"The features have unequal numbers of examples, {sizes}, so they cannot be "
                "paired. Check that they are the same split of the same data."
            )
        known = {name: identity for name, identity in identities if identity}
        return _Opened(
            self._selected(select(parts)),
            (lambda: digest({n: f() for n, f in known.items()}))
            if len(known) == len(data)
            else None,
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

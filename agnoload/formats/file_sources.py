"""From the files that were found to a source, by the reader for their kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agnoload.core.extras import needs_extra
from agnoload.core.source import FileOrder, Source
from agnoload.files.locations import Location
from agnoload.formats.finding import DataFiles
from agnoload.formats.flat import open_flat
from agnoload.formats.flat_layout import FlatOptions
from agnoload.formats.jsonl.lines import JsonLines
from agnoload.formats.megatron import open_indexed
from agnoload.formats.records import tfds, tfrecord
from agnoload.formats.records.shards import ArrayRecordFiles, Records, TFRecordFiles
from agnoload.formats.store.reader import Store
from agnoload.sources.cache import fingerprint
from agnoload.sources.join import join
from agnoload.sources.selection import Names, selected
from agnoload.sources.workers import map_files


@dataclass(frozen=True)
class Opened:
    """Data that are open, but not yet transformed.

    Attributes:
        items: A source, whose features have been chosen, or a sequence, whose have not.
        fingerprint: If the data are files, gives a name for them as they are now. It reads each,
            so it is only called when lengths are to be cached.
        file_order: The order in which files were joined, which pairing must check.
    """

    items: Any
    fingerprint: Callable[[], str] | None = None
    file_order: FileOrder = field(default_factory=FileOrder)


def open_tfds(folder: Location, split: Any, names: Names | None, cache: Location) -> Opened:
    records, name = tfds.open_tfds(folder, split, names, cache)
    return Opened(records, lambda: name)


def open_files(
    data: DataFiles,
    *,
    names: Names | None,
    split: str | None,
    cache: Location,
    flat: FlatOptions,
    has_transform: bool,
) -> Opened:
    """Open files of one kind as one run of examples, in the order of their names."""
    paths = list(data.contents)
    remote = not all(isinstance(path, Path) for path in paths)
    if data.kind != "flat":
        what = "a store" if data.kind == "store" else data.contents[paths[0]].description
        flat.refuse(f"{paths[0]} is {what}")

    def opened(items: Any, counts: Sequence[int], files: Callable[[], list[Location]]) -> Opened:
        order = FileOrder(list(map(str, paths)), counts, data.is_as_given)
        return Opened(items, lambda: f"{fingerprint(files())}{flat.label}", order)

    if data.kind == "TFDS":
        if len(paths) > 1:
            raise ValueError(
                f"{paths[0]} and {paths[1]} are separate TFDS data sets. Name one, or open each "
                "by itself and pass a list of the sources."
            )
        return open_tfds(paths[0], split, names, cache)
    if data.kind in ("TFRecord", "ArrayRecord"):
        for path, content in data.contents.items():
            if content.compression:
                raise tfrecord.no_random_access(path, content.compression)
        shards = (TFRecordFiles if data.kind == "TFRecord" else ArrayRecordFiles)(paths, cache)
        records = Records(shards)
        order = FileOrder(list(map(str, paths)), shards.counts, data.is_as_given)
        return Opened(records, lambda: records.fingerprint, order)
    if data.kind == "JSON":
        lines = JsonLines(data.contents, cache, needs_numbers=not (names or has_transform))
        return opened(lines, lines.counts, lambda: paths)

    parts: Sequence[Source]
    if data.kind == "store":
        parts = map_files(lambda path: selected(Store(path), names), paths, remote=remote)
        return opened(join(parts), list(map(len, parts)), lambda: _files_in(paths))
    if data.kind in ("Parquet", "Arrow"):
        with needs_extra("arrow"):
            from agnoload.formats.arrow.parquet import join_tables, open_tables
        parts = open_tables(paths, data.kind == "Parquet", names, cache)
        return opened(join_tables(parts), list(map(len, parts)), lambda: paths)
    if data.kind == "indexed":
        files_of_tokens = map_files(open_indexed, paths, remote=remote)
        files = [*paths, *(path.with_suffix(".bin") for path in paths)]
    else:
        files_of_tokens, files = open_flat(data.contents, flat, cache), paths
    source = selected(join(files_of_tokens), names)
    return opened(source, list(map(len, files_of_tokens)), lambda: files)


def _files_in(folders: Sequence[Location]) -> list[Location]:
    files: list[Location] = []
    for folder in folders:
        files += (path for path in folder.iterdir() if path.is_file())
    return sorted(files, key=str)

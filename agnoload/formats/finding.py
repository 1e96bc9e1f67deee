"""From the paths, globs and folders that a user named to sorted files of one kind."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agnoload.files.access import Access
from agnoload.files.locations import Location, PathLike, locate
from agnoload.formats.folders import data_in, is_data_set
from agnoload.formats.kinds import Found, Kind, examine, index_for, unreadable
from agnoload.formats.listing import expand, refuse_unpacked_copies
from agnoload.formats.sniffing import Content
from agnoload.formats.splits import refuse_split
from agnoload.sources.workers import map_files

_MAP_RESULT = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


@dataclass(frozen=True)
class DataFiles:
    """All that was named.

    Attributes:
        kind: The one kind of reader that takes it.
        contents: The files, sorted by name, and what each holds. For stores and TFDS, folders.
        is_as_given: False if sorting changed the order of a list of names.
    """

    kind: Kind
    contents: dict[Location, Content]
    is_as_given: bool


def find_data(
    named: Sequence[PathLike | Location], access: Access, split: str | None, wants_flat: bool
) -> DataFiles:
    """Find the files. `wants_flat` says that a dtype was given for files that have no header."""
    found: dict[Location, Found] = {}
    files: list[Location] = []
    given: dict[Location, None] = {}

    def data_within(path: Location) -> dict[Location, Found] | None:
        is_folder = path.is_dir() or (not path.exists() and is_data_set(path))
        return data_in(path, split, wants_flat) if is_folder else None

    for name in named:
        more: list[Location] = []
        matches = _matches(name, access)
        insides = map_files(data_within, matches, remote=not isinstance(matches[0], Path))
        for path, inside in zip(matches, insides, strict=True):
            if inside is not None:
                found.update(inside)
                more += inside
            else:
                refuse_split(split, f"the file {path}")
                files.append(index_for(path))
                more.append(files[-1])
        if twice := given.keys() & more:
            raise ValueError(
                f"{min(map(str, twice))} is named twice, which would repeat it. Name it once."
            )
        given.update(dict.fromkeys(sorted(more, key=str)))
    found.update(examine(list(dict.fromkeys(files)), wants_flat))
    found = {path: found[path] for path in sorted(found, key=str)}
    kind = _one_kind(found)
    if kind == "JSON":
        refuse_unpacked_copies(list(found))
    if len({bool(_MAP_RESULT.fullmatch(path.name)) for path in found}) > 1:
        made = next(path for path in found if _MAP_RESULT.fullmatch(path.name))
        raise ValueError(
            f"Going by its name, Hugging Face made {made} from the files beside it, so it would "
            "repeat their examples. Name the save_to_disk folder, or use a narrower glob."
        )
    contents = {path: each.content for path, each in found.items()}
    return DataFiles(kind, contents, is_as_given=list(given) == list(found))


def _matches(name: PathLike | Location, access: Access) -> list[Location]:
    text = str(name) if isinstance(name, Location) else os.fspath(name)
    if not text:
        raise ValueError("The path is empty. Name a file, a folder or a glob.")
    path = locate(name, access)
    if path.exists():
        return [path]
    if path.name and (index := path.with_name(f"{path.name}.idx")).exists():
        return [index]  # Megatron and fairseq name a pair of files by what their names share.
    if not isinstance(path, Path) and is_data_set(path):  # A web server lists no folders.
        return [path]
    matches = [match for match in expand(path) if not text.endswith("/") or match.is_dir()]
    if not matches:
        shown = text if isinstance(path, Path) else str(path)  # A URL may hold credentials.
        if shown.startswith(("http://", "https://")):
            raise FileNotFoundError(
                f"No file or folder matches {shown[:300]!r}. Check the URL. A web server lists no "
                "folders, so name each file, a store or a TFDS folder."
            )
        raise FileNotFoundError(
            f"No file or folder matches {shown[:300]!r}. Check the path. If this is an example and "
            "not a path, pass a list of dicts, such as [{'text': ...}]."
        )
    return matches


def _one_kind(found: dict[Location, Found]) -> Kind:
    first = next((path for path, each in found.items() if each.kind), None)
    kind = found[first].kind if first else None
    for path, each in found.items():
        # In these two formats, a file with no records has no bytes either.
        has_no_records = each.content.format == "empty" and kind in ("TFRecord", "JSON")
        if each.kind is None and not has_no_records:
            raise unreadable(path, each.content)
        if first and each.kind not in (kind, None):
            raise ValueError(
                f"{first} is {found[first].content.description}, but {path} is "
                f"{each.content.description}. Name the files of one format, or open each format "
                "by itself and pass a list of the sources."
            )
    if kind is None:
        raise ValueError("No path was given. Name at least one file or folder.")
    return kind

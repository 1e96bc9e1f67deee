"""Which of the files below a folder are its data."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath

from agnoload.files.locations import Location
from agnoload.formats.kinds import FLAT_SUFFIXES, Found, Kind, examine, index_for, unreadable
from agnoload.formats.listing import check_all_shards_are_there, files_below
from agnoload.formats.records.tfds import is_tfds_folder
from agnoload.formats.sniffing import Content
from agnoload.formats.splits import choose_split, files_of_split, refuse_split
from agnoload.formats.store.files import is_store
from agnoload.formats.store.manifest import FILE_NAME

_DATA_NAME = re.compile(
    r"\.(parquet|arrow|feather|idx|tfrecords?|array_?record)$|-\d+-of-\d+[^.]*$"
)
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
_FOLDER = Content("other", "a data set")


def is_data_set(folder: Location) -> bool:
    """Whether a store, TFDS or Hugging Face's `save_to_disk` made this folder."""
    return is_store(folder) or is_tfds_folder(folder) or _is_saved_dataset(folder)


def data_in(folder: Location, split: str | None, wants_flat: bool) -> dict[Location, Found]:
    """The data files below a folder. A store or a TFDS data set stands for its files."""
    if is_store(folder):
        refuse_split(split, f"the store {folder}")
        return {folder: Found("store", _FOLDER)}
    if is_tfds_folder(folder):
        return {folder: Found("TFDS", _FOLDER)}
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        return data_in(folder / choose_split(splits, split, str(folder)), None, wants_flat)
    if _is_saved_dataset(folder):
        refuse_split(split, str(folder))
        return dict.fromkeys(_saved_files(folder), Found("Arrow", Content("Arrow", "Arrow data")))

    inside = files_below(folder, is_data_set)
    if whole := [path for path in inside if path.is_dir()]:
        # TFDS keeps a data set in name/config/version, and users point at any of the three.
        if len(whole) == len(inside) == 1:
            return data_in(whole[0], split, wants_flat)
        raise ValueError(
            f"{folder} holds the data set {whole[-1]}, among other things. Name the one you want, "
            "or several with a glob."
        )
    found = examine([path for path in inside if path == index_for(path)], wants_flat)
    data = files_of_split(folder, _data_among(folder, found, wants_flat), split)
    if len({_family(path) for path in data if found[path].kind in ("indexed", "flat")}) > 1:
        raise ValueError(
            f"{folder} holds different token files, such as {data[0].name} and {data[-1].name}. "
            "Pair them as {'inputs': path, 'targets': path}, or join them with a list or a glob."
        )
    check_all_shards_are_there(data)
    return {path: found[path] for path in data}


def _data_among(
    folder: Location, found: Mapping[Location, Found], wants_flat: bool
) -> list[Location]:
    """Tell the data from the notes, vocabularies and statistics that are kept beside them.

    A damaged shard must not be passed over as one of those, so it is known by its name.
    """

    def with_relatives(paths: list[Location]) -> list[Location]:
        families = set(map(_family, paths))
        return [path for path in found if _family(path) in families]

    kinds: dict[Kind | None, list[Location]] = {}
    for path, each in found.items():
        kinds.setdefault(each.kind, []).append(path)
    # Formats that describe themselves come first, as flat and JSON files often only go with them.
    data = [path for path in found if found[path].kind not in (None, "flat", "JSON")]
    data += [path for path in found if _DATA_NAME.search(path.name)]
    if data:
        bins = [path for path in found if path.suffix == ".bin" and "indexed" in kinds]
        return sorted({*with_relatives(data), *bins}, key=str)
    if shards := [path for path in found if re.search(r"\.mds\b|^chunk-\d+-\d+\.", path.name)]:
        raise unreadable(shards[0], found[shards[0]].content)
    flat = [path for path in found if path.suffix in FLAT_SUFFIXES]
    records = [path for path in found if _JSON_NAME.search(path.name)]
    lines = [path for path in records if found[path].content.format == "jsonl"]
    # Statistics and settings are often kept in a .json beside JSON lines.
    rivals = flat or [path for path in records if found[path].content.format == "json"]
    if rivals and lines and not wants_flat:
        raise ValueError(
            f"{folder} holds both {rivals[0].name} and {lines[0].name}, and either may be the "
            "data. Name the files that are, with a glob."
        )
    if not any(FILE_NAME.fullmatch(path.name) for path in flat) and (flat or records):
        return with_relatives(flat or records)
    others = [path for path in kinds.get(None, []) if found[path].content.format == "other"]
    if others:
        raise unreadable(others[0], found[others[0]].content)
    raise ValueError(
        f"{folder} holds no store, TFDS or Hugging Face data set, and no TFRecord, ArrayRecord, "
        "Parquet, Arrow, JSON or token file. Text needs `agnoload prepare` first; if that was "
        "interrupted, run it again."
    )


def _family(path: Location) -> str:
    """A name without its numbers, which the shards of one data set share."""
    return re.sub(r"\d+", "#", path.name)


def _is_saved_dataset(folder: Location) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_files(folder: Location) -> list[Location]:
    paths = [folder / name for name in _listed(folder / "state.json", "_data_files", "filename")]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"The shard {path} is missing. Copy or save the data again.")
    return paths


def _listed(path: Location, key: str, inner: str | None = None) -> list[str]:
    """The names of files or folders that a JSON file of `save_to_disk` lists."""
    try:
        names = [entry[inner] if inner else entry for entry in json.loads(path.read_bytes())[key]]
        if names and all(name == PurePath(name).name and name not in ("", "..") for name in names):
            return names
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise ValueError(f"{path} lists no data, or is corrupt. Copy or save the data set again.")

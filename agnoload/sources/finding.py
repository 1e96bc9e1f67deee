"""From paths, globs and folders to a sorted list of files, and their format by their content."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from agnoload.files.open_files import PathLike
from agnoload.sources.records.tfds import is_tfds_folder
from agnoload.sources.sniffing import Content, sniff
from agnoload.sources.splits import choose_split, files_of_split, refuse_split
from agnoload.sources.store.reader import is_store

Format = Literal["store", "TFDS", "TFRecord", "ArrayRecord", "Parquet", "Arrow", "indexed"]

LFS_POINTER = b"version https://git-lfs"
NOT_PULLED = "a Git LFS pointer, and not the data. Fetch those with: git lfs pull"

_READ: tuple[Format, ...] = ("TFRecord", "ArrayRecord", "Parquet", "Arrow", "indexed")
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")
_MAP_RESULT = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_DATA_NAME = re.compile(
    r"\.(parquet|arrow|feather|idx|tfrecords?|array_?record)$|-\d+-of-\d+[^.]*$"
)


def find_data(named: Sequence[PathLike], split: str | None) -> tuple[Format, list[Path]]:
    """The one format of all that is named, and its files; for stores and TFDS, its folders."""
    found: dict[Path, Format | None] = {}
    for name in named:
        more = {}
        for path in _matches(name):
            if path.is_dir():
                more.update(_in_folder(path, split))
            else:
                refuse_split(split, f"the file {path}")
                path = _index_for(path)
                more[path] = _format_of(path)
        if twice := found.keys() & more.keys():
            raise ValueError(f"{min(twice)} is named twice, which would repeat it. Name it once.")
        found.update(more)

    paths = sorted(found, key=str)
    first = next((path for path in paths if found[path]), None)
    # A TFRecord file with no records has no bytes either.
    kind = found[first] if first else None
    for path in paths:
        if found[path] is None and (kind != "TFRecord" or path.stat().st_size):
            raise _unknown(path)
        if found[path] not in (kind, None):
            raise ValueError(
                f"{first} is {kind} data, but {path} is {found[path]} data. Name the files of one "
                "format, or open each format by itself and pass a list of the sources."
            )
    if kind is None:
        raise ValueError("No path was given. Name at least one file or folder.")
    if len({bool(_MAP_RESULT.fullmatch(path.name)) for path in paths}) > 1:
        made = next(path for path in paths if _MAP_RESULT.fullmatch(path.name))
        raise ValueError(
            f"Going by its name, Hugging Face made {made} from the files beside it, so it would "
            "repeat their examples. Name the save_to_disk folder, or use a narrower glob."
        )
    return kind, paths


def _matches(name: PathLike) -> list[Path]:
    text = os.fspath(name)
    if "://" in text[:12]:
        raise ValueError(f"{text} is not a local path. Mount it, or copy the files to this host.")
    if not text:
        raise ValueError("The path is empty. Name a file, a folder or a glob.")
    text = os.path.expanduser(text)
    if os.path.exists(text):  # Before globbing, since a real name may have brackets in it.
        matches = [text]
    elif os.path.exists(f"{text}.idx"):  # Megatron and fairseq name a pair by its prefix.
        matches = [f"{text}.idx"]
    elif not (matches := sorted(glob.glob(text, recursive=True))):
        raise FileNotFoundError(
            f"No file or folder matches {text[:300]!r}. Check the path. If this is an example and "
            "not a path, pass a list of dicts, such as [{'text': ...}]."
        )
    return [Path(os.path.abspath(match)) for match in matches]


def _index_for(path: Path) -> Path:
    index = path.with_suffix(".idx")
    return index if path.suffix == ".bin" and index.is_file() else path


def _content(path: Path) -> Content:
    if path.exists() and not path.is_file():
        raise ValueError(
            f"{path} is not a regular file, so it has no random access. Save it first."
        )
    with open(path, "rb") as file:
        return sniff(str(path), file)


def _format_of(path: Path) -> Format | None:
    found = _content(path).format
    return next((kind for kind in _READ if kind == found), None)


def _unknown(path: Path) -> ValueError:
    content = _content(path)
    if content.format == "empty":
        cause = "is empty. Copy it or write it again"
    elif path.name in ("dataset_info.json", "dataset_dict.json", "state.json"):
        cause = "describes the data set around it. Name that folder, and not the files in it"
    elif path.suffix == ".bin" and content.format != "other":
        cause = f"has no {path.with_suffix('.idx').name} beside it. Keep the two files together"
    elif content.format in ("other", "binary"):
        cause = f"is {content.description}"
    else:
        cause = f"is {content.description}, with no tokens yet. Tokenise it with `agnoload prepare`"
    return ValueError(f"{path} {cause}.")


def _in_folder(folder: Path, split: str | None) -> dict[Path, Format | None]:
    if is_store(folder):
        refuse_split(split, f"the store {folder}")
        return {folder: "store"}
    if is_tfds_folder(folder):
        return {folder: "TFDS"}
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        return _in_folder(folder / choose_split(splits, split, str(folder)), None)
    if _is_saved_dataset(folder):
        refuse_split(split, str(folder))
        return dict.fromkeys(_saved_files(folder), "Arrow")

    inside = sorted(_walk(folder))
    if whole := [path for path in inside if path.is_dir()]:
        # TFDS keeps a data set in name/config/version, and users point at any of the three.
        if len(whole) == len(inside) == 1:
            return _in_folder(whole[0], split)
        raise ValueError(
            f"{folder} holds the data set {whole[-1]}, among other things. Name the one you want, "
            "or several with a glob."
        )
    formats = {path: _format_of(path) for path in inside if path == _index_for(path)}
    # A README is passed over, but a damaged shard must not be: it is known by its name.
    families = {_family(path) for path, kind in formats.items() if kind}
    data = [
        path
        for path, kind in formats.items()
        if kind
        or _DATA_NAME.search(path.name)
        or _family(path) in families
        or (path.suffix == ".bin" and "indexed" in formats.values())
    ]
    if not data:
        raise ValueError(
            f"{folder} holds no store, TFDS or Hugging Face data set, and no TFRecord, "
            "ArrayRecord, Parquet, Arrow or .idx file. Text needs `agnoload prepare` first; if "
            "that was interrupted, run it again."
        )
    data = files_of_split(folder, data, split)
    if len({_family(path) for path in data if formats[path] == "indexed"}) > 1:
        raise ValueError(
            f"{folder} holds different token files, such as {data[0].name} and {data[-1].name}. "
            "Pair them as {'inputs': path, 'targets': path}, or join them with a list or a glob."
        )
    check_all_shards_are_there(data)
    return {path: formats[path] for path in data}


def _walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files below a folder. A folder that is a data set stands for its files."""
    parents = (*parents, folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith((".", "_")):  # Spark's _SUCCESS and _temporary, for one.
            continue
        if not path.is_dir() or is_store(path) or is_tfds_folder(path) or _is_saved_dataset(path):
            yield path
        elif path.resolve() not in parents:
            yield from _walk(path, parents)


def _family(path: Path) -> str:
    return re.sub(r"\d+", "#", path.name)


def check_all_shards_are_there(paths: Sequence[Path]) -> None:
    numbers = defaultdict(set)
    for path in paths:
        if shard := _SHARD.fullmatch(str(path)):
            # What follows the count may be a hash that differs from shard to shard.
            numbers[shard[1], int(shard[3])].add(int(shard[2]))
    for (prefix, count), present in numbers.items():
        if len(present) < count:
            raise ValueError(
                f"Only {len(present)} of the {count} shards of {prefix} are there. Copy the rest, "
                "or name those that you have with a glob."
            )


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_files(folder: Path) -> list[Path]:
    paths = [folder / name for name in _listed(folder / "state.json", "_data_files", "filename")]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"The shard {path} is missing. Copy or save the data again.")
    return paths


def _listed(path: Path, key: str, inner: str | None = None) -> list[str]:
    """The names of files or folders that a JSON file of `save_to_disk` lists."""
    try:
        names = [entry[inner] if inner else entry for entry in json.loads(path.read_bytes())[key]]
        if names and all(name == Path(name).name and name not in ("", "..") for name in names):
            return names
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise ValueError(f"{path} lists no data, or is corrupt. Copy or save the data set again.")

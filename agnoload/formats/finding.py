"""From the paths, globs and folders that a user named to data files, by one set of rules.

No file is left out that may be data, none is read twice, and none is taken for tokens that only
goes with them. Where the names and first bytes leave a doubt, the error says what to name.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Literal

from agnoload.core.source import spread
from agnoload.files.access import Access
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.remote.url import Url
from agnoload.formats import splits
from agnoload.formats.format import Content, Files, Reader
from agnoload.formats.listing import expand, files_below
from agnoload.formats.store.manifest import FILE_NAME
from agnoload.formats.table import COMPRESSED, FORMATS, sniff, unreadable
from agnoload.sources.workers import map_files

Wanted = Literal["tokens", "flat", "runs", "flat runs", "text"]
"""What the caller reads. "flat" is tokens, with a dtype for files that have no header. "runs" are
concatenated files, each of which the caller checks when it first reads it."""

SAMPLED_FILES = 4
"""So many stand for all concatenated files of one kind in cloud storage."""

# What comes with a data set and is never part of it.
_NOTES = re.compile(
    r"(?i:(readme|licen[sc]e)(\.(md|txt|rst|html))?|(md5|sha\d*|check)sums?(\.txt)?)"
    r"|(README|LICEN[SC]E|COPYING|NOTICE|CITATION|CHANGELOG)([-._].*)?"
    r"|_(SUCCESS|(common_)?metadata|(started|committed)_\d+)|Thumbs\.db|desktop\.ini"
    r"|(config|dataset_infos|tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json"
    r"|merges\.txt|.*\.(model|md5|sha\d+|crc|png|jpe?g|gif|svg)"
)
_DESCRIPTIONS = ("dataset_info.json", "dataset_dict.json", "state.json")
SCRIPTS = re.compile(r"Makefile|.*\.(sh|py|ipynb|log|ya?ml|toml|cfg|ini)")
"""What is seldom data, though a corpus of code or of logs is made of it."""
_DATA_NAME = re.compile(
    r"(\.(parquet|arrow|feather|idx|bin|npy|tfrecords?|array_?record|jsonl|ndjson|orc|avro|mds|h5"
    rf"|hdf5)|-\d+-of-\d+[^.]*){COMPRESSED}$",
    re.IGNORECASE,
)
# The words by which arrays that go with tokens are known, such as Megatron's shuffle index.
_INDEX_WORDS = frozenset({"lengths", "lens", "sizes", "offsets", "idx", "index", "indices"})
_SIDE_WORDS = _INDEX_WORDS | {"mask", "masks", "label", "labels", "weights", "position", "segment"}
# What follows the count may be a hash that differs from shard to shard.
_SHARD = re.compile(r"(.*)[-_.](\d+)-of-(\d+)(?:-[0-9a-f]{8,})?([^/]*)")
_FORMAT_ENDING = re.compile(rf"(\.(jsonl?|ndjson|csv|tsv|parquet|arrow|tfrecords?))?{COMPRESSED}$")
_STREAMED = ("json", "jsonl", "TFRecord")
_MAP_RESULT = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


class Found:
    """A file, or a folder that stands for its files, such as a store.

    Its path may also be one of Beam's, which has the few members that are used here.
    `format` is given where the folder around it says what it is.
    """

    def __init__(self, path: Location, wanted: Wanted = "tokens", format: str = "") -> None:
        self.path, self.wanted = path, wanted
        self.stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", path.name)
        self.words = set(re.findall("[a-z]+", self.stem.lower()))
        self.is_folder = bool(format and FORMATS[format].is_folder)
        self._content = Content(format, FORMATS[format].description) if format else None

    @property
    def content(self) -> Content:
        """What it holds. A file is opened when this is first asked."""
        if self._content is None:
            with self.path.open("rb") as file:
                self._content = sniff(str(self.path), file)
        return self._content

    @property
    def is_examined(self) -> bool:
        return self._content is not None

    def assume_like(self, other: "Found") -> None:
        self._content = self._content or other.content

    @property
    def reader(self) -> Reader | None:
        """The function with which `open_source` reads it, if there is one."""
        format = self.content.format
        if "flat" in self.wanted and format in ("binary", "text"):  # Ids may look like either.
            format = "npy"
        if format not in FORMATS or (self.content.compression and format not in _STREAMED):
            return None
        return FORMATS[format].open


def find(
    name: PathLike | Location,
    split: str | None,
    wanted: Wanted,
    locate: Callable[[PathLike | Location], Location],
) -> list[Found]:
    """The data that one path, folder or glob stands for, sorted by name."""
    text = str(name) if isinstance(name, Location) else os.fspath(name)
    if not text:
        raise ValueError("The path is empty. Name a file, a folder or a glob.")
    path = locate(name)

    def data_in(match: Location) -> list[Found]:
        if match.is_dir() or (not match.exists() and _is_data_set(match)):
            return _in_folder(match, split, wanted)
        splits.refuse_split(split, f"the file {match}")
        if match.name in _DESCRIPTIONS:
            raise ValueError(
                f"{match} describes the data set around it. Name that folder, and not the files "
                "in it."
            )
        return _files([match], wanted)

    matches = _matches(path, only_folders=text.endswith("/"))
    folders = [match for match in matches if match.is_dir()]  # Only these take further requests.
    insides = map_files(data_in, folders, remote=isinstance(path, Url))
    insides += map(data_in, sorted(set(matches).difference(folders), key=str))
    found = {each.path: each for some in insides for each in some}
    if not found:
        shown = (text if isinstance(path, Path) else str(path))[:300]  # A URL may hold a password.
        advice = " If it is an example, pass a list of dicts, such as [{'text': ...}]."
        if shown.startswith(("http://", "https://")):
            advice = " A web server lists no folders, so name each file, a store or a TFDS folder."
        elif "$" in shown:
            advice = " Variables are not expanded: fill them in first, as OmegaConf does."
        elif wanted == "text" or ("/" in shown and " " not in shown):
            advice = ""
        raise FileNotFoundError(f"No file or folder matches {shown!r}. Check the path.{advice}")
    refuse_twice(list(found))
    _refuse_copies(list(found))
    return [found[path] for path in sorted(found, key=str)]


def find_source(
    named: Sequence[PathLike | Location], split: str | None, wanted: Wanted, access: Access
) -> tuple[Reader, Files, bool]:
    """The one reader of all that is named, its files sorted by name, and if they were given so."""
    found = map_files(
        lambda name: find(name, split, wanted, lambda each: locate(each, access)),
        named,
        remote=any(isinstance(name, Url) or "://" in str(name) for name in named),
    )
    given = [each for some in found for each in some]
    files = sorted(given, key=lambda each: str(each.path))
    if named[1:]:
        refuse_twice([each.path for each in files])
        _refuse_copies([each.path for each in files])
    return _one_reader(files), {each.path: each.content for each in files}, given == files


def examine(files: Sequence[Found]) -> None:
    """Read the first bytes of each, many at a time if they are remote."""
    remote = any(isinstance(each.path, Url) for each in files)
    kinds: dict[tuple[object, ...], list[Found]] = {}
    for each in files if remote and "runs" in files[0].wanted else ():
        if not each.is_folder and each.path.stat().st_size:
            kinds.setdefault((each.path.suffix, *sorted(each.words & _SIDE_WORDS)), []).append(each)
    for alike in kinds.values():
        samples = [alike[k] for k in spread(len(alike), SAMPLED_FILES).tolist()]
        found = map_files(
            lambda f: (f.reader, f.content.looks_like == "mask"), samples, remote=True
        )
        for each in alike if len(set(found)) == 1 and _holds_ids(samples[0]) else ():
            each.assume_like(samples[0])
    unread = [each for each in files if not each.is_examined]
    map_files(lambda each: each.content, unread, remote=remote)


def _matches(path: Location, *, only_folders: bool) -> list[Location]:
    """The files and folders that a path or a glob names, of which none lies within another."""
    if isinstance(path, Url) and "*" in path.name and "*" not in str(path.parent):
        with suppress(OSError):  # Its folder's listing then answers all that follows.
            path.parent.iterdir()
    if path.exists():
        return [path]
    if path.name and (index := path.parent / f"{path.name}.idx").exists():
        return [index]  # Megatron and fairseq name a pair of files by what their names share.
    if isinstance(path, Url) and "*" not in str(path) and _is_data_set(path):
        return [path]  # A web server lists no folders.
    matches = [match for match in expand(path) if not only_folders or match.is_dir()]
    if "**" in str(path):
        whole = {m for m in matches if m.is_dir() and (only_folders or _is_data_set(m))}
        within = tuple(f"{folder}/" for folder in whole)
        opened = {match.parent for match in matches} - whole
        matches = [m for m in matches if m not in opened and not str(m).startswith(within)]
    return [match for match in matches if not _is_note(match)] or matches


def _is_note(path: Location) -> bool:
    name = path.name
    return bool(_NOTES.fullmatch(name)) and not _DATA_NAME.search(name) and not path.is_dir()


def _files(paths: Iterable[Location], wanted: Wanted) -> list[Found]:
    """Each file once. A .bin goes by the name of its .idx, if it has one."""
    found = {}
    for path in paths:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            raise ValueError(
                f"{path} is not a regular file, but a pipe or a device, which cannot be read "
                "twice. Save it to a file first."
            )
        index = path.parent / f"{path.name[:-4]}.idx" if path.name.endswith(".bin") else None
        chosen = index if index is not None and index.is_file() else path
        found[chosen] = Found(chosen, wanted)
    return list(found.values())


# Folders


def _format_of(folder: Location) -> str | None:
    return next((name for name, f in FORMATS.items() if f.is_folder and f.is_folder(folder)), None)


def _is_saved_split(folder: Location) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _is_data_set(folder: Location) -> bool:
    """Whether a folder says itself which files are its data."""
    return bool(
        _format_of(folder)
        or _is_saved_split(folder)
        or (folder / "dataset_dict.json").is_file()
        or splits.front_matter(folder)
    )


def _in_folder(folder: Location, split: str | None, wanted: Wanted) -> list[Found]:
    if format := _format_of(folder):
        if format != "TFDS":  # Its reader chooses the split, which may be a slice.
            splits.refuse_split(split, str(folder))
        return [Found(folder, wanted, format)]
    if (folder / "dataset_dict.json").is_file():
        names = _listed(folder / "dataset_dict.json", "splits")
        return _in_folder(folder / splits.choose_split(names, split, str(folder)), None, wanted)
    if _is_saved_split(folder):
        splits.refuse_split(split, str(folder))
        paths = [folder / n for n in _listed(folder / "state.json", "_data_files", "filename")]
        if lost := [path for path in paths if not path.is_file()]:
            raise FileNotFoundError(f"The shard {lost[0]} is missing. Copy or save the data again.")
        return [Found(path, wanted, "Arrow") for path in paths]
    if configs := splits.read_configs(folder):
        config, split = splits.choose_config(configs, split, str(folder))
        if not config.splits:
            return _below(config.folder, split, wanted, unnamed="train")
        split = splits.choose_split(list(config.splits), split, str(folder))
        listed = splits.files_listed(config, split)
        for pattern, paths in listed.items():
            if not re.search(r"[\d?[]", pattern.name):  # Else it may choose some shards.
                _refuse_missing_shards(paths)
        return _data_among(folder, [path for some in listed.values() for path in some], wanted)
    return _below(folder, split, wanted)


def _listed(path: Location, key: str, inner: str | None = None) -> list[str]:
    """The names of files or folders that a JSON file of `save_to_disk` lists."""
    with path.open("rb") as file:
        text = file.read()
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        names = [entry[inner] if inner else entry for entry in json.loads(text)[key]]
        if names and all(name == PurePath(name).name and name not in ("", "..") for name in names):
            return names
    raise ValueError(f"{path} lists no data, or is corrupt. Copy or save the data set again.")


def _below(
    folder: Location, split: str | None, wanted: Wanted, unnamed: str | None = None
) -> list[Found]:
    """The data at any depth below a folder. `unnamed` is the split of files that name none."""
    paths = [path for path in files_below(folder, _is_data_set) if not _is_note(path)]
    if whole := [path for path in paths if path.is_dir()]:
        # TFDS keeps a data set in name/config/version, and users point at any of the three.
        if len(paths) == 1:
            return _in_folder(whole[0], split, wanted)
        raise ValueError(
            f"{folder} holds the data set {whole[-1]}, among other things. Name the one you want, "
            "or several with a glob, or the other files with one such as 'data/**/*.jsonl'."
        )
    data = {str(f.path).removeprefix(f"{folder}/"): f for f in _data_among(folder, paths, wanted)}
    if not data or (split == unnamed and not any(map(splits.splits_in, data))):
        split = None
    files = [data[name] for name in splits.names_of_split(folder, list(data), split)]
    if wanted != "text":
        _refuse_rivals(folder, files)
    _refuse_copies([each.path for each in files])
    _refuse_missing_shards([each.path for each in files])
    return files


def _data_among(folder: Location, paths: Sequence[Location], wanted: Wanted) -> list[Found]:
    """Tell a folder's data from the scripts, vocabularies and statistics kept with them."""
    files = _files((p for p in paths if not _is_note(p) and p.name not in _DESCRIPTIONS), wanted)
    if wanted == "text":  # Among plain text a script may be data, so it stays, to be asked about.
        others = [each for each in files if not SCRIPTS.fullmatch(each.path.name)]
        first = next((each for each in others if each.content.format != "empty"), None)
        return others if first and first.content.format != "text" else files
    examine(files)
    if any(FILE_NAME.fullmatch(each.path.name) for each in files):
        files = []  # The arrays of a store that has no manifest yet.
    data = list(filter(_may_be_data, files))
    if main := [f for f in data if not _is_json(f) and not f.words & _INDEX_WORDS]:
        data = [each for each in data if not _goes_with(each, main[0], wanted)]
    if data and not any(map(_holds_ids, data)):
        data += [each for each in files if each.content.format in ("csv", "tsv")]
    families, stems = {_family(f.path.name) for f in data}, {f.stem for f in data}
    shards, chosen = set(map(_family, stems)), set(data)
    data = [
        each
        for each in files
        if each in chosen
        or _family(each.path.name) in families
        # part-2.zip is a shard beside part-1.npy, whereas part-1.csv only describes that one.
        or (each.stem not in stems and _family(each.stem) in shards)
    ]
    if data:
        return data
    for each in files:
        if each.content.format == "other":
            raise unreadable(each.path, each.content)
    raise ValueError(
        f"{folder} holds no store, TFDS or Hugging Face data set, and no TFRecord, ArrayRecord, "
        "Parquet, Arrow, JSON or token file. Text needs `agnoload prepare` first; if that was "
        "interrupted, run it again."
    )


def _may_be_data(file: Found) -> bool:
    if _DATA_NAME.search(file.path.name):  # A damaged shard must not be passed over as a note.
        return True
    is_read = file.reader is not None and file.content.format != "text"
    return is_read or file.content.looks_like == "lists"


def _goes_with(file: Found, data: Found, wanted: Wanted) -> bool:
    """Whether a file that could be read holds only the settings, an index or the text of `data`."""
    if _is_json(file):
        # An array with a header may hold features, for which JSON lines are the manifest.
        is_raw = _holds_ids(data) and ("flat" in wanted or data.content.format != "npy")
        return file.content.looks_like == "object" or (is_raw and not file.content.looks_like)
    is_index = file.content.format == "npy" and bool(file.words & _INDEX_WORDS)
    return is_index and not _is_flat(data)


def _is_json(file: Found) -> bool:
    return file.content.format in ("json", "jsonl")


def _is_flat(file: Found) -> bool:
    return file.reader == FORMATS["npy"].open


def _holds_ids(file: Found) -> bool:
    """Whether it holds nothing but ids, so that text beside it is not more of the same."""
    return file.content.format == "indexed" or _is_flat(file)


def _family(name: str) -> str:
    """A name without its numbers, which the shards of one data set share."""
    return re.sub(r"\d+", "#", name)


# What is refused


def _one_reader(files: Sequence[Found]) -> Reader:
    examine(files)
    first = next((each for each in files if each.reader), files[0])
    if first.reader is None:
        raise unreadable(first.path, first.content)
    for each in files:
        is_empty = each.content.format == "empty"
        # In the streamed formats, a file with no records has no bytes either.
        if each.reader == first.reader or (is_empty and first.content.format in _STREAMED):
            continue
        if each.reader is None:
            advice = "" if is_empty else " If it is not data, name the other files with a glob."
            raise ValueError(f"{unreadable(each.path, each.content)}{advice}")
        raise ValueError(
            f"{first.path} is {_what(first)}, but {each.path} is {_what(each)}. Name the files of "
            "one format with a glob, or open each format by itself and pass a list of the sources."
        )
    _refuse_side_arrays(list(filter(_is_flat, files)))
    return first.reader


def _what(file: Found) -> str:
    return "a flat file" if file.content.format == "binary" else file.content.description


def _refuse_rivals(folder: Location, files: Sequence[Found]) -> None:
    """Refuse a folder's files of one format if they need not all be the same data."""
    _one_reader(files)
    families = {_family(each.path.name): each for each in files}
    # Statistics and settings are often kept in a .json beside JSON lines.
    kinds = {
        (each.content.format, each.content.looks_like == "object"): each.path.name
        for each in families.values()
        if _is_json(each)
    }
    if len(kinds) > 1:
        one, other = (kinds[kind] for kind in sorted(kinds)[:2])
        raise ValueError(
            f"{folder} holds both {one} and {other}, and either may be the data. Name the files "
            "that are, with a glob."
        )
    if len(families) > 1 and _holds_ids(files[0]):
        one, other, *_ = (each.path.name for each in families.values())
        raise ValueError(
            f"{folder} holds different token files, such as {one} and {other}. Pair them as "
            "{'inputs': path, 'targets': path}, or join them with a list or a glob."
        )


def _refuse_side_arrays(files: Sequence[Found]) -> None:
    """Refuse flat files of which some are masks, labels or offsets. Any bytes can pass for ids."""
    kinds: dict[frozenset[str], Found] = {}
    for each in {_family(str(each.path)): each for each in reversed(files)}.values():
        words = (each.words | {each.path.parent.name}) & _SIDE_WORDS
        kinds[frozenset(words or ["mask"] * (each.content.looks_like == "mask"))] = each
    if len(kinds) > 1:
        tokens, *_, side = (kinds[words] for words in sorted(kinds, key=len))
        raise ValueError(
            f"{side.path} seems to hold a mask, labels or an index for {tokens.path.name}, and not "
            "more token ids. Name the token files alone, with a narrower glob. To train with a "
            "mask, write it and the ids into a store with write_store."
        )


def refuse_twice(paths: Sequence[Location]) -> None:
    """Refuse a file that is there twice, by its name or through a link."""
    seen: dict[Location, Location] = {}
    for path in paths:
        if (real := path.resolve()) not in seen:
            seen[real] = path
        elif seen[real] == path:
            raise ValueError(f"{path} is named twice, which would repeat it. Name it once.")
        elif path.is_dir() or path.stat().st_size:  # Hugging Face links all empty files to one.
            raise ValueError(
                f"{seen[real]} and {path} are the same file, through a link, which would repeat "
                "its examples. Name one of them."
            )


def _refuse_copies(paths: Sequence[Location]) -> None:
    """Refuse files whose names say that they hold the same examples."""
    made = [path for path in paths if _MAP_RESULT.fullmatch(path.name)]
    if 0 < len(made) < len(paths):
        raise ValueError(
            f"Going by its name, Hugging Face made {made[0]} from the files beside it, so it would "
            "repeat their examples. Name the save_to_disk folder, or use a narrower glob."
        )
    # By the name of the whole: into how many shards it is cut, and the file of each.
    wholes: dict[str, tuple[int, dict[int, str]]] = {}
    for location in paths:
        path = str(location)
        shard = _SHARD.fullmatch(path)
        whole = _FORMAT_ENDING.sub("", shard[1] + shard[4] if shard else path, count=1)
        whole += location.variant if isinstance(location, Url) else ""
        number, count = (int(shard[2]), int(shard[3])) if shard else (0, 0)
        first_count, seen = wholes.setdefault(whole, (count, {}))
        if count != first_count or number in seen:
            other = seen.get(number) or next(iter(seen.values()))
            how = "cut into other shards" if count != first_count else "saved again or unpacked"
            raise ValueError(
                f"{other} seems to be {path} {how}, which would repeat its examples. Delete the "
                "old files, or name one set with a glob."
            )
        seen[number] = path


def _refuse_missing_shards(paths: Sequence[Location]) -> None:
    """Refuse files named as "-00001-of-00008" if any of the eight is missing."""
    numbers: dict[tuple[str, int], set[int]] = {}
    for path in paths:
        if shard := _SHARD.fullmatch(str(path)):
            numbers.setdefault((shard[1], int(shard[3])), set()).add(int(shard[2]))
    for (prefix, count), present in numbers.items():
        if len(present) < count:
            raise ValueError(
                f"Only {len(present)} of the {count} shards of {prefix} are there. Copy the rest, "
                "or name those that you have with a glob."
            )

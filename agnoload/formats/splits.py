"""Choosing a split: by the names of files, or by a Hugging Face repository's README.

Training and test data are never joined unless the user names both.
"""

import glob
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from agnoload.files.locations import Location
from agnoload.formats.listing import expand

_SYNONYMS = (
    ("train", "training"),
    ("validation", "valid", "dev", "val"),
    ("test", "testing", "eval", "evaluation"),
)
USUAL = frozenset(word for words in _SYNONYMS for word in words)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?\n)---", re.DOTALL)
_MAX_README_BYTES = 2**24


def only_split(available: Sequence[str], where: str) -> str:
    if len(available) != 1:
        raise ValueError(f"{where} has the splits {sorted(available)}. Choose one with split=.")
    return available[0]


def choose_split(available: Sequence[str], split: str | None, where: str) -> str:
    if split is None:
        return only_split(available, where)
    if split not in available:
        raise ValueError(f"{where} has no split {split!r}. Choose one of {sorted(available)}.")
    return split


def refuse_split(split: str | None, where: str) -> None:
    if split is not None:
        raise ValueError(
            f"split={split!r} was given, but {where} has no splits. Leave it out, or give only a "
            "slice, such as '[:99%]'."
        )


def splits_in(name: str) -> frozenset[str]:
    """The usual names of splits that are words of this name."""
    return USUAL.intersection(re.findall("[a-z]+", name.lower()))


def names_of_split(folder: object, names: Sequence[str], split: str | None) -> list[str]:
    """Those of a folder's files whose name or subfolder has the split as a word.

    As for Hugging Face, "validation" also stands for "dev" if no file has the word itself.

    >>> names_of_split("d", ["wmt-train-0", "wmt-dev-0"], "validation")
    ['wmt-dev-0']
    """
    usual = {name: splits_in(name) for name in names}
    found = sorted(frozenset().union(*usual.values()))
    if split is None:
        if len(set(usual.values())) > 1:
            others = [f", and {name} names none" for name in names if not usual[name]]
            raise ValueError(
                f"Going by their names, the files in {folder} are not all of one split: there are "
                f"{found}{''.join(others[:1])}. Choose one with split=, or name the files with a "
                "glob."
            )
        return list(names)
    synonyms = next((words for words in _SYNONYMS if words[0] == split), ())
    for words in (re.escape(split), "|".join(synonyms) or re.escape(split)):
        word = re.compile(f"(?<![A-Za-z])({words})(?![A-Za-z])")
        if chosen := [name for name in names if word.search(name)]:
            return chosen
    raise ValueError(
        f"No file in {folder} has {split!r} in its name (splits found: {found}). "
        "Choose another split, or name the files with a glob."
    )


class Config(NamedTuple):
    """One config of a Hugging Face repository.

    Attributes:
        folder: Its `data_dir`.
        splits: The paths and globs of each split, within that. If there are none, the names of
            the files tell the splits.
        is_default: Whether it is read when no config is named.
    """

    folder: Location
    splits: dict[str, list[PurePosixPath]]
    is_default: bool


def front_matter(folder: Location) -> str | None:
    """The YAML at the top of a folder's README.md, if that lists configs."""
    if not (folder / "README.md").is_file():
        return None
    with (folder / "README.md").open("rb") as file:
        found = _FRONT_MATTER.match(file.read(_MAX_README_BYTES).decode("utf-8-sig", "replace"))
    # Early READMEs have a `configs` that is only a list of names.
    is_card = found and re.search(r"(?ms)^\W?configs\W?\s*:.*config_name", found[1])
    return found[1] if found and is_card else None


def read_configs(folder: Location) -> dict[str, Config]:
    """The configs that a folder's README lists, by name, as `datasets.load_dataset` reads them."""
    if (text := front_matter(folder)) is None:
        return {}
    import yaml

    try:  # This loader makes only strings, so that Norwegian's config "no" stays a name.
        entries = yaml.load(text, yaml.BaseLoader)["configs"]
        if all(isinstance(entry, str) for entry in entries):
            return {}
        return {entry["config_name"]: _config(folder, entry) for entry in entries}
    except (yaml.YAMLError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(
            f"The configs in {folder / 'README.md'} cannot be read ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:200]}). Fix them, or name the files with a glob."
        ) from None


def _config(folder: Location, entry: Mapping[str, Any]) -> Config:
    files = entry["data_files"] if "data_files" in entry else {}  # noqa: SIM401
    if isinstance(files, list) and any(isinstance(item, dict) for item in files):
        if len({item["split"] for item in files}) < len(files):
            raise ValueError("a split is listed twice")
        files = {item["split"]: item["path"] for item in files}
    elif not isinstance(files, dict):
        files = {"train": files}
    splits = {
        split: list(map(_inner_path, paths if isinstance(paths, list) else [paths]))
        for split, paths in files.items()
    }
    for name in _inner_path(entry.get("data_dir", "")).parts:
        folder /= name
    is_marked = str(entry.get("default")).lower() in ("true", "yes", "on")
    return Config(folder, splits, is_marked or entry["config_name"] == "default")


def _inner_path(text: str) -> PurePosixPath:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or "://" in text:
        raise ValueError(f"{text!r} is outside the repository")
    return path


def choose_config(
    configs: Mapping[str, Config], split: str | None, where: str
) -> tuple[Config, str | None]:
    """The config and the split that "CONFIG/SPLIT", "CONFIG" or the default's "SPLIT" names."""
    defaults = [config for config in configs.values() if config.is_default or len(configs) == 1]
    name, has_slash, rest = (split or "").partition("/")
    is_split = len(defaults) == 1 and split in (defaults[0].splits or USUAL)
    if name in configs and not is_split:
        return configs[name], rest or None
    if len(defaults) == 1 and not has_slash:
        return defaults[0], split
    first = next(iter(configs))
    example = f"{first}/{next(iter(configs[first].splits), 'train')}"
    problem = f"none is called {name!r}" if has_slash else "no single default"
    raise ValueError(
        f"The README of {where} lists the configs {list(configs)[:50]}, and {problem}. Choose one "
        f"with split={example!r}, which names a config and its split."
    )


def files_listed(config: Config, split: str) -> dict[PurePosixPath, list[Location]]:
    """The files behind each path or glob of a split. As for Hugging Face, a glob may match none."""
    found = {
        pattern: [match for match in expand(config.folder / str(pattern)) if not match.is_dir()]
        for pattern in config.splits[split]
    }
    for pattern, files in found.items():
        if not files and not (glob.has_magic(str(pattern)) and any(found.values())):
            raise FileNotFoundError(
                f"The README lists {config.folder}/{pattern} for the split {split!r}, and no file "
                "matches that. Download it, choose another config with split='CONFIG/SPLIT', or "
                "name the files that you have."
            )
    return found

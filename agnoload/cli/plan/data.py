"""From the paths on the command line to named sources and their lengths."""

import glob
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from agnoload.cli.parser import flag, in_flags
from agnoload.cli.plan import fields
from agnoload.cli.plan.flags import SOURCE
from agnoload.core.checks import per_feature
from agnoload.core.source import Source
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.formats.finding import Found, Wanted, examine, find
from agnoload.formats.opening import open_source
from agnoload.formats.splits import refuse_split
from agnoload.formats.table import unreadable
from agnoload.planning.inputs.lengths import Columns, check_lengths

logger = logging.getLogger("agnoload")

_BY_SOURCE = ("dtype", "split_at", "bos", "eos")
_OPENING = ("split", *_BY_SOURCE, "cache_dir", "cache_limit", "storage_options")
_SIDES = re.compile(r"(inputs?|targets?|src|tgt|trg|source|labels|prompt|answer)")
_COLUMN_NAMES = {1: ["tokens"], 2: ["inputs", "targets"]}


@dataclass(frozen=True)
class Data:
    """One source of the plan.

    Attributes:
        lengths: what is planned.
        source: the opened data, or None if the path holds only lengths.
        description: what the path was taken for, as a sentence.
        paths: where it is. Paired data have one for each side.
        split: the split that was asked for, if any.
        wanted: what the paths were searched for.
    """

    lengths: Columns
    source: Source | None
    description: str
    paths: list[Location]
    split: str | None
    wanted: Wanted

    @property
    def is_remote(self) -> bool:
        """Whether there are data to read from a bucket, and not only their lengths."""
        return self.source is not None and not all(isinstance(p, Path) for p in self.paths)

    def files(self) -> list[Found]:
        """The files, or the folders of data sets, that the source reads."""
        files = [each for p in self.paths for each in find(p, self.split, self.wanted, locate)]
        examine(files)
        return files


def load(paths: Sequence[str], options: Mapping[str, Any]) -> dict[str, Data]:
    """The data behind each `[NAME=]PATH`, by name. `options` are the flags that were given."""
    named = [split_name(text) for text in paths]
    wanted = _paired(named) if "pair" in options else _by_name(named)
    if "length_scale" in options and "length_field" not in options:
        raise ValueError("--length-scale multiplies a field's values. Pass --length-field too.")
    if "tokens" in options and not any(_is_npy(path) for _, path in named):
        raise ValueError("--tokens says what a .npy file holds, but no path is one. Leave it out.")
    for name in ("dtype", "split_at"):
        if isinstance(by_source := options.get(name), dict) and by_source.keys() - wanted.keys():
            raise ValueError(
                f"{flag(name)} names {list(by_source)}, but the sources are {list(wanted)}. "
                "Name a source by writing it as NAME=PATH."
            )
    if "pair" not in options and len(wanted) > 1 and all(map(_SIDES.fullmatch, wanted)):
        logger.warning(
            "%s are planned as a mixture of separate examples. If they are the sides of the same "
            "examples, pass --pair.",
            " and ".join(wanted),
        )
    return {name: _load(path, own_options(options, name, wanted)) for name, path in wanted.items()}


def split_name(text: str) -> tuple[str, str]:
    """The name and the path in `[NAME=]PATH`. The name may be empty."""
    name, _, path = text.partition("=")
    # Partitioned data sets have folders such as lang=en.
    if not path or os.sep in name or os.path.exists(text.split(os.sep)[0]):
        return "", text
    return name, os.path.expanduser(path)


def _shown(path: str) -> str:
    """A path as it was typed, but a URL without any password or signature."""
    return str(locate(path)) if "://" in path else path


def _by_name(named: list[tuple[str, str]]) -> dict[str, Any]:
    """Each path by its name. That is its stem unless it has one, or two stems are the same."""
    stems = [name or Path(_shown(path)).stem for name, path in named]
    names = [
        name or (stem if stem and stems.count(stem) == 1 else _shown(path))
        for (name, path), stem in zip(named, stems, strict=True)
    ]
    if len(set(names)) < len(names):
        raise ValueError(f"The sources {names} do not differ in name. Write each as NAME=PATH.")
    return {name: path for name, (_, path) in zip(names, named, strict=True)}


def _paired(named: list[tuple[str, str]]) -> dict[str, Any]:
    """By source, the path of each side."""
    sources: dict[str, dict[str, str]] = {}
    for name, path in named:
        source, _, feature = name.rpartition(":")
        sides = sources.setdefault(source or "pairs", {})
        if not feature or feature in sides:
            raise ValueError(
                f"With --pair each path is a side, and {_shown(path)} has no feature of its own. "
                "Write inputs=PATH targets=PATH, or to mix several pairs SOURCE:inputs=PATH."
            )
        sides[feature] = path
    if alone := [sides for sides in sources.values() if len(sides) == 1]:
        raise ValueError(f"--pair finds no other side for {list(alone[0])}. Pass one for each.")
    return sources


def own_options(options: Mapping[str, Any], name: str, sources: Collection[str]) -> dict[str, Any]:
    """The options of one source. A value by name is for sources, unless it names features."""
    own = dict(options)
    for key in _BY_SOURCE:
        if isinstance(by_name := own.get(key), dict) and by_name.keys() <= {*sources}:
            own[key] = by_name.get(name)
    return {key: value for key, value in own.items() if value is not None}


def _load(path: str | dict[str, str], options: Mapping[str, Any]) -> Data:
    paths = list(path.values()) if isinstance(path, dict) else [path]
    shown = " with ".join(map(_shown, paths))
    holds_ids = not options.keys().isdisjoint(["tokens", "dtype", "split_at"])
    source, access = None, Access(storage_options=options.get("storage_options"))
    if holds_ids or not any(map(_is_npy, paths)):
        try:
            source, lengths, taken = _from_source(path, shown, options)
        except ValueError as error:
            raise ValueError(_in_flags(str(error))) from None
    else:
        lengths = _read_lengths(path, options, access)
        taken = "whose numbers are taken as their lengths. If they are token ids, pass --tokens"
    try:
        columns = check_lengths(lengths)
    except ValueError as error:
        raise ValueError(f"In {shown}: {error}") from None
    count = len(next(iter(columns.values())))
    return Data(
        lengths=columns,
        source=source,
        description=f"{shown}: {count:,} example{'s' * (count != 1)}, {taken}.",
        paths=[locate(each, access) for each in paths],
        split=options.get("split"),
        wanted="flat" if "dtype" in options else "tokens",
    )


def _in_flags(message: str) -> str:
    """A message of `open_source`, with its advice in terms of this command."""
    if "transform=" in message and "agnoload prepare" in message:
        message += " If a number in each example gives its length, pass --length-field FIELD."
    if "transform=" in message:
        message += " (transform= is for Python: save that plan, and pass it as --load.)"
    return in_flags(message, (*SOURCE, "cache_limit", "cache_dir"))


def _from_source(
    path: str | dict[str, str], shown: str, options: Mapping[str, Any]
) -> tuple[Source, dict[str, Any], str]:
    """The source, its lengths, and the end of a sentence that says where those came from."""
    opening = {name: options[name] for name in _OPENING if name in options}
    numbers, lengths, parts = options.get("length_field", {}), {}, []
    if "features" in options or not numbers:
        source = _open(path, shown, features=options.get("features"), **opening)
        lengths = fields.sequence_lengths(source, shown)
        if "features" not in options:
            fields.check_choice(source, shown)
        parts.append(f"the lengths of {', '.join(lengths)}")
        opening = {name: value for name, value in opening.items() if name not in ("bos", "eos")}
    elif wrong := [name for name in ("bos", "eos") if name in options]:
        raise ValueError(f"{flag(wrong[0])} needs a sequence. Name one with --features.")
    if numbers:
        if twice := lengths.keys() & numbers:
            raise ValueError(f"--features and --length-field both give {sorted(twice)}. Pass one.")
        of_numbers = _open(path, shown, features=numbers, **opening)
        source = source if lengths else of_numbers
        lengths |= fields.as_lengths(of_numbers, numbers, options.get("length_scale"), shown)
        parts.append(f"the number in {', '.join(numbers.values())}")
    return source, lengths, f"planned by {' and '.join(parts)}"


def _open(path: str | dict[str, str], shown: str, **options: Any) -> Source:
    if not len(source := open_source(path, **options)):
        raise ValueError(f"{shown} holds no examples. A plan needs at least one.")
    return source


# A .npy file that holds the lengths of examples, and not the examples


def _is_npy(path: str) -> bool:
    return _shown(path).lower().endswith(".npy")


def _read_lengths(
    path: str | dict[str, str], options: Mapping[str, Any], access: Access
) -> dict[str, Any]:
    """The columns of one file, or of one file for each side. `options` are the given flags."""
    names = options.get("features", {})
    if "length_field" in options or list(names) != list(names.values()):
        raise ValueError(
            "A .npy file of lengths has no fields. Name its columns, as --features A,B."
        )
    if isinstance(path, str):
        refuse_split(options.get("split"), str(locate(path)))
        columns = _columns(path, list(names), access)
    elif names or "split" in options or not all(map(_is_npy, path.values())):
        raise ValueError(
            "Sides that are .npy files of lengths pair only with each other, and take neither "
            "--features nor --split. If they hold token ids, pass --tokens."
        )
    else:
        columns = {name: _columns(side, [name], access)[name] for name, side in path.items()}
    for separator in ("bos", "eos"):
        if (ids := options.get(separator)) is not None:
            added = dict.fromkeys(ids, 1) if isinstance(ids, dict) else 1
            more = per_feature(separator, added, list(columns), default=[0] * len(columns))
            pairs = zip(columns.items(), more, strict=True)
            columns = {name: column + np.int64(n) for (name, column), n in pairs}
    return columns


def _columns(text: str, features: list[str], access: Access) -> dict[str, Any]:
    path = locate(text, access)
    array: Any
    if glob.has_magic(str(path)) and not path.exists():
        raise ValueError(
            f"{path} is a glob of .npy files. If they hold token ids, pass --tokens. If they hold "
            "lengths, join them into one file, or name each as a source of its own."
        )
    if (content := Found(path).content).format == "other" or content.compression:
        raise unreadable(path, content)
    try:
        if isinstance(path, Path):
            array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
        else:
            with path.open("rb") as file:
                array = np.lib.format.read_array(file)  # type: ignore[no-untyped-call, unused-ignore]
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({error}). Write lengths with numpy.save. "
            "If it holds token ids and has no header, pass --dtype, such as --dtype uint16."
        ) from None
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{path} has shape {array.shape}, but lengths are [examples] or [examples, features]."
        )
    count = 1 if array.ndim == 1 else array.shape[1]
    names = features or _COLUMN_NAMES.get(count, [])
    if len(names) != count:
        raise ValueError(
            f"{path} has shape {array.shape}, so it is taken for the lengths of {count} "
            f"feature{'s' * (count != 1)}. Give each a name of its own with --features. If it "
            "holds token ids, pass --tokens."
        )
    return dict(zip(names, [array] if array.ndim == 1 else array.T, strict=True))

"""From a command line to a config, and to its sources with their lengths.

`options` are the flags that were given, under the names of the Python arguments. Each of
`open_source`, `mix` and the planner gets those that it takes, and checks them itself. Beyond what a
config can say, a path may hold only lengths, or examples with a number that gives their length.
"""

import glob
import inspect
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from agnoload import Plan, bucket, chunk, mix, open_source, pack
from agnoload.cli.parser import flag, in_flags
from agnoload.config.building import Config, Mixing, planner_in, planner_parameters, warn_of_size
from agnoload.config.reading import Place, read_file
from agnoload.core.checks import PerFeature, per_feature
from agnoload.core.fields import Field
from agnoload.core.ragged import Array, Ints
from agnoload.core.source import Source, blocks
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.formats.finding import Found
from agnoload.formats.splits import refuse_split
from agnoload.formats.table import unreadable
from agnoload.planning.inputs.lengths import Columns, check_lengths
from agnoload.planning.inputs.measured import merge_counts
from agnoload.planning.inputs.mixture import Mixture, columns_by_source

logger = logging.getLogger("agnoload")

Options = Mapping[str, Any]
Paths = Mapping[str, str | dict[str, str]]
"""By source, its path, or the path of each side."""

SOURCE_FLAGS = (
    "split",
    "features",
    "dtype",
    "split_at",
    "concatenate",
    "bos",
    "eos",
    "cache_dir",
    "cache_limit",
)
_SHARED_FLAGS = ("cache_dir", "cache_limit", "storage_options")  # They apply to a config too.

_SIDES = re.compile(r"inputs?|targets?|src|tgt|trg|source|labels|prompt|answer")
_PLACES = re.compile(r"(^|[/_])(start|end|offset|span|bbox|box)(s|es)?($|_(idx|index|char|pos))")
_COLUMN_NAMES = {1: ["tokens"], 2: ["inputs", "targets"]}
# Text has at most this many characters for each of its tokens, on any tokeniser.
_MOST_CHARACTERS = 16
_FEW = 4
_LENGTHS_AT_ONCE, _EXAMPLES_AT_ONCE = 2**22, 2**14


class Data(NamedTuple):
    """One source of the plan.

    Attributes:
        source: the opened data, or None if the path holds only lengths.
        description: what the path was taken for, as a sentence.
        paths: where it is. Paired data have one for each side.
        options: those that apply to it.
    """

    lengths: Columns
    source: Source | None
    description: str
    paths: list[Location]
    options: Options


class Request:
    """The call of a config's planner, on the sources that the run starts with."""

    def __init__(self, config: Config, data: Mapping[str, Data]) -> None:
        first = dict(config.data.openings()) if isinstance(config.data, Mixing) else data
        self.planner, self.sources = config.planner, {name: data[name].lengths for name in first}
        self.lengths: Any = config.mixed(self.sources)[0]
        if isinstance(self.lengths, Mixture):  # There, a feature that a source lacks is empty.
            self.sources = dict(zip(first, columns_by_source(self.lengths), strict=True))
        self.features, options = list(next(iter(self.sources.values()))), self.planner.keywords
        self.limit: PerFeature | None = options.get("row_length", options.get("max_length"))

    @cached_property
    def histograms(self) -> dict[str, tuple[Ints, Ints]]:
        """By feature, the distinct lengths of all sources, and the examples of each length."""

        # It counts in parts, since a column may be a memory map that is larger than memory.
        def histogram(feature: str) -> tuple[Ints, Ints]:
            columns, size = [source[feature] for source in self.sources.values()], _LENGTHS_AT_ONCE
            parts = (c[n : n + size] for c in columns for n in range(0, len(c), size))
            return merge_counts([np.unique(p.astype(np.int64), return_counts=True) for p in parts])

        return {feature: histogram(feature) for feature in self.features}


def taken_by(function: Callable[..., object], options: Options) -> dict[str, Any]:
    """Those of the options that are arguments of the function."""
    known = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in known}


def config_in(paths: Sequence[str], options: Options) -> Config | None:
    """The config that the paths name, if they do. Flags replace the options of its planner."""
    files = [path for path in paths if _is_config(path, options)]
    if not files:
        return None
    if len(paths) > 1:
        raise ValueError(f"{_shown(files[0])} is a config, and names all data. Pass no other path.")
    content = read_file(path := locate_with(files[0], options))
    planner = planner_in(content, Place(str(path)))
    own = {name: options[name] for name in planner_parameters(planner) if name in options}
    others = {*SOURCE_FLAGS, "pair", "tokens", "length_field", "length_scale", "chunk", "load"}
    others |= {name for call in (mix, bucket, pack, chunk) for name in taken_by(call, options)}
    if wrong := options.keys() & others - own.keys() - {*_SHARED_FLAGS}:
        raise ValueError(
            f"{flag(min(wrong))} does not go with a config. Flags replace only the options of its "
            f"planner, {planner.__name__}. Leave it out, and edit the file."
        )
    config = Config.read(cast("Options", content), _with_schedule(own, options), name=str(path))
    return replace(config, source_options={n: options[n] for n in _SHARED_FLAGS if n in options})


def _is_config(path: str, options: Options) -> bool:
    """A .json file may be data too."""
    suffix = Path(_shown(path)).suffix.lower()
    if suffix == ".json":
        with suppress(OSError, ValueError):
            found = read_file(locate_with(path, options), only_json=True)
            sections = (
                [found.get(key) for key in ("plan", "sources")] if isinstance(found, dict) else []
            )
            return any(isinstance(section, dict) for section in sections)
    return suffix in (".yaml", ".yml")


def config_of(paths: Paths, options: Options, is_mixture: bool = False) -> Config:
    """The config that flags stand for. With `is_mixture`, even one source is mixed."""
    plan, shares = _plan_section(options), taken_by(mix, options)
    sources = {name: {"path": path} for name, path in paths.items()}
    if is_mixture or len(sources) > 1:
        return Config.read({"sources": sources, "mix": shares, "plan": plan}, {}, name="")
    if shares:
        raise ValueError(f"{flag(min(shares))} is for a mixture. Pass several sources.")
    return Config.read({"source": next(iter(sources.values())), "plan": plan}, {}, name="")


def _plan_section(options: Options) -> dict[str, Any]:
    """The planner that the flags select, with its options. Those of others are refused."""
    if "chunk" in options and "row_length" not in options:
        raise ValueError("--chunk cuts documents into rows of one length. Pass --row-length.")
    planners: tuple[Callable[..., Plan], ...] = (bucket, pack, chunk)
    planner = planners[("row_length" in options) + ("chunk" in options)]
    own = taken_by(planner, options)
    for other in planners:
        if wrong := taken_by(other, options).keys() - own.keys():
            raise ValueError(
                f"{flag(min(wrong))} does not apply to {planner.__name__}. Leave it out. Plans are "
                "made by bucket, with --row-length by pack, and with --chunk too by chunk."
            )
    if "seed" in own and not own.get("shuffle", True):
        logger.warning("--seed has no effect with --no-shuffle.")
    return {"planner": planner.__name__, **_with_schedule(own, options)}


def _with_schedule(own: dict[str, Any], options: Options) -> dict[str, Any]:
    if isinstance(stages := own.get("max_tokens"), str):
        return own | {
            "max_tokens": {"stages": stages, "unit": options.get("schedule_unit", "steps")}
        }
    if "schedule_unit" in options:
        logger.warning("--schedule-unit has no effect, since --max-tokens is not a schedule.")
    return own


# The names of sources


def split_name(text: str) -> tuple[str, str]:
    """The name and the path in `[NAME=]PATH`. The name may be empty."""
    name, _, path = text.partition("=")
    # Partitioned data sets have folders such as lang=en.
    if not path or os.sep in name or os.path.exists(text.split(os.sep)[0]):
        return "", text
    return name, os.path.expanduser(path)


def _by_name(paths: Sequence[str]) -> dict[str, Any]:
    """Each `[NAME=]PATH` by its name. Without one that is its stem, unless two stems agree."""
    given = [split_name(text) for text in paths]
    stems = [name or Path(_shown(path)).stem for name, path in given]
    named = {
        name or (stem if stem and stems.count(stem) == 1 else _shown(path)): path
        for (name, path), stem in zip(given, stems, strict=True)
    }
    if len(named) < len(paths):
        raise ValueError(f"The sources {stems} do not differ in name. Write each as NAME=PATH.")
    return named


def _paired(paths: Sequence[str]) -> dict[str, Any]:
    """By source, the path of each side, from `[SOURCE:]FEATURE=PATH`."""
    sources: dict[str, dict[str, str]] = {}
    for name, path in map(split_name, paths):
        source, _, feature = name.rpartition(":")
        sources.setdefault(source or "pairs", {})[feature] = path
    sides = [list(each) for each in sources.values()]
    if sum(map(len, sides)) < len(paths) or any("" in each or len(each) < 2 for each in sides):
        raise ValueError(
            f"--pair needs two or more sides, each with a feature of its own, but has {sides}. "
            "Write inputs=PATH targets=PATH, or to mix several pairs SOURCE:inputs=PATH."
        )
    return sources


def own_options(options: Options, name: str, sources: Collection[str]) -> dict[str, Any]:
    """The options of one source. A value by name is for sources, unless it names features."""
    own = dict(options)
    for key in ("dtype", "split_at", "bos", "eos"):
        if isinstance(values := own.get(key), dict) and values.keys() <= {*sources}:
            own[key] = values.get(name)
        elif isinstance(values, dict) and key in ("dtype", "split_at"):
            raise ValueError(
                f"{flag(key)} names {list(values)}, but the sources are {list(sources)}. "
                "Name a source by writing it as NAME=PATH."
            )
    return {key: value for key, value in own.items() if value is not None}


def _shown(path: str) -> str:
    """A path as it was typed, but a URL without any password or signature."""
    return str(locate(path)) if "://" in path else path


def locate_with(path: str, options: Options) -> Location:
    return locate(path, Access(storage_options=options.get("storage_options")))


# Their lengths


def load_config(config: Config) -> dict[str, Data]:
    """The data of a config, by name. A source has no `lengths` unless the planner needs them."""
    found, openings = {}, config.openings()
    for name, source in config.open().items():
        opening, lengths = openings[name], config.lengths_of(source)
        options = config.options_of(opening)
        columns = {} if isinstance(lengths, int) else check_lengths(lengths)
        taken = f"planned by the lengths of {', '.join(columns)}" if columns else ""
        description = _described(opening.paths, len(source), taken, options)
        paths = [locate_with(path, options) for path in opening.paths]
        found[name] = Data(columns, source, description, paths, options)
    return found


def _described(paths: Sequence[str], count: int, taken: str, options: Options) -> str:
    unit = ("file" if options.get("concatenate") else "example") + "s" * (count != 1)
    return f"{' with '.join(map(_shown, paths))}: {count:,} {unit}{taken and ', '}{taken}."


def name_paths(paths: Sequence[str], options: Options) -> Paths:
    return _paired(paths) if "pair" in options else _by_name(paths)


def load(named: Paths, options: Options) -> dict[str, Data]:
    """The data behind each path, by name."""
    paths = [
        p for each in named.values() for p in ([each] if isinstance(each, str) else each.values())
    ]
    if "length_scale" in options and "length_field" not in options:
        raise ValueError("--length-scale multiplies a field's values. Pass --length-field too.")
    if "tokens" in options and not any(map(_is_npy, paths)):
        raise ValueError("--tokens says what a .npy file holds, but no path is one. Leave it out.")
    if "pair" not in options and len(named) > 1 and all(map(_SIDES.fullmatch, named)):
        advice = "If they are the sides of the same examples, pass --pair."
        logger.warning("%s are planned as a mixture. %s", " and ".join(named), advice)
    return {name: _load(path, own_options(options, name, named)) for name, path in named.items()}


def _load(path: str | dict[str, str], options: Options) -> Data:
    paths = list(path.values()) if isinstance(path, dict) else [path]
    shown, source = " with ".join(map(_shown, paths)), None
    try:
        if any(map(_is_npy, paths)) and options.keys().isdisjoint(
            ["tokens", "dtype", "split_at", "concatenate"]
        ):
            lengths = _read_lengths(path, options)
            taken = "whose numbers are taken as their lengths. If they are token ids, pass --tokens"
        else:
            source, lengths, taken = _open(path, options, shown)
        columns = check_lengths(lengths)
    except ValueError as error:
        message = in_flags(str(error), SOURCE_FLAGS)
        if "transform=" in message:
            message += (
                " (transform= is for Python: save that plan, and pass it as --load. If a number in"
                " each example gives its length, pass --length-field FIELD.)"
            )
        raise ValueError(message if shown in message else f"In {shown}: {message}") from None
    description = _described(paths, len(next(iter(columns.values()))), taken, options)
    return Data(columns, source, description, [locate_with(p, options) for p in paths], options)


def _open(path: object, options: Options, shown: str) -> tuple[Source, dict[str, Any], str]:
    """The source, its lengths, and the end of a sentence that says where those came from."""
    opening, numbers = taken_by(open_source, options), options.get("length_field", {})
    lengths, parts = {}, []

    def opened(**changes: Any) -> Source:
        if not len(source := open_source(path, **opening | changes)):
            raise ValueError(f"{shown} holds no examples. A plan needs at least one.")
        return source

    if "features" in options or not numbers:
        source = opened()
        if "row_length" in options:
            warn_of_size("chunk" if "chunk" in options else "pack", source, shown)
        lengths = _sequence_lengths(source, shown)
        if "features" not in options:
            _check_choice(source, shown)
        parts.append(f"the lengths of {', '.join(lengths)}")
    elif wrong := options.keys() & {"bos", "eos"}:
        raise ValueError(f"{flag(min(wrong))} needs a sequence. Name one with --features.")
    if twice := lengths.keys() & numbers:
        raise ValueError(f"--features and --length-field both give {sorted(twice)}. Pass one.")
    if numbers:
        of_numbers = opened(features=numbers, bos=None, eos=None)
        source = source if lengths else of_numbers
        scale = options.get("length_scale")
        scales = scale if isinstance(scale, dict) else dict.fromkeys(numbers, scale)
        if scales.keys() - numbers:
            raise ValueError(f"--length-scale names {list(scales)}. Name some of {list(numbers)}.")
        lengths |= {name: _as_lengths(of_numbers, name, scales.get(name)) for name in numbers}
        parts.append(f"the number in {', '.join(numbers.values())}")
    return source, lengths, f"planned by {' and '.join(parts)}"


def _sequence_lengths(source: Source, shown: str) -> dict[str, Array]:
    """The source's lengths. If it has none, the error says what else could be planned."""
    if any(field.follows for field in source.fields.values()):
        return dict(source.lengths)
    numbers = [name for name, field in source.fields.items() if _is_number(field)]
    hint = "".join(f" If {n!r} gives the length, pass --length-field {n}." for n in numbers[:3])
    raise ValueError(
        f"{shown} has no sequences of numbers to plan. Tokenise text with `agnoload prepare`, or "
        f"choose other --features.{hint}"
    )


def _check_choice(source: Source, shown: str) -> None:
    """Where no field was named, ask before planning numbers that only annotate a text.

    SQuAD, say, has texts and the offsets of its answers, and only the offsets have lengths.
    """
    if all(field.dtype is not None for field in source.fields.values()):
        return
    text = max((len(value) for value in source[0].values() if isinstance(value, str)), default=-1)
    doubts, may_be_data = {}, False
    for name, lengths in source.lengths.items() if text >= 0 else ():
        field, mean = source.fields[name], float(lengths.mean())
        if _PLACES.search(name.lower()):
            doubts[name] = "is named like positions"
        elif mean < _FEW and max(mean, 1) * _MOST_CHARACTERS < text:
            doubts[name] = f"has {mean:.1f} numbers an example, too few to be the text's tokens"
            may_be_data |= field.role == "tokens"
        elif field.is_flat and np.dtype(field.dtype).kind == "f" and not np.ptp(lengths):
            doubts[name] = "has as many floats in every example, as an embedding does"
            may_be_data |= not re.search("emb|vec", name, re.I)  # Clips of audio may be as even.
    why = f"In {shown}, " + "; ".join(f"{name!r} {doubt}" for name, doubt in doubts.items())
    if doubts and (rest := ",".join(name for name in source.lengths if name not in doubts)):
        logger.warning("%s. To leave that out, pass --features %s.", why, rest)
    elif doubts:
        message = (
            f"{why}. To plan its texts, tokenise them with `agnoload prepare`. If those numbers "
            f"are the data, say so with --features {','.join(doubts)}."
        )
        if not may_be_data:
            raise ValueError(message)
        logger.warning(message)


def _is_number(field: Field) -> bool:
    is_one = field.follows is None and not field.shape
    return is_one and field.dtype is not None and field.dtype.kind in "iuf"


def _as_lengths(source: Source, name: str, scale: float | None) -> Ints:
    """A field's numbers, times `scale` and rounded up."""
    if not _is_number(source.fields.get(name, Field(None))):
        raise ValueError(
            f"--length-field needs a number, but {name!r} is none. Name a sequence by --features."
        )
    parts = (source.fetch(ids, {name: None}) for ids in blocks(len(source), _EXAMPLES_AT_ONCE))
    values = np.concatenate([np.asarray(part[name]) for part in parts])
    # A float32 is read as the decimal that it was written from.
    values = (values.astype(str) if values.dtype == np.float32 else values).astype(np.float64)
    # Rounding first keeps 1.1 * 100, which is a little over 110 in floats, at 110.
    scaled = np.round(values * (1 if scale is None else scale), 6)
    is_length = (scaled >= 0) & (scaled < 2**31) & (scale is not None or scaled == scaled.round())
    if not is_length.all():
        raise ValueError(
            f"Example {is_length.argmin()} has {values[is_length.argmin()]} in {name!r}, which "
            "gives no length. Check the field, and pass as --length-scale the frames or tokens in "
            "one unit, such as 100 for seconds of audio in frames of 10 ms."
        )
    lengths: Ints = np.ceil(scaled).astype(np.int64)
    return lengths


# A .npy file that holds the lengths of examples, and not the examples


def _is_npy(path: str) -> bool:
    return _shown(path).lower().endswith(".npy")


def _read_lengths(path: str | dict[str, str], options: Options) -> dict[str, Any]:
    """The columns of one file, or of one file for each side, with room for any separators."""
    names = options.get("features", {})
    if "length_field" in options or list(names) != list(names.values()):
        raise ValueError("A file of lengths has no fields. Name its columns, as --features A,B.")
    refuse_split(options.get("split"), "a file of lengths")
    if isinstance(path, str):
        columns = _columns(locate_with(path, options), list(names))
    elif names or not all(map(_is_npy, path.values())):
        raise ValueError(
            "Sides that are .npy files of lengths pair only with each other, and take no "
            "--features. If they hold token ids, pass --tokens."
        )
    else:
        columns = {n: _columns(locate_with(side, options), [n])[n] for n, side in path.items()}
    for key in options.keys() & {"bos", "eos"}:
        added = dict.fromkeys(options[key], 1) if isinstance(options[key], dict) else 1
        more = per_feature(key, added, list(columns), default=[0] * len(columns))
        columns = {name: columns[name] + np.int64(n) for name, n in zip(columns, more, strict=True)}
    return columns


def _columns(path: Location, names: list[str]) -> dict[str, Any]:
    if glob.has_magic(str(path)) and not path.exists():
        raise ValueError(
            f"{path} is a glob of .npy files. If they hold token ids, pass --tokens. If they hold "
            "lengths, join them into one file, or name each as a source of its own."
        )
    if (content := Found(path).content).format == "other" or content.compression:
        raise unreadable(path, content)
    npy: Any = np.lib.format
    try:
        with path.open("rb") as file:
            array = npy.open_memmap(path, "r") if isinstance(path, Path) else npy.read_array(file)
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({error}). Write lengths with numpy.save. "
            "If it holds token ids and has no header, pass --dtype, such as --dtype uint16."
        ) from None
    columns = array.T if array.ndim == 2 else [array]
    names = names or _COLUMN_NAMES.get(len(columns), [])
    if len(names) != len(columns):
        raise ValueError(
            f"{path} has shape {array.shape}, but lengths are [examples] or [examples, features]. "
            "Name each column with --features. If it holds token ids, pass --tokens."
        )
    return dict(zip(names, columns, strict=True))

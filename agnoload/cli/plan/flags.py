"""The flags of `agnoload plan`, and the call of a planner that they describe.

A flag that is not given is absent, so the defaults are those of the Python functions.
"""

import argparse
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar, get_args

import numpy as np

from agnoload.cli.parser import Add, Parser, chosen, flag
from agnoload.core.checks import PerFeature
from agnoload.core.ragged import Ints
from agnoload.memory.report import limit_in_bytes
from agnoload.planning.bucket import bucket
from agnoload.planning.chunk import chunk
from agnoload.planning.inputs.items import TooLong
from agnoload.planning.inputs.lengths import Columns
from agnoload.planning.inputs.measured import merge_counts
from agnoload.planning.inputs.mixture import Mixture, mix
from agnoload.planning.inputs.options import Schedule
from agnoload.planning.pack import pack
from agnoload.planning.plan import Plan

logger = logging.getLogger("agnoload")

T = TypeVar("T")
Planner = Callable[..., Plan]

EXAMPLES = """N is one number, or one for each feature: inputs=4096,targets=2048.
--dtype, --split-at, --bos and --eos can name sources in the same way: web=2,code=0.

examples:
  agnoload plan wmt --max-tokens 25000 --row-multiple 8 --compare --plot plan.png
  agnoload plan lengths.npy --max-tokens 65536 --row-length 2048 --too-long split --json
  agnoload plan web='web/*.parquet' books=books.idx --weights 3,1 --max-tokens 65536
  agnoload plan inputs=train.en.idx targets=train.de.idx --pair --max-tokens 25000
  agnoload plan gs://corpus/web --chunk --row-length 4097 --max-tokens 4195328 --hosts 64
  agnoload plan --load train.plan --state state.json --step 81300
"""

SOURCE = ("split", "features", "dtype", "split_at", "bos", "eos")
DATA = (*SOURCE, "pair", "tokens", "length_field", "length_scale", "cache_dir")
MIXTURE = ("weights", "temperature", "by")
# Each option of a planner is a flag of the same name.
PLANNING = sorted({name for f in (bucket, pack, chunk) for name in inspect.signature(f).parameters})
# The list price of reads from Standard storage, on both Google Cloud Storage and S3.
DOLLARS_PER_MILLION_REQUESTS = 0.40
COST = ("hosts", "step_time", "request_price", "cache_limit")
_AT_ONCE = 2**22


def add_source_flags(add: Add) -> None:
    """The flags in `SOURCE`, which `agnoload show` has too."""
    ids = _one_or_named(int)
    add("--features", type=_names, metavar="A,B", help="the only ones to read, or a .npy's columns")
    add("--split", help="of a folder or data set")
    add("--dtype", type=_one_or_named(str), help="of flat token files without a header")
    add("--split-at", type=ids, metavar="ID", help="the id that ends a flat file's documents")
    add("--bos", type=ids, metavar="ID", help="start every sequence with this id")
    add("--eos", type=ids, metavar="ID", help="end every sequence with this id")


def add_flags(parser: Parser) -> None:
    parser.epilog = EXAMPLES
    numbers = _one_or_named(int)
    paths = "a source or .npy lengths, on a disk or at a URL; several mix"
    parser.add_argument("paths", nargs="*", metavar="[NAME=]PATH", help=paths)

    add = parser.group("data")
    add_source_flags(add)
    add("--pair", action="store_true", help="the paths are sides, each [SOURCE:]FEATURE=PATH")
    add("--tokens", action="store_true", help="a .npy holds token ids, and not lengths")
    field = "take lengths from a number in each example"
    add("--length-field", type=_names, metavar="[FEATURE=]FIELD", help=field)
    scale = "multiply that number, say by frames a second, and round up"
    add("--length-scale", type=_one_or_named(float), metavar="N", help=scale)
    add("--cache-dir", metavar="PATH", help="where scans and copies are kept")
    add("--storage-option", type=_setting, metavar="KEY=VALUE", help="for a URL's client")

    add = parser.group("all plans")
    slots = "padded slots of one global step, or a schedule such as '0:4096 1000:8192'"
    add("--max-tokens", type=_budget, metavar="N", help=slots)
    units = ["steps", "examples", "tokens"]
    add("--schedule-unit", choices=units, help="what a schedule counts (default: steps)")
    add("--row-multiple", type=int, metavar="K", help="devices times microbatches")
    add("--max-rows", type=int, metavar="K", help="the most rows of a global step")
    add("--too-long", choices=get_args(TooLong), help="default: error")
    add("--keep-last", action="store_true", help="a truncated example keeps its last token")
    add("--remainder", choices=["pad", "drop"], help="default: pad")
    add("--shuffle", action=argparse.BooleanOptionalAction, help="default: shuffle")
    add("--seed", type=int, metavar="K", help="default: 0")
    add("--ordering", type=int, metavar="K", help="the version of the order (default: the newest)")
    add("--num-epochs", type=int, metavar="K", help="default: 1")
    add("--num-steps", type=int, metavar="K", help="the length of the run, instead of epochs")

    add = parser.group("one example a row (bucket)")
    add("--max-shapes", type=_count_or_none, metavar="K", help="default: 16; or 'none'")
    add("--length-multiple", type=numbers, metavar="N", help="pad to multiples of this")
    add("--quadratic-length", type=int, metavar="K", help="a row of length n costs n + n * n / K")
    add("--min-length", type=numbers, metavar="N", help="drop shorter examples")
    add("--max-length", type=numbers, metavar="N", help="default: the most the budget holds")

    add = parser.group("several examples a row (pack and chunk)")
    add("--row-length", type=numbers, metavar="N", help="pack into rows of this length")
    add("--max-segments", type=int, metavar="K", help="the most examples in a row")
    add("--chunk", action="store_true", help="join the documents, and cut them into full rows")
    add("--overlap", type=int, metavar="K", help="tokens that one chunk shares with the next")

    add = parser.group("mixtures")
    add("--weights", type=partial(_listed, kind=float), metavar="W,W", help="or by NAME=W")
    add("--temperature", type=float, metavar="T", help="shares in proportion to size ** (1 / T)")
    add("--by", choices=["tokens", "examples"], help="what the shares are of (default: tokens)")

    add = parser.group("a run that has begun")
    add("--load", metavar="FILE", help="a saved plan, in place of paths and options")
    add("--state", metavar="FILE", help="a state as JSON: show the run with its changes")

    add = parser.group("the cost of reading from a bucket")
    add("--hosts", type=int, metavar="K", help="default: 1")
    add("--step-time", type=_positive, metavar="SECONDS", help="to give rates a second")
    price = f"of a million requests (default: {DOLLARS_PER_MILLION_REQUESTS:.2f})"
    add("--request-price", type=_positive, metavar="DOLLARS", help=price)
    add("--cache-limit", type=_size, metavar="SIZE", help="a host's disk for each source")

    add = parser.add_argument_group("output").add_argument
    add("--step", type=int, action="append", metavar="N", help="list a step's documents")
    add("--shards", type=int, metavar="K", help="show this many shards' balance only")
    add("--compare", action="store_true", help="set other ways to batch beside this one")
    add("--plot", metavar="FILE", help="draw the plan into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object instead of text")


def _listed(text: str, kind: Callable[[str], T]) -> list[T] | dict[str, T]:
    """From "1,2" a list, and from "a=1,b=2" a dict."""
    parts = [part.strip().rpartition("=") for part in text.split(",")]
    names = [name for name, _, _ in parts]
    try:
        values = [kind(value) for _, _, value in parts]
    except ValueError:
        values = []
    if not values or (any(names) and len(set(names) - {""}) < len(names)):
        what = {int: "whole numbers", float: "numbers", str: "words"}[kind]  # type: ignore[index]
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}, each with its own NAME= or none")
    return dict(zip(names, values, strict=True)) if any(names) else values


def _one_or_named(kind: Callable[[str], T]) -> Callable[[str], T | dict[str, T]]:
    """Reads one value, or a dict of them.

    >>> _one_or_named(int)("8"), _one_or_named(str)("web=uint16,code=uint32")
    (8, {'web': 'uint16', 'code': 'uint32'})
    """

    def read(text: str) -> T | dict[str, T]:
        values = _listed(text, kind)
        if isinstance(values, list) and len(values) > 1:
            what = "word" if kind is str else "number"
            raise argparse.ArgumentTypeError(f"{text!r} is not one {what}, nor like a=8,b=4")
        return values[0] if isinstance(values, list) else values

    return read


def _budget(text: str) -> PerFeature | str:
    """A schedule stays text, since its unit is another flag."""
    return text if ":" in text and "=" not in text else _one_or_named(int)(text)


def _names(text: str) -> dict[str, str]:
    """New names, and the names in the data that they stand for.

    >>> _names("tokens,audio=wav")
    {'tokens': 'tokens', 'audio': 'wav'}
    """
    pairs = dict.fromkeys(part.strip().rpartition("=") for part in text.split(","))
    found = {new or old: old for new, _, old in pairs}
    if len(found) < len(pairs) or not all(found.values()):
        raise argparse.ArgumentTypeError(f"{text!r} has a name twice, or an empty one")
    return found


def _count_or_none(text: str) -> int | None:
    if text.lower() != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor 'none'")
    return int(text) if text.isdecimal() else None


def _size(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else limit_in_bytes(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0 or 50GiB") from None


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _setting(text: str) -> dict[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    return {key: value}


@dataclass(frozen=True, eq=False)
class Request:
    """A call of a planner.

    Attributes:
        sources: the lengths of each source that the run starts with.
        lengths: the planner's first argument, which is a mixture if there are several sources.
        options: its other arguments.
    """

    sources: dict[str, Columns]
    lengths: Columns | Mixture
    options: dict[str, Any]
    planner: Planner = bucket

    def plan(self) -> Plan:
        return self.planner(self.lengths, **self.options)

    @property
    def features(self) -> list[str]:
        return list(next(iter(self.sources.values())))

    @property
    def limit(self) -> PerFeature | None:
        """The limit on length that was given, if any."""
        return self.options.get("row_length", self.options.get("max_length"))

    @property
    def cuts_anywhere(self) -> bool:
        """Whether documents are cut wherever a row ends, so that none is too long."""
        return self.planner is chunk

    @cached_property
    def histograms(self) -> dict[str, tuple[Ints, Ints]]:
        """By feature, the distinct lengths of all sources, and the examples of each length."""

        # It counts in parts, since a column may be a memory map that is larger than memory.
        def histogram(feature: str) -> tuple[Ints, Ints]:
            columns = [source[feature] for source in self.sources.values()]
            parts = (c[n : n + _AT_ONCE] for c in columns for n in range(0, len(c), _AT_ONCE))
            return merge_counts([np.unique(p.astype(np.int64), return_counts=True) for p in parts])

        return {feature: histogram(feature) for feature in self.features}


def taken_by(planner: Planner, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that the planner has."""
    known = inspect.signature(planner).parameters
    return {name: value for name, value in options.items() if name in known}


def planner_and_options(arguments: argparse.Namespace) -> tuple[Planner, dict[str, Any]]:
    """The planner that the flags select, and its options. It refuses those of other planners."""
    options = chosen(arguments, PLANNING)
    if "chunk" in arguments and "row_length" not in options:
        raise ValueError("--chunk cuts documents into rows of one length. Pass --row-length.")
    planner: Planner = (
        chunk if "chunk" in arguments else pack if "row_length" in options else bucket
    )
    for name in sorted(options.keys() - taken_by(planner, options)):
        cause = (
            "--row-length packs into one shape" if planner is pack else "only --row-length packs"
        )
        if planner is chunk or name == "overlap":
            cause = "--chunk fills every row" if planner is chunk else "only --chunk overlaps rows"
        raise ValueError(f"{flag(name)} does not apply: {cause}. Leave it out.")
    if isinstance(options["max_tokens"], str):
        unit: Any = getattr(arguments, "schedule_unit", "steps")
        options["max_tokens"] = Schedule(options["max_tokens"], unit=unit)
    elif "schedule_unit" in arguments:
        logger.warning("--schedule-unit has no effect, since --max-tokens is not a schedule.")
    if "seed" in options and not options.get("shuffle", True):
        logger.warning("--seed has no effect with --no-shuffle.")
    return planner, options


def mixed(
    sources: dict[str, Columns], arguments: argparse.Namespace, *, named: bool
) -> Columns | Mixture:
    """What the planner is given. With `named`, even one source makes a mixture."""
    shares = chosen(arguments, MIXTURE)
    if len(sources) > 1 or named:
        return mix(sources, **shares)
    if shares:
        raise ValueError(
            f"{flag(next(iter(shares)))} is for a mixture, but there is one source. Pass several."
        )
    return next(iter(sources.values()))

"""The flags of `agnoload plan`. One that is not given is absent, so Python's defaults apply."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import get_args

from agnoload.cli.parser import Add, Parser, add_storage_options, whole
from agnoload.cli.plan.cost import DOLLARS_PER_MILLION_REQUESTS
from agnoload.memory.report import limit_in_bytes
from agnoload.planning.inputs.items import TooLong

EXAMPLES = """N is one number, or one for each feature: inputs=4096,targets=2048.
--dtype, --split-at, --bos and --eos can name sources in the same way: web=2,code=0.

examples:
  agnoload plan data.yaml --step 81300
  agnoload plan wmt --max-tokens 25000 --row-multiple 8 --compare --plot plan.png
  agnoload plan lengths.npy --max-tokens 65536 --row-length 2048 --too-long split --json
  agnoload plan web='web/*.parquet' books=books.idx --weights 3,1 --max-tokens 65536
  agnoload plan inputs=train.en.idx targets=train.de.idx --pair --max-tokens 25000
  agnoload plan gs://corpus/web --chunk --row-length 4097 --max-tokens 4195328 --hosts 64
  agnoload plan --load train.plan --state state.json --step 81300
"""


def add_source_flags(add: Add) -> None:
    """The flags of `open_source`, which `agnoload show` has too."""
    ids = partial(_values, kind=int)
    add("--features", type=_names, metavar="A,B", help="the only ones to read, or a .npy's columns")
    add("--split", help="of a folder or data set; or a slice, such as '[:99%%]'")
    add("--dtype", type=partial(_values, kind=str), help="of flat token files without a header")
    add("--split-at", type=ids, metavar="ID", help="the id that ends a flat file's documents")
    add("--concatenate", action="store_true", help="read files as token streams, for --chunk")
    add("--bos", type=ids, metavar="ID", help="start every sequence with this id")
    add("--eos", type=ids, metavar="ID", help="end every sequence with this id")


def add_flags(parser: Parser) -> None:
    parser.epilog = EXAMPLES
    numbers = partial(_values, kind=int)
    paths = "a config, a source or .npy lengths, on a disk or at a URL; several sources mix"
    parser.add_argument("paths", nargs="*", metavar="[NAME=]PATH", help=paths)

    add = parser.group("data")
    add_source_flags(add)
    add("--pair", action="store_true", help="the paths are sides, each [SOURCE:]FEATURE=PATH")
    add("--tokens", action="store_true", help="a .npy holds token ids, and not lengths")
    field = "take lengths from a number in each example"
    add("--length-field", type=_names, metavar="[FEATURE=]FIELD", help=field)
    scale = "multiply that number, say by frames a second, and round up"
    add("--length-scale", type=partial(_values, kind=float), metavar="N", help=scale)
    add("--cache-dir", metavar="PATH", help="where scans and copies are kept")
    add_storage_options(add)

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
    add(
        "--weights",
        type=partial(_values, kind=float, is_list=True),
        metavar="W,W",
        help="or by NAME=W",
    )
    add("--temperature", type=float, metavar="T", help="shares in proportion to size ** (1 / T)")
    add("--by", choices=["tokens", "examples"], help="what the shares are of (default: tokens)")
    add("--feature", metavar="NAME", help="the one whose tokens are shared out (default: all)")
    passes = "refuse to go through a source more often; or by NAME=P"
    add("--max-passes", type=partial(_values, kind=float), metavar="P", help=passes)

    add = parser.group("a run that has begun")
    add("--load", metavar="FILE", help="a saved plan, in place of paths and options")
    add("--state", metavar="FILE", help="a state as JSON: show the run with its changes")

    add = parser.group("the cost of reading from cloud storage")
    add("--hosts", type=int, metavar="K", help="default: 1")
    add("--step-time", type=_positive, metavar="SECONDS", help="to give rates a second")
    price = f"of a million requests (default: {DOLLARS_PER_MILLION_REQUESTS:.2f})"
    add("--request-price", type=_positive, metavar="DOLLARS", help=price)
    add("--cache-limit", type=_size, metavar="SIZE", help="a host's disk for each source")

    add = parser.group("output")
    add("--step", type=int, action="append", metavar="N", help="list a step's documents")
    add("--shards", type=int, metavar="K", help="show this many shards' balance only")
    add("--compare", action="store_true", help="set other ways to batch beside this one")
    add("--plot", metavar="FILE", help="draw the plan into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object instead of text")


def _values(text: str, kind: Callable[[str], object], is_list: bool = False) -> object:
    """Values by name, or else one value, or with `is_list` a list.

    >>> _values("8", int), _values("3,1", int, is_list=True), _values("web=uint16", str)
    (8, [3, 1], {'web': 'uint16'})
    """
    names, _, values = zip(*(part.strip().rpartition("=") for part in text.split(",")), strict=True)
    read = whole if kind is int else kind
    with suppress(ValueError, argparse.ArgumentTypeError):
        if len(set(names) - {""}) == len(names):
            return dict(zip(names, map(read, values), strict=True))
        if not any(names) and (is_list or len(values) == 1):
            return [*map(read, values)] if is_list else read(values[0])
    word = "word" if kind is str else "whole number" if kind is int else "number"
    what = f"a list of {word}s" if is_list else f"one {word}"
    raise argparse.ArgumentTypeError(f"{text!r} is not {what}, nor like a=8,b=4")


def _budget(text: str) -> object:
    """A schedule stays text, since its unit is another flag."""
    return text if ":" in text and "=" not in text else _values(text, int)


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
    return None if text.lower() == "none" else whole(text)


def _size(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else limit_in_bytes(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0 or 50GiB") from None


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)

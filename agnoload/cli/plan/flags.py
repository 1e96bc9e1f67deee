"""The flags of `agnoload plan`. One that is not given is absent, so the defaults are Python's."""

import argparse
from functools import partial
from typing import Any, get_args

from agnoload.cli.plan import values
from agnoload.planning.inputs.items import TooLong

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

DATA = (
    *("features", "split", "pair", "tokens", "dtype", "split_at", "bos", "eos"),
    *("length_field", "length_scale", "cache_dir"),
)
MIXTURE = ("weights", "temperature", "by")
PLANNING = (
    *("max_tokens", "row_multiple", "max_rows", "too_long", "keep_last", "remainder"),
    *("shuffle", "seed", "ordering", "num_epochs", "num_steps"),
    *("max_shapes", "length_multiple", "quadratic_length", "min_length", "max_length"),
    *("row_length", "max_segments", "overlap"),
)
# The list price of reads from Standard storage, on both Google Cloud Storage and S3.
DOLLARS_PER_MILLION_REQUESTS = 0.40
COST = ("hosts", "step_time", "request_price", "cache_limit")


def add_flags(parser: argparse.ArgumentParser) -> None:
    numbers = values.one_or_named(int)

    def group(title: str) -> Any:
        return parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument

    paths = "a source or .npy lengths, on a disk or at a URL; several mix"
    parser.add_argument("paths", nargs="*", metavar="[NAME=]PATH", help=paths)

    add = group("data")
    by_name = partial(add, action=values.Joined)
    by_name("--features", type=values.names, metavar="A,B", help="to plan, or for a .npy's columns")
    add("--split", help="of a folder or data set")
    add("--pair", action="store_true", help="the paths are sides, each [SOURCE:]FEATURE=PATH")
    add("--tokens", action="store_true", help="a .npy holds token ids, and not lengths")
    by_name("--dtype", type=values.one_or_named(str), help="of flat token files without a header")
    by_name(
        "--split-at", type=numbers, metavar="ID", help="the id that ends a flat file's documents"
    )
    by_name("--bos", type=numbers, metavar="ID", help="start every sequence with this id")
    by_name("--eos", type=numbers, metavar="ID", help="end every sequence with this id")
    field = "take lengths from a number in each example"
    by_name("--length-field", type=values.names, metavar="[FEATURE=]FIELD", help=field)
    scale = "multiply that number, say by frames a second, and round up"
    by_name("--length-scale", type=values.one_or_named(float), metavar="N", help=scale)
    add("--cache-dir", metavar="PATH", help="where scans and copies are kept")
    by_name("--storage-option", type=values.setting, metavar="KEY=VALUE", help="for a URL's client")

    add = group("all plans")
    budget = "padded slots of one global step, or a schedule such as '0:4096 1000:8192'"
    add("--max-tokens", type=values.budget, metavar="N", help=budget)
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

    add = group("one example a row (bucket)")
    add("--max-shapes", type=values.count_or_none, metavar="K", help="default: 16; or 'none'")
    add("--length-multiple", type=numbers, metavar="N", help="pad to multiples of this")
    add("--quadratic-length", type=int, metavar="K", help="a row of length n costs n + n * n / K")
    add("--min-length", type=numbers, metavar="N", help="drop shorter examples")
    add("--max-length", type=numbers, metavar="N", help="default: the most the budget holds")

    add = group("several examples a row (pack and chunk)")
    add("--row-length", type=numbers, metavar="N", help="pack into rows of this length")
    add("--max-segments", type=int, metavar="K", help="the most examples in a row")
    add("--chunk", action="store_true", help="join the documents, and cut them into full rows")
    add("--overlap", type=int, metavar="K", help="tokens that one chunk shares with the next")

    add = group("mixtures")
    add("--weights", action=values.Joined, type=values.weights, metavar="W,W", help="or by NAME=W")
    add("--temperature", type=float, metavar="T", help="shares in proportion to size ** (1 / T)")
    add("--by", choices=["tokens", "examples"], help="what the shares are of (default: tokens)")

    add = group("a run that has begun")
    add("--load", metavar="FILE", help="a saved plan, in place of paths and options")
    add("--state", metavar="FILE", help="a state as JSON: show the run with its changes")

    add = group("the cost of reading from a bucket")
    add("--hosts", type=int, metavar="K", help="default: 1")
    add("--step-time", type=values.positive, metavar="SECONDS", help="to give rates a second")
    price = f"of a million requests (default: {DOLLARS_PER_MILLION_REQUESTS:.2f})"
    add("--request-price", type=values.positive, metavar="DOLLARS", help=price)
    add("--cache-limit", type=values.size, metavar="SIZE", help="a host's disk for each source")

    add = parser.add_argument_group("output").add_argument
    add("--step", type=int, action="append", metavar="N", help="list a step's documents")
    add("--shards", type=int, metavar="K", help="show this many shards' balance only")
    add("--compare", action="store_true", help="set other ways to batch beside this one")
    add("--plot", metavar="FILE", help="draw the plan into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object instead of text")


def chosen(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of these flags that were given."""
    return {name: value for name, value in vars(arguments).items() if name in names}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

"""`agnoload plan`: see a plan before training on it."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from agnoload.checks import PerFeature
from agnoload.cli.plan import text as plan_text
from agnoload.cli.plan.compare import compare, fitted
from agnoload.cli.plan.facts import cuts, length_facts, shard_balance
from agnoload.cli.plan.request import Request, load_lengths
from agnoload.extras import needs_extra
from agnoload.planning.inputs.mixture import mix
from agnoload.planning.inputs.schedule import Schedule

EXAMPLES = """N is one number, or one for each feature: inputs=4096,targets=2048.

examples:
  agnoload plan wmt --max-tokens 25000 --row-multiple 8 --compare --plot plan.png
  agnoload plan lengths.npy --max-tokens 65536 --row-length 2048 --too-long split --json
  agnoload plan web='web/*.parquet' books=books.idx --weights 3,1 --max-tokens 65536
"""

_SHARED = (
    *("max_tokens", "row_multiple", "max_rows", "too_long", "keep_last", "remainder"),
    *("shuffle", "seed", "num_epochs", "num_steps"),
)
_BUCKET_ONLY = ("max_shapes", "length_multiple", "quadratic_length", "min_length", "max_length")
_PACK_ONLY = ("row_length", "max_segments")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="show the steps that a budget gives",
        description="Plan steps from lengths, and show their shapes, density and balance.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)

    def planner_group(title: str) -> Any:
        # An option that is not given is not passed on, so the defaults are the planners' own.
        return parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument

    add = parser.add_argument
    add("paths", nargs="+", metavar="[NAME=]PATH", help="a source or .npy lengths; several mix")
    add("--features", metavar="A,B", help="the features to plan, or names for a .npy's columns")
    add("--split", help="of a folder or data set")

    add = planner_group("all plans")
    budget = "padded slots of one global step, or a schedule such as '0:4096 1000:8192'"
    add("--max-tokens", type=_budget, required=True, metavar="N", help=budget)
    units = ["steps", "examples", "tokens"]
    add("--schedule-unit", choices=units, default="steps", help="what a schedule counts")
    add("--row-multiple", type=int, metavar="K", help="devices times microbatches")
    add("--max-rows", type=int, metavar="K", help="the most rows of a global step")
    add("--too-long", choices=["error", "drop", "truncate", "split"], help="default: error")
    add("--keep-last", action="store_true", help="a truncated example keeps its last token")
    add("--remainder", choices=["pad", "drop"], help="default: pad")
    add("--shuffle", action=argparse.BooleanOptionalAction, help="default: shuffle")
    add("--seed", type=int, metavar="K", help="default: 0")
    add("--num-epochs", type=int, metavar="K", help="default: 1")
    add("--num-steps", type=int, metavar="K", help="the length of the run, instead of epochs")

    add = planner_group("one example a row (bucket)")
    add("--max-shapes", type=_count_or_none, metavar="K", help="default: 16; 'none' for no cap")
    add("--length-multiple", type=_per_feature, metavar="N", help="pad to multiples of this")
    add("--quadratic-length", type=int, metavar="K", help="a row of length n costs n + n * n / K")
    add("--min-length", type=_per_feature, metavar="N", help="drop shorter examples")
    add("--max-length", type=_per_feature, metavar="N", help="default: the most the budget holds")

    add = planner_group("several examples a row (pack)")
    add("--row-length", type=_per_feature, metavar="N", help="pack into rows of this length")
    add("--max-segments", type=int, metavar="K", help="the most examples in a row")

    add = parser.add_argument_group("mixtures").add_argument
    add("--weights", type=_weights, metavar="W,W", help="shares, in order or as NAME=W")
    add("--temperature", type=float, metavar="T", help="shares in proportion to size ** (1 / T)")
    add("--by", choices=["tokens", "examples"], help="what the shares are of (default: tokens)")

    add = parser.add_argument_group("output").add_argument
    add("--shards", type=int, metavar="K", help="show this many shards' balance only")
    add("--compare", action="store_true", help="set other ways to batch beside this one")
    add("--plot", metavar="FILE", help="draw the plan into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object instead of text")


def _numbers(text: str, kind: Callable[[str], Any]) -> Any:
    """From "1,2" a list, and from "a=1,b=2" a dict."""
    parts = [part.strip().rpartition("=") for part in text.split(",")]
    names = [name for name, _, _ in parts]
    try:
        numbers = [kind(number) for _, _, number in parts]
    except ValueError:
        numbers = []
    if not numbers or (any(names) and len(set(names) - {""}) < len(names)):
        what = "whole numbers" if kind is int else "numbers"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}, each with its own NAME= or none")
    return dict(zip(names, numbers, strict=True)) if any(names) else numbers


def _per_feature(text: str) -> PerFeature:
    numbers: dict[str, int] | list[int] = _numbers(text, int)
    if isinstance(numbers, list) and len(numbers) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one number, nor like inputs=8,targets=4")
    return numbers[0] if isinstance(numbers, list) else numbers


def _budget(text: str) -> PerFeature | str:
    return text if ":" in text and "=" not in text else _per_feature(text)


def _weights(text: str) -> Any:
    return _numbers(text, float)


def _count_or_none(text: str) -> int | None:
    if text.lower() != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor 'none'")
    return int(text) if text.isdecimal() else None


def _request(arguments: argparse.Namespace) -> Request:
    given = vars(arguments)
    options = {name: given[name] for name in _SHARED + _BUCKET_ONLY + _PACK_ONLY if name in given}
    packed = "row_length" in options
    if wrong := [name for name in (_BUCKET_ONLY if packed else _PACK_ONLY) if name in options]:
        cause = "--row-length packs into one shape" if packed else "only --row-length packs"
        raise ValueError(f"--{wrong[0].replace('_', '-')} does not apply: {cause}. Leave it out.")
    if isinstance(options["max_tokens"], str):
        options["max_tokens"] = Schedule(options["max_tokens"], unit=arguments.schedule_unit)
    shares = {name: given[name] for name in ("weights", "temperature", "by")}
    if len(arguments.paths) == 1 and (wrong := [k for k, v in shares.items() if v is not None]):
        raise ValueError(f"--{wrong[0]} is for a mixture, but there is one path. Pass several.")
    features = None if arguments.features is None else arguments.features.split(",")
    sources = load_lengths(arguments.paths, features, arguments.split)
    lengths = mix(sources, **shares) if len(sources) > 1 else next(iter(sources.values()))
    return Request(sources, lengths, options)


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        with needs_extra("plot"):
            from agnoload.cli.plan import plot as plan_plot
        plan_plot.check_path(arguments.plot)

    def show(lines: list[str]) -> None:
        if not arguments.json:
            print("\n".join(lines), flush=True)

    request = _request(arguments)
    facts: dict[str, Any] = {"lengths": length_facts(request), "cuts": cuts(request)}
    # Before planning, which may refuse long examples: these tables help to choose the limit.
    show(plan_text.lengths(facts["lengths"]) + plan_text.cuts(facts["cuts"]))
    plan = request.plan()
    report = plan.report()
    facts["balance"] = shard_balance(plan, request.row_multiple, arguments.shards)
    show(["", repr(report), *plan_text.balance(facts["balance"])])
    schemes = compare(request, plan) if arguments.compare else []
    if schemes:
        facts["compare"] = [asdict(scheme) for scheme in schemes]
        show(plan_text.comparison(schemes))
    if arguments.plot:
        schemes = schemes or compare(request, plan)
        curve = [fitted(request, count) for count in (1, 2, 3, 6, 12)]
        plan_plot.draw(arguments.plot, request, plan, schemes + curve)
    if arguments.json:
        print(json.dumps({**asdict(report), **facts}, indent=2))

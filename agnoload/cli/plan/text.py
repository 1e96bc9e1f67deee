"""The tables that `agnoload plan` prints."""

from typing import Any

from agnoload.cli.plan.compare import Scheme
from agnoload.planning.report import table


def _section(title: str, header: list[str], rows: list[list[str]]) -> list[str]:
    return ["", title, *table(header, rows)[1:]] if rows else []


def lengths(facts: dict[str, dict[str, Any]]) -> list[str]:
    rows = [
        [feature, *(f"{n:,.1f}" if isinstance(n, float) else f"{n:,}" for n in figures.values())]
        for feature, figures in facts.items()
    ]
    return _section("lengths", ["feature", *next(iter(facts.values()))], rows)[1:]


def cuts(facts: list[dict[str, Any]]) -> list[str]:
    def limit(cut: dict[str, Any]) -> str:
        numbers = list(cut["max_length"].values())
        shown = numbers if len(set(numbers)) > 1 else numbers[:1]
        return ("given: " if cut["given"] else "") + " / ".join(f"{number:,}" for number in shown)

    shares = ("share_of_examples", "tokens_lost_by_truncate", "tokens_lost_by_drop")
    return _section(
        "what max_length would cut",
        ["max_length", "examples", "share", "tokens, if truncated", "if dropped"],
        [[limit(cut), f"{cut['examples']:,}", *(f"{cut[k]:.2%}" for k in shares)] for cut in facts],
    )


def balance(facts: list[dict[str, Any]]) -> list[str]:
    if facts[-1]["shards"] == 1:
        return ["", "shard balance: one shard. Pass --row-multiple to see it for several."]
    keys = [f"{load}_excess{worst}" for load in ("tokens", "attention") for worst in ("", "_worst")]
    rows = [
        [
            str(entry["shards"]),
            f"{min(entry['tokens_per_step']):,.0f} to {max(entry['tokens_per_step']):,.0f}",
            *(f"+{entry[key]:.1%}" for key in keys),
            f"{entry['steps_with_empty_shard']:,}",
        ]
        for entry in facts
    ]
    steps = f"{facts[0]['steps_measured']:,}{' sampled' * facts[0]['sampled']} steps"
    return _section(
        f"shard balance: a step's busiest shard above the mean, over {steps}",
        [
            "shards",
            "tokens a shard",
            "tokens",
            "worst",
            "attention",
            "worst",
            "steps with one empty",
        ],
        rows,
    )


def comparison(schemes: list[Scheme]) -> list[str]:
    rows = [
        [
            s.name,
            f"{s.shapes:,}{'+' * s.sampled}",
            f"{s.steps:,}",
            f"{'~' * s.sampled}{s.density:.1%}",
            *(f"{number:,.0f}" for number in (s.tokens_per_step, s.dropped, s.truncated)),
        ]
        for s in schemes
        if not s.error
    ]
    header = ["scheme", "shapes", "steps", "density", "tokens a step", "dropped", "cut"]
    refused = [f"  {s.name}: not possible. {s.error}" for s in schemes if s.error]
    return _section("compared under the same budget", header, rows) + refused

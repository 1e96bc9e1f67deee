"""The tables that `agnoload plan` prints."""

from typing import Any

from agnoload.cli.plan.compare import Scheme
from agnoload.memory.sizes import format_bytes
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


def documents(step: dict[str, Any]) -> list[str]:
    shape = ", ".join(
        f"{rows:,} x {length:,} {name}" for name, (rows, length) in step["shape"].items()
    )
    lines = ["", f"step {step['step']:,}: epoch {step['epoch']:,}, {shape}"]
    for name, entries in step["sources"].items():
        rows = [
            [str(entry["example"]), str(entry["pass"]), str(entry["row"])]
            + [f"{start}:{stop} of {whole}" for start, stop, whole in entry["ranges"].values()]
            for entry in entries
        ]
        tokens = sum(stop - start for e in entries for start, stop, _ in e["ranges"].values())
        examples = len({entry["example"] for entry in entries})
        title = f"{name}: {tokens:,} tokens from {examples:,} document{'s' * (examples != 1)}"
        lines += _section(title, ["example", "pass", "row", *step["shape"]], rows)
    return lines


def cost(facts: dict[str, Any]) -> list[str]:
    def row(name: str, figures: dict[str, float]) -> list[str]:
        requests = figures["requests"]
        return [name, f"{requests:,.{int(requests < 100)}f}", format_bytes(round(figures["bytes"]))]

    rows = [row("a step, each host", facts["host_step"]), row("a step, all hosts", facts["step"])]
    if "second" in facts:
        rows.append(row("a second, all hosts", facts["second"]))
    rows += [row("once, all hosts", facts["once"]), row("the run", facts["run"])]
    hosts = f"{facts['hosts']:,} host{'s' * (facts['hosts'] != 1)}"
    lines = _section(f"reading from a bucket, on {hosts}", ["", "requests", "bytes"], rows)
    for way, words in [("ranges", "read by range"), ("cached", "fetched once by each host")]:
        if names := [name for name, source in facts["sources"].items() if source["read"] == way]:
            lines.append(f"  {words}: {', '.join(names)}")
    lines.append(
        f"  The requests cost ${facts['dollars']:,.2f}, at ${facts['dollars_per_million']:.2f} a "
        "million. Bytes are free within one region."
    )
    return lines + [f"  {note}" for note in facts["notes"]]

"""The sections of `agnoload plan` that a plan's report lacks: lengths, cuts, balance, documents.

Each function gives a section's lines, and the same figures for `--json`.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.cli.plan.flags import Request
from agnoload.core.checks import per_feature
from agnoload.core.ragged import offsets_of
from agnoload.planning.plan import Plan
from agnoload.planning.report import table
from agnoload.planning.step import Step, check_shard, rows_of

PERCENTILES = ("50", "90", "99", "99.9")
MOST_STEPS = 1000
_MOST_CUTS = 4


class Section(NamedTuple):
    """A part of the output: as text, and as keys of the JSON object."""

    lines: list[str]
    facts: dict[str, object]


def sample_steps(
    plan: Plan, stop: int | None = None, most: int = MOST_STEPS, start: int = 0
) -> Iterator[Step]:
    """The steps from `start` to `stop`. If they are over `most`, that many, spread evenly."""
    stop = len(plan) if stop is None else stop
    count = min(stop - start, most)
    edges = np.array([start + k * (stop - start) // count for k in range(count + 1)])
    # Each is drawn at random, since shapes come at even intervals that a fixed stride could match.
    return (plan[number] for number in np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def titled(title: str, header: list[str], rows: list[list[str]]) -> list[str]:
    """The lines of a table under a title, or none if it has no rows."""
    return ["", title, *table(header, rows)[1:]] if rows else []


def lengths(request: Request) -> Section:
    """Each feature's lengths in figures. At least 90% of the examples are no longer than p90."""
    facts: dict[str, dict[str, float]] = {}
    for feature, (values, counts) in request.histograms.items():
        ends, tokens = np.cumsum(counts), int(values @ counts)
        examples = int(ends[-1])
        ranks = [math.ceil(Fraction(share) * examples / 100) for share in PERCENTILES]
        found = values[ends.searchsorted(ranks)].tolist()
        facts[feature] = {
            "examples": examples,
            "tokens": tokens,
            "mean": tokens / examples,
            "min": int(values[0]),
            **{f"p{share}": length for share, length in zip(PERCENTILES, found, strict=True)},
            "max": int(values[-1]),
        }
    rows = [
        [feature, *(f"{n:,.1f}" if isinstance(n, float) else f"{n:,}" for n in figures.values())]
        for feature, figures in facts.items()
    ]
    lines = titled("lengths", ["feature", *facts[feature]], rows)[1:]
    return Section(lines, {"lengths": facts})


def cuts(request: Request) -> Section:
    """What the given limit, and the powers of two just under the longest example, would cut."""
    if request.cuts_anywhere:
        return Section([], {"cuts": []})
    features = request.features
    longest = [int(values[-1]) for values, _ in request.histograms.values()]
    powers = [2**k for k in range(max(max(longest) - 1, 0).bit_length())][-_MOST_CUTS:]
    limits, given = {(power,) * len(features) for power in powers}, None
    if request.limit is not None:
        name = "row_length" if "row_length" in request.options else "max_length"
        given = per_feature(name, request.limit, features, default=longest)
        limits.add(given)
    facts, rows = [], []
    for limit in sorted(limits):
        by_feature = dict(zip(features, limit, strict=True))
        examples, shares = _cut(request, by_feature)
        is_given = limit == given
        facts.append({"max_length": by_feature, "examples": examples, **shares, "given": is_given})
        shown = " / ".join(f"{number:,}" for number in (limit if len({*limit}) > 1 else limit[:1]))
        figures = [f"{examples:,}", *(f"{share:.2%}" for share in shares.values())]
        rows.append(["given: " * is_given + shown, *figures])
    header = ["max_length", "examples", "share", "tokens, if truncated", "if dropped"]
    return Section(titled("what max_length would cut", header, rows), {"cuts": facts})


def _cut(request: Request, limit: dict[str, int]) -> tuple[int, dict[str, float]]:
    """The examples that are over a limit, and what shares of the whole it would lose."""
    examples = dropped = truncated = tokens = 0
    for source in request.sources.values():
        over = np.logical_or.reduce([source[feature] > most for feature, most in limit.items()])
        examples += int(np.count_nonzero(over))
        dropped += sum(int(column.sum(where=over, dtype=np.int64)) for column in source.values())
    for feature, (values, counts) in request.histograms.items():
        truncated += int(np.maximum(values - limit[feature], 0) @ counts)
        tokens += int(values @ counts)
    return examples, {
        "share_of_examples": examples / int(counts.sum()),
        "tokens_lost_by_truncate": truncated / max(tokens, 1),
        "tokens_lost_by_drop": dropped / max(tokens, 1),
    }


def shard_balance(plan: Plan, shards: int | None) -> Section:
    """How far a step's busiest shard is above its mean, in real tokens and in squared lengths."""
    rows = [rows_of(shape) for shape in plan.shapes]
    row_multiple = math.gcd(plan.outline.row_multiple, *rows)  # It may have changed in mid-run.
    counts = [2**k for k in range(1, row_multiple.bit_length()) if row_multiple % 2**k == 0]
    counts = sorted({*counts[-3:], row_multiple})
    if shards is not None:
        counts = [check_shard(0, shards, rows)[1]]
    loads = [_row_loads(step) for step in sample_steps(plan)]
    facts = [_balance(loads, count, len(plan)) for count in counts]
    steps = f"{len(loads):,}{' sampled' * (len(loads) < len(plan))} steps"
    excess = ["tokens", "worst", "attention", "worst"]
    lines = titled(
        f"shard balance: a step's busiest shard above the mean, over {steps}",
        ["shards", "tokens a shard", *excess, "steps with one empty"],
        [
            [
                str(each["shards"]),
                f"{min(each['tokens_per_step']):,.0f} to {max(each['tokens_per_step']):,.0f}",
                *(f"+{share:.1%}" for name, share in each.items() if "excess" in name),
                f"{each['steps_with_empty_shard']:,}",
            ]
            for each in facts
        ],
    )
    if counts[-1] == 1:
        lines = ["", "shard balance: one shard. Pass --row-multiple to see it for several."]
    return Section(lines, {"balance": facts})


def _row_loads(step: Step) -> NDArray[np.float64]:
    """Examples, tokens and squared lengths, as [3, rows]."""
    lengths = np.array(list(step.lengths.values()), np.float64)
    weights = (None, lengths.sum(axis=0), np.square(lengths).sum(axis=0))
    return np.array([np.bincount(step.rows, each, step.num_rows) for each in weights])


def _balance(loads: list[NDArray[np.float64]], count: int, steps: int) -> dict[str, Any]:
    """The excess over the mean among `count` shards: on average, and in the worst step."""
    by_shard = np.array([load.reshape(3, count, -1).sum(axis=2) for load in loads])
    busiest, mean = by_shard.max(axis=2), by_shard.mean(axis=2)
    excess = np.divide(busiest - mean, mean, out=np.zeros_like(mean), where=mean > 0)
    return {
        "shards": count,
        "steps_measured": len(loads),
        "sampled": len(loads) < steps,
        "tokens_per_step": by_shard[:, 1].mean(axis=0).tolist(),
        "tokens_excess": float(excess[:, 1].mean()),
        "tokens_excess_worst": float(excess[:, 1].max()),
        "attention_excess": float(excess[:, 2].mean()),
        "attention_excess_worst": float(excess[:, 2].max()),
        "steps_with_empty_shard": int((by_shard[:, 0] == 0).any(axis=1).sum()),
    }


def documents(plan: Plan, numbers: Sequence[int], names: Sequence[str]) -> Section:
    """What the steps with these numbers hold. `names` are those of the plan's sources."""
    steps = [_documents(plan, number, names) for number in numbers]
    return Section([line for step in steps for line in _document_lines(step)], {"documents": steps})


def _documents(plan: Plan, number: int, names: Sequence[str]) -> dict[str, Any]:
    """What one step holds, by source. `example` counts within a source, and `id` through all."""
    if not 0 <= number < len(plan):
        raise ValueError(
            f"--step {number} is not in this plan, whose steps are 0 to {len(plan) - 1:,}. For a "
            "later one, raise --num-epochs or --num-steps."
        )
    step, firsts = plan[number], offsets_of(np.array(plan.outline.source_sizes))
    sources: dict[str, list[object]] = {names[source]: [] for source in np.unique(step.sources)}
    ranges = {
        name: np.column_stack([starts, starts + step.lengths[name], step.source_lengths[name]])
        for name, starts in step.starts.items()
    }
    for k in np.lexsort((step.starts[plan.features[0]], step.indices)):
        sources[names[step.sources[k]]].append(
            {
                "example": int(step.indices[k] - firsts[step.sources[k]]),
                "id": int(step.indices[k]),
                "pass": int(step.passes[k]),
                "row": int(step.rows[k]),
                "ranges": {name: table[k].tolist() for name, table in ranges.items()},
            }
        )
    return {"step": number, "epoch": step.epoch, "shape": step.shape, "sources": sources}


def _document_lines(step: dict[str, Any]) -> list[str]:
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
        lines += titled(title, ["example", "pass", "row", *step["shape"]], rows)
    return lines

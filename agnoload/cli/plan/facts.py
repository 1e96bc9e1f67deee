"""Figures for `agnoload plan` that a plan's report lacks: lengths, cuts, balance, documents."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from agnoload.cli.plan.request import Request
from agnoload.core.checks import per_feature
from agnoload.core.ragged import offsets_of
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step, check_shard, rows_of

PERCENTILES = ("50", "90", "99", "99.9")
MOST_STEPS = 1000
_MOST_CUTS = 4


def sample_steps(
    plan: Plan, stop: int | None = None, most: int = MOST_STEPS, start: int = 0
) -> Iterator[Step]:
    """The steps from `start` to `stop`. If they are over `most`, that many, spread evenly."""
    stop = len(plan) if stop is None else stop
    count = min(stop - start, most)
    edges = np.array([start + k * (stop - start) // count for k in range(count + 1)])
    # Each is drawn at random, since shapes come at even intervals that a fixed stride could match.
    return (plan[number] for number in np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def length_facts(request: Request) -> dict[str, dict[str, Any]]:
    """Each feature's lengths in figures. At least 90% of the examples are no longer than p90."""
    facts = {}
    for feature, (values, counts) in request.histograms.items():
        ends, tokens = np.cumsum(counts), int(values @ counts)
        examples = int(ends[-1])
        ranks = [math.ceil(Fraction(share) * examples / 100) for share in PERCENTILES]
        lengths = values[ends.searchsorted(ranks)].tolist()
        facts[feature] = {
            "examples": examples,
            "tokens": tokens,
            "mean": tokens / examples,
            "min": int(values[0]),
            **{f"p{share}": length for share, length in zip(PERCENTILES, lengths, strict=True)},
            "max": int(values[-1]),
        }
    return facts


def cuts(request: Request) -> list[dict[str, Any]]:
    """What the given limit, and the powers of two just under the longest example, would cut."""
    if request.cuts_anywhere:
        return []
    features = request.features
    longest = [int(values[-1]) for values, _ in request.histograms.values()]
    powers = [2**k for k in range(max(max(longest) - 1, 0).bit_length())][-_MOST_CUTS:]
    limits, given = {(power,) * len(features) for power in powers}, None
    if request.limit is not None:
        name = "row_length" if "row_length" in request.options else "max_length"
        given = per_feature(name, request.limit, features, default=longest)
        limits.add(given)
    return [
        {**_cut(request, dict(zip(features, limit, strict=True))), "given": limit == given}
        for limit in sorted(limits)
    ]


def _cut(request: Request, limit: dict[str, int]) -> dict[str, Any]:
    examples = dropped = truncated = tokens = 0
    for source in request.sources.values():
        over = np.logical_or.reduce([source[feature] > most for feature, most in limit.items()])
        examples += int(np.count_nonzero(over))
        dropped += sum(int(column.sum(where=over, dtype=np.int64)) for column in source.values())
    for feature, (values, counts) in request.histograms.items():
        truncated += int(np.maximum(values - limit[feature], 0) @ counts)
        tokens += int(values @ counts)
    return {
        "max_length": limit,
        "examples": examples,
        "share_of_examples": examples / int(counts.sum()),
        "tokens_lost_by_truncate": truncated / max(tokens, 1),
        "tokens_lost_by_drop": dropped / max(tokens, 1),
    }


def shard_balance(plan: Plan, shards: int | None) -> list[dict[str, Any]]:
    """How far a step's busiest shard is above its mean, in real tokens and in squared lengths."""
    rows = [rows_of(shape) for shape in plan.shapes]
    row_multiple = math.gcd(plan.outline.row_multiple, *rows)  # It may have changed in mid-run.
    counts = [2**k for k in range(1, row_multiple.bit_length()) if row_multiple % 2**k == 0]
    counts = sorted({*counts[-3:], row_multiple})
    if shards is not None:
        counts = [check_shard(0, shards, rows)[1]]
    loads = [_row_loads(step) for step in sample_steps(plan)]
    return [_balance(loads, count, len(plan)) for count in counts]


def _row_loads(step: Step) -> Any:
    """Examples, tokens and squared lengths, as [3, rows]."""
    lengths = np.array(list(step.lengths.values()), np.float64)
    weights = (None, lengths.sum(axis=0), np.square(lengths).sum(axis=0))
    return np.array([np.bincount(step.rows, each, step.num_rows) for each in weights])


def _balance(loads: list[Any], count: int, steps: int) -> dict[str, Any]:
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


def documents(plan: Plan, number: int, names: Sequence[str]) -> dict[str, Any]:
    """What one step holds, by source. `example` counts within a source, and `id` through all."""
    if not 0 <= number < len(plan):
        raise ValueError(
            f"--step {number} is not in this plan, whose steps are 0 to {len(plan) - 1:,}. For a "
            "later one, raise --num-epochs or --num-steps."
        )
    step, firsts = plan[number], offsets_of(np.array(plan.outline.source_sizes))
    sources: dict[str, list[Any]] = {names[source]: [] for source in np.unique(step.sources)}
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

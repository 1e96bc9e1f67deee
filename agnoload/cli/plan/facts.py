"""Figures for `agnoload plan` that a plan's report lacks: lengths, cuts and balance."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from agnoload.checks import per_feature
from agnoload.cli.plan.request import Request
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step, check_shard, rows_of

PERCENTILES = ("50", "90", "99", "99.9")
MOST_STEPS = 1000
_MOST_CUTS = 4


def sample_steps(plan: Plan, stop: int | None = None, most: int = MOST_STEPS) -> Iterator[Step]:
    """The steps before `stop`, or where there are too many, one from each of `most` stretches."""
    stop = len(plan) if stop is None else stop
    count = min(stop, most)
    edges = np.array([k * stop // count for k in range(count + 1)])
    # At random, since a fixed stride could fall in with the even spread of the shapes.
    return (plan[number] for number in np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def length_facts(request: Request) -> dict[str, dict[str, Any]]:
    """By feature. A percentile is the least length that so many examples do not exceed."""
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


def shard_balance(plan: Plan, row_multiple: int, shards: int | None) -> list[dict[str, Any]]:
    """How far a step's busiest shard is above its mean, in real tokens and in squared lengths."""
    counts = [2**k for k in range(1, row_multiple.bit_length()) if row_multiple % 2**k == 0]
    counts = sorted({*counts[-3:], row_multiple})
    if shards is not None:
        rows = [rows_of(shape) for shape in plan.shapes]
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

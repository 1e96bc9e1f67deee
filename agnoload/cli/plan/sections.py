"""The sections of `agnoload plan` that a plan's report lacks, as lines and as figures for JSON."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload import Plan, bucket, chunk, pack
from agnoload.cli.plan.request import Data, Request, taken_by
from agnoload.core.checks import per_feature
from agnoload.core.ragged import offsets_of
from agnoload.planning.report import table
from agnoload.planning.step import Step, check_shard, rows_of
from agnoload.ports import tensor2tensor

_PERCENTILES = ("50", "90", "99", "99.9")
_SHAPE_COUNTS = (4, 8, 16, 32)
_RUN_OPTIONS = ("remainder", "shuffle", "seed", "ordering", "num_epochs", "num_steps", "too_long")
_MOST_STEPS = 1000
_MOST_CUTS = 4


class Section(NamedTuple):
    """A part of the output: as text, and as keys of the JSON object."""

    lines: list[str]
    facts: dict[str, object]


def sample_steps(plan: Plan, steps: range | None = None, most: int = _MOST_STEPS) -> Iterator[Step]:
    """These steps, or all. If they are over `most`, that many, spread evenly."""
    steps = range(len(plan)) if steps is None else steps
    count = min(len(steps), most)
    edges = np.array([steps.start + k * len(steps) // count for k in range(count + 1)])
    # Each is drawn at random, since shapes come at even intervals that a fixed stride could match.
    return (plan[number] for number in np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def titled(title: str, header: list[str], rows: list[list[str]]) -> list[str]:
    """The lines of a table under a title, or none if it has no rows."""
    return ["", title, *table(header, rows)[1:]] if rows else []


def paths(sources: Mapping[str, Data]) -> str:
    """What each path was taken for."""
    if len(sources) == 1:
        return next(iter(sources.values())).description
    lines = (f"\n  {name} is {data.description}" for name, data in sources.items())
    return f"A mixture of {len(sources)} sources:" + "".join(lines)


def lengths(request: Request, of_files: bool, names: Sequence[str]) -> Section:
    """Each feature's lengths in figures. At least 90% of the examples are no longer than p90."""
    facts, rows = {}, []
    for feature, (values, counts) in request.histograms.items():
        examples, tokens = int(counts.sum()), int(values @ counts)
        ranks = {f"p{share}": math.ceil(Fraction(share) * examples / 100) for share in _PERCENTILES}
        facts[feature] = row = {"examples": examples, "tokens": tokens, "mean": tokens / examples}
        for name, rank in {"min": 1, **ranks, "max": examples}.items():
            row[name] = int(values[counts.cumsum().searchsorted(rank)])
        rows.append([feature, *(f"{round(number, 1):,}" for number in row.values())])
    added = ", ".join(name for name in names if name not in request.sources)
    title = "lengths" + f", before the run adds {added}" * bool(added)
    title += ", with each concatenated file as one example" * of_files
    return Section(titled(title, ["feature", *row], rows), {"lengths": facts})


def cuts(request: Request) -> Section:
    """What the given limit, and the powers of two just under the longest example, would cut."""
    if request.planner.func is chunk:
        return Section([], {"cuts": []})
    features, histograms = request.features, request.histograms
    longest = [int(values[-1]) for values, _ in histograms.values()]
    powers = [2**k for k in range(max(max(longest) - 1, 0).bit_length())][-_MOST_CUTS:]
    limits, given = {(power,) * len(features) for power in powers}, None
    if request.limit is not None:
        name = "max_length" if request.planner.func is bucket else "row_length"
        limits.add(given := per_feature(name, request.limit, features, default=longest))
    tokens = max(sum(int(values @ counts) for values, counts in histograms.values()), 1)
    facts, rows = [], []
    for limit in sorted(limits):
        most, examples, dropped = dict(zip(features, limit, strict=True)), 0, 0
        for source in request.sources.values():
            over = np.logical_or.reduce([source[name] > most[name] for name in features])
            examples += int(np.count_nonzero(over))
            dropped += sum(int(each.sum(where=over, dtype=np.int64)) for each in source.values())
        truncated = sum(int(np.maximum(v - most[f], 0) @ n) for f, (v, n) in histograms.items())
        shares = {
            "share_of_examples": examples / int(histograms[features[0]][1].sum()),
            "tokens_lost_by_truncate": truncated / tokens,
            "tokens_lost_by_drop": dropped / tokens,
        }
        facts.append({"max_length": most, "examples": examples, **shares, "given": limit == given})
        shown = " / ".join(f"{number:,}" for number in (limit if len({*limit}) > 1 else limit[:1]))
        figures = [f"{examples:,}", *(f"{share:.2%}" for share in shares.values())]
        rows.append(["given: " * (limit == given) + shown, *figures])
    header = ["max_length", "examples", "share", "tokens, if truncated", "if dropped"]
    return Section(titled("what max_length would cut", header, rows), {"cuts": facts})


def shard_balance(plan: Plan, shards: int | None) -> Section:
    """How far a step's busiest shard is above its mean, in real tokens and in squared lengths."""
    sizes = [rows_of(shape) for shape in plan.shapes]
    multiple = math.gcd(plan.outline.row_multiple, *sizes)  # It may have changed in mid-run.
    halves = [2**k for k in range(1, multiple.bit_length()) if multiple % 2**k == 0]
    counts = {*halves[-3:], multiple} if shards is None else {check_shard(0, shards, sizes)[1]}
    loads, facts, rows = [_row_loads(step) for step in sample_steps(plan)], [], []
    is_sampled = len(loads) < len(plan)
    for count in sorted(counts):
        examples, *work = np.stack([load.reshape(3, count, -1).sum(axis=2) for load in loads], 1)
        excess: dict[str, float] = {}
        for name, load in zip(("tokens", "attention"), work, strict=True):
            shares = np.maximum(load.max(axis=1) * count / load.sum(axis=1).clip(1) - 1, 0)
            excess |= {f"{name}_excess": shares.mean(), f"{name}_excess_worst": shares.max()}
        tokens, empty = work[0].mean(axis=0).tolist(), int((examples == 0).any(axis=1).sum())
        sample = {"shards": count, "steps_measured": len(loads), "sampled": is_sampled}
        facts.append(
            sample | {"tokens_per_step": tokens, **excess, "steps_with_empty_shard": empty}
        )
        span = f"{min(tokens):,.0f} to {max(tokens):,.0f}"
        rows.append([str(count), span, *(f"+{x:.1%}" for x in excess.values()), f"{empty:,}"])
    steps = f"{len(loads):,}{' sampled' * is_sampled} steps"
    title = f"shard balance: a step's busiest shard above the mean, over {steps}"
    header = ["shards", "tokens a shard", "tokens", "worst", "attention", "worst"]
    lines = titled(title, [*header, "steps with one empty"], rows)
    if counts == {1}:
        lines = ["", "shard balance: one shard. Pass --row-multiple to see it for several."]
    return Section(lines, {"balance": facts})


def _row_loads(step: Step) -> NDArray[np.float64]:
    """Examples, tokens and squared lengths, as [3, rows]."""
    lengths = np.array(list(step.lengths.values()), np.float64)
    weights = (None, lengths.sum(axis=0), np.square(lengths).sum(axis=0))
    return np.array([np.bincount(step.rows, each, step.num_rows) for each in weights])


def documents(
    plan: Plan, numbers: Sequence[int], names: Sequence[str], data: Mapping[str, Data]
) -> Section:
    """What these steps hold, by source. `example` counts within a source, and `id` through all."""
    firsts, lines, facts = offsets_of(np.array(plan.outline.source_sizes)), [], []
    joined = {name: d.source for name, d in data.items() if d.source and d.source.is_concatenated}
    for number in numbers:
        step, sources = step_of(plan, number), {}
        shape = ", ".join(f"{rows:,} x {width:,} {f}" for f, (rows, width) in step.shape.items())
        lines += ["", f"step {number:,}: epoch {step.epoch:,}, {shape}"]
        order = np.lexsort((step.starts[plan.features[0]], step.indices))
        ranges = {
            name: np.column_stack([starts, starts + step.lengths[name], step.source_lengths[name]])
            for name, starts in step.starts.items()
        }
        for source in np.unique(step.sources):
            own, entries, rows = order[step.sources[order] == source], [], []
            files = joined.get(names[source])
            for k in own:
                index, spans = int(step.indices[k]), {f: ranges[f][k].tolist() for f in ranges}
                place = {"example": index - int(firsts[source]), "pass": int(step.passes[k])}
                place["row"] = int(step.rows[k])
                file = {"file": files.locate(place["example"])} if files else {}
                entries.append({**place, "id": index, "ranges": spans, **file})
                shown = (f"{start}:{stop} of {whole}" for start, stop, whole in spans.values())
                rows.append([*map(str, place.values()), *shown, *file.values()])
            tokens = sum(each[own].sum() for each in step.lengths.values())
            count, sources[names[source]] = len(set(step.indices[own])), entries
            unit = ("file" if files else "document") + "s" * (count > 1)
            title = f"{names[source]}: {tokens:,} tokens from {count:,} {unit}"
            lines += titled(title, [*place, *ranges, *file], rows)
        facts.append({"step": number, "epoch": step.epoch, "shape": step.shape, "sources": sources})
    return Section(lines, {"documents": facts})


def step_of(plan: Plan, number: int) -> Step:
    if not 0 <= number < len(plan):
        raise ValueError(
            f"--step is {number}, and the plan has the steps 0 to {len(plan) - 1:,}. For a later "
            "one, plan more epochs or steps."
        )
    return plan[number]


# Other ways to batch the same lengths under the same budget


class Scheme(NamedTuple):
    """A way to batch, and its figures.

    Attributes:
        kind: which mark it gets in the plot.
        sampled: whether `shapes` and `density` are from a sample of the steps. There may then be
            more shapes.
        error: why it is not possible. It then has no figures.
    """

    kind: str
    name: str
    shapes: int | None = None
    steps: int | None = None
    density: float | None = None
    tokens_per_step: float | None = None
    dropped: int | None = None
    truncated: int | None = None
    sampled: bool = False
    error: str | None = None


def compare(request: Request, plan: Plan) -> list[Scheme]:
    """The figures of each scheme, and last those of `plan`, which `request` made."""
    widest = {name: max(shape[name][1] for shape in plan.shapes) for name in plan.features}
    options, devices = _options_for(bucket, request), plan.outline.row_multiple
    packing = {"row_length": widest, **_options_for(pack, request)}
    # Tensor2Tensor has one budget and one limit on length. A schedule's last budget is used.
    shortest = options.get("min_length", 0)
    t2t: dict[str, Any] = {name: options[name] for name in _RUN_OPTIONS if name in options} | {
        "batch_size": min(plan.outline.max_tokens) // devices,
        "shard_multiplier": devices,
        "max_length": max(widest.values()),
        "min_length": min(shortest.values()) if isinstance(shortest, dict) else shortest,
    }
    return [
        *_padded(request),
        _try("t2t", "Tensor2Tensor", lambda: tensor2tensor(request.lengths, **t2t)),
        *(fitted(request, count) for count in _SHAPE_COUNTS),
        _try("packed", "packed", lambda: pack(request.lengths, **packing)),
        _try("this", "this plan", lambda: plan),
    ]


def fitted(request: Request, count: int) -> Scheme:
    """The figures of `bucket` with at most `count` shapes."""
    return _try("fitted", f"{count} fitted shapes", lambda: _bucket(request, count))


def _options_for(planner: Callable[..., Plan], request: Request) -> dict[str, Any]:
    """Where the request loses no tokens of long documents, the other schemes must not either."""
    splitting = {"too_long": "split"} if request.planner.func is chunk else {}
    return taken_by(planner, request.planner.keywords | splitting)


def _bucket(request: Request, count: int) -> Plan:
    options = {**_options_for(bucket, request), "max_shapes": count, "max_length": request.limit}
    return bucket(request.lengths, **options)


def _try(kind: str, name: str, make: Callable[[], Plan]) -> Scheme:
    try:
        report = make().report()
    except ValueError as error:
        return Scheme(kind, name, error=str(error))
    tokens = sum(report.tokens.values()) / report.steps
    figures = (len(report.shapes), report.steps, report.density, tokens)
    return Scheme(kind, name, *figures, report.dropped, report.truncated)


def _padded(request: Request) -> list[Scheme]:
    """Batches of as many rows as the longest example allows, padded to it or to their own."""
    whole = fitted(request, 1)._replace(kind="padded", name="pad to longest in data")
    if whole.error:
        return [whole]
    plan, shapes, tokens, slots = _bucket(request, 1), set(), 0, 0
    for step in sample_steps(plan):
        widths = [int(lengths.max(initial=1)) for lengths in step.lengths.values()]
        shapes.add((step.num_rows, *widths))
        tokens, slots = tokens + sum(step.num_tokens.values()), slots + step.num_rows * sum(widths)
    own = whole._replace(kind="dynamic", name="pad to longest in batch", shapes=len(shapes))
    return [whole, own._replace(density=tokens / slots, sampled=len(plan) > _MOST_STEPS)]


def comparison(schemes: list[Scheme], is_changed: bool) -> Section:
    rows, notes = [], []
    for s in schemes:
        if s.error:
            notes.append(f"  {s.name}: not possible. {s.error}")
        else:
            shapes, density = f"{s.shapes:,}{'+' * s.sampled}", f"{'~' * s.sampled}{s.density:.1%}"
            counts = (f"{number:,.0f}" for number in (s.tokens_per_step, s.dropped, s.truncated))
            rows.append([s.name, shapes, f"{s.steps:,}", density, *counts])
    notes += ["  All are without the changes in the state or the config."] * is_changed
    header = ["scheme", "shapes", "steps", "density", "tokens a step", "dropped", "cut"]
    lines = titled("compared under the same budget", header, rows) + notes
    return Section(lines, {"compare": [scheme._asdict() for scheme in schemes]})

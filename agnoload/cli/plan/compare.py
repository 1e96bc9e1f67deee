"""Other ways to batch the same lengths under the same budget."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from agnoload.cli.plan.flags import Request, taken_by
from agnoload.cli.plan.sections import MOST_STEPS, Section, sample_steps, titled
from agnoload.planning.bucket import bucket
from agnoload.planning.pack import pack
from agnoload.planning.plan import Plan
from agnoload.ports import tensor2tensor

SHAPE_COUNTS = (4, 8, 16, 32)
_RUN_OPTIONS = ("remainder", "shuffle", "seed", "ordering", "num_epochs", "num_steps")


@dataclass(frozen=True)
class Scheme:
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
    # Rows of one length for each feature, which hold every example that the plan keeps whole.
    packing = {"row_length": widest, **_options_for(pack, request)}
    return [
        *_padded(request),
        _try("t2t", "Tensor2Tensor", lambda: _tensor2tensor(request, plan)),
        *(fitted(request, count) for count in SHAPE_COUNTS),
        _try("packed", "packed", lambda: pack(request.lengths, **packing)),
        _try("this", "this plan", lambda: plan),
    ]


def fitted(request: Request, count: int) -> Scheme:
    """The figures of `bucket` with at most `count` shapes."""
    return _try("fitted", f"{count} fitted shapes", lambda: _bucket(request, count))


def _options_for(planner: Callable[..., Plan], request: Request) -> dict[str, Any]:
    """Where the request loses no tokens of long documents, the other schemes must not either."""
    splitting = {"too_long": "split"} if request.cuts_anywhere else {}
    return taken_by(planner, {**request.options, **splitting})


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
    name = "pad to longest in data"
    try:
        plan = _bucket(request, 1)
    except ValueError as error:
        return [Scheme("padded", name, error=str(error))]
    whole, shapes, tokens, slots = _try("padded", name, lambda: plan), set(), 0, 0
    for step in sample_steps(plan):
        widths = [int(lengths.max(initial=1)) for lengths in step.lengths.values()]
        shapes.add((step.num_rows, *widths))
        tokens, slots = tokens + sum(step.num_tokens.values()), slots + step.num_rows * sum(widths)
    own = replace(whole, kind="dynamic", name="pad to longest in batch", shapes=len(shapes))
    return [whole, replace(own, density=tokens / slots, sampled=len(plan) > MOST_STEPS)]


def _tensor2tensor(request: Request, plan: Plan) -> Plan:
    """Its scheme has one budget and one limit on length. A schedule's last budget is used."""
    options, devices = _options_for(bucket, request), plan.outline.row_multiple
    longest = max(width for shape in plan.shapes for _, width in shape.values())
    shortest = options.get("min_length", 0)
    return tensor2tensor(
        request.lengths,
        batch_size=min(plan.outline.max_tokens) // devices,
        shard_multiplier=devices,
        max_length=longest,
        min_length=min(shortest.values()) if isinstance(shortest, dict) else shortest,
        too_long=options.get("too_long", "drop"),
        **{name: options[name] for name in _RUN_OPTIONS if name in options},
    )


def comparison(schemes: list[Scheme]) -> Section:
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
    lines = titled("compared under the same budget", header, rows) + refused
    return Section(lines, {"compare": [asdict(scheme) for scheme in schemes]})

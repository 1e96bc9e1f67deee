"""The picture that `agnoload plan --plot` draws."""

from bisect import bisect_right
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from numpy.typing import NDArray

from agnoload.cli.plan.compare import Scheme
from agnoload.cli.plan.flags import Request
from agnoload.cli.plan.sections import sample_steps
from agnoload.core.ragged import Ints, ceil_div
from agnoload.files.locations import Location, locate
from agnoload.files.writing import write_atomically
from agnoload.planning.plan import Plan

_MOST_STEPS = 3000
_MOST_POINTS = 10**6
_MOST_SOURCES = 10
_MOST_MARKS = 12
_MOST_BINS = 100
_BLUE, _RED, _GREY = "#2a6fb0", "#d1492e", "#666666"
_MARKS = {"t2t": ("s", "#e39a1c"), "packed": ("D", "#2f8f5b"), "dynamic": ("^", _GREY)}


def check_path(path: str) -> None:
    """Refuse a file that cannot be written before the work is done."""
    file = locate(path)
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {file} names no image format. End it in .png, .svg or .pdf.")
    if isinstance(file, Path) and not file.parent.is_dir():
        raise ValueError(f"--plot {file} is in a folder that does not exist. Make it first.")


def draw(path: Location, request: Request | None, plan: Plan, schemes: list[Scheme]) -> None:
    drawing = figure(request, plan, schemes)
    with write_atomically(path) as file:
        drawing.savefig(file, format=path.suffix[1:].lower(), dpi=100)


def figure(request: Request | None, plan: Plan, schemes: list[Scheme]) -> Figure:
    """A saved plan comes with no request, and so gets only the panels of its steps."""
    layout: Any = [["lengths", "density"]] * bool(request) + [["shapes"] * 2]
    layout += [["sources"] * 2] * (len(plan.outline.source_names) > 1)
    heights = [4.4 if "lengths" in row else 2.2 for row in layout]
    drawing = Figure(figsize=(10, sum(heights)), layout="constrained")
    axes = drawing.subplot_mosaic(layout, height_ratios=heights)
    report = plan.report()
    drawing.suptitle(
        f"{report.kept:,} examples in {report.steps:,} steps, {report.density:.1%} real tokens"
    )
    if request:
        (_joint_lengths if len(plan.features) == 2 else _lengths)(axes["lengths"], request, plan)
        _density(axes["density"], schemes)
    changes = [(each.at_step, each.what) for each in report.changes if each.at_step < len(plan)]
    _shape_order(axes["shapes"], plan, whole_run=bool(changes))
    if "sources" in axes:
        _shares(axes["sources"], plan, [at for at, _ in changes])
    for name in axes.keys() & {"shapes", "sources"}:
        axes[name].xaxis.set_major_locator(MaxNLocator(integer=True))
        _mark_changes(axes[name], changes, labelled=name == "shapes")
    for panel in axes.values():
        panel.spines[["top", "right"]].set_visible(False)
    return drawing


def _plain_log(axis: Axis, least: float, most: float) -> None:
    """Label a log axis with plain numbers."""
    axis.set_major_locator(LogLocator(base=2 if most < 600 * least else 10, numticks=12))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_formatter(NullFormatter())
    axis.set_tick_params(which="minor", length=0)


def _bins(
    request: Request, plan: Plan, features: tuple[str, ...], count: int
) -> NDArray[np.float64]:
    """Edges between whole lengths, about evenly spaced on a log axis."""
    ends = [int(request.histograms[name][0][end]) for name in features for end in (0, -1)]
    ends += [shape[name][1] for shape in plan.shapes for name in features]
    return np.unique(np.geomspace(max(min(ends), 1), max(ends) + 1, count).round()) - 0.5


def _lengths(axes: Axes, request: Request, plan: Plan) -> None:
    edges, single = _bins(request, plan, plan.features, 70), len(plan.features) == 1
    for number, (name, (values, counts)) in enumerate(request.histograms.items()):
        heights = np.histogram(np.maximum(values, 1), edges, weights=counts)[0]
        # Whole lengths make short bins uneven, so heights are evened out by width.
        widths, colour = np.diff(np.log2(edges)), _BLUE if single else f"C{number}"
        axes.stairs(heights / widths, edges, fill=single, color=colour, alpha=0.7, label=name)
        for width in {shape[name][1] for shape in plan.shapes}:
            axes.axvline(width, color=_RED if single else colour, linewidth=0.8, linestyle="--")
    axes.set(xscale="log", xlabel="length", ylabel="examples per doubling of length")
    axes.set_title("Lengths, and the padded length of each shape")
    axes.yaxis.set_major_formatter("{x:,.10g}")
    _plain_log(axes.xaxis, edges[0], edges[-1])
    if not single:
        axes.legend(frameon=False)


def _joint_lengths(axes: Axes, request: Request, plan: Plan) -> None:
    edges = [_bins(request, plan, (name,), 50) for name in plan.features]
    stride = ceil_div(plan.num_examples, _MOST_POINTS)
    points = [
        np.concatenate([np.maximum(s[name][::stride], 1) for s in request.sources.values()])
        for name in plan.features
    ]
    counts = np.histogram2d(points[0], points[1], edges)[0]
    density = counts / np.outer(*(np.diff(np.log(each)) for each in edges))
    shades = LinearSegmentedColormap.from_list("shades", ["#dbe8f5", _BLUE, "#0b2a4a"])
    axes.pcolormesh(*edges, density.T, norm=LogNorm(), cmap=shades, rasterized=True)
    corners = {tuple(width for _, width in shape.values()) for shape in plan.shapes}
    for x, y in corners if len(corners) <= 64 else ():
        axes.plot([edges[0][0], x, x], [y, y, edges[1][0]], color=_RED, linewidth=0.5, alpha=0.6)
    across, up = zip(*corners, strict=True)
    axes.scatter(across, up, s=14, color=_RED, zorder=3, clip_on=False)
    axes.set(xscale="log", yscale="log", title="Lengths, and the shapes that hold them")
    axes.set(xlabel=f"{plan.features[0]} length", ylabel=f"{plan.features[1]} length")
    for axis, each in zip((axes.xaxis, axes.yaxis), edges, strict=True):
        _plain_log(axis, each[0], each[-1])


def _density(axes: Axes, schemes: list[Scheme]) -> None:
    found = [scheme for scheme in schemes if not scheme.error]
    if curve := sorted({(s.shapes, s.density) for s in found if s.kind == "fitted"}):
        axes.plot(*zip(*curve, strict=True), "o-", color=_BLUE, markersize=4, label="fitted shapes")
    for scheme in found:
        point = np.array([scheme.shapes, scheme.density])
        if scheme.kind in _MARKS:
            marker, colour = _MARKS[scheme.kind]
            axes.plot(*point, marker, color=colour, label=scheme.name, clip_on=False)
        elif scheme.kind == "this":
            ring: dict[str, Any] = {"markersize": 13, "fillstyle": "none", "clip_on": False}
            axes.plot(*point, "o", color=_RED, label=scheme.name, **ring)
    axes.set(xscale="log", ylim=(0, 1.02), title="Density against number of shapes")
    axes.set(xlabel="shapes (one compilation each)", ylabel="real tokens / slots")
    _plain_log(axes.xaxis, 1, max(scheme.shapes or 1 for scheme in found))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", linewidth=0.4)
    axes.legend(fontsize="small", loc="lower center")


def _shape_order(axes: Axes, plan: Plan, *, whole_run: bool) -> None:
    stop = 0 if whole_run else bisect_right(range(len(plan)), 0, key=lambda n: plan[n].epoch)
    stop = stop or len(plan)
    shapes = {step.number: step.shape for step in sample_steps(plan, stop, _MOST_STEPS)}
    widths = [sum(width for _, width in shape.values()) for shape in shapes.values()]
    size = float(np.clip(3000 / len(shapes), 3, 20))
    axes.scatter(list(shapes), widths, s=size, color=_BLUE, linewidths=0)
    title = "Order of shapes in the " + ("run" if whole_run else "first epoch")
    title += f" ({len(shapes):,} of {stop:,} steps)" * (len(shapes) < stop)
    label = "padded length" + ", summed" * (len(plan.features) > 1)
    axes.set(yscale="log", ylim=(min(widths) / 1.5, max(widths) * 1.5), xlim=(-0.5, stop - 0.5))
    axes.set(title=title, xlabel="step", ylabel=label)
    _plain_log(axes.yaxis, min(widths), max(widths) * 4)


def _shares(axes: Axes, plan: Plan, change_steps: list[int]) -> None:
    names = list(plan.outline.source_names)
    edges, tokens = _source_tokens(plan, change_steps if len(change_steps) <= _MOST_BINS else [])
    if len(names) > _MOST_SOURCES:
        shown = np.sort(np.argsort(-tokens.sum(axis=0))[: _MOST_SOURCES - 1])
        tokens = np.column_stack([tokens[:, shown], np.delete(tokens, shown, 1).sum(axis=1)])
        names = [*(names[k] for k in shown), f"{len(names) - len(shown)} others"]
    tops = np.cumsum(tokens / np.maximum(tokens.sum(axis=1, keepdims=True), 1), axis=1)
    areas = [
        axes.stairs(top, edges - 0.5, baseline=tops[:, k - 1] if k else 0, fill=True, alpha=0.8)
        for k, top in enumerate(tops.T)
    ]
    axes.set(title="Shares of the sources over the run", xlabel="step", ylabel="share of tokens")
    axes.set(xlim=(-0.5, len(plan) - 0.5), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    # A name is no formula, whatever dollar signs it has.
    names = [name.replace("$", r"\$") for name in names]
    axes.legend(areas, names, fontsize="small", loc="upper right", ncols=min(len(names), 5))


def _source_tokens(plan: Plan, change_steps: list[int]) -> tuple[Ints, NDArray[np.float64]]:
    """The edges of about 100 bins of steps, and each source's tokens in a sample of each bin.

    Every change is an edge, so that no bin blends the shares before and after it.
    """
    edges = np.unique(
        [*(k * len(plan) // _MOST_BINS for k in range(_MOST_BINS + 1)), *change_steps]
    )
    tokens = np.zeros((len(edges) - 1, len(plan.outline.source_names)))
    for total, (start, stop) in zip(tokens, pairwise(edges.tolist()), strict=True):
        for step in sample_steps(plan, stop, _MOST_STEPS // _MOST_BINS, start):
            total += np.bincount(step.sources, sum(step.lengths.values()), len(total))
    return edges, tokens


def _mark_changes(axes: Axes, changes: list[tuple[int, str]], *, labelled: bool) -> None:
    """A line at each change. Where they are many, as in reweighting by loss, a short tick."""
    few, along = len(changes) <= _MOST_MARKS, axes.get_xaxis_transform()
    steps = sorted({at for at, _ in changes})
    if steps:
        top = 1 if few else 0.05
        axes.vlines(np.array(steps) - 0.5, 0, top, "black", linewidth=0.7, transform=along)
    for at in steps if few and labelled else ():
        words = "\n".join(f" {what}" for step, what in changes if step == at)
        axes.text(at - 0.5, 0.5, words, fontsize="x-small", va="center", transform=along)

"""The picture that `agnoload plan --plot` draws."""

from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from agnoload.cli.plan.compare import Scheme
from agnoload.cli.plan.facts import sample_steps
from agnoload.cli.plan.request import Request
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step

_MOST_STEPS = 3000
_MOST_POINTS = 10**6
_BLUE, _RED, _GREY = "#2a6fb0", "#d1492e", "#666666"
_MARKS = {"t2t": ("s", "#e39a1c"), "packed": ("D", "#2f8f5b"), "dynamic": ("^", _GREY)}


def check_path(path: str) -> None:
    """Refuse a file that cannot be written before the work is done."""
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path} names no image format. End it in .png, .svg or .pdf.")
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot {path} is in a folder that does not exist. Make it first.")


def draw(path: str, request: Request, plan: Plan, schemes: list[Scheme]) -> None:
    figure(request, plan, schemes).savefig(path, dpi=100)


def figure(request: Request, plan: Plan, schemes: list[Scheme]) -> Figure:
    mixed = len(request.sources) > 1
    drawing = Figure(figsize=(10, 6.6 + 1.8 * mixed), layout="constrained")
    layout: Any = [["lengths", "density"], ["shapes"] * 2] + [["sources"] * 2] * mixed
    axes = drawing.subplot_mosaic(layout, height_ratios=[2, 1] + [1] * mixed)
    report = plan.report()
    drawing.suptitle(
        f"{report.kept:,} examples in {report.steps:,} steps, {report.density:.1%} real tokens"
    )
    (_joint_lengths if len(plan.features) == 2 else _lengths)(axes["lengths"], request, plan)
    _density(axes["density"], schemes)
    stop = bisect_right(range(len(plan)), 0, key=lambda number: plan[number].epoch) or len(plan)
    steps = list(sample_steps(plan, stop, _MOST_STEPS))
    note = f" ({len(steps):,} of {stop:,} steps)" if len(steps) < stop else ""
    _shape_order(axes["shapes"], steps, f"Order of shapes in the first epoch{note}")
    if mixed:
        _source_order(axes["sources"], request, steps)
        axes["sources"].sharex(axes["shapes"])
    axes["shapes"].set_xlim(-0.5, stop - 0.5)
    axes["shapes"].xaxis.set_major_locator(MaxNLocator(integer=True))
    for panel in axes.values():
        panel.spines[["top", "right"]].set_visible(False)
    return drawing


def _plain_log(axis: Any, least: float, most: float) -> None:
    """Label a log axis with plain numbers."""
    axis.set_major_locator(LogLocator(base=2 if most < 600 * least else 10, numticks=12))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_formatter(NullFormatter())
    axis.set_tick_params(which="minor", length=0)


def _bins(request: Request, plan: Plan, features: tuple[str, ...], count: int) -> Any:
    """Edges between whole lengths, about evenly spaced on a log axis."""
    ends = [int(request.histograms[name][0][end]) for name in features for end in (0, -1)]
    ends += [shape[name][1] for shape in plan.shapes for name in features]
    return np.unique(np.geomspace(max(min(ends), 1), max(ends) + 1, count).round()) - 0.5


def _lengths(axes: Any, request: Request, plan: Plan) -> None:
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


def _joint_lengths(axes: Any, request: Request, plan: Plan) -> None:
    edges = [_bins(request, plan, (name,), 50) for name in plan.features]
    stride = -(-plan.num_examples // _MOST_POINTS)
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
    axes.scatter(*zip(*corners, strict=True), s=14, color=_RED, zorder=3, clip_on=False)
    axes.set(xscale="log", yscale="log", title="Lengths, and the shapes that hold them")
    axes.set(xlabel=f"{plan.features[0]} length", ylabel=f"{plan.features[1]} length")
    for axis, each in zip((axes.xaxis, axes.yaxis), edges, strict=True):
        _plain_log(axis, each[0], each[-1])


def _density(axes: Any, schemes: list[Scheme]) -> None:
    found = [scheme for scheme in schemes if not scheme.error]
    if curve := sorted({(s.shapes, s.density) for s in found if s.kind == "fitted"}):
        axes.plot(*zip(*curve, strict=True), "o-", color=_BLUE, markersize=4, label="fitted shapes")
    for scheme in found:
        point = (scheme.shapes, scheme.density)
        if scheme.kind in _MARKS:
            marker, colour = _MARKS[scheme.kind]
            axes.plot(*point, marker, color=colour, label=scheme.name, clip_on=False)
        elif scheme.kind == "this":
            ring = {"markersize": 13, "fillstyle": "none", "clip_on": False}
            axes.plot(*point, "o", color=_RED, label=scheme.name, **ring)
    axes.set(xscale="log", ylim=(0, 1.02), title="Density against number of shapes")
    axes.set(xlabel="shapes (one compilation each)", ylabel="real tokens / slots")
    _plain_log(axes.xaxis, 1, max(scheme.shapes or 1 for scheme in found))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", linewidth=0.4)
    axes.legend(fontsize="small", loc="lower center")


def _shape_order(axes: Any, steps: list[Step], title: str) -> None:
    widths = [sum(width for _, width in step.shape.values()) for step in steps]
    size = float(np.clip(3000 / len(steps), 3, 20))
    axes.scatter([step.number for step in steps], widths, s=size, color=_BLUE, linewidths=0)
    label = "padded length" + ", summed" * (len(steps[0].shape) > 1)
    axes.set(yscale="log", ylim=(min(widths) / 1.5, max(widths) * 1.5))
    axes.set(title=title, xlabel="step", ylabel=label)
    _plain_log(axes.yaxis, min(widths), max(widths) * 4)


def _source_order(axes: Any, request: Request, steps: list[Step]) -> None:
    ends = np.cumsum([len(next(iter(source.values()))) for source in request.sources.values()])
    tokens = np.array(
        [
            np.bincount(ends.searchsorted(s.indices, "right"), sum(s.lengths.values()), len(ends))
            for s in steps
        ]
    )
    firsts = np.arange(0, len(steps), -(-len(steps) // 100))
    tokens = np.add.reduceat(tokens, firsts)
    tops = np.cumsum(tokens / np.maximum(tokens.sum(axis=1, keepdims=True), 1), axis=1)
    edges = np.array([*(steps[first].number for first in firsts), steps[-1].number + 1]) - 0.5
    for place, name in enumerate(request.sources):
        below = tops[:, place - 1] if place else 0
        axes.stairs(tops[:, place], edges, baseline=below, fill=True, alpha=0.8, label=name)
    axes.set(title="Order of sources", xlabel="step", ylabel="share of tokens", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(fontsize="small", loc="upper right", ncols=min(len(ends), 6))

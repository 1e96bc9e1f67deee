"""The picture that `agnoload plan --plot` draws."""

from bisect import bisect_right
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from agnoload.cli.plan.request import Request
from agnoload.cli.plan.sections import Scheme, fitted, sample_steps
from agnoload.core.ragged import ceil_div
from agnoload.files.locations import Location
from agnoload.files.writing import write_atomically
from agnoload.planning.plan import Plan

_MOST_STEPS, _MOST_POINTS, _MOST_SOURCES, _MOST_MARKS, _MOST_BINS = 3000, 10**6, 10, 12, 100
_MARKS = {"t2t": "C1s", "packed": "C2D", "dynamic": "C7^", "this": "C3*"}


def check_path(path: Location) -> None:
    """Refuse a file that cannot be written before the work is done."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path} names no image format. End it in .png, .svg or .pdf.")
    if isinstance(path, Path) and not path.parent.is_dir():
        raise ValueError(f"--plot {path} is in a folder that does not exist. Make it first.")


def draw(path: Location, request: Request | None, plan: Plan, schemes: list[Scheme]) -> None:
    """A saved plan comes with no request, and so gets only the panels of its steps."""
    layout: Any = [["lengths", "density"]] * bool(request) + [["shapes"] * 2]
    layout += [["sources"] * 2] * (len(plan.outline.source_names) > 1)
    heights = [4.4 if "lengths" in row else 2.2 for row in layout]
    figure, report = Figure(figsize=(10, sum(heights)), layout="constrained"), plan.report()
    panels = figure.subplot_mosaic(layout, height_ratios=heights)
    counts = f"{report.kept:,} examples in {report.steps:,} steps"
    figure.suptitle(f"{counts}, {report.density:.1%} real tokens")
    if request:
        (_two_lengths if len(plan.features) == 2 else _lengths)(panels["lengths"], request, plan)
        _density(panels["density"], schemes + [fitted(request, n) for n in (1, 2, 3, 6, 12)])
    changes = [(each.at_step, each.what) for each in report.changes if each.at_step < len(plan)]
    _shape_order(panels["shapes"], plan, changes)
    if "sources" in panels:
        _shares(panels["sources"], plan, [at for at, _ in changes])
    for panel in panels.values():
        panel.spines[["top", "right"]].set_visible(False)
        for axis in (panel.xaxis, panel.yaxis):
            if axis.get_scale() == "log":
                axis.set_major_formatter("{x:,.10g}")
    with write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)


def _bins(request: Request, plan: Plan, name: str) -> NDArray[np.float64]:
    """Edges between a feature's whole lengths, about evenly spaced on a log axis."""
    ends = [*request.histograms[name][0][[0, -1]], *(shape[name][1] for shape in plan.shapes)]
    edges: NDArray[np.float64] = np.geomspace(max(min(ends), 1), int(max(ends)) + 1, 50).round()
    return np.unique(edges - 0.5)


def _lengths(axes: Axes, request: Request, plan: Plan) -> None:
    for number, (name, (values, counts)) in enumerate(request.histograms.items()):
        edges, colour = _bins(request, plan, name), f"C{number}"
        # Whole lengths make short bins uneven, so heights are evened out by width.
        heights = np.histogram(values.clip(1), edges, weights=counts)[0] / np.diff(np.log2(edges))
        axes.stairs(heights, edges, fill=True, color=colour, alpha=0.4, label=name)
        for width in {shape[name][1] for shape in plan.shapes}:
            axes.axvline(width, color=colour, linewidth=0.8, linestyle="--")
    axes.set(xlabel="length", ylabel="examples per doubling of length")
    axes.set_title("Lengths, and the padded length of each shape")
    axes.set_xscale("log", base=2)
    axes.legend(frameon=False)


def _two_lengths(axes: Axes, request: Request, plan: Plan) -> None:
    edges = [_bins(request, plan, name) for name in plan.features]
    stride, sources = ceil_div(plan.num_examples, _MOST_POINTS), request.sources.values()
    x, y = (np.concatenate([s[name][::stride] for s in sources]).clip(1) for name in plan.features)
    density = np.histogram2d(x, y, edges)[0] / np.outer(*(np.diff(np.log(e)) for e in edges))
    axes.pcolormesh(*edges, density.T, norm="log", cmap="Blues", rasterized=True)
    corners = np.array([[shape[name][1] for name in plan.features] for shape in plan.shapes])
    for x, y in corners if len(corners) <= 64 else ():
        axes.plot([edges[0][0], x, x], [y, y, edges[1][0]], "C3", linewidth=0.5, alpha=0.6)
    axes.plot(*corners.T, "C3.", clip_on=False)
    axes.set(xlabel=f"{plan.features[0]} length", ylabel=f"{plan.features[1]} length")
    axes.set_title("Lengths, and the shapes that hold them")
    axes.loglog(base=2)


def _density(axes: Axes, schemes: list[Scheme]) -> None:
    found = [scheme for scheme in schemes if not scheme.error]
    if curve := sorted({(s.shapes, s.density) for s in found if s.kind == "fitted"}):
        axes.plot(*zip(*curve, strict=True), "o-", markersize=4, label="fitted shapes")
    for s in found:
        if s.kind in _MARKS:
            point = np.array([s.shapes, s.density])
            axes.plot(*point, _MARKS[s.kind], markersize=9, label=s.name, clip_on=False)
    axes.set(ylim=(0, 1.02), title="Density against number of shapes")
    axes.set(xlabel="shapes (one compilation each)", ylabel="real tokens / slots")
    axes.set_xscale("log", base=2)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", linewidth=0.4)
    axes.legend(fontsize="small", loc="lower center")


def _shape_order(axes: Axes, plan: Plan, changes: list[tuple[int, str]]) -> None:
    stop = len(plan)
    if not changes:
        stop = bisect_right(range(stop), 0, key=lambda number: plan[number].epoch) or stop
    shapes = {step.number: step.shape for step in sample_steps(plan, range(stop), _MOST_STEPS)}
    widths = [sum(width for _, width in shape.values()) for shape in shapes.values()]
    axes.scatter(list(shapes), widths, s=np.clip(3000 / len(shapes), 3, 20), linewidths=0)
    title = "Order of shapes in the " + ("run" if changes else "first epoch")
    title += f" ({len(shapes):,} of {stop:,} steps)" * (len(shapes) < stop)
    axes.set_yscale("log", base=2)
    axes.set(title=title, ylim=(min(widths) / 1.5, max(widths) * 1.5))
    axes.set_ylabel("padded length" + ", summed" * (len(plan.features) > 1))
    _steps_axis(axes, stop, [at for at, _ in changes])
    for at in {at for at, _ in changes} if len(changes) <= _MOST_MARKS else ():
        words = "\n".join(f" {what}" for step, what in changes if step == at)
        axes.text(at - 0.5, 0.5, words, size="x-small", transform=axes.get_xaxis_transform())


def _shares(axes: Axes, plan: Plan, changes: list[int]) -> None:
    """Each source's tokens in a sample of about 100 bins. No bin blends the sides of a change."""
    names = list(plan.outline.source_names)
    even = [k * len(plan) // _MOST_BINS for k in range(_MOST_BINS + 1)]
    edges = np.unique(even + changes if len(changes) <= _MOST_BINS else even)
    tokens = np.zeros((len(edges) - 1, len(names)))
    for total, ends in zip(tokens, pairwise(edges), strict=True):
        for step in sample_steps(plan, range(*ends), _MOST_STEPS // _MOST_BINS):
            total += np.bincount(step.sources, sum(step.lengths.values()), len(total))
    if len(names) > _MOST_SOURCES:
        shown = np.sort(np.argsort(-tokens.sum(axis=0))[: _MOST_SOURCES - 1])
        tokens = np.column_stack([tokens[:, shown], np.delete(tokens, shown, 1).sum(axis=1)])
        names = [*(names[k] for k in shown), f"{len(names) - len(shown)} others"]
    tops = np.cumsum(tokens / tokens.sum(axis=1, keepdims=True).clip(1), axis=1)
    areas = [
        axes.stairs(top, edges - 0.5, baseline=bottom, fill=True, alpha=0.8)
        for bottom, top in pairwise([0, *tops.T])
    ]
    axes.set(title="Shares of the sources over the run", ylabel="share of tokens", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _steps_axis(axes, len(plan), changes)
    names = [name.replace("$", r"\$") for name in names]  # A name is no formula.
    axes.legend(areas, names, fontsize="small", loc="upper right", ncols=min(len(names), 5))


def _steps_axis(axes: Axes, stop: int, changes: list[int]) -> None:
    """Steps, with a line at each change. Where they are many, as in reweighting, a short tick."""
    axes.set(xlabel="step", xlim=(-0.5, stop - 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    top, along = 1 if len(changes) <= _MOST_MARKS else 0.05, axes.get_xaxis_transform()
    axes.vlines(np.array(changes) - 0.5, 0, top, "black", linewidth=0.7, transform=along)

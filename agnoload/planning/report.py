"""What a plan holds, for people."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agnoload.planning.inputs.items import total_tokens
from agnoload.planning.ordering.counting import tally
from agnoload.planning.ordering.timeline import Timeline
from agnoload.planning.recipe import Recipe
from agnoload.planning.step import Shape, rows_of
from agnoload.ragged import Ints

_MOST_SHAPES_SHOWN = 32


@dataclass(frozen=True)
class ShapeReport:
    shape: Shape
    steps: int
    density: float


@dataclass(frozen=True)
class SourceReport:
    """Shares are of tokens or examples, as the mixture's `by` says."""

    name: str
    asked: float
    share: float
    passes: float


@dataclass(frozen=True)
class PackingReport:
    """Figures for one pass over the data.

    Attributes:
        rows: rows used.
        lower_bound: the fewest rows that the token count and `max_segments` allow.
        max_segments: the width of per-example arrays.
        movable: the share of examples that can trade places with one in another row between
            epochs. The others keep their place in a row, while every row still changes its step.
        suggested_row_length: for several features, lengths with about the same sum that would
            fill all features evenly.
    """

    rows: int
    lower_bound: int
    max_segments: int
    movable: float
    suggested_row_length: dict[str, int] | None


@dataclass(frozen=True, repr=False)
class Report:
    """Counts down to `tokens_lost` are of the data set, and the rest of the whole run.

    Attributes:
        examples: in the data set; the sum of `kept` and `dropped`.
        dropped: the sum of `too_short` and `too_long`.
        truncated: kept, but cut.
        split: kept, in several pieces.
        tokens_lost: by feature, to dropping and cutting.
        left_out: examples that `remainder="drop"` leaves out, over all epochs.
        tokens_left_out: by feature, their tokens.
        tokens: by feature, the real tokens of all steps.
        density: real tokens over all slots, filler rows included.
        budget_use: slots over the budget, in the fullest feature of a step, on average. It is low
            where the data has fewer full steps than shapes; a lower `max_shapes` then raises it.
    """

    planner: str
    fingerprint: str
    examples: int
    kept: int
    dropped: int
    too_short: int
    too_long: int
    truncated: int
    split: int
    tokens_lost: dict[str, int]
    steps: int
    left_out: int
    tokens_left_out: dict[str, int]
    tokens: dict[str, int]
    density: float
    budget_use: float
    shapes: tuple[ShapeReport, ...]
    sources: tuple[SourceReport, ...]
    packing: PackingReport | None

    def __repr__(self) -> str:
        counted = self.planner != "fixed"
        facts = {
            "examples": f"{self.kept:,} of {self.examples:,} kept, {self.dropped:,} dropped"
            + (f" ({self.too_short:,} short, {self.too_long:,} long)" if self.dropped else "")
            + f", {self.truncated:,} cut" * counted
            + f", {self.split:,} split" * bool(self.split),
            "tokens lost": counted and _by_feature(self.tokens_lost),
            "left out": self.left_out and f"{self.left_out:,} examples, by remainder='drop'",
            "steps": f"{self.steps:,}, in {len(self.shapes)} shape" + "s" * (len(self.shapes) > 1),
            "tokens": counted and _by_feature(self.tokens),
            "density": f"{self.density:.2%}",
            "budget use": counted and f"{self.budget_use:.1%}",
        }
        if self.planner == "bucket" and self.budget_use < 0.5 and self.steps < 2 * len(self.shapes):
            advice = "; a lower max_shapes gives fewer, fuller steps" * (len(self.shapes) > 1)
            facts["budget use"] = f"{self.budget_use:.1%}{advice}"
        if packing := self.packing:
            facts["rows"] = (
                f"{packing.rows:,} for a lower bound of {packing.lower_bound:,} "
                f"({packing.lower_bound / packing.rows:.2%}), "
                f"at most {packing.max_segments} examples in one"
            )
            facts["row mates"] = f"{packing.movable:.1%} of examples can change rows between epochs"
            if packing.suggested_row_length:
                facts["even use"] = f"row_length={packing.suggested_row_length}"
        lines = [f"{self.planner} plan {self.fingerprint}"]
        lines += [f"  {name:<12}{text}" for name, text in facts.items() if text]
        lines += self._shape_table() + self._source_table()
        return "\n".join(lines)

    def _shape_table(self) -> list[str]:
        features = list(self.tokens) if self.planner != "fixed" else []
        rows = [
            [f"{rows_of(entry.shape):,}"]
            + [f"{entry.shape[name][1]:,}" for name in features]
            + [f"{entry.steps:,}", f"{entry.density:.1%}"]
            for entry in self.shapes[:_MOST_SHAPES_SHOWN]
        ]
        hidden = len(self.shapes) - len(rows)
        more = [f"  and {hidden:,} more, in report.shapes"] if hidden else []
        return table(["rows", *features, "steps", "density"], rows) + more

    def _source_table(self) -> list[str]:
        rows = [
            [s.name, f"{s.asked:.2%}", f"{s.share:.2%}", f"{s.passes:.3g}"] for s in self.sources
        ]
        return table(["source", "asked", "share", "passes"], rows) if rows else []


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Right-aligned columns, after a blank line."""
    widths = [max(map(len, column)) + 2 for column in zip(header, *rows, strict=True)]
    return ["", *("".join(map(str.rjust, row, widths)) for row in [header, *rows])]


def _by_feature(counts: dict[str, int]) -> str:
    if len(counts) == 1:
        return f"{next(iter(counts.values())):,}"
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def make_report(timeline: Timeline, fingerprint: str) -> Report:
    recipe = timeline.recipe
    groups, ledger = recipe.groups, recipe.ledger
    group_of = np.empty_like(groups.streams)
    group_of[groups.streams] = np.repeat(
        np.arange(len(groups.widths)), np.diff(groups.stream_edges)
    )
    held, left_out = np.zeros((2, len(group_of), 1 + len(groups.features)), np.int64)
    steps: Counter[tuple[int, ...]] = Counter()
    tokens: Counter[tuple[int, ...]] = Counter()
    used = 0.0
    for phase, end in timeline.spans():
        taken = phase.taken_before(end)
        used += float(
            (taken * phase.rows * (groups.widths / phase.budget.tokens).max(axis=1)).sum()
        )
        inside, outside = tally(recipe.layout, phase, phase.first_step, end)
        held, left_out = held + inside, left_out + outside
        keys = list(map(tuple, np.column_stack([groups.widths, phase.rows]).tolist()))
        for key, count in zip(keys, taken.tolist(), strict=True):
            steps[key] += count
        for group, count in zip(group_of.tolist(), inside[:, 1:].sum(axis=1).tolist(), strict=True):
            tokens[keys[group]] += count
    slots = {key: count * key[-1] * sum(key[:-1]) for key, count in sorted(steps.items()) if count}

    def named(counts: Sequence[int]) -> dict[str, int]:
        return dict(zip(groups.features, counts, strict=True))

    dropped = ledger.too_short + ledger.too_long
    return Report(
        planner=groups.rule,
        fingerprint=fingerprint,
        examples=ledger.examples,
        kept=ledger.examples - dropped,
        dropped=dropped,
        too_short=ledger.too_short,
        too_long=ledger.too_long,
        truncated=ledger.truncated,
        split=ledger.split,
        tokens_lost=named(ledger.tokens_lost),
        steps=timeline.num_steps,
        left_out=int(left_out[:, 0].sum()),
        tokens_left_out=named(left_out[:, 1:].sum(axis=0).tolist()),
        tokens=named(held[:, 1:].sum(axis=0).tolist()),
        density=tokens.total() / sum(slots.values()),
        budget_use=used / timeline.num_steps,
        shapes=tuple(
            ShapeReport(
                {name: (key[-1], width) for name, width in named(key[:-1]).items()},
                steps[key],
                tokens[key] / slots[key],
            )
            for key in slots
        ),
        sources=_sources(recipe, held),
        packing=_packing(recipe) if groups.rule == "pack" else None,
    )


def _sources(recipe: Recipe, held: Ints) -> tuple[SourceReport, ...]:
    sources = recipe.sources
    totals = np.zeros((len(sources.sizes), held.shape[1]), np.int64)
    np.add.at(totals, recipe.groups.stream_source, held)
    items = totals[:, 0].tolist()
    amounts = totals[:, 1:].sum(axis=1).tolist() if sources.by == "tokens" else items
    if recipe.groups.rule == "fixed":
        # Steps know no lengths here, so tokens are taken at each source's mean.
        amounts = [n * mean for n, mean in zip(items, sources.per_item, strict=True)]
    total = sum(amounts) or 1
    return tuple(
        SourceReport(
            name, sources.asked[k], amounts[k] / total, items[k] / max(sources.items[k], 1)
        )
        for k, name in enumerate(sources.names)
    )


def _packing(recipe: Recipe) -> PackingReport:
    layout, widths = recipe.layout, recipe.groups.widths[0].tolist()
    tokens, items = total_tokens(layout.stock.size, layout.stock.count), int(layout.kind_edges[-1])
    bounds = [-(-total // width) for total, width in zip(tokens, widths, strict=True)]
    # A pool is tied to one row if all its slots are in one pattern that occurs once.
    pattern = np.repeat(np.arange(len(layout.row_edges) - 1), np.diff(layout.entry_edges))
    example = np.empty(len(layout.pool_edges) - 1, np.int64)
    example[layout.entry_pool] = pattern
    free = (pattern != example[layout.entry_pool]) | (np.diff(layout.row_edges)[pattern] > 1)
    suggested = None
    if len(widths) > 1 and any(tokens):
        longest = layout.stock.size.max(axis=0).tolist()
        even = [
            max(sum(widths) * n // sum(tokens), m, 1) for n, m in zip(tokens, longest, strict=True)
        ]
        suggested = {f: -(-n // 8) * 8 for f, n in zip(recipe.groups.features, even, strict=True)}
    return PackingReport(
        rows=int(layout.row_edges[-1]),
        lower_bound=max(*bounds, -(-items // (recipe.options["max_segments"] or items))),
        max_segments=recipe.max_segments or 1,
        movable=int(np.diff(layout.pool_edges)[np.unique(layout.entry_pool[free])].sum()) / items,
        suggested_row_length=suggested,
    )

"""What a plan holds, for people, and how its figures are worked out."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.changes import Change, Rebudget, Remix, Skip
from agnoload.planning.inputs.items import LengthLosses
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.ordering.leftover_rows import LeftoverRows
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.ordering.row_supply import Counts
from agnoload.planning.step import Shape, rows_of
from agnoload.planning.tables import Tables
from agnoload.planning.timeline import StepRange, Timeline

_MOST_SHOWN = 32
# What each host holds for a document: its length, and its place among the tokens or in the order.
_DOCUMENT_BYTES, _MANY_BYTES = {"chunk": 12, "pack": 8}, 10**9


@dataclass(frozen=True)
class ShapeReport:
    """One shape of a plan.

    Attributes:
        shape: `{feature: (rows, length)}`.
        steps: how many steps have it.
        density: real tokens over slots, in those steps.
    """

    shape: Shape
    steps: int
    density: float


@dataclass(frozen=True)
class SourceReport:
    """One source of a mixture. Shares are of tokens or examples, as the mixture's `by` says.

    Attributes:
        name: as given to `mix`.
        asked: the share that its weights ask for, over the whole run.
        share: the share that it gets.
        passes: how often the run goes through it.
        step_swing: the furthest that its share of one step is from the share asked, in the run's
            first 300 steps.
        hundred_swing: the same for its share of any 100 steps in a row.
        feature_shares: its share of the run's tokens, by feature.
    """

    name: str
    asked: float
    share: float
    passes: float
    step_swing: float
    hundred_swing: float
    feature_shares: dict[str, float]


@dataclass(frozen=True)
class ChangeReport:
    """One change to the run.

    Attributes:
        at_step: the step from which it holds.
        what: the change, in a few words.
        pieces: for a new row length, how many pieces the current passes had left.
        mean_piece: their mean length in tokens.
        longest_piece: the length of the longest.
        advice: what to do, if those pieces are short for the new rows.
        repeated: for a restart, about how many tokens had come in the passes that it ends, and
            come again in the new ones before the run is over.
    """

    at_step: int
    what: str
    pieces: int | None = None
    mean_piece: float | None = None
    longest_piece: int | None = None
    advice: str = ""
    repeated: int | None = None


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
    """What a plan holds. Counts down to `tokens_lost` are of the data set, the rest of the run.

    Attributes:
        planner: the planner's name.
        fingerprint: the plan's.
        examples: in the data set; the sum of `kept` and `dropped`.
        kept: the examples that are planned, whole or cut.
        dropped: the sum of `too_short`, `too_long` and `no_weight`.
        too_short: dropped for being under `min_length`, or empty under `chunk`.
        too_long: dropped by `too_long="drop"`.
        no_weight: the examples of sources that never have a share.
        truncated: kept, but cut.
        split: kept, in several pieces.
        tokens_lost: by feature, to dropping and cutting.
        steps: the length of the plan.
        left_out: examples that `remainder="drop"` leaves out, over all epochs.
        tokens_left_out: by feature, their tokens.
        skipped_steps: the steps whose data `skip` passes over.
        skipped: the examples and pieces in those steps. For `chunk`, past 262,144 rows, it is an
            estimate from those.
        tokens_skipped: by feature, their tokens.
        tokens: by feature, the real tokens of all steps.
        density: real tokens over all slots, filler rows included.
        budget_use: slots over the budget, in the fullest feature of a step, on average. It is low
            where the data has fewer full steps than shapes; a lower `max_shapes` then raises it.
        shapes: a `ShapeReport` for each shape.
        sources: a `SourceReport` for each source of a mixture.
        packing: a `PackingReport` for packed rows, or else None.
        changes: a `ChangeReport` for each change.
        advice: how to raise `budget_use`, if it is low.
        memory_advice: how to plan without the lengths, if they take gigabytes on each host.
        knows_lengths: False for a plan of examples alone, in which each counts as one token.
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
    no_weight: int
    skipped_steps: int
    skipped: int
    tokens_skipped: dict[str, int]
    changes: tuple[ChangeReport, ...]
    advice: str
    memory_advice: str
    knows_lengths: bool

    def __repr__(self) -> str:
        counted = self.knows_lengths
        reasons = f"{self.too_short:,} short, {self.too_long:,} long"
        reasons += f", {self.no_weight:,} in sources with no weight" * bool(self.no_weight)
        facts = {
            "examples": f"{self.kept:,} of {self.examples:,} kept, {self.dropped:,} dropped"
            + f" ({reasons})" * bool(self.dropped)
            + f", {self.truncated:,} cut" * counted
            + f", {self.split:,} split" * bool(self.split),
            "tokens lost": counted and _by_feature(self.tokens_lost),
            "left out": self.left_out and f"{self.left_out:,} examples, by remainder='drop'",
            "skipped": self.skipped_steps
            and f"{self.skipped_steps:,} steps, with {self.skipped:,} examples"
            + f" and {_by_feature(self.tokens_skipped)} tokens" * counted,
            "steps": f"{self.steps:,}, in {len(self.shapes)} shape" + "s" * (len(self.shapes) > 1),
            "tokens": counted and _by_feature(self.tokens),
            "density": f"{self.density:.2%}",
            "budget use": counted
            and f"{self.budget_use:.1%}" + f"; {self.advice}" * bool(self.advice),
            "memory": self.memory_advice,
        }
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
        lines += self._shape_table() + self._source_table() + self._change_list()
        return "\n".join(lines)

    def _shape_table(self) -> list[str]:
        features = list(self.tokens) if self.knows_lengths else []
        rows = [
            [f"{rows_of(entry.shape):,}"]
            + [f"{entry.shape[name][1]:,}" for name in features]
            + [f"{entry.steps:,}", f"{entry.density:.1%}"]
            for entry in self.shapes[:_MOST_SHOWN]
        ]
        return table(["rows", *features, "steps", "density"], rows) + self._more("shapes")

    def _source_table(self) -> list[str]:
        features = list(self.tokens) if self.knows_lengths else []
        if len(features) == 1 and all(
            math.isclose(s.share, s.feature_shares[features[0]]) for s in self.sources
        ):
            features = []
        rows = [
            [
                *(s.name, f"{s.asked:.2%}", f"{s.share:.2%}"),
                *(f"{s.feature_shares[name]:.2%}" for name in features),
                *(f"{s.passes:.3g}", f"{s.step_swing:.1%}", f"{s.hundred_swing:.2%}"),
            ]
            for s in self.sources[:_MOST_SHOWN]
        ]
        header = ["source", "asked", "share", *(f"of {name}" for name in features)]
        header += ["passes", "swing in a step", "in 100"]
        return table(header, rows) + self._more("sources") if rows else []

    def _change_list(self) -> list[str]:
        lines = [""] * bool(self.changes)
        for change in self.changes[:_MOST_SHOWN]:
            lines.append(f"  at step {change.at_step:,}: {change.what}")
            if change.pieces:
                lines[-1] += (
                    f"; the rest of the pass is {change.pieces:,} pieces, of "
                    f"{change.mean_piece:,.0f} tokens on average and at most "
                    f"{change.longest_piece:,}"
                )
            if change.repeated is not None:
                lines[-1] += f"; about {change.repeated:,} tokens come again"
            lines += [f"    {change.advice}"] * bool(change.advice)
        return lines + self._more("changes")

    def _more(self, name: str) -> list[str]:
        hidden = len(getattr(self, name)) - _MOST_SHOWN
        return [f"  and {hidden:,} more, in report.{name}"] if hidden > 0 else []


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Right-aligned columns, after a blank line."""
    widths = [max(map(len, column)) + 2 for column in zip(header, *rows, strict=True)]
    return ["", *("".join(map(str.rjust, row, widths)) for row in [header, *rows])]


def _by_feature(counts: dict[str, int]) -> str:
    if len(counts) == 1:
        return f"{next(iter(counts.values())):,}"
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


Floats = NDArray[np.float64]

# The swing of shares is measured by drawing this many steps.
_SWING_STEPS = 300
_SKIPPED_ROWS = 2**18


class _Totals:
    """Sums over the steps of a run. A shape's key is its padded lengths and then its rows."""

    def __init__(self, timeline: Timeline) -> None:
        tables = timeline.last_phase.blend.tables
        self.steps: Counter[tuple[int, ...]] = Counter()
        self.shape_tokens: Counter[tuple[int, ...]] = Counter()
        # By source: the amount drawn, the amount asked for, and the passes.
        self.amounts, self.asked, self.passes = np.zeros((3, len(tables.sizes)))
        features = len(tables.planner.features)
        self.tokens_left_out, self.tokens_skipped = np.zeros((2, features), np.int64)
        self.tokens = np.zeros((len(tables.sizes), features), np.int64)
        self.left_out, self.skipped, self.skipped_steps, self.budget_used = 0, 0, 0, 0.0
        step_ranges = list(timeline.step_ranges())
        for step_range in step_ranges:
            self._add(step_range)
        if timeline.recipe.epoch_end == "carry" and (epochs := timeline.recipe.run.num_epochs):
            self._leave_out(_never_reached(step_ranges[-1], epochs))

    def _add(self, step_range: StepRange) -> None:
        phase, first, end, number = step_range
        held, dropped = phase.count_between(first, end)
        self._leave_out(dropped)
        if number is None:
            self.skipped_steps += end - first
            # A chunked row must be drawn to count its entries, so the first stand for very many.
            is_chunked = phase.blend.tables.planner.name == "chunk"
            counted = ceil_div(_SKIPPED_ROWS, int(phase.index.rows[0])) if is_chunked else end
            counted = min(counted, end - first)
            self.skipped += phase.entries_between(first, first + counted) * (end - first) // counted
            self.tokens_skipped += held.tokens.sum(axis=0)
            return
        tables, taken, rows = phase.blend.tables, phase.steps_by_group(first, end), phase.index.rows
        np.add.at(self.tokens, tables.stream_source, held.tokens)
        self.budget_used += float(taken * rows @ (tables.widths / phase.budget.tokens).max(axis=1))
        by_group = tables.by_group(held.tokens.sum(axis=1))
        keys = np.column_stack([tables.widths, rows]).tolist()
        for key, steps, tokens in zip(keys, taken.tolist(), by_group.tolist(), strict=True):
            self.steps[tuple(key)] += steps
            self.shape_tokens[tuple(key)] += tokens
        count = len(tables.sizes)
        passes = np.bincount(tables.stream_source, held.entries, count) / _items(tables)
        amounts: NDArray[np.floating | np.integer] = passes * tables.amounts
        if tables.by == "tokens" and tables.planner.knows_lengths:
            shared = held.tokens[:, tables.planner.shared].sum(axis=1)
            amounts = np.bincount(tables.stream_source, shared, count)
        self.passes[:count] += passes
        self.amounts[:count] += amounts
        self.asked[:count] += np.array(phase.blend.shares, float) * (amounts.sum() or 1)

    def _leave_out(self, counts: Counts) -> None:
        self.left_out += int(counts.entries.sum())
        self.tokens_left_out += counts.tokens.sum(axis=0)


def _items(tables: Tables) -> Ints:
    return np.maximum(tables.items, 1)


def _never_reached(last: StepRange, epochs: int) -> Counts:
    """The rows that were carried over at the end of the last epoch, and so never come."""
    blend, place = last.phase.blend, last.phase.index.place_before(last.end)
    firsts = blend.groups.turns.cursors(place.cursors)
    ends = blend.groups.turns.cursors(np.maximum(blend.groups.rows_before(epochs), place.cursors))
    tables, streams = blend.tables, np.arange(len(firsts))
    if not blend.whole_passes:
        return tables.count_rows(streams, firsts, ends - firsts)
    # One more row may hold the last tokens of the pass, beside the first of the next.
    ends = np.concatenate([each.rows.rows_before_pass(epochs) for each in tables.stream_sets])
    ends += tables.rows_per_pass[1] > 1
    return tables.count_rows(streams, firsts, np.maximum(ends - firsts, 0), before_pass=epochs)


def make_report(timeline: Timeline, fingerprint: str) -> Report:
    first, last = timeline.recipe.tables, timeline.last_phase.blend.tables
    planner, totals, losses = first.planner, _Totals(timeline), _losses(timeline)
    steps, tokens = totals.steps, totals.shape_tokens
    slots = {key: count * key[-1] * sum(key[:-1]) for key, count in sorted(steps.items()) if count}

    def named(counts: Sequence[int]) -> dict[str, int]:
        return dict(zip(planner.features, counts, strict=True))

    unfitted = np.setdiff1d(np.arange(len(last.sizes)), last.stream_source)
    no_weight = sum(min(last.items[source], last.sizes[source]) for source in unfitted.tolist())
    dropped = losses.too_short + losses.too_long + no_weight
    budget_use = totals.budget_used / timeline.num_steps
    is_sparse = budget_use < 0.5 and len(slots) > 1 and timeline.num_steps < 2 * len(slots)
    advice = "a lower max_shapes gives fewer, fuller steps"
    return Report(
        planner=planner.name,
        fingerprint=fingerprint,
        examples=losses.examples,
        kept=losses.examples - dropped,
        dropped=dropped,
        too_short=losses.too_short,
        too_long=losses.too_long,
        no_weight=no_weight,
        truncated=losses.truncated,
        split=losses.split,
        tokens_lost=named(losses.tokens_lost),
        steps=timeline.num_steps,
        left_out=totals.left_out,
        tokens_left_out=named(totals.tokens_left_out.tolist()),
        skipped_steps=totals.skipped_steps,
        skipped=totals.skipped,
        tokens_skipped=named(totals.tokens_skipped.tolist()),
        tokens=named(totals.tokens.sum(axis=0).tolist()),
        density=tokens.total() / sum(slots.values()),
        budget_use=budget_use,
        advice=advice if is_sparse and "max_shapes" in planner.options else "",
        memory_advice=memory_advice(planner.name, sum(last.sizes) * (len(planner.features) == 1)),
        shapes=tuple(
            ShapeReport(
                shape={name: (key[-1], width) for name, width in named(key[:-1]).items()},
                steps=steps[key],
                density=tokens[key] / slots[key],
            )
            for key in slots
        ),
        sources=_sources(timeline, totals),
        packing=_packing(first),
        changes=tuple(_change(timeline, *each) for each in enumerate(timeline.changes)),
        knows_lengths=planner.knows_lengths,
    )


def memory_advice(planner: str, documents: int) -> str:
    """What to do if a plan of so many documents takes gigabytes."""
    if (size := documents * _DOCUMENT_BYTES.get(planner, 0)) < _MANY_BYTES:
        return ""
    return (
        f"a plan by documents takes {size / 1e9:,.1f} GB on each host; chunk on "
        "open_source(concatenate=True) reads no lengths, and takes next to none"
    )


def _losses(timeline: Timeline) -> LengthLosses:
    """The losses of all sources. Where the row length changes, those of the one that loses most."""
    worst: dict[int, LengthLosses] = {}
    for tables in timeline.all_tables:
        for number, corpus in enumerate(tables.corpora):
            both = corpus.losses, worst.get(number, corpus.losses)
            worst[number] = max(both, key=lambda losses: (sum(losses.tokens_lost), losses.split))
    counts = ("examples", "too_short", "too_long", "truncated", "split", "tokens_lost")
    columns = {name: [getattr(losses, name) for losses in worst.values()] for name in counts}
    return LengthLosses(**{name: np.sum(each, axis=0).tolist() for name, each in columns.items()})


def _sources(timeline: Timeline, totals: _Totals) -> tuple[SourceReport, ...]:
    names = timeline.last_phase.blend.tables.names
    if not names:
        return ()
    asked, shares = (each / (each.sum() or 1) for each in (totals.asked, totals.amounts))
    columns = np.array([asked, shares, totals.passes, *_swings(timeline, len(names))])
    planner = timeline.recipe.tables.planner
    features = planner.features if planner.knows_lengths else ()
    of_tokens = (totals.tokens / totals.tokens.sum(axis=0).clip(1)).tolist()
    return tuple(
        SourceReport(name, *row, feature_shares=dict(zip(features, own, strict=False)))  # type: ignore[misc]
        for name, row, own in zip(names, columns.T.tolist(), of_tokens, strict=True)
    )


def _swings(timeline: Timeline, num_sources: int) -> tuple[Floats, Floats]:
    """For each source, how far its share of one step and of 100 strays from the share asked."""
    count, lookahead = min(timeline.num_steps, _SWING_STEPS), Lookahead()
    drawn, asked = np.zeros((2, count, num_sources))
    for phase, first, end, start in timeline.step_ranges(0, count):
        tables = phase.blend.tables
        shares, per_item = np.array(phase.blend.shares, float), tables.amounts / _items(tables)
        for number in range(start, start + end - first) if start is not None else ():
            step = timeline.step(number, lookahead)
            amounts = per_item[step.sources]
            if tables.planner.knows_lengths and tables.by == "tokens":
                amounts = np.array(list(step.lengths.values()))[tables.planner.shared].sum(axis=0)
            drawn[number] = np.bincount(step.sources, amounts, num_sources)
            asked[number, : len(shares)] = shares * amounts.sum()
    errors = np.cumsum(np.vstack([np.zeros(num_sources), drawn - asked]), axis=0)
    sizes = np.cumsum(np.append(0, drawn.sum(axis=1)))[:, None]

    def swing(window: int) -> Floats:
        size = np.maximum(sizes[window:] - sizes[:-window], 1)
        return np.asarray((abs(errors[window:] - errors[:-window]) / size).max(axis=0))

    return swing(1), swing(min(100, count))


def _change(timeline: Timeline, number: int, change: Change) -> ChangeReport:
    if isinstance(change, Skip):
        return ChangeReport(change.at_step, f"{change.steps:,} steps skipped")
    if isinstance(change, Remix):
        added = f", and {', '.join(change.added.names)} added" if change.added else ""
        return ChangeReport(change.at_step, f"new weights{added}")
    given = {
        timeline.recipe.tables.planner.budget_name: change.tokens,
        "row_multiple": change.row_multiple and (change.row_multiple,),
        "row_length": change.row_length,
    }
    what = ", ".join(
        f"{name}={values[0] if len(set(values)) == 1 else list(values)}"
        for name, values in given.items()
        if values
    )
    tables = timeline.cache.tables.get(number)
    if tables is None or tables.pieces is None:
        return ChangeReport(change.at_step, what)
    before = timeline.before_change(number)
    if change.restart:
        repeated = _repeated(timeline, change.at_step, tables, *before) if before else 0
        return ChangeReport(change.at_step, f"{what}, in a new pass", repeated=repeated)
    count, tokens, longest = tables.pieces
    mean, advice = tokens / max(count, 1), ""
    if count and before and _are_short(mean, longest, tables, before[0]):
        advice = "These are short for the new rows: restart=True begins a pass of whole documents."
    return ChangeReport(change.at_step, what, count, mean, longest, advice)


def _are_short(mean: float, longest: int, new: Tables, old: Tables) -> bool:
    """Whether the cuts for shorter rows have left pieces that a new pass would not have."""
    width = int(new.widths.max())
    if width <= old.widths.max():
        return False
    rows = [each.rows.body for each in new.stream_sets if isinstance(each.rows, LeftoverRows)]
    if not rows:  # The pieces are runs of tokens, and any that is shorter than a row cuts it.
        return mean < width
    lengths = np.concatenate([each.items.lengths.max(axis=1) for each in rows])
    usual = np.average(lengths, weights=np.concatenate([each.items.count for each in rows]))
    was_cut = any(corpus.losses.split for corpus in old.corpora)
    return was_cut and bool(min(mean / usual, longest / lengths.max()) < 0.75)


def _repeated(timeline: Timeline, at_step: int, new: Tables, old: Tables, cursors: Ints) -> int:
    """The tokens that a restart repeats. Shuffled passes are independent, so shares multiply."""
    restarts = (c.at_step for c in timeline.changes if isinstance(c, Rebudget) and c.restart)
    stop = min([timeline.num_steps, *(step for step in restarts if step > at_step)])
    if stop <= at_step:
        return 0
    then, (_, now), count = old.passes_before(cursors), timeline.passed_before(stop), len(cursors)
    had = np.where(then.left > 0, 1 - then.left, 0)
    comes = ((now.begun - now.left)[:count] - then.begun).clip(0, 1)
    again = np.minimum(had, comes) if timeline.recipe.run.seed is None else had * comes
    rows: Ints = ceil_div(new.rows_per_pass[0], new.rows_per_pass[1])
    tokens = new.count(np.zeros_like(rows), rows).tokens.sum(axis=1)
    tokens = tokens - rows * new.planner.options.get("overlap", 0) * len(new.planner.features)
    return round(float(again @ tokens[:count]))


def _packing(tables: Tables) -> PackingReport | None:
    """The figures of tables that put several whole items in a row."""
    rows, features = tables.stream_sets[0].rows, tables.planner.features
    if not tables.max_segments or not isinstance(rows, ItemRows):
        return None
    widths, max_segments = tables.widths[0].tolist(), tables.planner.options.get("max_segments")
    tokens, items = rows.items.tokens, int(rows.kind_edges[-1])
    bounds = [ceil_div(total, width) for total, width in zip(tokens, widths, strict=True)]
    # A pool is tied to one row if all its segments are in one pattern that occurs once.
    pattern = np.repeat(np.arange(len(rows.row_edges) - 1), np.diff(rows.segment_edges))
    any_pattern = np.empty(len(rows.pool_edges) - 1, np.int64)
    any_pattern[rows.segment_pool] = pattern
    free = (pattern != any_pattern[rows.segment_pool]) | (np.diff(rows.row_edges)[pattern] > 1)
    suggested = None
    if len(widths) > 1 and any(tokens):
        longest = rows.items.lengths.max(axis=0).tolist()
        even = [sum(widths) * total // sum(tokens) for total in tokens]
        lengths = zip(features, even, longest, strict=True)
        suggested = {name: ceil_div(max(*both, 1), 8) * 8 for name, *both in lengths}
    return PackingReport(
        rows=int(rows.row_edges[-1]),
        lower_bound=max(*bounds, ceil_div(items, max_segments or items)),
        max_segments=max_segments or rows.most_entries,
        movable=int(np.diff(rows.pool_edges)[np.unique(rows.segment_pool[free])].sum()) / items,
        suggested_row_length=suggested,
    )

"""Working out the figures of a report."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.changes import Change, Remix, Skip
from agnoload.planning.counting import count_between, count_rows, entries_between
from agnoload.planning.inputs.items import LengthLosses
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.ordering.row_streams import RowStreams
from agnoload.planning.ordering.row_supply import Counts
from agnoload.planning.report import ChangeReport, PackingReport, Report, ShapeReport, SourceReport
from agnoload.planning.tables import Tables
from agnoload.planning.timeline import Span, Timeline

Floats = NDArray[np.float64]

# The swing of shares is measured by drawing this many steps.
_SWING_STEPS = 300


class _Totals:
    """Sums over the spans of a run. A shape's key is its padded lengths and then its rows."""

    def __init__(self, timeline: Timeline) -> None:
        tables = timeline.last_era.course.tables
        self.steps: Counter[tuple[int, ...]] = Counter()
        self.shape_tokens: Counter[tuple[int, ...]] = Counter()
        # By source: the amount drawn, the amount asked for, and the passes.
        self.amounts, self.asked, self.passes = np.zeros((3, len(tables.sizes)))
        features = len(tables.planner.features)
        self.tokens, self.tokens_left_out, self.tokens_skipped = np.zeros((3, features), np.int64)
        self.left_out, self.skipped, self.skipped_steps, self.budget_used = 0, 0, 0, 0.0
        spans = list(timeline.spans())
        for span in spans:
            self._add(span)
        if timeline.recipe.epoch_end == "carry" and (epochs := timeline.recipe.run.num_epochs):
            self._leave_out(_never_reached(spans[-1], epochs))

    def _add(self, span: Span) -> None:
        era, first, end, number = span
        held, dropped = count_between(era, first, end)
        self._leave_out(dropped)
        if number is None:
            self.skipped_steps += end - first
            self.skipped += entries_between(era, first, end)
            self.tokens_skipped += held.tokens.sum(axis=0)
            return
        tables, taken, rows = era.course.tables, era.steps_by_group(first, end), era.phase.rows
        self.tokens += held.tokens.sum(axis=0)
        self.budget_used += float(taken * rows @ (tables.widths / era.budget.tokens).max(axis=1))
        by_group = np.zeros_like(taken)
        np.add.at(by_group, tables.stream_group, held.tokens.sum(axis=1))
        keys = np.column_stack([tables.widths, rows]).tolist()
        for key, steps, tokens in zip(keys, taken.tolist(), by_group.tolist(), strict=True):
            self.steps[tuple(key)] += steps
            self.shape_tokens[tuple(key)] += tokens
        count = len(tables.sizes)
        passes = np.bincount(tables.stream_source, held.entries, count) / _items(tables)
        amounts: NDArray[Any] = passes * tables.amounts
        if tables.by == "tokens" and tables.planner.knows_lengths:
            amounts = np.bincount(tables.stream_source, held.tokens.sum(axis=1), count)
        self.passes[:count] += passes
        self.amounts[:count] += amounts
        self.asked[:count] += np.array(era.course.shares, float) * (amounts.sum() or 1)

    def _leave_out(self, counts: Counts) -> None:
        self.left_out += int(counts.entries.sum())
        self.tokens_left_out += counts.tokens.sum(axis=0)


def _items(tables: Tables) -> Ints:
    return np.maximum(tables.items, 1)


def _never_reached(last: Span, epochs: int) -> Counts:
    """The rows that were carried over at the end of the last epoch, and so never come."""
    course, place = last.era.course, last.era.phase.place_before(last.end)
    firsts = course.groups.turns.cursors(place.cursors)
    ends = course.groups.turns.cursors(np.maximum(course.groups.rows_before(epochs), place.cursors))
    tables, streams = course.tables, np.arange(len(firsts))
    if not course.whole_passes:
        return count_rows(tables, streams, firsts, ends - firsts)
    # One more row may hold the last tokens of the pass, beside the first of the next.
    ends = np.concatenate([part.rows.rows_before_pass(epochs) for part in tables.parts])
    ends += tables.rows_per_pass[1] > 1
    return count_rows(tables, streams, firsts, np.maximum(ends - firsts, 0), before_pass=epochs)


def make_report(timeline: Timeline, fingerprint: str) -> Report:
    first, last = timeline.recipe.tables, timeline.last_era.course.tables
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
        tokens=named(totals.tokens.tolist()),
        density=tokens.total() / sum(slots.values()),
        budget_use=budget_use,
        advice=advice if is_sparse and "max_shapes" in planner.options else "",
        shapes=tuple(
            ShapeReport(
                shape={name: (key[-1], width) for name, width in named(key[:-1]).items()},
                steps=steps[key],
                density=tokens[key] / slots[key],
            )
            for key in slots
        ),
        sources=_sources(timeline, totals),
        packing=planner.describe_packing(first.parts[0].rows),
        changes=tuple(_change(timeline, *each) for each in enumerate(timeline.changes)),
        knows_lengths=planner.knows_lengths,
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
    names = timeline.last_era.course.tables.names
    if not names:
        return ()
    asked, shares = (each / (each.sum() or 1) for each in (totals.asked, totals.amounts))
    columns = np.array([asked, shares, totals.passes, *_swings(timeline, len(names))])
    return tuple(SourceReport(n, *row) for n, row in zip(names, columns.T.tolist(), strict=True))


def _swings(timeline: Timeline, num_sources: int) -> tuple[Floats, Floats]:
    """For each source, how far its share of one step and of 100 strays from the share asked."""
    count, lookahead = min(timeline.num_steps, _SWING_STEPS), Lookahead()
    drawn, asked = np.zeros((2, count, num_sources))
    for era, first, end, start in timeline.spans(0, count):
        tables = era.course.tables
        shares, per_item = np.array(era.course.shares, float), tables.amounts / _items(tables)
        for number in range(start, start + end - first) if start is not None else ():
            step = timeline.step(number, lookahead)
            amounts = per_item[step.sources]
            if tables.planner.knows_lengths and tables.by == "tokens":
                amounts = np.sum(list(step.lengths.values()), axis=0)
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
    tables = timeline.known.tables.get(number)
    if tables is None or tables.pieces is None:
        return ChangeReport(change.at_step, what)
    count, tokens, longest = tables.pieces
    return ChangeReport(change.at_step, what, count, tokens / max(count, 1), longest)


def report_packing(
    rows: RowStreams, features: tuple[str, ...], widths: tuple[int, ...], max_segments: int | None
) -> PackingReport:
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

"""What a plan holds, for people."""

from collections.abc import Sequence
from dataclasses import dataclass

from agnoload.planning.step import Shape, rows_of

_MOST_SHOWN = 32


@dataclass(frozen=True)
class ShapeReport:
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
    """

    name: str
    asked: float
    share: float
    passes: float
    step_swing: float
    hundred_swing: float


@dataclass(frozen=True)
class ChangeReport:
    """One change to the run.

    Attributes:
        at_step: the step from which it holds.
        what: the change, in a few words.
        pieces: for a new row length, how many pieces the current passes had left.
        mean_piece: their mean length in tokens.
        longest_piece: the length of the longest.
    """

    at_step: int
    what: str
    pieces: int | None = None
    mean_piece: float | None = None
    longest_piece: int | None = None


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
        dropped: the sum of `too_short`, `too_long` and `no_weight`.
        no_weight: the examples of sources that never have a share.
        truncated: kept, but cut.
        split: kept, in several pieces.
        tokens_lost: by feature, to dropping and cutting.
        left_out: examples that `remainder="drop"` leaves out, over all epochs.
        tokens_left_out: by feature, their tokens.
        skipped_steps: the steps whose data `skip` passes over.
        skipped: the examples and pieces in those steps.
        tokens_skipped: by feature, their tokens.
        tokens: by feature, the real tokens of all steps.
        density: real tokens over all slots, filler rows included.
        budget_use: slots over the budget, in the fullest feature of a step, on average. It is low
            where the data has fewer full steps than shapes; a lower `max_shapes` then raises it.
        advice: how to raise `budget_use`, if it is low.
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
        rows = [
            [
                *(s.name, f"{s.asked:.2%}", f"{s.share:.2%}", f"{s.passes:.3g}"),
                *(f"{s.step_swing:.1%}", f"{s.hundred_swing:.2%}"),
            ]
            for s in self.sources[:_MOST_SHOWN]
        ]
        header = ["source", "asked", "share", "passes", "swing in a step", "in 100"]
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

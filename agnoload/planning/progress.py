"""How far a run has come through each source, and whether that is further than is allowed."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints
from agnoload.planning.inputs.mixture import is_within
from agnoload.planning.timeline import Timeline

PLAIN = "data"  # The name of a data set that is no mixture.
_MOST_PIECES, _PIECE_BYTES = 2**24, 120


class Progress(NamedTuple):
    """What some steps hold of one source.

    Attributes:
        tokens: by feature, exactly as the steps count them. It is empty for `fixed`.
        examples: the examples, or pieces of them. For `chunk`, it is an estimate from the mean
            length of a document. Those of a concatenated source are its files.
        passes: how often that goes through the source.
    """

    tokens: dict[str, int]
    examples: int
    passes: float


class Drawn(NamedTuple):
    """What the steps before `step` hold, by source. `tokens` is [sources, features]."""

    step: int
    tokens: Ints
    entries: NDArray[np.float64]
    passes: NDArray[np.float64]


def drawn_before(timeline: Timeline, step: int, known: Drawn | None) -> Drawn:
    """Only the steps after those that are `known` are counted, since packed rows must be drawn."""
    if known is None or known.step > step:
        last = timeline.last_phase.blend.tables
        tokens = np.zeros((len(last.sizes), len(last.planner.features)), np.int64)
        known = Drawn(0, tokens, np.zeros(len(tokens)), np.zeros(len(tokens)))
    tokens, entries, passes = known.tokens.copy(), known.entries.copy(), known.passes.copy()
    for phase, first, end, number in timeline.step_ranges(known.step, step):
        if number is not None:
            tables, (held, _) = phase.blend.tables, phase.count_between(first, end)
            sources = tables.stream_source
            np.add.at(tokens, sources, held.tokens)
            np.add.at(entries, sources, held.entries)
            np.add.at(passes, sources, held.entries / np.maximum(tables.items, 1)[sources])
    return Drawn(step, tokens, entries, passes)


def by_source(timeline: Timeline, drawn: Drawn) -> dict[str, Progress]:
    tables = timeline.last_phase.blend.tables
    features = tables.planner.features if tables.planner.knows_lengths else ()
    columns = (each.tolist() for each in (drawn.tokens, drawn.entries, drawn.passes))
    # Rounding hides in how many parts the steps were counted.
    return {
        name: Progress(dict(zip(features, tokens, strict=False)), round(round(n, 4)), round(p, 9))
        for name, tokens, n, p in zip(tables.names or [PLAIN], *columns, strict=True)
    }


def check_passes(timeline: Timeline) -> None:
    """Refuse a run that goes through a source more often than the mixture's `max_passes`.

    What was skipped counts, as does the rest of a pass that was restarted: to leave those out does
    not keep the others from coming again.
    """
    caps = timeline.recipe.tables.planner.max_passes
    if not caps or not timeline.num_steps:
        return
    tables, (begun, left) = timeline.passed_before(timeline.num_steps)
    rows, per = tables.rows_per_pass
    for source in np.unique(tables.stream_source).tolist():
        name, own = tables.names[source], tables.stream_source == source
        cap = min((cap for key, cap in caps.items() if is_within(name, key)), default=math.inf)
        passes = np.average((begun - left)[own], weights=(rows / per)[own])
        # Shares are met only to the row, and a source's shapes do not end a pass at one step.
        most, one_row = int(begun[own].max()), 1 / (rows / per)[own].sum()
        if passes > cap + one_row or most >= cap + 1:
            again = f"and some of it comes {most:,} times, " * (most > 1)
            raise ValueError(
                f"The run goes {passes:.4g} times through the source {name!r}, {again}but "
                f"max_passes={cap:g}. Lower its weight, shorten the run or raise max_passes."
            )


def check_leftovers(timeline: Timeline, at_step: int, row_length: tuple[int, ...]) -> None:
    """Refuse a new row length whose unread pieces would take far more memory than the plan."""
    if not at_step or timeline.recipe.run.seed is None:
        return
    tables, (_, left) = timeline.passed_before(at_step)
    if tables.widths.tolist() == [list(row_length)]:
        return
    rows, per = tables.rows_per_pass
    pieces = int(rows / per @ (left * (1 - left)))  # An unread row after a read one starts each.
    if pieces > max(_MOST_PIECES, sum(tables.sizes)):
        raise ValueError(
            f"A new row_length at step {at_step:,} would plan the unread rest of the passes again: "
            f"about {pieces:,} pieces, which take {pieces * _PIECE_BYTES / 1e9:,.0f} GB on each "
            "host. Pass restart=True, which begins a new pass at no such cost."
        )

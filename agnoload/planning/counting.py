"""Counts of the entries and tokens in a range of steps, without building the steps."""

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.era import Era
from agnoload.planning.ordering.phase import Place
from agnoload.planning.ordering.row_supply import Counts, rows_in_blocks
from agnoload.planning.tables import Tables


def count_between(era: Era, first: int, end: int) -> tuple[Counts, Counts]:
    """For each stream: what the steps between two positions hold, and what `remainder="drop"`
    leaves out among them.
    """
    begin, finish, dropped = _ends(era, first, end)
    return era.course.tables.count(begin, finish).plus(dropped, -1), dropped


def entries_between(era: Era, first: int, end: int) -> int:
    """The exact number of entries in the steps between two positions."""
    if era.course.tables.max_segments is None and era.phase.epoch_end != "drop":
        # Every row is one entry, so the cursors say it all.
        place = era.phase.place_before
        return int((place(end).cursors - place(first).cursors).sum())
    begin, finish, dropped = _ends(era, first, end)
    return era.course.tables.count_entries(begin, finish) - int(dropped.entries.sum())


def advance_by_entries(era: Era, position: int, limit: int, wanted: int) -> tuple[int, int]:
    """The first position up to `limit` by which `wanted` more entries have come, and how many."""
    # Strides double and then halve. Each counts only new steps, since that can be a scan.
    gained, stride, overshot = 0, 1, False
    while position < limit and gained < wanted:
        stride = min(stride, limit - position)
        more = entries_between(era, position, position + stride)
        if gained + more < wanted or stride == 1:
            position, gained = position + stride, gained + more
        else:
            overshot = True
        stride = max(stride // 2, 1) if overshot else stride * 2
    return position, gained


def _ends(era: Era, first: int, end: int) -> tuple[Ints, Ints, Counts]:
    """The streams' cursors at two positions, and what the dropped rows between them hold."""
    phase, turns = era.phase, era.course.groups.turns
    begin: Place = phase.origin if first == phase.first_step else phase.place_before(first)
    finish = phase.place_before(end)
    cursors = turns.cursors(begin.cursors)
    # Only a plain data set drops rows, and there each group is the stream of the same number.
    streams, firsts, counts = phase.dropped(begin.epoch, finish.epoch)
    firsts = firsts + cursors[streams] - begin.cursors[streams]
    dropped = count_rows(era.course.tables, streams, firsts, counts)
    return cursors, turns.cursors(finish.cursors), dropped


def count_rows(
    tables: Tables, streams: Ints, firsts: Ints, counts: Ints, before_pass: int | None = None
) -> Counts:
    """Draw some ranges of rows, and count what they hold of the passes before `before_pass`."""
    totals = np.zeros((1 + len(tables.planner.features), len(tables.stream_source)), np.int64)
    if not tables.planner.knows_lengths:  # A row is one example of length 1.
        np.add.at(totals.T, streams, counts[:, None])
        return Counts(totals[0].astype(np.float64), totals[1:].T)
    for of_row, cursors in rows_in_blocks(streams, firsts, counts):
        entries = tables.draw(of_row, cursors)
        counted = 1 if before_pass is None else (entries.passes < before_pass).astype(np.int64)
        of_entry = of_row.repeat(entries.per_row)
        for total, column in zip(totals, [1, *entries.lengths], strict=True):
            np.add.at(total, of_entry, column * counted)
    return Counts(totals[0].astype(np.float64), totals[1:].T)

"""Which steps hold an example, and which examples any step holds."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from agnoload.core.checks import one_of, whole_number
from agnoload.core.ragged import Ints
from agnoload.planning.era import Era
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.timeline import Timeline


def example_id(timeline: Timeline, example: int, source: str | None) -> int:
    """An example's id in the whole plan, given that id or its index within a source."""
    tables = timeline.last_era.course.tables
    if source is None:
        return whole_number("example", example, 0, sum(tables.sizes) - 1)
    number = tables.names.index(one_of("source", source, tables.names))
    return sum(tables.sizes[:number]) + whole_number(
        "example", example, 0, tables.sizes[number] - 1
    )


def find_steps(timeline: Timeline, example: int, start: int, stop: int) -> list[int]:
    """The numbers of the steps from `start` up to `stop` that hold an example.

    The tables invert their permutations to give the rows that hold it. Cursors only ever rise, so
    bisection then gives the step that takes each row.
    """
    served = [span for span in timeline.spans(start, stop) if span.number is not None]
    numbers = []
    for tables, grouped in groupby(served, lambda span: span.era.course.tables):
        spans = list(grouped)
        firsts = spans[0].era.stream_cursors(spans[0].first)
        streams, cursors = tables.find(example, firsts, spans[-1].era.stream_cursors(spans[-1].end))
        for era, first, end, number in spans if len(streams) else ():
            low, high = era.stream_cursors(first)[streams], era.stream_cursors(end)[streams]
            inside = (low <= cursors) & (cursors < high)
            positions = _positions(era, first, end, streams[inside], cursors[inside])
            numbers += [(number or 0) + position - first for position in positions]
    return numbers


def kept_examples(timeline: Timeline) -> Ints:
    """The ids of the examples in any step. Steps are read only until all that can come have."""
    every = timeline.all_tables
    drawn = set(every[-1].stream_source.tolist())
    items = [tables.items for tables in every]
    possible = sum(
        min(size, max(each[source] for each in items if source < len(each)))
        for source, size in enumerate(every[-1].sizes)
        if source in drawn
    )
    seen, count, lookahead = np.zeros(sum(every[-1].sizes), bool), 0, Lookahead()
    for number in range(timeline.num_steps):
        examples = timeline.step(number, lookahead).indices
        count += len(np.unique(examples[~seen[examples]]))
        seen[examples] = True
        if count >= possible:
            break
    return np.flatnonzero(seen)


def _positions(era: Era, first: int, end: int, streams: Ints, cursors: Ints) -> Iterator[int]:
    """The positions of the steps that take these rows, which all lie between `first` and `end`."""
    if not len(streams):
        return
    if end - first == 1:
        # Rows that `remainder="drop"` leaves out lie between two steps, and so belong to none.
        _, group, begin, finish = era.phase.locate(first)
        taken = era.course.groups.turns.rows(group, begin, finish)
        same = (np.equal.outer(streams, taken[0])) & np.equal.outer(cursors, taken[1])
        if same.any():
            yield first
        return
    middle = (first + end) // 2
    before = cursors < era.stream_cursors(middle)[streams]
    yield from _positions(era, first, middle, streams[before], cursors[before])
    yield from _positions(era, middle, end, streams[~before], cursors[~before])

"""Drawing the rows of a few steps at once when steps are read in order. It changes no step."""

from collections.abc import Callable
from typing import NamedTuple

from agnoload.core.ragged import Ints, ceil_div, offsets_of
from agnoload.planning.ordering.row_supply import Entries
from agnoload.planning.ordering.step_index import ShapeGroups, StepIndex

# A draw takes hundreds of NumPy calls whatever its size. At this many entries they cease to matter.
_ENTRIES = 16_384
_MOST_GROUPS = 64
# Those calls take as long as drawing about this many entries.
_FIXED_COST = 1024


class _Drawn(NamedTuple):
    """A group's rows from the cursor `first` on. `edges` divides the entries into rows."""

    groups: ShapeGroups
    first: int
    edges: Ints
    entries: Entries


class _Arranged(NamedTuple):
    """Whole steps from the position `first` on. `edges` divides the entries into steps."""

    step_index: StepIndex
    first: int
    edges: list[int]
    entries: Entries
    rows: Ints


class Lookahead:
    """Threads may share one, since what it keeps is replaced whole and is always correct."""

    def __init__(self) -> None:
        self._drawn: dict[int, _Drawn] = {}
        self._arranged: _Arranged | None = None
        self._last_step, self._entries_a_row = -_ENTRIES, 1

    def steps_to_draw(self, step: int, rows: int) -> int:
        """How many steps of so many rows are worth drawing at once, from this one on."""
        # A worker among several reads every few steps, and gains too if those between are small.
        in_order = step > self._last_step
        entries = rows * self._entries_a_row
        wasted = (step - self._last_step - 1) * entries
        return max(_ENTRIES // entries, 1) if in_order and wasted <= _FIXED_COST else 1

    def draw(
        self,
        step: int,
        draw: Callable[[Ints, Ints], Entries],
        groups: ShapeGroups,
        group: int,
        begin: int,
        end: int,
    ) -> Entries:
        """The entries of a step that takes a group's rows from `begin` up to `end`."""
        kept, rows = self._drawn.get(group), end - begin
        if (
            kept is None
            or kept.groups is not groups
            or not kept.first <= begin <= kept.first + len(kept.entries.per_row) - rows
        ):
            steps = self.steps_to_draw(step, rows)
            if steps == 1 or not groups.turns.by_row or len(groups.full_rows) > _MOST_GROUPS:
                return draw(*groups.turns.rows(group, begin, end))
            # A run may end with this epoch, so a draw goes further only as earlier ones are used.
            epoch_rows = max(int(groups.full_rows[group]), 1)
            reach = max(epoch_rows - begin % epoch_rows, 2 * len(kept.edges) if kept else 0)
            rows *= max(min(steps, ceil_div(reach, rows)), 1)
            entries = draw(*groups.turns.rows(group, begin, begin + rows))
            kept = self._drawn[group] = _Drawn(groups, begin, offsets_of(entries.per_row), entries)
        first, last = begin - kept.first, end - kept.first
        per_row, table = kept.entries
        return Entries(per_row[first:last], table[:, kept.edges[first] : kept.edges[last]].copy())

    def keep(
        self, index: StepIndex, step: int, steps: int, entries: Entries, rows: Ints
    ) -> tuple[Entries, Ints]:
        """Take note of some steps that have been arranged, and give the first of them."""
        self._last_step, self._entries_a_row = step, len(rows) // len(entries.per_row)
        if steps == 1:
            return entries, rows
        edges = offsets_of(entries.per_row)[:: len(entries.per_row) // steps].tolist()
        self._arranged = kept = _Arranged(index, step, edges, entries, rows)
        return _one_step(kept, 0)

    def arranged(self, index: StepIndex, step: int) -> tuple[Entries, Ints] | None:
        """A step's entries and their rows, if it was arranged along with an earlier one."""
        kept = self._arranged
        if (
            kept is None
            or kept.step_index is not index
            or not 0 <= step - kept.first < len(kept.edges) - 1
        ):
            return None
        self._last_step = step
        return _one_step(kept, step - kept.first)


def _one_step(kept: _Arranged, number: int) -> tuple[Entries, Ints]:
    """A copy, since the caller may change it."""
    (per_row, table), (first, end) = kept.entries, kept.edges[number : number + 2]
    each = len(per_row) // (len(kept.edges) - 1)
    per_row = per_row[number * each : (number + 1) * each]
    return Entries(per_row, table[:, first:end].copy()), kept.rows[first:end].copy()

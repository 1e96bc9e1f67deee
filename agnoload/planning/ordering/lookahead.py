"""Drawing the rows of a few steps at once when steps are read in order. It changes no step."""

from collections.abc import Callable
from typing import NamedTuple

from agnoload.planning.ordering.row_supply import Entries
from agnoload.planning.ordering.shape_groups import ShapeGroups
from agnoload.ragged import Ints, offsets_of

# A draw takes hundreds of NumPy calls whatever its size. At this many entries they cease to matter.
_ENTRIES = 16_384
_MOST_GROUPS = 64


class _Drawn(NamedTuple):
    """A group's rows from the cursor `first` on. `edges` divides the entries into rows."""

    groups: ShapeGroups
    first: int
    edges: Ints
    entries: Entries


class Lookahead:
    """Threads may share one, since what it keeps is replaced whole and is always correct."""

    def __init__(self) -> None:
        self._kept: dict[int, _Drawn] = {}
        self._last_step, self._entries_a_row = -2, 1

    def draw(
        self,
        step: int,
        draw: Callable[[Ints, Ints], Entries],
        groups: ShapeGroups,
        group: int,
        begin: int,
        end: int,
    ) -> Entries:
        """The entries of a step that takes a group's rows from `begin` up to `end`.

        The result may be a view of what is kept, so it must not be changed.
        """
        in_order, self._last_step = step == self._last_step + 1, step
        kept, rows = self._kept.get(group), end - begin
        if (
            kept is None
            or kept.groups is not groups
            or not kept.first <= begin <= kept.first + len(kept.entries.per_row) - rows
        ):
            if not (in_order and groups.turns.by_row and len(groups.full_rows) <= _MOST_GROUPS):
                return self._learn(draw(*groups.turns.rows(group, begin, end)))
            # A draw stays within an epoch, since one that spans passes needs a key for every row.
            epoch_rows = max(int(groups.full_rows[group]), 1)
            steps = _ENTRIES // (rows * self._entries_a_row)
            rows = max(min(rows * steps, epoch_rows - begin % epoch_rows), rows)
            entries = self._learn(draw(*groups.turns.rows(group, begin, begin + rows)))
            kept = self._kept[group] = _Drawn(groups, begin, offsets_of(entries.per_row), entries)
        first, last = begin - kept.first, end - kept.first
        per_row, table = kept.entries
        return Entries(per_row[first:last], table[:, kept.edges[first] : kept.edges[last]])

    def _learn(self, entries: Entries) -> Entries:
        self._entries_a_row = len(entries.examples) // len(entries.per_row)
        return entries

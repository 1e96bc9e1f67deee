"""Drawing a few steps' rows at once when steps are read in order. It changes no step."""

from agnoload.planning.ordering.row_streams import Drawn, Layout
from agnoload.planning.ordering.shape_groups import Groups
from agnoload.ragged import Ints, offsets_of

# A draw takes hundreds of NumPy calls whatever its size. At this many items they cease to matter.
_ITEMS = 16_384
_MOST_GROUPS = 64


class Lookahead:
    """Threads may share one: each entry is replaced whole, and any entry is correct."""

    def __init__(self, layout: Layout, groups: Groups) -> None:
        self._layout, self._groups = layout, groups
        # A mixture orders the sources within each step, so its draws cannot be cut up afterwards.
        self._usable = len(groups.streams) == len(groups.widths) <= _MOST_GROUPS
        self._kept: dict[int, tuple[int, Ints, Drawn]] = {}
        self._last_step, self._items_a_row = -2, 1

    def draw(self, step: int, group: int, begin: int, end: int) -> Drawn:
        """The items of a step, which takes rows `begin` to `end` of a group."""
        if not self._usable:
            return self._layout.draw(*self._groups.stream_rows(group, begin, end))
        in_order, self._last_step = step == self._last_step + 1, step
        kept, rows = self._kept.get(group), end - begin
        if kept is None or begin < kept[0] or end > kept[0] + len(kept[2].per_row):
            if in_order:
                steps = _ITEMS // (rows * self._items_a_row)
                # Not into the next pass, which would need a key for every row.
                whole = max(int(self._groups.whole[group]), 1)
                rows = max(min(rows * steps, whole - begin % whole), rows)
            drawn = self._layout.draw(*self._groups.stream_rows(group, begin, begin + rows))
            self._items_a_row = len(drawn.kinds) // rows
            kept = self._kept[group] = begin, offsets_of(drawn.per_row), drawn
        first, edges, (per_row, kinds, numbers) = kept
        items = slice(edges[begin - first], edges[end - first])
        return Drawn(per_row[begin - first : end - first], kinds[items], numbers[items])

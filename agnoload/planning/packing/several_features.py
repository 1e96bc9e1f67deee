"""The packer for several features: many rows at once, each looking two examples ahead."""

import numpy as np

from agnoload.planning.packing.rows import FULL, Demand, noise, sort_order
from agnoload.planning.packing.size_index import Grid
from agnoload.ragged import Ints, offsets_of, ranges

_NO_FIT = 1 << 62


def pack_in_waves(demand: Demand, lean: int) -> Ints:
    """The row of each example, for a demand whose counts are all 1.

    Among near-equal fits, a positive `lean` favours a long and a short example over two of
    middling length, and a negative one the reverse. Which pays off depends on the data.
    """
    grid = Grid(demand.sizes)
    longest = sort_order((grid.sizes * (FULL // demand.capacity)[:, None]).max(axis=0))[::-1]
    row_of = np.empty(demand.examples, np.int64)
    tokens, examples, done, turn = demand.tokens.copy(), demand.examples, 0, 0
    while examples:
        wave = _Wave(demand, grid, tokens, examples, lean)
        # Each row starts with one of the longest examples, which are the hardest to place.
        rows = open_rows = np.arange(len(wave.slots))
        cells = longest[np.searchsorted(np.cumsum(grid.stock[longest]), rows, "right")]
        while len(rows):
            served, placed = grid.take(cells)
            wave.fill(rows[served], demand.sizes[:, placed])
            row_of[placed] = done + rows[served]
            tokens -= demand.sizes[:, placed].sum(axis=1)
            examples -= len(placed)
            turn += 1
            open_rows, rows, cells = wave.claims(open_rows, turn)
        done += len(wave.slots)
    return row_of


class _Wave:
    """Rows that are filled together. In each turn every one of them claims its next examples."""

    def __init__(self, demand: Demand, grid: Grid, tokens: Ints, examples: int, lean: int) -> None:
        needs = tokens * 256 // demand.capacity
        rows_left = max(int(needs.max()) >> 8, examples // demand.slots, 1)
        # Rows of one wave compete for the same examples, which hurts most where they hold few.
        # A floor on the count keeps the last waves from dwindling slowly.
        share = 32 if demand.mean_width < 8 and demand.examples < 1 << 15 else 16
        count = max(rows_left // share, min(4 + (demand.bound >> 10), rows_left // 2), 1)
        self.grid = grid
        self.mean = np.maximum(tokens * 256 // examples, 1)[:, None]
        self.room = np.repeat(demand.capacity[:, None], count, axis=1)
        # No row needs to be far wider than the rest will be.
        self.slots = np.full(count, min(demand.slots, 4 * examples // rows_left + 16), np.int64)
        # Slots may run out before tokens do.
        self.crowded = examples * 256 // demand.slots * 5 >= int(needs.max()) * 4
        # For very many examples, speed counts for more than the last tenth of a percent.
        self.tries = 32 if demand.examples < 1 << 18 else 8

        # Room matters in the feature that needs the most rows, and hardly at all in one that
        # needs a fifth fewer. A feature that falls behind thus gains weight and catches up.
        weights = needs * 1024 // max(int(needs.max()), 1)
        for _ in range(4):
            weights = weights * weights >> 10
        weights = np.maximum(weights, 16)
        self.shares = FULL // demand.capacity
        self.prices = np.maximum(self.shares * weights // weights.sum(), 1)
        self.values = (grid.sizes * self.prices[:, None]).sum(axis=0)
        self.bonus = (self.values >> 16) ** 2 * lean
        self.cells = np.flatnonzero(grid.stock)
        self.cells = self.cells[sort_order(self.values[self.cells])]

    def fill(self, rows: Ints, sizes: Ints) -> None:
        np.subtract.at(self.slots, rows, 1)
        for room, lengths in zip(self.room, sizes, strict=True):
            np.subtract.at(room, rows, lengths)

    def claims(self, rows: Ints, turn: int) -> tuple[Ints, Ints, Ints]:
        """Those of `rows` that can take more, and the row and cell of each claim they make."""
        grid = self.grid
        self.cells = self.cells[grid.stock[self.cells] > 0]
        grid.prefer(self.cells)
        single = grid.best(self.room[:, rows])
        hungry = (single > 0) & (self.slots[rows] > 0)
        rows, single = rows[hungry], single[hungry]
        if not len(rows):
            return rows, rows, rows
        room, slots = self.room[:, rows], self.slots[rows]

        # A row with room for many takes a run of them, so that turns grow only as a logarithm.
        run = np.maximum(np.minimum((room * 256 // self.mean).min(axis=0), slots) // 4, 1)
        drawn, starts, after = self._draw(room, slots, run, turn)
        too_long = (after < 0).any(axis=0)
        after = np.maximum(after, 0)
        # Near its end, a row is judged by what is left after the best example that could follow.
        waste = (
            self._waste(after, grid.best(after) * (slots > 1)[:, None]) - self.bonus[drawn[starts]]
        )
        # Before that, by how level its features stay.
        early = after[:, run > 1] * self.shares[:, None, None]
        uneven = (early - early.min(axis=0)) // self.shares[:, None, None]
        waste[run > 1] = (uneven * self.prices[:, None, None]).sum(axis=0)
        waste[too_long] = _NO_FIT

        choice = np.arange(len(rows)), waste.argmin(axis=1)
        # Rows that all want one cell for their last slot would be served over many turns.
        mobbed = np.bincount(single)[single] > 16 * grid.stock[single]
        eager = np.where(slots == 1, mobbed, self.crowded | (run > 1))
        goes_on = waste[choice] < np.where(eager, _NO_FIT, self._waste(room, single))
        # Any other row takes the best single example, and if that is tiny, plenty of it.
        ends = ~goes_on
        size = grid.sizes[:, single]
        fitting = np.where(size > 0, room // np.maximum(size, 1), slots).min(axis=0)
        copies = np.maximum(np.minimum(fitting, slots) // 2, 1)[ends]
        claimants = np.repeat(np.append(rows[ends], rows[goes_on]), np.append(copies, run[goes_on]))
        runs = drawn[ranges(starts[choice][goes_on], run[goes_on])]
        return rows, claimants, np.append(np.repeat(single[ends], copies), runs)

    def _draw(self, room: Ints, slots: Ints, run: Ints, turn: int) -> tuple[Ints, Ints, Ints]:
        """Random cells, where each of [rows, tries] runs starts in them, and the room it leaves.

        Cells are drawn in proportion to their stock, so that what is left stays as varied as it
        was and the last rows find fits as good as the first.
        """
        limit = (room * self.prices[:, None]).sum(axis=0)
        if self.crowded:
            # Leave room to use all the slots.
            limit = np.minimum(limit, limit * 3 // (2 * slots))
        affordable = np.maximum(np.searchsorted(self.values[self.cells], limit, "right"), 1)
        cells = self.cells[: affordable.max()]
        stock = self.grid.stock[cells]
        totals = np.cumsum(stock)
        # A row's tries are overlapping windows on one span of draws.
        stride = -(-run // self.tries)
        spans = run + stride * (self.tries - 1)
        offsets = offsets_of(spans)
        picks = noise(turn, int(offsets[-1])) * np.repeat(totals[affordable - 1], spans) >> 24
        if totals[-1] < 16 * len(picks):  # The same answer, sooner.
            drawn = np.repeat(cells, stock)[picks]
        else:
            drawn = cells[np.searchsorted(totals, picks, "right")]
        starts = offsets[:-1, None] + stride[:, None] * np.arange(self.tries)
        sums = np.zeros((len(room), len(drawn) + 1), np.int64)
        np.cumsum(self.grid.sizes.take(drawn, axis=1), axis=1, out=sums[:, 1:])
        used = sums.take(starts + run[:, None], axis=1) - sums.take(starts, axis=1)
        return drawn, starts, room[:, :, None] - used

    def _waste(self, rooms: Ints, cells: Ints) -> Ints:
        """The price of what `cells` leave of `rooms`. A square term keeps the features level."""
        waste: Ints = -self.bonus[cells]
        for feature, room in enumerate(rooms - self.grid.sizes.take(cells, axis=1)):
            waste += room * self.prices[feature] * (1024 + (room * self.shares[feature] >> 20))
        return waste

"""The packer for several features. It fills many rows at once, each looking two examples ahead."""

import numpy as np

from agnoload.planning.packing.rows import FULL, Demand, noise, sort_order
from agnoload.planning.packing.size_index import SizeIndex
from agnoload.ragged import Ints, ceil_div, offsets_of, ranges

_NO_FIT = 1 << 62


def fill_rows(demand: Demand, lean: int) -> Ints:
    """The row of each example, for a demand whose counts are all 1.

    1. Open a small share of the rows that are still needed, each with one of the longest examples,
       since those are the hardest to place.
    2. In each turn, let every open row claim the examples that suit it best. Rows may claim the
       same ones, and those that come too late try again in the next turn.
    3. When no open row can take more, go back to 1.

    Among near-equal fits, a positive `lean` favours a long and a short example over two of
    middling length, and a negative one the reverse. Which pays off depends on the data.
    """
    index = SizeIndex(demand.sizes)
    longest = sort_order((index.sizes * (FULL // demand.row_length)[:, None]).max(axis=0))[::-1]
    row_of = np.empty(demand.examples, np.int64)
    tokens, examples, done, turn = demand.tokens.copy(), demand.examples, 0, 0
    while examples:
        opened = _OpenRows(demand, index, tokens, lean)
        rows = hungry = np.arange(len(opened.spare))
        cells = longest[np.searchsorted(np.cumsum(index.left[longest]), rows, "right")]
        while len(rows):
            served, placed = index.take(cells)
            opened.fill(rows[served], demand.sizes[:, placed])
            row_of[placed] = done + rows[served]
            tokens -= demand.sizes[:, placed].sum(axis=1)
            examples -= len(placed)
            turn += 1
            hungry, rows, cells = opened.claims(hungry, turn)
        done += len(opened.spare)
    return row_of


class _OpenRows:
    """Rows that are filled together.

    Attributes:
        index: the examples that have no row yet.
        mean: [features, 1] Their mean size, times 256.
        room: [features, rows] What is free in each row.
        spare: [rows] How many more segments each row may have.
        crowded: whether segments may run out before tokens do.
        tries: how many random choices a row compares in a turn.
        shares: [features] The bulk of one token.
        prices: [features] What one unused token costs.
        values: [cells] The price of the tokens of an example of each cell.
        bonus: [cells] What `lean` takes off the waste for choosing each cell.
        cells: those that have examples left, by rising value.
    """

    def __init__(self, demand: Demand, index: SizeIndex, tokens: Ints, lean: int) -> None:
        """`tokens` are those of the examples in `index`, for each feature."""
        examples = int(index.left.sum())
        needs = tokens * 256 // demand.row_length
        rows_left = max(int(needs.max()) >> 8, examples // demand.max_segments, 1)
        # Open rows compete for the same examples, which hurts most where they hold few.
        # The count has a floor, or the last rows would be opened only a few at a time.
        share = 32 if demand.mean_segments < 8 and demand.examples < 1 << 15 else 16
        count = max(rows_left // share, min(4 + (demand.bound >> 10), rows_left // 2), 1)
        self.index = index
        self.mean = np.maximum(tokens * 256 // examples, 1)[:, None]
        self.room = np.repeat(demand.row_length[:, None], count, axis=1)
        # No row needs far more segments than the others will have.
        self.spare = np.full(
            count, min(demand.max_segments, 4 * examples // rows_left + 16), np.int64
        )
        self.crowded = examples * 256 // demand.max_segments * 5 >= int(needs.max()) * 4
        # For very many examples, speed counts for more than the last tenth of a percent.
        self.tries = 32 if demand.examples < 1 << 18 else 8

        # Room matters in the feature that needs the most rows, and hardly at all in one that
        # needs a fifth fewer. A feature that falls behind thus gains weight and catches up.
        weights = needs * 1024 // max(int(needs.max()), 1)
        for _ in range(4):
            weights = weights * weights >> 10
        weights = np.maximum(weights, 16)
        self.shares = FULL // demand.row_length
        self.prices = np.maximum(self.shares * weights // weights.sum(), 1)
        self.values = (index.sizes * self.prices[:, None]).sum(axis=0)
        self.bonus = (self.values >> 16) ** 2 * lean
        self.cells = np.flatnonzero(index.left)
        self.cells = self.cells[sort_order(self.values[self.cells])]

    def fill(self, rows: Ints, sizes: Ints) -> None:
        """Put an example of each of [features, n] sizes into the row that `rows` gives for it."""
        np.subtract.at(self.spare, rows, 1)
        for room, lengths in zip(self.room, sizes, strict=True):
            np.subtract.at(room, rows, lengths)

    def claims(self, rows: Ints, turn: int) -> tuple[Ints, Ints, Ints]:
        """Those of `rows` that can take more, and the row and the cell of each claim they make.

        1. Look up the best single example for each row. A row that has none is finished.
        2. Draw some random *streaks* of examples for each row, and judge each by its waste.
        3. Claim the best streak if it beats the single example, and else that example.
        """
        index = self.index
        self.cells = self.cells[index.left[self.cells] > 0]
        index.prefer(self.cells)
        single = index.best(self.room[:, rows])
        hungry = (single > 0) & (self.spare[rows] > 0)
        rows, single = rows[hungry], single[hungry]
        if not len(rows):
            return rows, rows, rows
        room, spare = self.room[:, rows], self.spare[rows]

        # A streak is a quarter of what a row could take, so turns grow only as a logarithm.
        streak = np.maximum(np.minimum((room * 256 // self.mean).min(axis=0), spare) // 4, 1)
        drawn, starts, after = self._draw(room, spare, streak, turn)
        too_long = (after < 0).any(axis=0)
        after = np.maximum(after, 0)
        # Near its end, a row is judged by what is left after the best example that could follow.
        follower = index.best(after) * (spare > 1)[:, None]
        waste = self._waste(after, follower) - self.bonus[drawn[starts]]
        # Earlier, it is judged by how evenly its features fill.
        early = after[:, streak > 1] * self.shares[:, None, None]
        uneven = (early - early.min(axis=0)) // self.shares[:, None, None]
        waste[streak > 1] = (uneven * self.prices[:, None, None]).sum(axis=0)
        waste[too_long] = _NO_FIT

        choice = np.arange(len(rows)), waste.argmin(axis=1)
        # Rows that all want one cell for their last segment would be served over many turns.
        mobbed = np.bincount(single)[single] > 16 * index.left[single]
        eager = np.where(spare == 1, mobbed, self.crowded | (streak > 1))
        goes_on = waste[choice] < np.where(eager, _NO_FIT, self._waste(room, single))
        # Any other row takes the best single example, and if that is tiny, plenty of it.
        ends = ~goes_on
        size = index.sizes[:, single]
        fitting = np.where(size > 0, room // np.maximum(size, 1), spare).min(axis=0)
        copies = np.maximum(np.minimum(fitting, spare) // 2, 1)[ends]
        claimants = np.append(rows[ends].repeat(copies), rows[goes_on].repeat(streak[goes_on]))
        chosen = drawn[ranges(starts[choice][goes_on], streak[goes_on])]
        return rows, claimants, np.append(np.repeat(single[ends], copies), chosen)

    def _draw(self, room: Ints, spare: Ints, streak: Ints, turn: int) -> tuple[Ints, Ints, Ints]:
        """Draw the streaks that the rows will choose from.

        Returns a list of random cells, where each of [rows, tries] streaks starts in that list,
        and the [features, rows, tries] room that each would leave. Cells are drawn in proportion
        to their examples, so those that are left stay varied and the last rows find good fits too.
        """
        limit = (room * self.prices[:, None]).sum(axis=0)
        if self.crowded:
            # Leave enough room to use all the segments.
            limit = np.minimum(limit, limit * 3 // (2 * spare))
        affordable = np.maximum(np.searchsorted(self.values[self.cells], limit, "right"), 1)
        cells = self.cells[: affordable.max()]
        left = self.index.left[cells]
        totals = np.cumsum(left)
        # A row's tries are overlapping windows on one span of draws.
        stride = ceil_div(streak, self.tries)
        spans = streak + stride * (self.tries - 1)
        offsets = offsets_of(spans)
        picks = noise(turn, int(offsets[-1])) * np.repeat(totals[affordable - 1], spans) >> 24
        if totals[-1] < 16 * len(picks):  # This gives the same answer, sooner.
            drawn = np.repeat(cells, left)[picks]
        else:
            drawn = cells[np.searchsorted(totals, picks, "right")]
        starts = offsets[:-1, None] + stride[:, None] * np.arange(self.tries)
        sums = np.zeros((len(room), len(drawn) + 1), np.int64)
        np.cumsum(self.index.sizes.take(drawn, axis=1), axis=1, out=sums[:, 1:])
        used = sums.take(starts + streak[:, None], axis=1) - sums.take(starts, axis=1)
        return drawn, starts, room[:, :, None] - used

    def _waste(self, rooms: Ints, cells: Ints) -> Ints:
        """The price of the room that `cells` would leave. Room in one feature alone costs extra."""
        waste: Ints = -self.bonus[cells]
        for feature, room in enumerate(rooms - self.index.sizes.take(cells, axis=1)):
            waste += room * self.prices[feature] * (1024 + (room * self.shares[feature] >> 20))
        return waste

"""The packer for several features. It fills many rows at once, each looking two examples ahead."""

import math
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, ceil_div, ranges
from agnoload.planning.packing.problem import FULL, Problem, noise, sort_order

_Table = NDArray[np.unsignedinteger]


class CornerMaxima:
    """For each place of a grid, the highest number at a place that is beyond it on no axis.

    `np.maximum.accumulate` would give this, but it goes element by element. Comparing whole blocks
    is several times faster where they are long, as they are along the leading axes. So the grid is
    transposed once those are done, which brings the other axes to the front.

    Attributes:
        maxima: a 0 that stands for no place, and then the result for each place.
        read_strides: how far apart neighbours along each axis lie in `maxima`.

    >>> table = CornerMaxima([2, 3], most=2)
    >>> table.number(np.array([3, 2]))
    >>> table.read_strides, table.maxima[1:].reshape(3, 2).T.tolist()
    ([1, 2], [[0, 0, 2], [1, 1, 2]])
    """

    def __init__(self, shape: list[int], most: int) -> None:
        """`most` is the largest number of places that will be numbered."""
        half = (len(shape) + 1) // 2
        front, back = shape[:half], shape[half:]
        size = math.prod(shape)
        self._numbers = np.arange(1, min(most, size) + 1, dtype=np.min_scalar_type(min(most, size)))
        self.maxima = np.zeros(size + 1, self._numbers.dtype)
        self._grid = np.zeros((math.prod(front), math.prod(back)), self._numbers.dtype)
        self._turned = self.maxima[1:].reshape(self._grid.T.shape)
        self._before, self._after = _shifts(self._grid, front), _shifts(self._turned, back)
        strides = [math.prod((back + front)[axis + 1 :]) for axis in range(len(shape))]
        self.read_strides = strides[len(back) :] + strides[: len(back)]

    def number(self, places: Ints) -> None:
        """Number these places of the flat grid from 1, let all others be 0, and find the maxima."""
        self._grid.fill(0)
        self._grid.ravel()[places] = self._numbers[: len(places)]
        for later, earlier in self._before:
            np.maximum(later, earlier, out=later)
        self._turned[:] = self._grid.T
        for later, earlier in self._after:
            np.maximum(later, earlier, out=later)


def _shifts(table: _Table, sides: list[int]) -> list[tuple[_Table, _Table]]:
    """Pairs of views that lie 1, 2, 4, ... apart along each leading axis, which have these sides.

    Raising the first of each pair to the second, in this order, leaves the running maximum.
    """
    pairs = []
    for axis, side in enumerate(sides):
        blocks = table.reshape(math.prod(sides[:axis]), side, -1)
        for power in range((side - 1).bit_length()):
            pairs.append((blocks[:, 1 << power :], blocks[:, : -(1 << power)]))
    return pairs


class SizeIndex:
    """Examples in *cells* of like size. Only cells that hold examples have a number.

    Cell 0 is empty and has size 0. It is the answer where nothing fits.

    Attributes:
        sizes: [features, cells] The largest length in each cell, which stands for all in it.
        left: [cells] How many examples of each cell have not been taken.

    >>> index = SizeIndex(np.array([[2, 7, 2], [3, 1, 3]]))
    >>> index.prefer(np.array([1, 2]))
    >>> index.best(np.array([[9, 6, 1], [9, 9, 9]]))
    array([2, 1, 0])
    """

    def __init__(self, sizes: Ints) -> None:
        # The table is rebuilt in most turns, so a fine one pays only for many examples.
        cells = min(max(2 * sizes.shape[1], 1 << 15), 1 << 17)
        side = bisect_right(range(1, cells + 1), cells, key=lambda side: side ** len(sizes))
        tops = [_tops(lengths, side) for lengths in sizes]
        self._table = CornerMaxima([len(top) for top in tops], most=sizes.shape[1])
        # By feature and room: what the last cell along that axis that fits adds to a place in the
        # table. Where none fits, the place lies before the table.
        self._steps: list[Ints] = []
        places = np.zeros(sizes.shape[1], np.int64)
        for lengths, top, stride in zip(sizes, tops, self._table.read_strides, strict=True):
            every = np.arange(top[-1] + 1)
            places = places * len(top) + np.searchsorted(top, every)[lengths]
            last = np.searchsorted(top, every, "right") - 1
            self._steps.append(np.where(last < 0, -(1 << 32), last * stride))
        self._steps[0] += 1
        self._members = sort_order(places)
        firsts = np.flatnonzero(np.diff(places[self._members], prepend=-1))
        largest = np.maximum.reduceat(sizes[:, self._members], firsts, axis=1)
        self._places = np.append(0, places[self._members[firsts]])
        self._firsts = np.append(0, firsts)
        # `take` would copy all of an array that is not in C order, at every call.
        self.sizes: Ints = np.ascontiguousarray(np.pad(largest, ((0, 0), (1, 0))))
        self.left: Ints = np.append(0, np.diff(firsts, append=len(places)))

    def prefer(self, cells: Ints) -> None:
        """Let `best` choose among these cells. Of two that fit, it takes the later one."""
        self._ranked = np.concatenate(([0], cells))
        self._spent = np.zeros(len(self.left), bool)  # the cells that have run out since
        self._table.number(self._places.take(cells))

    def best(self, rooms: Ints) -> Ints:
        """The preferred cell with examples left that fits in each of [features, ...] rooms."""
        places = self._steps[0].take(rooms[0], mode="clip")
        for feature in range(1, len(rooms)):
            places += self._steps[feature].take(rooms[feature], mode="clip")
        found: Ints = self._ranked.take(self._table.maxima.take(places, mode="clip"))
        # The table is costly, so it is rebuilt only once it answers with a cell that has run out.
        if np.count_nonzero(self._spent.take(found)):
            self.prefer(self._ranked.compress(self.left.take(self._ranked) > 0))
            found = self._ranked.take(self._table.maxima.take(places, mode="clip"))
        return found

    def take(self, cells: Ints) -> tuple[Ints, Ints]:
        """Take an example for each claim on a cell, in order, for as long as the cell has any.

        Returns the places in `cells` of the claims that were served, and the example of each.
        """
        claims = sort_order(cells)
        cells = cells[claims]
        at = self.left[cells] - 1 - (np.arange(len(cells)) - cells.searchsorted(cells))
        served = at >= 0
        np.subtract.at(self.left, cells[served], 1)
        self._spent[cells[at == 0]] = True
        return claims[served], self._members[(self._firsts[cells] + at)[served]]


def _tops(lengths: Ints, count: int) -> Ints:
    """The largest length of each of at most `count` cells along one feature.

    Half are spaced evenly by examples, so cells are fine where most examples are. The others are
    spaced evenly by distinct lengths, so that no cell is very coarse.
    """
    distinct = np.flatnonzero(np.bincount(lengths))
    if len(distinct) <= count:
        return distinct
    half = count // 2
    ends = np.arange(1, half + 1)
    by_examples = np.sort(lengths)[ends * len(lengths) // half - 1]
    return np.union1d(by_examples, distinct[ends * len(distinct) // half - 1])


_NO_FIT = 1 << 62


def fill_rows(problem: Problem, lean: int, to_beat: int | None = None) -> Ints:
    """The row of each example, for a problem whose counts are all 1.

    1. Open a small share of the rows that are still needed, each with one of the longest examples,
       since those are the hardest to place.
    2. In each turn, let every open row claim the examples that suit it best. Rows may claim the
       same ones, and those that come too late try again in the next turn.
    3. When no open row can take more, go back to 1.

    Among near-equal fits, a positive `lean` favours a long and a short example over two of
    middling length, and a negative one the reverse. Which pays off depends on the data.

    Once it cannot end with fewer than `to_beat` rows, each example that is left gets its own row.
    """
    index = SizeIndex(problem.sizes)
    longest = sort_order((index.sizes * (FULL // problem.row_length)[:, None]).max(axis=0))[::-1]
    row_of = np.full(problem.examples, -1, np.int64)
    tokens, examples, done, turn = problem.tokens.copy(), problem.examples, 0, 0
    while examples:
        if to_beat and done + ceil_div(tokens, problem.row_length).max() >= to_beat:
            row_of[row_of < 0] = done + np.arange(examples)
            break
        opened = _OpenRows(problem, index, tokens, lean)
        rows = hungry = np.arange(len(opened.spare))
        longest = longest.compress(index.left.take(longest) > 0)
        cells = longest[index.left[longest[: len(rows)]].cumsum().searchsorted(rows, "right")]
        while len(rows):
            served, placed = index.take(cells)
            rows = rows[served]
            opened.fill(rows, problem.sizes[:, placed])
            row_of[placed] = done + rows
            examples -= len(placed)
            turn += 1
            hungry, rows, cells = opened.claims(hungry, turn)
        tokens -= (problem.row_length[:, None] - opened.room).sum(axis=1)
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
        shares: [features, 1, 1] The bulk of one token.
        prices: [features, 1, 1] What one unused token costs.
        bonus: [cells] What `lean` takes off the waste for choosing each cell.
        cells: those that had examples when the rows were opened, by rising value.
        values: the price of the tokens of an example of each of `cells`.
    """

    def __init__(self, problem: Problem, index: SizeIndex, tokens: Ints, lean: int) -> None:
        """`tokens` are those of the examples in `index`, for each feature."""
        examples = int(index.left.sum())
        needs = tokens * 256 // problem.row_length
        rows_left = max(int(needs.max()) >> 8, examples // problem.max_segments, 1)
        # Open rows compete for the same examples, which hurts most where they hold few.
        # The count has a floor, or the last rows would be opened only a few at a time.
        share = 32 if problem.mean_segments < 8 and problem.examples < 1 << 15 else 16
        count = max(rows_left // share, min(4 + (problem.bound >> 10), rows_left // 2), 1)
        self.index = index
        self.mean = np.maximum(tokens * 256 // examples, 1)[:, None]
        self.room = np.repeat(problem.row_length[:, None], count, axis=1)
        # No row needs far more segments than the others will have.
        self.spare = np.full(
            count, min(problem.max_segments, 4 * examples // rows_left + 16), np.int64
        )
        self.crowded = examples * 256 // problem.max_segments * 5 >= int(needs.max()) * 4
        # For very many examples, speed counts for more than the last tenth of a percent.
        self.tries = 32 if problem.examples < 1 << 18 else 8

        # Room matters in the feature that needs the most rows, and hardly at all in one that
        # needs a fifth fewer. A feature that falls behind thus gains weight and catches up.
        weights = needs * 1024 // max(int(needs.max()), 1)
        for _ in range(4):
            weights = weights * weights >> 10
        weights = np.maximum(weights, 16)
        shares = FULL // problem.row_length
        prices = np.maximum(shares * weights // weights.sum(), 1)
        self.shares, self.prices = shares[:, None, None], prices[:, None, None]
        values = np.einsum("f,fc->c", prices, index.sizes)
        self.bonus = (values >> 16) ** 2 * lean
        (cells,) = (index.left > 0).nonzero()
        self.cells = cells.take(sort_order(values.take(cells)))
        self.values = values.take(self.cells)
        index.prefer(self.cells)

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
        room, spare = self.room.take(rows, axis=1), self.spare[rows]
        single = index.best(room)
        (hungry,) = np.minimum(single, spare).nonzero()
        if not len(hungry):
            return hungry, hungry, hungry
        rows, single, spare = rows[hungry], single[hungry], spare[hungry]
        room = room.take(hungry, axis=1)

        # A streak is a quarter of what a row could take, so turns grow only as a logarithm.
        streak = np.maximum(np.minimum((room * 256 // self.mean).min(axis=0), spare) >> 2, 1)
        early = streak > 1
        drawn, starts, after = self._draw(room, spare, streak, turn)
        early_rows = np.count_nonzero(early)
        if early_rows == len(rows):
            waste = self._unevenness(after)
        else:
            # Near its end, a row is judged by what the best example that could follow would leave.
            follower = index.best(after) * (spare > 1)[:, None]
            waste = self._waste(after, follower) - self.bonus.take(drawn.take(starts))
            if early_rows:
                waste[early] = self._unevenness(after.compress(early, axis=1))
        waste[after.min(axis=0) < 0] = _NO_FIT

        choice = np.arange(len(rows)), waste.argmin(axis=1)
        eager, last = early | self.crowded, spare == 1
        if np.count_nonzero(last):
            # Rows that all want one cell for their last segment would be served over many turns.
            eager[last] = (np.bincount(single)[single] > 16 * index.left[single])[last]
        to_beat = self._waste(room[:, :, None], single[:, None])[:, 0]
        to_beat[eager] = _NO_FIT
        goes_on = waste[choice] < to_beat
        claimants, chosen = rows[goes_on], starts[choice][goes_on]
        if early_rows:
            claimants, chosen = claimants.repeat(streak[goes_on]), ranges(chosen, streak[goes_on])
        if np.count_nonzero(goes_on) == len(rows):
            return rows, claimants, drawn[chosen]
        # Any other row takes the best single example, and if that is tiny, plenty of it.
        size = index.sizes.take(single, axis=1)
        fitting = np.where(size, room // np.maximum(size, 1), spare).min(axis=0)
        copies = np.maximum(np.minimum(fitting, spare) >> 1, 1)
        copies[goes_on] = 0
        claimants = np.concatenate((rows.repeat(copies), claimants))
        return rows, claimants, np.concatenate((single.repeat(copies), drawn[chosen]))

    def _draw(self, room: Ints, spare: Ints, streak: Ints, turn: int) -> tuple[Ints, Ints, Ints]:
        """Draw the streaks that the rows will choose from.

        Returns a list of random cells, where each of [rows, tries] streaks starts in that list,
        and the [features, rows, tries] room that each would leave. Cells are drawn in proportion
        to their examples, so those that are left stay varied and the last rows find good fits too.
        """
        limit = self.prices[:, 0, 0] @ room
        if self.crowded:
            # Leave enough room to use all the segments.
            limit = np.minimum(limit, limit * 3 // (2 * spare))
        if streak.max() == 1:  # This is so in most turns, and needs none of the sums below.
            drawn = self._random_cells(limit, self.tries, turn)
            starts = np.arange(len(drawn)).reshape(-1, self.tries)
            used = self.index.sizes.take(drawn.reshape(starts.shape), axis=1)
            return drawn, starts, room[:, :, None] - used
        # A row's tries are overlapping windows on one span of draws.
        stride = ceil_div(streak, self.tries)
        spans = streak + stride * (self.tries - 1)
        drawn = self._random_cells(limit, spans, turn)
        starts = (spans.cumsum() - spans)[:, None] + stride[:, None] * np.arange(self.tries)
        sums = np.zeros((len(room), len(drawn) + 1), np.int64)
        self.index.sizes.take(drawn, axis=1).cumsum(axis=1, out=sums[:, 1:])
        used = sums.take(starts + streak[:, None], axis=1) - sums.take(starts, axis=1)
        return drawn, starts, room[:, :, None] - used

    def _random_cells(self, limits: Ints, counts: Ints | int, turn: int) -> Ints:
        """For each limit, `counts` cells of at most that value, or else of the least value."""
        while not self.index.left[self.cells[0]]:
            self.cells, self.values = self.cells[1:], self.values[1:]
        dearest = np.maximum(self.values.searchsorted(limits, "right") - 1, 0)
        cells = self.cells[: dearest.max() + 1]
        left = self.index.left.take(cells)
        totals = left.cumsum()
        picks = totals[dearest].repeat(counts)
        picks = noise(turn, len(picks)) * picks >> 24
        if totals[-1] < 16 * len(picks):  # This gives the same answer, sooner.
            drawn: Ints = cells.repeat(left).take(picks)
        else:
            drawn = cells.take(totals.searchsorted(picks, "right"))
        return drawn

    def _waste(self, rooms: Ints, cells: Ints) -> Ints:
        """The price of the room that `cells` would leave. Room in one feature alone costs extra."""
        rooms = rooms - self.index.sizes.take(cells, axis=1)
        costs = rooms * self.shares
        costs >>= 20
        costs += 1024
        costs *= rooms
        costs *= self.prices
        waste: Ints = costs.sum(axis=0) - self.bonus.take(cells)
        return waste

    def _unevenness(self, rooms: Ints) -> Ints:
        """The price of the room beyond that of the fullest feature. It judges a row early on."""
        free = rooms * self.shares
        price: Ints = ((free - free.min(axis=0)) // self.shares * self.prices).sum(axis=0)
        return price

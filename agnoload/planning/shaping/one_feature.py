"""The widths that pad one feature least, found exactly by dynamic programming."""

from collections import deque

import numpy as np

from agnoload.core.ragged import Ints, offsets_of


def best_widths(lengths: Ints, counts: Ints, most: int) -> Ints:
    """At most `most` of these distinct, ascending lengths, such that the fewest slots are padded.

    1. With one width, the first j lengths cost their examples times the longest of them.
    2. With one width more, they cost the least, over all i, of what the first i cost before, plus
       the other examples times the longest. Note the best i for each j, and repeat.
    3. Follow those notes back from the longest length.

    >>> best_widths(np.array([1, 2, 9, 10]), np.array([5, 5, 5, 5]), 2)
    array([ 2, 10])
    """
    widths, before = lengths.tolist(), offsets_of(counts).tolist()
    cost = [0] + [width * count for width, count in zip(widths, before[1:], strict=True)]
    choices = []
    for _ in range(most - 1):
        cost, choice = _add_width(cost, widths, before)
        choices.append(np.array(choice))
    ends = [len(widths)]
    for choice_array in reversed(choices):
        ends.append(int(choice_array[ends[-1]]))
    return lengths[sorted({end - 1 for end in ends if end})]


def _add_width(
    cost: list[int], widths: list[int], before: list[int]
) -> tuple[list[int], list[int]]:
    """Step 2 of `best_widths`: the new cost of the first j lengths, and the best i, for each j.

    `before[j]` counts the examples of the first j lengths. For a fixed i, the cost is a straight
    line in the width. `hull` keeps the lines that can still be lowest, so one sweep is enough.
    """
    better, choice = [0], [0]
    hull: deque[int] = deque()
    for new, width in enumerate(widths):
        while len(hull) > 1:
            a, b = hull[-2], hull[-1]
            rise, span = cost[b] - cost[a], before[b] - before[a]
            if (cost[new] - cost[a]) * span > rise * (before[new] - before[a]):
                break
            hull.pop()
        hull.append(new)
        while len(hull) > 1 and (
            cost[hull[1]] - cost[hull[0]] <= width * (before[hull[1]] - before[hull[0]])
        ):
            hull.popleft()
        better.append(cost[hull[0]] + width * (before[new + 1] - before[hull[0]]))
        choice.append(hull[0])
    return better, choice

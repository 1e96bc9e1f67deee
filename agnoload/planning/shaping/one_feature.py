"""The best widths for one feature, exactly."""

from collections import deque

import numpy as np

from agnoload.ragged import Ints, offsets_of


def best_widths(lengths: Ints, counts: Ints, most: int) -> Ints:
    """At most `most` of these distinct, ascending lengths, such that the fewest slots are padded.

    With k widths, the first j lengths cost min over i of cost[k - 1][i] + lengths[j] * (examples
    from i to j). Each i is a line in lengths[j], so a lower envelope finds the minima in one sweep.

    >>> best_widths(np.array([1, 2, 9, 10]), np.array([5, 5, 5, 5]), 2)
    array([ 2, 10])
    """
    if len(lengths) <= most:
        return lengths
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
    better, choice = [0], [0]
    hull: deque[int] = deque()
    for new, width in enumerate(widths):
        while len(hull) > 1:
            a, b = hull[-2], hull[-1]
            if (cost[new] - cost[a]) * (before[b] - before[a]) > (cost[b] - cost[a]) * (
                before[new] - before[a]
            ):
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

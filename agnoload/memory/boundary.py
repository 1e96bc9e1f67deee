"""The largest whole number whose cost is within a target, from few costly measurements."""

import math
from collections.abc import Callable

# Bounds how far a probe can overshoot: on a CPU, the system may kill a process that goes too far.
_MOST_GROWTH = 16
_GUESSES = 4


def largest(
    cost: Callable[[int], int | None],
    *,
    target: int,
    base: Callable[[], float],
    guess: float,
    low: int,
    top: int,
    tolerance: float,
) -> int:
    """A number in (low, top] that was measured to fit, or else `low`.

    `cost` gives None for running out of memory. `base` estimates the cost of 0. Guesses only
    decide where to measure, so a cost of an unexpected form takes more probes and is still safe.

    >>> options = {"base": lambda: 50, "guess": 1, "low": 0, "top": 999, "tolerance": 0}
    >>> largest(lambda n: 50 + 7 * n, target=1000, **options)
    135
    """
    high, measured, misses = top + 1, {}, 0
    while high > (enough := max(low + 1, low * (1 + tolerance))) or low + 1 < high == top + 1:
        # Slightly short, so that a good guess fits and is also close enough.
        number = min(max(int(min(guess * (1 - tolerance / 3), high)), int(enough)), high - 1)
        used = cost(number)
        if used is not None and used <= target:
            low = number
            if (used - base()) * max(1 + 1 / low, 1 + tolerance) > target - base():
                break
        else:
            high = number
        if used is not None:
            measured[number] = used
        guess = math.inf if used is None else _crossing(measured, number, base(), target)
        if high > top:
            guess = min(guess, low * _MOST_GROWTH)
            misses += guess < 2 * low
            guess = max(guess, 2 * low) if misses > _GUESSES else guess
        else:
            misses += 1
            if misses > _GUESSES or not low <= guess < high:
                guess = math.sqrt(low * high) if low else high / 2
    return low


def _crossing(measured: dict[int, int], last: int, base: float, target: int) -> float:
    """Where the line through the last measurement and its nearest neighbour meets the target."""
    used = measured[last]
    other = min(measured.keys() - {last}, key=lambda n: abs(n - last), default=0)
    slope = (used - measured.get(other, base)) / (last - other)
    if slope > 0:
        return last + (target - used) / slope
    # With one measurement, any share of it may be what grows.
    return math.inf if other else last * max(target / max(used, 1), 2)

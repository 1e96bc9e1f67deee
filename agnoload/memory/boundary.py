"""Finds the largest whole number whose cost is within a target, with few measurements."""

import math
from collections.abc import Callable

# A probe is at most this many times the largest that fitted, since on a CPU the system may kill a
# process that goes far past its memory.
_MOST_GROWTH = 16
# After this many guesses that gained little, the search falls back on doubling and halving.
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
    """A number above `low` and up to `top` that was measured to fit, or else `low`.

    1. Measure a little short of the guess.
    2. Raise `low` if that fits, or else lower the bound above it.
    3. Guess anew, where a line through two measurements meets the target, and go back to 1.

    It stops when the answer is within the share `tolerance` of the best. `cost` gives None for
    running out of memory, and `base` estimates the cost of 0. Guesses decide only where to measure,
    so a cost that is far from a line takes more probes and is still safe.

    >>> options = {"base": lambda: 50, "guess": 1, "low": 0, "top": 999, "tolerance": 0}
    >>> largest(lambda n: 50 + 7 * n, target=1000, **options)
    135
    """
    high, measured, misses = top + 1, {}, 0
    while high > (enough := max(low + 1, low * (1 + tolerance))) or low + 1 < high == top + 1:
        # Aim slightly short, so that a good guess both fits and is close enough.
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
    # One measurement does not tell how much of the cost grows, so assume that all of it does.
    return math.inf if other else last * max(target / max(used, 1), 2)

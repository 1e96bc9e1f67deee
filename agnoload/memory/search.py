"""The search for a budget that fits. It knows no framework: the caller measures the memory."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from agnoload.batching.batches import Batches
from agnoload.core.checks import PerFeature, per_feature, whole_number
from agnoload.core.ragged import ceil_div
from agnoload.memory.fit import VERSION, Fit, FittedShape
from agnoload.memory.report import format_bytes, limit_in_bytes
from agnoload.planning.inputs.lengths import LONGEST
from agnoload.planning.plan import short_length
from agnoload.planning.step import Shape

Measure = Callable[[Shape], int | None]
"""From a global shape to the peak bytes on one device, or None if it runs out of memory."""

_ROWS_TOLERANCE = 0.05
_LENGTH_TOLERANCE = 0.01
# A probe is at most this many times the largest that fitted, since on a CPU the system may kill a
# process that goes far past its memory.
_MOST_GROWTH = 16
# After this many guesses that gained little, the search falls back on doubling and halving.
_GUESSES = 4


def fit_budget(
    measure: Measure,
    *,
    limit: int | str,
    max_length: PerFeature,
    start_length: int = 16,
    length_step: float = 1.4,
    row_multiple: int = 1,
    length_multiple: PerFeature = 1,
    max_tokens: int = 2**26,
    headroom: float = 0.1,
) -> Fit:
    """Find the most rows that fit at a ladder of lengths, and the longest example that fits.

    Every shape that the result allows has no more rows, and is no longer in any feature, than one
    that was measured and fit.

    Args:
        measure: from `{feature: (rows, length)}` to peak bytes, or None for out of memory.
        limit: the memory of one device, as bytes or as text such as "12GiB".
        max_length: the longest to try: `{feature: length}`, or a number for the feature "tokens".
            Several features grow together, in these proportions.
        start_length: about the shortest to try, in the longest feature.
        length_step: the ratio of neighbouring lengths. A shape gets the rows of the next length
            up, so a smaller ratio leaves less memory unused and takes more probes.
        row_multiple: as the planner will have it.
        length_multiple: as the planner will have it.
        max_tokens: the most slots of a step to try, for each feature.
        headroom: the share of the limit to leave free, for fragmentation and prefetched batches.

    >>> def measure(shape):
    ...     rows, length = shape["tokens"]
    ...     return 1000 + rows * length**2
    >>> fit = fit_budget(measure, limit=11_000, max_length=128, length_step=2, headroom=0)
    >>> [(shape["rows"], shape["lengths"]["tokens"]) for shape in fit["shapes"]]
    [(38, 16), (9, 32), (2, 64), (1, 100)]
    """
    limit = limit_in_bytes(limit)
    if not isinstance(headroom, Real) or not 0 <= float(headroom) < 1:
        raise ValueError(f"headroom={headroom!r} is no share of the limit. Pass one such as 0.1.")
    if not isinstance(length_step, Real) or not 1 < float(length_step) < math.inf:
        raise ValueError(f"length_step={length_step!r} does not grow. Pass a number such as 1.4.")
    ladder = _Ladder(max_length, length_multiple)
    search = _Search(
        measure,
        ladder,
        target=limit - int(limit * headroom),
        row_multiple=whole_number("row_multiple", row_multiple),
        max_tokens=whole_number("max_tokens", max_tokens),
    )
    shapes = search.climb(ladder.rungs(whole_number("start_length", start_length), length_step))
    longest = dict(shapes[-1]["lengths"])
    return Fit(
        version=VERSION,
        limit=limit,
        max_tokens={f: max(s["rows"] * s["lengths"][f] for s in shapes) for f in longest},
        max_length=longest,
        shapes=shapes,
        probes=len(search.measured),
    )


class _Ladder:
    """Turns one number, a *place* from 1 to `top`, into a length for every feature.

    The lengths grow together and are multiples of `length_multiple`. At `top` they reach
    `max_length`. The few places at which rows are fitted are the *rungs*.

    >>> ladder = _Ladder({"audio": 800, "text": 40}, length_multiple=8)
    >>> ladder.top, ladder.lengths(50), ladder.rungs(start_length=100, step=2)
    (100, {'audio': 400, 'text': 24}, [12, 25, 50, 100])
    """

    def __init__(self, max_length: PerFeature, length_multiple: PerFeature) -> None:
        names = sorted(max_length) if isinstance(max_length, Mapping) else ["tokens"]
        if not names:
            raise ValueError("max_length={} has no features. Pass {feature: length}.")
        longest = per_feature("max_length", max_length, names, most=LONGEST)
        sizes = per_feature("length_multiple", length_multiple, names, default=[1] * len(names))
        # For each feature: the size of its multiples, and how many of them make the longest.
        self._axes = list(zip(names, sizes, map(ceil_div, longest, sizes), strict=True))
        self.top = max(count for _, _, count in self._axes)

    def lengths(self, place: int) -> dict[str, int]:
        return {f: size * ceil_div(place * count, self.top) for f, size, count in self._axes}

    def longest(self, place: int) -> int:
        return max(self.lengths(place).values())

    def rungs(self, start_length: int, step: float) -> list[int]:
        """Places from about `start_length` up to the top, each `step` times the one before."""
        places = [self.top]
        while (below := min(round(places[-1] / step), places[-1] - 1)) > 0:
            if self.longest(below) * math.sqrt(step) < start_length:
                break
            places.append(below)
        return places[::-1]


class _Search:
    """Measures shapes, and remembers them. Rows are counted in *units* of `row_multiple`.

    Attributes:
        measured: by place and units, the peak bytes, or None for running out of memory.
    """

    def __init__(
        self, measure: Measure, ladder: _Ladder, *, target: int, row_multiple: int, max_tokens: int
    ) -> None:
        self._measure, self._ladder, self._target = measure, ladder, target
        self._multiple, self._max_tokens = row_multiple, max_tokens
        self.measured: dict[tuple[int, int], int | None] = {}

    def climb(self, rungs: list[int]) -> list[FittedShape]:
        """The largest shape that fits at each rung, shortest first.

        1. Go from short rungs to long ones, so that earlier probes predict the later ones.
        2. At each, find the most units that fit.
        3. If not even one does, find the longest place below at which it would, and stop.
        """
        found: dict[int, int] = {}
        for place in rungs:
            if not (units := self._most_units(place, found)):
                below = max(found, default=0)
                if (last := self._longest(below, place)) > below:
                    found[last] = 1
                break
            found[place] = units
        if not found:
            raise ValueError(self._nothing_fits())
        return [
            FittedShape(
                rows=units * self._multiple,
                lengths=self._ladder.lengths(place),
                bytes=self._cost(place, units) or 0,
            )
            for place, units in found.items()
        ]

    def _cost(self, place: int, units: int) -> int | None:
        if units > self._allowed(place):
            return None
        if (place, units) not in self.measured:
            rows, lengths = units * self._multiple, self._ladder.lengths(place)
            shape = {name: (rows, length) for name, length in lengths.items()}
            used = self._measure(shape)
            self.measured[place, units] = (
                None if used is None else whole_number(f"measure({shape})", used, 0)
            )
        return self.measured[place, units]

    def _allowed(self, place: int) -> int:
        """The most units that `max_tokens` allows."""
        return self._max_tokens // (self._multiple * self._ladder.longest(place))

    def _base(self) -> float:
        """An estimate of the memory of a step with no rows: mostly weights and optimiser state."""
        known = sorted((*key, used) for key, used in self.measured.items() if used is not None)
        first = [(units, used) for place, units, used in known if place == known[0][0]]
        least = first[0][1]
        if len(first) == 1:
            return least
        # Use the two largest steps, since in small ones the optimiser's own peak hides the rows.
        (units, used), (more_units, more) = first[-2:]
        return min(max(used - units * (more - used) / (more_units - units), 0), least)

    def _most_units(self, place: int, found: dict[int, int]) -> int:
        guess, top = self._predict(place, found), min([self._allowed(place), *found.values()])
        return self._largest(partial(self._cost, place), guess, 0, top, _ROWS_TOLERANCE)

    def _predict(self, place: int, found: dict[int, int]) -> float:
        """A guess at the units that fit, if a row takes a * length + b * length ** 2 bytes.

        The last two rungs give a and b.
        """
        if not found:
            return 1
        room, rates = self._target - self._base(), []
        for rung, units in list(found.items())[-2:]:
            used = (self._cost(rung, units) or 0) - self._base()
            # Where one more unit ran out of memory, less room is there than the limit says.
            failed = [n for (p, n), size in self.measured.items() if p == rung and size is None]
            most = min([units * room / used if used > 0 else math.inf, *failed])
            rates.append((rung, 1 / (max(most, units) * rung)))
        (before, earlier), (last, rate) = rates[0], rates[-1]
        rate += max(rate - earlier, 0) * (place - last) / max(last - before, 1)
        return 1 / (rate * place) if rate else math.inf

    def _longest(self, fits: int, fails: int) -> int:
        """The highest place between these two at which one unit fits."""
        cost, guess = partial(self._cost, units=1), math.sqrt(fits * fails)
        return self._largest(cost, guess, fits, fails - 1, _LENGTH_TOLERANCE)

    def _largest(
        self, cost: Callable[[int], int | None], guess: float, low: int, top: int, tolerance: float
    ) -> int:
        """A number above `low` and up to `top` that was measured to fit, or else `low`.

        1. Measure a little short of the guess.
        2. Raise `low` if that fits, or else lower the bound above it.
        3. Guess anew, where a line through two measurements meets the target, and go back to 1.

        It stops when the answer is within the share `tolerance` of the best. `cost` gives None for
        running out of memory. Guesses decide only where to measure, so a cost that is far from a
        line takes more probes and is still safe.
        """
        target, base = self._target, self._base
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

    def _nothing_fits(self) -> str:
        smallest = f"row_multiple={self._multiple} rows of lengths {self._ladder.lengths(1)}"
        if not self._allowed(1):
            return f"max_tokens={self._max_tokens} does not hold {smallest}. Raise it."
        used = self._cost(1, 1)
        return (
            f"Nothing fits in {format_bytes(self._target)}, the limit less its headroom: even "
            f"{smallest} {'run out of memory' if used is None else f'need {format_bytes(used)}'}. "
            "Raise the limit, or make the model smaller or shard it."
        )


def _crossing(measured: dict[int, int], last: int, base: float, target: int) -> float:
    """Where the line through the last measurement and its nearest neighbour meets the target."""
    used = measured[last]
    other = min(measured.keys() - {last}, key=lambda n: abs(n - last), default=0)
    slope = (used - measured.get(other, base)) / (last - other)
    if slope > 0:
        return last + (target - used) / slope
    # One measurement does not tell how much of the cost grows, so assume that all of it does.
    return math.inf if other else last * max(target / max(used, 1), 2)


# The share of examples that may be shorter than the first length that is tried.
_SHORT_SHARE = 0.1


def search_options(batches: Batches, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `fit_budget`: those `given`, and the rest from the plan of `batches`."""
    outline, features = batches.plan.outline, batches.plan.features
    if not outline.knows_lengths:
        raise ValueError(
            "A plan from `fixed` has no lengths to fit. Pass batches of a plan from `bucket`, "
            "`pack` or `chunk`, with any budget."
        )
    longest = outline.longest
    if given.get("max_length") is not None:
        longest = per_feature("max_length", given["max_length"], features, default=longest)
    return {
        "start_length": short_length(batches.plan, _SHORT_SHARE),
        "row_multiple": outline.row_multiple,
        "length_multiple": dict(zip(features, outline.length_multiple, strict=True)),
        **given,
        "max_length": dict(zip(features, longest, strict=True)),
    }

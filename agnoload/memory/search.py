"""The search for a budget that fits. It knows no framework: the caller measures the memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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
# The share of examples that may be shorter than the first length that is tried.
_SHORT_SHARE = 0.1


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
        row_multiple: the value that the planner will be given.
        length_multiple: the value that the planner will be given.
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
    names = sorted(max_length) if isinstance(max_length, Mapping) else ["tokens"]
    if not names:
        raise ValueError("max_length={} has no features. Pass {feature: length}.")
    sizes = per_feature("length_multiple", length_multiple, names, default=[1] * len(names))
    counts = [*map(ceil_div, per_feature("max_length", max_length, names, most=LONGEST), sizes)]
    top = max(counts)

    def lengths(place: int) -> dict[str, int]:
        axes = zip(names, sizes, counts, strict=True)
        return {name: size * ceil_div(place * count, top) for name, size, count in axes}

    # The rungs go down from the top, until the next would be further from `start_length`.
    rungs, shortest = [top], whole_number("start_length", start_length) / math.sqrt(length_step)
    while below := min(round(rungs[0] / length_step), rungs[0] - 1):
        if max(lengths(below).values()) < shortest:
            break
        rungs.insert(0, below)
    multiple = whole_number("row_multiple", row_multiple)
    target = limit - int(limit * headroom)
    search = _Search(measure, lengths, target, multiple, whole_number("max_tokens", max_tokens))
    shapes = [
        FittedShape(rows=n * multiple, lengths=lengths(place), bytes=search.cost(place, n) or 0)
        for place, n in search.climb(rungs).items()
    ]
    return Fit(
        version=VERSION,
        limit=limit,
        max_tokens={f: max(s["rows"] * s["lengths"][f] for s in shapes) for f in names},
        max_length=dict(shapes[-1]["lengths"]),
        shapes=shapes,
        probes=len(search.measured),
    )


@dataclass
class _Search:
    """Measures shapes, and remembers them. Rows are counted in *units* of `row_multiple`.

    Attributes:
        lengths: turns one number, a *place* from 1 up, into a length for every feature.
        measured: by place and units, the peak bytes, or None for running out of memory.
    """

    measure: Measure
    lengths: Callable[[int], dict[str, int]]
    target: int
    row_multiple: int
    max_tokens: int
    measured: dict[tuple[int, int], int | None] = field(default_factory=dict)

    def climb(self, rungs: list[int]) -> dict[int, int]:
        """The most units that fit at each of these places, up to the longest at which one does."""
        found: dict[int, int] = {}
        rates: list[tuple[int, float]] = []  # The share of the room that a unit takes for a place.
        for place in rungs:
            guess = 1.0
            if rates:  # If a row takes a * length + b * length ** 2 bytes, two rungs give a and b.
                (before, earlier), (last, rate) = rates[-2:][0], rates[-1]
                rate += max(rate - earlier, 0) * (place - last) / max(last - before, 1)
                guess = 1 / (rate * place)
            units, room = self._most_units(place, guess, min(found.values(), default=math.inf))
            if not units:
                return found | self._longest(max(found, default=0), place)
            found[place] = units
            rates.append((place, 1 / (room * place)))
        return found

    def cost(self, place: int, units: int) -> int | None:
        if (place, units) not in self.measured and units <= self._allowed(place):
            shape = {f: (units * self.row_multiple, n) for f, n in self.lengths(place).items()}
            if (used := self.measure(shape)) is not None:
                used = whole_number(f"measure({shape})", used, 0)
            self.measured[place, units] = used
        return self.measured.get((place, units))

    def _fits(self, place: int, units: int) -> bool:
        return (used := self.cost(place, units)) is not None and used <= self.target

    def _allowed(self, place: int) -> int:
        """The most units that `max_tokens` allows."""
        return self.max_tokens // (self.row_multiple * max(self.lengths(place).values()))

    def _most_units(self, place: int, guess: float, top: float) -> tuple[int, float]:
        """Units that were measured to fit, or 0, and how many there seems to be room for.

        It narrows the range between `low`, which fits, and `high`, which does not. Guesses decide
        only where to measure, so a cost that is far from a line takes more probes and is safe.
        """
        top = min(top, self._allowed(place))
        low, high, room, misses = 0, int(top) + 1, math.inf, 0
        while low < top:
            enough = int(low * (1 + _ROWS_TOLERANCE)) + 1
            if room < enough or high <= min(enough, top):
                break
            # Aim slightly short, so that a good guess both fits and is close enough.
            units = min(max(int(guess * (1 - _ROWS_TOLERANCE / 3)), enough), high - 1)
            guess = min(self._room(place, units), self.max_tokens)
            if self._fits(place, units):
                low, room = units, guess
            else:
                high = units
            if high > top:
                misses += guess < 2 * low
                guess = min(max(guess, 2 * low * (misses > _GUESSES)), low * _MOST_GROWTH)
            elif (misses := misses + 1) > _GUESSES or not low <= guess < high:
                guess = math.sqrt(low * high) if low else high / 2
        return low, max(low, min(room, high) if high <= top else room)

    def _room(self, place: int, units: int) -> float:
        """The units that would meet the target, if each took as much memory as these do."""
        if (used := self.cost(place, units)) is None:
            return math.inf
        first = min(self.measured)[0]
        known = sorted(
            (n, b) for (p, n), b in self.measured.items() if p == first and b is not None
        )
        if len(self.measured) == 1:  # It does not tell how much of the cost grows, so assume all.
            return units * max(self.target / max(used, 1), 2)
        # The base is the memory of a step with no rows: mostly weights and optimiser state. Take it
        # from the two largest steps, since in small ones the optimiser's own peak hides the rows.
        (fewer, less), (more, most) = known[-2:][0], known[-1]
        base = min(max(less - fewer * (most - less) / max(more - fewer, 1), 0), known[0][1])
        return units * (self.target - base) / (used - base) if used > base else math.inf

    def _longest(self, below: int, fails: int) -> dict[int, int]:
        """One unit at the highest place between these two at which it fits, if there is any."""
        fits = below
        while fails > max(fits + 1, fits * (1 + _LENGTH_TOLERANCE)):
            middle = (fits + fails) // 2
            fits, fails = (middle, fails) if self._fits(middle, 1) else (fits, middle)
        if fits:
            return {fits: 1} if fits > below else {}
        smallest = f"row_multiple={self.row_multiple} rows of lengths {self.lengths(1)}"
        if not self._allowed(1):
            raise ValueError(f"max_tokens={self.max_tokens} does not hold {smallest}. Raise it.")
        used = self.cost(1, 1)
        raise ValueError(
            f"Nothing fits in {format_bytes(self.target)}, the limit less its headroom: even "
            f"{smallest} {'run out of memory' if used is None else f'need {format_bytes(used)}'}. "
            "Raise the limit, or make the model smaller or shard it."
        )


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

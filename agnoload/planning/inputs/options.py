"""The options that all planners share: the budget, its schedule, and the length of the run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from agnoload.core.checks import PerFeature, flag, number_in, one_of, per_feature, whole_number
from agnoload.core.ragged import Ints, ceil_div

NO_LIMIT = 2**62


@dataclass(frozen=True)
class Budget:
    """What one global step may take.

    Attributes:
        tokens: for each feature, the most slots, padding included.
        row_multiple: the number that its row count must be a multiple of.
    """

    tokens: tuple[int, ...]
    row_multiple: int


def row_cost(widths: Ints, quadratic_length: int | None) -> Ints:
    """What one row of each padded length takes from the budget.

    >>> row_cost(np.array([10, 100]), 100)
    array([ 11, 200])
    """
    if quadratic_length is None:
        return widths
    return widths + ceil_div(widths * widths, quadratic_length)


def capacity(widths: Ints, budget: Budget, quadratic_length: int | None, max_rows: Ints) -> Ints:
    """The most rows that fit the budget, for each row of `widths` ([shapes, features]).

    Row counts are rounded down to a multiple of `row_multiple`, so the result can be 0.

    >>> capacity(np.array([[10], [30]]), Budget((100,), 2), None, np.array(NO_LIMIT))
    array([10,  2])
    """
    rows = (np.array(budget.tokens) // row_cost(widths, quadratic_length)).min(axis=1)
    allowed: Ints = np.minimum(rows, max_rows) // budget.row_multiple * budget.row_multiple
    return allowed


def unless_mostly_filler(count: Ints, most: Ints, multiple: int) -> Ints:
    """`most` rows a step, unless all `count` rows would fill under half of one. Then just enough.

    >>> unless_mostly_filler(np.array([3, 4]), np.array([8, 8]), multiple=2)
    array([4, 8])
    """
    return np.where(2 * count < most, shrunk(count, most, multiple)[1], most)


def shrunk(count: Ints, most: Ints, multiple: int) -> tuple[Ints, Ints]:
    """The fewest steps that hold `count` rows, and the fewest rows that each then needs.

    Ten rows take two steps of at most eight, and two steps of six are enough:

    >>> shrunk(np.array([10]), np.array([8]), multiple=2)
    (array([2]), array([6]))
    """
    steps = np.maximum(ceil_div(count, most), 1)
    return steps, np.maximum(ceil_div(count, steps * multiple), 1) * multiple


MaxRows = int | Callable[[Mapping[str, int]], int] | None
"""A number, or a function from `{feature: padded length}` to the most rows of a global step."""


class RowLimit:
    """Gives `max_rows` for many shapes, and asks the user's function once for each."""

    def __init__(self, max_rows: MaxRows, features: tuple[str, ...]) -> None:
        self._function = max_rows if callable(max_rows) else None
        self._features = features
        self._known: dict[tuple[int, ...], int] = {}
        self.number = None
        if max_rows is not None and not callable(max_rows):
            self.number = whole_number("max_rows", max_rows)

    def for_one_shape(self, widths: tuple[int, ...]) -> int | None:
        """The limit as one number, for a planner whose rows all have these lengths."""
        allowed = int(self(np.array([widths]))[0])
        return None if allowed == NO_LIMIT else allowed

    def __call__(self, widths: Ints) -> Ints:
        if self._function is None:
            return np.full(len(widths), self.number or NO_LIMIT)
        keys = list(map(tuple, widths.tolist()))
        for key in keys:
            if key not in self._known:
                shape = dict(zip(self._features, key, strict=True))
                self._known[key] = whole_number(f"max_rows({shape})", self._function(shape), 0)
        return np.array([self._known[key] for key in keys], np.int64)


Unit = Literal["steps", "examples", "tokens"]

MAX_STAGES = 100_000


@dataclass(frozen=True, init=False)
class Schedule:
    """A piecewise constant `max_tokens` or `batch_size`.

    `bucket` fits its shapes to the last budget, and each budget has up to `max_shapes` of its own.

    Args:
        stages: `{threshold: budget}`, starting at 0, or the same as text in Megatron's notation,
            `"0:768 250B:1536"`. A step has the budget of the last threshold reached before it.
        unit: what thresholds count: `"steps"`, `"examples"` or `"tokens"`. `"examples"` leaves out
            filler, and counts each piece of a split document. `"tokens"` adds up the budget of each
            step (its largest feature's), whether or not the step filled it.

    >>> Schedule("0:4096 1.5M:8192", unit="tokens").stages
    ((0, 4096), (1500000, 8192))
    """

    stages: tuple[tuple[int, PerFeature], ...]
    unit: Unit

    def __init__(self, stages: Mapping[int, PerFeature] | str, *, unit: Unit = "steps") -> None:
        if isinstance(stages, str):
            stages = _parse(stages)
        if not isinstance(stages, Mapping) or 0 not in stages:
            raise ValueError(
                f"The schedule {stages!r} gives no budget to start with. "
                "Pass a dict with the threshold 0, such as {0: 4096, 1000: 8192}."
            )
        checked = {
            whole_number("threshold", threshold, 0): (
                dict(budget) if isinstance(budget, Mapping) else whole_number("budget", budget)
            )
            for threshold, budget in stages.items()
        }
        object.__setattr__(self, "stages", tuple(sorted(checked.items())))
        object.__setattr__(self, "unit", one_of("unit", unit, ["steps", "examples", "tokens"]))

    @classmethod
    def ramp(
        cls, *, start: int, increment: int, final: int, over: int, unit: Unit = "examples"
    ) -> Self:
        """Megatron's linear ramp-up, in at most 100,000 equal stages.

        Args:
            start: the first budget.
            increment: what each stage adds.
            final: the last budget.
            over: the threshold at which `final` is reached.
            unit: what `over` counts.

        >>> Schedule.ramp(start=16, increment=16, final=64, over=1000).stages
        ((0, 16), (334, 32), (667, 48), (1000, 64))
        """
        start, increment = whole_number("start", start), whole_number("increment", increment)
        final, over = whole_number("final", final, start), whole_number("over", over, 0)
        rises, left_over = divmod(final - start, increment)
        if left_over:
            raise ValueError(
                f"increment={increment} does not lead from start={start} to final={final}. "
                f"Pass a divisor of {final - start}."
            )
        if min(rises, over) >= MAX_STAGES:
            raise ValueError(
                f"increment={increment} makes a ramp of {min(rises, over) + 1:,} stages, and the "
                f"most is {MAX_STAGES:,}. Pass a larger increment."
            )
        # Of several stages that would start at one threshold, only the last is ever in force.
        kept: range | list[int] = range(rises + 1)
        if over < rises:
            kept = [at * rises // over for at in range(over + 1)] if over else [rises]
        stages = {ceil_div(k * over, max(rises, 1)): start + k * increment for k in kept}
        return cls(stages, unit=unit)


def _parse(text: str) -> dict[int, PerFeature]:
    stages: dict[int, PerFeature] = {}
    for stage in text.replace(",", " ").split():
        threshold, _, budget = stage.partition(":")
        at, size = number_in(threshold), number_in(budget)
        if not isinstance(at, int) or not isinstance(size, int):
            raise ValueError(
                f"{stage!r} in the schedule {text!r} is not THRESHOLD:BUDGET in whole numbers. "
                'Write it like "0:768 250B:1536".'
            )
        if at in stages:
            raise ValueError(f"{text!r} has the threshold {at} twice. Remove one.")
        stages[at] = size
    return stages


Remainder = Literal["pad", "drop"]

# This limit on steps keeps every count of rows and steps within int64.
LONGEST_RUN = 2**48


@dataclass(frozen=True)
class Run:
    """The shared options, checked.

    Attributes:
        thresholds: where each stage of the schedule starts. A constant budget has the one stage 0.
        budgets: for each stage, the budget of each feature.
        unit: what the thresholds count.
        row_multiple: the number that row counts are multiples of.
        remainder: what becomes of rows that do not fill a step.
        seed: the seed of the shuffle, or None for no shuffle.
        num_epochs: the length of the run, unless `num_steps` gives it.
        num_steps: the length of the run, unless `num_epochs` gives it.
        given_seed: the user's `seed`, with or without a shuffle. Older saved plans lack it.
    """

    thresholds: tuple[int, ...]
    budgets: tuple[tuple[int, ...], ...]
    unit: Unit
    row_multiple: int
    remainder: Remainder
    seed: int | None
    num_epochs: int | None
    num_steps: int | None
    given_seed: int = 0

    @classmethod
    def check(
        cls,
        budget: PerFeature | Schedule,
        features: tuple[str, ...],
        row_multiple: int,
        remainder: Remainder,
        shuffle: bool,
        seed: int,
        num_epochs: int | None,
        num_steps: int | None,
        name: str = "max_tokens",
    ) -> Self:
        """Check a planner's arguments. `name` is what the planner calls its budget."""
        if num_epochs is not None and num_steps is not None:
            raise ValueError(
                f"num_epochs={num_epochs} and num_steps={num_steps} both set the length of the "
                "run. Pass one."
            )
        if num_steps is not None:
            num_steps = whole_number("num_steps", num_steps, most=LONGEST_RUN)
        else:
            num_epochs = whole_number("num_epochs", 1 if num_epochs is None else num_epochs)
        stages = budget.stages if isinstance(budget, Schedule) else ((0, budget),)
        seed = whole_number("seed", seed, 0, 2**64 - 1)
        return cls(
            thresholds=tuple(threshold for threshold, _ in stages),
            budgets=tuple(per_feature(name, value, features) for _, value in stages),
            unit=budget.unit if isinstance(budget, Schedule) and len(stages) > 1 else "steps",
            row_multiple=whole_number("row_multiple", row_multiple),
            remainder=one_of("remainder", remainder, ["pad", "drop"]),
            seed=seed if flag("shuffle", shuffle) else None,
            num_epochs=num_epochs,
            num_steps=num_steps,
            given_seed=seed,
        )

    @property
    def last_budget(self) -> Budget:
        """The budget that the run settles on. Shapes are fitted to it."""
        return Budget(self.budgets[-1], self.row_multiple)

    @property
    def least_tokens(self) -> tuple[int, ...]:
        """For each feature, the smallest budget of any stage. Every example has to fit it."""
        return tuple(map(min, zip(*self.budgets, strict=True)))

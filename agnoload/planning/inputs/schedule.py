"""A budget that changes during the run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self

from agnoload.core.checks import PerFeature, one_of, whole_number
from agnoload.core.ragged import ceil_div

Unit = Literal["steps", "examples", "tokens"]

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_NUMBER = r"(\d+(?:\.\d+)?)([KMBT]?)"


@dataclass(frozen=True, init=False)
class Schedule:
    """A piecewise constant `max_tokens` or `batch_size`.

    Args:
        stages: `{threshold: budget}`, starting at 0, or the same as text in Megatron's notation,
            `"0:768 250B:1536"`. A step has the budget of the last threshold reached before it.
        unit: what thresholds count. `"examples"` leaves out filler. `"tokens"` adds up the budget
            of each step (its largest feature's), whether or not the step filled it.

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
        """Megatron's linear ramp-up: from `start` to `final` in equal stages, within `over` units.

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
        stages = {
            ceil_div(k * over, max(rises, 1)): start + k * increment for k in range(rises + 1)
        }
        return cls(stages, unit=unit)


def _parse(text: str) -> dict[int, PerFeature]:
    stages: dict[int, PerFeature] = {}
    for stage in text.replace(",", " ").split():
        match = re.fullmatch(f"{_NUMBER}:{_NUMBER}", stage.upper())
        numbers = [Fraction(match[k]) * _SUFFIXES[match[k + 1]] for k in (1, 3)] if match else []
        if not numbers or any(number.denominator != 1 for number in numbers):
            raise ValueError(
                f"{stage!r} in the schedule {text!r} is not THRESHOLD:BUDGET in whole numbers. "
                'Write it like "0:768 250B:1536".'
            )
        if int(numbers[0]) in stages:
            raise ValueError(f"{text!r} has the threshold {numbers[0]} twice. Remove one.")
        stages[int(numbers[0])] = int(numbers[1])
    return stages

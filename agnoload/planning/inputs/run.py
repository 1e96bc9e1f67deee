"""The options that all planners share."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from agnoload.core.checks import PerFeature, flag, one_of, per_feature, whole_number
from agnoload.planning.inputs.budget import Budget
from agnoload.planning.inputs.schedule import Schedule, Unit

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
        name: str,
        budget: PerFeature | Schedule,
        features: tuple[str, ...],
        *,
        row_multiple: int,
        remainder: Remainder,
        shuffle: bool,
        seed: int,
        num_epochs: int | None,
        num_steps: int | None,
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

    def with_budgets(self, budgets: tuple[tuple[int, ...], ...], row_multiple: int) -> Self:
        """The options as they stand in mid-run, when only these budgets are still to come."""
        thresholds = self.thresholds[-len(budgets) :]
        return replace(self, thresholds=thresholds, budgets=budgets, row_multiple=row_multiple)

"""Everything that a plan is computed from, and the options that all planners share."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from agnoload.checks import PerFeature, flag, one_of, per_feature, whole_number
from agnoload.planning.inputs.histogram import Census
from agnoload.planning.inputs.items import Ledger, Stock
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.schedule import Schedule, Unit
from agnoload.planning.ordering.phase import Leftover
from agnoload.planning.ordering.row_streams import Layout
from agnoload.planning.ordering.shape_groups import Budget, Groups

Remainder = Literal["pad", "drop"]

# Keeps every count of rows and steps within int64.
_LONGEST_RUN = 2**48


@dataclass(frozen=True)
class Run:
    """The shared options, checked. `budgets` has one tuple, by feature, for each threshold."""

    thresholds: tuple[int, ...]
    budgets: tuple[tuple[int, ...], ...]
    unit: Unit
    row_multiple: int
    remainder: Remainder
    seed: int | None  # None without shuffling
    num_epochs: int | None
    num_steps: int | None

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
        if num_epochs is not None and num_steps is not None:
            raise ValueError(
                f"num_epochs={num_epochs} and num_steps={num_steps} both set the length of the "
                "run. Pass one."
            )
        if num_steps is not None:
            num_steps = whole_number("num_steps", num_steps, most=_LONGEST_RUN)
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
        )

    @property
    def last_budget(self) -> Budget:
        """Shapes are fitted to the budget that the run settles on."""
        return Budget(self.budgets[-1], self.row_multiple)

    @property
    def least_tokens(self) -> tuple[int, ...]:
        return tuple(map(min, zip(*self.budgets, strict=True)))


@dataclass(frozen=True)
class Sources:
    """A plain data set is one source without a name."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]  # examples
    items: tuple[int, ...]  # examples and pieces that the limits on length left
    # For the report alone: the shares asked for, and what an item adds to one on average.
    asked: tuple[float, ...]
    per_item: tuple[float, ...]
    by: str

    @classmethod
    def single(cls, size: int, items: int | None = None) -> Self:
        return cls((), (size,), (size if items is None else items,), (1.0,), (1.0,), "tokens")

    @classmethod
    def weigh(
        cls, data: object, stock: Stock, census: Census | None = None
    ) -> tuple[Self, list[Fraction]]:
        """The sources of a planner's first argument, and the passes over each in an epoch."""
        count = len(data.sources) if isinstance(data, Mixture) else 1
        sizes = items = stock.amounts("examples", count)
        if census is not None:
            totals = np.zeros(count, np.int64)
            np.add.at(totals, census.source, census.counts)
            sizes = totals.tolist()
        if not isinstance(data, Mixture):
            return cls.single(sizes[0], items[0]), [Fraction(1)]
        amounts = data.amounts() if census is None else stock.amounts(data.by, count)
        asked = tuple(map(float, data.shares(amounts)))
        per_item = tuple(a / max(n, 1) for a, n in zip(amounts, items, strict=True))
        sources = cls(tuple(data.sources), tuple(sizes), tuple(items), asked, per_item, data.by)
        return sources, data.passes(amounts)


@dataclass(frozen=True, eq=False)
class Recipe:
    layout: Layout
    groups: Groups
    run: Run
    sources: Sources
    ledger: Ledger
    lengths_digest: str
    options: Mapping[str, Any]  # the planner's own, as JSON values

    def __post_init__(self) -> None:
        epochs = self.run.num_epochs or 1
        if epochs * (int(self.groups.whole.sum()) + 1) > _LONGEST_RUN * 2**10:
            raise ValueError(
                f"num_epochs={epochs} makes more rows than a plan can count. Pass num_steps."
            )

    @property
    def budget_name(self) -> str:
        return "batch_size" if self.groups.rule == "fixed" else "max_tokens"

    @cached_property
    def max_segments(self) -> int | None:
        """The width of per-example arrays, if rows are packed."""
        if self.groups.rule != "pack":
            return None
        return self.options["max_segments"] or int(np.diff(self.layout.entry_edges).max())

    @property
    def leftover(self) -> Leftover:
        return (
            "carry" if self.run.remainder == "drop" and self.sources.names else self.run.remainder
        )


def drawn_from(stock: Stock, passes: list[Fraction]) -> Stock:
    """The stock without sources of weight 0."""
    return stock[np.array([bool(count) for count in passes])[stock.source]]


def mixture_option(data: object) -> dict[str, Any] | None:
    return data.describe() if isinstance(data, Mixture) else None

"""The phases of a run: where the schedule, or a call of `rebudget`, changes the budget."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agnoload.planning.ordering.counting import tally
from agnoload.planning.ordering.phase import Phase
from agnoload.planning.ordering.shape_groups import Budget
from agnoload.planning.recipe import Recipe
from agnoload.ragged import Ints


class Change(NamedTuple):
    """One call of `rebudget`. None leaves a value as it was."""

    at_step: int
    tokens: tuple[int, ...] | None
    row_multiple: int | None


Cut = tuple[int, Budget]
"""A budget and the step at which it starts."""


class Timeline:
    def __init__(self, recipe: Recipe, cuts: Sequence[Cut]) -> None:
        self.recipe = recipe
        self.phases: list[Phase] = []
        for cut in cuts:
            self.append(*cut)

    def append(self, step: int, budget: Budget) -> None:
        if not self.phases or budget != self.phases[-1].budget:
            recipe, after = self.recipe, (self.phases[-1], step) if self.phases else None
            self.phases.append(
                Phase(recipe.groups, budget, recipe.leftover, recipe.run.seed, after)
            )

    @property
    def num_steps(self) -> int:
        run = self.recipe.run
        return run.num_steps or self.phases[-1].epoch_start(run.num_epochs or 1)

    def phase_at(self, step: int) -> Phase:
        return self.phases[bisect_right(self.phases, step, key=lambda phase: phase.first_step) - 1]

    def spans(self) -> list[tuple[Phase, int]]:
        """Each phase, and the step at which it ends."""
        ends = [phase.first_step for phase in self.phases[1:]] + [self.num_steps]
        return list(zip(self.phases, ends, strict=True))

    def groups_from(self, step: int) -> list[tuple[Phase, Ints]]:
        """Each phase that has steps from `step` on, and the groups that take them."""
        return [
            (phase, np.flatnonzero(phase.taken_before(end) - phase.taken_before(first)))
            for phase, end in self.spans()
            if (first := max(step, phase.first_step)) < end
        ]


def lay_out(recipe: Recipe, changes: Sequence[Change]) -> Timeline:
    """Follow the schedule and the changes to the end of the run."""
    run, timeline, pending = recipe.run, Timeline(recipe, []), list(changes)
    _check_budgets(recipe, changes)
    step, spent, tokens, multiple = 0, 0, None, run.row_multiple
    while True:
        if pending and pending[0].at_step == step:
            change = pending.pop(0)
            tokens, multiple = change.tokens or tokens, change.row_multiple or multiple
        stage = bisect_right(run.thresholds, spent)
        timeline.append(step, Budget(tokens or run.budgets[stage - 1], multiple))
        end = min([timeline.num_steps, *(change.at_step for change in pending[:1])])
        if tokens is None and stage < len(run.thresholds):
            end, gained = _advance(timeline, step, end, run.thresholds[stage] - spent)
            spent += gained
        if end >= timeline.num_steps:
            return timeline
        step = end


def _check_budgets(recipe: Recipe, changes: Sequence[Change]) -> None:
    """Try even the budgets that this run never reaches, since it may be extended."""
    budgets = {Budget(tokens, recipe.run.row_multiple) for tokens in recipe.run.budgets}
    tokens, multiple = None, recipe.run.row_multiple
    for change in changes:
        tokens, multiple = change.tokens or tokens, change.row_multiple or multiple
        budgets.add(Budget(tokens or recipe.run.budgets[-1], multiple))
    for budget in sorted(budgets, key=lambda budget: (budget.tokens, budget.row_multiple)):
        Phase(recipe.groups, budget, recipe.leftover, None)


def _advance(timeline: Timeline, step: int, end: int, wanted: int) -> tuple[int, int]:
    """The first step up to `end` by which `wanted` more units are spent, and how many are."""
    recipe, phase = timeline.recipe, timeline.phases[-1]
    if recipe.run.unit != "examples":
        each = max(phase.budget.tokens) if recipe.run.unit == "tokens" else 1
        end = min(end, step - (-wanted // each))
        return end, (end - step) * each

    def examples(first: int, last: int) -> int:
        if recipe.groups.rule == "pack" or recipe.leftover == "drop":
            return int(tally(recipe.layout, phase, first, last)[0][:, 0].sum())
        return int((phase.position(last)[1] - phase.position(first)[1]).sum())

    # Strides double and then halve. Each counts only new steps, as counting packed rows is a scan.
    gained, stride, overshot = 0, 1, False
    while step < end and gained < wanted:
        stride = min(stride, end - step)
        more = examples(step, step + stride)
        if gained + more < wanted or stride == 1:
            step, gained = step + stride, gained + more
        else:
            overshot = True
        stride = max(stride // 2, 1) if overshot else stride * 2
    return step, gained

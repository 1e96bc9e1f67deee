"""The plan: every step of a run, computed when it is asked for."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, permutations
from typing import Any, SupportsIndex, overload

import numpy as np

from agnoload.checks import PerFeature, per_feature, whole_number
from agnoload.planning.ordering.balance import balance, spread
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.ordering.row_streams import Layout
from agnoload.planning.ordering.timeline import Change, Cut, Timeline, lay_out
from agnoload.planning.outline import Outline
from agnoload.planning.recipe import Recipe
from agnoload.planning.report import Report, make_report
from agnoload.planning.state import digest, identity, read_state, write_state
from agnoload.planning.step import Shape, Step, count_tokens
from agnoload.ragged import offsets_of, ranges


class Plan(Sequence[Step]):
    """An immutable sequence of steps. Get one from `bucket`, `pack`, `fixed` or `Plan.load`."""

    def __init__(
        self,
        recipe: Recipe,
        changes: Sequence[Change] = (),
        cuts: Sequence[Cut] | None = None,
        path: str | None = None,
    ) -> None:
        """`cuts` spares following the schedule again. `path` is a file that holds the recipe."""
        self._recipe, self._changes, self._path = recipe, tuple(changes), path
        self._timeline = lay_out(recipe, changes) if cuts is None else Timeline(recipe, cuts)
        self._length = self._timeline.num_steps
        self._lookahead = Lookahead(recipe.layout, recipe.groups)
        if not self._length:
            raise ValueError(
                "remainder='drop' leaves no steps: the run does not fill one. "
                "Pass remainder='pad', run for longer, or make steps smaller."
            )

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, number: SupportsIndex) -> Step: ...
    @overload
    def __getitem__(self, number: slice) -> list[Step]: ...
    def __getitem__(self, number: SupportsIndex | slice) -> Step | list[Step]:
        if isinstance(number, slice):
            return [self._step(n) for n in range(len(self))[number]]
        number = operator.index(number)
        if not -len(self) <= number < len(self):
            raise IndexError(f"Step {number} is out of range: the plan has {len(self)} steps.")
        return self._step(number % len(self))

    def __iter__(self) -> Iterator[Step]:
        return map(self._step, range(len(self)))

    def _step(self, number: int) -> Step:
        layout, groups = self._recipe.layout, self._recipe.groups
        phase = self._timeline.phase_at(number)
        epoch, group, begin, end = phase.locate(number)
        num_rows = int(phase.rows[group])
        per_row, kinds, numbers = self._lookahead.draw(number, group, begin, end)
        if groups.rule == "pack":
            firsts = offsets_of(per_row)[:-1]
            squares = np.square(layout.stock.size.take(kinds, axis=0))
            costs = np.add.reduceat(squares, firsts).sum(axis=1)
            places = balance(costs, num_rows, phase.budget.row_multiple)
            order = np.argsort(places)
            entries = ranges(firsts[order], per_row[order])
            kinds, numbers = kinds[entries], numbers[entries]
            rows = np.repeat(places[order], per_row[order])
        else:
            rows = spread(len(kinds), num_rows)
        indices, starts = layout.locate(kinds, numbers)
        lengths = dict(zip(groups.features, layout.stock.size.take(kinds, 0).T.copy(), strict=True))
        whole = dict(zip(groups.features, layout.stock.whole.take(kinds, 0).T.copy(), strict=True))
        tokens, next_tokens = count_tokens(lengths)
        return Step(
            number=number,
            epoch=epoch,
            shape=self._shape(group, num_rows),
            indices=indices,
            rows=rows,
            starts=dict.fromkeys(groups.features, starts),
            lengths=lengths,
            source_lengths=whole,
            num_tokens=tokens,
            num_next_tokens=next_tokens,
            num_examples=len(indices),
        )

    def _shape(self, group: int, rows: int) -> Shape:
        groups = self._recipe.groups
        widths = groups.widths[group].tolist()
        return {name: (rows, width) for name, width in zip(groups.features, widths, strict=True)}

    @property
    def shapes(self) -> list[Shape]:
        """Every shape that a step has, and no other, largest first."""
        return self.shapes_from(0)

    def shapes_from(self, step: int) -> list[Shape]:
        """The shapes of the steps from `step` on: what a resumed run still has to compile."""
        step, found = whole_number("step", step, 0, len(self)), {}
        for phase, groups in self._timeline.groups_from(step):
            for group in groups.tolist():
                shape = self._shape(group, int(phase.rows[group]))
                found[tuple(shape.values())] = shape
        order = sorted(found, key=lambda key: (sum(r * w for r, w in key), [w for _, w in key]))
        return [found[key] for key in reversed(order)]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the lengths in order, the options, the seed and any budget changes.

        `num_epochs` and `num_steps` are not in it, since they change no step.
        """
        return digest(identity(self._recipe, self._changes))

    @cached_property
    def outline(self) -> Outline:
        recipe = self._recipe
        return Outline(
            source_names=recipe.sources.names,
            source_sizes=recipe.sources.sizes,
            knows_lengths=recipe.groups.rule != "fixed",
            max_segments=recipe.max_segments,
            has_pieces=bool(recipe.ledger.split),
            keep_last=bool(recipe.options.get("keep_last")),
            overlap=0,
            seed=recipe.run.seed,
            length_multiple=tuple(recipe.options.get("length_multiple", [1] * len(self.features))),
            telling_examples=tuple(_telling_examples(recipe.layout)),
        )

    @property
    def features(self) -> tuple[str, ...]:
        """The planned features, in sorted order."""
        return self._recipe.groups.features

    @property
    def num_examples(self) -> int:
        """The size of the data set that was planned, dropped examples included."""
        return sum(self._recipe.sources.sizes)

    def report(self) -> Report:
        """What the run holds, what it leaves out, and how full its steps are. It prints well."""
        return make_report(self._timeline, self.fingerprint)

    def state(self, step: int) -> dict[str, Any]:
        """A small JSON value from which to resume at `step`, the first one not yet trained on.

        After training on a batch, that is `batch["step"] + 1`.
        """
        return write_state(self._recipe, self._changes, whole_number("step", step, 0, len(self)))

    def resume(self, state: Mapping[str, Any]) -> tuple["Plan", int]:
        """This plan with the budget changes in `state`, and the step at which to go on.

        Raises ValueError, naming what differs, if the state is of other data or options.
        """
        step, saved = read_state(self._recipe, state)
        plan = self._with(saved)
        for change in self._changes:
            if change in saved or any(change.at_step >= c.at_step >= step for c in saved):
                continue
            if change.at_step < step:
                raise ValueError(
                    f"This plan changes its budget at step {change.at_step}, which the run saved "
                    f"at step {step} did not. Resume first, then rebudget from step {step} on."
                )
            plan = plan._changed(change)
        if step > len(plan):
            raise ValueError(
                f"The state is at step {step}, but this plan has only {len(plan)} steps. "
                "Raise num_epochs or num_steps."
            )
        return plan, step

    def rebudget(
        self,
        *,
        at_step: int,
        max_tokens: PerFeature | None = None,
        batch_size: int | None = None,
        row_multiple: int | None = None,
    ) -> "Plan":
        """A plan with the same steps before `at_step`, and a new budget from there on.

        No example is repeated or missed, and padded lengths stay. A new `max_tokens` (for `fixed`,
        `batch_size`) ends any schedule. Changes made earlier for later steps are replaced.
        """
        name, budgets = (
            self._recipe.budget_name,
            {"max_tokens": max_tokens, "batch_size": batch_size},
        )
        budget = budgets.pop(name)
        if any(value is not None for value in budgets.values()):
            raise ValueError(f"This plan has no {next(iter(budgets))} to change. Pass {name}.")
        if budget is None and row_multiple is None:
            raise ValueError(f"rebudget got nothing to change. Pass {name}, row_multiple or both.")
        return self._changed(
            Change(
                whole_number("at_step", at_step, 0, len(self)),
                None if budget is None else per_feature(name, budget, self.features),
                None if row_multiple is None else whole_number("row_multiple", row_multiple),
            )
        )

    def _changed(self, change: Change) -> "Plan":
        for at_step, tokens, multiple in self._changes:
            if at_step == change.at_step:
                change = Change(at_step, change.tokens or tokens, change.row_multiple or multiple)
        return self._with([*(c for c in self._changes if c.at_step < change.at_step), change])

    def _with(self, changes: Sequence[Change]) -> "Plan":
        same = tuple(changes) == self._changes
        return self if same else Plan(self._recipe, changes, path=self._path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to one file, atomically, for `Plan.load`."""
        from agnoload.planning.plan_file import save_plan  # planning itself does no I/O

        save_plan(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str], *, verify: bool = False) -> "Plan":
        """Map a saved plan into memory. It pickles as its path, and processes share its pages.

        Checksums cover the whole file. So that opening takes no time at any size, those of a plan
        over 16 MiB are sampled unless `verify` is set.
        """
        from agnoload.planning.plan_file import load_plan

        return load_plan(path, verify=verify)

    @property
    def _cuts(self) -> list[Cut]:
        return [(phase.first_step, phase.budget) for phase in self._timeline.phases]

    def __reduce__(self) -> tuple[Callable[..., "Plan"], tuple[Any, ...]]:
        if self._path is None:
            return Plan, (self._recipe, self._changes, self._cuts)
        from agnoload.planning.plan_file import by_path

        return by_path(self, self._path)

    def __eq__(self, other: object) -> bool:
        """Plans are equal if they are of the same lengths and options, and as long."""
        if not isinstance(other, Plan):
            return NotImplemented
        return (self.fingerprint, len(self)) == (other.fingerprint, len(other))

    def __hash__(self) -> int:
        return hash((self.fingerprint, len(self)))

    def __repr__(self) -> str:
        return f"<Plan {self.fingerprint}: {len(self):,} steps over {self.num_examples:,} examples>"


def _telling_examples(layout: Layout) -> list[int]:
    """The longest and shortest in each feature, and those whose features differ most."""
    whole = layout.stock.whole
    kinds = [*whole.argmax(axis=0), *whole.argmin(axis=0)]
    kinds += [(first - second).argmax() for first, second in permutations(whole.T, 2)]
    examples = layout.locate(np.array(kinds), np.zeros(len(kinds), np.int64))[0].tolist()
    if layout.order is None:  # no lengths to go by
        examples += range(examples[0], examples[0] + min(int(layout.stock.count[0]), 8))
    return list(dict.fromkeys(examples))


def row_counts_by_multiple(plan: Plan) -> list[list[int]]:
    """The row counts of the steps, for each part of the run that has one `row_multiple`."""
    eras = groupby(plan._timeline.groups_from(0), lambda used: used[0].budget.row_multiple)
    return [sorted({n for p, groups in era for n in p.rows[groups].tolist()}) for _, era in eras]

"""The plan: every step of a run, computed when it is asked for."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, SupportsIndex, overload

import numpy as np

from agnoload.core.checks import PerFeature, flag, per_feature, whole_number
from agnoload.core.ragged import Ints
from agnoload.files.locations import Location
from agnoload.planning import plan_file
from agnoload.planning.changes import (
    AddedSources,
    Change,
    Rebudget,
    Skip,
    check_not_past,
    make_remix,
    with_change,
)
from agnoload.planning.inputs.lengths import LONGEST
from agnoload.planning.inputs.mixture import Sources, Weights
from agnoload.planning.inputs.options import LONGEST_RUN
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.ordering.lookahead import Lookahead
from agnoload.planning.outline import Outline
from agnoload.planning.progress import (
    Drawn,
    Progress,
    by_source,
    check_leftovers,
    check_passes,
    drawn_before,
)
from agnoload.planning.report import Report, make_report
from agnoload.planning.state import (
    Resumed,
    State,
    check_continues,
    digest,
    identity,
    make_state,
    resumed,
    with_notes,
)
from agnoload.planning.step import Shape, Step
from agnoload.planning.tables import Corpus, Recipe
from agnoload.planning.timeline import Timeline, example_id, find_steps, kept_examples


class Plan(Sequence[Step]):
    """An immutable sequence of `Step`. Get one from a planner, such as `pack`, or `Plan.load`.

    Plans are equal if their fingerprints and their numbers of steps are.

    `rebudget`, `remix` and `skip` return a changed plan. Make changes in the order of their steps.
    A resumed plan takes changes from the resumed step on, and refuses an earlier one unless it has
    that very change already.
    """

    def __init__(
        self,
        made_of: Recipe | Timeline,
        file: plan_file.PlanFile | None = None,
        resumed: Resumed | None = None,
    ) -> None:
        """`file` is a file that holds the tables."""
        self._timeline = made_of if isinstance(made_of, Timeline) else Timeline(made_of)
        self._file, self._resumed, self._lookahead = file, resumed or Resumed(), Lookahead()
        if not len(self):
            raise ValueError(
                "remainder='drop' leaves no steps: the run does not fill one. "
                "Pass remainder='pad', run for longer, or make steps smaller."
            )
        check_passes(self._timeline)
        self._drawn: Drawn | None = None

    def __len__(self) -> int:
        return self._timeline.num_steps

    @overload
    def __getitem__(self, number: SupportsIndex) -> Step: ...
    @overload
    def __getitem__(self, number: slice) -> list[Step]: ...
    def __getitem__(self, number: SupportsIndex | slice) -> Step | list[Step]:
        if isinstance(number, slice):
            return [self._step(n) for n in range(len(self))[number]]
        number, count = operator.index(number), self._timeline.num_steps
        if not -count <= number < count:
            raise IndexError(f"Step {number} is out of range: the plan has {count} steps.")
        return self._step(number % count)

    def __iter__(self) -> Iterator[Step]:
        return map(self._step, range(len(self)))

    def _step(self, number: int) -> Step:
        return self._timeline.step(number, self._lookahead)

    @property
    def shapes(self) -> list[Shape]:
        """Every `{feature: (rows, length)}` that a step has, and no other, largest first."""
        return self.shapes_from(0)

    def shapes_from(self, step: int, stop: int | None = None) -> list[Shape]:
        """The shapes of the steps from `step` up to `stop`: what a resumed run has to compile."""
        step = whole_number("step", step, 0, len(self))
        stop = len(self) if stop is None else min(whole_number("stop", stop, step), len(self))
        found: dict[tuple[tuple[int, int], ...], Shape] = {}
        for phase, first, end, number in self._timeline.step_ranges(step, stop):
            if number is not None:
                shapes = map(phase.shape, np.flatnonzero(phase.steps_by_group(first, end)).tolist())
                found |= {tuple(shape.values()): shape for shape in shapes}
        order = sorted(found, key=lambda key: (sum(r * w for r, w in key), [w for _, w in key]))
        return [found[key] for key in reversed(order)]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the lengths in order, the options, the seed and any changes.

        `num_epochs` and `num_steps` are not in it, since they change no step.
        """
        return digest(identity(self._timeline.recipe, self._timeline.changes))

    @cached_property
    def outline(self) -> Outline:
        """What the rest of agnoload needs to know about the plan. It is not for users."""
        return Outline(self._timeline)

    @property
    def features(self) -> tuple[str, ...]:
        """The planned features, in sorted order."""
        return self._timeline.recipe.tables.planner.features

    @property
    def num_examples(self) -> int:
        """The size of the data set that was planned, dropped examples included."""
        return sum(self._timeline.last_phase.blend.tables.sizes)

    def report(self) -> Report:
        """What the run holds, what it leaves out, and how full its steps are. It prints well."""
        return make_report(self._timeline, self.fingerprint)

    def progress(self, step: int) -> dict[str, Progress]:
        """Each source's `tokens` by feature, `examples` and `passes` in the steps before `step`.

        A data set that is no mixture is called "data". Tokens include any overlap. For `chunk` and
        `fixed` this is arithmetic. Other planners count the rows of the unfinished pass, or those
        since the last call.

        >>> from agnoload import bucket
        >>> bucket([4, 4, 3, 3], max_tokens=8, max_shapes=1, shuffle=False).progress(1)
        {'data': Progress(tokens={'tokens': 8}, examples=2, passes=0.5)}
        """
        step = whole_number("step", step, 0, len(self))
        self._drawn = drawn = drawn_before(self._timeline, step, self._drawn)
        return by_source(self._timeline, drawn)

    def find(
        self, example: int, start: int = 0, stop: int | None = None, *, source: str | None = None
    ) -> list[int]:
        """The numbers of the steps that hold an example, ascending. It goes through no steps.

        Args:
            example: its id in the plan, as in `Step.indices`.
            start: the first step to look in.
            stop: the step at which to stop; by default the end.
            source: the name of a source. `example` is then an index within it.
        """
        example = example_id(self._timeline, example, source)
        start = whole_number("start", start, 0, len(self))
        stop = len(self) if stop is None else min(whole_number("stop", stop, start), len(self))
        return find_steps(self._timeline, example, start, stop)

    def kept_examples(self) -> Ints:
        """The ids of the examples that any step holds, ascending."""
        return kept_examples(self._timeline)

    def state(self, step: int) -> State:
        """A small JSON value from which to resume at `step`, the first one not yet trained on.

        After training on a batch, that is `batch["step"] + 1`. A plan knows only lengths, so
        prefer `Batches.state`, which names the data too.
        """
        state = make_state(self._timeline, whole_number("step", step, 0, len(self)))
        return with_notes(state, data=self._resumed.data)

    def resume(self, state: Mapping[str, Any], *, add: Sources | None = None) -> tuple["Plan", int]:
        """This plan with the ordering and changes in `state`, and the step at which to go on.

        The plan remembers the data that the state names, and `Batches` refuses any other. If this
        plan has changes of its own, those at steps not yet reached replace the state's.

        Args:
            state: from `Batches.state`, `Plan.state` or a loader.
            add: `{name: lengths}` for the sources that the run added, unless this plan has been
                given them by `remix`. Those that the run has not added yet are not used.

        Raises:
            ValueError: if the state is of other lengths or options, or lacks a change that this
                plan has at a past step. The message names what differs.
        """
        timeline, where = resumed(self._timeline, state, add)
        return self._with(timeline, where), where.step

    def rebudget(
        self,
        *,
        at_step: int,
        max_tokens: PerFeature | None = None,
        batch_size: int | None = None,
        row_multiple: int | None = None,
        row_length: PerFeature | None = None,
        restart: bool = False,
    ) -> "Plan":
        """A plan with the same steps before `at_step`, and a new budget from there on.

        No example is repeated or missed. Budgets that were set earlier for later steps are
        replaced.

        Args:
            at_step: the first step under the new budget.
            max_tokens: the new budget, which must hold `row_multiple` of the longest rows. It ends
                any schedule.
            batch_size: the same for `fixed`.
            row_multiple: the new multiple of row counts. By itself it keeps a schedule.
            row_length: for `pack` and `chunk`; without it, padded lengths stay. What each source
                has left of its pass is planned again, on every host and at each resume, unless a
                saved plan has the change. Late in a pass, only short pieces are left. With
                `too_long="drop"`, examples come once the rows hold them. A `max_rows` function
                keeps the limit that it gave for the first row length.
            restart: with `row_length`, each source begins a new pass instead, so some tokens come
                again: the report says how many. A run by `num_epochs` keeps its number of tokens.
                It is needed if the change would leave over 2^24 pieces, and more than the plan has
                examples.
        """
        name = self._timeline.recipe.tables.planner.budget_name
        budgets = {"max_tokens": max_tokens, "batch_size": batch_size}
        budget = budgets.pop(name)
        if any(value is not None for value in budgets.values()):
            raise ValueError(f"This plan has no {next(iter(budgets))} to change. Pass {name}.")
        if flag("restart", restart) and row_length is None:
            raise ValueError("restart=True begins a new pass in new rows. Pass row_length too.")
        if budget is None and row_multiple is None and row_length is None:
            raise ValueError(
                f"rebudget got nothing to change. Pass {name}, row_multiple or row_length."
            )
        widths = None
        if row_length is not None:
            widths = per_feature("row_length", row_length, self.features, most=LONGEST)
            self._timeline.recipe.tables.planner.with_row_length(widths)
        at_step = whole_number("at_step", at_step, 0, len(self))
        tokens = None if budget is None else per_feature(name, budget, self.features)
        if row_multiple is not None:
            row_multiple = whole_number("row_multiple", row_multiple)
        change = Rebudget(at_step, tokens, row_multiple, widths, bool(restart))
        if widths and not restart and change not in self._timeline.changes:
            check_leftovers(self._timeline, at_step, widths)
        return self._changed(change)

    def remix(self, *, at_step: int, weights: Weights, add: Sources | None = None) -> "Plan":
        """A plan with the same steps before `at_step`, and new weights from there on.

        Every source goes on exactly where it was, so nothing comes again before the rest of its
        pass.

        The shapes stay, with three exceptions. A shape gets more rows, once, if its steps hold
        under half of what its new share could fill. `bucket` fits its shapes again for an added
        source, within `max_shapes`. And a source that is added, or first gets a weight, can widen
        the per-example arrays of all steps with that row length.

        Args:
            at_step: the first step under the new weights.
            weights: on any scale, for every source, or for groups, which keep their inner shares. 0
                pauses a source. They may be JAX or torch scalars.
            add: new sources, as `{name: lengths}`. Their example ids count on after the others.
        """
        at_step = whole_number("at_step", at_step, 0, len(self))
        timeline = self._timeline
        blend = timeline.phase_at(timeline.position(at_step)).blend
        change, new = make_remix(
            blend.tables, blend.shares, timeline.changes, at_step, weights, add
        )
        if new and change in self._timeline.changes:
            return self
        return self._changed(change, new)

    def skip(self, *, at_step: int, steps: int) -> "Plan":
        """A plan in which step `at_step` holds what `at_step + steps` would have, and so on.

        Step numbers have no gap. A run by `num_steps` keeps its length; one by epochs gets shorter.
        A schedule moves along with the data, while later changes keep their step numbers.

        Args:
            at_step: the first step whose data are skipped.
            steps: how many steps of data to skip. Each call skips more.
        """
        at_step = whole_number("at_step", at_step, 0, len(self))
        steps, run = whole_number("steps", steps, most=LONGEST_RUN), self._timeline.recipe.run
        if run.num_epochs and steps > (most := len(self) - max(at_step, 1)):
            raise ValueError(
                f"steps={steps} from step {at_step} on leaves nothing of a plan of {len(self)} "
                f"steps. Skip at most {most}, or raise num_epochs."
            )
        return self._changed(Skip(at_step, steps))

    def _changed(self, change: Change, new: Mapping[AddedSources, Corpus] | None = None) -> "Plan":
        changes, reached = self._timeline.changes, self._resumed.step
        # A script that makes its changes after every resume repeats those that the state has.
        if change.at_step < reached and change in changes:
            return self
        check_not_past(change, changes, reached)
        timeline = self._timeline.changed(with_change(changes, change), new or {})
        return self._with(timeline, self._resumed)

    def _with(self, timeline: Timeline, where: Resumed) -> "Plan":
        """A plan of another timeline, which keeps this plan's file if that has all its tables."""
        is_saved = self._file and set(timeline.all_tables) <= set(self._file.tables)
        return Plan(timeline, self._file if is_saved else None, where)

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Write the plan and its changes to one file, atomically, for `Plan.load`.

        The file fixes the length of the run. To extend a run, build and save the plan again.

        Args:
            path: a path or a URL.
            storage_options: for a URL, as in `open_source`.
        """
        plan_file.save(self._timeline, path, storage_options)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        verify: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Plan":
        """Map a saved plan into memory. It pickles as its path, and processes share its pages.

        Args:
            path: a path or a URL.
            verify: check all checksums at once. By default, each block is checked at its first use.
            storage_options: for a URL, as in `open_source`.
        """
        return Plan(*plan_file.load(path, verify, storage_options))

    def __reduce__(self) -> tuple[Callable[..., "Plan"], tuple[Any, ...]]:
        timeline = self._timeline
        if self._file is None:
            return Plan, (timeline, None, self._resumed)
        changes, ordering = timeline.changes, timeline.recipe.ordering
        expected = self.fingerprint, len(self)
        return _reopen, (self._file.path, changes, ordering, self._resumed, expected)

    def __eq__(self, other: object) -> bool:
        """Plans are equal if they are of the same lengths and options, and as long."""
        if not isinstance(other, Plan):
            return NotImplemented
        return (self.fingerprint, len(self)) == (other.fingerprint, len(other))

    def __hash__(self) -> int:
        return hash((self.fingerprint, len(self)))

    def __repr__(self) -> str:
        return f"<Plan {self.fingerprint}: {len(self):,} steps over {self.num_examples:,} examples>"


def _reopen(
    path: Location,
    changes: Sequence[Change],
    ordering: int,
    where: Resumed,
    expected: tuple[str, int],
) -> Plan:
    problem = (
        f"This plan was pickled as the path {path}, which no longer holds it. To use batches on "
        "another machine, or after their process has ended, save the plan where all can read it "
        "and build them from Plan.load(path)."
    )
    try:
        plan = Plan(*plan_file.load(path, verify=False, storage_options=None))
        plan = plan._with(plan._timeline.with_ordering(ordering).changed(changes, {}), where)
    except (OSError, ValueError) as error:
        raise ValueError(problem) from error
    if (plan.fingerprint, len(plan)) != expected:
        raise ValueError(problem)
    return plan


def shareable(plan: Plan) -> Plan:
    """The plan in a form that is cheap to send to workers: a large one goes to a temporary file."""
    file = plan._file or plan_file.share(plan._timeline)
    return plan if file is plan._file else Plan(plan._timeline, file, plan._resumed)


def with_ordering(plan: Plan, ordering: int) -> Plan:
    """The same plan under another ordering. Only a mixture has more than one."""
    timeline = plan._timeline.with_ordering(ordering)
    return plan if timeline is plan._timeline else plan._with(timeline, plan._resumed)


def resumed_data(plan: Plan) -> tuple[str, ...]:
    """The identities of the sources in the state that a plan was resumed from."""
    return plan._resumed.data


def with_data(plan: Plan, data: Sequence[str]) -> Plan:
    """The same plan, with other identities in place of those."""
    return plan._with(plan._timeline, plan._resumed._replace(data=tuple(data)))


def timeline_of(plan: Plan) -> Timeline:
    return plan._timeline


def with_changes(plan: Plan, changes: Sequence[Change]) -> Plan:
    """The plan with these changes in place of its own."""
    return plan._with(plan._timeline.changed(changes, {}), plan._resumed)


def with_max_passes(plan: Plan, max_passes: Mapping[str, float]) -> Plan:
    """The plan under a mixture's caps, for a run that meets them only through its changes."""
    return Plan(plan._timeline.with_max_passes(max_passes)) if max_passes else plan


def check_same_past(old: Plan, new: Plan, step: int) -> None:
    """Raise ValueError unless `new` has the same steps as `old` before `step`."""
    check_continues(old.state(0), new._timeline, step)


def row_counts_by_multiple(plan: Plan) -> list[list[int]]:
    """The row counts of the steps, for each part of the run that has one `row_multiple`."""
    served = (steps for steps in plan._timeline.step_ranges() if steps.number is not None)
    counts = []
    for _, ranges in groupby(served, lambda steps: steps.phase.budget.row_multiple):
        used = (phase.index.rows[phase.steps_by_group(a, b) > 0] for phase, a, b, _ in ranges)
        counts.append(np.unique(np.concatenate(list(used))).tolist())
    return counts


def short_length(plan: Plan, share: float) -> int:
    """The length that this share of the rows does not exceed in any feature, and at least 1."""
    tables = plan._timeline.last_phase.blend.tables
    rows = tables.stream_sets[0].rows
    if tables.max_segments or not isinstance(rows, ItemRows):
        return int(tables.widths.max())
    lengths = rows.items.lengths.max(axis=1)
    order = np.argsort(lengths)
    ends = np.cumsum(rows.items.count[order])
    return max(int(lengths[order[ends.searchsorted(ends[-1] * share)]]), 1)


def fewest_entries(plan: Plan) -> int:
    """The fewest examples in a step of the first epoch of a plan from `bucket`."""
    epoch = plan._timeline.phase_at(0).index.epoch_at(0)
    used = np.flatnonzero(epoch.turns.steps)
    return int((epoch.shared_rows[used] // epoch.turns.steps[used]).min())

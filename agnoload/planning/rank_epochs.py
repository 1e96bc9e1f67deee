"""The planner behind `TokenBatchSampler`: one list of examples a rank and step, and its state."""

import copy
import heapq
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from agnoload.core.checks import PerFeature, whole_number
from agnoload.core.ragged import Ints, ceil_div
from agnoload.planning.bucket import bucket
from agnoload.planning.inputs.lengths import Columns, LengthsLike, check_lengths, size_of
from agnoload.planning.inputs.mixture import Mixture, columns_by_source
from agnoload.planning.plan import Plan, fewest_entries
from agnoload.planning.report import Report
from agnoload.planning.state import notes_of, with_notes
from agnoload.planning.step import rows_of

# A sampler is not told how long it will run, so its plan holds more epochs than any run needs.
NUM_EPOCHS = 2**20
# A mixture splits only batches among about this many at the end of an epoch.
_LAST_BATCHES = 256


@dataclass(frozen=True, eq=False)
class Request:
    """What a sampler was asked for.

    Attributes:
        lengths: as for `bucket`.
        world_size: the number of ranks.
        max_tokens: the budget of one rank's batch.
        max_rows: the most examples in one rank's batch, if there is a limit.
        options: the other arguments of `bucket`.
        sharing: the number of features that share `max_tokens`, with `lengths` as their longest.
    """

    lengths: LengthsLike | Mixture
    world_size: int
    max_tokens: PerFeature
    max_rows: int | None
    options: Mapping[str, Any]
    sharing: int = 1

    def with_shared_budget(self) -> Self:
        """The request for a model that pads all features alike, and stacks them into one batch."""
        count = len(columns_by_source(self.lengths)[0])
        if not isinstance(self.max_tokens, int) or self.max_tokens < count:
            raise ValueError(
                f"max_tokens={self.max_tokens} cannot be shared by {count} features. With "
                f"shared_budget=True, pass one int of at least {count}."
            )
        return replace(self, lengths=_longest(self.lengths), sharing=count)


class RankEpochs:
    """The batches of every rank in every epoch. Each epoch has `num_steps` steps.

    Normally a step is one step of a plan for all ranks together, so that they all have examples
    of like length. If some such step would have fewer examples than there are ranks, the plan is
    made for one rank instead and its batches are *dealt*: they go to the ranks in turn, and the
    largest are split until every rank has equally many.

    A mixture is always dealt, from one endless run of batches that is cut into epochs of equal
    length. Every epoch then holds the same examples on any number of ranks, so that no source
    loses its place when that number changes.

    `ids` limits the epochs to some of the examples, which may repeat.

    >>> epochs = RankEpochs(Request([4, 9, 4, 9, 4, 4], 2, 9, None, {"shuffle": False}))
    >>> [[epochs.batch(0, step, rank).tolist() for rank in (0, 1)] for step in (0, 1)]
    [[[0, 2], [4, 5]], [[1], [3]]]
    """

    def __init__(self, request: Request, ids: Ints | None = None) -> None:
        self.request, self._ids, ranks = request, ids, request.world_size
        self._is_mixed = ids is None and isinstance(request.lengths, Mixture)
        self._planned_ranks = 1 if self._is_mixed else ranks
        self.plan = self._plan(num_epochs=NUM_EPOCHS)
        if self._planned_ranks > 1 and fewest_entries(self.plan) < ranks:
            self._planned_ranks = 1
            self.plan = self._plan(num_epochs=NUM_EPOCHS)
        self._is_dealt = self._planned_ranks < ranks
        if not (planned_steps := len(self.plan) // NUM_EPOCHS):
            raise ValueError("An epoch does not fill one batch. Leave remainder='drop' out.")
        self._planned_steps = planned_steps
        self.num_steps = ceil_div(planned_steps, ranks // self._planned_ranks)
        # Dealt batches before this one are never split, so they need not be known in advance.
        last_steps = ceil_div(_LAST_BATCHES, ranks) + 1 if self._is_mixed else self.num_steps
        self._first_split = max(self.num_steps - last_steps, 0) * ranks
        self._split: dict[int, list[Ints]] = {}  # the batches from there on, of the latest epoch
        if self._is_dealt:
            self._split_batches(0)

    def _plan(self, **run_length: Any) -> Plan:
        request, ranks = self.request, self._planned_ranks
        budget = request.max_tokens
        if isinstance(budget, int):
            budget //= request.sharing
        try:
            return bucket(
                request.lengths if self._ids is None else _take(request.lengths, self._ids),
                max_tokens=budget_of_ranks(budget, ranks),
                max_rows=request.max_rows and request.max_rows * ranks,
                row_multiple=ranks,
                **run_length,
                **request.options,
            )
        except ValueError as error:
            if ranks > 1:
                error.add_note(f"Budgets here are those of all {ranks} ranks together.")
            if request.sharing > 1:
                error.add_note(f"Budgets here are the share of one of {request.sharing} features.")
            raise

    @property
    def most_rows(self) -> int:
        """The most examples that one rank's batch can hold."""
        return max(map(rows_of, self.plan.shapes)) // self._planned_ranks

    def report(self) -> Report:
        """The report of the first epoch. Where batches are dealt, its shapes are one rank's."""
        length = {"num_steps": self._planned_steps} if self._is_mixed else {"num_epochs": 1}
        return replace(self._plan(**length).report(), steps=self.num_steps)

    def batch(self, epoch: int, step: int, rank: int) -> Ints:
        """The examples that one rank reads in one step."""
        first, ranks = epoch * self._planned_steps, self.request.world_size
        if not self._is_dealt:
            return self._in_data_set(self.plan[first + step].shard(rank, ranks).indices)
        if (place := step * ranks + rank) < self._first_split:
            return self._in_data_set(self.plan[first + place].indices)
        return self._in_data_set(self._split_batches(epoch)[place - self._first_split])

    def examples_from(self, epoch: int, step: int) -> Ints:
        """The examples of all ranks, from this step to the end of the epoch, in data set order."""
        place = step * self.request.world_size // self._planned_ranks
        if self._is_dealt and place > self._first_split:
            left = self._split_batches(epoch)[place - self._first_split :]
        else:
            left = self._planned_from(epoch, place)
        return self._in_data_set(np.sort(np.concatenate(left)))

    def _in_data_set(self, indices: Ints) -> Ints:
        return indices if self._ids is None else self._ids[indices]

    def _planned_from(self, epoch: int, step: int) -> list[Ints]:
        numbers = range(epoch * self._planned_steps + step, (epoch + 1) * self._planned_steps)
        return [self.plan[number].indices for number in numbers]

    def _split_batches(self, epoch: int) -> list[Ints]:
        if epoch not in self._split:
            ranks, batches = self.request.world_size, self._planned_from(epoch, self._first_split)
            wanted = self.num_steps * ranks - self._first_split
            if (examples := sum(map(len, batches))) < wanted:
                raise ValueError(
                    f"{examples} examples take {wanted // ranks} step(s) on {ranks} ranks, so "
                    "some rank would get an empty batch. Use fewer ranks, raise max_tokens, or use "
                    "Batches and loader, which fill up with padding."
                )
            self._split = {epoch: _split_into(batches, wanted)}
        return self._split[epoch]


def _take(lengths: LengthsLike | Mixture, ids: Ints) -> Columns:
    """The lengths of some examples, given in ascending order, as one data set."""
    parts, first = [], 0
    for source in columns_by_source(lengths):
        size = size_of(source)
        own = ids[slice(*ids.searchsorted([first, first + size]))] - first
        parts.append({name: column[own].astype(np.int64) for name, column in source.items()})
        first += size
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _longest(lengths: Any) -> Any:
    """Lengths with a single feature, which holds each example's longest."""
    if isinstance(lengths, Mixture):
        return replace(lengths, sources={k: _longest(v) for k, v in lengths.sources.items()})
    columns = check_lengths(lengths)
    return {"+".join(columns): np.max([c.astype(np.int64) for c in columns.values()], axis=0)}


def _split_into(batches: list[Ints], count: int) -> list[Ints]:
    """Make `count` batches out of fewer, by giving one more part to the one with the largest."""
    parts = [1] * len(batches)
    largest = sorted((-len(batch), place) for place, batch in enumerate(batches))
    for _ in range(count - len(batches)):
        place = largest[0][1]
        parts[place] += 1
        heapq.heapreplace(largest, (-ceil_div(len(batches[place]), parts[place]), place))
    return [piece for split in map(np.array_split, batches, parts) for piece in split]


def budget_of_ranks(max_tokens: PerFeature, ranks: int) -> PerFeature:
    """One rank's budget, checked, times a number of ranks."""
    if isinstance(max_tokens, Mapping):
        return {f: whole_number(f"max_tokens[{f!r}]", n) * ranks for f, n in max_tokens.items()}
    return whole_number("max_tokens", max_tokens) * ranks


@dataclass(frozen=True, eq=False)
class EpochStart:
    """Where a pass of a sampler starts, and what it reads from there.

    A *launch* is a part of an epoch that ran on one number of ranks. A state has the last launch
    under "stints" and the earlier ones in its notes, each as its `world_size`, its `max_tokens` and
    the `steps` that it took. Every launch after the first reads a new plan of the examples that the
    one before left.

    Attributes:
        epoch: the epoch's number.
        step: the first step to read, counted within the present launch.
        epochs: the batches of the present launch, or None if no example is left for it.
        whole: the batches of whole epochs, which later passes read.
        earlier: the launches of this epoch before the present one.
        origin: the state of the first launch's plan, which tells whether data and options match.

    >>> whole = RankEpochs(Request([5] * 8, 1, 10, None, {}))
    >>> state = EpochStart.of(whole, epoch=0).state(step=2)  # half of the examples are read
    >>> EpochStart.resume(RankEpochs(Request([5] * 8, 2, 10, None, {})), state).remaining
    1
    """

    epoch: int
    step: int
    epochs: RankEpochs | None
    whole: RankEpochs
    earlier: list[dict[str, Any]]
    origin: dict[str, Any]

    @classmethod
    def of(cls, whole: RankEpochs, epoch: int) -> Self:
        """The beginning of an epoch."""
        return cls(epoch, 0, whole, whole, earlier=[], origin=whole.plan.state(0))

    @property
    def remaining(self) -> int:
        """The steps from here to the end of the epoch."""
        return self.epochs.num_steps - self.step if self.epochs else 0

    def state(self, step: int) -> dict[str, Any]:
        """Plain JSON from which to go on at this step of the present launch."""
        plan, last = (
            with_notes(self.origin, launches=self.earlier),
            _launch(self.whole.request, step),
        )
        return copy.deepcopy({"epoch": self.epoch, "stints": [last], "plan": plan})

    @classmethod
    def resume(cls, whole: RankEpochs, state: object) -> Self:
        """The place of a state. Raises ValueError if it is of other data or options."""
        keys = {"epoch", "stints", "plan"}
        if not isinstance(state, Mapping) or not set(state) >= keys or not state["stints"]:
            raise ValueError("This is not a sampler's state. Pass what its state_dict returned.")
        request, epoch = whole.request, whole_number("epoch", state["epoch"], 0, NUM_EPOCHS - 1)
        launches, origin = copy.deepcopy((list(state["stints"]), state["plan"]))
        launches = [*notes_of(origin).get("launches", ()), *launches]
        if launches[-1]["world_size"] != request.world_size:
            launches.append(_launch(request, 0))
        elif (budget := launches[-1]["max_tokens"]) != request.max_tokens:
            raise ValueError(
                f"The state belongs to another sampler: max_tokens was {budget}, "
                f"and is now {request.max_tokens}. Build the sampler as the run first did."
            )
        first = whole if len(launches) == 1 else _launch_epochs(launches[0], whole, None)
        ordering = first.plan.resume(origin)[0].outline.ordering
        if ordering != first.plan.outline.ordering:
            options = {**request.options, "ordering": ordering}
            return cls.resume(RankEpochs(replace(request, options=options)), state)
        epochs = _last_launch(first, launches, epoch)
        step = whole_number("steps", launches[-1]["steps"], 0, epochs.num_steps if epochs else 0)
        return cls(epoch, step, epochs, whole, earlier=launches[:-1], origin=dict(origin))


def _launch(request: Request, steps: int) -> dict[str, Any]:
    return {"world_size": request.world_size, "max_tokens": request.max_tokens, "steps": steps}


def _launch_epochs(launch: Mapping[str, Any], like: RankEpochs, ids: Ints | None) -> RankEpochs:
    request = replace(
        like.request, world_size=launch["world_size"], max_tokens=launch["max_tokens"]
    )
    return RankEpochs(request, ids)


def _last_launch(
    epochs: RankEpochs, launches: list[dict[str, Any]], epoch: int
) -> RankEpochs | None:
    """The batches of the last launch, from those of the first, if any example is left for it."""
    for done, launch in pairwise(launches):
        if done["steps"] >= epochs.num_steps:
            return None
        try:
            epochs = _launch_epochs(launch, epochs, epochs.examples_from(epoch, done["steps"]))
        except ValueError as error:
            if epochs.request.options.get("remainder") == "drop":
                return None  # too few are left to fill a step
            error.add_note(f"Or finish epoch {epoch} on {done['world_size']} ranks first.")
            raise
    return epochs

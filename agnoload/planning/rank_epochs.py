"""A sampler's epochs: for each step, one list of examples a rank, and none of them empty."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.checks import PerFeature, whole_number
from agnoload.planning.bucket import bucket
from agnoload.planning.plan import Plan
from agnoload.ragged import Ints, ceil_div

# A sampler is not told how long it will run, so its plan holds more epochs than any run needs.
NUM_EPOCHS = 2**20


@dataclass(frozen=True, eq=False)
class Request:
    """What a sampler was asked for.

    Attributes:
        lengths: as for `bucket`.
        world_size: the number of ranks.
        max_tokens: the budget of one rank's batch.
        max_rows: the most examples in one rank's batch, if there is a limit.
        options: the other arguments of `bucket`.
    """

    lengths: Any
    world_size: int
    max_tokens: PerFeature
    max_rows: int | None
    options: Mapping[str, Any]


class RankEpochs:
    """The batches of every rank in every epoch. Each epoch has `num_steps` steps.

    Normally a step is one step of a plan for all ranks together, so that they all have examples
    of like length. If some such step would have fewer examples than there are ranks, the plan is
    made for one rank instead and its batches are *dealt*: they go to the ranks in turn, and the
    largest are split until every rank has equally many.

    `ids` limits the epochs to some of the examples.

    >>> epochs = RankEpochs(Request([4, 9, 4, 9, 4, 4], 2, 9, None, {"shuffle": False}))
    >>> [[epochs.batch(0, step, rank).tolist() for rank in (0, 1)] for step in (0, 1)]
    [[[0, 2], [4, 5]], [[1], [3]]]
    """

    def __init__(self, request: Request, ids: Ints | None = None) -> None:
        self.request, self._ids, ranks = request, ids, request.world_size
        try:
            self.plan = self._plan_for(ranks)
        except ValueError as error:
            if ranks > 1:
                error.add_note(f"Budgets here are those of all {ranks} ranks together.")
            raise
        self._is_dealt = _fewest_examples(self.plan) < ranks
        self._dealt: dict[int, list[Ints]] = {}  # the batches of the last epoch that was dealt
        if self._is_dealt:
            self.plan = self._plan_for(1)
        self._planned_steps = len(self.plan) // NUM_EPOCHS
        self.num_steps = ceil_div(self._planned_steps, ranks if self._is_dealt else 1)
        if self._is_dealt:
            self._deal(0)

    def _plan_for(self, ranks: int) -> Plan:
        request, lengths = self.request, self.request.lengths
        if self._ids is not None and isinstance(lengths, Mapping):
            lengths = {name: np.asarray(column)[self._ids] for name, column in lengths.items()}
        elif self._ids is not None:
            lengths = np.asarray(lengths)[self._ids]
        return bucket(
            lengths,
            max_tokens=budget_of_ranks(request.max_tokens, ranks),
            max_rows=request.max_rows and request.max_rows * ranks,
            row_multiple=ranks,
            num_epochs=NUM_EPOCHS,
            **request.options,
        )

    def batch(self, epoch: int, step: int, rank: int) -> Ints:
        """The examples that one rank reads in one step."""
        if self._is_dealt:
            return self._in_data_set(self._deal(epoch)[step * self.request.world_size + rank])
        whole = self.plan[epoch * self._planned_steps + step]
        return self._in_data_set(whole.shard(rank, self.request.world_size).indices)

    def examples_from(self, epoch: int, step: int) -> Ints:
        """The examples of all ranks, from this step to the end of the epoch, in data set order."""
        first = step * self.request.world_size
        left = self._deal(epoch)[first:] if self._is_dealt else self._planned_from(epoch, step)
        return self._in_data_set(np.sort(np.concatenate(left)))

    def _in_data_set(self, indices: Ints) -> Ints:
        return indices if self._ids is None else self._ids[indices]

    def _planned_from(self, epoch: int, step: int) -> list[Ints]:
        numbers = range(epoch * self._planned_steps + step, (epoch + 1) * self._planned_steps)
        return [self.plan[number].indices for number in numbers]

    def _deal(self, epoch: int) -> list[Ints]:
        if epoch not in self._dealt:
            ranks = self.request.world_size
            batches, wanted = self._planned_from(epoch, 0), self.num_steps * ranks
            if (examples := sum(map(len, batches))) < wanted:
                raise ValueError(
                    f"{examples} examples take {self.num_steps} step(s) on {ranks} ranks, so "
                    "some rank would get an empty batch. Use fewer ranks, raise max_tokens, or use "
                    "Batches and loader, which fill up with padding."
                )
            self._dealt = {epoch: _split_into(batches, wanted)}
        return self._dealt[epoch]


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


def _fewest_examples(plan: Plan) -> int:
    # Every epoch deals each shape's examples evenly over the same number of steps.
    epoch = plan._timeline.phase_at(0).stretch(0)
    used = epoch.turns.steps > 0
    return int((epoch.shared[used] // epoch.turns.steps[used]).min())

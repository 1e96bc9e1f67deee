"""A sampler's epochs: for each step, one list of examples a rank, and none of them empty."""

import heapq
from collections.abc import Mapping
from typing import Any

import numpy as np

from agnoload.checks import PerFeature, whole_number
from agnoload.planning.bucket import bucket
from agnoload.planning.plan import Plan
from agnoload.ragged import Ints

NUM_EPOCHS = 2**20


class Epochs:
    """Every epoch has `num_steps` steps. `ids` limits them to some of the examples.

    A step is normally one of a plan, so that all ranks have examples of like length. Where the
    examples are too few for that, batches planned for one rank are split and dealt out instead.
    """

    def __init__(
        self,
        lengths: Any,
        ranks: int,
        max_tokens: PerFeature,
        max_rows: int | None,
        options: Mapping[str, Any],
        ids: Ints | None = None,
    ) -> None:
        if ids is not None and isinstance(lengths, Mapping):
            lengths = {name: np.asarray(column)[ids] for name, column in lengths.items()}
        elif ids is not None:
            lengths = np.asarray(lengths)[ids]

        def plan_for(count: int) -> Plan:
            return bucket(
                lengths,
                max_tokens=times(max_tokens, count),
                max_rows=None if max_rows is None else max_rows * count,
                row_multiple=count,
                num_epochs=NUM_EPOCHS,
                **options,
            )

        try:
            self.plan = plan_for(ranks)
        except ValueError as error:
            if ranks > 1:
                error.add_note(f"Budgets here are those of all {ranks} ranks together.")
            raise
        self.ranks, self.ids = ranks, ids
        self._is_dealt = _fewest_examples(self.plan) < ranks
        self._dealt: dict[int, list[Ints]] = {}
        if self._is_dealt:
            self.plan = plan_for(1)
        self._planned_steps = len(self.plan) // NUM_EPOCHS
        self.num_steps = -(-self._planned_steps // (ranks if self._is_dealt else 1))
        if self._is_dealt:
            self._deal(0)

    def batch(self, epoch: int, step: int, rank: int) -> Ints:
        if self._is_dealt:
            return self._named(self._deal(epoch)[step * self.ranks + rank])
        whole = self.plan[epoch * self._planned_steps + step]
        return self._named(whole.shard(rank, self.ranks).indices)

    def examples_from(self, epoch: int, step: int) -> Ints:
        """The examples of all ranks, from this step to the end of the epoch, in data set order."""
        left = self._deal(epoch)[step * self.ranks :] if self._is_dealt else self._rest(epoch, step)
        return self._named(np.sort(np.concatenate(left)))

    def _named(self, indices: Ints) -> Ints:
        return indices if self.ids is None else self.ids[indices]

    def _rest(self, epoch: int, step: int) -> list[Ints]:
        numbers = range(epoch * self._planned_steps + step, (epoch + 1) * self._planned_steps)
        return [self.plan[number].indices for number in numbers]

    def _deal(self, epoch: int) -> list[Ints]:
        if epoch not in self._dealt:
            batches, wanted = self._rest(epoch, 0), self.num_steps * self.ranks
            if (examples := sum(map(len, batches))) < wanted:
                raise ValueError(
                    f"{examples} examples take {self.num_steps} step(s) on {self.ranks} ranks, so "
                    "some rank would get an empty batch. Use fewer ranks, raise max_tokens, or use "
                    "Batches and loader, which fill up with padding."
                )
            parts = [1] * len(batches)
            largest = sorted((-len(batch), place) for place, batch in enumerate(batches))
            for _ in range(wanted - len(batches)):
                place = largest[0][1]
                parts[place] += 1
                heapq.heapreplace(largest, (-len(batches[place]) // parts[place], place))
            pieces = map(np.array_split, batches, parts)
            self._dealt = {epoch: [piece for split in pieces for piece in split]}
        return self._dealt[epoch]


def times(max_tokens: PerFeature, ranks: int) -> PerFeature:
    if isinstance(max_tokens, Mapping):
        return {f: whole_number(f"max_tokens[{f!r}]", n) * ranks for f, n in max_tokens.items()}
    return whole_number("max_tokens", max_tokens) * ranks


def _fewest_examples(plan: Plan) -> int:
    # Every epoch deals each shape's examples evenly over the same number of steps.
    epoch = plan._timeline.phase_at(0).stretch(0)
    used = epoch.turns.steps > 0
    return int((epoch.shared[used] // epoch.turns.steps[used]).min())

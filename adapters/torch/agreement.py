"""The checks that all ranks read one plan, from one place in it."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from agnoload.adapters.torch.exchange import (
    AGREED,
    MISSED,
    OTHER_FORM,
    Facts,
    ask_first_rank,
    compare_by_collective,
    hold_meeting,
    shared_store,
)
from agnoload.adapters.torch.ranks import Group, accelerate_peers, is_distributed, world
from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    import torch.distributed as dist

Item = TypeVar("Item")

# A pass meets the other ranks at this batch, or at its last. A look at a batch or two on one rank
# ends sooner, even with workers that read ahead, and so it waits for nobody.
MEETING_BATCH = 64
# Ranks that train together are at most a step or so apart.
PATIENCE = timedelta(seconds=30)


class Agreement:
    """Keeps the ranks of one loader or sampler together, by two checks.

    1. Before the first pass, `check_start` compares plans and shards. It waits for every rank.
    2. A little way into each pass, `watched` holds a *meeting*, at which the ranks compare where
       they are. One rank may run a pass alone, so a meeting waits only for a while.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.forget()

    def forget(self) -> None:
        """Have the start checked again, as after a state was loaded."""
        self._checked_world, self._size, self._name = 0, 1, ""
        self._meeting_batch = MEETING_BATCH
        self._met_unasked: Facts | None = None

    @property
    def is_due(self) -> bool:
        """Whether `check_start` is needed. One made before the ranks had started does not count."""
        return self._checked_world < world()[1]

    def check_start(self, facts: Facts, shard: tuple[Any, int], form: str = "") -> None:
        """Raise on every rank unless all have the same `facts` and their shards cover a step.

        A mesh is checked as a whole, since tensor-parallel peers must read the same plan too.
        `form` stands for the batches' features and padding. Ranks may differ in that on purpose,
        as the stages of a pipeline do, so it only gets a warning.
        """
        (rank, size), group, (index, count) = world(), self._group, shard
        if isinstance(group, dist.ProcessGroup):
            ranks = dist.get_process_group_ranks(group)
        else:
            ranks = [rank] if group == "self" else list(range(size))
        if len(ranks) > 1:
            _check_shard_count(count, group)
        if len(ranks) > 1 and is_distributed():
            indices = [index] if isinstance(index, int) else list(index)
            report = {"facts": facts, "indices": indices, "count": count, "form": form}
            if (store := shared_store()) is None:
                problem = compare_by_collective(ranks, report, group)
            else:
                problem, self._name = ask_first_rank(store, ranks, report)
            if problem.startswith(OTHER_FORM):
                warnings.warn(problem, stacklevel=2)
            elif problem:
                raise ValueError(problem)
        self._checked_world, self._size = size, len(ranks)

    def watched(
        self, items: Iterable[Item], count: int, facts: Facts, *, unasked: bool = False
    ) -> Iterator[Item]:
        """The `count` items of a pass. At its meeting, all ranks raise unless their `facts` match.

        `unasked` says that the pass took the next epoch without a call of `set_epoch`.
        """
        # A rank that left a short, resumed pass must still meet the others where that pass would.
        self._meeting_batch = min(self._meeting_batch, count) or MEETING_BATCH
        # A rank that ran through an epoch alone, and was then set to it, has met the others there.
        meets = self._name and (unasked or facts != self._met_unasked)
        place, self._met_unasked = self._meeting_batch, None
        for number, item in enumerate(items, 1):
            if number == place:
                self._meeting_batch = MEETING_BATCH
                if meets and self._meet(facts) and unasked:
                    self._met_unasked = facts
            yield item

    @property
    def is_blind(self) -> bool:
        """Whether there are other ranks, but no store through which to meet them."""
        return self._size > 1 and not self._name

    def restart(self) -> None:
        """Note that the next pass was chosen by hand, whatever became of the last one."""
        self._meeting_batch = MEETING_BATCH

    def _meet(self, facts: Facts) -> bool:
        """Whether all ranks came. Raises ValueError if those that came disagree."""
        verdict = MISSED
        # The store may have ended along with a rank that has finished its run.
        with contextlib.suppress(RuntimeError):
            if is_distributed():
                verdict = hold_meeting(self._name, self._size, facts, PATIENCE)
        if verdict == MISSED:
            warnings.warn(
                f"Rank {world()[0]} waited {PATIENCE.total_seconds():g} s for the other ranks to "
                "reach the same batch of this pass, and goes on without comparing its place with "
                "theirs. To read on one rank alone, build a second loader with group='self'.",
                stacklevel=2,
            )
        elif verdict != AGREED:
            raise ValueError(
                f"The ranks have drifted apart: {verdict}. One of them may have started a pass "
                "that the others did not, as next(iter(loader)) does. Call set_epoch or "
                "load_state_dict alike on all ranks before a pass, and to look at a batch on one "
                "rank, build a second loader with group='self'."
            )
        return verdict == AGREED


def _check_shard_count(count: int, group: Group) -> None:
    """These errors need no other rank, which may never come: this could be rank 0 evaluating."""
    (rank, size), peers = world(), math.prod(accelerate_peers())
    if count == 1 and group is None and peers < size:
        raise ValueError(
            f"Rank {rank} of {size} would read whole steps: its shard is (0, 1). To divide steps "
            "among the ranks, pass group='world', or group=mesh['dp'] under tensor parallelism. "
            "To read on this rank alone, as in evaluation on rank 0, pass group='self'."
        )
    if peers > 1 and count == size:
        raise ValueError(
            f"Each of the {size} ranks would read other rows, but Accelerate's tensor or context "
            f"parallelism needs the same rows on every {peers}. Pass shard=(rank // {peers}, "
            f"{size // peers}) to Batches, or rank=rank // {peers} and world_size={size // peers} "
            f"to a sampler, and multiply the loss by {size // peers}."
        )

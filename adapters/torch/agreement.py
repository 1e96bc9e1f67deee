"""The checks that all ranks read one plan, from one place in it.

They go through the process group's store rather than a collective. So they need no device, cannot
pair up with one of the model's collectives, and can tell when a rank is missing.
"""

import contextlib
import json
import math
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from agnoload.adapters.torch.ranks import Group, accelerate_peers, is_distributed, world
from agnoload.extras import needs_extra
from agnoload.planning.state import digest

with needs_extra("torch"):
    import torch.distributed as dist

Item = TypeVar("Item")
Facts = dict[str, Any]

# A pass meets the other ranks at this batch, or at its last. A look at a batch or two on one rank
# ends sooner, even with workers that read ahead, and so it waits for nobody.
MEETING_BATCH = 64
# Ranks that train together are at most a step or so apart.
PATIENCE = timedelta(seconds=30)
_AGREED, _MISSED = "agreed", "missed"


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

    def check_start(self, facts: Facts, shard: tuple[Any, int]) -> None:
        """Raise on every rank unless all have the same `facts` and their shards cover a step.

        A mesh is checked as a whole, since tensor-parallel peers must read the same plan too.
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
            report = {"facts": facts, "indices": indices, "count": count}
            if (store := _store()) is None:
                problem = _compare_by_collective(ranks, report, group)
            else:
                problem, self._name = _ask_first_rank(store, ranks, report)
            if problem:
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
        verdict = _MISSED
        # The store may have ended along with a rank that has finished its run.
        with contextlib.suppress(RuntimeError):
            if is_distributed():
                store = dist.PrefixStore(f"agnoload/{self._name}", _store())  # type: ignore[attr-defined]
                verdict = _hold_meeting(store, self._size, facts)
        if verdict == _MISSED:
            warnings.warn(
                f"Rank {world()[0]} waited {PATIENCE.total_seconds():g} s for the other ranks to "
                "reach the same batch of this pass, and goes on without comparing its place with "
                "theirs. To read on one rank alone, build a second loader with group='self'.",
                stacklevel=2,
            )
        elif verdict != _AGREED:
            raise ValueError(
                f"The ranks have drifted apart: {verdict}. One of them may have started a pass "
                "that the others did not, as next(iter(loader)) does. Call set_epoch or "
                "load_state_dict alike on all ranks before a pass, and to look at a batch on one "
                "rank, build a second loader with group='self'."
            )
        return verdict == _AGREED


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


def _store() -> Any:
    """The store of all ranks, or None under MPI, which has none."""
    if dist.get_backend() == "mpi":
        return None
    if public := getattr(dist.group.WORLD, "get_group_store", None):
        return public()
    return dist.distributed_c10d._get_default_store()  # older versions of PyTorch have only this


def _compare_by_collective(ranks: list[int], report: Facts, group: Group) -> str:
    reports: list[Any] = [None] * len(ranks)
    dist.all_gather_object(reports, report, group if isinstance(group, dist.ProcessGroup) else None)
    return _disagreement(dict(zip(ranks, reports, strict=True)))


def _ask_first_rank(shared: Any, ranks: list[int], report: Facts) -> tuple[str, str]:
    """The first rank hears from all. It tells each of any problem, and a name for their meetings.

    Each key is deleted when it is read, which leaves the store clean for the next loader and for
    an elastic restart.
    """
    store = dist.PrefixStore(f"agnoload/{digest(ranks)}", shared)  # type: ignore[attr-defined]
    rank, (first, *others) = dist.get_rank(), ranks

    def receive(key: str, sender: int) -> Any:
        try:
            value = store.get(key)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {sender} did not start its loader, so rank {rank} could not compare plans "
                "with it. Start it on every rank, or pass group='self' to read on one alone."
            ) from error
        store.delete_key(key)
        return json.loads(value)

    if rank != first:
        store.set(f"report/{rank}", json.dumps(report))
        problem, name = receive(f"answer/{rank}", first)
        store.set(f"heard/{rank}", "true")
        return problem, name
    reports = {first: report} | {other: receive(f"report/{other}", other) for other in others}
    answer = _disagreement(reports), uuid.uuid4().hex
    for other in others:
        store.set(f"answer/{other}", json.dumps(answer))
    # The store may live in this process, which must not end before the others have their answer.
    for other in others:
        receive(f"heard/{other}", other)
    return answer


def _hold_meeting(store: Any, size: int, facts: Facts) -> str:
    """Join the open meeting and return its verdict: `_AGREED`, `_MISSED`, or what differs.

    Every rank compares its facts with those of the first to come. The last to come, or the first
    to lose patience, opens the next meeting and then gives the verdict, which holds for all.
    """
    number, rank = store.add("open", 0), dist.get_rank()
    first, its_facts = json.loads(
        store.compare_set(f"{number}/first", "", json.dumps([rank, facts]))
    )
    if differences := _differences(first, its_facts, rank, facts):
        store.set(f"{number}/differences", differences)
    verdict = _AGREED
    if store.add(f"{number}/count", 1) < size:
        with contextlib.suppress(RuntimeError):
            store.wait([f"{number}/verdict"], PATIENCE)
        verdict = _MISSED
    verdict = store.compare_set(f"{number}/differences", "", verdict).decode()
    store.compare_set("open", str(number), str(number + 1))
    return str(store.compare_set(f"{number}/verdict", "", verdict).decode())


def _differences(rank: int, facts: Facts, other: int, others: Facts) -> str:
    return "; ".join(
        f"{name} is {value} on rank {rank} and {others.get(name)} on rank {other}"
        for name, value in facts.items()
        if others.get(name) != value
    )


def _disagreement(reports: dict[int, Facts]) -> str:
    (first, expected), *others = reports.items()
    for rank, report in others:
        if differences := _differences(first, expected["facts"], rank, report["facts"]):
            return (
                f"The ranks disagree: {differences}. Give all ranks the same files in the same "
                "order, the same options and seed, and the same checkpoint."
            )
    counts = {report["count"] for report in reports.values()}
    held = Counter(index for report in reports.values() for index in report["indices"])
    if counts == {len(held)} and len(set(held.values())) == 1:
        return ""
    shards = [
        f"rank {rank} has shard {', '.join(map(str, report['indices']))} of {report['count']}"
        for rank, report in reports.items()
    ]
    return (
        f"The ranks' shards do not cover a step evenly: {'; '.join(shards[:8])}"
        f"{'; and so on' * (len(shards) > 8)}. Give each its rank among the data-parallel ranks "
        "(not its local rank) and their number, or leave the shard out and pass group='world'."
    )

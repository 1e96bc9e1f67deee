"""Which ranks there are, and the checks that all of them read one plan from one place in it.

Ranks talk through the process group's store rather than a collective. So a check needs no device,
cannot pair up with one of the model's collectives, and can tell when a rank is missing. Counts that
batches lack are summed at every step, in a group of the loader's own and on the CPU.
"""

import contextlib
import importlib
import json
import math
import sys
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from types import ModuleType
from typing import Any, Literal, TypeAlias, TypedDict, cast

from agnoload.batching.building import Shard
from agnoload.core.extras import needs_extra
from agnoload.planning.state import digest

with needs_extra("torch"):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Literal['world', 'self'] | None"
Facts = Mapping[str, str | int]
"""What ranks compare, by the names that an error gives."""

_AGREED, _MISSED = "agreed", "missed"
_OTHER_FORM = "The ranks read the same steps, but their batches differ in form"

# A pass meets the other ranks at this batch, or at its last. A look at a batch or two on one rank
# ends sooner, even with workers that read ahead, and so it waits for nobody.
_MEETING_BATCH = 64
# Ranks that train together are at most a step or so apart.
MEETING_TIMEOUT = timedelta(seconds=30)


def checked_group(group: object) -> Group:
    named = isinstance(group, str) and group in ("world", "self")
    if group is None or named or isinstance(group, dist.ProcessGroup | DeviceMesh):
        return cast(Group, group)
    raise ValueError(
        f"group={group!r} names no ranks. Pass 'world', 'self', a process group that this rank "
        "belongs to, or the data-parallel dimension of a DeviceMesh, such as mesh['dp']."
    )


def _is_distributed() -> bool:
    """Whether `torch.distributed` has been started, so that the ranks can talk to each other."""
    return dist.is_available() and dist.is_initialized()


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks.

    On XLA devices, Accelerate and Lightning run several ranks without `torch.distributed`. The
    answer then comes from Accelerate or from torch_xla, if the program has started one of them.
    """
    if _is_distributed():
        return dist.get_rank(), dist.get_world_size()
    # Any other backend was one of torch.distributed, which the program has shut down since.
    state = accelerate_state()
    if state is not None and state.backend in (None, "xla") and state.num_processes > 1:
        return state.process_index, state.num_processes
    if (runtime := _xla_runtime()) is not None:
        return runtime.global_ordinal(), runtime.world_size()
    return 0, 1


def ranks_are_threads() -> bool:
    """Whether this process runs several ranks, as on TPU v2 and v3.

    Only a rank's own thread then knows which rank it is. One that reads ahead for it does not.
    """
    count_devices = getattr(_xla_runtime(), "addressable_device_count", None)
    return count_devices is not None and world()[1] > 1 and int(count_devices()) > 1


def _xla_runtime() -> ModuleType | None:
    """`torch_xla.runtime`, or None if the program has not started it."""
    if (xla := sys.modules.get("torch_xla")) is None:
        return None
    # Asking for the rank would start the runtime, after which a launcher cannot spawn its ranks.
    # Should this private function go, we ask all the same, and the launcher's error says so.
    has_started = getattr(getattr(xla, "_XLAC", None), "_xla_runtime_is_initialized", None)
    if has_started is not None and not has_started():
        return None
    return getattr(xla, "runtime", None) or importlib.import_module("torch_xla.runtime")


def accelerate_state() -> Any:
    """Accelerate's record of the run, or None if the program has made no `Accelerator`."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def accelerate_peers() -> tuple[int, int]:
    """How many ranks Accelerate splits one model over, and how many it splits one row over."""
    config = getattr(accelerate_state(), "parallelism_config", None)
    return (1, 1) if config is None else (config.tp_size, config.cp_size)


def shard_in(group: Group) -> tuple[int, int]:
    """This rank's place in the group, and the group's size."""
    if isinstance(group, DeviceMesh):
        ranks = group.mesh.flatten().tolist()
        return ranks.index(dist.get_rank()), len(ranks)
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    return (0, 1) if group == "self" else world()


class _Report(TypedDict):
    """What a rank tells the others before its first pass."""

    facts: Facts
    indices: list[int]
    count: int
    form: str


class RankCheck:
    """Keeps the ranks of one loader or sampler together, by two checks.

    1. Before the first pass, `check_start` compares plans and shards. It waits for every rank.
    2. A little way into each pass, `with_meeting` holds a *meeting*, at which the ranks compare
       where they are. One rank may run a pass alone, so a meeting waits only for a while.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.reset()

    def reset(self) -> None:
        """Have the start checked again, as after a state was loaded."""
        self._checked_world, self._size, self._name = 0, 1, ""
        self._meeting_batch = _MEETING_BATCH
        self._met_implicitly: Facts | None = None
        self._ranks: list[int] = []
        self._summing: dist.ProcessGroupGloo | None = None

    @property
    def is_due(self) -> bool:
        """Whether `check_start` is needed. One made before the ranks had started does not count."""
        return self._checked_world < world()[1]

    def check_start(self, facts: Facts, shard: Shard, form: str = "") -> None:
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
        if len(ranks) > 1 and _is_distributed():
            indices = [index] if isinstance(index, int) else list(index)
            report: _Report = {"facts": facts, "indices": indices, "count": count, "form": form}
            if (store := shared_store()) is None:
                problem = _compare_by_collective(ranks, report, group)
            else:
                problem, self._name = _ask_first_rank(store, ranks, report)
            if problem.startswith(_OTHER_FORM):
                warnings.warn(problem, stacklevel=2)
            elif problem:
                raise ValueError(problem)
            self._ranks, self._summing = ranks, None
        self._checked_world, self._size = size, len(ranks)

    @property
    def can_sum(self) -> bool:
        """Whether `check_start` has found other ranks, whose shards cover each step."""
        return bool(self._ranks) and _is_distributed()

    def sum(self, values: list[float]) -> list[float]:
        """One all-reduce over those ranks. It needs no device, and waits for none."""
        summed = torch.tensor(values, dtype=torch.float64, device="cpu")
        try:
            if self._summing is None and self._name:
                store = dist.PrefixStore(f"agnoload/{self._name}/sums", shared_store())  # type: ignore[attr-defined]
                rank, timeout = self._ranks.index(dist.get_rank()), dist.default_pg_timeout
                self._summing = dist.ProcessGroupGloo(store, rank, len(self._ranks), timeout)
            if self._summing is None:  # MPI
                group = self._group if isinstance(self._group, dist.ProcessGroup) else None
                dist.all_reduce(summed, group=group)
            else:
                self._summing.allreduce([summed]).wait()  # type: ignore[attr-defined]
        except RuntimeError as error:
            raise RuntimeError(
                "The ranks could not sum the counts of a step. Every rank must take every batch, "
                "and reach the others through Gloo (see GLOO_SOCKET_IFNAME). To need no sum, pass "
                "Batches(loss_counts=count_loss_tokens(source, mask))."
            ) from error
        return summed.tolist()

    def with_meeting(
        self, items: Iterable[int], count: int, facts: Facts, *, implicit: bool = False
    ) -> Iterator[int]:
        """The `count` items of a pass. At its meeting, all ranks raise unless their `facts` match.

        `implicit` says that the pass took the next epoch without a call of `set_epoch`.
        """
        # A rank that left a short, resumed pass must still meet the others where that pass would.
        self._meeting_batch = min(self._meeting_batch, count) or _MEETING_BATCH
        # A rank that ran through an epoch alone, and was then set to it, has met the others there.
        meets = self._name and (implicit or facts != self._met_implicitly)
        place, self._met_implicitly = self._meeting_batch, None
        for number, item in enumerate(items, 1):
            if number == place:
                self._meeting_batch = _MEETING_BATCH
                if meets and self._meet(facts) and implicit:
                    self._met_implicitly = facts
            yield item

    @property
    def cannot_meet(self) -> bool:
        """Whether there are other ranks, but no store through which to meet them."""
        return self._size > 1 and not self._name

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_summing": None}

    def reset_meeting(self) -> None:
        """Note that the next pass was chosen by hand, whatever became of the last one."""
        self._meeting_batch = _MEETING_BATCH

    def _meet(self, facts: Facts) -> bool:
        """Whether all ranks came. Raises ValueError if those that came disagree."""
        verdict = _MISSED
        # The store may have ended along with a rank that has finished its run.
        with contextlib.suppress(RuntimeError):
            if _is_distributed():
                verdict = _hold_meeting(self._name, self._size, facts, MEETING_TIMEOUT)
        if verdict == _MISSED:
            warnings.warn(
                f"Rank {world()[0]} waited {MEETING_TIMEOUT.total_seconds():g} s for the other "
                "ranks to reach the same batch of this pass, and goes on without comparing its "
                "place with theirs. To read on one rank alone, build a second loader with "
                "group='self'.",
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


def shared_store() -> Any:
    """The store of all ranks, or None under MPI, which has none."""
    if dist.get_backend() == "mpi":
        return None
    if public := getattr(dist.group.WORLD, "get_group_store", None):
        return public()
    return dist.distributed_c10d._get_default_store()  # older versions of PyTorch have only this


def _compare_by_collective(ranks: list[int], report: _Report, group: Group) -> str:
    """What is wrong with the ranks' reports, or nothing, where there is no store."""
    reports: list[Any] = [None] * len(ranks)
    dist.all_gather_object(reports, report, group if isinstance(group, dist.ProcessGroup) else None)
    return _disagreement(dict(zip(ranks, reports, strict=True)))


def _ask_first_rank(shared: Any, ranks: list[int], report: _Report) -> tuple[str, str]:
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


def _hold_meeting(name: str, size: int, facts: Facts, timeout: timedelta) -> str:
    """Join the open meeting and return its verdict: `_AGREED`, `_MISSED`, or what differs.

    Every rank compares its facts with those of the first to come. The last to come, or the first
    to time out, opens the next meeting and then gives the verdict, which holds for all.
    """
    store = dist.PrefixStore(f"agnoload/{name}", shared_store())  # type: ignore[attr-defined]
    number, rank = store.add("open", 0), dist.get_rank()
    first, its_facts = json.loads(
        store.compare_set(f"{number}/first", "", json.dumps([rank, facts]))
    )
    if differences := _differences(first, its_facts, rank, facts):
        store.set(f"{number}/differences", differences)
    verdict = _AGREED
    if store.add(f"{number}/count", 1) < size:
        with contextlib.suppress(RuntimeError):
            store.wait([f"{number}/over"], timeout)
        verdict = _MISSED
    verdict = store.compare_set(f"{number}/differences", "", verdict).decode()
    store.compare_set("open", str(number), str(number + 1))
    verdict = store.compare_set(f"{number}/verdict", "", verdict).decode()
    store.set(f"{number}/over", "yes")  # In some stores, compare_set wakes no one who waits.
    return verdict


def _differences(rank: int, facts: Facts, other: int, others: Facts) -> str:
    return "; ".join(
        f"{name} is {value} on rank {rank} and {others.get(name)} on rank {other}"
        for name, value in facts.items()
        if others.get(name) != value
    )


def _disagreement(reports: dict[int, _Report]) -> str:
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
        odd = [rank for rank, report in others if report["form"] != expected["form"]]
        if not odd:
            return ""
        return (
            f"{_OTHER_FORM}, first on ranks {first} and {odd[0]}. Unless that is meant, give all "
            "ranks the same pad_value, features, dtypes and loss_mask."
        )
    shards = [
        f"rank {rank} has shard {', '.join(map(str, report['indices']))} of {report['count']}"
        for rank, report in reports.items()
    ]
    return (
        f"The ranks' shards do not cover a step evenly: {'; '.join(shards[:8])}"
        f"{'; and so on' * (len(shards) > 8)}. Give each its rank among the data-parallel ranks "
        "(not its local rank) and their number, or leave the shard out and pass group='world'."
    )

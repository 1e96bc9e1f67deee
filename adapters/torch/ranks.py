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
from collections import Counter
from datetime import timedelta
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np

from agnoload.adapters.reading import Facts, Verdict, differences
from agnoload.batching.building import Shard
from agnoload.core.extras import needs_extra
from agnoload.planning.state import digest

with needs_extra("torch"):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Literal['world', 'self'] | None"
_Report = tuple[Facts, Shard]

# Ranks that train together end a pass within a step of each other. After a longer pass than this,
# some may well save or evaluate before the next, so they get all the time that the store allows.
_SHORT_PASS = 64
MEETING_TIMEOUT = timedelta(seconds=30)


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


class Ranks:
    """The data-parallel ranks of one loader or sampler, which agree before a pass's first batch.

    1. Before the first pass, `check_start` compares plans, data and shards. It waits for all.
    2. Before a pass from another place than the one before, `meet` compares places. It waits only
       for the ranks that have not ended that one, so a look at a batch on one rank is free.
    """

    def __init__(self, group: Group) -> None:
        is_named = group is None or (isinstance(group, str) and group in ("world", "self"))
        if not (is_named or isinstance(group, dist.ProcessGroup | DeviceMesh)):
            raise ValueError(
                f"group={group!r} names no ranks. Pass 'world', 'self', a process group that this "
                "rank belongs to, or the data-parallel dimension of a DeviceMesh, such as "
                "mesh['dp']."
            )
        self.group = group
        self.reset()

    def reset(self) -> None:
        """Have the start checked again, as after a state was loaded."""
        self._checked_world = 0
        self._members: list[int] = []  # the ranks that were checked
        self._name = ""  # theirs in the store, if they have one
        self._place: Facts | None = None  # of the last pass
        self._meeting, self._is_ready = 0, False  # the next one, and whether this rank has said so
        self._summing: dist.ProcessGroupGloo | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_summing": None}

    def shard(self) -> tuple[int, int]:
        """This rank's place in the group, and the group's size."""
        if isinstance(self.group, DeviceMesh):
            ranks = self.group.mesh.flatten().tolist()
            return ranks.index(dist.get_rank()), len(ranks)
        if isinstance(self.group, dist.ProcessGroup):
            return self.group.rank(), self.group.size()
        return (0, 1) if self.group == "self" else world()

    @property
    def _process_group(self) -> "dist.ProcessGroup | None":
        """The ranks that compare and sum, with None for all. Those of a mesh include its peers."""
        return self.group if isinstance(self.group, dist.ProcessGroup) else None

    @property
    def check_is_due(self) -> bool:
        """Whether `check_start` is needed. One made before the ranks had started does not count."""
        return self._checked_world < world()[1]

    def check_start(self, facts: Facts, shard: Shard) -> None:
        """Raise on every rank unless all have the same `facts` and their shards cover a step."""
        self.reset()
        (rank, size), group = world(), self._process_group
        members = [rank] if self.group == "self" else list(range(size))
        if group is not None:
            members = dist.get_process_group_ranks(group)
        if len(members) > 1:
            _check_shard_count(shard[1], self.group)
        if len(members) > 1 and _is_distributed():
            if dist.get_backend() == "mpi":  # which has no store
                reports: list[Any] = [None] * len(members)
                dist.all_gather_object(reports, (facts, shard), group)
                verdict = _verdict(dict(zip(members, reports, strict=True)))
            else:
                verdict, self._name = _ask_first_rank(members, (facts, shard))
            verdict.announce()
        self._checked_world, self._members = size, members

    @property
    def can_sum(self) -> bool:
        """Whether `check_start` has found other ranks, whose shards cover each step."""
        return len(self._members) > 1 and _is_distributed()

    def sum(self, values: list[float]) -> list[float]:
        """One all-reduce over those ranks. It needs no device, and waits for none."""
        summed = torch.tensor(values, dtype=torch.float64, device="cpu")
        try:
            if self._summing is None and self._name:
                rank, size = self._members.index(dist.get_rank()), len(self._members)
                store = _store(f"{self._name}/sums")
                self._summing = dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout)
            if self._summing is None:  # MPI
                dist.all_reduce(summed, group=self._process_group)
            else:
                self._summing.allreduce([summed]).wait()  # type: ignore[attr-defined]
        except RuntimeError as error:
            raise RuntimeError(
                "The ranks could not sum the counts of a step. Every rank must take every batch, "
                "and reach the others through Gloo (see GLOO_SOCKET_IFNAME). To need no sum, pass "
                "Batches(loss_counts=count_loss_tokens(source, mask))."
            ) from error
        return summed.tolist()

    @property
    def cannot_meet(self) -> bool:
        """Whether there are other ranks, but no store through which to meet them."""
        return len(self._members) > 1 and not self._name

    def end_pass(self) -> None:
        """Tell the others that this rank has no batch left, so that they need not wait for it."""
        if self._name and not self._is_ready and _is_distributed():
            self._is_ready, store = True, _store(f"{self._name}/{self._meeting}")
            # The store may have ended along with a rank that has finished its run.
            with contextlib.suppress(RuntimeError):
                if store.add("ready", 1) == len(self._members):
                    store.set("open", "yes")

    def meet(self, place: Facts, after: int | None = None) -> None:
        """Raise ValueError if the pass that starts here is not the one that the others start.

        `after` is how many batches the last pass gave, unless the user has chosen this one.
        """
        if self._place not in (None, place) and self._name and _is_distributed():
            store, rank = _store(f"{self._name}/{self._meeting}"), dist.get_rank()
            is_short = after is not None and after < _SHORT_PASS
            found = ""
            with contextlib.suppress(RuntimeError):
                first = json.loads(store.compare_set("first", "", json.dumps([rank, place])))
                if found := differences(dict([first, (rank, place)]), "rank"):
                    store.set("differences", found)
                    store.set("open", "yes")
                self.end_pass()
                found = "another rank is still in the pass before"
                store.wait(["open"], MEETING_TIMEOUT if is_short else shared_store().timeout)
                found = store.get("differences").decode() if store.check(["differences"]) else ""
                self._meeting, self._is_ready = self._meeting + 1, False
            if found:
                raise ValueError(
                    f"The ranks have drifted apart: {found}. One of them has run a pass, or a part "
                    "of one, that the others did not. Call set_epoch or load_state_dict alike on "
                    "all ranks before a pass. To read on one rank alone, build a second loader "
                    "with group='self'."
                )
        self._place = place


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
    """The store of all ranks."""
    return dist.distributed_c10d._get_default_store()  # Older versions have no public way.


def _store(name: str) -> Any:
    return dist.PrefixStore(f"agnoload/{name}", shared_store())  # type: ignore[attr-defined]


def _ask_first_rank(ranks: list[int], report: _Report) -> tuple[Verdict, str]:
    """The first rank hears from all. It tells each the verdict, and a name for their meetings.

    Each key is deleted when it is read, which leaves the store clean for the next loader and for
    an elastic restart.
    """
    store, rank, (first, *others) = _store(digest(ranks)), dist.get_rank(), ranks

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
        verdict, name = receive(f"answer/{rank}", first)
        store.set(f"heard/{rank}", "true")
        return Verdict(*verdict), name
    reports = {first: report} | {other: receive(f"report/{other}", other) for other in others}
    answer = _verdict(reports), uuid.uuid4().hex
    for other in others:
        store.set(f"answer/{other}", json.dumps(answer))
    # The store may live in this process, which must not end before the others have their answer.
    for other in others:
        receive(f"heard/{other}", other)
    return answer


def _verdict(reports: dict[int, _Report]) -> Verdict:
    verdict = Verdict.on(
        {rank: facts for rank, (facts, _) in reports.items()}, "rank", any_form=True
    )
    shards = {rank: shard for rank, (_, shard) in reports.items()}
    held = Counter(part for index, _ in shards.values() for part in np.ravel(index))
    covers = {count for _, count in shards.values()} == {len(held)} and len(set(held.values())) == 1
    if verdict.error or covers:
        return verdict
    listed = [
        f"rank {rank} has shard {index} of {count}" for rank, (index, count) in shards.items()
    ]
    return Verdict(
        f"The ranks' shards do not cover a step evenly: {'; '.join(listed[:8])}"
        f"{'; and so on' * (len(listed) > 8)}. Give each its rank among the data-parallel ranks "
        "(not its local rank) and their number, or leave the shard out and pass group='world'."
    )

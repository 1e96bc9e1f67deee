"""Which rows a rank takes, and the start-up check that all ranks read one plan."""

import hashlib
import json
from collections import Counter
from typing import Any, Literal, TypeAlias

from agnoload.extras import needs_extra

with needs_extra("torch"):
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Literal['world', 'self'] | None"


def checked_group(group: Any) -> Group:
    named = isinstance(group, str) and group in ("world", "self")
    if group is None or named or isinstance(group, dist.ProcessGroup | DeviceMesh):
        return group  # type: ignore[no-any-return]
    raise ValueError(
        f"group={group!r} names no ranks. Pass 'world', 'self', a process group that this rank "
        "belongs to, or the data-parallel dimension of a DeviceMesh, such as mesh['dp']."
    )


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def shard_in(group: Group) -> tuple[int, int]:
    """This rank's place in the group, and the group's size."""
    if isinstance(group, DeviceMesh):
        ranks = group.mesh.flatten().tolist()
        return ranks.index(dist.get_rank()), len(ranks)
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    return (0, 1) if group == "self" else world()


def check_ranks(group: Group, facts: dict[str, Any], shard: tuple[Any, int]) -> None:
    """Raise on every rank unless all have the same `facts` and their shards cover a step.

    A mesh is checked as a whole, since tensor-parallel peers must read the same plan too.
    """
    rank, size = world()
    if isinstance(group, dist.ProcessGroup):
        ranks = dist.get_process_group_ranks(group)
    else:
        ranks = [rank] if group == "self" else list(range(size))
    if len(ranks) == 1:
        return
    index, count = shard
    if count == 1 and group is None:
        # Decided without asking the others, which may never come: this could be rank 0 evaluating.
        raise ValueError(
            f"Rank {rank} of {size} would read whole steps: its shard is (0, 1). To divide steps "
            "among the ranks, pass group='world', or group=mesh['dp'] under tensor parallelism. "
            "To read on this rank alone, as in evaluation on rank 0, pass group='self'."
        )
    indices = [index] if isinstance(index, int) else list(index)
    own = {"facts": facts, "indices": indices, "count": count}
    if problem := _ask_first_rank(ranks, json.dumps(own)):
        raise ValueError(problem)


def _ask_first_rank(ranks: list[int], own: str) -> str:
    """The first rank hears from all and answers each.

    This goes through the store rather than a collective, so it needs no device, cannot pair up
    with one of the model's collectives, and can tell which rank is missing. Each key is deleted
    when it is read, which leaves the store clean for the next loader and for an elastic restart.
    """
    name = hashlib.sha256(str(ranks).encode()).hexdigest()[:16]
    shared = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"agnoload/{name}", shared)  # type: ignore[attr-defined]
    rank, (first, *others) = dist.get_rank(), ranks

    def receive(key: str, sender: int) -> str:
        try:
            value = store.get(key).decode()
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {sender} did not start its loader, so rank {rank} could not compare plans "
                "with it. Start it on every rank, or pass group='self' to read on one alone."
            ) from error
        store.delete_key(key)
        return value

    if rank != first:
        store.set(f"report/{rank}", own)
        problem: str = json.loads(receive(f"answer/{rank}", first))
        store.set(f"heard/{rank}", "yes")
        return problem
    reports = {first: own} | {other: receive(f"report/{other}", other) for other in others}
    problem = _disagreement({sender: json.loads(text) for sender, text in reports.items()})
    for other in others:
        store.set(f"answer/{other}", json.dumps(problem))
    # The store may live in this process, which must not end before the others have their answer.
    for other in others:
        receive(f"heard/{other}", other)
    return problem


def _disagreement(reports: dict[int, dict[str, Any]]) -> str:
    (first, expected), *others = reports.items()
    for rank, report in others:
        differences = [
            f"{name} is {value} on rank {first} and {report['facts'].get(name)} on rank {rank}"
            for name, value in expected["facts"].items()
            if report["facts"].get(name) != value
        ]
        if differences:
            return (
                f"The ranks disagree: {'; '.join(differences)}. Give all ranks the same files in "
                "the same order, the same options and seed, and the same checkpoint."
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

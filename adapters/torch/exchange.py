"""How ranks tell each other what they read, and find what differs.

This goes through the process group's store rather than a collective. So it needs no device, cannot
pair up with one of the model's collectives, and can tell when a rank is missing.
"""

import contextlib
import json
import uuid
from collections import Counter
from datetime import timedelta
from typing import Any

from agnoload.adapters.torch.ranks import Group
from agnoload.core.extras import needs_extra
from agnoload.planning.state import digest

with needs_extra("torch"):
    import torch.distributed as dist

Facts = dict[str, Any]
AGREED, MISSED = "agreed", "missed"
OTHER_FORM = "The ranks read the same steps, but their batches differ in form"


def shared_store() -> Any:
    """The store of all ranks, or None under MPI, which has none."""
    if dist.get_backend() == "mpi":
        return None
    if public := getattr(dist.group.WORLD, "get_group_store", None):
        return public()
    return dist.distributed_c10d._get_default_store()  # older versions of PyTorch have only this


def compare_by_collective(ranks: list[int], report: Facts, group: Group) -> str:
    """What is wrong with the ranks' reports, or nothing, where there is no store."""
    reports: list[Any] = [None] * len(ranks)
    dist.all_gather_object(reports, report, group if isinstance(group, dist.ProcessGroup) else None)
    return _disagreement(dict(zip(ranks, reports, strict=True)))


def ask_first_rank(shared: Any, ranks: list[int], report: Facts) -> tuple[str, str]:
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


def hold_meeting(name: str, size: int, facts: Facts, patience: timedelta) -> str:
    """Join the open meeting and return its verdict: `AGREED`, `MISSED`, or what differs.

    Every rank compares its facts with those of the first to come. The last to come, or the first
    to lose patience, opens the next meeting and then gives the verdict, which holds for all.
    """
    store = dist.PrefixStore(f"agnoload/{name}", shared_store())  # type: ignore[attr-defined]
    number, rank = store.add("open", 0), dist.get_rank()
    first, its_facts = json.loads(
        store.compare_set(f"{number}/first", "", json.dumps([rank, facts]))
    )
    if differences := _differences(first, its_facts, rank, facts):
        store.set(f"{number}/differences", differences)
    verdict = AGREED
    if store.add(f"{number}/count", 1) < size:
        with contextlib.suppress(RuntimeError):
            store.wait([f"{number}/over"], patience)
        verdict = MISSED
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
        odd = [rank for rank, report in others if report["form"] != expected["form"]]
        if not odd:
            return ""
        return (
            f"{OTHER_FORM}, first on ranks {first} and {odd[0]}. Unless that is meant, give all "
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

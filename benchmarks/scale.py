"""Planning up to a billion examples, opening the saved plan, and one host among 1,024."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

import agnoload as ag
from benchmarks.setting import drawn, random_store, show, timed


def run(setting):
    planners = {
        "bucket": lambda lengths: ag.bucket(lengths, max_tokens=25_000, row_multiple=8),
        "pack": lambda lengths: ag.pack(
            lengths, max_tokens=96 * 256, row_length=256, row_multiple=8
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        for count in map(setting.scaled, (10**7, 10**8, 10**9)):
            lengths = {name: drawn(column, count) for name, column in setting.pairs().items()}
            for name, planner in planners.items():
                show(
                    f"{name}, {count:,} pairs",
                    plan_and_open(setting, planner, lengths, Path(folder)),
                )
        del lengths
        many_hosts(setting, Path(folder))
    distinct_lengths(setting)


def plan_and_open(setting, planner, lengths, folder):
    count = len(lengths["inputs"])
    # Tracing would slow the Python part of a small plan, but adds little to a billion's time.
    seconds = setting.median(lambda: planner(lengths)[0])[0] if count < 10**9 else None
    tracemalloc.start()
    traced, plan = timed(lambda: planner(lengths))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    plan.save(folder / "plan")
    opening, _ = setting.median(lambda: ag.Plan.load(folder / "plan")[len(plan) // 2])
    return (
        f"{seconds or traced:.2f} s, peak {peak / count:.2f} bytes an example beyond the lengths; "
        f"the saved plan opens and gives a step in {opening * 1e3:.0f} ms"
    )


def distinct_lengths(setting):
    rng, count = np.random.default_rng(0), setting.scaled(10**6)
    documents = np.clip(rng.lognormal(9, 1.3, count), 1, 131_072).astype(int)
    pairs = np.clip(rng.lognormal(5.7, 0.8, (2, count)), 1, 2048).astype(int)
    for label, lengths, width in [
        ("documents", documents, 131_072),
        ("pairs", {"inputs": pairs[0], "targets": pairs[1]}, 2048),
    ]:
        seconds, plan = timed(
            lambda n=lengths, w=width: ag.pack(n, max_tokens=64 * w, row_length=w)
        )
        packing = plan.report().packing
        share = packing.lower_bound / packing.rows
        show(
            f"packing {count:,} {label} at {width:,}", f"{seconds:.1f} s, {share:.2%} of the bound"
        )


def many_hosts(setting, folder, hosts=1024):
    lengths = setting.passages()[:200_000]
    store = random_store(folder / "store", {"tokens": lengths})
    plan = ag.pack(lengths, max_tokens=hosts * 4096, row_length=4096, row_multiple=hosts)
    whole = ag.Batches(store, plan)
    one = whole.with_shard(hosts // 2, hosts)
    seconds = setting.median(lambda: list(one))[0] / len(plan)

    reads, shard = [], store.parts[0]
    read = shard.read
    shard.read = lambda ids, spans: reads.append(ids) or read(ids, spans)
    number = len(plan) // 2
    parts = [whole.with_shard(host, hosts)[number] for host in range(hosts)]
    joined = np.concatenate([part["tokens"] for part in parts])
    held = {
        "each reads only its rows": np.array_equal(np.concatenate(reads), plan[number].indices),
        "one shape": {part["tokens"].shape for part in parts} == {(1, 4096)},
        "shards join into the step": np.array_equal(joined, whole[number]["tokens"]),
        "no shard is empty": all(len(np.unique(step.rows)) == hosts for step in plan),
        "exactly once": np.array_equal(
            np.sort(np.concatenate([step.indices for step in plan])), np.arange(len(lengths))
        ),
    }
    show(f"one host of {hosts:,}, 4M tokens a step", f"{seconds * 1e3:.2f} ms a batch; {held}")

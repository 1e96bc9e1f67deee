"""Chunking a billion documents, many sources, and what a change of course costs. By CPU time."""

import json
import time
import tracemalloc

import numpy as np

import agnoload as ag
from benchmarks.setting import drawn, show

PLANNERS = {
    "chunk": lambda lengths, **more: ag.chunk(lengths, max_tokens=2**22, row_length=4096, **more),
    "pack": lambda lengths, **more: ag.pack(
        lengths, max_tokens=2**22, row_length=4096, too_long="split", **more
    ),
    "bucket": lambda lengths, **more: ag.bucket(lengths, max_tokens=2**22, **more),
    "fixed": lambda lengths, **more: ag.fixed(lengths, batch_size=1024, **more),
}


def cpu(work, *arguments, **options):
    start = time.process_time()
    result = work(*arguments, **options)
    return time.process_time() - start, result


def run(setting):
    documents = np.random.default_rng(0).lognormal(6, 1.1, 10**6).astype(np.int32) + 1
    row_lengths(drawn(documents, setting.scaled(10**7)))
    many_sources(setting, documents)
    many_changes(setting, documents)
    a_long_run()
    a_billion(drawn(documents, setting.scaled(10**9)))


def a_billion(lengths):
    for name in ("chunk", "pack"):
        tracemalloc.start()
        seconds = cpu(PLANNERS[name], lengths)[0]
        peak = tracemalloc.get_traced_memory()[1] / len(lengths)
        tracemalloc.stop()
        show(f"{name}, {len(lengths):,} documents", f"{seconds:.1f} s, {peak:.2f} bytes each")


def row_lengths(lengths):
    for name in ("chunk", "pack"):
        planning, plan = cpu(PLANNERS[name], lengths)
        early, half = (
            cpu(plan.rebudget, at_step=len(plan) // part, row_length=32_768)[0] for part in (20, 2)
        )
        show(
            f"{name}, {len(lengths):,} documents",
            f"planned in {planning:.2f} s; rows of 32,768 after 5% in {early:.2f} s, after half in "
            f"{half:.2f} s; a document is found in {cpu(plan.find, 7)[0] * 1e3:.0f} ms",
        )


def a_long_run():
    mixture = ag.mix({f"s{k}": np.full(1000, 5 * 10**8) for k in range(30)})
    plan = PLANNERS["chunk"](mixture, remainder="drop", num_steps=4 * 10**6)
    restart = cpu(plan.rebudget, at_step=3 * 10**6, row_length=32_768, restart=True)[0]
    show(
        "chunk, 15T tokens in 30 sources",
        f"progress at step 1,000,000 in {cpu(plan.progress, 10**6)[0] * 1e3:.1f} ms, "
        f"a restart in {restart * 1e3:.1f} ms",
    )


def many_sources(setting, documents):
    for count in map(setting.scaled, (1000, 10_000)):
        sources = {f"s{k}": documents[k * 50 :][:200] for k in range(count)}
        mixture = ag.mix(sources, temperature=2)
        times = [f"{name} {cpu(planner, mixture)[0]:.2f} s" for name, planner in PLANNERS.items()]
        show(f"{count:,} sources of 200 documents", ", ".join(times))


def many_changes(setting, documents):
    mixture = ag.mix({f"s{k}": documents[k * 1000 :][:1000] for k in range(100)})
    start, rng = PLANNERS["chunk"](mixture, num_steps=20_000), np.random.default_rng(0)

    def reweigh(count):
        plan = start
        for at_step in range(count):
            plan = plan.remix(at_step=at_step, weights=rng.random(100))
        return plan

    for count in map(setting.scaled, (1000, 10_000)):
        seconds, plan = cpu(reweigh, count)
        state = json.dumps(plan.state(count))
        show(
            f"{count:,} changes of 100 weights",
            f"{seconds:.1f} s, a state of {len(state) / 2**20:.2f} MiB, "
            f"resumed in {cpu(start.resume, json.loads(state))[0]:.1f} s",
        )

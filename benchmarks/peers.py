"""Full rows from a local disk against other loaders, on the same tokens and by CPU time."""

import gc
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import agnoload as ag
from benchmarks.peer_loaders import END, PEERS, ROW, ROWS, VOCABULARY
from benchmarks.setting import drawn, show

HOSTS, GLOBAL_TOKENS = 1024, 2**22
# A turn is one pass, but a slow side stops after about this many CPU seconds.
TURN = 0.2


def run(setting):
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", LITDATA_CHECK_UPDATES="0")
    documents = np.random.default_rng(0).lognormal(6.4, 1, 32_000).clip(8, 30_000)
    for name, lengths in [
        ("Documents", documents),
        ("Passages", drawn(setting.passages(), 80_000)),
        ("Sentences", drawn(setting.pairs()["targets"], 320_000)),
    ]:
        lengths = lengths[: setting.scaled(len(lengths))].astype(np.int64)
        show(name, f"{len(lengths):,} of {lengths.mean():.0f} tokens on average")
        with tempfile.TemporaryDirectory() as scratch:
            compare(setting, Path(scratch), lengths)
    small_packings(setting)


def plans(lengths, max_tokens, **duration):
    options = {"max_tokens": max_tokens, "row_length": ROW, **duration}
    return {
        "pack": ag.pack(lengths, too_long="split", **options),
        "chunk": ag.chunk(lengths, **options),
    }


def step_seconds(start):
    """The CPU seconds of a step in one turn. The first step, with its start-up, is left out."""
    steps = itertools.chain(start())
    next(steps)
    began, count = time.process_time(), 0
    while time.process_time() - began < TURN and (more := len_of(itertools.islice(steps, 8))):
        count += more
    return (time.process_time() - began) / count


def len_of(steps):
    return sum(1 for _ in steps)


def in_turns(setting, sides):
    """Each side's median CPU seconds a step. They take turns, as the machine's speed varies."""
    gc.freeze()  # All would otherwise pay for collections that walk the peers' examples.
    times = [[step_seconds(start) for start in sides.values()] for _ in range(setting.runs + 1)]
    gc.unfreeze()
    return dict(zip(sides, np.median(times[1:], axis=0), strict=True))  # The first warms up.


def own_sides(store, named_plans, **options):
    """For each plan, a side that makes batches and one that only looks up the steps."""
    sides = {}
    for name, plan in named_plans.items():
        batches = ag.Batches(store, plan, **options)
        sides[name] = lambda batches=batches: map(batches.__getitem__, range(len(batches)))
        sides[f"{name} plan"] = lambda plan=plan: map(plan.__getitem__, range(len(plan)))
    return sides


def compare(setting, folder, lengths):
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, lengths.sum(), np.uint16)
    tokens[np.cumsum(lengths) - 1] = END
    examples = ({"tokens": part} for part in np.split(tokens, np.cumsum(lengths)[:-1]))
    store = ag.write_store(folder / "store", examples)
    own, theirs = plans(store.lengths, ROWS * ROW, num_epochs=1), {}
    for peer in PEERS:
        (folder / peer.__name__).mkdir()
        theirs |= peer(folder / peer.__name__, tokens, lengths)

    seconds = in_turns(setting, own_sides(store, own) | theirs)
    # Padding does not count. The peers' rows have none.
    rates = {name: len(tokens) / len(plan) / seconds[name] for name, plan in own.items()}
    for name, rate in rates.items():
        share = seconds[f"{name} plan"] / seconds[name]
        show(f"  {name}", f"{rate / 1e6:.1f}M tokens a CPU second, {share:.0%} of it in plan[i]")
    for label in theirs:
        rate = ROWS * ROW / seconds[label]
        ratios = ", ".join(f"{name} {ours / rate:.2f}x" for name, ours in rates.items())
        show(f"  {label}", f"{rate / 1e6:.1f}M ({ratios})")

    large = plans(store.lengths, GLOBAL_TOKENS, num_steps=200)
    seconds = in_turns(setting, own_sides(store, large, shard=(HOSTS // 2, HOSTS)))
    for name in large:
        show(
            f"  {name}, one host of {HOSTS:,} at 4M tokens a step",
            f"{seconds[name] * 1e3:.2f} ms a step; plan[i] takes "
            f"{seconds[f'{name} plan'] * 1e3:.2f} ms",
        )


def small_packings(setting):
    """Few examples of several features, where the packer's fixed costs rule."""
    for features in (2, 3, 4, 5):
        rng, shape = np.random.default_rng(features), (setting.scaled(10_000), features)
        tables = {
            "log-normal": rng.lognormal(4, 0.8, shape).clip(1, 512).astype(int),
            "uniform": rng.integers(1, 257, shape),
        }
        figures = []
        for name, table in tables.items():
            lengths = {f"feature_{k}": column for k, column in enumerate(table.T)}
            began = time.process_time()
            ag.pack(lengths, max_tokens=ROWS * 512, row_length=512, num_epochs=1)[0]
            figures.append(f"{time.process_time() - began:.2f} CPU s if {name}")
        show(f"pack, {len(table):,} examples of {features} features", ", ".join(figures))

"""Full rows from a local disk against other loaders, on the same tokens and by CPU time."""

import gc
import itertools
import os
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import agnoload as ag
from agnoload.core.ragged import Ragged, offsets_of
from benchmarks import source_files as files
from benchmarks.peer_loaders import END, PEERS, ROW, ROWS, VOCABULARY
from benchmarks.setting import drawn, show

HOSTS, GLOBAL_TOKENS, SHARDS = 1024, 2**22, 100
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
    long_rows(setting)


def plans(lengths, max_tokens, row_length=ROW, **duration):
    options = {"max_tokens": max_tokens, "row_length": row_length, **duration}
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
        # The step that is left out is made up, since a real one would plan many others with it.
        sides[name] = partial(itertools.chain, [None], batches)
        sides[f"{name} plan"] = partial(itertools.chain, [None], plan)
    return sides


def compare(setting, folder, lengths):
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, lengths.sum(), np.uint16)
    tokens[np.cumsum(lengths) - 1] = END
    columns = {"tokens": Ragged(tokens, offsets_of(lengths)[:-1], lengths)}
    store = ag.open_source(files.write_store(folder / "store", [columns]))
    shards = ag.open_source(files.write_store(folder / "shards", files.shards_of(columns, SHARDS)))
    own, theirs = plans(lengths, ROWS * ROW, num_epochs=1), {}
    sharded = {f"{n} from {SHARDS} shards": p for n, p in plans(lengths, ROWS * ROW).items()}
    for peer in PEERS:
        (folder / peer.__name__).mkdir()
        theirs |= peer(folder / peer.__name__, tokens, lengths)

    seconds = in_turns(setting, own_sides(store, own) | own_sides(shards, sharded) | theirs)
    # Padding does not count. The peers' rows have none.
    rates = {
        name: len(tokens) / len(plan) / seconds[name] for name, plan in (own | sharded).items()
    }
    for name, rate in rates.items():
        share = seconds[f"{name} plan"] / seconds[name]
        show(f"  {name}", f"{rate / 1e6:.1f}M tokens a CPU second, {share:.0%} of it in plan[i]")
    for label in theirs:
        rate = ROWS * ROW / seconds[label]
        ratios = ", ".join(f"{name} {rates[name] / rate:.2f}x" for name in rates)
        show(f"  {label}", f"{rate / 1e6:.1f}M ({ratios})")

    large = plans(lengths, GLOBAL_TOKENS, num_steps=200)
    seconds = in_turns(setting, own_sides(store, large, shard=(HOSTS // 2, HOSTS)))
    for name in large:
        show(
            f"  {name}, one host of {HOSTS:,} at 4M tokens a step",
            f"{seconds[name] * 1e3:.2f} ms a step; plan[i] takes "
            f"{seconds[f'{name} plan'] * 1e3:.2f} ms",
        )


def long_rows(setting):
    """Time and memory as rows grow tenfold, and tenfold again, with 8 rows in every batch."""
    lengths = np.random.default_rng(0).lognormal(6.4, 1, setting.scaled(100_000)).clip(8, 30_000)
    shards = files.shards_of(files.random_columns({"tokens": lengths.astype(np.int64)}), SHARDS)
    with tempfile.TemporaryDirectory() as scratch:
        store = ag.open_source(files.write_store(Path(scratch) / "store", shards))
        for row in (ROW, 10 * ROW, 100 * ROW):
            named = plans(store.lengths, 8 * row, row, num_steps=10**4)
            seconds = in_turns(setting, own_sides(store, named))
            for name, plan in named.items():
                batches = ag.Batches(store, plan)
                tracemalloc.start()
                size = sum(array.nbytes for array in batches[5000].values())
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                show(
                    f"{name}, 8 rows of {row:,} from {SHARDS} shards",
                    f"{8 * row / seconds[name] / 1e6:.0f}M slots a CPU second; a batch of "
                    f"{size / 1e6:.1f} MB takes {peak / 1e6:.1f} MB at the peak",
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

"""Reading a store that is not in the page cache, with and without reading ahead."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import agnoload as ag
from benchmarks.setting import random_store, show

STEP_SECONDS = 0.02


def evict(folder):
    for path in folder.rglob("*.npy"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def waited(folder, plan, read_ahead):
    """Seconds a step spent waiting for its batch, in a loop whose steps take `STEP_SECONDS`."""
    batches, total = ag.Batches(ag.open_source(folder), plan, read_ahead=read_ahead), 0
    for number in range(len(batches)):
        start = time.perf_counter()
        batches[number]
        total += time.perf_counter() - start
        time.sleep(STEP_SECONDS)
    return total / len(batches)


def run(setting):
    lengths = setting.passages()[: setting.scaled(500_000)] * 8
    # In the working folder, since /tmp is often memory, from which nothing can be evicted.
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name) / "store"
        random_store(folder, {"tokens": lengths})
        plan = ag.pack(lengths, max_tokens=64 * 4096, row_length=4096, num_steps=30)
        for cached in (False, True):
            times = {0: [], 4: []}
            for _ in range(setting.runs):
                for read_ahead, taken in times.items():
                    if cached:
                        waited(folder, plan, 0)
                    else:
                        evict(folder)
                    taken.append(waited(folder, plan, read_ahead))
            plain, ahead = (statistics.median(taken) * 1e3 for taken in times.values())
            show(
                f"{lengths.sum(dtype=int) * 2 / 1e9:.1f} GB, {'cached' if cached else 'evicted'}",
                f"{plain:.1f} ms a batch, {ahead:.1f} ms with read_ahead=4",
            )

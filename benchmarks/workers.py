"""The memory of spawned workers that read one large, unsaved plan."""

import multiprocessing

import numpy as np
import psutil

import agnoload as ag
from benchmarks.setting import show


class Rows:
    """Examples that take no memory, so that only the plan is measured."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"tokens": np.ones(1 + index % 50, np.int32)}


def work(batches, ready):
    for number in np.linspace(0, len(batches) - 1, 2000).astype(int):
        batches.plan[number]
    batches[0]
    ready.wait()
    ready.wait()


def run(setting):
    count = setting.scaled(10**8)
    lengths = np.resize(np.arange(1, 51, dtype=np.uint8), count)
    batches = ag.Batches(Rows(count), ag.bucket(lengths, max_tokens=25_000))
    context = multiprocessing.get_context("spawn")
    for size in (1, 4):
        ready = context.Barrier(size + 1, timeout=300)
        workers = [context.Process(target=work, args=(batches, ready)) for _ in range(size)]
        for worker in workers:
            worker.start()
        ready.wait()
        # The proportional set size counts a shared page once over all processes.
        total = sum(psutil.Process(worker.pid).memory_full_info().pss for worker in workers)
        ready.wait()
        for worker in workers:
            worker.join()
        show(f"{size} spawned workers, {count:,} examples", f"{total / 1e6:.0f} MB in all")

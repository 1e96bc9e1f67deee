"""A million steps over thousands of epochs, watching memory and open files."""

import tempfile
from pathlib import Path

import psutil

import agnoload as ag
from benchmarks.setting import random_store, show


def run(setting):
    steps, process, samples = setting.scaled(10**6), psutil.Process(), []
    lengths = setting.pairs()["inputs"][:5000]
    with tempfile.TemporaryDirectory() as folder:
        store = random_store(Path(folder) / "store", {"tokens": lengths})
        batches = ag.Batches(store, ag.bucket(lengths, max_tokens=1024, num_steps=steps))
        for done, _ in enumerate(batches, 1):
            if done % max(steps // 5, 1) == 0:
                samples.append((round(process.memory_info().rss / 1e6, 1), process.num_fds()))
    show(f"{steps:,} steps", f"(resident MB, open files) after each fifth: {samples}")

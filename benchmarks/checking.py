"""What verifying a store's blocks costs: CPU time when it is in memory, and reading when it is not.

The other side is the same files under a manifest that names no checksums, as an older store has.
"""

import gc
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import agnoload as ag
from benchmarks.setting import drawn, random_store, show

COLD_STEPS = 20


def without_checksums(store, folder):
    folder.mkdir()
    for path in store.glob("*.npy"):
        os.link(path, folder / path.name)
    manifest = json.loads((store / "manifest.json").read_text())
    del manifest["block_checksums"], manifest["checksum"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def write_sides(folder, lengths, shards):
    """The stores of each side."""
    parts = np.array_split(lengths, shards)
    stores = [random_store(folder / f"{n:03}", {"tokens": p}).path for n, p in enumerate(parts)]
    return [without_checksums(store, folder / f"old{store.name}") for store in stores], stores


def passes(stores, plan):
    """CPU seconds of the first pass of a newly opened source, which verifies, and of the second."""
    batches, seconds = ag.Batches(ag.open_source(stores), plan), []
    for _ in range(2):
        start = time.process_time()
        for _ in batches:
            pass
        seconds.append(time.process_time() - start)
    return seconds


def cold_bytes(stores, plan):
    """What the disk reads for the first steps."""
    gc.collect()  # Pages that are mapped cannot be evicted.
    for path in (path for store in stores for path in store.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    batches = ag.Batches(ag.open_source(stores), plan)
    tokens = sum(int(batch["tokens_num_tokens"]) for batch in batches[:COLD_STEPS])
    return (psutil.Process().io_counters().read_bytes - before) / (2 * tokens)


def run(setting):
    documents = drawn(setting.passages(), setting.scaled(600_000)) * 4
    sentences = drawn(setting.pairs()["inputs"], setting.scaled(2_000_000))
    rows = {"max_tokens": 64 * 4096, "row_length": 4096}
    cases = {
        "chunk, 1 store": (documents, 1, ag.chunk(documents, **rows)),
        "chunk, 100 stores": (documents, 100, ag.chunk(documents, **rows)),
        "pack, 1 store": (documents, 1, ag.pack(documents, **rows)),
        "bucket, sentences": (sentences, 1, ag.bucket(sentences, max_tokens=16_384)),
    }
    for label, (lengths, shards, plan) in cases.items():
        # In the working folder, since /tmp is often memory, from which nothing can be evicted.
        with tempfile.TemporaryDirectory(dir=".") as name:
            sides = write_sides(Path(name), lengths, shards)
            times = np.array([[passes(s, plan) for s in sides] for _ in range(setting.runs)])
            rate = lengths.sum(dtype=int) / statistics.median(times[:, 0, 0]) / 1e6
            first, second = 1 - np.median(times[:, 0] / times[:, 1], axis=0)
            plain, checked = (cold_bytes(side, plan) for side in sides)
            show(
                label,
                f"{rate:.0f}M tokens a CPU second unchecked. Checking costs {first:.1%} of that "
                f"in the first pass and {second:.1%} in the second. Cold, the disk reads "
                f"{checked:.1f} bytes for each that is used, and {plain:.1f} unchecked.",
            )

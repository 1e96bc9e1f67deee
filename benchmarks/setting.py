"""The data that the sections share, and how they time and print."""

import importlib
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import agnoload as ag


def run_section(section, setting):
    print(f"\n## {section}", flush=True)
    importlib.import_module(f"benchmarks.{section}").run(setting)


def show(label, text):
    print(f"{label}: {text}", flush=True)


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def drawn(column, count, dtype=np.int32):
    """`count` draws from a column, the same draws for every column, in bounded memory."""
    rng, out = np.random.default_rng(0), np.empty(count, dtype)
    picks = column[rng.integers(0, len(column), min(count, 10**7))]
    for start in range(0, count, len(picks)):
        out[start : start + len(picks)] = picks[: count - start]
    return out


def random_store(path, lengths):
    tokens = np.random.default_rng(0).integers(1, 32_000, 2**16)
    rows = zip(*(column.tolist() for column in lengths.values()), strict=True)
    examples = (
        {name: tokens[k % 2**15 :][:n] for name, n in zip(lengths, row, strict=True)}
        for k, row in enumerate(rows)
    )
    return ag.write_store(path, examples)


@dataclass(frozen=True)
class Setting:
    data: Path | None
    runs: int
    fraction: float

    def scaled(self, count):
        return max(int(count * self.fraction), 1)

    def median(self, work):
        """The median seconds of `work`, and its last result."""
        times = []
        for _ in range(self.runs):
            seconds, result = timed(work)
            times.append(seconds)
        return statistics.median(times), result

    def pairs(self):
        """Lengths of sentence pairs: IWSLT14's, or ones like them."""
        if self.data:
            table = np.load(self.data / "lengths" / "iwslt14_train_ende.npy")
        else:
            rng = np.random.default_rng(0)
            table = rng.lognormal(3, 0.6, (160_000, 1)) * rng.lognormal(0, 0.15, (160_000, 2))
            table = np.clip(table, 2, 250).astype(np.int32)
        return {"inputs": table[:, 0].copy(), "targets": table[:, 1].copy()}

    def passages(self):
        """Lengths of up to 512 tokens: Wikipedia's, or ones like them, in a random order."""
        rng = np.random.default_rng(0)
        if self.data:
            counts = np.load(self.data / "lengths" / "wikipedia_bert512.hist.npy")
            lengths = rng.permutation(np.repeat(np.arange(len(counts), dtype=np.int32), counts))
        else:
            lengths = np.clip(rng.lognormal(5.3, 1, 16_000_000), 5, 512).astype(np.int32)
        return lengths[: self.scaled(len(lengths))]

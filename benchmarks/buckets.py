"""Training from a bucket: a loopback S3 server that waits 50 ms before each answer."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import agnoload as ag
from benchmarks.setting import random_store, show, timed
from tests.buckets.server import variables

LATENCY = 0.05
ROW = 4096
HOST_ROWS = 16  # 65,536 tokens a step for each host.
URL = "s3://corpus/web"


class Bucket:
    """The server, in a process of its own, so that its work is not counted as the loader's."""

    def __init__(self, root, server="tests.buckets.server"):
        command = [sys.executable, "-m", server, root, str(LATENCY)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._port = int(self.process.stdout.readline())
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(variables(self._port))

    def counts(self):
        """Requests and bytes since the last call, once those that are under way have ended."""
        total = np.zeros(2, np.int64)
        while True:
            with urllib.request.urlopen(f"http://127.0.0.1:{self._port}/_counts") as answer:
                more = list(json.load(answer).values())
            total += more
            if not more[0]:
                return total.tolist()
            time.sleep(4 * LATENCY)

    def fetchers(self):
        return [p for p in psutil.Process().children() if p.pid != self.process.pid]

    def cpu_seconds(self):
        """Of this process and of its fetcher."""
        return time.process_time() + sum(sum(p.cpu_times()[:2]) for p in self.fetchers())


def chunks(lengths, hosts, rows, **options):
    return ag.chunk(lengths, max_tokens=rows * ROW, row_length=ROW, row_multiple=hosts, **options)


def real_tokens(batch):
    return int(np.count_nonzero(batch["tokens"]))


def read_as_hosts(bucket, source, plan, hosts, start=0):
    """The bytes fetched over those trained on, and the requests, from `start` to the plan's end.

    Each host has a thread. Its one request for a sample of the data, at the start, is left out.
    """

    def read(batches):
        return sum(real_tokens(batches[step]) for step in range(start, len(plan)))

    with ThreadPoolExecutor(8) as pool:
        shards = list(pool.map(lambda k: ag.Batches(source, plan, shard=(k, hosts)), range(hosts)))
        bucket.counts()
        tokens = sum(pool.map(read, shards))
    requests, fetched = bucket.counts()
    return fetched / (2 * tokens), requests


def traffic(bucket, source):
    plan = chunks(source.lengths, 192, 384, num_steps=8)
    for hosts in (8, 24, 64):
        ratio, requests = read_as_hosts(bucket, source, plan, hosts)
        show(
            f"chunk on {hosts} hosts",
            f"{ratio:.4f} of the bytes, {requests / 3072:.3f} requests a row",
        )
    resumed, step = chunks(source.lengths, 192, 384, num_steps=16).resume(plan.state(8))
    ratio, _ = read_as_hosts(bucket, source, resumed, 24, step)
    show("resumed on 24 hosts", f"{ratio:.4f} of the bytes")
    options = {"row_length": ROW, "row_multiple": 8, "too_long": "split", "num_steps": 8}
    plan = ag.pack(source.lengths, max_tokens=128 * ROW, **options)
    ratio, requests = read_as_hosts(bucket, source, plan, 8)
    pieces = sum(len(step.indices) for step in plan)
    show("pack on 8 hosts", f"{ratio:.4f} of the bytes, {requests / pieces:.3f} requests a piece")


def speed(bucket, source, setting):
    for run in range(setting.runs):
        plan = chunks(source.lengths, 1, HOST_ROWS, num_steps=setting.scaled(300), seed=run)
        batches, cpu = ag.Batches(source, plan), bucket.cpu_seconds()
        seconds, tokens = timed(lambda batches=batches: sum(map(real_tokens, batches)))
        show(
            "one host",
            f"{tokens / seconds / 1e6:.1f}M tokens a second, "
            f"{tokens / (bucket.cpu_seconds() - cpu) / 1e6:.1f}M a CPU second",
        )
    for ahead in (True, False):
        plan = chunks(source.lengths, 1, HOST_ROWS, num_steps=100, seed=99 + ahead)
        waiting(iter(ag.Batches(source, plan)), "waiting for input", ahead=ahead)


def waiting(batches, label, *, ahead):
    """The share of the time that a loop of 200 ms steps waits, from its second step on.

    With `ahead`, a thread builds the next batch during the step, as the adapters' loaders do.
    """
    next(batches)
    waited = 0
    with ThreadPoolExecutor(1) as thread:
        for _ in range(50):
            take = thread.submit(next, batches).result if ahead else partial(next, batches)
            time.sleep(0.2)
            waited += timed(take)[0]
    how = "a thread one step ahead" if ahead else "a plain loop"
    show(f"{label}, with {how}", f"{waited / (waited + 50 * 0.2):.2%}")


RESUME = f"""
import sys, time
import agnoload as ag
start = time.perf_counter()
source = ag.open_source({URL!r}, cache_limit=0)
plan = ag.chunk(source.lengths, max_tokens={HOST_ROWS * ROW}, row_length={ROW}, num_steps=10**6)
ag.Batches(source, plan)[int(sys.argv[1])]
print(time.perf_counter() - start)
"""


def first_batch():
    for step in (0, 500, 999_000):
        seconds = float(subprocess.check_output([sys.executable, "-c", RESUME, str(step)]))
        show(
            f"from open_source to the batch of step {step:,}, in a new process", f"{seconds:.2f} s"
        )


def in_blocks(bucket, size):
    for run in ("first", "second"):
        source = ag.open_source(URL)
        bucket.counts()
        batches = ag.Batches(source, chunks(source.lengths, 1, HOST_ROWS))
        seconds, tokens = timed(lambda batches=batches: sum(map(real_tokens, batches)))
        requests, fetched = bucket.counts()
        show(
            f"data that fit the cache, {run} run",
            f"{tokens / seconds / 1e6:.0f}M tokens a second, {requests} requests for "
            f"{fetched / size:.2f} of the data",
        )


@contextmanager
def served(folder):
    bucket = Bucket(folder)
    try:
        yield bucket
    finally:
        bucket.process.communicate()


def corpus(path, setting):
    lengths = np.random.default_rng(0).lognormal(6.4, 1, setting.scaled(100_000)).clip(8, 30_000)
    return random_store(path, {"tokens": lengths.astype(int)})


def run(setting):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "buckets")
        os.environ["AGNOLOAD_CACHE"] = f"{scratch}/cache"
        store = corpus(root / "corpus/web", setting)
        size = 2 * int(store.lengths["tokens"].sum())
        show("store", f"{len(store):,} documents, {size / 1e6:.0f} MB")
        with served(root) as bucket:
            source = ag.open_source(URL, cache_limit=0)
            index = source.lengths["tokens"].nbytes / size
            show("lengths, fetched once by each host", f"{index:.2%} of the bytes of a pass")
            traffic(bucket, source)
            speed(bucket, source, setting)
            first_batch()
            in_blocks(bucket, size)

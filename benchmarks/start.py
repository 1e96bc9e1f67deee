"""From opening a huge corpus to the first batch, on one host of 1,024 with an empty disk.

A loopback S3 server waits 50 ms before each answer, and makes up its listings and its bytes.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache

import numpy as np

import agnoload as ag
from agnoload.core.fields import Separator
from agnoload.formats.store.manifest import (
    BLOCK_CHECKSUMS,
    HEADER_BYTES,
    ArrayFile,
    Manifest,
    Shard,
    npy_header,
)
from benchmarks.buckets import Bucket
from benchmarks.setting import show
from tests.buckets.server import Served, Server

SOURCES, FILES, EOS, HOSTS, ROW = 30, 1000, 2, 1024, 4097
PERIOD = 2**16
TOKENS = np.random.default_rng(0).integers(3, 50_000, PERIOD).astype("<u2")
TOKENS[np.random.default_rng(1).random(PERIOD) < 1e-3] = TOKENS[-1] = EOS
ENTRY = (
    '<Contents><Key>{}</Key><Size>{}</Size><ETag>"{}"</ETag><StorageClass>STANDARD</StorageClass>'
    "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
)
ETAG = "0123456789abcdef" * 2


@cache
def folder_of(kind, tokens_a_file):
    """By name, the first bytes and the size of each object. Tokens follow those bytes."""
    counts = [(tokens_a_file // PERIOD + number % 7) * PERIOD for number in range(FILES)]
    if kind == "bin":
        return {f"{k:05}.bin": (b"", 2 * n) for k, n in enumerate(counts)}
    heads = [npy_header(TOKENS.dtype, (n,)) for n in counts]
    if kind == "npy":
        return {f"{k:05}.npy": (heads[k], HEADER_BYTES + 2 * n) for k, n in enumerate(counts)}
    shards = [
        Shard(
            n // 1000,
            {"tokens": ArrayFile(f"tokens.values.{k:020x}.npy", "uint16", (n,))},
            {
                "tokens": ArrayFile(
                    f"tokens.offsets.{k + FILES:020x}.npy", "int64", (n // 1000 + 1,)
                )
            },
        )
        for k, n in enumerate(counts)
    ]
    total = sum(shard.num_examples for shard in shards)
    lengths = ArrayFile(f"tokens.lengths.{2 * FILES:020x}.npy", "uint16", (total,))
    manifest = Manifest({}, {"tokens": lengths}, tuple(shards), {}, None, BLOCK_CHECKSUMS)
    manifest = replace(manifest, separator=Separator(EOS))
    files = {a.file: (npy_header(a.numpy_dtype, a.shape), a.size) for a in manifest.arrays}
    files |= {a.sums_file: (b"", a.sums_size) for a in manifest.arrays}
    return dict(
        sorted((files | {"manifest.json": (text := manifest.to_bytes(), len(text))}).items())
    )


class MadeUp(Server):
    """The bucket KIND-TOKENS has any number of folders, each with files of that many tokens."""

    def answer(self, method, key, query, headers, body):
        if key == "_counts":
            return super().answer(method, key, query, headers, body)
        bucket, _, path = key.partition("/")
        kind, tokens = bucket.split("-")
        files = folder_of(kind, int(tokens))
        if "list-type" in query:
            prefix, first = query.get("prefix", ""), int(query.get("continuation-token", 0))
            names = list(files)[first : first + 1000] if prefix.count("/") == 1 else []
            parts = [ENTRY.format(prefix + name, files[name][1], ETAG) for name in names]
            if names and first + 1000 < len(files):
                parts.append(f"<NextContinuationToken>{first + 1000}</NextContinuationToken>")
            content = f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()
            self.served.append(Served("GET", key, 0, len(content)))
            return 200, {}, content
        if (name := path.partition("/")[2]) not in files:
            self.served.append(Served(method, key, 0, 0))
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        (head, size), code = files[name], 206 if "range" in headers else 200
        first, last = headers.get("range", "0-").removeprefix("bytes=").split("-")
        begin, end = int(first), min(int(last or size) + 1, size)
        extra = {"ETag": f'"{ETAG}"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        extra |= {"Content-Range": f"bytes {begin}-{end - 1}/{size}"} if code == 206 else {}
        self.served.append(Served(method, key, begin, end))
        if method == "HEAD":
            return code, extra | {"Content-Length": size}, b""
        places = np.arange(max(begin - len(head), 0), end - len(head)) % TOKENS.nbytes
        return code, extra, head[begin:end] + TOKENS.view(np.uint8)[places].tobytes()


def milliseconds_a_step(bucket, batches, step):
    for number in range(step, step + 50):
        batches[number]
    began = time.process_time(), bucket.cpu_seconds()
    for number in range(step + 50, step + 300):
        batches[number]
    own, both = time.process_time() - began[0], bucket.cpu_seconds() - began[1]
    return f"{4 * own:.2f} ms of CPU ({4 * both:.2f} with the fetcher)"


def batches_of(sources, total, is_in_turn):
    """A config opens its sources side by side. A loop of calls waits for each."""
    plan = {"max_tokens": 4096 * ROW, "row_length": ROW, "overlap": 1, "row_multiple": HOSTS}
    plan |= {"remainder": "drop", "num_steps": total // (4096 * ROW)}
    weights = {name: number + 1 for number, name in enumerate(sources)}
    if is_in_turn:
        opened = {name: ag.open_source(own.pop("path"), **own) for name, own in sources.items()}
        mixture = ag.mix({name: each.lengths for name, each in opened.items()}, weights=weights)
        return ag.Batches(opened, ag.chunk(mixture, **plan), shard=(7, HOSTS))
    sources = {name: own | {"weight": weights[name]} for name, own in sources.items()}
    return ag.from_config(
        {"sources": sources, "plan": {"planner": "chunk", **plan}}, shard=(7, HOSTS)
    )


def start(kind, total, step, is_in_turn=False):
    bucket = Bucket(".", __name__)
    path = f"s3://{kind}-{total // (SOURCES * FILES)}/s{{}}" + (
        "" if kind == "store" else f"/*.{kind}"
    )
    options = {"bin": {"dtype": "uint16", "split_at": EOS}, "npy": {"split_at": EOS}}.get(kind, {})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGNOLOAD_CACHE"], began = folder, time.perf_counter()
        sources = {
            f"s{k}": {"path": path.format(k), "concatenate": True, **options}
            for k in range(SOURCES)
        }
        batches = batches_of(sources, total, is_in_turn)
        batches, step = batches.resume(json.loads(json.dumps(batches.state(step))))
        batches[step]
        seconds = time.perf_counter() - began
        requests, fetched = bucket.counts()
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        memory = own + sum(process.memory_info().rss for process in bucket.fetchers())
        # Nearly every row of these steps is the first from its file, which is then checked.
        first, later = (milliseconds_a_step(bucket, batches, step) for _ in range(2))
    show(
        f"{total / 1e12:g}T tokens as {kind}, step {step:,}{', in turn' * is_in_turn}",
        f"{seconds:.1f} s, {fetched / 1e6:.1f} MB in {requests} requests, {memory / 1e6:.0f} MB of "
        f"memory. A step then takes {later}; while files are new, {first}",
    )


def run(setting):
    cases = [(kind, 15 * 10**12, 800_000) for kind in ("bin", "npy", "store")]
    cases += [(kind, 15 * 10**12, 800_000, True) for kind in ("bin", "store")]
    for case in [("bin", 15 * 10**12, 0), *cases, ("bin", 150 * 10**12, 8_000_000)]:
        process = multiprocessing.get_context("spawn").Process(target=start, args=case)
        process.start()
        process.join()
        assert not process.exitcode


if __name__ == "__main__":
    print(MadeUp(sys.argv[1], float(sys.argv[2])).port, flush=True)
    sys.stdin.read()

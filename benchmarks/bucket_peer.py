"""LitData on the server of `buckets`, with the same tokens. Hosts take turns in one process."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.buckets import HOST_ROWS, ROW, corpus, served, waiting
from benchmarks.setting import show, timed

SHARD_BYTES = 4 * 2**20  # Its default of 64 MB would leave most hosts without a shard.


def write(folder, store):
    from litdata.streaming import Cache, TokensLoader

    writer = Cache(str(folder), chunk_bytes=SHARD_BYTES, item_loader=TokensLoader())
    for number, example in enumerate(store):
        writer[number] = example["tokens"]
    writer.done()
    writer.merge()


def loader(cache, host=0, hosts=1):
    """The loader of a host whose disk is empty."""
    from litdata.streaming import StreamingDataLoader, StreamingDataset, TokensLoader

    shutil.rmtree(cache, ignore_errors=True)
    os.environ.update(WORLD_SIZE=str(hosts), NNODES=str(hosts), GLOBAL_RANK=str(host))
    data = StreamingDataset(
        "s3://corpus/litdata", str(cache), TokensLoader(ROW), shuffle=True, max_cache_size="100GB"
    )
    return StreamingDataLoader(data, batch_size=HOST_ROWS)


def tokens_of(batches):
    return sum(batch.numel() for batch in batches)


def run(setting):
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", LITDATA_CHECK_UPDATES="0")
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no public way to say this.
    with tempfile.TemporaryDirectory() as scratch:
        root, cache = Path(scratch, "buckets"), Path(scratch, "cache")
        with served(root) as bucket:
            write(root / "corpus/litdata", corpus(Path(scratch, "store"), setting))
            for hosts in (8, 24, 64):
                sampled = range(0, hosts, hosts // 8)
                tokens = sum(tokens_of(loader(cache, host, hosts)) for host in sampled)
                ratio = bucket.counts()[1] / (2 * tokens)
                show(
                    f"LitData, a pass on 8 of {hosts} hosts", f"{ratio:.2f} of the bytes trained on"
                )
            batches, cpu = loader(cache), time.process_time()
            seconds, tokens = timed(lambda: tokens_of(batches))
            show(
                "LitData, one host",
                f"{tokens / seconds / 1e6:.1f}M tokens a second, "
                f"{tokens / (time.process_time() - cpu) / 1e6:.1f}M a CPU second, "
                f"{bucket.counts()[0] / (tokens / ROW):.4f} requests a row",
            )
            batches = loader(cache)
            waiting(iter(batches), "LitData, waiting for input", ahead=True)
            state = batches.state_dict()
            time.sleep(1)  # Its downloads have to end before their folder is emptied.
            start = time.perf_counter()
            resumed = loader(cache)
            resumed.load_state_dict(state)
            next(iter(resumed))
            show("LitData, first batch after a resume", f"{time.perf_counter() - start:.2f} s")

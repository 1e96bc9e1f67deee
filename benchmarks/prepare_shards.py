"""`prepare` on gzip JSON lines, beside the tokeniser alone and Hugging Face's `datasets`.

It is meant for `tokenizers` 1.0, with a tokenizer.json in $AGNOLOAD_BENCH_TOKENIZER. Each case runs
in new processes that are pinned to their cores. `prepare` is timed from the call to the opened
store, so loading the tokeniser counts. The tokeniser alone is loaded beforehand, gets the text in
memory and its best batch size, and its ids are not read.
"""

import json
import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
from xopen import xopen

from agnoload.preparing import prepare
from benchmarks.prepare_rate import encode_all, ids, seconds, sentence_pairs, train_hugging_face
from benchmarks.setting import show

FILES, FILE_BYTES = 16, 25e6


def write_files(sentences, folder, size, is_long):
    """Files that each hold the same sentences, or documents of a few kilobytes. Gives these."""
    rng, texts, held = np.random.default_rng(0), [], 0
    while held < size:
        picks = rng.integers(len(sentences), size=int(rng.lognormal(2.7, 1)) * is_long + 1)
        texts.append("\n".join(sentences[pick] for pick in picks))
        held += len(texts[-1].encode())
    with xopen(folder / "0.jsonl.gz", "wt", threads=0) as file:
        for number, text in enumerate(texts):
            record = {"id": number, "text": text}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
    for number in range(1, FILES):
        shutil.copy(folder / "0.jsonl.gz", folder / f"{number}.jsonl.gz")
    return texts


def bare(folder, tokenizer, index):
    os.environ["AGNOLOAD_BENCH_TOKENIZER"] = str(tokenizer)
    encode = train_hugging_face([], folder)[1]
    texts = json.loads((folder / "texts.json").read_text())
    encode(texts[::8])
    best = min((1000, 10_000), key=lambda size: seconds(partial(encode_all, encode, texts, size)))
    return partial(encode_all, encode, texts * (FILES // 4), best)


def prepared(folder, tokenizer, index, count=1, name="in"):
    job = {"tokenizer": tokenizer, "bos": False, "eos": True, "progress": False}
    return partial(prepare, folder / name, folder / "store", shard=(index, count), **job)


def unpacking(folder, tokenizer, index):
    def work():
        for number in range(FILES // 4):
            with xopen(folder / f"in/{number}.jsonl.gz", "rb", threads=0) as file:
                while file.read(1 << 19):
                    pass

    return work


def hugging_face(folder, tokenizer, index):
    import datasets

    datasets.disable_progress_bars()
    os.environ["AGNOLOAD_BENCH_TOKENIZER"] = str(tokenizer)
    encode, files = train_hugging_face([], folder)[1], [str(folder / "in/0.jsonl.gz")]

    def work():
        data = datasets.Dataset.from_json(files, cache_dir=str(folder / "store"))
        data.map(
            lambda batch: {"ids": ids(encode, batch["text"])},
            batched=True,
            remove_columns=data.column_names,
            new_fingerprint="ids",
        )

    return work


def cpu_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def in_process(make, index, cores, barrier, results):
    os.sched_setaffinity(0, cores)
    work = make(index)
    barrier.wait()
    began = time.perf_counter(), cpu_seconds()
    work()
    results.put((time.perf_counter() - began[0], cpu_seconds() - began[1]))


def timed(make, cores):
    """The seconds of the slowest process, and the CPU seconds of all. Each has its `cores`."""
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(cores)), context.SimpleQueue()
    processes = [
        context.Process(target=in_process, args=(make, index, own, *shared))
        for index, own in enumerate(cores)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert not process.exitcode
    wall, cpu = zip(*(shared[1].get() for _ in processes), strict=True)
    return max(wall), sum(cpu)


def compare(setting, folder, sentences, tokenizer, *, is_long):
    cores = sorted(os.sched_getaffinity(0))
    one, every, pair = [cores[:1]], [cores], [cores[:1], cores[-1:]]
    (folder / "in").mkdir(parents=True)
    size = FILE_BYTES if is_long else FILE_BYTES / 2
    texts = write_files(sentences, folder / "in", setting.scaled(size), is_long)
    (folder / "texts.json").write_text(json.dumps(texts))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    kind = "Documents" if is_long else "Sentences"
    show(kind, f"{FILES} files, each with {megabytes:.0f} MB of text in {len(texts):,} lines")

    def measure(label, make, cores, files=FILES, against=None, **options):
        times = []
        for _ in range(max(setting.runs // 3, 1)):  # Each takes many seconds.
            times.append(timed(partial(make, folder, tokenizer, **options), cores))
            shutil.rmtree(folder / "store", ignore_errors=True)
        rates = [megabytes * files / statistics.median(t) for t in zip(*times, strict=True)]
        text = f"{rates[0]:.1f} MB/s, {rates[1]:.1f} MB a CPU second"
        if against:
            wall, cpu = np.divide(rates, against[1])
            text += f"; {wall:.2f} times {against[0]} ({cpu:.2f} by CPU time)"
        show(f"  {label}", text)
        return label, rates

    own = measure("the tokeniser on one core", bare, one, FILES // 4)
    alone = measure("prepare on one core", prepared, one, against=own)
    measure("datasets.map on one core", hugging_face, one, 1, against=own)
    if is_long:
        measure("only unpacking the files", unpacking, one, FILES // 4, against=own)
        # Two cores of a virtual machine may be one real one. This shows the most that they give.
        measure("the tokeniser in two processes", bare, pair, FILES // 2, against=own)
        measure("prepare in two processes, a core each", prepared, pair, against=alone, count=2)
        measure(f"prepare on {len(cores)} cores", prepared, every, against=alone)
        (folder / "one.jsonl.gz").write_bytes((folder / "in/0.jsonl.gz").read_bytes() * FILES)
        measure("the same from one file", prepared, every, against=alone, name="one.jsonl.gz")


def run(setting):
    show("tokenizers", tokenizers.__version__)
    sentences = [text for side in sentence_pairs(setting.data) for text in side if text]
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = train_hugging_face(sentences, Path(folder))[0]
        for is_long in (True, False):
            compare(setting, Path(folder, str(is_long)), sentences, tokenizer, is_long=is_long)

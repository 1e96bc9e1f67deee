"""How fast `prepare` is, beside the bare batch call of its tokeniser and Hugging Face's `datasets`.

The tokeniser alone is loaded and warm, gets the text in memory and its best batch size, and its
results are thrown away unread. `prepare` is timed from the call to the opened store, with EOS
added, so loading the tokeniser and starting workers count. Each case runs in new processes that are
pinned to their cores. On a busy machine, read the figures by CPU time.
"""

import io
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
import sentencepiece
import tokenizers
from xopen import xopen

from agnoload.preparing import Corpus, prepare
from benchmarks.setting import show, timed

# There is as much text as the tokeniser encodes in so many seconds on one core, in so many files.
SECONDS, FILES = 8, 32
VOCABULARY = 8000
BATCH_SIZES = (1_000, 10_000, 50_000)


def sentences_in(data):
    """20,000 sentences: from `data`, or made of Zipf-distributed words."""
    if data is not None:
        sides = (data / "text/opennmt_ende" / name for name in ("train.en", "train.de"))
        return [text for path in sides for text in path.read_bytes().decode().split("\n") if text]
    rng = np.random.default_rng(0)
    letters = list("eeeeetttaaaooiinnsshrrdlcumwfgypbvkäü")
    words = np.array(["".join(rng.choice(letters, size)) for size in rng.integers(2, 10, 30_000)])
    return [" ".join(words[rng.zipf(1.2, n) % len(words)]) for n in rng.integers(3, 45, 20_000)]


def train_hugging_face(texts, folder):
    """A byte-level BPE as GPT-2 has, or the tokenizer.json that $AGNOLOAD_BENCH_TOKENIZER names."""
    if named := os.environ.get("AGNOLOAD_BENCH_TOKENIZER"):
        return Path(named)
    if not hasattr(tokenizers, "trainers"):
        raise SystemExit("tokenizers 1.0 cannot train: set AGNOLOAD_BENCH_TOKENIZER to a file.")
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, VOCABULARY, 1, False, special_tokens=["</s>"])
    trained.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def train_sentencepiece(texts, folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=VOCABULARY, minloglevel=2
    )
    (folder / "spm.model").write_bytes(model.getvalue())
    return folder / "spm.model"


def batch_call(path):
    if path.suffix == ".model":
        processor = sentencepiece.SentencePieceProcessor(str(path))
        return partial(processor.encode, num_threads=len(os.sched_getaffinity(0)))
    tokeniser = tokenizers.Tokenizer.from_file(str(path))
    tokeniser = tokeniser.compile() if hasattr(tokeniser, "compile") else tokeniser
    encode = getattr(tokeniser, "encode_batch_fast", tokeniser.encode_batch)
    return partial(encode, add_special_tokens=False)


def ids(encode, texts):
    results = encode(texts)
    return results if isinstance(results[0], list) else [result.ids for result in results]


def encode_all(encode, texts, batch_size):
    for start in range(0, len(texts), batch_size):
        encode(texts[start : start + batch_size])


def drawn_texts(sentences, size, is_long):
    """Sentences, or documents of a few kilobytes, of `size` bytes in all and an even number."""
    rng, texts, held = np.random.default_rng(0), [], 0
    while held < size or len(texts) % 2:
        picks = rng.integers(len(sentences), size=int(rng.lognormal(2.7, 1)) * is_long + 1)
        texts.append("\n".join(sentences[pick] for pick in picks))
        held += len(texts[-1].encode())
    return texts


def write_corpora(texts, folder, is_long):
    """The texts FILES times over, in each form that is timed."""

    def repeated(name, lines):
        (folder / name).write_bytes("".join(f"{line}\n" for line in lines).encode() * FILES)
        return folder / name

    (folder / "texts.json").write_text(json.dumps(texts))
    with xopen(folder / "first", "wt", threads=0, format="gz") as file:
        for number, text in enumerate(texts):
            file.write(json.dumps({"id": number, "text": text}, ensure_ascii=False) + "\n")
    files = [shutil.copy(folder / "first", folder / f"{n}.jsonl.gz") for n in range(FILES)]
    if is_long:
        (folder / "all.jsonl.gz").write_bytes((folder / "first").read_bytes() * FILES)
        return {"gzip JSON lines": files, "one file of them": folder / "all.jsonl.gz"}
    sides = [repeated("train.en", texts[::2]), repeated("train.de", texts[1::2])]
    cells = [text.replace("\t", " ") for text in texts]
    table = repeated("train.tsv", map("\t".join, zip(cells[::2], cells[1::2], strict=True)))
    return {
        "gzip JSON lines": files,
        "parallel text": Corpus(sides, parallel=True),
        "TSV": Corpus(table, header=False, quoting=False),
    }


# Each of these runs in the process that is timed, and gives the work to time.


def bare(folder, tokenizer, index, with_ids=False):
    encode, texts = batch_call(tokenizer), json.loads((folder / "texts.json").read_text())
    encode(texts)  # Starts the threads and fills the caches.
    best = min(BATCH_SIZES, key=lambda size: timed(partial(encode_all, encode, texts, size))[0])
    encode = partial(ids, encode) if with_ids else encode
    return partial(encode_all, encode, texts * (FILES // 4), best)


def prepared(folder, tokenizer, index, corpus, count=1):
    job = {"tokenizer": tokenizer, "bos": False, "eos": True, "progress": False}
    return partial(prepare, corpus, folder / "store", shard=(index, count), **job)


def hugging_face(folder, tokenizer, index):
    import datasets

    datasets.disable_progress_bars()
    encode, files = batch_call(tokenizer), [str(folder / f"{n}.jsonl.gz") for n in range(2)]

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


def run_pinned(make, cores):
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


def compare(setting, folder, tokenizer, texts, is_long):
    cores = sorted(os.sched_getaffinity(0))
    one, every, pair = [cores[:1]], [cores], [cores[:1], cores[-1:]]
    corpora = write_corpora(texts, folder, is_long)
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    kind = "Documents" if is_long else "Sentences"
    show(kind, f"{FILES} files, each with {megabytes:.1f} MB of text in {len(texts):,} lines")

    def measure(label, make, cores, files=FILES, against=None, **options):
        times = []
        for _ in range(max(setting.runs // 3, 1)):  # Each takes many seconds.
            times.append(run_pinned(partial(make, folder, tokenizer, **options), cores))
            shutil.rmtree(folder / "store", ignore_errors=True)
        rates = [megabytes * files / statistics.median(t) for t in zip(*times, strict=True)]
        text = f"{rates[0]:.1f} MB/s, {rates[1]:.1f} MB a CPU second"
        if against:
            wall, cpu = np.divide(rates, against[1])
            text += f"; {wall:.2f} times {against[0]} ({cpu:.2f} by CPU time)"
        show(f"  {label}", text)
        return label, rates

    shards, some = corpora["gzip JSON lines"], FILES // 4
    own = measure("the tokeniser on one core", bare, one, some)
    measure("the same with its ids read as lists", bare, one, some, own, with_ids=True)
    alone = measure("prepare on one core", prepared, one, against=own, corpus=shards)
    measure("datasets.map on one core", hugging_face, one, 2, own)
    if is_long:
        # Two cores of a virtual machine may be one real one. This shows the most that they give.
        measure("the tokeniser in two processes", bare, pair, 2 * some, own)
        measure("prepare in two processes", prepared, pair, against=alone, corpus=shards, count=2)
    own = measure(f"the tokeniser on {len(cores)} cores", bare, every, some)
    for name, corpus in corpora.items():
        measure(f"prepare on those, from {name}", prepared, every, against=own, corpus=corpus)


def run(setting):
    sentences = sentences_in(setting.data)
    for library, train in ((tokenizers, train_hugging_face), (sentencepiece, train_sentencepiece)):
        show(library.__name__, library.__version__)
        for is_long in (True, False):
            with tempfile.TemporaryDirectory() as name:
                tokenizer = train(sentences, folder := Path(name))
                encode, trial = batch_call(tokenizer), drawn_texts(sentences, 2e6, is_long)
                encode(trial)
                began = time.process_time()
                encode(trial)
                size = 2e6 / (time.process_time() - began) * SECONDS / FILES
                texts = drawn_texts(sentences, setting.scaled(size), is_long)
                compare(setting, folder, tokenizer, texts, is_long)

"""How fast `prepare` is, beside the bare batch call of the tokeniser that it uses.

The tokeniser gets the text in memory, its best batch size and all cores, and its results are
thrown away unread. `prepare` is timed from the files to the published store, with EOS added.
`tokenizers` returns objects that must still be asked for their ids, so `ratio_with_ids` compares
with a tokeniser that is also asked. `ratio_by_cpu_time` is the one to read on a busy machine.
"""

import io
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers

from agnoload.preparing import Corpus, prepare

TARGET = 0.7
SECONDS_A_RUN = 3.0
MAX_TEXT_BYTES = 200e6
VOCABULARY = 8000
BATCH_SIZES = (1_000, 10_000, 50_000)

Encode = Callable[[list[str]], list]


def sentence_pairs(data: Path | None) -> list[list[str]]:
    """Two sides of 10,000 sentences: from `data`, or made of Zipf-distributed words."""
    if data is not None:
        sides = (data / "text/opennmt_ende" / name for name in ("train.en", "train.de"))
        return [path.read_bytes().decode().removesuffix("\n").split("\n") for path in sides]
    rng = np.random.default_rng(0)
    letters = list("eeeeetttaaaooiinnsshrrdlcumwfgypbvkäü")
    words = np.array(["".join(rng.choice(letters, size)) for size in rng.integers(2, 10, 30_000)])
    return [
        [" ".join(words[rng.zipf(1.2, size) % len(words)]) for size in rng.integers(3, 45, 10_000)]
        for _ in range(2)
    ]


def train_hugging_face(texts: list[str], folder: Path) -> tuple[Path, Encode]:
    """A byte-level BPE as GPT-2 has, or the tokenizer.json that $AGNOLOAD_BENCH_TOKENIZER names."""
    path = folder / "tokenizer.json"
    if named := os.environ.get("AGNOLOAD_BENCH_TOKENIZER"):
        path = Path(named)
    elif not hasattr(tokenizers, "trainers"):
        raise SystemExit("tokenizers 1.0 cannot train: set AGNOLOAD_BENCH_TOKENIZER to a file.")
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(texts, VOCABULARY, 1, False, special_tokens=["</s>"])
        trained.save(str(path))
    tokeniser = tokenizers.Tokenizer.from_file(str(path))
    tokeniser = tokeniser.compile() if hasattr(tokeniser, "compile") else tokeniser
    encode = getattr(tokeniser, "encode_batch_fast", tokeniser.encode_batch)
    return path, partial(encode, add_special_tokens=False)


def train_sentencepiece(texts: list[str], folder: Path) -> tuple[Path, Encode]:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=VOCABULARY, minloglevel=2
    )
    (folder / "spm.model").write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return folder / "spm.model", partial(processor.encode, num_threads=os.cpu_count())


def write_corpora(sides: list[list[str]], repeats: int, folder: Path) -> dict[str, Corpus]:
    """The same pairs as two parallel files, as JSON lines and as TSV."""
    pairs = list(zip(*sides, strict=True))
    files = {
        "train.en": sides[0],
        "train.de": sides[1],
        "train.jsonl": [json.dumps({"en": en, "de": de}, ensure_ascii=False) for en, de in pairs],
        "train.tsv": ["\t".join(text.replace("\t", " ") for text in pair) for pair in pairs],
    }
    for name, lines in files.items():
        (folder / name).write_bytes("".join(f"{line}\n" for line in lines).encode() * repeats)
    return {
        "parallel text": Corpus([folder / "train.en", folder / "train.de"], parallel=True),
        "JSON lines": Corpus(folder / "train.jsonl", text=["en", "de"]),
        "TSV": Corpus(folder / "train.tsv", header=False, quoting=False),
    }


def ids(encode: Encode, texts: list[str]) -> list[list[int]]:
    results = encode(texts)
    return results if isinstance(results[0], list) else [result.ids for result in results]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def encode_all(encode: Encode, texts: list[str], batch_size: int) -> None:
    for start in range(0, len(texts), batch_size):
        encode(texts[start : start + batch_size])


def compare(path: Path, encode: Encode, sides: list[list[str]], folder: Path, runs: int) -> dict:
    once = [text for side in sides for text in side]
    size = sum(len(text.encode()) for text in once)
    encode(once)  # Starts the threads and fills the caches.
    trials = {n: seconds(partial(encode_all, encode, once * 3, n)) / 3 for n in BATCH_SIZES}
    batch_size = min(trials, key=trials.__getitem__)
    repeats = math.ceil(min(SECONDS_A_RUN / trials[batch_size], MAX_TEXT_BYTES / size))
    corpora = write_corpora(sides, repeats, folder)
    job = partial(prepare, tokenizer=path, eos=True, overwrite=True, progress=False)
    texts = once * repeats
    works = {
        "bare": partial(encode_all, encode, texts, batch_size),
        "with ids": partial(encode_all, partial(ids, encode), texts, batch_size),
        **{name: partial(job, corpus, folder / "store") for name, corpus in corpora.items()},
    }
    times: dict[str, list[float]] = {name: [] for name in works}
    cpu_times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(runs):  # In turn, so that a change in the machine's load meets all alike.
        for name, work in works.items():
            began = time.process_time()
            times[name].append(seconds(work))
            cpu_times[name].append(time.process_time() - began)
    cpu = {name: statistics.median(taken) for name, taken in cpu_times.items()}
    megabytes = size * repeats / 1e6
    rates = {name: megabytes / statistics.median(taken) for name, taken in times.items()}
    own, with_ids = rates.pop("bare"), rates.pop("with ids")
    return {
        "megabytes": megabytes,
        "best_batch_size": batch_size,
        "tokeniser_mb_per_s": own,
        "tokeniser_with_ids_mb_per_s": with_ids,
        "prepare_mb_per_s": rates,
        "ratio": {name: rate / own for name, rate in rates.items()},
        "ratio_by_cpu_time": {name: cpu["bare"] / cpu[name] for name in corpora},
        "ratio_with_ids": {name: rate / with_ids for name, rate in rates.items()},
    }


def measure(data: Path | None, *, runs: int = 3) -> dict:
    """Medians in megabytes of text a second, and their ratios, for each tokeniser and format."""
    sides = sentence_pairs(data)
    trainers = {
        f"tokenizers {tokenizers.__version__}": train_hugging_face,
        f"sentencepiece {sentencepiece.__version__}": train_sentencepiece,
    }
    results = {}
    for name, train in trainers.items():
        with tempfile.TemporaryDirectory() as folder:
            path, encode = train(sides[0] + sides[1], Path(folder))
            results[name] = compare(path, encode, sides, Path(folder), runs)
    return {
        "text": "generated" if data is None else "opennmt_ende",
        "cores": os.cpu_count(),
        "tokenisers": results,
        "lowest_ratio": min(min(result["ratio"].values()) for result in results.values()),
        "target": TARGET,
    }


def run(setting):
    print(json.dumps(measure(setting.data, runs=setting.runs), indent=2))

"""The files, sources, plans and batches that the second release, commit 4c63ed1, has pinned.

Both the tests and `write_goldens.py` import this file, so it must run under that release too.
Add cases freely, and never change one: its golden was written from it. The data files are goldens
too, since an identity depends on bytes that another version of their writer would change.
"""

import hashlib
import itertools
from pathlib import Path

import numpy as np

import agnoload as ag

RELEASE = "4c63ed1"
FILES = Path(__file__).parent / "golden" / RELEASE / "files"


def ids(count, salt):
    """Sequences of 2 to 24 ids, each from 14 to 27."""
    return [(np.arange((k * 7 + salt) % 23 + 2) * salt + k) % 14 + 14 for k in range(count)]


DOCUMENTS = [{"tokens": tokens} for tokens in ids(30, 3)]
PAIRS = [{"inputs": a, "targets": b} for a, b in zip(ids(30, 5), ids(30, 11), strict=True)]
ANSWERS = [{"tokens": t, "loss_mask": np.arange(len(t)) >= len(t) // 2} for t in ids(30, 9)]
SPEECH = [
    {"frames": np.outer(a, [0.5, -1]).astype(np.float32), "text": b, "speaker": k % 3}
    for k, (a, b) in enumerate(zip(ids(12, 1), ids(12, 13), strict=True))
]

HELD = {
    "documents": DOCUMENTS,
    "documents-sharded": DOCUMENTS,
    "pairs": PAIRS,
    "pairs-sharded": PAIRS,
    "answers": ANSWERS,
    "answers-sharded": ANSWERS,
    "speech": SPEECH,
}
"""The examples of each store."""


def opened(name, **options):
    return ag.open_source(FILES / name, **options)


def doubled(example):
    return {name: np.tile(value, 2).astype(np.int32) for name, value in example.items()}


def arrow_table():
    import pyarrow as pa

    return pa.table({name: [pair[name] for pair in PAIRS] for name in PAIRS[0]})


def hugging_face_dataset():
    import datasets

    return datasets.Dataset(arrow_table())


_FORMATS = {
    "Megatron": ("megatron", {}),
    "fairseq": ("fairseq", {}),
    "TNTIDX": ("tntidx", {}),
    "flat": ("flat-0.bin", {"dtype": "uint16", "split_at": 14}),
    "flat, whole": ("flat-0.bin", {"dtype": "uint16"}),
    "flat, two files": ("flat-*.bin", {"dtype": "uint16", "split_at": 14}),
    "npy": ("flat.npy", {"split_at": 14}),
    "llm.c": ("llmc.bin", {"split_at": 14}),
    "Arrow": ("pairs-0.arrow", {}),
    "Arrow, two files": ("pairs-*.arrow", {}),
    "Arrow, compressed": ("compressed.arrow", {}),
    "Parquet": ("pairs-0.parquet", {}),
    "Parquet, two files": ("pairs-*.parquet", {}),
    "JSON lines": ("pairs-0.jsonl", {}),
    "JSON lines, two files": ("pairs-*.jsonl", {}),
    "JSON lines, gzip": ("compressed.jsonl.gz", {}),
    "TFRecord": ("pairs-0.tfrecord", {}),
    "TFRecord, two files": ("pairs-*.tfrecord", {}),
    "ArrayRecord": ("pairs-0.array_record", {}),
    "ArrayRecord, two files": ("pairs-*.array_record", {}),
    **{f"store of {name}": (name, {}) for name in HELD if name != "speech"},
}
_FIRST = dict.fromkeys(["Arrow", "Parquet", "JSON lines", "TFRecord", "ArrayRecord"], "inputs")


def _sources():
    found = {}
    for label, (name, options) in _FORMATS.items():
        is_paired = label.split(",")[0] in _FIRST or "pairs" in label
        feature = "inputs" if is_paired else "tokens"
        wrappers = {
            "": {},
            ", one feature": {"features": [feature]},
            ", renamed": {"features": {"text": feature}},
            ", transformed": {"transform": doubled},
            ", chosen and transformed": {"features": {"text": feature}, "transform": doubled},
            ", bos and eos": {"bos": 1, "eos": 2},
            ", chosen and eos": {"features": [feature], "eos": 2},
        }
        if is_paired:
            wrappers[", swapped"] = {"features": {"inputs": "targets", "targets": "inputs"}}
            wrappers[", eos by feature"] = {"eos": {"targets": 2}}
        if "answers" in label:
            wrappers[", with its mask"] = {"features": ["tokens", "loss_mask"]}
        for suffix, more in wrappers.items():
            found[label + suffix] = lambda n=name, o=options | more: opened(n, **o)
    stores = [FILES / "documents", FILES / "documents-sharded"]
    sides = {"inputs": FILES / "megatron", "targets": FILES / "documents"}
    return found | {
        "store of speech": lambda: opened("speech"),
        "store of speech, one feature": lambda: opened("speech", features=["frames"]),
        "two stores by path": lambda: ag.open_source(stores),
        "two stores by path, renamed": lambda: ag.open_source(stores, features={"text": "tokens"}),
        "two stores by path, eos": lambda: ag.open_source(stores, eos=2),
        "two sources": lambda: ag.open_source([opened("megatron"), opened("documents")]),
        "two sources, eos each": lambda: ag.open_source([opened(s.name, eos=2) for s in stores]),
        "one source in a list": lambda: ag.open_source([opened("documents")]),
        "a source opened again": lambda: ag.open_source(opened("pairs")),
        "a source, renamed": lambda: ag.open_source(opened("pairs"), features={"text": "inputs"}),
        "a source, transformed": lambda: ag.open_source(opened("pairs"), transform=doubled),
        "two sides": lambda: ag.open_source(sides),
        "two sides, bos": lambda: ag.open_source(sides, bos=1),
        "two sides, transformed": lambda: ag.open_source(sides, transform=doubled),
        "Arrow table": lambda: ag.open_source(arrow_table()),
        "Arrow table, renamed": lambda: ag.open_source(arrow_table(), features={"text": "inputs"}),
        "Hugging Face": lambda: ag.open_source(hugging_face_dataset()),
        "Hugging Face, reversed": lambda: ag.open_source(
            hugging_face_dataset().select(range(29, -1, -1))
        ),
        "list": lambda: ag.open_source(PAIRS),
    }


SOURCES = _sources()
"""Every format under every wrapper. Those of "answers" have a loss mask, and the others none."""


def digest_of_batches(batches):
    """A hash of the keys, dtypes, shapes and bytes of all batches."""
    hashed = hashlib.sha256()
    for batch in batches:
        for key, array in sorted(batch.items()):
            hashed.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()[:12]


def bucketed(source):
    """Batches of any of `SOURCES`."""
    return ag.Batches(source, ag.bucket(source.lengths, max_tokens=512, max_shapes=2, seed=1))


def mixed():
    return {
        "web": opened("documents-sharded"),
        "code": opened("megatron", eos=2),
        "books": opened("pairs-*.parquet", features={"tokens": "inputs"}),
        "chat": opened("pairs-0.tfrecord", features={"tokens": "targets"}),
    }


def noised(example, rng):
    return {name: value + rng.integers(0, 3, len(value)) for name, value in example.items()}


_ROWS = {"max_tokens": 64, "row_length": 16}
PLANNERS = {
    "bucket": (ag.bucket, {"max_tokens": 128, "max_shapes": 3}),
    "bucket, keep_last": (
        ag.bucket,
        {"max_tokens": 64, "max_length": 9, "too_long": "truncate", "keep_last": True},
    ),
    "bucket, truncate_start": (
        ag.bucket,
        {"max_tokens": 64, "max_length": 9, "too_long": "truncate_start"},
    ),
    "bucket, split": (ag.bucket, {"max_tokens": 64, "max_length": 9, "too_long": "split"}),
    "pack": (ag.pack, {"max_tokens": 256, "row_length": 64}),
    "pack, keep_last": (ag.pack, {**_ROWS, "too_long": "truncate", "keep_last": True}),
    "pack, split": (ag.pack, {**_ROWS, "too_long": "split"}),
    "chunk": (ag.chunk, _ROWS),
    "chunk, overlap": (ag.chunk, {**_ROWS, "overlap": 1}),
    "fixed": (ag.fixed, {"batch_size": 8}),
}


def planned(planner, data, **more):
    """The plan of one of `PLANNERS` for a source, or for a dict of sources to mix."""
    function, options = PLANNERS[planner]
    size = len if function is ag.fixed else lambda source: source.lengths
    if isinstance(data, dict):
        sizes = ag.mix({name: size(each) for name, each in data.items()}, weights=[4, 3, 2, 1])
    else:
        sizes = size(data)
    if "frames" in getattr(data, "fields", ()) and "too_long" in options:
        options = options | {"too_long": dict.fromkeys(sizes, options["too_long"])}
    return function(sizes, **options, **{"row_multiple": 4, "seed": 2, "num_epochs": 2, **more})


_ONE_FEATURE = {
    "store": SOURCES["store of documents"],
    "shards": SOURCES["store of documents-sharded"],
    "shards, bos and eos": SOURCES["store of documents-sharded, bos and eos"],
    "Megatron": SOURCES["Megatron"],
    "two sources": SOURCES["two sources"],
    "TFRecord": SOURCES["TFRecord, two files, renamed"],
    "mixture": mixed,
}
_TWO_FEATURES = {
    "pairs": SOURCES["store of pairs-sharded"],
    "Arrow pairs, eos": SOURCES["Arrow, two files, eos by feature"],
    "JSON pairs": SOURCES["JSON lines, two files"],
    "two sides": SOURCES["two sides"],
    "speech": SOURCES["store of speech"],
    "list": SOURCES["list"],
}
_OPTIONS = {
    "": {},
    ", shard": {"shard": (1, 2)},
    ", joined shards": {"shard": ([0, 3], 4), "pad_value": 7},
    ", extra_keys": {"extra_keys": ["source_ids", "lengths", "epoch"]},
    ", augment": {"augment": noised},
}


def _batches():
    def build(source, planner, options):
        data = source()
        return ag.Batches(data, planned(planner, data), **options)

    found = {}
    sources = _ONE_FEATURE | _TWO_FEATURES
    for (label, source), planner, suffix in itertools.product(sources.items(), PLANNERS, _OPTIONS):
        cuts = "split" in planner or "chunk" in planner
        if (cuts and label in _TWO_FEATURES) or (suffix, label) == (", augment", "speech"):
            continue
        if not suffix or label in ("shards", "mixture", "pairs"):
            found[f"{label}: {planner}{suffix}"] = lambda a=(source, planner, _OPTIONS[suffix]): (
                build(*a)
            )

    def speech(planned_features, slack=0, **options):
        source = opened("speech")
        lengths = {name: source.lengths[name] + slack for name in planned_features}
        return ag.Batches(source, ag.bucket(lengths, max_tokens=96, row_multiple=2), **options)

    def joined():
        source = opened("pairs")
        lengths = source.lengths["inputs"] + source.lengths["targets"]
        plan = ag.pack(lengths, max_tokens=128, row_length=64)
        return ag.Batches(source, plan, join=["inputs", "targets"])

    both = ["frames", "text"]
    return found | {
        "pad_to": lambda: speech(["frames"], pad_to={"text": 30}),
        "pad_to a function": lambda: speech(
            ["frames"], pad_to={"text": lambda lengths: lengths["frames"] + 24}, shard=(1, 2)
        ),
        "bounds": lambda: speech(both, 3, exact_lengths=False),
        "bounds, shard": lambda: speech(both, 3, exact_lengths=False, shard=(0, 2)),
        "lengths_only": lambda: speech(both, lengths_only=["frames"]),
        "dtypes": lambda: speech(both, dtypes={"text": "int64", "frames": "float16"}),
        "features": lambda: speech(["text"], features=["text", "speaker"], pad_value={"text": -1}),
        "join": joined,
    }


BATCHES = _batches()


def _changed(plan, planner):
    budget = {"batch_size": 12} if planner == "fixed" else {"max_tokens": 384}
    rows = {"row_length": 32} if planner.startswith(("pack", "chunk")) else {}
    return plan.skip(at_step=2, steps=2).rebudget(at_step=4, **budget, **rows)


def _remixed(plan, planner):
    return _changed(plan.remix(at_step=1, weights=[1, 0, 2, 2]), planner)


_CHANGES = {
    "": (SOURCES["store of documents"], lambda plan, planner: plan),
    "-changed": (SOURCES["store of documents"], _changed),
    "-remixed": (mixed, _remixed),
}
PLANS = {
    planner.split(",")[0] + suffix: (planner, *case)
    for planner in ["bucket", "pack, split", "chunk, overlap", "fixed"]
    for suffix, case in _CHANGES.items()
}
"""By file name: the planner, the data, and the changes that the saved run made."""


def batches_and_changed(name):
    """The batches that a program of `PLANS` builds at its start, and those after its changes."""
    planner, source, change = PLANS[name]
    data = source()
    batches = ag.Batches(data, planned(planner, data))
    return batches, batches.with_plan(change(batches.plan, planner))


SAMPLERS = {
    "plain": lambda: opened("pairs").lengths,
    "mixture": lambda: ag.mix({name: each.lengths for name, each in mixed().items()}),
}


def sampler(name):
    from agnoload.adapters.torch import TokenBatchSampler

    return TokenBatchSampler(SAMPLERS[name](), max_tokens=48, rank=1, world_size=2, seed=3)


def rest_of_two_epochs(sampler):
    rest = [list(map(int, batch)) for batch in sampler]
    sampler.set_epoch(2)
    return rest + [list(map(int, batch)) for batch in sampler]

"""Small runs of every kind, and sources that watch or spoil their own reading."""

import gc
import multiprocessing
import threading
import time

import numpy as np

import agnoload as ag
from agnoload import views

KINDS = ["bucket", "pack", "fixed", "schedule", "mixture", "rebudgeted"]
CHANGES = {
    "rebudgeted": lambda plan: plan.rebudget(at_step=3, max_tokens=64),
    "remixed": lambda plan: plan.remix(at_step=3, weights={"web": 5, "books": 1}),
    "skipped": lambda plan: plan.skip(at_step=3, steps=1),
    "lengthened": lambda plan: plan.rebudget(at_step=3, row_length=20),
}
# Tests that start processes take only `KINDS`.
ALL_KINDS = [*KINDS, "chunk", "remixed", "skipped", "lengthened", "augmented", "joined"]


def pairs(count=60, seed=0):
    sizes = np.random.default_rng(seed).integers(1, 17, (count, 2)).tolist()
    return [
        {
            "inputs": np.arange(inputs) + 100 * number + 1,
            "targets": np.arange(targets) + 100 * number + 51,
            "weights": np.full(targets, number / 4, np.float32),
            "label": number,
        }
        for number, (inputs, targets) in enumerate(sizes)
    ]


def shortened(example, rng):
    kept = rng.integers(1, len(example["targets"]) + 1)
    return {**example, "targets": example["targets"][:kept], "weights": example["weights"][:kept]}


def lengths_of(examples):
    return {name: [len(example[name]) for example in examples] for name in ("inputs", "targets")}


class Watched:
    """Notes what is read, and raises `error` for the examples in `spoiled`."""

    def __init__(self, examples):
        self.examples, self.read, self.spoiled, self.error = examples, set(), set(), None
        self.lengths = {name: np.array(each) for name, each in lengths_of(examples).items()}

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.read.add(index)
        if index in self.spoiled:
            raise self.error("the disk is on fire")
        return self.examples[index]


def batches_of(kind, *, reverse=False, shard=(0, 1), changed=True, **mixing):
    """Batches whose rows divide by 4 and whose lengths are even.

    The kinds in `CHANGES` change at step 3. With `changed=False` they are as the run began.
    `mixing` has more options for the planner of a mixture.
    """
    source = Watched(pairs()[:: -1 if reverse else 1])
    options = {"max_tokens": 128, "max_shapes": 2, "row_multiple": 4, "length_multiple": 2}
    reading = {"aligned": {"weights": "targets"}, "dtypes": {"label": np.int32}}
    if kind in ("pack", "skipped"):
        plan = ag.pack(source.lengths, max_tokens=96, row_length=24, max_segments=5, row_multiple=4)
    elif kind in ("chunk", "lengthened"):
        targets = {"targets": source.lengths["targets"]}
        plan = ag.chunk(targets, max_tokens=80, row_length=10, overlap=1, row_multiple=4)
        reading["features"] = ["targets", "weights", "label"]
    elif kind == "joined":
        lengths = {"tokens": source.lengths["inputs"] + source.lengths["targets"]}
        plan = ag.pack(lengths, max_tokens=128, row_length=32, row_multiple=4)
        reading = {"join": ["inputs", "targets"], "features": ["tokens", "loss_mask"]}
    elif kind == "augmented":
        plan = ag.bucket({"targets": source.lengths["targets"]}, **{**options, "max_tokens": 64})
        reading |= {"augment": shortened, "exact_lengths": False, "pad_to": {"inputs": 16}}
        reading |= {"extra_keys": ["source_ids", "epoch", "lengths"], "loss_mask": "weights"}
    elif kind == "fixed":
        plan = ag.fixed(len(source), batch_size=8, row_multiple=4)
    elif kind == "schedule":
        plan = ag.bucket(source.lengths, **{**options, "max_tokens": ag.Schedule({0: 64, 3: 192})})
    elif kind in ("mixture", "remixed"):
        source = {"web": source, "books": Watched(pairs(20, seed=1))}
        mixture = ag.mix({name: part.lengths for name, part in source.items()}, weights=[1, 2])
        plan = ag.bucket(mixture, **options, **mixing)
    else:
        plan = ag.bucket(source.lengths, **options)
    if changed and kind in CHANGES:
        plan = CHANGES[kind](plan)
    return ag.Batches(source, plan, shard=shard, **reading)


def numbered(*, reverse=False, seed=0, **options):
    """Batches of examples of one length, so that only their content tells their order."""
    source = [{"tokens": np.full(4, k), "loss_mask": np.arange(4) // 2} for k in range(40)]
    plan = ag.bucket(ag.mix({"a": [4] * 40}), max_tokens=16, row_multiple=4, seed=seed)
    return ag.Batches({"a": source[:: -1 if reverse else 1]}, plan, **options)


def with_counts(batches):
    """Whole steps, with the counts that they lack. A mask has those of the loss mask."""

    def counted(batch):
        added = views.add_counts(batch)
        names = {key: key.replace("weights_", "targets_loss_mask_") for key in missing}
        return {**batch, **{key: added[name] for key, name in names.items()}}

    missing = batches.schema.missing_counts
    return [counted(batch) if missing else batch for batch in batches]


def assert_same(found, expected):
    found = list(found)
    assert len(found) == len(expected)
    for batch, wanted in zip(found, expected, strict=True):
        assert batch.keys() == wanted.keys()
        for name, array in wanted.items():
            np.testing.assert_array_equal(np.asarray(batch[name]), array, name, strict=True)


def workers():
    return {*threading.enumerate(), *multiprocessing.active_children()}


def survivors(before, patience=30):
    """The threads and processes started since `before = workers()` that do not end."""
    gc.collect()
    for _ in range(patience * 20):
        # A dummy is Python's record of a thread from a library's own pool, and is never removed.
        left = {w for w in workers() - before if not isinstance(w, threading._DummyThread)}
        if not left:
            break
        time.sleep(0.05)
    return left

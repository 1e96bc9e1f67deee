"""The plans and samplers whose orders are pinned, built through the first release's public API.

Both the tests and `write_goldens.py` import this file, so it must run under that release too.
Add cases freely, and never change one: its golden was written from it.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

import agnoload as ag
from agnoload import ports

GOLDEN = Path(__file__).parent / "golden"


def golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def digest(values):
    """A hash of arrays and numbers that does not depend on their integer types."""
    hashed = hashlib.sha256()
    for value in values:
        array = np.asarray(value, "<i8")
        hashed.update(repr(array.shape).encode() + array.tobytes())
    return hashed.hexdigest()[:24]


def digest_of_steps(steps):
    """A hash of all that the first release's steps tell."""

    def values(step):
        yield from (step.number, step.epoch, step.num_examples, step.indices, step.rows)
        for name, shape in step.shape.items():
            yield from (shape, step.starts[name], step.lengths[name], step.source_lengths[name])
            yield from (step.num_tokens[name], step.num_next_tokens[name])

    return digest(value for step in steps for value in values(step))


def facts_of(plan, step):
    """What a golden holds of a plan whose state is saved at `step`."""
    shapes = [list(shape.values()) for shape in plan.shapes_from(step)]
    return {"steps": len(plan), "order": digest_of_steps(plan), "shapes": digest(shapes)}


def even(count, salt, least, most):
    """Lengths spread evenly from `least` to `most`. They come from SHAKE, which is stable."""
    words = np.frombuffer(hashlib.shake_128(salt.encode()).digest(4 * count), "<u4")
    return least + (words.astype(np.int64) * (most - least + 1) >> 32)


def skewed(count, salt, most):
    """Many short lengths, some of them 0, and a few near `most`."""
    return even(count, salt, 0, most) * even(count, salt + "'", 0, 1024) >> 10


def pairs(count, salt, most):
    """Two features that rise together, as a sentence and its translation do."""
    inputs = skewed(count, salt, most)
    return {"inputs": inputs, "targets": inputs * 3 // 4 + skewed(count, salt + "+", most // 4)}


def apart(count, salt, least, most, features=2):
    """Features that have nothing to do with each other."""
    return {f"f{k}": even(count, f"{salt}{k}", least, most) for k in range(features)}


ONE = skewed(1500, "one", 120)
PAIRS = pairs(1500, "pairs", 120)
THREE = {"web": ONE, "code": skewed(400, "code", 128), "chat": even(37, "chat", 1, 20)}
THREE_PAIRS = {"de": PAIRS, "fr": pairs(300, "fr", 60), "is": pairs(21, "is", 128)}
MANY = {"big": ONE, **{f"s{k}": skewed(5 + 3 * k, f"s{k}", 100) + 1 for k in range(40)}}
RUN = {"row_multiple": 4, "seed": 7, "num_epochs": 2}
BUCKETS = {"bucket_boundaries": [9, 33, 70], "bucket_batch_sizes": [64, 32, 16, 8]}

# Each takes lengths or a mixture, and the options that all planners share.
PLANNERS = {
    "bucket": lambda data, **run: ag.bucket(data, max_tokens=2048, max_shapes=5, **run),
    "uncapped": lambda data, **run: ag.bucket(data, max_tokens=2048, max_shapes=None, **run),
    "pack": lambda data, **run: ag.pack(data, max_tokens=3072, row_length=128, **run),
    "fixed": lambda data, **run: ag.fixed(data, batch_size=48, **run),
    "boundaries": lambda data, **run: ports.bucket_by_sequence_length(data, **BUCKETS, **run),
    "tensor2tensor": lambda data, row_multiple, **run: ports.tensor2tensor(
        data, batch_size=512, max_length=110, shard_multiplier=row_multiple, **run
    ),
}
MIXTURES = {
    "weights": ag.mix(THREE, weights={"web": 5, "code": 3, "chat": 2}),
    "natural": ag.mix(THREE),
    "pairs": ag.mix(THREE_PAIRS, temperature=3.3),
    "by examples": ag.mix(THREE, weights=[0.5, 0.45, 0.05], by="examples"),
    "a zero weight": ag.mix(THREE, weights=[2, 0, 1]),
    "one source": ag.mix({"web": ONE}),
    "many sources": ag.mix(MANY, temperature=2),
    "a rare source": ag.mix(THREE, weights=[1, 1e-4, 3]),
}
RUNS = {
    "shuffled": RUN,
    "in order": {**RUN, "shuffle": False},
    "dropping": {**RUN, "remainder": "drop"},
    "by steps": {"row_multiple": 1, "seed": 2**64 - 1, "num_steps": 150},
}
SCHEDULES = {
    "steps": lambda unit: ag.Schedule({0: 8 * unit, 5: 20 * unit, 31: 12 * unit}),
    "examples": lambda unit: ag.Schedule.ramp(
        start=4 * unit, increment=4 * unit, final=24 * unit, over=2500
    ),
    "tokens": lambda unit: ag.Schedule({0: 8 * unit, 30_000: 24 * unit}, unit="tokens"),
}

PLANS = {}
"""By name, a function that builds the plan."""
CHANGES = {}
"""By name, the arguments of each `rebudget` that the run made before its state was saved."""


def add(name, planner, *arguments, changes=(), **options):
    assert name not in PLANS
    PLANS[name], CHANGES[name] = lambda: planner(*arguments, **options), changes


def rebudgets(planner):
    name, unit = ("batch_size", 2) if planner == "fixed" else ("max_tokens", 128)
    return [
        {"at_step": 3, name: 12 * unit},
        {"at_step": 11, "row_multiple": 6},
        {"at_step": 19, name: 30 * unit, "row_multiple": 3},
    ]


for kind, planner in PLANNERS.items():
    plain = {"one feature": 1501} if kind == "fixed" else {"one feature": ONE, "pairs": PAIRS}
    for what, data in {**plain, "mixture": MIXTURES["weights"]}.items():
        for how, run in RUNS.items():
            add(f"{kind}, {what}, {how}", planner, data, **run)
        for how in ("shuffled", "dropping"):
            name = f"{kind}, {what}, {how}, rebudgeted"
            add(name, planner, data, changes=rebudgets(kind), **RUNS[how])
    for what, mixture in MIXTURES.items():
        add(f"{kind}, mixture, {what}", planner, mixture, **{**RUN, "seed": 1})
    add(f"{kind}, mixture, many dropping", planner, MIXTURES["many sources"], **RUNS["dropping"])

for unit, schedule in SCHEDULES.items():
    for what, data in {"pairs": PAIRS, "mixture": MIXTURES["pairs"]}.items():
        for how in ("shuffled", "dropping"):
            name, run = f"{what}, {how}, scheduled by {unit}", RUNS[how]
            add(f"bucket, {name}", ag.bucket, data, max_tokens=schedule(128), max_shapes=3, **run)
            add(f"pack, {name}", ag.pack, data, max_tokens=schedule(128), row_length=128, **run)
            if unit != "tokens":
                sized = 1501 if what == "pairs" else ag.mix({"a": 900, "b": 31}, weights=[7, 3])
                add(f"fixed, {name}", ag.fixed, sized, batch_size=schedule(4), **run)
add(
    "bucket, a schedule under a new row multiple",
    ag.bucket,
    ONE,
    max_tokens=SCHEDULES["examples"](128),
    changes=[{"at_step": 7, "row_multiple": 2}, {"at_step": 7, "row_multiple": 3}],
    **RUN,
)

# Examples that are too long or too short.
for rule in ("drop", "truncate", "split"):
    for what, data in {"one feature": ONE, "mixture": MIXTURES["weights"]}.items():
        name, cut = f"{what}, too long: {rule}", {"too_long": rule, **RUN}
        add(f"bucket, {name}", ag.bucket, data, max_tokens=999, max_length=30, min_length=2, **cut)
        add(f"pack, {name}", ag.pack, data, max_tokens=1280, row_length=32, **cut)
        add(f"boundaries, {name}", PLANNERS["boundaries"], data, max_length=50, min_length=2, **cut)
add(
    "bucket, keep last",
    ag.bucket,
    PAIRS,
    max_tokens=256,
    too_long="truncate",
    keep_last=True,
    **RUN,
)
add(
    "bucket, split in order",
    ag.bucket,
    ONE,
    max_tokens=999,
    max_length=30,
    too_long="split",
    shuffle=False,
)


def bucket(name, lengths, max_tokens, **options):
    add(f"bucket, {name}", ag.bucket, lengths, max_tokens=max_tokens, **{**RUN, **options})


# The ways of fitting shapes.
ONE_ROW = {"row_multiple": 1, "seed": 0, "num_epochs": None, "num_steps": 10_500}
bucket("few lengths", even(300, "few", 1, 6), 64)
bucket("one shape", PAIRS, 4096, max_shapes=1)
bucket("equal features", {"labels": ONE, "tokens": ONE}, 2048)
bucket("three features", apart(900, "three", 0, 90, features=3), 4096, max_shapes=6)
bucket("long pairs", pairs(4000, "long", 3000), 2**17)
bucket("a hundred shapes", pairs(6000, "hundred", 200), 2048, max_shapes=100)
bucket("uncapped with many examples", pairs(30_000, "uncapped", 100), 2**14, max_shapes=None)
bucket("few examples on many hosts", pairs(90, "tiny", 100), 4096, row_multiple=32)
bucket(
    "budgets by feature", PAIRS, {"inputs": 4096, "targets": 1500}, length_multiple={"inputs": 8}
)
bucket("a row limit", ONE, 4096, max_rows=50, length_multiple=16)
bucket("a row function", PAIRS, 4096, max_rows=lambda shape: 900 // sum(shape.values()) + 8)
bucket("quadratic", PAIRS, 4096, quadratic_length=200, max_shapes=None)
bucket("more shapes than help", {f"f{k}": ONE[:300] + k for k in range(8)}, 4096)
bucket(
    "no cut at a whole batch",
    {"a": [100, 1, *[2] * 48], "b": [1, 100, *[2] * 48]},
    2**16,
    max_shapes=None,
    max_rows=lambda shape: 6000 // sum(shape.values()),
)
bucket("lengths too wide for one code", apart(60, "codes", 0, 2**22, features=3), 2**26)
bucket("a long epoch", skewed(15_000, "epoch", 60), 64, max_shapes=4, row_multiple=1, num_epochs=1)
bucket("many rare pairs", apart(270_000, "rare", 0, 4000), 2**26, max_shapes=2, num_epochs=1)
bucket("a million steps", even(10**6, "steps", 33, 64), 64, **ONE_ROW)
for what in ("weights", "many sources"):
    bucket(f"mixture, {what}, on many hosts", MIXTURES[what], 2**14, row_multiple=64)
bucket(
    "mixture, a small part of a pass",
    ag.mix({"a": ONE[:200] // 3, "b": skewed(9000, "b", 128)}, weights=[1, 0.01]),
    1024,
)
bucket("one example", [5], 64)
bucket("a far epoch", ONE[:200], 4096, num_epochs=100, max_shapes=3)


def pack(name, lengths, length, rows=256, **options):
    """`lengths` is a function, so that large arrays are made only for their own test."""
    budget = {"max_tokens": rows * length, "row_length": length}
    add(f"pack, {name}", lambda: ag.pack(lengths(), **{**budget, **RUN, **options}))


# The ways of packing one feature.
pack("tiny", lambda: skewed(200, "tiny", 64), 64, rows=8)
pack("loosened rows", lambda: skewed(150, "loose", 30), 128, rows=64, row_multiple=64)
pack("loosened twice", lambda: even(40, "twice", 1, 3), 128, rows=32, row_multiple=32)
pack("few segments", lambda: ONE, 256, max_segments=3)
pack("crowded rows", lambda: even(4000, "crowded", 1, 100), 256, max_segments=5)
pack("all empty", lambda: np.zeros(50, int), 8, rows=4, max_segments=4)
pack("mostly empty", lambda: ONE // 70, 8, rows=16, max_segments=9)
pack("thirds", lambda: even(6000, "thirds", 250, 520), 1024)
pack("wide rows", lambda: skewed(20_000, "wide", 300), 8192, rows=16)
pack("rare lengths", lambda: skewed(3000, "rare", 30_000), 32_768)
pack("enormous rows", lambda: skewed(400, "enormous", 2**26), 2**26, rows=8)
pack("odd bundles", lambda: ONE, 128, rows=36, row_multiple=12)
pack("a row limit", lambda: ONE, 128, max_rows=21)
pack("many distinct lengths", lambda: even(180_000, "distinct", 1, 2**19), 2**20, rows=2**14)

# The ways of packing several features.
pack("tiny pairs", lambda: pairs(250, "tiny", 64), 64, rows=8)
pack("loosened pairs", lambda: pairs(300, "loose", 30), 128, rows=64, row_multiple=64)
pack("pairs, two a row", lambda: apart(1200, "two", 10, 90), 100)
pack("pairs in a narrow band", lambda: apart(3000, "band", 28, 40), 100)
pack("thirds of three features", lambda: apart(600, "band", 20, 45, features=3), 100)
pack("crowded pairs", lambda: pairs(5000, "crowded", 100), 256, max_segments=7)
pack("wide pairs", lambda: pairs(20_000, "wide", 400), 4096, rows=32)
pack("seven features", lambda: apart(500, "seven", 0, 20, features=7), 64)
pack("pairs by feature", lambda: PAIRS, 200, row_length={"inputs": 200, "targets": 130})
pack("270,000 pairs", lambda: pairs(270_000, "lots", 60), 256, rows=2**13)
pack("270,000 rare pairs", lambda: pairs(270_000, "varied", 400), 1024, rows=2**13, num_epochs=1)
pack("a million pairs", lambda: pairs(1_000_003, "million", 100), 128, rows=2**16, num_epochs=1)

add("fixed, a schedule as text", ag.fixed, 999, batch_size=ag.Schedule("0:8 0.02K:16"))
add("fixed, a trillion", ag.fixed, 10**12, batch_size=64, num_steps=40)
add("fixed, fewer than a step", ag.fixed, 5, batch_size=64, **RUN)
add(
    "fixed, mixture, huge",
    ag.fixed,
    ag.mix({"a": 10**12, "b": 10**9, "c": 7}, weights=[6, 3, 1]),
    batch_size=64,
    num_steps=40,
)


def changed(name):
    """The plan of a case as its run ended."""
    plan = PLANS[name]()
    for change in CHANGES[name]:
        plan = plan.rebudget(**change)
    return plan


SMALL = {"a": ONE[:60] // 4, "b": THREE["chat"]}
SMALL_PAIRS = pairs(40, "small", 16)
SMALL_MIXTURE = ag.mix(SMALL, weights=[1, 2])
SMALL_RUN = {"row_multiple": 2, "seed": 3, "num_epochs": 3}
SMALL_BUCKETS = {"bucket_boundaries": [9], "bucket_batch_sizes": [8, 4], **SMALL_RUN}

SAVED = {
    "bucket": lambda: ag.bucket(SMALL_PAIRS, max_tokens=64, max_shapes=None, **SMALL_RUN),
    "bucket-rebudgeted": lambda: ag.bucket(
        SMALL["a"], max_tokens=SCHEDULES["steps"](8), quadratic_length=500, shuffle=False
    ).rebudget(at_step=4, max_tokens=99, row_multiple=3),
    "bucket-mixture": lambda: ag.bucket(
        SMALL_MIXTURE, max_tokens=128, max_shapes=2, remainder="drop", **SMALL_RUN
    ),
    "pack": lambda: ag.pack(SMALL_PAIRS, max_tokens=64, row_length=32, max_rows=2, **SMALL_RUN),
    "pack-split": lambda: ag.pack(
        SMALL["a"], max_tokens=48, row_length=12, too_long="split", num_steps=30
    ),
    "pack-mixture": lambda: ag.pack(
        SMALL_MIXTURE, max_tokens=128, row_length=32, **SMALL_RUN
    ).rebudget(at_step=5, max_tokens=192),
    "fixed": lambda: ag.fixed(101, batch_size=8, **SMALL_RUN),
    "fixed-mixture": lambda: ag.fixed(
        ag.mix({"a": 90, "b": 31, "c": 5}, weights=[7, 3, 0]), batch_size=8, **SMALL_RUN
    ),
    "boundaries": lambda: ports.bucket_by_sequence_length(SMALL_PAIRS, **SMALL_BUCKETS),
    "boundaries-mixture": lambda: ports.bucket_by_sequence_length(SMALL_MIXTURE, **SMALL_BUCKETS),
}
"""Plans that the release wrote to `golden/NAME.plan`."""

# On 8 ranks, some step of these would have only 7, so batches are planned for one rank and dealt.
LONG_AND_SHORT = np.append(even(42, "long", 90, 100), even(13, "short", 5, 12))
LONG_AND_MIDDLING = np.append(even(17, "long", 90, 100), even(22, "short", 18, 50))
SAMPLERS = {
    "at the end of an epoch": (np.full(16, 10), {"max_tokens": 40}, [2, 4]),
    "one rank": (ONE, {"max_tokens": 512}, [1]),
    "pairs": (PAIRS, {"max_tokens": {"inputs": 400, "targets": 300}, "max_rows": 9}, [3]),
    "in order": (ONE, {"max_tokens": 512, "shuffle": False, "max_shapes": 4}, [2]),
    "dealt": (LONG_AND_SHORT, {"max_tokens": 100, "seed": 5}, [8]),
    "dealt in many parts": (LONG_AND_MIDDLING, {"max_tokens": 100}, [16]),
    "dealt with close ties": (LONG_AND_MIDDLING, {"max_tokens": 100, "seed": 4}, [16]),
    "new world sizes": (PAIRS, {"max_tokens": 512, "seed": 1}, [4, 3, 5]),
    "new world size, dealt": (LONG_AND_SHORT, {"max_tokens": 100}, [8, 5]),
    "new world size, dropping": (ONE, {"max_tokens": 512, "remainder": "drop"}, [2, 4]),
    "nothing left to fill a step": (
        ONE[:40] + 1,
        {"max_tokens": 600, "remainder": "drop"},
        [1, 32],
    ),
}
"""The lengths and options of a `TokenBatchSampler`, and the world sizes that epoch 1 goes through.

The run takes two batches on each of them, and saves its state on the last but one, if there is one.
"""


def sampler_digest(name, state):
    """A hash of every rank's batches from `state` to the end of the next epoch."""
    from agnoload.adapters.torch import TokenBatchSampler

    lengths, options, sizes = SAMPLERS[name]
    batches = []
    for rank in range(sizes[-1]):
        sampler = TokenBatchSampler(lengths, rank=rank, world_size=sizes[-1], **options)
        sampler.load_state_dict(state)
        batches += [*sampler, [-1], *sampler, [-1]]
    return digest(batches)


def megatron_digests():
    """By sampler and arguments, a hash of three ranks' batches over two passes."""
    found = {}
    for sampler in (ports.MegatronPretrainingSampler, ports.MegatronPretrainingRandomSampler):
        seeded = {"seed": 11} if "Random" in sampler.__name__ else {}
        for total, consumed, size, drop in [
            (1000, 0, 4, True),
            (1000, 371, 7, True),
            (1000, 24, 4, False),
            (1009, 0, 4, False),
        ]:
            ranks = [sampler(total, consumed, size, rank, 3, drop, **seeded) for rank in range(3)]
            batches = [batch for rank in ranks for _ in range(2) for batch in rank]
            found[f"{sampler.__name__}{total, consumed, size, drop}"] = digest(batches)
    return found

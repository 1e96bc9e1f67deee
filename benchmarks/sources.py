"""Tokens a CPU second from data as they lie: in many shards, in records, or behind a function.

The sources take turns, so that a change in the machine's speed hits all of them.
"""

import gc
import logging
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

import agnoload as ag
from benchmarks import source_files as files
from benchmarks.setting import show

BUDGET = 25_000
STEPS = 128  # In one turn. `Batches` finds about as many at once, so turns pay for their own.
FIRST_STEPS = 25


def run(setting):
    logging.getLogger("agnoload").setLevel(logging.ERROR)
    lengths = {name: each[: setting.scaled(len(each))] for name, each in setting.pairs().items()}
    columns, many = files.random_columns(lengths), setting.scaled(1000)
    plan = ag.bucket(lengths, max_tokens=BUDGET, row_multiple=8, num_epochs=99)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        opened = partial(ag.open_source, cache_dir=folder / "cache")
        at_scale(folder / "scale", columns["inputs"], setting.scaled(10_000), opened)
        one = files.write_store(folder / "one", [columns])
        sides = {"One store": ag.Batches(opened(one), plan)}
        for count in (10, many):
            sides |= sharded(folder / str(count), columns, count, plan, opened)
        sides |= records(folder, columns, plan, opened)
        mask = replace(columns["targets"], values=(columns["targets"].values % 2).astype("u1"))
        masked = files.write_store(folder / "masked", [columns | {"targets_loss_mask": mask}])
        sides["One store with a loss mask"] = ag.Batches(opened(masked), plan)
        sides["Identity transform"] = ag.Batches(opened(one, transform=lambda item: item), plan)
        sides["Identity augment"] = ag.Batches(opened(one), plan, augment=lambda item, _: item)
        rates = compare(sides, setting.runs)
        peer = tf_data_rate(folder / "pairs" / "1.0.0", lengths, plan)
        for label, rate in rates.items():
            show(label, f"{rate / 1e6:.1f}M tokens/s, {rate / rates['One store']:.0%} of one store")
        ratios = ", ".join(f"{label} {rates[label] / peer:.1f}x" for label in ("TFRecord", "TFDS"))
        show("tf.data on the TFRecords", f"{peer / 1e6:.2f}M tokens/s ({ratios})")


def sharded(folder, columns, count, plan, opened):
    shards = list(files.shards_of(columns, count))
    stores = [files.write_store(folder / f"{n:05}", [shard]) for n, shard in enumerate(shards)]
    flat = files.write_by_feature(folder / "flat", shards, files.write_flat)
    data = {
        "shards of a store": files.write_store(folder / "sharded", shards),
        "joined stores": stores,
        "Megatron shards": files.write_by_feature(folder / "idx", shards, files.write_megatron),
        "flat files": {
            name: opened(each / "*.bin", dtype="uint16", split_at=files.END_ID)
            for name, each in flat.items()
        },
        "Arrow files": files.write_tables(folder / "arrow", shards, "arrow"),
        "Parquet files": files.write_tables(folder / "parquet", shards, "parquet"),
    }
    sides = {f"{count:,} {label}": ag.Batches(opened(each), plan) for label, each in data.items()}
    label = f"A mixture of {count:,} stores"
    sides[label] = mixed([opened(path) for path in stores])
    return sides | {f"{label}, with eos=": mixed([opened(path, eos=1) for path in stores])}


def mixed(sources):
    named = {str(number): source for number, source in enumerate(sources)}
    mixture = ag.mix({name: source.lengths for name, source in named.items()})
    return ag.Batches(named, ag.bucket(mixture, max_tokens=BUDGET, row_multiple=8, num_epochs=99))


def records(folder, columns, plan, opened):
    shards = [files.serialised(shard) for shard in files.shards_of(columns, 10)]
    built = folder / "pairs" / "1.0.0"
    data = {
        "TFRecord": files.write_records(built, shards, "tfrecord"),
        "ArrayRecord": files.write_records(folder / "array_record", shards, "array_record"),
        "TFDS": files.describe_for_tfds(built, columns, [len(shard) for shard in shards]),
    }
    sources = {label: opened(each) for label, each in data.items()}
    sources["ArrayRecord, with no room in the cache"] = ag.open_source(
        data["ArrayRecord"], cache_dir=folder / "no_room", cache_limit=0
    )
    for source in sources.values():
        assert len(source.lengths) == len(columns)  # The first scan is not timed.
    return {label: ag.Batches(source, plan) for label, source in sources.items()}


def cpu_seconds(batches):
    start = time.process_time()
    for _ in batches:
        pass
    return time.process_time() - start


def rate_of(batches, turn):
    """Tokens a CPU second in the steps of one turn, which no earlier turn has read."""
    tokens, start = 0, time.process_time()
    for number in range(turn * STEPS, (turn + 1) * STEPS):
        batch = batches[number]
        tokens += sum(int(batch[f"{name}_num_tokens"]) for name in batches.plan.features)
    return tokens / (time.process_time() - start)


def compare(sides, turns):
    """The tokens a CPU second of each side, after one turn that opens its files."""
    gc.freeze()  # All sides would otherwise pay for collections that walk the others' shards.
    # Resuming gives each side a plan of its own, so that none finds rows that another drew.
    own = [batches.resume(batches.plan.state(0))[0] for batches in sides.values()]
    rates = [[rate_of(batches, turn) for batches in own] for turn in range(turns + 1)]
    return dict(
        zip(sides, map(statistics.harmonic_mean, zip(*rates[1:], strict=True)), strict=True)
    )


def tf_data_rate(folder, lengths, plan):
    """One epoch through `bucket_by_sequence_length`, in stored order, with no segment ids."""
    import tensorflow as tf

    spec = {name: tf.io.FixedLenSequenceFeature([], tf.int64, True) for name in lengths}
    widths = sorted({max(width for _, width in shape.values()) for shape in plan.shapes})
    dataset = (
        tf.data.TFRecordDataset(sorted(map(str, folder.glob("*.tfrecord*"))))
        .map(lambda record: tf.io.parse_single_example(record, spec))
        .bucket_by_sequence_length(
            lambda example: tf.maximum(*(tf.shape(example[name])[0] for name in lengths)),
            [width + 1 for width in widths[:-1]],
            [BUDGET // width for width in widths],
        )
    )
    return sum(int(each.sum()) for each in lengths.values()) / cpu_seconds(dataset)


def at_scale(folder, column, count, opened):
    """Time and memory for ten times as many Megatron shards, joined and mixed."""
    shards = list(files.shards_of({"tokens": column}, count))
    written = files.write_by_feature(folder, shards, files.write_megatron)["tokens"]

    def joined():
        source = opened(written)
        plan = ag.bucket(source.lengths, max_tokens=BUDGET, row_multiple=8, num_epochs=99)
        return ag.Batches(source, plan)

    def mixture():
        return mixed([opened(path) for path in sorted(written.glob("*.idx"))])

    kept = []  # Else the second would be given the memory that the first has freed.
    for label, build in (f"{count:,} shards", joined), (f"A mixture of {count:,}", mixture):
        before, start = own_memory(), time.process_time()
        kept.append(batches := build())
        opening, first = time.process_time() - start, cpu_seconds(islice(batches, FIRST_STEPS))
        rate = compare({label: batches}, 3)[label]
        show(
            label,
            f"{opening:.1f} s to open and plan, {first:.1f} s for the first {FIRST_STEPS} batches, "
            f"then {rate / 1e6:.1f}M tokens/s; {(own_memory() - before) / 1e6:.0f} MB more memory",
        )


def own_memory():
    """Resident bytes, apart from mapped files, which the system can drop."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared

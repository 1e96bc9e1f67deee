"""One of two TensorFlow workers. It reports what its replicas saw, as JSON."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from agnoload.adapters.tf import PlanState, distributed_loader, loader
from tests.adapters.runs import KINDS, batches_of, numbered


def for_keras(batch):
    real = tf.cast(batch["example_ids"] >= 0, tf.float32)
    return batch["label"], real, real


def fit_and_count(steps, strategy=None):
    """The number of updates in `fit`, and how often each example was in one.

    Each example has a weight of its own, and its gradient is -1 at every visit.
    """
    with (strategy or tf.distribute.get_strategy()).scope():
        table = keras.layers.Embedding(60, 1, embeddings_initializer="zeros")
        model = keras.Sequential([keras.Input((), dtype="int32"), table])
        loss = keras.losses.MeanAbsoluteError(reduction="sum")
        model.compile(keras.optimizers.SGD(2**-10), loss, jit_compile=False)
    model.fit(steps, verbose=0, shuffle=False)
    visits = model.get_weights()[0][:, 0] * 2**10
    return [int(model.optimizer.iterations.numpy()), visits.tolist()]


def observe(strategy, kind, start_step=0):
    """For each step, what every local replica had, and the real rows summed over all replicas."""
    batches = batches_of(kind)
    source = batches.source["web"] if kind == "mixture" else batches.source
    source.read.clear()
    steps = distributed_loader(batches, start_step, strategy=strategy)

    @tf.function(input_signature=[steps.element_spec], autograph=False)
    def count(batch):
        def rows(batch):
            return tf.reduce_sum(tf.cast(batch["example_ids"] >= 0, tf.float32))

        return strategy.reduce("SUM", strategy.run(rows, (batch,)), None)

    seen, totals = [], []
    for batch in steps:
        replicas = strategy.experimental_local_results(batch)
        seen.append([{k: np.asarray(v).tolist() for k, v in each.items()} for each in replicas])
        totals.append(int(count(batch)))
    read = sorted(source.read)
    return {"seen": seen, "totals": totals, "read": read, "cardinality": int(steps.cardinality)}


def resume(strategy, folder):
    batches = batches_of("bucket")
    steps = iter(distributed_loader(batches, strategy=strategy))
    last = [next(steps) for _ in range(3)][-1]
    step = strategy.experimental_local_results(last["step"])[0] + 1
    path = tf.train.Checkpoint(data=PlanState(batches.plan, step)).write(str(folder / "saved"))
    restored = PlanState(batches_of("bucket").plan)
    tf.train.Checkpoint(data=restored).read(path)
    return observe(strategy, "bucket", restored.step)


def outcome(distribute):
    """The examples that this worker's replicas get in each step, or the error."""
    try:
        steps = distribute()
    except ValueError as error:
        return str(error)
    ids = (getattr(batch["example_ids"], "values", [batch["example_ids"]]) for batch in steps)
    return [np.concatenate(parts).tolist() for parts in ids]


def by_hand(strategy, rank):
    """What comes of giving `loader`'s data set to the strategy."""
    split, deal = (
        strategy.experimental_distribute_dataset,
        strategy.distribute_datasets_from_function,
    )
    batches = batches_of("bucket")
    whole, own, other = (
        loader(batches.with_shard(*shard)) for shard in [(0, 1), (rank, 2), (1 - rank, 2)]
    )
    whole_rows, own_rows = (
        steps.map(lambda batch: {"example_ids": batch["example_ids"]}).prefetch(1)
        for steps in (whole, own)
    )
    routes = {
        "split": lambda: split(whole),
        "split with scalars": lambda: split(whole.map(lambda batch: batch).take(3)),
        "split in a graph": tf.function(lambda: split(whole), autograph=False),
        "split rows": lambda: split(whole_rows),
        "split own rows": lambda: split(own_rows),
        "deal": lambda: deal(lambda _: loader(batches)),
        "deal built earlier": lambda: deal(lambda _: whole),
        "deal rows built earlier": lambda: deal(lambda _: whole_rows),
        "deal own": lambda: deal(lambda _: own),
        "deal another's": lambda: deal(lambda _: other),
        "fit": lambda: fit_and_count(whole, strategy),
    }
    return {name: outcome(route) for name, route in routes.items()}


def refusals(strategy, rank):
    def of(batches, start_step=0):
        return outcome(lambda: distributed_loader(batches, start_step, strategy=strategy))

    own = loader(numbered(seed=rank, shard=(rank, 2)))
    return {
        "the fingerprint is": of(numbered(seed=rank)),
        "the data's hash by examples is": of(numbered(reverse=rank)),
        "the list of masks is": of(numbered(loss_mask=False if rank else None)),
        "the pad_value of 'tokens' is": of(numbered(pad_value=rank)),
        "the start step is 0 on worker 0 and 1 on worker 1": of(numbered(), rank),
        "start_step=1000": of(numbered(), 1000 * rank),
        "Not every worker": outcome(
            lambda: strategy.distribute_datasets_from_function(lambda _: own)
        ),
    }


def report(strategy, folder, rank=0):
    runs = {kind: observe(strategy, kind) for kind in KINDS}
    runs["ended"] = observe(strategy, "bucket", len(batches_of("bucket")))
    steps = distributed_loader(numbered(), 7, strategy=strategy)
    runs["passes"] = [sum(1 for _ in steps), sum(1 for _ in steps), steps.stats()["batches"]]
    return {**runs, "by hand": by_hand(strategy, rank), "resumed": resume(strategy, folder)}


def mirrored(folder):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy, batches = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), batches_of("bucket")
    steps = distributed_loader(batches, 2, strategy=strategy, transform=for_keras)
    return {
        **report(strategy, folder),
        "fit": fit_and_count(steps, strategy),
        "plain fit": fit_and_count(loader(batches, 2).map(for_keras), strategy),
    }


def multi_worker(rank, ports, folder):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    return {"refusals": refusals(strategy, rank), **report(strategy, folder, rank)}


if __name__ == "__main__":
    rank, result, ports = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    folder = result.with_suffix("")
    result.write_text(json.dumps(multi_worker(rank, ports, folder) if ports else mirrored(folder)))

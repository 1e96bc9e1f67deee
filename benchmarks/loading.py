"""Real tokens a second through each adapter, against the framework's own way."""

import gc
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import agnoload as ag
from benchmarks.setting import random_store, show, timed

BUDGET = 25_000
# agnoload's pass then lasts about as long as one epoch of a peer's, and start-up weighs the same.
EPOCHS = 10


def run(setting):
    lengths = {
        name: column[: setting.scaled(len(column))] for name, column in setting.pairs().items()
    }
    bucketed = ag.bucket(lengths, max_tokens=BUDGET, row_multiple=8, num_epochs=EPOCHS)
    packed = ag.pack(lengths, max_tokens=96 * 256, row_length=256, num_epochs=EPOCHS)
    with tempfile.TemporaryDirectory() as folder:
        store = random_store(Path(folder) / "store", lengths)
        examples = [{k: v.astype(np.int32) for k, v in example.items()} for example in store]
        for label, contest, plan in [
            ("torch, bucketed", with_torch, bucketed),
            ("Grain, packed", with_grain, packed),
            ("tf.data, bucketed", with_tf, bucketed),
        ]:
            batches = ag.Batches(store, plan)
            loader, name, peer, count = contest(batches, examples, lengths)
            # Both sides would otherwise pay for collections that walk the peer's examples.
            gc.freeze()
            # The sides take turns, so that a change in the machine's speed hits both.
            parts = (plan, batches, loader, peer)
            times = [[timed(partial(drain, p))[0] for p in parts] for _ in range(setting.runs)]
            planning, filling, own, theirs = np.median(times, axis=0)
            rate = EPOCHS * tokens_in(lengths, None) / own
            their_rate = tokens_in(lengths, count) / theirs
            show(
                label,
                f"{rate / 1e6:.1f}M tokens/s; {name} {their_rate / 1e6:.2f}M "
                f"({rate / their_rate:.1f}x)",
            )
            shares = np.diff([0, planning, filling, own]) / len(batches) * 1e3
            text = "{:.2f} ms planning, {:.2f} ms filling, {:.2f} ms in the adapter and framework"
            show("  of a batch's time", text.format(*shares))


def tokens_in(lengths, count):
    return sum(int(column[:count].sum()) for column in lengths.values())


def drain(loader):
    for _ in loader:
        pass


def with_torch(batches, examples, lengths):
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from agnoload.adapters.torch import loader

    def collate(rows):
        return {
            name: pad_sequence([row[name] for row in rows], batch_first=True) for name in lengths
        }

    # The peer gets tensors in memory and the batches' members for free, and makes no segment ids.
    tensors = [{k: torch.from_numpy(v) for k, v in example.items()} for example in examples]
    members = [step.indices.tolist() for step in batches.plan if step.epoch == 0]
    peer = torch.utils.data.DataLoader(tensors, batch_sampler=members, collate_fn=collate)
    return loader(batches), "DataLoader with pad_sequence", peer, None


def with_grain(batches, examples, lengths):
    import grain

    from agnoload.adapters.grain import loader

    # Grain packs within a window, so its rate on a tenth of the data is its rate on all.
    count = max(len(examples) // 10, 1)
    rows = grain.MapDataset.source(examples[:count]).to_iter_dataset(grain.ReadOptions(0, 0))
    peer = grain.experimental.FirstFitPackIterDataset(
        rows, length_struct=dict.fromkeys(lengths, 256), num_packing_bins=96
    )
    return loader(batches), "first-fit", peer.batch(96), count


def with_tf(batches, examples, lengths):
    import tensorflow as tf

    from agnoload.adapters.tf import loader

    ragged = {
        name: tf.RaggedTensor.from_row_lengths(np.concatenate([e[name] for e in examples]), column)
        for name, column in lengths.items()
    }
    cached = tf.data.Dataset.from_tensor_slices(ragged).map(lambda example: example).cache()
    cached.reduce(0, lambda count, _: count + 1)
    widths = sorted({max(width for _, width in shape.values()) for shape in batches.shapes})
    peer = cached.bucket_by_sequence_length(
        lambda example: tf.maximum(*(tf.shape(example[name])[0] for name in lengths)),
        [width + 1 for width in widths[:-1]],
        [BUDGET // width for width in widths],
    ).prefetch(tf.data.AUTOTUNE)
    return loader(batches), "bucket_by_sequence_length, cached", peer, None

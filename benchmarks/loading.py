"""Real tokens a second through each adapter, against the framework's own way. One epoch each."""

import gc
import tempfile
from pathlib import Path

import numpy as np

import agnoload as ag
from benchmarks.setting import random_store, show

BUDGET = 25_000


def run(setting):
    lengths = {
        name: column[: setting.scaled(len(column))] for name, column in setting.pairs().items()
    }
    tokens = sum(int(column.sum()) for column in lengths.values())
    with tempfile.TemporaryDirectory() as folder:
        store = random_store(Path(folder) / "store", lengths)
        examples = [{k: v.astype(np.int32) for k, v in example.items()} for example in store]
        bucketed = ag.Batches(store, ag.bucket(lengths, max_tokens=BUDGET, row_multiple=8))
        packed = ag.Batches(store, ag.pack(lengths, max_tokens=96 * 256, row_length=256))
        for label, contest, batches in [
            ("torch, bucketed", with_torch, bucketed),
            ("Grain, packed", with_grain, packed),
            ("tf.data, bucketed", with_tf, bucketed),
        ]:
            own, peers = contest(batches, examples, lengths)
            # Both sides would otherwise pay for collections that walk the peer's examples.
            gc.freeze()
            drain(own)
            rate = tokens / setting.median(lambda own=own: drain(own))[0]
            text = f"{rate / 1e6:.1f}M tokens/s"
            for name, (peer, count) in peers.items():
                theirs = sum(int(column[:count].sum()) for column in lengths.values())
                theirs /= setting.median(lambda peer=peer: drain(peer))[0]
                text += f"; {name} {theirs / 1e6:.2f}M ({rate / theirs:.1f}x)"
            show(label, text)
            whole = tokens / rate / len(batches)
            planning, filled = (
                setting.median(lambda part=part: drain(part))[0] / len(batches)
                for part in (batches.plan, batches)
            )
            show(
                "  of a batch's time",
                f"{planning * 1e3:.2f} ms planning, {(filled - planning) * 1e3:.2f} ms filling, "
                f"{(whole - filled) * 1e3:.2f} ms in the adapter and the framework",
            )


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
    members = [step.indices.tolist() for step in batches.plan]
    peer = torch.utils.data.DataLoader(tensors, batch_sampler=members, collate_fn=collate)
    return loader(batches), {"DataLoader with pad_sequence": (peer, None)}


def with_grain(batches, examples, lengths):
    import grain

    from agnoload.adapters.grain import loader

    # Grain packs within a window, so its rate on a tenth of the data is its rate on all.
    count = max(len(examples) // 10, 1)
    rows = grain.MapDataset.source(examples[:count]).to_iter_dataset(grain.ReadOptions(0, 0))
    peer = grain.experimental.FirstFitPackIterDataset(
        rows, length_struct=dict.fromkeys(lengths, 256), num_packing_bins=96
    )
    return loader(batches), {"first-fit": (peer.batch(96), count)}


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
    return loader(batches), {"bucket_by_sequence_length, cached": (peer, None)}

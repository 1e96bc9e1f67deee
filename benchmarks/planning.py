"""From lengths to the first step: against a sort, lightbinpack and lhotse."""

import itertools
import warnings

import lhotse
import lightbinpack
import numpy as np
from lhotse.dataset import DynamicBucketingSampler
from lhotse.testing.dummies import dummy_cut

import agnoload as ag
from benchmarks.setting import drawn, show


def run(setting):
    against_sorting(setting)
    against_lightbinpack(setting)
    against_lhotse(setting)
    if setting.data:
        density(setting)


def density(setting):
    counts = np.load(setting.data / "lengths" / "squad_bert384.hist.npy")
    for name, lengths, row_length in [
        ("SQuAD", np.repeat(np.arange(len(counts)), counts), 384),
        ("OpenChat", np.load(setting.data / "lengths" / "openchat_v1.npy"), 2048),
        ("IWSLT14", setting.pairs(), 256),
    ]:
        plan = ag.pack(lengths, max_tokens=128 * row_length, row_length=row_length)
        packing = plan.report().packing
        show(
            f"{name} in rows of {row_length}",
            f"{packing.lower_bound / packing.rows:.2%} of the bound",
        )


def against_sorting(setting):
    count = setting.scaled(10**7)
    lengths = {name: drawn(column, count) for name, column in setting.pairs().items()}

    def sort(lengths):
        order = np.random.default_rng(0).permutation(count)
        for column in reversed(lengths.values()):
            order = order[np.argsort(column[order], kind="stable")]

    def plan():
        planned = ag.bucket(lengths, max_tokens=25_000, row_multiple=8, num_epochs=100)
        return planned, planned[0]

    # fairseq sorts int32 sizes. With 16 bits, NumPy's stable sort is a faster radix sort.
    narrow = {name: column.astype(np.uint16) for name, column in lengths.items()}
    peer, radix = (setting.median(lambda n=n: sort(n))[0] for n in (lengths, narrow))
    own, (planned, _) = setting.median(plan)
    show(
        f"{count:,} pairs to the first step",
        f"{own:.3f} s; shuffle and sort {peer:.2f} s ({peer / own:.1f}x), "
        f"with uint16 lengths {radix:.2f} s ({radix / own:.1f}x)",
    )
    epoch, epochs = len(planned) // 100, itertools.count(1)

    def resume():
        resumed, step = planned.resume(planned.state(next(epochs) % 100 * epoch + epoch // 2))
        return resumed[step]

    for label, work in [
        ("next epoch", lambda: planned[next(epochs) % 100 * epoch]),
        ("resume", resume),
    ]:
        own = setting.median(work)[0]
        show(label, f"{own * 1e3:.2f} ms ({radix / own:,.0f}x the faster sort)")


def against_lightbinpack(setting):
    lengths = setting.passages()
    listed, bound = lengths.tolist(), -(-int(lengths.sum(dtype=np.int64)) // 512)

    def plan():
        planned = ag.pack(lengths, max_tokens=4096 * 512, row_length=512, row_multiple=8)
        return planned, planned[0]

    own, (planned, _) = setting.median(plan)
    text = f"{own:.3f} s, {bound / planned.report().packing.rows:.3%} of the bound"
    for name in ("obfd", "obfdp"):
        peer, rows = setting.median(lambda f=name: len(getattr(lightbinpack, f)(listed, 512, 512)))
        text += f"; lightbinpack {name} {peer:.2f} s ({peer / own:.1f}x), {bound / rows:.3%}"
    show(f"packing {len(lengths):,} passages", text)


def against_lhotse(setting):
    warnings.filterwarnings("ignore", module="lhotse")
    frames = np.clip(np.random.default_rng(0).normal(1270, 350, 28_000), 140, 2450).astype(int)
    if setting.data:
        frames = np.load(setting.data / "lengths" / "librispeech_train100_frames.npy")
    frames = frames[: max(setting.scaled(len(frames)), 500)]
    cuts = lhotse.CutSet.from_cuts(dummy_cut(k, duration=n / 100) for k, n in enumerate(frames))
    for count in (8, 16, 32):

        def sample(count=count):
            # A buffer that holds the whole data set gives lhotse its best buckets.
            sampler = DynamicBucketingSampler(
                cuts, max_duration=327.68, num_buckets=count, shuffle=True, buffer_size=len(frames)
            )
            batches = [[round(cut.duration * 100) for cut in batch] for batch in sampler]
            return batches, [*(round(edge * 100) for edge in sampler.duration_bins), frames.max()]

        peer, (batches, edges) = setting.median(sample)
        own, steps = setting.median(
            lambda k=count: list(ag.bucket(frames, max_tokens=32_768, max_shapes=k))
        )
        padded = sum(len(batch) * edges[np.searchsorted(edges, max(batch))] for batch in batches)
        cropped = sum(len(batch) * max(batch) for batch in batches)
        slots = sum(np.prod(step.shape["tokens"]) for step in steps)
        own_cropped = sum(len(step.indices) * step.lengths["tokens"].max() for step in steps)
        show(
            f"{count} buckets of speech, every step of an epoch",
            f"{own:.2f} s, density {frames.sum() / slots:.2%} "
            f"({frames.sum() / own_cropped:.2%} padded to each batch's longest); "
            f"lhotse {peer:.2f} s ({peer / own:.1f}x), {frames.sum() / padded:.2%} "
            f"({frames.sum() / cropped:.2%})",
        )

"""What each way of batching buys when training the Flax example on the same tokens."""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import agnoload as ag
from agnoload.adapters.jax import loader
from agnoload.core.ragged import Ragged
from agnoload.ports import tensor2tensor
from benchmarks import source_files as files
from benchmarks.setting import show

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import flax_model
import parallel_text

BUDGET, LONGEST, VOCABULARY, EPOCHS, SHARDS = 2048, 64, 2000, 2, 100
summed_loss = nnx.jit(lambda model, batch: flax_model.token_losses(model, batch).sum())


def lengths_of(examples):
    return {name: [len(example[name]) for example in examples] for name in ("inputs", "targets")}


def corpus(pairs, setting):
    """Training and validation examples that every scheme can take whole."""
    examples = [e for e in pairs if max(map(len, e.values())) <= LONGEST]
    examples = examples[: max(setting.scaled(len(examples)), 100)]
    return [e for k, e in enumerate(examples) if k % 20], examples[::20]


def validation_loss(model, examples):
    lengths = lengths_of(examples)
    batches = ag.Batches(examples, ag.pack(lengths, max_tokens=BUDGET, row_length=LONGEST))
    return sum(float(summed_loss(model, batch)) for batch in batches) / sum(lengths["targets"])


def cropped(batches):
    """Pad to each batch's longest, rounded up to 8 as is usual to bound compilations."""
    for batch in batches:
        longest = max(batch[f"{name}_positions"].max() for name in ("inputs", "targets")) + 1
        yield {k: v[:, : -(-longest // 8) * 8] if v.ndim == 2 else v for k, v in batch.items()}


def train(source, plan, pipeline=None):
    """The model, and for each step its loss, seconds, wait, whether it compiled, and tokens."""
    model = flax_model.Transformer(VOCABULARY, rngs=nnx.Rngs(0))
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, len(plan) // 10, len(plan))
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    sharding = jax.NamedSharding(mesh, jax.P())
    nnx.update((model, optimizer), jax.device_put(nnx.state((model, optimizer)), sharding))
    batches = ag.Batches(source, plan)
    if pipeline is None:
        stream = loader(batches, sharding=sharding)
    else:  # its shapes are not the plan's, which the adapter would refuse
        stream = (jax.device_put(batch, sharding) for batch in pipeline(batches))
    log, shapes, asked = [], set(), time.perf_counter()
    for batch in stream:
        got, shape = time.perf_counter(), (batch["inputs"].shape, batch["targets"].shape)
        loss = float(flax_model.train_step(model, optimizer, batch))
        done = time.perf_counter()
        tokens = int(batch["inputs_num_tokens"]) + int(batch["targets_num_tokens"])
        log.append((loss, done - asked, got - asked, shape not in shapes, tokens))
        shapes.add(shape)
        asked = time.perf_counter()
    return model, np.array(log).T


def run(setting):
    code = parallel_text.library_pairs()
    if setting.data:
        text = parallel_text.read_pairs(
            [setting.data / "text/opennmt_ende" / f"train.{side}" for side in ("en", "de")]
        )
    else:
        text = [pair[::-1] for pair in code]
    show("device", jax.devices()[0].device_kind)
    examples, held_out = corpus(parallel_text.encode(text, VOCABULARY), setting)
    with tempfile.TemporaryDirectory() as folder:
        schemes(in_shards(Path(folder) / "store", examples), held_out)
    both = parallel_text.encode(text + code, VOCABULARY)
    two_corpora(corpus(both[: len(text)], setting), corpus(both[len(text) :], setting))


def in_shards(path, examples):
    columns = {name: Ragged.of([np.array(e[name]) for e in examples]) for name in examples[0]}
    return ag.open_source(files.write_store(path, files.shards_of(columns, SHARDS)))


def schemes(source, held_out):
    lengths = source.lengths
    options = {"max_tokens": BUDGET, "num_epochs": EPOCHS}
    for name, plan, pipeline in [
        ("pad to longest", ag.bucket(lengths, max_shapes=1, **options), cropped),
        (
            "Tensor2Tensor",
            tensor2tensor(lengths, batch_size=BUDGET, max_length=LONGEST, num_epochs=EPOCHS),
            None,
        ),
        ("8 fitted shapes", ag.bucket(lengths, max_shapes=8, **options), None),
        ("packed", ag.pack(lengths, row_length=LONGEST, **options), None),
    ]:
        model, (_, seconds, waits, compiled, tokens) = train(source, plan, pipeline)
        warm = compiled == 0
        show(
            name,
            f"{len(plan)} steps, {compiled.sum():.0f} compilations, {tokens.sum():,.0f} tokens; "
            f"{tokens.sum() / seconds.sum():,.0f} tokens/s with compiling, "
            f"{tokens[warm].sum() / seconds[warm].sum():,.0f} without; "
            f"{waits[warm].sum() / seconds[warm].sum():.1%} waiting for input; "
            f"validation loss {validation_loss(model, held_out):.3f}",
        )


def two_corpora(first, second):
    examples = first[0] + second[0]
    for name, shuffle in [("two corpora in order", False), ("two corpora planned", True)]:
        plan = ag.bucket(lengths_of(examples), max_tokens=BUDGET, max_shapes=1, shuffle=shuffle)
        model, (losses, *_) = train(examples, plan)
        curve = " ".join(
            f"{part.mean():.2f}" for part in np.array_split(losses, min(len(plan), 12))
        )
        held_out = " and ".join(
            f"{validation_loss(model, part[1]):.3f}" for part in (first, second)
        )
        show(name, f"loss {curve}; validation on each {held_out}")

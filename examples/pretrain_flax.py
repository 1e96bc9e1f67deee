"""Pre-train a small decoder with JAX on a mixture of corpora, changing course on the way.

    python examples/pretrain_flax.py web=web_text_document.idx maths=maths/ --checkpoints run/
    python examples/pretrain_flax.py web=s3://corpus/web maths=s3://corpus/maths --cache-limit 0
    python examples/pretrain_flax.py 'web=s3://corpus/web/*.gz' --prepared s3://corpus/stores \\
        --tokenizer openai-community/gpt2 --stop-after 1e9 --checkpoints run/

Each source is anything that open_source reads, with one feature of token ids. With --tokenizer it
is text, which the processes first prepare together, once, into a store under --prepared.
At --anneal-at the weights move to --anneal-weights and the learning rate starts to fall. At
--lengthen-at the rows grow to --long-length. Kill it at any time, and run it again with any
--processes: it goes on with the shards that are finished, and from --checkpoints.
Each line ends with a checksum of the step's tokens, by which two runs can be compared.
On a cluster, run it on every host with --coordinator, --processes and --process-id.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx
from flax_model import Layer
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from launching import add_cluster_options, start_jax

import agnoload as ag
from agnoload import views
from agnoload.adapters.jax import loader
from agnoload.adapters.jax.checkpoint import CheckpointRestore, CheckpointSave
from agnoload.preparing import prepare


def open_source(name, path, args):
    if args.tokenizer is None:
        return ag.open_source(path, eos=args.eos, cache_limit=args.cache_limit)
    # Every process makes the same call, and it returns when the whole store is there.
    prepare(
        path,
        store := f"{args.prepared}/{name}",
        tokenizer=args.tokenizer,
        bos=False,
        eos=True,
        shard=(jax.process_index(), jax.process_count()),
        stop_after=args.stop_after,
        progress=jax.process_index() == 0,
    )
    return ag.open_source(store, concatenate=True, cache_limit=args.cache_limit)


def make_batches(args):
    """The whole run, changes included. Every process builds the same, at every start."""
    sources = {name: open_source(name, path, args) for name, path in args.sources}
    mixture = ag.mix({name: each.lengths for name, each in sources.items()}, weights=args.weights)

    def rows_of(length):
        # A row has one token more than the model sees, so that no target is lost at a cut.
        return {"row_length": length + 1, "max_tokens": args.tokens // length * (length + 1)}

    plan = ag.chunk(
        mixture,
        **rows_of(args.length),
        overlap=1,
        row_multiple=args.row_multiple,
        remainder="drop",
        num_steps=args.steps,
    )
    plan = plan.remix(at_step=args.anneal_at, weights=args.anneal_weights)
    plan = plan.rebudget(at_step=args.lengthen_at, **rows_of(args.long_length))
    return ag.Batches(sources, plan, extra_keys=["source_ids"])


class Decoder(nnx.Module):
    def __init__(self, vocab_size, *, width, heads=2, layers=2, rngs):
        self.embedding = nnx.Embed(vocab_size, width, rngs=rngs)
        self.layers = nnx.List(Layer(width, heads, rngs, decoder=False) for _ in range(layers))
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens, positions, mask):
        x = self.embedding(tokens)
        width = x.shape[-1]
        angles = positions[..., None] / 10_000 ** (jnp.arange(0, width, 2) / width)
        x = x * width**0.5 + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        for layer in self.layers:
            x = layer(x, mask)
        return self.embedding.attend(self.norm(x))


@nnx.jit(static_argnames=["num_sources", "across"])
def train_step(model, optimizer, batch, *, num_sources, across):
    """Update the model in place, and return figures that every process can read."""
    view = views.shift_rows(batch, across_documents=across)

    def loss_of(model):
        logits = model(view.inputs, view.positions, views.causal_mask(view))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, view.targets)
        return view.loss(losses), losses

    (loss, losses), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model)
    optimizer.update(model, gradients)
    # A row holds one source, so its first document's is that of the whole row.
    of_source = jax.nn.one_hot(batch["source_ids"][:, 0], num_sources)
    return {
        "loss": loss,
        "sums": (losses * view.weights).sum(axis=1) @ of_source,
        "counts": view.weights.sum(axis=1) @ of_source,
        "largest id": jnp.maximum(view.inputs, view.targets).max(),
        "checksum": checksum(view.inputs),
    }


def checksum(tokens):
    places = jnp.arange(1, tokens.size + 1, dtype=jnp.uint32).reshape(tokens.shape)
    return (tokens.astype(jnp.uint32) * places**2).sum(dtype=jnp.uint32)


def train(args):
    batches, names = make_batches(args), [name for name, _ in args.sources]
    say(batches.plan.report())
    say(f"\n{jax.process_count()} processes x {jax.local_device_count()} devices")
    mesh = Mesh(jax.devices(), "data")
    rate = optax.linear_schedule(3e-3, 0, args.steps - args.anneal_at, args.anneal_at)

    @nnx.jit(out_shardings=NamedSharding(mesh, PartitionSpec()))
    def create():
        model = Decoder(args.vocab_size, width=args.width, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)

    modules = create()
    # Every process passes the whole plan. The loader reads only the rows of its own devices.
    steps = loader(batches, sharding=NamedSharding(mesh, PartitionSpec("data")))
    manager = None
    if args.checkpoints:
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        manager = ocp.CheckpointManager(args.checkpoints.resolve(), options=options)
    if manager and manager.latest_step() is not None:
        weights, data = ocp.args.StandardRestore(nnx.state(modules)), CheckpointRestore(steps)
        saved = manager.restore(None, args=ocp.args.Composite(weights=weights, data=data))
        nnx.update(modules, saved.weights)
        say(f"resuming at step {steps.next_step}")

    for batch in steps:
        found = train_step(*modules, batch, num_sources=len(names), across=args.across_documents)
        found = jax.device_get(found)
        if found["largest id"] >= args.vocab_size:
            raise SystemExit(f"The data have the id {found['largest id']}. Raise --vocab-size.")
        if steps.step % args.log_every == 0 or steps.next_step == args.steps:
            by_source = zip(names, found["sums"], found["counts"], strict=True)
            losses = ", ".join(f"{name} {total / n:.4f}" for name, total, n in by_source if n)
            say(f"step {steps.step}: loss {found['loss']:.4f} ({losses}) {found['checksum']:08x}")
        if manager and (steps.next_step % args.save_every == 0 or steps.next_step == args.steps):
            weights, data = ocp.args.StandardSave(nnx.state(modules)), CheckpointSave(steps)
            manager.save(steps.next_step, args=ocp.args.Composite(weights=weights, data=data))
    if manager:
        manager.close()


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


def parse(argv=None):
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=raw)

    def named(text):
        name, path = text.split("=", 1)
        return name, path

    def numbers(text):
        return [float(number) for number in text.split(",")]

    def count(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    add = parser.add_argument
    add("sources", nargs="+", type=named, metavar="NAME=PATH", help="token ids or text, or a URL")
    add("--tokenizer", help="the sources are text: prepare them with this")
    add("--prepared", metavar="FOLDER", help="for their stores: a URL, or a shared disk")
    add("--stop-after", type=float, metavar="TOKENS", help="prepare only a sample of each source")
    add("--eos", type=int, help="an id to add to every document, if the data have none")
    add("--cache-limit", type=int, help="bytes of local disk for each source in a bucket")
    add("--weights", type=numbers, metavar="W,W", help="default: by size")
    add("--steps", type=count, default=200)
    add("--tokens", type=count, default=1024, help="inputs of a global step")
    add("--length", type=count, default=64)
    add("--row-multiple", type=count, default=4, help="the most devices that the run will use")
    add("--anneal-at", type=int, help="default: after 60%% of the steps")
    add("--anneal-weights", type=numbers, metavar="W,W", help="default: equal")
    add("--lengthen-at", type=int, help="default: after 80%% of the steps")
    add("--long-length", type=count, default=256)
    add("--across-documents", action="store_true", help="let attention cross a row's documents")
    add("--vocab-size", type=count, default=50_257)
    add("--width", type=count, default=32)
    add("--checkpoints", type=Path, help="a folder to save in and to resume from")
    add("--save-every", type=count, default=50, help="steps")
    add("--log-every", type=count, default=10, help="steps")
    add_cluster_options(parser)
    args = parser.parse_args(argv)
    if len(dict(args.sources)) < len(args.sources):
        parser.error("two sources have the same name")
    if (args.tokenizer is None) != (args.prepared is None):
        parser.error("pass --tokenizer and --prepared together")
    if (args.eos if args.tokenizer else args.stop_after) is not None:
        parser.error("--stop-after is for text, and --eos for token ids")
    args.anneal_at = args.steps * 6 // 10 if args.anneal_at is None else args.anneal_at
    args.lengthen_at = args.steps * 8 // 10 if args.lengthen_at is None else args.lengthen_at
    args.anneal_weights = args.anneal_weights or [1] * len(args.sources)
    return parser, args


def main():
    parser, args = parse()
    if start_jax(parser, args):
        train(args)


if __name__ == "__main__":
    main()

"""Train a small translation model with JAX on several processes, then translate and score it.

    python examples/train_flax.py                      # 2 processes x 2 CPU devices
    python examples/train_flax.py train.en train.de --pack
    python examples/train_flax.py train.en train.de --test test.en test.de --output test.out
    python examples/train_flax.py --checkpoints run/   # stop it, then go on with --processes 1

Without files, it learns to write docstrings for the functions of Python's standard library.
Without --test, one pair in twenty is held out. A finished run in --checkpoints is only evaluated.
On a cluster, run it on every host with --coordinator, --processes and --process-id.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import sacrebleu
from flax import nnx
from flax_model import Transformer, loss_fn, token_losses, translate
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from launching import add_cluster_options, start_jax
from parallel_text import (
    BOS,
    EOS,
    PAD,
    UNKNOWN,
    Vocabulary,
    is_shown,
    library_pairs,
    make_parser,
    make_plan,
    read_pairs,
)

import agnoload as ag
from agnoload import views
from agnoload.adapters.grain import loader as grain_loader
from agnoload.adapters.jax import loader
from agnoload.adapters.jax.checkpoint import CheckpointRestore, CheckpointSave


def run(args):
    pairs = read_pairs(args.files) if args.files else library_pairs()
    if args.test:
        held_out = read_pairs(args.test)
    else:
        held_out = pairs[::20]
        del pairs[::20]
    vocabulary = Vocabulary(pairs, args.vocab_size)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Explicit,))
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    with jax.set_mesh(mesh):
        model = train(vocabulary.encode(pairs), by_rows, args)
        loss, outputs = evaluate(model, vocabulary.encode(held_out), by_rows, args)

    translations = [vocabulary.decode(tokens.tolist()) for tokens in outputs]
    references = [reference.strip() for _, reference in held_out]
    metric = sacrebleu.BLEU(lowercase=True, force=True)
    say(f"\nheld-out loss {loss:.4f} on {len(held_out):,} pairs")
    say(f"{metric.corpus_score(translations, [references])} ({metric.get_signature()})")
    if args.output and jax.process_index() == 0:
        args.output.write_text("".join(f"{text}\n" for text in translations), encoding="utf-8")


def train(source, by_rows, args):
    plan = make_plan(source, args)
    say(plan.report())
    say(f"\n{jax.process_count()} processes x {jax.local_device_count()} devices")

    @nnx.jit
    def create():
        model = Transformer(args.vocab_size, width=args.width, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    model, optimizer = create()
    # Every process passes the whole plan. The loader reads only the rows of its own devices.
    batches = ag.Batches(source, plan)
    steps = loader(batches, sharding=by_rows, microbatches=args.microbatches, pipeline=grain_loader)
    manager = None
    if args.checkpoints:
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        manager = ocp.CheckpointManager(args.checkpoints.resolve(), options=options)
        if manager.latest_step() is not None:
            restore(manager, steps, (model, optimizer))
            say(f"resuming at step {steps.next_step}")

    for batch in steps:
        loss = float(train_step(model, optimizer, batch))
        if is_shown(steps.step, plan):
            say(f"step {steps.step}: loss {loss:.4f}")
        if manager and (steps.next_step % args.save_every == 0 or steps.next_step == len(plan)):
            save(manager, steps, (model, optimizer))
    if manager:
        manager.close()
    return model


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    """Update the model in place from arrays of [microbatches, rows, ...], and return the loss."""
    graph, weights = nnx.split(model)
    share_of = jax.value_and_grad(lambda weights, part: loss_fn(nnx.merge(graph, weights), part))

    # Each device scans its own rows, so the devices talk once a step, in one message.
    @jax.shard_map(out_specs=PartitionSpec(), check_vma=False)
    def loss_and_gradients(weights, rows):
        def add(total, part):
            # Each microbatch has the counts of the whole step, so their shares are added up.
            return total + ravel_pytree(share_of(weights, part))[0], None

        flat, unravel = ravel_pytree((0.0, weights))
        return unravel(jax.lax.psum(jax.lax.scan(add, jnp.zeros_like(flat), rows)[0], "data"))

    loss, gradients = loss_and_gradients(weights, batch)
    optimizer.update(model, gradients)
    return loss


def evaluate(model, source, by_rows, args):
    """The mean loss of a target token, and every example's translation in the order of `source`."""
    plan = ag.bucket(
        ag.open_source(source).lengths,
        max_tokens=args.max_tokens,
        max_length=args.max_length,
        max_shapes=1,
        row_multiple=args.row_multiple,
        too_long="truncate",
        keep_last=True,
        shuffle=False,
    )

    # Replicated results can be read by every process.
    @nnx.jit(out_shardings=PartitionSpec())
    def eval_step(model, batch):
        tokens = translate(model, batch, args.max_length, eos=EOS, banned=[PAD, BOS, UNKNOWN])
        return token_losses(model, batch).sum(), batch["example_ids"], tokens

    total, pieces = 0.0, []
    for batch in loader(ag.Batches(source, plan), sharding=by_rows):
        loss, ids, tokens = jax.device_get(eval_step(model, batch))
        total += float(loss)
        pieces += views.unpack_examples({"example_ids": ids}, tokens)
    count = sum(step.num_tokens["targets"] for step in plan)
    return total / count, views.in_dataset_order(pieces, len(source))


def save(manager, steps, modules):
    """The position in the data is a little JSON, the same on every process."""
    weights = ocp.args.StandardSave(nnx.state(modules))
    manager.save(
        steps.next_step, args=ocp.args.Composite(weights=weights, data=CheckpointSave(steps))
    )


def restore(manager, steps, modules):
    weights = ocp.args.StandardRestore(nnx.state(modules))
    wanted = ocp.args.Composite(weights=weights, data=CheckpointRestore(steps))
    nnx.update(modules, manager.restore(None, args=wanted).weights)


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


def main():
    parser = make_parser(__doc__)
    parser.set_defaults(row_multiple=8)  # 4 devices x 2 microbatches
    add = parser.add_argument
    add("--microbatches", type=int, default=2, help="parts of a step, whose gradients are added")
    add("--test", nargs=2, type=Path, metavar="FILE", help="inputs to translate, and references")
    add("--output", type=Path, help="a file for the translations, one a line")
    add("--checkpoints", type=Path, help="a folder to save in and to resume from")
    add("--save-every", type=int, default=100, help="steps")
    add_cluster_options(parser)
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be 1 or more")
    if start_jax(parser, args):
        run(args)


if __name__ == "__main__":
    main()

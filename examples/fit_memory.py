"""Find the budget that a memory limit allows, then train an epoch that compiles nothing.

    python examples/fit_memory.py --limit 64MiB
    python examples/fit_memory.py train.en train.de --limit 1GiB --fit fit.json
    python examples/fit_memory.py --limit 64MiB --max-tokens 65536   # refused before step 0

Without files, it learns to write docstrings for the functions of Python's standard library.
"""

import argparse
import json
from pathlib import Path

import jax
import optax
from flax import nnx
from flax_model import Transformer, train_step
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from parallel_text import encode, is_shown, library_pairs, read_pairs

import agnoload as ag
from agnoload.adapters.jax import loader
from agnoload.adapters.jax_memory import fit_budget, precompile
from agnoload.memory import bucket_options

COMPILATION = "/jax/core/compile/backend_compile_duration"


def train(args):
    pairs = read_pairs(args.files) if args.files else library_pairs()
    source = ag.open_source(encode(pairs, args.vocab_size))
    mesh = Mesh(jax.devices(), "data")
    by_rows = NamedSharding(mesh, PartitionSpec("data"))

    @nnx.jit(out_shardings=NamedSharding(mesh, PartitionSpec()))
    def create():
        model = Transformer(args.vocab_size, width=args.width, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    def plan_batches(**budget):
        shared = {"too_long": "truncate", "keep_last": True, "row_multiple": mesh.size}
        plan = ag.bucket(source.lengths, max_shapes=args.max_shapes, **shared, **budget)
        return ag.Batches(source, plan)

    model, optimizer = create()
    setting = {"args": (model, optimizer), "sharding": by_rows, "limit": args.limit}

    if args.max_tokens is not None:
        batches = plan_batches(max_tokens=args.max_tokens, max_length=args.max_length)
    else:
        if args.fit and args.fit.exists():
            fit = json.loads(args.fit.read_text())
        else:
            # The draft only shows what a batch looks like, so any budget will do.
            draft = plan_batches(max_tokens=2**20, max_length=args.max_length)
            # Inputs and targets grow together in the search: keep them in the data's proportions.
            longest = {name: int(lengths.max()) for name, lengths in source.lengths.items()}
            scale = args.max_length / max(longest.values())
            longest = {name: max(round(length * scale), 1) for name, length in longest.items()}
            search = {"max_length": longest, "length_step": args.length_step}
            fit = fit_budget(train_step, draft, **setting, **search)
            if args.fit:
                args.fit.write_text(json.dumps(fit))
        batches = plan_batches(**bucket_options(fit))
        show(fit, args.max_length)
    print(batches.plan.report(), end="\n\n", flush=True)

    step = precompile(train_step, batches, **setting)
    print(step.report, end="\n\n", flush=True)

    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for number, batch in enumerate(loader(batches, sharding=by_rows)):
        loss = step(model, optimizer, batch)
        if is_shown(number, batches.plan):
            print(f"step {number}: loss {float(loss):.4f}", flush=True)
    print(f"trained {len(batches)} steps with {events.count(COMPILATION)} further compilations")


def show(fit, max_length):
    print(f"budget: max_tokens={fit['max_tokens']}, found in {fit['probes']} compilations")
    capped = max(fit["max_length"].values()) == max_length
    print(f"longest line: {fit['max_length']}" + " (the longest tried: see --max-length)" * capped)
    for shape in fit["shapes"]:
        print(
            f"{shape['rows']:>8,} rows up to {shape['lengths']}: {shape['bytes'] / 2**20:.1f} MiB"
        )
    print()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="inputs and targets, one text a line")
    add("--limit", default="64MiB", help="the memory of one device")
    add("--fit", type=Path, help="a file to save the fit in, or to read it from if it is there")
    add("--max-tokens", type=int, help="check this budget instead of fitting one")
    add("--max-length", type=int, default=1024, help="the longest line to try")
    add("--length-step", type=float, default=1.6, help="the ratio of the lengths that are tried")
    add("--max-shapes", type=int, default=4)
    add("--vocab-size", type=int, default=2000)
    add("--width", type=int, default=64, help="of the model")
    try:
        train(parser.parse_args())
    except ValueError as error:
        raise SystemExit(f"Refused: {error}") from None


if __name__ == "__main__":
    main()

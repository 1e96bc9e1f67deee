"""Train a small Transformer with JAX, on several processes, fed through Grain.

    python examples/train_flax.py                      # 2 processes x 2 CPU devices
    python examples/train_flax.py train.en train.de --pack
    python examples/train_flax.py --checkpoints run/   # stop it, then go on with --processes 1

Without files, it learns to write docstrings for the functions of Python's standard library.
On a cluster, run it on every host with --coordinator, --processes and --process-id.
"""

import os
import socket
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from flax_model import Transformer, train_step
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from launching import launch
from parallel_text import is_shown, load, make_parser

import agnoload as ag
from agnoload.adapters.grain import loader as grain_loader
from agnoload.adapters.jax import loader


def train(args):
    say = print if jax.process_index() == 0 else lambda *_, **__: None
    source, plan = load(args)
    say(plan.report())
    say(f"\n{jax.process_count()} processes x {jax.local_device_count()} devices", flush=True)
    mesh = Mesh(jax.devices(), "data")

    @nnx.jit(out_shardings=NamedSharding(mesh, PartitionSpec()))
    def create():
        model = Transformer(args.vocab_size, width=args.width, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    model, optimizer = create()
    start, manager = 0, None
    if args.checkpoints:
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        manager = ocp.CheckpointManager(args.checkpoints.resolve(), options=options)
        if manager.latest_step() is not None:
            plan, start = restore(manager, plan, (model, optimizer))
            say(f"resuming at step {start}")

    # Every process passes the whole plan. The loader reads only the rows of its own devices.
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    for batch in loader(ag.Batches(source, plan), start, sharding=by_rows, pipeline=grain_loader):
        loss = float(train_step(model, optimizer, batch))
        step = int(batch["step"])
        if is_shown(step, plan):
            say(f"step {step}: loss {loss:.4f}", flush=True)
        if manager and ((step + 1) % args.save_every == 0 or step + 1 == len(plan)):
            save(manager, plan, step + 1, (model, optimizer))
    if manager:
        manager.close()


def save(manager, plan, step, modules):
    """The position in the data is a little JSON, the same on every process."""
    weights, data = ocp.args.StandardSave(nnx.state(modules)), ocp.args.JsonSave(plan.state(step))
    manager.save(step, args=ocp.args.Composite(weights=weights, data=data))


def restore(manager, plan, modules):
    weights, data = ocp.args.StandardRestore(nnx.state(modules)), ocp.args.JsonRestore()
    saved = manager.restore(None, args=ocp.args.Composite(weights=weights, data=data))
    nnx.update(modules, saved.weights)
    return plan.resume(saved.data)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def main():
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--checkpoints", type=Path, help="a folder to save in and to resume from")
    add("--save-every", type=int, default=100, help="steps")
    add("--processes", type=int, default=2)
    add("--cpu-devices", type=int, default=2, help="in each process")
    add("--coordinator", help="HOST:PORT of process 0")
    add("--process-id", type=int)
    args = parser.parse_args()
    if (args.coordinator is None) != (args.process_id is None):
        parser.error("pass --coordinator and --process-id together")
    if args.save_every < 1:
        parser.error("--save-every must be 1 or more")
    if args.coordinator is None and args.processes != 1:
        os.environ["JAX_PLATFORMS"] = "cpu"  # the processes would compete for an accelerator
        launch(args.processes, f"--coordinator={free_address()}")
        return
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator is not None:
        jax.distributed.initialize(
            *(args.coordinator, args.processes, args.process_id),
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    train(args)


if __name__ == "__main__":
    main()

"""One of two JAX processes with two CPU devices each. It reports what it saw, as JSON."""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import agnoload as ag
from agnoload import views
from agnoload.adapters.jax import loader
from tests.adapters import context_parallel
from tests.adapters.runs import ALL_KINDS, KINDS, batches_of, numbered

# Devices 0 and 1 are in the first process. Name: (grid of devices, spec, each process's quarters).
EVERYTHING = [[0, 1, 2, 3]] * 2
LAYOUTS = {
    "data": ([[0], [1], [2], [3]], ["data"], [[0, 1], [2, 3]]),
    "both axes": ([[0, 1], [2, 3]], [("data", "model")], [[0, 1], [2, 3]]),
    "model within a process": ([[0, 1], [2, 3]], ["data"], [[0, 1], [2, 3]]),
    "model spans processes": ([[0, 2], [1, 3]], ["data"], EVERYTHING),
    "rows not contiguous": ([[1], [2], [0], [3]], ["data"], [[0, 2], [1, 3]]),
    "sequence axis": ([[0, 1], [2, 3]], ["data", "model", None], [[0, 1], [2, 3]]),
    "sequence spans processes": ([[0, 2], [1, 3]], ["data", "model"], EVERYTHING),
    "replicated": ([[0, 1], [2, 3]], [], EVERYTHING),
}
# The steps' rows divide by 4, so two microbatches leave two parts.
TWO_PARTS_AT_MOST = {
    "model within a process": [[0, 2], [1, 3]],
    "sequence axis": [[0, 2], [1, 3]],
    "model spans processes": EVERYTHING,
    "replicated": EVERYTHING,
}
LATER_KINDS = [kind for kind in ALL_KINDS if kind not in KINDS]


def sharding_of(layout):
    grid, spec, _ = LAYOUTS[layout]
    mesh = Mesh(np.array(jax.devices())[np.array(grid)], ("data", "model"))
    return NamedSharding(mesh, PartitionSpec(*spec))


def observe(kind, layout, **options):
    def stacked(array):
        count = options.get("microbatches")
        return (
            np.stack(np.split(array, count) if array.ndim else [array] * count) if count else array
        )

    batches, reference, wrong, count = batches_of(kind), batches_of(kind), [], 0
    source = batches.source["web"] if isinstance(batches.source, dict) else batches.source
    source.read.clear()
    for count, batch in enumerate(loader(batches, 1, sharding=sharding_of(layout), **options), 1):
        for name, whole in jax.tree.map(stacked, reference[count]).items():
            pieces = batch[name].addressable_shards
            if batch[name].shape != whole.shape or not all(
                np.array_equal(piece.data, whole[piece.index]) for piece in pieces
            ):
                wrong.append([count, name])
    pieces = {name: array.addressable_data(0).shape for name, array in batch.items()}
    return {"wrong": wrong, "last": count, "read": sorted(source.read), "pieces": pieces}


def error_of(call, *args, **options):
    try:
        call(*args, **options)
    except ValueError as error:
        return str(error)
    return None


def refusal(batches, start_step=0, **options):
    return error_of(loader, batches, start_step, sharding=sharding_of("data"), **options)


def late_refusals(rank):
    """What a running loader says when the processes restore, or change, different things."""
    batches = batches_of("bucket")
    restored, changed = (loader(batches, sharding=sharding_of("data")) for _ in range(2))
    restored.set_state(batches.state(rank))
    other = batches.with_plan(batches.plan.rebudget(at_step=2 + rank, max_tokens=64))
    return {"state": error_of(next, restored), "change": error_of(changed.set_batches, other)}


def with_many_facts(rank):
    """Facts that need a second, larger exchange."""
    source = [{"tokens": [1], **{f"feature {k}": k for k in range(80)}}] * 4
    plan = ag.bucket([1] * 4, max_tokens=4, row_multiple=4)
    return refusal(ag.Batches(source, plan, pad_value={"feature 9": rank}))


def saved_by(primary_host, folder):
    """The step that each process finds in a folder of its own, or in one that both share."""
    import orbax.checkpoint as ocp

    from agnoload.adapters.jax.checkpoint import CheckpointRestore, CheckpointSave

    steps = loader(batches_of("bucket"), 3, sharding=sharding_of("data"))
    hosts = ocp.options.MultiprocessingOptions(primary_host=primary_host)
    options = ocp.CheckpointManagerOptions(multiprocessing_options=hosts, create=False)
    folder.mkdir(exist_ok=True)
    with ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(0, args=ocp.args.Composite(data=CheckpointSave(steps)))
        manager.wait_until_finished()
        return manager.restore(0, args=ocp.args.Composite(data=CheckpointRestore()))["data"]["step"]


def through_pmap(**options):
    """The sum of the targets in each step, by `psum`, and this process's part of the last step."""
    total = jax.pmap(lambda batch: jax.lax.psum(batch["targets"].sum(), "all"), "all")
    sums = []
    for batch in loader(batches_of("pack"), pmap_devices=jax.devices(), **options):
        sums.append(total(batch).tolist())
    return {"sums": sums, "last": {name: array.tolist() for name, array in batch.items()}}


def with_specs():
    """The share of real tokens in each step, by shard_map in jit, on an Explicit mesh."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)

    def share(batch):
        real = (batch["targets_segment_ids"] > 0).sum(axis=(1, 2))
        return (jax.lax.psum(real, mesh.axis_names) / batch["targets_num_tokens"]).sum()

    # JAX 0.7.0 has only the second name.
    with (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh):
        sharding = NamedSharding(mesh, PartitionSpec("data", "model"))
        steps = loader(batches_of("pack"), sharding=sharding, microbatches=2)
        mapped = jax.shard_map(share, in_specs=(steps.partition_specs,), out_specs=PartitionSpec())
        step = jax.jit(mapped, in_shardings=(steps.shardings,))
        return [float(step(batch)) for batch in steps]


def cut_rows(batches, length):
    """The piece that a device has of rows that a pipeline has cut, or the error."""

    def pipeline(local, start):
        return ((batch["targets"][:, :length], batch["step"]) for batch in local[start:])

    steps = loader(batches, sharding=sharding_of("sequence axis"), pipeline=pipeline)
    return error_of(next, steps) or next(steps)[0].addressable_data(0).shape


def sums(layout):
    total = jax.jit(lambda batch: (batch["targets"].sum(), batch["targets_num_tokens"]))
    steps = loader(batches_of("pack"), sharding=sharding_of(layout))
    return [[int(value) for value in total(batch)] for batch in steps]


def weighted(n):
    return {"tokens": np.arange(2 + n % 7) + n, "loss_mask": (np.arange(2 + n % 7) + n) % 3 / 4}


WEIGHTED_PLAN = ag.pack(
    [2 + n % 7 for n in range(60)], max_tokens=128, row_length=8, row_multiple=8
)


def summed_counts():
    """Each step's loss, where only the process that decodes an example knows its mask."""
    from agnoload.adapters import grain

    def decode(line, rng):
        decoded.append(line["n"])
        return weighted(line["n"])

    def loss(batch):
        view = views.next_tokens(batch)
        return view.loss(view.targets)

    def stacked(batch):
        return jax.vmap(loss)(batch).sum()

    def with_shares(batch):
        shares = (batch["tokens"] * batch["loss_mask"] * (batch["tokens_positions"] > 0)).sum(1)
        return shares / batch["loss_mask_num_next_tokens"]

    decoded, found = [], {}
    batches = ag.Batches([{"n": n} for n in range(60)], WEIGHTED_PLAN, augment=decode)
    for name, (layout, step, options) in {
        "replicas": ("model within a process", loss, {}),
        "apart": ("rows not contiguous", loss, {"pipeline": grain.loader}),
        "stacked": ("sequence axis", stacked, {"microbatches": 2}),
    }.items():
        steps = loader(batches, sharding=sharding_of(layout), **options)
        compiled = jax.jit(step, in_shardings=(steps.shardings,))
        found[name] = [float(compiled(batch)) for batch in steps]
    for name, step, count in [("pmap", loss, None), ("stacked pmap", stacked, 2)]:
        mapped = jax.pmap(lambda batch, step=step: jax.lax.psum(step(batch), "all"), "all")
        steps = loader(batches, pmap_devices=jax.devices(), microbatches=count)
        found[name] = [mapped(batch).tolist()[0] for batch in steps]
    steps = loader(batches, sharding=sharding_of("data"), transform=with_shares)
    found["transformed"] = [float(jax.jit(jax.numpy.sum)(shares)) for shares in steps]
    steps = loader(batches, sharding=sharding_of("data"))
    decoded.clear()
    counts = [float(batch["loss_mask_num_next_tokens"]) for batch in steps]
    return {"losses": found, "counts": counts, "decoded": sorted(decoded)}


def main(rank, folder):
    from agnoload.adapters import grain

    bucket = batches_of("bucket")
    longer = ag.Batches(bucket.source, ag.fixed(60, batch_size=4, num_epochs=1 + rank))
    odd = ag.Batches(bucket.source, ag.pack(bucket.source.lengths, max_tokens=68, row_length=17))
    own = NamedSharding(Mesh(jax.local_devices(), "data"), PartitionSpec("data"))
    return {
        "refusals": {
            "order": refusal(batches_of("bucket", reverse=bool(rank))),
            "fixed order": refusal(batches_of("fixed", reverse=bool(rank))),
            "start": refusal(bucket, rank),
            "length": refusal(longer),
            "features": refusal(
                ag.Batches(bucket.source, bucket.plan, features=["label"] if rank else [])
            ),
            "padding": refusal(ag.Batches(bucket.source, bucket.plan, pad_value=rank)),
            "many facts": with_many_facts(rank),
            "data": refusal(numbered(reverse=rank)),
            "masks": refusal(numbered(loss_mask=False if rank else None)),
            "microbatches": refusal(bucket, microbatches=1 if rank else None),
            **late_refusals(rank),
            "one failed": refusal(bucket, 1000 * rank),
        },
        "saved": [saved_by(None, folder / f"own-{rank}"), saved_by(1, folder / "shared")],
        "uneven": error_of(loader, odd, sharding=sharding_of("sequence axis")),
        "cut": [cut_rows(odd, length) for length in (16, 15)],
        "stacked": {
            layout: observe("schedule", layout, microbatches=2) for layout in TWO_PARTS_AT_MOST
        },
        "pmap": [through_pmap(), through_pmap(microbatches=1, scalars=False)],
        "specs": with_specs(),
        "summed": summed_counts(),
        "context": context_parallel.on_two_processes(),
        "alone": len(list(loader(bucket, 2, sharding=own))) if rank else None,
        "runs": {f"{layout}/{kind}": observe(kind, layout) for layout in LAYOUTS for kind in KINDS},
        "later kinds": {kind: observe(kind, "sequence axis") for kind in LATER_KINDS},
        "grain": observe("bucket", "rows not contiguous", pipeline=grain.loader),
        "sums": {layout: sums(layout) for layout in ("data", "model spans processes")},
    }


if __name__ == "__main__":
    rank, result, address = int(sys.argv[1]), Path(sys.argv[2]), f"127.0.0.1:{sys.argv[3]}"
    jax.config.update("jax_num_cpu_devices", 2)
    # JAX has no setting for this, and would listen on the address of the host's name.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = gloo
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    result.write_text(json.dumps(main(rank, result.parent)))

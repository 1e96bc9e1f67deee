"""Run a training example, saving the batch, loss and gradient of every step of every process.

The variables RECORD_EXAMPLE and RECORD_FOLDER say which and where. After step RECORD_HALT, if it is
set, the processes wait to be killed.
"""

import os
import threading
from pathlib import Path

import numpy as np


def save(process, batch, **values):
    folder, step = Path(os.environ["RECORD_FOLDER"]), int(batch["step"])
    arrays = {f"batch.{key}": value for key, value in batch.items()}
    np.savez(folder / f"{process}-{step:03}.npz", **arrays, **values)
    if str(step) == os.environ.get("RECORD_HALT"):
        (folder / f"{process}.halted").touch()
        threading.Event().wait(600)


def record_flax():
    import jax
    import train_flax
    from flax import nnx

    real_step, compiled = train_flax.train_step, []

    def listen(event, _, fun_name=None, **__):
        if event == "/jax/core/compile/backend_compile_duration" and "train_step" in fun_name:
            compiled.append(fun_name)

    def local(array):
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index)
        if array.is_fully_replicated:
            return np.asarray(shards[0].data)
        return np.concatenate([shard.data for shard in shards], axis=1)

    def momentum(optimizer):
        leaves = jax.tree.leaves(nnx.state(optimizer.opt_state[0].mu))
        return np.concatenate([local(leaf).ravel() for leaf in leaves])

    def train_step(model, optimizer, batch):
        before, weight = momentum(optimizer), model.output.kernel[...]
        loss = real_step(model, optimizer, batch)
        # Adam's running mean gives away the very gradient that the compiled step applied.
        gradient = (momentum(optimizer) - 0.9 * before) / 0.1
        assert weight.is_deleted() and jax.typeof(batch["inputs"]).sharding.spec[1] == "data"
        # Rows go first, so that the processes' parts join. Scalars are the same in each microbatch.
        parts = {key: local(value) for key, value in batch.items()}
        rows = {k: v.swapaxes(0, 1) if v.ndim > 1 else v[0] for k, v in parts.items()}
        save(jax.process_index(), rows, loss=local(loss), gradient=gradient, compiled=len(compiled))
        return loss

    jax.monitoring.register_event_duration_secs_listener(listen)
    train_flax.train_step = train_step
    return train_flax


def record_torch():
    import torch
    import train_torch

    real_step = train_torch.train_step

    def train_step(model, optimizer, batch):
        loss = real_step(model, optimizer, batch)
        gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        save(torch.distributed.get_rank(), batch, loss=loss, gradient=gradient)
        return loss

    train_torch.train_step = train_step
    return train_torch


if __name__ == "__main__":
    {"flax": record_flax, "torch": record_torch}[os.environ["RECORD_EXAMPLE"]]().main()

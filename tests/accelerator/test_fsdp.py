"""FSDP and DDP against one process: over NCCL on up to two GPUs, or over gloo on two CPU ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from agnoload.adapters.torch import TokenBatchSampler, loader
from tests.trainers.bigram import loss_share, make_model, make_optimizer, reference_weights
from tests.trainers.ranks import (
    EVERY_EXAMPLE,
    LENGTHS,
    error_of,
    flat,
    ids,
    joined,
    make_batches,
    run_scenarios,
)


def own_mesh():
    kind = "cuda" if dist.get_backend() == "nccl" else "cpu"
    return init_device_mesh(kind, (dist.get_world_size(),))


def train(model, mesh):
    """Three steps, and then the rest from the state, in a second loader."""
    optimizer, seen, device = make_optimizer(model), [], mesh.device_type
    options = {"group": mesh, "num_workers": 1, "pin_memory": device == "cuda"}
    first, second = loader(make_batches(), **options), loader(make_batches(), **options)
    for steps in (first, second):
        steps.load_state_dict(first.state_dict())
        for batch in steps:
            seen.append(ids(batch))
            batch = {key: value.to(device, non_blocking=True) for key, value in batch.items()}
            optimizer.zero_grad()
            (loss_share(model, batch) * mesh.size()).backward()
            optimizer.step()
            if len(seen) == 3:
                break
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return seen, torch.cat([p.detach().flatten() for p in whole]).cpu().numpy()


def with_fsdp(folder):
    mesh, model = own_mesh(), make_model()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return train(model, mesh)


def with_ddp(folder):
    mesh = own_mesh()
    return train(DistributedDataParallel(make_model().to(mesh.device_type)), mesh)


def sampling(folder):
    sampler = TokenBatchSampler(LENGTHS, max_tokens=32)
    other = loader(make_batches(seed=dist.get_rank()), group="world")
    return list(sampler), error_of(list, other)


@pytest.fixture(scope="module")
def results(device, tmp_path_factory):
    # NCCL takes one rank a GPU.
    size, backend = (min(torch.cuda.device_count(), 2), "nccl") if device == "cuda" else (2, "gloo")
    assert size, "torch finds no GPU."
    scenarios = [with_fsdp, with_ddp, sampling]
    return run_scenarios(size, tmp_path_factory.mktemp("fsdp"), scenarios, backend=backend)


@pytest.mark.parametrize("scenario", [with_fsdp, with_ddp])
def test_ranks_train_and_resume_as_one_process(results, scenario):
    seen, trained = zip(*results[scenario], strict=True)
    assert joined(seen) == [ids(batch) for batch in make_batches()]
    for weights in trained:
        np.testing.assert_allclose(weights, reference_weights(make_batches()), atol=1e-4)


def test_the_checks_between_ranks_need_no_device(results):
    seen, errors = zip(*results[sampling], strict=True)
    assert flat(joined(seen)) == EVERY_EXAMPLE
    assert all(("the fingerprint is" in error) == (len(errors) > 1) for error in errors)

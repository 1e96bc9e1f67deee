"""The JAX loader and memory fitting, on all devices of the kind that is present."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agnoload.adapters.jax import loader
from agnoload.adapters.jax_memory import fit_budget, precompile
from agnoload.memory import bucket_options
from tests.memory.runs import bucketed

WEIGHTS = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)


def loss(weights, batch):
    x = weights[batch["tokens"]]
    return jnp.square(jax.nn.softmax(x @ x.mT) @ x).mean()


@pytest.fixture
def sharding(device):
    return NamedSharding(Mesh(jax.devices(device)[:2], "data"), PartitionSpec("data"))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_arrive_on_the_devices_and_may_be_donated(sharding, prefetch):
    batches = bucketed(row_multiple=2, max_shapes=2)
    doubled = jax.jit(lambda tokens: tokens * 2, donate_argnums=0)
    found = []
    for batch in loader(batches, sharding=sharding, prefetch=prefetch):
        assert all(value.devices() == sharding.device_set for value in batch.values())
        found.append(doubled(batch["tokens"]))
    assert [each.tolist() for each in found] == [(b["tokens"] * 2).tolist() for b in batches]


def test_a_fitted_budget_compiles_within_its_limit_and_runs(sharding, device):
    weights = jax.device_put(WEIGHTS, NamedSharding(sharding.mesh, PartitionSpec()))
    setting = {"args": (weights,), "sharding": sharding, "progress": False}
    fit = fit_budget(loss, bucketed(row_multiple=2), limit="1MiB", length_step=64, **setting)
    batches = bucketed(**bucket_options(fit), row_multiple=2, max_shapes=1)
    step = precompile(loss, batches, **setting)
    assert 0 < step.report.peak <= 2**20
    # A GPU reports its own limit, and a CPU none.
    assert (step.report.limit is not None) == (device == "cuda")
    found = [float(step(weights, batch)) for batch in loader(batches, sharding=sharding)]
    np.testing.assert_allclose(found, [jax.jit(loss)(WEIGHTS, b) for b in batches], rtol=0.01)

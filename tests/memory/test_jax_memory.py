import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import agnoload as ag
from agnoload.adapters.jax import loader
from agnoload.adapters.jax_memory import fit_budget, precompile
from agnoload.memory import bucket_options, pack_options
from tests.memory.runs import LENGTHS, SOURCE, bucketed

EVENTS = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: EVENTS.append(name))
WEIGHTS = np.random.default_rng(0).normal(size=(32, 16)).astype(np.float32)


def compilations():
    return EVENTS.count("/jax/core/compile/backend_compile_duration")


def loss(weights, batch):
    x = weights[batch["tokens"]]
    return jnp.square(jax.nn.softmax(x @ x.mT) @ x).mean()


def update(weights, batch):
    return weights - 0.1 * jax.grad(loss)(weights, batch)


def on_mesh(devices):
    mesh = Mesh(jax.devices()[:devices], "data")
    weights = jax.device_put(WEIGHTS.copy(), NamedSharding(mesh, PartitionSpec()))
    return weights, NamedSharding(mesh, PartitionSpec("data"))


def test_training_and_evaluation_compile_nothing_more(capsys):
    weights, sharding = on_mesh(1)
    training, evaluation = bucketed(num_epochs=2), bucketed(max_tokens=900, shuffle=False)
    before, setting = compilations(), {"args": (weights,), "sharding": sharding}
    train = precompile(jax.jit(update, donate_argnums=0), training, **setting)
    evaluate = precompile(loss, evaluation, **setting)
    assert compilations() - before == 6
    assert "3/3" in capsys.readouterr().err
    for batch in loader(training, sharding=sharding):
        weights = train(weights, batch)
    losses = [float(evaluate(weights, batch)) for batch in loader(evaluation, sharding=sharding)]
    assert compilations() - before == 6

    expected, plain = WEIGHTS, jax.jit(update)
    for batch in training:
        expected = plain(expected, batch)
    np.testing.assert_allclose(weights, expected, atol=1e-5)
    assert np.isfinite(losses).all()
    assert [entry.shape for entry in train.report.shapes] == training.plan.shapes
    with pytest.raises(ValueError, match="not compiled"):
        train(weights, evaluation[0])


def test_the_limit_is_held_to_the_byte_and_counts_resident_arrays():
    batches, step = bucketed(max_shapes=1), jax.jit(update)
    stats = step.lower(WEIGHTS, batches[0]).compile().memory_analysis()
    need = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes
    report = precompile(step, batches, args=(WEIGHTS,), limit=need).report
    assert report.peak == need
    assert "100%" in repr(report)
    for options in ({"limit": need - 1}, {"limit": need, "resident": {"momentum": WEIGHTS}}):
        with pytest.raises(ValueError, match="over the limit"):
            precompile(step, batches, args=(WEIGHTS,), **options)


def test_a_resumed_run_compiles_only_what_is_left_for_its_own_call():
    def renamed(batch):
        return {"ids": batch["tokens"]}

    batches = bucketed()
    step = precompile(
        lambda batch, scale: scale * batch["ids"].sum(),
        *(batches, len(batches) - 1),
        args=(2,),
        batch_argnum=0,
        transform=renamed,
    )
    assert len(step.report.shapes) == 1
    assert step(renamed(batches[-1]), 2) == 2 * batches[-1]["tokens"].sum()


def test_a_fitted_budget_passes_the_check_and_twice_as_much_does_not():
    setting = {"args": (WEIGHTS,), "limit": "2MiB", "progress": False}
    before = compilations()
    fit = fit_budget(update, bucketed(), length_step=2, **setting)
    assert compilations() - before == fit["probes"] <= 3 * len(fit["shapes"]) + 2
    assert precompile(update, bucketed(**bucket_options(fit)), **setting).report.peak <= 2**21
    options = pack_options(fit)
    packed = ag.Batches(SOURCE, ag.pack(LENGTHS, **options))
    assert precompile(update, packed, **setting).report.peak > 2**20
    too_much = bucketed(max_tokens=2 * options["max_tokens"]["tokens"], max_shapes=1)
    with pytest.raises(ValueError, match="over the limit"):
        precompile(update, too_much, **setting)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="Pass limit"):
        fit_budget(update, bucketed(), args=(WEIGHTS,))
    with pytest.raises(ValueError, match="tuple"):
        precompile(update, bucketed(), args={"weights": WEIGHTS})
    with pytest.raises(ValueError, match="static"):
        precompile(jax.jit(lambda n, batch: n, static_argnums=0), bucketed(), args=(1,))
    with pytest.raises(ValueError, match="no lengths"):
        fit_budget(update, ag.Batches(SOURCE[:1], ag.fixed(1, batch_size=1)), limit="1GB")


def two_devices():
    peaks, batches = [], bucketed(row_multiple=2, max_tokens=2048, max_shapes=2)
    for devices in (1, 2):
        weights, sharding = on_mesh(devices)
        step = precompile(update, batches, args=(weights,), sharding=sharding)
        before = compilations()
        for batch in loader(batches, sharding=sharding):
            weights = step(weights, batch)
        assert compilations() == before
        peaks.append(step.report.peak)
    assert 0.45 < peaks[1] / peaks[0] < 0.6


def test_memory_is_that_of_one_device(request):
    code = (
        "import jax; jax.config.update('jax_num_cpu_devices', 2); "
        "from tests.memory.test_jax_memory import two_devices; two_devices()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=request.config.rootpath)

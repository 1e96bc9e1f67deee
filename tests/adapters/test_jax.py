import itertools
import threading

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import agnoload as ag
from agnoload.adapters.jax import Placement, loader
from tests.adapters.runs import assert_same, batches_of, survivors, workers


@pytest.fixture
def sharding():
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])
    return jax.NamedSharding(mesh, jax.P("data"))


def test_arrays_are_global_whatever_shard_the_batches_had(sharding):
    steps = list(loader(batches_of("pack", shard=(1, 2)), sharding=sharding))
    assert_same(steps, list(batches_of("pack")))
    assert steps[0]["inputs"].sharding == sharding
    assert steps[0]["step"].sharding.spec == jax.P()


def test_later_steps_are_transferred_while_the_loop_is_busy(sharding):
    reached = threading.Event()

    def pipeline(batches, start_step):
        yield from batches[:2]
        # The second batch has been placed by the time the third is asked for.
        reached.set()
        yield from batches[2:]

    with loader(batches_of("bucket"), sharding=sharding, pipeline=pipeline) as steps:
        next(steps)
        assert reached.wait(60)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_closing_ends_the_threads_and_the_pipeline(sharding, prefetch):
    batches, before = batches_of("rebudgeted"), workers()
    kept = iter(batches)
    with loader(batches, sharding=sharding, pipeline=lambda *_: kept, prefetch=prefetch) as steps:
        next(steps)
    assert not survivors(before)
    assert next(kept, None) is None


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lambda batches, start: batches, "gave step 0 for step 1"),
        (lambda batches, start: batches[start:3], "gave nothing for step 3"),
        (lambda batches, start: itertools.repeat(("text", 2)), "JAX cannot hold"),
        ([], "no function"),
    ],
)
def test_a_pipeline_that_loses_its_place_is_an_error(sharding, pipeline, message):
    with pytest.raises(ValueError, match=message):
        list(loader(batches_of("bucket"), 1, sharding=sharding, pipeline=pipeline))


def test_threads_that_a_pipeline_would_ignore_are_refused(sharding):
    with pytest.raises(ValueError, match="num_threads=4 cannot apply"):
        loader(batches_of("bucket"), sharding=sharding, pipeline=lambda *_: [], num_threads=4)


def test_a_failed_loader_does_not_then_look_finished(sharding):
    steps = loader(batches_of("bucket"), sharding=sharding, pipeline=lambda *_: [])
    with pytest.raises(ValueError):
        next(steps)
    with pytest.raises(RuntimeError, match="has failed"):
        next(steps)


def test_int64_is_narrowed_only_where_no_value_changes(sharding):
    def first(key):
        batches = ag.Batches([{"key": key}], ag.fixed(1, batch_size=1))
        return next(loader(batches, sharding=sharding))["key"].tolist()

    assert first(2**31 - 1) == [2**31 - 1]
    with pytest.raises(ValueError, match=r"'key' holds 2147483648.*jax_enable_x64"):
        first(2**31)
    jax.config.update("jax_enable_x64", True)
    try:
        assert first(2**40) == [2**40]
    finally:
        jax.config.update("jax_enable_x64", False)


def test_ids_beyond_int32_are_refused_before_the_first_step(sharding):
    class Huge:
        def __len__(self):
            return 10**10

        def __getitem__(self, index):
            return {"label": 1}

    batches = ag.Batches(Huge(), ag.fixed(10**10, batch_size=4, shuffle=False))
    with pytest.raises(ValueError, match="'example_ids' needs int64"):
        loader(batches, sharding=sharding)


def test_text_and_other_shardings_are_refused_with_the_way_out(sharding):
    with pytest.raises(ValueError, match="NamedSharding"):
        loader(batches_of("bucket"), sharding=jax.P("data"))
    with pytest.raises(ValueError, match=r"'title'.*features="):
        Placement(batches_of("bucket"), sharding).put({"title": np.array(["a"])})


def test_a_step_compiled_for_dummies_takes_every_real_batch(sharding):
    batches = batches_of("schedule")
    placement = Placement(batches, sharding)
    count = jax.jit(lambda batch: (batch["targets_segment_ids"] > 0).sum())
    compiled = {
        (dummy["inputs"].shape, dummy["targets"].shape): count.lower(
            placement.specs(dummy)
        ).compile()
        for dummy in placement.batches.dummies()
    }
    for batch in loader(batches, sharding=sharding):
        step = compiled[batch["inputs"].shape, batch["targets"].shape]
        assert step(batch) == batch["targets_num_tokens"]


def test_the_state_lives_in_an_orbax_checkpoint(sharding, tmp_path):
    batches = batches_of("rebudgeted")
    with ocp.CheckpointManager(tmp_path) as manager:
        for batch in itertools.islice(loader(batches, sharding=sharding), 5):
            step = int(batch["step"]) + 1
        state = ocp.args.JsonSave(batches.plan.state(step))
        model = ocp.args.StandardSave({"seen": batch["targets"]})
        manager.save(step, args=ocp.args.Composite(model=model, data=state))
    with ocp.CheckpointManager(tmp_path) as manager:
        wanted = ocp.args.Composite(data=ocp.args.JsonRestore())
        saved = manager.restore(manager.latest_step(), args=wanted)["data"]
    plan, start = batches_of("bucket").plan.resume(saved)
    assert (plan.fingerprint, start) == (batches.plan.fingerprint, 5)
    with pytest.raises(ValueError, match="lengths differ"):
        batches_of("bucket", reverse=True).plan.resume(saved)

"""The JAX loader in the loops that people write. test_jax_hosts.py has them on several devices."""

import json
import typing

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import agnoload as ag
from agnoload.adapters.jax import loader
from agnoload.adapters.jax.checkpoint import CheckpointRestore, CheckpointSave
from agnoload.adapters.jax_memory import fit_budget, precompile
from tests.adapters.runs import assert_same, batches_of, survivors, workers


@pytest.fixture
def sharding():
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])
    return jax.NamedSharding(mesh, jax.P("data"))


def mapped(function):
    return lambda batches, start: map(function, batches[start:])


def test_the_step_and_state_are_of_the_batch_consumed_and_need_no_transfer(sharding):
    batches = batches_of("rebudgeted")
    steps = loader(batches, 2, sharding=sharding, prefetch=3)
    assert steps.next_step == 2 and batches.resume(steps.get_state())[1] == 2
    for number, batch in enumerate(steps, 2):
        for array in batch.values():
            array.delete()
        assert (steps.step, steps.next_step) == (number, number + 1)
        assert steps.get_state() == batches.state(number + 1)
    assert steps.next_step == len(batches)


def test_a_step_may_donate_its_batch_and_the_source_is_untouched(sharding):
    def twice(batch):
        return {**batch, "again": batch["targets"]}

    spoil = jax.jit(lambda batch: jax.tree.map(lambda array: array + 1, batch), donate_argnums=0)
    batches = batches_of("pack")
    kept = [twice(batch) for batch in batches]
    steps = loader(batches, sharding=sharding, pipeline=lambda *_: kept)
    for expected, batch in zip(batches, steps, strict=True):
        np.testing.assert_array_equal(spoil(batch)["again"], expected["targets"] + 1)
        assert batch["targets"].is_deleted()
    assert_same(kept, [twice(batch) for batch in batches])
    assert steps.shardings["again"] == sharding


@pytest.mark.parametrize("pipeline", [None, mapped(dict)])
def test_a_state_brings_back_the_step_and_the_changes(sharding, pipeline):
    batches, before = batches_of("rebudgeted"), workers()
    steps = loader(batches_of("bucket"), sharding=sharding, pipeline=pipeline)
    next(steps)
    steps.set_state(json.loads(json.dumps(batches.state(4))))
    assert (len(steps), steps.batches.plan) == (len(batches) - 4, batches.plan)
    with pytest.raises(ValueError, match="lengths differ"):
        steps.set_state(batches_of("bucket", reverse=True).state(1))
    assert_same(steps, batches[4:])
    assert not survivors(before)


def test_a_pipeline_that_cannot_start_again_leaves_the_loader_as_it_was(sharding):
    batches = batches_of("bucket")
    steps = loader(batches, sharding=sharding, pipeline=lambda local, start: {0: local}[start])
    next(steps)
    with pytest.raises(KeyError):
        steps.set_state(batches.state(3))
    assert_same(steps, batches[1:])


def test_a_failed_step_is_tried_again_from_the_state(sharding):
    batches = batches_of("bucket")
    batches.source.spoiled, batches.source.error = {int(batches.plan[1].indices[0])}, OSError
    steps = loader(batches, sharding=sharding)
    with pytest.raises(OSError, match="on fire"):
        list(steps)
    batches.source.spoiled = set()
    steps.set_state(steps.get_state())
    assert_same(steps, batches[1:])


def test_a_changed_plan_is_taken_at_the_step_reached_and_a_changed_past_is_refused(sharding):
    batches, changed = batches_of("bucket"), batches_of("rebudgeted")
    steps = loader(batches, sharding=sharding, prefetch=4)
    seen = [next(steps) for _ in range(3)]
    with pytest.raises(ValueError, match="step 2"):
        steps.set_batches(batches.with_plan(batches.plan.rebudget(at_step=2, max_tokens=64)))
    with pytest.raises(ValueError, match=r"Batches\(source, plan\)"):
        steps.set_batches(changed.plan)
    steps.set_batches(changed)
    assert len(steps) == len(changed)
    assert_same([*seen, *steps], list(changed))
    with pytest.raises(ValueError, match="step 3"):
        steps.set_batches(batches)


@pytest.mark.parametrize("save", [CheckpointSave, lambda s: ocp.args.JsonSave(s.get_state())])
def test_a_checkpoint_manager_saves_and_restores_the_loader(sharding, save, tmp_path):
    batches = batches_of("rebudgeted")
    steps = loader(batches, 3, sharding=sharding)
    with ocp.CheckpointManager(tmp_path) as manager:
        model = ocp.args.StandardSave({"seen": next(steps)["targets"]})
        manager.save(steps.next_step, args=ocp.args.Composite(model=model, data=save(steps)))
        next(steps)  # while the checkpoint is being written
    fresh = loader(batches_of("bucket"), sharding=sharding)
    with ocp.CheckpointManager(tmp_path) as manager:
        restored = manager.restore(4, args=ocp.args.Composite(data=CheckpointRestore(fresh)))
    assert restored.data is fresh
    assert_same(fresh, batches[4:])
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.restore(4).data == batches.state(4)
    with pytest.raises(ValueError, match=r"grain\.checkpoint"):
        CheckpointSave(iter(batches))


def test_orbax_v1_takes_the_loader_as_a_checkpointable(sharding, tmp_path):
    from orbax.checkpoint import v1

    batches = batches_of("rebudgeted")
    steps, fresh = (loader(each, sharding=sharding) for each in (batches, batches_of("bucket")))
    next(steps)
    response = v1.save_checkpointables_async(tmp_path / "saved", {"data": steps})
    next(steps)
    response.result()
    v1.load_checkpointables(tmp_path / "saved", {"data": fresh})
    assert_same(fresh, batches[1:])


@pytest.mark.parametrize("kind", ["pack", "schedule", "fixed"])
def test_a_scan_over_microbatches_sees_every_token_once(sharding, kind):
    @jax.jit
    def share(batch):
        def add(total, part):
            return total + (part["targets_segment_ids"] > 0).sum() / part["targets_num_tokens"], ()

        return jax.lax.scan(add, 0.0, batch)[0]

    batches = batches_of(kind)
    step = precompile(share, batches, sharding=sharding, microbatches=2, progress=False)
    for batch, whole in zip(
        loader(batches, sharding=sharding, microbatches=2), batches, strict=True
    ):
        assert step(batch) == pytest.approx(1)
        for name, array in whole.items():
            stacked = np.split(array, 2) if array.ndim else [array] * 2
            np.testing.assert_array_equal(batch[name], np.stack(stacked), name, strict=True)


def test_without_scalars_one_sharding_fits_the_whole_batch(sharding):
    batches = batches_of("pack")
    steps = loader(batches, sharding=sharding, scalars=False)
    assert_same(steps, [{k: v for k, v in batch.items() if v.ndim} for batch in batches])
    assert set(steps.shardings.values()) == {sharding} and steps.step == len(batches) - 1


class Example(typing.NamedTuple):
    x: dict
    y: tuple


def test_a_pipeline_may_give_any_pytree(sharding):
    def nest(batch):
        return Example({"inputs": batch["inputs"]}, (batch["label"], [None, batch["step"]]))

    batches = batches_of("bucket")
    steps = loader(batches, 1, sharding=sharding, pipeline=mapped(nest))
    rows, scalar = jax.P("data"), jax.P()
    assert steps.partition_specs == Example({"inputs": rows}, (rows, [None, scalar]))
    assert steps.next_step == 1
    for found, batch in zip(steps, batches[1:], strict=True):
        jax.tree.map(np.testing.assert_array_equal, found, nest(batch))
    bare = next(loader(batches, sharding=sharding, pipeline=mapped(nest), scalars=False))
    assert bare.y[1] == [None, None]
    with pytest.raises(ValueError, match="No step is left"):
        _ = loader(batches, len(batches), sharding=sharding, pipeline=mapped(nest)).shardings


def test_a_list_of_numbers_in_a_dict_is_one_array(sharding):
    pipeline = mapped(lambda batch: {"inputs": batch["inputs"].tolist()})
    batch = next(loader(batches_of("bucket"), sharding=sharding, pipeline=pipeline))
    np.testing.assert_array_equal(batch["inputs"], batches_of("bucket")[0]["inputs"])


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_follow_the_x64_setting_of_the_loop(sharding, prefetch):
    source = [
        {"weight": np.float64(1 / 3), "key": np.int64(2 ** (40 * (n == 3)))} for n in range(5)
    ]
    batches = ag.Batches(source, ag.fixed(5, batch_size=1, shuffle=False))
    steps = loader(batches, sharding=sharding, prefetch=prefetch)
    # Before JAX 0.8, it was in jax.experimental.
    enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
    with enable_x64(True):
        assert next(steps)["weight"].tolist() == [1 / 3]
    assert [next(steps)["weight"].dtype for _ in range(2)] == [np.float32] * 2
    with enable_x64(True):
        assert [batch["key"].tolist() for batch in steps] == [[2**40], [1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 0}, "microbatches=0"),
        ({"microbatches": 3}, "row_multiple=3"),
        ({"scalars": "no"}, "scalars='no'"),
        ({"pmap_devices": [0]}, "not both"),
        ({"pmap_devices": 2, "sharding": None}, r"jax\.devices\(\)"),
        ({"sharding": None}, "NamedSharding"),
    ],
)
def test_bad_layouts_are_refused(sharding, options, message):
    with pytest.raises(ValueError, match=message):
        loader(batches_of("bucket"), **{"sharding": sharding, **options})


@pytest.mark.parametrize("kind", ["remixed", "lengthened", "augmented"])
def test_a_step_is_precompiled_for_all_that_a_changed_plan_holds(sharding, kind):
    batches = batches_of(kind)
    step = precompile(lambda b: b["targets"].sum(), batches, sharding=sharding, progress=False)
    sums = [step(batch) for batch in loader(batches, sharding=sharding)]
    assert sums == [batch["targets"].sum() for batch in batches]
    assert [entry.shape for entry in step.report.shapes] == batches.plan.shapes


def test_a_budget_is_fitted_for_chunks_in_microbatches(sharding):
    def step(batch):
        return jax.lax.map(lambda part: jnp.sort(part["targets"][..., None] * np.ones(64)), batch)

    draft, setting = batches_of("chunk"), {"sharding": sharding, "microbatches": 2}
    setting |= {"limit": "100KiB", "progress": False}
    fit = fit_budget(step, draft, **setting)
    lengths = {"targets": draft.source.lengths["targets"]}

    def precompiled(max_tokens):
        plan = ag.chunk(lengths, max_tokens=max_tokens, row_length=10, overlap=1, row_multiple=4)
        return precompile(step, draft.with_plan(plan), **setting)

    rows = fit["shapes"][-1]["rows"]
    assert rows > 8 and precompiled(rows * 10).report.shapes[0].shape == {"targets": (rows, 10)}
    with pytest.raises(ValueError, match="100"):
        precompiled((rows + 8) * 10)


def test_the_memory_kind_of_the_sharding_is_kept(sharding):
    on_host = sharding.with_memory_kind("pinned_host")
    steps = loader(batches_of("pack"), sharding=on_host)
    told = steps.shardings
    for key, array in next(steps).items():
        assert array.sharding.memory_kind == told[key].memory_kind == "pinned_host"


def test_layouts_that_place_nothing_are_refused(sharding):
    auto = jax.sharding.Mesh(jax.devices()[:1], "data")
    stacking = mapped(lambda batch: ag.views.stack_microbatches(batch, 1))
    for options, message in [
        ({"sharding": jax.NamedSharding(auto.abstract_mesh, jax.P("data"))}, "mesh of devices"),
        ({"sharding": jax.NamedSharding(auto, jax.P("data", jax.P.UNCONSTRAINED))}, "None for"),
        ({"pmap_devices": jax.devices()[:1] * 2}, "repeats a device"),
        ({"sharding": sharding, "pipeline": stacking}, "microbatches= to the loader"),
    ]:
        with pytest.raises(ValueError, match=message):
            next(loader(batches_of("pack"), **options))

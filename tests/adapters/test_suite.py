"""What every adapter promises, for every kind of plan."""

import functools
import importlib
import json
import subprocess
import sys
import traceback

import ml_dtypes
import numpy as np
import pytest

import agnoload as ag
from tests.adapters.runs import (
    ALL_KINDS,
    CHANGES,
    assert_same,
    batches_of,
    survivors,
    with_counts,
    workers,
)

FRAMEWORKS = ["grain", "tf", "torch", "jax"]
STATE_METHODS = ("get_state", "set_state")


def load(framework, batches, start_step=0, **options):
    adapter = importlib.import_module(f"agnoload.adapters.{framework}")
    if framework == "jax":
        import jax

        mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
        options["sharding"] = jax.NamedSharding(mesh, jax.P("data"))
    return adapter.loader(batches, start_step, **options)


def as_given_by(framework, batches):
    """Whole steps. The PyTorch and JAX loaders add the counts that they lack."""
    return with_counts(batches) if framework in ("torch", "jax") else list(batches)


def through_grain(batches, start_step):
    return load("grain", batches, start_step, num_threads=2)


PARALLEL = {
    "grain-threads": functools.partial(load, "grain", num_threads=3),
    "tf-threads": functools.partial(load, "tf", num_threads=3),
    "torch-workers": functools.partial(load, "torch", num_workers=2),
    "jax-threads": functools.partial(load, "jax", num_threads=3),
    "jax-grain": functools.partial(load, "jax", pipeline=through_grain),
}
DEFAULT = {name: functools.partial(load, name) for name in FRAMEWORKS}
INLINE = {
    f"{name}-inline": functools.partial(load, name, prefetch=0) for name in ("grain", "tf", "jax")
}


def over(loaders):
    return pytest.mark.parametrize("loader", loaders.values(), ids=loaders)


every_loader = over(DEFAULT | PARALLEL | INLINE)
every_kind = pytest.mark.parametrize("kind", ALL_KINDS)


@every_kind
@over(DEFAULT)
def test_any_start_gives_the_same_values_and_an_exact_length(loader, kind):
    batches = batches_of(kind)
    expected = as_given_by(loader.args[0], batches)
    for start in range(len(batches) + 1):
        steps = loader(batches, start)
        assert len(steps) == len(batches) - start
        assert_same(steps, expected[start:])


@every_kind
@over(PARALLEL | INLINE)
def test_prefetching_keeps_values_and_order(loader, kind):
    batches = batches_of(kind)
    assert_same(loader(batches, 1), as_given_by(loader.args[0], batches)[1:])


@every_loader
def test_the_end_is_a_start(loader):
    batches = batches_of("bucket")
    assert list(loader(batches, len(batches))) == []


@every_kind
@pytest.mark.parametrize("framework", ["grain", "tf", "torch"])
def test_a_host_gets_its_shard(framework, kind):
    batches = batches_of(kind, shard=(1, 2))
    assert_same(load(framework, batches), list(batches))


@every_kind
@pytest.mark.parametrize("number", range(4), ids=FRAMEWORKS)
def test_a_run_resumes_in_another_framework_and_reads_no_earlier_data(number, kind):
    batches = batches_of(kind)
    steps = iter(load(FRAMEWORKS[number - 1], batches))
    before = [next(steps) for _ in range(4)]
    saved = json.dumps(batches.plan.state(int(before[-1]["step"]) + 1))

    # A change comes back with the state.
    fresh = batches_of(kind, changed=False)
    resumed, start = fresh.resume(json.loads(saved))
    plan = resumed.plan
    parts = list(fresh.source.values()) if isinstance(fresh.source, dict) else [fresh.source]
    for part in parts:
        part.read.clear()
    assert_same(before, as_given_by(FRAMEWORKS[number - 1], batches)[:4])
    assert_same(
        load(FRAMEWORKS[number], resumed, start), as_given_by(FRAMEWORKS[number], batches)[4:]
    )
    read = {index + len(parts[0]) * k for k, part in enumerate(parts) for index in part.read}
    assert read == {index for step in plan[start:] for index in step.indices.tolist()}


@pytest.mark.parametrize("kind", CHANGES)
@pytest.mark.parametrize("framework", ["grain", "torch", "jax"])
def test_a_running_loader_takes_a_change_and_its_own_state_brings_it_back(framework, kind):
    def start():
        """What holds the position, and its iterator."""
        steps = load(framework, batches_of(kind, changed=False))
        iterator = iter(steps)
        return steps if framework == "torch" else iterator, iterator

    save, restore = ("state_dict", "load_state_dict") if framework == "torch" else STATE_METHODS
    expected, (holder, steps) = list(batches_of(kind)), start()
    seen = [next(steps) for _ in range(3)]
    holder.set_batches(batches_of(kind))
    seen.append(next(steps))
    state = json.dumps(getattr(holder, save)())
    assert_same([*seen, *steps], expected)
    holder, _ = start()
    getattr(holder, restore)(json.loads(state))
    assert_same(holder, expected[4:])


@every_loader
@pytest.mark.parametrize("error", [OSError, IndexError, StopIteration])
def test_an_error_in_the_source_arrives_at_its_step_with_its_cause(loader, error):
    batches = batches_of("bucket")
    batches.source.spoiled, batches.source.error = {int(batches.plan[3].indices[0])}, error
    seen = []
    with pytest.raises(Exception) as caught:
        for batch in loader(batches):
            seen.append(int(batch["step"]))
    assert seen == [0, 1, 2]
    story = "".join(traceback.format_exception(caught.value))
    assert error.__name__ in story and "the disk is on fire" in story
    assert "step 3" in story.lower() and "generator raised" not in str(caught.value)


@over(DEFAULT)
@pytest.mark.parametrize("dtype", ["bool", "float16", "bfloat16", "float8_e4m3fn"])
def test_features_keep_their_types(loader, dtype):
    one = np.ones((), getattr(ml_dtypes, dtype, dtype))
    source = [{"tokens": [1] * n, "frames": np.full((n, 2), one), "flag": one} for n in (1, 3)]
    (batch,) = loader(ag.Batches(source, ag.bucket([1, 3], max_tokens=6, max_shapes=1)))
    for name, total in {"frames": 8, "flag": 2}.items():
        values = batch[name].float() if hasattr(batch[name], "float") else batch[name]
        assert dtype in str(batch[name].dtype) and np.asarray(values).astype(float).sum() == total


@every_loader
@pytest.mark.parametrize("taken", [0, 1])
def test_nothing_outlives_an_abandoned_loader(loader, taken):
    batches, before = batches_of("rebudgeted"), workers()
    steps = iter(loader(batches))
    for _ in range(taken):
        next(steps)
    del steps
    assert not survivors(before)
    assert len(batches.source.read) < len(batches.source)


@over(DEFAULT)
@pytest.mark.parametrize("start", [-1, 1000, 1.5, None])
def test_a_start_outside_the_plan_is_refused(loader, start):
    with pytest.raises(ValueError, match="start_step"):
        loader(batches_of("bucket"), start)


@pytest.mark.parametrize("framework", ["grain", "tf", "torch"])
def test_hosts_that_cannot_share_earlier_steps_must_start_after_them(framework):
    whole = batches_of("bucket")
    plan = whole.plan.rebudget(at_step=3, row_multiple=3)
    batches = ag.Batches(whole.source, plan, shard=(2, 3))
    assert_same(load(framework, batches, 3), batches[3:])
    with pytest.raises(ValueError, match="3"):
        load(framework, batches)


@pytest.mark.parametrize("framework", ["grain", "tf", "jax"])
def test_bad_arguments_are_refused(framework):
    batches = batches_of("bucket")
    with pytest.raises(ValueError, match=r"Batches\(source, plan\)"):
        load(framework, batches.plan)
    for option in ("num_threads", "prefetch"):
        with pytest.raises(ValueError, match=option):
            load(framework, batches, **{option: -1})


def test_a_missing_framework_names_its_extra():
    program = f"""
import importlib, sys
sys.modules.update(dict.fromkeys(["grain", "tensorflow", "torch", "jax"]))
for name in {FRAMEWORKS}:
    try:
        importlib.import_module("agnoload.adapters." + name)
    except ModuleNotFoundError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    for name, line in zip(FRAMEWORKS, lines, strict=True):
        assert f"agnoload[{name}]" in line

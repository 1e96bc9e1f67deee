"""What every adapter promises, for every kind of plan."""

import functools
import importlib
import json
import subprocess
import sys
import time
import traceback
from itertools import islice

import ml_dtypes
import numpy as np
import pytest

import agnoload as ag
from tests.adapters.runs import (
    ALL_KINDS,
    CHANGES,
    assert_same,
    batches_of,
    numbered,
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


@over(DEFAULT | PARALLEL)
def test_a_concatenated_file_of_billions_is_served(loader, tmp_path):
    tokens = np.random.default_rng(0).integers(1, 6, 400, dtype=np.uint16)
    with (tmp_path / "big.bin").open("wb") as file:
        for place in (0, 2**33):
            file.seek(place)
            file.write(tokens.tobytes())
    source = ag.open_source(tmp_path / "big.bin", dtype="uint16", concatenate=True, split_at=2)
    plan = ag.chunk(source.lengths, max_tokens=64, row_length=16, shuffle=False)
    batches, start = ag.Batches(source, plan), len(plan) - 5
    expected = batches[start:]
    assert expected[0]["example_starts"][0, 0] > 2**32
    assert expected[0]["tokens_segment_ids"].max() > 1
    for batch in expected if loader.args[0] == "jax" else ():
        del batch["example_starts"]  # JAX has no int64 by default.
    assert_same(loader(batches, start), expected)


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
    if framework == "jax":
        with pytest.raises(ValueError, match="num_threads=3 cannot apply"):
            load(framework, batches, num_threads=3, pipeline=through_grain)
        with pytest.raises(ValueError, match="not callable"):
            load(framework, batches, transform="hf")


class Saved:
    """A loader of one kind, with its own way to save a place and to go back to one."""

    def __init__(self, kind, batches, folder):
        self.kind, self.path = kind, str(folder / "saved")
        self.holder = self.steps = self.build(kind.split()[0], batches)
        if "torch" not in kind and "sampler" not in kind:
            is_numpy = kind == "tf numpy"
            self.holder = self.steps = (
                self.steps.as_numpy_iterator if is_numpy else self.steps.__iter__
            )()

    @staticmethod
    def build(name, batches):
        if name == "dataset":
            steps = importlib.import_module("agnoload.adapters.grain").dataset(batches)
            return steps.map(dict).to_iter_dataset()
        if name == "sampler":
            from agnoload.adapters.torch import TokenBatchSampler

            options = {"seed": batches.plan.outline.seed}
            options["accept_other_data"] = batches._accepts_other_data
            sampler = TokenBatchSampler([4] * 40, max_tokens=16, **options)
            return sampler.loader(batches.source["a"], collate_fn=collated)
        return load(name, batches)

    def save(self):
        if "tf" in self.kind:
            return (
                importlib.import_module("tensorflow")
                .train.Checkpoint(a=self.holder)
                .write(self.path)
            )
        if "dcp" in self.kind:
            return distributed_checkpoint().save({"a": self.holder}, checkpoint_id=self.path)
        save = getattr(self.holder, "state_dict", None) or self.holder.get_state
        return json.dumps(save())

    def restore(self, state):
        if "tf" in self.kind:
            checkpoint = importlib.import_module("tensorflow").train.Checkpoint(a=self.holder)
            checkpoint.read(self.path).assert_consumed()
        elif "dcp" in self.kind:
            distributed_checkpoint().load({"a": self.holder}, checkpoint_id=self.path)
        else:
            restore = getattr(self.holder, "load_state_dict", None) or self.holder.set_state
            restore(json.loads(state))
        return self.steps


def distributed_checkpoint():
    return importlib.import_module("torch.distributed.checkpoint")


def collated(examples):
    return {"tokens": np.stack([example["tokens"] for example in examples])}


def tokens(steps):
    return [np.asarray(batch["tokens"]).tolist() for batch in steps]


def ids(steps):
    return [np.asarray(batch["example_ids"]).tolist() for batch in steps]


PLAN_HOLDERS = [*FRAMEWORKS, "torchdata", "torch dcp", "dataset", "tf numpy"]
no_group = pytest.mark.filterwarnings("ignore:torch.distributed is")


@no_group
@pytest.mark.parametrize("kind", [*PLAN_HOLDERS, "sampler", "sampler dcp"])
def test_a_loaders_own_state_names_the_plan_and_the_data(kind, tmp_path):
    expected, run = (
        tokens(Saved(kind, numbered(), tmp_path).steps),
        Saved(kind, numbered(), tmp_path),
    )
    list(islice(run.steps, 3))
    state = run.save()
    others = {"seed was 0": numbered(seed=1), "other content": numbered(reverse=True)}
    if "sampler" not in kind:
        others["other masks"] = numbered(loss_mask=False)
    for named, other in others.items():
        with pytest.raises(ValueError, match=named):
            Saved(kind, other, tmp_path).restore(state)
    assert tokens(Saved(kind, numbered(), tmp_path).restore(state)) == expected[3:]
    accepted = Saved(kind, numbered(reverse=True, accept_other_data=True), tmp_path)
    assert tokens(accepted.restore(state)) == (39 - np.array(expected[3:])).tolist()


@no_group
@pytest.mark.parametrize("kind", PLAN_HOLDERS)
def test_a_change_may_be_added_after_a_state_but_not_before_it(kind, tmp_path):
    def changed(at_step):
        plan = numbered().plan.skip(at_step=1, steps=1).rebudget(at_step=at_step, max_tokens=32)
        return numbered().with_plan(plan)

    run = Saved(kind, numbered().with_plan(numbered().plan.skip(at_step=1, steps=1)), tmp_path)
    list(islice(run.steps, 2))
    state = run.save()
    assert ids(Saved(kind, changed(8), tmp_path).restore(state)) == ids(changed(8)[2:])
    with pytest.raises(ValueError, match="changes its budget at step 1"):
        Saved(kind, changed(1), tmp_path).restore(state)
    if "tf" in kind:  # A data set cannot be changed.
        with pytest.raises(ValueError, match="BatchesState"):
            Saved(kind, numbered(), tmp_path).restore(state)
    else:
        assert ids(Saved(kind, numbered(), tmp_path).restore(state)) == ids(run.holder.batches[2:])


def test_the_keys_of_a_state_never_vary():
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    from agnoload.adapters.torch import TokenBatchSampler

    def keys(*states):
        return {tuple(flatten_state_dict(state)[0]) for state in states}

    plan, batches = numbered().plan, numbered()
    changed = plan.skip(at_step=1, steps=1).remix(at_step=2, weights=[1, 1], add={"b": [4]})
    steps = load("torch", batches, microbatches=2)
    next(iter(steps))
    assert len(keys(plan.state(0), changed.state(3), batches.state(1), steps.state_dict())) == 1
    one, two = (TokenBatchSampler([4] * 40, max_tokens=8, rank=0, world_size=n) for n in (1, 2))
    list(islice(one, 3))
    two.load_state_dict(one.state_dict())
    assert len(keys(one.state_dict(), two.state_dict())) == 1


@pytest.mark.parametrize("framework", ["grain", "torch", "torchdata", "jax"])
def test_a_running_loader_refuses_other_data(framework):
    steps = load(framework, numbered())
    with pytest.raises(ValueError, match="other content"):
        (iter(steps) if framework == "grain" else steps).set_batches(numbered(reverse=True))


@every_loader
@pytest.mark.parametrize("counted", [False, True])
def test_a_pass_after_a_finished_one_is_whole(loader, counted):
    batches = numbered()
    steps = loader(batches, 7)
    assert ids(islice(steps, 3) if counted else steps) == ids(batches[7:])
    assert ids(steps) == ids(batches) and len(steps) == 10


def test_what_is_made_from_a_loader_has_whole_later_passes_too():
    for steps in (load(framework, numbered(), 7).map(dict) for framework in ("grain", "tf")):
        assert [len(ids(steps)) for _ in range(3)] == [3, 10, 10]


@pytest.mark.parametrize("framework", ["torch", "torchdata", "grain", "tf"])
@pytest.mark.parametrize("step", [2, 9])
def test_a_place_survives_a_look_and_set_epoch(framework, step):
    batches = numbered()
    steps = load(framework, batches, 0 if "torch" in framework else step)
    if "torch" in framework:
        steps.load_state_dict(batches.state(step))
    for epoch in range(2):
        assert ids([next(iter(steps))]) == ids([batches[step]])
        getattr(steps, "set_epoch", int)(epoch)
    assert ids(steps) == ids(batches[step:])


@every_loader
def test_stats_are_plain_numbers_that_say_where_the_time_went(loader):
    def slow(example, rng):
        time.sleep(0.001)
        return example

    steps = loader(numbered(augment=slow))
    assert not any(steps.stats().values())
    assert len(ids(steps)) == 10
    stats = json.loads(json.dumps(steps.stats()))
    assert (stats["batches"], stats["bytes_fetched"], stats["retries"]) == (10, 0, 0)
    assert stats["wait_seconds"] > 0 and stats["read_seconds"] > 0.004
    assert (stats["transfer_seconds"] > 0) == ("torch" in loader.args or "jax" in loader.args)


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_transform_gets_numpy_batches_with_their_counts(framework, options):
    def share(batch):
        assert isinstance(batch["targets"], np.ndarray)
        weights = batch["targets_loss_mask"]
        return (batch["targets"][:, 1:], {"share": weights / batch["weights_num_tokens"]})

    batches = batches_of("augmented")
    total = sum(
        float(each["share"].sum())
        for _, each in load(framework, batches, transform=share, **options)
    )
    assert total == pytest.approx(len(batches))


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

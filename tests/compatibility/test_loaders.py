"""What each adapter of a release saved resumes onto the batches that were to follow.

The program is the same before and after the upgrade, so a mixture is built under today's default
ordering, and the saved state alone must take it back to the first.
"""

import copy
import json
import shutil
import warnings
from types import SimpleNamespace

import pytest

import agnoload as ag
from tests.compatibility import runs
from tests.compatibility.cases import GOLDEN, golden

LOADERS = golden("loaders") | golden("4c63ed1/loaders")
NO_WARNING = pytest.mark.filterwarnings("error::UserWarning", "ignore:'set_vital' is deprecated")
STORED = pytest.param(runs.STORED, marks=NO_WARNING)
every_release = pytest.mark.parametrize("kind", [*runs.KINDS, STORED])
second_release = pytest.mark.parametrize("kind", [STORED])


def rest(kind, plan, step):
    batches = ag.Batches(runs.batches(kind).source, plan)
    return runs.marks(batches[number] for number in range(step, len(batches)))


@every_release
def test_a_plan_state(kind):
    plan, step = runs.batches(kind).plan.resume(LOADERS[kind]["plan"])
    assert rest(kind, plan, step) == LOADERS[kind]["batches"]


@every_release
@pytest.mark.parametrize("name", runs.TORCH_LOADERS)
def test_a_torch_loader_state(kind, name):
    loader = runs.TORCH_LOADERS[name](kind)
    loader.load_state_dict(LOADERS[kind][name])
    first = runs.marks([next(iter(loader))])
    # The state that the upgraded run saves must keep to the old order too.
    again = runs.TORCH_LOADERS[name](kind)
    again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert first + runs.marks(again) == LOADERS[kind]["batches"]


def through_a_distributed_checkpoint(state, holder, folder):
    """A release saved what `state_dict` gave, so its golden has the keys of its checkpoints."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):  # of having no process group
        dcp.save({"app": {"data": state}}, checkpoint_id=folder)
        app = SimpleNamespace(
            state_dict=lambda: {"data": holder.state_dict()},
            load_state_dict=lambda found: holder.load_state_dict(found["data"]),
        )
        dcp.load({"app": app}, checkpoint_id=folder)
    return holder


@pytest.mark.parametrize("kind", ["plain", runs.STORED])
def test_a_distributed_checkpoint(kind, tmp_path):
    state = LOADERS[kind]["torch"]
    if "tables" not in state:  # As the second release wrote it for a list.
        state = runs.batches(kind).plan.state(state["step"])
    loader = through_a_distributed_checkpoint(state, runs.torch_loader(kind), tmp_path)
    assert runs.marks(loader) == LOADERS[kind]["batches"]


def test_a_distributed_checkpoint_of_other_data_is_refused(tmp_path):
    state = {**LOADERS[runs.STORED]["torch"], "data": ["0" * 8] * 2}
    with pytest.raises(ValueError, match="other content"):
        through_a_distributed_checkpoint(state, runs.torch_loader(runs.STORED), tmp_path)


def test_a_distributed_checkpoint_of_a_sampler_that_had_changed_its_ranks(tmp_path):
    from agnoload.adapters.torch import TokenBatchSampler

    def sampler(size=2):
        return TokenBatchSampler([4] * 40, max_tokens=8, rank=0, world_size=size)

    stints = [{"world_size": size, "max_tokens": 8, "steps": 3} for size in (1, 2)]
    state, expected = {**sampler(1).state_dict(), "stints": stints}, sampler()
    expected.load_state_dict(state)
    found = list(through_a_distributed_checkpoint(state, sampler(), tmp_path))
    assert found == list(expected) and len(found) == 6


@every_release
@pytest.mark.parametrize("name", runs.GRAIN_ITERATORS)
def test_a_grain_iterator_state(kind, name):
    iterator = runs.GRAIN_ITERATORS[name](kind)
    iterator.set_state(copy.deepcopy(LOADERS[kind][name]))
    assert runs.marks(iterator) == LOADERS[kind]["batches"]


@every_release
@pytest.mark.parametrize("name", ["grain", "grain dataset"])
def test_a_grain_state_that_is_saved_again_after_the_upgrade(kind, name):
    iterator, again = runs.GRAIN_ITERATORS[name](kind), runs.GRAIN_ITERATORS[name](kind)
    iterator.set_state(copy.deepcopy(LOADERS[kind][name]))
    first = runs.marks([next(iterator)])
    again.set_state(json.loads(json.dumps(iterator.get_state())))
    assert first + runs.marks(again) == LOADERS[kind]["batches"]


@every_release
def test_an_orbax_checkpoint_of_a_plan_state_and_a_grain_iterator(kind, tmp_path):
    import grain
    import orbax.checkpoint as ocp

    wanted = ocp.args.Composite(
        data=ocp.args.JsonRestore(),
        iterator=grain.checkpoint.CheckpointRestore(runs.grain_loader(kind)),
    )
    folder = shutil.copytree(GOLDEN / kind / "orbax", tmp_path / "orbax")
    with ocp.CheckpointManager(folder) as manager:
        restored = manager.restore(manager.latest_step(), args=wanted)
    assert runs.marks(restored["iterator"]) == LOADERS[kind]["batches"]
    assert rest(kind, *runs.batches(kind).plan.resume(restored["data"])) == LOADERS[kind]["batches"]


@every_release
def test_a_tf_checkpoint_of_a_plan_state(kind):
    import tensorflow as tf

    from agnoload.adapters.tf import PlanState

    state = PlanState(runs.batches(kind).plan)
    tf.train.Checkpoint(data=state).read(f"{GOLDEN / kind}/tf-plan-state").assert_consumed()
    assert rest(kind, state.plan, state.step) == LOADERS[kind]["batches"]


@every_release
def test_a_tf_checkpoint_of_an_iterator(kind):
    import tensorflow as tf

    iterator = runs.tf_iterator(kind)
    tf.train.Checkpoint(data=iterator).read(f"{GOLDEN / kind}/tf-iterator").assert_consumed()
    assert runs.marks(iterator) == LOADERS[kind]["batches"]


def inputs_after_resuming(trainer, seen, state, folder):
    # Weights have no say in the data, so the golden holds none.
    checkpoint = folder / f"checkpoint-{runs.STOP}"
    trainer.model.save_pretrained(checkpoint)
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    trainer.train(resume_from_checkpoint=str(checkpoint))
    return runs.marks(seen, ["input_ids"])


@every_release
def test_a_trainer_checkpoint(kind, tmp_path):
    trainer, seen = runs.trainer(kind, tmp_path, save_strategy="no")
    inputs = inputs_after_resuming(trainer, seen, LOADERS[kind]["trainer_state.json"], tmp_path)
    assert inputs == LOADERS[kind]["trainer inputs"]


@second_release
def test_a_checkpoint_of_the_mixin(kind, tmp_path):
    trainer, seen = runs.mixin_trainer(kind, tmp_path, save_strategy="no")
    inputs = inputs_after_resuming(trainer, seen, LOADERS[kind]["mixin state"], tmp_path)
    assert inputs == LOADERS[kind]["mixin inputs"]


@second_release
def test_a_state_of_batches(kind):
    batches, step = runs.batches(kind).resume(LOADERS[kind]["Batches"])
    assert runs.marks(batches[step:]) == LOADERS[kind]["batches"]


@second_release
def test_a_jax_loader_state(kind):
    with runs.jax_loader(kind) as loader:
        loader.set_state(LOADERS[kind]["jax"])
        assert runs.marks(loader) == LOADERS[kind]["batches"]


@second_release
def test_an_orbax_checkpoint_of_a_jax_loader(kind, tmp_path):
    import orbax.checkpoint as ocp

    from agnoload.adapters.jax.checkpoint import CheckpointRestore

    folder = shutil.copytree(GOLDEN / kind / "orbax-jax", tmp_path / "orbax")
    with runs.jax_loader(kind) as loader, ocp.CheckpointManager(folder) as manager:
        # Without arguments, Orbax finds the handler by the name that the checkpoint records.
        assert manager.restore(runs.STOP)["data"] == LOADERS[kind]["jax"]
        manager.restore(runs.STOP, args=ocp.args.Composite(data=CheckpointRestore(loader)))
        assert runs.marks(loader) == LOADERS[kind]["batches"]


@second_release
@pytest.mark.parametrize("file", ["tf-batches-state", "tf-plan-state"])
def test_a_tf_checkpoint_of_a_batches_state(kind, file):
    import tensorflow as tf

    from agnoload.adapters.tf import BatchesState

    state = BatchesState(runs.batches(kind))
    tf.train.Checkpoint(data=state).read(f"{GOLDEN / kind}/{file}").assert_consumed()
    assert runs.marks(state.batches[state.step :]) == LOADERS[kind]["batches"]

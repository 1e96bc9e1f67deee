import threading
from itertools import islice

import numpy as np
import pytest
import tensorflow as tf

import agnoload as ag
from agnoload.adapters.tf import BatchesState, PlanState, distributed_loader, loader, strategy_check
from tests.adapters.runs import assert_same, batches_of, numbered
from tests.adapters.tf_worker import fit_and_count, for_keras


def test_dimensions_are_static_where_all_shapes_agree():
    packed = loader(batches_of("pack", shard=(0, 2))).element_spec
    assert packed["inputs"] == tf.TensorSpec([2, 24], tf.int32)
    assert packed["weights"] == tf.TensorSpec([2, 24], tf.float32)
    assert packed["example_ids"] == tf.TensorSpec([2, 5], tf.int32)
    assert packed["step"] == tf.TensorSpec([], tf.int32)
    frames = [{"audio": np.ones((n, 80), np.float32)} for n in [2] * 8 + [8] * 2]
    plan = ag.bucket({"audio": [2] * 8 + [8] * 2}, max_tokens=16, max_shapes=2)
    assert loader(ag.Batches(frames, plan)).element_spec["audio"].shape == [None, None, 80]


def test_a_data_set_can_be_read_again_and_inside_a_graph():
    batches = batches_of("bucket")
    steps = loader(batches)
    assert_same(steps, list(batches))

    @tf.function(autograph=False)
    def count():
        return steps.reduce(0, lambda total, batch: total + batch["num_examples"])

    assert count() == len(batches.source)


def test_a_data_set_and_what_is_made_from_it_work_as_any_other():
    batches = batches_of("bucket")
    steps = loader(batches).map(lambda batch: batch["num_examples"]).prefetch(1)
    counts = [step.num_examples for step in batches.plan]

    @tf.function
    def total(steps, outer=steps):
        found = 0
        for count in steps.concatenate(outer.skip(1)):
            found += count
        return found

    assert total(steps) == 2 * sum(counts) - counts[0]
    assert list(tf.data.Dataset.zip(steps, steps).as_numpy_iterator()) == [(n, n) for n in counts]
    assert list(steps.apply(lambda data: data.take(2)).as_numpy_iterator()) == counts[:2]
    assert list(tf.data.Dataset.range(1).flat_map(lambda _: steps)) == counts


def test_a_strategy_of_one_replica_takes_the_plain_loader():
    batches, strategy = batches_of("bucket"), tf.distribute.OneDeviceStrategy("CPU:0")
    steps = loader(batches)
    assert_same(strategy.experimental_distribute_dataset(steps), list(batches))
    assert_same(strategy.distribute_datasets_from_function(lambda _: steps), list(batches))


def test_auto_sharding_takes_nothing_from_a_shard():
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    batches = batches_of("bucket", shard=(1, 2))
    assert_same(auto_shard_dataset(loader(batches), 2, 1), list(batches))


@pytest.mark.parametrize("options", [{}, {"num_threads": 3}, {"prefetch": 0}])
def test_an_iterator_is_saved_as_the_position_consumed(options, tmp_path):
    source = [{"tokens": np.arange(20_000) + number} for number in range(12)]
    batches = ag.Batches(source, ag.bucket([20_000] * 12, max_tokens=20_000))
    steps = iter(loader(batches, 1, **options))
    next(steps), next(steps)
    path = tf.train.Checkpoint(steps=steps).write(str(tmp_path / "saved"))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 20_000
    restored = iter(loader(batches, 1, **options))
    tf.train.Checkpoint(steps=restored).read(path).assert_consumed()
    assert_same(restored, batches[3:])


def test_a_checkpoint_brings_back_the_step_and_budget_and_refuses_other_data(tmp_path):
    batches = batches_of("rebudgeted")
    state = PlanState(batches.plan)
    state.step = next(iter(loader(batches, 4)))["step"] + 1
    path = tf.train.CheckpointManager(tf.train.Checkpoint(data=state), tmp_path, 1).save()
    restored = PlanState(batches_of("bucket").plan)
    tf.train.Checkpoint(data=restored).restore(path).assert_consumed()
    assert (restored.plan.fingerprint, restored.step) == (batches.plan.fingerprint, 5)
    with pytest.raises(ValueError, match="lengths differ"):
        tf.train.Checkpoint(data=PlanState(batches_of("bucket", reverse=True).plan)).restore(path)


def test_a_checkpoint_brings_back_an_added_source_if_given_its_lengths(tmp_path):
    plan, add = batches_of("mixture").plan, {"maths": {"inputs": [3, 4], "targets": [5, 6]}}
    changed = plan.remix(at_step=2, weights={"web": 1, "books": 1, "maths": 1}, add=add)
    path = tf.train.Checkpoint(data=PlanState(changed, 3)).write(str(tmp_path / "saved"))
    with pytest.raises(ValueError, match="maths"):
        tf.train.Checkpoint(data=PlanState(plan)).read(path)
    restored = PlanState(plan, add=add)
    tf.train.Checkpoint(data=restored).read(path).assert_consumed()
    assert (restored.plan, restored.step) == (changed, 3)


def test_a_checkpoint_of_batches_notices_other_data_of_the_same_lengths(tmp_path):
    stores = [ag.write_store(tmp_path / str(n), [{"tokens": [n] * 4}] * 4) for n in (1, 2)]
    first, other = (ag.Batches(store, ag.bucket([4] * 4, max_tokens=4)) for store in stores)
    path = tf.train.Checkpoint(data=BatchesState(first, 2)).write(str(tmp_path / "saved"))
    restored, plain = BatchesState(other), PlanState(first.plan)
    with pytest.raises(ValueError, match="other content"):
        tf.train.Checkpoint(data=restored).read(path)
    tf.train.Checkpoint(data=plain).read(path)
    assert plain.step == 2
    with pytest.raises(ValueError, match="other content"):
        other.with_plan(plain.plan)


def test_keras_fits_on_every_example_once():
    batches, default = batches_of("schedule"), tf.distribute.get_strategy()
    assert fit_and_count(loader(batches).map(for_keras)) == [len(batches), [1] * 60]
    steps = distributed_loader(batches, strategy=default, transform=for_keras)
    assert fit_and_count(steps) == [len(batches), [1] * 60]


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"batches\.plan"):
        PlanState(batches_of("bucket"))
    with pytest.raises(ValueError, match="Strategy"):
        distributed_loader(batches_of("bucket"), strategy=None)


@pytest.fixture
def fresh_check(monkeypatch):
    """A process tries only once whether it notices strategies. With this, it tries again."""
    monkeypatch.setattr(strategy_check, "_check_works", strategy_check._check_works.__wrapped__)


def test_tensorflows_private_parts_are_where_the_adapter_expects_them(fresh_check):
    batches, strategy = batches_of("bucket"), tf.distribute.OneDeviceStrategy("CPU:0")
    loader(batches)
    assert distributed_loader(batches, 1, strategy=strategy).cardinality == len(batches) - 1


@pytest.mark.parametrize(
    "method", ["experimental_distribute_dataset", "distribute_datasets_from_function"]
)
def test_a_tensorflow_whose_strategies_go_unnoticed_is_named(monkeypatch, fresh_check, method):
    monkeypatch.setattr(tf.distribute.OneDeviceStrategy, method, lambda *arguments: None)
    with pytest.raises(ValueError, match=r"cannot tell when a strategy.*distributed_loader"):
        loader(batches_of("bucket"))


def test_a_cardinality_that_cannot_be_corrected_is_named(monkeypatch):
    batches, strategy = batches_of("bucket"), tf.distribute.OneDeviceStrategy("CPU:0")
    kind = type(distributed_loader(batches, strategy=strategy)).__base__
    monkeypatch.setattr(kind, "cardinality", 2 * len(batches))
    with pytest.raises(ValueError, match="Keras would miscount"):
        distributed_loader(batches, strategy=strategy)


def numbers(steps):
    return [int(batch["step"]) for batch in steps]


@pytest.mark.parametrize(("start", "given"), [(3, 2), (3, 6), (0, 1)])
def test_a_restored_pass_is_finished_at_its_last_step_and_no_sooner(start, given, tmp_path):
    first = iter(loader(numbered(), start))
    numbers(islice(first, given))
    path = tf.train.Checkpoint(steps=first).write(str(tmp_path / "saved"))
    steps, left = loader(numbered(), 3), list(range(start + given, 10))
    second = iter(steps)
    for count, next_pass in {len(left) - 1: 7, len(left): 10}.items():
        tf.train.Checkpoint(steps=second).read(path).assert_consumed()
        assert numbers(islice(second, count)) == left[:count]
        assert len(steps) == next_pass
    assert numbers(steps) == list(range(10))


@pytest.mark.parametrize("start", [7, 9])
def test_a_look_by_take_finishes_no_pass_though_the_last_step_is_read_ahead(start):
    def note(example, rng):
        if example["tokens"][0] in last:
            was_read.set()
        return example

    last, was_read = numbered().plan[9].indices, threading.Event()
    steps = loader(numbered(augment=note), start)
    was_read.clear()
    assert numbers(batch for batch in steps.take(1).map(dict) if was_read.wait(60)) == [start]
    assert numbers(steps.take(100)) == list(range(start, 10))
    assert len(steps) == (10 if start == 7 else 1)  # One batch alone is a look.


@pytest.mark.parametrize(("count", "passes"), [(0, 0), (1, 1), (3, 3), (None, 3), (-1, 3)])
def test_repeated_passes_after_the_first_are_whole(count, passes):
    steps = loader(numbered(), 7).map(lambda batch: batch["step"]).repeat(count)
    expected = (list(range(10)) * passes)[7:]
    assert [int(step) for step in islice(steps, 23)] == expected


def test_a_second_pass_in_a_graph_does_not_leave_out_the_first_steps_again():
    total = tf.function(lambda iterator: sum(next(iterator)["step"] for _ in range(3)))
    steps = loader(numbered(), 7)
    assert total(iter(steps)) == 7 + 8 + 9
    again = iter(steps)  # Keras makes one after its last epoch too.
    with pytest.raises(tf.errors.OpError, match="num_epochs"):
        total(again)

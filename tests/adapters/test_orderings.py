"""States that hold only a count must not move a mixture from one ordering to another.

tests/compatibility has the states that the first release itself wrote.
"""

import grain
import numpy as np
import pytest
import tensorflow as tf

import agnoload as ag
from agnoload.adapters import grain as ag_grain
from agnoload.adapters import tf as ag_tf
from tests.adapters.runs import assert_same, batches_of

NEW = batches_of("mixture")
OLD = batches_of("mixture", ordering=1)
BY_ORDERING = pytest.mark.parametrize("saved", [OLD, NEW], ids=["ordering 1", "ordering 2"])


def test_the_two_orderings_differ():
    assert (OLD.state(0)["ordering"], NEW.state(0)["ordering"]) == (1, 2)
    assert OLD.plan[3:] != NEW.plan[3:]


def noisy(batches):
    def add_noise(batch, rng):
        return {**batch, "noise": np.asarray(rng.random())}

    steps = ag_grain.dataset(batches).seed(3)[1:].random_map(add_noise).map(dict)
    return iter(steps.to_iter_dataset(grain.ReadOptions(1, 2)))


@pytest.mark.filterwarnings("ignore:.*names no ordering")
@BY_ORDERING
@pytest.mark.parametrize("start", [noisy, lambda batches: iter(ag_grain.loader(batches, 1))])
def test_a_grain_iterator_goes_on_under_the_ordering_of_its_state(saved, start):
    steps, restored = start(saved), start(NEW)
    next(steps), next(steps)
    restored.set_state(steps.get_state())
    rest = list(steps)
    assert_same(restored, rest)
    assert_same([{key: batch[key] for key in saved[0]} for batch in rest], saved[3:])


def test_a_grain_state_without_an_ordering_warns_and_an_unknown_one_is_refused():
    steps = iter(ag_grain.dataset(NEW))
    with pytest.raises(ValueError, match="ordering=3"):
        steps.set_state({"next_index": 1, "ordering": 3})
    assert_same([next(steps)], [NEW[0]])
    with pytest.warns(UserWarning, match=r"under ordering 1.*dataset\(batches\)\[step:\]"):
        steps.set_state({"next_index": 3})
    assert_same(steps, OLD[3:])


def test_a_mixture_as_a_map_data_set_is_like_any_other():
    steps = ag_grain.dataset(NEW)
    assert_same([steps[2], steps[1::2][1], steps.pipe(lambda s: s[4])], [NEW[2], NEW[3], NEW[4]])
    odd = steps.filter(lambda batch: batch["step"] % 2).map(lambda batch: int(batch["step"]))
    assert list(odd) == list(range(1, len(NEW), 2))
    with pytest.raises(IndexError, match="num_epochs"):
        steps.repeat(2)[len(NEW)]


@BY_ORDERING
@pytest.mark.parametrize("options", [{}, {"num_threads": 2}])
def test_a_tf_iterator_goes_on_under_the_ordering_of_its_checkpoint(saved, options, tmp_path):
    steps = iter(ag_tf.loader(saved, **options).map(dict))
    next(steps)
    for number in (1, 2):  # The second checkpoint is of the restored iterator.
        path = tf.train.Checkpoint(steps=steps).write(str(tmp_path / "saved"))
        steps = iter(ag_tf.loader(NEW, **options).map(dict))
        tf.train.Checkpoint(steps=steps).read(path).assert_consumed()
        assert_same([next(steps)], [saved[number]])
    assert_same(steps, saved[3:])


def test_where_a_restored_tf_iterator_cannot_end_quietly_it_names_the_way(tmp_path):
    steps, restored = iter(ag_tf.loader(OLD, len(OLD) - 1)), iter(ag_tf.loader(NEW))
    path = tf.train.Checkpoint(steps=steps).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(steps=restored).read(path)
    assert_same([restored.get_next()], [OLD[-1]])
    with pytest.raises(tf.errors.OpError, match=r"last step has been read.*ordering=1"):
        restored.get_next()


@pytest.mark.parametrize("start", [0, 2, len(NEW)])
def test_a_tf_iterator_of_a_later_ordering_is_refused(start, tmp_path):
    path = tf.train.Checkpoint(steps=iter(ag_tf.loader(NEW, start))).write(str(tmp_path / "saved"))
    restored = iter(ag_tf.loader(OLD))
    tf.train.Checkpoint(steps=restored).read(path)
    with pytest.raises(tf.errors.OpError, match=r"saved under ordering 2.*ordering=2"):
        next(restored)


@pytest.mark.parametrize("start", [0, 2])
def test_a_tf_iterator_keeps_its_place_through_plans_of_both_orderings(start, tmp_path):
    steps, given = iter(ag_tf.loader(OLD, start)), []
    for batches in (NEW, OLD, NEW):
        path = tf.train.Checkpoint(steps=steps).write(str(tmp_path / "saved"))
        steps = iter(ag_tf.loader(batches))
        tf.train.Checkpoint(steps=steps).read(path)
        given.append(next(steps))
    assert_same([*given, *steps], OLD[start:])


def test_tf_data_does_not_end_early_on_a_mixture_with_more_steps_than_positions():
    plan = ag.fixed(ag.mix({"a": 2, "b": 2}), batch_size=1, num_steps=2**31)
    batches = ag.Batches({"a": [{"x": 1}] * 2, "b": [{"x": 2}] * 2}, plan)
    steps = iter(ag_tf.loader(batches, 2**30 - 2))
    assert_same([next(steps)], [batches[2**30 - 2]])
    with pytest.raises(tf.errors.OpError, match="only the first 1,073,741,823"):
        next(steps)
    with pytest.raises(ValueError, match="only the first 1,073,741,823"):
        ag_tf.loader(batches, 2**30)


def test_grains_workers_keep_to_the_ordering_and_the_changes_of_a_state():
    options = grain.MultiprocessingOptions(num_workers=2)
    changed = OLD.with_plan(OLD.plan.remix(at_step=3, weights={"web": 5, "books": 1}))
    steps = iter(ag_grain.loader(changed).mp_prefetch(options))
    assert_same([next(steps) for _ in range(5)], changed[:5])
    state = steps.get_state()
    steps.close()
    restored = iter(ag_grain.loader(NEW).mp_prefetch(options))
    restored.set_state(state)
    assert_same(restored, changed[5:])


def test_a_mixture_as_a_map_data_set_goes_to_grains_workers():
    steps = ag_grain.dataset(NEW)[1:].map(dict).to_iter_dataset(grain.ReadOptions(0, 0))
    assert_same(steps.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)), NEW[1:])

import json
from itertools import islice

import grain
import pytest

from agnoload.adapters.grain import dataset, loader
from tests.adapters.runs import assert_same, batches_of, survivors, workers


def test_the_map_view_reads_any_step_and_takes_grains_transformations():
    batches = batches_of("pack")
    steps = dataset(batches)
    assert isinstance(steps, grain.MapDataset) and len(steps) == len(batches)
    assert_same([steps[3], steps[-1], steps[1::2][1]], [batches[3], batches[-1], batches[3]])
    assert list(steps.map(lambda batch: int(batch["step"]))) == list(range(len(batches)))


def test_an_index_past_the_end_does_not_wrap():
    steps = dataset(batches_of("bucket"))
    for view in (steps, steps[2:], steps.map(dict), steps.repeat(2)):
        with pytest.raises(IndexError, match="num_epochs"):
            view[len(steps)]


def test_an_iterator_goes_on_from_its_state_without_reading_up_to_it():
    batches = batches_of("bucket")
    first = iter(loader(batches, 1))
    next(first), next(first)
    fresh = batches_of("bucket")
    fresh.source.spoiled = {i for step in fresh.plan[:3] for i in step.indices.tolist()}
    fresh.source.error = OSError
    second = iter(loader(fresh, 1))
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert_same(second, batches[3:])


def test_a_pass_that_was_restored_and_counted_to_its_end_is_followed_by_a_whole_one():
    batches = batches_of("bucket")
    first, steps = iter(loader(batches, 1)), loader(batches, 1)
    next(first)
    second = iter(steps)
    second.set_state(first.get_state())
    assert_same(islice(second, len(batches) - 2), batches[2:])
    assert_same(steps, list(batches))


@pytest.mark.parametrize(("saved", "own"), [(0, 3), (2, 0)])
def test_a_state_brings_back_its_place_whatever_the_start_step(saved, own):
    batches = batches_of("bucket")
    first, steps = iter(loader(batches, saved)), loader(batches, own)
    next(first)
    second = iter(steps)
    second.set_state(first.get_state())
    assert second.get_state() == first.get_state()
    assert_same(second, batches[saved + 1 :])
    assert_same(steps, list(batches))


def test_the_state_of_other_data_or_another_data_set_is_refused():
    batches = batches_of("bucket")
    state = iter(loader(batches)).get_state()
    with pytest.raises(ValueError, match="another plan"):
        iter(loader(batches_of("bucket", reverse=True))).set_state(state)
    with pytest.raises(ValueError, match="start_step=0, not 2"):
        iter(dataset(batches)[2:].to_iter_dataset()).set_state(state)
    with pytest.raises(ValueError, match=r"loader\(\*batches\.resume\(state\)\)"):
        iter(loader(batches)).set_state(batches.state(2))


def test_a_failed_step_is_tried_again_and_never_skipped():
    batches = batches_of("bucket")
    batches.source.spoiled, batches.source.error = {int(batches.plan[0].indices[0])}, OSError
    steps = iter(loader(batches))
    with pytest.raises(OSError, match="on fire"):
        next(steps)
    batches.source.spoiled = set()
    assert_same(steps, list(batches))


def test_worker_processes_keep_the_order_resume_report_errors_and_end():
    # Grain keeps one pool for the whole process, which it would otherwise start below.
    grain.multiprocessing.SharedMemoryArray.enable_async_del(1)
    batches, before = batches_of("rebudgeted"), workers()
    expected, last = list(batches), len(batches) - 1
    batches.source.spoiled = {int(batches.plan[last].indices[0])}
    batches.source.error = StopIteration
    steps = iter(loader(batches, 1).mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))
    assert_same([next(steps) for _ in range(1, 4)], expected[1:4])
    state = steps.get_state()
    next(steps)
    steps.set_state(state)
    assert_same([next(steps) for _ in range(4, last)], expected[4:last])
    with pytest.raises(RuntimeError, match="on fire"):
        next(steps)
    del steps
    assert not survivors(before)


def test_an_iterator_takes_a_changed_plan_and_its_state_brings_the_change_back():
    batches, changed = batches_of("bucket"), batches_of("rebudgeted")
    steps = iter(loader(batches, 1))
    seen = [next(steps), next(steps)]
    with pytest.raises(ValueError, match="step 2"):
        steps.set_batches(batches.with_plan(batches.plan.rebudget(at_step=2, max_tokens=64)))
    with pytest.raises(ValueError, match="shard"):
        steps.set_batches(changed.with_shard(0, 2))
    steps.set_batches(changed)
    seen.append(next(steps))
    state = json.loads(json.dumps(steps.get_state()))
    assert_same([*seen, *steps], changed[1:])
    restarted = iter(loader(batches, 1).map(dict))
    restarted.set_state(state)
    assert_same(restarted, changed[4:])


def test_grains_prefetchers_move_an_iterator_by_its_index():
    """The two hooks for that are private to Grain, so a new release may rename them."""
    from grain._src.python.dataset.dataset import get_next_index, set_next_index

    batches = batches_of("bucket")
    steps = iter(
        grain.experimental.ThreadPrefetchIterDataset(loader(batches), prefetch_buffer_size=2)
    )
    set_next_index(steps, 3)
    assert_same([next(steps)], [batches[3]])
    assert get_next_index(steps) == 4


def test_a_closed_iterator_gives_no_more():
    steps = iter(loader(batches_of("bucket")))
    steps.close()
    with pytest.raises(ValueError, match="closed"):
        next(steps)

import gc
import inspect
import json
import multiprocessing
import random
import traceback
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import agnoload as ag
from agnoload.adapters import torchdata
from agnoload.adapters.torch import loader
from agnoload.views import microbatches
from tests.adapters.runs import assert_same
from tests.trainers.ranks import LENGTHS, SOURCE, ids, joined, make_batches

STEPS = [ids(batch) for batch in make_batches()]


class Watched(list):
    """A source that notes what is read, and can be made to fail."""

    def __init__(self):
        super().__init__(SOURCE)
        self.read, self.failures = [], {}

    def __getitem__(self, index):
        self.read.append(index)
        if index in self.failures:
            raise self.failures[index]
        return super().__getitem__(index)


@pytest.fixture
def new_children():
    before = set(multiprocessing.active_children())
    gc.disable()
    yield lambda: set(multiprocessing.active_children()) - before
    gc.enable()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
        {"num_workers": 1, "pin_memory": True},
    ],
)
def test_every_pass_gives_the_batches_as_tensors(options):
    batches = make_batches((1, 2))
    steps = loader(batches, 2, **options)
    assert isinstance(steps, DataLoader) and len(steps) == len(batches) - 2
    for start in (2, 0):
        for found, expected in zip(steps, batches[start:], strict=True):
            tensors = {key: torch.from_numpy(value) for key, value in expected.items()}
            torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_a_transform_may_return_nested_arrays_and_other_values():
    def transform(batch):
        flipped = batch["tokens"][:, ::-1]
        return microbatches(batch, 2), {"flipped": flipped, "name": "x", "text": np.array(["a"])}

    parts, more = next(iter(loader(make_batches(), num_workers=1, transform=transform)))
    assert [n for part in parts for n in ids(part)] == STEPS[0]
    assert torch.equal(torch.cat([part["tokens"] for part in parts]), more["flipped"].flip(1))
    assert more["name"] == "x" and more["text"].tolist() == ["a"]


def test_arrays_that_torch_cannot_take_as_they_are_become_tensors_too():
    arrays = [np.arange(2).reshape(1, 2)[::-1], np.broadcast_to(np.arange(2), (1, 2))]
    arrays.append(np.array([[0, 1]], ml_dtypes.bfloat16))
    arrays.append(np.array([[0, 1]], ml_dtypes.float8_e5m2))
    found = next(iter(loader(make_batches(), transform=lambda _: arrays)))
    assert [tensor.tolist() for tensor in found] == [[[0, 1]]] * 4
    assert (found[2].dtype, found[3].dtype) == (torch.bfloat16, torch.float8_e5m2)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_loading_leaves_the_global_generators_alone(num_workers):
    def states():
        return torch.get_rng_state().tolist(), random.getstate()

    before = states()
    list(loader(make_batches(), num_workers=num_workers))
    assert states() == before


def test_workers_of_different_shards_draw_different_numbers():
    def draw(shard):
        steps = loader(
            make_batches(shard), num_workers=1, transform=lambda _: torch.rand(()).item()
        )
        return next(iter(steps))

    assert draw((0, 2)) == draw((0, 2)) != draw((1, 2))


@pytest.mark.parametrize("failure", [IndexError, StopIteration])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_failing_source_is_an_error_and_loses_no_step(failure, options, new_children):
    source, seen = Watched(), []
    steps = loader(ag.Batches(source, make_batches().plan), **options)
    source.failures[STEPS[2][0]] = failure("the disk is gone")
    with pytest.raises((IndexError, RuntimeError)) as raised:
        for batch in steps:
            seen.append(ids(batch))
    assert "the disk is gone" in "".join(traceback.format_exception(raised.value))
    assert seen == STEPS[:2] and steps.state_dict()["step"] == 2 and not new_children()


@pytest.mark.parametrize("make", [loader, torchdata.loader])
@pytest.mark.parametrize("persistent", [False, True])
def test_no_worker_outlives_an_abandoned_loader(make, persistent, new_children):
    reading = iter(make(make_batches(), num_workers=2, persistent_workers=persistent))
    next(reading)
    assert len(new_children()) == 2
    del reading
    assert not new_children()


@pytest.mark.parametrize("make", [loader, torchdata.loader])
def test_state_is_of_the_batch_consumed_and_resumes_on_other_workers_and_ranks(make, tmp_path):
    steps = make(make_batches((1, 2)), num_workers=2, prefetch_factor=4)
    assert isinstance(steps, StatefulDataLoader) == (make is torchdata.loader)
    states = [steps.state_dict()] + [steps.state_dict() for _ in steps]
    assert states == [make_batches().state(n) for n in range(len(STEPS) + 1)]
    for step, state in enumerate(states):
        torch.save({"data": state}, tmp_path / "saved.pt")
        saved = torch.load(tmp_path / "saved.pt", weights_only=True)["data"]
        ranks = [make(make_batches((rank, 4)), num_workers=int(step == 3)) for rank in range(4)]
        for rank in ranks:
            rank.load_state_dict(saved)
            assert rank.state_dict() == json.loads(json.dumps(state))
        assert joined([[ids(batch) for batch in rank] for rank in ranks]) == STEPS[step:]
    assert len(list(ranks[0])) == len(ranks[0]) == len(STEPS)


@pytest.mark.parametrize("make", [loader, torchdata.loader])
def test_resuming_a_long_run_reads_nothing_earlier(make):
    source, plan = Watched(), ag.bucket(LENGTHS, max_tokens=64, num_steps=10**9)
    steps = make(ag.Batches(source, plan))
    source.read.clear()
    steps.load_state_dict(plan.state(10**9 - 1))
    assert [ids(batch) for batch in steps] == [plan[-1].indices.tolist()]
    assert sorted(source.read) == sorted(plan[-1].indices)


@pytest.mark.parametrize("make", [loader, torchdata.loader])
def test_a_state_brings_its_budget_changes_to_persistent_workers(make):
    steps = make(make_batches(max_tokens=128), num_workers=1, persistent_workers=True)
    next(iter(steps))
    smaller = make_batches(max_tokens=128).plan.rebudget(at_step=1, max_tokens=64)
    steps.load_state_dict(smaller.state(2))
    assert [ids(batch) for batch in steps] == [step.indices.tolist() for step in smaller[2:]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_pass_after_a_break_is_whole(options):
    steps = loader(make_batches(), **options)
    next(iter(steps))
    assert [(ids(batch), steps.state_dict()["step"]) for batch in steps] == [
        (step, number) for number, step in enumerate(STEPS, 1)
    ]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("loading", [False, True])
def test_a_pass_that_has_lost_the_position_does_not_go_on(options, loading, new_children):
    steps = loader(make_batches(), **options)
    steps.load_state_dict(make_batches().plan.state(2))
    with pytest.raises(RuntimeError, match="second loader"):
        for _ in steps:
            steps.load_state_dict(steps.state_dict()) if loading else next(iter(steps))
    assert not new_children()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (loader, {}),
        (loader, {"num_workers": 2}),
        (torchdata.loader, {"num_workers": 1, "persistent_workers": True}),
    ],
)
def test_a_running_loop_takes_a_changed_plan_at_the_step_it_has_reached(
    make, options, new_children
):
    steps, seen = make(make_batches((1, 2), num_steps=9), 1, **options), []
    plan = steps.batches.plan
    for batch in steps:
        seen.append(ids(batch))
        if (step := int(batch["step"]) + 1) in (3, 4):
            plan = plan.rebudget(at_step=step, max_tokens=64 * step)
            steps.set_batches(ag.Batches(SOURCE, plan))
        assert steps.state_dict() == ag.Batches(SOURCE, plan).state(step)
        assert len(new_children()) <= options.get("num_workers", 0)
    expected = [step.shard(1, 2).indices.tolist() for step in plan[1:]]
    assert seen == expected == [ids(batch) for batch in steps][1:] and len(steps) == 9


def test_a_changed_plan_goes_on_after_a_break_and_may_be_longer():
    steps, longer = loader(make_batches(num_steps=4)), make_batches(num_steps=7)
    seen = [ids(next(iter(steps)))]
    steps.set_batches(make_batches(num_steps=5))
    for batch in steps:
        seen.append(ids(batch))
        if batch["step"] == 4:
            steps.set_batches(longer)
    assert seen == [ids(batch) for batch in longer]


def test_batches_with_another_past_are_refused_and_change_nothing():
    steps, seen = loader(make_batches((0, 2))), []
    late = make_batches().with_plan(make_batches().plan.rebudget(at_step=1, max_tokens=128))
    for batch in steps:
        seen.append(ids(batch))
        if batch["step"] == 2:
            for wrong in (late, make_batches(seed=1), make_batches((1, 2)), late.plan):
                with pytest.raises(ValueError):
                    steps.set_batches(wrong)
    assert seen == [ids(batch) for batch in make_batches((0, 2))]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "pin_memory": True}])
def test_single_microbatches_make_up_the_steps_and_resume_at_each(options):
    def make(count=2, **options):
        return loader(make_batches((1, 2)), microbatches=count, transform=dict, **options)

    expected = [part for batch in make_batches((1, 2)) for part in microbatches(batch, 2)]
    steps = make(**options)
    assert len(steps) == len(expected) and steps.batch_size == max(
        len(b["tokens"]) for b in expected
    )
    seen, states = zip(*((batch, steps.state_dict()) for batch in steps), strict=True)
    assert_same(seen, expected)
    assert states[1] == make_batches().state(1)
    for count, state in enumerate(states, 1):
        resumed = make()
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert_same(resumed, expected[count:])
    whole = make(None)
    whole.load_state_dict(states[2])
    with pytest.raises(ValueError, match="middle of step 1"):
        next(iter(whole))
    with pytest.raises(ValueError, match="row_multiple=14"):
        next(iter(make(7)))


def test_a_trainers_worker_init_fn_is_used():
    steps = loader(make_batches(), num_workers=1, transform=lambda _: random.random())
    steps.worker_init_fn = lambda _: random.seed(7)
    assert next(iter(steps)) == random.Random(7).random()


@pytest.mark.parametrize("make", [loader, torchdata.loader])
def test_reading_attributes_changes_nothing(make):
    steps = make(make_batches())
    list(steps)
    before = steps.state_dict()
    assert "_is_accelerate_prepared" in dict(inspect.getmembers(steps))
    assert steps.state_dict() == before


def test_a_new_epoch_that_repeats_the_order_is_not_silent():
    shuffled, in_order = loader(make_batches()), loader(make_batches(shuffle=False))
    with warnings.catch_warnings(action="error"):
        for steps, epoch in [(in_order, 0), (in_order, 1), (shuffled, 4), (shuffled, 4)]:
            steps.sampler.set_epoch(epoch)
            list(steps)
    shuffled.sampler.set_epoch(5)
    with pytest.warns(UserWarning, match="give the plan num_epochs"):
        assert [ids(batch) for batch in shuffled] == STEPS


def test_a_state_of_another_plan_is_refused_and_changes_nothing():
    steps = loader(make_batches())
    with pytest.raises(ValueError, match="seed was 1, and is now 0"):
        steps.load_state_dict(make_batches(seed=1).plan.state(3))
    assert [ids(batch) for batch in steps] == STEPS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_step": -1}, "start_step=-1"),
        ({"start_step": 1000}, "start_step=1000"),
        ({"num_workers": -1}, "num_workers=-1"),
        ({"shuffle": True}, "for the plan to decide"),
        ({"batch_size": 4}, "for the plan to decide"),
        ({"collate_fn": list}, "Pass transform"),
        ({"in_order": False}, "different steps"),
        ({"group": "dp"}, "names no ranks"),
        ({"microbatches": 0}, "microbatches=0"),
        ({"transform": "hf"}, "not callable"),
        ({"batches": SOURCE}, "Pass Batches"),
    ],
)
def test_bad_arguments_fail_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        loader(**{"batches": make_batches(), **options})

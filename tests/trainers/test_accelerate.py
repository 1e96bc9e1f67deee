import inspect
from unittest.mock import patch

import numpy as np
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState
from accelerate.utils import GradientAccumulationPlugin
from torch.utils.data import DataLoader

import agnoload as ag
from agnoload.adapters.torch import TokenBatchSampler, loader
from agnoload.views import microbatches
from tests.trainers.bigram import loss_share, make_model, make_optimizer, reference_weights
from tests.trainers.ranks import (
    EVERY_EXAMPLE,
    LENGTHS,
    SOURCE,
    error_of,
    flat,
    ids,
    joined,
    make_batches,
    run_scenarios,
    weights,
)


def train(folder, *, resume, num_workers):
    accelerator, model = Accelerator(cpu=True), make_model()
    steps = loader(make_batches(), group="world", num_workers=num_workers)
    model, optimizer, steps = accelerator.prepare(model, make_optimizer(model), steps)
    if resume:
        accelerator.load_state(folder / "saved", map_location="cpu")
    seen = []
    for batch in steps:
        optimizer.zero_grad()
        accelerator.backward(loss_share(model, batch) * accelerator.num_processes)
        optimizer.step()
        seen.append(ids(batch))
        if batch["step"] == 2:
            accelerator.save_state(folder / "saved")
    accelerator.wait_for_everyone()
    return seen, weights(model)


def whole_run(folder):
    return train(folder, resume=False, num_workers=2)


def resumed_run(folder):
    return train(folder, resume=True, num_workers=0)


def accumulating(folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    syncs, gathered = [], []
    for batch in accelerator.prepare(loader(make_batches(num_steps=6), group="world")):
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
        gathered.append(ids({"example_ids": accelerator.gather_for_metrics(batch["example_ids"])}))
    return syncs, gathered


def own_data_set(folder):
    def prepared(accelerator):
        sampler = TokenBatchSampler(LENGTHS, max_tokens=32)
        return accelerator.prepare(sampler.loader(torch.arange(len(LENGTHS)), num_workers=1))

    accelerator, seen = Accelerator(cpu=True), []
    steps = prepared(accelerator)
    for _ in range(2):
        for batch in steps:
            seen.append(batch.tolist())
            if len(seen) == len(steps) + 2:
                accelerator.save_state(folder / "sampler")
    accelerator.wait_for_everyone()
    accelerator = Accelerator(cpu=True)
    steps = prepared(accelerator)
    accelerator.load_state(folder / "sampler")
    return seen[: len(steps)], seen[len(steps) :], [batch.tolist() for batch in steps]


def evaluating(folder):
    def prepared():
        accelerator = Accelerator(cpu=True)
        return accelerator, accelerator.prepare(loader(make_batches(), group="world"))

    accelerator, steps = prepared()
    list(steps)
    accelerator.save_state(folder / "evaluated")
    accelerator.wait_for_everyone()
    accelerator, steps = prepared()
    accelerator.load_state(folder / "evaluated")
    return [ids(batch) for batch in steps]


def saving_again(folder):
    """A run that was saved on an epoch's last batch is resumed, and saved before it goes on."""
    sampler = TokenBatchSampler(LENGTHS, max_tokens=32)
    sampler.set_epoch(5)
    steps = Accelerator(cpu=True).prepare(loader(make_batches(), group="world"))
    left = []
    for data in (steps, Accelerator(cpu=True).prepare(sampler.loader(EVERY_EXAMPLE))):
        data.load_state_dict([data.state_dict() for _ in data][-1])
        data.load_state_dict(data.state_dict())
        left.append(len(list(data)))
    return left, sampler.state_dict()["epoch"]


def in_microbatches(folder):
    """The manual's loop, which must step the optimiser only after a step's last microbatch."""
    plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_plugin=plugin), make_model()
    steps = loader(make_batches(), group="world", transform=lambda batch: microbatches(batch, 2))
    model, optimizer, steps = accelerator.prepare(model, make_optimizer(model), steps)
    for parts in steps:
        for part in parts:
            with accelerator.accumulate(model):
                accelerator.backward(loss_share(model, part) * accelerator.num_processes * 2)
                optimizer.step()
                optimizer.zero_grad()
    return weights(model)


def being_prepared(folder):
    accelerator, known = Accelerator(cpu=True), []
    for way in (inspect.getmembers, accelerator.prepare_data_loader, accelerator.prepare):
        steps = loader(make_batches(), group="world")
        way(steps)
        known.append({accelerator.gradient_state.in_dataloader for _ in steps})
    return known


def splitting_the_model(folder):
    """Accelerate takes these settings only on accelerators, so they are put in its state here."""
    accelerator, found = Accelerator(cpu=True), {}
    packed = ag.Batches(SOURCE, ag.pack(LENGTHS, max_tokens=64, row_length=32))
    prepared = accelerator.prepare(loader(packed))
    with patch.object(AcceleratorState(), "parallelism_config", ParallelismConfig(cp_size=2)):
        found["packed"] = error_of(list, prepared)
        found["not prepared"] = error_of(list, loader(packed))
        found["meant"] = error_of(list, loader(packed, packed_context=True))
        found["padded"] = [ids(batch) for batch in loader(make_batches())]
    with patch.object(AcceleratorState(), "parallelism_config", ParallelismConfig(tp_size=2)):
        found["loader"] = error_of(list, loader(make_batches(), group="world"))
        found["sampler"] = error_of(list, TokenBatchSampler(LENGTHS, max_tokens=32))
    return found


def mistakes(folder):
    accelerator = Accelerator(cpu=True)
    plain = DataLoader(EVERY_EXAMPLE, batch_sampler=TokenBatchSampler(LENGTHS, max_tokens=32))
    steps = accelerator.prepare(loader(make_batches(), group="world"))
    return {
        "sampler.loader(dataset": error_of(accelerator.prepare, plain),
        "group='world'": error_of(list, accelerator.prepare(loader(make_batches()))),
        "accelerator.load_state": error_of(list, accelerator.skip_first_batches(steps, 2)),
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [whole_run, resumed_run, accumulating, own_data_set, evaluating]
    scenarios += [saving_again, being_prepared, splitting_the_model, mistakes, in_microbatches]
    return run_scenarios(2, tmp_path_factory.mktemp("accelerate"), scenarios)


def test_prepare_keeps_every_example_once_and_trains_as_one_process(results):
    seen, trained = zip(*results[whole_run], strict=True)
    assert joined(seen) == [ids(batch) for batch in make_batches()]
    assert flat(joined(seen)) == EVERY_EXAMPLE
    np.testing.assert_allclose(trained[0], reference_weights(make_batches()), atol=1e-5)


def test_load_state_resumes_exactly(results):
    for whole, resumed in zip(results[whole_run], results[resumed_run], strict=True):
        assert resumed[0] == whole[0][3:]
        np.testing.assert_array_equal(resumed[1], whole[1])


def test_accumulate_steps_on_the_last_batch_and_metrics_lose_nothing(results):
    for syncs, gathered in results[accumulating]:
        assert syncs == [False, False, False, True, False, True]
        assert gathered == [ids(batch) for batch in make_batches(num_steps=6)]


def test_a_samplers_loader_stays_whole_and_resumes_in_its_second_epoch(results):
    first, second, resumed = map(joined, zip(*results[own_data_set], strict=True))
    assert flat(first) == flat(second) == EVERY_EXAMPLE and first != second
    assert resumed == second[2:]


def test_an_evaluation_loader_is_whole_after_load_state(results):
    assert flat(joined(results[evaluating])) == EVERY_EXAMPLE


def test_saving_right_after_a_resume_repeats_no_pass(results):
    assert results[saving_again] == [([0, 0], 6)] * 2


def test_microbatches_under_accumulate_train_as_whole_steps(results):
    for trained in results[in_microbatches]:
        np.testing.assert_allclose(trained, reference_weights(make_batches()), atol=1e-5)


def test_both_ways_to_prepare_are_noticed_and_inspection_is_not_one(results):
    assert results[being_prepared] == [[{False}, {True}, {True}]] * 2


def test_context_parallelism_refuses_packed_rows(results):
    for found in results[splitting_the_model]:
        assert found["packed"].startswith("ValueError") and "Plan with bucket" in found["packed"]
        assert "packed_context=True" in found["not prepared"] and found["meant"] == "no error"
        assert found["padded"] == [ids(batch) for batch in make_batches()]


def test_ranks_that_share_a_model_cannot_read_different_rows(results):
    for found in results[splitting_the_model]:
        assert all("shard=(rank // 2, 1)" in found[kind] for kind in ("loader", "sampler"))


def test_what_would_halve_or_repeat_data_stops_with_the_fix(results):
    for errors in results[mistakes]:
        for fix, error in errors.items():
            assert fix in error

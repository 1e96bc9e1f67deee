import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from agnoload.adapters.torch import TokenBatchSampler, loader
from tests.trainers.bigram import loss_share, make_model, make_optimizer, reference_weights
from tests.trainers.ranks import (
    EVERY_EXAMPLE,
    LENGTHS,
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
    scenarios += [saving_again, mistakes]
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


def test_what_would_halve_or_repeat_data_stops_with_the_fix(results):
    for errors in results[mistakes]:
        for fix, error in errors.items():
            assert fix in error

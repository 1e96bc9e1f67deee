import copy
import itertools
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import agnoload as ag
from agnoload.adapters.torch import loader
from agnoload.adapters.torch_memory import check_memory, fit_budget
from agnoload.memory import bucket_options
from tests.memory.runs import bucketed


class Run:
    """Training with buffers, dropout, a schedule and all three global generators."""

    def __init__(self, trouble=lambda tokens: None):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        layers = (torch.nn.Embedding(32, 16), torch.nn.Flatten(0, 1), torch.nn.BatchNorm1d(16))
        self.model = torch.nn.Sequential(*layers, torch.nn.Dropout(0.1))
        self.model.register_buffer("seen", torch.zeros(()), persistent=False)
        self.model.register_buffer("expanded", torch.ones(1).expand(4))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3], 0.5)
        self.state, self.trouble = [self.model, self.optimizer, self.schedule], trouble

    def __call__(self, batch):
        tokens = torch.as_tensor(batch["tokens"])
        self.model.seen = self.model.seen + 1
        x = self.model(tokens).view(*tokens.shape, -1)
        noise = random.random() + np.random.random()  # noqa: NPY002
        self.optimizer.zero_grad()
        (noise * (torch.softmax(x @ x.mT, -1) @ x).square().mean()).backward()
        self.trouble(tokens)
        self.optimizer.step()
        self.schedule.step()

    def values(self):
        model = self.model
        tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
        rate = self.optimizer.param_groups[0]["lr"]
        return copy.deepcopy([tensors, self.optimizer.state_dict()["state"], rate])


def run_out_of_memory(tokens):
    if tokens.numel() > 600:
        torch.empty(2**60, dtype=torch.uint8)  # which the real allocator refuses


@pytest.mark.parametrize("steps_before", [0, 2])
def test_trials_survive_running_out_of_memory_and_leave_no_trace(steps_before):
    batches, histories = bucketed(), []
    for trials in (False, True):
        run = Run(run_out_of_memory)
        for batch in batches[:steps_before]:
            run(batch)
        if trials:
            fit = fit_budget(run, batches, state=run.state, limit="1GB", length_step=4)
            assert 540 <= fit["max_tokens"]["tokens"] <= 600
            with pytest.raises(ValueError, match="runs out of memory"):
                check_memory(run, bucketed(max_tokens=2048), state=run.state)
        history = [run.values()]
        for batch in batches[steps_before:5]:
            run(batch)
        histories.append([*history, run.values()])
    torch.testing.assert_close(*histories, rtol=0, atol=0)


@pytest.mark.parametrize("every", [1, 4])
def test_the_peak_is_measured_with_the_optimisers_state(every):
    calls = itertools.count(1)
    weight = torch.nn.Parameter(torch.zeros(2**18))  # 1 MiB
    optimizer = torch.optim.Adam([weight])

    def step(batch):
        torch.empty(8 * 2**20, dtype=torch.uint8)
        weight.sum().backward()
        if next(calls) % every == 0:
            optimizer.step()

    report = check_memory(step, bucketed(max_shapes=1), state=[optimizer])
    # The weight, its gradient and two moments, beside the 8 MiB.
    assert report.peak == pytest.approx(12 * 2**20, rel=0.01)
    assert weight.grad is None
    assert not optimizer.state


def test_a_fitted_budget_passes_the_check_and_a_larger_one_does_not():
    run = Run()
    setting = {"state": run.state, "limit": "2MiB", "progress": False}
    fit = fit_budget(run, bucketed(row_multiple=2, shard=(0, 2)), **setting)
    assert fit["probes"] <= 2 * len(fit["shapes"]) + 3
    batches = bucketed(**bucket_options(fit), row_multiple=2, shard=(1, 2), max_shapes=1)
    report = check_memory(run, batches, **setting)
    assert 2**20 < report.peak <= 2**21
    with pytest.raises(ValueError, match="over the limit"):
        check_memory(run, batches.with_shard(0, 1), **setting)


def test_a_trial_gets_the_types_that_the_loader_gives():
    source = [{"tokens": [1, 2], "frames": np.ones((2, 3), ml_dtypes.bfloat16), "flag": True}]
    batches, seen = ag.Batches(source, ag.bucket([2], max_tokens=2)), []
    check_memory(seen.append, batches, state=[])
    types = [{k: v.dtype for k, v in batch.items()} for batch in (seen[0], *loader(batches))]
    assert types[0] == types[1] and types[0]["frames"] == torch.bfloat16


def test_other_errors_pass_through_and_the_state_is_put_back():
    run = Run(lambda tokens: tokens.view(7, 11, 13))
    before = run.values()
    with pytest.raises(RuntimeError, match="invalid for input"):
        fit_budget(run, bucketed(), state=run.state, limit="1GB")
    torch.testing.assert_close(run.values(), before, rtol=0, atol=0)


def test_bad_arguments_are_refused():
    run = Run()
    for options, message in [
        ({"state": [run.model], "limit": "1GB"}, "Adam that is not in state"),
        ({"state": run.model}, r"Pass \[model, optimizer\]"),
        ({"state": [torch.nn.LazyLinear(2)]}, "lazy"),
        ({"state": [run.model.parameters()]}, "cannot be put back"),
        ({"state": run.state}, "Pass limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_budget(run, bucketed(), **options)
    assert not run.optimizer.state

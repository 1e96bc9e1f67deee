"""The loader, memory fitting and a variable-length kernel, on the device that is present."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import agnoload as ag
from agnoload.adapters import torchdata
from agnoload.adapters.torch import TokenBatchSampler, loader
from agnoload.adapters.torch_memory import check_memory, fit_budget
from agnoload.memory import bucket_options
from agnoload.views import causal_mask, cu_seqlens, max_sequences, microbatches
from tests.memory.runs import bucketed
from tests.trainers.ranks import EVERY_EXAMPLE, LENGTHS, SOURCE, flat, ids, make_batches


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("make", [loader, torchdata.loader])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_are_pinned_where_there_is_a_device_and_arrive_whole(device, make, num_workers):
    batches, arrived = make_batches(), []
    options = {"num_workers": num_workers, "pin_memory": True}
    for parts in make(batches, transform=lambda batch: microbatches(batch, 2), **options):
        assert {t.is_pinned() for part in parts for t in part.values()} == {device == "cuda"}
        # Nothing waits for these copies, so memory that was used again too soon would show.
        arrived.append([part["tokens"].to(device, non_blocking=True) for part in parts])
    assert [torch.cat(parts).tolist() for parts in arrived] == [
        batch["tokens"].tolist() for batch in batches
    ]


@pytest.fixture
def default_device(device):
    """Without a GPU, "meta" is a default device that fails a CPU generator in the same place."""
    torch.set_default_device("meta" if device == "cpu" else device)
    yield torch.get_default_device()
    torch.set_default_device(None)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize(
    "options",
    [{}, {"pin_memory": True}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}],
)
def test_loaders_work_under_another_default_device(default_device, options):
    steps = loader(make_batches(), **options)
    sampler = TokenBatchSampler(LENGTHS, max_tokens=32)
    sampled = sampler.loader(EVERY_EXAMPLE, collate_fn=list, **options)
    for _ in range(2):
        assert [ids(batch) for batch in steps] == [ids(batch) for batch in make_batches()]
        assert flat(sampled) == EVERY_EXAMPLE
    assert torch.empty(1).device == default_device


def test_a_generator_on_the_default_device_still_works(device):
    with torch.device(device):
        steps = loader(make_batches(), num_workers=1, generator=torch.Generator(device))
        assert flat(map(ids, steps)) == EVERY_EXAMPLE


class Training:
    """A step whose memory grows with the batch, and which draws from the device's generator."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.width = 4096 if device == "cuda" else 32
        layers = torch.nn.Embedding(32, self.width), torch.nn.Dropout(0.1), torch.nn.GELU()
        self.model = torch.nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.state = [self.model, self.optimizer]

    def __call__(self, batch):
        self.optimizer.zero_grad()
        self.model(batch["tokens"]).square().mean().backward()
        self.optimizer.step()


def test_a_fitted_budget_trains_within_its_limit_and_trials_leave_no_trace(device):
    run = Training(device)
    held = torch.cuda.memory_allocated() if device == "cuda" else 0
    limit = held + run.width * 2**16
    generator = torch.cuda if device == "cuda" else torch
    before = copy.deepcopy([run.model.state_dict(), generator.get_rng_state()])
    setting = {"state": run.state, "limit": limit, "progress": False}
    batches = bucketed(**bucket_options(fit_budget(run, bucketed(), **setting)), max_shapes=1)
    report = check_memory(run, batches, **setting)
    assert limit / 2 < report.peak <= limit
    after = [run.model.state_dict(), generator.get_rng_state()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        for batch in loader(batches):
            run({key: value.to(device) for key, value in batch.items()})
        assert torch.cuda.max_memory_allocated() <= limit


def test_fitting_survives_the_device_running_out_of_memory(device):
    run = Training(device)

    def step(batch):
        run(batch)
        if batch["tokens"].numel() > 600:
            torch.empty(2**50, dtype=torch.uint8, device=device)

    # A GPU reports its own limit.
    limit = None if device == "cuda" else "1GB"
    fit = fit_budget(step, bucketed(), state=run.state, limit=limit, length_step=4, progress=False)
    assert 540 <= fit["max_tokens"]["tokens"] <= 600 and not run.optimizer.state


def by_offsets(query, key, value, offsets, longest):
    """Causal attention over [tokens, heads, size], within each range between two offsets."""
    if query.is_cuda:  # FlashAttention's own kernel
        halves = [tensor.bfloat16() for tensor in (query, key, value)]
        return varlen_attn(*halves, offsets, offsets, longest, longest, window_size=(-1, 0)).float()
    # A CPU has no such kernel, but nested tensors read offsets in the same way.
    parts = [
        torch.nested.nested_tensor_from_jagged(tensor, offsets.long()).unbind()
        for tensor in (query, key, value)
    ]
    attended = [
        scaled_dot_product_attention(*(t.transpose(0, 1) for t in sequence), is_causal=True)
        for sequence in zip(*parts, strict=True)
    ]
    return torch.cat(attended, dim=1).transpose(0, 1)


@pytest.mark.parametrize(("packed", "least"), [(True, False), (True, True), (False, False)])
def test_cu_seqlens_give_the_attention_and_gradients_of_the_dense_mask(device, packed, least):
    plan = ag.pack(LENGTHS, max_tokens=128, row_length=32, row_multiple=4)
    batches = ag.Batches(SOURCE, plan) if packed else make_batches()
    size = max_sequences(batches.plan) if least else None
    tolerance = 0.06 if device == "cuda" else 1e-5
    for batch in loader(batches, len(batches) - 2):
        batch = {key: value.to(device) for key, value in batch.items()}
        rows, length = batch["tokens"].shape
        drawn = np.random.default_rng(0).normal(size=(3, rows * length, 2, 64))
        inputs = torch.tensor(drawn, device=device).bfloat16().float().requires_grad_()
        found = by_offsets(*inputs, cu_seqlens(batch, size=size), length)
        in_rows = inputs.view(3, rows, length, 2, 64).transpose(2, 3)
        dense = scaled_dot_product_attention(*in_rows, attn_mask=causal_mask(batch))
        expected = dense.transpose(1, 2).flatten(0, 1)
        results = [(each, *torch.autograd.grad(each.sum(), inputs)) for each in (found, expected)]
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)

"""Ranks without torch.distributed. torch_xla has no build for this torch, so it has a stand-in."""

import sys
from itertools import islice
from types import SimpleNamespace

import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState

from agnoload.adapters.torch import TokenBatchSampler, loader
from tests.trainers.ranks import EVERY_EXAMPLE, LENGTHS, flat, ids, joined, make_batches


def stand_in(monkeypatch, rank, *, started=True, threads=1):
    def ordinal():
        assert started, "This would start the runtime, and no ranks could then be spawned."
        return rank

    xla = SimpleNamespace(
        runtime=SimpleNamespace(
            global_ordinal=ordinal, world_size=lambda: 2, addressable_device_count=lambda: threads
        ),
        _XLAC=SimpleNamespace(_xla_runtime_is_initialized=lambda: started),
    )
    monkeypatch.setitem(sys.modules, "torch_xla", xla)


@pytest.fixture
def tell_accelerate():
    Accelerator(cpu=True)
    yield lambda **facts: vars(PartialState()).update(num_processes=2, **facts)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["torch_xla", "accelerate"])
def become(request, monkeypatch, tell_accelerate):
    if request.param == "torch_xla":
        return lambda rank: stand_in(monkeypatch, rank)
    return lambda rank: tell_accelerate(process_index=rank, backend="xla")


def test_every_core_reads_its_own_rows(become):
    planned, by_hand, sampled = [], [], []
    for rank in range(2):
        become(rank)
        planned.append([ids(batch) for batch in loader(make_batches(), group="world")])
        by_hand.append([ids(batch) for batch in loader(make_batches((rank, 2)))])
        sampled.append(list(TokenBatchSampler(LENGTHS, max_tokens=32)))
    assert joined(planned) == joined(by_hand) == [ids(batch) for batch in make_batches()]
    assert flat(joined(sampled)) == EVERY_EXAMPLE


def test_whole_steps_on_every_core_are_refused(become):
    early = TokenBatchSampler(LENGTHS, max_tokens=32)
    become(1)
    with pytest.raises(ValueError, match="Rank 1 of 2 would read whole steps"):
        list(loader(make_batches()))
    with pytest.raises(ValueError, match="built for 1 rank"):
        list(early)


def test_a_pass_that_could_move_one_core_on_is_refused(become):
    become(0)
    sampler = TokenBatchSampler(LENGTHS, max_tokens=32)
    assert next(iter(sampler)) == next(iter(sampler))
    list(islice(sampler, 2))
    with pytest.raises(ValueError, match="Call set_epoch before every pass"):
        list(sampler)


def test_a_look_before_the_ranks_are_spawned_leaves_the_runtime_alone(monkeypatch):
    stand_in(monkeypatch, 0, started=False)
    assert ids(next(iter(loader(make_batches(), group="world")))) == ids(make_batches()[0])


def test_ranks_that_are_threads_take_their_shard_where_the_loader_is_built(monkeypatch):
    early = loader(make_batches(), group="world")
    stand_in(monkeypatch, 1, threads=2)
    steps = loader(make_batches(), group="world")
    stand_in(monkeypatch, 0, threads=2)  # what a thread that reads ahead is told
    assert list(map(ids, steps)) == list(map(ids, make_batches((1, 2))))
    with pytest.raises(ValueError, match="Build one in each rank"):
        list(early)


def test_a_process_group_that_was_shut_down_leaves_one_rank(tell_accelerate):
    tell_accelerate(process_index=0, backend="gloo")
    assert flat(map(ids, loader(make_batches(), group="world"))) == EVERY_EXAMPLE

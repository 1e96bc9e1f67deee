"""The checks that ranks agree, and sharding by group, on plain torch.distributed."""

import warnings
from datetime import timedelta
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed._tensor import DTensor, Replicate  # public only in later versions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import agnoload as ag
from agnoload.adapters.torch import TokenBatchSampler, loader, ranks
from tests.adapters.runs import numbered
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
)


def mistakes(folder):
    rank = dist.get_rank()
    order = slice(None, None, -1 if rank else 1)
    plan = ag.bucket(LENGTHS[order], max_tokens=64, row_multiple=2)
    fixed = ag.fixed(len(SOURCE), batch_size=4, row_multiple=2)
    resumed = loader(make_batches((rank, 2)))
    if rank == 0:
        resumed.load_state_dict(make_batches().plan.state(2))
    late = TokenBatchSampler(LENGTHS, max_tokens=32)
    late.set_epoch(rank)
    wrong = {
        "file order": loader(ag.Batches(SOURCE[order], plan, shard=(rank, 2))),
        "fixed file order": loader(ag.Batches(SOURCE[order], fixed, shard=(rank, 2))),
        "run length": loader(make_batches((rank, 2), num_steps=5 + rank)),
        "start": loader(make_batches((rank, 2)), rank),
        "checkpoint on one rank": resumed,
        "data": loader(numbered(reverse=rank), group="world"),
        "masks": loader(numbered(loss_mask=False if rank else None), group="world"),
        "padding": loader(numbered(pad_value=rank), group="world"),
        "sampler data": TokenBatchSampler([4] * 8, max_tokens=8).loader([*range(8)][order]),
        "no shard": loader(make_batches()),
        "same shard": loader(make_batches((0, 2))),
        "too many shards": loader(make_batches((rank, 4))),
        "sampler seed": TokenBatchSampler(LENGTHS, max_tokens=32, seed=rank),
        "sampler epoch": late,
        "sampler rank": TokenBatchSampler(LENGTHS, max_tokens=32, rank=0, world_size=2),
    }
    return {name: error_of(list, value) for name, value in wrong.items()}


def with_other_features(folder):
    source = [{**example, "label": 1} for example in SOURCE]
    features = ["tokens", "label"][: 1 + dist.get_rank()]
    batches = ag.Batches(source, make_batches().plan, features=features)
    with warnings.catch_warnings(record=True, action="always") as caught:
        seen = [ids(batch) for batch in loader(batches, group="world")]
    return seen, " ".join(str(each.message) for each in caught)


def alone_and_together(folder):
    rank, alone = dist.get_rank(), None
    train = loader(make_batches(), group="world")
    if rank == 0:
        alone = [ids(batch) for batch in loader(make_batches(), group="self")]
    first = [ids(batch) for batch in train]
    # A plan's passes all start at one step, so a later pass on one rank waits for no other.
    again = [ids(batch) for batch in train] if rank else first
    return alone, first, again, list(TokenBatchSampler(LENGTHS, max_tokens=32))


def peeked(batches):
    next(iter(batches))
    return batches


# A rank imports this module before it joins the others, as a Lightning script runs up to `fit`.
PEEKED = [
    peeked(loader(make_batches(), group="world")),
    peeked(loader(make_batches())),
    peeked(TokenBatchSampler(LENGTHS, max_tokens=32)),
]


def after_a_peek(folder):
    grouped, whole, sampler = PEEKED
    return [ids(batch) for batch in grouped], error_of(list, whole), error_of(list, sampler)


MANY = np.tile(LENGTHS, 20)  # A pass of these is no short one.


def together(data):
    """A pass in which every batch ends in a collective, as it does in training."""
    seen = []
    for batch in data:
        dist.all_reduce(torch.zeros(1))
        seen.append(batch)
    return seen


def sampled(kind, lengths=MANY):
    sampler, dataset = TokenBatchSampler(lengths, max_tokens=32), range(len(lengths))
    if kind == "loader":
        return sampler, sampler.loader(dataset, collate_fn=list)
    workers = int(kind == "workers")
    return sampler, DataLoader(dataset, batch_sampler=sampler, collate_fn=list, num_workers=workers)


def drifting(folder):
    """What each rank is told at its first batch, after rank 0 has gone ahead by itself."""
    rank, errors = dist.get_rank(), {}

    def after(data, count):
        if rank == 0:
            list(islice(data, count))
        error = error_of(peeked, data)
        dist.barrier()
        return error

    with patch.object(ranks, "MEETING_TIMEOUT", timedelta(seconds=0.1)):
        for kind in ("plain", "workers", "loader"):
            errors[kind] = after(sampled(kind)[1], 3)
        errors["a whole pass"] = after(sampled("plain", LENGTHS)[1], None)
        steps = loader(make_batches(), 3, group="world")
        errors["a plan's whole pass"] = after(steps, None)
    sampler, data = sampled("plain", LENGTHS)
    together(data)
    sampler.set_epoch(2 - rank)
    for turn in (1, 0):
        if rank == turn:
            errors["set_epoch"] = error_of(peeked, data)
        dist.barrier()
    return errors


def looking_harmlessly(folder):
    """A look on one rank changes nothing and waits for nobody. All ranks may end a pass early."""
    seen = []
    with warnings.catch_warnings(action="error"):
        sampler, data = sampled("workers")
        for epoch in range(2):
            sampler.set_epoch(epoch)
            seen.append(together(data))
            if dist.get_rank() == 0:
                next(iter(data))
            dist.barrier()
        for kind in ("plain", "loader"):
            _, data = sampled(kind)
            for count in (None, 3, None):
                if dist.get_rank() == 0:
                    next(iter(data))
                whole = together(islice(data, count))
            seen.append(whole)
        return seen


def changing_course(folder):
    def run(max_tokens):
        steps, seen = loader(make_batches(), group="world", num_workers=1), []
        for batch in steps:
            seen.append(ids(batch))
            if batch["step"] == 1:
                plan = steps.batches.plan.rebudget(at_step=2, max_tokens=max_tokens)
                steps.set_batches(ag.Batches(SOURCE, plan))
        return seen

    return run(128), error_of(run, 128 + 64 * dist.get_rank())


def without_a_store(folder):
    """MPI has no store. The collective that takes its place runs here on gloo."""
    with patch.object(dist, "get_backend", return_value="mpi"):
        wrong = error_of(list, loader(make_batches(seed=dist.get_rank()), group="world"))
        return wrong, together(sampled("plain", LENGTHS)[1])


def absent_rank(folder):
    if dist.get_rank():
        return None
    store = ranks.shared_store()
    store.set_timeout(timedelta(seconds=0.2))
    return error_of(list, loader(make_batches((0, 2))))


def tensor_parallel(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = make_model()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(output_layouts=Replicate())})
    optimizer, seen = make_optimizer(model), []

    def train(steps):
        for batch in steps:
            optimizer.zero_grad()
            loss_share(model, batch).backward()
            for parameter in model.parameters():
                grad = parameter.grad
                local = grad.to_local() if isinstance(grad, DTensor) else grad
                dist.all_reduce(local, group=mesh["dp"].get_group())
            optimizer.step()
            seen.append(ids(batch))

    first = loader(make_batches(), group=mesh["dp"])
    train(batch for _, batch in zip(range(3), first, strict=False))
    second = loader(make_batches(), group=mesh["dp"].get_group())
    second.load_state_dict(first.state_dict())
    train(second)
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    other_peer = loader(make_batches(seed=mesh["tp"].get_local_rank()), group=mesh["dp"])
    return {
        "seen": seen,
        "weights": torch.cat([p.detach().flatten() for p in whole]).numpy(),
        "sampled": list(TokenBatchSampler(LENGTHS, max_tokens=32, group=mesh["dp"])),
        "peers differ": error_of(list, other_peer),
    }


def shards_by_hand(folder):
    return [ids(batch) for batch in loader(make_batches((dist.get_rank() // 2, 2)))]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    scenarios = [mistakes, alone_and_together, after_a_peek, tensor_parallel]
    scenarios += [drifting, looking_harmlessly, without_a_store]
    scenarios += [with_other_features, changing_course, absent_rank]
    return run_scenarios(2, tmp_path_factory.mktemp("two"), scenarios, tcp=True)


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return run_scenarios(4, tmp_path_factory.mktemp("four"), [tensor_parallel, shards_by_hand])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("file order", "the fingerprint is"),
        ("fixed file order", "the lengths' hash is"),
        ("run length", "the number of steps is 5 on rank 0 and 6 on rank 1"),
        ("start", "the start step is 0 on rank 0 and 1 on rank 1"),
        ("checkpoint on one rank", "the start step is 2 on rank 0 and 0 on rank 1"),
        ("data", "the data's hash by examples is"),
        ("masks", "the list of masks is loss_mask on rank 0 and empty on rank 1"),
        ("padding", "the pad_value of 'tokens' is 0 on rank 0 and 1 on rank 1"),
        ("sampler data", "the data's hash by examples is"),
        ("no shard", "pass group='world'"),
        ("same shard", "rank 1 has shard 0 of 2"),
        ("too many shards", "do not cover a step"),
        ("sampler seed", "the fingerprint is"),
        ("sampler epoch", "the epoch is 0 on rank 0 and 1 on rank 1"),
        ("sampler rank", "do not cover a step"),
    ],
)
def test_ranks_that_disagree_all_get_an_error(two, mistake, message):
    for errors in two[mistakes]:
        assert errors[mistake].startswith("ValueError") and message in errors[mistake]


def test_ranks_may_read_other_features_of_the_same_rows(two):
    seen, said = zip(*two[with_other_features], strict=True)
    assert all("the features' hash is" in each for each in said)
    assert joined(seen) == [ids(batch) for batch in make_batches()]


def test_rank_zero_can_evaluate_alone_between_shared_passes(two):
    alone, first, again, sampled = zip(*two[alone_and_together], strict=True)
    assert alone[0] == joined(first) == [ids(batch) for batch in make_batches()]
    assert again == first
    assert flat(joined(sampled)) == EVERY_EXAMPLE


def test_a_look_at_one_batch_before_the_ranks_start_changes_nothing(two):
    seen, whole, sampled = zip(*two[after_a_peek], strict=True)
    assert joined(seen) == [ids(batch) for batch in make_batches()]
    assert all("group='world'" in error for error in whole)
    assert all("built for 1 rank" in error for error in sampled)


def test_a_rank_that_has_drifted_gets_no_batch_so_that_no_update_is_made(two):
    ahead, _ = two[drifting]
    assert len(ahead) == 6 and "the epoch is 1 on rank 1 and 2 on rank 0" in ahead["set_epoch"]
    assert all(error.startswith("ValueError: The ranks have drifted") for error in ahead.values())


def test_a_look_that_moves_no_rank_apart_costs_nothing(two):
    for by_rank in zip(*two[looking_harmlessly], strict=True):
        assert flat(joined(by_rank)) == list(range(len(MANY)))


def test_ranks_change_their_plan_together_or_all_get_an_error(two):
    seen, errors = zip(*two[changing_course], strict=True)
    changed = make_batches().plan.rebudget(at_step=2, max_tokens=128)
    assert joined(seen) == [step.indices.tolist() for step in changed]
    assert all("the fingerprint is" in error for error in errors)


def test_ranks_without_a_store_still_compare_their_plans(two):
    errors, seen = zip(*two[without_a_store], strict=True)
    assert all("the fingerprint is" in error for error in errors)
    assert flat(joined(seen)) == EVERY_EXAMPLE


def test_a_rank_that_never_starts_is_named(two):
    assert "Rank 1 did not start its loader" in two[absent_rank][0]


@pytest.mark.parametrize("ranks", ["two", "four"])
def test_tensor_parallel_peers_share_rows_and_train_as_one_process(ranks, request):
    found = request.getfixturevalue(ranks)[tensor_parallel]
    for key in ("seen", "sampled"):
        by_rank = [each[key] for each in found]
        assert by_rank[0::2] == by_rank[1::2]
        assert flat(joined(by_rank[0::2])) == EVERY_EXAMPLE
    for each in found:
        np.testing.assert_allclose(each["weights"], reference_weights(make_batches()), atol=1e-5)
        assert "the fingerprint is" in each["peers differ"]


def test_shards_that_cover_a_step_twice_need_no_group(four):
    assert flat(joined(four[shards_by_hand][0::2])) == EVERY_EXAMPLE

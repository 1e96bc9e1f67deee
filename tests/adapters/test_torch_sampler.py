import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import agnoload as ag
from agnoload.adapters.torch import TokenBatchSampler
from tests.trainers.ranks import EVERY_EXAMPLE, LENGTHS, flat, joined


def sampler(rank=0, size=1, lengths=LENGTHS, **options):
    options = {"max_tokens": 48, **options}
    return TokenBatchSampler(lengths, rank=rank, world_size=size, **options)


def epochs(count):
    fresh = sampler()
    return [list(fresh) for _ in range(count)]


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=60),
    size=st.integers(1, 4),
    max_rows=st.none() | st.integers(2, 5),
)
def test_ranks_get_equally_many_batches_within_budget_and_none_empty(lengths, size, max_rows):
    try:
        ranks = [sampler(rank, size, lengths, max_rows=max_rows) for rank in range(size)]
    except ValueError as error:
        assert "empty batch" in str(error)
        fewest = len(sampler(0, 1, lengths, max_rows=max_rows))
        assert -(-fewest // size) * size > len(lengths)
        return
    for _ in range(2):
        by_rank = [list(rank) for rank in ranks]
        assert flat(joined(by_rank)) == list(range(len(lengths)))
        assert len(by_rank[0]) == len(ranks[0])
        for batch in (batch for batches in by_rank for batch in batches):
            assert 1 <= len(batch) <= (max_rows or 48)
            assert len(batch) * max(lengths[n] for n in batch) <= 48


def test_each_feature_has_its_own_budget():
    lengths, budget = {"a": LENGTHS, "b": LENGTHS[::-1] * 2}, {"a": 48, "b": 70}
    for batch in sampler(1, 2, lengths, max_tokens=budget):
        assert all(len(batch) * lengths[f][batch].max() <= budget[f] for f in budget)


def test_ranks_take_different_lengths_where_nothing_else_avoids_an_empty_batch():
    by_rank = [list(sampler(rank, 4, [58, 24, 11, 8, 5, 3], max_tokens=64)) for rank in range(4)]
    assert all(map(all, by_rank)) and flat(joined(by_rank)) == list(range(6))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_order_moves_on_without_set_epoch(options):
    expected = epochs(3)
    assert expected[0] != expected[1] != expected[2]
    steps = DataLoader(EVERY_EXAMPLE, batch_sampler=sampler(), collate_fn=list, **options)
    assert list(steps) == expected[0]
    assert list(islice(steps, 1)) == expected[1][:1]
    assert list(steps) == expected[2]


def test_set_epoch_selects_the_order():
    chosen = sampler()
    for epoch in (2, 2, 0):
        chosen.set_epoch(epoch)
        assert list(chosen) == epochs(3)[epoch]


def test_resume_is_exact_at_every_batch_with_or_without_set_epoch():
    expected, running = epochs(3), sampler()
    running.set_epoch(1)
    states = [running.state_dict()] + [running.state_dict() for _ in running]
    for position, state in enumerate(states):
        resumed = sampler()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        if position % 2:
            resumed.set_epoch(1)
        assert resumed.state_dict() == state
        assert [list(resumed), list(resumed)] == [expected[1][position:], expected[2]]
    resumed.load_state_dict(running.state_dict())
    assert list(resumed) == expected[2]


@pytest.mark.parametrize("how", ["consumed", "loader"])
def test_workers_that_read_ahead_do_not_move_the_state(how):
    running, options = sampler(), {"collate_fn": list, "num_workers": 2}
    if how == "loader":
        steps = running.loader(EVERY_EXAMPLE, **options)
        states = [steps.state_dict() for _ in steps]
    else:
        steps = DataLoader(EVERY_EXAMPLE, batch_sampler=running, **options)
        states = [running.state_dict(consumed=n) for n, _ in enumerate(steps, 1)]
    for position, state in enumerate(states, 1):
        resumed = sampler().loader(EVERY_EXAMPLE, collate_fn=list)
        resumed.load_state_dict(state)
        assert list(resumed) == epochs(1)[0][position:]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_torchdata_resumes_the_sampler_and_checks_its_plan(num_workers):
    def stateful(**options):
        batches = sampler(**options)
        return StatefulDataLoader(
            EVERY_EXAMPLE, batch_sampler=batches, collate_fn=list, num_workers=num_workers
        )

    expected, steps = epochs(3), stateful()
    list(steps)
    between, within = steps.state_dict(), [steps.state_dict() for _ in steps]
    for state, position in [(between, 0), (within[2], 3), (within[-1], len(steps))]:
        resumed = stateful()
        resumed.load_state_dict(state)
        assert [list(resumed), list(resumed)] == [expected[1][position:], expected[2]]
    with pytest.raises(ValueError, match="seed was 0, and is now 1"):
        other = stateful(seed=1)
        other.load_state_dict(within[2])
        iter(other)


@pytest.mark.parametrize("sizes", [(2, 3, 1), (4, 1, 2), (1, 2, 2)])
def test_an_epoch_goes_on_across_numbers_of_ranks_with_every_example_once(sizes):
    lengths, state, seen = np.tile(LENGTHS, 3), None, []
    for size, steps in zip(sizes, (2, 3, None), strict=True):
        ranks = [sampler(rank, size, lengths, max_rows=6) for rank in range(size)]
        for rank in ranks:
            rank.load_state_dict(state) if state else rank.set_epoch(4)
        by_rank = [list(islice(rank, steps)) for rank in ranks]
        batches = [batch for each in by_rank for batch in each]
        assert all(len(batch) * max(8, lengths[batch].max()) <= 48 for batch in batches)
        seen += joined(by_rank)
        state = json.loads(json.dumps(ranks[-1].state_dict()))
    assert flat(seen) == list(range(len(lengths)))
    fresh = sampler(0, sizes[-1], lengths, max_rows=6)
    fresh.set_epoch(5)
    assert list(ranks[0]) == list(fresh)


def test_leaving_such_an_epoch_early_is_not_silent():
    before = sampler(0, 2)
    after = sampler().loader(EVERY_EXAMPLE, num_workers=1, prefetch_factor=50)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    next(iter(after))
    with pytest.warns(UserWarning, match="batches early"):
        after.set_epoch(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"seed": 1, "size": 2}, "seed was 0, and is now 1"),
        ({"lengths": LENGTHS[::-1]}, "the lengths differ"),
        ({"max_tokens": 64}, "max_tokens was 48, and is now 64"),
    ],
)
def test_a_state_of_another_sampler_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sampler(**options).load_state_dict(sampler().state_dict())


def test_a_remainder_too_small_for_the_new_ranks_is_dropped_if_asked():
    options = {"lengths": [24] * 10, "remainder": "drop"}
    before, after = sampler(0, 1, **options), sampler(0, 4, **options)
    list(islice(before, len(before) - 1))
    after.load_state_dict(before.state_dict())
    assert [len(list(after)) for _ in range(2)] == [0, len(after)]


def test_a_data_set_that_raises_stop_iteration_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="raised StopIteration at batch 0"):
        list(sampler().loader(EVERY_EXAMPLE, collate_fn=lambda _: next(iter(()))))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sampler(0, 4, [3, 3, 3]), "empty batch"),
        (lambda: sampler(0, 2, [40, 40, 40]), "empty batch"),
        (lambda: sampler(2, 2), "rank=2"),
        (lambda: sampler(None, 2), "Pass rank too"),
        (lambda: sampler(max_tokens=8), "longer than"),
        (lambda: sampler(too_long="split"), "whole examples"),
        (lambda: sampler(num_epochs=2), "num_epochs"),
        (lambda: sampler(batch_size=2), "Use max_rows"),
        (lambda: sampler(drop_last=True), "Use remainder='drop'"),
        (lambda: sampler(lengths=ag.mix({"a": LENGTHS}, weights={"a": 1})), "a mixture"),
        (lambda: sampler().loader(range(3)), "one length for each example"),
        (lambda: sampler().load_state_dict({"step": 3}), "not a sampler's state"),
        (lambda: sampler().set_epoch(-1), "epoch=-1"),
    ],
)
def test_bad_arguments_fail_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        build()

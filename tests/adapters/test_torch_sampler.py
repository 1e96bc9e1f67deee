import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from accelerate.data_loader import DataLoaderShard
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
    assert list(islice(steps, 2)) == expected[1][:2]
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


@pytest.mark.parametrize("how", ["consumed", "loader", "plain", "prepared"])
def test_workers_that_read_ahead_do_not_move_the_state(how):
    running, options = sampler(), {"collate_fn": list, "num_workers": 2}
    if how == "loader":
        steps = running.loader(EVERY_EXAMPLE, **options)
        states = [steps.state_dict() for _ in steps]
    elif how == "consumed":
        steps = DataLoader(EVERY_EXAMPLE, batch_sampler=running, **options)
        states = [running.state_dict(consumed=n) for n, _ in enumerate(steps, 1)]
    else:
        kind = DataLoader if how == "plain" else DataLoaderShard
        states = [
            running.state_dict() for _ in kind(EVERY_EXAMPLE, batch_sampler=running, **options)
        ]
        assert states.pop() == running.state_dict() and running.state_dict()["epoch"] == 1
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


def test_leaving_such_an_epoch_early_is_refused():
    before = sampler(0, 2)
    after = sampler().loader(EVERY_EXAMPLE, num_workers=1, prefetch_factor=50)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    list(islice(after, 5))
    with pytest.raises(ValueError, match="batches early"):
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


def test_a_data_set_that_changes_its_size_is_refused_at_the_next_pass():
    dataset = list(EVERY_EXAMPLE)
    steps = sampler().loader(dataset, num_workers=1, persistent_workers=True)
    list(steps)
    dataset.append(45)
    with pytest.raises(ValueError, match="has 46 examples"):
        list(steps)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_loaders_sampler_sets_the_epoch(options):
    steps = sampler().loader(EVERY_EXAMPLE, collate_fn=list, **options)
    for epoch in (2, 2, 0):
        steps.sampler.set_epoch(epoch)
        assert list(steps) == epochs(3)[epoch]


def loaded_in_epoch_two(**options):
    running, resumed = sampler(), sampler().loader(EVERY_EXAMPLE, collate_fn=list, **options)
    running.set_epoch(2)
    list(islice(running, 3))
    resumed.load_state_dict(running.state_dict())
    return resumed


@pytest.mark.filterwarnings("ignore:.*its pass is empty")
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_loop_over_all_epochs_gives_what_the_state_has_left_even_after_a_look(num_workers):
    resumed, seen, expected = loaded_in_epoch_two(num_workers=num_workers), [], epochs(4)
    list(islice(resumed, 2))
    for epoch in range(4):
        resumed.set_epoch(epoch)
        seen.append(list(resumed))
    assert seen == [[], [], expected[2][3:], expected[3]]


def test_fabrics_count_of_passes_does_not_undo_a_state():
    from lightning.fabric.wrappers import _FabricDataLoader

    resumed, expected = _FabricDataLoader(loaded_in_epoch_two()), epochs(4)
    assert [list(resumed), list(resumed)] == [expected[2][3:], expected[3]]


def test_a_loop_of_looks_does_not_stay_at_one_batch():
    looked_at = sampler()
    assert [next(iter(looked_at)) for _ in range(8)][5:] == [e[0] for e in epochs(4)[1:]]


def test_batches_out_of_order_have_no_state():
    running = sampler()
    next(iter(DataLoader(EVERY_EXAMPLE, batch_sampler=running, num_workers=1, in_order=False)))
    with pytest.raises(ValueError, match="in_order=False"):
        running.state_dict()


@pytest.mark.parametrize("size", [1, 2, 8])
def test_the_report_counts_what_an_epoch_drops(size):
    lengths = [4] * 100 + [99] * 900
    ranks = [sampler(rank, size, lengths, too_long="drop") for rank in range(size)]
    report = ranks[0].report()
    assert (report.kept, report.dropped, report.tokens) == (100, 900, {"tokens": 400})
    assert report.steps == len(ranks[0]) and "900 dropped" in repr(report)
    assert flat(joined([list(rank) for rank in ranks])) == list(range(100))


def test_the_report_counts_a_dropped_remainder_once():
    dropping = sampler(0, 1, [8] * 23, remainder="drop", max_shapes=1)
    assert dropping.report().left_out == 23 - len(flat(dropping)) > 0


@pytest.mark.parametrize("mixed", [False, True])
def test_a_shared_budget_holds_all_features_stacked(mixed):
    pairs = {"chosen": LENGTHS, "rejected": LENGTHS[::-1] + 3}
    lengths = ag.mix({"group": ag.mix({"a": pairs})}) if mixed else pairs
    by_rank = [list(sampler(r, 2, lengths, max_tokens=96, shared_budget=True)) for r in range(2)]
    longest = np.maximum(*pairs.values())
    stacked = [2 * len(batch) * longest[batch].max() for rank in by_rank for batch in rank]
    assert 80 < max(stacked) <= 96 and flat(joined(by_rank)) == EVERY_EXAMPLE


def mixture(repeats=1, **options):
    return ag.mix({"web": np.tile(LENGTHS, repeats), "code": LENGTHS[:10] + 4}, **options)


@pytest.mark.parametrize(("size", "repeats"), [(1, 1), (3, 1), (3, 40)])
def test_a_mixture_without_weights_gives_every_example_once_an_epoch(size, repeats):
    ranks = [sampler(rank, size, mixture(repeats)) for rank in range(size)]
    for _ in range(2):
        by_rank = [list(rank) for rank in ranks]
        assert all(map(all, by_rank)) and len(by_rank[0]) == len(ranks[0])
        assert flat(joined(by_rank)) == list(range(45 * repeats + 10))


def test_a_weighted_mixture_has_equal_epochs_and_the_shares_asked_for():
    ranks = [sampler(rank, 2, mixture(4, weights=[7, 3])) for rank in range(2)]
    lengths, seen = np.concatenate([np.tile(LENGTHS, 4), LENGTHS[:10] + 4]), []
    for _ in range(20):
        by_rank = [list(rank) for rank in ranks]
        assert len(by_rank[0]) == len(ranks[0])
        assert all(0 < len(b) * lengths[b].max() <= 48 for rank in by_rank for b in rank)
        seen += flat(joined(by_rank))
    seen = np.array(seen)
    assert lengths[seen[seen >= 180]].sum() / lengths[seen].sum() == pytest.approx(0.3, abs=0.01)
    assert [source.asked for source in ranks[0].report().sources] == [0.7, 0.3]


def test_a_mixture_goes_on_under_the_ordering_of_its_state():
    old, new = (sampler(0, 2, mixture(4, weights=[7, 3]), **o) for o in ({"ordering": 1}, {}))
    assert list(islice(old, 9)) != list(islice(new, 9))
    state = old.state_dict()
    for each in (old, new):
        each.load_state_dict(state)
    assert [list(new), list(new)] == [list(old), list(old)]


@pytest.mark.parametrize("repeats", [2, 40])
def test_a_mixture_loses_no_sources_place_when_the_number_of_ranks_changes(repeats):
    def build(size):
        return [sampler(rank, size, mixture(repeats, weights=[7, 3])) for rank in range(size)]

    (alone,), before, after = build(1), build(3), build(2)
    expected = [Counter(flat(alone)) for _ in range(2)]
    seen = flat(joined([list(islice(rank, 3)) for rank in before]))
    for rank in after:
        rank.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    rest, later = (flat(joined([list(rank) for rank in after])) for _ in range(2))
    assert [Counter(seen + rest), Counter(later)] == expected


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
        (lambda: sampler(0, 2, ag.mix({"a": [40], "b": [40, 40]})), "empty batch"),
        (lambda: sampler(lengths=ag.mix({"a": 5})), "lengths"),
        (lambda: sampler(max_tokens={"tokens": 9}, shared_budget=True), "pass one int"),
        (lambda: sampler(0, 1, {"a": [30], "b": [2]}, shared_budget=True), "share of one of 2"),
        (lambda: list(DataLoader(range(50), batch_sampler=sampler())), "has 50 examples"),
        (lambda: list(StatefulDataLoader(range(50), batch_sampler=sampler())), "has 50 examples"),
        (lambda: sampler().loader(range(3)), "one length for each example"),
        (lambda: sampler().load_state_dict({"step": 3}), "not a sampler's state"),
        (lambda: sampler().set_epoch(-1), "epoch=-1"),
    ],
)
def test_bad_arguments_fail_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        build()

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnoload as ag
from tests.plans import assert_once_an_epoch, assert_sound, sentence_pairs

CHATS = np.clip(np.random.default_rng(0).lognormal(6.3, 0.9, 8000), 1, 2048).astype(int)


def test_the_report_sets_rows_used_against_the_lower_bound():
    lengths = sentence_pairs(10_000)
    plan = ag.pack(lengths, max_tokens=4096, row_length=128, row_multiple=8)
    packing = plan.report().packing
    assert packing.rows == sum(len(set(step.rows.tolist())) for step in plan)
    assert packing.lower_bound == max(-(-int(n.sum()) // 128) for n in lengths.values())
    assert packing.lower_bound / packing.rows >= 0.985
    assert packing.max_segments == max(np.bincount(step.rows).max() for step in plan)
    assert len(plan) == -(-packing.rows // 32)


def test_suggested_row_lengths_fill_both_sides():
    lengths = sentence_pairs(2000)
    lengths["targets"] = lengths["targets"] // 3 + 1
    report = ag.pack(lengths, max_tokens=2048, row_length=256).report()
    better = ag.pack(lengths, max_tokens=2048, row_length=report.packing.suggested_row_length)
    assert report.density < 0.7 and better.report().density > 0.93


def test_row_mates_change_between_epochs_as_far_as_the_report_says():
    def rows(plan, epoch):
        steps = [step for step in plan if step.epoch == epoch]
        return {frozenset(s.indices[s.rows == row].tolist()) for s in steps for row in set(s.rows)}

    free = ag.pack([3, 5] * 200, max_tokens=64, row_length=8, num_epochs=2)
    assert free.report().packing.movable == 1 and len(rows(free, 0) & rows(free, 1)) < 20
    tied = ag.pack([1, 7, 2, 6, 3, 5], max_tokens=8, row_length=8, num_epochs=2)
    assert tied.report().packing.movable == 0 and rows(tied, 0) == rows(tied, 1)


@pytest.mark.parametrize("most", [1, 2, 5])
def test_max_segments_caps_a_row(most):
    plan = ag.pack([0, 1, 2, 3] * 50, max_tokens=256, row_length=64, max_segments=most)
    assert_once_an_epoch(plan, 200, 1)
    assert max(np.bincount(step.rows).max() for step in plan) == most
    assert plan.report().packing.rows == plan.report().packing.lower_bound


@pytest.mark.parametrize(("rows", "multiple"), [(128, 8), (120, 8), (120, 1), (90, 6)])
def test_shards_carry_equal_attention_cost(rows, multiple):
    plan = ag.pack(CHATS, max_tokens=rows * 2048, row_length=2048, row_multiple=multiple)
    for count in (2, 8) if rows % 8 == 0 else (2, 3, 6):
        cost = np.array(
            [[(CHATS[s.shard(k, count).indices] ** 2).sum() for k in range(count)] for s in plan]
        )
        assert np.median(cost.max(axis=1) / cost.mean(axis=1)) < 1.02


@pytest.mark.parametrize("planner", ["bucket", "pack"])
@settings(max_examples=50)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=40), st.integers(1, 20), st.booleans())
def test_splitting_loses_no_token_and_cuts_nothing_that_fits(planner, lengths, limit, shuffle):
    option = {"bucket": "max_length", "pack": "row_length"}[planner]
    plan = getattr(ag, planner)(
        lengths, max_tokens=80, too_long="split", row_multiple=2, shuffle=shuffle, **{option: limit}
    )
    assert_sound(plan, {"tokens": np.array(lengths)})
    pieces = [
        piece
        for step in plan
        for piece in zip(step.indices, step.starts["tokens"], step.lengths["tokens"], strict=True)
    ]
    assert sorted(pieces) == [
        (example, start, min(limit, length - start))
        for example, length in enumerate(lengths)
        for start in range(0, max(length, 1), limit)
    ]
    report = plan.report()
    assert report.split == sum(n > limit for n in lengths) and report.tokens_lost == {"tokens": 0}


def test_only_features_of_equal_lengths_split_together():
    options = {"max_tokens": 8, "row_length": 4, "too_long": "split"}
    assert len(ag.pack({"tokens": [9, 2], "labels": [9, 2]}, **options)) == 2
    with pytest.raises(ValueError, match="independent features"):
        ag.pack({"inputs": [9, 2], "targets": [3, 2]}, **options)

"""`chunk`: every token once a pass, in full rows."""

from itertools import islice, takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnoload as ag
from agnoload.planning.step import join_shards
from tests.plans import assert_sound

LENGTHS = np.random.default_rng(0).lognormal(3, 1.2, 600).astype(int)

documents = st.lists(st.sampled_from([0, 1, 1, 2, 5, 16, 70]), min_size=1, max_size=40).filter(any)


def rows_of_tokens(steps, lengths):
    """Each row as the numbers of its tokens in the whole data set, and their segments."""
    edges = np.r_[0, np.cumsum(lengths)]
    for step in steps:
        firsts, counts = edges[step.indices] + step.starts["tokens"], step.lengths["tokens"]
        assert (counts > 0).all() and (firsts + counts <= edges[step.indices + 1]).all()
        for row in np.unique(step.rows):
            entries = np.flatnonzero(step.rows == row)
            tokens = np.concatenate([np.arange(counts[k]) + firsts[k] for k in entries])
            yield tokens, entries.repeat(counts[entries])


@settings(max_examples=60)
@given(documents, st.integers(1, 20), st.integers(0, 2), st.booleans(), st.integers(0, 9))
def test_an_epoch_predicts_every_token_once_from_unbroken_rows(
    lengths, stride, overlap, shuffle, seed
):
    width, total = stride + overlap, sum(lengths)
    options = {"overlap": overlap, "shuffle": shuffle, "seed": seed, "row_multiple": 2}
    plan = ag.chunk(lengths, max_tokens=4 * width, row_length=width, num_epochs=2, **options)
    assert_sound(plan, {"tokens": np.array(lengths)})
    assert len(plan.shapes) == 1
    for epoch in range(2):
        steps = [step for step in plan if step.epoch == epoch]
        rows = [tokens for tokens, _ in rows_of_tokens(steps, lengths)]
        assert all(len(row) == width for row in rows[:-1])
        assert all((np.diff(row) % total == 1 % total).all() for row in rows)
        targets = np.sort(np.concatenate([row[overlap:] for row in rows]))
        assert targets.tolist() == list(range(0 if shuffle else overlap, total))
        assert max(np.bincount(step.rows).max() for step in steps) <= plan.outline.max_segments


@settings(max_examples=60)
@given(documents, documents, st.integers(1, 40), st.integers(0, 9))
def test_without_a_remainder_every_row_is_full_and_no_token_runs_ahead(first, second, width, seed):
    mixture, lengths = ag.mix({"a": first, "b": second}, weights=[2, 1]), first + second
    options = {"remainder": "drop", "num_steps": 12, "seed": seed}
    plan = ag.chunk(mixture, max_tokens=3 * width, row_length=width, **options)
    assert plan.report().density == 1
    uses = np.zeros(sum(lengths), int)
    for step in plan:
        assert np.bincount(step.rows).max() <= plan.outline.max_segments
        for tokens, _ in rows_of_tokens([step], lengths):
            np.add.at(uses, tokens, 1)
        assert all(np.ptp(part) <= 1 for part in np.split(uses, [sum(first)]))


@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_new_row_lengths_lose_no_target_inside_a_document(remainder):
    plan = ag.chunk(
        LENGTHS, max_tokens=1040, row_length=9, overlap=1, remainder=remainder, num_epochs=3
    )
    plan = plan.rebudget(at_step=5, row_length=65).rebudget(at_step=11, row_length=130)
    assert_sound(plan)
    uses = np.zeros((4, LENGTHS.sum()), int)
    for step in plan:
        assert np.bincount(step.rows).max() <= plan.outline.segments_for(step.shape)
        for tokens, entries in rows_of_tokens([step], LENGTHS):
            inside = np.flatnonzero(entries[1:] == entries[:-1]) + 1
            uses[step.passes[entries[inside]], tokens[inside]] += 1
    wanted = np.ones(LENGTHS.sum(), int)
    wanted[(np.cumsum(LENGTHS) - LENGTHS)[LENGTHS > 0]] = 0
    assert np.array_equal(uses[0], wanted) and np.array_equal(uses[1], wanted)


@pytest.mark.parametrize("lengths", [LENGTHS, np.full(300, 64), [64 * 300]])
@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_rows_are_shuffled_and_cut_anew_in_each_pass(lengths, remainder):
    plan = ag.chunk(lengths, max_tokens=64, row_length=64, num_epochs=2, remainder=remainder)
    starts = np.array([tokens[0] for tokens, _ in rows_of_tokens(plan, lengths)])
    first, second = starts[: len(starts) // 2], starts[len(starts) // 2 :]
    assert abs(np.corrcoef(np.arange(len(first)), first)[0, 1]) < 0.2
    assert np.isin(second, first).mean() < 0.5


@pytest.mark.parametrize("lengths", [LENGTHS, ag.mix({"a": LENGTHS[:500], "b": LENGTHS[500:]})])
def test_the_report_counts_empty_documents_and_the_tokens_that_no_step_reached(lengths):
    plan = ag.chunk(lengths, max_tokens=1000, row_length=100, remainder="drop")
    report, served = plan.report(), np.concatenate([t for t, _ in rows_of_tokens(plan, LENGTHS)])
    assert len(np.unique(served)) == len(served)
    assert report.too_short == (LENGTHS == 0).sum() > 0
    assert report.tokens_left_out == {"tokens": LENGTHS.sum() - len(served)}


def test_a_schedule_can_count_the_pieces_of_documents():
    schedule = ag.Schedule({0: 128, 50: 256}, unit="examples")
    plan, seen = ag.chunk(LENGTHS, max_tokens=schedule, row_length=64), 0
    for step in plan[:20]:
        assert step.num_rows == (2 if seen < 50 else 4)
        seen += step.num_examples


def test_features_of_equal_lengths_are_cut_together():
    step = ag.chunk({"ids": LENGTHS, "mask": LENGTHS}, max_tokens=256, row_length=64)[0]
    assert step.shape == {"ids": (4, 64), "mask": (4, 64)}
    assert np.array_equal(step.lengths["ids"], step.lengths["mask"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [0, 0]}, "no token"),
        ({"lengths": {"a": [1, 2], "b": [2, 1]}}, "For pairs, use pack"),
        ({"overlap": 8}, "no token of its own"),
        ({"overlap": -1}, "overlap=-1"),
        ({"row_length": 17}, "Raise max_tokens to 17"),
        ({"ordering": 3}, "ordering=3"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(options, message):
    with pytest.raises(ValueError, match=message):
        ag.chunk(**{"lengths": [5, 9], "max_tokens": 16, "row_length": 8} | options)


def targets_by_pass(plan, lengths, passes):
    """How often each token is outside `context`, and how often it then starts its entry."""
    edges, (uses, leads) = np.r_[0, np.cumsum(lengths)], np.zeros((2, passes, sum(lengths)), int)
    for step in plan:
        firsts = edges[step.indices] + step.starts["tokens"]
        entries = zip(step.passes, firsts, step.context, step.lengths["tokens"], strict=True)
        for number, first, context, length in entries:
            assert 0 <= context <= length
            if number < passes:
                uses[number, first + context : first + length] += 1
                leads[number, first] += not context and first not in edges
    return uses, leads


@pytest.mark.parametrize("seed", range(120))
def test_every_token_is_outside_context_once_a_pass(seed):
    rng = np.random.default_rng(seed)
    lengths = [3, 2, *rng.choice([0, 1, 2, 5, 16, 40], rng.choice([0, 2, 12])).tolist()]
    overlap, shuffle, changes = int(rng.integers(2, 7)), bool(seed % 2), seed // 2 % 4
    remainder, is_mixture = rng.choice(["pad", "drop"]), rng.random() < 0.3
    given = ag.mix({"a": lengths, "b": lengths}, weights=[2, 1]) if is_mixture else lengths
    lengths = lengths * (1 + is_mixture)
    # The manual's limit: joined, shuffled rows that change length overlap by at most half.
    least = overlap - 1 if changes and shuffle and (is_mixture or remainder == "drop") else 1
    widths = (overlap + rng.integers(least, 10, 1 + changes)).tolist()
    options = {"overlap": overlap, "shuffle": shuffle, "seed": seed, "remainder": str(remainder)}
    plan = ag.chunk(
        given, max_tokens=64, max_rows=2, row_length=widths[0], num_steps=10**5, **options
    )
    steps = np.cumsum(rng.integers(0, 2 + sum(lengths) // 12, changes)).tolist()
    for step, width in zip(steps, widths[1:], strict=True):
        plan = plan.rebudget(at_step=step, row_length=width)
    last = is_mixture * len(lengths) // 2
    served = takewhile(lambda step: step.passes[step.indices >= last].min(initial=9) != 5, plan)
    uses, leads = targets_by_pass(islice(served, 40 + 12 * sum(lengths)), lengths, 3)
    assert (uses == 1).all()
    assert not leads.any()


def test_context_follows_shards_and_is_none_for_an_overlap_of_one():
    options = {"max_tokens": 32, "row_length": 8, "row_multiple": 2, "shuffle": False}
    step = ag.chunk([10, 13], overlap=3, **options)[0]
    assert step.lengths["tokens"].tolist() == [8, 5, 3, 8, 8]
    assert step.context.tolist() == [0, 3, 0, 3, 3]
    assert [step.shard(k, 2).context.tolist() for k in range(2)] == [[0, 3, 0], [3, 3]]
    assert join_shards(step, [3, 1], 4).context.tolist() == [3, 3, 0]
    assert ag.chunk([10, 13], overlap=1, **options)[0].shard(0, 2).context is None

"""Tensor2Tensor's input options. test_buckets.py has its boundaries and batch sizes."""

import types

import numpy as np
import pytest

import agnoload as ag
from agnoload.ports import tensor2tensor
from tests.plans import assert_once_an_epoch, ids, sentence_pairs

LENGTHS = sentence_pairs(800, longest=300)
LONGEST = np.maximum(*LENGTHS.values())
HPARAMS = {"batch_size": 512, "max_length": 64, "hidden_size": 512, "prepend_mode": "none"}


def taken(plan, feature):
    """How many tokens of each example the plan serves."""
    tokens = np.zeros(plan.num_examples, int)
    for step in plan:
        np.add.at(tokens, step.indices, step.lengths[feature])
    return tokens


def test_hparams_give_the_plan_of_their_keywords_and_a_keyword_wins_even_at_its_default():
    plan = tensor2tensor(LENGTHS, batch_size=512, max_length=64)
    assert tensor2tensor(LENGTHS, HPARAMS) == plan
    assert tensor2tensor(LENGTHS, hparams=types.SimpleNamespace(values=lambda: HPARAMS)) == plan
    assert tensor2tensor(LENGTHS, HPARAMS, batch_size=4096) == tensor2tensor(LENGTHS, max_length=64)


def test_a_fixed_batch_size_counts_the_examples_of_one_device():
    plan = tensor2tensor(
        LENGTHS, HPARAMS, batch_size=6, use_fixed_batch_size=True, shard_multiplier=2
    )
    assert plan.shapes == [{"inputs": (12, 64), "targets": (12, 64)}]
    assert sorted(ids(plan)) == np.flatnonzero(LONGEST <= 64).tolist()


def test_features_are_cut_before_long_examples_are_dropped():
    source = [{k: np.arange(v[n]) for k, v in LENGTHS.items()} for n in range(800)]
    plan = tensor2tensor(LENGTHS, HPARAMS, max_input_seq_length=20)
    kept = LENGTHS["targets"] <= 64
    assert (kept & (LENGTHS["inputs"] > 64)).any() and plan.report().too_long == (~kept).sum()
    assert (taken(plan, "inputs") == np.minimum(LENGTHS["inputs"], 20) * kept).all()
    assert (taken(plan, "targets") == LENGTHS["targets"] * kept).all()
    assert max(batch["inputs"].max() for batch in ag.Batches(source, plan)) == 19
    alone = tensor2tensor(LENGTHS["targets"], HPARAMS, max_target_seq_length=9)
    assert (taken(alone, "tokens") == np.minimum(LENGTHS["targets"], 9)).all()


def test_split_to_length_serves_every_token_in_rows_of_one_example():
    plan = tensor2tensor(LENGTHS["targets"], HPARAMS, split_to_length=16, shard_multiplier=2)
    assert plan.shapes == [{"tokens": (64, 16)}]
    assert (taken(plan, "tokens") == LENGTHS["targets"]).all()
    assert all(len(set(step.rows)) == len(step.rows) for step in plan)


def test_pack_dataset_cuts_long_examples_and_packs_rows_of_max_length():
    plan = tensor2tensor(LENGTHS, HPARAMS, pack_dataset=True, max_input_seq_length=48)
    assert plan.shapes == [{"inputs": (8, 48), "targets": (8, 64)}]
    assert (taken(plan, "inputs") == np.minimum(LENGTHS["inputs"], 48)).all()
    assert (taken(plan, "targets") == np.minimum(LENGTHS["targets"], 64)).all()
    assert plan[0].num_examples > 8


def test_evaluation_keeps_long_examples_within_the_budget_unless_told_to_drop_them():
    plan = tensor2tensor(LENGTHS, HPARAMS, mode="eval")
    assert_once_an_epoch(plan, 800, 1)
    assert (taken(plan, "inputs") == LENGTHS["inputs"]).all() and LONGEST.max() > 128
    assert all(np.prod(shape["inputs"]) <= 512 for shape in plan.shapes)
    dropping = tensor2tensor(LENGTHS, HPARAMS, shuffle=False)
    assert all(shape in plan.shapes for shape in dropping.shapes)
    assert tensor2tensor(LENGTHS, HPARAMS, mode="eval", eval_drop_long_sequences=True) == dropping
    assert tensor2tensor(LENGTHS, HPARAMS, mode="eval", too_long="drop") == dropping


@pytest.mark.parametrize(("multiple", "lengths"), [(16, [16, 32, 48, 64]), (64, [64])])
def test_lengths_can_be_rounded(multiple, lengths):
    plan = tensor2tensor(LENGTHS, HPARAMS, length_multiple=multiple, shard_multiplier=2)
    assert {s["inputs"] for s in plan.shapes} == {(512 // n * 2, n) for n in lengths}
    assert (taken(plan, "targets") == LENGTHS["targets"] * (LONGEST <= 64)).all()


@pytest.mark.parametrize("packed", [False, True])
def test_a_mixture_takes_an_ordering(packed):
    mixture = ag.mix({"a": LENGTHS, "b": sentence_pairs(90)}, weights=[1, 1])
    for options, ordering in [({}, 2), ({"ordering": 1}, 1)]:
        plan = tensor2tensor(mixture, HPARAMS, pack_dataset=packed, **options)
        assert plan.outline.ordering == ordering


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_size": 512}, TypeError, "no option 'hidden_size'.*hparams="),
        ({"hparams": "transformer_base"}, ValueError, "hparams is a str"),
        ({"hparams": {"prepend_mode": "prepend_inputs_masked_attention"}}, ValueError, "join="),
        ({"split_targets_chunk_length": 64}, ValueError, "split_to_length"),
        ({"max_length": 100, "length_multiple": 8}, ValueError, "100 tokens.*Choose max_length"),
        ({"split_to_length": 8, "too_long": "drop"}, ValueError, "too_long='drop' out"),
        ({"split_to_length": 8, "max_target_seq_length": 20}, ValueError, "seq_length=0"),
        ({"pack_dataset": True, "min_length": 2}, ValueError, "no min_length"),
        ({"mode": "infer"}, ValueError, "mode='infer'"),
        ({"max_input_seq_length": 5, "lengths": {"a": [1], "b": [1]}}, ValueError, "'inputs'"),
    ],
)
def test_what_cannot_be_ported_names_the_way(options, error, message):
    with pytest.raises(error, match=message):
        tensor2tensor(**{"lengths": LENGTHS, **options})


def test_minus_one_turns_a_cut_off():
    off = {"max_input_seq_length": -1, "max_target_seq_length": -1}
    assert tensor2tensor(LENGTHS, HPARAMS | off) == tensor2tensor(LENGTHS, HPARAMS)


def test_a_count_of_examples_that_also_limits_their_length_is_warned_of():
    with pytest.warns(UserWarning, match="batch_size=4 counts examples.*Pass max_length") as caught:
        plan = tensor2tensor([3, 4, 9], batch_size=4, use_fixed_batch_size=True)
    assert plan.kept_examples().tolist() == [0, 1] and caught[0].filename == __file__


def test_packed_features_can_be_truncated_by_name():
    lengths = {"inputs": [3, 30], "targets": [4, 5]}
    options = {"batch_size": 32, "max_length": 16, "max_input_seq_length": 8, "pack_dataset": True}
    named = tensor2tensor(lengths, too_long=dict.fromkeys(lengths, "truncate"), **options)
    assert list(named) == list(tensor2tensor(lengths, **options))
    assert named.outline.truncated_unnamed == ()

"""One answer to which tokens carry a loss, in every view and count, on any number of hosts."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import agnoload as ag
from agnoload import views

pytestmark = pytest.mark.filterwarnings("ignore:.*have no target")
PLANNERS = ["bucket", "pack", "split", "chunk"]


def tokenised(count=40, seed=0):
    """As a tokeniser leaves chats: padded on either side, with -100 on prompts. Token 0 occurs."""
    rng, examples = np.random.default_rng(seed), []
    for _ in range(count):
        left, prompt, answer, right = rng.integers([0, 0, 1, 0], 5)
        ids = rng.integers(0, 9, left + prompt + answer + right)
        is_real = np.repeat([0, 1, 0], [left, prompt + answer, right])
        labels = np.where(np.repeat([1, 0, 1], [left, prompt, answer + right]), ids, -100)
        examples.append({"input_ids": ids, "attention_mask": is_real, "labels": labels})
    return examples


def plan_for(planner, source, names=("input_ids",)):
    lengths = {name: [len(example[name]) for example in source] for name in names}
    options = {"max_tokens": 64, "row_multiple": 4}
    if planner == "bucket":
        return ag.bucket(lengths, max_shapes=2, **options)
    if planner == "chunk":
        return ag.chunk(lengths, row_length=8, **options)
    return ag.pack(lengths, row_length=8 if planner == "split" else 16, too_long="split", **options)


def targets_by_loop(source, step):
    """The (token, next token) pairs that carry a loss, and the number of real tokens."""
    pairs, real = [], 0
    spans = zip(step.indices, step.starts["input_ids"], step.lengths["input_ids"], strict=True)
    for index, start, length in spans:
        ids, is_real, labels = (values[start : start + length] for values in source[index].values())
        ids, labels = ids[is_real > 0], labels[is_real > 0]
        pairs += [pair for pair in zip(ids[:-1], labels[1:], strict=True) if pair[1] != -100]
        real += len(ids)
    return pairs, real


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("told", [None, "labels", "counted"])
def test_labels_and_attention_masks_hold_in_every_view_and_count(planner, told):
    source = tokenised()
    plan, options = plan_for(planner, source), {"loss_mask": told}
    if told == "counted":
        names = ("labels", "attention_mask")
        options = {"loss_counts": {name: ag.count_loss_tokens(source, name) for name in names}}
    batches = ag.Batches(source, plan, **options)
    for step, batch in zip(plan, batches, strict=True):
        pairs, real = targets_by_loop(source, step)
        view = views.next_tokens(batch)
        on = view.weights > 0
        assert list(zip(view.inputs[on], view.targets[on], strict=True)) == pairs
        assert (views.maxtext(batch)["targets_segmentation"] > 0).sum() == len(pairs)
        assert (batch["input_ids_segment_ids"] > 0).sum() == real
        right = views.shift_right(batch, bos=1)
        assert right.weights.sum() == right.num_targets
        for view in [views.hf_packed, views.hf_padding_free] + [views.hf_padded] * (
            planner == "bucket"
        ):
            labels = view(batch)["labels"]
            assert labels[labels != -100].tolist() == [target for _, target in pairs]
        for shard in (batch, *(batches.with_shard(k, 4)[step.number] for k in (3, [2, 0]))):
            assert views.next_tokens(shard).num_targets == len(pairs)
            assert shard["input_ids_num_tokens"] == real


def test_pads_of_the_source_are_neither_attended_to_nor_trained_on():
    source = [
        {"input_ids": [0, 0, 0, 5, 6, 7], "attention_mask": [0, 0, 0, 1, 1, 1]},
        {"input_ids": [8, 9, 10, 0, 0, 0], "attention_mask": [1, 1, 1, 0, 0, 0]},
    ]
    plan = ag.bucket({"input_ids": [6, 6]}, max_tokens=12, shuffle=False)
    batch = ag.Batches(source, plan, extra_keys=["lengths"])[0]
    found = views.hf_padded(batch)
    assert found["attention_mask"].tolist() == [example["attention_mask"] for example in source]
    assert found["labels"].tolist() == [[-100] * 4 + [6, 7], [-100, 9, 10] + [-100] * 3]
    assert found["position_ids"][0].tolist() == [0, 0, 0, 0, 1, 2]
    assert found["num_items_in_batch"] == 4 and batch["input_ids_lengths"].tolist() == [3, 3]
    assert views.cu_seqlens(batch).tolist() == [0, 3, 6, 9, 12]


def test_padding_inside_an_example_is_stepped_over_or_refused():
    source = [{"tokens": [5, 0, 6, 7], "attention_mask": [1, 0, 1, 1]}]
    batch = ag.Batches(source, ag.bucket([4], max_tokens=4))[0]
    assert views.next_tokens(batch).targets.tolist() == [[6, 0, 7, 0]]
    assert views.hf_padding_free(batch)["input_ids"].tolist() == [[5, 6, 7]]
    with pytest.raises(ValueError, match="middle of examples"):
        views.hf_padded(batch)


@pytest.mark.parametrize("planner", ["bucket", "pack"])
def test_masks_whose_lengths_were_planned_too_are_still_masks(planner):
    source = tokenised()
    plan = plan_for(planner, source, list(source[0]))
    for step, batch in zip(plan, ag.Batches(source, plan, shard=(1, 2)), strict=True):
        assert views.next_tokens(batch).num_targets == len(targets_by_loop(source, step)[0])
        own = targets_by_loop(source, step.shard(1, 2))[0]
        assert (views.hf_packed(batch)["labels"] != -100).sum() == len(own)
    source = [{"tokens": [5, 6, 7], "keep": [0, 0, 1]}]
    plan = plan_for(planner, source, ["tokens", "keep"])
    assert views.next_tokens(ag.Batches(source, plan, loss_mask="keep")[0]).weights.sum() == 1
    with pytest.raises(ValueError, match=r"name them in Batches\(..., loss_mask=\)"):
        views.next_tokens(ag.Batches(source, plan)[0])


def test_a_mask_is_used_unless_batches_or_a_view_is_told_otherwise():
    source = [{"tokens": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1], "last": [0, 0, 0, 1]}]

    def targets(view_mask=None, **options):
        batch = ag.Batches(source, ag.bucket([4], max_tokens=4), **options)[0]
        view = views.next_tokens(batch, loss_mask=view_mask)
        assert view.num_targets == view.weights.sum()
        return view.targets[view.weights > 0].tolist()

    assert targets() == [7, 8] and targets(loss_mask="last") == [8]
    assert targets(False) == targets(loss_mask=False) == [6, 7, 8]
    assert targets(features=["tokens"]) == [7, 8]
    source[0]["labels"] = [5, 6, 7, -100]
    assert targets() == targets(loss_mask="loss_mask") == [7]
    assert targets(loss_counts=ag.count_loss_tokens(source, "loss_mask")) == [7]
    assert targets(loss_mask="labels", loss_counts=ag.count_loss_tokens(source, "labels")) == [7]


@pytest.mark.parametrize("names", [("chosen_mask", "rejected_mask"), ("first", "second")])
def test_each_feature_has_its_own_mask_even_if_they_have_one_shape(names):
    source = [{"chosen": [1, 2, 3], "rejected": [1, 4], names[0]: [0, 1, 1], names[1]: [0, 1]}]
    plan = ag.pack({"chosen": [3], "rejected": [2]}, max_tokens=4, row_length=4)
    for told, expected in [(names, [2, 1]), (names[0], [2, 2]), (names[1], [3, 1])]:
        batch = ag.Batches(source, plan, loss_mask=told)[0]
        for feature, count in zip(plan.features, expected, strict=True):
            view = views.shift_right(batch, feature, bos=0)
            assert view.weights.sum() == view.num_targets == count
    with pytest.raises(ValueError, match="not a mask of 'chosen'"):
        views.next_tokens(batch, "chosen", loss_mask=names[1])


def test_a_decoders_labels_end_where_they_are_ignored():
    source = [{"input_ids": [3, 4], "labels": [5, 0, -100]}, {"input_ids": [3], "labels": [6, 7]}]
    lengths = {"input_ids": [2, 1], "labels": [3, 2]}
    batch = ag.Batches(source, ag.bucket(lengths, max_tokens=6, max_shapes=1, shuffle=False))[0]
    assert views.hf_seq2seq(batch)["labels"].tolist() == [[5, 0, -100], [6, 7, -100]]
    view = views.shift_right(batch, "labels", bos=1)
    assert view.weights.sum() == view.num_targets == 4


@pytest.mark.parametrize("mask", ["loss_mask", "labels"])
@pytest.mark.parametrize("planner", [ag.pack, ag.chunk])
def test_in_a_mixture_a_source_without_the_mask_has_every_token_on(mask, planner, tmp_path):
    web = ag.write_store(tmp_path / "web", [{"tokens": [1] * 4}] * 6)
    chats = [{"tokens": [2, 2, 3, 3], mask: [-100, -100, 3, 3]}] * 2
    lengths = ag.mix({"web": web.lengths, "chats": [4, 4]})
    plan = planner(lengths, max_tokens=16, row_length=8, row_multiple=2)
    found = []
    for batch in ag.Batches({"web": web, "chats": chats}, plan):
        view = views.shift_right(batch, bos=0)
        assert view.weights.sum() == view.num_targets
        found += view.targets[view.weights > 0].tolist()
    assert np.bincount(found).tolist() == [0, 24, 0, 4]


@pytest.mark.parametrize("counted", [False, True])
def test_examples_left_without_a_target_are_counted_and_none_at_all_is_refused(counted):
    source = [{"tokens": [1] * n, "mask": [0] * (n - 1) + [1]} for n in range(3, 13)]
    counts = ag.count_loss_tokens(source, "mask") if counted else None

    def build(limit, too_long):
        plan = ag.bucket(range(3, 13), max_tokens=24, max_length=limit, too_long=too_long)
        return ag.Batches(source, plan, loss_mask="mask", loss_counts=counts)

    with pytest.warns(UserWarning, match=r"^4 of 10 examples have no target \(first: example 6"):
        build(8, "truncate")
    with pytest.raises(ValueError, match=r"10 of 10 examples have no target.*loss_mask=False"):
        build(2, "truncate")
    with warnings.catch_warnings(action="error"):
        assert sum(batch["mask_num_tokens"] for batch in build(2, "truncate_start")) == 10
        assert sum(batch["mask_num_tokens"] for batch in build(2, "split")) == 10


def test_a_large_source_is_sampled_for_targets():
    class Masked:
        reads = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            self.reads += 1
            return {"tokens": [1, 2], "labels": [-100, -100]}

    source = Masked()
    with pytest.raises(ValueError, match="sampled examples have no target"):
        ag.Batches(source, ag.bucket(np.full(10**6, 2), max_tokens=4096))
    assert source.reads < 1100


def test_text_columns_are_left_out_with_a_warning():
    source = [{"tokens": [1, 2], "text": "Hi", "messages": [{"role": "user"}], "note": None}]
    with pytest.warns(UserWarning, match=r"leave out \['text', 'messages', 'note'\]"):
        batch = ag.Batches(source, ag.bucket([2], max_tokens=2))[0]
    assert batch["tokens"].tolist() == [[1, 2]] and "text" not in batch


def test_counts_that_are_left_out_are_absent_until_they_are_added_up():
    source = tokenised()
    plan = plan_for("pack", source)
    exact, lean = ag.Batches(source, plan)[0], ag.Batches(source, plan, loss_counts=False)
    assert set(exact) - set(lean[0]) == set(lean.schema.missing_counts) != set()
    assert views.next_tokens(lean[0]).num_targets == exact["labels_num_next_tokens"]
    with pytest.raises(ValueError, match=r"views\.add_counts"):
        views.next_tokens(lean.with_shard(0, 2)[0])
    counted = views.add_counts(lean[0])
    assert all(np.array_equal(counted[key], value) for key, value in exact.items())
    halves = [lean.with_shard(k, 2)[0] for k in range(2)]
    with pytest.raises(ValueError, match="pass total="):
        views.add_counts(halves[0])
    sent, barrier = [0, 0], Barrier(2, timeout=60)

    def on_rank(rank):
        def total(count):
            sent[rank] = count
            barrier.wait()
            both = sum(sent)
            barrier.wait()
            return both

        return views.next_tokens(views.add_counts(halves[rank], total)).num_targets

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on_rank, [0, 1])) == [exact["labels_num_next_tokens"]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_mask": True}, "names no feature"),
        ({"loss_counts": [1]}, "loss_counts is for one mask"),
        ({"loss_mask": "a", "loss_counts": {"b": [1]}}, "loss_counts names 'b'"),
    ],
)
def test_masks_that_cannot_be_meant_are_refused(options, message):
    source = [{"tokens": [1, 2], "a": [0, 1], "b": [1, 1]}]
    with pytest.raises(ValueError, match=message):
        ag.Batches(source, ag.bucket([2], max_tokens=2), **options)

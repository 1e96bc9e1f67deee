"""Fractional weights, absent counts, and rows that another tool packed, in every view."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

import agnoload as ag
from agnoload import views

LENGTHS = [5, 3, 2, 7, 1, 4]
SOURCE = [
    {"tokens": 10 * n + 1 + np.arange(size), "loss_mask": (np.arange(size) + n) % 3 / 64}
    for n, size in enumerate(LENGTHS)
]
PLAN = ag.pack(LENGTHS, max_tokens=32, row_length=8, row_multiple=4)
LIBRARIES = {
    "numpy": lambda view, batch: view(batch),
    "jit": lambda view, batch: jax.jit(view)(batch),
    "torch": lambda view, batch: view({k: torch.from_numpy(v) for k, v in batch.items()}),
}
SHIFTS = {
    "next_tokens": (views.next_tokens, 1),
    "zigzag": (lambda batch: views.next_tokens(views.zigzag(batch, 2)), 1),
    "shift_rows": (views.shift_rows, 1),
    "shift_right": (lambda batch: views.shift_right(batch, bos=1), 0),
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("loss_counts", [None, False])
@pytest.mark.parametrize("name", SHIFTS)
def test_the_loss_is_the_weighted_mean_even_if_the_weights_add_up_to_less_than_1(
    library, loss_counts, name
):
    shift, first = SHIFTS[name]
    tokens, weights = (np.concatenate([e[key][first:] for e in SOURCE]) for key in SOURCE[0])
    assert weights.sum() < 1

    def losses(batch):
        whole, parts = shift(batch), map(shift, views.microbatches(batch, 2))
        return whole.loss(whole.targets), sum(part.loss(part.targets) for part in parts)

    found = LIBRARIES[library](losses, ag.Batches(SOURCE, PLAN, loss_counts=loss_counts)[0])
    assert [*map(float, found)] == pytest.approx([np.average(tokens, weights=weights)] * 2)


def test_counts_that_are_added_are_those_that_batches_give():
    exact, lean = ag.Batches(SOURCE, PLAN)[0], ag.Batches(SOURCE, PLAN, loss_counts=False)[0]
    stack = views.stack_microbatches(lean, 2)
    assert stack.keys() == exact.keys()
    bare = {key: value for key, value in stack.items() if key in lean}
    for key in exact.keys() - lean.keys():
        for found in (views.add_counts(lean)[key], stack[key][1], views.add_counts(bare)[key][1]):
            np.testing.assert_array_equal(found, exact[key], strict=True)


def test_part_of_a_step_without_counts_gives_no_loss():
    half = ag.Batches(SOURCE, PLAN, loss_counts=False, shard=(0, 2))[0]
    for batch in (half, views.microbatches(half, 2)[0]):
        with pytest.raises(ValueError, match=r"only some rows.*add_counts"):
            views.next_tokens(batch)
    view = jax.jit(views.next_tokens)(half)
    assert not np.isfinite(view.loss(view.weights))


@pytest.mark.parametrize(
    "view", [views.hf_packed, views.hf_padding_free, views.maxtext, views.hf_padded]
)
def test_a_view_that_cannot_carry_weights_refuses_them_but_takes_floats_of_0_and_1(view):
    plan = ag.bucket(LENGTHS, max_tokens=64, max_shapes=1)

    def of(change):
        return view(
            ag.Batches([{**e, "loss_mask": change(e["loss_mask"])} for e in SOURCE], plan)[0]
        )

    with pytest.raises(ValueError, match=r"other than 0 and 1.*next_tokens"):
        of(lambda mask: mask)
    np.testing.assert_equal(of(np.ceil), of(lambda mask: mask > 0))


def test_a_mask_may_be_named_only_if_it_was_applied():
    source = [{"tokens": [7, 8, 9], "a": [0, 1, 1], "b": [1, 1, 0]}]
    batch = ag.Batches(source, ag.bucket([3], max_tokens=3), loss_mask="a", loss_counts=False)[0]
    assert views.next_tokens(batch, loss_mask="a").num_targets == 2
    with pytest.raises(ValueError, match=r"Batches\(..., loss_mask='b'"):
        views.next_tokens(batch, loss_mask="b")


def test_a_mask_of_unknown_role_stops_every_loss_but_no_other_view():
    source = [{"tokens": [7, 8, 9], "my_mask": [0, 1, 1]}]
    batch = ag.Batches(source, ag.bucket([3], max_tokens=3))[0]
    for view in (views.next_tokens, views.shift_rows, views.hf_padded, views.maxtext):
        with pytest.raises(ValueError, match="loss_mask='my_mask'"):
            view(batch)
        view(views.microbatches(views.add_counts(batch), 1)[0], loss_mask=False)


def test_no_negative_label_reaches_an_embedding_and_all_become_minus_100():
    source = [{"input_ids": [5, 6, 7], "labels": [3, 4]}, {"input_ids": [5], "labels": [9]}]
    plan = ag.bucket(
        {"input_ids": [3, 1], "labels": [2, 1]}, max_tokens=6, max_shapes=1, shuffle=False
    )
    batch = ag.Batches(source, plan)[0]
    assert views.shift_right(batch, "labels", bos=1).inputs.tolist() == [[1, 3], [1, 0]]
    assert views.next_tokens(batch, "labels").inputs.tolist() == [[3, 4], [9, 0]]
    assert views.hf_seq2seq(batch)["labels"].tolist() == [[3, 4], [9, -100]]
    for labels, expected in [([-1, 2, -1], [-100, 2, -100]), (-1, -100)]:
        source = [{"input_ids": [5, 6, 7], "labels": labels}]
        batch = ag.Batches(source, ag.bucket({"input_ids": [3]}, max_tokens=3))[0]
        assert views.hf_classification(batch)["labels"].tolist() == [expected]


@pytest.mark.parametrize(
    "planner", [partial(ag.bucket, max_shapes=1), lambda n, **k: ag.pack(n, row_length=10, **k)]
)
def test_rows_that_another_tool_packed_are_segments_of_one_example(planner):
    source = [
        {"input_ids": [5, 6, 15, 16, 17], "position_ids": [0, 1, 0, 1, 2], "score": 1},
        {"input_ids": [25, 26, 35, 36], "position_ids": [0, 1, 0, 1], "score": 2},
    ]
    (batch,) = ag.Batches(source, planner({"input_ids": [5, 4]}, max_tokens=10))
    tokens = batch["input_ids"]
    assert np.array_equal(views.per_token(batch, "score"), np.digitize(tokens, [1, 20]))
    for moved in (batch, views.pad_left(batch)):
        found = views.in_dataset_order(views.unpack(moved, moved["input_ids"]), 2)
        assert [each.tolist() for each in found] == [each["input_ids"] for each in source]
    parts = np.split(tokens.ravel(), views.cu_seqlens(batch, size=6)[1:-1])
    assert sorted(part[0] for part in parts if part.any()) == [5, 15, 25, 35]
    assert views.hf_packed(batch)["num_items_in_batch"] == 5
    with pytest.raises(ValueError, match="Pass size="):
        views.cu_seqlens(batch)
    with pytest.raises(ValueError, match="is packed"):
        views.hf_padded(batch)


@pytest.mark.parametrize("planner", ["pack", "bucket", "chunk"])
@pytest.mark.parametrize("seed", range(20))
def test_a_document_never_comes_back_short(planner, seed):
    lengths = np.append(np.random.default_rng(seed).integers(1, 30, 5), 11)
    options = {"max_length" if planner == "bucket" else "row_length": 8, "seed": seed}
    options |= {} if planner == "chunk" else {"too_long": "split"}
    plan = getattr(ag, planner)(lengths, max_tokens=16, **options)
    batches = ag.Batches([{"tokens": np.arange(n)} for n in lengths], plan)
    pieces = [piece for batch in batches for piece in views.unpack(batch, batch["tokens"])]
    for at in range(len(pieces)):
        for some in (pieces[:at], pieces[:at] + pieces[at + 1 :]):
            with pytest.raises(ValueError, match="xample"):
                views.in_dataset_order(some, len(lengths))


@pytest.mark.parametrize("planner", [ag.chunk, lambda n, **k: ag.pack(n, too_long="split", **k)])
def test_lengths_are_asked_for_only_if_a_document_ends_where_it_could_be_cut(planner):
    def joined(lengths, /, **options):
        plan = planner(lengths, max_tokens=8, row_length=8, shuffle=False)
        batches = ag.Batches([{"tokens": np.arange(n)} for n in lengths], plan)
        pieces = [piece for batch in batches for piece in views.unpack(batch, batch["tokens"])]
        return [*map(len, views.in_dataset_order(pieces, len(lengths), **options))]

    assert joined([19, 4]) == [19, 4]
    assert joined([16, 4], lengths=[16, 4]) == [16, 4]
    with pytest.raises(ValueError, match=r"example 0 end at token 16.*lengths="):
        joined([16, 4])

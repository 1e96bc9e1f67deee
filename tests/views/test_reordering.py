"""Views of rows whose slots have moved: for context parallelism, and for generation."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import agnoload as ag
from agnoload import views
from tests.views.meshes import every_view, two_batches
from tests.views.test_views import any_batches, make_batches


@any_batches
def test_after_any_reordering_targets_masks_and_outputs_follow_positions(batches):
    for batch in batches:
        order = np.random.default_rng(0).permutation(batch["tokens"].shape[1])
        keys = ("tokens", "tokens_segment_ids", "tokens_positions", "mask", "loss_mask")
        moved = {**batch, **{key: batch[key][:, order] for key in keys}}
        for view in (views.next_tokens, lambda b: views.shift_right(b, bos=1)):
            for found, expected in zip(view(moved), view(batch), strict=True):
                np.testing.assert_equal(found, expected[:, order] if expected.ndim else expected)
        real = moved["tokens_segment_ids"] > 0
        for mask in (views.causal_mask, views.prefix_mask):
            expected = mask(batch)[:, 0][:, order][:, :, order]
            assert np.array_equal(mask(moved)[:, 0][real], expected[real])
            assert mask(moved).any(-1).all()
        np.testing.assert_equal(*(views.unpack(b, b["tokens"]) for b in (moved, batch)))


def test_zigzag_moves_every_array_of_slots_and_evens_out_causal_attention():
    batch, order = make_batches([8, 5, 3])[0], [0, 1, 6, 7, 2, 3, 4, 5]
    moved = views.zigzag(batch, 2)
    for key, value in batch.items():
        assert np.array_equal(moved[key], value[:, order] if value.shape[1:] == (8,) else value)
    for view in (views.next_tokens, views.maxtext):
        np.testing.assert_equal(views.zigzag(view(batch), 2), view(moved))
    full = batch["tokens_positions"].max(axis=1).argmax()
    assert views.causal_mask(moved)[full].reshape(2, -1).sum(axis=1).tolist() == [18, 18]
    for view in (views.cu_seqlens, views.hf_packed, views.hf_padding_free, views.shift_rows):
        with pytest.raises(ValueError, match="before zigzag"):
            view(moved)
    compiled = jax.jit(views.shift_rows)(moved)
    assert not np.isfinite(compiled.loss(compiled.weights))
    with pytest.raises(ValueError, match="Rows of 8 do not divide into 6 parts"):
        views.zigzag(batch, 3)


def test_zigzag_does_not_guess_between_slots_and_examples():
    batch = make_batches([1] * 8, max_tokens=8, row_multiple=1)[0]
    with pytest.raises(ValueError, match=r"\['label'\] may hold a value for either"):
        views.zigzag(batch, 2)
    assert views.zigzag(batch, 2, per_example=["label"])["label"] is batch["label"]


def test_pad_left_moves_each_feature_with_what_follows_it():
    source = [{"inputs": [1], "targets": [2, 3], "mask": [0, 1]}]
    plan = ag.bucket({"inputs": [1], "targets": [2]}, max_tokens=4, length_multiple=4)
    batch = ag.Batches(source, plan, loss_mask="mask")[0]
    for arrays in (batch, {key: torch.from_numpy(value) for key, value in batch.items()}):
        both, one = views.pad_left(arrays), views.pad_left(arrays, "inputs")
        assert both["inputs"].tolist() == one["inputs"].tolist() == [[0, 0, 0, 1]]
        assert (both["mask"].tolist(), one["mask"].tolist()) == ([[0, 0, 0, 1]], [[0, 1, 0, 0]])
        assert views.next_tokens(both, "targets").targets.tolist() == [[0, 0, 3, 0]]


@any_batches
def test_the_least_size_holds_every_step_with_the_same_sequences(batches):
    size, needed = views.max_sequences(batches.plan, shards=2), []
    for batch in (batch for k in range(2) for batch in batches.with_shard(k, 2)):
        offsets = views.cu_seqlens(batch, size=size)
        assert len(offsets) == size + 1 and set(offsets) == set(views.cu_seqlens(batch))
        needed.append((batch["example_ids"] >= 0).sum() + len(batch["tokens"]))
    assert size == max(needed)


def test_too_small_a_size_is_refused():
    with pytest.raises(ValueError, match="more than 2 sequences"):
        views.cu_seqlens(make_batches([5, 3, 8])[0], size=2)


def test_splash_attention_on_zigzag_rows_gives_what_the_dense_mask_gives():
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    lengths = [100, 90, 40, 200, 30]
    source = [{"tokens": np.arange(n)} for n in lengths]
    batch = ag.Batches(source, ag.pack(lengths, max_tokens=512, row_length=256))[0]
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 256, 1, 128)).astype(np.float32) / 4
    expected = jax.nn.dot_product_attention(q, k, v, mask=views.causal_mask(batch), scale=1.0)

    slots = views.zigzag(np.arange(256)[None], 2)[0]
    mask = splash.MultiHeadMask([splash.NumpyMask(slots[:, None] >= slots)])
    kernel = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1, interpret=True)
    heads_first = (views.zigzag(each, 2).swapaxes(1, 2) for each in (q, k, v))
    found = jax.vmap(kernel)(*heads_first, views.splash_segment_ids(views.zigzag(batch, 2)))
    np.testing.assert_allclose(found.swapaxes(1, 2), views.zigzag(expected, 2), atol=1e-5)


def test_every_view_gives_numpys_values_on_any_mesh():
    subprocess.run([sys.executable, Path(__file__).with_name("meshes.py")], check=True)


def test_every_view_gives_numpys_values_in_torch():
    batches = two_batches()
    tensors = jax.tree.map(torch.from_numpy, batches)
    found, expected = (jax.tree.leaves(every_view(*each)) for each in (tensors, batches))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(one), other, rtol=1e-6)
    moved = views.zigzag(tensors[0], 2)
    compiled = torch.compile(
        lambda b: views.next_tokens(b).targets, backend="eager", fullgraph=True
    )
    assert torch.equal(compiled(moved), views.next_tokens(moved).targets)


STACKED_VIEWS = {
    "causal_mask": views.causal_mask,
    "next_tokens": views.next_tokens,
    "pad_left": views.pad_left,
    "zigzag": lambda batch: views.zigzag(batch, 2),
    "zigzag of t2t": lambda batch: views.zigzag(views.t2t(batch), 2),
    "without_filler": views.without_filler,
    "hf_packed": views.hf_packed,
}


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
@pytest.mark.parametrize("name", STACKED_VIEWS)
def test_a_stack_of_batches_is_refused_and_vmap_is_the_way(name):
    source = [{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}] * 2
    batch = ag.Batches(source, ag.bucket([3, 2] * 2, max_tokens=16, length_multiple=4))[0]
    view, stack = STACKED_VIEWS[name], views.stack_microbatches(batch, 2)
    with pytest.raises(ValueError, match=r"\(2, 2, 4\), so this is a stack.*vmap"):
        view(stack)
    if name != "without_filler":
        found = jax.tree.map(lambda array: np.asarray(array[1]), jax.vmap(view)(stack))
        np.testing.assert_equal(found, view(views.microbatches(batch, 2)[1]))


@pytest.mark.parametrize("kind", ["numpy", "jit", "torch"])
def test_a_stack_gets_the_counts_of_its_whole_step(kind):
    source = [{"tokens": [7] * n, "loss_mask": [1, 0, 1, 1][:n]} for n in (4, 3, 2, 1)]
    plan = ag.bucket([4] * 4, max_tokens=16)
    batch = ag.Batches(source, plan, exact_lengths=False)[0]
    stack = {key: each for key, each in views.stack_microbatches(batch, 2).items() if key in batch}
    if kind == "torch":
        stack = {key: torch.from_numpy(value) for key, value in stack.items()}
    found = (jax.jit(views.add_counts) if kind == "jit" else views.add_counts)(stack)
    assert {key: found[key].tolist() for key in found.keys() - stack.keys()} == {
        "tokens_num_tokens": [10, 10],
        "tokens_num_next_tokens": [6, 6],
        "loss_mask_num_tokens": [7, 7],
        "loss_mask_num_next_tokens": [3, 3],
        "tokens_num_row_targets": [6, 6],
        "loss_mask_num_row_targets": [3, 3],
    }

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import agnoload as ag
from agnoload import views

ROW = 8


def make_batches(lengths, *, packed=True, loss_mask="mask", **options):
    """Token t of example n is 100 * (n + 1) + t, so that any mix-up shows."""
    source = [
        {"tokens": 100 * (n + 1) + np.arange(size), "mask": (np.arange(size) + n) % 3, "label": n}
        for n, size in enumerate(lengths)
    ]
    options = {"max_tokens": 4 * ROW, "row_multiple": 4, "too_long": "split", **options}
    if packed:
        plan = ag.pack(lengths, row_length=ROW, **options)
    else:
        plan = ag.bucket(lengths, max_length=ROW, max_shapes=2, **options)
    # With augment, examples that have no target are not looked for.
    options = {"aligned": {"mask": "tokens"}, "augment": lambda example, rng: example}
    return ag.Batches(source, plan, loss_mask=loss_mask, **options)


def any_batches(test):
    lengths = st.lists(st.integers(0, 20), min_size=1, max_size=12)
    batches = st.builds(make_batches, lengths, packed=st.booleans())
    return settings(max_examples=40)(given(batches)(test))


@pytest.fixture(scope="module")
def batch():
    return make_batches([5, 3, 0, 2, 7, 1])[0]


@any_batches
def test_targets_never_cross_a_segment_and_match_the_global_count(batches):
    for batch in batches:
        pieces = [piece.values for piece in views.unpack(batch, batch["tokens"])]
        masks = [piece.values != 0 for piece in views.unpack(batch, batch["mask"])]
        for loss_mask in (False, None, "mask"):
            ahead, behind = [], []
            for tokens, mask in zip(pieces, masks, strict=True):
                for at, token in enumerate(tokens):
                    if mask[at] or loss_mask is False:
                        ahead += [(tokens[at - 1], token)] if at else []
                        behind += [(tokens[at - 1] if at else 1, token)]
            for view, expected in [
                (views.next_tokens(batch, loss_mask=loss_mask), ahead),
                (views.shift_right(batch, bos=1, loss_mask=loss_mask), behind),
            ]:
                on = view.weights > 0
                assert list(zip(view.inputs[on], view.targets[on], strict=True)) == expected
                assert view.num_targets == view.weights.sum() == len(expected)
                assert not view.targets[~on].any()
                assert view.loss(np.where(on, 2, np.nan)) == (2 if expected else 0)


@any_batches
def test_masks_and_offsets_keep_every_piece_to_itself(batches):
    sizes = {}
    for batch in batches:
        tokens, real = batch["tokens"], batch["tokens_segment_ids"] > 0
        piece = np.where(real, tokens - batch["tokens_positions"], -1)
        same = piece[:, :, None] == piece[:, None, :]
        np.testing.assert_array_equal(views.self_mask(batch), same[:, None], strict=True)
        np.testing.assert_array_equal(views.causal_mask(batch), np.tril(same)[:, None], strict=True)
        offsets = views.cu_seqlens(batch)
        assert offsets.dtype == np.int32 and (offsets[0], offsets[-1]) == (0, tokens.size)
        assert sizes.setdefault(tokens.shape, len(offsets)) == len(offsets)
        found = [part.tolist() for part in np.split(tokens.ravel(), offsets[1:-1]) if part.any()]
        assert found == [p.values.tolist() for p in views.unpack(batch, tokens) if len(p.values)]


@any_batches
def test_outputs_of_all_shards_return_to_data_set_order(batches):
    shards = [batch for index in range(4) for batch in batches.with_shard(index, 4)]
    pieces = [piece for batch in shards for piece in views.unpack(batch, batch["tokens"])]
    expected = [example["tokens"].tolist() for example in batches.source]
    options = {"examples": len(expected), "lengths": list(map(len, expected))}
    assert [v.tolist() for v in views.in_dataset_order(pieces, **options)] == expected
    for at, piece in enumerate(pieces):
        with pytest.raises(ValueError, match=f"xample {piece.example}"):
            views.in_dataset_order(pieces[:at] + pieces[at + 1 :], **options)
        with pytest.raises(ValueError, match=f"Example {piece.example} has more than one"):
            views.in_dataset_order([*pieces, piece], **options)


@pytest.mark.parametrize("packed", [False, True])
def test_per_example_outputs_return_to_data_set_order(packed):
    def labels(too_long):
        batches = make_batches([3, 0, 20, 5], packed=packed, too_long=too_long)
        return [piece for b in batches for piece in views.unpack_examples(b, b["label"])]

    assert views.in_dataset_order(labels("truncate"), 4) == [0, 1, 2, 3]
    assert views.in_dataset_order(labels("drop"), [3, 0, 1]) == [0, 1, 3]
    with pytest.raises(ValueError, match=r"1 of 4 examples have no output \(first: example 2"):
        views.in_dataset_order(labels("drop"), 4)
    with pytest.raises(ValueError, match="example 3, which is not among"):
        views.in_dataset_order(labels("truncate"), 3)
    with pytest.raises(ValueError, match="Example 2 is split"):
        views.in_dataset_order(labels("split"), 4)


def test_the_two_features_of_an_example_pair_up_even_if_one_is_empty():
    lengths = {"a": [2, 0, 1], "b": [1, 2, 0]}
    source = [{f: np.full(lengths[f][n], n + 1) for f in lengths} for n in range(3)]
    (batch,) = ag.Batches(source, ag.pack(lengths, max_tokens=5, row_length={"a": 4, "b": 5}))
    mask = views.cross_mask(batch, queries="b", keys="a")
    np.testing.assert_array_equal(mask[0, 0], batch["b"][0][:, None] == batch["a"][0])
    for name, sizes in lengths.items():
        expected = [sizes[n] for n in batch["example_ids"][0]]
        assert np.diff(views.cu_seqlens(batch, name))[:-1].tolist() == expected


def static_views(batch):
    view = views.next_tokens(batch, loss_mask="mask")
    return [
        *(view, view.loss(view.targets * 0.5), views.shift_right(batch, bos=1)),
        *(views.self_mask(batch), views.causal_mask(batch), views.cu_seqlens(batch)),
        *(views.t2t(batch), views.maxtext(batch), views.microbatches(batch, 2, shards=2)),
    ]


@pytest.mark.parametrize("packed", [False, True])
def test_numpy_jax_and_torch_give_the_same(packed):
    batch = make_batches([5, 3, 0, 2, 7, 1], packed=packed)[0]
    hf = views.hf_padding_free if packed else views.hf_padded
    tensors = {key: torch.from_numpy(value) for key, value in batch.items()}
    for kind, found, expected in [
        (jax.Array, jax.jit(static_views)(batch), static_views(batch)),
        (torch.Tensor, static_views(tensors), static_views(batch)),
        (torch.Tensor | int, hf(tensors), hf(batch)),
    ]:
        for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert isinstance(one, kind)
            np.testing.assert_allclose(np.asarray(one), other, rtol=1e-6)
    halves = [jnp.ones(batch["tokens"].shape, "bfloat16"), tensors["tokens"].bfloat16() * 0 + 1]
    for outputs in halves:
        pieces = views.unpack(tensors, outputs)
        assert sum(float(piece.values.sum()) for piece in pieces) == batch["tokens_num_tokens"]


def test_other_code_bases_get_their_keys():
    (batch,) = make_batches([3, 4], max_tokens=ROW, row_multiple=1)
    assert batch["mask"].tolist() == [[1, 2, 0, 1, 0, 1, 2, 0]]
    renamed = views.t2t(batch)
    assert renamed["tokens_segmentation"] is batch["tokens_segment_ids"]
    assert renamed["tokens_position"] is batch["tokens_positions"] and len(renamed) == len(batch)
    found = views.maxtext(batch, loss_mask="mask")
    assert found["targets"].tolist() == [[201, 0, 203, 0, 101, 102, 0, 0]]
    assert found["targets_segmentation"].tolist() == [[1, 0, 1, 0, 2, 2, 0, 0]]
    padded = views.hf_padded(make_batches([2, 3], packed=False, row_multiple=1)[0], loss_mask=False)
    assert padded["labels"].dtype == padded["input_ids"].dtype == np.int64
    real = padded["attention_mask"] == 1
    assert (padded["labels"][~real] == -100).all() and (padded["input_ids"][real] >= 100).all()


def test_padding_free_is_what_the_collator_of_transformers_gives(batch):
    from transformers import DataCollatorWithFlattening

    pieces = views.unpack(batch, batch["tokens"])
    examples = [{"input_ids": piece.values.tolist()} for piece in pieces if len(piece.values)]
    collate = DataCollatorWithFlattening(return_tensors="np", return_flash_attn_kwargs=True)
    found = views.hf_padding_free(batch, loss_mask=False)
    assert "attention_mask" not in found
    for key, expected in collate(examples).items():
        np.testing.assert_array_equal(found[key], expected, strict=True)


def test_tokens_may_have_trailing_dimensions():
    frames = np.arange(1, 7).reshape(3, 2)
    (batch,) = ag.Batches([{"tokens": frames}], ag.pack([3], max_tokens=4, row_length=4))
    assert views.next_tokens(batch).targets.tolist() == [[[3, 4], [5, 6], [0, 0], [0, 0]]]
    assert views.shift_right(batch, bos=9).inputs.tolist() == [[[9, 9], [1, 2], [3, 4], [0, 0]]]


def test_microbatches_have_one_shape_all_the_rows_and_the_global_counts(batch):
    parts = views.microbatches(batch, 2)
    for key, value in batch.items():
        for found in (
            [np.vstack([p[key] for p in parts])] if value.ndim else [p[key] for p in parts]
        ):
            np.testing.assert_array_equal(found, value, strict=True)
        assert parts[0][key].shape == parts[1][key].shape


STAY_ON_DEVICES = """
import sys
import numpy as np
from agnoload import views
assert not {"jax", "torch", "tensorflow"} & set(sys.modules)

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
jax.config.update("jax_num_cpu_devices", 4)
split = lambda batch: views.microbatches(batch, 2, shards=4)
for kind in (AxisType.Auto, AxisType.Explicit):
    rows = NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data"))
    batch = {"ids": jax.device_put(np.arange(48).reshape(16, 3), rows)}
    held = {shard.device: set(np.ravel(shard.data)) for shard in batch["ids"].addressable_shards}
    for part in [*split(batch), *jax.jit(split)(batch)]:
        for shard in part["ids"].addressable_shards:
            assert shard.data.shape == (2, 3) and set(np.ravel(shard.data)) < held[shard.device]
    program = jax.jit(split).lower(batch).compile().as_text()
    assert not any(name in program for name in ("all-", "collective-")), program
"""


def test_views_load_no_framework_and_microbatch_rows_stay_on_their_devices():
    subprocess.run([sys.executable, "-c", STAY_ON_DEVICES], check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: views.next_tokens(b, "label"), r"Pass one of \['tokens'\]"),
        (lambda b: views.causal_mask(views.t2t(b)), "no segment ids"),
        (lambda b: views.next_tokens(b, loss_mask="label"), r"Batches\(..., loss_mask='label'"),
        (lambda b: views.next_tokens(b).loss(np.zeros(())), "unreduced"),
        (lambda b: views.shift_right(b, bos=None), "bos"),
        (lambda b: views.next_tokens({k: v.tolist() for k, v in b.items()}), "holds a list"),
        (lambda b: views.t2t({**b, "tokens_position": 0}), "already has"),
        (views.hf_padded, "hf_padding_free"),
        (lambda b: views.microbatches(b, 0), "count"),
        (lambda b: views.microbatches(b, 3), "4 rows do not divide into 3"),
        (lambda b: views.microbatches(b, 2, shards=4), "on each of 4 shards"),
        (lambda b: views.microbatches(views.hf_padding_free(b), 1), "numbers of rows"),
        (lambda b: views.unpack(b, b["tokens"][:, 1:]), r"starts with \(4, 8\)"),
        (lambda b: views.unpack_examples(b, b["label"][:, 0]), "example_ids"),
        (lambda b: views.in_dataset_order([views.unpack(b, b["tokens"])], 6), "flat list"),
        (lambda b: views.in_dataset_order([], [0.5]), "a count, or indices"),
        (lambda b: views.in_dataset_order([], 3, lengths=[1]), "every example"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(batch, call, message):
    with pytest.raises(ValueError, match=message):
        call(batch)


@any_batches
def test_per_token_gives_each_slot_the_value_of_its_example(batches):
    for batch in batches:
        expected = np.where(batch["tokens_segment_ids"] > 0, batch["tokens"] // 100 - 1, -5)
        assert np.array_equal(views.per_token(batch, "label", pad_value=-5), expected)
        moved = views.per_token(views.pad_left(batch, per_example=["label"]), "label", pad_value=-5)
        assert np.array_equal(np.sort(moved), np.sort(expected))
        vectors = torch.tensor(batch["label"])[..., None] * torch.tensor([1.0, 0.5])
        found = views.per_token({k: torch.tensor(v) for k, v in batch.items()}, vectors)
        assert np.array_equal(found, expected.clip(0)[..., None] * [1, 0.5])


def test_per_token_refuses_what_is_not_by_example(batch):
    with pytest.raises(ValueError, match=r"no 'source_ids'.*extra_keys"):
        views.per_token(batch, "source_ids")
    with pytest.raises(ValueError, match="one for each example"):
        views.per_token(batch, "tokens")


def test_shifted_rows_have_offsets_for_kernels():
    documents = [{"tokens": np.arange(size)} for size in (3, 1, 3)]
    plan = ag.chunk([3, 1, 3], max_tokens=10, row_length=5, overlap=1, shuffle=False)
    batch = ag.Batches(documents, plan)[0]
    inside, across = views.shift_rows(batch), views.shift_rows(batch, across_documents=True)
    assert inside.segment_ids.tolist() == [[1, 1, 1, 2], [1, 1, 1, 0]]
    size = views.max_sequences(plan)
    assert views.cu_seqlens(inside, size=size).tolist() == [0, 3, 4, 4, 7, 8, 8]
    assert views.cu_seqlens(across, size=4).tolist() == [0, 4, 4, 7, 8]
    with pytest.raises(ValueError, match="max_sequences"):
        views.cu_seqlens(inside)


def test_a_view_of_a_view_is_refused_with_the_way_out(batch):
    rows = views.shift_rows(batch)
    plain = [views.next_tokens, views.hf_packed, views.without_filler, views.t2t, views.add_counts]
    for view in [*plain, lambda rows: views.microbatches(rows, 2)]:
        with pytest.raises(ValueError, match=r"got a ShiftedRows.*as the loader gave it"):
            view(rows)
    with pytest.raises(ValueError, match="got a Shifted"):
        views.causal_mask(views.next_tokens(batch))


def test_a_shift_across_documents_says_that_rows_do_not_overlap(batch):
    with pytest.raises(ValueError, match=r"do not overlap.*overlap=1"):
        views.shift_rows(batch, across_documents=True)


def with_only(batch, *scalars):
    return {key: value for key, value in batch.items() if value.ndim or key in scalars}


@pytest.mark.filterwarnings("error")
def test_a_view_needs_no_scalar_but_the_count_that_it_gives():
    source = [{"tokens": [7, 8, 9], "m": [0, 0, 1]}]
    batch = ag.Batches(source, ag.bucket([3], max_tokens=3), loss_mask="m")[0]
    view = views.next_tokens(with_only(batch, "tokens_num_next_tokens"), loss_mask=False)
    assert (view.targets.tolist(), int(view.num_targets)) == ([[8, 9, 0]], 2)
    inputs = views.hf_padded(with_only(batch, "m_num_next_tokens"), loss_mask="m")
    assert (inputs["labels"].tolist(), int(inputs["num_items_in_batch"])) == ([[-100, -100, 9]], 1)
    view = views.shift_right(with_only(batch, "m_num_tokens"), bos=1, loss_mask="m")
    assert (view.targets.tolist(), int(view.num_targets)) == ([[0, 0, 9]], 1)
    with pytest.raises(ValueError, match="lost its scalars"):
        views.next_tokens(with_only(batch))


def test_a_mask_whose_counts_were_left_out_is_not_ignored():
    source = [{"tokens": [7, 8, 9], "loss_mask": [0, 0, 1]}]
    batch = ag.Batches(source, ag.bucket([3], max_tokens=3))[0]
    with pytest.raises(ValueError, match=r"lost its scalars.*loss_mask_num_next_tokens"):
        views.next_tokens(with_only(batch, "tokens_num_next_tokens"))

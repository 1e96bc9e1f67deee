"""Packing, sharding and accumulation change no result of a real model."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from jax.flatten_util import ravel_pytree
from torch.nn.functional import cross_entropy

import agnoload as ag
from agnoload import views
from agnoload.adapters.torch import loader
from tests.examples.scripts import import_example

VOCABULARY = 20
flax_model = import_example("flax_model")


@pytest.fixture(scope="module")
def pairs():
    random = np.random.default_rng(0)
    sizes = [(0, 4), (3, 0), (0, 0), *random.integers(1, 8, (9, 2))]
    source = [
        {"inputs": random.integers(2, VOCABULARY, a), "targets": random.integers(2, VOCABULARY, b)}
        for a, b in sizes
    ]
    return source, dict(zip(("inputs", "targets"), np.transpose(sizes), strict=True))


@pytest.fixture(scope="module")
def transformer():
    return nnx.jit(lambda: flax_model.Transformer(VOCABULARY, width=8, rngs=nnx.Rngs(0)))()


@pytest.fixture(scope="module")
def chats():
    random = np.random.default_rng(0)
    return [
        {"tokens": random.integers(0, VOCABULARY, a + b), "is_answer": [0] * a + [1] * b}
        for a, b in [(0, 5), (4, 0), (0, 1), *random.integers(1, 7, (10, 2)).tolist()]
    ]


@pytest.fixture(params=["sdpa", "eager"])
def llama(request):
    torch.manual_seed(0)
    model = import_example("finetune_torch").make_model(VOCABULARY, 16)
    model.set_attn_implementation(request.param)
    with torch.no_grad():  # larger weights, so that a token seen by mistake shows in the loss
        for weight in model.parameters():
            weight.normal_(0, 0.5)
    return model


def chat_batches(chats, planner, **options):
    plan = planner([len(chat["tokens"]) for chat in chats], **options)
    return ag.Batches(chats, plan, loss_mask="is_answer")


def losses_alone(model, chat):
    """The loss of each answer token, with nothing of agnoload."""
    tokens, mask = torch.tensor(chat["tokens"]), torch.tensor(chat["is_answer"]) > 0
    logits = model(tokens[None]).logits[0]
    return cross_entropy(logits[:-1], tokens[1:], reduction="none")[mask[1:]]


def gradient_of(model, losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def test_flax_losses_are_the_same_packed_and_unpacked(pairs, transformer):
    source, lengths = pairs
    token_losses = nnx.jit(flax_model.token_losses)

    def by_example(plan):
        pieces = []
        for batch in ag.Batches(source, plan):
            pieces += views.unpack(batch, token_losses(transformer, batch), "targets")
        return views.in_dataset_order(pieces, len(source), lengths=lengths["targets"])

    packed = by_example(ag.pack(lengths, max_tokens=48, row_length=24))
    unpacked = by_example(ag.bucket(lengths, max_tokens=48, max_shapes=1))
    assert np.concatenate(unpacked).min() > 0
    np.testing.assert_allclose(np.concatenate(packed), np.concatenate(unpacked), rtol=1e-5)


def test_flax_translates_with_the_tokens_that_the_whole_model_finds_likeliest(pairs, transformer):
    source, lengths = pairs
    batch = ag.Batches(source, ag.bucket(lengths, max_tokens=84, max_shapes=1))[0]
    length = batch["targets"].shape[1]

    @nnx.jit
    def both(model):
        tokens = flax_model.translate(model, batch, length, eos=-1, banned=[-1])
        whole = {"targets": tokens, "targets_segment_ids": np.ones_like(batch["targets"])}
        whole = {**batch, **whole, "targets_positions": np.indices(tokens.shape)[1]}
        return tokens, model(whole, views.shift_right(whole, "targets", bos=flax_model.BOS).inputs)

    tokens, logits = both(transformer)
    assert len(np.unique(tokens)) > 2
    np.testing.assert_array_equal(tokens, logits.argmax(axis=-1))


def test_flax_accumulates_the_gradient_of_the_whole_step(pairs, transformer):
    source, lengths = pairs
    batch = ag.Batches(source, ag.pack(lengths, max_tokens=48, row_length=12, row_multiple=4))[0]
    gradient = nnx.jit(nnx.grad(flax_model.loss_fn))

    def flat(rows):
        return ravel_pytree(jax.device_get(gradient(transformer, rows)))[0]

    accumulated = sum(map(flat, views.microbatches(batch, 4)))
    assert abs(accumulated).max() > 1e-2
    np.testing.assert_allclose(accumulated, flat(batch), atol=1e-6)


@torch.no_grad()
def test_causal_lm_losses_are_the_same_packed_and_alone(chats, llama):
    masked, free = [], {}
    for batch in loader(chat_batches(chats, ag.pack, max_tokens=48, row_length=24)):
        view = views.next_tokens(batch, loss_mask="is_answer")
        bias = torch.where(views.causal_mask(batch), 0, -torch.inf)
        logits = llama(view.inputs, bias, batch["tokens_positions"]).logits
        losses = cross_entropy(logits.mT, view.targets.long(), reduction="none") * view.weights
        masked += views.unpack(batch, losses)

        flat = views.hf_padding_free(batch, loss_mask="is_answer")
        logits, labels = llama(**flat).logits[0], flat["labels"][0]
        losses = cross_entropy(logits, labels.roll(-1), reduction="none")
        ids = batch["example_ids"][batch["example_ids"] >= 0].tolist()
        free |= zip(ids, losses.split(flat["cu_seq_lens_q"].diff().tolist()), strict=True)
    expected = [losses_alone(llama, chat).sum() for chat in chats]
    for found in views.in_dataset_order(masked, len(chats)), [free[n] for n in range(len(chats))]:
        np.testing.assert_allclose([losses.sum() for losses in found], expected, rtol=1e-4)


@pytest.mark.parametrize("microbatches", [1, 2, 16])
@pytest.mark.parametrize("packed", [False, True])
def test_causal_lm_accumulates_the_gradient_of_the_whole_step(chats, llama, packed, microbatches):
    options = {"max_tokens": 16 * 24, "row_multiple": 16}  # some microbatches are all filler
    if packed:
        view, batches = (
            views.hf_padding_free,
            chat_batches(chats, ag.pack, row_length=24, **options),
        )
    else:
        view, batches = views.hf_padded, chat_batches(chats, ag.bucket, max_shapes=1, **options)
    (batch,) = loader(batches)
    parts = views.microbatches(batch, microbatches)
    losses = [llama(**view(part, loss_mask="is_answer")).loss for part in parts]
    expected = torch.cat([losses_alone(llama, chat) for chat in chats]).mean()
    torch.testing.assert_close(sum(losses), expected)
    torch.testing.assert_close(gradient_of(llama, losses), gradient_of(llama, [expected]))


@torch.no_grad()
@pytest.mark.parametrize("size", [3, 13])
def test_a_metric_is_the_same_on_1_2_and_8_shards(chats, llama, size):
    chats = chats[:size]
    batches = chat_batches(chats, ag.bucket, max_tokens=96, row_multiple=8, shuffle=False)
    expected = [losses_alone(llama, chat) for chat in chats]
    for count in (1, 2, 8):
        total, pieces = 0, []
        for index in range(count):
            for batch in loader(batches.with_shard(index, count)):
                output = llama(**views.hf_padded(batch, loss_mask="is_answer"))
                total += output.loss * batch["is_answer_num_next_tokens"]
                view = views.next_tokens(batch, loss_mask="is_answer")
                losses = cross_entropy(output.logits.mT, view.targets.long(), reduction="none")
                pieces += views.unpack_examples(batch, (losses * view.weights).sum(dim=1))
        np.testing.assert_allclose(total, torch.cat(expected).sum(), rtol=1e-5)
        in_order = views.in_dataset_order(pieces, size)
        np.testing.assert_allclose(in_order, [losses.sum() for losses in expected], rtol=1e-4)

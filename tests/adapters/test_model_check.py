"""`check_model` passes a sound loss and names each kind of fault, in PyTorch and in JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import agnoload as ag
from agnoload import views
from agnoload.adapters.model_check import check_model

LENGTHS = 3 + np.arange(30) * 7 % 13
SOURCE = [{"tokens": np.arange(n) * (k + 1) % 15 + 1} for k, n in enumerate(LENGTHS)]
BATCHES = ag.Batches(SOURCE, ag.pack(LENGTHS, max_tokens=64, row_length=32))
TABLES = np.random.default_rng(0).normal(size=(2, 32, 16)).astype(np.float32)
FAULTS = {
    "neighbours": "see each other",
    "own mean": "how a step is split",
    "positions": "Packing changes the loss",
    "padding": "Filler rows change|Padding changes",
    "empty rows": "gradient of a microbatch of filler",
}


def loss_with(fault, xp):
    """The loss of a model that adds up the embeddings of the tokens so far."""

    def loss(tables, batch):
        view, segments = views.next_tokens(batch), batch["tokens_segment_ids"]
        slots = xp.arange(segments.shape[1])
        mask = slots[:, None] >= slots
        if fault != "neighbours":
            mask = mask & (segments[:, :, None] == segments[:, None, :])
        places = slots if fault == "positions" else batch["tokens_positions"]
        hidden = tables[0][view.inputs] + tables[1][places]
        logits = xp.tanh((mask * xp.ones_like(hidden[..., :1])) @ hidden)
        chosen = logits * (view.targets[..., None] == xp.arange(16))
        losses = xp.log(xp.exp(logits).sum(-1)) - chosen.sum(-1)
        if fault == "padding":
            return losses.sum() / view.num_targets
        summed, own = (losses * view.weights).sum(), view.weights.sum()
        if fault == "empty rows":
            return view.loss(losses) + 0 * xp.sqrt(own + 0 * tables.sum())
        return summed / own if fault == "own mean" else view.loss(losses)

    return loss


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = torch.nn.Parameter(torch.tensor(TABLES))
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, fault, batch):
        return loss_with(fault, torch)(self.dropout(self.tables), batch)


def check(framework, fault, **options):
    if framework == "jax":
        return check_model(jnp.asarray(TABLES), loss_with(fault, jnp), BATCHES, **options)
    return check_model(Model(), lambda model, batch: model(fault, batch), BATCHES, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_sound_loss_passes(framework):
    assert check(framework, None, row_multiple=2, start_step=1) is None


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_each_fault_is_named(framework, fault):
    with pytest.raises(ValueError, match=FAULTS[fault]):
        check(framework, fault)


def test_weights_gradients_modes_and_random_state_stay():
    model, state = Model(), torch.get_rng_state()
    check_model(model, lambda model, batch: model(None, batch) + 0 * torch.rand(()), BATCHES)
    assert torch.equal(torch.get_rng_state(), state)
    assert (model.training, model.dropout.training, model.tables.grad) == (True, True, None)
    np.testing.assert_array_equal(model.tables.detach(), TABLES)


def test_a_module_of_flax_is_checked_too():
    def loss(module, batch):
        return loss_with(fault, jnp)(module.embedding[...].reshape(TABLES.shape), batch)

    module = nnx.Embed(64, 16, rngs=nnx.Rngs(0))
    fault = None
    assert check_model(module, loss, BATCHES) is None
    fault = "neighbours"
    with pytest.raises(ValueError, match="see each other"):
        check_model(module, lambda *both: loss(*both), BATCHES)


def test_a_random_loss_is_refused():
    def loss(tables, batch):
        noise = jax.random.uniform(jax.random.key(0), (len(batch["tokens"]), 1))
        return views.next_tokens(batch).loss(tables[0, batch["tokens"], 0] * noise)

    with pytest.raises(ValueError, match="is random"):
        check_model(jnp.asarray(TABLES), loss, BATCHES)


def test_padding_that_counts_is_found_in_a_model_that_takes_only_one_shape():
    def loss(model, batch, *, is_masked=True):
        assert batch["tokens"].shape[1] == 16
        real = (batch["tokens_segment_ids"] > 0) | (not is_masked)
        pooled = (model.tables[0][batch["tokens"]] * real[..., None]).sum(1).square().sum(1)
        return (pooled * (batch["example_ids"] >= 0)).sum() / batch["num_examples"]

    plan = ag.bucket(LENGTHS, max_tokens=64, max_shapes=1, length_multiple=16)
    assert check_model(Model(), loss, ag.Batches(SOURCE, plan)) is None
    with pytest.raises(ValueError, match="depends on the tokens in their padding"):
        check_model(Model(), partial(loss, is_masked=False), ag.Batches(SOURCE, plan))


def test_a_check_that_cannot_run_says_so():
    with pytest.raises(RuntimeError, match=r"could not run.*KeyError"):
        check_model(Model(), lambda model, batch: batch["absent"], BATCHES)
    with pytest.raises(ValueError, match=r"check_model\(model, loss, batches\)"):
        check_model(Model(), None, BATCHES)

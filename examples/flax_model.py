"""A small encoder-decoder Transformer in Flax NNX, for batches with `inputs` and `targets`.

It reads segment ids and positions, so the same model serves bucketed and packed plans.

    model = Transformer(vocab_size=8000, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    loss = train_step(model, optimizer, batch)
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from agnoload import views

BOS = 1


class Attention(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.query = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.key_value = nnx.Linear(width, 2 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)

    def __call__(self, x, mask, memory=None):
        x = self.norm(x)
        key, value = jnp.split(self.key_value(x if memory is None else memory), 2, axis=-1)
        by_head = [a.reshape(*a.shape[:2], self.heads, -1) for a in (self.query(x), key, value)]
        attended = jax.nn.dot_product_attention(*by_head, mask=mask).reshape(x.shape)
        # A query without keys (its input is empty) would get the mean of its row's other examples.
        return self.out(attended * mask[:, 0].any(axis=-1, keepdims=True))


class Layer(nnx.Module):
    def __init__(self, width, heads, rngs, *, decoder):
        self.attention = Attention(width, heads, rngs)
        self.cross_attention = Attention(width, heads, rngs) if decoder else None
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, mask, memory=None, memory_mask=None, past=None):
        x += self.attention(x, mask, None if past is None else self.attention.norm(past))
        if self.cross_attention is not None:
            x += self.cross_attention(x, memory_mask, memory)
        return x + self.down(nnx.relu(self.up(self.norm(x))))


class Transformer(nnx.Module):
    def __init__(self, vocab_size, *, width=64, heads=2, layers=1, rngs):
        self.embedding = nnx.Embed(vocab_size, width, rngs=rngs)
        self.encoder = nnx.List(Layer(width, heads, rngs, decoder=False) for _ in range(layers))
        self.decoder = nnx.List(Layer(width, heads, rngs, decoder=True) for _ in range(layers))
        self.encoder_norm = nnx.LayerNorm(width, rngs=rngs)
        self.decoder_norm = nnx.LayerNorm(width, rngs=rngs)
        self.output = nnx.Linear(width, vocab_size, rngs=rngs)

    def embed(self, tokens, positions):
        # On an Explicit mesh, a lookup must be told how to shard its result: as the tokens are.
        layout = jax.typeof(tokens).sharding
        explicit = any(layout.spec)
        x = self.embedding(tokens, out_sharding=layout if explicit else None)
        width = x.shape[-1]
        angles = positions[..., None] / 10_000 ** (jnp.arange(0, width, 2) / width)
        return x * width**0.5 + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)

    def encode(self, batch):
        memory = self.embed(batch["inputs"], batch["inputs_positions"])
        for layer in self.encoder:
            memory = layer(memory, views.self_mask(batch, "inputs"))
        return self.encoder_norm(memory)

    def __call__(self, batch, decoder_inputs):
        """Logits of shape [rows, target length, vocabulary]."""
        memory = self.encode(batch)
        causal = views.causal_mask(batch, "targets")
        cross = views.cross_mask(batch, queries="targets", keys="inputs")
        x = self.embed(decoder_inputs, batch["targets_positions"])
        for layer in self.decoder:
            x = layer(x, causal, memory, cross)
        return self.output(self.decoder_norm(x))


def token_losses(model, batch):
    """The loss of every target token, [rows, target length]; 0 for padding."""
    view = views.shift_right(batch, "targets", bos=BOS)
    logits = model(batch, view.inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, view.targets) * view.weights


def translate(model, batch, length, *, eos, banned):
    """Greedy outputs, [rows, length], for a batch with one example a row. Targets are not read."""
    memory, ids = model.encode(batch), batch["example_ids"][:, None]
    memory_mask = batch["inputs_segment_ids"][:, None, None, :] > 0
    slots = jnp.zeros_like(ids) + jnp.arange(length)
    allowed = ~jnp.isin(jnp.arange(model.output.out_features), jnp.array(banned))

    def add_token(carry):
        """`pasts` holds each layer's inputs so far, so that only the newest slot is computed."""
        slot, last, ended, tokens, pasts = carry
        x, mask = model.embed(last, jnp.full_like(last, slot)), (slots <= slot)[:, None, None, :]
        for number, layer in enumerate(model.decoder):
            pasts[number] = jnp.where((slots == slot)[..., None], x, pasts[number])
            x = layer(x, mask, memory, memory_mask, pasts[number])
        best = jnp.where(allowed, model.output(model.decoder_norm(x)), -jnp.inf).argmax(axis=-1)
        tokens = jnp.where((slots == slot) & ~ended, best, tokens)
        return slot + 1, best, ended | (best == eos), tokens, pasts

    pasts = [jnp.zeros_like(model.embed(slots, slots)) for _ in model.decoder]
    start = (0, jnp.full_like(ids, BOS), ids < 0, jnp.full_like(slots, eos), pasts)
    return jax.lax.while_loop(lambda c: (c[0] < length) & ~c[2].all(), add_token, start)[3]


def loss_fn(model, batch):
    """The batch's share of the mean loss over all target tokens of its global step."""
    return token_losses(model, batch).sum() / jnp.maximum(batch["targets_num_tokens"], 1)


@nnx.jit
def train_step(model, optimizer, batch):
    """Update the model in place, and return the loss. It is compiled once for each shape."""
    loss, gradients = nnx.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, gradients)
    return loss

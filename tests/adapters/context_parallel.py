"""The loss and gradient of one attention layer, with and without rows split along their length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import agnoload as ag
from agnoload import views
from agnoload.adapters.jax import loader

VOCABULARY, WIDTH, STEPS = 11, 8, 3
_random = np.random.default_rng(0)
SOURCE = [{"tokens": _random.integers(0, VOCABULARY, n)} for n in _random.integers(1, 24, 40)]
TABLE = _random.normal(size=(VOCABULARY, WIDTH)).astype(np.float32)


def batches():
    """Rows of 17, which give 16 inputs: a sequence axis divides only the shifted rows."""
    lengths = [len(example["tokens"]) for example in SOURCE]
    plan = ag.chunk(lengths, max_tokens=4 * 17, row_length=17, overlap=1, num_steps=STEPS)
    return ag.Batches(SOURCE, plan)


def loss_of(table, view, whole=lambda array: array):
    """`whole` gathers the parts of each row, as the keys and values of attention need."""
    x = jax.nn.one_hot(view.inputs, VOCABULARY) @ table + jnp.sin(view.positions)[..., None]
    scores = jnp.where(views.causal_mask(view)[:, 0], x @ whole(x).swapaxes(1, 2), -jnp.inf)
    logits = jax.nn.log_softmax((jax.nn.softmax(scores) @ whole(x)) @ table.T)
    return view.loss(-(logits * jax.nn.one_hot(view.targets, VOCABULARY)).sum(axis=-1))


def summary(function, view):
    """The loss, and its derivative along the table itself."""
    return [float(value) for value in function(view)]


def with_derivative(view, **options):
    return jax.jvp(lambda table: loss_of(table, view, **options), (TABLE,), (TABLE,))


def on_one_device():
    step = jax.jit(with_derivative)
    return [summary(step, views.shift_rows(batch)) for batch in batches()]


def on_two_processes():
    """The results by the way in which rows are laid out."""
    # The sequence axis spans the two processes.
    grid = np.array(jax.devices())[np.array([[0, 2], [1, 3]])]
    mesh = Mesh(grid, ("data", "sequence"), axis_types=(AxisType.Explicit,) * 2)
    by_rows, by_tokens = (NamedSharding(mesh, PartitionSpec(*mesh.axis_names[:n])) for n in (1, 2))
    whole = functools.partial(jax.sharding.reshard, out_shardings=by_rows)

    def run(sharding, on_host, in_jit=lambda view: view):
        step = jax.jit(lambda view: with_derivative(in_jit(view), whole=whole))
        steps = loader(batches(), sharding=sharding, pipeline=lambda local, _: map(on_host, local))
        return [summary(step, view) for view in steps]

    def balanced(batch):
        return views.zigzag(views.shift_rows(batch), 2)

    return {
        "rows only": run(by_rows, views.shift_rows),
        "in order": run(by_tokens, views.shift_rows),
        "zigzag on the host": run(by_tokens, balanced),
        "zigzag in jit": run(by_tokens, views.shift_rows, lambda view: views.zigzag(view, 2)),
    }

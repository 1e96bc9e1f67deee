"""Run as a script, for its own CPU devices: every view gives NumPy's values on any mesh."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import agnoload as ag
from agnoload import views


def every_view(batch, padded):
    shuffled, rows = views.zigzag(batch, 2), views.shift_rows(batch)
    view = views.next_tokens(shuffled)
    return [
        *(view, view.loss(view.targets * 0.5), views.shift_right(shuffled, bos=1), shuffled),
        *(views.next_tokens(batch), views.maxtext(batch), views.t2t(batch, scalars=False)),
        *(views.causal_mask(shuffled), views.prefix_mask(batch), views.causal_mask(rows), rows),
        views.shift_rows(views.add_counts(batch), across_documents=True),
        *(views.cu_seqlens(batch), views.cu_seqlens(views.pad_left(batch), size=20)),
        *(views.microbatches(batch, 2), views.stack_microbatches(batch, 2, shards=2)),
        *(views.hf_padded(padded), views.hf_generation(padded), views.hf_packed(batch)),
        *(views.hf_seq2seq(padded), views.cu_seqlens(rows, size=12)),
        *(views.per_token(shuffled, "example_ids"), views.per_token(padded, "example_ids")),
    ]


def two_batches():
    lengths = [5, 3, 2, 7, 1, 4]
    source = [
        {"tokens": 10 * n + np.arange(size), "mask": np.arange(size) >= size // 2}
        for n, size in enumerate(lengths)
    ]
    plans = [
        ag.pack(lengths, max_tokens=32, row_length=8, row_multiple=4),
        ag.bucket(lengths, max_tokens=64, length_multiple=8, row_multiple=8),
    ]
    return [ag.Batches(source, plan, loss_mask="mask")[0] for plan in plans]


def by_rows(batch):
    """Under shard_map, each device takes the fast or the general way by its own rows."""
    mesh = jax.make_mesh((4,), ("a",))
    specs = {key: P("a") if value.ndim else P() for key, value in batch.items()}
    placed = {key: jax.device_put(batch[key], NamedSharding(mesh, specs[key])) for key in batch}
    targets = jax.shard_map(
        lambda rows: views.next_tokens(rows).targets, mesh=mesh, in_specs=(specs,), out_specs=P("a")
    )
    np.testing.assert_array_equal(jax.jit(targets)(placed), views.next_tokens(batch).targets)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    batches = two_batches()
    by_rows(views.zigzag(batches[0], 2))
    expected = jax.tree.leaves(every_view(*batches))
    cases = [
        (AxisType.Explicit, P("a", "b"), True),
        (AxisType.Explicit, P(("a", "b")), False),
        (AxisType.Explicit, P(None, ("b", "a")), False),
        (AxisType.Auto, P("b", "a"), False),
    ]
    for kind, spec, is_set in cases:
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))

        def place(value, mesh=mesh, spec=spec):
            axes = min(value.ndim, 2 if value.shape[1:] == (8,) else 1)
            return jax.device_put(value, NamedSharding(mesh, P(*spec[:axes])))

        placed = jax.tree.map(place, batches)
        with jax.set_mesh(mesh if is_set else None):
            found = jax.jit(every_view)(*placed)
            eager = views.next_tokens(placed[0]) if kind == AxisType.Explicit else found[4]
        for one, other in zip(jax.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(np.asarray(one), other, rtol=1e-6)
        np.testing.assert_array_equal(eager.targets, found[4].targets)
        if kind == AxisType.Explicit:
            assert found[0].targets.sharding.is_equivalent_to(placed[0]["tokens"].sharding, 2)


if __name__ == "__main__":
    sys.exit(main())

"""Which rows a process reads under a sharding, and how they become global `jax.Array`s."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.adapters.prefetch import require_batches
from agnoload.batching.batches import Batches
from agnoload.extras import needs_extra

with needs_extra("jax"):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

_ENABLE_X64 = "Call jax.config.update('jax_enable_x64', True), or leave it out in a pipeline."


class Placement:
    """Lays batches out on a mesh. It neither reads data nor talks to other processes.

    The first entry of the sharding's spec splits rows, and the later ones split the later axes of
    the sequences that have them. Per-example values are split by rows only; scalars are replicated.

    Attributes:
        batches: the rows that this process's devices hold, of every step.
    """

    def __init__(self, batches: Batches, sharding: NamedSharding) -> None:
        require_batches(batches)
        require_sharding(sharding)
        self._mesh, self._spec = sharding.mesh, tuple(sharding.spec)
        self._by_rank = [self._first_axes(rank) for rank in range(len(self._spec) + 2)]
        self._count = self._parts(0)
        held = self._by_rank[1].addressable_devices_indices_map((self._count,)).values()
        self._held = sorted({index[0].start or 0 for index in held if index})
        if not self._held:
            raise ValueError(
                f"Process {jax.process_index()} has no device in {self._mesh}. Build the loader "
                "only in the processes of the mesh."
            )
        mine = self._held[0] if len(self._held) == 1 else self._held
        self.batches = batches.with_shard(mine, self._count)
        self._per_example = batches.schema.per_example_keys
        self._check_lengths()

    def _first_axes(self, rank: int) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*self._spec[:rank]))  # type: ignore[no-untyped-call]

    def _parts(self, axis: int) -> int:
        entry = self._spec[axis] if axis < len(self._spec) else None
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        return math.prod(self._mesh.shape[name] for name in names)

    def _check_lengths(self) -> None:
        parts = self._parts(1)
        for shape in self.batches.shapes:
            for name in self.batches.schema.planned:
                if (length := shape[name][1]) % parts:
                    raise ValueError(
                        f"The sharding splits sequences in {parts}, but {name!r} is padded to "
                        f"{length}. Plan with a length_multiple or row_length that {parts} divides."
                    )

    def specs(self, batch: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        """The global shape, type and sharding of each array of a local batch, for `jit.lower`."""
        found = {}
        for name, value in batch.items():
            shape, dtype, sharding = self._describe(name, np.asarray(value))
            found[name] = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]
        return found

    def put(self, batch: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Global arrays from a local batch: one of `self.batches`, or of its `dummies()`."""
        return {name: self._put(name, np.asarray(value)) for name, value in batch.items()}

    def _describe(
        self, name: str, local: NDArray[Any]
    ) -> tuple[tuple[int, ...], np.dtype[Any], NamedSharding]:
        if local.dtype.kind in "OSUTMm":
            raise ValueError(
                f"{name!r} has type {local.dtype}, which JAX cannot hold. Leave it out with "
                "Batches(features=[...])."
            )
        shape = local.shape
        if shape:
            if shape[0] % len(self._held):
                raise ValueError(
                    f"{name!r} has shape {shape}, but its first axis must be this process's rows, "
                    f"which come in {len(self._held)} equal parts."
                )
            shape = (shape[0] // len(self._held) * self._count, *shape[1:])
        rank = min(local.ndim, 1 if name in self._per_example else len(self._spec))
        return shape, jax.dtypes.canonicalize_dtype(local.dtype), self._by_rank[rank]

    def _put(self, name: str, local: NDArray[Any]) -> jax.Array:
        shape, dtype, sharding = self._describe(name, local)
        values = _narrowed(name, local, dtype)

        def piece(index: tuple[slice, ...] | None) -> NDArray[Any]:
            if not index:
                return values
            rows = shape[0] // self._count
            begin = self._held.index((index[0].start or 0) // rows) * rows
            return values[slice(begin, begin + rows), *index[1:]]

        return jax.make_array_from_callback(shape, sharding, piece)


def require_sharding(sharding: object) -> None:
    if not isinstance(sharding, NamedSharding):
        raise ValueError(
            f"sharding={sharding!r} is no NamedSharding. Pass one whose first entry splits rows, "
            "such as NamedSharding(mesh, PartitionSpec('data'))."
        )


def check_ids_fit(batches: Batches) -> None:
    """Refuse, before the first step, a plan whose example ids outgrow JAX's integers."""
    if jax.dtypes.canonicalize_dtype(batches.schema.id_type) != batches.schema.id_type:
        raise ValueError(
            f"With {batches.plan.num_examples:,} examples, 'example_ids' needs int64. {_ENABLE_X64}"
        )


def _narrowed(name: str, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype == values.dtype:
        return values
    narrow = values.astype(dtype)
    if dtype.kind in "iu" and (changed := values[narrow != values]).size:
        raise ValueError(
            f"{name!r} holds {changed[0]}, which does not fit JAX's {dtype}. {_ENABLE_X64}"
        )
    return narrow

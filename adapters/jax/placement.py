"""Which rows a process reads under a sharding, and how they become `jax.Array`s."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agnoload.adapters.reading import NON_NUMERIC_KINDS, Facts, require_batches
from agnoload.batching.batches import Batches
from agnoload.core.checks import flag, whole_number
from agnoload.core.extras import needs_extra
from agnoload.views.loss import counts_by_row, with_totals

with needs_extra("jax"):
    import jax
    from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Tree = Any
"""A batch, or any pytree that a pipeline has made of one."""
Device = Any
"""A `jax.Device`, which JAX does not export as a type."""

_ENABLE_X64 = "Call jax.config.update('jax_enable_x64', True), or leave it out in a pipeline."


class _Target(NamedTuple):
    """What one NumPy array becomes: the shape, type and sharding of the `jax.Array`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: NamedSharding


class Transferred(NamedTuple):
    """A batch on the devices, and what each part of its rows adds to the counts that it lacks."""

    arrays: Tree
    counts: dict[str, jax.Array]


class Placement:
    """Lays batches out on a mesh, as the loader does: `placement.put(placement.batches[step])`.

    The first entry of the sharding's spec splits rows, and the later ones split the later axes of
    the sequences that have them. Per-example values are split by rows only, and scalars are
    replicated. The arrays get the sharding's `memory_kind`.

    Args:
        batches: the run's batches, of any shard.
        sharding: of the `[rows, length]` arrays.
        pmap_devices: as for `loader`.
        microbatches: as for `loader`. Microbatch k is the k-th part of the global rows, on any
            mesh.
        scalars: as for `loader`.

    Attributes:
        batches: the rows that this process's devices hold, of every step. With `microbatches`,
            those of the first microbatch come first.
        devices: this process's devices in the mesh.
    """

    def __init__(
        self,
        batches: Batches,
        sharding: NamedSharding | None = None,
        *,
        pmap_devices: Sequence[Device] | None = None,
        microbatches: int | None = None,
        scalars: bool = True,
    ) -> None:
        require_batches(batches)
        sharding = row_sharding(sharding, pmap_devices)
        self._mesh, self._spec = sharding.mesh, tuple(sharding.spec)
        self.devices = sharding.addressable_devices
        self.facts: Facts = {"microbatches": str(microbatches), "scalars": scalars}
        self._scalars, self._per_example = flag("scalars", scalars), batches.schema.per_example_keys
        # The microbatch axis as a shape: empty if there is none.
        self._stack = () if microbatches is None else (whole_number("microbatches", microbatches),)
        # Rows are cut into `_parts` equal parts, of which this process has those in `_held`.
        self._parts = self._parts_along(0)
        self._by_rows = by_rows = _named(self._mesh, *self._spec[:1])
        places = by_rows.addressable_devices_indices_map((self._parts,)).values()
        self._held = sorted({index[0].start or 0 for index in places if index})
        if not self._held:
            raise ValueError(
                f"Process {jax.process_index()} has no device in {self._mesh}. Build the loader "
                "only in the processes of the mesh."
            )
        # The sharding of an array of which the first 0, 1, 2 ... axes follow the spec.
        unsplit = [None] * len(self._stack)
        self._by_rank = [
            sharding.update(spec=(*unsplit, *self._spec[:rank]) if rank else ())
            for rank in range(len(self._spec) + 2)
        ]
        self._for_pmap = None
        if pmap_devices is not None:
            self._for_pmap = row_sharding(None, [pmap_devices[part] for part in self._held])
        count = math.prod(self._stack)
        mine = [number * self._parts + part for number in range(count) for part in self._held]
        self.batches = batches.with_shard(mine[0] if len(mine) == 1 else mine, count * self._parts)

    def _parts_along(self, axis: int) -> int:
        entry = self._spec[axis] if axis < len(self._spec) else None
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        return math.prod(self._mesh.shape[name] for name in names)

    def specs(self, batch: Tree) -> Tree:
        """The global shape, type and sharding of each array of a local batch, for `jit.lower`."""
        batch = self._with_own_counts(batch, self._counts_by_row(batch))
        return self._map(_spec_of, batch)

    def check_plan(self, start_step: int) -> None:
        """Refuse, before the first step, batches of which a later one could not be placed."""
        batches = self.batches
        if jax.dtypes.canonicalize_dtype(batches.schema.id_type) != batches.schema.id_type:
            count = batches.plan.num_examples
            raise ValueError(f"With {count:,} examples, 'example_ids' needs int64. {_ENABLE_X64}")
        if any(entry is not None for entry in self._spec[1:]):
            for dummy in batches.dummies(start_step):
                self.specs(dummy)

    def put(self, batch: Tree) -> Tree:
        """Global arrays from a local batch: one of `self.batches`, or of its `dummies()`.

        If it lacks counts, every process must make this call, as it must call a jitted function.
        """
        return self.summed(self.transfer(batch))

    def transfer(self, batch: Tree) -> Transferred:
        """The part of `put` that needs no other process, and so may run on any thread."""
        by_row = self._counts_by_row(batch)
        if not by_row or len(self._held) == self._parts or batch.get("step", 0) < 0:
            return Transferred(self.arrays(self._with_own_counts(batch, by_row)), {})
        return Transferred(self.arrays(batch), self._counts_by_part(by_row))

    def arrays(self, batch: Tree) -> Tree:
        """Global arrays from any local pytree, with no counts added."""
        return self._map(self._put, batch)

    @property
    def sums(self) -> bool:
        """Whether batches lack counts that only all processes together can give."""
        lacks = self.batches.schema.missing_counts and self._scalars
        return bool(lacks) and len(self._held) < self._parts

    def counted(self, batch: Tree) -> Tree:
        """A local batch with its global counts, in NumPy. With `sums`, this is a collective."""
        by_row = self._counts_by_row(batch)
        if not (by_row and self.sums):
            return self._with_own_counts(batch, by_row)
        totals = _summing(_named(self._mesh), ())(self._counts_by_part(by_row))
        return {
            **batch,
            **{key: np.asarray(each.addressable_data(0)) for key, each in totals.items()},
        }

    def _counts_by_part(self, by_row: Mapping[str, NDArray[Any]]) -> dict[str, jax.Array]:
        counts: dict[str, jax.Array] = {}
        for key, like in with_totals({}, {key: rows[0] for key, rows in by_row.items()}).items():
            parts = np.zeros(self._parts, like.dtype)
            parts[self._held] = (
                by_row[key].reshape(math.prod(self._stack), len(self._held), -1).sum((0, 2))
            )
            counts[key] = jax.make_array_from_callback(
                parts.shape, self._by_rows, parts.__getitem__
            )
        return counts

    def summed(self, step: Transferred) -> Tree:
        """The rest of `put`. All processes must start their computations in one order."""
        if not step.counts:
            return step.arrays
        shape = (1, *self._stack) if self._for_pmap else self._stack
        totals = _summing(_named(self._mesh), shape)(step.counts)
        for key, total in totals.items():
            target = self._target(key, np.zeros((), total.dtype))
            pieces = [shard.data for shard in total.addressable_shards]
            totals[key] = jax.make_array_from_single_device_arrays(
                target.shape, target.sharding, pieces
            )
        return {**step.arrays, **totals}

    def _counts_by_row(self, batch: Tree) -> dict[str, NDArray[Any]]:
        schema = self.batches.schema
        if not (schema.missing_counts and self._scalars and isinstance(batch, Mapping)):
            return {}
        return counts_by_row(batch, schema)

    def _with_own_counts(self, batch: Tree, by_row: Mapping[str, NDArray[Any]]) -> Tree:
        """For a process that holds all rows, or a dummy step, whose rows are all alike."""
        totals = {
            key: (rows.sum() * self._parts / len(self._held)).astype(rows.dtype)
            for key, rows in by_row.items()
        }
        return with_totals(batch, totals) if totals else batch

    def _map(self, work: Callable[[str, NDArray[Any], _Target], object], batch: Tree) -> Tree:
        """The batch with `work` applied to each array. One that is left out becomes None."""

        def one(path: jax.tree_util.KeyPath[object], value: ArrayLike) -> object:
            name, local = _name_of(path), np.asarray(value)
            if not (local.ndim or self._scalars):
                return None
            if name == "example_starts" and local.dtype != jax.dtypes.canonicalize_dtype(
                local.dtype
            ):
                return None  # Places in a file of billions of tokens, which no step needs.
            return work(name, local, self._target(name, local))

        if not isinstance(batch, Mapping):
            return jax.tree_util.tree_map_with_path(one, batch)
        # JAX would sort the keys, and would not look inside a mapping that is no dict.
        done = {}
        for key, value in batch.items():
            if _is_array(value):
                done[key] = one((jax.tree_util.DictKey(key),), value)
            else:
                done[key] = jax.tree_util.tree_map_with_path(one, {key: value})[key]
        return {key: value for key, value in done.items() if value is not None}

    def _target(self, name: str, local: NDArray[Any]) -> _Target:
        if local.dtype.kind in NON_NUMERIC_KINDS:
            raise ValueError(
                f"{name!r} has type {local.dtype}, which JAX cannot hold. Leave it out with "
                "Batches(features=[...])."
            )
        dtype = jax.dtypes.canonicalize_dtype(local.dtype)
        rank = min(local.ndim, 1 if name in self._per_example else len(self._spec))
        for axis in range(1, rank):
            if local.shape[axis] % (parts := self._parts_along(axis)):
                raise ValueError(
                    f"The sharding splits axis {axis} in {parts}, but {name!r} has "
                    f"{local.shape[axis]} there. Plan with a length_multiple or row_length that "
                    f"{parts} divides, or cut the rows to such a length in a pipeline. The same "
                    "holds for pad_to. If that axis is no sequence, keep per-example values under "
                    "their own keys, and make masks under jit."
                )
        shape = local.shape
        if shape:
            local_parts = len(self._held) * math.prod(self._stack)
            if shape[0] % local_parts:
                raise ValueError(
                    f"{name!r} has shape {shape}, but its first axis must be this process's rows, "
                    f"which come in {local_parts} equal parts."
                )
            rows = shape[0] // local_parts
            shape = (rows if self._for_pmap else rows * self._parts, *shape[1:])
        if self._for_pmap:
            return _Target((len(self._held), *self._stack, *shape), dtype, self._for_pmap)
        return _Target((*self._stack, *shape), dtype, self._by_rank[rank])

    def _put(self, name: str, local: NDArray[Any], target: _Target) -> jax.Array:
        values, stacked = _narrowed(name, local, target.dtype), len(self._stack)
        if local.ndim:
            # One entry for each part that this process holds: [held, (microbatches,) rows, ...].
            rows = len(local) // (len(self._held) * math.prod(self._stack))
            values = values.reshape(*self._stack, len(self._held), rows, *local.shape[1:])
            values = values.swapaxes(0, stacked)
        elif target.shape:
            values = np.full(target.shape, values)

        def piece(index: Any) -> NDArray[Any]:
            """What one device holds, given its slices of the global array."""
            if self._for_pmap or not local.ndim:
                return values[index] if index else values
            part = (index[stacked].start or 0) // values.shape[stacked + 1]
            return values[self._held.index(part), *index[:stacked], :, *index[stacked + 1 :]]

        return jax.make_array_from_callback(target.shape, target.sharding, piece)


@functools.cache
def _summing(
    everywhere: NamedSharding, shape: tuple[int, ...]
) -> Callable[[Tree], dict[str, jax.Array]]:
    def summed(counts: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {key: jax.numpy.full(shape, parts.sum()) for key, parts in counts.items()}

    return jax.jit(summed, out_shardings=everywhere)


def row_sharding(sharding: object, pmap_devices: Sequence[Device] | None) -> NamedSharding:
    """The sharding that was passed, or one that splits rows among the devices of a `pmap`."""
    if pmap_devices is None:
        if not isinstance(sharding, NamedSharding):
            raise ValueError(
                f"sharding={sharding!r} is no NamedSharding. Pass one whose first entry splits "
                "rows, such as NamedSharding(mesh, PartitionSpec('data')), or for pmap, "
                "pmap_devices."
            )
        if not isinstance(sharding.mesh, Mesh) or PartitionSpec.UNCONSTRAINED in sharding.spec:
            raise ValueError(
                f"sharding={sharding!r} does not say which device holds what. Pass a mesh of "
                "devices, as jax.make_mesh gives, and None for an axis that is not split."
            )
        return sharding
    if sharding is not None:
        raise ValueError("Pass sharding for jit, or pmap_devices for pmap, but not both.")
    listed = isinstance(pmap_devices, Sequence) and len(pmap_devices) > 0
    if not listed or not all(isinstance(device, jax.Device) for device in pmap_devices):
        raise ValueError(
            f"pmap_devices={pmap_devices!r} is no list of devices. Pass those of all processes: "
            "jax.devices()."
        )
    if len(set(pmap_devices)) < len(pmap_devices):
        raise ValueError(f"pmap_devices={pmap_devices!r} repeats a device. List each once.")
    return _named(Mesh(np.array(pmap_devices), "devices"), "devices")


def _spec_of(name: str, local: NDArray[Any], target: _Target) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(target.shape, target.dtype, sharding=target.sharding)  # type: ignore[no-untyped-call]


def _named(mesh: Mesh | AbstractMesh, *entries: str | tuple[str, ...] | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*entries))  # type: ignore[no-untyped-call]


def _name_of(path: jax.tree_util.KeyPath[object]) -> str:
    """The dict key or field name under which a pytree holds a leaf, or else its whole path."""
    last = path[-1] if path else None
    name = getattr(last, "key", None) or getattr(last, "name", None)
    return name if isinstance(name, str) else f"batch{jax.tree_util.keystr(path)}"


def _is_array(value: object) -> bool:
    """Whether a dict's value is one array. A list of plain numbers counts as one."""
    if isinstance(value, list):
        return all(map(np.isscalar, jax.tree.leaves(value)))
    return isinstance(value, np.ndarray)


def _narrowed(name: str, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype == values.dtype:
        return values
    narrow = values.astype(dtype)
    if dtype.kind in "iu" and (changed := values[narrow != values]).size:
        raise ValueError(
            f"{name!r} holds {changed[0]}, which does not fit JAX's {dtype}. {_ENABLE_X64}"
        )
    return narrow

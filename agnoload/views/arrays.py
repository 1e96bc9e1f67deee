"""The few operations in which NumPy, JAX and torch differ, without importing the last two."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy, JAX or torch array."""

Axes: TypeAlias = Sequence[int | None]
"""For each leading axis of a result, the axis of another array that it is sharded like, or None."""

_Result = TypeVar("_Result")


def _is_tensor(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def library(array: Array) -> Any:
    """`numpy`, `jax.numpy` or `torch`: the module that `array` belongs to."""
    if isinstance(array, (np.ndarray, np.generic)):  # torch.compile cannot trace a union.
        return np
    if _is_tensor(array):
        return sys.modules["torch"]
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    raise ValueError(
        f"Views take NumPy, JAX or torch arrays, but the batch holds a {type(array).__name__}. "
        "For tf.data, read the batches with dataset.as_numpy_iterator()."
    )


def cast(array: Array, dtype: str) -> Array:
    if _is_tensor(array):
        return array.to(getattr(library(array), dtype))
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        # Without jax_enable_x64, JAX would warn that it has no int64.
        return array.astype(sys.modules["jax"].dtypes.canonicalize_dtype(dtype))
    return array.astype(dtype)


def is_float(array: Array) -> bool:
    return "float" in str(array.dtype)


def is_signed(array: Array) -> bool:
    """Whether it holds integers that may be negative."""
    return str(array.dtype).removeprefix("torch.").startswith("int")


def arange(size: int, like: Array) -> Array:
    """0 to `size - 1`, with the library, dtype and device of `like`."""
    place = {"device": like.device} if _is_tensor(like) else {}
    return library(like).arange(size, dtype=like.dtype, **place)


def to_numpy(array: Array) -> NDArray[Any]:
    if _is_tensor(array):
        array = array.detach().cpu()
        if array.dtype == library(array).bfloat16:  # NumPy has no such type
            array = array.float()
    return np.asarray(array)


def where(keep: Array, tokens: Array, other: Array) -> Array:
    """`where` by [rows, length], for tokens that may have trailing dimensions such as codebooks."""
    return library(tokens).where(keep[(..., *[None] * (tokens.ndim - 2))], tokens, other)


def argsort_rows(keys: Array) -> Array:
    """The order that sorts each row. Equal keys keep their order."""
    if isinstance(keys, np.ndarray):
        return keys.argsort(1, kind="stable")
    return keys.argsort(**{"dim" if _is_tensor(keys) else "axis": 1}, stable=True)


def take_slots(values: Array, slots: Array) -> Array:
    """`values[row, slots[row, column]]` for every row and column."""
    xp, slots = library(values), slots[(..., *[None] * (values.ndim - 2))]
    if _is_tensor(values):
        return xp.take_along_dim(values, slots.long(), 1)
    return sharded_like(xp.take_along_axis(whole_rows(values), slots, 1), values)


def is_traced(array: Array) -> bool:
    """Whether `array` is being compiled, so that its values cannot be looked at."""
    if _is_tensor(array):
        return bool(library(array).compiler.is_compiling())
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer)


def shortcut(
    applies: Array, fast: Callable[[], _Result], general: Callable[[], _Result]
) -> _Result:
    """What `general` gives, by way of `fast` if `applies`. It never waits for an accelerator."""
    if _is_tensor(applies) and (is_traced(applies) or not applies.is_cpu):
        return general()
    if is_traced(applies):
        result: _Result = sys.modules["jax"].lax.cond(applies, fast, general)
        return result
    return fast() if applies else general()


def checked(value: Array, is_right: Array, problem: str) -> Array:
    """`value`, or an error if it is not right. Compiled code cannot raise one, and gives -1."""
    if is_traced(is_right):
        return library(is_right).where(is_right, value, -1)
    if not is_right:
        raise ValueError(problem)
    return value


# On a JAX mesh with Explicit axes, an operation that moves values between devices must say where
# its result goes. The functions below do so, and leave all other arrays to their library.


def sharded_like(array: Array, like: Array, axes: Axes | None = None) -> Array:
    """`array`, sharded as `like` is. By default each axis is sharded as the same axis of `like`."""
    sharding = _explicit_sharding(array.shape, like, range(like.ndim) if axes is None else axes)
    return array if sharding is None else sys.modules["jax"].sharding.reshard(array, sharding)


def whole_rows(array: Array) -> Array:
    """`array`, with each row whole on the devices that hold it."""
    return sharded_like(array, array, [0])


def reshape(array: Array, shape: tuple[int, ...], like: Array, axes: Axes) -> Array:
    sharding = _explicit_sharding(shape, like, axes)
    if sharding is None:
        return array.reshape(shape)
    return library(array).reshape(array, shape, out_sharding=sharding)


def _explicit_sharding(shape: tuple[int, ...], like: Array, axes: Axes) -> Any:
    """None unless `like` is on an Explicit mesh. An axis that does not divide is not sharded."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(like, jax.Array):
        return None
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec):
        return None
    spec = []
    for size, axis in zip(shape, axes, strict=False):
        entry = None if axis is None else sharding.spec[axis]
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        parts = math.prod(sharding.mesh.shape[name] for name in names)
        spec.append(None if size % parts else entry)
    mesh = sharding.mesh if is_traced(like) else like.sharding.mesh
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))

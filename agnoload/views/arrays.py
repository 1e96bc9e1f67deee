"""The few operations in which NumPy, JAX and torch differ, without importing the last two."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy, JAX or torch array."""


def _is_tensor(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def library(array: Array) -> Any:
    """`numpy`, `jax.numpy` or `torch`: the module that `array` belongs to."""
    if isinstance(array, np.ndarray | np.generic):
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
    return array.astype(dtype)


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

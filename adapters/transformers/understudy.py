"""A copy of a user's transform, which can be called without changing what the real one keeps."""

import copy
import random
from collections import deque
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import torch

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_DEPTH = 4
_MOST_ITEMS_FOLLOWED = 64


def understudy(transform: Any) -> Any:
    """The transform with variables, collections and random generators of its own.

    They are found in its closure, its globals and its attributes. All else, such as a tokeniser or
    a data set, is shared with the real one, since a deep copy could be of any size.

    >>> seen = []
    >>> understudy(lambda batch: seen.append(batch) or seen)(1), seen
    ([1], [])
    """
    if isinstance(transform, FunctionType | MethodType | partial):
        return _apart(transform, _DEPTH)
    return _with_own_attributes(transform, _DEPTH)


def _apart(value: Any, depth: int) -> Any:
    inner = partial(_apart, depth=depth - 1)
    if not depth or isinstance(value, random.SystemRandom):
        return value
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, FunctionType):
        return _function_apart(value, inner)
    if isinstance(value, MethodType):
        return MethodType(inner(value.__func__), _with_own_attributes(value.__self__, depth))
    if isinstance(value, partial):
        return partial(inner(value.func), *map(inner, value.args), **inner(value.keywords))
    if not isinstance(value, dict | list | set | deque):
        return value
    other = copy.copy(value)
    if isinstance(other, dict) and len(other) <= _MOST_ITEMS_FOLLOWED:
        for key, item in list(other.items()):
            other[key] = inner(item)
    return other


def _function_apart(function: FunctionType, inner: Any) -> FunctionType:
    def cell_apart(cell: CellType) -> CellType:
        try:
            return CellType(inner(cell.cell_contents))
        except ValueError:  # The variable has no value yet.
            return cell

    def is_users(value: Any) -> bool:
        return not isinstance(value, FunctionType) or value.__module__ == function.__module__

    names, code = function.__globals__, function.__code__
    own = {key: inner(names[key]) for key in _names_in(code) & names.keys() if is_users(names[key])}
    other = FunctionType(
        code,
        {**names, **own},
        argdefs=tuple(map(inner, function.__defaults__ or ())),
        closure=tuple(map(cell_apart, function.__closure__ or ())),
    )
    other.__kwdefaults__ = inner(function.__kwdefaults__)
    return other


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


def _with_own_attributes(value: Any, depth: int) -> Any:
    # The end of a copy could close the files that it shares.
    if isinstance(value, type) or not hasattr(value, "__dict__") or hasattr(value, "__del__"):
        return value
    other = copy.copy(value)
    if other is not value:
        vars(other).update({key: _apart(item, depth - 1) for key, item in vars(value).items()})
    return other

"""A copy of a user's transform to try the model with, so that the real one notices nothing."""

import copy
import random
from collections import deque
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MOST_ITEMS_FOLLOWED = 64


def isolated_copy(transform: Any, depth: int = 4) -> Any:
    """The transform with variables, collections and random generators of its own.

    They are found in its closure, its globals and its attributes. All else, such as a tokeniser or
    a data set, is shared with the real one, since a deep copy could be of any size.

    >>> seen = []
    >>> isolated_copy(lambda batch: seen.append(batch) or seen)(1), seen
    ([1], [])
    """
    if isinstance(transform, FunctionType | MethodType | partial):
        return _copied(transform, depth)
    # Do not copy an object that has `__del__`: it could close files that the real one uses.
    if not hasattr(transform, "__dict__") or hasattr(transform, "__del__"):
        return transform
    if (other := copy.copy(transform)) is not transform:
        vars(other).update({key: _copied(item, depth - 1) for key, item in vars(other).items()})
    return other


def _copied(value: Any, depth: int) -> Any:
    inner = partial(_copied, depth=depth - 1)
    if not depth or isinstance(value, random.SystemRandom):
        return value
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, MethodType):
        return MethodType(inner(value.__func__), isolated_copy(value.__self__, depth))
    if isinstance(value, partial):
        return partial(inner(value.func), *map(inner, value.args), **inner(value.keywords))
    if isinstance(value, FunctionType):
        names, cells = dict(value.__globals__), list(value.__closure__ or ())
        for name in _names_in(value.__code__) & names.keys():
            used = names[name]
            if not isinstance(used, FunctionType) or used.__module__ == value.__module__:
                names[name] = inner(used)
        for number, cell in enumerate(cells):
            with suppress(ValueError):  # The variable has no value yet.
                cells[number] = CellType(inner(cell.cell_contents))
        defaults = tuple(map(inner, value.__defaults__ or ()))
        function = FunctionType(value.__code__, names, argdefs=defaults, closure=tuple(cells))
        function.__kwdefaults__ = inner(value.__kwdefaults__)
        return function
    other = copy.copy(value) if isinstance(value, dict | list | set | deque) else value
    if isinstance(other, dict) and len(other) <= _MOST_ITEMS_FOLLOWED:
        for key, item in list(other.items()):
            other[key] = inner(item)
    return other


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)

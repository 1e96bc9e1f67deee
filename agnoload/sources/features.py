"""The features of an example: flat names, NumPy values, and which of them the user wants."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from agnoload.sources.source import Example

Features = Sequence[str] | Mapping[str, str]
Names = dict[str, str]
"""The name that each feature is to have, mapped to the one that it has in the data."""


def as_example(item: Any) -> Example:
    """Flatten whatever a data set or a transform returned, with numbers as NumPy values.

    >>> as_example({"text": {"en": "Hi"}, "ids": [4, 2]})
    {'text/en': 'Hi', 'ids': array([4, 2])}
    >>> as_example([4, 2]), as_example(([4], [2]))
    ({'tokens': array([4, 2])}, {'0': array([4]), '1': array([2])})
    """
    if type(item) is dict:
        for name, value in item.items():
            if type(value) is not np.ndarray or type(name) is not str:
                break
        else:  # The usual result of a transform, which is read for every example of every batch.
            return item.copy()
    if isinstance(item, str | bytes):
        return {"text" if isinstance(item, str) else "record": item}
    if dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    elif hasattr(item, "_asdict"):
        item = item._asdict()
    elif isinstance(item, tuple) and not all(isinstance(part, Number) for part in item):
        item = dict(enumerate(item))
    elif not isinstance(item, Mapping):
        item = {"tokens": item}
    example: Example = {}
    _flatten(item, "", example)
    return example


def _flatten(nested: Mapping[Any, Any], prefix: str, example: Example) -> None:
    for key, value in nested.items():
        name = f"{prefix}{key}"
        if name in example:
            raise ValueError(f"Two features are both called {name!r} once flattened. Rename one.")
        if type(value) is np.ndarray or isinstance(value, str | bytes):
            example[name] = value
        elif isinstance(value, Mapping):
            _flatten(value, f"{name}/", example)
        else:
            example[name] = _as_numpy(value)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if not value:
            return np.zeros(0, np.int64)  # NumPy would choose float64, which no token is.
        if isinstance(value[0], str | bytes | Mapping):
            return value
    elif hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except ValueError:  # Rows of unequal length.
        return value
    return array[()] if array.dtype.kind in "biufc" else value


def is_sequence(value: Any) -> bool:
    """Whether a value of an example is a numeric sequence, which is what has a length."""
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biufc"


def no_sequences(where: str, names: Iterable[str]) -> ValueError:
    return ValueError(
        f"{where} has no feature that is a sequence of numbers, so it has no lengths. Its features "
        f"are {list(names)}. Pass transform= to turn each example into tokens, or tokenise it once "
        "with `agnoload prepare`."
    )


def checked_names(features: Features | None) -> Names | None:
    """The `features` argument in one form.

    >>> checked_names(["a"]), checked_names({"new": "old"})
    ({'a': 'a'}, {'new': 'old'})
    """
    if features is None:
        return None
    if isinstance(features, Mapping):
        pairs = list(features.items())
    else:
        pairs = [(name, name) for name in features] if isinstance(features, list | tuple) else []
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ValueError(
            f"features={features!r} is not a list of one or more names, such as ['tokens'], or a "
            "dict of new names to old, such as {'inputs': 'en'}."
        )
    return dict(pairs)


def resolve(names: Names, available: Iterable[str], where: str) -> Names:
    """Check that the features exist. The name of a group stands for all that is in it.

    >>> resolve({"t": "text"}, ["id", "text/en", "text/de"], "The data")
    {'t/en': 'text/en', 't/de': 'text/de'}
    """
    available = list(available)
    resolved = {}
    for new, old in names.items():
        found = [old] if old in available else [n for n in available if n.startswith(f"{old}/")]
        if not found:
            raise ValueError(
                f"{where} has no feature {old!r}. It has {available}: name some of those in "
                "features=, as a list or as {new name: old name}."
            )
        resolved.update({new + name[len(old) :]: name for name in found})
    return resolved


def is_wanted(column: str, names: Names) -> bool:
    """Whether this top-level feature was asked for, or something nested in it was."""
    return any(f"{old}/".startswith(f"{column}/") for old in names.values())

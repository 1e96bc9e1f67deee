"""Checks of the options that the planners share."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

PerFeature = int | Mapping[str, int]
"""One number for every feature, or a number for each by name."""

LARGEST = 2**62
_Choice = TypeVar("_Choice", bound=str)


def whole_number(name: str, value: Any, least: int = 1, most: int = LARGEST) -> int:
    """`value` as a Python int, if it is an integer of any kind and in range."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ValueError(
            f"{name}={value!r} is a {type(value).__name__}, not an integer. "
            f"Pass an int of at least {least}."
        )
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most:,}"
        raise ValueError(f"{name}={number} is out of range. Pass an int of {bound}.")
    return number


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name}={value!r} is not a truth value. Pass True or False.")
    return bool(value)


def one_of(name: str, value: _Choice, choices: Sequence[str]) -> _Choice:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Pass one of {list(choices)}.")
    return value


def per_feature(
    name: str,
    value: PerFeature,
    features: Sequence[str],
    *,
    least: int = 1,
    most: int = LARGEST,
    default: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """One number for each of `features`. With a `default`, a dict may leave features out.

    >>> per_feature("max_length", {"b": 9}, ["a", "b"], default=[5, 5])
    (5, 9)
    """
    if not isinstance(value, Mapping):
        return (whole_number(name, value, least, most),) * len(features)
    if unknown := [key for key in value if key not in features]:
        raise ValueError(
            f"{name} names the unknown feature {unknown[0]!r}. The features are {list(features)}."
        )
    numbers = []
    for place, feature in enumerate(features):
        if feature in value:
            numbers.append(whole_number(f"{name}[{feature!r}]", value[feature], least, most))
        elif default is not None:
            numbers.append(default[place])
        else:
            raise ValueError(
                f"{name}={dict(value)} has no entry for {feature!r}. "
                "Give one for every feature, or one int for all."
            )
    return tuple(numbers)

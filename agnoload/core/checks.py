"""Checks of the options that the planners share."""

import operator
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar

PerFeature = int | Mapping[str, int]
"""One number for every feature, or a number for each by name."""

LARGEST = 2**62
_Choice = TypeVar("_Choice", bound=str)
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?(B|[KMGT]i?B?)?", re.I)
_POWERS = {"": 0, "K": 1, "M": 2, "B": 3, "G": 3, "T": 4}


def number_in(text: str) -> int | float | None:
    """The number that a config, a schedule, a slice or a flag spells. It is an int if it is whole.

    >>> [number_in(text) for text in ("4_096", "4e3", "1.5M", "4Ki", "0.5", "many")]
    [4096, 4000, 1500000, 4096, 0.5, None]
    """
    if len(text) > 300 or not (found := _NUMBER.fullmatch(text.strip().replace("_", ""))):
        return None
    suffix = (found[2] or "").upper()
    number = Fraction(found[1]) * (1024 if "I" in suffix else 1000) ** _POWERS[suffix[:1]]
    if abs(number) >= 10**300:
        return None
    return int(number) if number.denominator == 1 else float(number)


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

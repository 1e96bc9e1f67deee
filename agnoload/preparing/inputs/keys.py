"""The keys of a record, a turn or a part that bear on training: weights, flags and the unread."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

WEIGHTS = ("weight", "loss_weight", "sample_weight", "train", "training", "trainable")
# A key with such a name may change what is trained on, so it is never passed over in silence.
BEARS_ON_TRAINING = re.compile(
    r"(^|[\W_]|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(weight|train|mask|masked|loss|learn|label|tool|function|reasoning|think|thinking|thought"
    r"|history|system|refusal|kto)s?)($|[\W_]|(?<=[a-z])(?=[A-Z]))"
)
# These only steered the request that the answer came from, or tie a result to its call.
HARMLESS = ("parallel_tool_calls", "tool_choice", "tool_call_id", "system_fingerprint")


@lru_cache(maxsize=1024)
def bears_on_training(key: str) -> bool:
    """Whether a word of the key is one of `BEARS_ON_TRAINING`.

    >>> [bears_on_training(key) for key in ("lossMask", "train_detail", "constraint")]
    [True, True, False]
    """
    return BEARS_ON_TRAINING.search(key) is not None


def is_given(value: object) -> bool:
    """Whether a key says anything. Tables and Arrow fill the gaps with nulls and empty values."""
    return value is not None and not (isinstance(value, str | list | dict) and not value)


def number_of(key: str, value: Any) -> float:
    """A number or a flag, which a table's cell holds as text.

    >>> number_of("train", "False"), number_of("weight", 0.5)
    (False, 0.5)
    """
    with suppress(ValueError, TypeError, OverflowError):
        number: float = json.loads(value.lower()) if isinstance(value, str) else value
        if abs(number) < 2**63:
            return number
    raise ValueError(
        f"{key!r} is {repr(value)[:60]}, and should be a number, true or false. Fix it, or pass "
        f"--ignore {key}."
    )


def weight_of(keys: Mapping[str, Any]) -> float:
    """The product of the weights and flags among these keys."""
    weight = 1.0
    for key in WEIGHTS:
        if key in keys and is_given(keys[key]):
            weight *= number_of(key, keys[key])
            if weight < 0:
                raise ValueError(
                    f"{key!r} is {keys[key]!r}, and a loss mask cannot be negative. Fix it, or "
                    f"pass --ignore {key}."
                )
    return weight


def refuse_unread(keys: Mapping[str, Any], is_used: Callable[[str], bool], owner: str) -> None:
    """Refuse a key that could bear on training, unless it is a weight or `is_used`."""
    for key, value in keys.items():
        is_known = key in WEIGHTS or key in HARMLESS
        if not is_known and bears_on_training(key) and is_given(value) and not is_used(key):
            raise ValueError(
                f"{owner} has the key {key!r}, which may bear on training and would not be used. "
                f"To train without it, pass --ignore {key}."
            )

"""The values of the flags of `agnoload plan`, from text."""

import argparse
from collections.abc import Callable
from typing import Any

from agnoload.core.checks import PerFeature
from agnoload.memory.sizes import limit_in_bytes


class Joined(argparse.Action):
    """For a flag with values by name. It may be repeated, as long as no name is."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        before = getattr(namespace, self.dest, value)
        if isinstance(before, dict) and isinstance(value, dict) and not before.keys() & value:
            value = {**before, **value}
        elif before != value:
            # The values are not shown, since those of --storage-option may be credentials.
            parser.error(f"{flag} is given twice, with values that cannot be joined. Pass one.")
        setattr(namespace, self.dest, value)


def _listed(text: str, kind: Callable[[str], Any]) -> Any:
    """From "1,2" a list, and from "a=1,b=2" a dict."""
    parts = [part.strip().rpartition("=") for part in text.split(",")]
    names = [name for name, _, _ in parts]
    try:
        values = [kind(value) for _, _, value in parts]
    except ValueError:
        values = []
    if not values or (any(names) and len(set(names) - {""}) < len(names)):
        what = {int: "whole numbers", float: "numbers", str: "words"}[kind]  # type: ignore[index]
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}, each with its own NAME= or none")
    return dict(zip(names, values, strict=True)) if any(names) else values


def one_or_named(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    """Reads one value, or a dict of them.

    >>> one_or_named(int)("8"), one_or_named(str)("web=uint16,code=uint32")
    (8, {'web': 'uint16', 'code': 'uint32'})
    """

    def read(text: str) -> Any:
        values = _listed(text, kind)
        if isinstance(values, list) and len(values) > 1:
            what = "word" if kind is str else "number"
            raise argparse.ArgumentTypeError(f"{text!r} is not one {what}, nor like a=8,b=4")
        return values[0] if isinstance(values, list) else values

    return read


def budget(text: str) -> PerFeature | str:
    """A schedule stays text, since its unit is another flag."""
    value: PerFeature | str = text if ":" in text and "=" not in text else one_or_named(int)(text)
    return value


def weights(text: str) -> Any:
    return _listed(text, float)


def names(text: str) -> dict[str, str]:
    """New names, and the names in the data that they stand for.

    >>> names("tokens,audio=wav")
    {'tokens': 'tokens', 'audio': 'wav'}
    """
    pairs = dict.fromkeys(part.strip().rpartition("=") for part in text.split(","))
    found = {new or old: old for new, _, old in pairs}
    if len(found) < len(pairs) or not all(found.values()):
        raise argparse.ArgumentTypeError(f"{text!r} has a name twice, or an empty one")
    return found


def count_or_none(text: str) -> int | None:
    if text.lower() != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor 'none'")
    return int(text) if text.isdecimal() else None


def size(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else limit_in_bytes(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0 or 50GiB") from None


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def setting(text: str) -> dict[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    return {key: value}

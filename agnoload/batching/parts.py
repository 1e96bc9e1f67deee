"""The sources behind a plan: one, or the several *parts* of a mixture."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from agnoload.planning.outline import Outline
from agnoload.planning.state import digest

_IDENTITY_DIGITS = 8


def checked_parts(source: Any, outline: Outline) -> list[Any]:
    """The sources in the order of the plan, if they have the sizes that it was made for."""
    names, parts = outline.source_names, _as_list(source, outline.source_names)
    sizes = outline.source_sizes if len(parts) > 1 else [sum(outline.source_sizes)]
    for number, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        if isinstance(part, str) or not (hasattr(part, "__len__") and hasattr(part, "__getitem__")):
            raise ValueError(
                f"A {type(part).__name__} is no source: batches need len() and random access. "
                "Pass open_source(path) or a list, or save a stream with write_store."
            )
        if len(part) != size:
            name = f" {names[number]!r}" if len(parts) > 1 else ""
            raise ValueError(
                f"The source{name} has {len(part):,} examples, but the plan was made for "
                f"{size:,}: example {min(len(part), size)} is in only one of them. "
                "Plan from the lengths of this very source."
            )
    return parts


def _as_list(source: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(source, Mapping):
        by_name = _flattened(source)
        if set(by_name) != set(names):
            wanted = f"mixes {list(names)}" if names else "is no mixture"
            raise ValueError(
                f"Got a dict of {list(by_name)} as the source, but the plan {wanted}. Pass a "
                "sequence of examples, or for a mixture {name: source} with the same names."
            )
        return [by_name[name] for name in names]
    is_as_long = isinstance(source, list | tuple) and 0 < len(source) == len(names)
    return list(source) if is_as_long and not isinstance(source[0], Mapping) else [source]


def _flattened(sources: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sources under the names that a nested mixture gives them.

    >>> _flattened({"web": {"en": [1], "de": [2]}, "code": [3]})
    {'web/en': [1], 'web/de': [2], 'code': [3]}
    """
    found: dict[str, Any] = {}
    for key, value in sources.items():
        name = f"{prefix}{key}"
        more = _flattened(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
        if twice := sorted(more.keys() & found.keys()):
            raise ValueError(f"Two sources are both called {twice[0]!r}. Pass each once.")
        found |= more
    return found


def feature_names(part: Any) -> set[str]:
    """The features of a source's first example. For a remote source, only its sequences."""
    if getattr(part, "is_remote", False):
        return {*part.lengths, *part.aligned}
    first = (part.sample() if hasattr(part, "loss_masks") else part[0]) if len(part) else {}
    return set(first) if isinstance(first, Mapping) else set()


def identities(parts: Sequence[Any]) -> list[str]:
    """A short hash of each source's content, or "" for a source that cannot give one cheaply."""
    found = (getattr(part, "identity", None) for part in parts)
    return [digest(each)[:_IDENTITY_DIGITS] if isinstance(each, str) else "" for each in found]


def warn_of_other_data(saved: Any, own: Sequence[str], names: Sequence[str]) -> None:
    """Compare the identities in a state with those of the sources. Added sources have none."""
    if not isinstance(saved, list) or len(saved) > len(own) or (len(own) == 1 < len(names)):
        return
    if changed := [k for k, old in enumerate(saved) if old and own[k] and old != own[k]]:
        which = f"The sources {[names[k] for k in changed[:8]]} have" if names else "The source has"
        warnings.warn(
            f"{which} the lengths that the saved run had, but other content. The run goes on at "
            "the same places in the new data. If that is not meant, open the earlier files.",
            stacklevel=3,
        )

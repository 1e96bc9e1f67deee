"""The sources behind a plan: one, or the several *parts* of a mixture."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from agnoload.batching.examples import Example, require_dict
from agnoload.planning.outline import Outline
from agnoload.planning.state import digest

_IDENTITY_DIGITS = 8
_NAMES_SHOWN = 8


def checked_parts(source: Any, outline: Outline) -> list[Any]:
    """The sources in the order of the plan, if they have the sizes that it was made for."""
    names, parts = outline.source_names, _as_list(source, outline)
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


def _as_list(source: Any, outline: Outline) -> list[Any]:
    names = outline.source_names
    if isinstance(source, Mapping):
        by_name = _flattened(source)
        if set(by_name) != set(names):
            raise ValueError(_other_names(list(by_name), names))
        return [by_name[name] for name in names]
    is_list = isinstance(source, list | tuple) and len(source) > 0 and len(names) > 0
    if not is_list or isinstance(source[0], Mapping):
        return [source]
    if len(source) == len(names):
        return list(source)
    if len(source) == sum(outline.source_sizes):
        return [source]  # These are examples, and reading them will say that they are no dicts.
    raise ValueError(
        f"Got a list of {len(source):,} sources, but the plan mixes {_some(names)}. Pass one "
        "for each, added ones too, or {name: source}."
    )


def _other_names(given: Sequence[str], names: Sequence[str]) -> str:
    """What is wrong with a dict of sources whose names are not those of the plan."""
    if not names:
        return (
            f"Got a dict of {_some(given)} as the source, but the plan is no mixture. Pass a "
            "sequence of examples, or plan with mix({name: lengths})."
        )
    problems = []
    if missing := sorted(set(names) - set(given)):
        problems.append(
            f"The plan mixes {_some(missing)}, which the dict of sources lacks. Pass every source, "
            "also one with weight 0 or one that remix adds: Batches({name: source}, plan)."
        )
    if unknown := sorted(set(given) - set(names)):
        problems.append(
            f"The dict of sources has {_some(unknown)}, which the plan does not mix. Leave them "
            "out, or add them to the plan first, by remix(add=) or resume(state, add=)."
        )
    return " ".join(problems)


def _some(names: Sequence[str]) -> str:
    """The first few of what may be thousands of names."""
    rest = len(names) - _NAMES_SHOWN
    return f"{list(names[:_NAMES_SHOWN])}" + (f" and {rest:,} more" if rest > 0 else "")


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


def parts_by_name(source: Any) -> dict[str, Any]:
    """The sources of a dict or a list of them, where no plan names them. Anything else is one."""
    if isinstance(source, Mapping):
        return _flattened(source)
    is_list = isinstance(source, list | tuple) and len(source) > 0
    if is_list and not isinstance(source[0], Mapping):
        return {str(number): part for number, part in enumerate(source)}
    return {"": source}


def first_example(part: Any) -> Example:
    """An example that shows the features of a source. Its sequences may be cut short."""
    first: Example = part.sample() if hasattr(part, "loss_masks") else part[0]
    require_dict(first, 0, "is")
    return first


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
        which = "The source has"
        if names:
            which = f"The sources {_some([names[k] for k in changed])} have"
        warnings.warn(
            f"{which} the lengths that the saved run had, but other content. The run goes on at "
            "the same places in the new data. If that is not meant, open the earlier files.",
            stacklevel=3,
        )

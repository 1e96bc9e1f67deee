"""A fitted budget: a plain value, and the planners' options that follow from it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypedDict

from agnoload.core.checks import PerFeature, per_feature, whole_number

VERSION = 1


class FittedShape(TypedDict):
    """A global shape that fits, and its peak bytes on one device."""

    rows: int
    lengths: dict[str, int]
    bytes: int


class Fit(TypedDict):
    """What `fit_budget` returns. It is the same after a trip through JSON.

    Attributes:
        version: of this layout.
        limit: the bytes that it was fitted to, before headroom.
        max_tokens: by feature, the slots of the largest step that fits.
        max_length: by feature, the longest example that fits.
        shapes: global shapes that were measured and fit, shortest first. Each has `rows`, `lengths`
            by feature, and its peak `bytes` on one device.
        probes: how many shapes were measured.
    """

    version: int
    limit: int
    max_tokens: dict[str, int]
    max_length: dict[str, int]
    shapes: list[FittedShape]
    probes: int


def bucket_options(fit: Fit) -> dict[str, Any]:
    """`max_tokens`, `max_length` and `max_rows`, for `bucket`.

    Args:
        fit: from any `fit_budget`.
    """
    shapes = _shapes(fit)
    return {
        "max_tokens": dict(fit["max_tokens"]),
        "max_length": dict(fit["max_length"]),
        "max_rows": partial(_most_rows, shapes),
    }


def pack_options(fit: Fit, *, row_length: PerFeature | None = None) -> dict[str, Any]:
    """`max_tokens`, `row_length` and `max_rows`, for `pack` or `chunk`.

    Args:
        fit: from any `fit_budget`.
        row_length: by default, the longest that fits. For `chunk`, it includes the overlap.
    """
    shapes, lengths = _shapes(fit), dict(fit["max_length"])
    if row_length is not None:
        asked = per_feature("row_length", row_length, list(lengths))
        lengths = dict(zip(lengths, asked, strict=True))
    if not (rows := _most_rows(shapes, lengths)):
        raise ValueError(
            f"row_length={row_length} is longer than the fit's longest, {fit['max_length']}. "
            "Pass a shorter one, or fit again with a higher limit or max_length."
        )
    tokens = {name: rows * length for name, length in lengths.items()}
    return {"max_tokens": tokens, "row_length": lengths, "max_rows": rows}


def _most_rows(shapes: list[tuple[int, dict[str, int]]], lengths: Mapping[str, int]) -> int:
    """The rows of the shortest measured shape that holds these lengths, or 0 if none does.

    Nothing is interpolated, since memory moves in jumps with tiles and the choice of kernel.
    """
    if set(lengths) != set(shapes[0][1]):
        raise ValueError(
            f"The fit is for the features {sorted(shapes[0][1])}, but the plan has "
            f"{sorted(lengths)}. Fit again on these."
        )
    holding = (rows for rows, most in shapes if all(lengths[f] <= most[f] for f in most))
    return next(holding, 0)


def _shapes(fit: Any) -> list[tuple[int, dict[str, int]]]:
    """The rows and lengths of each shape of a fit, which is checked: it may come from a file."""
    try:
        shapes = [(whole_number("rows", s["rows"]), dict(s["lengths"])) for s in fit["shapes"]]
        complete = fit["max_tokens"].keys() == fit["max_length"].keys() == shapes[0][1].keys()
        if complete and fit["version"] == VERSION:
            return shapes
    except (AttributeError, LookupError, TypeError):
        pass
    raise ValueError(
        f"{fit!r:.80} is not a fit of version {VERSION}. Pass what fit_budget returned, as it is "
        "or read back with json.load."
    )

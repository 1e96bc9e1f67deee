"""What `agnoload plan` was asked for: the lengths, and the planner's options."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from agnoload.checks import whole_number
from agnoload.planning.bucket import bucket
from agnoload.planning.inputs.histogram import merge_counts
from agnoload.planning.inputs.lengths import Columns, check_lengths
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.pack import pack
from agnoload.planning.plan import Plan
from agnoload.ragged import Ints
from agnoload.sources.opening import open_source
from agnoload.sources.splits import refuse_split

_COLUMN_NAMES = {1: ["tokens"], 2: ["inputs", "targets"]}
_CHUNK = 2**22


@dataclass(frozen=True, eq=False)
class Request:
    sources: dict[str, Columns]
    lengths: Columns | Mixture
    options: dict[str, Any]

    def plan(self) -> Plan:
        return (pack if "row_length" in self.options else bucket)(self.lengths, **self.options)

    @property
    def features(self) -> list[str]:
        return list(next(iter(self.sources.values())))

    @property
    def row_multiple(self) -> int:
        return whole_number("row_multiple", self.options.get("row_multiple", 1))

    @property
    def limit(self) -> Any:
        """The limit on length that was given, if any."""
        return self.options.get("row_length", self.options.get("max_length"))

    @cached_property
    def histograms(self) -> dict[str, tuple[Ints, Ints]]:
        """By feature, the distinct lengths of all sources, and the examples of each length."""
        return {
            feature: histogram([source[feature] for source in self.sources.values()])
            for feature in self.features
        }


def histogram(columns: Sequence[Any]) -> tuple[Ints, Ints]:
    # In chunks, since a column may be a memory map that is larger than memory.
    parts = [
        np.unique(column[start : start + _CHUNK].astype(np.int64), return_counts=True)
        for column in columns
        for start in range(0, len(column), _CHUNK)
    ]
    return merge_counts(parts)


def load_lengths(
    paths: Sequence[str], features: list[str] | None, split: str | None
) -> dict[str, Columns]:
    """The lengths behind each `[NAME=]PATH`, by name."""
    named = [_named(text) for text in paths]
    stems = [name or Path(path).stem for name, path in named]
    names = [
        name or (stem if stem and stems.count(stem) == 1 else path)
        for (name, path), stem in zip(named, stems, strict=True)
    ]
    if len(set(names)) < len(names):
        raise ValueError(f"The sources {names} do not differ in name. Write each as NAME=PATH.")
    return {
        name: _lengths(path, features, split) for name, (_, path) in zip(names, named, strict=True)
    }


def _named(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    # Partitioned data sets have folders such as lang=en.
    if not path or os.sep in name or os.path.exists(text.split(os.sep)[0]):
        return "", text
    return name, os.path.expanduser(path)


def _lengths(path: str, features: list[str] | None, split: str | None) -> Columns:
    if path.endswith(".npy"):
        refuse_split(split, path)
        lengths = _columns(path, features)
    else:
        source = open_source(path, features=features, split=split)
        lengths = dict(source.lengths)
        if not lengths:
            raise ValueError(
                f"{path} has no sequences of numbers to plan. Tokenise text with `agnoload "
                "prepare`, or choose other --features."
            )
    try:
        return check_lengths(lengths)
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None


def _columns(path: str, features: list[str] | None) -> dict[str, Any]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({error}). Write it with numpy.save."
        ) from None
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{path} has shape {array.shape}, but lengths are [examples] or [examples, features]."
        )
    columns = [array] if array.ndim == 1 else list(array.T)
    names = features or _COLUMN_NAMES.get(len(columns), [])
    if not len(names) == len(set(names)) == len(columns):
        raise ValueError(
            f"{path} has shape {array.shape}, so it holds the lengths of {len(columns)} "
            f"feature{'s' * (len(columns) != 1)}. Give each a name of its own with --features."
        )
    return dict(zip(names, columns, strict=True))

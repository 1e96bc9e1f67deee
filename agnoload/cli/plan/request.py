"""What `agnoload plan` was asked for: the lengths, the planner and its options."""

import argparse
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from agnoload.cli.plan.flags import MIXTURE, PLANNING, chosen, flag
from agnoload.core.ragged import Ints
from agnoload.planning.bucket import bucket
from agnoload.planning.chunk import chunk
from agnoload.planning.inputs.histogram import merge_counts
from agnoload.planning.inputs.lengths import Columns
from agnoload.planning.inputs.mixture import Mixture, mix
from agnoload.planning.inputs.schedule import Schedule
from agnoload.planning.pack import pack
from agnoload.planning.plan import Plan

logger = logging.getLogger("agnoload")

Planner = Callable[..., Plan]
_PART = 2**22


@dataclass(frozen=True, eq=False)
class Request:
    """A call of a planner.

    Attributes:
        sources: the lengths of each source that the run starts with.
        lengths: the planner's first argument, which is a mixture if there are several sources.
        options: its other arguments.
    """

    sources: dict[str, Columns]
    lengths: Columns | Mixture
    options: dict[str, Any]
    planner: Planner = bucket

    def plan(self) -> Plan:
        return self.planner(self.lengths, **self.options)

    @property
    def features(self) -> list[str]:
        return list(next(iter(self.sources.values())))

    @property
    def limit(self) -> Any:
        """The limit on length that was given, if any."""
        return self.options.get("row_length", self.options.get("max_length"))

    @property
    def cuts_anywhere(self) -> bool:
        """Whether documents are cut wherever a row ends, so that none is too long."""
        return self.planner is chunk

    @cached_property
    def histograms(self) -> dict[str, tuple[Ints, Ints]]:
        """By feature, the distinct lengths of all sources, and the examples of each length."""
        return {
            feature: histogram([source[feature] for source in self.sources.values()])
            for feature in self.features
        }


def histogram(columns: Sequence[Any]) -> tuple[Ints, Ints]:
    """It counts in parts, since a column may be a memory map that is larger than memory."""
    parts = [
        np.unique(column[start : start + _PART].astype(np.int64), return_counts=True)
        for column in columns
        for start in range(0, len(column), _PART)
    ]
    return merge_counts(parts)


def taken_by(planner: Planner, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that the planner has."""
    known = inspect.signature(planner).parameters
    return {name: value for name, value in options.items() if name in known}


def planner_and_options(arguments: argparse.Namespace) -> tuple[Planner, dict[str, Any]]:
    """The planner that the flags select, and its options. It refuses those of other planners."""
    options = chosen(arguments, PLANNING)
    if "chunk" in arguments and "row_length" not in options:
        raise ValueError("--chunk cuts documents into rows of one length. Pass --row-length.")
    planner: Planner = (
        chunk if "chunk" in arguments else pack if "row_length" in options else bucket
    )
    for name in sorted(options.keys() - taken_by(planner, options)):
        cause = (
            "--row-length packs into one shape" if planner is pack else "only --row-length packs"
        )
        if planner is chunk or name == "overlap":
            cause = "--chunk fills every row" if planner is chunk else "only --chunk overlaps rows"
        raise ValueError(f"{flag(name)} does not apply: {cause}. Leave it out.")
    if isinstance(options["max_tokens"], str):
        unit: Any = getattr(arguments, "schedule_unit", "steps")
        options["max_tokens"] = Schedule(options["max_tokens"], unit=unit)
    elif "schedule_unit" in arguments:
        logger.warning("--schedule-unit has no effect, since --max-tokens is not a schedule.")
    if "seed" in options and not options.get("shuffle", True):
        logger.warning("--seed has no effect with --no-shuffle.")
    return planner, options


def mixed(
    sources: dict[str, Columns], arguments: argparse.Namespace, *, named: bool
) -> Columns | Mixture:
    """What the planner is given. With `named`, even one source makes a mixture."""
    shares = chosen(arguments, MIXTURE)
    if len(sources) > 1 or named:
        return mix(sources, **shares)
    if shares:
        raise ValueError(
            f"{flag(next(iter(shares)))} is for a mixture, but there is one source. Pass several."
        )
    return next(iter(sources.values()))

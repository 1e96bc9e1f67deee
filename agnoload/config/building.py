"""The calls that a config stands for. The flags of the commands are made into the same calls."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from agnoload.batching.batches import Batches
from agnoload.config.reading import (
    Arguments,
    Parameters,
    Place,
    arguments,
    choose,
    converted,
    is_list,
    parameters_of,
    read_file,
    section,
)
from agnoload.core.source import Source
from agnoload.files.access import Access
from agnoload.files.locations import PathLike, locate
from agnoload.formats.opening import open_source
from agnoload.planning.balance import balance
from agnoload.planning.boundaries import bucket_by_sequence_length
from agnoload.planning.bucket import bucket
from agnoload.planning.chunk import chunk
from agnoload.planning.fixed import fixed
from agnoload.planning.inputs.lengths import LengthsLike
from agnoload.planning.inputs.mixture import Mixture, mix
from agnoload.planning.pack import pack
from agnoload.planning.plan import Plan, with_max_passes
from agnoload.planning.progress import PLAIN
from agnoload.planning.report import memory_advice
from agnoload.ports.t2t import tensor2tensor
from agnoload.sources.workers import map_files

logger = logging.getLogger("agnoload")

ConfigLike = PathLike | Mapping[str, Any]
Lengths = Mapping[str, LengthsLike | int]
"""What is planned of each source, by its full name."""

_ALL: Sequence[Callable[..., Plan]] = (
    *(bucket, pack, chunk, fixed, balance),
    *(bucket_by_sequence_length, tensor2tensor),
)
PLANNERS = {planner.__name__: planner for planner in _ALL}
_CHANGES = ("remix", "rebudget", "skip")
_SECTIONS = ("source", "sources", "mix", "plan", "changes", "batches")
_RUN_LENGTHS = ("num_epochs", "num_steps")
_RUN_OPTIONS = ("remainder", "shuffle", "seed", "ordering", *_RUN_LENGTHS)


class Opening(NamedTuple):
    """A call of `open_source`."""

    data: Any
    options: Arguments
    place: Place

    @property
    def is_remote(self) -> bool:
        return any("://" in path for path in self.paths)

    @property
    def paths(self) -> list[str]:
        def within(data: object) -> Iterator[str]:
            if isinstance(data, str | os.PathLike):
                yield os.fspath(data)
            elif isinstance(data, dict) or _is_list_of_paths(data):
                for each in data.values() if isinstance(data, dict) else list(data):  # type: ignore[call-overload]
                    yield from within(each)

        return list(within(self.data))


class Mixing(NamedTuple):
    """A call of `mix`."""

    members: dict[str, "Opening | Mixing"]
    options: Arguments
    place: Place

    def openings(self, prefix: str = "") -> Iterator[tuple[str, Opening]]:
        for name, member in self.members.items():
            if isinstance(member, Mixing):
                yield from member.openings(f"{prefix}{name}/")
            else:
                yield prefix + name, member

    def sources(self, lengths: Lengths, outer: Arguments, prefix: str = "") -> dict[str, Any]:
        """The first argument of `mix`. Groups share out what the mixture around them does."""
        shared = {key: value for key, value in (outer | self.options).items() if key == "by"}
        return {
            name: member.mixture(lengths, shared, f"{prefix}{name}/")
            if isinstance(member, Mixing)
            else lengths[prefix + name]
            for name, member in self.members.items()
        }

    def mixture(self, lengths: Lengths, outer: Arguments, prefix: str = "") -> Mixture:
        sources = self.sources(lengths, outer, prefix)
        with self.place.named_in_errors():
            return mix(sources, **outer | self.options)


class Changing(NamedTuple):
    """A call of the method `name` of a plan. `add` is the `add=` of `remix`."""

    name: str
    options: Arguments
    add: Mixing | None
    place: Place


@dataclass(frozen=True)
class Config:
    """A config whose keys have been checked. Nothing is opened until it is asked for.

    Attributes:
        source_options: those of every source that does not have its own.
    """

    data: Opening | Mixing
    planner: partial[Plan]
    changes: Sequence[Changing]
    batch_options: Arguments
    source_options: Arguments
    place: Place

    @classmethod
    def read(
        cls,
        config: ConfigLike,
        options: Mapping[str, Any],
        storage_options: Mapping[str, Any] | None = None,
        name: str = "the config",
    ) -> Self:
        """`options` replace those of the planner and of `Batches`. Errors call a mapping `name`."""
        content: object = config
        if not isinstance(config, Mapping):
            if not isinstance(config, str | os.PathLike):
                raise ValueError(
                    f"A {type(config).__name__} is no config. Pass the path or URL of a YAML or "
                    "JSON file, or a mapping."
                )
            path = locate(config, Access(storage_options=storage_options))
            content, name = read_file(path), str(path)
        place = Place(name)
        given = section(content, place, _SECTIONS)
        plan, batches = (section(given.get(key), place / key) for key in ("plan", "batches"))
        planner = planner_in(given, place)
        of_plan, of_batches = planner_parameters(planner), parameters_of(Batches, "source", "plan")
        section(options, Place("the options beside " + name), [*of_plan, *of_batches])
        if any(options.get(key) is not None for key in _RUN_LENGTHS):
            plan = {key: value for key, value in plan.items() if key not in _RUN_LENGTHS}
        for key, value in options.items():
            (plan if key in of_plan else batches)[key] = value
        read = cls(
            data=_data(given, place),
            planner=partial(planner, **arguments(plan, place / "plan", of_plan, "planner")),
            changes=_changes(given.get("changes"), place / "changes"),
            batch_options=arguments(batches, place / "batches", of_batches),
            source_options={"storage_options": storage_options} if storage_options else {},
            place=place,
        )
        read.openings()
        return read

    def openings(self) -> dict[str, Opening]:
        """Every source by its full name, added ones too. A plain data set is called "data"."""
        found = {PLAIN: self.data} if isinstance(self.data, Opening) else {}
        for mixing in (self.data, *(change.add for change in self.changes)):
            for name, opening in mixing.openings() if isinstance(mixing, Mixing) else ():
                if name in found:
                    opening.place.refuse(f"a source is named {name!r} already. Rename this one.")
                found[name] = opening
        return found

    def open(self) -> dict[str, Source]:
        """The sources, by their full names. Those at URLs are opened side by side."""
        openings = self.openings()
        # Local ones come first and in turn, since they may compute lengths on all cores.
        found = {name: self._open(o) for name, o in openings.items() if not o.is_remote}
        remote = {name: o for name, o in openings.items() if o.is_remote}
        found |= zip(remote, map_files(self._open, [*remote.values()], remote=True), strict=True)
        return {name: found[name] for name in openings}

    def options_of(self, opening: Opening) -> Arguments:
        shared = self.source_options.copy()
        if not opening.is_remote:
            shared.pop("storage_options", None)
        return shared | opening.options

    def _open(self, opening: Opening) -> Source:
        with opening.place.named_in_errors():
            source = open_source(opening.data, **self.options_of(opening))
            planner = self.planner.func.__name__
            if source.is_concatenated and planner != "chunk":
                raise ValueError(
                    f"A concatenated source has no documents for {planner}. Plan it with chunk, or "
                    "leave concatenate out."
                )
            warn_of_size(planner, source, opening.place)
            self.lengths_of(source)
        return source

    def lengths_of(self, source: Source) -> LengthsLike | int:
        """What is planned of a source. `fixed` needs lengths only to share out tokens."""
        shares = self.data.options if isinstance(self.data, Mixing) else {}
        by_tokens = shares.get("by") == "tokens" or shares.get("feature")
        return len(source) if self.planner.func is fixed and not by_tokens else source.lengths

    def mixed(self, lengths: Lengths) -> tuple[LengthsLike | Mixture | int, Mapping[str, float]]:
        """The planner's first argument without any cap on passes, and those caps."""
        if isinstance(self.data, Opening):
            return next(iter(lengths.values())), {}
        mixture = self.data.mixture(lengths, {})
        return replace(mixture, max_passes={}), mixture.max_passes

    def plan(self, lengths: Lengths) -> Plan:
        """The plan with its changes. Only then are passes capped, since changes may lower them."""
        mixed, max_passes = self.mixed(lengths)
        with (self.place / "plan").named_in_errors():
            plan = self.planner(mixed)
        for name, options, add, place in self.changes:
            shared = {"by": mixed.by} if isinstance(mixed, Mixture) else {}
            added = {"add": add.sources(lengths, shared)} if add else {}
            with place.named_in_errors():
                plan = getattr(plan, name)(**options, **added)
        with self.place.named_in_errors():
            return with_max_passes(plan, max_passes)


def warn_of_size(planner: str, source: Source, where: object) -> None:
    """The report says this too, but the memory may run out before there is one."""
    if advice := memory_advice(planner, len(source)):
        logger.warning("%s: with %s documents, %s.", where, f"{len(source):,}", advice)


def planner_in(config: object, place: Place) -> Callable[..., Plan]:
    plan = section(section(config, place, _SECTIONS).get("plan"), place / "plan")
    if "planner" not in plan:
        (place / "plan").refuse(f"planner is missing. Add one of {', '.join(PLANNERS)}.")
    return PLANNERS[choose(plan["planner"], PLANNERS, place / "plan", "planner")]


def planner_parameters(planner: Callable[..., Plan]) -> Parameters:
    own = parameters_of(planner, "lengths", "num_examples", "hparams")
    if planner is tensor2tensor:  # It passes these on.
        own |= {n: p for n, p in parameters_of(bucket).items() if n in _RUN_OPTIONS}
    return own


def _data(given: Arguments, place: Place) -> Opening | Mixing:
    if ("source" in given) == ("sources" in given):
        place.refuse("name the data under `sources`, or one data set under `source`, but not both.")
    if "sources" in given:
        options = arguments(given.get("mix"), place / "mix", parameters_of(mix, "sources"))
        return _mixing(given["sources"], place / "sources", options)
    if given.get("mix"):
        place.refuse("`mix` is for a mixture. Name the data under `sources`, as {name: path}.")
    return _opening(given["source"], place / "source")


def _mixing(value: object, place: Place, options: Arguments) -> Mixing:
    members: dict[str, Opening | Mixing] = {}
    weights = {}
    for name, entry in section(value, place).items():
        if isinstance(entry, Mapping) and "sources" in entry:
            own = arguments(entry, place / name, parameters_of(mix, "sources"), "sources", "weight")
            members[name] = _mixing(entry["sources"], place / name / "sources", own)
        else:
            members[name] = _opening(entry, place / name, "weight")
        if isinstance(entry, Mapping) and entry.get("weight") is not None:
            weights[name] = converted(entry["weight"], {float}, place / name / "weight")
    if not members:
        place.refuse("no source is named. Write {name: path}, or {name: {path: ..., weight: ...}}.")
    if weights and options.get("weights") is not None:
        place.refuse("both `weights` and each source's `weight` set the shares. Keep one.")
    if weights and (lacking := [name for name in members if name not in weights]):
        (place / lacking[0]).refuse("weight is missing. Give every source one, or none of them.")
    return Mixing(members, options | ({"weights": weights} if weights else {}), place)


def _opening(value: object, place: Place, *others: str) -> Opening:
    entry = value if isinstance(value, Mapping) else {"path": value}
    options = arguments(entry, place, parameters_of(open_source, "data"), "path", "data", *others)
    data = [entry[key] for key in ("path", "data") if entry.get(key) is not None]
    if len(data) != 1:
        place.refuse("give one `path`: that of a file or a folder, a glob, a URL, or a list.")
    return Opening(_plain(data[0]), options, place)


def _plain(data: Any) -> Any:
    """Paths in Python's own lists and dicts. Data that are open already stay as they are."""
    if type(data).__name__ in ("dict", "DictConfig"):
        return {str(key): _plain(data[key]) for key in data}
    if _is_list_of_paths(data):
        return [_plain(each) for each in data]
    return str(data) if type(data) is int else data


def _is_list_of_paths(data: Any) -> bool:
    return is_list(data) and len(data) > 0 and isinstance(data[0], str | int | os.PathLike)


def _changes(value: Any, place: Place) -> list[Changing]:
    if value is not None and not is_list(value):
        place.refuse("write a list, with a dash before each change: `- skip: {at_step: 9, ...}`.")
    found = []
    for number, entry in enumerate(value or ()):
        if isinstance(entry, Mapping) and "at_step" in entry:
            (place / number).refuse(
                "at_step stands beside the name of a change, or without one. Indent the options "
                "under the name, or write them in braces: `- skip: {at_step: 9, ...}`."
            )
        calls = section(entry, place / number, _CHANGES)
        if len(calls) != 1:
            (place / number).refuse(f"write one of {', '.join(_CHANGES)} after each dash.")
        ((name, given),) = calls.items()
        at, known = place / number / name, parameters_of(getattr(Plan, name), "self", "add")
        options = arguments(given, at, known, *["add"] * (name == "remix"))
        add = None if given.get("add") is None else _mixing(given["add"], at / "add", {})
        if add and add.options:
            add.place.refuse("the `weights` of the remix set the shares. Leave out `weight`.")
        if not isinstance(options["at_step"], int):
            at.refuse(f"at_step={options['at_step']!r} is no step. Write a whole number.")
        found.append(Changing(name, options, add, at))
    return sorted(found, key=lambda change: change.options["at_step"])

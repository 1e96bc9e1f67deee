"""The changes that can be made to a running plan, and how a state records them."""

import base64
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np

from agnoload.core.checks import whole_number
from agnoload.planning.inputs.mixture import (
    Mixture,
    Sources,
    Weights,
    check_weights,
    mix,
    weights_by_name,
)
from agnoload.planning.tables import Corpus, Tables, check_new_names


@dataclass(frozen=True)
class Rebudget:
    """A new budget from `at_step` on. None leaves a value as it was.

    With `restart`, the rows of the new `row_length` begin a new pass.
    """

    at_step: int
    tokens: tuple[int, ...] | None = None
    row_multiple: int | None = None
    row_length: tuple[int, ...] | None = None
    restart: bool = False

    def as_json(self) -> object:
        tokens = self.tokens and list(self.tokens)
        if self.row_length is None:  # This is the form of the first release.
            return [self.at_step, tokens, self.row_multiple]
        values = {"tokens": tokens, "row_multiple": self.row_multiple}
        restart = {"restart": True} if self.restart else {}
        return {"at_step": self.at_step, "row_length": list(self.row_length), **values, **restart}


@dataclass(frozen=True)
class AddedSources:
    """How a state knows sources again: by their names, their sizes and a hash of their lengths."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    digest: str


@dataclass(frozen=True)
class Remix:
    """New weights from `at_step` on.

    Attributes:
        weights: each source's share as a little-endian float32, in base64. That takes under 6
            bytes a source, so a state can hold a thousand changes of a hundred sources.
        added: the sources that join the run here, if any.
    """

    at_step: int
    weights: str
    added: AddedSources | None = None

    @classmethod
    def of(cls, at_step: int, weights: Sequence[float], added: AddedSources | None) -> Self:
        total, least = math.fsum(weights), float(np.finfo(np.float32).tiny)
        shares = [max(weight / total, least) if weight else 0 for weight in weights]
        return cls(at_step, base64.b64encode(np.array(shares, "<f4").tobytes()).decode(), added)

    @property
    def shares(self) -> tuple[Fraction, ...]:
        weights = np.frombuffer(base64.b64decode(self.weights), "<f4").astype(np.float64)
        # Every float32 is a whole multiple of 2**-149.
        whole = [int(weight) for weight in (weights * 2.0**149).tolist()]
        total = sum(whole)
        return tuple(Fraction(weight, total) for weight in whole)

    def as_json(self) -> object:
        described: dict[str, object] = {"at_step": self.at_step, "weights": self.weights}
        if added := self.added:
            sources = {"names": list(added.names), "examples": list(added.sizes)}
            described["add"] = {**sources, "lengths": added.digest}
        return described


@dataclass(frozen=True)
class Skip:
    """The data of `steps` steps are passed over before step `at_step`."""

    at_step: int
    steps: int

    def as_json(self) -> object:
        return {"at_step": self.at_step, "skip": self.steps}


Change = Rebudget | Remix | Skip


def from_json(entry: Any) -> Change:
    """The change that `as_json` wrote.

    >>> from_json([5, [64], None])
    Rebudget(at_step=5, tokens=(64,), row_multiple=None, row_length=None, restart=False)
    """
    if not isinstance(entry, Mapping):
        entry = dict(zip(["at_step", "tokens", "row_multiple"], entry, strict=True))
    at_step = whole_number("at_step", entry["at_step"], 0)
    if "skip" in entry:
        return Skip(at_step, whole_number("skip", entry["skip"]))
    if "weights" in entry:
        add = entry.get("add")
        added = add and AddedSources(tuple(add["names"]), tuple(add["examples"]), add["lengths"])
        return Remix(at_step, entry["weights"], added)

    def numbers(key: str) -> tuple[int, ...] | None:
        return None if entry.get(key) is None else tuple(whole_number(key, n) for n in entry[key])

    multiple = entry["row_multiple"] and whole_number("row_multiple", entry["row_multiple"])
    restart = bool(entry.get("restart"))
    return Rebudget(at_step, numbers("tokens"), multiple, numbers("row_length"), restart)


def added_by(change: Change) -> Sequence[str]:
    """The names of the sources that join the run with a change."""
    return change.added.names if isinstance(change, Remix) and change.added else ()


def only_budget(change: Change) -> bool:
    """Whether a change touches the budget and nothing else."""
    return isinstance(change, Rebudget) and change.row_length is None


def describe(change: Change) -> str:
    """What a change does, to finish the sentence "This plan ..."."""
    if isinstance(change, Rebudget):
        return "changes its budget" if only_budget(change) else "changes its row length"
    return "skips data" if isinstance(change, Skip) else "changes its weights"


def _made_by(changes: Sequence[Change], step: int) -> int:
    """How many of the changes, which are in order of steps, come at this step or before it."""
    return bisect_right(changes, step, key=lambda change: change.at_step)


def check_not_past(new: Change, changes: Sequence[Change], reached: int) -> None:
    """Refuse a change to steps that have been trained on.

    `reached` is the step at which the plan was resumed, or -1. A plan that was not resumed knows
    only that its run gets as far as its last change.
    """
    if new.at_step < reached:
        raise ValueError(
            f"at_step={new.at_step} is in the past: this plan was resumed at step {reached}, and "
            f"the steps before that have been trained on. Pass at_step={reached} or later, or "
            "resume from an earlier state."
        )
    later = [c for c in changes[_made_by(changes, new.at_step) :] if not only_budget(c)]
    if later and reached < 0:
        raise ValueError(
            f"at_step={new.at_step} is in the past: this plan already {describe(later[-1])} at "
            f"step {later[-1].at_step}. Make changes in the order of their steps. Or say where the "
            "run stands with plan.resume(state), after which later changes are kept."
        )


def with_change(changes: Sequence[Change], new: Change) -> tuple[Change, ...]:
    """The changes in order of steps, with one more.

    A new budget replaces those that were set for later steps. Any other later change stays.
    """
    earlier = list(changes[: _made_by(changes, new.at_step)])
    later = list(changes[len(earlier) :])
    if only_budget(new):
        later = [change for change in later if not only_budget(change)]
    # A second call for one step amends the first, unless it builds on what the first did.
    last = earlier[-1] if earlier and earlier[-1].at_step == new.at_step else None
    if isinstance(last, Rebudget) and isinstance(new, Rebudget):
        given = {name: value for name, value in vars(new).items() if value is not None}
        given["restart"] = (new if new.row_length else last).restart
        new = replace(last, **given)
        earlier.pop()
    elif isinstance(last, Remix) and isinstance(new, Remix) and not last.added:
        earlier.pop()
    return (*earlier, new, *later)


def after_resume(saved: Sequence[Change], own: Sequence[Change], step: int) -> tuple[Change, ...]:
    """The changes of a state that was saved at `step`, with those scripted in the resuming plan.

    The state decides the past. For the future, a script that has new weights, skips or row lengths
    replaces those of the same sort that the state had yet to reach.
    """
    unmatched = list(saved)
    known, new = set(saved), []
    for change in own:
        if change in known and change in unmatched:
            unmatched.remove(change)
        elif not (
            only_budget(change)
            and any(only_budget(c) and change.at_step >= c.at_step >= step for c in saved)
        ):
            new.append(change)
    if past := [change for change in new if change.at_step < step]:
        raise ValueError(
            f"This plan {describe(past[0])} at step {past[0].at_step}, which the run saved at step "
            f"{step} did not. Resume first, then make the change from step {step} on."
        )
    changes, sorts = list(saved), {describe(change) for change in new if not only_budget(change)}
    for change in unmatched:
        if change.at_step >= step and describe(change) in sorts:
            changes.remove(change)
    merged = tuple(changes)
    for change in new:
        merged = with_change(merged, change)
    return merged


def make_remix(
    tables: Tables,
    shares: Sequence[Fraction],
    changes: Sequence[Change],
    at_step: int,
    weights: Weights,
    add: Sources | None,
) -> tuple[Remix, dict[AddedSources, Corpus]]:
    """The change that `Plan.remix` was asked for, and the lengths of any sources that it adds.

    `tables` and `shares` are those in force at `at_step`, and `changes` those made so far.
    """
    if not tables.names:
        raise ValueError(
            "This plan is of one data set, so it has no weights to change. Plan a mixture from "
            "the start, as mix({name: lengths}), even if it has only one source at first."
        )
    corpora, added, new = list(tables.corpora), None, {}
    if add is not None:
        added, corpus = _measure_added(tables, _to_add(tables, add))
        remixes = (change for change in changes if isinstance(change, Remix))
        if not any((each.at_step, each.added) == (at_step, added) for each in remixes):
            check_new_names(corpus, tables)
            corpora.append(corpus)
        new[added] = corpus
    names = [name for corpus in corpora for name in corpus.names]
    current = [*map(float, shares), *[0.0] * (len(names) - len(shares))]
    original = [share for corpus in corpora for share in corpus.group_shares]
    return Remix.of(at_step, weights_by_source(weights, names, current, original), added), new


def _to_add(tables: Tables, add: Sources) -> Mixture:
    """The sources in an `add=`, checked."""
    if not isinstance(add, Mapping) or not add:
        raise ValueError(f"add={add!r:.60} names no source. Pass {{name: lengths}}.")
    added = mix(add, by=tables.by, feature=tables.planner.feature)
    if added.max_passes:
        raise ValueError(
            "A group in add= cannot have max_passes of its own. Pass one number as max_passes to "
            "the mixture that the run starts with, which then holds for added sources too."
        )
    return added


def _measure_added(tables: Tables, sources: Mixture) -> tuple[AddedSources, Corpus]:
    """Measure new sources. The limits on length are applied at the step where they join."""
    features = tables.planner.features
    if all(not isinstance(s, int) and set(s) < set(features) for s in sources.sources.values()):
        sources = sources.with_features(features)
    data, names = tables.planner.measure(sources), tuple(sources.sources)
    if data.features != features:
        raise ValueError(
            f"The source {names[0]!r} has the features {list(data.features)}, but the plan has "
            f"{list(features)}. Rename them to match, with "
            "open_source(..., features={new: old}), or pass {feature: lengths}."
        )
    corpus = Corpus(names, data.sizes, data.digest, data, tuple(sources.shares_within_groups()))
    return AddedSources(names, data.sizes, data.digest), corpus


def added_again(
    tables: Tables, changes: Sequence[Change], add: Sources
) -> dict[AddedSources, Corpus]:
    """Measure the sources in the `add=` of `resume`, grouped as the changes added them."""
    given, found = _to_add(tables, add), {}
    group_shares = dict(zip(given.sources, given.shares_within_groups(), strict=True))
    for change in changes:
        names = added_by(change)
        if names and all(name in given.sources for name in names):
            sources = mix({name: given.sources[name] for name in names}, by=given.by)
            sources = sources.sharing_out(given.feature)
            added, corpus = _measure_added(tables, sources)
            found[added] = replace(corpus, group_shares=tuple(group_shares[name] for name in names))
    return found


def weights_by_source(
    weights: Weights, names: Sequence[str], current: Sequence[float], original: Sequence[float]
) -> list[float]:
    """One weight for each source, from weights for sources or for whole groups.

    A group's weight is divided as its `current` shares are or, if it has none, as the `original`.

    >>> weights_by_source({"a": 2, "b": 1}, ["a/x", "a/y", "b"], [0, 0, 1], [0.25, 0.75, 1])
    [0.5, 1.5, 1.0]
    """
    if not isinstance(weights, Mapping):
        top = list(dict.fromkeys(name.split("/")[0] for name in names))
        by_group = hasattr(weights, "__len__") and len(weights) == len(top) != len(names)
        keys = top if by_group else list(names)
        weights = weights_by_name(weights, keys)
    members: dict[str, list[int]] = {key: [] for key in weights}
    for source, name in enumerate(names):
        groups = (name[:end] for end in reversed(range(len(name))) if name[end] == "/")
        keys = [name] if name in members else [g for g in groups if g in members and g not in names]
        if not keys:
            raise ValueError(
                f"weights has none for the source {name!r}. Give one for every source or group, "
                f"0 to stop drawing from it. The sources are {list(names)}."
            )
        members[keys[0]].append(source)
    if unknown := [key for key, sources in members.items() if not sources]:
        raise ValueError(
            f"weights names the unknown source {unknown[0]!r}. The sources are {list(names)}. Pass "
            "a new one in add={name: lengths} too, and give a group or its sources, not both."
        )
    result = [0.0] * len(names)
    for sources, weight in zip(
        members.values(), check_weights(weights, list(members)), strict=True
    ):
        choices = ([current[k] for k in sources], [original[k] for k in sources])
        within = next((each for each in choices if any(each)), [1.0] * len(sources))
        total = math.fsum(within)
        for source, share in zip(sources, within, strict=True):
            result[source] = float(weight) * (share / total)
    return result

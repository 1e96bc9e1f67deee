"""From the arguments of `Plan.remix` to a change: new sources, and weights by source or group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from agnoload.planning.changes import AddedSources, Change, Remix
from agnoload.planning.inputs.items import LengthLosses
from agnoload.planning.inputs.mixture import By, Mixture, check_weights, mix, weights_by_name
from agnoload.planning.refitting import check_new_names
from agnoload.planning.tables import Corpus, Tables
from agnoload.planning.timeline import Timeline


def make_remix(
    timeline: Timeline, at_step: int, weights: Any, add: Any
) -> tuple[Remix, dict[AddedSources, Corpus]]:
    """The change that `Plan.remix` was asked for, and the lengths of any sources that it adds."""
    course = timeline.era_at(timeline.position(at_step)).course
    if not course.tables.names:
        raise ValueError(
            "This plan is of one data set, so it has no weights to change. Plan a mixture from "
            "the start, as mix({name: lengths}), even if it has only one source at first."
        )
    corpora, added, new = list(course.tables.corpora), None, {}
    if add is not None:
        added, corpus = _measure_added(course.tables, _to_add(course.tables, add))
        remixes = (change for change in timeline.changes if isinstance(change, Remix))
        if not any((each.at_step, each.added) == (at_step, added) for each in remixes):
            check_new_names(corpus, course.tables)
            corpora.append(corpus)
        new[added] = corpus
    names = [name for corpus in corpora for name in corpus.names]
    current = [*map(float, course.shares), *[0.0] * (len(names) - len(course.shares))]
    original = [share for corpus in corpora for share in corpus.group_shares]
    return Remix.of(at_step, weights_by_source(weights, names, current, original), added), new


def _to_add(tables: Tables, add: Any) -> Mixture:
    """The sources in an `add=`, checked."""
    if not isinstance(add, Mapping) or not add:
        raise ValueError(f"add={add!r:.60} names no source. Pass {{name: lengths}}.")
    by: By = "tokens" if tables.by == "tokens" else "examples"
    return mix(add, by=by)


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
    corpus = Corpus(
        names=names,
        sizes=data.sizes,
        digest=data.digest,
        measured=data,
        items=(),
        amounts=(),
        group_shares=tuple(sources.shares_within_groups()),
        losses=LengthLosses(sum(data.sizes)),
    )
    return AddedSources(names, data.sizes, data.digest), corpus


def added_again(tables: Tables, changes: Sequence[Change], add: Any) -> dict[AddedSources, Corpus]:
    """Measure the sources in the `add=` of `resume`, grouped as the changes added them."""
    given, found = _to_add(tables, add), {}
    group_shares = dict(zip(given.sources, given.shares_within_groups(), strict=True))
    for change in changes:
        names = change.added.names if isinstance(change, Remix) and change.added else ()
        if names and all(name in given.sources for name in names):
            sources = mix({name: given.sources[name] for name in names}, by=given.by)
            added, corpus = _measure_added(tables, sources)
            found[added] = replace(corpus, group_shares=tuple(group_shares[name] for name in names))
    return found


def weights_by_source(
    weights: Any, names: Sequence[str], current: Sequence[float], original: Sequence[float]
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

"""What a checkpoint holds about a plan, and how it is matched against a new one.

`torch.distributed.checkpoint` flattens dicts and lists of dicts into keys. It loads only the keys
of a fresh loader's state, and fails if a checkpoint lacks one. So no key may ever be added: changes
are lists or text, and all else that a state has to say goes into its *notes*.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from agnoload.core.checks import whole_number
from agnoload.planning.changes import (
    Change,
    added_again,
    added_by,
    after_resume,
    describe,
    from_json,
    only_budget,
)
from agnoload.planning.inputs.mixture import Sources
from agnoload.planning.tables import NEWEST_ORDERING, Recipe
from agnoload.planning.timeline import Timeline

# Format 2 had changes as dicts. Format 3 has those as text, and notes. Without either, it is 1.
_FORMATS = (1, 2, 3)
_LONGEST_OPTION = 160
_DAMAGED = (
    "The state is damaged: its contents do not match its fingerprint. Store all of it unchanged, "
    "or go back to an earlier checkpoint. If torch.distributed.checkpoint loaded it, the run had "
    "an option that this plan lacks."
)

State = dict[str, Any]
"""A place in a run, as plain JSON."""


class Resumed(NamedTuple):
    """What a plan remembers of the state that it was resumed from.

    Attributes:
        step: where the run stood, or -1 if the plan was not resumed.
        data: the identities of the sources that the run had been given by then.
    """

    step: int = -1
    data: tuple[str, ...] = ()


def digest(value: object) -> str:
    """A short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def identity(recipe: Recipe, changes: Sequence[Change]) -> dict[str, Any]:
    """All that decides the steps. The length of the run is left out: it only says where to stop."""
    run, planner, corpus = recipe.run, recipe.tables.planner, recipe.tables.corpora[0]
    budgets = [list(tokens) if len(set(tokens)) > 1 else tokens[0] for tokens in run.budgets]
    schedule = {"unit": run.unit, "stages": list(zip(run.thresholds, budgets, strict=True))}
    options = {
        "planner": planner.name,
        "features": planner.features,
        planner.budget_name: schedule if len(budgets) > 1 else budgets[0],
        "row_multiple": run.row_multiple,
        "remainder": run.remainder,
        "shuffle": run.seed is not None,
        "seed": run.seed,
        **planner.options,
        "mixture": planner.mixture,
    }
    return {
        "ordering": recipe.ordering,
        "examples": sum(corpus.sizes),
        "lengths": corpus.digest,
        # An option at None is left out, so that a later release can add one.
        "options": {name: _brief(value) for name, value in options.items() if value is not None},
        "changes": [change.as_json() for change in changes],
    }


def _brief(value: object) -> object:
    """A long schedule or a mixture of many sources must not make the state large."""
    text = json.dumps(value)
    return json.loads(text) if len(text) <= _LONGEST_OPTION else f"hash {digest(value)}"


def _tables_digest(timeline: Timeline, step: int) -> str:
    """A hash of all tables that were fitted for the steps before `step`."""
    later = sorted(timeline.cache.tables.items())
    used = [tables for number, tables in later if timeline.changes[number].at_step < step]
    return digest([tables.digest for tables in [timeline.recipe.tables, *used]])


def make_state(timeline: Timeline, step: int) -> State:
    described = identity(timeline.recipe, timeline.changes)
    changes = [json.dumps(c) if isinstance(c, dict) else c for c in described["changes"]]
    return {
        "format": 1 if all(map(only_budget, timeline.changes)) else 3,
        "step": step,
        "fingerprint": digest(described),
        **described,
        "changes": changes,
        "tables": _tables_digest(timeline, step),
    }


def notes_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state says beyond the plan. It follows the hash under "tables", as JSON."""
    try:
        notes: dict[str, Any] = json.loads(state.get("tables", "").partition(" ")[2] or "{}")
        # The second release had keys for these.
        return {key: state[key] for key in ("data", "between_passes") if key in state} | notes
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise ValueError(_DAMAGED) from None


def with_notes(state: Mapping[str, Any], **notes: object) -> State:
    """The state with these notes. One that is empty or false is removed.

    >>> with_notes({"format": 1, "tables": "5e"}, data=["c0"])
    {'format': 3, 'tables': '5e {"data":["c0"]}'}
    """
    notes = {name: value for name, value in (notes_of(state) | notes).items() if value}
    tables = state.get("tables", "").partition(" ")[0]
    if not notes:
        return {**state, "tables": tables}
    return {**state, "format": 3, "tables": f"{tables} {json.dumps(notes, separators=(',', ':'))}"}


def change_entries(state: Mapping[str, Any]) -> list[Any]:
    """A state's changes, as `from_json` takes them."""
    return [
        json.loads(each) if isinstance(each, str) else each for each in state.get("changes", ())
    ]


def _read_state(recipe: Recipe, state: object) -> list[Change]:
    """The changes in a state, if it is intact and belongs to this recipe under any ordering."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise ValueError(
            f"This {type(state).__name__} is not the state of a plan. Pass the dict that "
            "plan.state(step) returned, after json.loads if it was stored as text."
        )
    options = state.get("options")
    is_mixture = isinstance(options, Mapping) and "mixture" in options
    orderings = range(1, 1 + (NEWEST_ORDERING if is_mixture or not options else 1))
    for key, known in (("format", _FORMATS), ("ordering", orderings)):
        if repr(state.get(key)) not in map(repr, known):
            raise ValueError(
                f"The state has {key} version {state.get(key)!r}, but this release of agnoload "
                f"knows {list(known)}. Upgrade agnoload."
            )
    own = identity(recipe, [])
    try:
        saved = {key: state[key] for key in own} | {"changes": change_entries(state)}
        intact = digest(saved) == state["fingerprint"] and {"step", "changes"} <= state.keys()
        intact &= isinstance(state.get("tables", ""), str)
        data = notes_of(state).get("data", [])
        intact &= isinstance(data, list) and all(isinstance(each, str) for each in data)
        differences = _differences(saved, own)
        changes = [from_json(entry) for entry in saved["changes"]]
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        intact = False
    if not intact:
        raise ValueError(_DAMAGED)
    if differences:
        raise ValueError(
            f"The state belongs to another plan: {'; '.join(differences)}. Build the plan as the "
            "run first did, and resume. Then rebudget changes the budget, and remix the weights."
        )
    return changes


def added_sources(state: Mapping[str, Any]) -> list[str]:
    """The names of the sources that the run in a state added, in order."""
    entries = (entry for entry in change_entries(state) if isinstance(entry, Mapping))
    return [name for entry in entries for name in entry.get("add", {}).get("names", ())]


def _differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    found = []
    before, now = (source_names(each["options"].get("mixture")) for each in (saved, own))
    if before != now and sorted(before) == sorted(now):
        return [f"its sources were in the order {before}, and are now in the order {now}"]
    if saved["examples"] != own["examples"]:
        found.append(f"it had {saved['examples']:,} examples, and this has {own['examples']:,}")
    elif saved["lengths"] != own["lengths"]:
        causes = "other files, or another tokeniser"
        if "mixture" in own["options"]:  # A long list of sources is only a hash.
            causes = f"the sources in another order, {causes}"
        found.append(f"the lengths differ, in value or in order ({causes}?)")
    for name in sorted({*saved["options"], *own["options"]}):
        before, now = saved["options"].get(name), own["options"].get(name)
        if before != now:
            found.append(f"{name} was {before!r}, and is now {now!r}")
    return found


def source_names(mixture: object) -> list[str]:
    """The full names of the sources in a state's mixture, unless that is only a hash."""
    if not isinstance(mixture, Mapping):
        return []
    groups = mixture.get("groups", {})
    return [
        f"{name}/{inner}" if inner else name
        for name in mixture["sources"]
        for inner in source_names(groups.get(name)) or [""]
    ]


def resumed(
    timeline: Timeline, state: Mapping[str, Any], add: Sources | None
) -> tuple[Timeline, Resumed]:
    """The timeline under a state's ordering and changes, and where the run stands."""
    saved, step = _read_state(timeline.recipe, state), whole_number("step", state["step"], 0)
    changes = after_resume(saved, timeline.changes, step)
    new = added_again(timeline.recipe.tables, changes, add) if add else {}
    timeline = timeline.with_ordering(state["ordering"]).changed(changes, new)
    _check_reaches(timeline, step)
    # The states of the first release have no "tables".
    if state.get("tables", "").partition(" ")[0] not in ("", _tables_digest(timeline, step)):
        raise ValueError(
            "The state has the same lengths and options as this plan, but other tables were fitted "
            "to them, so the steps would differ. Resume with the version of agnoload that wrote "
            "the state, or from Plan.load of a plan that it saved."
        )
    # A source that has yet to join the run may still be replaced.
    added = [name for change in saved if change.at_step < step for name in added_by(change)]
    count = len(timeline.recipe.tables.sizes) + len(added)
    return timeline, Resumed(step, tuple(notes_of(state).get("data", ())[:count]))


def check_continues(state: Mapping[str, Any], new: Timeline, step: int) -> None:
    """Raise ValueError unless `new` has the steps of the plan in a state, up to `step`."""
    old = _read_state(new.recipe, state)
    if state["ordering"] != new.recipe.ordering:
        raise ValueError(
            f"The run has ordering={state['ordering']}, but the new plan has "
            f"ordering={new.recipe.ordering}. Make the change to the plan that is running."
        )
    pasts = ([c for c in changes if c.at_step < step] for changes in (new.changes, old))
    if odd := next(
        (ours or theirs for ours, theirs in zip_longest(*pasts) if ours != theirs), None
    ):
        raise ValueError(
            f"The run has reached step {step}, but only one of the two plans {describe(odd)} at "
            f"step {odd.at_step}. Change the plan that is running, with at_step={step} or later."
        )
    _check_reaches(new, step)


def _check_reaches(timeline: Timeline, step: int) -> None:
    if step > timeline.num_steps:
        raise ValueError(
            f"The run is at step {step}, but this plan has only {timeline.num_steps} steps. "
            "Raise num_epochs or num_steps."
        )

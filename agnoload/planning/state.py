"""What a checkpoint holds about a plan, and how it is matched against a new one."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from agnoload.core.checks import whole_number
from agnoload.planning.changes import (
    Change,
    added_again,
    after_resume,
    describe,
    from_json,
    only_budget,
)
from agnoload.planning.inputs.mixture import Sources
from agnoload.planning.tables import NEWEST_ORDERING, Recipe
from agnoload.planning.timeline import Timeline

# Format 2 adds changes of other things than the budget. A state without any keeps format 1.
_FORMATS = (1, 2)
_LONGEST_OPTION = 160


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


def make_state(timeline: Timeline, step: int) -> dict[str, Any]:
    described = identity(timeline.recipe, timeline.changes)
    return {
        "format": 1 if all(map(only_budget, timeline.changes)) else 2,
        "step": step,
        "fingerprint": digest(described),
        **described,
        "tables": _tables_digest(timeline, step),
    }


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
        saved = {key: state[key] for key in own}
        intact = digest(saved) == state["fingerprint"] and "step" in state
        intact &= isinstance(state.get("tables", ""), str)
        differences = _differences(saved, own)
        changes = [from_json(entry) for entry in saved["changes"]]
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        intact = False
    if not intact:
        raise ValueError(
            "The state is damaged: its contents do not match its fingerprint. Store all of "
            "plan.state(step) unchanged, or go back to an earlier checkpoint."
        )
    if differences:
        raise ValueError(
            f"The state belongs to another plan: {'; '.join(differences)}. Build the plan as the "
            "run first did, and resume. Then rebudget changes the budget, and remix the weights."
        )
    return changes


def added_sources(state: Mapping[str, Any]) -> list[str]:
    """The names of the sources that the run in a state added, in order."""
    entries = (entry for entry in state.get("changes", ()) if isinstance(entry, Mapping))
    return [name for entry in entries for name in entry.get("add", {}).get("names", ())]


def _differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    found = []
    if saved["examples"] != own["examples"]:
        found.append(f"it had {saved['examples']:,} examples, and this has {own['examples']:,}")
    elif saved["lengths"] != own["lengths"]:
        found.append(
            "the lengths differ, in value or in order (other files, or another tokeniser?)"
        )
    for name in sorted({*saved["options"], *own["options"]}):
        before, now = saved["options"].get(name), own["options"].get(name)
        if before != now:
            found.append(f"{name} was {before!r}, and is now {now!r}")
    return found


def resumed(
    timeline: Timeline, state: Mapping[str, Any], add: Sources | None
) -> tuple[Timeline, int]:
    """The timeline under a state's ordering and changes, and the step at which to go on."""
    saved, step = _read_state(timeline.recipe, state), whole_number("step", state["step"], 0)
    changes = after_resume(saved, timeline.changes, step)
    new = added_again(timeline.recipe.tables, changes, add) if add else {}
    timeline = timeline.with_ordering(state["ordering"]).changed(changes, new)
    _check_reaches(timeline, step)
    # The states of the first release have no "tables".
    if state.get("tables") not in (None, _tables_digest(timeline, step)):
        raise ValueError(
            "The state has the same lengths and options as this plan, but other tables were fitted "
            "to them, so the steps would differ. Resume with the version of agnoload that wrote "
            "the state, or from Plan.load of a plan that it saved."
        )
    return timeline, step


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

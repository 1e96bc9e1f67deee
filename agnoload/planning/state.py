"""What a checkpoint holds about a plan, and how it is matched against a new one."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from agnoload.checks import whole_number
from agnoload.planning.ordering.timeline import Change
from agnoload.planning.recipe import Recipe

FORMAT = 1
# Stands for every rule that decides which example lands where. A release that changes one must
# raise this number, and keep the old rules for states and saved plans that carry the old one.
ORDERING = 1

_LONGEST_OPTION = 160


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def identity(recipe: Recipe, changes: Sequence[Change]) -> dict[str, Any]:
    """All that decides the steps. The length of the run is left out: it only says where to stop."""
    run, features = recipe.run, recipe.groups.features
    budgets = [list(tokens) if len(set(tokens)) > 1 else tokens[0] for tokens in run.budgets]
    schedule = {"unit": run.unit, "stages": list(zip(run.thresholds, budgets, strict=True))}
    options = {
        "planner": recipe.groups.rule,
        "features": features,
        recipe.budget_name: schedule if len(budgets) > 1 else budgets[0],
        "row_multiple": run.row_multiple,
        "remainder": run.remainder,
        "shuffle": run.seed is not None,
        "seed": run.seed,
        **recipe.options,
    }
    described: dict[str, Any] = json.loads(
        json.dumps(
            {
                "ordering": ORDERING,
                "examples": sum(recipe.sources.sizes),
                "lengths": recipe.lengths_digest,
                # An option at None is left out, so that a later release can add one.
                "options": {k: _brief(v) for k, v in options.items() if v is not None},
                "changes": changes,
            }
        )
    )
    return described


def _brief(value: Any) -> Any:
    """A long schedule or a mixture of many sources must not make the state large."""
    return value if len(json.dumps(value)) <= _LONGEST_OPTION else f"hash {digest(value)}"


def write_state(recipe: Recipe, changes: Sequence[Change], step: int) -> dict[str, Any]:
    described = identity(recipe, changes)
    return {"format": FORMAT, "step": step, "fingerprint": digest(described), **described}


def read_state(recipe: Recipe, state: Any) -> tuple[int, list[Change]]:
    """The step and the budget changes of a state, if it belongs to this recipe."""
    expected = write_state(recipe, [], 0)
    if not isinstance(state, Mapping) or "format" not in state:
        raise ValueError(
            f"This {type(state).__name__} is not the state of a plan. Pass the dict that "
            "plan.state(step) returned, after json.loads if it was stored as text."
        )
    for key in ("format", "ordering"):
        if repr(state.get(key)) != repr(expected[key]):
            raise ValueError(
                f"The state has {key} version {state.get(key)!r}, but this release of agnoload "
                f"knows {expected[key]}. Upgrade agnoload."
            )
    try:
        saved = {key: state[key] for key in identity(recipe, [])}
        intact = digest(saved) == state["fingerprint"] and "step" in state
        differences = _differences(saved, expected)
        changes = [_change(len(recipe.groups.features), *entry) for entry in saved["changes"]]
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
            "run first did. To change the budget, resume and then call rebudget."
        )
    return whole_number("step", state["step"], 0), changes


def _change(num_features: int, at_step: Any, tokens: Any, multiple: Any) -> Change:
    return Change(
        whole_number("at_step", at_step, 0),
        None if tokens is None else tuple(whole_number("budget", n) for n in tokens[:num_features]),
        None if multiple is None else whole_number("row_multiple", multiple),
    )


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

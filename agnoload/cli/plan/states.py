"""A state file, and the plan of the run that wrote it."""

import json
from collections.abc import Mapping
from typing import Any

from agnoload.cli.plan.data import Data
from agnoload.files.locations import Location
from agnoload.planning.plan import Plan
from agnoload.planning.state import added_sources

_LARGEST_FILE = 2**26


def read_state(path: Location) -> dict[str, Any]:
    """A plan's state from a JSON file, which may be the trainer_state.json of a `Trainer`."""
    try:
        with path.open("rb") as file:
            state = json.loads(file.read(_LARGEST_FILE))
        state = state.get("stateful_callbacks", {}).get("agnoload", state)
        if {"format", "fingerprint", "step"} <= state.keys() and isinstance(state["options"], dict):
            added_sources(state)
            return dict(state)
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        pass
    raise ValueError(
        f"{path} is not the state of a plan, as JSON of at most 64 MiB. Pass the file that "
        "json.dump(plan.state(step), file) or Orbax's JsonSave wrote, or a trainer_state.json."
    )


def resumed(plan: Plan, state: Mapping[str, Any], sources: Mapping[str, Data]) -> tuple[Plan, int]:
    """The plan with the changes of a state. `sources` include any that the run added."""
    added = [name for name in added_sources(state) if name not in plan.outline.source_names]
    if missing := [name for name in added if name not in sources]:
        raise ValueError(
            f"The run added {missing} as it went. Pass the data of each, as {missing[0]}=PATH."
        )
    return plan.resume(state, add={name: sources[name].lengths for name in added})

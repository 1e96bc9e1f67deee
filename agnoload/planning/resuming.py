"""Going on with a run: from a state after a restart, or under a changed plan in a live loader."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from agnoload.planning.changes import after_resume, describe
from agnoload.planning.remixing import added_again
from agnoload.planning.state import read_state, tables_digest
from agnoload.planning.timeline import Timeline


def resumed(
    timeline: Timeline, state: Mapping[str, Any], add: Mapping[str, Any] | None
) -> tuple[Timeline, int]:
    """The timeline under a state's ordering and changes, and the step at which to go on."""
    saved = read_state(timeline.recipe, state)
    changes = after_resume(saved.changes, timeline.changes, saved.step)
    new = added_again(timeline.recipe.tables, changes, add) if add else {}
    timeline = timeline.with_ordering(saved.ordering).changed(changes, new)
    _check_reaches(timeline, saved.step)
    if saved.tables not in (None, tables_digest(timeline, saved.step)):
        raise ValueError(
            "The state has the same lengths and options as this plan, but other tables were fitted "
            "to them, so the steps would differ. Resume with the version of agnoload that wrote "
            "the state, or from Plan.load of a plan that it saved."
        )
    return timeline, saved.step


def check_continues(state: Mapping[str, Any], new: Timeline, step: int) -> None:
    """Raise ValueError unless `new` has the steps of the plan in a state, up to `step`."""
    old = read_state(new.recipe, state)
    if old.ordering != new.recipe.ordering:
        raise ValueError(
            f"The run has ordering={old.ordering}, but the new plan has "
            f"ordering={new.recipe.ordering}. Make the change to the plan that is running."
        )
    pasts = ([c for c in changes if c.at_step < step] for changes in (new.changes, old.changes))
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

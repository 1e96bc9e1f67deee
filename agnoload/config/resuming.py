"""Resuming under a config that may have been edited since the state was saved.

A state notes the changes that its config had. So the next config can be told from the last: its
edits to the future apply, those to the past are refused, and changes made from Python stay.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

from agnoload.config.building import Config, Opening
from agnoload.core.checks import whole_number
from agnoload.files.locations import locate
from agnoload.planning.changes import (
    Change,
    Rebudget,
    Remix,
    Skip,
    added_by,
    describe,
    from_json,
    with_change,
)
from agnoload.planning.plan import Plan, timeline_of, with_changes
from agnoload.planning.state import (
    State,
    change_entries,
    digest,
    identity,
    notes_of,
    source_names,
    with_notes,
)
from agnoload.planning.timeline import Timeline

_BUDGETS = ("max_tokens", "batch_size", "row_multiple", "row_length")
_MOST_ENTRIES = 8


class Script:
    """What a config says of a run. It holds no data and no tables, so it is cheap to pickle."""

    def __init__(self, config: Config, plan: Plan) -> None:
        timeline = timeline_of(plan)
        self.place, self.changes = config.place, timeline.changes
        self.marks = [_mark(change) for change in self.changes]
        self.first_sources = timeline.recipe.tables.names
        self.entries = {name: _entry(opening) for name, opening in config.openings().items()}

    def noted(self, state: State) -> State:
        # A state names its sources only if they are few.
        is_hashed = isinstance(state["options"].get("mixture"), str)
        sources = " ".join(map(_short, self.first_sources)) if is_hashed else ""
        return with_notes(state, config=" ".join(self.marks), sources=sources)

    def resume(self, plan: Plan, state: Mapping[str, Any]) -> tuple[Plan, int]:
        """`plan` is the config's, perhaps with more changes from Python."""
        timeline = timeline_of(plan)
        saved, own = _changes_in(state), identity(timeline.recipe, [])
        if saved is None or any(state[key] != own[key] for key in ("lengths", "options")):
            if saved is not None:
                self._refuse_options(timeline, state, own["options"])
            with self.place.named_in_errors():
                return plan.resume(state)  # It says what is wrong.
        step, then = state["step"], set(str(notes_of(state).get("config", "")).split())
        gone = [change for change in saved if _mark(change) in then - {*self.marks}]
        new = [c for c in timeline.changes if c not in saved and _mark(c) not in then]
        if past := [change for change in (*new, *gone) if change.at_step < step]:
            self._refuse_changes(timeline, state, saved, past, is_new=past[0] in new)
        changes = tuple(change for change in saved if change not in gone)
        if new:
            # A budget replaces later ones, so the config's own are made again after it.
            ahead = [c for c in timeline.changes if c.at_step >= step and (c in new or c in saved)]
            changes = tuple(change for change in changes if change not in ahead)
            for change in ahead:
                changes = with_change(changes, change)
        with self.place.named_in_errors():
            edited = _with_entries(state, [change.as_json() for change in changes])
            return with_changes(plan, changes).resume(edited)

    def _refuse_options(
        self, timeline: Timeline, state: Mapping[str, Any], now: Mapping[str, Any]
    ) -> None:
        """Refuse edits to the start of the run, if changes can stand in for them."""
        before = state["options"]
        edited = {name for name in {*before, *now} if before.get(name) != now.get(name)}
        had, has = self._sources_in(state), {*map(_short, self.first_sources)}
        is_same_data = state["lengths"] == timeline.recipe.tables.corpora[0].digest
        if "mixture" not in before or "mixture" not in now:
            is_remix = False
        elif had == has:
            units = [each["mixture"] for each in (before, now)]
            is_remix = is_same_data and (
                any(isinstance(each, str) for each in units)
                or all(units[0].get(key) == units[1].get(key) for key in ("by", "feature"))
            )
        else:
            is_remix = bool(had)
        can_change = {*_BUDGETS, *["mixture"] * is_remix}
        if timeline.recipe.tables.planner.name == "boundaries":
            can_change -= {*_BUDGETS}
        if edited - can_change or not (is_same_data or is_remix):
            return
        named = source_names(before.get("mixture"))
        removed = [name for name in named if _short(name) not in has]
        if had != has and is_same_data:  # Adding them again would repeat what has been read.
            self._refuse(state["step"], "its sources had other names", [])
        was = [f"{name} was {before[name]}" for name in _BUDGETS if name in edited]
        if "mixture" in edited:
            was.append("it began with other " + ("weights" if had == has else "sources"))
        known = had | {_short(name) for c in self.changes for name in added_by(c)}
        entries = _entries(timeline, state["step"], edited, self._lacking(known), removed)
        self._refuse(state["step"], "; ".join(was), entries, bool(had - has and not removed))

    def _refuse_changes(
        self,
        timeline: Timeline,
        state: Mapping[str, Any],
        saved: Sequence[Change],
        past: Sequence[Change],
        is_new: bool,
    ) -> NoReturn:
        step, edited = state["step"], set()
        for change in past:
            if isinstance(change, Rebudget):
                values = change.tokens, change.tokens, change.row_multiple, change.row_length
                edited |= {name for name, value in zip(_BUDGETS, values, strict=True) if value}
                edited |= {"restart"} if change.restart and change not in saved else set()
            edited |= {"mixture"} if isinstance(change, Remix) else set()
        names = [*self.first_sources, *(name for change in saved for name in added_by(change))]
        entries = list(_entries(timeline, step, edited, self._lacking({*map(_short, names)})))
        skips = (c.steps * (-1 if c in saved else 1) for c in past if isinstance(c, Skip))
        if (steps := sum(skips)) > 0:
            entries.append({"skip": {"at_step": step, "steps": steps}})
        what = f"{describe(past[0])} at step {past[0].at_step}"
        what = f"it now {what}, as the run did not" if is_new else f"it no longer {what}"
        self._refuse(step, what, entries)

    def _sources_in(self, state: Mapping[str, Any]) -> set[str]:
        named = map(_short, source_names(state["options"].get("mixture")))
        return {*named, *str(notes_of(state).get("sources", "")).split()}

    def _lacking(self, known: Collection[str]) -> dict[str, object]:
        return {name: entry for name, entry in self.entries.items() if _short(name) not in known}

    def _refuse(
        self, step: int, what: str, entries: Iterable[object], has_removed: bool = False
    ) -> NoReturn:
        import yaml

        flows = (
            yaml.safe_dump(entry, default_flow_style=True, sort_keys=False, width=2**30)
            for entry in islice(entries, _MOST_ENTRIES)
        )
        lines = "".join(f"\n  - {flow.strip()[1:-1]}" for flow in flows)
        zeros = ", with a weight of 0 for each source that you removed" * has_removed
        advice = f"Undo that edit, and add this under `changes`{zeros}:{lines}"
        problem = f"the run has reached step {step}, and its past was edited: {what}."
        self.place.refuse(f"{problem} {advice if lines else 'Undo that edit.'}")


def _entries(
    timeline: Timeline,
    step: int,
    edited: Collection[str],
    lacking: Mapping[str, object],
    removed: Collection[str] = (),
) -> Iterator[object]:
    """The changes that bring about, from `step` on, what `timeline` has of the edited options."""
    last = min(step, timeline.num_steps - 1)
    phase = timeline.phase_at(timeline.position(last))
    tables, planner = phase.blend.tables, phase.blend.tables.planner

    def by_feature(values: Sequence[int]) -> object:
        named = dict(zip(planner.features, values, strict=True))
        return named if len(set(values)) > 1 else values[0]

    if "mixture" in edited:
        shares = zip(tables.names, phase.blend.shares, strict=True)
        weights = {name: float(f"{float(share):.6g}") for name, share in shares}
        weights |= {name: 0 for name in removed if name not in weights}
        add = {name: lacking[name] for name in tables.names if name in lacking}
        yield {"remix": {"at_step": step, "weights": weights, **({"add": add} if add else {})}}
    values = {
        planner.budget_name: by_feature(phase.budget.tokens),
        "row_multiple": phase.budget.row_multiple,
        "row_length": by_feature(tables.widths[0].tolist()),
        "restart": True,
    }
    if given := {name: value for name, value in values.items() if name in edited}:
        yield {"rebudget": {"at_step": step, **given}}
    # A new budget ends a schedule, so each of its later stages needs an entry too.
    tokens, steps = phase.budget.tokens, {change.at_step for change in timeline.changes}
    for later, _, _, number in timeline.step_ranges(last) if planner.budget_name in given else ():
        if number is not None and later.budget.tokens != tokens:
            tokens = later.budget.tokens
            if number not in steps:
                yield {"rebudget": {"at_step": number, planner.budget_name: by_feature(tokens)}}


def _with_entries(state: Mapping[str, Any], changes: list[Any]) -> State:
    """The state that the run would have saved with these changes, if their past is its own."""
    described = {key: state[key] for key in ("ordering", "examples", "lengths", "options")}
    return {**state, "changes": changes, "fingerprint": digest(described | {"changes": changes})}


def _changes_in(state: Mapping[str, Any]) -> list[Change] | None:
    """A state's changes, or None if it is not intact."""
    with suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
        entries = change_entries(state)
        if _with_entries(state, entries)["fingerprint"] == state["fingerprint"]:
            whole_number("step", state["step"], 0)
            return [from_json(entry) for entry in entries]
    return None


def _short(name: str) -> str:
    return digest(name)[:6]


def _mark(change: Change) -> str:
    return digest(change.as_json())[:8]


def _entry(opening: Opening) -> object:
    """A source as a config has it, for an error. Credentials and Python's objects are left out."""

    def shown(value: object) -> object:
        if isinstance(value, dict):
            return {str(key): shown(each) for key, each in value.items()}
        if isinstance(value, list) and len(value) <= _MOST_ENTRIES**2:
            return [*map(shown, value)]
        if isinstance(value, str) or hasattr(value, "__fspath__"):
            return str(locate(str(value)) if "://" in str(value) else value)
        return value if type(value) in (int, float, bool, type(None)) else "..."

    options = opening.options | dict.fromkeys(opening.options.keys() & {"storage_options"}, "...")
    return shown({"path": opening.data if opening.paths else "...", **options})

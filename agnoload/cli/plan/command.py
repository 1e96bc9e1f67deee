"""`agnoload plan`: see a plan before training on it, or look into a run that has begun."""

import argparse
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from agnoload.cli.parser import chosen, flag
from agnoload.cli.plan import cost, data, flags, sections
from agnoload.cli.plan.compare import compare, comparison, fitted
from agnoload.cli.plan.flags import Request, mixed, planner_and_options
from agnoload.cli.plan.sections import Section
from agnoload.core.extras import needs_extra
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.planning.plan import Plan
from agnoload.planning.state import added_sources

logger = logging.getLogger("agnoload")

DESCRIPTION = "Plan steps from lengths, and show their shapes, density, balance and cost."
add_flags = flags.add_flags

_NEED_LENGTHS = (*flags.PLANNING, *flags.MIXTURE, *flags.COST, "chunk", "schedule_unit")
_MAX_STATE_BYTES = 2**26


def run(arguments: argparse.Namespace) -> None:
    """Print each section as it is ready, or with --json collect the figures for the end."""
    facts: dict[str, object] = {}

    def show(section: Section) -> None:
        facts.update(section.facts)
        if section.lines and not arguments.json:
            print("\n".join(section.lines), flush=True)

    if "load" not in arguments and not (arguments.paths and "max_tokens" in arguments):
        raise argparse.ArgumentError(None, "Pass a PATH and --max-tokens, or --load. See --help.")
    if arguments.plot:
        with needs_extra("plot"):
            from agnoload.cli.plan import plot
        plot.check_path(arguments.plot)
    state = _read_state(_file(arguments, "state")) if "state" in arguments else None
    if "load" in arguments:
        request = None
        sources, unchanged = _saved_plan(arguments, state)
    else:
        sources, request = _request(arguments, state)
        # These come before planning, which may refuse long examples: they help to choose the limit.
        show(sections.lengths(request))
        show(sections.cuts(request))
        unchanged = request.plan()
    plan = unchanged
    if state is not None:
        plan, step = _resumed(unchanged, state, sources)
        show(Section(["", f"The state was saved at step {step:,}."], {"state_step": step}))

    report = plan.report()
    show(Section(["", repr(report)], {}))
    show(sections.shard_balance(plan, arguments.shards))
    schemes = []
    if request:
        show(cost.estimate(plan, sources, chosen(arguments, flags.COST)))
        schemes = compare(request, unchanged) if arguments.compare or arguments.plot else []
    if arguments.compare:
        show(comparison(schemes))
        if plan != unchanged:
            show(Section(["  All are without the changes in the state."], {}))
    if arguments.step:
        names = plan.outline.source_names or list(sources) or ["data"]
        show(sections.documents(plan, arguments.step, names))
    if arguments.plot:
        curve = [fitted(request, count) for count in (1, 2, 3, 6, 12)] if request else []
        plot.draw(_file(arguments, "plot"), request, plan, schemes + curve)
    if arguments.json:
        print(json.dumps({**asdict(report), **facts}, indent=2))


def _file(arguments: argparse.Namespace, name: str) -> Location:
    options = getattr(arguments, "storage_option", None)
    return locate(getattr(arguments, name), Access(storage_options=options))


def _sources(arguments: argparse.Namespace) -> dict[str, data.Data]:
    """Open the paths, and say what each was taken for."""
    options = chosen(arguments, (*flags.DATA, "cache_limit"))
    if "storage_option" in arguments:
        files = chosen(arguments, ("load", "state", "plot")).values()
        if all("://" not in str(path) for path in (*arguments.paths, *files)):
            raise ValueError("--storage-option is for a URL, but no path is one. Leave it out.")
        options["storage_options"] = arguments.storage_option
    sources = data.load(arguments.paths, options)
    lines = [source.description for source in sources.values()]
    if len(lines) > 1:
        lines = [f"  {name} is {line}" for name, line in zip(sources, lines, strict=True)]
        lines.insert(0, f"A mixture of {len(sources)} sources:")
    if lines and arguments.json:
        logger.info("\n".join(lines))
    elif lines:
        print(*lines, "", sep="\n", flush=True)
    return sources


def _request(
    arguments: argparse.Namespace, state: Mapping[str, Any] | None
) -> tuple[dict[str, data.Data], Request]:
    planner, options = planner_and_options(arguments)
    sources = _sources(arguments)
    later = added_sources(state) if state else []
    first = {name: source.lengths for name, source in sources.items() if name not in later}
    if not first:
        raise ValueError(f"The run added {later} later. Pass the sources that it began with too.")
    is_mixture = state is not None and "mixture" in state["options"]
    return sources, Request(first, mixed(first, arguments, named=is_mixture), options, planner)


def _saved_plan(
    arguments: argparse.Namespace, state: Mapping[str, Any] | None
) -> tuple[dict[str, data.Data], Plan]:
    """The plan in a file. Paths are needed only for sources that a state added since."""
    wrong = [*chosen(arguments, _NEED_LENGTHS), *["compare"] * arguments.compare]
    if not arguments.paths:
        wrong += chosen(arguments, flags.DATA)
    if wrong:
        raise ValueError(
            f"{flag(wrong[0])} does not apply to a saved plan, which has its own options and no "
            "data. Leave it out, or pass the paths and options in place of --load."
        )
    sources = _sources(arguments)
    if sources.keys() - (added_sources(state) if state else []):
        raise ValueError(
            "With --load, a path can only be a source that --state adds. Leave it out."
        )
    options = getattr(arguments, "storage_option", None)
    return sources, Plan.load(arguments.load, storage_options=options)


def _read_state(path: Location) -> dict[str, Any]:
    """A plan's state from a JSON file, which may be the trainer_state.json of a `Trainer`."""
    try:
        with path.open("rb") as file:
            state = json.loads(file.read(_MAX_STATE_BYTES))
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


def _resumed(
    plan: Plan, state: Mapping[str, Any], sources: Mapping[str, data.Data]
) -> tuple[Plan, int]:
    """The plan with the changes of a state. `sources` include any that the run added."""
    added = [name for name in added_sources(state) if name not in plan.outline.source_names]
    if missing := [name for name in added if name not in sources]:
        raise ValueError(
            f"The run added {missing} as it went. Pass the data of each, as {missing[0]}=PATH."
        )
    return plan.resume(state, add={name: sources[name].lengths for name in added})

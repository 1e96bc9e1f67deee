"""`agnoload plan`: see a plan before training on it, or look into a run that has begun."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from agnoload import bucket, chunk, pack
from agnoload.cli.parser import flag
from agnoload.cli.plan import cost, flags, sections
from agnoload.cli.plan.request import (
    SOURCE_FLAGS,
    Options,
    Request,
    config_in,
    config_of,
    load,
    load_config,
    locate_with,
    name_paths,
)
from agnoload.cli.plan.sections import Section
from agnoload.config.building import Config
from agnoload.config.resuming import Script
from agnoload.core.extras import needs_extra
from agnoload.files.locations import Location
from agnoload.planning.plan import Plan
from agnoload.planning.progress import PLAIN
from agnoload.planning.state import added_sources

DESCRIPTION = "Plan steps from lengths, and show their shapes, density, balance and cost."
add_flags = flags.add_flags

# What applies to a saved plan, and what else does if a state adds sources to it.
_FOR_SAVED = {"command", "paths", "load", "state", "storage_options"}
_FOR_SAVED |= {"step", "shards", "plot", "json"}
_FOR_ADDED = {*SOURCE_FLAGS, "pair", "tokens", "length_field", "length_scale"} - {"cache_limit"}
_MAX_STATE_BYTES = 2**26


def run(arguments: argparse.Namespace) -> None:
    """Print each section as it is ready, or with --json collect the figures for the end."""
    options, facts = vars(arguments), {}
    if (config := config_in(options["paths"], options)) is None:
        _check(options)
    for section in _sections(config, options):
        facts.update(section.facts)
        if section.lines and "json" not in options:
            print(*section.lines, sep="\n", flush=True)
    if "json" in options:
        print(json.dumps(facts, indent=2))


def _check(options: Options) -> None:
    """Refuse flags that do not go together, before any data are read."""
    paths = options["paths"]
    if "load" not in options:
        if not (paths and "max_tokens" in options):
            raise argparse.ArgumentError(
                None, "Pass a PATH and --max-tokens, or --load, or a config."
            )
    elif wrong := options.keys() - _FOR_SAVED - (_FOR_ADDED if paths else set()):
        raise ValueError(
            f"{flag(min(wrong))} does not apply to a saved plan, which has its own options and no "
            "data. Leave it out, or pass the paths and options in place of --load."
        )
    files = [*paths, *(options.get(name, "") for name in ("load", "state", "plot"))]
    if "storage_options" in options and not any("://" in path for path in files):
        raise ValueError("--storage-option is for a URL, but no path is one. Leave it out.")


def _sections(config: Config | None, options: Options) -> Iterator[Section]:
    """`config` is the file that was named. Without one, the flags make one, or load a plan."""
    if "plot" in options:
        with needs_extra("plot"):
            from agnoload.cli.plan import plot
        plot.check_path(picture := locate_with(options["plot"], options))
    state = _read_state(locate_with(options["state"], options)) if "state" in options else {}
    is_file, later = config is not None, added_sources(state)
    if config:
        sources = load_config(config)
    else:
        named = name_paths(options["paths"], options)
        first = {name: path for name, path in named.items() if name not in later}
        if "load" in options and first:
            raise ValueError("With --load, pass a path only for a source that --state adds.")
        if "load" not in options:
            if not first:
                raise ValueError(
                    f"The run added {later} later. Pass the sources it began with too."
                )
            config = config_of(first, options, "mixture" in state.get("options", ()))
        sources = load(named, options)
    if sources:
        print(sections.paths(sources), file=sys.stderr if "json" in options else sys.stdout)
    request = None
    # Their lengths are those of files, so nothing is known of documents.
    of_files = any(data.source and data.source.is_concatenated for data in sources.values())
    if of_files and (wrong := options.keys() & {"compare", "plot", "shards"}):
        raise ValueError(
            f"{flag(min(wrong))} needs the lengths of documents, which a concatenated source does "
            "not read. Leave one of the two out."
        )
    if config is None:
        plan = Plan.load(options["load"], storage_options=options.get("storage_options"))
    else:
        start = sources if is_file else {name: sources[name] for name in first}
        if of_files and config.planner.func is not chunk:
            raise ValueError(
                f"A concatenated source has no documents for {config.planner.func.__name__}. Plan "
                "it with --chunk and --row-length, or leave --concatenate out."
            )
        if config.planner.func in (bucket, pack, chunk):
            request = Request(config, start)
            # These come before planning, which may refuse long examples, and help to set the limit.
            yield sections.lengths(request, of_files, [*sources])
            yield sections.cuts(request)
        elif wrong := options.keys() & {"compare", "plot", *cost.FLAGS}:
            raise ValueError(f"{flag(min(wrong))} is for bucket, pack and chunk. Leave it out.")
        plan = config.plan({name: d.lengths or len(d.source or ()) for name, d in start.items()})

    unchanged = plan
    if state:
        added = [name for name in later if name not in plan.outline.source_names]
        if config and is_file:
            plan, step = Script(config, plan).resume(plan, state)
        elif missing := [name for name in added if name not in sources]:
            raise ValueError(f"The run added {missing}. Pass their data, as {missing[0]}=PATH.")
        else:
            plan, step = plan.resume(state, add={name: sources[name].lengths for name in added})
        yield Section(["", f"The state was saved at step {step:,}."], {"state_step": step})
    report = plan.report()
    yield Section(["", repr(report)], asdict(report))
    if not of_files:
        yield sections.shard_balance(plan, options.get("shards"))
    names, schemes = list(plan.outline.source_names or sources) or [PLAIN], []
    if request:
        yield cost.estimate(plan, names, sources, options)
        if "compare" in options or "plot" in options:
            if config and config.changes:
                unchanged = request.planner(request.lengths)
            schemes = sections.compare(request, unchanged)
    if "compare" in options:
        yield sections.comparison(schemes, is_changed=plan != unchanged)
    if "step" in options:
        yield sections.documents(plan, options["step"], names, sources)
    if "plot" in options:
        plot.draw(picture, request, plan, schemes)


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
        "json.dump(batches.state(step), file) or Orbax's JsonSave wrote, or a trainer_state.json."
    )

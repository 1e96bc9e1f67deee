"""`agnoload verify`: read all of a store or a saved plan, and name each file that is damaged."""

import argparse
from collections.abc import Iterator

from agnoload.cli.parser import Parser
from agnoload.files.locations import Location, locate
from agnoload.formats.store.reader import StoreCheck, is_store
from agnoload.planning.plan import Plan
from agnoload.sources.workers import progress

DESCRIPTION = """Check every byte of stores and saved plans, and name each damaged file.
The status is 0 if all are sound, and else 1."""


def add_flags(parser: Parser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a store or a plan, or its URL")


def run(arguments: argparse.Namespace) -> int:
    status = 0
    for name in arguments.paths:
        for is_sound, line in _findings(name):
            print(line, flush=True)
            status |= not is_sound
    return status


def _findings(name: str) -> Iterator[tuple[bool, str]]:
    """Lines to print, each with whether it is good news. One bad path does not stop the rest."""
    try:
        path = locate(name)
        if is_store(path) or path.is_dir():
            yield from _store_findings(path)
        elif path.exists():
            plan = Plan.load(name, verify=True)
            yield True, f"{path}: a sound plan of {len(plan):,} steps."
        else:
            yield False, f"There is no store or saved plan at {path}. Check the path."
    except (ValueError, OSError) as error:
        yield False, str(error)


def _store_findings(path: Location) -> Iterator[tuple[bool, str]]:
    check = StoreCheck(path)
    with progress(f"Verifying {path.name}", check.size, "B") as advance:
        problems = list(check.problems(advance))
    yield from ((False, problem) for problem in problems)
    if problems:
        counts = f"{len(problems):,} of {check.num_files:,} files"
        yield False, f"{path}: damage in {counts}. Copy them again, or write the store again."
        return
    yield True, f"{path}: a sound store of {check.num_files:,} files and {check.size:,} bytes."
    if not check.has_checksum:
        yield True, "Its manifest has no checksum, so the names of its features are unchecked."

"""`agnoload verify`: read all of a store or a saved plan, and name each file that is damaged."""

import argparse

from agnoload.cli.parser import Parser, add_storage_options, for_terminal
from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.formats.store.reader import StoreCheck, is_store
from agnoload.planning.plan import Plan
from agnoload.sources.workers import progress

DESCRIPTION = """Check every byte of stores and saved plans, and name each damaged file.
The status is 0 if all are intact, and else 1."""


def add_flags(parser: Parser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a store or a plan, or its URL")
    add_storage_options(parser.add_argument)


def run(arguments: argparse.Namespace) -> int:
    status = 0
    for name in arguments.paths:
        try:
            print(_verify(name, arguments.storage_options), flush=True)
        except (ValueError, OSError) as error:  # One bad path does not stop the rest.
            print(for_terminal(str(error)), flush=True)
            status = 1
    return status


def _verify(name: str, options: dict[str, str | bool] | None) -> str:
    """Say what is at a path, if it is intact. If it is not, the error names all the damage."""
    path = locate(name, Access(storage_options=options))
    if not (is_store(path) or path.is_dir()):
        if not path.exists():
            raise ValueError(f"There is no store or saved plan at {path}. Check the path.")
        plan = Plan.load(name, verify=True, storage_options=options)
        return f"{path}: an intact plan of {len(plan):,} steps."
    check = StoreCheck(path)
    with progress(f"Verifying {path.name}", check.size, "B") as advance:
        problems = list(check.problems(advance))
    if problems:
        counts = f"{len(problems):,} of {check.num_files:,} files"
        advice = f"{path}: damage in {counts}. Copy them again, or write the store again."
        raise ValueError("\n".join([*problems, advice]))
    intact = f"{path}: an intact store of {check.num_files:,} files and {check.size:,} bytes."
    unchecked = "Its manifest has no checksum, so the names of its features are unchecked."
    return intact if check.has_checksum else f"{intact}\n{unchecked}"

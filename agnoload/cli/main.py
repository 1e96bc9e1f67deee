"""The `agnoload` command: its subcommands, and how it reports failure."""

import io
import logging
import os
import sys
import unicodedata
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agnoload import __version__
from agnoload.cli import cache, prepare, show, verify
from agnoload.cli.parser import Parser, for_terminal
from agnoload.cli.plan import command as plan

# Each module has a `DESCRIPTION`, `add_flags(parser)` and `run(arguments)`.
COMMANDS = {
    "prepare": (prepare, "tokenise text into a store"),
    "show": (show, "print examples or a step's rows as text"),
    "plan": (plan, "show the steps that a budget gives"),
    "verify": (verify, "check every byte of stores and saved plans"),
    "cache": (cache, "show or clear the local cache"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its status: 1 for an error, 2 for misuse, 130 for Ctrl-C."""
    parser = Parser(
        prog="agnoload", description="Token-budget batches for sequences of varying length."
    )
    parser.add_argument("--version", action="version", version=f"agnoload {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in COMMANDS.items():
        module.add_flags(subparsers.add_parser(name, help=summary, description=module.DESCRIPTION))
    try:
        arguments = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    name = f"agnoload {arguments.command}"
    try:
        with _notes_on_stderr():
            status: int = COMMANDS[arguments.command][0].run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ArgumentError, ValueError, OSError, ImportError, MemoryError) as error:
        print(f"{name}: error: {_paragraph(error)}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt as interrupt:
        print(f"{name}: interrupted. {interrupt}".strip(), file=sys.stderr)
        return 130
    return status


def _paragraph(error: Exception) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else error.strerror
    text = " ".join(line.strip() for line in for_terminal(text).splitlines() if line.strip())
    # A message may quote a name from the data, which must not be able to steer the terminal.
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)


@contextmanager
def _notes_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("agnoload"), logging.StreamHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Some libraries give the root logger a handler when imported.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate

"""An argument parser that never drops a flag, and the set-up that the commands share.

argparse keeps only the last value of a flag that is given twice. Here a second, different value
is refused, unless the flag is declared with `action="append"` and so uses them all.
"""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, cast

Subparsers: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    """The parser of the command. Its subcommands get one of the same class.

    >>> parser = Parser(exit_on_error=False)
    >>> _ = parser.add_argument("--seed")
    >>> parser.parse_args(["--seed", "1", "--seed", "2"])
    Traceback (most recent call last):
    argparse.ArgumentError: argument --seed: given twice, as --seed 1 and as --seed 2. Give it once.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        options.setdefault("allow_abbrev", False)
        super().__init__(*args, **options)
        self.register("action", None, _StoreOnce)
        self.register("action", "store", _StoreOnce)
        self.register("action", argparse.BooleanOptionalAction, _SwitchOnce)
        self.seen: dict[argparse.Action, tuple[object, str]] = {}

    def parse_known_args(self, *args: Any, **options: Any) -> Any:
        self.seen = {}
        return super().parse_known_args(*args, **options)


def add_command(
    subparsers: Subparsers,
    name: str,
    run: Callable[[argparse.Namespace], object],
    *,
    help: str,
    description: str,
    epilog: str | None = None,
) -> Parser:
    """The parser of a subcommand that `run` carries out."""
    parser = subparsers.add_parser(name, help=help, description=description, epilog=epilog)
    parser.set_defaults(run=run)
    return parser


def add_tokenizer(add_argument: Callable[..., object]) -> None:
    kinds = "a Hugging Face name, a tokenizer.json, a SentencePiece model, or 'bytes'"
    add_argument("--tokenizer", "--tokeniser", required=True, metavar="NAME", help=kinds)


def in_flags(message: str, names: Iterable[str]) -> str:
    """The library's advice, with those of its arguments that are in `names` written as flags.

    Pieces of Python, such as a call or a list, stay as they are.

    >>> in_flags("Pass split_at=2, or dtype=.", ["dtype", "split_at"])
    'Pass --split-at=2, or --dtype.'
    """
    return re.sub(
        rf"""(?<![\w(/-])({"|".join(names)})=(?![\[{{])([\w'"])?""",
        lambda found: f"--{found[1].replace('_', '-')}" + (f"={found[2]}" if found[2] else ""),
        message,
    )


def _check_once(
    action: argparse.Action, parser: argparse.ArgumentParser, value: object, written: str
) -> None:
    first, as_written = cast(Parser, parser).seen.setdefault(action, (value, written))
    if first != value:
        raise argparse.ArgumentError(
            action, f"given twice, as {as_written} and as {written}. Give it once."
        )


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        _check_once(self, parser, values, f"{option_string} {values}")
        setattr(namespace, self.dest, values)


class _SwitchOnce(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, namespace, values, option_string)
        _check_once(self, parser, getattr(namespace, self.dest), option_string)

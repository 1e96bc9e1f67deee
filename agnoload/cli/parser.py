"""An argument parser that never drops a flag, and the helpers that the commands share.

argparse keeps only the last value of a flag that is given twice. Here a second, different value
is refused, unless both are values by name and their names differ, or the flag is declared with
`action="append"` and so uses them all.
"""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from agnoload.core.checks import number_in
from agnoload.files.remote.errors import without_secrets

Add = Callable[..., object]
"""The `add_argument` of a parser, or of one of its groups."""


class Parser(argparse.ArgumentParser):
    """Parses one command line. Its subcommands get a parser of the same class.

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
        self.register("type", int, whole)
        self.register("action", None, _StoreOnce)
        self.register("action", argparse.BooleanOptionalAction, _SwitchOnce)
        self.seen: dict[argparse.Action, tuple[object, str]] = {}

    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))  # It may quote any part of the command line.

    def group(self, title: str) -> Add:
        """Start a group of flags that are absent unless given, so that Python's defaults apply."""
        return self.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument

    def check_once(self, action: argparse.Action, value: object, written: str) -> None:
        first, as_written = self.seen.setdefault(action, (value, written))
        if first != value:
            problem = f"given twice, as {as_written} and as {written}. Give it once."
            raise argparse.ArgumentError(action, problem)


def whole(text: str) -> int:
    """What `type=int` means here: a whole number, written as in a config."""
    if not isinstance(number := number_in(text), int):
        advice = "Write one like 4096, 1e9, 4M or 4Mi."
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number. {advice}")
    return number


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest, {})
        if isinstance(values, dict) and isinstance(before, dict):
            # The values are not shown, since those of --storage-option may be credentials.
            if clash := [name for name in values if before.get(name, values[name]) != values[name]]:
                raise argparse.ArgumentError(self, f"given twice for {clash[0]!r}. Give it once.")
            parser.seen[self], values = (None, f"{option_string} NAME=..."), before | values
        else:
            parser.check_once(self, values, f"{option_string} {values}")
        setattr(namespace, self.dest, values)


class _SwitchOnce(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, namespace, values, option_string)
        parser.check_once(self, getattr(namespace, self.dest), option_string)


def add_tokenizer(add: Add, *, required: bool = True) -> None:
    kinds = "a Hugging Face name, a tokenizer.json, a SentencePiece model, or 'bytes'"
    add("--tokenizer", "--tokeniser", required=required, metavar="NAME", help=kinds)


def add_storage_options(add: Add) -> None:
    what = "for a URL's client, such as anon=true or retry_config.retry_timeout=600"
    add("--storage-option", dest="storage_options", type=_setting, metavar="KEY=VALUE", help=what)


def _setting(text: str) -> dict[str, str | bool]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    return {key: {"true": True, "false": False}.get(value.lower(), value)}


def for_terminal(message: str) -> str:
    """An error without credentials, and with any `storage_options` written as their flag.

    >>> for_terminal("Pass storage_options={'a': {'b': True}}, or check storage_options=.")
    'Pass --storage-option a.b=true, or check --storage-option.'
    """

    def as_flag(found: re.Match[str]) -> str:
        *keys, value = re.sub("[{}' ]", "", found[1] or "").split(":")
        return "--storage-option" + f" {'.'.join(keys)}={value.lower()}" * bool(keys)

    return re.sub(r"storage_options=(\{[^}]*\}+)?", as_flag, without_secrets(message))


def chosen(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of these flags that were given."""
    return {name: getattr(arguments, name) for name in names if name in arguments}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def in_flags(message: str, names: Iterable[str]) -> str:
    """The library's advice, with those of its arguments that are in `names` written as flags.

    Pieces of Python, such as a call or a list, stay as they are.

    >>> in_flags("Pass split_at=2, or dtype=.", ["dtype", "split_at"])
    'Pass --split-at=2, or --dtype.'
    """
    return re.sub(
        rf"""(?<![\w(/-])({"|".join(names)})=(?![\[{{])([\w'"])?""",
        lambda found: flag(found[1]) + (f"={found[2]}" if found[2] else ""),
        message,
    )

"""From a YAML or JSON file to the arguments of calls. Nothing in a file is ever run.

A value is read as the type that its argument is annotated with. So `4M` is a number for
`max_tokens` and text for `cache_key`, and a source called `no` keeps its name.
"""

import difflib
import inspect
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NoReturn, get_args, get_origin

from agnoload.core.checks import number_in
from agnoload.files.locations import Location
from agnoload.planning.inputs.options import Schedule

Arguments = dict[str, Any]

_MAX_BYTES, _MAX_VALUES = 2**24, 2**20
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SLIPS = {
    "\t": "Indent with spaces, and not tabs.",
    "[\u2018\u2019\u201c\u201d]": "Replace the curly quotes with straight ones.",
    r"split: *\w*\[": 'Put a slice in quotes, as in "[:99%]".',
    r"^\s*(//|/\*)": "A comment starts with #.",
}
"""What often breaks a line of YAML, and the fix."""


@dataclass(frozen=True)
class Place:
    """Where a value stands, for errors. The flags of a command have no `file`."""

    file: str = ""
    keys: str = ""

    def __truediv__(self, key: str | int) -> "Place":
        step = f"[{key}]" if isinstance(key, int) else f".{key}"
        return replace(self, keys=(self.keys + step).removeprefix("."))

    def __str__(self) -> str:
        return f"In {self.file}" + f", at {self.keys}" * bool(self.keys)

    def refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self}: {problem}" if self.file else problem) from None

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not self.file:
                raise
            raise ValueError(f"{self}: {error}") from error
        except OSError as error:
            if self.file:
                error.add_note(f"{self}.")
            raise


def read_file(path: Location, only_json: bool = False) -> object:
    """What a YAML or JSON file holds."""
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    place = Place(str(path))
    if len(content) > _MAX_BYTES:
        place.refuse("it has over 16 MiB, so it is no config. Name data under `sources` in one.")
    import yaml

    try:
        # JSON is YAML too, but not if it is indented with tabs.
        with suppress(*[json.JSONDecodeError] * (not only_json)):
            return json.loads(content, object_pairs_hook=_each_key_once)
        text = content.decode(json.detect_encoding(content))
        # Text from a web page is often indented with no-break spaces.
        text = re.sub(r"(?m)^[ \xa0]+", lambda indent: " " * len(indent[0]), text)
        found = [each for each in yaml.load_all(text, _loader()) if each is not None]
        if len(found) > 1:
            raise ValueError(f"`---` divides it into {len(found)} documents. Keep one")
        _check_size(found)
        return found[0] if found else None
    except UnicodeDecodeError:
        place.refuse("it cannot be read as YAML or JSON: it is not UTF-8. Save it as UTF-8.")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = re.sub(r'\s*in "<unicode string>"', "", _without_snippets(error))
        place.refuse(f"it cannot be read as YAML or JSON: {problem}.{_fix_for(error)}")


def _without_snippets(error: Exception) -> str:
    """PyYAML would quote the line, which may hold a credential."""
    if not (mark := getattr(error, "problem_mark", None)):
        return " ".join(str(error).split())
    return f"{getattr(error, 'problem', '')}, in line {mark.line + 1}, column {mark.column + 1}"


def _fix_for(error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    lines = mark.buffer.splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
    fixes = (fix for line in lines[::-1] for slip, fix in _SLIPS.items() if re.search(slip, line))
    return f" {next(fixes, '')}".rstrip()


def _each_key_once(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


@cache
def _loader() -> type:
    """A YAML loader that leaves keys as text, and values too unless there is no doubt."""
    import yaml

    def mapping(loader: Any, node: Any) -> dict[str, object]:
        own: set[str] = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in own:
                problem = f"the key {key.value!r} is given twice"
                problem = problem if isinstance(key, yaml.ScalarNode) else "a key is no name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            own.add(key.value)
        found = {key.value: loader.construct_object(value, True) for key, value in node.value}
        merged = found.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise ValueError("what follows `<<` is no mapping")
            found = other | found
        return found

    loader: Any = type("Loader", (yaml.SafeLoader,), {"yaml_implicit_resolvers": {}})
    plain = {"null": "~|null|Null|NULL|", "bool": "true|false", "int": "0|-?[1-9][0-9]*"}
    for tag, pattern in plain.items():
        loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"), None)
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    return loader  # type: ignore[no-any-return]


def _check_size(found: object) -> None:
    """A few aliases of aliases stand for any number of values."""
    values = [found]
    for value in values:  # This also visits the values that it appends.
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > _MAX_VALUES:
            raise ValueError(f"its aliases make over {_MAX_VALUES:,} values")


def is_list(value: object) -> bool:
    """Whether it is a list of Python's, or of OmegaConf's."""
    return isinstance(value, list | tuple) or type(value).__name__ == "ListConfig"


def section(value: object, place: Place, known: Collection[str] | None = None) -> Arguments:
    """A mapping as a dict, if all its keys are `known`."""
    if not isinstance(value, Mapping | None):
        wanted = "names" if known is None else f"keys among {', '.join(known)}"
        place.refuse(f"there is a {type(value).__name__}. Write a mapping, with {wanted}.")
    found = {str(key): value[key] for key in value} if value else {}
    for key in found if known is not None else ():
        choose(key, known or (), place, "key")
    return found


def choose(name: object, known: Collection[str], place: Place, what: str) -> str:
    if not isinstance(name, str) or name not in known:
        near = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
        guess = f" Did you mean {near[0]!r}?" if near else ""
        place.refuse(f"the {what} {name!r} is unknown.{guess} The {what}s are {', '.join(known)}.")
    return name


Parameters = dict[str, inspect.Parameter]


def parameters_of(function: Callable[..., object], *left_out: str) -> Parameters:
    found = inspect.signature(function, eval_str=False).parameters
    return {n: p for n, p in found.items() if n not in left_out and p.kind is not p.VAR_KEYWORD}


def arguments(value: object, place: Place, known: Parameters, *others: str) -> Arguments:
    """A section as the arguments of a call. The keys in `others` may be there, and are left out."""
    given = section(value, place, [*others, *known])
    for name, parameter in known.items():
        if parameter.default is parameter.empty and given.get(name) is None:
            place.refuse(f"{name} is missing. Add it.")
    return {
        name: converted(given[name], _kinds(known[name].annotation), place / name)
        for name in given
        # A key with no value is one that was not given, unless None has a meaning of its own.
        if name in known
        and (given[name] is not None or type(None) in _kinds(known[name].annotation))
    }


def _kinds(annotation: object) -> set[object]:
    """The types of the single values in an argument, at any depth.

    >>> _kinds(Mapping[str, Sequence[int]] | Literal[False]) == {int, bool}
    True
    """
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return {*map(type, parts)}
    if origin is Callable or not parts:
        return {origin or annotation}
    return set().union(*map(_kinds, parts[1:] if origin in (Mapping, dict) else parts))


def converted(value: object, kinds: set[object], place: Place) -> object:
    """A value with its numbers and truths made from text. The call checks all else.

    >>> converted({"a": "1.5M", "b": ["4e3", "2Ki"]}, {int}, Place())
    {'a': 1500000, 'b': [4000, 2048]}
    """
    if Schedule in kinds and (schedule := _schedule(value, place)):
        return schedule
    if isinstance(value, Mapping):
        return {
            k: converted(v, kinds - {Schedule}, place / k) for k, v in section(value, place).items()
        }
    if is_list(value) and isinstance(value, Sequence):
        return [converted(each, kinds - {Schedule}, place / n) for n, each in enumerate(value)]
    if not isinstance(value, str | int | float):
        return value
    if kinds <= {Callable, type(None)}:
        place.refuse(
            "a function belongs here, and a config runs no code. Pass it from Python, in a dict "
            "that you give to from_config."
        )
    if bool in kinds and str(value).lower() in _TRUTHS:
        return _TRUTHS[str(value).lower()]
    if kinds & {int, float} and not isinstance(value, bool):
        if (number := number_in(str(value))) is not None:
            return number
        if isinstance(value, str) and str not in kinds:
            place.refuse(f"{value!r} is no number. Write one like 4096, 4_096, 4e6, 4M or 4Mi.")
    return str(value) if str in kinds and type(value) is int and int not in kinds else value


def _schedule(value: object, place: Place) -> Schedule | None:
    """The schedule that a budget stands for, unless it is a number, or one for each feature."""
    if isinstance(value, Mapping) and "ramp" in value:
        ramp = section(value, place, ["ramp"])["ramp"]
        given = arguments(ramp, place / "ramp", parameters_of(Schedule.ramp))
        with place.named_in_errors():
            return Schedule.ramp(**given)
    if isinstance(value, Mapping) and {"stages", "unit"} & {*value}:
        given = section(value, place, ["stages", "unit"])
    elif _is_stages(value):
        given = {"stages": value}
    else:
        return None
    if not isinstance(stages := given.pop("stages", None), str):
        budgets = section(stages, place)
        stages = {
            converted(n, {int}, place): converted(v, {int}, place / n) for n, v in budgets.items()
        }
        if len(stages) < len(budgets):
            place.refuse(f"two of the thresholds {list(budgets)} are equal. Remove one.")
    with place.named_in_errors():
        return Schedule(stages, **given)


def _is_stages(value: object) -> bool:
    if isinstance(value, Mapping):
        return len(value) > 0 and all(str(key)[:1].isdigit() for key in value)
    return isinstance(value, str) and ":" in value

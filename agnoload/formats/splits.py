"""Choosing a split. Training and test data are never joined unless the user names both."""

import re
from collections.abc import Sequence
from typing import TypeVar

AnyFile = TypeVar("AnyFile")

USUAL = frozenset({"train", "dev", "valid", "validation", "val", "eval", "test"})


def only_split(available: Sequence[str], where: str) -> str:
    if len(available) != 1:
        raise ValueError(f"{where} has the splits {sorted(available)}. Choose one with split=.")
    return available[0]


def choose_split(available: Sequence[str], split: str | None, where: str) -> str:
    if split is None:
        return only_split(available, where)
    if split not in available:
        raise ValueError(f"{where} has no split {split!r}. Choose one of {sorted(available)}.")
    return split


def refuse_split(split: str | None, where: str) -> None:
    if split is not None:
        raise ValueError(f"split={split!r} was given, but {where} has no splits. Leave it out.")


def files_of_split(folder: object, paths: Sequence[AnyFile], split: str | None) -> list[AnyFile]:
    """The files whose name or subfolder has the split as a word.

    >>> files_of_split("d", ["d/wmt-train-0", "d/wmt-dev-0"], "dev")
    ['d/wmt-dev-0']
    """
    names = {path: str(path).removeprefix(str(folder)) for path in paths}
    usual = {path: USUAL.intersection(re.findall("[a-z]+", names[path].lower())) for path in paths}
    found = sorted(frozenset().union(*usual.values()))
    if split is None:
        if len(set(usual.values())) > 1:
            others = [f", and {path} names none" for path in paths if not usual[path]]
            raise ValueError(
                f"Going by their names, the files in {folder} are not all of one split: there are "
                f"{found}{''.join(others[:1])}. Choose one with split=, or name the files with a "
                "glob."
            )
        return list(paths)
    word = re.compile(f"(?<![A-Za-z]){re.escape(split)}(?![A-Za-z])")
    if chosen := [path for path in paths if word.search(names[path])]:
        return chosen
    raise ValueError(
        f"No file in {folder} has {split!r} in its name (splits found: {found}). "
        "Choose another split, or name the files with a glob."
    )

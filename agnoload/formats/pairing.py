"""Sides that are paired example by example must be read in the same order. This checks that.

Files are read in the order of their names, in which `src_10` comes before `src_2`. Within one
source that does no harm, but beside a side that is in another order it makes wrong pairs.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import permutations, takewhile

from agnoload.core.source import FileOrder

logger = logging.getLogger("agnoload")


def check_pairing(sides: Mapping[str, FileOrder], advice: str) -> None:
    """Refuse sides whose orders may differ. `advice` says how to give an order outright.

    >>> files = FileOrder(["src_1", "src_10", "src_2"])
    >>> check_pairing({"inputs": files, "targets": FileOrder(["tgt"])}, "Pad the numbers.")
    ... # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: 'inputs' and 'targets' may not be in the same order: src_10 is read before src_2...
    """
    for (name, side), (other_name, other) in permutations(sides.items(), 2):
        if doubt := _doubt(side, other):
            raise ValueError(
                f"{name!r} and {other_name!r} may not be in the same order: {doubt}. {advice}"
            )


def _doubt(side: FileOrder, other: FileOrder) -> str | None:
    marks, other_marks = _marks(side.names), _marks(other.names)
    counts, other_counts = list(side.counts or ()), list(other.counts or ())
    same_counts = counts == other_counts or not (counts and other_counts)
    if marks == other_marks and same_counts:
        return None  # The files belong together one by one, so any order will do.
    have_same_numbers = same_counts and _have_same_numbers(marks, other_marks)
    for name, meant in zip(side.names, sorted(side.names, key=_by_number), strict=True):
        if name != meant and not have_same_numbers:
            return f"{name} is read before {meant}, as files are sorted by name"
    if not side.is_as_given:
        doubt = f"the list with {side.names[0]} was given in another order than that of its names"
        if not all(word.isdigit() or not word for mark in marks for word in mark):
            return doubt
        # `glob.glob` gives numbered files in any order, and there sorting is what was meant.
        logger.warning("Files are paired in the order of their numbers, but %s.", doubt)
    if marks != other_marks:  # Do the names, or else the sizes, match in another order?
        for these, those in (marks, other_marks), (counts, other_counts):
            if these != those and sorted(these) == sorted(those):
                at = [this == that for this, that in zip(these, those, strict=True)].index(False)
                return f"{side.names[at]} would be paired with {other.names[at]}"
    if len(marks) == len(other_marks) and same_counts:
        at = [this == that for this, that in zip(marks, other_marks, strict=True)].index(False)
        # If some names do match, each side lacks a file that the other has.
        if {*map(tuple, marks)} & {*map(tuple, other_marks)} and not _is_shift(marks, other_marks):
            return f"{side.names[at]} would be paired with {other.names[at]}"
        if side.names[at] < other.names[at]:  # Each two sides come here in both orders.
            logger.warning(
                "%s is paired with %s, though their names do not match. Check that they belong "
                "together.",
                *(side.names[at], other.names[at]),
            )
    return None


def _have_same_numbers(marks: list[list[str]], others: list[list[str]]) -> bool:
    """Whether numbers alone tell the files apart, and both sides have them in the same order.

    >>> _have_same_numbers([["10", "de"], ["2", "fr"]], [["10"], ["2"]])
    True
    """
    these, those = (
        [tuple(word for word in mark if f"0{word}".isdecimal()) for mark in side]
        for side in (marks, others)
    )
    return these == those and len(set(these)) == len(these)


def _is_shift(marks: list[list[str]], others: list[list[str]]) -> bool:
    """Whether two sides only start to count from different numbers, such as 0 and 1."""
    if not all(len(mark) == 1 and f"0{mark[0]}".isdecimal() for mark in marks + others):
        return False
    return len({int(f"0{a}") - int(f"0{b}") for (a,), (b,) in zip(marks, others, strict=True)}) == 1


def _by_number(name: str) -> str:
    """A sort key under which runs of digits compare as numbers."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(32), name)


def _marks(names: Sequence[str]) -> list[list[str]]:
    """What tells each file from the others of its side: the words of its name that vary.

    >>> _marks(["de/news.7.bin", "de/wiki.10.bin"])
    [['news', '7'], ['wiki', '10']]
    """
    words = [[w.lstrip("0") for w in re.findall(r"\d+|[^\W\d_]+", name)] for name in names]
    head = _shared_start(words)
    tail = _shared_start([each[head:][::-1] for each in words])
    return [each[head : len(each) - tail] for each in words]


def _shared_start(lists: Sequence[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))

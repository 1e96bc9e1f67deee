"""Sides that are paired example by example must be read in the same order. This checks that.

Files are read in the order of their names, in which `src_10` comes before `src_2`. Within one
source that does no harm, but beside a side that is in another order it makes wrong pairs.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, permutations, takewhile

from agnoload.core.source import FileOrder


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
    is_cut_alike = len(marks) == len(other_marks) and (
        counts == other_counts or not (counts and other_counts)
    )
    if is_cut_alike and _match(marks, other_marks):
        return None  # The files belong together one by one, so any order will do.
    for name, meant in zip(side.names, sorted(side.names, key=_by_number), strict=True):
        if name != meant:
            return f"{name} is read before {meant}, as files are sorted by name"
    if not side.is_as_given:
        return f"the list with {side.names[0]} was given in another order than that of its names"
    if marks == other_marks:
        return None
    for these, those in (marks, other_marks), (counts, other_counts):
        # Files of equal sizes with other names, or names or sizes that match in another order.
        if these != those and (is_cut_alike or sorted(these) == sorted(those)):
            at = [this == that for this, that in zip(these, those, strict=True)].index(False)
            return f"{side.names[at]} would be paired with {other.names[at]}"
    return None


def _match(marks: list[list[str]], others: list[list[str]]) -> bool:
    """Whether the names match one by one. Words that only one side has, such as "de", may differ.

    >>> _match([["10", "de"], ["2", "fr"]], [["10"], ["2"]]), _match([["1"], ["2"]], [["2"], ["3"]])
    (True, False)
    """
    shared = set(chain(*marks)) & set(chain(*others))
    these, those = (
        [tuple(dict.fromkeys(w for w in mark if w in shared or not w.isalpha())) for mark in side]
        for side in (marks, others)
    )
    return marks == others or (these == those and all(these) and len(set(these)) == len(these))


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

"""Example lengths as users pass them, checked."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

LengthsLike = ArrayLike | Mapping[str, ArrayLike]
Integers = NDArray[np.integer]
Columns = dict[str, Integers]

# This limit keeps a length times a count of examples within int64.
LONGEST = 2**31 - 1
_LONGEST_FILE = 2**44  # `chunk` only adds lengths up, and takes whole files as examples.
_BLOCK = 1 << 17


@dataclass(frozen=True)
class SourceSizes:
    """All that `fixed` keeps of its sources.

    Attributes:
        features: the one feature of its steps.
        sizes: the examples of each source.
        amounts: each source's tokens or examples, whichever a mixture's shares are of.
        digest: a hash of those.
    """

    features: tuple[str, ...]
    sizes: tuple[int, ...]
    amounts: tuple[int, ...]
    digest: str


def check_lengths(lengths: LengthsLike) -> Columns:
    """One integer array for each feature, sorted by name so that dict order changes no plan.

    Arrays are not copied: a billion lengths may be a memory map.
    """
    named = lengths if isinstance(lengths, Mapping) else {"tokens": lengths}
    if not named:
        raise ValueError("lengths={} has no features. Pass {feature: lengths}, or one array.")
    if unnamed := [name for name in named if not isinstance(name, str)]:
        raise ValueError(f"The feature name {unnamed[0]!r} is not text. Name features with str.")
    columns = {name: _column(name, named[name]) for name in sorted(named)}
    sizes = {name: len(column) for name, column in columns.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"The features have different numbers of examples: {sizes}. "
            "Pass one length for every example in each."
        )
    return columns


def size_of(columns: Columns) -> int:
    """The number of examples."""
    return len(next(iter(columns.values())))


def digest_lengths(sources: Sequence[Columns]) -> str:
    """A hash of all lengths in data set order. It does not depend on their dtype.

    States hold this hash, so it must never change.
    """
    edges = np.cumsum([0, *map(size_of, sources)], dtype=np.int64)
    whole = hashlib.sha256(repr(edges.tolist()).encode())
    for columns in sources:
        longest = [int(column.max()) for column in columns.values()]
        part = hashlib.sha256(repr([length + 1 for length in longest]).encode())
        for column, length in zip(columns.values(), longest, strict=True):
            narrow = np.min_scalar_type(length).newbyteorder("<")
            for first in range(0, len(column), _BLOCK):
                part.update(column[first : first + _BLOCK].astype(narrow).data)
        whole.update(part.digest())
    return whole.hexdigest()[:32]


def _column(name: str, values: ArrayLike) -> Integers:
    if hasattr(type(values), "lengths"):  # Turning a source into an array would read all of it.
        raise ValueError(
            f"Got a {type(values).__name__}, which is a source, where its lengths belong. "
            "Pass source.lengths here, and the source itself to Batches."
        )
    try:
        column = np.asarray(values)
    except ValueError:
        column = None
    if column is None or column.ndim != 1:
        found = "uneven sequences" if column is None else f"shape {column.shape}"
        if column is not None and column.dtype == object:
            found = f"a {type(values).__name__}"
        raise ValueError(
            f"The lengths of {name!r} must be one integer for each example, but got {found}. "
            "Pass source.lengths, a flat array, or {feature: flat array}."
        )
    if not len(column):
        raise ValueError(f"The lengths of {name!r} hold no examples. A plan needs at least one.")
    if column.dtype.kind not in "iu":
        raise ValueError(_not_integers(name, column))
    for example in (int(column.argmin()), int(column.argmax())):
        if not 0 <= int(column[example]) <= _LONGEST_FILE:
            raise out_of_range(name, column, example)
    return column


def out_of_range(name: str, column: Integers, example: int) -> ValueError:
    return ValueError(
        f"Example {example} has length {column[example]} in {name!r}, but lengths run from 0 to "
        f"{LONGEST:,}, or for chunk to {_LONGEST_FILE:,}, and cannot be negative. Check how it was "
        "measured. Concatenated files are planned with chunk."
    )


def _not_integers(name: str, column: NDArray[Any]) -> str:
    example = 0
    if column.dtype.kind == "f":
        example = int(np.argmax(~np.isfinite(column) | (column != np.floor(column))))
    return (
        f"The lengths of {name!r} are {column.dtype}, not integers (example {example} is "
        f"{column[example]}). Count tokens or frames, remove any NaN, and use .astype(int)."
    )

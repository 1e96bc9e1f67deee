"""The only work a plan does for every example: count the lengths, and sort the ids by them."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.planning.inputs.lengths import Columns, LengthsLike, check_lengths
from agnoload.planning.inputs.mixture import Mixture
from agnoload.ragged import Ints, offsets_of, ranges

# Small enough that a chunk's temporaries stay in cache, and memory flat at any size.
_CHUNK_BITS = 17
_CHUNK = 1 << _CHUNK_BITS
_LARGEST_TABLE = 1 << 23

Order = NDArray[np.integer[Any]]


@dataclass(frozen=True, eq=False)
class Census:
    """Examples grouped into classes: those of one source with the same lengths."""

    features: tuple[str, ...]
    sizes: Ints  # [classes, features], in lexicographic order within a source
    counts: Ints  # [classes]
    source: Ints  # [classes]
    order: Order  # example ids, by class and ascending within one
    digest: str  # of the lengths in data set order, whatever their dtype

    @property
    def firsts(self) -> Ints:
        """Where each class starts in `order`."""
        return offsets_of(self.counts)[:-1]


def take_census(lengths: LengthsLike | Mixture) -> Census:
    sources = _sources(lengths)
    edges = offsets_of(np.array([len(next(iter(columns.values()))) for columns in sources]))
    order = np.empty(edges[-1], np.uint32 if edges[-1] <= 2**32 else np.int64)
    tables, digest = [], hashlib.sha256(repr(edges.tolist()).encode())
    for columns, first, end in zip(sources, edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        coder = _Coder(list(columns.values()))
        digest.update(coder.digest())
        codes, counts, class_of = _count(coder)
        _sort(coder, class_of, counts, order[first:end], first)
        tables.append((coder.decode(codes), counts))
    sizes, counts = map(np.concatenate, zip(*tables, strict=True))
    source = np.repeat(np.arange(len(tables)), [len(table) for table, _ in tables])
    return Census(tuple(sources[0]), sizes, counts, source, order, digest.hexdigest()[:32])


def _sources(lengths: LengthsLike | Mixture) -> list[Columns]:
    if not isinstance(lengths, Mixture):
        return [check_lengths(lengths)]
    sources = []
    for name, source in lengths.sources.items():
        if isinstance(source, int):
            raise ValueError(
                f"The source {name!r} is only a number of examples ({source}), which suits "
                "`fixed`. Give `mix` its lengths."
            )
        sources.append(source)
    return sources


class _Coder:
    """Turns the lengths of an example into one value that sorts as they do."""

    def __init__(self, columns: Sequence[NDArray[np.integer[Any]]]) -> None:
        self.columns = columns
        self.size = len(columns[0])
        self.bases = [int(column.max()) + 1 for column in columns]
        self.span = math.prod(self.bases)

    def chunks(self) -> Iterator[NDArray[Any]]:
        for first in range(0, self.size, _CHUNK):
            parts = [column[first : first + _CHUNK] for column in self.columns]
            if self.span >= 2**63:
                # Big-endian bytes sort like the numbers they spell, at any width.
                table = np.stack([part.astype(np.uint32) for part in parts], axis=1).astype(">u4")
                yield table.view(f"V{4 * len(parts)}").ravel()
                continue
            codes = parts[0].astype(np.int64)
            for part, base in zip(parts[1:], self.bases[1:], strict=True):
                codes *= base
                np.add(codes, part, out=codes, dtype=np.int64, casting="unsafe")
            yield codes

    def decode(self, codes: NDArray[Any]) -> Ints:
        if self.span >= 2**63:
            return codes.view(">u4").reshape(len(codes), -1).astype(np.int64)
        places = [math.prod(self.bases[k + 1 :]) for k in range(len(self.bases))]
        sizes: Ints = codes[:, None] // np.array(places) % np.array(self.bases)
        return sizes

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.bases).encode())
        for column, base in zip(self.columns, self.bases, strict=True):
            narrow = np.min_scalar_type(base - 1).newbyteorder("<")
            for first in range(0, self.size, _CHUNK):
                digest.update(column[first : first + _CHUNK].astype(narrow).data)
        return digest.digest()


_ClassOf = Callable[[NDArray[Any]], NDArray[np.integer[Any]]]


def _count(coder: _Coder) -> tuple[NDArray[Any], Ints, _ClassOf]:
    """The distinct codes, how often each occurs, and a function from codes to their ranks."""
    if coder.span <= min(_LARGEST_TABLE, 16 * coder.size):
        table = np.zeros(coder.span, np.int64)
        for codes in coder.chunks():
            np.add.at(table, codes, 1)
        found = np.flatnonzero(table)
        ranks = np.zeros(coder.span, np.uint32)
        ranks[found] = np.arange(len(found))
        return found, table[found], ranks.take
    parts: list[tuple[NDArray[Any], Ints]] = []
    for codes in coder.chunks():
        parts.append(np.unique(codes, return_counts=True))
        # Merging only when the backlog has doubled keeps both time and memory linear.
        if sum(len(counts) for _, counts in parts) > 2 * len(parts[0][1]):
            parts = [merge_counts(parts)]
    found, counts = merge_counts(parts)
    return found, counts, found.searchsorted


def merge_counts(parts: Sequence[tuple[NDArray[Any], Ints]]) -> tuple[NDArray[Any], Ints]:
    """From pairs of values and their counts, the distinct values and the sum for each."""
    codes, counts = map(np.concatenate, zip(*parts, strict=True))
    found, place = np.unique(codes, return_inverse=True)
    merged = np.zeros(len(found), np.int64)
    np.add.at(merged, place, counts)
    return found, merged


def _sort(
    coder: _Coder, class_of: _ClassOf, counts: Ints, order: NDArray[Any], first_id: int
) -> None:
    """A counting sort into `order`, a chunk at a time."""
    free = offsets_of(counts)[:-1]
    word = np.uint32 if len(counts) << _CHUNK_BITS <= 2**32 else np.uint64
    within = np.arange(min(_CHUNK, coder.size), dtype=word)
    for number, codes in enumerate(coder.chunks()):
        # Class and position share one word: all words differ, so any sort is a stable one,
        # and sorting values is several times faster than argsort.
        words: NDArray[Any] = class_of(codes).astype(word, copy=False)
        words <<= word(_CHUNK_BITS)
        words |= within[: len(words)]
        words.sort()
        classes = words >> word(_CHUNK_BITS)
        starts = np.concatenate([[0], np.flatnonzero(classes[1:] != classes[:-1]) + 1])
        runs, present = np.diff(starts, append=len(words)), classes[starts]
        words &= word(_CHUNK - 1)
        ids = words.astype(order.dtype, copy=False)
        ids += order.dtype.type(first_id + number * _CHUNK)
        order[ranges(free[present], runs)] = ids
        free[present] += runs

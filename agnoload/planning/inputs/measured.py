"""What a planner keeps of the lengths. Making it is the only work done for every example."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints, offsets_of, ranges
from agnoload.planning.inputs.lengths import (
    LONGEST,
    Integers,
    LengthsLike,
    digest_lengths,
    out_of_range,
    size_of,
)
from agnoload.planning.inputs.mixture import Mixture, columns_by_source

# Examples are handled in blocks that are small enough to stay in the processor's cache. That also
# keeps the memory for temporary arrays the same at any size.
_BLOCK_BITS = 17
_BLOCK = 1 << _BLOCK_BITS
_LARGEST_TABLE = 1 << 23

ExampleIds = Integers
# An int64 for each example or, where that is too narrow, a string of bytes.
_Codes = NDArray[Any]


@dataclass(frozen=True, eq=False)
class LengthHistogram:
    """The examples of a data set, sorted into *bins*: those of one source with the same lengths.

    Attributes:
        features: the names of the features, sorted.
        lengths: [bins, features]. Bins are sorted by source, and then by these.
        counts: the number of examples in each bin.
        source: the source of each bin.
        order: all example ids, bin after bin, and ascending within a bin.
        digest: a hash of the lengths in data set order, whatever their dtype was.
    """

    features: tuple[str, ...]
    lengths: Ints
    counts: Ints
    source: Ints
    order: ExampleIds
    digest: str

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of examples in each source."""
        firsts = np.flatnonzero(np.diff(self.source, prepend=-1))
        return tuple(np.add.reduceat(self.counts, firsts).tolist())


def measure(lengths: LengthsLike | Mixture) -> LengthHistogram:
    """Count the lengths, and sort the example ids by them.

    >>> histogram = measure([7, 2, 7, 5])
    >>> histogram.lengths.ravel(), histogram.counts, histogram.order.tolist()
    (array([2, 5, 7]), array([1, 1, 2]), [1, 3, 0, 2])
    """
    sources = columns_by_source(lengths)
    edges = offsets_of(np.array([size_of(columns) for columns in sources]))
    order = np.empty(edges[-1], np.uint32 if edges[-1] <= 2**32 else np.int64)
    bins = []
    for columns, first, end in zip(sources, edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        coder = _Coder(list(columns.values()))
        for (name, column), base in zip(columns.items(), coder.bases, strict=True):
            if base > LONGEST + 1:
                raise out_of_range(name, column, int(column.argmax()))
        codes, counts, bin_of = _count(coder)
        _sort(coder, bin_of, counts, order[first:end], first)
        bins.append((coder.decode(codes), counts))
    bin_lengths, counts = map(np.concatenate, zip(*bins, strict=True))
    return LengthHistogram(
        features=tuple(sources[0]),
        lengths=bin_lengths,
        counts=counts,
        source=np.repeat(np.arange(len(bins)), [len(each) for _, each in bins]),
        order=order,
        digest=digest_lengths(sources),
    )


class _Coder:
    """Turns the lengths of an example into one *code*, a value that sorts as they do."""

    def __init__(self, columns: Sequence[Integers]) -> None:
        self.columns = columns
        self.size = len(columns[0])
        self.bases = [int(column.max()) + 1 for column in columns]
        self.span = math.prod(self.bases)

    def blocks(self) -> Iterator[_Codes]:
        """The codes of all examples, a block at a time."""
        for first in range(0, self.size, _BLOCK):
            parts = [column[first : first + _BLOCK] for column in self.columns]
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

    def decode(self, codes: _Codes) -> Ints:
        if self.span >= 2**63:
            return codes.view(">u4").reshape(len(codes), -1).astype(np.int64)
        places = [math.prod(self.bases[k + 1 :]) for k in range(len(self.bases))]
        sizes: Ints = codes[:, None] // np.array(places) % np.array(self.bases)
        return sizes


_BinOf = Callable[[_Codes], Integers]


def _count(coder: _Coder) -> tuple[_Codes, Ints, _BinOf]:
    """The distinct codes, how often each occurs, and a function from codes to their bins."""
    if coder.span <= min(_LARGEST_TABLE, 16 * coder.size):
        table = np.zeros(coder.span, np.int64)
        for codes in coder.blocks():
            np.add.at(table, codes, 1)
        found = np.flatnonzero(table)
        ranks = np.zeros(coder.span, np.uint32)
        ranks[found] = np.arange(len(found))
        return found, table[found], ranks.take
    parts: list[tuple[_Codes, Ints]] = []
    for codes in coder.blocks():
        parts.append(np.unique(codes, return_counts=True))
        # Merging only when the backlog has doubled keeps both time and memory linear.
        if sum(len(counts) for _, counts in parts) > 2 * len(parts[0][1]):
            parts = [merge_counts(parts)]
    found, counts = merge_counts(parts)
    return found, counts, found.searchsorted


def merge_counts(parts: Sequence[tuple[_Codes, Ints]]) -> tuple[_Codes, Ints]:
    """Join several pairs of values and their counts into one pair with distinct values."""
    codes, counts = map(np.concatenate, zip(*parts, strict=True))
    found, place = np.unique(codes, return_inverse=True)
    merged = np.zeros(len(found), np.int64)
    np.add.at(merged, place, counts)
    return found, merged


def _sort(coder: _Coder, bin_of: _BinOf, counts: Ints, order: ExampleIds, first_id: int) -> None:
    """Fill `order` with the example ids by a counting sort, a block at a time."""
    free = offsets_of(counts)[:-1]
    word = np.uint32 if len(counts) << _BLOCK_BITS <= 2**32 else np.uint64
    within = np.arange(min(_BLOCK, coder.size), dtype=word)
    for number, codes in enumerate(coder.blocks()):
        # An example's bin and its position share one word. All words then differ, so any sort
        # is a stable one, and sorting values is several times faster than argsort.
        words: _Codes = bin_of(codes).astype(word, copy=False)
        words <<= word(_BLOCK_BITS)
        words |= within[: len(words)]
        words.sort()
        bins = words >> word(_BLOCK_BITS)
        starts = np.concatenate([[0], np.flatnonzero(bins[1:] != bins[:-1]) + 1])
        runs, present = np.diff(starts, append=len(words)), bins[starts]
        words &= word(_BLOCK - 1)
        ids = words.astype(order.dtype, copy=False)
        ids += order.dtype.type(first_id + number * _BLOCK)
        order[ranges(free[present], runs)] = ids
        free[present] += runs


@dataclass(frozen=True, eq=False)
class Documents:
    """The documents of some sources, in stored order.

    Attributes:
        features: the names of the features, which all have the same lengths.
        token_edges: document k is the tokens from `token_edges[k]` up to `token_edges[k + 1]`.
        source_edges: source k is the documents from `source_edges[k]` up to `source_edges[k + 1]`.
        empty: the number of documents without a token in each source.
        extremes: for each source, the ids of its longest document and of its shortest.
        digest: a hash of the lengths.
    """

    features: tuple[str, ...]
    token_edges: Ints
    source_edges: Ints
    empty: Ints
    extremes: Ints
    digest: str

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of documents in each source."""
        return tuple(np.diff(self.source_edges).tolist())

    @property
    def tokens(self) -> Ints:
        """The number of tokens in each source."""
        return np.diff(self.token_edges[self.source_edges])

    def most_in_window(self, source: int, window: int) -> int:
        """The most documents that `window` tokens in a row can touch in a source, also where its
        end is followed by its start.

        >>> lay_end_to_end([1, 9, 2, 9, 1]).most_in_window(0, window=4)
        4
        """
        edges = self.token_edges[self.source_edges[source] : self.source_edges[source + 1] + 1]
        total = int(edges[-1] - edges[0])
        if total <= window:
            return (window // total + 1) * (len(edges) - 1 - int(self.empty[source])) + 1
        ending = edges[edges.searchsorted(edges[-1] - window) : -1]
        most = _most_within(
            np.append(ending, edges[: edges.searchsorted(edges[0] + window)] + total), window, 1
        )
        for first in range(0, len(edges), _BLOCK):
            last = edges[first : first + _BLOCK][-1]
            most = _most_within(edges[first : edges.searchsorted(last + window)], window, most)
        return most


def _most_within(edges: Ints, window: int, known: int) -> int:
    """The most documents that a window touches among these edges, if that is more than `known`."""

    def is_beaten(edges: Ints) -> bool:
        # A window touches one more document than the edges that lie strictly inside it.
        return bool(
            (edges[known - 1 :] - edges[: max(len(edges) - known + 1, 0)] < window - 1).any()
        )

    if not is_beaten(edges):
        return known
    edges = edges[np.append(True, edges[1:] != edges[:-1])]  # Empty documents do not count.
    if not is_beaten(edges):
        return known
    return int((edges.searchsorted(edges + window - 1) - np.arange(len(edges))).max()) + 1


def lay_end_to_end(lengths: LengthsLike | Mixture) -> Documents:
    """Add up the lengths. It takes 8 bytes a document, and no sort.

    >>> lay_end_to_end([3, 0, 2]).token_edges
    array([0, 3, 3, 5])
    """
    sources = columns_by_source(lengths)
    source_edges = offsets_of(np.array([size_of(columns) for columns in sources]))
    token_edges, empty, extremes = np.zeros(source_edges[-1] + 1, np.int64), [], []
    for columns, first in zip(sources, source_edges[:-1].tolist(), strict=True):
        (name, column), *others = columns.items()
        for other, values in others:
            if not np.array_equal(column, values):
                raise ValueError(
                    f"chunk joins one sequence an example, but {name!r} and {other!r} differ in "
                    f"length. Pass one feature, as {{{name!r}: lengths[{name!r}]}}; those aligned "
                    "with it are cut along. For pairs, use pack."
                )
        for start in range(0, len(column), _BLOCK):
            block = column[start : start + _BLOCK]
            sums = token_edges[first + start :][: len(block) + 1]
            sums[1:] = block
            np.cumsum(sums, out=sums)
            if sums[-1] > 2**60:
                raise ValueError("The data have more tokens than a plan can count. Check them.")
        empty.append(len(column) - np.count_nonzero(column))
        extremes.append([first + column.argmax(), first + column.argmin()])
    return Documents(
        features=tuple(sources[0]),
        token_edges=token_edges,
        source_edges=source_edges,
        empty=np.array(empty, np.int64),
        extremes=np.array(extremes, np.int64),
        digest=digest_lengths(sources),
    )

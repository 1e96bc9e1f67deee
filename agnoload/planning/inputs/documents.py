"""Documents laid end to end: all that `chunk` keeps of their lengths."""

from dataclasses import dataclass

import numpy as np

from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.inputs.lengths import LengthsLike, digest_lengths, size_of
from agnoload.planning.inputs.mixture import Mixture, columns_by_source

_BLOCK = 1 << 16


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

"""`bos=` and `eos=`: ids that are added to each example as it is read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agnoload.core.checks import PerFeature
from agnoload.core.ragged import Column, Ints, Ragged
from agnoload.extents import Extent
from agnoload.sources.cache import digest
from agnoload.sources.concatenation import dtypes_of, read_many
from agnoload.sources.growing import Growth
from agnoload.sources.lazy_lengths import LazyLengths
from agnoload.sources.separator_rules import Rule, rules_for
from agnoload.sources.source import (
    ByFeature,
    ColumnSource,
    Example,
    Lengths,
    Source,
    as_ragged,
    check_ranges,
)

LONGEST = 2**31 - 1


def with_separators(source: Source, bos: PerFeature | None, eos: PerFeature | None) -> Source:
    """Add the ids to a source. The result reads by column if the source does."""
    if (bos is None and eos is None) or not len(source):
        return source
    kind = ColumnSeparated if isinstance(source, ColumnSource) else Separated
    return kind(source, rules_for(source, bos, eos))


class Separated(LazyLengths):
    """The examples of an inner source, each with an id before it, after it, or both."""

    def __init__(self, inner: Source, rules: Mapping[str, Rule]) -> None:
        self._inner = inner
        self._growths = {name: Growth(name, rule) for name, rule in rules.items()}

    def __repr__(self) -> str:
        return f"Separated({self._inner!r})"

    def __len__(self) -> int:
        return len(self._inner)

    def _find_lengths(self) -> Lengths:
        lengths = dict(self._inner.lengths)
        for name in lengths.keys() & self._growths.keys():
            added = self._growths[name].rule.added
            if int(lengths[name].max()) + added > LONGEST:
                raise ValueError(f"With bos= and eos=, an example passes {LONGEST:,} tokens.")
            lengths[name] = np.add(lengths[name], added, dtype=np.int32, casting="unsafe")
        return lengths

    @property
    def aligned(self) -> Mapping[str, str]:
        return self._inner.aligned

    @property
    def loss_masks(self) -> Mapping[str, str]:
        return self._inner.loss_masks

    @property
    def identity(self) -> str | None:
        ids = [(each.rule.bos, each.rule.eos) for each in self._growths.values()]
        return self._inner.identity and digest(self._inner.identity, ids)

    @property
    def is_remote(self) -> bool:
        return self._inner.is_remote

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any] | None]:
        grown = {name: each.rule.dtype for name, each in self._growths.items()}
        return {**dtypes_of(self._inner), **grown}

    def sample(self) -> Example:
        return self._separate(self._inner.sample())

    def read(self, index: int) -> Example:
        return self._separate(self._inner.read(index))

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        return list(map(self._separate, read_many(self._inner, indices)))

    def __iter__(self) -> Iterator[Example]:
        return map(self._separate, self._inner)

    def will_read(self, indices: Ints) -> None:
        self._inner.will_read(indices)

    def _separate(self, example: Example) -> Example:
        grown = {n: each.whole(Ragged.of([example[n]])) for n, each in self._growths.items()}
        return {**example, **{name: column.values for name, column in grown.items()}}


class ColumnSeparated(Separated, ColumnSource):
    """Adds the ids to a whole batch in a few NumPy calls."""

    _inner: ColumnSource

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        return self.read_ranges(indices, {}, {}, features)

    def read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column]:
        inner_starts, inner_lengths, whole = self._inner_ranges(indices, starts, lengths)
        columns = dict(self._inner.read_ranges(indices, inner_starts, inner_lengths, features))
        for name in columns.keys() & self._growths.keys():
            column, growth = as_ragged(columns[name]), self._growths[name]
            if name in starts:
                columns[name] = growth.part(column, starts[name], lengths[name], whole[name])
            else:
                columns[name] = growth.whole(column)
        return columns

    def extents(self, feature: str) -> list[Extent] | None:
        extents = self._inner.extents(feature)
        if extents is None or feature not in self._growths:
            return extents
        if any(extent.finish for extent in extents):
            return None
        return [extent._replace(finish=self._growths[feature]) for extent in extents]

    def will_read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> None:
        inner_starts, inner_lengths, _ = self._inner_ranges(indices, starts, lengths)
        self._inner.will_read_ranges(indices, inner_starts, inner_lengths, features)

    def _inner_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature
    ) -> tuple[ByFeature, ByFeature, ByFeature]:
        """The starts and lengths to ask of the inner source, and its examples' whole lengths."""
        inner_starts, inner_lengths, whole = dict(starts), dict(lengths), {}
        for name in starts.keys() & self._growths.keys():
            growth, measured = self._growths[name], self._inner.aligned.get(name, name)
            whole[name] = self._inner.lengths[measured][indices].astype(np.int64)
            check_ranges(whole[name] + growth.rule.added, starts[name], lengths[name], name)
            inner_starts[name], inner_lengths[name] = growth.inner_range(
                starts[name], lengths[name], whole[name]
            )
        return inner_starts, inner_lengths, whole

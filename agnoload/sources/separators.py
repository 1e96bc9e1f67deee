"""`bos=` and `eos=`: ids that are added to each example as it is read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agnoload.checks import PerFeature
from agnoload.ragged import Column, Ints, Ragged, offsets_of, ranges
from agnoload.sources.cache import digest
from agnoload.sources.concatenation import dtypes_of, read_many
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
from agnoload.sources.token_file import LONGEST


def with_separators(source: Source, bos: PerFeature | None, eos: PerFeature | None) -> Source:
    """Add the ids to a source. The result reads by column if the source does."""
    if (bos is None and eos is None) or not len(source):
        return source
    kind = ColumnSeparated if isinstance(source, ColumnSource) else Separated
    return kind(source, rules_for(source, bos, eos))


class Separated(LazyLengths):
    """The examples of an inner source, each with an id before it, after it, or both."""

    def __init__(self, inner: Source, rules: Mapping[str, Rule]) -> None:
        self._inner, self._rules = inner, rules

    def __repr__(self) -> str:
        return f"Separated({self._inner!r})"

    def __len__(self) -> int:
        return len(self._inner)

    def _find_lengths(self) -> Lengths:
        lengths = dict(self._inner.lengths)
        for name in lengths.keys() & self._rules.keys():
            added = self._rules[name].added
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
        ids = [(rule.bos, rule.eos) for rule in self._rules.values()]
        return self._inner.identity and digest(self._inner.identity, ids)

    @property
    def is_remote(self) -> bool:
        return self._inner.is_remote

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any] | None]:
        return {**dtypes_of(self._inner), **{n: rule.dtype for n, rule in self._rules.items()}}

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
        grown = {name: self._whole(name, Ragged.of([example[name]])) for name in self._rules}
        return {**example, **{name: column.values for name, column in grown.items()}}

    def _whole(self, name: str, column: Ragged) -> Ragged:
        """Add the separators to whole sequences."""
        lengths = column.lengths + self._rules[name].added
        return self._filled(name, column, np.zeros_like(lengths), lengths, column.lengths)

    def _filled(
        self, name: str, column: Ragged, starts: Ints, lengths: Ints, whole: Ints
    ) -> Ragged:
        """Build the ranges `starts` and `lengths`, which are counted with the separators.

        `column` holds the inner tokens that `_inner_range` names, of examples that are `whole`
        tokens long. One gather copies them and leaves a place for each separator, in which it
        puts the neighbouring value. The rule then says what stands there.
        """
        rule = self._rules[name]
        shift, offsets = int(rule.bos is not None), offsets_of(lengths)
        inner_starts, _ = _inner_range(starts, lengths, whole, shift)
        places = ranges(column.starts + (starts - shift - inner_starts), lengths)
        has_bos = (starts < shift) & (lengths > 0)
        has_eos = (starts + lengths > whole + shift) & (lengths > 0)
        places[offsets[:-1][has_bos]] += 1
        places[offsets[1:][has_eos] - 1] -= 1
        inner = column.values
        if not len(inner):  # All the examples are empty.
            inner = np.zeros((1, *inner.shape[1:]), inner.dtype)
        values = inner.take(places, axis=0, mode="clip")
        values = values.astype(np.promote_types(values.dtype, rule.dtype), copy=False)
        for has, edges, at_end in (has_bos, offsets[:-1], False), (has_eos, offsets[1:] - 1, True):
            if has.any():
                values[edges[has & (whole == 0)]] = rule.role == "attention"  # No neighbour.
                values[edges[has]] = rule.values(values[edges[has]], name, at_end=at_end)
        return Ragged(values, offsets[:-1], lengths)


def _inner_range(starts: Ints, lengths: Ints, whole: Ints, shift: int) -> tuple[Ints, Ints]:
    """The inner tokens that a range needs. A separator by itself still needs its neighbour.

    >>> _inner_range(np.array([0, 2, 6]), np.array([3, 3, 1]), np.array([5, 5, 5]), shift=1)
    (array([0, 1, 4]), array([2, 3, 1]))
    """
    first = np.maximum(np.minimum(starts - shift, whole - 1), 0)
    stop = np.minimum(np.maximum(starts + lengths - shift, 1), whole)
    return first, np.where(lengths > 0, stop - first, 0)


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
        for name in columns.keys() & self._rules.keys():
            column = as_ragged(columns[name])
            if name in starts:
                columns[name] = self._filled(name, column, starts[name], lengths[name], whole[name])
            else:
                columns[name] = self._whole(name, column)
        return columns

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
        for name in starts.keys() & self._rules.keys():
            rule, measured = self._rules[name], self._inner.aligned.get(name, name)
            whole[name] = self._inner.lengths[measured][indices].astype(np.int64)
            check_ranges(whole[name] + rule.added, starts[name], lengths[name], name)
            inner_starts[name], inner_lengths[name] = _inner_range(
                starts[name], lengths[name], whole[name], shift=int(rule.bos is not None)
            )
        return inner_starts, inner_lengths, whole

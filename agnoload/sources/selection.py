"""Features chosen from sources, renamed, and put side by side."""

import logging
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from agnoload.core.ragged import Column, Ints
from agnoload.extents import Extent
from agnoload.sources.cache import digest
from agnoload.sources.concatenation import dtypes_of, read_many
from agnoload.sources.features import Names, no_sequences, resolve
from agnoload.sources.source import ByFeature, ColumnSource, Example, Lengths, Source

logger = logging.getLogger("agnoload")


class Selection(Source):
    """Example i holds the named features of example i of each of some equally long sources."""

    def __init__(self, parts: Sequence[tuple[Source, Names]]) -> None:
        self._parts = parts

    def __repr__(self) -> str:
        return f"Selection({', '.join(f'{list(names)} of {of!r}' for of, names in self._parts)})"

    def __len__(self) -> int:
        return len(self._parts[0][0])

    def _join(self, *examples: Example) -> Example:
        return {
            new: example[old]
            for example, (_, names) in zip(examples, self._parts, strict=True)
            for new, old in names.items()
        }

    def read(self, index: int) -> Example:
        return self._join(*[source.read(index) for source, _ in self._parts])

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        return list(map(self._join, *[read_many(source, indices) for source, _ in self._parts]))

    def __iter__(self) -> Iterator[Example]:
        return map(self._join, *(source for source, _ in self._parts))

    def sample(self) -> Example:
        return self._join(*[source.sample() for source, _ in self._parts])

    @property
    def aligned(self) -> Mapping[str, str]:
        aligned = {}
        for source, names in self._parts:
            aligned.update(_renamed(source.aligned, names))
        return aligned

    @property
    def loss_masks(self) -> Mapping[str, str]:
        masks = {}
        for source, _ in self._parts:
            if source.loss_masks:
                # A mask and its tokens may have been chosen as two sides, from the same data.
                same = [
                    names
                    for other, names in self._parts
                    if other is source or (source.identity and other.identity == source.identity)
                ]
                masks.update(_renamed(source.loss_masks, dict(ChainMap(*same))))
        return masks

    @property
    def identity(self) -> str | None:
        chosen = [(source.identity, list(names.values())) for source, names in self._parts]
        return digest(chosen) if all(identity for identity, _ in chosen) else None

    @property
    def is_remote(self) -> bool:
        return any(source.is_remote for source, _ in self._parts)

    @property
    def lengths(self) -> Lengths:
        lengths, aligned = {}, self.aligned
        for source, names in self._parts:
            known = source.lengths
            for new, old in names.items():
                # A mask that is kept without its tokens has their lengths as its own.
                measured = source.aligned.get(old, old)
                if new not in aligned and measured in known:
                    lengths[new] = known[measured]
        if not lengths:
            raise no_sequences("The selection", [new for _, names in self._parts for new in names])
        return lengths

    def extents(self, feature: str) -> list[Extent] | None:
        for source, names in self._parts:
            if feature in names:
                return source.extents(names[feature])
        return None

    def will_read(self, indices: Ints) -> None:
        for source, _ in self._parts:
            source.will_read(indices)

    def will_read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> None:
        for source, names, old_starts, old_lengths in self._reads(starts, lengths, features):
            source.will_read_ranges(indices, old_starts, old_lengths, list(names.values()))

    def _reads(
        self, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> Iterator[tuple[Any, Names, ByFeature, ByFeature]]:
        """The reads that give these features: a source, its features, and their ranges.

        A feature that was chosen under two names is read twice, since its ranges may differ.
        """
        for source, names in self._parts:
            left = {new: old for new, old in names.items() if new in features}
            while left:
                read = {new: old for old, new in {old: new for new, old in left.items()}.items()}
                ranged = [(new, old) for new, old in read.items() if new in starts]
                old_starts = {old: starts[new] for new, old in ranged}
                yield source, read, old_starts, {old: lengths[new] for new, old in ranged}
                left = {new: old for new, old in left.items() if new not in read}


def _renamed(pairs: Mapping[str, str], names: Names) -> dict[str, str]:
    """Pairs of features under their new names, where both of a pair were chosen.

    >>> _renamed({"mask": "tokens"}, {"m": "mask", "ids": "tokens"})
    {'m': 'ids'}
    """
    new_names = {old: new for new, old in reversed(names.items())}
    return {new: new_names[pairs[old]] for new, old in names.items() if pairs.get(old) in new_names}


class ColumnSelection(Selection, ColumnSource):
    """A selection from sources that all read by column."""

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        return self.read_ranges(indices, {}, {}, features)

    def read_ranges(
        self, indices: Ints, starts: ByFeature, lengths: ByFeature, features: Sequence[str]
    ) -> dict[str, Column]:
        columns = {}
        for source, names, old_starts, old_lengths in self._reads(starts, lengths, features):
            found = source.read_ranges(indices, old_starts, old_lengths, list(names.values()))
            columns.update({new: found[old] for new, old in names.items()})
        return {name: columns[name] for name in features}


def selected(source: Source, names: Names | None) -> Source:
    """These features of a source, or all of them if none are named."""
    if not names or not len(source):
        return source
    return select([(source, resolve(names, dtypes_of(source), repr(source)))])


def select(parts: Sequence[tuple[Source, Names]]) -> Source:
    """Put features of equally long sources side by side. The result reads by column if all do."""
    by_column = all(isinstance(source, ColumnSource) for source, _ in parts)
    selection = (ColumnSelection if by_column else Selection)(parts)
    for source, names in parts:
        for mask, feature in source.loss_masks.items():
            kept = {new for new, old in names.items() if old == feature}
            if kept and not kept & set(selection.loss_masks.values()):
                _warn_of_lost_mask(mask, feature)
    return selection


@cache
def _warn_of_lost_mask(mask: str, feature: str) -> None:
    logger.warning(
        "%r was chosen without its loss mask %r, so all its tokens will carry a loss, prompts "
        "included. Choose the mask too, unless that is meant.",
        feature,
        mask,
    )

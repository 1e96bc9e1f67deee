"""Reading the sources of a mixture that lie in memory as if they were one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from agnoload.batching.made_features import MadeFeature
from agnoload.core.ragged import Ints
from agnoload.extents import Extent, ExtentTables, Gathered

ExtentsByFeature = Mapping[str, Sequence[Extent]]

# Every group takes some time in every step, so the sources of any others are read by themselves.
_MOST_GROUPS = 8


class SourceGroup:
    """Sources from which the same features are read and made, so that one gather serves them all.

    Attributes:
        first: the number of one of the sources, which stands for all of them.
        includes: for each source of the mixture, whether it is in the group.
    """

    def __init__(self, sizes: Sequence[int], members: Mapping[int, ExtentsByFeature]) -> None:
        self.first, self.includes = min(members), np.isin(np.arange(len(sizes)), list(members))
        self._sizes, self._members, self._tables = sizes, members, ExtentTables()

    def take(
        self, ids: Ints, starts: Mapping[str, Ints], lengths: Mapping[str, Ints]
    ) -> Gathered | None:
        """The examples that have these ids in the plan, as `ExtentTables.take` gives them."""
        features = list(self._members[self.first])
        return self._tables.take(self._extents, ids, starts, lengths, features)

    def _extents(self, feature: str) -> list[Extent]:
        extents: list[Extent] = []
        finish = next((extent.finish for extent in self._members[self.first][feature]), None)
        for owner, size in enumerate(self._sizes):
            # A source outside the group only holds the place of its ids.
            member = self._members.get(owner)
            extents += [Extent(size, lambda: None, finish)] if member is None else member[feature]
        return extents


class SourceGroups:
    """The groups for each choice of features, made on first use. A pickled copy starts empty."""

    def __init__(self, parts: Sequence[Any], made: Sequence[Mapping[str, MadeFeature]]) -> None:
        self._parts, self._made = parts, made
        self._groups: dict[tuple[str, ...], list[SourceGroup]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceGroups, (self._parts, self._made)

    def of(
        self, features: Iterable[str], stored: Callable[[int], Iterable[str]]
    ) -> list[SourceGroup]:
        """`stored` gives the features to read for these, from the source with a given number."""
        if (key := tuple(features)) not in self._groups:
            alike: dict[Any, dict[int, ExtentsByFeature]] = defaultdict(dict)
            for owner, part in enumerate(self._parts):
                # The class is asked, since a wrapper may pass on what it does not mean to offer.
                if hasattr(type(part), "extents") and hasattr(part, "read_ranges"):
                    extents = {name: part.extents(name) for name in stored(owner)}
                    if None not in extents.values():
                        made = [(name, each.inputs) for name, each in self._made[owner].items()]
                        finishes = {(n, e.finish) for n, each in extents.items() for e in each}
                        alike[frozenset(made), frozenset(finishes)][owner] = extents
            sizes = [len(part) for part in self._parts]
            largest = sorted(alike.values(), key=len, reverse=True)[:_MOST_GROUPS]
            self._groups[key] = [SourceGroup(sizes, members) for members in largest]
        return self._groups[key]

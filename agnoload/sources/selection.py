"""Features chosen from sources, renamed, and put side by side."""

from collections.abc import Iterator, Mapping, Sequence

from agnoload.ragged import Column, Ints
from agnoload.sources.concatenation import read_many
from agnoload.sources.features import Names, no_sequences
from agnoload.sources.source import ColumnSource, Example, Lengths, Source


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

    @property
    def aligned(self) -> Mapping[str, str]:
        aligned = {}
        for source, names in self._parts:
            renamed = {old: new for new, old in reversed(names.items())}
            for new, old in names.items():
                if source.aligned.get(old) in renamed:
                    aligned[new] = renamed[source.aligned[old]]
        return aligned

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

    def will_read(self, indices: Ints) -> None:
        for source, _ in self._parts:
            source.will_read(indices)


class ColumnSelection(Selection, ColumnSource):
    """A selection from sources that all read by column."""

    _parts: Sequence[tuple[ColumnSource, Names]]

    def read_columns(self, indices: Ints, features: Sequence[str]) -> dict[str, Column]:
        columns = {}
        for source, names in self._parts:
            if wanted := {new: old for new, old in names.items() if new in features}:
                found = source.read_columns(indices, list(dict.fromkeys(wanted.values())))
                columns.update({new: found[old] for new, old in wanted.items()})
        return {name: columns[name] for name in features}


def select(parts: Sequence[tuple[Source, Names]]) -> Source:
    if all(isinstance(source, ColumnSource) for source, _ in parts):
        return ColumnSelection(parts)
    return Selection(parts)

"""Slices of a source in TFDS's notation, such as "train[:99%]". Nothing is copied."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from agnoload.core.checks import number_in
from agnoload.core.ragged import Column, Ints, Ragged, offsets_of
from agnoload.core.source import Example, Lengths, Source, Span, Spans, Wrapper, sequences
from agnoload.sources.cache import digest

_EDGE = r"\s*(-?\d[\w.]{0,24}|-?\d{0,3}\.?\d{1,12}%)?\s*"
_SLICE = re.compile(rf"([^\[\]]*)\[{_EDGE}:{_EDGE}\]")


class Slice(NamedTuple):
    """One term of a `split`. Each edge is a count or a percentage, as text, or None for the end."""

    name: str | None
    start: str | None = None
    stop: str | None = None

    def within(
        self, size: int, unit: str = "examples", at_share: Callable[[Fraction], int] | None = None
    ) -> range:
        """Percentages go to the nearest example, as in TFDS, unless `at_share` places them.

        >>> Slice(None, "-10%").within(25), Slice(None, None, "90%").within(25)
        (range(22, 25), range(0, 22))
        """

        def edge(text: str | None) -> int | None:
            if text is None or not text.endswith("%"):
                return None if text is None else int(text)
            if abs(share := Fraction(text[:-1]) / 100) > 1:
                raise ValueError(f"split='{self}' goes past 100%. Write a slice such as '[:99%]'.")
            share += share < 0
            return at_share(share) if at_share else round(share * size)

        if not (chosen := range(size)[edge(self.start) : edge(self.stop)]):
            raise ValueError(f"split='{self}' holds none of the {size:,} {unit}. Widen the slice.")
        return chosen

    def __str__(self) -> str:
        return f"{self.name or ''}[{self.start or ''}:{self.stop or ''}]"


Bounds = Callable[[Source, Slice], range]
"""The examples in a slice of a source, or its tokens if it is concatenated."""


def parse_split(split: str) -> list[Slice]:
    """The terms of a split that has slices.

    >>> parse_split("[:5] + test")
    [Slice(name=None, start=None, stop='5'), Slice(name='test', start=None, stop=None)]
    """
    terms = []
    for term in re.split(r"(?<=\])\s*\+\s*", split.strip()):
        found = _SLICE.fullmatch(term)
        edges = [_in_digits(edge) for edge in found.groups()[1:]] if found else []
        if "" in edges or (not found and ("[" in term or not term)):
            raise ValueError(
                f"split={split!r} is no slice. Write whole numbers or percentages, as in '[:99%]', "
                "'train[-1000:]' or '[:5%]+[95%:]'."
            )
        terms.append(Slice(found[1].strip() or None, *edges) if found else Slice(term))
    return terms


def _in_digits(edge: str | None) -> str | None:
    """An edge with any count such as 10K written out, or "" if that is no whole number."""
    if edge is None or edge.endswith("%"):
        return edge
    # "[:1.0]" may well be meant as a share.
    is_count = isinstance(count := number_in(edge), int) and not re.search(r"\.\d*$", edge)
    return str(count) if is_count else ""


def sliced(source: Source, part: Slice, bounds: Bounds | None) -> Source:
    """Part of a source. Without `bounds`, the slice counts its examples."""
    if source.is_concatenated:
        if bounds is None:
            raise ValueError(
                f"split='{part}' needs to know where documents start, and this concatenated source "
                "no longer does. Pass split= in the call that opens its files."
            )
        edges = offsets_of(next(iter(source.lengths.values())))
        return SlicedTokens(source, bounds(source, part), edges)
    ids = bounds(source, part) if bounds else part.within(len(source))
    return source if len(ids) == len(source) else Sliced(source, ids)


class SlicedItems:
    """Part of any sequence, with its items as they are, for a transform."""

    def __init__(self, items: Sequence[object], part: Slice) -> None:
        self._items, self._ids = items, part.within(len(items))

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> object:
        return self._items[self._ids[index]]


class Sliced(Wrapper):
    """Neighbouring examples of a source."""

    def __init__(self, inner: Source, ids: range) -> None:
        super().__init__(inner)
        self.ids, self._fields = ids, inner.fields

    def __repr__(self) -> str:
        return f"{self.inner!r}[{self.ids.start}:{self.ids.stop}]"

    def __len__(self) -> int:
        return len(self.ids)

    def find_lengths(self) -> Lengths:
        return {n: each[self.ids.start : self.ids.stop] for n, each in self.inner.lengths.items()}

    def find_identity(self) -> str | None:
        return self.inner.identity and digest(self.inner.identity, self.ids.start, self.ids.stop)

    def locate(self, index: int) -> str:
        return self.inner.locate(index + self.ids.start)

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        return self.inner.read(ids + self.ids.start, spans)

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        self.inner.prefetch(ids + self.ids.start, spans)

    def examples(self, ids: Ints) -> list[Example]:
        return self.inner.examples(ids + self.ids.start)


class SlicedTokens(Sliced):
    """Neighbouring tokens of concatenated files. The first file and the last may be cut."""

    def __init__(self, inner: Source, tokens: range, edges: Ints) -> None:
        first = int(edges.searchsorted(tokens.start, "right")) - 1
        super().__init__(inner, range(first, int(edges.searchsorted(tokens.stop))))
        own = edges[first : self.ids.stop + 1]
        cut = own.clip(tokens.start, tokens.stop)
        self._tokens, self._skipped, self._sizes = tokens, (cut - own)[:-1], np.diff(cut)

    def __repr__(self) -> str:
        return f"{self.inner!r}[tokens {self._tokens.start}:{self._tokens.stop}]"

    def find_lengths(self) -> Lengths:
        return dict.fromkeys(self.inner.lengths, self._sizes)

    def find_identity(self) -> str | None:
        tokens = self._tokens
        return self.inner.identity and digest(self.inner.identity, tokens.start, tokens.stop)

    def locate(self, index: int) -> str:
        skipped = self._skipped[index]
        return super().locate(index) + f", from its token {skipped:,} on" * bool(skipped)

    def _moved(self, ids: Ints, spans: Spans) -> Spans:
        sizes, moved = self._sizes[ids], {}
        for name, span in spans.items():
            starts = np.minimum(span.starts, sizes) if span else np.zeros_like(sizes)
            lengths = np.minimum(span.lengths, sizes - starts) if span else sizes
            moved[name] = Span(starts + self._skipped[ids], lengths)
        return moved

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        found, sizes = super().read(ids, self._moved(ids, spans)), self._sizes[ids]
        columns = {name: sequences(column) for name, column in found.items()}
        return {
            name: replace(c, cut_from=sizes) if isinstance(c, Ragged) else replace(c, whole=sizes)
            for name, c in columns.items()
        }

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        super().prefetch(ids, self._moved(ids, spans))

    def examples(self, ids: Ints) -> list[Example]:
        return Source.examples(self, ids)

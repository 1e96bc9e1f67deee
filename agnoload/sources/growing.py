"""Adds the separators of `bos=` and `eos=` to one feature of a batch that has been read."""

from dataclasses import dataclass

import numpy as np

from agnoload.core.ragged import Column, Ints, Ragged, offsets_of
from agnoload.extents import Take
from agnoload.sources.separator_rules import Rule
from agnoload.sources.source import as_ragged, check_ranges


@dataclass(frozen=True)
class Growth:
    """A feature and its rule. *Inner* tokens and lengths are those without the separators."""

    name: str
    rule: Rule

    def inner_range(self, starts: Ints, lengths: Ints, inner_whole: Ints) -> tuple[Ints, Ints]:
        """The inner tokens that a range needs. A separator by itself still needs its neighbour.

        >>> growth = Growth("tokens", Rule("ids", bos=1, eos=2, dtype=np.dtype(int)))
        >>> growth.inner_range(np.array([0, 2, 6]), np.array([3, 3, 1]), np.array([5, 5, 5]))
        (array([0, 1, 4]), array([2, 3, 1]))
        """
        shift = int(self.rule.bos is not None)
        first = np.maximum(np.minimum(starts - shift, inner_whole - 1), 0)
        stop = np.minimum(np.maximum(starts + lengths - shift, 1), inner_whole)
        return first, np.where(lengths > 0, stop - first, 0)

    def whole(self, inner: Ragged) -> Ragged:
        """Add the separators to whole sequences."""
        lengths = inner.lengths + self.rule.added
        return self.part(inner, np.zeros_like(lengths), lengths, inner.lengths)

    def part(self, inner: Ragged, starts: Ints, lengths: Ints, inner_whole: Ints) -> Ragged:
        """Build the ranges `starts` and `lengths` from the tokens that `inner_range` names."""
        rule, offsets = self.rule, offsets_of(lengths)
        shift, is_filled = int(rule.bos is not None), lengths > 0
        has_bos = (starts < shift) & is_filled
        has_eos = (starts + lengths > inner_whole + shift) & is_filled
        body = Ragged(inner.values, inner.starts, lengths - has_bos - has_eos).flatten()
        values = np.empty((offsets[-1], *body.shape[1:]), np.promote_types(body.dtype, rule.dtype))
        is_body = np.ones(len(values), bool)
        for at_end, has in enumerate((has_bos, has_eos)):
            if not len(at := has.nonzero()[0]):
                continue
            slots = offsets.take(at + at_end) - at_end
            # The rule goes by the first or last token. An empty example has none to go by.
            neighbours = np.full((len(at), *body.shape[1:]), rule.role == "attention", values.dtype)
            known = inner_whole.take(at) > 0
            places = inner.starts + inner.lengths - 1 if at_end else inner.starts
            neighbours[known] = inner.values[places.take(at[known])]
            values[slots] = rule.values(neighbours, self.name, at_end=bool(at_end))
            is_body[slots] = False
        values[is_body] = body
        return Ragged(values, offsets[:-1], lengths)

    def __call__(
        self, take: Take, indices: Ints, starts: Ints | None, lengths: Ints | None
    ) -> tuple[Column, Ints] | None:
        """Gather inner tokens with `take`, and give what it would give if they had separators."""
        if starts is None or lengths is None:
            found = take(indices, None, None)
            return found and (self.whole(as_ragged(found[0])), found[1] + self.rule.added)
        nothing = np.zeros_like(starts)
        if (measured := take(indices, nothing, nothing)) is None:
            return None
        whole = measured[1]
        check_ranges(whole + self.rule.added, starts, lengths, self.name)
        if (found := take(indices, *self.inner_range(starts, lengths, whole))) is None:
            return None
        return self.part(as_ragged(found[0]), starts, lengths, whole), whole + self.rule.added

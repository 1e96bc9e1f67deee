"""From whole examples to the tokens that the entries of a step take of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.core.ragged import Column, Ints, Ragged, merge_columns, offsets_of
from agnoload.planning.step import Step

# What gathering from one more source costs, and one more slice, in tokens gathered meanwhile.
_SOURCE_COST, _SLICE_COST = 3000, 100


@dataclass(frozen=True)
class Cutter:
    """Checks the lengths of examples against the plan, and finds each entry's tokens.

    Attributes:
        bounded: the features whose planned lengths are only upper bounds.
        has_pieces: whether an entry can be one of several pieces of an example.
        keep_last: whether a truncated example ends with its own last token.
    """

    bounded: frozenset[str]
    has_pieces: bool
    keep_last: bool

    def cut(
        self, name: str, planned: str, parts: Sequence[Ragged], places: Sequence[Ints], step: Step
    ) -> Ragged:
        """Sequence j of `parts[k]` is the whole example of the step's entry `places[k][j]`."""
        firsts, whole = parts[0].starts, parts[0].lengths
        if len(parts) > 1:
            firsts, whole = np.empty((2, len(step.indices)), np.int64)
            order = np.concatenate(places)
            firsts[order] = np.concatenate([part.starts for part in parts])
            whole[order] = np.concatenate([part.lengths for part in parts])
        self._check(name, planned, whole, step)
        starts, lengths = step.starts[planned], step.lengths[planned]
        if planned in self.bounded:
            # An example that is truncated at its start keeps its end, wherever that is.
            limit = whole if self.has_pieces else (whole - lengths).clip(0)
            starts = np.minimum(starts, limit)
            lengths = np.minimum(lengths, whole - starts)
        column = _gathered(parts, places, firsts + starts, lengths)
        if not self.keep_last or not (is_cut := (lengths > 0) & (lengths < whole)).any():
            return column
        values, ends = column.flatten(), offsets_of(lengths)
        lasts = _gathered(parts, places, firsts + whole - 1, is_cut.astype(np.int64))
        values[ends[1:][is_cut] - 1] = lasts.flatten()
        return Ragged(values, ends[:-1], lengths)

    def _check(self, name: str, planned: str, found: Ints, step: Step) -> None:
        expected, is_bound = step.source_lengths[planned], planned in self.bounded
        wrong = found > expected if is_bound else found != expected
        if not np.count_nonzero(wrong):
            return
        odd = wrong.argmax()
        if name != planned:
            advice = f"It follows {planned!r}; if it is not meant to, say so in aligned={{...}}."
        elif is_bound:
            advice = "Raise that bound, in the lengths that were planned or in pad_to."
        else:
            advice = (
                "Plan from the lengths of this very source, in its order, after any transform. If "
                "those are only upper bounds, pass exact_lengths=False."
            )
        raise ValueError(
            f"Example {step.indices[odd]} has length {found[odd]} in {name!r}, "
            f"but the plan has {'at most ' * is_bound}{expected[odd]}. {advice}"
        )

    def check_found(
        self, step: Step, follows: Mapping[str, str | None], columns: Mapping[str, Column]
    ) -> None:
        """Check what bounds leave open, in a step with the lengths that were found."""
        for name, planned in follows.items():
            column: Any = columns[name]
            if planned not in self.bounded or planned not in follows:
                continue
            for odd in np.flatnonzero(column.lengths != step.lengths[planned])[:1]:
                raise ValueError(
                    f"Example {step.indices[odd]} has length {column.lengths[odd]} in {name!r}, "
                    f"but {step.lengths[planned][odd]} in {planned!r}, which it follows. If it is "
                    "not meant to, say so in aligned={...}."
                )
            used, width = np.bincount(step.rows, column.lengths), step.shape[planned][1]
            for row in np.flatnonzero(used > width)[:1]:
                raise ValueError(
                    f"The examples {step.indices[step.rows == row].tolist()} share a row, and have "
                    f"{used[row]:.0f} tokens in {name!r}, which is padded to {width}. Raise pad_to."
                )


def _gathered(parts: Sequence[Ragged], places: Sequence[Ints], starts: Ints, sizes: Ints) -> Ragged:
    """For each entry, `sizes` tokens from `starts` in the values of the part that it came from."""
    if len(parts) == 1:
        return Ragged(parts[0].values, starts, sizes)
    filled = np.flatnonzero(sizes)
    if not 0 < len(filled) * _SLICE_COST < len(parts) * _SOURCE_COST + sizes.sum():
        cuts = [
            Ragged(p.values, starts[at], sizes[at]) for p, at in zip(parts, places, strict=True)
        ]
        merged = merge_columns(cuts, places)
        assert isinstance(merged, Ragged)  # as its parts are
        return merged
    owners = np.empty(len(sizes), np.int64)
    owners[np.concatenate(places)] = np.arange(len(parts)).repeat([len(at) for at in places])
    arrays = [np.asarray(part.values) for part in parts]
    spans = zip(
        *(column[filled].tolist() for column in (owners, starts, starts + sizes)), strict=True
    )
    values = np.concatenate([arrays[owner][start:end] for owner, start, end in spans])
    return Ragged(values, offsets_of(sizes)[:-1], sizes)

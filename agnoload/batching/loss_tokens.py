"""Counting the tokens of a global step, where masks leave some out that the plan has counted."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from agnoload.batching.mask_names import is_on
from agnoload.batching.masks import Masks
from agnoload.core.ragged import Ints, offsets_of
from agnoload.planning.step import Step


def count_entries(masks: Masks, columns: Mapping[str, Any]) -> tuple[Ints, Ints]:
    """Two tables of [entries, 3]: one for the real tokens, and one for those that carry a loss.

    The columns are the number of such tokens, whether the entry's first real token is one, and
    whether the token in its first slot is one.
    """
    lengths = columns[masks.names[0]].lengths
    if odd := [name for name in masks.names if not np.array_equal(columns[name].lengths, lengths)]:
        raise ValueError(
            f"{odd[0]!r} and {masks.names[0]!r} are masks of one feature, but are cut to different "
            "lengths. Plan by the lengths of that feature alone."
        )
    edges = offsets_of(lengths)
    starts, ends = edges[:-1], edges[1:]

    def on_before(names: Sequence[str]) -> Ints:
        """For each token, how many before it have all of these masks on."""
        on: Any = reduce(np.logical_and, [is_on(name, columns[name].flatten()) for name in names])
        return offsets_of(on)

    def table(before: Ints, first_real: Ints) -> Ints:
        firsts = (np.minimum(slots, ends) for slots in (first_real, starts))
        is_counted = (before[np.minimum(slots + 1, ends)] - before[slots] for slots in firsts)
        return np.column_stack([before[ends] - before[starts], *is_counted])

    if not masks.padding:
        return plain_table(lengths), table(on_before(masks.loss), starts)
    real = on_before([masks.padding])
    first_real = real.searchsorted(real[starts], "right") - 1
    return table(real, first_real), table(
        on_before(masks.names) if masks.loss else real, first_real
    )


def totals(table: Ints, rows: Ints, lengths: Ints) -> Ints:
    """The three `COUNTS` of the entries with this table, which lie in `rows` with `lengths`."""
    filled = np.flatnonzero(lengths)
    starts_row = filled[np.diff(rows[filled], prepend=-1) != 0]
    count = table[:, 0].sum()
    return np.array([count, count - table[:, 1].sum(), count - table[starts_row, 2].sum()])


def plain_table(lengths: Ints) -> Ints:
    """The table of entries that have no mask."""
    return np.column_stack([lengths, lengths > 0, lengths > 0])


class GivenCounts:
    """The counts by example that `Batches` was given, so that it need not read others' masks."""

    def __init__(self, counts: Any, masks: Mapping[str, Masks], size: int) -> None:
        names = [name for each in masks.values() for name in each.names]
        if counts is None or counts is False:
            counts = {}
        elif not isinstance(counts, Mapping):
            firsts = [each.loss[0] for each in masks.values() if each.loss] or names
            if len(firsts) != 1:
                raise ValueError(
                    f"loss_counts is for one mask, but the batches have {firsts}. Name a sequence "
                    "feature in loss_mask=, and for several pass loss_counts={mask: counts}."
                )
            counts = {firsts[0]: counts}
        self._counts = {name: np.asarray(values) for name, values in counts.items()}
        for name, values in self._counts.items():
            if name not in names:
                raise ValueError(f"loss_counts names {name!r}, but the masks are {names}.")
            if values.shape not in ((size,), (size, 2)) or values.dtype.kind not in "iu":
                raise ValueError(
                    f"loss_counts is {values.dtype} of shape {values.shape}, for {size:,} "
                    f"examples. Pass an integer for each, or count_loss_tokens(source, {name!r})."
                )

    def _name(self, masks: Masks) -> str | None:
        return next((name for name in masks.loss if name in self._counts), None)

    def cover(self, masks: Masks) -> bool:
        has_padding = not masks.padding or masks.padding in self._counts
        return has_padding and (not masks.loss or self._name(masks) is not None)

    def tables(self, masks: Masks, step: Step, planned: str) -> tuple[Ints, Ints, Any]:
        """As from `count_entries`, and which entries they hold for.

        A count is of a whole example, so it says nothing about one that is truncated or split.
        """
        lengths, name = step.lengths[planned], self._name(masks)
        known = (lengths == step.source_lengths[planned]) & self.cover(masks)
        real = plain_table(lengths)
        if masks.padding and masks.padding in self._counts:
            real = plain_table(self._table(masks.padding, step)[:, 0])
        return real, real if name is None else self._table(name, step), known

    def _table(self, name: str, step: Step) -> Ints:
        given = self._counts[name][step.indices].astype(np.int64)
        counts, firsts = given.T if given.ndim == 2 else (given, np.zeros_like(given))
        return np.column_stack([counts, firsts, firsts])

    def check(self, masks: Masks, step: Step, planned: str, found: tuple[Ints, Ints]) -> None:
        """Stale counts would scale the loss wrongly, so each host checks those of its own rows."""
        if not self._counts:
            return
        *tables, known = self.tables(masks, step, planned)
        for name, given, own in zip((masks.padding, self._name(masks)), tables, found, strict=True):
            for odd in np.flatnonzero(known & (given != own)[:, :2].any(axis=1))[:1]:
                raise ValueError(
                    f"{name!r} has {own[odd, 0]} tokens on in example {step.indices[odd]}, "
                    f"{own[odd, 1]} of them the first, but loss_counts has {given[odd, 0]} and "
                    f"{given[odd, 1]}. Pass count_loss_tokens(source, {name!r}), with the sources "
                    "of a mixture in the order that mix was given."
                )

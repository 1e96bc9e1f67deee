"""Counting the tokens of a global step, where masks leave some out that the plan has counted."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.examples import as_kind, read_examples, stack
from agnoload.batching.made_features import declared_masks
from agnoload.batching.mask_names import FLAG_MASKS, is_labels, is_on, usual_names
from agnoload.batching.masks import Masks
from agnoload.planning.step import Step
from agnoload.ragged import Ints, offsets_of

_EXAMPLES_AT_ONCE = 1024


def count_loss_tokens(source: Any, loss_mask: str) -> NDArray[np.int32]:
    """Read a mask once, for `Batches(loss_counts=...)`. Save the result with `np.save`.

    Returns [examples, 2]: the tokens that the mask has on, and whether the first token is one. As
    in batches, those that the source's `attention_mask` or `labels` leave out are not counted.

    >>> count_loss_tokens([{"mask": [0, 1, 1]}, {"mask": [1]}], "mask").tolist()
    [[2, 0], [1, 1]]
    """
    counts = np.empty((len(source), 2), np.int32)
    padding, others = _masks_beside(source, loss_mask) if len(source) else (None, [])
    names = list(dict.fromkeys([loss_mask, *others]))
    for first in range(0, len(source), _EXAMPLES_AT_ONCE):
        ids = np.arange(first, min(first + _EXAMPLES_AT_ONCE, len(source)))
        columns = _whole_columns(source, ids, names)
        lengths = columns[loss_mask].lengths
        alike = tuple(name for name in names if np.array_equal(columns[name].lengths, lengths))
        masks = Masks(padding if padding in alike else None, alike)
        counts[ids] = count_entries(masks, columns)[1][:, :2]
    return counts


def _masks_beside(source: Any, mask: str) -> tuple[str | None, list[str]]:
    """The attention mask, and all masks, that `settle_masks` would join to this one."""
    first = source.sample() if hasattr(source, "loss_masks") else source[0]
    feature = re.sub(r"_?(loss_|attention_)?[^_]+$", "", mask)

    def found(*names: str) -> list[str]:
        return [name for name in names if name in first and np.ndim(first[name]) == 1][:1]

    padding = found(*usual_names(["attention_mask"], feature))
    if mask.endswith("attention_mask"):
        return mask, []
    labels = found(*usual_names(["labels"], feature))
    flags = found(*declared_masks([source]), *usual_names(FLAG_MASKS, feature))
    return next(iter(padding), None), [*padding, *labels, *(flags if is_labels(mask) else [])]


def _whole_columns(source: Any, ids: Ints, names: list[str]) -> dict[str, Any]:
    if getattr(source, "is_remote", False):
        source.will_read_ranges(ids, {}, {}, names)
    if hasattr(source, "read_columns"):
        found = source.read_columns(ids, names)
        return {name: as_kind(found[name], name, True, ids) for name in names}
    examples = read_examples(source, ids, ids)
    return {name: stack(examples, ids, name, True) for name in names}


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
                    f"{given[odd, 1]}. Pass count_loss_tokens(source, {name!r})."
                )

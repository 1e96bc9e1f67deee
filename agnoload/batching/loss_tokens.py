"""How many tokens of a global step count towards the loss, when a mask leaves some out."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agnoload.batching.filling import check_planned_lengths, take_tokens
from agnoload.batching.reading import Reader
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step
from agnoload.ragged import Ints, Ragged, offsets_of

_CHUNK = 1024


def count_loss_tokens(source: Any, loss_mask: str) -> NDArray[np.int32]:
    """Read a mask once, for `Batches(loss_counts=...)`. Save the result with `np.save`.

    Returns [examples, 2]: the tokens that the mask has on, and whether the first token is one.

    >>> count_loss_tokens([{"mask": [0, 1, 1]}, {"mask": [1]}], "mask").tolist()
    [[2, 0], [1, 1]]
    """
    reader = Reader(source, (), [len(source)])
    counts = np.empty((len(source), 2), np.int32)
    for first in range(0, len(source), _CHUNK):
        ids = np.arange(first, min(first + _CHUNK, len(source)))
        masks = _masks(reader, ids, loss_mask)
        counts[ids] = _count(masks.flatten(), masks.lengths)
    return counts


def _masks(reader: Reader, ids: Ints, name: str) -> Ragged:
    column = reader.columns(ids, {name: True})[name]
    assert isinstance(column, Ragged)  # as asked for
    return column


def _count(mask: NDArray[Any], lengths: Ints) -> Ints:
    """For masks that lie end to end: the tokens that each has on, and whether its first is."""
    on, edges = offsets_of(mask != 0), offsets_of(lengths)
    firsts = on[np.minimum(edges[:-1] + 1, edges[1:])] - on[edges[:-1]]
    return np.column_stack([np.diff(on[edges]), firsts])


class LossTokens:
    """Counts the tokens that the mask `name` has on, in the feature `planned` that it follows."""

    def __init__(self, name: str, planned: str, counts: ArrayLike | None, plan: Plan) -> None:
        self.name, self.planned, self.keep_last = name, planned, plan.outline.keep_last
        size = plan.num_examples
        self.counts = None if counts is None else np.asarray(counts)
        if self.counts is not None and (
            self.counts.shape not in ((size,), (size, 2)) or self.counts.dtype.kind not in "iu"
        ):
            raise ValueError(
                f"loss_counts is {self.counts.dtype} of shape {self.counts.shape}, for {size:,} "
                f"examples. Pass an integer for each, or count_loss_tokens(source, {name!r})."
            )

    def _given(self, step: Step) -> tuple[Ints, NDArray[np.bool_]]:
        """The given counts of the step's entries, and which of them can be used.

        A count is of a whole example, so it says nothing about one that is truncated or split.
        """
        counts = np.zeros((len(step.indices), 2), np.int64)
        if self.counts is None:
            return counts, np.zeros(len(counts), bool)
        counts[:, slice(2) if self.counts.ndim == 2 else 0] = self.counts[step.indices]
        return counts, step.lengths[self.planned] == step.source_lengths[self.planned]

    def totals(self, step: Step, reader: Reader) -> tuple[int, int]:
        """The loss tokens of a global step, and those among them that have one before them."""
        counts, known = self._given(step)
        if not known.all():
            rest = replace(
                step,
                indices=step.indices[~known],
                starts={self.planned: step.starts[self.planned][~known]},
                lengths={self.planned: step.lengths[self.planned][~known]},
                source_lengths={self.planned: step.source_lengths[self.planned][~known]},
            )
            masks = _masks(reader, rest.indices, self.name)
            check_planned_lengths(masks, self.name, self.planned, rest)
            mask = take_tokens(masks, self.planned, rest, self.keep_last)
            counts[~known] = _count(mask, rest.lengths[self.planned])
        total, firsts = counts.sum(axis=0).tolist()
        return total, total - firsts

    def check(self, step: Step, mask: NDArray[Any]) -> None:
        """Stale counts would scale the loss wrongly, so each host checks those of its own rows."""
        given, known = self._given(step)
        if known.any():
            found = _count(mask, step.lengths[self.planned])
            for odd in np.flatnonzero(known & (given != found).any(axis=1))[:1]:
                raise ValueError(
                    f"{self.name!r} has {found[odd, 0]} tokens on in example {step.indices[odd]}, "
                    f"{found[odd, 1]} of them the first, but loss_counts has {given[odd, 0]} and "
                    f"{given[odd, 1]}. Pass count_loss_tokens(source, {self.name!r})."
                )

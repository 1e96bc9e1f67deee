"""The scalars of a batch that count the tokens of the whole global step."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from agnoload.batching.cutting import Cutter
from agnoload.batching.loss_tokens import GivenCounts, count_entries, totals
from agnoload.batching.mask_names import COUNTS
from agnoload.batching.masks import Masks
from agnoload.batching.reading import Follows, Reader, some_entries
from agnoload.batching.schema import Schema
from agnoload.core.ragged import Column, Ints
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step


class Counter:
    """The plan counts the tokens of a feature. If it has masks, they have to be counted instead.

    A host has read the masks of its own rows. It takes those of the others from the given counts,
    or else reads them too.

    Attributes:
        masks: the masks of each planned feature that has any.
        missing: the keys of the counts that cannot be known, which batches do not have.
    """

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        cutter: Cutter,
        schema: Schema,
        masks: Mapping[str, Masks],
        loss_counts: Any,
    ) -> None:
        self.masks, self._reader, self._cutter, self._schema = masks, reader, cutter, schema
        self._given = GivenCounts(loss_counts, masks, plan.num_examples)
        self._kinds = COUNTS if plan.outline.overlap else COUNTS[:2]
        unknown = {name for name in schema.planned if name in cutter.bounded}
        unknown_masks = {m for f in masks if f in unknown for m in masks[f].loss}
        if loss_counts is False:
            unknown |= {name for name, each in masks.items() if each.padding}
            unknown_masks = {mask for each in masks.values() for mask in each.loss}
        self.missing = tuple(
            f"{n}_{k}" for n in sorted(unknown | unknown_masks) for k in self._kinds
        )
        self._planned = [name for name in schema.planned if name not in unknown | unknown_masks]
        self._counted = (
            {} if loss_counts is False else {f: masks[f] for f in masks if f not in unknown}
        )

    def follows(self, planned: str) -> Follows:
        """What to read in order to count a feature."""
        return {name: self._schema.features[name].follows for name in self.masks[planned].names}

    def counts(
        self, whole: Step, own: Step, columns: Mapping[str, Column] | None, others: Step | None
    ) -> dict[str, int]:
        """The counts of the step `whole`, by key.

        Args:
            own: this host's entries.
            columns: their tokens. None stands for a made-up step, whose masks are all on.
            others: the entries of all other hosts, if there are any.
        """
        found = {name: self._from_plan(whole, name) for name in self._planned}
        for planned, masks in self._counted.items():
            sums = [found[planned]] * 2
            if columns is not None:
                parts = [] if others is None else [(others, self.tables(others, planned))]
                if len(own.indices):
                    parts.append((own, count_entries(masks, columns)))
                    self._given.check(masks, own, planned, parts[-1][1])
                sums = [
                    np.sum([totals(t[k], s.rows, s.lengths[planned]) for s, t in parts], axis=0)
                    for k in range(2)
                ]
            found |= {planned: sums[0], **dict.fromkeys(masks.loss, sums[1])}
        return {
            f"{name}_{kind}": count
            for name, counts in found.items()
            for kind, count in zip(self._kinds, counts, strict=False)
        }

    def _from_plan(self, step: Step, name: str) -> Any:
        counts = [step.num_tokens[name], step.num_next_tokens[name]]
        if len(self._kinds) > 2:
            filled_rows = np.count_nonzero(np.bincount(step.rows, step.lengths[name]))
            counts.append(counts[0] - int(filled_rows))
        return counts

    @property
    def needs_others(self) -> bool:
        return bool(self._counted)

    def tables(self, step: Step, planned: str) -> tuple[Ints, Ints]:
        """The tables of `count_entries`. It reads the entries that no count is given for."""
        real, on, known = self._given.tables(self.masks[planned], step, planned)
        if not known.all():
            rest = some_entries(step, ~known)
            follows = self.follows(planned)
            columns = self._reader.read(rest, follows, self._cutter)[1]
            on = on.copy()
            real[~known], on[~known] = count_entries(self.masks[planned], columns)
        return real, on

    def will_count(self, others: Step) -> None:
        for planned in self._counted:
            self.will_read(others, planned)

    def will_read(self, step: Step, planned: str) -> None:
        """Tell the sources what `tables` is going to read."""
        known = self._given.tables(self.masks[planned], step, planned)[2]
        self._reader.will_read(some_entries(step, ~known), self.follows(planned), self._cutter)

    def warn_of_fetching(self) -> None:
        """For a host that has only some rows of a remote source."""
        wanted = [
            name
            for masks in self._counted.values()
            for name in masks.names
            if self._cutter.has_pieces or not self._given.cover(masks)
        ]
        if wanted and self._reader.is_remote:
            warnings.warn(
                f"To count the tokens of a step, every host fetches {wanted} for other hosts' rows "
                "too. If no example is split, pass loss_counts={mask: count_loss_tokens(source, "
                "mask)}. Or pass loss_counts=False, and count with views.add_counts.",
                stacklevel=4,
            )

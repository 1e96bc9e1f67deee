"""The scalars of a batch that count the tokens of the whole global step.

The plan counts a sequence without masks. Otherwise a host counts its own rows, and takes those of
the others from given counts or from masks that lie ready. If it has neither, its batches lack the
counts, and they are summed over hosts at the step.
"""

import warnings
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from agnoload.batching.inputs import parts_by_name
from agnoload.batching.masks import Masks, Tokens
from agnoload.batching.reading import Reader, some_entries
from agnoload.batching.schema import LossCounts, settle_masks
from agnoload.core.fields import MASKS
from agnoload.core.ragged import Array, Column, Ints, ceil_div
from agnoload.core.source import Cost, blocks, sequences, spread
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step
from agnoload.sources.examples import as_source
from agnoload.sources.join import Join, common_fields

# The most examples that `check_targets` looks at, by the cost of reading them.
_MOST_EXAMPLES = {
    Cost.ARRAYS: 100_000,
    Cost.OBJECTS: 100_000,
    Cost.BULK: 1024,
    Cost.DECODING: 1024,
    Cost.NETWORK: 64,
}
_MOST_STEPS, _SAMPLED_STEPS, _MOST_TOKENS = 4096, 32, 2**26


def count_loss_tokens(source: Any, loss_mask: str) -> Array:
    """Read a mask once, for `Batches(loss_counts=...)`. Save the result with `np.save`.

    Args:
        source: a source. For a mixture, its sources as a dict or a list, in the order that `mix`
            was given.
        loss_mask: the mask's name. As in batches, all masks of the same tokens apply. For an
            `attention_mask`, it counts the real tokens.

    Returns:
        An array of [examples, 2], with the weight of all tokens and that of the first.

    >>> count_loss_tokens([{"mask": [0, 1, 1]}, {"mask": [1]}], "mask").tolist()
    [[2, 0], [1, 1]]
    """
    parts = {name: as_source(part) for name, part in parts_by_name(source).items() if len(part)}
    if not parts:
        return np.empty((0, 2), np.int32)
    each = [settle_masks(part, None, None, [], {}) for part in parts.values()]
    if not any(fields[loss_mask].role in MASKS for fields in each if loss_mask in fields):
        each = [settle_masks(part, None, None, [loss_mask], {}) for part in parts.values()]
    leader = next((fields[loss_mask].follows for fields in each if loss_mask in fields), None)
    if leader is None:
        raise ValueError(
            f"loss_mask={loss_mask!r} is not a sequence of the data, which have "
            f"{sorted(set().union(*each))}. Name one of those. For a mixture, pass all its "
            "sources, as {name: source}."
        )
    for name in (name for name, fields in zip(parts, each, strict=True) if leader not in fields):
        raise ValueError(
            f"The source {name!r} has neither {loss_mask!r} nor what it masks, {leader!r}. "
            "Rename its tokens with open_source(features={new: old})."
        )
    along = [{n: f for n, f in fields.items() if f.follows == leader} for fields in each]
    joined = Join(list(parts.values()), common_fields(along, ["the sources"]))
    roles = {name: field.role for name, field in joined.fields.items()}
    masks = Masks.of("", roles).probed(joined, spread(len(joined)))
    tables = []
    for ids in blocks(len(joined), 1024):
        columns = joined.fetch(ids, dict.fromkeys(masks.names))
        lengths = sequences(columns[loss_mask]).lengths
        tables.append(masks.tables(columns, lengths, None)[int(loss_mask in masks.loss), :, :2])
    has_fractions = any(np.dtype(joined.fields[name].dtype).kind == "f" for name in masks.loss)
    return np.concatenate(tables).astype(np.float64 if has_fractions else np.int32)


class Counter:
    """The global counts of one planned sequence that has masks.

    `given` has counts by example for the real tokens and for the weights, where the user gave them.
    """

    def __init__(self, reader: Reader, planned: str, masks: Masks, given: Mapping[str, Array]):
        self._reader, self.planned, self.masks = reader, planned, masks
        kinds = masks.padding, masks.loss
        self._names = [next((name for name in kind if name in given), "") for kind in kinds]
        self._given = [given.get(name) for name in self._names]
        needed = [name for name, kind in zip(self._names, kinds, strict=True) if kind]
        self._is_given = bool(needed) and all(needed) and not masks.is_packed

    @property
    def counts_others(self) -> bool:
        """Whether other hosts' rows can be counted without decoding or fetching their examples."""
        return self._is_given or not self.masks.names or self._reader.source.cost <= Cost.OBJECTS

    def _known(self, step: Step) -> Array:
        """A given count is of a whole example, and says nothing of a piece of it."""
        is_whole = step.lengths[self.planned] == step.source_lengths[self.planned]
        known: Array = is_whole & self._is_given & (step.context is None)
        if self._is_given and self.masks.padding and self._reader.outline.overlap:
            known[self._row_starts(step)] = False  # Nor does it say if the first slot is padding.
        return known

    def _row_starts(self, step: Step) -> Ints:
        """The entries that hold the first slot of a row."""
        filled = np.flatnonzero(step.lengths[self.planned])
        return filled.compress(np.diff(step.rows[filled], prepend=-1) != 0)

    def _from_given(self, step: Step) -> Array:
        lengths = step.lengths[self.planned]
        tables = np.empty((2, len(lengths), 3))
        tables[:] = np.column_stack([lengths, lengths > 0, lengths > 0])
        for k, given in enumerate(self._given):
            if given is not None:
                own = given[step.indices].reshape(len(lengths), -1)
                firsts = own[:, 0] > 0 if k == 0 else own[:, 1:].sum(axis=1)
                tables[k:] = np.column_stack([own[:, 0], firsts, firsts])
        return tables

    def prefetch(self, step: Step) -> None:
        self._reader.prefetch(some_entries(step, ~self._known(step)), self.masks.names)

    def tables(self, step: Step) -> Array:
        """`Masks.tables` of the entries of a step. It reads those that no count is given for."""
        tables, unknown = self._from_given(step), np.flatnonzero(~self._known(step))
        if len(unknown):
            if self._reader.source.cost is Cost.OBJECTS:  # In order, they lie close in memory.
                unknown = unknown[step.indices[unknown].argsort(kind="stable")]
            rest = some_entries(step, unknown)
            columns = self._reader.read(rest, self.masks.names) if self.masks.names else {}
            tables[:, unknown] = self.masks.tables(
                columns, self._lengths(rest, columns), rest.context, rest.indices
            )
        return tables

    def _lengths(self, step: Step, columns: Mapping[str, Column]) -> Ints:
        names = self.masks.names
        return sequences(columns[names[0]]).lengths if names else step.lengths[self.planned]

    def check_given(self, step: Step, columns: Mapping[str, Column]) -> None:
        """Stale counts would scale the loss wrongly, so each host checks those of its own rows."""
        if not (known := self._known(step)).any():
            return
        found = self.masks.tables(columns, self._lengths(step, columns), None)
        for name, given, own in zip(self._names, self._from_given(step), found, strict=True):
            is_wrong = ~np.isclose(given, own, rtol=1e-6)[:, :2].all(axis=1)
            for odd in np.flatnonzero(known & is_wrong)[: bool(name)]:
                raise ValueError(
                    f"{name!r} has {own[odd, 0]:.10g} tokens on in example {step.indices[odd]}, "
                    f"{own[odd, 1]:g} of them the first, but loss_counts has {given[odd, 0]:.10g} "
                    f"and {given[odd, 1]:g}. Pass count_loss_tokens(source, {name!r}), with the "
                    "sources of a mixture in the order that mix was given."
                )

    def totals(self, own: Tokens, others: Step | None) -> list[list[float]]:
        """The counts of the real tokens and of the weights: all, next tokens, and row targets."""
        real, later = own.segments > 0, own.positions > 0
        totals = [
            [(total := _sum(on)), _sum(on * later), total - _sum(on[:, 0])]
            for on in (real, real if own.weights is None else own.weights)
        ]
        if others is None or not len(others.indices):
            return totals
        tables, starts_row = self.tables(others), self._row_starts(others)
        every, first = tables[:, :, 0].sum(axis=1), tables[:, :, 1].sum(axis=1)
        more = np.column_stack([every, every - first, every - tables[:, starts_row, 2].sum(axis=1)])
        summed: list[list[float]] = (more + totals).tolist()
        return summed


def _sum(values: Array) -> float:
    return float(np.count_nonzero(values) if values.dtype == bool else values.sum(dtype=float))


def checked_counts(counts: LossCounts, masks: Mapping[str, Masks], size: int) -> dict[str, Array]:
    """`loss_counts` by the name of the mask."""
    names = [name for each in masks.values() for name in (*each.padding, *each.loss)]
    if counts is None or counts is False:
        return {}
    if not isinstance(counts, Mapping):
        firsts = [next(iter(each.loss)) for each in masks.values() if each.loss] or names
        if len(firsts) != 1:
            raise ValueError(
                f"loss_counts is for one mask, but the batches have {firsts}. Name a sequence "
                "feature in loss_mask=, and for several pass loss_counts={mask: counts}."
            )
        counts = {firsts[0]: counts}
    given = {name: np.asarray(values) for name, values in counts.items()}
    for name, values in given.items():
        if name not in names:
            raise ValueError(f"loss_counts names {name!r}, but the masks are {names}.")
        if values.shape not in ((size,), (size, 2)) or values.dtype.kind not in "iuf":
            raise ValueError(
                f"loss_counts is {values.dtype} of shape {values.shape}, for {size:,} "
                f"examples. Pass a number for each, or count_loss_tokens(source, {name!r})."
            )
    return given


def check_targets(plan: Plan, reader: Reader, counter: Counter) -> None:
    """Before step 0: warn if some examples have no token with a loss, and refuse if none has."""
    steps, is_sample = _steps_to_check(plan, reader, counter.planned)
    for step in steps if reader.source.is_remote else ():
        counter.prefetch(step)
    ids = np.concatenate([step.indices for step in steps])
    has_target = np.concatenate([counter.tables(step)[1, :, 0] > 0 for step in steps])
    if reader.longest_file:  # A file holds many documents, so only a lack of any target tells.
        has_target[:] = has_target.any()
    elif is_sample and plan.outline.has_pieces:  # Another piece of the example may have a target.
        parts = [s.lengths[counter.planned] == s.source_lengths[counter.planned] for s in steps]
        told = has_target | np.concatenate(parts)
        ids, has_target = ids[told], has_target[told]
    seen = np.unique(ids)
    if not len(without := np.setdiff1d(seen, ids[has_target])):
        return
    found = (
        f"{len(without):,} of {len(seen):,}{' sampled' * is_sample} examples have no target "
        f"(first: example {without[0]}): under {' and '.join(map(repr, counter.masks.loss))}, no "
        f"token of {counter.planned!r} that the plan keeps carries a loss. Check the mask or the "
        "chat template. If answers are cut off, plan longer rows or with too_long='truncate_start'."
    )
    if len(without) == len(seen):
        raise ValueError(f"{found} If no loss is wanted, pass loss_mask=False.")
    warnings.warn(found, stacklevel=3)


def _steps_to_check(plan: Plan, reader: Reader, planned: str) -> tuple[list[Step], bool]:
    """The entries of the first epoch, or of a sample if it is large, and whether it is a sample."""

    def within_limits(steps: Iterator[Step]) -> tuple[list[Step], bool]:
        kept: list[Step] = []
        tokens = 0
        for step in map(reader.completed, steps):
            if len(kept) == _MOST_STEPS or tokens > _MOST_TOKENS:
                return kept, False
            kept.append(step)
            tokens += int(step.lengths[planned].sum())
        return kept, True

    most = _MOST_EXAMPLES[Cost.NETWORK if reader.longest_file else reader.source.cost]
    # In a weighted mixture, an epoch need not hold all pieces of an example.
    is_partial = reader.longest_file or (plan.outline.has_pieces and plan.outline.source_names)
    if plan.num_examples <= most and not is_partial:
        steps, is_all = within_limits(takewhile(lambda step: not step.epoch, plan))
        if is_all and steps:
            return steps, False
    each = most // _SAMPLED_STEPS
    thinned = (
        some_entries(step, slice(None, None, ceil_div(len(step.indices), each)))
        for step in plan[:: ceil_div(len(plan), _SAMPLED_STEPS)]
    )
    return within_limits(thinned)[0], True

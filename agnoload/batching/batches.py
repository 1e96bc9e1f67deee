"""A plan's steps, filled with data."""

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from agnoload.batching.dummy import checked_shape, full_step
from agnoload.batching.filling import (
    PackedSlots,
    Slots,
    check_planned_lengths,
    converted,
    take_tokens,
)
from agnoload.batching.loss_tokens import LossTokens
from agnoload.batching.reading import Reader
from agnoload.batching.schema import Feature, Samples, Schema, find_features
from agnoload.batching.shards import Shard, checked_shard, local_shape
from agnoload.batching.unplanned import SourceLengths
from agnoload.checks import whole_number
from agnoload.planning.plan import Plan, shareable
from agnoload.planning.state import digest
from agnoload.planning.step import Shape, Step, check_shard, join_shards, rows_of
from agnoload.ragged import Column, Ragged

Batch = dict[str, NDArray[Any]]


class Batches(Sequence[Batch]):
    """One host's rows of every step of a plan, as dicts of NumPy arrays.

    A planned feature `f` gives `f`, `f_segment_ids` (from 1; 0 is padding) and `f_positions`, each
    [rows, length], and the global counts `f_num_tokens` and `f_num_next_tokens`. Other sequences
    are padded with the feature whose lengths they share. Per-example values and `example_ids` (-1
    for filler) are [rows], or [rows, max_segments] when packed. `step` and the global
    `num_examples` are scalars. Where documents are split, `example_starts` gives each piece's first
    token. Nothing is shifted.

    Args:
        source: any sequence of dicts of arrays or lists. For a mixture, its sources by name or
            in order.
        plan: made from the lengths of this source.
        shard: `(index, count)`. Several indices give those shards' rows, joined.
        features: the features to read. By default, all.
        pad_value: for all features, or by feature.
        dtypes: by feature. By default integer sequences become int32, and all else keeps its type.
        aligned: `{feature: planned feature}`, or None for a per-example array. By default a few
            examples are read, once, to tell.
        loss_mask: an aligned feature `m` that is 0 where tokens carry no loss. It adds the global
            counts `m_num_tokens` and `m_num_next_tokens`.
        loss_counts: its count for each example (see `count_loss_tokens`). Without them, every host
            reads the mask of the whole global step.
        read_ahead: for data larger than memory, ask the disk for a step this many steps early.

    >>> from agnoload import bucket
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5]}]
    >>> batch = Batches(source, bucket([3, 1], max_tokens=6, max_shapes=1, shuffle=False))[0]
    >>> batch["tokens"].tolist(), batch["tokens_segment_ids"].tolist()
    ([[7, 8, 9], [5, 0, 0]], [[1, 1, 1], [1, 0, 0]])
    """

    def __init__(
        self,
        source: Any,
        plan: Plan,
        *,
        shard: Shard = (0, 1),
        features: Sequence[str] | None = None,
        pad_value: float | Mapping[str, float] = 0,
        dtypes: Mapping[str, DTypeLike] | None = None,
        aligned: Mapping[str, str | None] | None = None,
        loss_mask: str | None = None,
        loss_counts: ArrayLike | None = None,
        read_ahead: int = 0,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ValueError(f"A {type(plan).__name__} is no plan. Call Batches(source, plan).")
        outline = plan.outline
        self.source, self.plan, self.shard = source, plan, checked_shard(plan, shard)
        self._options: dict[str, Any] = {
            "features": features,
            "pad_value": pad_value,
            "dtypes": dtypes,
            "aligned": aligned,
            "loss_mask": loss_mask,
            "loss_counts": loss_counts,
            "read_ahead": read_ahead,
        }
        self._read_ahead = whole_number("read_ahead", read_ahead, 0)
        self._reader = Reader(source, outline.source_names, outline.source_sizes)
        samples = Samples(self._reader, outline.telling_examples)
        if isinstance(features, str):
            raise ValueError(f"features={features!r} is one string. Pass a list: [{features!r}].")
        names = samples.names if features is None else list(features)
        self._lengths, self._planned = None, list(plan.features)
        if not outline.knows_lengths:
            sequences = [name for name in names if name not in (aligned or {})]
            self._lengths = SourceLengths(self._reader, samples, sequences)
            self._planned = list(self._lengths.widths)
        # Sorted, since hosts may have built their dicts in different orders.
        names = sorted({*names, *self._planned})
        known = getattr(self._reader.parts[0], "aligned", {})
        follows = {k: v for k, v in known.items() if k in names and v in self._planned}
        self._features = find_features(
            samples, self._planned, names, {**follows, **(aligned or {})}, pad_value, dtypes or {}
        )
        self._loss = self._loss_tokens(loss_mask, loss_counts)
        self._ids = Feature(None, _index_type(plan.num_examples), (), -1)
        slots = [rows * width for s in plan.shapes for rows, width in self._padded(s).values()]
        self._count_type = _index_type(max(len(plan), *slots))
        self.schema = Schema(self._features, tuple(self._planned), self._ids.dtype)
        self._check_names()

    def _loss_tokens(self, name: str | None, counts: ArrayLike | None) -> LossTokens | None:
        if name is None and counts is None:
            return None
        masks = {k: f.follows for k, f in self._features.items() if f.follows and not f.trailing}
        if name not in masks:
            raise ValueError(
                f"loss_mask={name!r} is not a sequence feature. Pass one of {list(masks)}."
            )
        return LossTokens(name, masks[name], counts, self.plan)

    def _check_names(self) -> None:
        suffixes = ("segment_ids", "positions", "num_tokens", "num_next_tokens")
        stems = self._planned + ([self._loss.name] if self._loss else [])
        added = {f"{stem}_{suffix}" for stem in stems for suffix in suffixes}
        added |= {"step", "num_examples", "example_ids", "example_starts"}
        if taken := sorted(added & set(self._features)):
            raise ValueError(
                f"The source has a feature {taken[0]!r}, but batches use that key too. Leave "
                "it out with features=[...], or rename it with open_source(features={new: old})."
            )

    def __len__(self) -> int:
        return len(self.plan)

    @overload
    def __getitem__(self, number: SupportsIndex) -> Batch: ...
    @overload
    def __getitem__(self, number: slice) -> list[Batch]: ...
    def __getitem__(self, number: SupportsIndex | slice) -> Batch | list[Batch]:
        if isinstance(number, slice):
            return [self[n] for n in range(len(self))[number]]
        step = self.plan[operator.index(number)]
        try:
            return self._read(step)
        except StopIteration as error:
            # Any loop above this would take it for the end of the plan.
            raise RuntimeError(f"Reading step {step.number} failed with {error!r}.") from error

    def _read(self, whole: Step) -> Batch:
        if self._lengths is not None:
            whole = self._lengths.add_to(whole)
        step = join_shards(whole, *self.shard)
        if self._read_ahead:
            self._hint(step)
        batch = self._fill(step)
        if self._loss is not None:
            self._add_counts(batch, self._loss.name, *self._loss.totals(whole, self._reader))
        return batch

    def __getitems__(self, numbers: Sequence[int]) -> list[Batch]:
        """torch's `DataLoader` calls this to collate examples, which these are not."""
        if len(numbers) > 1:
            raise ValueError(
                f"A DataLoader asked for {len(numbers)} of these to make one batch, but each is a "
                "whole batch already. Use agnoload.adapters.torch.loader(batches), or with "
                "transformers, agnoload.adapters.transformers.Trainer."
            )
        return [self[number] for number in numbers]

    def __iter__(self) -> Iterator[Batch]:
        # Sequence's own would take an IndexError from the source for the end of the plan.
        return (self[number] for number in range(len(self)))

    def _hint(self, step: Step) -> None:
        # The step itself too: after a start or a jump, its reads can at least overlap each other.
        self._reader.will_read(step.indices)
        if (number := step.number + self._read_ahead) < len(self):
            later = self.plan[number]
            if later.num_rows % self.shard[1] == 0:
                self._reader.will_read(join_shards(later, *self.shard).indices)

    def _fill(self, step: Step, *, read: bool = True) -> Batch:
        max_segments = self.plan.outline.max_segments
        slots = Slots(step) if max_segments is None else PackedSlots(step, max_segments)
        batch = {}
        kinds = {name: feature.follows is not None for name, feature in self._features.items()}
        columns = self._reader.columns(step.indices, kinds) if read and len(step.indices) else {}
        for name, feature in self._features.items():
            batch[name] = self._array(name, feature, columns.get(name), slots)
        for name in self._planned:
            segments, positions = slots.segments_and_positions(name)
            batch[f"{name}_segment_ids"], batch[f"{name}_positions"] = segments, positions
            self._add_counts(batch, name, step.num_tokens[name], step.num_next_tokens[name])
        batch["example_ids"] = slots.per_example(step.indices, self._ids)
        if self.plan.outline.has_pieces:
            starts = Feature(None, np.dtype(np.int32), (), 0)
            batch["example_starts"] = slots.per_example(step.starts[self._planned[0]], starts)
        batch["num_examples"] = np.array(step.num_examples, self._count_type)
        batch["step"] = np.array(step.number, self._count_type)
        return batch

    def _array(
        self, name: str, feature: Feature, column: Column | None, slots: Slots
    ) -> NDArray[Any]:
        step, planned, keep_last = slots.step, feature.follows, self.plan.outline.keep_last
        if planned is None:
            if isinstance(column, np.ndarray):
                return slots.per_example(converted(column, name, feature, step), feature)
            return slots.per_example(None, feature)
        if not isinstance(column, Ragged):
            return slots.per_token(None, feature, planned)
        check_planned_lengths(column, name, planned, step)
        array = None if keep_last else slots.copy_tokens(column, feature, planned)
        if array is None:
            tokens = take_tokens(column, planned, step, keep_last)
            tokens = converted(tokens, name, feature, step, step.lengths[planned])
            array = slots.per_token(tokens, feature, planned)
        if self._loss is not None and name == self._loss.name:
            self._loss.check(step, array[slots.ones(planned) > 0])
        return array

    def _add_counts(self, batch: Batch, name: str, tokens: int, next_tokens: int) -> None:
        batch[f"{name}_num_tokens"] = np.array(tokens, self._count_type)
        batch[f"{name}_num_next_tokens"] = np.array(next_tokens, self._count_type)

    def with_shard(self, index: int | Sequence[int], count: int) -> Self:
        """The same batches for another shard. Nothing is read."""
        other = copy.copy(self)
        other.shard = checked_shard(self.plan, (index, count))
        return other

    def with_plan(self, plan: Plan) -> Self:
        """The same source, options and shard under another plan, such as one from `rebudget`."""
        if plan is self.plan:
            return self
        other = copy.copy(self)
        Batches.__init__(other, self.source, plan, shard=self.shard, **self._options)
        return other

    def state(self, step: int) -> dict[str, Any]:
        """A small JSON value from which to resume at `step`, the first one not yet trained on."""
        return self.plan.state(step)

    def resume(self, state: Mapping[str, Any]) -> tuple[Self, int]:
        """These batches with the changes that `state` records, and the step at which to go on."""
        plan, step = self.plan.resume(state)
        return self.with_plan(plan), step

    @property
    def fingerprint(self) -> str:
        """A hash of the plan and of the form of the batches, which all hosts must agree on."""
        features = [(name, str(f.dtype), f.trailing) for name, f in self._features.items()]
        sampled = self._lengths and self._lengths.fingerprint(self.plan)
        return digest([self.plan.fingerprint, features, self.with_shard(0, 1).shapes, sampled])

    def check_start(self, start_step: int) -> int:
        """`start_step` as an int, if this shard can be read from there to the end."""
        start_step = whole_number("start_step", start_step, 0, len(self))
        check_shard(
            0, self.shard[1], [rows_of(shape) for shape in self.plan.shapes_from(start_step)]
        )
        return start_step

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of this shard's batches, largest first."""
        fitting = [shape for shape in self.plan.shapes if rows_of(shape) % self.shard[1] == 0]
        return [local_shape(self._padded(shape), self.shard) for shape in fitting]

    def _padded(self, shape: Shape) -> Shape:
        return shape if self._lengths is None else self._lengths.shape(rows_of(shape))

    def dummies(self, start_step: int = 0) -> Iterator[Batch]:
        """A made-up batch of every shape from `start_step` on, largest first. Nothing is read.

        Each row is one example of full length, the worst case for memory. Values are 0, a loss mask
        is on throughout, and `step` and `example_ids` are -1.
        """
        return map(self.dummy, self.plan.shapes_from(self.check_start(start_step)))

    def dummy(self, shape: Shape) -> Batch:
        """This shard's rows of a made-up step of any global shape, as in `dummies`."""
        step = join_shards(full_step(self._padded(checked_shape(self.plan, shape))), *self.shard)
        batch = self._fill(step, read=False)
        for name in self._features:
            batch[name][...] = 0
        if (loss := self._loss) is not None:
            batch[loss.name][...] = 1
            counts = step.num_tokens[loss.planned], step.num_next_tokens[loss.planned]
            self._add_counts(batch, loss.name, *counts)
        return batch

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plan": shareable(self.plan)}

    def __repr__(self) -> str:
        return f"<Batches: shard {self.shard[0]} of {self.shard[1]} of {self.plan!r}>"


def _index_type(largest: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)

"""One step of a plan to one batch: read its entries, lay them out, and add the other keys."""

import copy
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.counting import Counter
from agnoload.batching.cutting import Cutter
from agnoload.batching.dummy import full_step
from agnoload.batching.examples import is_text
from agnoload.batching.filling import Slots, without_padding
from agnoload.batching.loss_tokens import count_entries
from agnoload.batching.made_features import JOIN_MASK, declared_masks
from agnoload.batching.mask_names import (
    COUNTS,
    all_usual_masks,
    is_companion,
    is_on,
    marker,
    usual_feature,
)
from agnoload.batching.masks import settle_masks
from agnoload.batching.options import Options, require_among
from agnoload.batching.packed_slots import PackedSlots
from agnoload.batching.padded_shapes import PaddedShapes
from agnoload.batching.reading import Reader, some_entries
from agnoload.batching.samples import Samples
from agnoload.batching.schema import Feature, Schema, find_features
from agnoload.batching.shards import Shard
from agnoload.core.ragged import Column
from agnoload.planning.plan import Plan
from agnoload.planning.step import Shape, Step, join_shards

Batch = dict[str, NDArray[Any]]

_COUNT = Feature(follows=None, dtype=np.dtype(np.int32), trailing=(), pad=0)
_SOURCE = replace(_COUNT, pad=-1)


class Builder:
    """All that the batches of a run have in common, worked out once and alike on all hosts."""

    def __init__(self, source: Any, plan: Plan, options: Options) -> None:
        self._options, self._data = options, _data_of(plan)
        self.reader = Reader(source, plan, options)
        samples = Samples(self.reader, plan.outline.telling_examples)
        names = _chosen_features(samples, plan, options)
        unaligned = [name for name in names if name not in options.aligned]
        self.shapes = PaddedShapes(plan, self.reader, samples, unaligned, options.pad_to)
        planned = self.shapes.planned
        # Sorted, since hosts may have built their dicts in different orders.
        names = sorted({*names, *planned})
        features = find_features(samples, self.reader.parts, planned, names, options)
        self._follows = {name: feature.follows for name, feature in features.items()}
        self.reader.require(self._follows, plan.outline.source_names)
        inexact = options.exact_lengths
        bounded = ([] if inexact else planned) if isinstance(inexact, bool) else inexact
        require_among("exact_lengths", bounded, planned, "planned feature")
        require_among("lengths_only", options.lengths_only, planned, "planned feature")
        self._bounded = frozenset([*bounded, *options.pad_to])
        self.schema = Schema(
            features=features,
            planned=planned,
            id_type=_index_type(plan.num_examples),
            with_segments=tuple(name for name in planned if name not in options.lengths_only),
            with_lengths=planned if "lengths" in options.extra_keys else (*options.lengths_only,),
        )
        self._ids = replace(_SOURCE, dtype=self.schema.id_type)
        declared = declared_masks(self.reader.parts)
        self._masks = settle_masks(features, samples, options.loss_mask, declared, self.reader.held)
        if options.features is None and options.loss_mask is not False:
            strays = {*declared, *all_usual_masks(planned)} - {*names, *samples.head}
            self.reader.watch_for(strays, plan.outline.source_names)
        self._padded = {name: each for name, each in self._masks.items() if each.padding}
        self._follow(plan)
        self._check_names()

    def for_plan(self, source: Any, plan: Plan) -> "Builder":
        """A builder for another plan. If that is of the same data, nothing is read again."""
        if _data_of(plan) != self._data:
            return Builder(source, plan, self._options)
        other = copy.copy(self)
        other._follow(plan)
        return other

    def _follow(self, plan: Plan) -> None:
        """Set all that can change when a run changes its course."""
        self._outline = outline = plan.outline
        self._cutter = Cutter(self._bounded, outline.has_pieces, outline.keep_last)
        self.counter = Counter(
            plan, self.reader, self._cutter, self.schema, self._masks, self._options.loss_counts
        )
        self.schema = replace(self.schema, missing_counts=self.counter.missing)
        self._markers = dict.fromkeys(self._needed_markers(), 1)
        padded = (self.shapes.shape(shape).values() for shape in plan.shapes)
        self.most_slots = max(rows * width for shape in padded for rows, width in shape)
        self._count_type = _index_type(max(len(plan), self.most_slots))

    def _needed_markers(self) -> list[str]:
        """The keys that tie a loss mask to its feature, where views could not tell by its name."""
        owners = {mask: name for name, masks in self._masks.items() for mask in masks.loss}
        segmented = self.schema.with_segments
        sequences = [n for n in segmented if n not in owners and not is_companion(n, segmented)]
        return [
            marker(mask, feature)
            for mask, feature in owners.items()
            if mask in self.schema.planned
            or f"{mask}_num_tokens" in self.counter.missing
            or usual_feature(mask, sequences) != feature
        ]

    def _check_names(self) -> None:
        stems = [
            *self.schema.planned,
            *(m for each in self._masks.values() for m in each.loss),
        ]
        added = {f"{stem}_{end}" for stem in stems for end in ("segment_ids", "positions", *COUNTS)}
        added |= {"step", "num_examples", "example_ids", "example_starts", *self._markers}
        added |= {
            *self._options.extra_keys,
            *(f"{name}_lengths" for name in self.schema.with_lengths),
        }
        if taken := sorted((added - {"lengths"}) & set(self._follows)):
            raise ValueError(
                f"The source has a feature {taken[0]!r}, but batches use that key too. Leave "
                "it out with features=[...], or rename it with open_source(features={new: old})."
            )

    def will_build(self, whole: Step, shard: Shard) -> None:
        """Tell the sources, without waiting, all that `build` is going to read."""
        whole = self.shapes.add_to(whole)
        self.reader.will_read(join_shards(whole, *shard), self._follows, self._cutter)
        if (others := self._others(whole, shard)) is not None:
            self.counter.will_count(others)

    def build(self, whole: Step, shard: Shard) -> Batch:
        whole = self.shapes.add_to(whole)
        step = whole if shard == (0, 1) else join_shards(whole, *shard)
        columns: dict[str, Column] = {}
        if len(step.indices):
            step, columns = self.reader.read(step, self._follows, self._cutter)
        counts = self.counter.counts(whole, step, columns, self._others(whole, shard))
        return self._lay_out(step, columns, counts)

    def dummy(self, shape: Shape, shard: Shard) -> Batch:
        whole = full_step(self.shapes.shape(shape))
        step = join_shards(whole, *shard)
        batch = self._lay_out(step, {}, self.counter.counts(whole, step, None, None))
        masks = {name for each in self._masks.values() for name in each.names}
        for name in self._follows:
            batch[name][...] = name in masks
        return batch

    def _others(self, whole: Step, shard: Shard) -> Step | None:
        """The entries of other hosts, if there are any and the counts depend on their masks."""
        if not self.counter.needs_others or shard[1] == 1:
            return None
        is_own = np.isin(whole.rows // (whole.num_rows // shard[1]), shard[0])
        return None if is_own.all() else some_entries(whole, ~is_own)

    def _lay_out(self, step: Step, columns: dict[str, Column], counts: dict[str, int]) -> Batch:
        schema, width = self.schema, self._outline.segments_for(step.shape)
        slots = Slots(step) if width is None else PackedSlots(step, width)
        batch = {
            name: slots.fill(name, f, columns.get(name)) for name, f in schema.features.items()
        }
        padded = self._padded if columns else {}
        for name in schema.with_segments:
            places = slots.segments_and_positions(name)
            if name in padded and (padding := padded[name].padding):
                places = without_padding(*places, is_on(padding, batch[padding]))
            batch[f"{name}_segment_ids"], batch[f"{name}_positions"] = places
        for name in schema.with_lengths:
            real = count_entries(padded[name], columns)[0][:, 0] if name in padded else None
            batch[f"{name}_lengths"] = slots.per_example(
                step.lengths[name] if real is None else real, _COUNT
            )
        batch["example_ids"] = slots.per_example(step.indices, self._ids)
        if self._outline.has_pieces:
            batch["example_starts"] = slots.per_example(step.starts[schema.planned[0]], _COUNT)
        if "source_ids" in self._options.extra_keys:
            batch["source_ids"] = slots.per_example(step.sources, _SOURCE)
        epoch = {"epoch": step.epoch} if "epoch" in self._options.extra_keys else {}
        always = {"num_examples": step.num_examples, "step": step.number}
        for key, value in {**counts, **self._markers, **epoch, **always}.items():
            batch[key] = np.array(value, self._count_type)
        return batch


def _data_of(plan: Plan) -> tuple[Any, ...]:
    """All of a plan that decides how examples are read and augmented."""
    outline = plan.outline
    return plan.features, outline.source_names, outline.source_sizes, outline.seed


def _chosen_features(samples: Samples, plan: Plan, options: Options) -> list[str]:
    if options.features is not None:
        return [*options.features, *([] if options.join is None else [JOIN_MASK])]
    needed = (*plan.features, *options.pad_to)
    text = [name for name, value in samples.head.items() if name not in needed and is_text(value)]
    if text:
        warnings.warn(
            f"Batches leave out {text}, which are not numbers. To say what they should hold, and "
            "to silence this, pass features=[...].",
            stacklevel=4,
        )
    return [name for name in samples.head if name not in text]


def _index_type(largest: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)

"""From steps to batches: read a few steps at once, then lay each out and add the other keys."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from agnoload.batching.counting import Counter, checked_counts
from agnoload.batching.layout import Filler, Layout, Places, Slots, converted, filled
from agnoload.batching.masks import Masks, Tokens
from agnoload.batching.reading import Reader, some_entries, stacked
from agnoload.batching.schema import Feature, Options, Schema, require_among, unknown_masks
from agnoload.core.fields import COUNTS, MASKS
from agnoload.core.ragged import Array, Column, DType, Runs, offsets_of
from agnoload.core.source import sequences
from agnoload.planning.plan import Plan
from agnoload.planning.step import Shape, Step, count_tokens, join_shards, rows_of

Batch = dict[str, Array]
Shard = tuple[int | Sequence[int], int]
_COUNT = Feature(follows=None, dtype=np.dtype(np.int32), trailing=(), pad=0)
_SOURCE = replace(_COUNT, pad=-1)
_FLOAT32 = np.dtype(np.float32)
# A host reads the others' rows of concatenated files, to count them, in steps up to this size.
_MOST_SLOTS_COUNTED = 2**18


class Builder:
    """All that the batches of one shard have in common, worked out once."""

    def __init__(self, data: Any, plan: Plan, options: Options) -> None:
        self.options, self._data = options, _data_of(plan)
        self.reader = reader = Reader(data, plan, options)
        planned, features = reader.planned, reader.features
        require_among("lengths_only", options.lengths_only, planned, "planned feature")
        every = {name: _masks_of(name, reader, plan, options) for name in planned}
        self.masks = {
            name: masks for name, masks in every.items() if masks.names or masks.has_context
        }
        _check_named_masks(options, every.values(), features)
        keys = {name: "loss_mask" if len(planned) == 1 else f"{name}_loss_mask" for name in planned}
        kept = {name: features[name] for name in reader.kept}
        # A mask of the source gives up such a key, which views take for the product of all masks.
        kept = {n: f for n, f in kept.items() if not (f.role in MASKS and n in keys.values())}
        keys = {name: key for name, key in keys.items() if every[name].has_weights}
        for name, key in keys.items():
            kept[key] = _mask_feature(name, key, every[name], features, options)
        known = {**features, **kept}
        require_among("aligned", options.aligned, known, "feature")
        require_among("dtypes", options.dtypes, known, "feature")
        if isinstance(options.pad_value, Mapping):
            require_among("pad_value", options.pad_value, known, "feature")
        self.schema = Schema(
            features=dict(sorted(kept.items())),
            planned=planned,
            id_type=_index_type(plan.num_examples),
            with_segments=tuple(name for name in planned if name not in options.lengths_only),
            with_lengths=planned if "lengths" in options.extra_keys else (*options.lengths_only,),
            loss_masks=keys,
        )
        # A loss mask's counts stand under its key, and under the names of the masks behind it.
        self._loss_names = {
            name: [key, *(n for n in every[name].loss if n in kept and n != key)]
            for name, key in keys.items()
        }
        self._given = checked_counts(options.loss_counts, self.masks, plan.num_examples)
        self._ids = replace(_SOURCE, dtype=self.schema.id_type)
        self._starts = replace(_COUNT, dtype=_index_type(reader.longest_file))
        self._follow(plan, (0, 1))
        self._check_names()

    def following(self, data: Any, plan: Plan, shard: Shard) -> "Builder":
        """A builder for another plan or shard. If the data are the same, nothing is read again."""
        other = (
            copy.copy(self) if _data_of(plan) == self._data else Builder(data, plan, self.options)
        )
        other._follow(plan, shard)
        return other

    def _follow(self, plan: Plan, shard: Shard) -> None:
        """Set all that can change with the shard, or when a run changes."""
        self.reader = reader = copy.copy(self.reader)
        reader.outline, self.shard = plan.outline, shard
        self._is_alone = np.size(shard[0]) == shard[1]
        self._kinds = COUNTS if plan.outline.overlap else COUNTS[:2]
        self.counters = {
            n: Counter(reader, n, masks, self._given) for n, masks in self.masks.items()
        }
        shapes = [reader.shape(shape) for shape in plan.shapes]
        self.most_slots = max(rows * width for shape in shapes for rows, width in shape.values())
        self._count_type = _index_type(max(len(plan), self.most_slots))
        self._assign_counts()
        widths = {width for shape in shapes for _, width in shape.values()}
        # Scalars that tell views what they could not tell from the arrays.
        self._markers = [f"{n}_unknown_role" for n in unknown_masks(reader.features, self.options)]
        for name, feature in self.schema.features.items():
            if not (feature.follows or plan.outline.segments) and widths & {*feature.trailing[:1]}:
                self._markers.append(f"{name}_per_example")

    def _assign_counts(self) -> None:
        """Each count comes from the plan, or from the masks, or is left to a sum over hosts."""
        self._by_plan: list[str] = []
        self._by_masks: list[str] = []
        missing: list[str] = []
        known: set[str] = set()
        is_small = not self.reader.longest_file or self.most_slots <= _MOST_SLOTS_COUNTED
        for name in self.reader.planned:
            is_exact, masked = name not in self.reader.bounded, self._loss_names.get(name, [])
            masks = self.masks.get(name)
            if is_exact and not (masks and masks.padding):
                self._by_plan.append(name)
                known |= {f"{name}_num_tokens", f"{name}_num_row_targets"}  # Whatever the edges.
            if not is_exact or (masks and masks.moves_tokens):
                masked = [name, *masked]
            can_count = masked and is_exact and self.options.loss_counts is not False
            if can_count and (self._is_alone or (is_small and self.counters[name].counts_others)):
                self._by_masks.append(name)
            else:
                missing += masked
        keys = (f"{name}_{kind}" for name in sorted(missing) for kind in self._kinds)
        absent = tuple(key for key in keys if key not in known)
        self.schema = replace(self.schema, missing_counts=absent)

    def _check_names(self) -> None:
        schema = self.schema
        stems = [*schema.planned, *(n for masks in self.masks.values() for n in masks.loss)]
        ends = ("segment_ids", "positions", "entry_ids", *COUNTS)
        added = {f"{stem}_{end}" for stem in (*stems, *schema.loss_masks.values()) for end in ends}
        added |= {"step", "num_examples", "example_ids", "example_starts", *self._markers}
        added |= {*self.options.extra_keys, *(f"{name}_lengths" for name in schema.with_lengths)}
        added |= {"loss_mask", *(f"{name}_loss_mask" for name in schema.planned)} & {
            name for name, f in schema.features.items() if f.role not in MASKS and f.follows
        }
        if taken := sorted((added - {"lengths"}) & set(schema.features)):
            raise ValueError(
                f"The source has a feature {taken[0]!r}, but batches use that key too. Leave "
                "it out with features=[...], or rename it with open_source(features={new: old})."
            )

    def bytes_of(self, step: Step) -> int:
        """About the size of this shard's batch."""
        sizes = (
            (math.prod(step.shape[f.follows]) if f.follows else len(step.indices))
            * math.prod(f.trailing)
            * f.dtype.itemsize
            for f in self.reader.features.values()
        )
        return sum(sizes) * np.size(self.shard[0]) // self.shard[1]

    def own_rows(self, whole: Step) -> Step:
        return whole if self.shard == (0, 1) else join_shards(whole, *self.shard)

    def other_rows(self, whole: Step) -> Step | None:
        """The entries of other hosts, if the counts depend on them."""
        if self._is_alone or not self._by_masks:
            return None
        is_own = np.isin(whole.rows // (whole.num_rows // self.shard[1]), self.shard[0])
        return some_entries(whole, ~is_own)

    def prefetch(self, whole: Step) -> None:
        """Tell the sources, without waiting, all that the batch of a step is going to read."""
        self.reader.prefetch(self.own_rows(whole), self.reader.features)
        if (others := self.other_rows(whole)) is not None:
            for name in self._by_masks:
                self.counters[name].prefetch(others)

    def dummy(self, shape: Shape) -> Batch:
        """A made-up step whose rows are each one example of full length, with its masks on."""
        whole = _full_step(self.reader.shape(shape))
        return Window(self, [whole], is_made_up=True).batch(0)

    def _from_plan(self, step: Step, name: str) -> list[float]:
        counts: list[float] = [step.num_tokens[name], step.num_next_tokens[name]]
        if len(self._kinds) > 2:
            counts.append(
                counts[0] - int(np.count_nonzero(np.bincount(step.rows, step.lengths[name])))
            )
        return counts

    def _add_counts(self, batch: Batch, name: str, counts: Sequence[float], dtype: DType) -> None:
        for kind, count in zip(self._kinds, counts, strict=False):
            batch[f"{name}_{kind}"] = np.array(count, dtype)

    def add_scalars(self, batch: Batch, whole: Step, tokens: Mapping[str, Tokens]) -> None:
        """`tokens` has those of each sequence with masks, unless the step is made up."""
        dtype = self._count_type
        for name in self._by_plan:
            self._add_counts(batch, name, self._from_plan(whole, name), dtype)
        for key in self.schema.missing_counts:
            batch.pop(key, None)
        others = self.other_rows(whole) if tokens else None
        for name in self._by_masks:
            if tokens:
                real, weights = self.counters[name].totals(tokens[name], others)
            else:
                real = weights = self._from_plan(whole, name)
            if self.masks[name].moves_tokens:
                self._add_counts(batch, name, real, dtype)
            names = self._loss_names.get(name, [])
            for mask in names:
                has_fractions = batch[names[0]].dtype.kind == "f"
                self._add_counts(batch, mask, weights, _FLOAT32 if has_fractions else dtype)
        if "epoch" in self.options.extra_keys:
            batch["epoch"] = np.array(whole.epoch, dtype)
        for key in self._markers:
            batch[key] = np.array(1, dtype)
        batch["num_examples"] = np.array(whole.num_examples, dtype)
        batch["step"] = np.array(whole.number, dtype)

    def ids_of(self, entries: Step) -> dict[str, tuple[Array, Feature]]:
        """The per-example values that come from the plan."""
        found = {"example_ids": (entries.indices, self._ids)}
        if self.reader.outline.has_pieces:
            found["example_starts"] = entries.starts[self.schema.planned[0]], self._starts
        if "source_ids" in self.options.extra_keys:
            found["source_ids"] = entries.sources, _SOURCE
        return found


class Window:
    """A few steps of one shard. Their tokens have been found, and are copied batch by batch."""

    def __init__(
        self, builder: Builder, steps: Sequence[Step], *, is_made_up: bool = False
    ) -> None:
        reader = builder.reader
        self._builder, self._whole, self._is_made_up = builder, steps, is_made_up
        own = [builder.own_rows(step) for step in steps]
        entries = stacked(own)
        widths = [reader.outline.segments_for(step.shape) for step in steps]
        self._places = places = Places(own, entries.rows, widths)
        self._ids = {key: places.spread(*each) for key, each in builder.ids_of(entries).items()}
        if reader.separators:  # A row of `chunk` holds one source, which any of its examples names.
            self._owners = np.append(entries.indices, 0).take(places.by_row[:-1])
        columns: dict[str, Column] = {}
        if len(entries.indices) and not is_made_up:
            columns = reader.read(entries, reader.features)
            for counter in builder.counters.values():
                counter.check_given(entries, columns)
        self._slots = {
            name: Slots(
                places, name, sequences(columns[name]).lengths if columns else entries.lengths[name]
            )
            for name in reader.planned
        }
        for name in reader.bounded.intersection(reader.planned) if places.is_packed else ():
            for row in np.flatnonzero(self._slots[name].gaps < 0)[:1]:
                used, gap = self._slots[name].used[row], self._slots[name].gaps[row]
                ids = entries.indices[entries.rows == row].tolist()
                raise ValueError(
                    f"The examples {ids} share a row, and have {used} tokens in {name!r}, which "
                    f"is padded to {used + gap}. Raise pad_to."
                )
        self._sequences: dict[str, Filler] = {}
        self._values: dict[str, Array | Runs] = {}
        for name, column in columns.items():
            feature = reader.features[name]
            if feature.follows:
                slots = self._slots[feature.follows]
                self._sequences[name] = Filler(slots, name, feature, sequences(column))
            elif isinstance(column, np.ndarray):
                self._values[name] = column
            else:
                self._values[name] = Runs(column, places.edges)

    def batch(self, k: int) -> Batch:
        builder, places, schema = self._builder, self._places, self._builder.schema
        layouts = {name: slots.layout(k) for name, slots in self._slots.items()}
        arrays: Batch = {}
        for name, feature in builder.reader.features.items():
            if name in self._sequences:
                arrays[name] = self._sequences[name].fill(k, layouts[feature.follows or name])
            elif feature.follows:
                arrays[name] = filled(
                    layouts[feature.follows].segments.shape + feature.trailing, feature
                )
            else:
                arrays[name] = places.spread(self._per_example(k, name, feature), feature, k)
            if self._is_made_up:
                arrays[name][...] = feature.role in MASKS and feature.follows != name
        tokens = {name: self._masked(k, name, arrays, layouts[name]) for name in builder.masks}
        batch = {name: arrays[name] for name in schema.features}
        for name in schema.with_segments:
            own = tokens.get(name) or layouts[name]
            batch[f"{name}_segment_ids"], batch[f"{name}_positions"] = own.segments, own.positions
            if name in tokens and builder.masks[name].is_packed:
                batch[f"{name}_entry_ids"] = layouts[name].segments * (own.segments > 0)
        for name in schema.with_lengths:
            lengths = self._slots[name].lengths[places.entries_of[k]]
            if name in tokens and builder.masks[name].padding:
                is_real = (tokens[name].segments > 0)[layouts[name].segments > 0]
                lengths = np.ediff1d(offsets_of(is_real)[offsets_of(lengths)])
            batch[f"{name}_lengths"] = places.spread(lengths, _COUNT, k)
        for key, spread in self._ids.items():
            batch[key] = places.part(spread, k)
        builder.add_scalars(batch, self._whole[k], {} if self._is_made_up else tokens)
        return batch

    def _per_example(self, k: int, name: str, feature: Feature) -> Array | None:
        column, ids = self._values.get(name), self._places.steps[k].indices
        if column is None or not len(ids):
            return None
        values = column.copy(k) if isinstance(column, Runs) else column[self._places.entries_of[k]]
        return converted(values.reshape(len(ids), *feature.trailing), name, feature, ids.item)

    def _masked(self, k: int, name: str, arrays: Batch, layout: Layout) -> Tokens:
        """Apply the masks of a sequence, and put their product among the arrays."""
        step, masks, context = self._places.steps[k], self._builder.masks[name], None
        segments, positions, _ = layout
        if step.context is not None and masks.has_context:
            context = np.zeros(segments.shape, bool)
            context[segments > 0] = positions[segments > 0] < step.context.repeat(
                step.lengths[name]
            )
        if self._is_made_up:
            tokens = Tokens(segments, positions, segments > 0)
        else:
            owners = self._owners[self._places.rows_of[k], None] if masks.separators else None
            tokens = masks.apply(arrays, segments, positions, context, owners)
        if tokens.weights is not None and (key := self._builder.schema.loss_masks.get(name)):
            arrays[key] = tokens.weights.astype(self._builder.schema.features[key].dtype)
        return tokens


def _masks_of(planned: str, reader: Reader, plan: Plan, options: Options) -> Masks:
    roles = {name: f.role for name, f in reader.features.items() if f.follows == planned}
    masks = Masks.of(planned, roles, has_loss=options.has_loss).probed(reader.source, reader.probes)
    is_packed = masks.is_packed or (reader.has_seq_lengths and "position_ids" in masks.edges)
    separators = reader.separators if planned in plan.features else None
    return replace(
        masks,
        separators=separators,
        is_packed=is_packed or bool(separators),
        has_context=plan.outline.overlap > 1 and planned in plan.features,
    )


def _check_named_masks(
    options: Options, masks: Iterable[Masks], features: Mapping[str, Feature]
) -> None:
    applied = [name for each in masks for name in each.loss]
    if unknown := [name for name in options.named_masks if name not in applied]:
        fit = [n for n, f in features.items() if f.follows not in (None, n) and not f.trailing]
        raise ValueError(
            f"loss_mask={unknown[0]!r} is not a sequence feature that is as long as a planned "
            f"one. Pass one of {fit}."
        )


def _mask_feature(
    planned: str, key: str, masks: Masks, features: Mapping[str, Feature], options: Options
) -> Feature:
    """The loss mask has the type of the source's mask of that name, if that holds the weights."""
    dtype = np.dtype(options.dtypes.get(key, features[key].dtype if key in features else np.int32))
    if dtype.kind != "f" and any(features[name].dtype.kind == "f" for name in masks.loss):
        dtype = _FLOAT32
    return Feature(planned, dtype, (), dtype.type(0), "loss_mask")


def _data_of(plan: Plan) -> tuple[object, ...]:
    """All of a plan that decides how examples are read and what batches hold."""
    outline = plan.outline
    sources = outline.source_names, outline.source_sizes
    return (
        plan.features,
        sources,
        outline.seed,
        outline.planner,
        outline.overlap,
        outline.truncated_unnamed,
    )


def _index_type(largest: int) -> DType:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)


def _full_step(shape: Shape) -> Step:
    rows = rows_of(shape)
    lengths = {name: np.full(rows, width) for name, (_, width) in shape.items()}
    tokens, next_tokens = count_tokens(lengths)
    return Step(
        number=-1,
        epoch=0,
        shape=shape,
        indices=np.full(rows, -1),
        rows=np.arange(rows),
        starts=dict.fromkeys(shape, np.zeros(rows, np.int64)),
        lengths=lengths,
        source_lengths=lengths,
        num_tokens=tokens,
        num_next_tokens=next_tokens,
        num_examples=rows,
        sources=np.zeros(rows, np.int64),
        passes=np.zeros(rows, np.int64),
    )

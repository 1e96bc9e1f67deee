"""Three examples in the form of a run's batches, which can be laid out in any rows."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.adapters.model_check.comparisons import (
    FULL_ROW,
    OTHER_PADDING,
    PADDING,
    SWAPPED,
    Comparison,
    Sample,
    three_unlike,
)
from agnoload.batching.batches import Batch, Batches
from agnoload.batching.schema import Schema
from agnoload.core.fields import COUNTS
from agnoload.core.ragged import Ints, ceil_div
from agnoload.views.loss import applied_mask, mask_key, slot_weights, with_totals
from agnoload.views.segments import (
    entry_ids,
    has_places,
    is_packed,
    is_prepacked,
    planned_features,
    segmented_features,
)

Example = dict[str, NDArray[Any]]
"""The tokens and per-example values of one example, under the keys of a batch."""

Rows = Sequence[Sequence[Example]]
"""The examples of each row. A row without any is filler."""

Widths = dict[str, int]
"""The length of a row, by feature."""

# Unequal, so that a mean over rows differs from a mean over tokens.
_LENGTHS = (12, 7, 4)
_MOST_STEPS_READ = 64


def samples_of(
    batches: Batches, start_step: int, *, repeats: int = 1, parts: int = 1
) -> Iterator["SampleStep"]:
    """Samples to try in turn: the sharpest and cheapest first, and then those more like the run."""
    sample = partial(SampleStep, batches, start_step, repeats=repeats, parts=parts)
    yield sample()
    yield sample(is_made_up=False, has_run_width=True)
    yield sample(has_run_width=True, has_run_rows=True)
    yield sample(is_made_up=False, has_run_width=True, has_run_rows=True)


class SampleStep(Sample):
    """Real examples, or short ones that are cut from them and given other tokens of the data.

    All hosts read the same rows, and so get the same examples.

    Args:
        batches: those of the run.
        start_step: the first step from which real examples may be read.
        repeats: how many times each row is laid out, for models that need a multiple of rows.
        parts: the microbatches that a batch is split into.
        has_run_width: whether rows are as long as the run's, and not just long enough.
        has_run_rows: whether filler makes the rows as many as a microbatch of the run has.

    Attributes:
        examples: three of them, the longest first.
        is_padded: False if all examples of the run seem to be of one length.
        joins_rows: whether the model is given all rows as one. Then a full row is all of them.

    >>> from agnoload import pack
    >>> plan = pack([3, 2, 2], max_tokens=8, row_length=8)
    >>> sample = SampleStep(Batches([{"tokens": [7, 8, 9][:n]} for n in (3, 2, 2)], plan))
    >>> sample.batch([sample.examples[:2], []])["tokens_segment_ids"].tolist()
    [[1, 1, 1, 2, 2, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0]]
    """

    joins_rows = False

    def __init__(
        self,
        batches: Batches,
        start_step: int = 0,
        *,
        repeats: int = 1,
        parts: int = 1,
        is_made_up: bool = True,
        has_run_width: bool = False,
        has_run_rows: bool = False,
    ) -> None:
        self._schema, self._repeats, self.is_made_up = batches.schema, repeats, is_made_up
        self._follows, self.needs_losses = partial(follows, self._schema), is_made_up
        self._random = np.random.default_rng(0)
        real = self._read(batches.with_shard(0, batches.shard[1]), start_step)
        self._run_rows = max(len(self._template["example_ids"]) // parts, 1)
        self._least_rows = self._run_rows * has_run_rows
        self.is_packed = is_packed(self._template)
        self._has_places = has_places(self._template)
        self.is_continuous = any(
            name not in self._template or self._template[name].dtype.kind not in "iub"
            for name in self._sequences
        )
        self._run_widths = {f: self._template[f"{f}_segment_ids"].shape[1] for f in self._sequences}
        self._widest = {
            name: max([width, *(shape[name][1] for shape in batches.shapes if name in shape)])
            for name, width in self._run_widths.items()
        }
        # The slots that overlap another row are predicted, and not read.
        self._longest = {f: n - batches.plan.outline.overlap for f, n in self._widest.items()}
        self._most_segments = max(self._longest.values(), default=1)
        if self._has_places:
            self._most_segments = self._template["example_ids"].shape[1]
        self.is_padded = self.is_packed or len(batches.shapes) > 1
        self.is_padded |= any(_length(e, f) < n for e in real for f, n in self._longest.items())
        masks = [name for name, f in self._schema.features.items() if f.role == "padding_mask"]
        self._numbering = {name for name in masks if self._template[name].max() > 1}
        self._values, self._real = self._values_in(real), sorted(real, key=self._size, reverse=True)
        self.examples = self._chosen()
        self._variants = [self.examples] * 2
        if is_made_up:
            self.examples = [
                self._made_up(*pair) for pair in zip(self.examples, _LENGTHS, strict=True)
            ]
            self._variants = [[self._varied(each) for _ in range(3)] for each in self.examples[:2]]
        self._widths = {name: self._width(name, has_run_width) for name in self._sequences}
        self._scalars = {key: value for key, value in self._template.items() if not value.ndim}
        self._scalars |= self._counts(self._laid_out([[each] for each in self.examples]))

    def _read(self, batches: Batches, start_step: int) -> list[Example]:
        real = list[Example]()
        for number in range(min(start_step, len(batches) - 1), len(batches))[:_MOST_STEPS_READ]:
            self._template = _with_segments(self._schema, batch := batches[number])
            self._added = self._template.keys() - batch.keys()
            self._sequences = segmented_features(self._template)
            self._of_one_step = sorted(
                islice(self._examples_of(self._template), 64), key=self._size
            )
            real += self._of_one_step
            # A single token has no next one to predict.
            telling = [each for each in real if self._size(each) != len(self._sequences) > 0]
            if len(telling if self._sequences else real) >= len(_LENGTHS):
                break
        if not real:
            raise RuntimeError("The first steps hold no example with a token to predict.")
        return telling or real

    def _size(self, example: Example) -> int:
        return sum(_length(example, name) for name in self._sequences)

    def _fits(self, row: Sequence[Example]) -> bool:
        return all(sum(_length(e, f) for e in row) <= n for f, n in self._longest.items())

    def _examples_of(self, batch: Batch) -> Iterator[Example]:
        """The examples that have a target."""
        targets = {
            name: slot_weights(batch, name, mask, "num_tokens")
            for name in planned_features(batch)
            if (mask := applied_mask(batch, name))
        }
        for row, place, slots in _segments_of(batch):
            has_target = all(on[row, slots[name]].any() for name, on in targets.items())
            # A source of a mixture may lack a sequence, such as the patches of an image.
            if has_target and any([*map(len, slots.values())] or [True]):
                own = (row, place) if has_places(batch) else row
                yield {
                    key: values[row, slots[f]] if (f := self._follows(key)) else values[own]
                    for key, values in batch.items()
                    if values.ndim
                }

    def _values_in(self, real: list[Example]) -> dict[str, NDArray[Any]]:
        """For each sequence, the values to draw from. End-of-sequence tokens are left out."""
        found = {}
        for name in planned_features(self._template):
            if name in self._template:
                seen = np.unique(np.concatenate([example[name][:-1] for example in real]))
                found[name] = seen if len(seen) > 1 else np.arange(2)
        return found

    def _chosen(self) -> list[Example]:
        """Three real examples, if possible with unlike values, such as classes, and lengths."""
        real = self._real
        if self.is_continuous or not self.is_made_up:  # They stay whole, and two share a row.
            real = [each for each in real if self._fits([each] * (1 + self.is_packed))] or real[-3:]
            real = real[::-1] if self.is_continuous else real
        names = [name for name, f in self._schema.features.items() if f.follows is None]
        traits = [([each[name].tobytes() for name in names], self._size(each)) for each in real]
        return sorted((real[n] for n in three_unlike(traits)), key=self._size, reverse=True)

    def _made_up(self, real: Example, limit: int) -> Example:
        """At most `limit` slots that end with the last target. Floats are not cut."""
        example = dict(real)
        if not self.is_continuous:
            limit = limit if self.is_padded else _LENGTHS[0]
            if self.is_packed:
                limit = max(min(limit, min(self._longest.values()) // 2), 2)
            # Sequences of one length may be aligned, so they are cut alike.
            masks = [real[key] for key in self._schema.loss_masks.values() if key in real]
            ends = {len(mask): np.flatnonzero(mask).max(initial=1) + 1 for mask in masks}
            for key in filter(self._follows, real):
                example[key] = real[key][: ends.get(len(real[key]))][-limit:]
            for name in self._sequences:
                if f"{name}_lengths" in example:
                    example[f"{name}_lengths"] = np.array(_length(example, name))
        return self._varied(example)

    def _width(self, name: str, has_run_width: bool) -> int:
        """Room for two examples if they are packed, and some padding if the run's rows allow it."""
        needed = max(_length(example, name) for example in self.examples)
        if self.is_packed:
            needed = sum(max(_length(e, name) for e in each) for each in self._variants)
        if has_run_width:
            fitting = [n for n in (self._run_widths[name], self._widest[name]) if n >= needed]
            return min(fitting, default=needed)
        return max(needed, min(needed + 3 * self.is_padded, self._longest[name]))

    def _counts(self, whole: Batch) -> Batch:
        """The counts of the made-up step, which holds each example once."""
        found = {"num_examples": np.int32((whole["example_ids"] >= 0).sum())}
        counted = {*self._template, *self._schema.missing_counts}
        for name in (*self._sequences, *self._schema.features):
            feature = self._follows(name)
            if feature in self._sequences and f"{name}_num_tokens" in counted:
                mask = None if name == feature else mask_key(whole, feature)
                found |= {
                    f"{name}_{n}": slot_weights(whole, feature, mask, n).sum() for n in COUNTS
                }
        return with_totals({}, found)

    def _varied(self, example: Example) -> Example:
        """The example with other tokens. One of three tokens or more keeps its last."""
        other = dict(example)
        for name, pool in self._values.items():
            other[name] = example[name].copy()
            part = other[name][:-1] if len(other[name]) > 2 else other[name]
            part[...] = self._random.choice(pool, part.shape)
        return other

    def apart(self, numbers: Sequence[int] = range(3)) -> Batch:
        return self.batch([[self.examples[number]] for number in numbers])

    def pair(self, first: int, second: int) -> Batch:
        a, b, c = self._variants[0][first], self._variants[1][second], self.examples[2]
        return self.batch([[a, b], [c], [c]])

    def pair_apart(self, first: int, second: int) -> Batch:
        a, b, c = self._variants[0][first], self._variants[1][second], self.examples[2]
        return self.batch([[a], [b], [c]])

    def comparisons(self) -> Iterator[Comparison]:
        def once(*rows: Sequence[Example], widths: Widths | None = None) -> list[tuple[int, Batch]]:
            return [(1, self.batch(rows, widths))]

        def bare(example: Example) -> list[tuple[int, Batch]]:
            return once([example], widths={f: _length(example, f) for f in self._sequences})

        a, b, c = self.examples
        yield from self.by_order_and_split()
        filler = "Filler rows change a loss from {:.6g} to {:.6g}."
        yield Comparison("filler", filler, once([c]), once([], [c], []))
        filler = "A microbatch of filler alone has the loss {:.6g}, and not 0."
        yield Comparison("filler", filler, once([]), [])
        if not self.is_padded:
            return
        # A model that takes only the run's shapes never sees an example without its padding.
        varied = [(1, self._with_other_padding(c))]
        refilled = Comparison("padding", OTHER_PADDING, once([c]), varied)
        yield Comparison("padding", PADDING, bare(c), once([c]), instead=refilled)
        if not self.is_packed:
            for real in self._of_one_step[:1]:  # as much padding as the run's rows have
                padded = once([real], widths=self._run_widths)
                yield Comparison("padding", PADDING, bare(real), padded, instead=refilled)
            return
        packing = (
            "Packing changes the loss of three examples from {:.6g} to {:.6g}, as if the model "
            "did not count each example's positions from its own start."
        )
        yield Comparison("packing", packing, once([a], [b], [c]), once([a, b], [c], []))
        first, second, copies = self._row_halves()
        alone = [(copies, self.batch([[each]], self._room_for(each))) for each in (first, second)]
        yield Comparison("packing", FULL_ROW, alone, [(1, self._full(first, second, copies))])
        one, other = self._full(first, second, copies), self._full(second, first, copies)
        worth = copies * max(self._size(first) // _LENGTHS[0] // len(self._sequences), 1)
        yield Comparison("packing", SWAPPED, [(1, one)], [(1, other)], worth)
        for long in islice((each for each in self._real if self._fits([each, a])), 1):
            count = max(min(self._room(a, long), self._most_segments - 1), 1)
            alone = [*once([long], widths=self._widest), (count, self.batch([[a]]))]
            joined = once([long, *[a] * count], widths=self._widest)
            yield Comparison("packing", FULL_ROW, alone, joined)

    def _with_other_padding(self, example: Example) -> Batch:
        """Floats keep their padding, which a model such as Whisper reads by design."""
        batch = self.batch([[example]])
        for name, pool in self._values.items():
            if pool.dtype.kind in "iu":
                padding = batch[name][:, _length(example, name) :]
                padding[...] = self._random.choice(pool, padding.shape)
        return batch

    def _room_for(self, *row: Example) -> Widths:
        return {f: max(n, sum(_length(e, f) for e in row)) for f, n in self._widths.items()}

    def _row_halves(self) -> tuple[Example, Example, int]:
        """Two examples, and the copies of each that fill a row.

        Copies show a fault more plainly than other examples would, since their errors add up.
        """
        most, (first, second) = self._most_segments, self.examples[:2]
        if self.is_made_up:
            limit = max(ceil_div(max(self._longest.values()), max(most // 2 * 2, 2)), _LENGTHS[0])
            first, second = (self._made_up(self._real[0], limit) for _ in range(2))
        each_row = max(min(self._room(first), self._room(second), most) // 2, 1)
        return first, second, each_row * (self._run_rows if self.joins_rows else 1)

    def _room(self, example: Example, *beside: Example) -> int:
        """How many copies of an example a row of the run has slots for."""
        left = {f: n - sum(_length(each, f) for each in beside) for f, n in self._longest.items()}
        return min(n // max(_length(example, f), 1) for f, n in left.items())

    def _full(self, first: Example, second: Example, copies: int) -> Batch:
        examples = [first] * copies + [second] * copies
        size = len(examples) // (self._run_rows if self.joins_rows else 1)
        rows = [examples[start : start + size] for start in range(0, len(examples), size)]
        needed = self._room_for(first, second)
        return self.batch(rows, {f: max(n, needed[f]) for f, n in self._widest.items()})

    def full_row(self) -> Batch:
        """A packed row of the run's length."""
        return self._full(*self._row_halves())

    def batch(self, rows: Rows, widths: Widths | None = None) -> Batch:
        """A batch of these rows, by default of the sample's own widths."""
        batch = self._laid_out(rows, widths)
        return {key: values for key, values in batch.items() if key not in self._added}

    def _laid_out(self, rows: Rows, widths: Widths | None = None) -> Batch:
        rows, widths = [*rows] * self._repeats, widths or self._widths
        rows += [[]] * (self._least_rows - len(rows))
        batch = {key: value.copy() for key, value in self._scalars.items()}
        for key in (key for key, values in self._template.items() if values.ndim):
            name, like = self._follows(key), self._template[key]
            shape = (widths[name], *like.shape[2:]) if name else like.shape[1:]
            if not name and self._has_places:
                shape = (max(shape[0], 2), *shape[1:])
            feature = self._schema.features.get(key)
            pad = feature.pad if feature else -1 if key in ("example_ids", "source_ids") else 0
            batch[key] = np.full((len(rows), *shape), pad, like.dtype)
            for number, row in enumerate(rows):
                if row and name:
                    values = np.concatenate(
                        [self._slots(key, name, *pair) for pair in enumerate(row)]
                    )
                    batch[key][number, : len(values)] = values
                elif row and self._has_places:
                    batch[key][number, : len(row)] = [example[key] for example in row]
                elif row:
                    batch[key][number] = row[0][key]
        return batch

    def _slots(self, key: str, name: str, place: int, example: Example) -> NDArray[Any]:
        """What an example at this place in its row puts under a key that follows `name`."""
        length, feature = _length(example, name), self._schema.features.get(key)
        # In rows that another tool packed, the source's own features show the edges too.
        role = feature.role if feature and is_prepacked(example, name) else None
        if key == f"{name}_entry_ids":
            return np.full(length, place * self._has_places + 1)
        if key == f"{name}_segment_ids" or (role == "padding_mask" and key in self._numbering):
            return np.full(length, place + 1)
        return (
            np.arange(length) if key == f"{name}_positions" or role == "positions" else example[key]
        )


def _length(example: Example, name: str) -> int:
    return len(example[f"{name}_segment_ids"])


def _with_segments(schema: Schema, batch: Batch) -> Batch:
    """The batch with the segment ids and positions that `lengths_only` leaves out."""
    found = dict(batch)
    for name in (f for f in schema.planned if f not in schema.with_segments and f in batch):
        lengths = batch[f"{name}_lengths"].reshape(len(batch[name]), -1)
        ends, slots = lengths.cumsum(1), np.arange(batch[name].shape[1])
        places = np.array([np.searchsorted(row, slots, "right") for row in ends])
        starts = np.take_along_axis(np.pad(ends, ((0, 0), (1, 0))), places, 1)
        is_real = slots < ends[:, -1:]
        found[f"{name}_segment_ids"] = (places + 1) * is_real
        found[f"{name}_positions"] = (slots - starts) * is_real
    return found


def _segments_of(batch: Batch) -> Iterator[tuple[int, int, dict[str, Ints]]]:
    """The row and place of each example, and its slots in each sequence.

    Those that another tool packed into one are examples each.
    """
    ids, names = batch["example_ids"], segmented_features(batch)
    for row, place in np.argwhere(ids.reshape(len(ids), -1) >= 0):
        slots = {name: np.flatnonzero(entry_ids(batch, name)[row] == place + 1) for name in names}
        parts = {
            name: np.split(own, np.flatnonzero(batch[f"{name}_positions"][row, own] == 0)[1:])
            for name, own in slots.items()
        }
        for k in range(max(map(len, parts.values()), default=1)):
            yield row, place, {name: each[min(k, len(each) - 1)] for name, each in parts.items()}


def follows(schema: Schema, key: str) -> str | None:
    """The sequence whose slots a key has, or None if it has a value for each example."""
    if key in schema.per_example_keys:
        return None
    if key in schema.features:
        return schema.features[key].follows or key
    return re.sub("_(segment_ids|positions|entry_ids)$", "", key)


def starting_their_rows(schema: Schema, batch: Batch) -> Batch:
    """The batch with all padding after the tokens. A packed batch stays as it is."""
    if is_packed(batch):
        return batch
    moved = dict(batch)
    for name in planned_features(batch):
        is_padding = batch[f"{name}_segment_ids"] == 0
        if not (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
            continue
        slots = np.arange(len(is_padding))[:, None], is_padding.argsort(axis=1, kind="stable")
        for key, values in batch.items():
            if values.ndim > 1 and follows(schema, key) == name:
                moved[key] = values[slots]
    return moved

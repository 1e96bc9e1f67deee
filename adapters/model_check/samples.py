"""Three short examples in the form of a run's batches, which can be laid out in any rows."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.batches import Batch, Batches
from agnoload.batching.schema import Schema
from agnoload.core.fields import COUNTS
from agnoload.core.ragged import Ints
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

# Unequal, so that a mean over rows differs from a mean over tokens.
_LENGTHS = (12, 7, 4)
_MOST_STEPS_READ = 8


class Sample(Protocol):
    """Three short examples to try a loss on.

    Attributes:
        is_packed: whether a row of the run can hold several examples.
    """

    is_packed: bool

    def apart(self, numbers: Sequence[int] = range(3)) -> Batch:
        """A batch of these examples, in rows of their own where there is a choice."""

    def pair(self, first: int, second: int) -> Batch:
        """A batch whose first row joins two examples, each in one of three variants."""


class SampleStep(Sample):
    """Examples that are cut from real ones and given other tokens, so that their values are valid.

    All hosts read the same rows, and so make up the same examples.

    Args:
        batches: those of the run.
        start_step: the first step from which real examples may be read.
        repeats: how many times each row is laid out, for models that need a multiple of rows.

    Attributes:
        examples: three of them, the longest first.
        is_padded: False if all examples of the run seem to be of one length.
        is_continuous: whether a sequence holds floats, as audio does. Nothing is cut then.

    >>> from agnoload import pack
    >>> plan = pack([3, 2, 2], max_tokens=8, row_length=8)
    >>> sample = SampleStep(Batches([{"tokens": [7, 8, 9][:n]} for n in (3, 2, 2)], plan))
    >>> sample.batch([sample.examples[:2], []])["tokens_segment_ids"].tolist()
    [[1, 1, 1, 2, 2, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0]]
    """

    def __init__(self, batches: Batches, start_step: int = 0, repeats: int = 1) -> None:
        self._schema, self._repeats = batches.schema, repeats
        self._follows = partial(follows, self._schema)
        self._random = np.random.default_rng(0)
        first_shard, real = batches.with_shard(0, batches.shard[1]), list[Example]()
        self.is_padded = len(batches.shapes) > 1
        for number in range(min(start_step, len(batches) - 1), len(batches))[:_MOST_STEPS_READ]:
            self._template = first_shard[number]
            real += self._examples_of(self._template)
            if len(real) >= len(_LENGTHS):
                break
        if not real:
            raise RuntimeError("The first steps hold no example with a token to predict.")
        self.is_packed = is_packed(self._template)
        self._has_places = has_places(self._template)
        self._sequences = segmented_features(self._template)
        self.is_continuous = any(
            name not in self._template or self._template[name].dtype.kind not in "iub"
            for name in self._sequences
        )
        self._longest = {
            name: max(shape[name][1] if name in shape else 0 for shape in batches.shapes)
            or self._template[f"{name}_segment_ids"].shape[1]
            for name in self._sequences
        }
        # The slots that overlap another row are predicted, and not read.
        self._longest = {f: n - batches.plan.outline.overlap for f, n in self._longest.items()}
        self.is_padded |= self.is_packed or any(
            _length(example, name) < longest
            for example in real
            for name, longest in self._longest.items()
        )
        masks = [name for name, f in self._schema.features.items() if f.role == "padding_mask"]
        self._numbering = {name for name in masks if self._template[name].max() > 1}
        self._values = self._values_in(real)
        self.examples = self._shortened(real)
        self._variants = [[self._varied(each) for _ in range(3)] for each in self.examples[:2]]
        self._widths = {name: self._width(name) for name in self._sequences}
        self._scalars = {key: value for key, value in self._template.items() if not value.ndim}
        self._scalars |= self._counts(self.apart())

    def _examples_of(self, batch: Batch) -> Iterator[Example]:
        """The examples that have a target, each up to its last one."""
        targets = {
            name: slot_weights(batch, name, mask, "num_tokens")
            for name in planned_features(batch)
            if (mask := applied_mask(batch, name))
        }
        for row, place, slots in islice(_segments_of(batch), 32):
            for name, on in targets.items():
                end = np.flatnonzero(on[row, slots[name]]).max(initial=-1) + 1
                whole = len(slots[name])
                # Sequences of one length may be aligned, so they are cut alike.
                slots = {k: each[:end] if len(each) == whole else each for k, each in slots.items()}
            sizes = [len(each) for each in slots.values()]
            if min(sizes, default=1) and max(sizes, default=2) > 1:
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

    def _shortened(self, real: list[Example]) -> list[Example]:
        real = sorted(real, key=lambda example: -sum(_length(example, f) for f in self._sequences))
        real = real[-len(_LENGTHS) :] if self.is_continuous else real
        examples = []
        for number, limit in enumerate(_LENGTHS):
            example = dict(real[min(number, len(real) - 1)])
            if not self.is_continuous:
                limit = limit if self.is_padded else _LENGTHS[0]
                if self.is_packed:
                    limit = max(min(limit, min(self._longest.values()) // 2), 2)
                example = {k: v[-limit:] if self._follows(k) else v for k, v in example.items()}
                for name in self._sequences:
                    if f"{name}_lengths" in example:
                        example[f"{name}_lengths"] = np.array(_length(example, name))
            examples.append(self._varied(example))
        return examples

    def _width(self, name: str) -> int:
        """Room for two examples if they are packed, and some padding if the run's rows allow it."""
        sizes = sorted(_length(example, name) for example in self.examples)
        needed = sum(sizes[-2:]) if self.is_packed else sizes[-1]
        return max(needed, min(needed + 3 * self.is_padded, self._longest[name]))

    def _counts(self, whole: Batch) -> Batch:
        """The scalars of the made-up step, which is step -1 and holds each example once."""
        found = {"step": np.int32(-1), "num_examples": np.int32(len(whole["example_ids"]))}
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

    def pair(self, first: int, second: int, *, joined: bool = True) -> Batch:
        a, b, c = self._variants[0][first], self._variants[1][second], self.examples[2]
        return self.batch([[a, b], [c], [c]] if joined else [[a], [b], [c]])

    def batch(self, rows: Rows, *, padded: bool = True) -> Batch:
        """A batch of these rows. Unless it is `padded`, it is no wider than its longest row."""
        rows, batch = [*rows] * self._repeats, dict(self._scalars)
        widths = self._widths
        if not padded:
            widths = {f: max(sum(_length(each, f) for each in row) for row in rows) for f in widths}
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

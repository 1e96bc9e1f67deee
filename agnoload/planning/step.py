"""One training step: which examples it holds, and in which rows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from agnoload.core.checks import LARGEST, whole_number
from agnoload.core.ragged import Ints, ranges

Shape = dict[str, tuple[int, int]]
"""`{feature: (rows, length)}`."""


def rows_of(shape: Shape) -> int:
    return next(iter(shape.values()))[0]


def count_tokens(lengths: dict[str, Ints]) -> tuple[dict[str, int], dict[str, int]]:
    """The `num_tokens` and `num_next_tokens` of a global step whose entries have these lengths."""
    tokens, next_tokens = {}, {}
    for name, column in lengths.items():
        tokens[name] = int(np.add.reduce(column))
        next_tokens[name] = tokens[name] - int(np.count_nonzero(column))
    return tokens, next_tokens


@dataclass(frozen=True, eq=False)
class Step:
    """Which examples make up one step, and where they go.

    An *entry* is an example, or one piece of a split one. The arrays have one element an entry, in
    row order. A row without entries is filler.

    Attributes:
        number: the step's place in the plan.
        epoch: counted from 0.
        shape: `{feature: (rows, length)}`.
        indices: each entry's example.
        rows: each entry's row.
        starts: by feature, the first token of its example that each entry takes.
        lengths: by feature, how many tokens each entry takes.
        source_lengths: by feature, how many tokens each entry's whole example has.
        num_tokens: by feature, the real tokens of the whole global step, in a shard too.
        num_next_tokens: the same without each entry's first, which nothing before it predicts.
        num_examples: the entries of the whole global step.
        sources: each entry's source, counted in the order of the mixture. It is 0 without one.
        passes: the pass over its source that each entry comes from, counted from 0.
        context: how many of each entry's leading tokens are there only as context, since they are
            targets in another row. It is None unless `chunk` has an `overlap` over 1.
    """

    number: int
    epoch: int
    shape: Shape
    indices: Ints
    rows: Ints
    starts: dict[str, Ints]
    lengths: dict[str, Ints]
    source_lengths: dict[str, Ints]
    num_tokens: dict[str, int]
    num_next_tokens: dict[str, int]
    num_examples: int
    sources: Ints
    passes: Ints
    context: Ints | None = None

    @property
    def num_rows(self) -> int:
        """Rows, filler included."""
        return rows_of(self.shape)

    def shard(self, index: int, count: int) -> Self:
        """Part `index` of `count` equal, contiguous slices of the rows, each counted from 0."""
        index, count = check_shard(index, count, [self.num_rows])
        if count == 1:
            return self
        each = self.num_rows // count
        part = slice(*self.rows.searchsorted([index * each, (index + 1) * each]))
        return self._select(part, self.rows[part] - index * each, each)

    def _select(self, part: slice | Ints, rows: Ints, num_rows: int) -> Self:
        """Some of the entries, in new rows."""
        return replace(
            self,
            shape={name: (num_rows, length) for name, (_, length) in self.shape.items()},
            indices=self.indices[part],
            rows=rows,
            sources=self.sources[part],
            passes=self.passes[part],
            context=None if self.context is None else self.context[part],
            starts={name: values[part] for name, values in self.starts.items()},
            lengths={name: values[part] for name, values in self.lengths.items()},
            source_lengths={name: values[part] for name, values in self.source_lengths.items()},
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and all(
            _same(getattr(self, each.name), getattr(other, each.name)) for each in fields(self)
        )


def join_shards(step: Step, indices: int | Sequence[int], count: int) -> Step:
    """Several shards of a step, one after another, for a host whose rows are not contiguous."""
    if isinstance(indices, int):
        return step.shard(indices, count)
    shards = np.array([check_shard(index, count, [step.num_rows])[0] for index in indices])
    each = step.num_rows // count
    firsts, ends = step.rows.searchsorted([shards * each, (shards + 1) * each])
    entries = ranges(firsts, ends - firsts)
    rows = step.rows[entries] % each + each * np.arange(len(shards)).repeat(ends - firsts)
    return step._select(entries, rows, each * len(shards))


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    return np.array_equal(first, second)


def check_shard(index: int, count: int, row_counts: list[int]) -> tuple[int, int]:
    """Check that `count` divides each of `row_counts`, and that `index` is one of its parts."""
    count = whole_number("shard count", count)
    index = whole_number("shard index", index, -LARGEST)
    if not 0 <= index < count:
        raise ValueError(
            f"Shard index {index} is out of range for {count} shards. "
            f"Pass (index, count), with an index from 0 to {count - 1}."
        )
    for rows in row_counts:
        if rows % count:
            raise ValueError(
                f"A step of {rows} rows does not divide into {count} shards. Plan with "
                f"row_multiple={count} or a multiple of it; in mid-run, use plan.rebudget."
            )
    return index, count

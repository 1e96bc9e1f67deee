"""The one model behind every planner: which items fill which row, in any pass over the data.

A *pool* is a set of items that may take each other's place. A *pattern* is a row of slots, each
naming a pool, and stands for many rows. A *stream* is all rows of one source in one shape, and
runs on for ever, pass after pass. Each pass deals a stream's rows in a new order, and a pool's
items to new slots, by keyed permutations. Nothing is stored for a row, a step or a pass.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.planning.inputs.histogram import Order
from agnoload.planning.inputs.items import Stock
from agnoload.planning.ordering.hashing import keys_for, permute
from agnoload.ragged import Ints, offsets_of, ranges

_ROW_TAG, _POOL_TAG = 2, 3
_CHUNK = 1 << 16
_GUIDE_CELLS = 1 << 17


class Drawn(NamedTuple):
    """Items in row order."""

    per_row: Ints  # [rows]: how many items each row has
    kinds: Ints  # [items]
    numbers: Ints  # [items]: which item of its kind


@dataclass(frozen=True, eq=False)
class Layout:
    """Every `_edges` array gives run k as `edges[k]` up to `edges[k + 1]`."""

    seed: int | None  # None keeps the order
    order: Order | None  # the census's example ids; None stands for arange
    stock: Stock  # sorted by pool
    kind_edges: Ints  # items of each kind
    pool_edges: Ints  # items of each pool
    row_edges: Ints  # rows of each pattern
    entry_edges: Ints  # entries of each pattern
    entry_pool: Ints
    entry_slot: Ints  # the slot of its pool that an entry takes in the pattern's first row
    stream_edges: Ints  # rows of each stream
    stream_mixed: NDArray[np.bool_]  # whether a stream has several patterns
    row_order: Ints | None = None  # without a seed: each stream's rows in data set order

    @classmethod
    def build(
        cls,
        stock: Stock,
        order: Order | None,
        seed: int | None,
        *,
        pool_of: Ints,
        repeats: Ints,
        entry_edges: Ints,
        entry_pool: Ints,
        stream_of: Ints,
    ) -> Self:
        """`pool_of` is by kind. `repeats` and the ascending `stream_of` are by pattern."""
        by_pool = np.argsort(pool_of, kind="stable")
        stock = stock[by_pool]
        kind_edges = offsets_of(stock.count)
        pool_edges = kind_edges[offsets_of(np.bincount(pool_of))]
        turn = np.argsort(entry_pool, kind="stable")
        entry_slot = np.empty_like(entry_pool)
        entry_slot[turn] = offsets_of(np.repeat(repeats, np.diff(entry_edges))[turn])[:-1]
        entry_slot -= pool_edges[entry_pool]
        row_edges, patterns = offsets_of(repeats), np.bincount(stream_of)
        layout = cls(
            seed,
            order,
            stock,
            kind_edges,
            pool_edges,
            row_edges,
            entry_edges,
            entry_pool,
            entry_slot,
            row_edges[offsets_of(patterns)],
            patterns > 1,
        )
        if seed is None and order is not None:
            return replace(layout, row_order=layout._rows_by_first_example())
        return layout

    @classmethod
    def one_a_row(
        cls,
        stock: Stock,
        order: Order | None,
        seed: int | None,
        *,
        stream_of: Ints,
    ) -> Self:
        """Rows of one item, and one pool a stream. `stream_of` is by kind."""
        sizes = np.zeros(stream_of.max() + 1, np.int64)
        np.add.at(sizes, stream_of, stock.count)
        pools = np.arange(len(sizes) + 1)
        return cls.build(
            stock,
            order,
            seed,
            pool_of=stream_of,
            repeats=sizes,
            entry_edges=pools,
            entry_pool=pools[:-1],
            stream_of=pools[:-1],
        )

    @property
    def stream_rows(self) -> Ints:
        return np.diff(self.stream_edges)

    @cached_property
    def _has_pieces(self) -> bool:
        return bool((self.stock.skip + self.stock.count > self.stock.members).any())

    @cached_property
    def _guide(self) -> tuple[int, NDArray[np.int32]]:
        """For cells of `1 << shift` items, the one kind in each, or -1 where there are several."""
        total = int(self.kind_edges[-1])
        shift = (total // min(16 * len(self.kind_edges), _GUIDE_CELLS)).bit_length()
        firsts = np.arange(0, total, 1 << shift)
        kinds = self.kind_edges.searchsorted(firsts, "right") - 1
        alone = self.kind_edges[kinds + 1] >= firsts + (1 << shift)
        return shift, np.where(alone, kinds, -1).astype(np.int32)

    def draw(self, streams: Ints, cursors: Ints) -> Drawn:
        """The items of rows given by stream (one, or one each) and place in the endless stream."""
        first = self.stream_edges[streams]
        size = self.stream_edges[streams + 1] - first
        passes = cursors // size
        rows = cursors - passes * size
        if len(streams) == 1 and passes.min() == passes.max():
            passes = passes[:1]
        if self.row_order is not None:
            rows = self.row_order[first + rows] - first
        elif self.seed is not None and (mixed := self.stream_mixed[streams]).any():
            # The rows of one pattern are all alike, so shuffling its pools is enough.
            keys = keys_for(self.seed, _ROW_TAG, _plain(passes), _plain(streams))
            rows = np.where(mixed, permute(rows, size, keys), rows)
        rows += first
        if len(streams) == 1 and not self.stream_mixed[streams[0]]:
            return self._fill(rows, self.row_edges.searchsorted(first, "right") - 1, passes)
        return self._fill(rows, self.row_edges.searchsorted(rows, "right") - 1, passes)

    def _fill(self, rows: Ints, patterns: Ints, passes: Ints) -> Drawn:
        """`patterns` and `passes` have one element for each row, or one for all."""
        repeat = rows - self.row_edges[patterns]
        entries = self.entry_edges[patterns]
        per_row = np.broadcast_to(self.entry_edges[patterns + 1] - entries, rows.shape)
        if len(self.entry_pool) > len(self.row_edges) - 1:
            entries = ranges(np.broadcast_to(entries, rows.shape), per_row)
            repeat = np.repeat(repeat, per_row)
            passes = np.repeat(passes, per_row) if len(passes) > 1 else passes
        pools, slots = self.entry_pool[entries], self.entry_slot[entries] + repeat
        first = self.pool_edges[pools]
        if self.seed is not None:
            keys = keys_for(self.seed, _POOL_TAG, _plain(passes), _plain(pools))
            slots = permute(slots, self.pool_edges[pools + 1] - first, keys)
        items = first + slots
        one_kind_each = len(self.pool_edges) == len(self.kind_edges)
        if one_kind_each:
            return Drawn(per_row, np.broadcast_to(pools, items.shape), slots)
        # Most items lie in a cell that has only one kind, and need no search.
        shift, guide = self._guide
        kinds = guide[items >> shift].astype(np.int64)
        unsure = np.flatnonzero(kinds < 0)
        kinds[unsure] = self.kind_edges.searchsorted(items[unsure], "right") - 1
        return Drawn(per_row, kinds, items - self.kind_edges[kinds])

    def locate(self, kinds: Ints, numbers: Ints) -> tuple[Ints, Ints]:
        """The example id and the first token of each item."""
        stock = self.stock
        member, starts = stock.skip.take(kinds) + numbers, stock.start.take(kinds)
        if self._has_pieces:
            piece, member = np.divmod(member, stock.members[kinds])
            starts += piece * stock.size[:, 0][kinds]
        places = stock.first.take(kinds) + member
        examples = places if self.order is None else self.order.take(places).astype(np.int64)
        return examples, starts

    def _rows_by_first_example(self) -> Ints:
        firsts = np.empty(self.row_edges[-1], np.int64)
        for start in range(0, len(firsts), _CHUNK):
            rows = np.arange(start, min(start + _CHUNK, len(firsts)))
            patterns = self.row_edges.searchsorted(rows, "right") - 1
            drawn = self._fill(rows, patterns, np.zeros(1, np.int64))
            examples, _ = self.locate(drawn.kinds, drawn.numbers)
            firsts[rows] = np.minimum.reduceat(examples, offsets_of(drawn.per_row)[:-1])
        for start, end in zip(self.stream_edges[:-1], self.stream_edges[1:], strict=True):
            firsts[start:end] = start + np.argsort(firsts[start:end], kind="stable")
        return firsts


def _plain(values: Ints) -> int | Ints:
    """Hashing one Python int is ten times faster than hashing an array of one."""
    return int(values[0]) if len(values) == 1 else values

"""Streams whose rows are filled with items: the tables behind `bucket`, `pack` and `fixed`.

A *pool* is a set of items that may take each other's place. A *pattern* is a row of *segments*,
each of which names a pool, and it stands for many rows. Each pass deals a stream's rows in a new
order, and a pool's items to new segments, by keyed permutations. So nothing is stored for a row, a
step or a pass.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, permutations
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.core.bins import Bins
from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges
from agnoload.planning.inputs.items import ItemTable
from agnoload.planning.inputs.measured import ExampleIds
from agnoload.planning.ordering.hashing import Purpose, keys_for, permute, unpermute
from agnoload.planning.ordering.row_supply import Counts, Entries, Passed, RowSupply, rows_in_blocks


class _Items(NamedTuple):
    """The items of some rows: how many each row has, and each item's kind, number and pass."""

    per_row: Ints
    kinds: Ints
    numbers: Ints
    passes: Ints


@dataclass(frozen=True, eq=False)
class ItemRows(RowSupply):
    """Which items fill which row, in any pass. An array named `_edges` divides something into
    runs: run k is from `edges[k]` up to `edges[k + 1]`.

    Attributes:
        seed: selects the permutations. None keeps the order.
        order: the example ids that `items` refers to. None stands for 0, 1, 2 and so on.
        items: the kinds of item, sorted by pool.
        kind_edges: divides all items into kinds.
        pool_edges: divides all items into pools.
        row_edges: divides the rows of one pass into patterns.
        segment_edges: divides the next two arrays into patterns.
        segment_pool: the pool that each segment draws from.
        segment_seat: the *seat* in its pool that a segment has in its pattern's first row. It has
            the next seat in the next row. Each pass deals a pool's items to its seats anew.
        stream_edges: divides the rows of one pass into streams.
        stream_mixed: whether each stream has several patterns.
        row_order: without a seed, each stream's rows in the order of their first examples.

    >>> from agnoload.planning.inputs.measured import measure
    >>> histogram = measure([7, 2, 7, 5])
    >>> items, long = ItemTable.of(histogram), np.array([0, 0, 1])
    >>> rows = ItemRows.one_a_row(items, histogram.order, seed=None, stream_of=long)
    >>> rows.draw(np.array([1]), np.arange(4)).examples
    array([0, 2, 0, 2])
    """

    seed: int | None
    order: ExampleIds | None
    items: ItemTable
    kind_edges: Ints
    pool_edges: Ints
    row_edges: Ints
    segment_edges: Ints
    segment_pool: Ints
    segment_seat: Ints
    stream_edges: Ints
    stream_mixed: NDArray[np.bool_]
    row_order: Ints | None = None

    @classmethod
    def build(
        cls,
        items: ItemTable,
        order: ExampleIds | None,
        seed: int | None,
        *,
        pool_of: Ints,
        repeats: Ints,
        segment_edges: Ints,
        segment_pool: Ints,
        stream_of: Ints,
    ) -> Self:
        """`pool_of` is by kind. `repeats` and the ascending `stream_of` are by pattern."""
        items = items[np.argsort(pool_of, kind="stable")]
        kind_edges = offsets_of(items.count)
        pool_edges = kind_edges[offsets_of(np.bincount(pool_of))]
        by_pool = np.argsort(segment_pool, kind="stable")
        seats = np.empty_like(segment_pool)
        seats[by_pool] = offsets_of(np.repeat(repeats, np.diff(segment_edges))[by_pool])[:-1]
        row_edges, patterns = offsets_of(repeats), np.bincount(stream_of)
        rows = cls(
            seed=seed,
            order=order,
            items=items,
            kind_edges=kind_edges,
            pool_edges=pool_edges,
            row_edges=row_edges,
            segment_edges=segment_edges,
            segment_pool=segment_pool,
            segment_seat=seats - pool_edges[segment_pool],
            stream_edges=row_edges[offsets_of(patterns)],
            stream_mixed=patterns > 1,
        )
        if seed is None and order is not None:
            return replace(rows, row_order=rows._rows_by_first_example())
        return rows

    @classmethod
    def one_a_row(
        cls, items: ItemTable, order: ExampleIds | None, seed: int | None, *, stream_of: Ints
    ) -> Self:
        """Rows of one item each, with one pool for each stream. `stream_of` is by kind,
        and must use every number from 0 to its largest.
        """
        sizes = np.zeros(stream_of.max() + 1, np.int64)
        np.add.at(sizes, stream_of, items.count)
        edges = np.arange(len(sizes) + 1)
        return cls.build(
            items,
            order,
            seed,
            pool_of=stream_of,
            repeats=sizes,
            segment_edges=edges,
            segment_pool=edges[:-1],
            stream_of=edges[:-1],
        )

    @cached_property
    def stream_rows(self) -> Ints:
        return np.diff(self.stream_edges)

    @property
    def rows_per_pass(self) -> tuple[Ints, Ints]:
        return self.stream_rows, np.ones_like(self.stream_rows)

    @property
    def most_entries(self) -> int:
        return int(np.diff(self.segment_edges).max())

    def rows_before_pass(self, number: int) -> Ints:
        return number * self.stream_rows

    def passes_before(self, cursors: Ints) -> Passed:
        size = self.stream_rows
        return Passed(ceil_div(cursors, size), -cursors % size / size)

    def draw(self, streams: Ints, cursors: Ints) -> Entries:
        per_row, kinds, numbers, passes = self._draw_items(streams, cursors)
        items, features = self.items, self.items.lengths.shape[1]
        entries = Entries.blank(per_row, len(kinds), features)
        entries.examples[:], entries.starts[:] = self._locate(kinds, numbers)
        entries.passes[:] = passes
        # Taking each feature straight into its line spares a transposed copy.
        cells = kinds * features if features > 1 else kinds
        for feature, (taken, total) in enumerate(
            zip(entries.lengths, entries.source_lengths, strict=True)
        ):
            items.lengths.ravel()[feature:].take(cells, out=taken, mode="clip")
            items.source_lengths.ravel()[feature:].take(cells, out=total, mode="clip")
        return entries

    def _draw_items(self, streams: Ints, cursors: Ints) -> _Items:
        first, size = self.stream_edges[streams], self.stream_rows[streams]
        passes = cursors // size
        rows = cursors - passes * size
        if len(streams) == 1 and passes.min() == passes.max():
            passes = passes[:1]
        if self.row_order is not None:
            rows = self.row_order[first + rows] - first
        elif self.seed is not None and (mixed := self.stream_mixed[streams]).any():
            # The rows of one pattern are all alike, so shuffling its pools is enough.
            keys = keys_for(self.seed, Purpose.ROW, _plain(passes), _plain(streams))
            rows = np.where(mixed, permute(rows, size, keys), rows)
        rows += first
        if len(streams) == 1 and not self.stream_mixed[streams[0]]:
            return self._fill(rows, self._patterns.of(first), passes)
        return self._fill(rows, self._patterns.of(rows), passes)

    def _fill(self, rows: Ints, patterns: Ints, passes: Ints) -> _Items:
        """The items of rows. `patterns` and `passes` have one element, or one for each row."""
        repeat = rows - self.row_edges[patterns]
        segments = self.segment_edges[patterns]
        per_row = np.broadcast_to(self.segment_edges[patterns + 1] - segments, rows.shape)
        if len(self.segment_pool) > len(self.row_edges) - 1:
            segments = ranges(np.broadcast_to(segments, rows.shape), per_row)
            repeat = np.repeat(repeat, per_row)
            passes = np.repeat(passes, per_row) if len(passes) > 1 else passes
        pools, numbers = self.segment_pool[segments], self.segment_seat[segments] + repeat
        first = self.pool_edges[pools]
        if self.seed is not None:
            keys = keys_for(self.seed, Purpose.POOL, _plain(passes), _plain(pools))
            numbers = permute(numbers, self.pool_edges[pools + 1] - first, keys)
        if len(self.pool_edges) == len(self.kind_edges):  # Every pool is one kind.
            return _Items(per_row, np.broadcast_to(pools, numbers.shape), numbers, passes)
        items = first + numbers
        kinds = self._kinds.of(items)
        return _Items(per_row, kinds, items - self.kind_edges.take(kinds), passes)

    @cached_property
    def _kinds(self) -> Bins:
        return Bins(self.kind_edges)

    @cached_property
    def _patterns(self) -> Bins:
        return Bins(self.row_edges)

    @cached_property
    def _has_pieces(self) -> bool:
        items = self.items
        return bool((items.skip + items.count > items.members).any() or items.start.any())

    @cached_property
    def _first_places(self) -> Ints:
        return self.items.first + self.items.skip

    def _locate(self, kinds: Ints, numbers: Ints) -> tuple[ExampleIds, Ints]:
        """The example id of each item, and its first token. One first token may stand for all."""
        items = self.items
        starts: Ints = np.zeros(1, np.int64)
        if self._has_pieces:
            piece, member = np.divmod(items.skip.take(kinds) + numbers, items.members.take(kinds))
            starts = items.start.take(kinds) + items.lengths[:, 0][kinds] * piece
            places = items.first.take(kinds) + member
        else:
            places = self._first_places.take(kinds) + numbers
        return places if self.order is None else self.order.take(places), starts

    def _rows_by_first_example(self) -> Ints:
        firsts, zero = np.empty(self.row_edges[-1], np.int64), np.zeros(1, np.int64)
        for _, rows in rows_in_blocks(zero, zero, self.row_edges[-1:]):
            drawn = self._fill(rows, self._patterns.of(rows), zero)
            examples, _ = self._locate(drawn.kinds, drawn.numbers)
            firsts[rows] = np.minimum.reduceat(examples, offsets_of(drawn.per_row)[:-1])
        for start, end in pairwise(self.stream_edges.tolist()):
            firsts[start:end] = start + np.argsort(firsts[start:end], kind="stable")
        return firsts

    def count(self, firsts: Ints, ends: Ints) -> Counts:
        if self.order is None:  # A row is one example of length 1, and there may be 10^10.
            return Counts((ends - firsts).astype(np.float64), (ends - firsts)[:, None])
        # All whole passes hold the same, so only the rows before and after them are drawn.
        size, streams = self.stream_rows, np.arange(len(firsts))
        head = np.minimum(-firsts % size, ends - firsts)
        passes, tail = np.divmod(ends - firsts - head, size)
        totals = passes[:, None] * self._one_pass
        partial = np.tile(streams, 2), np.append(firsts, ends - tail), np.append(head, tail)
        for of_row, cursors in rows_in_blocks(*partial):
            drawn = self._draw_items(of_row, cursors)
            of_item = of_row.repeat(drawn.per_row)
            columns = [1, *self.items.lengths.take(drawn.kinds, axis=0).T]
            for total, column in zip(totals.T, columns, strict=True):
                np.add.at(total, of_item, column)
        return Counts(totals[:, 0].astype(np.float64), totals[:, 1:])

    @cached_property
    def _segment_streams(self) -> Ints:
        """The stream of each segment."""
        streams = self.stream_edges.searchsorted(self.row_edges[:-1], "right") - 1
        return streams.repeat(np.diff(self.segment_edges))

    @cached_property
    def _one_pass(self) -> Ints:
        """[streams, 1 + features]: the items of one pass, and then their tokens."""
        items, streams = self.items, self._segment_streams
        if len(self.pool_edges) == len(self.kind_edges):
            lengths = items.lengths[self.segment_pool]
            counts = np.diff(self.row_edges).repeat(np.diff(self.segment_edges))
        else:  # A pool of several kinds always belongs to one stream.
            stream_of = np.empty(len(self.pool_edges) - 1, np.int64)
            stream_of[self.segment_pool] = streams
            streams = stream_of[self.pool_edges.searchsorted(self.kind_edges[:-1], "right") - 1]
            lengths, counts = items.lengths, items.count
        totals = np.zeros((len(self.stream_rows), 1 + lengths.shape[1]), np.int64)
        np.add.at(totals, streams, np.column_stack([counts, lengths * counts[:, None]]))
        return totals

    def find(self, example: int, firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Undo each step of `draw`: from the example to items, to seats, to rows, to cursors."""
        kinds, numbers = self.items.pieces_of(example, self.order)
        items = self.kind_edges[kinds] + numbers
        pools = self.pool_edges.searchsorted(items, "right") - 1
        used = np.unique(self._segment_streams[np.isin(self.segment_pool, pools)])
        if not len(used):
            return used, used
        size = self.stream_rows[used]
        passes = np.arange((firsts[used] // size).min(), (ends[used] // size).max() + 1)
        items, pools, passes = (*np.tile([items, pools], len(passes)), passes.repeat(len(items)))
        seats, first = items, self.pool_edges[pools]
        if self.seed is not None:
            keys = keys_for(self.seed, Purpose.POOL, passes, pools)
            seats = first + unpermute(items - first, self.pool_edges[pools + 1] - first, keys)
        first_seats = self.pool_edges[self.segment_pool] + self.segment_seat
        by_seat = first_seats.argsort()
        segments = by_seat[first_seats[by_seat].searchsorted(seats, "right") - 1]
        patterns = self.segment_edges.searchsorted(segments, "right") - 1
        streams = self._segment_streams[segments]
        rows = self.row_edges[patterns] + seats - first_seats[segments]
        if self.row_order is not None:
            places = np.flatnonzero(np.isin(self.row_order, rows))
            places = places[self.row_order[places].argsort()]
            rows = places[self.row_order[places].searchsorted(rows)]
        rows, size = rows - self.stream_edges[streams], self.stream_rows[streams]
        if self.seed is not None:
            keys = keys_for(self.seed, Purpose.ROW, passes, streams)
            rows = np.where(self.stream_mixed[streams], unpermute(rows, size, keys), rows)
        return streams, passes * size + rows

    def telling_examples(self) -> list[int]:
        """The longest and shortest in each feature, and those whose features differ most."""
        lengths = self.items.source_lengths
        kinds = [*lengths.argmax(axis=0), *lengths.argmin(axis=0)]
        kinds += [(first - second).argmax() for first, second in permutations(lengths.T, 2)]
        examples = self._locate(np.array(kinds), np.zeros(len(kinds), np.int64))[0].tolist()
        if self.order is None:  # There are no lengths to go by.
            examples += range(examples[0], examples[0] + min(int(self.items.count[0]), 8))
        return list(dict.fromkeys(examples))

    def fitted_arrays(self) -> list[Ints]:
        items = self.items
        kinds = [items.first, items.skip, items.count, items.start, items.lengths]
        patterns = [self.row_edges, self.segment_edges, self.segment_pool, self.segment_seat]
        return [*kinds, self.pool_edges, *patterns, self.stream_edges]


def _plain(values: Ints) -> int | Ints:
    """Hashing one Python int is ten times faster than hashing an array of one."""
    return int(values[0]) if len(values) == 1 else values

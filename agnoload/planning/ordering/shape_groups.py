"""Groups: the rows that share a shape, how many of them an epoch has, and how many a step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self

import numpy as np

from agnoload.planning.ordering.interleave import SHARE_ONE, share_out
from agnoload.ragged import Ints, offsets_of, ranges

Rule = Literal["bucket", "boundaries", "pack", "fixed"]
NO_LIMIT = 2**62
_FRACTION_BITS = 32


@dataclass(frozen=True)
class Budget:
    tokens: tuple[int, ...]  # by feature
    row_multiple: int


def charged(widths: Ints, quadratic_length: int | None) -> Ints:
    """What one row takes from the budget.

    >>> charged(np.array([10, 100]), 100)
    array([ 11, 200])
    """
    return widths if quadratic_length is None else widths - (-widths * widths // quadratic_length)


def capacity(widths: Ints, budget: Budget, quadratic_length: int | None, max_rows: Ints) -> Ints:
    """The most rows that each of these [shapes, features] may have, which can be 0."""
    rows = (np.array(budget.tokens) // charged(widths, quadratic_length)).min(axis=1)
    allowed: Ints = np.minimum(rows, max_rows) // budget.row_multiple * budget.row_multiple
    return allowed


def shrunk(count: Ints, most: Ints, multiple: int) -> tuple[Ints, Ints]:
    """The fewest steps that hold `count` rows, and the fewest rows a step then needs."""
    steps = np.maximum(-(-count // most), 1)
    return steps, np.maximum(-(-count // (steps * multiple)), 1) * multiple


@dataclass(frozen=True, eq=False)
class Groups:
    """A group's rows are counted on through the epochs, and come from one stream a source."""

    rule: Rule
    features: tuple[str, ...]
    widths: Ints  # [groups, features]
    max_rows: Ints
    quadratic_length: int | None
    # Rows an epoch, in fixed point. Only a mixture has a fraction, and it must not be rounded
    # away: that would skew the shares a little in every epoch.
    whole: Ints
    fraction: Ints
    stream_edges: Ints  # a group's part of the next three arrays
    streams: Ints
    shares: Ints
    phases: Ints
    stream_source: Ints  # by stream

    @classmethod
    def build(
        cls,
        rule: Rule,
        features: tuple[str, ...],
        widths: Ints,
        *,
        stream_group: Ints,
        stream_source: Ints,
        stream_rows: Ints,
        passes: Sequence[Fraction],
        max_rows: Ints | None = None,
        quadratic_length: int | None = None,
    ) -> Self:
        """`passes` is how often each source is gone through in an epoch."""
        sources, groups = stream_source.tolist(), stream_group.tolist()
        rates = [n * passes[s] for n, s in zip(stream_rows.tolist(), sources, strict=True)]
        streams = sorted(range(len(rates)), key=lambda stream: (groups[stream], rates[stream]))
        totals, shares = [Fraction(0)] * len(widths), []
        for stream in reversed(streams):
            totals[groups[stream]] += rates[stream]
            shares.append(math.ceil(rates[stream] / totals[groups[stream]] * SHARE_ONE))
        fixed = [divmod(math.ceil(t * 2**_FRACTION_BITS), 2**_FRACTION_BITS) for t in totals]
        whole, fraction = np.array(fixed, np.int64).T.copy()
        return cls(
            rule,
            features,
            widths,
            np.full(len(widths), NO_LIMIT) if max_rows is None else max_rows,
            quadratic_length,
            whole,
            fraction,
            offsets_of(np.bincount(stream_group)),
            np.array(streams),
            np.array(shares[::-1]),
            _phases(stream_source, stream_rows)[streams],
            stream_source,
        )

    def rows_before(self, epoch: int) -> Ints:
        high, low = divmod(epoch, 2**_FRACTION_BITS)
        carried = (self.fraction.astype(np.uint64) * np.uint64(low)) >> np.uint64(_FRACTION_BITS)
        rows: Ints = epoch * self.whole + high * self.fraction + carried.astype(np.int64)
        return rows

    def step_rows(self, budget: Budget, *, drop: bool) -> Ints:
        """Each group's row count under a budget. It depends on a full epoch alone, so that it is
        the same wherever the budget starts and however long the run lasts.
        """
        multiple, count = budget.row_multiple, self.whole + (self.fraction > 0)
        most = capacity(self.widths, budget, self.quadratic_length, self.max_rows)
        if not most.all() or (self.rule == "fixed" and budget.tokens[0] % multiple):
            raise ValueError(self._no_room(budget, most))
        steps, need = shrunk(count, most, multiple)
        if self.rule == "pack" and not drop:
            return np.where(2 * count < most, need, most)
        if self.rule != "bucket":
            return most
        if not drop:
            return need
        fewer = np.maximum(count // (steps * multiple), 1) * multiple
        return np.where(count % fewer < count % most, fewer, most)

    def _no_room(self, budget: Budget, most: Ints) -> str:
        multiple = budget.row_multiple
        if self.rule == "fixed":
            return (
                f"batch_size={budget.tokens[0]} is not a multiple of row_multiple={multiple}. "
                f"Pass one that is, such as {-(-budget.tokens[0] // multiple) * multiple}."
            )
        group = int(np.where(most == 0, self.widths.sum(axis=1), -1).argmax())
        widths = dict(zip(self.features, self.widths[group].tolist(), strict=True))
        if self.max_rows[group] < multiple:
            return (
                f"Only {self.max_rows[group]} rows of {widths} are allowed, which is under "
                f"row_multiple={multiple}. Allow more rows, or lower row_multiple or the length."
            )
        need = [multiple * n for n in charged(self.widths[group], self.quadratic_length).tolist()]
        feature = next(k for k, n in enumerate(need) if n > budget.tokens[k])
        return (
            f"max_tokens={budget.tokens[feature]} is too small for row_multiple={multiple} rows "
            f"of length {self.widths[group, feature]} in {self.features[feature]!r}. Raise "
            f"max_tokens to {need[feature]}, lower row_multiple, or plan shorter rows."
        )

    def stream_cursors(self, group: int, cursor: int) -> tuple[Ints, Ints]:
        """A group's streams, and how far each has got when the group is at `cursor`."""
        part = slice(self.stream_edges[group], self.stream_edges[group + 1])
        reached = share_out(cursor, self.shares[part].tolist(), self.phases[part].tolist())
        return self.streams[part], np.array(reached)

    def stream_rows(self, group: int, begin: int, end: int) -> tuple[Ints, Ints]:
        """For rows `begin` to `end` of a group: the stream (one, or one each) and the row in it."""
        streams, firsts = self.stream_cursors(group, begin)
        if len(streams) == 1:
            return streams, np.arange(begin, end)
        counts = self.stream_cursors(group, end)[1] - firsts
        # Sources alternate, so that every shard and microbatch sees the mixture.
        halves = 2 * ranges(np.zeros_like(counts), counts) + 1
        order = np.argsort(halves * (end - begin) // np.repeat(counts, counts), kind="stable")
        return np.repeat(streams, counts)[order], ranges(firsts, counts)[order]


def _phases(stream_source: Ints, stream_rows: Ints) -> Ints:
    """Where each stream rounds its share. A source's largest stream rounds up, so that even a
    tiny weight is served at once; its others are staggered, so that they do not all round alike.
    """
    order = np.lexsort((-stream_rows, stream_source))
    counts = np.bincount(stream_source)
    rank = np.empty_like(order)
    rank[order] = ranges(np.zeros_like(counts), counts)
    # The margin outweighs the rounding of a share, so whole passes end exactly with the epoch.
    margin = SHARE_ONE >> 20
    phases: Ints = SHARE_ONE - margin - (SHARE_ONE - 2 * margin) // counts[stream_source] * rank
    return phases

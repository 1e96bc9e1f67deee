"""The one rule for which tokens of a sequence are real, and what weight each has in the loss."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np

from agnoload.core.fields import IGNORED, Role, Separator
from agnoload.core.ragged import Array, Column, Ints, are_long, offsets_of, ranges
from agnoload.core.source import PROBE_TOKENS, Source, heads, sequences

# The bits of a float32 are less than these if it is finite and not negative.
_INFINITY_BITS = np.float32(np.inf).view(np.uint32)


class Tokens(NamedTuple):
    """Arrays of [rows, length]. `weights` is None if every real token has the weight 1."""

    segments: Array
    positions: Array
    weights: Array | None


class Separators(NamedTuple):
    """The ids that divide concatenated sources into documents.

    Attributes:
        name: the sequence that holds them.
        edges: these divide example ids among the sources.
        ids: for each source, its separator, or -1 if it has none.
        begins: for each source, whether that is a document's first token and not its last.
    """

    name: str
    edges: Ints
    ids: Array
    begins: Array

    @classmethod
    def of(cls, name: str, known: Mapping[int, Separator | None], edges: Ints) -> Self | None:
        """From the separators by the number of their source, if there are any."""
        ids, begins = np.full(len(edges) - 1, -1, np.int64), np.zeros(len(edges) - 1, bool)
        for number, separator in known.items():
            if separator and separator.id is not None:
                ids[number], begins[number] = separator.id, separator.begins
        narrow = ids.astype(np.int32) if ids.max() < 2**31 else ids
        return cls(name, edges, narrow, begins) if ids.max() >= 0 else None

    def starts(self, tokens: Array, examples: Ints) -> Array:
        """Where a document starts. `examples` has the ids that the slots are of, and broadcasts."""
        sources = self.edges.searchsorted(examples, "right") - 1
        found: Array = tokens == self.ids.take(sources)
        begins = self.begins.take(sources)
        starts = found & begins
        starts[:, 1:] |= (found & ~begins)[:, :-1]
        return starts


@dataclass(frozen=True)
class Masks:
    """The features that bear on one planned sequence, each with its role.

    Attributes:
        padding: those that are off where the source itself has padded an example.
        loss: those whose product is a token's weight.
        edges: those that would show where another tool has packed several examples into one.
        separators: the ids that show the same in the sequence itself.
        is_packed: whether either of them does show that.
        has_context: whether rows start with tokens that are targets in another row.
    """

    padding: Mapping[str, Role]
    loss: Mapping[str, Role]
    edges: Mapping[str, Role]
    separators: Separators | None = None
    is_packed: bool = False
    has_context: bool = False

    @classmethod
    def of(cls, planned: str, roles: Mapping[str, Role], *, has_loss: bool = True) -> "Masks":
        """From the roles of a sequence and of all that follow it."""

        def having(*wanted: Role) -> dict[str, Role]:
            return {n: role for n, role in roles.items() if role in wanted and n != planned}

        padding = having("padding_mask")
        if roles.get(planned) == "labels":  # A decoder's labels are padded with -100.
            padding[planned] = "labels"
        loss = having("loss_mask", "labels") if has_loss else {}
        return cls(padding, loss, having("padding_mask", "positions"))

    def probed(self, source: Source, ids: Ints) -> "Masks":
        """With what the examples `ids` show: which edges are such, and whether they are packed."""
        if not self.edges:
            return self
        found = heads(source, ids, {*self.edges, *self.padding}, PROBE_TOKENS)
        lengths = found[next(iter(self.edges))].lengths
        if any(not np.array_equal(column.lengths, lengths) for column in found.values()):
            return replace(self, edges={})  # Reading them will say so.
        arrays = {name: column.flatten()[None] for name, column in found.items()}
        later = Masks(self.padding, {}, {}).apply(arrays, *_one_row(lengths)).positions > 0
        edges = dict(self.edges)
        for name, values in arrays.items():
            # Positions that do not count up are not those of tokens in a sequence.
            is_odd = (values != np.roll(values, 1) + 1) & (values != 0) & later
            if edges.get(name) == "positions" and is_odd.any():
                del edges[name]
        masks = replace(self, edges=edges)
        return replace(masks, is_packed=bool((masks._inner_starts(arrays) & later).any()))

    @property
    def names(self) -> list[str]:
        own = [self.separators.name] if self.separators else []
        return [*{**self.padding, **self.edges, **self.loss}, *own]

    @property
    def has_weights(self) -> bool:
        return bool(self.loss) or self.has_context

    @property
    def moves_tokens(self) -> bool:
        """Whether the data change which slots are real, or where segments start."""
        return bool(self.padding) or self.is_packed

    def _inner_starts(self, arrays: Mapping[str, Array]) -> Array:
        """Where positions restart, or a padding mask goes on to number the next example."""
        starts = np.zeros((), bool)
        for name, role in self.edges.items():
            values = arrays[name]
            if role == "positions":
                starts = starts | (values == 0)
            elif values.max(initial=0) > 1:
                starts = starts | ((values > 1) & (values != np.roll(values, 1, axis=1)))
        return starts

    def apply(
        self,
        arrays: Mapping[str, Array],
        segments: Array,
        positions: Array,
        context: Array | None = None,
        examples: Ints | None = None,
    ) -> Tokens:
        """`segments` and `positions` are those of the entries. `context` is True in such slots.

        `examples` is for `Separators.starts`.
        """
        real = in_entry = segments > 0
        for name, role in self.padding.items():
            real = real & (arrays[name] >= 0 if role == "labels" else arrays[name] != 0)
        inner = self._inner_starts(arrays)
        if self.separators and examples is not None:
            inner = inner | self.separators.starts(arrays[self.separators.name], examples)
        if self.is_packed and not self.padding:
            segments, positions = _divided((positions == 0) | inner, real)
        elif self.is_packed or (self.padding and not np.array_equal(real, in_entry)):
            # Positions count the real tokens since the last start.
            before = real.cumsum(axis=1, dtype=np.int32) - real
            starts = (positions == 0) | (inner & real & self.is_packed)
            positions = (before - np.maximum.accumulate(before * starts, axis=1)) * real
            if self.is_packed:
                segments = (real & (positions == 0)).cumsum(axis=1, dtype=np.int32)
            segments = segments * real
        if inner.ndim and not self.is_packed and (inner & (positions > 0)).any():
            raise ValueError(
                f"{list(self.edges)} show several examples packed into one, but the few that were "
                "sampled at the start did not. With open_source(transform=), give every example "
                "'seq_lengths', the lengths of those within it."
            )
        if not self.has_weights:
            return Tokens(segments, positions, None)
        weights = real if context is None else real & ~context
        for name, role in self.loss.items():
            weights = weights * _weights(name, role, arrays[name])
        return Tokens(segments, positions, weights)

    def tables(
        self,
        columns: Mapping[str, Column],
        lengths: Ints,
        context: Ints | None,
        ids: Ints | None = None,
    ) -> Array:
        """[2, entries, 3]: the sums of the real tokens, and of the weights.

        They are over a whole entry, over the first token of each segment, and over its first slot.
        """
        if not (self.moves_tokens or self.edges) and context is None and are_long(lengths):
            return self._tables_by_entry(columns, lengths)
        arrays = {name: sequences(columns[name]).flatten()[None] for name in self.names}
        segments, positions = _one_row(lengths)
        examples = ids.repeat(lengths)[None] if self.separators and ids is not None else None
        is_context = None if context is None else positions < context.repeat(lengths)
        segments, positions, weights = self.apply(arrays, segments, positions, is_context, examples)
        tables, filled = np.zeros((2, len(lengths), 3)), np.flatnonzero(lengths)
        firsts, real, is_start = offsets_of(lengths)[filled], segments[0] > 0, positions[0] == 0
        for table, on in zip(tables, (real, real if weights is None else weights[0]), strict=True):
            if len(filled):
                sums = (np.add.reduceat(each, firsts, dtype=float) for each in (on, on * is_start))
                table[filled] = np.column_stack([*sums, on[firsts]])
        return tables

    def _tables_by_entry(self, columns: Mapping[str, Column], lengths: Ints) -> Array:
        """`tables` where every slot is real. The masks are summed where they lie, with no copy."""
        tables = np.empty((2, len(lengths), 3))
        tables[:] = np.column_stack([lengths, lengths > 0, lengths > 0])
        each = [
            map(partial(_weights, name, role), sequences(columns[name]).split())
            for name, role in self.loss.items()
        ]
        sums, firsts = [], []
        for on in reduce(partial(map, np.multiply), each) if each else ():
            sums.append(np.count_nonzero(on) if on.dtype.kind == "b" else on.sum(dtype=float))
            firsts.append(on.item(0) if len(on) else 0)
        if each:
            tables[1] = np.array([sums, firsts, firsts], float).T
        return tables


def _divided(starts: Array, real: Array) -> tuple[Array, Array]:
    """The segment ids and positions of rows that are padded only at the end."""
    starts &= real
    starts[:, :1] = True
    firsts, width = np.flatnonzero(starts), starts.shape[1]
    sizes, columns = np.diff(firsts, append=starts.size), (firsts % max(width, 1)).astype(np.int32)
    numbers = np.arange(len(firsts), dtype=np.int32)
    numbers -= np.maximum.accumulate(numbers * (columns == 0)) - 1
    segments, positions = (each.repeat(sizes).reshape(starts.shape) for each in (numbers, columns))
    np.subtract(np.arange(width, dtype=np.int32), positions, out=positions)
    return (segments, positions) if real.all() else (segments * real, positions * real)


def _one_row(lengths: Ints) -> tuple[Array, Array]:
    """The segment ids and positions of entries that lie end to end."""
    positions = ranges(np.zeros_like(lengths), lengths)[None]
    return np.ones(positions.shape, np.int32), positions


def _weights(name: str, role: Role, values: Array) -> Array:
    """Whole numbers are on or off, and others are weights."""
    if (kind := values.dtype.kind) != "f":
        return values >= 0 if role == "labels" else values if kind == "b" else values > 0
    if values.dtype == np.float32 and values.view(np.uint32).max(initial=0) < _INFINITY_BITS:
        return values
    weights = np.where(values == IGNORED, 0, values).astype(np.float32)
    for odd in weights[~((weights >= 0) & (weights < np.inf))][:1]:
        raise ValueError(
            f"The loss mask {name!r} has the value {odd}, which is no weight. Use 0 for no loss. "
            f"If it is no mask, rename it with open_source(features={{new: {name!r}}})."
        )
    return weights

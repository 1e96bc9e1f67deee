"""The items to plan: the examples and pieces that the limits on length leave of a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from itertools import compress
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from agnoload.core.checks import flag, one_of
from agnoload.core.ragged import Ints, ceil_div, offsets_of, ranges
from agnoload.planning.inputs.measured import ExampleIds, LengthHistogram

TooLong = Literal["error", "drop", "truncate", "truncate_start", "split"]
TooLongOption = TooLong | Mapping[str, TooLong]
"""One action for every feature, or an action for each by name."""


@dataclass(frozen=True, eq=False)
class ItemTable:
    """The items of a plan, with one element of each array for each *kind* of item.

    An *item* is an example, or one piece of a split example. The items of a kind come from one
    source and have the same lengths, so the table stays small however many examples there are.

    A kind refers to examples through an `order`, an array of example ids. Item j of a kind, with
    `n = skip + j`, is piece `n // members` of the example `order[first + n % members]`.

    Attributes:
        source: the source that the items come from.
        first: where the kind's examples start in `order`.
        members: how many examples it has there.
        skip: how many of their items belong to other kinds and come before its own.
        count: how many items it has.
        start: the token of its example at which piece 0 starts.
        lengths: [kinds, features], the tokens that an item takes.
        source_lengths: [kinds, features], the tokens of an item's whole example.
    """

    source: Ints
    first: Ints
    members: Ints
    skip: Ints
    count: Ints
    start: Ints
    lengths: Ints
    source_lengths: Ints

    @classmethod
    def whole(cls, source: Ints, counts: Ints, lengths: Ints) -> Self:
        """Kinds of `counts` whole examples each, which lie one after another in `order`."""
        first, zeros = offsets_of(counts)[:-1], np.zeros_like(counts)
        return cls(source, first, counts, zeros, counts, zeros, lengths, lengths)

    @classmethod
    def of(cls, histogram: LengthHistogram) -> Self:
        """One kind for each bin of a histogram."""
        return cls.whole(histogram.source, histogram.counts, histogram.lengths)

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        """The kinds of several tables, one table after another."""
        names = [field.name for field in fields(cls)]
        return cls(**{n: np.concatenate([getattr(table, n) for table in tables]) for n in names})

    def __getitem__(self, kinds: Ints | NDArray[np.bool_] | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[kinds] for field in fields(self)))

    def drawn_from(self, passes: Sequence[Fraction]) -> Self:
        """The items without those of sources that have 0 passes."""
        return self[np.array([bool(count) for count in passes])[self.source]]

    def pieces_of(self, example: int, order: ExampleIds | None) -> tuple[Ints, Ints]:
        """The items that an example gives, as their kinds and their numbers within those."""
        if order is None:
            member = example - self.first
            found = (member >= 0) & (member < self.members)
        else:  # The ids of a kind ascend, so all kinds can be bisected at once.
            member, rest = np.zeros_like(self.first), self.members
            while (half := rest // 2).any():
                member += half * (order[self.first + member + half] <= example)
                rest = rest - half
            found = order[self.first + member] == example
        kinds = np.flatnonzero(found)
        members, offset = self.members[kinds], member[kinds] - self.skip[kinds]
        first = offset % members
        counts = np.maximum(ceil_div(self.count[kinds] - first, members), 0)
        pieces = ranges(np.zeros_like(counts), counts)
        return kinds.repeat(counts), first.repeat(counts) + pieces * members.repeat(counts)

    @property
    def tokens(self) -> tuple[int, ...]:
        """The tokens of all items, for each feature."""
        return tuple((self.lengths * self.count[:, None]).sum(axis=0).tolist())


@dataclass(frozen=True)
class LengthLosses:
    """What the limits on length did to a data set.

    Attributes:
        examples: the size of the data set.
        too_short: the examples dropped for being too short.
        too_long: the examples dropped for being too long.
        truncated: the examples that were kept but cut.
        split: the examples that were kept in several pieces.
        tokens: for each feature, the tokens of the data set.
        tokens_lost: for each feature, the tokens lost to dropping and cutting.
        truncated_features: the features that `too_long` truncated in some example.
    """

    examples: int
    too_short: int = 0
    too_long: int = 0
    truncated: int = 0
    split: int = 0
    tokens: tuple[int, ...] = ()
    tokens_lost: tuple[int, ...] = ()
    truncated_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Limits:
    """The limits on length, and the words that an error uses for them.

    Attributes:
        longest: for each feature, the most tokens that an item may have.
        names: for each feature, where that limit came from, such as "row_length=512".
        option: the option that the user has to raise to allow more.
        too_long: for each feature, what happens to a longer example.
    """

    longest: tuple[int, ...]
    names: tuple[str, ...]
    option: str
    too_long: tuple[TooLong, ...]

    @property
    def splits(self) -> bool:
        return "split" in self.too_long

    def over(self, lengths: Ints, *actions: TooLong) -> NDArray[np.bool_]:
        """[kinds, features]: the lengths over their limit, in the features with these actions."""
        return np.asarray((lengths > np.array(self.longest)) & np.isin(self.too_long, actions))

    def drops(self, items: ItemTable) -> NDArray[np.bool_]:
        """Which kinds are dropped for being too long."""
        return np.asarray(self.over(items.lengths, "drop").any(axis=1))

    def apply(
        self,
        histogram: LengthHistogram,
        short: NDArray[np.bool_] | None = None,
        lengths: Ints | None = None,
    ) -> tuple[ItemTable, LengthLosses]:
        """The items that the limits leave of a data set, and what was lost.

        Args:
            short: marks the bins of the histogram that are dropped for being too short.
            lengths: the bins' lengths, if some features are cut before the limits apply.

        >>> from agnoload.planning.inputs.measured import measure
        >>> items, losses = Limits((4,), ("4",), "it", ("split",)).apply(measure([3, 10]))
        >>> items.lengths.ravel(), items.count, losses.split
        (array([3, 4, 2]), array([1, 2, 1]), 1)
        """
        everything, counts = ItemTable.of(histogram), histogram.counts
        items = everything if lengths is None else replace(everything, lengths=lengths)
        short = np.zeros(len(counts), bool) if short is None else short
        long = self.drops(items) & ~short
        stays = ~(short | long)[:, None]
        if (refused := self.over(items.lengths, "error") & stays).any():
            raise ValueError(self._refusal(histogram, items.lengths, refused))
        kept = self.cut(items[~short], histogram.features)
        if not len(kept.count):
            raise ValueError(
                f"No examples are left: {counts[short].sum():,} are under min_length and "
                f"{counts[long].sum():,} over the limit. Lower min_length, or raise {self.option}."
            )
        tokens = everything.tokens
        is_cut = (self.over(items.lengths, "truncate", "truncate_start") & stays).any(axis=0)
        truncated = kept.count[(kept.lengths < kept.source_lengths).any(axis=1)]
        return kept, LengthLosses(
            examples=int(counts.sum()),
            too_short=int(counts[short].sum()),
            too_long=int(counts[long].sum()),
            truncated=0 if self.splits else int(truncated.sum()),
            split=int(counts[(self.over(items.lengths, "split") & stays).any(axis=1)].sum()),
            tokens=tokens,
            tokens_lost=tuple(all_ - left for all_, left in zip(tokens, kept.tokens, strict=True)),
            truncated_features=tuple(compress(histogram.features, np.asarray(is_cut))),
        )

    def cut(self, items: ItemTable, features: tuple[str, ...]) -> ItemTable:
        """Drop, truncate or split the items that are too long."""
        if self.splits:
            return self._split(items, features)
        items = items[~self.drops(items)]
        return replace(items, lengths=np.minimum(items.lengths, np.array(self.longest)))

    def _split(self, items: ItemTable, features: tuple[str, ...]) -> ItemTable:
        """Each long kind becomes two: one for its full pieces, and one for what is left over."""
        if (items.lengths != items.lengths[:, :1]).any() or len(set(self.longest)) > 1:
            raise ValueError(
                f"too_long='split' cannot divide the independent features {list(features)}: "
                "nothing says which piece of one belongs with which piece of another. Plan one "
                "feature (those aligned with it are split along), or pass too_long='drop' or "
                "'truncate'."
            )
        piece, length = self.longest[0], items.lengths[:, 0]
        long = length > piece
        full = replace(
            items,
            count=items.count * np.where(long, length // piece, 1),
            lengths=np.minimum(items.lengths, piece),
        )
        rest = replace(
            items, start=items.start + length // piece * piece, lengths=items.lengths % piece
        )
        return ItemTable.joined([full, rest[long & (length % piece > 0)]])

    def _refusal(self, histogram: LengthHistogram, lengths: Ints, over: NDArray[np.bool_]) -> str:
        feature = int(over.any(axis=0).argmax())
        worst = int(np.where(over[:, feature], lengths[:, feature], -1).argmax())
        example = histogram.order[histogram.counts[:worst].sum()]
        count = int(histogram.counts[over[:, feature]].sum())
        return (
            f"{count:,} {'example is' if count == 1 else 'examples are'} longer than "
            f"{self.names[feature]} in {histogram.features[feature]!r} (longest: example "
            f"{example}, {lengths[worst, feature]} tokens). "
            f"Raise {self.option}, or pass too_long='drop', 'truncate' or 'split'."
        )


def check_too_long(
    too_long: TooLongOption, keep_last: bool, features: tuple[str, ...]
) -> TooLongOption:
    """`too_long` as states hold it: one action if all features have the same, or else all by name.

    >>> check_too_long({"a": "drop"}, False, ("a", "b"))
    {'a': 'drop', 'b': 'error'}
    """
    actions: dict[str, TooLong] = dict.fromkeys(features, "error")
    if isinstance(too_long, Mapping):
        for name, action in too_long.items():
            if name not in features:
                raise ValueError(
                    f"too_long names the unknown feature {name!r}. "
                    f"The features are {list(features)}."
                )
            actions[name] = one_of(f"too_long[{name!r}]", action, get_args(TooLong))
    else:
        actions = dict.fromkeys(features, one_of("too_long", too_long, get_args(TooLong)))
    used = set(actions.values())
    if flag("keep_last", keep_last) and "truncate" not in used:
        raise ValueError(
            f"keep_last=True is about truncation, but too_long={too_long!r}. "
            "Pass too_long='truncate', or leave keep_last out."
        )
    if "split" in used and len(used) > 1:
        raise ValueError(
            f"too_long={too_long!r} splits only some of {list(features)}, but nothing says which "
            "piece the others belong with. Plan one feature (those aligned with it are split "
            "along), or pass 'drop' or 'truncate'."
        )
    return used.pop() if len(used) == 1 else actions


def distinct(rows: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
    """The distinct rows in lexicographic order, their summed counts, and where each row went.

    >>> distinct(np.array([[5], [3], [5]]), np.array([1, 2, 4]))[1:]
    (array([2, 5]), array([1, 0, 1]))
    """
    order = np.lexsort(rows.T[::-1])
    ordered = rows[order]
    new = np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(axis=1)])
    place = np.empty_like(order)
    place[order] = np.cumsum(new) - 1
    return ordered[new], np.add.reduceat(counts[order], np.flatnonzero(new)), place

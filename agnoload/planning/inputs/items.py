"""What is left to plan once the limits on length have been applied to a census."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.checks import flag, one_of
from agnoload.planning.inputs.histogram import Census
from agnoload.ragged import Ints

TooLong = Literal["error", "drop", "truncate", "split"]


@dataclass(frozen=True, eq=False)
class Stock:
    """A table of kinds. A kind is a run of items (examples, or pieces of them) of one size.

    Item j of a kind, with n = skip + j, is piece n // members of the example
    `order[first + n % members]`. So the pieces of a split document take no memory.
    """

    source: Ints
    first: Ints
    members: Ints
    skip: Ints
    count: Ints
    start: Ints  # the first token of piece 0
    size: Ints  # [kinds, features]: the tokens that an item takes
    whole: Ints  # [kinds, features]: the tokens of its whole example

    def __getitem__(self, kinds: NDArray[Any]) -> Self:
        return type(self)(*(getattr(self, field.name)[kinds] for field in fields(self)))

    def amounts(self, by: str, num_sources: int) -> list[int]:
        """The tokens or examples of each source."""
        totals = np.zeros(num_sources, np.int64)
        each = self.size.sum(axis=1) if by == "tokens" else 1
        np.add.at(totals, self.source, self.count * each)
        return [int(total) for total in totals]


@dataclass(frozen=True)
class Ledger:
    """What the limits on length did to the data set."""

    examples: int
    too_short: int = 0
    too_long: int = 0
    truncated: int = 0
    split: int = 0
    tokens: tuple[int, ...] = ()
    tokens_lost: tuple[int, ...] = ()


@dataclass(frozen=True)
class Limits:
    """`advice` finishes the sentence "Raise ...", and `names` says where each limit came from."""

    longest: tuple[int, ...]
    names: tuple[str, ...]
    advice: str
    too_long: TooLong
    keep_last: bool

    def __post_init__(self) -> None:
        one_of("too_long", self.too_long, ["error", "drop", "truncate", "split"])
        if flag("keep_last", self.keep_last) and self.too_long != "truncate":
            raise ValueError(
                f"keep_last=True is about truncation, but too_long={self.too_long!r}. "
                "Pass too_long='truncate', or leave keep_last out."
            )


def take_stock(census: Census, limits: Limits, short: NDArray[np.bool_]) -> tuple[Stock, Ledger]:
    """Apply the limits. `short` marks the classes that are under the least length."""
    longest = np.array(limits.longest)
    long = (census.sizes > longest).any(axis=1) & ~short
    if limits.too_long == "error" and long.any():
        raise ValueError(_too_long(census, limits, long))
    zeros, counts = np.zeros_like(census.counts), census.counts
    size = np.minimum(census.sizes, longest)
    stock = Stock(census.source, census.firsts, counts, zeros, counts, zeros, size, census.sizes)
    kept = ~(short | long) if limits.too_long == "drop" else ~short
    if not kept.any():
        raise ValueError(
            f"No examples are left: {counts[short].sum():,} are under min_length and "
            f"{counts[long].sum():,} over the limit. Lower min_length, or raise {limits.advice}."
        )
    stock = stock[kept]
    if limits.too_long == "split":
        stock = _split(stock, census.features, limits)
    tokens, over = total_tokens(census.sizes, counts), int(counts[long].sum())
    left = total_tokens(stock.size, stock.count)
    return stock, Ledger(
        examples=int(counts.sum()),
        too_short=int(counts[short].sum()),
        too_long=over * (limits.too_long == "drop"),
        truncated=over * (limits.too_long == "truncate"),
        split=over * (limits.too_long == "split"),
        tokens=tokens,
        tokens_lost=tuple(before - after for before, after in zip(tokens, left, strict=True)),
    )


def distinct(sizes: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
    """The distinct sizes in lexicographic order, their summed counts, and where each size went."""
    order = np.lexsort(sizes.T[::-1])
    ordered = sizes[order]
    new = np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(axis=1)])
    place = np.empty_like(order)
    place[order] = np.cumsum(new) - 1
    return ordered[new], np.add.reduceat(counts[order], np.flatnonzero(new)), place


def total_tokens(sizes: Ints, counts: Ints) -> tuple[int, ...]:
    return tuple((sizes * counts[:, None]).sum(axis=0).tolist())


def _too_long(census: Census, limits: Limits, long: NDArray[np.bool_]) -> str:
    over = (census.sizes > np.array(limits.longest)) & long[:, None]
    feature = int(over.any(axis=0).argmax())
    worst = int(np.where(long, census.sizes[:, feature], -1).argmax())
    count = int(census.counts[over[:, feature]].sum())
    return (
        f"{count:,} {'example is' if count == 1 else 'examples are'} longer than "
        f"{limits.names[feature]} in {census.features[feature]!r} (longest: example "
        f"{census.order[census.firsts[worst]]}, {census.sizes[worst, feature]} tokens). "
        f"Raise {limits.advice}, or pass too_long='drop', 'truncate' or 'split'."
    )


def _split(stock: Stock, features: tuple[str, ...], limits: Limits) -> Stock:
    if (stock.whole != stock.whole[:, :1]).any() or len(set(limits.longest)) > 1:
        raise ValueError(
            f"too_long='split' cannot divide the independent features {list(features)}: nothing "
            "says which piece of one belongs with which piece of another. Plan one feature (those "
            "aligned with it are split along), or pass too_long='drop' or 'truncate'."
        )
    piece, whole = limits.longest[0], stock.whole[:, 0]
    long = whole > piece
    full = replace(stock, count=stock.count * np.where(long, whole // piece, 1))
    rest = replace(stock, start=whole - whole % piece, size=stock.whole % piece)
    rest = rest[long & (whole % piece > 0)]
    names = [field.name for field in fields(Stock)]
    return Stock(*(np.concatenate([getattr(full, name), getattr(rest, name)]) for name in names))

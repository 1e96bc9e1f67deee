"""What every source offers: typed fields, lengths, and one read of spans."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from agnoload.core.fields import (
    ALONG,
    MASKS,
    SEQ_LENGTHS,
    Field,
    Fields,
    leader_among,
    named_leader,
    separator_in,
)
from agnoload.core.ragged import Column, Ints, Sequences

LONGEST = 2**31 - 1  # Plans hold lengths as int32.
PROBE_TOKENS = 2**14  # Of each example that shows what its labels or positions are.
_SAMPLES = 16

Example = dict[str, Any]
Lengths = Mapping[str, NDArray[np.integer[Any]]]


class Span(NamedTuple):
    """Part of each example that is read. As in a slice, what lies past its end is left out."""

    starts: Ints
    lengths: Ints


Spans = Mapping[str, Span | None]
"""The features to read, each with a span, or with None for all of it."""


class Cost(IntEnum):
    """What a read takes. A source that is made of others has the highest of their costs."""

    ARRAYS = 0  # A few NumPy calls that say where the values lie, for any number of examples.
    OBJECTS = 1  # A Python call for each example, which is in memory.
    BULK = 2  # Decoding many records in a few NumPy calls.
    DECODING = 3  # Decoding each example, or the user's own code.
    NETWORK = 4


@dataclass(frozen=True)
class FileOrder:
    """The files of a source, by which pairing checks that its sides are in one order.

    Attributes:
        names: Their paths, in the order in which they are read.
        counts: The number of examples in each, if that is known.
        is_as_given: False if the user listed them in another order.
    """

    names: Sequence[str] = ()
    counts: Sequence[int] | None = None
    is_as_given: bool = True


class Source(ABC):
    """Examples with random access.

    A source is safe to read from several threads and after a fork, and pickles without its data.
    """

    cost = Cost.ARRAYS
    file_order = FileOrder()
    slice_bounds: Callable[..., range] | None = None  # Where `split=` cuts, if not by examples.
    unasked: Collection[str] = ()  # Masks that came along unnamed. An identity leaves them out.
    # Not `cached_property`: in Python 3.11 all instances share its lock, which a fork can inherit.
    _fields: Fields | None = None
    _lengths: Lengths | None = None
    _identity: str | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    def find_fields(self) -> Fields:
        """`fields`, for a source that has not set them when it was made."""
        raise NotImplementedError

    @abstractmethod
    def find_lengths(self) -> Lengths:
        """`lengths`, in any integer type."""

    def find_identity(self) -> str | None:
        return None

    @abstractmethod
    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        """Some numeric features of one or more examples, whose ids are in range and may repeat."""

    def prefetch(self, ids: Ints, spans: Spans) -> None:  # noqa: B027 (a hint may be ignored)
        """Start fetching, without waiting, what one `read` with these arguments will need."""

    def examples(self, ids: Ints) -> list[Example]:
        """Whole examples, with their text too."""
        return split_examples(self.read(ids, dict.fromkeys(self.fields)))

    def locate(self, index: int) -> str:
        """Where an example is, for errors."""
        return f"Example {index}"

    @property
    def fields(self) -> Fields:
        """What each feature is. The roles in it are settled once, and every wrapper keeps them."""
        if self._fields is None:
            self._fields = self.find_fields()
        return self._fields

    @property
    def lengths(self) -> Lengths:
        """Tokens per example, as int32 or wider, for each sequence that is not in `aligned`."""
        if self._lengths is None:
            found = self.find_lengths()
            if any(each.dtype.kind == "u" or each.itemsize < 4 for each in found.values()):
                found = {name: each.astype(np.int32, copy=False) for name, each in found.items()}
            self._lengths = found
        return self._lengths

    @property
    def identity(self) -> str | None:
        """A cheap name for the content, if there is one. A copy of the data has the same."""
        if self._identity is None:
            self._identity = self.find_identity()
        return self._identity

    @property
    def aligned(self) -> dict[str, str]:
        """Features known to run in step with one in `lengths`, as `{"loss_mask": "tokens"}`."""
        return {n: f.follows for n, f in self.fields.items() if f.follows and f.follows != n}

    @property
    def loss_masks(self) -> dict[str, str]:
        """Those of them that say which tokens carry a loss."""
        return {n: f for n, f in self.aligned.items() if self.fields[n].role == "loss_mask"}

    @property
    def is_remote(self) -> bool:
        return self.cost is Cost.NETWORK

    @property
    def is_concatenated(self) -> bool:
        """Whether its examples are whole files, which may be far too long to read at once."""
        return bool(len(self) and separator_in(self.fields))

    def fetch(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        """A `read` that was not announced. Its requests are all made at once."""
        if self.is_remote:
            self.prefetch(ids, spans)
        return self.read(ids, spans)

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        ids, size = np.asarray(indices, np.int64), len(self)
        for index in ids[(ids < -size) | (ids >= size)][:1]:
            raise IndexError(f"Example {index} is out of range: the source has {size}.")
        if not len(ids):
            return []
        ids = ids % size
        if self.is_remote and len(ids) > 1:  # The caller may have announced a single one.
            self.prefetch(ids, dict.fromkeys(self.fields))
        return self.examples(ids)

    def __getitem__(self, index: SupportsIndex) -> Example:
        return self.__getitems__([operator.index(index)])[0]

    def __iter__(self) -> Iterator[Example]:
        # An example that is decoded may be minutes of audio, so few are held at a time.
        step = 1 if self.cost in (Cost.BULK, Cost.DECODING) else 1024
        for ids in blocks(len(self), step):
            if self.is_remote:
                self.prefetch(ids, dict.fromkeys(self.fields))
            for some in blocks(len(ids), 1 if self.is_remote else step):
                yield from self.examples(ids[some])

    def __getstate__(self) -> dict[str, Any]:
        """Lengths do not go to workers, unless they pickle as the path of their file."""
        return {**vars(self), "_lengths": None if type(self._lengths) is dict else self._lengths}


class Wrapper(Source):
    """A source with the examples of another, in their order."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.cost, self.unasked = inner, inner.cost, inner.unasked

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"

    def __len__(self) -> int:
        return len(self.inner)

    def find_lengths(self) -> Lengths:
        return self.inner.lengths

    def find_identity(self) -> str | None:
        return self.inner.identity

    def locate(self, index: int) -> str:
        return self.inner.locate(index)

    def inner_spans(self, spans: Spans) -> Spans:
        """What has to be read of the inner source for these spans."""
        return spans

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        self.inner.prefetch(ids, self.inner_spans(spans))


def split_examples(columns: Mapping[str, Column]) -> list[Example]:
    """The examples that these columns hold. Their sequences are read-only."""
    values = (c if isinstance(c, np.ndarray) else c.split() for c in columns.values())
    return [dict(zip(columns, each, strict=True)) for each in zip(*values, strict=True)]


def blocks(size: int, step: int) -> Iterator[Ints]:
    return (np.arange(first, min(first + step, size)) for first in range(0, size, step))


def spread(size: int, count: int = _SAMPLES) -> Ints:
    """Up to `count` ids from all over a source, the first and the last among them."""
    ids = {(size - 1) * k // (count - 1) for k in range(count if size else 0)}
    return np.array(sorted(ids), np.int64)


def sequences(column: Column) -> Sequences:
    """The column of a field that is known to be a sequence."""
    assert not isinstance(column, np.ndarray)
    return column


def narrowed(column: Sequences, span: Span | None) -> Sequences:
    return column if span is None else column.span(*span)


def heads(source: Source, ids: Ints, names: Iterable[str], tokens: int = 0) -> dict[str, Sequences]:
    """The first few tokens of some sequences. Each column also has their `whole` lengths."""
    span = Span(np.zeros_like(ids), np.full(len(ids), tokens))
    return {n: sequences(c) for n, c in source.fetch(ids, dict.fromkeys(names, span)).items()}


def find_leaders(
    source: Source,
    fields: Fields,
    candidates: Collection[str] | None = None,
    ids: Ints | None = None,
) -> dict[str, str]:
    """The sequence that each of these fields is aligned with, where there is one.

    Where the source has not said so, its examples `ids` show which of `candidates` have the same
    lengths. By default they are all sequences but masks, and examples from all over the source.
    """
    leaders = {name: f.follows for name, f in fields.items() if f.follows and f.follows != name}
    unknown = [name for name, field in fields.items() if field.follows == name]
    others = [n for n, f in source.fields.items() if f.follows == n and leads(n, f)]
    own = [name for name in others if candidates is None or name in candidates]
    others = [name for name in others if name != "labels"]
    if unknown and own and len(source):
        ids = spread(len(source)) if ids is None else ids
        has_loss_mask = any(fields[name].role == "loss_mask" for name in unknown)
        found = heads(source, ids, {*unknown, *own, *(others if has_loss_mask else ())})
        for name in unknown:
            role, whole = fields[name].role, found[name].whole
            # A few malformed examples must not hide a mask. They are refused when they are read.
            slack = len(ids) // 5 if role in MASKS and name not in (candidates or ()) else 0
            fitting = [n for n in found if n != name and (found[n].whole != whole).sum() <= slack]
            alike = [n for n in own if n in fitting]
            # Labels lead only where they are a decoder's sequence, of other lengths than its input.
            alike = [n for n in alike if n != "labels" or name.startswith("decoder_")] or alike
            leader = leader_among(name, role, alike, others)
            is_lost = not leader and not named_leader(name, others) and not {*fitting} & {*others}
            if role == "loss_mask" and is_lost:  # It fits nothing, which reading it will say.
                leader = next((n for n in reversed(own) if n != name), None)
            if leader:
                leaders[name] = leader
    return {name: leaders.get(leader, leader) for name, leader in leaders.items()}


def companions(
    source: Source, fields: Fields, candidates: Collection[str] | None = None
) -> dict[str, str]:
    """Those of these fields that must stay with their tokens, each with what it follows.

    They are masks, and whatever shows where another tool has packed several examples into one.
    """
    along = {name: field for name, field in fields.items() if field.role in ALONG}
    found = find_leaders(source, along, candidates)
    if counted := [name for name in found if along[name].role == "positions"]:
        for name, column in heads(source, spread(len(source)), counted, PROBE_TOKENS).items():
            if not any((each[1:] == 0)[each[:-1] > 0].any() for each in column.split()):
                del found[name]
    is_packed = fields.get(SEQ_LENGTHS, Field(None)).holds_ids
    return found | ({SEQ_LENGTHS: SEQ_LENGTHS} if is_packed else {})


def leads(name: str, field: Field) -> bool:
    """Whether a field can be a sequence in its own right."""
    return (field.role not in ALONG or name == "labels") and name != SEQ_LENGTHS


def masks_in(fields: Fields) -> dict[str, Field]:
    return {name: field for name, field in fields.items() if field.role in MASKS}


def no_sequences(where: str, names: Iterable[str]) -> ValueError:
    return ValueError(
        f"{where} has no feature that is a sequence of numbers, so it has no lengths. Its features "
        f"are {list(names)}. Pass transform= to turn each example into tokens, or tokenise it once "
        "with `agnoload prepare`."
    )

"""Several sources read as one: the shards of a data set, a list of sources, or a mixture."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np

from agnoload.core.fields import ALONG, MASKS, Field, Fields, separator_in
from agnoload.core.ragged import Column, Ints, Ragged, Sequences, merge, offsets_of, ranges
from agnoload.core.source import (
    Example,
    Lengths,
    Source,
    Span,
    Spans,
    Wrapper,
    find_leaders,
    sequences,
)
from agnoload.sources.cache import digest
from agnoload.sources.workers import map_files


def join(parts: Sequence[Source]) -> Source:
    """One or more sources with the same features, end to end. Only their masks may differ."""
    parts = [part for part in parts if len(part)] or parts[:1]  # Empty ones may have no fields.
    if len(parts) == 1:
        return parts[0]
    each = [part.fields for part in parts]
    for part in (p for p in parts if separator_in(p.fields) != separator_in(each[0])):
        raise ValueError(
            f"{parts[0]!r} and {part!r} are not concatenated at the same separator, so they cannot "
            "be one source. Open them with the same options, or plan a mixture of them with mix."
        )
    shared = set(each[0]).intersection(*each)
    for number, part in enumerate(parts):
        own = {name: f for name, f in each[number].items() if name not in shared}
        leaders = find_leaders(part, {name: f for name, f in own.items() if f.role in MASKS})
        if odd := [name for name in own if name not in leaders]:
            other = next(other for other in parts if odd[0] not in other.fields)
            advice = "Pass features= to keep those that they share."
            if not shared:
                advice = "They share none: open each by itself, or name only one's files."
            raise ValueError(
                f"{part!r} has the features {sorted(part.fields)}, but {other!r} has "
                f"{sorted(other.fields)}. {advice}"
            )
        each[number] = {**each[number], **{n: own[n]._replace(follows=leaders[n]) for n in own}}
    return Join(parts, common_fields(each, [repr(parts[0]), "the data joined to it"]))


def common_fields(each: Sequence[Fields], where: Sequence[str]) -> dict[str, Field]:
    """Every field that some part has, in a form that holds it in all."""
    common: dict[str, Field] = {}
    for fields in each:
        for name, field in fields.items():
            known = common.setdefault(name, field)
            if known != field:
                common[name] = _common_field(name, known, field, " and ".join(where))
    return common


def _common_field(name: str, one: Field, other: Field, where: str) -> Field:
    if one.dtype is None or other.dtype is None:
        return Field(None)
    dtype = np.result_type(one.dtype, other.dtype)
    if dtype.kind == "f" and "f" not in (one.dtype.kind, other.dtype.kind):
        kinds = " or ".join(sorted([str(one.dtype), str(other.dtype)]))
        raise ValueError(
            f"{name!r} is {kinds} in {where}, and no integer dtype holds "
            "both. Cast it to int64 in all."
        )
    leaders = {one.follows, other.follows}
    if len(leaders) > 1 and (None in leaders or name not in leaders):
        forms = (f"aligned with {f!r}" if f else "one value an example" for f in leaders)
        raise ValueError(
            f"{name!r} is {' or '.join(sorted(forms))} in {where}. Give the features the same "
            "meanings with features=."
        )
    follows = other.follows if one.follows == name else one.follows
    # A part whose sequences are all empty does not show the shape of a token.
    shaped = one if one.shape else other
    role = shaped.role if shaped.shape or other.role in MASKS else one.role
    return Field(dtype, shaped.shape, follows, role, one.separator or other.separator)


def by_part(edges: Ints, ids: Ints) -> tuple[Ints, Ints, list[tuple[int, slice]]]:
    """Sort ids by the part that holds them. Gives the order, the ids within parts, and the parts.

    >>> by_part(np.array([0, 10, 20]), np.array([12, 3, 11]))
    (array([1, 2, 0]), array([3, 1, 2]), [(0, slice(0, 1, None)), (1, slice(1, 3, None))])
    """
    order = ids.argsort()
    ids = ids.take(order)
    cuts = ids.searchsorted(edges)
    counts = cuts[1:] - cuts[:-1]
    used = np.flatnonzero(counts)
    bounds = pairwise([*cuts.take(used).tolist(), len(ids)])
    parts = [(number, slice(*ends)) for number, ends in zip(used.tolist(), bounds, strict=True)]
    return order, ids - edges[:-1].repeat(counts), parts


class Join(Source):
    """The examples of each part in turn. A read asks each part once, and copies nothing.

    A part that lacks a mask among `fields` has it on, one that lacks positions counts from 0, and
    one that lacks another sequence has it empty.
    """

    def __init__(self, parts: Sequence[Source], fields: Fields) -> None:
        self.parts, self._fields = list(parts), fields
        self.edges = offsets_of(np.array([len(part) for part in parts], np.int64))
        self.cost, self.unasked = max(part.cost for part in parts), parts[0].unasked
        # The features that some part holds in a narrower type.
        self._narrower = {
            name: dtype
            for part in parts
            if len(part) and part.fields is not fields
            for name, own in part.fields.items()
            if name in fields and (dtype := fields[name].dtype) is not None and own.dtype != dtype
        }
        self._readers = [_completed(part, fields) for part in parts]

    def __repr__(self) -> str:
        return f"Join({self.parts[0]!r} and {len(self.parts) - 1:,} more)"

    def __len__(self) -> int:
        return self.edges.item(-1)

    def find_lengths(self) -> Lengths:
        each = map_files(lambda part: part.lengths, self.parts, remote=self.is_remote)
        names = [name for name in each[0] if self.fields[name].follows == name]
        for part, lengths in zip(self.parts, each, strict=True):
            if not lengths.keys() >= set(names):
                raise ValueError(
                    f"{part!r} has the sequence features {sorted(lengths)}, but {self.parts[0]!r} "
                    f"has {sorted(each[0])}. Pass features= to keep those that they share."
                )
        return {name: np.concatenate([lengths[name] for lengths in each]) for name in names}

    def find_identity(self) -> str | None:
        # Even a local copy is named after its original, which may be remote.
        names = map_files(lambda part: part.identity, self.parts, remote=True)
        return None if None in names else digest(names)

    def locate(self, index: int) -> str:
        number = int(self.edges.searchsorted(index, "right")) - 1
        part = self.parts[number]
        where = part.locate(index - self.edges.item(number))
        return f"{where} of {part!r}" if re.fullmatch(r"Example \d+", where) else where

    def _divide(self, ids: Ints, spans: Spans) -> tuple[Ints, list[tuple[Source, Ints, Spans]]]:
        """A read as one for each part, and the place of each example among their results."""
        if len(ids) == 1:  # As when a host takes a few rows from many sources.
            number = int(self.edges.searchsorted(ids.item(), "right")) - 1
            return np.zeros(1, np.int64), [(self._readers[number], ids - self.edges[number], spans)]
        order, local, parts = by_part(self.edges, ids)
        given = {n: (s[0].take(order), s[1].take(order)) for n, s in spans.items() if s is not None}
        reads = []
        for number, at in parts:
            own = spans
            if given:
                own = {**spans, **{n: Span(a[at], b[at]) for n, (a, b) in given.items()}}
            reads.append((self._readers[number], local[at], own))
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return places, reads

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        if len(self.parts) == 1:
            return self._readers[0].read(ids, spans)
        places, reads = self._divide(ids, spans)
        found = [part.read(local, own) for part, local, own in reads]
        if len(ids) == 1 and not self._narrower:
            return found[0]
        return {
            name: merge([columns[name] for columns in found], places, self.fields[name].dtype)
            for name in spans
        }

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        if len(self.parts) == 1:
            return self._readers[0].prefetch(ids, spans)
        for part, local, own in self._divide(ids, spans)[1]:
            part.prefetch(local, own)

    def examples(self, ids: Ints) -> list[Example]:
        places, reads = self._divide(ids, {})
        found = [example for part, local, _ in reads for example in part.examples(local)]
        return [self._widened(found[place]) for place in places.tolist()]

    def __iter__(self) -> Iterator[Example]:
        return map(self._widened, chain.from_iterable(self._readers))

    def _widened(self, example: Example) -> Example:
        for name, dtype in self._narrower.items():
            if isinstance(value := example.get(name), np.ndarray | np.generic):
                example = {**example, name: value.astype(dtype, copy=False)}
        return example


def _completed(part: Source, fields: Fields) -> Source:
    if not len(part) or part.fields is fields:
        return part
    models = {}
    for name, field in fields.items():
        if name not in part.fields:
            models[name] = _model(field, fields, part.fields)
        elif field.role == "loss_mask" and _is_float(field) and not _is_float(part.fields[name]):
            models[name] = name  # It is on or off here, and holds weights in another part.
    return _Completed(part, fields, models) if models else part


def _model(field: Field, fields: Fields, held: Fields) -> str | None:
    """What a missing feature is made from: the part's own of that role, or else the tokens."""
    if field.role not in ALONG or field.follows not in held:
        return None
    alike = (n for n, f in fields.items() if (f.follows, f.role) == (field.follows, field.role))
    return next((n for n in alike if n in held and not _is_float(held[n])), field.follows)


def _is_float(field: Field) -> bool:
    return field.dtype is not None and field.dtype.kind == "f"


class _Completed(Wrapper):
    """A part of a join, with sequences that it lacks. `models` says what each is made from."""

    def __init__(self, inner: Source, fields: Fields, models: Mapping[str, str | None]) -> None:
        super().__init__(inner)
        self._fields, self._models = fields, models

    def inner_spans(self, spans: Spans) -> Spans:
        named = {self._models.get(name, name): span for name, span in spans.items()}
        return {name: span for name, span in named.items() if name}

    def _made(self, name: str, column: Column | None, starts: Ints) -> Sequences:
        """`column` is the model's, from the token `starts` of each example."""
        dtype, shape, follows, role, _ = field = self.fields[name]
        assert dtype is not None  # A missing feature is a sequence of numbers.
        if column is None:
            return Ragged.end_to_end(np.empty((0, *shape), dtype), np.zeros_like(starts))
        model, is_from_tokens = sequences(column), self._models[name] == follows != name
        if is_from_tokens and role == "positions":
            made = Ragged.end_to_end(ranges(starts, model.lengths), model.lengths)
        elif is_from_tokens and role != "labels":
            made = Ragged.filled(1, dtype, model.lengths)
        elif role == "loss_mask" and _is_float(field) and model.dtype.kind != "f":
            made = Ragged.end_to_end((model.flatten() > 0).astype(dtype), model.lengths)
        else:
            return model
        made.cut_from = model.whole
        return made

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        found = self.inner.read(ids, inner) if (inner := self.inner_spans(spans)) else {}
        for name in spans.keys() & self._models.keys():
            starts = np.zeros_like(ids) if (span := spans[name]) is None else span.starts
            found[name] = self._made(name, found.get(self._models[name] or ""), starts)
        return found

    def examples(self, ids: Ints) -> list[Example]:
        examples = self.inner.examples(ids)
        for name, model in self._models.items():
            column = Ragged.of([example[model] for example in examples]) if model else None
            made = self._made(name, column, np.zeros_like(ids)).split()
            examples = [{**each, name: value} for each, value in zip(examples, made, strict=True)]
        return examples

"""`bos=` and `eos=`: ids that are added to each example as it is read.

Token ids get the ids themselves. A feature that runs in step with them, such as a mask, must grow
by as many places, and what goes into those depends on its role.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from agnoload.core.checks import PerFeature, whole_number
from agnoload.core.fields import IGNORED, SEQ_LENGTHS, Fields, is_per_token, named_leader
from agnoload.core.ragged import Array, Column, DType, Ints, Ragged, Sequences, concatenate
from agnoload.core.source import (
    LONGEST,
    Example,
    Lengths,
    Source,
    Span,
    Spans,
    Wrapper,
    heads,
    sequences,
    spread,
)
from agnoload.sources.cache import digest

_NOT_TOKENS = re.compile(r"(span|offset|start|end|index|indice|length|shape|box)e?s?$")
_PROBE_TOKENS = 64
Kind = Literal["ids", "labels", "classes", "padding", "special", "mask", "other"]


class _Rule(NamedTuple):
    """How one feature grows.

    Attributes:
        kind: "labels" repeat the ids or are -100, and "classes" are any other labels.
        ids: the bos and the eos of the tokens that this feature is or follows. Either may be None.
        dtype: the feature's dtype, widened if it could not hold what is added.
    """

    kind: Kind
    ids: tuple[int | None, int | None]
    dtype: DType

    @property
    def added(self) -> int:
        return 2 - self.ids.count(None)


def checked_ids(name: str, ids: PerFeature | None) -> PerFeature | None:
    """Check `bos=` or `eos=`, before any data are opened."""
    if isinstance(ids, Mapping):
        return {key: whole_number(f"{name}[{key!r}]", value, 0) for key, value in ids.items()}
    return None if ids is None else whole_number(name, ids, least=0)


def with_separators(source: Source, bos: PerFeature | None, eos: PerFeature | None) -> Source:
    if (bos is None and eos is None) or not len(source):
        return source
    return Separated(source, _rules(source, bos, eos))


class Separated(Wrapper):
    """Each example with an id before it, after it, or both. The ids are runs of their own."""

    def __init__(self, inner: Source, rules: Mapping[str, _Rule]) -> None:
        super().__init__(inner)
        self._rules = rules

    def find_fields(self) -> Fields:
        fields = self.inner.fields
        return {**fields, **{n: fields[n]._replace(dtype=r.dtype) for n, r in self._rules.items()}}

    def find_lengths(self) -> Lengths:
        lengths = dict(self.inner.lengths)
        for name in lengths.keys() & self._rules.keys():
            added = self._rules[name].added
            if int(lengths[name].max()) + added > LONGEST:
                raise ValueError(f"With bos= and eos=, an example passes {LONGEST:,} tokens.")
            lengths[name] = np.add(lengths[name], added, dtype=np.int32, casting="unsafe")
        return lengths

    def find_identity(self) -> str | None:
        ids = [rule.ids for name, rule in self._rules.items() if name not in self.inner.unasked]
        return self.inner.identity and digest(self.inner.identity, ids)

    def inner_spans(self, spans: Spans) -> Spans:
        inner = dict(spans)
        for name, rule in self._rules.items():
            if (span := spans.get(name)) is not None:
                shift = int(rule.ids[0] is not None)
                # All but ids go by their neighbour, which may lie outside the span.
                more = int(rule.kind != "ids")
                firsts = np.maximum(span.starts - shift - more, 0)
                ends = np.maximum(span.starts + span.lengths - shift, more)
                inner[name] = Span(firsts, ends - firsts)
        return inner

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        inner = self.inner_spans(spans)
        columns = self.inner.read(ids, inner)
        for name in spans.keys() & self._rules.keys():
            column, span, read = sequences(columns[name]), spans[name], inner[name]
            firsts = np.zeros_like(ids) if read is None else read.starts
            columns[name] = grown = self._grown(name, column, firsts)
            if span is not None:
                firsts = firsts + (firsts > 0) * (self._rules[name].ids[0] is not None)
                columns[name] = grown.span(span.starts - firsts, span.lengths)
        return columns

    def _grown(self, name: str, column: Sequences, firsts: Ints) -> Sequences:
        """Add the separators to those sequences that reach an end. They start at `firsts`."""
        rule, parts = self._rules[name], [column]
        if rule.ids[0] is not None:
            parts.insert(0, self._separators(name, column, firsts == 0, at_end=False))
        if rule.ids[1] is not None:
            is_at_end = firsts + column.lengths == column.whole
            parts.append(self._separators(name, column, is_at_end, at_end=True))
        grown = concatenate(parts, rule.dtype)
        grown.whole = column.whole + rule.added
        return grown

    def _separators(self, name: str, column: Sequences, has: Array, *, at_end: bool) -> Ragged:
        kind, ids, dtype = self._rules[name]
        token, field, sizes = ids[at_end] or 0, self.inner.fields[name], has.astype(np.int64)
        if kind == "ids" and field.role != "labels":
            return Ragged(np.array([token], dtype), np.zeros_like(sizes), sizes)
        # The first or last token decides. An empty example has none to go by.
        known = has & (column.lengths > 0)
        edge = column.span((column.lengths - 1) * (known & at_end), known.astype(np.int64))
        values = np.full((len(has), *field.shape), kind == "padding", dtype)
        values[known] = edge.flatten().reshape(-1, *field.shape)
        is_off = values == 0 if kind == "padding" else values < 0
        if kind in ("ids", "padding") and is_off[has].any():
            raise _padded(name, at_end)
        if kind in ("ids", "labels"):
            values[~is_off] = token
        elif kind in ("classes", "special") or (kind == "mask" and not at_end):
            values[:] = {"classes": IGNORED, "special": 1, "mask": 0}[kind]
        return Ragged(values, np.arange(len(has)), sizes)

    def _separated(self, example: Example) -> Example:
        first = np.zeros(1, np.int64)
        grown = {n: self._grown(n, Ragged.of([example[n]]), first).flatten() for n in self._rules}
        return {**example, **grown}

    def examples(self, ids: Ints) -> list[Example]:
        return list(map(self._separated, self.inner.examples(ids)))

    def __iter__(self) -> Iterator[Example]:
        return map(self._separated, self.inner)


def _padded(name: str, at_end: bool) -> ValueError:
    return ValueError(
        f"{name!r} shows that an example is padded, so {'eos' if at_end else 'bos'}= would put its "
        "id outside the padding. Remove the padding with transform=."
    )


def _rules(source: Source, bos: PerFeature | None, eos: PerFeature | None) -> dict[str, _Rule]:
    """The rule for each feature that grows, from its role and from the ends of a few examples."""
    if SEQ_LENGTHS in source.fields or any(f.role == "positions" for f in source.fields.values()):
        raise ValueError(
            "The source numbers the tokens, by positions or seq_lengths, which would be wrong once "
            "ids are added. If each example is one document, leave those out of features=: batches "
            "get positions of their own. Rows that are packed already cannot take bos= or eos=."
        )
    leaders, ids = _leaders(source, bos, eos), spread(len(source))
    firsts = heads(source, ids, leaders, 1)
    sizes = {name: np.minimum(column.whole, _PROBE_TOKENS) for name, column in firsts.items()}
    spans = {name: Span(firsts[name].whole - size, size) for name, size in sizes.items()}
    lasts = {name: sequences(column) for name, column in source.fetch(ids, spans).items()}
    rules = {}
    for name, leader in leaders.items():
        first, last = (
            each.get(leader) if isinstance(each, Mapping) else each for each in (bos, eos)
        )
        kind = "ids" if name == leader else _kind(source, name, lasts[name], lasts[leader])
        added = [n for n in (first, last) if n is not None and kind in ("ids", "labels")]
        dtype = _holding(
            np.dtype(source.fields[name].dtype), [IGNORED] if kind == "classes" else added
        )
        rules[name] = _Rule(kind, (first, last), dtype)
        for at_end, (token, edge) in enumerate([(first, firsts[name]), (last, lasts[name])]):
            found = [values[-1] for values in edge.split() if len(values)]
            if kind != "ids" or token is None or not found:
                continue
            if IGNORED in found:
                raise _padded(name, bool(at_end))
            if all(value == token for value in found):
                option = "eos" if at_end else "bos"
                raise ValueError(
                    f"The examples of {name!r} already {'end' if at_end else 'start'} with the id "
                    f"{token}, so {option}= would give each two. Leave {option}= out."
                )
    return rules


def _leaders(source: Source, bos: PerFeature | None, eos: PerFeature | None) -> dict[str, str]:
    """For each feature that grows, the feature of token ids that it is or runs in step with."""
    tokens = _token_features(source, bos, eos)
    leaders = {name: name for name in tokens}
    for name, field in source.fields.items():
        may_follow = name in source.lengths and name not in tokens and field.role != "tokens"
        if may_follow and (alike := _as_long(source, name, tokens)):
            leaders[name] = named_leader(name, alike) or alike[0]
    return leaders | {name: leaders[of] for name, of in source.aligned.items() if of in leaders}


def _as_long(source: Source, name: str, others: list[str]) -> list[str]:
    """Those of `others` that are as long as `name` in every example."""
    lengths = source.lengths
    return [n for n in others if n != name and np.array_equal(lengths[name], lengths[n])]


def _token_features(source: Source, bos: PerFeature | None, eos: PerFeature | None) -> list[str]:
    """The features that get the ids themselves: those named, and for a bare id all that are ids."""
    fields, lengths = source.fields, source.lengths
    integers = [name for name in fields if name in lengths and fields[name].holds_ids]
    named = [name for ids in (bos, eos) if isinstance(ids, Mapping) for name in ids]
    if unknown := [name for name in named if name not in integers]:
        raise ValueError(
            f"bos= or eos= names {unknown[0]!r}, which is no sequence of token ids. "
            f"Name some of {integers}."
        )
    chosen = list(dict.fromkeys(named))
    if isinstance(bos, int) or isinstance(eos, int):
        plain = [n for n in integers if n not in chosen and fields[n].role in ("tokens", "other")]
        plain = [name for name in plain if not is_per_token(name)]
        usual = [name for name in plain if fields[name].role == "tokens"]
        varying = [name for name in plain if np.ptp(lengths[name])]
        for name in (name for name in plain if name not in usual):
            for other in _as_long(source, name, plain + chosen)[:1]:
                raise ValueError(
                    f"{name!r} and {other!r} are equally long in every example, so one may be "
                    f"ids and the other a value for each id. Name the ids: eos={{{other!r}: id}}."
                )
            is_odd = usual or _NOT_TOKENS.search(name) or (varying and name not in varying)
            if is_odd and len(plain) > 1:
                other = next(other for other in usual or plain if other != name)
                raise ValueError(
                    f"{name!r} is a list of integers beside {other!r}, and may not be token ids. "
                    f"Name each feature that is, as in eos={{{other!r}: id}}."
                )
        chosen += plain
        # Beside inputs of other lengths, Hugging Face's labels are the ids of the target.
        labels = [name for name in integers if fields[name].role == "labels"]
        chosen += [name for name in labels if not _as_long(source, name, chosen)]
    if not chosen:
        raise ValueError(
            f"bos= and eos= need a sequence of token ids, and the source has only {list(fields)}. "
            "Leave them out, or name the feature, as in eos={'tokens': 2}."
        )
    return chosen


def _kind(source: Source, name: str, values: Sequences, tokens: Sequences) -> Kind:
    field = source.fields[name]
    if field.role == "labels" or (name.endswith("label") and field.holds_ids):
        labels, ids = values.flatten(), tokens.flatten()
        is_copy = len(labels) == len(ids) and ((labels == ids) | (labels < 0)).all()
        return "labels" if is_copy else "classes"
    if field.role == "padding_mask":
        return "padding"
    if name.endswith("special_tokens_mask"):
        return "special"
    return "mask" if field.role == "loss_mask" or name.endswith(("mask", "masks")) else "other"


def _holding(dtype: DType, values: list[int]) -> DType:
    """`dtype`, or a wider one if that is needed to hold these numbers."""
    for value in values:
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            wider = np.result_type(dtype, np.min_scalar_type(value))
            dtype = wider if wider.kind in "iu" else np.dtype(np.int64)
    return dtype

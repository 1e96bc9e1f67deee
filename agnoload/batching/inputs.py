"""What `Batches` is given, as sources: the parts of a mixture, under `augment` and `join`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from agnoload.core.fields import ALONG, SEQ_LENGTHS, Field, sequence_field
from agnoload.core.ragged import Column, Ints, Ragged, concatenate, ranges
from agnoload.core.source import (
    Source,
    Spans,
    Wrapper,
    find_leaders,
    heads,
    masks_in,
    narrowed,
    sequences,
    spread,
)
from agnoload.planning.outline import Outline
from agnoload.planning.state import digest
from agnoload.sources.examples import Transformed, as_source

# The type is quoted, since naming it would load all of numpy.random along with agnoload.
Augment = Callable[[dict[str, Any], "np.random.Generator"], Mapping[str, Any]]

_NAMES_SHOWN = 8


def checked_parts(source: Any, outline: Outline) -> list[Any]:
    """The sources in the order of the plan, if they have the sizes that it was made for."""
    names, parts = outline.source_names, _as_list(source, outline)
    sizes = outline.source_sizes if len(parts) > 1 else [sum(outline.source_sizes)]
    for number, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        if isinstance(part, str) or not (hasattr(part, "__len__") and hasattr(part, "__getitem__")):
            raise ValueError(
                f"A {type(part).__name__} is no source: batches need len() and random access. "
                "Pass open_source(path) or a list, or save a stream with write_store."
            )
        if len(part) != size:
            name = f" {names[number]!r}" if len(parts) > 1 else ""
            raise ValueError(
                f"The source{name} has {len(part):,} examples, but the plan was made for "
                f"{size:,}: example {min(len(part), size)} is in only one of them. "
                "Plan from the lengths of this very source."
            )
    return parts


def _as_list(source: Any, outline: Outline) -> list[Any]:
    names = outline.source_names
    if isinstance(source, Mapping):
        by_name = _flattened(source)
        if set(by_name) != set(names):
            raise ValueError(_other_names(list(by_name), names))
        return [by_name[name] for name in names]
    is_list = isinstance(source, list | tuple) and len(source) > 0 and len(names) > 0
    if not is_list or isinstance(source[0], Mapping):
        return [source]
    if len(source) == len(names):
        return list(source)
    if len(source) == sum(outline.source_sizes):
        return [source]  # These are examples, and reading them will say that they are no dicts.
    raise ValueError(
        f"Got a list of {len(source):,} sources, but the plan mixes {some_names(names)}. Pass one "
        "for each, added ones too, or {name: source}."
    )


def _other_names(given: Sequence[str], names: Sequence[str]) -> str:
    """What is wrong with a dict of sources whose names are not those of the plan."""
    if not names:
        return (
            f"Got a dict of {some_names(given)} as the source, but the plan is no mixture. Pass a "
            "sequence of examples, or plan with mix({name: lengths})."
        )
    problems = []
    if missing := sorted(set(names) - set(given)):
        problems.append(
            f"The plan mixes {some_names(missing)}, which the dict of sources lacks. Pass every "
            "source, also one with weight 0 or one that remix adds: Batches({name: source}, plan)."
        )
    if unknown := sorted(set(given) - set(names)):
        problems.append(
            f"The dict of sources has {some_names(unknown)}, which the plan does not mix. Leave "
            "them out, or add them to the plan first, by remix(add=) or resume(state, add=)."
        )
    return " ".join(problems)


def some_names(names: Sequence[str]) -> str:
    """The first few of what may be thousands of names."""
    rest = len(names) - _NAMES_SHOWN
    return f"{list(names[:_NAMES_SHOWN])}" + (f" and {rest:,} more" if rest > 0 else "")


def _flattened(sources: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sources under the names that a nested mixture gives them.

    >>> _flattened({"web": {"en": [1], "de": [2]}, "code": [3]})
    {'web/en': [1], 'web/de': [2], 'code': [3]}
    """
    found: dict[str, Any] = {}
    for key, value in sources.items():
        name = f"{prefix}{key}"
        more = _flattened(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
        if twice := sorted(more.keys() & found.keys()):
            raise ValueError(f"Two sources are both called {twice[0]!r}. Pass each once.")
        found |= more
    return found


def parts_by_name(source: Any) -> dict[str, Any]:
    """The sources of a dict or a list of them, where no plan names them. Anything else is one."""
    if isinstance(source, Mapping):
        return _flattened(source)
    is_list = isinstance(source, list | tuple) and len(source) > 0
    if is_list and not isinstance(source[0], Mapping):
        return {str(number): part for number, part in enumerate(source)}
    return {"": source}


class Augmented(Transformed):
    """`augment` of each example in each pass. Example i of pass p has the id `i * passes + p`.

    The generator depends only on the seed, the source's name, the pass and the example.
    """

    action, copies = "augmented", True  # A change in place must not alter later passes.

    def __init__(
        self, inner: Any, augment: Augment, passes: int, key: tuple[int, int], samples: Ints
    ) -> None:
        super().__init__(as_source(inner), augment, is_raw=not isinstance(inner, Source))
        self._passes, self._key, self._samples = passes, key, samples

    def __len__(self) -> int:
        return len(self.inner) * self._passes

    def sample_ids(self) -> Ints:
        return self._samples

    def locate(self, index: int) -> str:
        return self.inner.locate(index // self._passes)

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        super().prefetch(np.unique(ids) // self._passes, spans)

    def inputs(self, ids: Ints) -> list[Any]:
        return super().inputs(ids // self._passes)

    def function_for(self) -> Callable[[Any, int], Any]:
        # Philox gives an unrelated stream for every key and counter, and is quick to set.
        bits = np.random.Philox(key=0)
        rng, state = np.random.Generator(bits), dict(bits.state)

        def augment(item: Any, index: int) -> Any:
            place, epoch = divmod(index, self._passes)
            state["state"] = {"counter": (0, 0, epoch, place), "key": self._key}
            bits.state = state  # type: ignore[assignment]
            return self.function(item, rng)

        return augment


def augmented(
    parts: Sequence[Any],
    augment: Augment,
    outline: Outline,
    samples: Mapping[int, Ints],
    passes: int,
    masks: Sequence[str],
) -> list[Source]:
    if not callable(augment):
        raise ValueError(f"augment={augment!r} is no function. Pass f(example, rng).")
    keys = [int(digest(name), 16) for name in outline.source_names] or [0]
    found: list[Source] = []
    for k, part in enumerate(parts):
        source = Augmented(
            part, augment, passes, (outline.seed, keys[k]), samples.get(k, spread(0))
        )
        source.masks = masks
        found.append(source)
    return found


class EndToEnd(Wrapper):
    """Some sequences as the one called `name`, with a loss mask that has the last of them on.

    `values` have one value for each token of the last, and get zeros for the tokens before it.
    """

    def __init__(
        self, inner: Source, names: Sequence[str], name: str, values: Collection[str]
    ) -> None:
        super().__init__(inner)
        fields = inner.fields
        for missing in (n for n in names if not fields.get(n, Field(None)).follows):
            raise ValueError(f"join names {missing!r}, which is no sequence among {list(fields)}.")
        if name in fields and name not in names:
            raise ValueError(
                f"The source has a feature {name!r}, which join would replace. Leave it out "
                "with open_source(features=[...])."
            )
        own = {n: field for n, field in masks_in(fields).items() if n not in names}
        self._names, self._name = names, name
        self._masks = find_leaders(inner, own, names)
        self._masks = {mask: of for mask, of in self._masks.items() if of in names}
        self._values = values
        self._target = "join_loss_mask" if "loss_mask" in fields else "loss_mask"
        dtype = np.result_type(*(np.dtype(fields[n].dtype) for n in names))
        self._fields = {
            **{n: field for n, field in fields.items() if n not in names},
            **{mask: fields[mask]._replace(follows=name) for mask in self._masks},
            **{n: fields[n]._replace(follows=name, role="other") for n in values},
            name: sequence_field(name, dtype, fields[names[-1]].shape),
            self._target: Field(np.dtype(np.uint8), (), name, "loss_mask"),
        }
        self.unasked = {*inner.unasked, *{self._target} - {"loss_mask"}}

    def inner_spans(self, spans: Spans) -> Spans:
        made = (self._name, self._target)
        whole = {*self._masks, *self._values}
        kept = {n: None if n in whole else span for n, span in spans.items() if n not in made}
        return {**kept, **dict.fromkeys(self._names)}

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        found = self.inner.read(ids, self.inner_spans(spans))
        parts, columns = {name: sequences(found[name]) for name in self._names}, dict(found)
        for name in spans.keys() & {self._name, self._target, *self._masks}:
            field, pieces = self.fields[name], dict(parts)
            dtype = np.dtype(field.dtype)
            if name != self._name and field.role != "labels":
                for of, part in parts.items():
                    is_on = name != self._target or of == self._names[-1]
                    pieces[of] = Ragged.filled(is_on, dtype, part.lengths)
            if name in self._masks:
                pieces[self._masks[name]] = sequences(found[name])
            columns[name] = narrowed(concatenate(list(pieces.values()), dtype), spans[name])
        before = sum(parts[name].lengths for name in self._names[:-1]) + np.zeros_like(ids)
        for name in spans.keys() & {*self._values}:
            own = sequences(found[name])
            zeros = np.zeros((before.sum(), *self.fields[name].shape), own.dtype)
            joined = concatenate([Ragged.end_to_end(zeros, before), own], own.dtype)
            columns[name] = narrowed(joined, spans[name])
        return columns


def values_of(
    source: Source,
    leader: str,
    ids: Ints,
    aligned: Mapping[str, str | None],
    left_out: Collection[str],
    are_rollouts: bool,
) -> list[str]:
    """The sequences with a value for each token of `leader`, as its examples `ids` show.

    If those all have one length, a vector may have it by chance. In a batch of rollouts, it is
    far likelier that all have reached the limit.
    """
    fields = source.fields
    if not fields.get(leader, Field(None)).follows:
        return []
    names = [n for n, f in fields.items() if f.follows and f.role not in ALONG]
    names = [n for n in names if n not in left_out and aligned.get(n, leader) == leader]
    if not (unknown := [name for name in names if name not in aligned]):
        return names
    found = heads(source, ids, [leader, *unknown])
    lengths = found[leader].whole
    can_tell = are_rollouts or np.ptp(lengths) > 0
    return [n for n in names if n in aligned or (can_tell and (found[n].whole == lengths).all())]


class WithPositions(Wrapper):
    """Rows that TRL has packed, with the positions that their `seq_lengths` stand for."""

    def __init__(self, inner: Source, leader: str) -> None:
        super().__init__(inner)
        fields = {name: field for name, field in inner.fields.items() if name != SEQ_LENGTHS}
        self._fields = fields | {"position_ids": Field(np.dtype(np.int64), (), leader, "positions")}
        self.unasked = {*inner.unasked, *{"position_ids"} - fields.keys()}

    def inner_spans(self, spans: Spans) -> Spans:
        kept = {name: span for name, span in spans.items() if name != "position_ids"}
        return {**kept, SEQ_LENGTHS: None} if "position_ids" in spans else kept

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        columns = self.inner.read(ids, self.inner_spans(spans))
        if "position_ids" in spans:
            each = sequences(columns.pop(SEQ_LENGTHS)).split()
            sizes = np.concatenate(each).astype(np.int64)
            lengths = np.array([own.sum() for own in each], np.int64)
            positions = Ragged.end_to_end(ranges(np.zeros_like(sizes), sizes), lengths)
            columns["position_ids"] = narrowed(positions, spans["position_ids"])
        return columns

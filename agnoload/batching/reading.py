"""Reading the entries of steps: from a plan and its sources to columns that match the plan."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from agnoload.batching.inputs import EndToEnd, WithPositions, augmented, checked_parts, values_of
from agnoload.batching.masks import Separators
from agnoload.batching.schema import (
    Feature,
    Options,
    bounded_features,
    check_held,
    check_labels,
    chosen_features,
    find_features,
    masks_to_read,
    settle_masks,
    untied,
    varying_length,
)
from agnoload.core.checks import LARGEST, whole_number
from agnoload.core.fields import ALONG, SEQ_LENGTHS, Field, Fields, separator_in
from agnoload.core.ragged import Column, Ints, Ragged, Sequences, concatenate, offsets_of
from agnoload.core.source import Lengths, Source, Span, Spans, sequences, spread
from agnoload.planning.plan import Plan
from agnoload.planning.step import Shape, Step, count_tokens, rows_of
from agnoload.sources.examples import as_source
from agnoload.sources.join import Join, by_part, common_fields
from agnoload.sources.workers import map_files

_SAMPLES = 12  # Of each source in which the plan has picked no example.


class Reader:
    """Reads examples by their ids in the plan, which count through the sources of a mixture.

    Attributes:
        given: the sources as the user gave them, in the order of the plan.
        source: all of them as one, with the features that are read.
        features: how each of those is laid out.
        kept: those that batches hold. The others are masks.
        planned: the sequences that have a padded length.
        bounded: those of them whose planned lengths are only upper bounds.
        probes: the ids in `source` of a few examples, among them some of every source with edges.
        has_seq_lengths: whether some source says where its packed examples end, as TRL does.
        longest_file: the tokens of the longest example of any concatenated source, or else 0.
        separators: what divides the examples of such sources into documents, if anything does.
    """

    def __init__(self, data: Any, plan: Plan, options: Options) -> None:
        if both := [name for name in options.pad_to if name in plan.features]:
            raise ValueError(f"pad_to names {both[0]!r}, which the plan pads. Leave it out.")
        self.outline, self._pad_to = plan.outline, options.pad_to
        self.given = checked_parts(data, plan.outline)
        self._edges = offsets_of(np.array([len(part) for part in self.given]))
        self.longest_file, self.separators = self._find_concatenated(plan, options)
        self._passes = 1 if options.augment is None else LARGEST // plan.num_examples
        telling = np.array(plan.outline.telling_examples, np.int64)
        samples = self._samples(telling, only_planned=options.augment is not None)
        parts = self._sources(plan, options, samples)
        probes = [
            self._edges[number] * self._passes + ids
            for number, ids in samples.items()
            if any(
                field.role in ("padding_mask", "positions")
                for field in parts[number].fields.values()
            )
        ]
        self.probes = np.unique(np.concatenate([telling * self._passes, *probes]))
        self.has_seq_lengths = any(isinstance(part, WithPositions) for part in parts)

        self._listed: list[Lengths] = []
        self._longest = {} if plan.outline.knows_lengths else self._find_longest(parts, options)
        padded = [
            name
            for name in (plan.features if plan.outline.knows_lengths else self._longest)
            if not (name == SEQ_LENGTHS and self.has_seq_lengths)
        ] + sorted(self._pad_to)
        self.source = self._joined(parts, samples, padded, options)
        # A mask whose lengths were planned too is laid out with its tokens.
        fields, aligned = self.source.fields, self.source.aligned
        self.planned = tuple(n for n in padded if fields[n].role == "tokens" or n not in aligned)
        ids = telling * self._passes
        self.features = find_features(self.source, plan, self.planned, ids, options)
        self.bounded = bounded_features(plan, padded, self.planned, options)

    def locate(self, example: int) -> str:
        """Where an example of the plan is."""
        return self.source.locate(example * self._passes)

    def _find_concatenated(self, plan: Plan, options: Options) -> tuple[int, Separators | None]:
        found = {
            number: part
            for number, part in enumerate(self.given)
            if isinstance(part, Source) and part.is_concatenated
        }
        if found and plan.outline.planner != "chunk":
            raise ValueError(
                f"The plan is from {plan.outline.planner}, which needs documents, but the examples "
                "of a concatenated source are whole files. Plan with chunk, or open the data "
                "without concatenate=."
            )
        for option in ("augment", "join") if found else ():
            if getattr(options, option) is not None:
                raise ValueError(
                    f"{option}= changes each document, but the examples of a concatenated source "
                    "are whole files. Change the batches instead, or open the data without "
                    "concatenate=."
                )
        longest = (int(each.max()) for part in found.values() for each in part.lengths.values())
        by_source = {number: separator_in(part.fields) for number, part in found.items()}
        return max(longest, default=0), Separators.of(plan.features[0], by_source, self._edges)

    def _samples(self, telling: Ints, *, only_planned: bool) -> dict[int, Ints]:
        """By the number of each source that has examples, the ids of those that show its form.

        Where the user's own code runs, they are only the plan's if it has some, since it may leave
        out what cannot be read. The source of the plan's first comes first, and says what batches
        hold.
        """
        owners, samples = self._edges.searchsorted(telling, "right") - 1, {}
        for number in (int(owners[0]), *np.flatnonzero(np.diff(self._edges)).tolist()):
            own = telling[owners == number] - self._edges[number]
            part = self.given[number]
            is_slow = only_planned or not isinstance(part, Source | list | tuple)
            more = spread(0 if is_slow and len(own) else len(part), _SAMPLES)
            ids = np.concatenate([own, more])
            samples[number] = ids * self._passes
        return samples

    def _sources(self, plan: Plan, options: Options, samples: Mapping[int, Ints]) -> list[Source]:
        if options.augment is None:
            parts = [as_source(part) for part in self.given]
        else:
            parts = augmented(
                self.given,
                options.augment,
                plan.outline,
                samples,
                self._passes,
                options.named_masks,
            )
        if options.join is not None:
            if len(plan.features) > 1 or not plan.outline.knows_lengths:
                raise ValueError(
                    f"join makes one sequence, but the plan has {list(plan.features)}. Plan with "
                    f"bucket, pack or chunk, by the sum of the lengths of {list(options.join)}."
                )
            (name,), join = plan.features, options.join
            left_out, are_rollouts = (
                {name, *join, *options.pad_to},
                plan.outline.planner == "balance",
            )
            told = {n: of if of != name else None for n, of in options.aligned.items()}
            for number, ids in samples.items():
                values = values_of(parts[number], join[-1], ids, told, left_out, are_rollouts)
                parts[number] = EndToEnd(parts[number], join, name, values)
            return parts
        leader = next((name for name in plan.features if name != SEQ_LENGTHS), "")
        for number in samples if SEQ_LENGTHS not in options.aligned else ():
            fields = parts[number].fields
            if leader in fields and fields.get(SEQ_LENGTHS, Field(None)).holds_ids:
                parts[number] = WithPositions(parts[number], leader)
        return parts

    def _joined(
        self, parts: list[Source], samples: Mapping[int, Ints], padded: list[str], options: Options
    ) -> Join:
        """The sources as one, with the features that batches hold and the masks of those."""

        def settled(number: int) -> Fields:
            part, ids = parts[number], samples[number]
            # What follows a part of the join now follows the whole.
            joined = {*(options.join or ())[-1:]} - {*padded}
            told = {n: of for n, of in options.aligned.items() if of not in joined}
            fields = settle_masks(part, padded, ids, options.named_masks, told)
            if not self.outline.knows_lengths:
                fields = untied(fields, padded, options.aligned)
            check_labels(part, fields, padded, ids, are_used=options.has_loss)
            return fields

        each = map_files(settled, list(samples), remote=any(part.is_remote for part in parts))
        unasked = [parts[number].unasked for number in samples]
        asked = {n for own, left in zip(each, unasked, strict=True) for n in own if n not in left}
        if not isinstance(self.given[next(iter(samples))], Source):
            asked -= {name for name in each[0] if "/" in name}  # Nested dicts are records.
        self.kept = chosen_features(each, asked, padded, options)
        masks = {name for own in each for name in masks_to_read(own, padded, options)}
        names = sorted({*self.kept, *masks, *options.named_masks})
        fields = common_fields(
            [{name: own[name] for name in names if name in own} for own in each],
            ["the sources of the mixture"],
        )
        wanted = {name: fields.get(name, Field(None)) for name in names}
        for number, own in zip(samples, each, strict=True):
            where = f" {self.outline.source_names[number]!r}" if len(parts) > 1 else ""
            check_held(own, wanted, padded, f"source{where}")
        return Join(parts, wanted)

    def _find_longest(self, parts: Sequence[Source], options: Options) -> dict[str, int]:
        """A `fixed` plan knows no lengths. Each sequence is padded to its longest, if known."""
        self._listed = [_varying_lengths(part) for part in self.given]
        fields = next(part for part in parts if len(part)).fields
        names = [n for n in options.features or fields if n in fields and fields[n].follows]
        names = [n for n in sorted(names) if n not in options.aligned and n not in options.pad_to]
        tables = self._tables() if names else []
        return {
            name: max(1, *(int(np.max(table[name])) for table in tables))
            for name in names
            if all(name in table for table in tables)
        }

    def _tables(self) -> list[Lengths]:
        # Taken from the sources each time, so that they are not pickled along with the batches.
        tables = [getattr(part, "lengths", None) for part in self.given]
        return [
            t if isinstance(t, Mapping) else own
            for t, own in zip(tables, self._listed, strict=True)
        ]

    def shape(self, planned: Shape) -> Shape:
        """A shape of the plan, with the sequences that it does not know of."""
        rows = rows_of(planned)
        widths = {name: width for name, (_, width) in planned.items()} | self._longest
        for name, width in sorted(self._pad_to.items()):
            found = width(dict(widths)) if callable(width) else width
            widths[name] = whole_number(f"pad_to[{name!r}]", found)
        return {name: (rows, width) for name, width in widths.items()}

    def completed(self, step: Step) -> Step:
        """The step with those sequences. The ones in `pad_to` have their bounds for lengths."""
        if not self._longest and not self._pad_to:
            return step
        shape, count = self.shape(step.shape), len(step.indices)
        lengths = {name: np.full(count, shape[name][1]) for name in (*self._longest, *self._pad_to)}
        if self._longest:
            tables, (order, local, parts) = self._tables(), by_part(self._edges, step.indices)
            for name in self._longest:
                for number, at in parts:
                    lengths[name][order[at]] = np.asarray(tables[number][name])[local[at]]
        tokens, next_tokens = count_tokens(lengths)
        return replace(
            step,
            shape=shape,
            starts=step.starts | dict.fromkeys(lengths, np.zeros_like(step.indices)),
            lengths=step.lengths | lengths,
            source_lengths=step.source_lengths | lengths,
            num_tokens=step.num_tokens | tokens,
            num_next_tokens=step.num_next_tokens | next_tokens,
        )

    def sampled_lengths(self, steps: Iterable[Step]) -> list[list[int]]:
        """The lengths that a `fixed` plan finds in some steps."""
        completed = map(self.completed, steps if self._longest else ())
        return [step.lengths[name].tolist() for step in completed for name in self._longest]

    def _ids(self, step: Step) -> Ints:
        return step.indices if self._passes == 1 else step.indices * self._passes + step.passes

    def _spans(self, step: Step, names: Collection[str]) -> Spans:
        """Where lengths are bounds, what a truncated example keeps is known once it is read."""
        spans = {
            name: Span(step.starts[name], step.lengths[name])
            for name in self.planned
            if (self.outline.has_pieces or name not in self.bounded)
            and np.count_nonzero(step.lengths[name] != step.source_lengths[name])
        }
        return {name: spans.get(self.features[name].follows or "") for name in names}

    def prefetch(self, step: Step, names: Collection[str]) -> None:
        if len(step.indices):
            self.source.prefetch(self._ids(step), self._spans(step, names))

    def read(self, step: Step, names: Collection[str]) -> dict[str, Column]:
        """The tokens that the entries of a step take, once their examples match the plan."""
        ids, spans = self._ids(step), self._spans(step, names)
        found, columns = self.source.read(ids, spans), {}
        for name in names:
            feature, column = self.features[name], found[name]
            if not isinstance(column, np.ndarray):
                self._check(name, feature, column, step)
                if (planned := feature.follows) and planned in self.bounded and spans[name] is None:
                    lengths = step.lengths[planned]
                    last = (column.whole - lengths).clip(0)
                    column = column.span(np.minimum(step.starts[planned], last), lengths)
                if planned and self.outline.keep_last:
                    column = self._with_last_tokens(name, column, ids)
            columns[name] = column
        for name in names if self.bounded else ():
            if (planned := self.features[name].follows or "") in self.bounded and planned in names:
                found_lengths = sequences(columns[planned]).whole
                self._compare(name, planned, sequences(columns[name]).whole, found_lengths, ids)
        return columns

    def _check(self, name: str, feature: Feature, column: Sequences, step: Step) -> None:
        found, planned = column.whole, feature.follows
        if planned is None:
            for odd in np.flatnonzero(found != feature.trailing[0])[:1]:
                where = f"Example {step.indices[odd]}"
                raise ValueError(varying_length(where, name, found[odd], feature.trailing[0]))
            return
        expected, is_bound = step.source_lengths[planned], planned in self.bounded
        wrong = found > expected if is_bound else found != expected
        if not np.count_nonzero(wrong):
            return
        if name != planned:  # If the tokens do not match the plan either, that is the cause.
            tokens = sequences(self.read(step, [planned])[planned]).whole
            self._compare(name, planned, found, tokens, self._ids(step))
        odd = wrong.argmax()
        advice = "Raise that bound, in the lengths that were planned or in pad_to."
        if not is_bound:
            advice = (
                "Plan from the lengths of this very source, in its order, after any transform. If "
                "those are only upper bounds, pass exact_lengths=False."
            )
        raise ValueError(
            f"Example {step.indices[odd]} has length {found[odd]} in {name!r}, "
            f"but the plan has {'at most ' * is_bound}{expected[odd]}. {advice}"
        )

    def _compare(self, name: str, planned: str, found: Ints, tokens: Ints, ids: Ints) -> None:
        for odd in np.flatnonzero(found != tokens)[:1]:
            advice = "If it is not meant to, say so in aligned={...}."
            if self.features[name].role in ALONG:
                advice = (
                    "Give it one value for each token, unshifted. A transform or augment that "
                    "changes lengths must return the mask to match. To train on every token, pass "
                    f"loss_mask=False, or if it is no mask of tokens, aligned={{{name!r}: None}}."
                )
            raise ValueError(
                f"Example {ids[odd] // self._passes} has length {found[odd]} in {name!r}, but "
                f"{tokens[odd]} in {planned!r}, which it follows. {advice}"
            )

    def _with_last_tokens(self, name: str, column: Sequences, ids: Ints) -> Sequences:
        """Each truncated sequence with the last token of its example in place of its own."""
        is_cut = (column.lengths > 0) & (column.lengths < column.whole)
        if not is_cut.any():
            return column
        span = Span(column.whole[is_cut] - 1, np.ones(np.count_nonzero(is_cut), np.int64))
        lasts = sequences(self.source.fetch(ids[is_cut], {name: span})[name]).flatten()
        heads = column.span(np.zeros_like(ids), column.lengths - is_cut)
        joined = concatenate(
            [heads, Ragged.end_to_end(lasts, is_cut.astype(np.int64))], column.dtype
        )
        joined.whole = column.whole
        return joined


def _varying_lengths(part: Any) -> Lengths:
    """For a list, which is in memory anyway: the lengths of the features whose length varies."""
    if not isinstance(part, list | tuple) or not part:
        return {}
    source = as_source(part)
    names = [name for name, field in source.fields.items() if field.follows]
    sizes = {n: np.array([np.shape(e.get(n, ()))[:1] or (0,) for e in source])[:, 0] for n in names}
    return {name: lengths for name, lengths in sizes.items() if np.ptp(lengths)}


def some_entries(step: Step, keep: Any) -> Step:
    """The step with only the entries that `keep` selects."""
    changes: dict[str, Any] = {
        field: {name: values[keep] for name, values in getattr(step, field).items()}
        for field in ("starts", "lengths", "source_lengths")
    }
    changes |= {f: getattr(step, f)[keep] for f in ("indices", "rows", "sources", "passes")}
    return replace(step, **changes, context=None if step.context is None else step.context[keep])


def stacked(steps: Sequence[Step]) -> Step:
    """The entries of several steps as those of one, whose rows count through all of them."""
    if len(steps) == 1:
        return steps[0]
    changes: dict[str, Any] = {
        field: {n: np.concatenate([getattr(s, field)[n] for s in steps]) for n in steps[0].lengths}
        for field in ("starts", "lengths", "source_lengths")
    }
    for field in ("indices", "rows", "sources", "passes"):
        changes[field] = np.concatenate([getattr(step, field) for step in steps])
    firsts = offsets_of(np.array([step.num_rows for step in steps]))[:-1]
    changes["rows"] += firsts.repeat([len(step.rows) for step in steps])
    return replace(steps[0], **changes)

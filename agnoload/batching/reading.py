"""Reading the entries of a step from any source, or from the several sources of a mixture."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.augmenting import Augmenter
from agnoload.batching.cutting import Cutter
from agnoload.batching.examples import Example, as_kind, read_examples, stack
from agnoload.batching.gathering import SourceGroup, SourceGroups
from agnoload.batching.made_features import MadeFeature, declared_masks, joined_features
from agnoload.batching.missing_masks import MixtureMasks, report_stray_masks, warn_of_unused_mask
from agnoload.batching.options import Options
from agnoload.batching.parts import checked_parts, feature_names
from agnoload.batching.ranges import as_if_whole, ranges_of, tokens_taken
from agnoload.core.ragged import Column, Ints, merge_columns, offsets_of
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step

Follows = Mapping[str, str | None]
"""The features to read, each with the planned one whose lengths it has, or None if it has none."""

# Whole examples are not copied if they have this many times the tokens that a step takes of them.
_MOSTLY_UNUSED = 64


class Reader:
    """Reads examples by their ids in the plan, which count through the sources of a mixture.

    Attributes:
        parts: the sources, in the order of the plan.
        made: for each source, the features that are made from others as it is read.
        held: for each source of a mixture, the features that it gives.
        is_remote: whether reading from some source waits for a network.
        is_augmented: whether examples can differ from those that the sources hold.
    """

    def __init__(self, source: Any, plan: Plan, options: Options) -> None:
        outline, augment, join = plan.outline, options.augment, options.join
        self.parts = checked_parts(source, outline)
        self._edges = offsets_of(np.array([len(part) for part in self.parts]))
        self.is_remote = any(getattr(part, "is_remote", False) for part in self.parts)
        self.is_augmented = augment is not None
        self._augmenter = None if augment is None else Augmenter(augment, outline)
        self.made: list[dict[str, MadeFeature]] = [{}] * len(self.parts)
        self.held: list[set[str]] = []
        self._masks: MixtureMasks | None = None
        self._stray_masks: frozenset[str] = frozenset()
        if join is not None:
            self.made = [joined_features(join, plan)] * len(self.parts)
        elif len(self.parts) > 1:
            self.held = [feature_names(part) for part in self.parts]
            if self.is_augmented:
                self.held = self._held_after_augment()
            planned = plan.features if outline.knows_lengths else None
            self._masks = MixtureMasks(self.held, declared_masks(self.parts), planned, options)
            self.made = [self._masks.missing_from(held) for held in self.held]
        self._join = join or ()
        # The class is asked, since a wrapper may pass on what it does not mean to offer. A feature
        # that is made from a whole example would be as long as that example.
        self._gives_views = [
            hasattr(type(part), "gives_views") and part.gives_views and not made
            for part, made in zip(self.parts, self.made, strict=True)
        ]
        self._groups = SourceGroups(self.parts, self.made)

    def _held_after_augment(self) -> list[set[str]]:
        """The features of each source's first example. Remote sources that are alike share one."""
        found: dict[Any, set[str]] = {}
        kinds = [
            frozenset(held) if getattr(part, "is_remote", False) else owner
            for owner, (part, held) in enumerate(zip(self.parts, self.held, strict=True))
        ]
        zero = np.zeros(1, np.int64)
        for owner, kind in enumerate(kinds):
            if kind not in found:
                try:
                    found[kind] = set(
                        self._examples(owner, zero, zero + self._edges[owner], zero)[0]
                    )
                except Exception:  # The plan may leave it out. If not, its step raises this again.
                    found[kind] = self.held[owner]
        return [found[kind] for kind in kinds]

    def watch_for(self, masks: Iterable[str], names: Sequence[str]) -> None:
        """Speak up about these masks, which batches lack, wherever they turn up."""
        self._stray_masks = frozenset(masks).difference(self._join)
        for name, held in zip(names, self.held, strict=False):
            for mask in sorted(held & self._stray_masks):
                warn_of_unused_mask(name, mask)

    def require(self, follows: Follows, names: Sequence[str]) -> None:
        """Refuse now a source that lacks a feature, though its first turn may be far off."""
        for owner, held in enumerate([] if self.is_augmented else self.held):
            # Only the sequences of a remote source are known without fetching.
            is_remote = getattr(self.parts[owner], "is_remote", False)
            wanted = (
                n for n, planned in self._stored(owner, follows).items() if planned or not is_remote
            )
            if held and (missing := [name for name in wanted if name not in held]):
                raise ValueError(
                    f"The source {names[owner]!r} has no feature {missing[0]!r}, only "
                    f"{sorted(held)}. Leave it out with features=[...], or rename another with "
                    "open_source(features={new: old})."
                )

    def by_part(self, indices: Ints) -> Iterator[tuple[int, Any, Ints]]:
        """For each source that has some of `indices`: its number, their places in `indices`, and
        their ids within the source.
        """
        if len(self.parts) == 1:
            yield 0, slice(None), indices
            return
        owners = self._edges.searchsorted(indices, "right") - 1
        order = owners.argsort(kind="stable")
        local = (indices - self._edges[owners])[order]
        numbers, firsts = (found.tolist() for found in np.unique(owners[order], return_index=True))
        for owner, first, end in zip(numbers, firsts, [*firsts[1:], len(order)], strict=False):
            yield owner, order[first:end], local[first:end]

    def look_up(self, tables: Sequence[NDArray[Any]], indices: Ints) -> Ints:
        """From one array for each source, the values of these examples."""
        values = np.empty(len(indices), np.int64)
        for owner, places, local in self.by_part(indices):
            values[places] = np.asarray(tables[owner])[local]
        return values

    def example(self, index: int) -> Example:
        """One whole example, as it is in the first pass."""
        ids = np.array([index])
        owner, _, local = next(self.by_part(ids))
        example = self._examples(owner, local, ids, np.zeros_like(ids))[0]
        return self.with_made_features(example, owner, index)

    def with_made_features(self, example: Example, owner: int, index: int) -> Example:
        made, wanted = {}, self.made[owner]
        if self._masks is not None:  # The example may have a mask that its source mostly lacks.
            wanted = self._masks.missing_from({*self.held[owner], *example})
        for name, feature in wanted.items():
            if name in example and name not in self._join:
                raise ValueError(
                    f"The source has a feature {name!r}, which join would replace. Leave it out "
                    "with open_source(features=[...])."
                )
            inputs = (stack([example], np.array([index]), n, True) for n in feature.inputs)
            made[name] = feature.make(*inputs).flatten()
        return {name: value for name, value in example.items() if name not in self._join} | made

    def read(self, step: Step, follows: Follows, cutter: Cutter) -> tuple[Step, dict[str, Column]]:
        """The step with the lengths that its entries turn out to have, and just their tokens."""
        is_mixed = len(self.parts) > 1 and not self.is_augmented
        found, places = self._gathered(step, follows, cutter) if is_mixed else ([], [])
        for owner, at, local in self._by_part_except(step.indices, places):
            if not self._gives_views[owner] and self._reads_ranges(owner, cutter):
                found.append(self._ranges(owner, local, step, at, follows))
            else:
                found.append(self._whole(owner, local, step.indices[at], step.passes[at], follows))
            places.append(at)
        columns: dict[str, Column] = {}
        lengths = dict(step.lengths)
        for name, planned in follows.items():
            parts: list[Any] = [part[name] for part in found]
            if planned is None:
                columns[name] = merge_columns(parts, places) if len(parts) > 1 else parts[0]
            else:
                columns[name] = column = cutter.cut(name, planned, parts, places, step)
                if name == planned:
                    lengths[name] = column.lengths
        if not cutter.bounded:
            return step, columns
        step = replace(step, lengths=lengths)
        cutter.check_found(step, follows, columns)
        return step, columns

    def _gathered(
        self, step: Step, follows: Follows, cutter: Cutter
    ) -> tuple[list[dict[str, Column]], list[Any]]:
        """Read what can be gathered from many sources at once. Gives columns and their places."""
        found: list[dict[str, Column]] = []
        places: list[Any] = []
        for group in self._groups.of(follows, lambda owner: self._stored(owner, follows)):
            at = np.arange(len(step.indices))
            if not group.includes.all():
                at = at[group.includes[self._edges.searchsorted(step.indices, "right") - 1]]
            if (columns := self._from_group(group, step, at, follows, cutter)) is not None:
                found.append(columns)
                places.append(at)
        return found, places

    def _by_part_except(
        self, indices: Ints, done: Sequence[Ints]
    ) -> Iterator[tuple[int, Any, Ints]]:
        if not done:
            yield from self.by_part(indices)
        elif sum(map(len, done)) < len(indices):
            left = np.delete(np.arange(len(indices)), np.concatenate(done))
            yield from ((k, left[at], local) for k, at, local in self.by_part(indices[left]))

    def _from_group(
        self, group: SourceGroup, step: Step, at: Ints, follows: Follows, cutter: Cutter
    ) -> dict[str, Column] | None:
        stored, ids = self._stored(group.first, follows), step.indices[at]
        taken, whole = tokens_taken(step)
        is_ranged = taken < whole and not self._needs_whole(cutter)
        if not is_ranged and whole > _MOSTLY_UNUSED * taken:
            return None  # A source that is read by itself can give views, and need not copy.
        read = group.take(ids, *(ranges_of(step, at, stored) if is_ranged else ({}, {})))
        if read is None:
            return None
        columns = self._finished(read[0], group.first, ids, follows)
        return as_if_whole(columns, read[1], step, at, follows) if is_ranged else columns

    def will_read(self, step: Step, follows: Follows, cutter: Cutter) -> None:
        """Tell the sources, without waiting, of a `read` that is to come."""
        for owner, at, local in self.by_part(step.indices) if len(step.indices) else ():
            part, stored = self.parts[owner], self._stored(owner, follows)
            if self._reads_ranges(owner, cutter):
                part.will_read_ranges(local, *ranges_of(step, at, stored), list(stored))
            elif hasattr(part, "read_ranges") and not self.is_augmented:
                part.will_read_ranges(local, {}, {}, list(stored))
            elif hasattr(part, "will_read"):
                part.will_read(local)

    def _reads_ranges(self, owner: int, cutter: Cutter) -> bool:
        """Whether to ask for just the tokens that entries take, and not for whole examples."""
        part = self.parts[owner]
        is_worth_it = cutter.has_pieces or getattr(part, "is_remote", False)
        can = hasattr(part, "read_ranges") and not getattr(part, "reads_whole_examples", False)
        return is_worth_it and can and not self._needs_whole(cutter)

    def _needs_whole(self, cutter: Cutter) -> bool:
        return bool(self.is_augmented or cutter.bounded or cutter.keep_last or self._join)

    def _ranges(
        self, owner: int, local: Ints, step: Step, at: Any, follows: Follows
    ) -> dict[str, Column]:
        part, stored = self.parts[owner], self._stored(owner, follows)
        columns = part.read_ranges(local, *ranges_of(step, at, stored), list(stored))
        whole = {name: table[local] for name, table in part.lengths.items() if name in follows}
        columns = self._finished(columns, owner, step.indices[at], follows)
        return as_if_whole(columns, whole, step, at, follows)

    def _whole(
        self, owner: int, local: Ints, ids: Ints, passes: Ints, follows: Follows
    ) -> dict[str, Column]:
        part, stored = self.parts[owner], self._stored(owner, follows)
        if hasattr(part, "read_columns") and not self.is_augmented:
            columns = part.read_columns(local, list(stored))
        else:
            examples = self._examples(owner, local, ids, passes)
            keys: set[str] = set().union(*examples)
            if strays := keys & self._stray_masks:
                report_stray_masks(examples, ids, strays, self.is_augmented)
            if self._masks is not None and not keys.isdisjoint(self.made[owner]):
                numbered = zip(examples, ids.tolist(), strict=True)
                examples = [self.with_made_features(each, owner, n) for each, n in numbered]
                return {n: stack(examples, ids, n, follows[n] is not None) for n in follows}
            columns = {n: stack(examples, ids, n, stored[n] is not None) for n in stored}
        return self._finished(columns, owner, ids, follows)

    def _finished(
        self, found: Mapping[str, Column], owner: int, ids: Ints, follows: Follows
    ) -> dict[str, Column]:
        """The columns that were read, as sequences or as tables, and the ones made from them."""
        stored = self._stored(owner, follows)
        columns = {
            name: as_kind(found[name], name, stored[name] is not None, ids) for name in stored
        }
        if not self.made[owner]:
            return columns
        wanted = ((name, each) for name, each in self.made[owner].items() if name in follows)
        return columns | {name: f.make(*(columns[n] for n in f.inputs)) for name, f in wanted}

    def _stored(self, owner: int, follows: Follows) -> Follows:
        """What to read from a source: in place of a made feature, those that it is made from."""
        if not (made := self.made[owner]):
            return follows
        stored = {name: planned for name, planned in follows.items() if name not in made}
        return stored | {n: follows[k] for k in made if k in follows for n in made[k].inputs}

    def _examples(self, owner: int, local: Ints, ids: Ints, passes: Ints) -> list[Example]:
        if self._augmenter is None:
            return read_examples(self.parts[owner], local, ids)
        return self._augmenter.read(owner, self.parts[owner], local, ids, passes)


def some_entries(step: Step, keep: NDArray[Any]) -> Step:
    """The step with only the entries that `keep` selects."""
    by_feature = ("starts", "lengths", "source_lengths")
    changes: dict[str, Any] = {
        field: {name: values[keep] for name, values in getattr(step, field).items()}
        for field in by_feature
    }
    changes |= {f: getattr(step, f)[keep] for f in ("indices", "rows", "sources", "passes")}
    return replace(step, **changes)

"""A plan's steps, filled with data."""

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike

from agnoload.batching.building import Batch, Builder, Shard, Window
from agnoload.batching.counting import check_targets
from agnoload.batching.identity import Identities
from agnoload.batching.inputs import Augment
from agnoload.batching.read_ahead import ReadAhead
from agnoload.batching.schema import LossCounts, Options, PadTo, Schema
from agnoload.core.checks import flag, whole_number
from agnoload.core.ragged import ceil_div, has_waited_for_disk
from agnoload.core.source import Cost
from agnoload.planning.plan import Plan, resumed_data, row_counts_by_multiple, shareable, with_data
from agnoload.planning.state import State, digest, with_notes
from agnoload.planning.step import Shape, Step, check_shard, rows_of

__all__ = ["Batch", "Batches"]

# A remote source is asked for about this many of a host's tokens early, within these many steps.
_TOKENS_AHEAD, _FEWEST_STEPS_AHEAD, _MOST_STEPS_AHEAD = 2**20, 4, 32
# A window of steps grows until it has this many entries on all hosts, or bytes in its batches.
_WINDOW_ENTRIES, _WINDOW_BYTES = 2**17, 2**26
_FEW_STEPS, _SAMPLED_STEPS = 4, 16


class Batches(Sequence[Batch]):
    """One host's rows of every step of a plan, as a sequence of dicts of NumPy arrays.

    A planned feature `f` gives `f`, `f_segment_ids` (from 1; 0 is padding) and `f_positions`, each
    [rows, length], and the global counts `f_num_tokens` and `f_num_next_tokens`. Nothing is
    shifted. All that decides a token's weight in the loss is multiplied into `loss_mask`.

    When it is built, it warns of examples that masks and truncation leave with no target, and
    refuses data in which none has one. It does not check that under `augment` or `balance`.

    When it is pickled, a plan over 1 MiB goes to one temporary file that all workers map. That
    pickle is good on the same machine while its process lives. To send batches to other machines,
    build them from `Plan.load` of a file that all can read.

    Args:
        source: any sequence of dicts of arrays or lists. For a mixture, its sources by name or in
            order.
        plan: made from the lengths of this source.
        shard: `(index, count)`. Several indices give those shards' rows, joined.
        features: the features to read. By default, all but text, which is left out with a warning.
            Masks apply even if they are left out.
        pad_value: for all features, or by feature. Unless they are named, `labels` are padded with
            -100 and masks with 0.
        dtypes: by feature. By default integer sequences become int32, and all else keeps its type.
        aligned: `{feature: planned feature}` for a feature that is always as long as a planned one,
            or `{feature: None}` for a per-example array. By default, every host finds this out from
            the same few examples. It is needed if all examples have one length and a per-example
            vector has that length too.
        loss_mask: features that are loss masks though their names do not say so. They apply along
            with the source's own masks and its `labels` (off where negative). False applies none.
        loss_counts: a mask's count for each example, from `count_loss_tokens`, or `{mask: counts}`.
            An `attention_mask` needs counts of its own. Each host checks the counts of its own
            rows, and still reads the masks of truncated and split examples. Without counts, a host
            reads the other hosts' masks if they are in a list or in local arrays. Otherwise, or
            with False, views and loaders sum the counts over hosts.
        read_ahead: for data larger than memory, ask the disk for a step this many steps early. It
            slows cached data down. A remote source is asked early without it.
        extra_keys: any of `"source_ids"` and `"lengths"` (`f_lengths`), which are per-example
            values, and the scalar `"epoch"`.
        augment: `f(example, rng)` gives the example to use, with the lengths that were planned.
            `example` is a copy, with token ids as int32 or wider. `rng` is a NumPy `Generator`,
            valid during the call, that depends on the plan's seed (0 without a shuffle) and on the
            example's source name, pass and id. A split or chunked document is augmented whole for
            each step that has a piece of it. For spawned workers, `f` must be picklable.
        exact_lengths: False if planned lengths are only upper bounds, or a list of the features for
            which they are. A longer example is an error. The plan's report counts the bounds, and
            the batches' global counts are summed over hosts.
        pad_to: `{feature: length}` for sequences that have no budget; in a packed plan, the length
            of the whole row. A length may be a function of the step's other padded lengths, by
            feature. A longer sequence is an error. Their counts are summed over hosts too.
        lengths_only: the features that get `f_lengths` in place of segment ids and positions, which
            most views need.
        join: the features, such as inputs and targets, that make up the planned one when they are
            put end to end, after any `augment` and with no separator. It adds a `loss_mask` that
            has the last of them on. Other sequences that are as long as the last, such as its
            advantages, are joined too, with zeros before them.
        accept_other_data: go on from a state that was saved on other content, transforms,
            separators or masks, and do not compare the hosts' data.

    Attributes:
        source: as given.
        plan: as given, or after `resume`, with the state's changes.
        shard: as given.

    >>> from agnoload import bucket
    >>> source = [{"tokens": [7, 8, 9]}, {"tokens": [5]}]
    >>> batch = Batches(source, bucket([3, 1], max_tokens=6, max_shapes=1, shuffle=False))[0]
    >>> batch["tokens"].tolist(), batch["tokens_segment_ids"].tolist()
    ([[7, 8, 9], [5, 0, 0]], [[1, 1, 1], [1, 0, 0]])
    """

    def __init__(
        self,
        source: Any,
        plan: Plan,
        *,
        shard: Shard = (0, 1),
        features: Sequence[str] | None = None,
        pad_value: float | Mapping[str, float] = 0,
        dtypes: Mapping[str, DTypeLike] | None = None,
        aligned: Mapping[str, str | None] | None = None,
        loss_mask: str | Sequence[str] | Literal[False] | None = None,
        loss_counts: LossCounts = None,
        read_ahead: int = 0,
        extra_keys: Sequence[str] = (),
        augment: Augment | None = None,
        exact_lengths: bool | Sequence[str] = True,
        pad_to: PadTo | None = None,
        lengths_only: Sequence[str] = (),
        join: Sequence[str] | None = None,
        accept_other_data: bool = False,
    ) -> None:
        self.source = source
        self._options = Options(
            features=features,
            pad_value=pad_value,
            dtypes=dtypes or {},
            aligned=aligned or {},
            loss_mask=loss_mask,
            loss_counts=loss_counts,
            read_ahead=read_ahead,
            extra_keys=extra_keys,
            augment=augment,
            exact_lengths=exact_lengths,
            pad_to=pad_to or {},
            lengths_only=lengths_only,
            join=join,
        )
        self.plan, self._builder = plan, Builder(source, _checked_plan(plan), self._options)
        # Random masks may well be empty, and so may those of rollouts that a trainer has set aside.
        may_be_empty = augment is not None or plan.outline.planner == "balance"
        for counter in self._builder.counters.values():
            if counter.masks.loss and not may_be_empty:
                check_targets(plan, self._builder.reader, counter)
        self._accepts_other_data = flag("accept_other_data", accept_other_data)
        given, names = self._builder.reader.given, plan.outline.source_names
        self._identities = Identities(given, self._masks_by_source(), names)
        self._follow(self._on_own_data(plan), shard)

    def _masks_by_source(self) -> list[object]:
        """What decides the weights of each source's tokens, whichever others are mixed with it."""
        every, join = self._builder.masks.values(), self._options.join
        applied = sorted({name for masks in every for name in (*masks.padding, *masks.loss)})
        return [
            [[name for name in applied if len(part) and name in part.fields], list(join or ())]
            for part in self._builder.reader.source.parts
        ]

    def _on_own_data(self, plan: Plan) -> Plan:
        """The plan, unless it was resumed from a state of other data."""
        if self._accepts_other_data and resumed_data(plan):
            return with_data(plan, [str(each) for each in self._identities.each])
        self._identities.check(resumed_data(plan))
        return plan

    @property
    def schema(self) -> Schema:
        """What the batches hold, for adapters."""
        return self._builder.schema

    def _follow(self, plan: Plan, shard: Shard) -> None:
        self.plan, self.shard = plan, _checked_shard(plan, shard)
        self._builder = builder = self._builder.following(self.source, plan, self.shard)
        self._cost, self._steps_ahead = builder.reader.source.cost, self._options.read_ahead
        self._ahead: ReadAhead[Window] = ReadAhead()
        if self._cost is Cost.NETWORK and not self._steps_ahead:
            steps = _TOKENS_AHEAD * self.shard[1] // (builder.most_slots * np.size(self.shard[0]))
            self._steps_ahead = min(max(steps, _FEWEST_STEPS_AHEAD), _MOST_STEPS_AHEAD)

    def __len__(self) -> int:
        return len(self.plan)

    @overload
    def __getitem__(self, number: SupportsIndex) -> Batch: ...
    @overload
    def __getitem__(self, number: slice) -> list[Batch]: ...
    def __getitem__(self, number: SupportsIndex | slice) -> Batch | list[Batch]:
        if isinstance(number, slice):
            return [self[n] for n in range(len(self))[number]]
        number, count = operator.index(number), len(self.plan)
        if not -count <= number < count:
            raise IndexError(f"Step {number} is out of range: the plan has {count} steps.")
        number %= count
        try:
            if self._steps_ahead:
                self._hint(number)
            if self._cost not in (Cost.ARRAYS, Cost.BULK):
                step = self._ahead.hinted.pop(number, None) or self._step(number)
                return Window(self._builder, [step]).batch(0)
            window, place = self._ahead.window(number, count, self._window)
            return window.batch(place)
        except StopIteration as error:
            # Any loop above this would take it for the end of the plan.
            raise RuntimeError(f"Reading step {number} failed with {error!r}.") from error

    def _step(self, number: int) -> Step:
        return self._builder.reader.completed(self.plan[number])

    def _window(self, numbers: range) -> tuple[int, Window]:
        steps = [self._step(numbers[0])]
        most = min(
            _WINDOW_ENTRIES // len(steps[0].indices),
            _WINDOW_BYTES // (self._builder.bytes_of(steps[0]) + 1),
        )
        # To decode many steps at once, or to wait for their pages, would empty any queue.
        if self._cost is Cost.BULK or has_waited_for_disk("window"):
            most = min(most, _FEW_STEPS)
        steps += map(self._step, numbers[1:most])
        try:
            return len(steps), Window(self._builder, steps)
        except ValueError:
            if len(steps) == 1:
                raise
        # What is wrong with a later step must not keep this one from being read.
        return 1, Window(self._builder, steps[:1])

    def __getitems__(self, numbers: Sequence[int]) -> list[Batch]:
        """torch's `DataLoader` calls this to collate examples, which these are not."""
        if len(numbers) > 1:
            raise ValueError(
                f"A DataLoader asked for {len(numbers)} of these to make one batch, but each is a "
                "whole batch already. Use agnoload.adapters.torch.loader(batches), or with "
                "transformers, agnoload.adapters.transformers.Trainer."
            )
        return [self[number] for number in numbers]

    def __iter__(self) -> Iterator[Batch]:
        # Sequence's own would take an IndexError from the source for the end of the plan.
        return (self[number] for number in range(len(self)))

    def _hint(self, number: int) -> None:
        if self._cost is Cost.NETWORK:
            numbers = self._ahead.steps_to_hint(number, depth=self._steps_ahead, stop=len(self))
        else:
            # All processes share the disk's cache, so any of them may read the later step.
            numbers = [n for n in (number, number + self._steps_ahead) if n < len(self)]
        for step in map(self._step, numbers):
            if step.num_rows % self.shard[1] == 0:
                self._builder.prefetch(step)
            if self._cost is Cost.NETWORK:
                self._ahead.keep(step, most=2 * self._steps_ahead + 1)

    def with_shard(self, index: int | Sequence[int], count: int) -> Self:
        """The same batches for shard `index` of `count`. Nothing is read."""
        other = copy.copy(self)
        other._follow(self.plan, (index, count))
        return other

    def with_plan(self, plan: Plan) -> Self:
        """The same source, options and shard under another plan, such as one from `rebudget`."""
        other = copy.copy(self)
        other._follow(self._on_own_data(_checked_plan(plan)), self.shard)
        return other

    def locate(self, example_id: SupportsIndex) -> str:
        """Where the example with this id in `example_ids` is, in whichever source of a mixture.

        For a concatenated source that is its file, in which `example_starts` gives the token.
        """
        last = self.plan.num_examples - 1
        return self._builder.reader.locate(whole_number("example_id", example_id, 0, last))

    def state(self, step: int) -> State:
        """A small JSON value from which to resume at `step`, the first one not yet trained on.

        It names the plan, and each source's content, transform, separators and masks.
        """
        return with_notes(self.plan.state(step), data=list(map(str, self._identities.each)))

    def resume(self, state: Mapping[str, Any]) -> tuple[Self, int]:
        """These batches with the changes that `state` records, and the step at which to go on.

        Raises ValueError, naming what differs, if the state is of another plan or other data.
        """
        plan, step = self.plan.resume(state)
        return self.with_plan(plan), step

    def check_same_data(self, other: "Batches", step: int) -> None:
        """Raise ValueError unless `other` has the sources that these have had by `step`."""
        if other._identities is not self._identities and not other._accepts_other_data:
            other._identities.check(resumed_data(self.plan.resume(self.state(step))[0]))

    @property
    def facts(self) -> dict[str, str]:
        """What all hosts must agree on besides the plan, by the names that an error gives."""
        builder, features = self._builder, self.schema.features
        facts = {} if self._accepts_other_data else self._identities.facts()
        if not self.plan.outline.knows_lengths:
            facts["the lengths' hash"] = self.lengths_hash
        masks = {name for each in builder.masks.values() for name in each.names}
        facts["the list of masks"] = " ".join(sorted(masks)) or "empty"
        facts["join"] = " ".join(self._options.join or ()) or "not given"
        facts["the list of counts to sum"] = " ".join(self.schema.missing_counts) or "empty"
        shapes = [builder.reader.shape(shape) for shape in self.plan.shapes]
        for name in shapes[0]:
            facts[f"the hash of the padded lengths of {name!r}"] = digest([s[name] for s in shapes])
        return facts | {f"the pad_value of {n!r}": str(f.pad) for n, f in features.items()}

    @property
    def fingerprint(self) -> str:
        """A hash of the plan and of the form of the batches, which all hosts must agree on."""
        reader, options = self._builder.reader, self._options
        features = [(name, str(f.dtype), f.trailing) for name, f in self.schema.features.items()]
        keys = sorted(options.extra_keys), self.schema.with_segments, self.schema.missing_counts
        masks = {name: each.names for name, each in self._builder.masks.items()}
        padded = [reader.shape(shape) for shape in self.plan.shapes]
        return digest([self.plan.fingerprint, features, keys, masks, padded, self.lengths_hash])

    @property
    def lengths_hash(self) -> str:
        """A hash of the lengths in a few steps. It shows other data where the plan knows none."""
        numbers = range(0, len(self), ceil_div(len(self), _SAMPLED_STEPS))
        return digest(self._builder.reader.sampled_lengths(map(self.plan.__getitem__, numbers)))

    def check_start(self, start_step: int) -> int:
        """`start_step` as an int, if this shard can be read from there to the end."""
        start_step = whole_number("start_step", start_step, 0, len(self))
        check_shard(
            0, self.shard[1], [rows_of(shape) for shape in self.plan.shapes_from(start_step)]
        )
        return start_step

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of this shard's batches, largest first."""
        fitting = [shape for shape in self.plan.shapes if rows_of(shape) % self.shard[1] == 0]
        parts, padded = int(np.size(self.shard[0])), map(self._builder.reader.shape, fitting)
        return [
            {name: (rows // self.shard[1] * parts, width) for name, (rows, width) in shape.items()}
            for shape in padded
        ]

    def dummies(self, start_step: int = 0) -> Iterator[Batch]:
        """A made-up batch of every shape from `start_step` on, largest first. Nothing is read.

        Each row is one example of full length, the worst case for memory. Values are 0, a loss mask
        is on throughout, and `step` and `example_ids` are -1.
        """
        return map(self.dummy, self.plan.shapes_from(self.check_start(start_step)))

    def dummy(self, shape: Shape) -> Batch:
        """This shard's rows of a made-up step of any global `{feature: (rows, length)}`."""
        return self._builder.dummy(_checked_shape(self.plan, shape))

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plan": shareable(self.plan)}

    def __repr__(self) -> str:
        return f"<Batches: shard {self.shard[0]} of {self.shard[1]} of {self.plan!r}>"


def _checked_plan(plan: Any) -> Plan:
    if not isinstance(plan, Plan):
        raise ValueError(f"A {type(plan).__name__} is no plan. Call Batches(source, plan).")
    return plan


def _checked_shard(plan: Plan, shard: Any) -> Shard:
    if not isinstance(shard, Sequence) or len(shard) != 2 or np.size(shard[0]) == 0:
        raise ValueError(f"shard={shard!r} names no shard. Pass (index, count), such as (0, 8).")
    # After a rebudget onto other hosts, the steps before it need not divide among the new ones.
    eras = row_counts_by_multiple(plan)
    count = whole_number("shard count", shard[1])
    rows = next((era for era in eras if all(n % count == 0 for n in era)), eras[-1])
    if np.ndim(shard[0]) == 0:
        return check_shard(shard[0], count, rows)
    indices = tuple(check_shard(index, count, rows)[0] for index in shard[0])
    if len(set(indices)) < len(indices):
        raise ValueError(
            f"shard={shard!r} names a shard twice, so its rows would count twice. Name each once."
        )
    return indices, count


def _checked_shape(plan: Plan, shape: Any) -> Shape:
    pairs = isinstance(shape, Mapping) and all(np.shape(size) == (2,) for size in shape.values())
    if not pairs or set(shape) != set(plan.features) or len({r for r, _ in shape.values()}) > 1:
        raise ValueError(
            f"shape={shape!r} is no shape for these batches. Pass (rows, length) for each "
            f"feature, with equal rows, as in {plan.shapes[0]}."
        )
    rows = whole_number("rows", rows_of(shape))
    return {name: (rows, whole_number("length", shape[name][1])) for name in plan.features}

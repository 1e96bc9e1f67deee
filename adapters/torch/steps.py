"""A plan's steps as the data set and the sampler of a `DataLoader`."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.adapters.reading import (
    NON_NUMERIC_KINDS,
    State,
    has_prepacked_rows,
    read_step,
    require_batches,
    require_same_past,
)
from agnoload.adapters.torch.ranks import (
    Facts,
    Group,
    RankCheck,
    accelerate_peers,
    checked_group,
    ranks_are_threads,
    shard_in,
)
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.step import rows_of
from agnoload.views.loss import counts_by_row, with_totals

with needs_extra("torch"):
    import torch
    from torch.utils._pytree import tree_map_only
    from torch.utils.data import Dataset

Transform = Callable[[Batch], object]

# NumPy's mark on types such as bfloat16 and the 8-bit floats, which torch takes only as raw bits.
_ADDED_TYPE = 2


@dataclass
class Parcel:
    """One step on its way from a worker: as NumPy, which crosses several times faster.

    `DataLoader` passes an object of a class that it does not know through as it is.
    """

    contents: Any

    def open(self) -> Any:
        """The contents, with tensors for arrays."""
        return to_tensors(self.contents)

    def pin_memory(self) -> "Parcel":
        """Called by `DataLoader`, in its pinning thread."""
        return Parcel(tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.open()))


class Uncounted(Parcel):
    """A batch that stays in NumPy until the ranks have summed its counts."""

    def pin_memory(self) -> Parcel:
        return self


class StepDataset(Dataset[Parcel]):
    """A data set with one item a step.

    Attributes:
        awaits_counts: whether items are batches that lack counts, which the ranks are going to sum.
            The transform may need those, so it has not been applied.
    """

    awaits_counts = False

    def __init__(self, batches: Batches, transform: Transform | None) -> None:
        require_batches(batches)
        if transform is not None and not callable(transform):
            raise ValueError(f"{transform=!r} is not callable. Pass a function of one batch.")
        self.batches, self.transform = batches, transform

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Parcel:
        batch, (index, count) = read_step(self.batches, number), self.batches.shard
        if self.awaits_counts:
            return Uncounted(batch)
        if self.batches.schema.missing_counts and sorted(np.ravel(index)) == [*range(count)]:
            by_row = counts_by_row(batch, self.batches.schema)
            batch = with_totals(batch, {key: each.sum() for key, each in by_row.items()})
        return self.transformed(batch, number)

    def transformed(self, batch: Batch, number: int) -> Parcel:
        try:
            return Parcel(batch if self.transform is None else self.transform(batch))
        except StopIteration as error:
            # Any loop above this would take it for the end of the data.
            raise RuntimeError(f"The transform raised {error!r} at step {number}.") from error


def check_context_parallelism(batches: Batches, *, is_prepared: bool) -> None:
    """Refuse packed rows where Accelerate would let their examples attend to each other.

    A loader that Accelerate has not prepared may feed an attention of the user's own, or a model
    that is meant to attend across documents, so it only warns.
    """
    if accelerate_peers()[1] == 1:
        return
    if (batches.plan.outline.max_segments or 1) == 1 and not has_prepacked_rows(batches):
        return
    problem = (
        "The rows hold several examples, but Accelerate's context parallelism drops the attention "
        "mask, so each example would attend to those before it. Plan with bucket, or set cp_size=1."
    )
    if is_prepared:
        raise ValueError(f"{problem} If that attention is meant, leave the loader out of prepare.")
    warnings.warn(problem, stacklevel=2)


def to_tensors(value: Any) -> Any:
    """`value` with a tensor for each NumPy array of numbers in it, however deep."""
    if type(value) is dict:
        return {key: to_tensors(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        return tree_map_only(np.ndarray, to_tensors, value)
    if value.dtype.kind in NON_NUMERIC_KINDS:
        return value
    flags = value.flags
    if not (flags.writeable and flags.c_contiguous):
        value = value.copy()
    if value.dtype.isbuiltin == _ADDED_TYPE and hasattr(torch, name := value.dtype.name):
        return to_tensors(value.view(f"i{value.itemsize}")).view(getattr(torch, name))
    try:
        return torch.from_numpy(value)
    except ValueError:  # a reversed axis of size 1 counts as contiguous, but torch refuses it
        return torch.from_numpy(value.copy())


class StepSampler:
    """The step numbers that a loader reads, and its place among them.

    Every pass runs from `start_step` to the end, except the first after a state is loaded.
    """

    def __init__(self, steps: StepDataset, start_step: int, group: Group) -> None:
        self.steps, self._group = steps, checked_group(group)
        self._rank_check = RankCheck(self._group)
        if ranks_are_threads():
            steps.batches = self._own_shard(steps.batches)
        # `_start` is where every pass starts, `_first` is where the present one does, and
        # `_position` is the step after the last one handed out.
        self._start = self._first = self._position = steps.batches.check_start(start_step)
        self._started = self._was_moved = False
        self._whole_pass_in: int | None = None  # the trainer's epoch of the last whole pass
        self._epoch: int | None = None
        self._peeked: Batch | None = None  # a pass's first batch, until its second is asked for

    def __len__(self) -> int:
        return len(self.steps) - self._start

    def __iter__(self) -> Iterator[int]:
        if self._started:
            self._go_to(self._start)
        if self._rank_check.is_due:
            self._join_ranks()
        return self._pass()

    def _pass(self) -> Iterator[int]:
        self._started = True
        numbers = iter(range(self._first, len(self.steps)))
        if self._was_moved:  # until then, all passes of all ranks start at one step
            facts = {"the start step": self._first}
            numbers = self._rank_check.with_meeting(numbers, self.remaining, facts)
        self._warn_of_a_repeat()
        for number in numbers:
            self._position = number + 1
            yield number
        self._whole_pass_in = self._epoch

    def _warn_of_a_repeat(self) -> None:
        is_new_epoch = self._whole_pass_in not in (None, self._epoch)
        if is_new_epoch and self.steps.batches.plan.outline.shuffle:
            warnings.warn(
                "set_epoch gave this loader a new epoch, but every pass repeats its plan in the "
                "same order. For training, give the plan num_epochs and make one pass, or use "
                "TokenBatchSampler. For evaluation, plan with shuffle=False.",
                stacklevel=2,
            )

    def _go_to(self, step: int) -> None:
        self._first, self._position, self._started = step, step, False

    def _own_shard(self, batches: Batches) -> Batches:
        """This rank's shard of batches that have none yet."""
        divides = self._group is not None and batches.shard == (0, 1)
        return batches.with_shard(*shard_in(self._group)) if divides else batches

    def _join_ranks(self) -> None:
        # This waits for the first pass, since trainers start their ranks and load their checkpoint
        # after the loader is built.
        batches = self._own_shard(self.steps.batches)
        if batches.shard != self.steps.batches.shard and ranks_are_threads():
            raise ValueError(
                "This process runs several ranks as threads, and the loader was built before they "
                "started. Build one in each rank; in Lightning, in train_dataloader."
            )
        batches.check_start(self._first)
        facts: Facts = {
            "the fingerprint": batches.plan.fingerprint,
            "the number of steps": len(batches),
            "the start step": self._first,
            "the lengths' hash": not batches.plan.outline.knows_lengths and batches.lengths_hash,
            "the list of counts to sum": " ".join(batches.schema.missing_counts) or "empty",
        }
        form = f"{batches.fingerprint} {batches.schema.pad_values}"
        self._rank_check.check_start(facts, batches.shard, form)
        is_part = np.size(batches.shard[0]) < batches.shard[1]
        sums = bool(batches.schema.missing_counts) and is_part and self._rank_check.can_sum
        # Workers that were started before this do not know that they must not transform.
        self.steps.batches = copy.copy(batches) if sums else batches
        self.steps.awaits_counts = sums

    def counted(self, batch: Batch) -> Parcel:
        """The finished item, from this rank's batch. All ranks make this call, step by step.

        A rank that only looks at the first batch has summed it with the others' real one. So when
        it starts again, it gets the same batch and sums nothing.
        """
        number, (index, count) = int(batch["step"]), self.steps.batches.shard
        if self._peeked is not None and self._peeked["step"] == number:
            return self.steps.transformed(copy.deepcopy(self._peeked), number)
        own = {k: v.sum() for k, v in counts_by_row(batch, self.steps.batches.schema).items()}
        shards = np.size(index)
        held, steps, *sums = self._rank_check.sum([shards, shards * number, *own.values()])
        if steps != held * number:
            raise ValueError(
                f"This rank is at step {number} and others are not, so they cannot sum the counts "
                "that their batches lack. To read on one rank alone, build a second loader with "
                "group='self'."
            )
        # Under tensor or context parallelism, several ranks hold each shard.
        totals = (
            each.dtype.type(n / (held // count)) for each, n in zip(own.values(), sums, strict=True)
        )
        batch = with_totals(batch, dict(zip(own, totals, strict=True)))
        self._peeked = copy.deepcopy(batch) if number == self._first else None
        return self.steps.transformed(batch, number)

    def end_pass(self) -> None:
        self._peeked = None

    @property
    def remaining(self) -> int:
        return len(self.steps) - self._first

    @property
    def rank(self) -> int:
        index = self.steps.batches.shard[0]
        return index if isinstance(index, int) else index[0]

    @property
    def most_rows(self) -> int:
        """The most rows in one of this rank's batches, as far as the ranks are known yet."""
        batches = self.steps.batches
        parts = shard_in(self._group)[1] if self._group and batches.shard == (0, 1) else 1
        rows = [rows_of(shape) for shape in batches.shapes if shape]
        return max(max(rows or map(rows_of, batches.plan.shapes)) // parts, 1)

    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None:
        self._epoch = epoch
        # A trainer that was saved at the end of one pass goes on with a whole new one.
        if epoch > 0 and not self.remaining:
            self._go_to(self._start)

    def _reached(self, consumed: int | None) -> int:
        return self._first + consumed if self._started and consumed is not None else self._position

    def state_dict(self, *, consumed: int | None = None) -> State:
        return self.steps.batches.state(self._reached(consumed))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._move(*self.steps.batches.resume(state))

    def set_batches(self, batches: Batches, *, consumed: int | None = None) -> None:
        """Go on from the step that was reached, under a changed plan."""
        old, step = self.steps.batches, self._reached(consumed)
        require_same_past(old, batches, step)
        if batches.shard not in ((0, 1), old.shard):
            raise ValueError(
                f"The new batches have shard={batches.shard}, but this loader reads {old.shard}. "
                "Leave the shard out, and the loader keeps its own."
            )
        self._move(batches.with_shard(*old.shard), step)

    def _move(self, batches: Batches, step: int) -> None:
        self._go_to(batches.check_start(step))
        self.steps.batches, self._start = batches, min(self._start, step)
        self._was_moved, self._whole_pass_in = step != self._start, None
        self._peeked = None
        self._rank_check.reset()

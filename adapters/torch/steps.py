"""A plan's steps as a `DataLoader` of tensors."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from agnoload.adapters.reading import NON_NUMERIC_KINDS, Place, State, has_prepacked_rows, read_step
from agnoload.adapters.torch.loading import Loader, Pass, Passes
from agnoload.adapters.torch.ranks import Group, Ranks, accelerate_peers, ranks_are_threads
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.step import rows_of
from agnoload.views.loss import counts_by_row, with_totals

with needs_extra("torch"):
    import torch
    from torch.utils._pytree import tree_map_only
    from torch.utils.data import Dataset

Transform = Callable[[Batch], object]
AnyLoader = TypeVar("AnyLoader", bound=Loader)

# NumPy's mark on types such as bfloat16 and the 8-bit floats, which torch takes only as raw bits.
_ADDED_TYPE = 2


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    num_workers: int = 0,
    transform: Transform | None = None,
    group: Group = None,
    **options: Any,
) -> Loader:
    """A `DataLoader` of the batches from `start_step` on, in order, as dicts of tensors.

    It has `state_dict` and `load_state_dict`, whose state is the plan's. Under `torch.distributed`
    its first pass checks that all ranks have the same plan and start, and shards that cover a step.
    Global counts that the batches lack are summed over the ranks, by one all-reduce a step.

    Args:
        batches: this rank's shard, or with `group`, whole steps.
        start_step: the first step to read.
        num_workers: processes that read ahead.
        transform: runs in the workers on each batch of NumPy arrays. The arrays in its result,
            which may be nested, become tensors. If counts are summed, it runs after that, in the
            process of the loop.
        group: the data-parallel ranks, among which whole steps are divided: `"world"`, a process
            group, a dimension of a `DeviceMesh`, or `"self"` for a rank that reads alone.
        options: for `DataLoader`, such as `pin_memory`, `persistent_workers`, `prefetch_factor`
            and `multiprocessing_context`.
    """
    options["num_workers"] = num_workers
    return loader_of(Loader, batches, start_step, transform, group, options)


def loader_of(
    kind: type[AnyLoader],
    batches: Batches,
    start_step: int,
    transform: Transform | None,
    group: Group,
    options: Mapping[str, Any],
) -> AnyLoader:
    """`loader`, for any subclass of `Loader`."""
    if transform is not None and not callable(transform):
        raise ValueError(f"{transform=!r} is not callable. Pass a function of one batch.")
    if "collate_fn" in options:
        raise ValueError(
            "The batches are collated already. Pass transform in place of collate_fn, or keep "
            "your own data set and collate_fn with TokenBatchSampler."
        )
    passes = _StepPasses(Place.at(batches, start_step), transform, Ranks(group))
    return kind.of(_Steps(batches, transform), passes, passes.most_rows(), options)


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


@dataclass
class _Steps(Dataset[Parcel]):
    """A data set with one item a step."""

    batches: Batches
    transform: Transform | None

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Parcel:
        batch, (index, count) = read_step(self.batches, number), self.batches.shard
        if self.batches.schema.missing_counts and np.size(index) == count:
            batch = with_totals(batch, _own_counts(batch, self.batches))
        return Parcel(batch if self.transform is None else self.transform(batch))


def _own_counts(batch: Batch, batches: Batches) -> dict[str, Any]:
    """What this rank's rows add to each count that the batch lacks."""
    return {key: rows.sum() for key, rows in counts_by_row(batch, batches.schema).items()}


class _StepPasses(Passes):
    """Every pass runs from `start_step` to the end, except the first after the place was moved."""

    def __init__(self, place: Place, transform: Transform | None, ranks: Ranks) -> None:
        self._transform, self._ranks, self._start = transform, ranks, place.step
        self._place = self._on_own_shard(place) if ranks_are_threads() else place
        self._was_moved = False  # until then, all passes of all ranks start at one step
        self._has_left = False  # whether a pass has started since the place was set
        self._epoch: int | None = None
        self._whole_pass_in: int | None = None  # the trainer's epoch of the last whole pass
        self._peeked: Batch | None = None  # a pass's first batch, until its second is asked for

    def __len__(self) -> int:
        return len(self.batches) - self._start

    @property
    def batches(self) -> Batches:
        return self._place.batches

    def is_at_end(self) -> bool:
        return not self._place.steps_left

    def most_rows(self) -> int:
        """The most rows in one of this rank's batches, as far as the ranks are known yet."""
        batches = self.batches
        parts = self._ranks.shard()[1] if self._ranks.group and batches.shard == (0, 1) else 1
        rows = [rows_of(shape) for shape in batches.shapes if shape]
        return max(max(rows or map(rows_of, batches.plan.shapes)) // parts, 1)

    def run(self, loader: Loader) -> Pass:
        if self._has_left:
            self._place, self._has_left = Place(self.batches, self._start), False
        while not self._has_left:
            yield from self._run_until_moved(loader)
        self._peeked, self._whole_pass_in = None, self._epoch

    def _run_until_moved(self, loader: Loader) -> Pass:
        if self._ranks.check_is_due:
            self._join_ranks()
        batches, steps = self.batches, self._place.steps_left
        _check_context_parallelism(batches, is_prepared=loader.under_accelerate)
        if self._whole_pass_in not in (None, self._epoch) and batches.plan.outline.shuffle:
            warnings.warn(
                "set_epoch gave this loader a new epoch, but every pass repeats its plan in the "
                "same order. For training, give the plan num_epochs and make one pass, or use "
                "TokenBatchSampler. For evaluation, plan with shuffle=False.",
                stacklevel=2,
            )
        self._has_left = True
        numbers: Iterable[int] = steps
        if self._was_moved:
            numbers = self._ranks.with_meeting(steps, {"the start step": steps.start})
        with closing(self._parcels(loader, steps)) as parcels:
            for number, parcel in zip(numbers, parcels, strict=True):
                self._place = Place(batches, number + 1)
                yield parcel.open()
                if not self._has_left:
                    return

    def _parcels(self, loader: Loader, steps: range) -> Pass:
        batches, (index, count) = self.batches, self.batches.shard
        sums = batches.schema.missing_counts and np.size(index) < count and self._ranks.can_sum
        # The transform may need the counts, and pinning comes last.
        dataset = _Steps(batches, None if sums else self._transform)
        pin = loader.pin_memory and not sums
        if loader.num_workers or pin:
            what = {"dataset": dataset, "sampler": steps, "batch_size": None, "pin_memory": pin}
            parcels = loader.read(len(steps), int(np.ravel(index)[0]), **what)
        else:  # A DataLoader would add nothing here but its overhead.
            parcels = (dataset[number] for number in steps)
        with closing(parcels):
            for parcel in parcels:
                if sums:
                    batch = self._counted(parcel.contents, steps.start)
                    parcel = Parcel(batch if self._transform is None else self._transform(batch))
                    if loader.pin_memory and torch.cuda.is_available():
                        parcel = parcel.pin_memory()
                yield parcel

    def _counted(self, batch: Batch, first: int) -> Batch:
        """This rank's batch with the counts of all ranks, which make this call step by step.

        A rank that only looks at the first batch has summed it with the others' real one. So when
        it starts again, it gets the same batch and sums nothing.
        """
        number, (index, count) = int(batch["step"]), self.batches.shard
        if self._peeked is not None and self._peeked["step"] == number:
            return copy.deepcopy(self._peeked)
        own, shards = _own_counts(batch, self.batches), np.size(index)
        held, steps, *sums = self._ranks.sum([shards, shards * number, *own.values()])
        if steps != held * number:
            raise ValueError(
                f"This rank is at step {number} and others are not, so they cannot sum the counts "
                "that their batches lack. To read on one rank alone, build a second loader with "
                "group='self'."
            )
        # Under tensor or context parallelism, several ranks hold each shard.
        copies = held // count
        totals = {key: own[key].dtype.type(n / copies) for key, n in zip(own, sums, strict=True)}
        batch = with_totals(batch, totals)
        self._peeked = copy.deepcopy(batch) if number == first else None
        return batch

    def _on_own_shard(self, place: Place) -> Place:
        """The place in this rank's shard, of batches that have none yet."""
        if self._ranks.group is None or place.batches.shard != (0, 1):
            return place
        shard = self._ranks.shard()
        return place if shard == (0, 1) else Place.at(place.batches.with_shard(*shard), place.step)

    def _join_ranks(self) -> None:
        # This waits for the first pass, since trainers start their ranks and load their checkpoint
        # after the loader is built.
        place = self._on_own_shard(self._place)
        if place is not self._place and ranks_are_threads():
            raise ValueError(
                "This process runs several ranks as threads, and the loader was built before they "
                "started. Build one in each rank; in Lightning, in train_dataloader."
            )
        self._ranks.check_start(place.facts(), place.batches.shard)
        self._place = place

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        # A trainer that was saved at the end of one pass goes on with a whole new one.
        if epoch > 0 and not self._has_left and self.is_at_end():
            self._place = Place(self.batches, self._start)

    def state_dict(self) -> State:
        return self._place.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._move(self._place.resumed(state))

    def set_batches(self, batches: Batches) -> None:
        self._move(self._place.changed(batches))

    def _move(self, place: Place) -> None:
        self._place, self._start = place, min(self._start, place.step)
        self._was_moved, self._has_left = place.step != self._start, False
        self._peeked = self._whole_pass_in = None
        self._ranks.reset()


def _check_context_parallelism(batches: Batches, *, is_prepared: bool) -> None:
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

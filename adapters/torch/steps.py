"""A plan's steps as a `DataLoader` of tensors."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from agnoload.adapters.meter import Meter, traffic
from agnoload.adapters.reading import (
    NON_NUMERIC_KINDS,
    Place,
    check_transform,
    has_prepacked_rows,
    read_step,
)
from agnoload.adapters.torch.loading import LONGEST_PEEK, Loader, Pass, Passes
from agnoload.adapters.torch.old_checkpoints import as_in_checkpoint
from agnoload.adapters.torch.ranks import Group, Ranks, accelerate_peers, ranks_are_threads
from agnoload.batching.batches import Batch, Batches
from agnoload.core.checks import flag, whole_number
from agnoload.core.extras import needs_extra
from agnoload.planning.state import State, notes_of, with_notes
from agnoload.planning.step import rows_of
from agnoload.views.layout import microbatches as split_rows
from agnoload.views.loss import counts_by_row, with_totals

with needs_extra("torch"):
    import torch
    from torch.utils._pytree import tree_map_only
    from torch.utils.data import Dataset, get_worker_info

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
    microbatches: int | None = None,
    packed_context: bool = False,
    **options: Any,
) -> Loader:
    """A `DataLoader` of the steps from `start_step` on, in order, as dicts of CPU tensors.

    Ranks compare their plans, data, masks, padding and places at the first pass (a loop over the
    loader), and again after `load_state_dict` or `set_batches`. Their shards must cover a step
    evenly. Other features or dtypes, as in a pipeline's stages, give only a warning. A pass that
    starts elsewhere than the last one also compares the epoch and the step. A rank that does not
    come is named after the timeout of `torch.distributed`'s store, or after 30 s if the last pass
    gave under 64 batches and `set_epoch` was not called.

    Global counts that the batches lack are summed by one all-reduce a step, in a Gloo group of the
    loader's own. Nothing is summed on XLA devices, or for a shard with `group="self"`: use
    `views.add_counts` there.

    Args:
        batches: the run's batches. If they have a shard, they keep it. On several ranks they need
            either a shard or `group`.
        start_step: the first step to read. `len()` counts from it. A pass after a finished one
            starts at 0.
        num_workers: processes that read ahead, under fork or spawn. They end with the pass, or with
            the loader if they are persistent.
        transform: runs in the workers on each batch of NumPy arrays, so under spawn it must pickle.
            The arrays in its result, which may be nested, become tensors. If counts are summed, it
            runs after that, in the loop's process. A resume does not restore the workers' random
            states, so derive random numbers from `step` and `example_ids`.
        group: the data-parallel ranks, among which steps are divided: `"world"`, a process group,
            one or more dimensions of a `DeviceMesh`, or `"self"` for a rank that reads alone. All
            ranks compare, except that a process group compares within itself and `"self"` with
            none. On XLA devices, the ranks are those that Accelerate or torch_xla reports.
        microbatches: give this rank's rows of each step as so many batches of one shape, one at a
            time. Each has the step's global counts, `transform` runs on each, and `len()` counts
            them. A state from the middle of a step resumes only on as many ranks and microbatches.
        packed_context: allow packed rows under Accelerate's context parallelism, which drops the
            attention mask. It is for a model with an attention of its own, or one that is meant to
            attend across examples.
        **options: for `DataLoader`, such as `pin_memory`, `persistent_workers`, `prefetch_factor`
            and `multiprocessing_context`.
    """
    options["num_workers"] = num_workers
    form = StepFormat(transform, microbatches, packed_context)
    return loader_of(Loader, batches, start_step, form, group, options)


class StepFormat(NamedTuple):
    """The arguments of `loader` that say what the loop gets of a step."""

    transform: Transform | None = None
    microbatches: int | None = None
    packed_context: bool = False

    def items(self, batch: Batch) -> list[object]:
        parts = [batch] if self.microbatches is None else split_rows(batch, self.microbatches)
        return list(parts if self.transform is None else map(self.transform, parts))


def loader_of(
    kind: type[AnyLoader],
    batches: Batches,
    start_step: int,
    form: StepFormat,
    group: Group,
    options: Mapping[str, Any],
) -> AnyLoader:
    """`loader`, for any subclass of `Loader`."""
    check_transform(form.transform)
    flag("packed_context", form.packed_context)
    if form.microbatches is not None:
        form = form._replace(microbatches=whole_number("microbatches", form.microbatches))
    if "collate_fn" in options:
        raise ValueError(
            "The batches are collated already. Pass transform in place of collate_fn, or keep "
            "your own data set and collate_fn with TokenBatchSampler."
        )
    passes = _StepPasses(Place.at(batches, start_step), form, Ranks(group))
    return kind.of(_Steps(batches, form), passes, passes.most_rows(), options)


@dataclass
class StepResult:
    """One step on its way from a worker: as NumPy, which crosses several times faster.

    `DataLoader` passes an object of a class that it does not know through as it is.
    """

    contents: Any
    seconds: float = 0.0
    traffic: Counter[str] | None = None  # of a worker, since its last result

    def pin_memory(self) -> "StepResult":
        """Called by `DataLoader`, in its pinning thread."""
        pinned = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, to_tensors(self.contents))
        return replace(self, contents=pinned)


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
class _Steps(Dataset[StepResult]):
    """A data set with one item a step: its microbatches, or without a `form`, the plain batch."""

    batches: Batches
    form: StepFormat | None
    _reported: Counter[str] = field(default_factory=Counter, compare=False)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> StepResult:
        began = perf_counter()
        batch, (index, count) = read_step(self.batches, number), self.batches.shard
        if self.batches.schema.missing_counts and np.size(index) == count:
            batch = with_totals(batch, _own_counts(batch, self.batches))
        contents = batch if self.form is None else self.form.items(batch)
        result = StepResult(contents, perf_counter() - began)
        if get_worker_info() is not None:
            before, self._reported = self._reported, traffic()
            result.traffic = self._reported - before
        return result


def _own_counts(batch: Batch, batches: Batches) -> dict[str, Any]:
    """What this rank's rows add to each count that the batch lacks."""
    return {key: rows.sum() for key, rows in counts_by_row(batch, batches.schema).items()}


class _StepPasses(Passes):
    """A pass starts where the loader was put, until one has been finished. Later ones are whole."""

    def __init__(self, place: Place, form: StepFormat, ranks: Ranks) -> None:
        self._form, self._ranks, self.meter = form, ranks, Meter()
        self._each = form.microbatches or 1
        self._place = self._on_own_shard(place) if ranks_are_threads() else place
        self._part = 0  # the microbatches of that step that the loop has had
        self._origin = place.step, 0  # the step and the microbatch at which a pass starts
        self._start = place.step  # from which `len` counts
        self._given: int | None = None  # by the latest pass, if one has started since the last move
        self._split_of: list[int] | None = None  # the ranks and microbatches of a state in mid-step
        self._epoch: int | None = None
        self._whole_pass_in: int | None = None  # the trainer's epoch of the last whole pass
        self._peeked: Batch | None = None  # a pass's first batch, until its second is asked for

    def __len__(self) -> int:
        return (len(self.batches) - self._start) * self._each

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
        return max(max(rows or map(rows_of, batches.plan.shapes)) // (parts * self._each), 1)

    def _finish(self) -> None:
        self._origin, self._start, self._peeked = (0, 0), 0, None

    def _rewind(self) -> None:
        step, self._part = self._origin
        self._place, self._given = Place.at(self.batches, step), None

    def run(self, loader: Loader) -> Pass:
        if self._given is not None:
            self._rewind()
        while self._given is None:
            yield from self._run_until_moved(loader)
        self._finish()
        self._whole_pass_in = self._epoch

    def _run_until_moved(self, loader: Loader) -> Pass:
        if self._ranks.check_is_due:
            self._join_ranks()
        batches, steps, skipped = self.batches, self._place.steps_left, self._part
        self._check_pass()
        self._ranks.meet({"the start step": steps.start}, after=0)
        self._given = 0
        if not steps:
            self._ranks.end_pass()
        with closing(self._results(loader, steps)) as results:
            for number, result in zip(steps, results, strict=True):
                began, items = perf_counter(), [to_tensors(item) for item in result.contents]
                self.meter.transfer_seconds += perf_counter() - began
                for count in range(skipped + 1, self._each + 1):
                    done, self._part = divmod(count, self._each)
                    self._place, self._given = Place(batches, number + done), self._given + 1
                    if number + done == steps.stop:
                        self._ranks.end_pass()
                        if self._given > 1:  # A loop may count its batches, and ask for no more.
                            self._finish()
                    yield items[count - 1]
                    if self._given is None:
                        return
                skipped = 0

    def _check_pass(self) -> None:
        batches, (index, count) = self.batches, self.batches.shard
        if not self._form.packed_context:
            _check_context_parallelism(batches)
        shapes = batches.plan.shapes_from(self._place.step) if self._each > 1 else ()
        for rows in (rows_of(shape) // count * np.size(index) for shape in shapes):
            if rows % self._each:
                raise ValueError(
                    f"This rank's {rows} rows of a step do not divide into {self._each} "
                    f"microbatches. Plan with row_multiple={count * self._each}."
                )
        if self._part and self._split_of != [count, self._each]:
            raise ValueError(
                f"The state was saved in the middle of step {self._place.step}, with other numbers "
                f"of ranks and microbatches: {self._split_of}. Resume with those, or at the start "
                "of the step, by batches.resume(state) and start_step."
            )
        if self._whole_pass_in not in (None, self._epoch) and batches.plan.outline.shuffle:
            warnings.warn(
                "set_epoch gave this loader a new epoch, but every pass repeats its plan in the "
                "same order. For training, give the plan num_epochs and make one pass, or use "
                "TokenBatchSampler. For evaluation, plan with shuffle=False.",
                stacklevel=2,
            )

    def _results(self, loader: Loader, steps: range) -> Pass:
        batches, (index, count), meter = self.batches, self.batches.shard, self.meter
        sums = batches.schema.missing_counts and np.size(index) < count and self._ranks.can_sum
        # The transform may need the counts, and pinning comes last.
        dataset = _Steps(batches, None if sums else self._form)
        pin = loader.pin_memory and not sums
        if loader.num_workers or pin:
            what = {"dataset": dataset, "sampler": steps, "batch_size": None, "pin_memory": pin}
            results = loader.read(len(steps), int(np.ravel(index)[0]), **what)
        else:  # A DataLoader would add nothing here but its overhead.
            results = (dataset[number] for number in steps)
        with closing(results):
            for result in results:
                meter.read_seconds += result.seconds
                meter.of_workers.update(result.traffic)
                if sums:
                    batch, began = self._counted(result.contents, steps.start), perf_counter()
                    result = StepResult(self._form.items(batch))
                    meter.read_seconds += perf_counter() - began
                    if loader.pin_memory and torch.cuda.is_available():
                        result = result.pin_memory()
                yield result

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
        facts = {**place.facts(), "microbatches": self._each, "the first microbatch": self._part}
        self._ranks.check_start(facts, place.batches.shard)
        self._place = place

    def set_epoch(self, epoch: int) -> None:
        is_new, self._epoch = self._epoch not in (None, epoch), epoch
        # A trainer that was saved at the end of one pass goes on with a whole new one. So does one
        # that ends its epochs early.
        was_at_end = epoch > 0 and self._given is None and self.is_at_end()
        if was_at_end or (is_new and (self._given or 0) > LONGEST_PEEK):
            self._finish()
        if was_at_end:
            self._rewind()

    def state_dict(self) -> State:
        state = as_in_checkpoint(self._place.state())
        if not self._part:
            return state
        split = self._split_of if self._given is None else [self.batches.shard[1], self._each]
        return with_notes(state, microbatch=[self._part, *(split or ())])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place = self._place.resumed(state)
        part, *self._split_of = notes_of(state).get("microbatch", [0])
        self._move(place, whole_number("microbatch", part, 0))

    def set_batches(self, batches: Batches) -> None:
        if self._part:
            raise ValueError(
                f"The loop has had {self._part} of the {self._each} microbatches of step "
                f"{self._place.step}. Call set_batches after the last microbatch of a step."
            )
        self._move(self._place.changed(batches), 0)

    def _move(self, place: Place, part: int) -> None:
        self._place, self._part, self._origin = place, part, (place.step, part)
        self._start = min(self._start, place.step)
        self._given = self._peeked = self._whole_pass_in = None
        self._ranks.reset()


def _check_context_parallelism(batches: Batches) -> None:
    """Refuse packed rows where Accelerate would let their examples attend to each other."""
    if accelerate_peers()[1] == 1:
        return
    if (batches.plan.outline.max_segments or 1) > 1 or has_prepacked_rows(batches):
        raise ValueError(
            "The rows hold several examples, but Accelerate's context parallelism drops the "
            "attention mask, so each example would attend to those before it. Plan with bucket, or "
            "set cp_size=1. If that attention is meant, pass packed_context=True to the loader."
        )

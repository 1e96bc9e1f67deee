"""A `DataLoader` that knows which batch was consumed, and that trainers do not shard again."""

import importlib
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NoReturn, Protocol, Self

from agnoload.adapters.reading import State
from agnoload.adapters.torch.ranks import Group, accelerate_state
from agnoload.adapters.torch.steps import (
    Parcel,
    StepDataset,
    StepSampler,
    Transform,
    Uncounted,
    check_context_parallelism,
)
from agnoload.batching.batches import Batches
from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

# The arguments of `DataLoader` that say what is in a batch, and those that say how it is read.
_DECIDED = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
_HOW = set(inspect.signature(DataLoader).parameters) - _DECIDED - {"collate_fn"}


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    num_workers: int = 0,
    transform: Transform | None = None,
    group: Group = None,
    **options: Any,
) -> "Loader":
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
    return Loader.of_steps(batches, start_step, transform, group, options)


class ResumableSampler(Protocol):
    """What a loader reads, pass by pass: a plan's step numbers, or a sampler's lists of examples.

    `iter()` readies a pass, and asking for its first item starts it. `remaining` is the number of
    items in that pass, and `rank` is this process's place among the ranks that share the steps.
    `consumed` is how many items of the pass the training loop has had: workers are ahead of it.
    """

    @property
    def rank(self) -> int: ...
    @property
    def remaining(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...
    def state_dict(self, *, consumed: int | None = None) -> State: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None: ...


class _AlreadySharded(DistributedSampler[Any], BatchSampler):
    """What trainers find as `loader.sampler`.

    Lightning leaves a `DistributedSampler` alone. Code that rebuilds a loader around its
    `BatchSampler`, as parts of Accelerate do, ends up iterating this one and is told what to do.
    """

    def __init__(self, order: ResumableSampler) -> None:
        self.order = order
        self.consumed: int | None = None  # by the loop, in a pass that has not ended

    def __len__(self) -> int:
        return len(self.order)

    def set_epoch(self, epoch: int) -> None:
        self.order.set_epoch(epoch, consumed=self.consumed)

    def __iter__(self) -> NoReturn:
        raise ValueError(
            "An agnoload loader was rebuilt around its sampler, which would shard or skip its "
            "batches a second time. Use the loader itself. In place of skip_first_batches, resume "
            "with start_step=, load_state_dict or accelerator.load_state. With transformers, use "
            "agnoload.adapters.transformers.Trainer."
        )


class Loader(DataLoader[Any]):
    """Get one from `loader` or `TokenBatchSampler.loader`.

    Its `batch_size` is the most rows in one of this rank's batches. DeepSpeed needs a number there
    for its logs, but batches vary in size, so never compute a loss from it.
    """

    sampler: _AlreadySharded
    # Accelerate's save_state and load_state then include this loader.
    use_stateful_dataloader = True
    _under_accelerate = False
    # Counts the passes started and the states loaded. A pass stops if it changes.
    _pass_number = 0
    _has_ended = False
    _has_changed = False  # by set_batches, since the reading began
    _seeded_for: int | None = None
    # The plain `DataLoader` that does the reading, kept between passes for persistent workers.
    _reader: DataLoader[Any] | None = None

    def __init__(self, dataset: Any, **options: Any) -> None:
        # To predict, Lightning makes a copy of the loader around a wrapper of its batch sampler.
        if (wrapper := options.pop("batch_sampler", None)) is not None:
            options.update(sampler=wrapper.sampler, batch_size=wrapper.batch_size)
        super().__init__(dataset, **options)

    @classmethod
    def of_dataset(
        cls, dataset: Any, order: ResumableSampler, most_rows: int, options: Mapping[str, Any]
    ) -> Self:
        """A loader of the items of `dataset` that `order` names, with the options checked."""
        if refused := sorted(_DECIDED & set(options)):
            raise ValueError(f"{refused[0]} is for the plan to decide. Leave it out here.")
        if isinstance(dataset, StepDataset) and "collate_fn" in options:
            raise ValueError(
                "The batches are collated already. Pass transform in place of collate_fn, or keep "
                "your own data set and collate_fn with TokenBatchSampler."
            )
        if not options.get("in_order", True):
            raise ValueError("in_order=False would put ranks on different steps. Leave it out.")
        whole_number("num_workers", options.get("num_workers", 0), 0)
        return cls(dataset, batch_size=most_rows, sampler=_AlreadySharded(order), **options)

    @classmethod
    def of_steps(
        cls,
        batches: Batches,
        start_step: int,
        transform: Transform | None,
        group: Group,
        options: Mapping[str, Any],
    ) -> Self:
        """A loader of a plan's steps, from the arguments of `loader`."""
        order = StepSampler(StepDataset(batches, transform), start_step, group)
        return cls.of_dataset(order.steps, order, order.most_rows, options)

    def __len__(self) -> int:
        return len(self.sampler)

    @property
    def _is_accelerate_prepared(self) -> object:
        """Accelerate hands back a loader for which this is true, and has no public way to ask."""
        return _PreparedFlag(self)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self._under_accelerate = prepared

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing happens until the first batch is asked for: Lightning calls set_epoch after iter,
        # and hides an error from iter behind one of its own.
        self._pass_number, self._has_ended = self._pass_number + 1, False
        batches = self._pass(self._pass_number)
        if self._under_accelerate:
            sampler = self.sampler
            yield from _as_prepared(batches, lambda: sampler.consumed == sampler.order.remaining)
        else:
            yield from batches
        self.sampler.consumed, self._has_ended = None, True

    def _pass(self, pass_number: int) -> Generator[Any, None, None]:
        self._has_changed = True
        while self._has_changed:
            self._has_changed = False
            yield from self._until_a_change(pass_number)

    def _until_a_change(self, pass_number: int) -> Iterator[Any]:
        reading = self._start_reading()
        reader, order = self._reader, self.sampler.order
        count = order.remaining
        try:
            for number in range(count):
                try:
                    batch = next(reading)
                except StopIteration as error:
                    raise RuntimeError(
                        f"The data set or collate_fn raised StopIteration at batch {number} of "
                        f"{count}."
                    ) from error
                if isinstance(batch, Uncounted) and isinstance(order, StepSampler):
                    batch = order.counted(batch.contents)
                    if self.pin_memory and torch.cuda.is_available():
                        batch = batch.pin_memory()
                self.sampler.consumed = number + 1
                yield batch.open() if isinstance(batch, Parcel) else batch
                if pass_number != self._pass_number:
                    raise RuntimeError(
                        f"After batch {number} of this pass, the loader started another or loaded "
                        "a state, and it keeps only one position. For a loop within the loop, "
                        "build a second loader. After load_state_dict, leave the loop and start "
                        "it again."
                    )
                if self._has_changed:
                    return
            next(reading, None)
            if isinstance(order, StepSampler):
                order.end_pass()
        except Exception:
            self._reader = None
            raise
        finally:
            # A traceback would keep the workers alive, and PyTorch has no public way to end them.
            if self.num_workers and not (self.persistent_workers and self._reader is reader):
                reading._shutdown_workers()  # type: ignore[attr-defined]

    def _start_reading(self) -> Iterator[Any]:
        order, steps = self.sampler.order, self.dataset
        held = steps.batches if isinstance(steps, StepDataset) else None
        iter(order)
        self.sampler.consumed = 0
        if isinstance(steps, StepDataset):
            check_context_parallelism(steps.batches, is_prepared=self._under_accelerate)
            if not (self.num_workers or self.pin_memory):
                # A DataLoader would add nothing here but its overhead.
                return map(steps.__getitem__, order)
            if steps.batches is not held:
                self._reader = None  # workers from before the ranks started hold all rows
        if self.generator is None or self._seeded_for not in (None, order.rank):
            # Without one of its own, DataLoader draws the workers' seeds from the global RNG.
            seed = (torch.initial_seed() + order.rank) % 2**64
            self.generator, self._seeded_for = torch.Generator().manual_seed(seed), order.rank
        if self._reader is None or not self.persistent_workers:
            # Read from the attributes, which trainers change: Lightning sets worker_init_fn.
            options = {name: getattr(self, name) for name in _HOW}
            if isinstance(steps, StepDataset):
                self._reader = DataLoader(batch_size=None, sampler=order, **options)
            else:
                self._reader = DataLoader(
                    batch_sampler=order, collate_fn=self.collate_fn, **options
                )
        # DataLoader draws that seed on the default device, which has to be its generator's.
        if torch.get_default_device().type == self.generator.device.type:
            return iter(self._reader)
        with self.generator.device:
            return iter(self._reader)

    def set_epoch(self, epoch: int) -> None:
        """For trainers that call it. It selects a sampler's epoch; a plan has its own epochs."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> State:
        """The position after the last batch handed to the loop, whatever workers have read ahead.

        It is small, plain JSON, and the same on every rank.
        """
        state = self.sampler.order.state_dict(consumed=self.sampler.consumed)
        if self._under_accelerate and self._has_ended:
            # Accelerate saves evaluation loaders too, whose next pass must not be an empty one.
            state["between_passes"] = True
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass at `state`, with any number of workers or ranks. `len()` stays that
        of a whole pass. Raises ValueError, naming what differs, if the state is of another plan.
        """
        order = self.sampler.order
        order.load_state_dict(state)
        self._pass_number, self._has_ended = self._pass_number + 1, False
        if state.get("between_passes") and not order.remaining:
            self.set_epoch(1)
        # Persistent workers hold the plan as it was before any change in the state.
        self._reader = None

    @property
    def batches(self) -> Batches:
        """What a plan's loader reads, with the changes of any state that it has loaded."""
        if not isinstance(self.dataset, StepDataset):
            raise AttributeError("A sampler's loader has no batches: it reads your own data set.")
        return self.dataset.batches

    def set_batches(self, batches: Batches) -> None:
        """Go on under a changed plan from the step that the loop has reached, in the loop or after.

        Earlier steps must be the same. Workers start anew, and what they had read ahead is thrown
        away. Every rank must make this call at the same step, and they then compare their plans.
        """
        if not isinstance(order := self.sampler.order, StepSampler):
            raise ValueError("A sampler's loader has no plan to change. Use loader(batches).")
        order.set_batches(batches, consumed=self.sampler.consumed)
        self._has_changed, self._has_ended, self._reader = True, False, None

    def __getitems__(self, indices: object) -> NoReturn:
        raise ValueError(
            "An agnoload loader was used as a data set, but it gives whole batches already. Loop "
            "over it, or use agnoload.adapters.transformers.Trainer(train_dataset=batches)."
        )


class _PreparedFlag:
    """A true value that notes when Accelerate tests it. Only reading it changes nothing.

    `prepare` also marks the loader afterwards, but `prepare_data_loader` leaves no other sign.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __bool__(self) -> bool:
        self._loader._under_accelerate |= accelerate_state() is not None
        return True


def _as_prepared(batches: Generator[Any, None, None], is_last: Callable[[], bool]) -> Iterator[Any]:
    """The batches as `Accelerator.prepare` would give them, but with no second sharding.

    `is_last` tells of the batch that was just taken.
    """
    with needs_extra("accelerate"):
        from accelerate.data_loader import DataLoaderStateMixin
        from accelerate.state import GradientState, PartialState
        from accelerate.utils import send_to_device

    # This tells `Accelerator.accumulate` of the last batch, on which it must step the optimiser.
    progress, device = DataLoaderStateMixin(), PartialState().device
    progress.gradient_state = GradientState()
    progress.begin()
    # No example is repeated to fill the last batch, so gather_for_metrics has none to cut off.
    progress.remainder = 0
    try:
        with closing(batches):
            for batch in batches:
                progress.end_of_dataloader = is_last()
                # Only copies to CUDA are known to be ordered with the kernels that use them.
                yield send_to_device(batch, device, non_blocking=device.type == "cuda")
                if device.type == "xla":
                    # XLA runs what a step has recorded only when it is told to.
                    importlib.import_module("torch_xla").sync()
    finally:
        progress.end()

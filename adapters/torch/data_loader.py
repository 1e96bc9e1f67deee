"""A `DataLoader` that knows which batch was consumed, and that trainers do not shard again."""

import inspect
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NoReturn, Self

from agnoload.batching.batches import Batches
from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch.utils.data import DataLoader

from agnoload.adapters.torch.order import StepOrder
from agnoload.adapters.torch.ranks import accelerate_state
from agnoload.adapters.torch.stand_in import AlreadySharded, Order
from agnoload.adapters.torch.steps import Parcel, Steps, check_context_parallelism

# The arguments of `DataLoader` that say what is in a batch, and those that say how it is read.
_DECIDED = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
_HOW = set(inspect.signature(DataLoader).parameters) - _DECIDED - {"collate_fn"}


class Loader(DataLoader[Any]):
    """Get one from `loader` or `TokenBatchSampler.loader`.

    Its `batch_size` is the most rows in one of this rank's batches. DeepSpeed needs a number there
    for its logs, but batches vary in size, so never compute a loss from it.
    """

    sampler: AlreadySharded
    # Accelerate's save_state and load_state then include this loader.
    use_stateful_dataloader = True
    _under_accelerate = False
    # Counts the passes started and the states loaded. A pass stops if it changes.
    _turn = 0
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
    def over(cls, dataset: Any, order: Order, most_rows: int, options: Mapping[str, Any]) -> Self:
        """A loader of the items of `dataset` that `order` names, with the options checked."""
        if refused := sorted(_DECIDED & set(options)):
            raise ValueError(f"{refused[0]} is for the plan to decide. Leave it out here.")
        if isinstance(dataset, Steps) and "collate_fn" in options:
            raise ValueError(
                "The batches are collated already. Pass transform in place of collate_fn, or keep "
                "your own data set and collate_fn with TokenBatchSampler."
            )
        if not options.get("in_order", True):
            raise ValueError("in_order=False would put ranks on different steps. Leave it out.")
        whole_number("num_workers", options.get("num_workers", 0), 0)
        return cls(dataset, batch_size=most_rows, sampler=AlreadySharded(order), **options)

    def __len__(self) -> int:
        return len(self.sampler)

    @property
    def _is_accelerate_prepared(self) -> object:
        """Accelerate hands back a loader for which this is true, and has no public way to ask."""
        return _Prepared(self)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self._under_accelerate = prepared

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing happens until the first batch is asked for: Lightning calls set_epoch after iter,
        # and hides an error from iter behind one of its own.
        self._turn, self._has_ended = self._turn + 1, False
        batches = self._pass(self._turn)
        if self._under_accelerate:
            from agnoload.adapters.torch.accelerate import as_prepared

            sampler = self.sampler
            yield from as_prepared(batches, lambda: sampler.consumed == sampler.order.remaining)
        else:
            yield from batches
        self.sampler.consumed, self._has_ended = None, True

    def _pass(self, turn: int) -> Generator[Any, None, None]:
        self._has_changed = True
        while self._has_changed:
            self._has_changed = False
            yield from self._until_a_change(turn)

    def _until_a_change(self, turn: int) -> Iterator[Any]:
        reading = self._start_reading()
        reader, count = self._reader, self.sampler.order.remaining
        try:
            for number in range(count):
                try:
                    batch = next(reading)
                except StopIteration as error:
                    raise RuntimeError(
                        f"The data set or collate_fn raised StopIteration at batch {number} of "
                        f"{count}."
                    ) from error
                self.sampler.consumed = number + 1
                yield batch.open() if isinstance(batch, Parcel) else batch
                if turn != self._turn:
                    raise RuntimeError(
                        f"After batch {number} of this pass, the loader started another or loaded "
                        "a state, and it keeps only one position. For a loop within the loop, "
                        "build a second loader. After load_state_dict, leave the loop and start "
                        "it again."
                    )
                if self._has_changed:
                    return
            next(reading, None)
        except Exception:
            self._reader = None
            raise
        finally:
            # A traceback would keep the workers alive, and PyTorch has no public way to end them.
            if self.num_workers and not (self.persistent_workers and self._reader is reader):
                reading._shutdown_workers()  # type: ignore[attr-defined]

    def _start_reading(self) -> Iterator[Any]:
        order, steps = self.sampler.order, self.dataset
        held = steps.batches if isinstance(steps, Steps) else None
        iter(order)
        self.sampler.consumed = 0
        if isinstance(steps, Steps):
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
            if isinstance(steps, Steps):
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

    def state_dict(self) -> dict[str, Any]:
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
        self._turn, self._has_ended = self._turn + 1, False
        if state.get("between_passes") and not order.remaining:
            self.set_epoch(1)
        # Persistent workers hold the plan as it was before any change in the state.
        self._reader = None

    @property
    def batches(self) -> Batches:
        """What a plan's loader reads, with the changes of any state that it has loaded."""
        if not isinstance(self.dataset, Steps):
            raise AttributeError("A sampler's loader has no batches: it reads your own data set.")
        return self.dataset.batches

    def set_batches(self, batches: Batches) -> None:
        """Go on under a changed plan from the step that the loop has reached, in the loop or after.

        Earlier steps must be the same. Workers start anew, and what they had read ahead is thrown
        away. Every rank must make this call at the same step, and they then compare their plans.
        """
        if not isinstance(order := self.sampler.order, StepOrder):
            raise ValueError("A sampler's loader has no plan to change. Use loader(batches).")
        order.set_batches(batches, consumed=self.sampler.consumed)
        self._has_changed, self._has_ended, self._reader = True, False, None

    def __getitems__(self, indices: Any) -> NoReturn:
        raise ValueError(
            "An agnoload loader was used as a data set, but it gives whole batches already. Loop "
            "over it, or use agnoload.adapters.transformers.Trainer(train_dataset=batches)."
        )


class _Prepared:
    """A true value that notes when Accelerate tests it. Only reading it changes nothing.

    `prepare` also marks the loader afterwards, but `prepare_data_loader` leaves no other sign.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __bool__(self) -> bool:
        self._loader._under_accelerate |= accelerate_state() is not None
        return True

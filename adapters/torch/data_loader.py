"""A `DataLoader` that knows which batch was consumed, and that trainers do not shard again."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Protocol, Self

from agnoload.checks import whole_number
from agnoload.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from agnoload.adapters.torch.steps import Parcel, Steps


class Order(Protocol):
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
    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None: ...


class AlreadySharded(DistributedSampler[Any], BatchSampler):
    """What trainers find as `loader.sampler`.

    Lightning leaves a `DistributedSampler` alone. Code that rebuilds a loader around its
    `BatchSampler`, as parts of Accelerate do, ends up iterating this one and is told what to do.
    """

    def __init__(self, order: Order) -> None:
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
    """Get one from `loader` or `TokenBatchSampler.loader`."""

    sampler: AlreadySharded
    # Accelerate's save_state and load_state then include this loader.
    use_stateful_dataloader = True
    _under_accelerate = False
    # Counts the passes started and the states loaded. A pass stops if it changes.
    _turn = 0
    _has_ended = False
    _seeded_for: int | None = None

    @classmethod
    def over(cls, dataset: Any, order: Order, options: Mapping[str, Any]) -> Self:
        """A loader of the items of `dataset` that `order` names.

        This is not `__init__`, which Lightning calls with a loader's attributes to make a copy.
        """
        decided = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
        if refused := sorted(decided & set(options)):
            raise ValueError(f"{refused[0]} is for the plan to decide. Leave it out here.")
        if isinstance(dataset, Steps) and "collate_fn" in options:
            raise ValueError(
                "The batches are collated already. Pass transform in place of collate_fn, or keep "
                "your own data set and collate_fn with TokenBatchSampler."
            )
        if not options.get("in_order", True):
            raise ValueError("in_order=False would put ranks on different steps. Leave it out.")
        whole_number("num_workers", options.get("num_workers", 0), 0)
        return cls(dataset, batch_size=None, sampler=AlreadySharded(order), **options)

    @property
    def _index_sampler(self) -> Order:
        return self.sampler.order

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this, and then hands the loader back as it is."""
        self._under_accelerate = True
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self._under_accelerate = prepared

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing happens until the first batch is asked for: Lightning calls set_epoch after iter,
        # and hides an error from iter behind one of its own.
        order = self.sampler.order
        self._start_pass()
        count, self.sampler.consumed = order.remaining, 0
        reading: Iterator[Any]
        if isinstance(self.dataset, Steps) and not (self.num_workers or self.pin_memory):
            # DataLoader's own iterator would add nothing here but its overhead.
            reading = map(self.dataset.__getitem__, order)
        else:
            reading = super().__iter__()
        batches = self._counted(reading, count)
        if self._under_accelerate:
            from agnoload.adapters.torch.accelerate import as_prepared

            batches = as_prepared(batches, count)
        try:
            yield from batches
        except Exception:
            self._iterator = None
            raise
        finally:
            # A traceback would keep the iterator alive, and its workers with it.
            if self.num_workers and not (self.persistent_workers and self._iterator is reading):
                reading._shutdown_workers()  # type: ignore[union-attr]

    def _start_pass(self) -> None:
        order, steps = self.sampler.order, self.dataset
        held = steps.batches if isinstance(steps, Steps) else None
        iter(order)
        self._turn, self._has_ended = self._turn + 1, False
        if isinstance(steps, Steps) and steps.batches is not held:
            self._iterator = None  # persistent workers from before the ranks started hold all rows
        shard = order.rank
        if self.generator is None or self._seeded_for not in (None, shard):
            # Without one of its own, DataLoader draws the workers' seeds from the global RNG.
            self.generator = torch.Generator().manual_seed((torch.initial_seed() + shard) % 2**64)
            self._seeded_for = shard

    def _counted(self, reading: Iterator[Any], count: int) -> Iterator[Any]:
        turn = self._turn
        for number in range(count):
            try:
                batch = next(reading)
            except StopIteration as error:
                raise RuntimeError(
                    f"The data set or collate_fn raised StopIteration at batch {number} of {count}."
                ) from error
            self.sampler.consumed = number + 1
            yield batch.open() if isinstance(batch, Parcel) else batch
            if turn != self._turn:
                raise RuntimeError(
                    f"After batch {number} of this pass, the loader started another or loaded a "
                    "state, and it keeps only one position. For a loop within the loop, build a "
                    "second loader. After load_state_dict, leave the loop and start it again."
                )
        next(reading, None)
        self.sampler.consumed, self._has_ended = None, True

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
        # Persistent workers hold the plan as it was before any budget change in the state.
        self._iterator = None

    def __getitems__(self, indices: Any) -> NoReturn:
        raise ValueError(
            "An agnoload loader was used as a data set, but it gives whole batches already. Loop "
            "over it, or use agnoload.adapters.transformers.Trainer(train_dataset=batches)."
        )


class CollatingLoader(Loader):
    """For an order of lists of examples, which `collate_fn` joins."""

    @property
    def _auto_collation(self) -> bool:
        return True

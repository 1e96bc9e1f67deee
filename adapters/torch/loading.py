"""A `DataLoader` that knows which batch was consumed, and that trainers do not shard again."""

import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from time import perf_counter
from typing import Any, NoReturn, Self

from agnoload.adapters.meter import Meter, Stats
from agnoload.adapters.torch.ranks import accelerate_state
from agnoload.batching.batches import Batches
from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra
from agnoload.planning.state import State, notes_of, with_notes

with needs_extra("torch"):
    import torch
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

Pass = Generator[Any, None, None]
LONGEST_PEEK = 4
"""A pass from a loaded state that ends within so many batches was a peek, and moves nothing."""

# The arguments of `DataLoader` that say what is in a batch, and those that say how it is read.
_DECIDED = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
_HOW = set(inspect.signature(DataLoader).parameters) - _DECIDED - {"collate_fn", "dataset"}


class Passes(DistributedSampler[Any], BatchSampler, ABC):
    """What a loader reads, and how far the loop has come. Trainers find it as `loader.sampler`.

    Lightning leaves a `DistributedSampler` alone. Code that rebuilds a loader around its
    `BatchSampler`, as parts of Accelerate do, ends up iterating this one and is told what to do.
    """

    meter: Meter

    @abstractmethod
    def run(self, loader: "Loader") -> Pass:
        """The batches of the next pass, by way of `loader.read`."""

    @abstractmethod
    def is_at_end(self) -> bool:
        """Whether the loop has had the last batch of the pass."""

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    @property
    def batches(self) -> Batches:
        raise AttributeError("A sampler's loader has no batches: it reads your own data set.")

    def set_batches(self, batches: Batches) -> None:
        raise ValueError("A sampler's loader has no plan to change. Use loader(batches).")

    def __iter__(self) -> NoReturn:
        raise ValueError(
            "An agnoload loader was rebuilt around its sampler, which would shard or skip its "
            "batches a second time. Use the loader itself. In place of skip_first_batches, resume "
            "with start_step=, load_state_dict or accelerator.load_state. With transformers, use "
            "agnoload.adapters.transformers.Trainer."
        )


class Loader(DataLoader[Any]):
    """What `loader` and `TokenBatchSampler.loader` return.

    It has one position, so starting another pass or loading a state makes the running pass raise
    RuntimeError. For a loop within the loop, build a second loader. It draws nothing from the
    global random generators, and seeds workers from `torch.initial_seed()` and the shard.
    Accelerate's `DataLoaderConfiguration` does not apply to it.

    Its `batch_size` is the most rows in one of this rank's batches. DeepSpeed needs a number there
    for its logs, but batches vary in size, so never compute a loss from it.
    """

    sampler: Passes
    # Accelerate's save_state and load_state then include this loader.
    use_stateful_dataloader = True
    under_accelerate = False
    # Counts the passes started and the states loaded. A pass stops if it changes.
    _pass_number = 0
    _has_ended = False
    _seeded_for: int | None = None
    # The plain `DataLoader` that does the reading and its arguments, kept for persistent workers.
    _kept: tuple[DataLoader[Any], dict[str, Any]] | None = None

    def __init__(self, dataset: Any, **options: Any) -> None:
        # To predict, Lightning makes a copy of the loader around a wrapper of its batch sampler.
        if (wrapper := options.pop("batch_sampler", None)) is not None:
            options.update(sampler=wrapper.sampler, batch_size=wrapper.batch_size)
        super().__init__(dataset, **options)

    @classmethod
    def of(cls, dataset: Any, passes: Passes, most_rows: int, options: Mapping[str, Any]) -> Self:
        """A loader of these passes, with the options for `DataLoader` checked."""
        if refused := sorted(_DECIDED & set(options)):
            raise ValueError(f"{refused[0]} is for the plan to decide. Leave it out here.")
        if not options.get("in_order", True):
            raise ValueError("in_order=False would put ranks on different steps. Leave it out.")
        whole_number("num_workers", options.get("num_workers", 0), 0)
        return cls(dataset, batch_size=most_rows, sampler=passes, **options)

    def __len__(self) -> int:
        return len(self.sampler)

    @property
    def _is_accelerate_prepared(self) -> object:
        """Accelerate hands back a loader for which this is true, and has no public way to ask."""
        return _PreparedFlag(self)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self.under_accelerate = prepared

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing happens until the first batch is asked for: Lightning calls set_epoch after iter,
        # and hides an error from iter behind one of its own.
        number = self._pass_number = self._pass_number + 1
        self._has_ended, batches = False, self.sampler.run(self)
        if self.under_accelerate:
            batches = _as_prepared(batches, self.sampler)
        with closing(batches):
            asked_at = perf_counter()
            for batch in batches:
                self.sampler.meter.gave(asked_at)
                yield batch
                asked_at = perf_counter()
                if number != self._pass_number:
                    self._kept = None
                    raise RuntimeError(
                        "During this pass, the loader started another or loaded a state, and it "
                        "keeps only one position. For a loop within the loop, build a second "
                        "loader. After load_state_dict, leave the loop and start it again."
                    )
        self._has_ended = True

    def read(self, count: int, rank: int, **what: Any) -> Pass:
        """The `count` items of `DataLoader(**what)`, read with this loader's options.

        Persistent workers go on for as long as `what` stays the same.
        """
        if self.generator is None or self._seeded_for not in (None, rank):
            # Without one of its own, DataLoader draws the workers' seeds from the global RNG.
            seed = (torch.initial_seed() + rank) % 2**64
            self.generator, self._seeded_for = torch.Generator().manual_seed(seed), rank
        if self._kept and self._kept[1] == what:
            reader = self._kept[0]
        else:
            # Read from the attributes, which trainers change: Lightning sets worker_init_fn.
            reader = DataLoader(**{name: getattr(self, name) for name in _HOW} | what)
        self._kept = (reader, what) if self.persistent_workers else None
        # DataLoader draws that seed on the default device, which has to be its generator's.
        is_elsewhere = torch.get_default_device().type != self.generator.device.type
        with self.generator.device if is_elsewhere else nullcontext():
            reading = iter(reader)
        try:
            for number in range(count):
                try:
                    yield next(reading)
                except StopIteration as error:
                    raise RuntimeError(
                        f"The data set, collate_fn or transform raised StopIteration at batch "
                        f"{number} of {count}."
                    ) from error
            next(reading, None)
        except Exception:
            self._kept = None
            raise
        finally:
            # A traceback would keep the workers alive, and PyTorch has no public way to end them.
            if self.num_workers and not (self._kept and self._kept[0] is reader):
                reading._shutdown_workers()  # type: ignore[attr-defined]

    def set_epoch(self, epoch: int) -> None:
        """Select a sampler's `epoch`. A plan has its own epochs, and warns if it would repeat."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> State:
        """The position after the last batch handed to the loop, whatever workers have read ahead.

        It is small, plain JSON, and the same on every rank.
        """
        state = self.sampler.state_dict()
        if self.under_accelerate and self._has_ended and "tables" in state:
            # Accelerate saves evaluation loaders too, whose next pass must not be an empty one.
            state = with_notes(state, between_passes=True)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass at `state`, with any number of workers or ranks.

        `len()` stays that of a whole pass. Passes start there until one is finished, or until
        `set_epoch` starts a new epoch after more than four batches.

        Raises:
            ValueError: if the state is of another plan or other data. It names what differs.
        """
        self.sampler.load_state_dict(state)
        self._pass_number, self._has_ended = self._pass_number + 1, False
        if notes_of(state).get("between_passes") and self.sampler.is_at_end():
            self.set_epoch(1)

    def stats(self) -> Stats:
        """Totals since the loader was built: batches, seconds, bytes and retries."""
        return self.sampler.meter.stats()

    @property
    def batches(self) -> Batches:
        """What a plan's loader reads, with the changes of any state that it has loaded."""
        return self.sampler.batches

    def set_batches(self, batches: Batches) -> None:
        """Go on from the step reached with `batches` of a changed plan, whose past is the same.

        Call it in the loop or after a `break`, on every rank at the same step. The loader keeps its
        shard. Workers start anew, and what they had read ahead is thrown away.
        """
        self.sampler.set_batches(batches)
        self._has_ended = False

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
        self._loader.under_accelerate |= accelerate_state() is not None
        return True


def _as_prepared(batches: Pass, passes: Passes) -> Pass:
    """The batches as `Accelerator.prepare` would give them, but with no second sharding."""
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
                progress.end_of_dataloader = passes.is_at_end()
                # Only copies to CUDA are known to be ordered with the kernels that use them.
                began = perf_counter()
                batch = send_to_device(batch, device, non_blocking=device.type == "cuda")
                passes.meter.transfer_seconds += perf_counter() - began
                yield batch
                if device.type == "xla":
                    # XLA runs what a step has recorded only when it is told to.
                    importlib.import_module("torch_xla").sync()
    finally:
        progress.end()

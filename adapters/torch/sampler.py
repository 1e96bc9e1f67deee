"""Token-budget batches for people who keep their own `Dataset` and `collate_fn`."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, NoReturn

from agnoload.adapters.reading import Facts, State
from agnoload.adapters.torch.loading import Loader, Pass, Passes
from agnoload.adapters.torch.ranks import Group, Ranks, world
from agnoload.core.checks import PerFeature, flag, whole_number
from agnoload.core.extras import needs_extra
from agnoload.planning.inputs.lengths import LengthsLike
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.rank_epochs import (
    NUM_EPOCHS,
    EpochStart,
    RankEpochs,
    Request,
    budget_of_ranks,
)
from agnoload.planning.report import Report

with needs_extra("torch"):
    from torch.utils.data import DataLoader, Sampler

# Options of PyTorch's own samplers, and what takes their place.
_RENAMED = {"batch_size": "max_rows", "drop_last": "remainder='drop'", "num_replicas": "world_size"}


class TokenBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold examples of like length, under a budget for each rank.

    One pass is one epoch: every example once, in as many batches on every rank, none of them empty.
    Each pass has a new order, whether or not `set_epoch` is called.

    Args:
        lengths: tokens per example, `{feature: tokens per example}`, or a `mix`. The ids of a
            mixture count through its sources, as those of a `ConcatDataset` do.
        max_tokens: the most examples times longest length in one rank's batch, for each feature.
        max_rows: the most examples in one rank's batch.
        shared_budget: the features share `max_tokens`, for a model that stacks them into one batch,
            as DPO does. It then bounds features times examples times the longest of them all.
        group: the data-parallel ranks; by default all. See `loader`.
        rank: with `world_size`, to set the place of this process by hand.
        options: for `agnoload.bucket`, such as `seed`, `shuffle`, `max_length` and `too_long`.
            `max_shapes` is None by default.

    >>> list(TokenBatchSampler([3, 9, 4, 10, 3, 4], max_tokens=20, max_shapes=2, shuffle=False))
    [[0, 2, 4, 5], [1, 3]]
    """

    def __init__(
        self,
        lengths: LengthsLike | Mixture,
        *,
        max_tokens: PerFeature,
        max_rows: int | None = None,
        shared_budget: bool = False,
        group: Group = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        _check_options(options)
        self._rank_was_found = rank is None and world_size is None
        found_rank, found_size = Ranks(group).shard()
        self.world_size = whole_number(
            "world_size", found_size if world_size is None else world_size
        )
        if rank is None and self.world_size != found_size:
            raise ValueError(f"world_size={world_size} is not that of the group. Pass rank too.")
        self.rank = whole_number(
            "rank", found_rank if rank is None else rank, 0, self.world_size - 1
        )
        max_tokens, options = budget_of_ranks(max_tokens, 1), {"max_shapes": None, **options}
        max_rows = None if max_rows is None else whole_number("max_rows", max_rows)
        request = Request(lengths, self.world_size, max_tokens, max_rows, options)
        if flag("shared_budget", shared_budget):
            request = request.with_shared_budget()
        # One rank of one, asked for by hand, is a process that means to read alone.
        alone = not self._rank_was_found and self.world_size == 1
        self._ranks = Ranks("self" if alone else group)
        self._go_to(EpochStart.of(RankEpochs(request), 0), "built")

    def _go_to(self, start: EpochStart, how: Literal["built", "set", "loaded", "implicit"]) -> None:
        # `_handed_out` counts the batches of the pass. It is None until the pass has started.
        self._start, self._whole, self._how, self._finished = start, start.whole, how, False
        self._handed_out: int | None = None

    def __len__(self) -> int:
        """The batches of a whole epoch, on every rank."""
        return self._whole.num_steps

    def __iter__(self) -> Iterator[list[int]]:
        if (loader := _calling_loader(self)) is not None:
            self._check_size(loader.dataset)
        # DataLoader makes iterators that it never uses, so only a first batch starts a pass.
        if self._handed_out is not None:
            if self._ranks.cannot_meet and not self._finished:
                warnings.warn(
                    f"Rank {self.rank} left epoch {self._start.epoch} early and goes on to the "
                    "next. Under MPI or torch_xla, it cannot check that all ranks did the same. "
                    "Call set_epoch before every pass.",
                    stacklevel=2,
                )
            self._go_to(EpochStart.of(self._whole, self._start.epoch + 1), "implicit")
        if self._ranks.check_is_due:
            self._check_ranks()
        return self._pass()

    def _pass(self) -> Iterator[list[int]]:
        start, self._handed_out = self._start, 0
        if start.epochs:
            numbers = range(start.remaining)
            for number in self._ranks.with_meeting(numbers, self._place, self._how == "implicit"):
                self._handed_out = number + 1
                yield start.epochs.batch(start.epoch, start.step + number, self.rank).tolist()
        self._finished = True

    @property
    def _place(self) -> dict[str, int]:
        return {"the epoch": self._start.epoch, "the start step": self._start.step}

    def _check_ranks(self) -> None:
        if self._rank_was_found and (size := self._ranks.shard()[1]) != self.world_size:
            raise ValueError(
                f"This sampler was built for {self.world_size} rank(s), but now there are {size}. "
                "Build it after init_process_group or Accelerator(); in Lightning, in "
                "train_dataloader. To read on one rank alone, pass group='self'."
            )
        facts: Facts = {"the fingerprint": self._whole.plan.fingerprint, **self._place}
        self._ranks.check_start(facts, (self.rank, self.world_size))

    def _check_size(self, dataset: Any) -> None:
        if hasattr(dataset, "__len__") and len(dataset) != self._whole.plan.num_examples:
            raise ValueError(
                f"The data set has {len(dataset):,} examples, but the sampler was given "
                f"{self._whole.plan.num_examples:,} lengths. Pass one length for each example."
            )

    def report(self) -> Report:
        """What one epoch holds on all ranks together, and what it drops or cuts. It prints well."""
        return self._whole.report()

    @property
    def remaining(self) -> int:
        """The batches of the present pass. After `load_state_dict`, that is not `len()`."""
        return self._start.remaining

    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None:
        """Make the next pass this epoch. A state just loaded for the same epoch keeps its place.

        `consumed` is how far the loop came in the pass before, as in `state_dict`.
        """
        epoch, start = whole_number("epoch", epoch, 0, NUM_EPOCHS - 1), self._start
        if self._handed_out is None and epoch == start.epoch:
            self._how = "set" if self._how == "implicit" else self._how
            return
        left = start.remaining - self._taken(consumed)
        if start.earlier and left:
            warnings.warn(
                f"Epoch {start.epoch} changed its number of ranks and was left {left} batches "
                "early. Run it until the loader ends, not for len(loader) batches.",
                stacklevel=2,
            )
        elif self._how == "loaded" and self._handed_out is None and epoch < start.epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the state just loaded, which is in epoch "
                f"{start.epoch}, so data will come again. Start the loop at that epoch. With "
                "Fabric, which counts epochs from 0, leave the loader out of setup_dataloaders.",
                stacklevel=2,
            )
        self._go_to(EpochStart.of(self._whole, epoch), "set")
        self._ranks.reset_meeting()

    def _taken(self, consumed: int | None) -> int:
        if consumed is None or self._handed_out is None:
            return self._handed_out or 0
        return whole_number("consumed", consumed, 0, self._handed_out)

    def state_dict(self, *, consumed: int | None = None) -> State:
        """The position after `consumed` batches of this pass, as plain JSON, the same on all ranks.

        By default that is all batches handed out, which is right without workers and inside a
        `StatefulDataLoader`. The workers of a plain `DataLoader` take batches ahead of the loop, so
        there pass the loop's own count, or use `loader`.
        """
        if self._finished and consumed is None:
            return EpochStart.of(self._whole, self._start.epoch + 1).state(0)
        return self._start.state(self._start.step + self._taken(consumed))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass at `state`. Raises ValueError if it is of other data or options.

        On another number of ranks, the examples that the epoch has left are planned anew.
        """
        self._go_to(EpochStart.resume(self._whole, state), "loaded")
        self._ranks.reset()

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """`DataLoader(dataset, batch_sampler=self, **options)`, with two things more: its
        `state_dict` is that of the batch consumed, and Accelerate and Lightning leave it whole.
        """
        self._check_size(dataset)
        return Loader.of(dataset, _EpochPasses(self), self._whole.most_rows, options)

    @property
    def batch_size(self) -> NoReturn:
        """There is none. Accelerate and Lightning ask just before they shard a batch sampler."""
        if world()[1] == 1:
            raise AttributeError("A TokenBatchSampler has no batch_size: its batches vary in size.")
        raise ValueError(
            "A TokenBatchSampler is sharded already and has no batch_size, but a trainer asked for "
            "one, to shard it again. Replace DataLoader(dataset, batch_sampler=sampler, ...) with "
            "sampler.loader(dataset, ...), which Accelerate and Lightning leave whole."
        )


class _EpochPasses(Passes):
    """A sampler's passes, with a count of the batches that the loop has had."""

    def __init__(self, sampler: TokenBatchSampler) -> None:
        self._sampler = sampler
        self._consumed: int | None = None  # in a pass that has not ended

    def __len__(self) -> int:
        return len(self._sampler)

    def run(self, loader: Loader) -> Pass:
        sampler = self._sampler
        iter(sampler)  # This readies the pass, and so settles `remaining`.
        self._consumed = 0
        what = {
            "dataset": loader.dataset,
            "collate_fn": loader.collate_fn,
            "batch_sampler": sampler,
        }
        with closing(loader.read(sampler.remaining, sampler.rank, **what)) as batches:
            for count, batch in enumerate(batches, 1):
                self._consumed = count
                yield batch
        self._consumed = None

    def is_at_end(self) -> bool:
        return (self._consumed or 0) == self._sampler.remaining

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch, consumed=self._consumed)

    def state_dict(self) -> State:
        return self._sampler.state_dict(consumed=self._consumed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)
        self._consumed = None


def _calling_loader(sampler: TokenBatchSampler) -> DataLoader[Any] | None:
    """The `DataLoader` that is starting a pass over this sampler, if one is.

    PyTorch tells a batch sampler nothing of the data set, so the call stack is the only way to it.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "__iter__" else None
        if isinstance(caller, DataLoader) and caller.batch_sampler is sampler:
            return caller
    return None


def _check_options(options: Mapping[str, Any]) -> None:
    if name := next((name for name in _RENAMED if name in options), None):
        raise ValueError(
            f"TokenBatchSampler does not take {name}={options[name]!r}. Use {_RENAMED[name]}."
        )
    refused = [name for name in ("num_epochs", "num_steps", "row_multiple") if name in options]
    if options.get("too_long") == "split":
        refused.append("too_long='split'")
    if refused:
        raise ValueError(
            f"TokenBatchSampler gives whole examples, one epoch a pass, and does not take "
            f"{refused[0]}. For that, use agnoload.bucket, Batches and loader."
        )

"""Token-budget batches for people who keep their own `Dataset` and `collate_fn`."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, NoReturn

from agnoload.adapters.call_stack import callers
from agnoload.adapters.meter import Meter
from agnoload.adapters.reading import Facts
from agnoload.adapters.torch.loading import LONGEST_PEEK, Loader, Pass, Passes
from agnoload.adapters.torch.old_checkpoints import as_in_checkpoint
from agnoload.adapters.torch.ranks import Group, Ranks, world
from agnoload.batching.identity import Identities
from agnoload.core.checks import PerFeature, flag, whole_number
from agnoload.core.extras import needs_extra
from agnoload.core.source import Source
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
from agnoload.planning.state import State, notes_of, with_notes

with needs_extra("torch"):
    from torch.utils.data import DataLoader, Sampler

# Options of PyTorch's own samplers, and what takes their place.
_RENAMED = {"batch_size": "max_rows", "drop_last": "remainder='drop'", "num_replicas": "world_size"}
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
# A loop may take each of its batches as next(iter(loader)), so only a few peeks are without effect.
_MOST_PEEKS = 4


@dataclass(eq=False)
class _Progress:
    """How far one pass has come.

    Attributes:
        size: its batches.
        asked: how often a batch has been asked for, also after the last.
        ahead: how many more a `DataLoader` asks for than the loop has had.
        in_order: whether those are the latest.
        wrapper: Accelerate's loader, which reads one batch more and says when it gives the last.
    """

    size: int
    asked: int = 0
    ahead: int = 0
    in_order: bool = True
    wrapper: weakref.ref[Any] | None = None

    @classmethod
    def under(cls, loaders: list[DataLoader[Any]], size: int) -> "_Progress":
        progress = cls(size)
        for loader in loaders[:1]:
            progress.ahead = loader.num_workers * (loader.prefetch_factor or 0)
            progress.in_order = getattr(loader, "in_order", True) or not loader.num_workers
        for loader in loaders[1:]:
            if hasattr(loader, "end_of_dataloader"):
                progress.wrapper = weakref.ref(loader)
        return progress

    @property
    def handed_out(self) -> int:
        return min(self.asked, self.size)

    @property
    def taken(self) -> int:
        """The batches that the loop has had."""
        count = self.asked - self.ahead
        if self.wrapper and not getattr(self.wrapper(), "end_of_dataloader", True):
            count -= 1
        return min(max(count, 0), self.size)

    @property
    def is_over(self) -> bool:
        """Whether the loop has asked for more than there was, or may have."""
        return self.asked > self.size and self.taken == self.size

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "wrapper": None}


class TokenBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold examples of like length, under a budget for each rank.

    One pass over it is one epoch: every example once, in as many batches on every rank, none of
    them empty. Each pass has a new order, whether or not `set_epoch` is called. A look at one batch
    is no pass.

    Args:
        lengths: tokens per example, `{feature: tokens per example}`, or a `mix`. The ids of a
            mixture count through its sources, as those of a `ConcatDataset` do. Its epoch is about
            as large as all its sources together, and each source goes on where the last epoch left
            it.
        max_tokens: the most examples times longest length in one rank's batch, for each feature.
        max_rows: the most examples in one rank's batch.
        shared_budget: the features share `max_tokens`, for a model that stacks them into one batch,
            as DPO does. It then bounds features times examples times the longest of them all.
            Limits on length, a mixture's shares and the report count each example's longest
            feature.
        group: the data-parallel ranks, as for `loader`. By default they are all ranks.
        rank: with `world_size`, sets the place of this process in place of `group`.
        world_size: the number of data-parallel ranks.
        accept_other_data: as for `Batches`. A state names the data set if that is a source or a
            list, and otherwise only its lengths.
        **options: for `agnoload.bucket`, such as `seed`, `shuffle`, `max_length` and `too_long`.
            `max_shapes` is None by default. With `too_long="truncate"`, your `collate_fn` does the
            cutting.

    Examples:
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
        accept_other_data: bool = False,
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
        self._accepts_other_data = flag("accept_other_data", accept_other_data)
        self._dataset: object = None
        self._identities: Identities | None = None
        self._saved_data: list[str] | None = None  # None until a state has been loaded
        self._peeks, self._last_taken = 0, 0
        self._go_to(EpochStart.of(RankEpochs(request), 0), "built")

    def _go_to(self, start: EpochStart, how: Literal["built", "set", "loaded", "implicit"]) -> None:
        self._start, self._whole, self._how = start, start.whole, how
        self._progress: _Progress | None = None  # until the pass has started
        self._is_past = False  # whether set_epoch has chosen an epoch before that of a loaded state

    def __len__(self) -> int:
        """The batches of a whole epoch, on every rank."""
        return self._whole.num_steps

    def __iter__(self) -> Iterator[list[int]]:
        loaders = self._calling_loaders()
        for loader in loaders[:1]:
            self._check_data(loader.dataset)
        # DataLoader makes iterators that it never uses, so only a first batch starts a pass.
        if self._progress is not None:
            self._after_pass(self._progress)
        if self._ranks.check_is_due:
            self._check_ranks()
        return _Batches(self, _Progress.under(loaders, self.remaining))

    def _calling_loaders(self) -> list[DataLoader[Any]]:
        """The `DataLoader` that is starting a pass over this sampler, and any that wrap it."""
        found = (f.f_locals.get("self") for f in callers() if f.f_code.co_name == "__iter__")
        return [c for c in found if isinstance(c, DataLoader) and c.batch_sampler is self]

    def _was_peek(self, progress: _Progress) -> bool:
        most = LONGEST_PEEK if self._how == "loaded" else 1
        is_unfinished = progress.taken < progress.size or (progress.size == 1 == progress.asked)
        return is_unfinished and progress.taken <= most

    def _after_pass(self, progress: _Progress) -> None:
        """Go on to the next epoch, unless the loop has only peeked at this one."""
        if self._was_peek(progress) and self._peeks < _MOST_PEEKS:
            self._progress, self._peeks = None, self._peeks + 1
            return
        if self._ranks.cannot_meet and progress.taken < progress.size:
            raise ValueError(
                f"Rank {self.rank} left epoch {self._start.epoch} early. Under MPI or torch_xla, "
                "it cannot check that all ranks did the same. Call set_epoch before every pass."
            )
        self._peeks, self._last_taken = self._peeks * self._was_peek(progress), progress.taken
        self._go_to(EpochStart.of(self._whole, self._start.epoch + 1), "implicit")

    def _begin(self, progress: _Progress) -> None:
        if self._is_past:
            self._is_past = False
            return
        self._ranks.meet(self._place, self._last_taken if self._how == "implicit" else None)
        self._progress = progress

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
        if self._identities and not self._accepts_other_data:
            facts = {**facts, **self._identities.facts()}
        self._ranks.check_start(facts, (self.rank, self.world_size))

    def _check_data(self, dataset: Any) -> None:
        if hasattr(dataset, "__len__") and len(dataset) != self._whole.plan.num_examples:
            raise ValueError(
                f"The data set has {len(dataset):,} examples, but the sampler was given "
                f"{self._whole.plan.num_examples:,} lengths. Pass one length for each example."
            )
        # Any other data set may be slow or random, and its items can be anything.
        if dataset is not self._dataset and isinstance(dataset, Source | list | tuple):
            self._dataset, self._identities = dataset, Identities([dataset], [None], ())
        self._check_saved(self._saved_data)

    def _check_saved(self, data: list[str] | None) -> None:
        if self._identities and data and not self._accepts_other_data:
            self._identities.check(data, "TokenBatchSampler")

    def report(self) -> Report:
        """What one epoch holds on all ranks together, and what it drops or cuts. It prints well."""
        return self._whole.report()

    @property
    def remaining(self) -> int:
        """The batches of the present pass. After `load_state_dict`, that is not `len()`."""
        return 0 if self._is_past else self._start.remaining

    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None:
        """Make the next pass this epoch, or what a state just loaded has left of it.

        `consumed` is how far the loop came in the pass before, as in `state_dict`.
        """
        epoch, start = whole_number("epoch", epoch, 0, NUM_EPOCHS - 1), self._start
        # Fabric passes the number of passes since the program started, which is no epoch.
        if self._saved_data is not None and any(callers(*_FABRIC)):
            return
        progress, taken = self._progress, self._taken(consumed)
        is_unread = progress is None or self._was_peek(progress)
        if is_unread and (epoch == start.epoch or (self._how == "loaded" and epoch < start.epoch)):
            self._go_to(start, "loaded" if self._how == "loaded" else "set")
            self._is_past = epoch < start.epoch
            if self._is_past:
                warnings.warn(
                    f"The state just loaded is in epoch {start.epoch}, so epoch {epoch} is done "
                    "and its pass is empty. To skip it, start the loop at the state's epoch.",
                    stacklevel=2,
                )
            return
        if start.earlier and not is_unread and taken < start.remaining:
            raise ValueError(
                f"Epoch {start.epoch} changed its number of ranks and was left "
                f"{start.remaining - taken} batches early, which would be missed. Run it until the "
                "loader ends, not for len(loader) batches, or resume on the ranks that it had."
            )
        self._go_to(EpochStart.of(self._whole, epoch), "set")

    def _taken(self, consumed: int | None) -> int:
        if self._progress is None:
            return 0
        if consumed is None:
            return self._progress.taken
        return whole_number("consumed", consumed, 0, self._progress.handed_out)

    def state_dict(self, *, consumed: int | None = None) -> State:
        """The position after the last batch that the loop has had, as plain JSON.

        It is the same on all ranks, however far a `DataLoader`'s workers have read ahead. If a
        prefetcher of your own lies in between, pass the loop's count in this pass as `consumed`.
        """
        start, progress, taken = self._start, self._progress, self._taken(consumed)
        is_over = False
        if progress is not None and consumed is None:
            is_over = progress.is_over
            if any(callers("torchdata.")):  # It keeps this state along with the batch it asked for.
                taken, is_over = progress.handed_out, progress.asked > progress.size
            elif not (progress.in_order or is_over):
                raise ValueError(
                    "With in_order=False, no state can say which batches the loop has had. Leave "
                    "it out, or save only between epochs."
                )
        if is_over:
            start, taken = EpochStart.of(self._whole, start.epoch + 1), 0
        state = start.state(start.step + taken)
        data = list(map(str, self._identities.each)) if self._identities else self._saved_data
        return as_in_checkpoint({**state, "plan": with_notes(state["plan"], data=data)})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass at `state`. Passes of the epochs before it are empty.

        The place survives a look at up to four batches, and `set_epoch` of its own epoch. On
        another number of ranks, the examples that the epoch has left are planned anew, into
        `remaining` batches, and leaving that epoch early is refused. Inside torchdata's
        `StatefulDataLoader`, the number of workers must stay the same.

        Raises:
            ValueError: if the state is of other data or options, or leaves too few examples to give
                every rank a batch. With `remainder="drop"`, the latter ends the epoch.
        """
        start = EpochStart.resume(self._whole, state)
        self._check_saved(data := notes_of(start.origin).get("data", []))
        self._saved_data, self._peeks = data, 0
        self._go_to(start, "loaded")
        self._ranks.reset()

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """Like `DataLoader(dataset, batch_sampler=self, **options)`, but it returns a `Loader`.

        That has `state_dict` and `stats`, and Accelerate and Lightning do not shard it again.
        """
        self._check_data(dataset)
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


class _Batches(Iterator[list[int]]):
    """One pass. Unlike a generator, it can count what it is asked for after its end."""

    def __init__(self, sampler: TokenBatchSampler, progress: _Progress) -> None:
        self._sampler, self._start, self._progress = sampler, sampler._start, progress

    def __next__(self) -> list[int]:
        sampler, start, progress = self._sampler, self._start, self._progress
        if not (number := progress.asked):
            sampler._begin(progress)
        progress.asked += 1
        if progress.asked == max(progress.size, 1) and sampler._progress is progress:
            sampler._ranks.end_pass()
        if start.epochs is None or number >= progress.size:
            raise StopIteration
        indices = start.epochs.batch(start.epoch, start.step + number, sampler.rank)
        return list(indices.tolist())


class _EpochPasses(Passes):
    """A sampler's passes, with a count of the batches that the loop has had."""

    def __init__(self, sampler: TokenBatchSampler) -> None:
        self._sampler, self.meter = sampler, Meter()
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
            began = perf_counter()
            for count, batch in enumerate(batches, 1):
                self._consumed = count
                if not loader.num_workers:  # Workers that run the user's code report no time.
                    self.meter.read_seconds += perf_counter() - began
                yield batch
                began = perf_counter()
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

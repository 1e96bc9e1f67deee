"""Token-budget batches for people who keep their own `Dataset` and `collate_fn`."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NoReturn

from agnoload.checks import PerFeature, whole_number
from agnoload.extras import needs_extra
from agnoload.planning.inputs.lengths import LengthsLike
from agnoload.planning.inputs.mixture import Mixture
from agnoload.ragged import Ints

with needs_extra("torch"):
    from torch.utils.data import Sampler

from agnoload.adapters.torch.data_loader import CollatingLoader, Loader
from agnoload.adapters.torch.ranks import Group, check_ranks, checked_group, shard_in, world
from agnoload.planning.rank_epochs import NUM_EPOCHS, Epochs, times

_STATE_KEYS = {"epoch", "stints", "plan"}
# Options of PyTorch's own samplers, and what takes their place.
_RENAMED = {"batch_size": "max_rows", "drop_last": "remainder='drop'", "num_replicas": "world_size"}


class TokenBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold examples of like length, under a budget for each rank.

    One pass is one epoch: every example once, in as many batches on every rank, none of them empty.
    Each pass has a new order, whether or not `set_epoch` is called.

    Args:
        lengths: tokens per example, or `{feature: tokens per example}`.
        max_tokens: the most examples times longest length in one rank's batch, for each feature.
        max_rows: the most examples in one rank's batch.
        group: the data-parallel ranks; by default all. See `loader`.
        rank: with `world_size`, to set the place of this process by hand.
        options: for `agnoload.bucket`, such as `seed`, `shuffle`, `max_length` and `too_long`.
            `max_shapes` is None by default.

    >>> list(TokenBatchSampler([3, 9, 4, 10, 3, 4], max_tokens=20, max_shapes=2, shuffle=False))
    [[0, 2, 4, 5], [1, 3]]
    """

    def __init__(
        self,
        lengths: LengthsLike,
        *,
        max_tokens: PerFeature,
        max_rows: int | None = None,
        group: Group = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        _check_options(lengths, options)
        self._group, self._found = checked_group(group), rank is None and world_size is None
        found_rank, found_size = shard_in(group)
        self.world_size = whole_number(
            "world_size", found_size if world_size is None else world_size
        )
        if rank is None and self.world_size != found_size:
            raise ValueError(f"world_size={world_size} is not that of the group. Pass rank too.")
        self.rank = whole_number(
            "rank", found_rank if rank is None else rank, 0, self.world_size - 1
        )
        self._lengths, self._options = lengths, {"max_shapes": None, **options}
        self._max_tokens = times(max_tokens, 1)
        self._max_rows = None if max_rows is None else whole_number("max_rows", max_rows)
        self._whole = self._epochs(self._stint(0))
        self._checked_ranks = 0
        self._begin(0)

    def _epochs(self, stint: Mapping[str, Any], ids: Ints | None = None) -> Epochs:
        budget = stint["world_size"], stint["max_tokens"], self._max_rows
        return Epochs(self._lengths, *budget, self._options, ids)

    def _begin(self, epoch: int) -> None:
        self._epoch, self._first, self._position = epoch, 0, 0
        self._started = self._finished = False
        # An epoch that changed its number of ranks goes on under a plan of the examples left.
        self._current: Epochs | None = self._whole
        self._earlier: list[dict[str, Any]] = []
        self._origin = self._whole.plan.state(0)

    def __len__(self) -> int:
        """The batches of a whole epoch, on every rank."""
        return self._whole.num_steps

    def __iter__(self) -> Iterator[list[int]]:
        # DataLoader makes iterators that it never uses, so only a first batch starts a pass.
        if self._started:
            self._begin(self._epoch + 1)
        # A look at one batch before the ranks have started must not stand for the check.
        if self._checked_ranks < world()[1]:
            self._check_ranks()
        return self._pass()

    def _pass(self) -> Iterator[list[int]]:
        self._started = True
        if (current := self._current) is not None:
            epoch = self._epoch
            for step in range(self._first, current.num_steps):
                self._position = step + 1
                yield current.batch(epoch, step, self.rank).tolist()
        self._finished = True

    def _check_ranks(self) -> None:
        if self._found and (size := shard_in(self._group)[1]) != self.world_size:
            raise ValueError(
                f"This sampler was built for {self.world_size} rank(s), but now there are {size}. "
                "Build it after init_process_group or Accelerator(); in Lightning, in "
                "train_dataloader. To read on one rank alone, pass group='self'."
            )
        facts = {
            "the fingerprint": self._whole.plan.fingerprint,
            "the epoch": self._epoch,
            "the start step": self._first,
        }
        # One rank of one, asked for by hand, is a process that means to read alone.
        alone = not self._found and self.world_size == 1
        check_ranks("self" if alone else self._group, facts, (self.rank, self.world_size))
        self._checked_ranks = world()[1]

    def _remaining(self) -> int:
        return 0 if self._current is None else self._current.num_steps - self._first

    def _shard_index(self) -> int:
        return self.rank

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A state just loaded for the same epoch keeps its place."""
        self._set_epoch(epoch, None)

    def _set_epoch(self, epoch: int, consumed: int | None) -> None:
        epoch = whole_number("epoch", epoch, 0, NUM_EPOCHS - 1)
        if self._started or epoch != self._epoch:
            if consumed is None or not self._started:
                consumed = self._position - self._first
            if self._earlier and (left := self._remaining() - consumed):
                warnings.warn(
                    f"Epoch {self._epoch} changed its number of ranks and was left {left} batches "
                    "early. Run it until the loader ends, not for len(loader) batches.",
                    stacklevel=2,
                )
            self._begin(epoch)

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """The position after `consumed` batches of this pass, as plain JSON, the same on all ranks.

        By default that is all batches handed out, which is right without workers and inside a
        `StatefulDataLoader`. The workers of a plain `DataLoader` take batches ahead of the loop, so
        there pass the loop's own count, or use `loader`.
        """
        position = self._position
        if consumed is not None and self._started:
            position = self._first + whole_number("consumed", consumed, 0, position - self._first)
        elif self._finished:
            stint = self._stint(0)
            return {"epoch": self._epoch + 1, "stints": [stint], "plan": self._whole.plan.state(0)}
        stints = [*self._earlier, self._stint(position)]
        return copy.deepcopy({"epoch": self._epoch, "stints": stints, "plan": self._origin})

    def _stint(self, steps: int) -> dict[str, Any]:
        """A part of an epoch that ran on one number of ranks."""
        return {"world_size": self.world_size, "max_tokens": self._max_tokens, "steps": steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass at `state`. Raises ValueError if it is of other data or options.

        On another number of ranks, the examples that the epoch has left are planned anew.
        """
        if not isinstance(state, Mapping) or not set(state) >= _STATE_KEYS or not state["stints"]:
            raise ValueError("This is not a sampler's state. Pass what its state_dict returned.")
        epoch = whole_number("epoch", state["epoch"], 0, NUM_EPOCHS - 1)
        stints = copy.deepcopy(list(state["stints"]))
        if stints[-1]["world_size"] != self.world_size:
            stints.append(self._stint(0))
        elif stints[-1]["max_tokens"] != self._max_tokens:
            raise ValueError(
                f"The state belongs to another sampler: max_tokens was {stints[-1]['max_tokens']}, "
                f"and is now {self._max_tokens}. Build the sampler as the run first did."
            )
        current = self._follow(stints, epoch, state["plan"])
        position = whole_number(
            "steps", stints[-1]["steps"], 0, current.num_steps if current else 0
        )
        self._begin(epoch)
        self._current, self._earlier = current, stints[:-1]
        self._first = self._position = position
        self._origin, self._checked_ranks = copy.deepcopy(dict(state["plan"])), 0

    def _follow(self, stints: list[dict[str, Any]], epoch: int, origin: Any) -> Epochs | None:
        """What the last stint reads, if any example is left for it."""
        current = self._whole if len(stints) == 1 else self._epochs(stints[0])
        current.plan.resume(origin)
        for done, stint in pairwise(stints):
            if done["steps"] >= current.num_steps:
                return None
            try:
                current = self._epochs(stint, current.examples_from(epoch, done["steps"]))
            except ValueError as error:
                if self._options.get("remainder") == "drop":
                    return None  # too few are left to fill a step
                error.add_note(f"Or finish epoch {epoch} on {done['world_size']} ranks first.")
                raise
        return current

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """`DataLoader(dataset, batch_sampler=self, **options)`, with two things more: its
        `state_dict` is that of the batch consumed, and Accelerate and Lightning leave it whole.
        """
        if hasattr(dataset, "__len__") and len(dataset) != self._whole.plan.num_examples:
            raise ValueError(
                f"The data set has {len(dataset):,} examples, but the sampler was given "
                f"{self._whole.plan.num_examples:,} lengths. Pass one length for each example."
            )
        return CollatingLoader._over(dataset, self, options)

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


def _check_options(lengths: Any, options: Mapping[str, Any]) -> None:
    if name := next((name for name in _RENAMED if name in options), None):
        raise ValueError(
            f"TokenBatchSampler does not take {name}={options[name]!r}. Use {_RENAMED[name]}."
        )
    refused = [name for name in ("num_epochs", "num_steps", "row_multiple") if name in options]
    if options.get("too_long") == "split":
        refused.append("too_long='split'")
    if isinstance(lengths, Mixture):
        refused.append("a mixture")
    if refused:
        raise ValueError(
            f"TokenBatchSampler gives whole examples, one epoch a pass, and does not take "
            f"{refused[0]}. For that, use agnoload.bucket, Batches and loader."
        )

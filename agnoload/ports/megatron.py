"""The pretraining batch samplers of Megatron and apex, for a torch DataLoader's `batch_sampler`."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from agnoload.core.checks import flag, whole_number
from agnoload.core.ragged import ceil_div
from agnoload.planning.ordering.hashing import keys_for, permute

_SAMPLER_TAG = 4


def _taking_megatron_lm_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Let a constructor with apex's arguments be called as Megatron-LM calls its own.

    Megatron-LM says `micro_batch_size`. Its random sampler also takes the data set as its first
    argument and `data_sharding` as its last, and leaves each epoch's remainder out.
    """

    @functools.wraps(init)
    def translated(self: Any, *args: Any, **options: Any) -> None:
        first = args[0] if args else None
        has_dataset = hasattr(first, "__len__") and getattr(first, "ndim", 1) > 0
        if hasattr(self, "dataset") and (has_dataset or "dataset" in options):
            self.dataset = first if has_dataset else options.pop("dataset")
            args, sharding = args[has_dataset:][:5], args[has_dataset:][5:]
            options.setdefault("carry", False)
            if options.pop("data_sharding", any(sharding)):
                warnings.warn(
                    "data_sharding=True has no effect: ranks take parts of one global shuffle, "
                    "not a range of the data set each. Pass False.",
                    stacklevel=2,
                )
        if "micro_batch_size" in options:
            if "local_minibatch_size" in options:
                raise ValueError("micro_batch_size is local_minibatch_size. Pass one of them.")
            options["local_minibatch_size"] = options.pop("micro_batch_size")
        init(self, *args, **options)

    return translated


class MegatronPretrainingSampler:
    """Yields this rank's part of each global batch, in data set order.

    Ranks get disjoint parts, none of them empty. `len()` counts batches, not samples.

    Args:
        total_samples: the size of the data set.
        consumed_samples: the samples that all ranks have trained on. It resumes on any number of
            ranks. Count it in the training loop, since a `DataLoader` with workers runs the sampler
            ahead of the loop.
        local_minibatch_size: one rank's samples in a batch. It may be passed as Megatron-LM's
            `micro_batch_size`, and may be set during a run; with workers, that takes effect a few
            batches late.
        data_parallel_rank: this rank.
        data_parallel_size: the number of ranks.
        drop_last: with False, the last samples are dealt evenly, and if they are fewer than the
            ranks, the batch before leaves some of its own for them.

    >>> list(MegatronPretrainingSampler(9, 0, 2, 1, 2, drop_last=False))
    [[2, 3], [5, 6], [8]]
    """

    @_taking_megatron_lm_arguments
    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
    ) -> None:
        self.total_samples = whole_number("total_samples", total_samples, most=2**48)
        self.consumed_samples = whole_number("consumed_samples", consumed_samples, 0)
        self.data_parallel_size = whole_number("data_parallel_size", data_parallel_size)
        self.data_parallel_rank = whole_number(
            "data_parallel_rank", data_parallel_rank, 0, self.data_parallel_size - 1
        )
        self.drop_last = flag("drop_last", drop_last)
        self.local_minibatch_size = local_minibatch_size
        if self.consumed_samples > self._end():
            raise ValueError(
                f"consumed_samples={consumed_samples} is past total_samples={total_samples}. "
                "This sampler makes one pass: raise total_samples, or use the random sampler."
            )
        self._check_tail(self._end() - self.consumed_samples)

    @property
    def local_minibatch_size(self) -> int:
        return self._local_size

    @local_minibatch_size.setter
    def local_minibatch_size(self, size: int) -> None:
        size = whole_number("local_minibatch_size", size)
        if self.drop_last and size * self.data_parallel_size > self.total_samples:
            raise ValueError(
                f"local_minibatch_size={size} on {self.data_parallel_size} ranks is more than "
                f"total_samples={self.total_samples}. Lower it, or pass drop_last=False."
            )
        self._local_size = size

    @property
    def _global_size(self) -> int:
        return self._local_size * self.data_parallel_size

    micro_batch_size = local_minibatch_size
    local_minibatch_times_data_parallel_size = micro_batch_times_data_parallel_size = _global_size

    def get_start_end_idx(self) -> tuple[int, int]:
        """Where this rank's part lies in a full global batch."""
        start = self.data_parallel_rank * self._local_size
        return start, start + self._local_size

    def _end(self) -> int:
        return self.total_samples

    def _check_tail(self, left: int) -> None:
        ranks = self.data_parallel_size
        if not self.drop_last and left % ranks and (left < ranks or self._local_size == 1):
            raise ValueError(
                f"{left} samples are left, which in batches of {self._local_size} would leave some "
                f"of the {ranks} ranks with none. Pass drop_last=True, or use agnoload.fixed, "
                "which makes up steps with filler rows."
            )

    def __len__(self) -> int:
        """The batches that an iteration would yield, at the present batch size."""
        left = self._end() - self.consumed_samples
        return left // self._global_size if self.drop_last else ceil_div(left, self._global_size)

    def _parts(self) -> Iterator[tuple[range, int]]:
        """This rank's places in the order of samples, and where the global batch ends."""
        position, end, ranks = self.consumed_samples, self._end(), self.data_parallel_size
        while (left := end - position) >= (self._global_size if self.drop_last else 1):
            self._check_tail(left)
            size = min(self._global_size, left)
            if not self.drop_last and 0 < left - size < ranks:
                size = left - ranks
            first, last = (position + size * (self.data_parallel_rank + k) // ranks for k in (0, 1))
            position += size
            yield range(first, last), position

    def __iter__(self) -> Iterator[list[int]]:
        return (list(places) for places, _ in self._parts())


class MegatronPretrainingRandomSampler(MegatronPretrainingSampler):
    """The same in a global shuffle that is new in each epoch, and is not Megatron's own order.

    One iteration runs to the end of an epoch, and moves `consumed_samples` on. It also takes
    Megatron-LM's arguments, with `dataset` first and `data_sharding` last. `data_sharding=True` has
    no effect, and warns.

    Args:
        total_samples: the size of the data set.
        consumed_samples: the samples that all ranks have trained on.
        local_minibatch_size: one rank's samples in a batch.
        data_parallel_rank: this rank.
        data_parallel_size: the number of ranks.
        drop_last: give only full batches.
        seed: selects the order.
        carry: with `drop_last`, samples that do not fill a batch open the next iteration. So none
            is lost, and `consumed_samples` means the same place at every batch size. With False,
            the default when `dataset` is given, each epoch leaves them out and `consumed_samples`
            counts as in apex and Megatron-LM. It then resumes only at the same global batch size.

    Attributes:
        epoch: that of the latest iteration. It is passed to the `set_epoch` of a `dataset`.
        last_batch_size: the samples of an epoch that do not fill a batch.

    >>> len(MegatronPretrainingRandomSampler(1000, 3 * 960, 64, 0, 1, carry=False))
    15
    """

    dataset: Any = None

    @_taking_megatron_lm_arguments
    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
        *,
        seed: int = 0,
        carry: bool = True,
    ) -> None:
        self._left_out = 0
        self.seed = whole_number("seed", seed, 0, 2**64 - 1)
        place = (data_parallel_rank, data_parallel_size)
        super().__init__(total_samples, consumed_samples, local_minibatch_size, *place, drop_last)
        self.last_batch_size = self.total_samples % self._global_size
        if self.drop_last and not flag("carry", carry):
            self._left_out = self.last_batch_size
        self.epoch = self._end() // self._epoch_size - 1

    @property
    def _epoch_size(self) -> int:
        return self.total_samples - self._left_out

    def _end(self) -> int:
        reach = self.consumed_samples + (self._global_size if self.drop_last else 1)
        return ceil_div(reach, self._epoch_size) * self._epoch_size

    def __iter__(self) -> Iterator[list[int]]:
        self.epoch = self._end() // self._epoch_size - 1
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        size = np.array([self.total_samples])
        for places, end in self._parts():
            self.consumed_samples = end
            epochs, slots = np.divmod(np.arange(places.start, places.stop), self._epoch_size)
            yield permute(slots, size, keys_for(self.seed, _SAMPLER_TAG, epochs)).tolist()

"""What a loader reads, and the stand-in for it that trainers find as the loader's sampler."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Protocol

from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    from torch.utils.data import BatchSampler, DistributedSampler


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

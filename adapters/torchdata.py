"""Batches as torchdata's `StatefulDataLoader`, for trainers that ask for that class."""

from collections.abc import Callable
from typing import Any

from agnoload.adapters.torch.data_loader import Loader
from agnoload.adapters.torch.order import StepOrder
from agnoload.adapters.torch.ranks import Group
from agnoload.adapters.torch.steps import Steps
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra

with needs_extra("torchdata"):
    from torchdata.stateful_dataloader import StatefulDataLoader

__all__ = ["loader"]


class StatefulLoader(Loader, StatefulDataLoader):  # type: ignore[misc]
    """Its state is the plan's, since torchdata's own is tied to the number of workers."""


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    transform: Callable[[Batch], Any] | None = None,
    group: Group = None,
    **options: Any,
) -> StatefulLoader:
    """As `agnoload.adapters.torch.loader`, with `options` for `StatefulDataLoader`."""
    order = StepOrder(Steps(batches, transform), start_step, group)
    return StatefulLoader.over(order.steps, order, order.most_rows, options)

"""Batches as torchdata's `StatefulDataLoader`, for trainers that ask for that class."""

from typing import Any

from agnoload.adapters.torch.loading import Loader
from agnoload.adapters.torch.ranks import Group
from agnoload.adapters.torch.steps import StepFormat, Transform, loader_of
from agnoload.batching.batches import Batches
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
    transform: Transform | None = None,
    group: Group = None,
    microbatches: int | None = None,
    packed_context: bool = False,
    **options: Any,
) -> StatefulLoader:
    """A `StatefulDataLoader`, for code that needs torchdata's class.

    Its arguments and its state are those of `agnoload.adapters.torch.loader`, and `options` go to
    `StatefulDataLoader`.
    """
    form = StepFormat(transform, microbatches, packed_context)
    return loader_of(StatefulLoader, batches, start_step, form, group, options)

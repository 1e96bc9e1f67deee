"""Batches as a PyTorch `DataLoader`."""

from collections.abc import Callable, Iterator
from typing import Any

from agnoload.batching.batches import Batch, Batches
from agnoload.extras import needs_extra
from agnoload.planning.checks import whole_number

with needs_extra("torch"):
    import torch
    from torch.utils.data import DataLoader

from agnoload.adapters.torch_steps import Parcel, Steps, unchanged

__all__ = ["loader"]


class Loader(DataLoader[Any]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(Parcel.open, super().__iter__())


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    num_workers: int = 0,
    transform: Callable[[Batch], Any] | None = None,
    **options: Any,
) -> Loader:
    """The batches from `start_step` on, in order, as dicts of tensors.

    `transform` runs in the workers, on each batch of NumPy arrays. `options` go to `DataLoader`.
    """
    return Loader(
        Steps(batches, transform),
        batch_size=None,
        sampler=range(batches.check_start(start_step), len(batches)),
        collate_fn=unchanged,
        num_workers=whole_number("num_workers", num_workers, 0),
        generator=torch.Generator(),
        **options,
    )

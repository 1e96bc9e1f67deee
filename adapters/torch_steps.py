"""What a `DataLoader`'s workers read, and how it reaches the training process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.batching.batches import Batch, Batches
from agnoload.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch.utils._pytree import tree_map_only
    from torch.utils.data import Dataset


@dataclass
class Parcel:
    """One step on its way from a worker: as NumPy, which crosses several times faster."""

    number: int
    contents: Any

    def open(self) -> Any:
        """The contents, with tensors for arrays."""
        return _tensors(self.contents)

    def pin_memory(self) -> "Parcel":
        """Called by `DataLoader`, in its pinning thread."""
        pinned = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.open())
        return Parcel(self.number, pinned)


class Steps(Dataset[Parcel]):
    """A data set with one item a step."""

    def __init__(self, batches: Batches, transform: Callable[[Batch], Any] | None) -> None:
        self.batches, self.transform = batches, transform

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Parcel:
        try:
            batch = self.batches[number]
            return Parcel(number, batch if self.transform is None else self.transform(batch))
        except StopIteration as error:
            # Any loop above this would take it for the end of the data.
            raise RuntimeError(f"Reading step {number} raised {error!r}.") from error


def unchanged(parcel: Parcel) -> Parcel:
    return parcel


def _tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: _tensors(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        return tree_map_only(np.ndarray, _tensors, value)
    kind = value.dtype.kind
    if kind in "OSU":
        return value
    flags = value.flags
    if not (flags.writeable and flags.c_contiguous):
        value = value.copy()
    if kind == "V" and value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(value)
    except ValueError:  # a reversed axis of size 1 counts as contiguous, but torch refuses it
        return torch.from_numpy(value.copy())

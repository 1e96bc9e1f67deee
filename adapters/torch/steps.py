"""What a `DataLoader`'s workers read, and how it reaches the training process."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.adapters.prefetch import read_step, require_batches
from agnoload.adapters.torch.ranks import accelerate_peers
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch.utils._pytree import tree_map_only
    from torch.utils.data import Dataset

# NumPy's mark on types such as bfloat16 and the 8-bit floats, which torch takes only as raw bits.
_ADDED_TYPE = 2


@dataclass
class Parcel:
    """One step on its way from a worker: as NumPy, which crosses several times faster.

    `DataLoader` passes an object of a class that it does not know through as it is.
    """

    contents: Any

    def open(self) -> Any:
        """The contents, with tensors for arrays."""
        return _tensors(self.contents)

    def pin_memory(self) -> "Parcel":
        """Called by `DataLoader`, in its pinning thread."""
        return Parcel(tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.open()))


class Steps(Dataset[Parcel]):
    """A data set with one item a step."""

    def __init__(self, batches: Batches, transform: Callable[[Batch], Any] | None) -> None:
        require_batches(batches)
        if transform is not None and not callable(transform):
            raise ValueError(f"{transform=!r} is not callable. Pass a function of one batch.")
        self.batches, self.transform = batches, transform

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Parcel:
        batch = read_step(self.batches, number)
        try:
            return Parcel(batch if self.transform is None else self.transform(batch))
        except StopIteration as error:
            # Any loop above this would take it for the end of the data.
            raise RuntimeError(f"The transform raised {error!r} at step {number}.") from error


def check_context_parallelism(batches: Batches, *, is_prepared: bool) -> None:
    """Refuse packed rows where Accelerate would let their examples attend to each other.

    A loader that Accelerate has not prepared may feed an attention of the user's own, or a model
    that is meant to attend across documents, so it only warns.
    """
    if accelerate_peers()[1] == 1 or (batches.plan.outline.max_segments or 1) == 1:
        return
    problem = (
        "The rows hold several examples, but Accelerate's context parallelism drops the attention "
        "mask, so each example would attend to those before it. Plan with bucket, or set cp_size=1."
    )
    if is_prepared:
        raise ValueError(f"{problem} If that attention is meant, leave the loader out of prepare.")
    warnings.warn(problem, stacklevel=2)


def _tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: _tensors(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        return tree_map_only(np.ndarray, _tensors, value)
    if value.dtype.kind in "OSUTMm":
        return value
    flags = value.flags
    if not (flags.writeable and flags.c_contiguous):
        value = value.copy()
    if value.dtype.isbuiltin == _ADDED_TYPE and hasattr(torch, name := value.dtype.name):
        return _tensors(value.view(f"i{value.itemsize}")).view(getattr(torch, name))
    try:
        return torch.from_numpy(value)
    except ValueError:  # a reversed axis of size 1 counts as contiguous, but torch refuses it
        return torch.from_numpy(value.copy())

"""What `Accelerator.prepare` adds to a loader, apart from the sharding that ours has already."""

from collections.abc import Iterator
from typing import Any

from agnoload.extras import needs_extra

with needs_extra("accelerate"):
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.state import GradientState, PartialState
    from accelerate.utils import send_to_device


class _Progress(DataLoaderStateMixin):  # type: ignore[misc]
    """Tells `Accelerator.accumulate` of the last batch, on which it must step the optimiser."""

    def __init__(self) -> None:
        self.gradient_state = GradientState()


def as_prepared(batches: Iterator[Any], count: int) -> Iterator[Any]:
    progress, device = _Progress(), PartialState().device
    progress.begin()
    # No example is repeated to fill the last batch, so gather_for_metrics has none to cut off.
    progress.remainder = 0
    try:
        for number, batch in enumerate(batches, 1):
            progress.end_of_dataloader = number == count
            # Only copies to CUDA are known to be ordered with the kernels that use them.
            yield send_to_device(batch, device, non_blocking=device.type == "cuda")
    finally:
        progress.end()

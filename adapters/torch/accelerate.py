"""What `Accelerator.prepare` adds to a loader, apart from the sharding that ours has already."""

import importlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from agnoload.core.extras import needs_extra

with needs_extra("accelerate"):
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.state import GradientState, PartialState
    from accelerate.utils import send_to_device


class _Progress(DataLoaderStateMixin):  # type: ignore[misc]
    """Tells `Accelerator.accumulate` of the last batch, on which it must step the optimiser."""

    def __init__(self) -> None:
        self.gradient_state = GradientState()


def as_prepared(batches: Generator[Any, None, None], is_last: Callable[[], bool]) -> Iterator[Any]:
    """The batches on Accelerate's device. `is_last` tells of the one that was just taken."""
    progress, device = _Progress(), PartialState().device
    progress.begin()
    # No example is repeated to fill the last batch, so gather_for_metrics has none to cut off.
    progress.remainder = 0
    try:
        with closing(batches):
            for batch in batches:
                progress.end_of_dataloader = is_last()
                # Only copies to CUDA are known to be ordered with the kernels that use them.
                yield send_to_device(batch, device, non_blocking=device.type == "cuda")
                if device.type == "xla":
                    # XLA runs what a step has recorded only when it is told to.
                    importlib.import_module("torch_xla").sync()
    finally:
        progress.end()

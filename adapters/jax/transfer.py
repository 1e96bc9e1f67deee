"""Reading a process's steps and moving them to its devices, ahead of the training loop."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from agnoload.adapters.jax.placement import Placement, Tree
from agnoload.adapters.prefetch import prefetched, read_step
from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra

with needs_extra("jax"):
    import jax
    import jax.experimental

Pipeline = Callable[[Batches, int], Iterable[Tree]]

# Before JAX 0.8, this context manager was in jax.experimental.
enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


def placed_steps(
    placement: Placement, start_step: int, pipeline: Pipeline | None, num_threads: int, depth: int
) -> Generator[Tree, None, None]:
    """The steps from `start_step` on, with up to `depth` of them waiting on the devices."""
    numbers = range(start_step, len(placement.batches))
    local: Iterable[Tree]
    if pipeline is None:
        read = functools.partial(read_step, placement.batches)
        # A single reader needs no thread beside the one that transfers.
        readers = num_threads if num_threads > 1 and depth else 0
        local = prefetched(read, numbers, num_threads=readers, depth=readers)
    else:
        local = pipeline(placement.batches, start_step)
    return _transferred(_in_order(iter(local), numbers), numbers, placement, depth)


def _in_order(local: Iterator[Tree], numbers: range) -> Generator[Tree, None, None]:
    """The pipeline's batches, each checked to be the step that is due, if it says which it is.

    A pipeline that skipped a step would join rows of different steps, or leave a host waiting.
    """
    advice = "A pipeline must give one batch for each step from start_step on, in order."
    try:
        for number in numbers:
            batch = next(local, None)
            if batch is None:
                raise ValueError(f"The pipeline gave nothing for step {number}. {advice}")
            given: Any = batch.get("step", number) if isinstance(batch, Mapping) else number
            if getattr(given, "ndim", 0):
                raise ValueError(
                    f"The pipeline gave 'step' with shape {given.shape}, so it has stacked its "
                    "batch. Keep rows on the first axis, and pass microbatches= to the loader."
                )
            if given != number:
                raise ValueError(f"The pipeline gave step {given} for step {number}. {advice}")
            yield batch
    finally:
        if hasattr(local, "close"):
            local.close()


def _transferred(
    local: Generator[Tree, None, None], numbers: range, placement: Placement, depth: int
) -> Generator[Tree, None, None]:
    """One thread reads and transfers, in order, while the devices run an earlier step.

    `jax.enable_x64` holds for one thread only, so the thread copies the setting of the loop. A
    batch that was placed before the loop changed the setting is placed again.
    """
    x64 = _has_x64()

    def place(number: int) -> tuple[Tree, Any, Tree]:
        batch, setting, arrays = next(local), x64, None
        # The loop tries a batch that is refused once more, under its own setting, and then raises.
        with enable_x64(setting), contextlib.suppress(ValueError):
            arrays = placement.put(batch)
        return batch, setting, arrays

    ahead = prefetched(place, numbers, num_threads=1, depth=depth, finish=local.close)
    with contextlib.closing(ahead):
        for batch, setting, arrays in ahead:
            x64 = _has_x64()
            yield arrays if arrays is not None and setting == x64 else placement.put(batch)


def _has_x64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(float).itemsize == 8)

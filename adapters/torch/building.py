"""The `loader` function, which puts a `DataLoader` together from batches."""

from collections.abc import Callable
from typing import Any

from agnoload.adapters.torch.data_loader import Loader
from agnoload.adapters.torch.order import StepOrder
from agnoload.adapters.torch.ranks import Group
from agnoload.adapters.torch.steps import Steps
from agnoload.batching.batches import Batch, Batches


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    num_workers: int = 0,
    transform: Callable[[Batch], Any] | None = None,
    group: Group = None,
    **options: Any,
) -> Loader:
    """A `DataLoader` of the batches from `start_step` on, in order, as dicts of tensors.

    It has `state_dict` and `load_state_dict`, whose state is the plan's. Under `torch.distributed`
    its first pass checks that all ranks have the same plan and start, and shards that cover a step.

    Args:
        batches: this rank's shard, or with `group`, whole steps.
        start_step: the first step to read.
        num_workers: processes that read ahead.
        transform: runs in the workers on each batch of NumPy arrays. The arrays in its result,
            which may be nested, become tensors.
        group: the data-parallel ranks, among which whole steps are divided: `"world"`, a process
            group, a dimension of a `DeviceMesh`, or `"self"` for a rank that reads alone.
        options: for `DataLoader`, such as `pin_memory`, `persistent_workers`, `prefetch_factor`
            and `multiprocessing_context`.
    """
    order = StepOrder(Steps(batches, transform), start_step, group)
    return Loader.over(order.steps, order, order.most_rows, {"num_workers": num_workers, **options})

"""Which ranks there are, and this process's place among those that share the steps."""

import importlib
import sys
from typing import Any, Literal, TypeAlias

from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Literal['world', 'self'] | None"


def checked_group(group: Any) -> Group:
    named = isinstance(group, str) and group in ("world", "self")
    if group is None or named or isinstance(group, dist.ProcessGroup | DeviceMesh):
        return group  # type: ignore[no-any-return]
    raise ValueError(
        f"group={group!r} names no ranks. Pass 'world', 'self', a process group that this rank "
        "belongs to, or the data-parallel dimension of a DeviceMesh, such as mesh['dp']."
    )


def is_distributed() -> bool:
    """Whether `torch.distributed` has been started, so that the ranks can talk to each other."""
    return dist.is_available() and dist.is_initialized()


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks.

    On XLA devices, Accelerate and Lightning run several ranks without `torch.distributed`. The
    answer then comes from Accelerate or from torch_xla, if the program has started one of them.
    """
    if is_distributed():
        return dist.get_rank(), dist.get_world_size()
    # Any other backend was one of torch.distributed, which the program has shut down since.
    state = accelerate_state()
    if state is not None and state.backend in (None, "xla") and state.num_processes > 1:
        return state.process_index, state.num_processes
    if (runtime := _xla_runtime()) is not None:
        return runtime.global_ordinal(), runtime.world_size()
    return 0, 1


def ranks_are_threads() -> bool:
    """Whether this process runs several ranks, as on TPU v2 and v3.

    Only a rank's own thread then knows which rank it is. One that reads ahead for it does not.
    """
    count_devices = getattr(_xla_runtime(), "addressable_device_count", None)
    return count_devices is not None and world()[1] > 1 and int(count_devices()) > 1


def _xla_runtime() -> Any:
    """`torch_xla.runtime`, or None if the program has not started it."""
    if (xla := sys.modules.get("torch_xla")) is None:
        return None
    # Asking for the rank would start the runtime, after which a launcher cannot spawn its ranks.
    # Should this private function go, we ask all the same, and the launcher's error says so.
    has_started = getattr(getattr(xla, "_XLAC", None), "_xla_runtime_is_initialized", None)
    if has_started is not None and not has_started():
        return None
    return getattr(xla, "runtime", None) or importlib.import_module("torch_xla.runtime")


def accelerate_state() -> Any:
    """Accelerate's record of the run, or None if the program has made no `Accelerator`."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def accelerate_peers() -> tuple[int, int]:
    """How many ranks Accelerate splits one model over, and how many it splits one row over."""
    config = getattr(accelerate_state(), "parallelism_config", None)
    return (1, 1) if config is None else (config.tp_size, config.cp_size)


def shard_in(group: Group) -> tuple[int, int]:
    """This rank's place in the group, and the group's size."""
    if isinstance(group, DeviceMesh):
        ranks = group.mesh.flatten().tolist()
        return ranks.index(dist.get_rank()), len(ranks)
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    return (0, 1) if group == "self" else world()

"""The check that all processes of a mesh are about to read the same steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agnoload.extras import needs_extra

with needs_extra("jax"):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

_REPORT_BYTES = 512


def require_agreement(report: str, sharding: NamedSharding) -> None:
    """Raise ValueError in every process of the mesh unless all give the same `report`."""
    processes: dict[str, list[int]] = {}
    for process, text in sorted(_gather(report, sharding).items()):
        processes.setdefault(text, []).append(process)
    if len(processes) > 1:
        lines = [
            f"  process {group[0]}{f' and {len(group) - 1} more' if group[1:] else ''}: {text}"
            for text, group in list(processes.items())[:8]
        ]
        raise ValueError(
            "The processes are not about to read the same steps:\n" + "\n".join(lines) + "\n"
            "Give all the same files in the same order, the same options and the same checkpoint."
        )


def report_failure(error: Exception, sharding: NamedSharding) -> None:
    """Tell the processes that wait in `require_agreement` why this one will not go on."""
    _gather(f"failed: {error}", sharding)


def _gather(report: str, sharding: NamedSharding) -> dict[int, str]:
    """Each process's report. Those outside the mesh are not asked."""
    if sharding.is_fully_addressable or not sharding.addressable_devices:
        return {}
    mesh, text = sharding.mesh, report.encode()[:_REPORT_BYTES].ljust(_REPORT_BYTES)
    row = np.frombuffer(text, np.uint8)[None]
    by_device = sharding.update(spec=PartitionSpec(mesh.axis_names))  # type: ignore[no-untyped-call]
    everywhere = sharding.update(spec=PartitionSpec())  # type: ignore[no-untyped-call]
    rows = jax.make_array_from_callback((mesh.size, _REPORT_BYTES), by_device, lambda _: row)
    gathered = np.asarray(jax.jit(_identity, out_shardings=everywhere)(rows).addressable_data(0))
    places: Mapping[Any, Any] = by_device.devices_indices_map(rows.shape)
    return {
        device.process_index: gathered[index].tobytes().decode(errors="replace").strip()
        for device, index in places.items()
    }


def _identity(rows: jax.Array) -> jax.Array:
    return rows

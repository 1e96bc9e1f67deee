"""The check that all processes of a mesh are about to read the same steps."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from agnoload.core.extras import needs_extra

with needs_extra("jax"):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

_REPORT_BYTES = 512


def require_agreement(report: str, sharding: NamedSharding) -> None:
    """Raise ValueError in every process of the mesh unless all give the same `report`."""
    if differences := _differences(report, sharding):
        raise ValueError(
            f"The processes are not about to read the same steps:\n{differences}\n"
            "Give all the same files in the same order, the same options and the same checkpoint."
        )


def warn_of_other_padding(pad_values: str, sharding: NamedSharding) -> None:
    """Warn in every process unless all pad alike. A loop that masks its padding is still right."""
    if differences := _differences(pad_values, sharding):
        warnings.warn(
            f"The processes pad with different values:\n{differences}\n"
            "Give all the same pad_value.",
            stacklevel=2,
        )


def _differences(report: str, sharding: NamedSharding) -> str:
    """A line for each report that some processes give, or nothing if all give the same."""
    processes: dict[str, list[int]] = {}
    for process, text in sorted(_gather(report, sharding).items()):
        processes.setdefault(text, []).append(process)
    lines = [
        f"  process {group[0]}{f' and {len(group) - 1} more' if group[1:] else ''}: {text}"
        for text, group in list(processes.items())[:8]
    ]
    return "\n".join(lines) if len(lines) > 1 else ""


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

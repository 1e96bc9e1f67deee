"""Batches as global `jax.Array`s, on any number of hosts."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from agnoload.adapters.jax.placement import Placement, check_ids_fit, require_sharding
from agnoload.adapters.prefetch import prefetched, read_step, require_batches
from agnoload.batching.batches import Batches
from agnoload.checks import whole_number
from agnoload.extras import needs_extra

with needs_extra("jax"):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

Arrays = dict[str, jax.Array]
Pipeline = Callable[[Batches, int], Iterable[Mapping[str, Any]]]

_REPORT_BYTES = 512
_END = object()


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    sharding: NamedSharding,
    pipeline: Pipeline | None = None,
    num_threads: int = 1,
    prefetch: int = 2,
) -> "Loader":
    """An iterator over the steps from `start_step` on, as dicts of global arrays.

    Every process of the mesh must make this call: they compare their plans and start steps, and
    all raise ValueError if any differs. Each then reads only the rows that its devices hold,
    whatever shard `batches` was built with.

    Args:
        batches: the run's batches.
        start_step: the first step to read.
        sharding: of the [rows, length] arrays. See `Placement` for the others.
        pipeline: `pipeline(local_batches, start_step)` gives this process's NumPy batches, one for
            each step and in order. `agnoload.adapters.grain.loader` is such a function.
        num_threads: threads that read, if there is no pipeline. More than one pays off for sources
            that wait on a disk or a network.
        prefetch: how many steps wait on the devices. With 0, each is read when it is asked for.
    """
    require_sharding(sharding)
    try:
        require_batches(batches)
        placement = Placement(batches, sharding)
        start_step = placement.batches.check_start(start_step)
        threads = whole_number("num_threads", num_threads, 0)
        depth = whole_number("prefetch", prefetch, 0)
        if pipeline is None:
            check_ids_fit(batches)
        elif not callable(pipeline):
            raise ValueError(
                f"pipeline={pipeline!r} is no function. Pass one that takes (batches, start_step), "
                "such as agnoload.adapters.grain.loader."
            )
    except ValueError as error:
        # The others are waiting to hear from this process.
        _gather(f"failed: {error}", sharding)
        raise
    _require_agreement(_gather(_describe_run(batches, start_step), sharding))

    numbers = range(start_step, len(batches))
    local: Iterable[Mapping[str, Any]]
    if pipeline is None:
        read = functools.partial(read_step, placement.batches)
        # A single reader needs no thread beside the one that transfers.
        readers = threads if threads > 1 and depth else 0
        local = prefetched(read, numbers, num_threads=readers, depth=readers)
    else:
        local = pipeline(placement.batches, start_step)
    placed = _placed(iter(local), numbers, placement)
    # One thread reads and transfers, in order, while the devices run an earlier step.
    ahead = prefetched(
        lambda _: next(placed), numbers, num_threads=1, depth=depth, finish=placed.close
    )
    return Loader(ahead, len(numbers))


class Loader(Iterator[Arrays]):
    """What `loader` returns. `len` is the number of steps that it had at the start."""

    def __init__(self, steps: Generator[Arrays, None, None], length: int) -> None:
        self._steps, self._length = steps, length
        self._error: BaseException | None = None

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> Arrays:
        if self._error is not None:
            # A generator that has raised would now look like the end of the data.
            raise RuntimeError(
                "This loader has failed. Build a new one, from the first step not yet trained on."
            ) from self._error
        try:
            return next(self._steps)
        except StopIteration:
            raise
        except BaseException as error:
            self._error = error
            raise

    def close(self) -> None:
        """Stop reading, and close the pipeline. Dropping the loader does the same."""
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _placed(
    local: Iterator[Any], numbers: range, placement: Placement
) -> Generator[Arrays, None, None]:
    """The pipeline's batches on the devices, each checked to be the step that is due.

    A pipeline that skipped a step would join rows of different steps, or leave a host waiting.
    """
    advice = "A pipeline must give one dict for each step from start_step on, in order."
    try:
        for number in numbers:
            batch = next(local, _END)
            if not isinstance(batch, Mapping):
                found = "nothing" if batch is _END else f"a {type(batch).__name__}"
                raise ValueError(f"The pipeline gave {found} for step {number}. {advice}")
            if (given := batch.get("step", number)) != number:
                raise ValueError(f"The pipeline gave step {given} for step {number}. {advice}")
            yield placement.put(batch)
    finally:
        if hasattr(local, "close"):
            local.close()


def _describe_run(batches: Batches, start_step: int) -> str:
    return (
        f"fingerprint {batches.plan.fingerprint}, {len(batches)} steps, start_step={start_step}, "
        f"features {batches.fingerprint}"
    )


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


def _require_agreement(reports: Mapping[int, str]) -> None:
    processes: dict[str, list[int]] = {}
    for process, report in sorted(reports.items()):
        processes.setdefault(report, []).append(process)
    if len(processes) > 1:
        lines = [
            f"  process {group[0]}{f' and {len(group) - 1} more' if group[1:] else ''}: {report}"
            for report, group in list(processes.items())[:8]
        ]
        raise ValueError(
            "The processes are not about to read the same steps:\n" + "\n".join(lines) + "\n"
            "Give all the same files in the same order, the same options and the same checkpoint."
        )

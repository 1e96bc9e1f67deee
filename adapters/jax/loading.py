"""The JAX loader: an iterator over global arrays that knows its place in the plan.

One thread reads this process's steps and moves them to its devices, ahead of the training loop.
Before that, the processes of the mesh check that they are about to read the same steps.
"""

import asyncio
import contextlib
import functools
import importlib
import json
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any, Self, TypeVar

import numpy as np

from agnoload.adapters.jax.placement import Device, Placement, Transferred, Tree, row_sharding
from agnoload.adapters.meter import Meter, Stats
from agnoload.adapters.reading import Facts, Place, Verdict, check_transform, checked_prefetch
from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.state import State

with needs_extra("jax"):
    import jax
    import jax.experimental
    from jax.sharding import NamedSharding, PartitionSpec

Item = TypeVar("Item")
Pipeline = Callable[[Batches, int], Iterable[Tree]]
Transform = Callable[[Tree], Tree]

# Before JAX 0.8, this context manager was in jax.experimental.
_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]

STATE_FILE = "metadata"
"""The file of an Orbax checkpoint that holds the state. `JsonSave` uses the same name."""
# The room for one process's facts at the first try, and for their size.
_REPORT_BYTES, _SIZE_BYTES = 2048, 8


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    sharding: NamedSharding | None = None,
    transform: Transform | None = None,
    pipeline: Pipeline | None = None,
    num_threads: int = 1,
    prefetch: int = 2,
    microbatches: int | None = None,
    scalars: bool = True,
    pmap_devices: Sequence[Device] | None = None,
) -> "Loader":
    """An iterator over the steps from `start_step` on, as dicts of global arrays.

    Every process of the mesh must make this call. Each reads only the rows that its devices hold,
    whatever shard `batches` was built with. Global counts that those rows lack are summed on the
    devices, so every process must take every batch.

    Unless `jax_enable_x64` is set, float64 is rounded to float32, and int64 is narrowed if no value
    changes and refused otherwise. So a plan of 2^31 examples or more needs that setting, or a
    transform that drops `example_ids`.

    Args:
        batches: the run's batches.
        start_step: the first step to read. Nothing before it is read.
        sharding: of the `[rows, length]` arrays. See `Placement` for the others.
        transform: makes any pytree of this process's NumPy batch, with rows on the first axis and
            scalars that are equal on all hosts. It runs in the threads that read. If counts must be
            summed, it runs after that, in the loop's thread, which then waits for the devices. With
            `scalars=False`, nothing is summed for it.
        pipeline: reads in place of the threads. `pipeline(local_batches, start_step)` gives one
            pytree for each step, in order, laid out as a transform's result. It is called again
            after `set_state` and `set_batches`. An early end raises ValueError, and so does a dict
            whose `step` is out of order. Other pytrees cannot be checked for order.
        num_threads: threads that read, if there is no pipeline. Raise it for sources that wait on a
            disk or a network.
        prefetch: how many steps wait on the devices. With 0, each is read when it is asked for.
        microbatches: stack each step as `[microbatches, rows, ...]`, for `lax.scan`, after any
            transform or pipeline. Scalars are repeated for each microbatch.
        scalars: with False, `step` and the counts are left out, so that one sharding fits all
            arrays. Scalars below the top dict become None.
        pmap_devices: for `pmap`, in place of `sharding`: its devices on all processes, usually
            `jax.devices()`. Every array then has a first axis for this process's devices, before
            any microbatches.

    Raises:
        ValueError: on all processes, if one has a bad argument, or if they differ in plan, data,
            masks, padding, features, `start_step`, `microbatches` or `scalars`.
    """
    rows = row_sharding(sharding, pmap_devices)
    with _telling_of_failure(rows):
        threads, depth = checked_prefetch(num_threads, prefetch)
        if pipeline is not None and not callable(pipeline):
            raise ValueError(
                f"pipeline={pipeline!r} is no function. Pass one that takes (batches, start_step), "
                "such as agnoload.adapters.grain.loader."
            )
        if pipeline is not None and threads != 1:
            raise ValueError(
                f"num_threads={threads} cannot apply, since the pipeline does the reading. Give it "
                f"to that, as in functools.partial(agnoload.adapters.grain.loader, {num_threads=})."
            )
        check_transform(transform)
        layout = {"pmap_devices": pmap_devices, "microbatches": microbatches, "scalars": scalars}
        start = Place.at(batches, start_step)
    place_on = functools.partial(Placement, sharding=sharding, **layout)  # type: ignore[arg-type]
    return Loader(start, rows, place_on, pipeline, transform, threads, depth)


class Loader(Iterator[Tree]):
    """What `loader` returns. It keeps no batch that it has given, so a step may donate them.

    `len` counts the steps from where it started, or was restored, to the end of the plan. Once it
    has given them all, a new loop over it gets the whole plan. Its threads end when it is
    exhausted, closed or dropped, and it works in a `with` block. An error in the source is raised
    at its step, and `set_state(get_state())` tries that step again.
    """

    def __init__(
        self,
        start: Place,
        sharding: NamedSharding,
        place_on: Callable[[Batches], Placement],
        pipeline: Pipeline | None,
        transform: Transform | None,
        num_threads: int,
        prefetch: int,
    ) -> None:
        self._sharding, self._place_on, self._pipeline = sharding, place_on, pipeline
        self._threads, self._depth, self._first_step = num_threads, prefetch, start.step
        self._transform, self._meter = transform, Meter()
        self._is_plain = pipeline is None and transform is None  # The plan tells the batches' form.
        self._steps: Generator[Tree, None, None] = (
            step for step in range(0)
        )  # nothing to close yet
        self._go_together(lambda: start)

    def _go_together(self, find: Callable[[], Place]) -> None:
        """Go to the place that `find` gives, or raise in every process."""
        with _telling_of_failure(self._sharding):
            place = find()
            placement = self._placement_for(place)
        _compare(place, placement, self._sharding)
        self._go_to(place, placement)

    def _placement_for(self, place: Place) -> Placement:
        placement = self._place_on(place.batches)
        placement.batches.check_start(place.step)
        if self._is_plain:
            placement.check_plan(place.step)
        return placement

    def _go_to(self, place: Place, placement: Placement) -> None:
        """Read from there on. If the pipeline cannot be built, the loader stays as it was."""
        numbers, meter, transform = place.steps_left, self._meter, self._transform

        def finished(batch: Tree) -> Tree:
            if transform is None or placement.sums:
                return batch
            return _transformed(batch, transform, placement, meter)

        if self._pipeline is None:
            # A single reader needs no thread beside the one that transfers.
            readers = self._threads if self._threads > 1 and self._depth else 0

            def read(number: int) -> Tree:
                return finished(meter.read(placement.batches, number))

            local = _prefetched(read, numbers, num_threads=readers, depth=readers)
        else:
            given = iter(self._pipeline(placement.batches, place.step))
            local = _in_order(given, numbers, finished, meter)
        self._steps.close()
        self._steps = _transferred(local, numbers, placement, transform, self._depth, meter)
        self._is_over = False  # whether the loop has had all of this pass
        self._place, self._placement = place, placement
        self._error: BaseException | None = None
        # Whether the processes have yet to compare the states that they restored.
        self._restored = False
        # The first batch of a pipeline, if `shardings` had to look at it before the loop did.
        self._peeked: list[Tree] = []
        self._shardings: Tree = None

    @property
    def batches(self) -> Batches:
        """The run's batches, with any changes that `set_state` or `set_batches` brought."""
        return self._place.batches

    @property
    def next_step(self) -> int:
        """The first step not yet given, however far the loader has read ahead."""
        return self._place.step

    def __len__(self) -> int:
        return len(self.batches) - self._first_step

    def __iter__(self) -> Self:
        if self._is_over:
            # No comparison is due: every process that goes on starts the same pass.
            place = Place(self.batches, 0)
            self._go_to(place, self._placement_for(place))
            self._first_step = 0
        return self

    def __next__(self) -> Tree:
        asked_at = perf_counter()
        try:
            batch = self._peeked.pop() if self._peeked else self._read()
        except StopIteration:
            self._is_over = not self._place.steps_left
            raise
        self._place = Place(self.batches, self.next_step + 1)
        self._is_over = not self._place.steps_left
        self._meter.gave(asked_at)
        return batch

    def stats(self) -> Stats:
        """Totals since the loader was built: batches, seconds, bytes and retries."""
        return self._meter.stats()

    def _read(self) -> Tree:
        if self._error is not None:
            # A generator that has raised would now look like the end of the data.
            raise RuntimeError(
                f"This loader has failed. To try step {self.next_step} again, build a new one or "
                "call set_state(get_state())."
            ) from self._error
        try:
            if self._restored:
                self._restored = False
                _compare(self._place, self._placement, self._sharding)
            batch = next(self._steps)
        except StopIteration:
            raise
        except BaseException as error:
            self._error = error
            raise
        if self._shardings is None:
            self._shardings = _shardings_of(batch)
        return batch

    @property
    def step(self) -> int:
        """The number of the batch last given, as `batch["step"]` has it on the devices."""
        return self.next_step - 1

    @property
    def shardings(self) -> Tree:
        """The sharding of each array of a batch, for `jit(in_shardings=)`.

        With a pipeline or a transform, the first batch is read for that. The loop still gets it.
        """
        if self._shardings is None and self._is_plain:
            local = self._placement.batches
            last = next(local.dummies(len(local) - 1))
            self._shardings = _shardings_of(self._placement.specs(last))
        elif self._shardings is None:
            try:
                self._peeked.append(self._read())
            except StopIteration:
                raise ValueError(
                    "No step is left, so the pipeline gives no batch to take shardings from. "
                    "Check that next_step is below len(plan) first."
                ) from None
        return self._shardings

    @property
    def partition_specs(self) -> Tree:
        """The `PartitionSpec` of each array of a batch, for `shard_map(in_specs=)`."""
        return jax.tree.map(lambda sharding: sharding.spec, self.shardings)

    def get_state(self) -> State:
        """The state after the batch last given: a small JSON value, the same on every process."""
        return self._place.state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `get_state` or `batches.state` gave, with its plan changes.

        Every process must make this call. They compare their states at the next batch, since Orbax
        may call this from a thread of its own, where they cannot talk to each other.
        """
        place = self._place.resumed(state)
        self._go_to(place, self._placement_for(place))
        self._first_step, self._restored = place.step, True

    def set_batches(self, batches: Batches) -> None:
        """Go on from `next_step` with `batches` of a changed plan, whose past is the same.

        What was read ahead is thrown away. Every process must make this call, at the same step.
        """
        self._go_together(lambda: self._place.changed(batches, keep_shard=False))

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API, which takes any object with `save` and `load` as a checkpointable."""
        text = json.dumps(self.get_state())
        # Orbax has no public way to the options that are in force.
        context = importlib.import_module("orbax.checkpoint.experimental.v1._src.context.context")
        primary = context.get_context().multiprocessing_options.primary_host

        async def write() -> None:
            folder = await directory.await_creation()
            if primary in (None, jax.process_index()):
                await asyncio.to_thread((folder / STATE_FILE).write_text, text)

        return write()

    async def load(self, directory: Path) -> Awaitable[None]:
        """The counterpart of `save`."""

        async def read() -> None:
            self.set_state(json.loads(await asyncio.to_thread((directory / STATE_FILE).read_text)))

        return read()

    def close(self) -> None:
        """Stop reading, and close the pipeline. Dropping the loader does the same."""
        self._peeked.clear()
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _shardings_of(arrays: Tree) -> Tree:
    return jax.tree.map(lambda array: array.sharding, arrays)


def _in_order(
    local: Iterator[Tree], numbers: range, finished: Transform, meter: Meter
) -> Generator[Tree, None, None]:
    """The pipeline's batches, each checked to be the step that is due, if it says which it is.

    A pipeline that skipped a step would join rows of different steps, or leave a host waiting.
    """
    advice = "A pipeline must give one batch for each step from start_step on, in order."
    try:
        for number in numbers:
            began, batch = perf_counter(), next(local, None)
            meter.read_seconds += perf_counter() - began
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
            yield finished(batch)
    finally:
        if hasattr(local, "close"):
            local.close()


def _transformed(batch: Tree, transform: Transform, placement: Placement, meter: Meter) -> Tree:
    batch, began = placement.counted(batch), perf_counter()
    try:
        batch = transform(batch)
    except StopIteration as error:
        raise RuntimeError("The transform raised StopIteration.") from error
    seconds = perf_counter() - began
    meter.read_seconds += seconds
    return batch


def _transferred(
    local: Generator[Tree, None, None],
    numbers: range,
    placement: Placement,
    transform: Transform | None,
    depth: int,
    meter: Meter,
) -> Generator[Tree, None, None]:
    """One thread reads and transfers, in order, while the devices run an earlier step.

    `jax.enable_x64` holds for one thread only, so the thread copies the setting of the loop. A
    batch that was placed before the loop changed the setting is placed again.
    """
    x64 = _has_x64()

    def transfer(batch: Tree) -> Transferred:
        began = perf_counter()
        step = Transferred(placement.arrays(batch), {}) if transform else placement.transfer(batch)
        seconds = perf_counter() - began
        meter.transfer_seconds += seconds
        return step

    is_late = transform is not None and placement.sums

    def place(number: int) -> tuple[Tree, bool, Transferred | None]:
        batch, setting, arrays = next(local), x64, None
        # The loop tries a batch that is refused once more, under its own setting, and then raises.
        with _enable_x64(setting), contextlib.suppress(ValueError):
            arrays = None if is_late else transfer(batch)
        return batch, setting, arrays

    ahead = _prefetched(place, numbers, num_threads=1, depth=depth, finish=local.close)
    with contextlib.closing(ahead):
        for batch, setting, arrays in ahead:
            x64 = _has_x64()
            # Only on the loop's thread is a sum over processes in order with their other work.
            if transform and is_late:
                batch = _transformed(batch, transform, placement, meter)
            yield placement.summed(arrays if arrays and setting == x64 else transfer(batch))


def _has_x64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(float).itemsize == 8)


def _prefetched(
    work: Callable[[int], Item],
    numbers: Iterable[int],
    *,
    num_threads: int,
    depth: int,
    finish: Callable[[], object] = lambda: None,
) -> Generator[Item, None, None]:
    """`map(work, numbers)`, up to `depth` items early. Closing or dropping it ends its threads.

    `finish` is called at the end, however that comes. With one thread, no work is then running.

    >>> list(_prefetched(abs, [-1, -2, -3], num_threads=2, depth=2))
    [1, 2, 3]
    """
    if not (num_threads and depth):
        try:
            yield from map(work, numbers)
        finally:
            finish()
        return
    pool = ThreadPoolExecutor(num_threads, thread_name_prefix="agnoload")
    pending: deque[Future[Item]] = deque()
    try:
        for number in numbers:
            pending.append(pool.submit(work, number))
            if len(pending) > depth:
                yield _take(pending)
        while pending:
            yield _take(pending)
    finally:
        # Do not wait for the threads, since the garbage collector may run this on one of them.
        running = [future for future in pending if not future.cancel()]
        pool.shutdown(wait=False)
        if running:
            running[-1].add_done_callback(lambda _: finish())
        else:
            finish()


def _take(pending: deque[Future[Item]]) -> Item:
    # The future stays in the queue while it is awaited, so that after a Ctrl-C `_prefetched` still
    # knows that it is running.
    item = pending[0].result()
    pending.popleft()
    return item


def _compare(place: Place, placement: Placement, sharding: NamedSharding) -> None:
    """Raise ValueError in every process of the mesh unless all are about to read the same steps."""
    if sharding.is_fully_addressable:
        return
    Verdict.on(_gather({**place.facts(), **placement.facts}, sharding), "process").announce()


@contextlib.contextmanager
def _telling_of_failure(sharding: NamedSharding) -> Iterator[None]:
    """Tell the processes that wait in `_compare` why this one will not go on."""
    try:
        yield
    except ValueError as error:
        if sharding.addressable_devices and not sharding.is_fully_addressable:
            _gather({"failure": str(error)}, sharding)
        raise


def _gather(facts: Facts, sharding: NamedSharding, room: int = _REPORT_BYTES) -> dict[int, Facts]:
    """The facts of each process of the mesh."""
    text = json.dumps(facts).encode()
    text = (len(text).to_bytes(_SIZE_BYTES) + text).ljust(room)[:room]
    mesh, row = sharding.mesh, np.frombuffer(text, np.uint8)[None]
    by_device = sharding.update(spec=PartitionSpec(mesh.axis_names))  # type: ignore[no-untyped-call]
    everywhere = sharding.update(spec=PartitionSpec())  # type: ignore[no-untyped-call]
    rows = jax.make_array_from_callback((mesh.size, room), by_device, lambda _: row)
    gathered = np.asarray(jax.jit(_identity, out_shardings=everywhere)(rows).addressable_data(0))
    places: Mapping[Device, Any] = by_device.devices_indices_map(rows.shape)
    texts = {device.process_index: gathered[index].tobytes() for device, index in places.items()}
    needed = _SIZE_BYTES + max(int.from_bytes(each[:_SIZE_BYTES]) for each in texts.values())
    if needed > room:
        return _gather(facts, sharding, needed)
    return {process: json.loads(texts[process][_SIZE_BYTES:]) for process in sorted(texts)}


def _identity(rows: jax.Array) -> jax.Array:
    return rows

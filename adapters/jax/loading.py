"""The JAX loader: an iterator over global arrays that knows its place in the plan."""

import asyncio
import json
from collections.abc import Awaitable, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

from agnoload.adapters.jax.agreement import report_failure, require_agreement, warn_of_other_padding
from agnoload.adapters.jax.placement import Placement, Tree, check_ids_fit, row_sharding
from agnoload.adapters.jax.transfer import Pipeline, placed_steps
from agnoload.adapters.prefetch import require_same_past
from agnoload.batching.batches import Batches
from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra

with needs_extra("jax"):
    import jax
    from jax.sharding import NamedSharding

STATE_FILE = "metadata"
"""The file of an Orbax checkpoint that holds the state. `JsonSave` uses the same name."""


def loader(
    batches: Batches,
    start_step: int = 0,
    *,
    sharding: NamedSharding | None = None,
    pipeline: Pipeline | None = None,
    num_threads: int = 1,
    prefetch: int = 2,
    microbatches: int | None = None,
    scalars: bool = True,
    pmap_devices: Sequence[Any] | None = None,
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
            each step and in order, as dicts or any other pytrees. `agnoload.adapters.grain.loader`
            is such a function.
        num_threads: threads that read, if there is no pipeline. More than one pays off for sources
            that wait on a disk or a network.
        prefetch: how many steps wait on the devices. With 0, each is read when it is asked for.
        microbatches: stack each step as [microbatches, rows, ...], for `lax.scan`. Scalars are
            repeated for each microbatch.
        scalars: with False, `step` and the counts are left out, so that one sharding fits all.
        pmap_devices: for `pmap`, in place of `sharding`: its devices, usually `jax.devices()`.
            Every array then has a first axis with one entry for each device of this process.
    """
    layout = {
        "sharding": sharding,
        "pmap_devices": pmap_devices,
        "microbatches": microbatches,
        "scalars": scalars,
    }
    return Loader(batches, start_step, layout, pipeline, num_threads, prefetch)


class Loader(Iterator[Tree]):
    """What `loader` returns. It keeps no batch that it has given, so a step may donate them.

    `len` counts the steps from where it started, or was restored, to the end of the plan.

    Attributes:
        batches: the run's batches, with any changes that `set_state` or `set_batches` brought.
        next_step: the first step not yet given, however far the loader has read ahead.
    """

    def __init__(
        self,
        batches: Batches,
        start_step: int,
        layout: Mapping[str, Any],
        pipeline: Pipeline | None,
        num_threads: int,
        prefetch: int,
    ) -> None:
        """`layout` holds the arguments of `Placement`."""
        self._layout, self._pipeline = layout, pipeline
        self._sharding = row_sharding(layout["sharding"], layout["pmap_devices"])
        try:
            self._threads = whole_number("num_threads", num_threads, 0)
            self._depth = whole_number("prefetch", prefetch, 0)
            if pipeline is not None and not callable(pipeline):
                raise ValueError(
                    f"pipeline={pipeline!r} is no function. Pass one that takes "
                    "(batches, start_step), such as agnoload.adapters.grain.loader."
                )
            placement, start_step = self._checked(batches, start_step)
        except ValueError as error:
            report_failure(error, self._sharding)
            raise
        self._compare(batches, start_step)
        self._first_step = start_step
        self._start(batches, placement, start_step)

    def _checked(self, batches: Batches, step: int) -> tuple[Placement, int]:
        """The placement, and `step` as an int, if every step from there on can be placed."""
        placement = Placement(batches, **self._layout)
        step = placement.batches.check_start(step)
        if self._pipeline is None:
            check_ids_fit(batches)
            if any(entry is not None for entry in tuple(self._sharding.spec)[1:]):
                for dummy in placement.batches.dummies(step):
                    placement.specs(dummy)
        return placement, step

    def _compare(self, batches: Batches, step: int) -> None:
        if not self._sharding.is_fully_addressable:
            form = {key: self._layout[key] for key in ("microbatches", "scalars")}
            require_agreement(
                f"fingerprint {batches.plan.fingerprint}, {len(batches)} steps, "
                f"start_step={step}, features {batches.fingerprint}, {form}",
                self._sharding,
            )
            warn_of_other_padding(batches.schema.pad_values, self._sharding)

    def _start(self, batches: Batches, placement: Placement, step: int) -> None:
        """Read from `step` on. If the pipeline cannot be built, the loader stays as it was."""
        steps = placed_steps(placement, step, self._pipeline, self._threads, self._depth)
        if hasattr(self, "_steps"):
            self._steps.close()
        self._steps: Generator[Tree, None, None] = steps
        self.batches, self._placement, self.next_step = batches, placement, step
        self._error: BaseException | None = None
        # Whether the processes have yet to compare the states that they restored.
        self._restored = False
        # The first batch of a pipeline, if `shardings` had to look at it before the loop did.
        self._peeked: list[Tree] = []
        self._shardings: Tree = None

    def __len__(self) -> int:
        return len(self.batches) - self._first_step

    def __next__(self) -> Tree:
        batch = self._peeked.pop() if self._peeked else self._read()
        self.next_step += 1
        return batch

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
                self._compare(self.batches, self.next_step)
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

        With a pipeline, the first batch is read to find them. The loop still gets that batch.
        """
        if self._shardings is None and self._pipeline is None:
            local = self._placement.batches
            last = next(local.dummies(len(local) - 1))
            self._shardings = _shardings_of(self._placement.specs(last))
        elif self._shardings is None:
            try:
                self._peeked.append(self._read())
            except StopIteration:
                raise ValueError(
                    "No step is left, so the pipeline gives no batch whose shardings could be "
                    "told. Check that next_step is below len(plan) first."
                ) from None
        return self._shardings

    @property
    def partition_specs(self) -> Tree:
        """The `PartitionSpec` of each array of a batch, for `shard_map(in_specs=)`."""
        return jax.tree.map(lambda sharding: sharding.spec, self.shardings)

    def get_state(self) -> dict[str, Any]:
        """The state after the batch last given: a small JSON value, the same on every process."""
        return self.batches.state(self.next_step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from `get_state()` or `plan.state(step)`, with the changes that it records.

        Every process must make this call. They compare their states at the next batch, since
        Orbax may call this from a thread of its own, where they cannot talk to each other.
        """
        batches, step = self.batches.resume(state)
        placement, step = self._checked(batches, step)
        self._start(batches, placement, step)
        self._first_step, self._restored = step, True

    def set_batches(self, batches: Batches) -> None:
        """Go on from `next_step` under a changed plan, whose earlier steps must be the same.

        What was read ahead is thrown away. Every process must make this call, at the same step.
        """
        try:
            require_same_past(self.batches, batches, self.next_step)
            placement, step = self._checked(batches, self.next_step)
        except ValueError as error:
            report_failure(error, self._sharding)
            raise
        self._compare(batches, step)
        self._start(batches, placement, step)

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API, which takes any object with `save` and `load` as a checkpointable."""
        text = json.dumps(self.get_state())

        async def write() -> None:
            folder = await directory.await_creation()
            if jax.process_index() == 0:
                await asyncio.to_thread((folder / STATE_FILE).write_text, text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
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

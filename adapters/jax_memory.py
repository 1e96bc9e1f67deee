"""Compile a JAX step for every shape before training, and fit a budget to a device's memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload import memory
from agnoload.adapters.jax.placement import Placement, Tree
from agnoload.adapters.reading import require_batches
from agnoload.batching.batches import Batch, Batches
from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra
from agnoload.memory.report import MemoryReport, ShapeMemory, limit_in_bytes, require_room
from agnoload.memory.search import search_options
from agnoload.planning.step import Shape

with needs_extra("jax"):
    import jax
    from jax.sharding import NamedSharding
    from tqdm.auto import tqdm

__all__ = ["CompiledStep", "fit_budget", "precompile"]

Transform = Callable[[Batch], Tree]
_Executable = Callable[..., Any]
_Key = tuple[tuple[int, ...], ...]


def precompile(
    step: Callable[..., Any],
    batches: Batches,
    start_step: int = 0,
    *,
    args: Sequence[Any] = (),
    batch_argnum: int | None = None,
    sharding: NamedSharding | None = None,
    transform: Transform | None = None,
    resident: Tree = None,
    limit: int | str | None = None,
    progress: bool = True,
    microbatches: int | None = None,
    scalars: bool = True,
) -> "CompiledStep":
    """Compile `step` for every shape, largest first, and read XLA's memory analysis. No step runs.

    Args:
        step: from `jax.jit` or `nnx.jit`, with or without donation. Bind static arguments with
            `functools.partial` before `jit`. A plain function is jitted.
        batches: of a training or an evaluation plan.
        start_step: where a resumed run starts. Only the shapes from there on are compiled.
        args: the step's other arguments, placed as in training, or their `ShapeDtypeStruct`s. On a
            mesh, have the step return them with the same shardings (`out_shardings`).
        batch_argnum: the batch's place among the arguments. By default it is last.
        sharding: the loader's. Without it the step takes the NumPy batches of this shard.
        transform: what a transform or a pipeline does to each NumPy batch, if it changes keys,
            shapes or types.
        resident: other arrays that stay on the devices, such as the optimiser's state during
            evaluation. They count towards the limit.
        limit: the memory of one device, as bytes or as text such as `"12GiB"`. By default it is
            what the device reports, and a CPU reports none.
        progress: show a bar on stderr, in process 0.
        microbatches: the loader's.
        scalars: the loader's.

    Raises:
        ValueError: at the first shape that needs more than `limit`.
    """
    placement = _placement(batches, sharding, microbatches, scalars)
    compiler = _Compiler(step, batches, args, batch_argnum, placement, transform, resident)
    limit = compiler.device_limit() if limit is None else limit_in_bytes(limit)
    shapes = batches.plan.shapes_from(compiler.batches.check_start(start_step))
    with _bar("compiling", progress, shapes) as bar:
        entries = tuple(require_room(shape, compiler.measure(shape), limit) for shape in bar)
    return CompiledStep(compiler.executables, compiler.place, MemoryReport(limit, entries))


def fit_budget(
    step: Callable[..., Any],
    batches: Batches,
    *,
    args: Sequence[Any] = (),
    batch_argnum: int | None = None,
    sharding: NamedSharding | None = None,
    transform: Transform | None = None,
    resident: Tree = None,
    limit: int | str | None = None,
    progress: bool = True,
    microbatches: int | None = None,
    scalars: bool = True,
    **options: Any,
) -> memory.Fit:
    """The most rows and the longest example that fit, by XLA's memory analysis. No step runs.

    Args:
        step: as for `precompile`, like every argument that is not listed here.
        batches: those of a draft plan with any budget. It gives the features and their types.
        **options: those of `agnoload.memory.fit_budget`. By default `row_multiple`,
            `length_multiple` and `max_length` are the draft's, and `start_length` is its 10th
            percentile.
    """
    placement = _placement(batches, sharding, microbatches, scalars)
    compiler = _Compiler(step, batches, args, batch_argnum, placement, transform, resident)
    limit = limit_in_bytes(compiler.device_limit() if limit is None else limit)
    with _bar("fitting", progress) as bar:

        def measure(shape: Shape) -> int | None:
            found = compiler.measure(shape)
            compiler.executables.clear()
            bar.update()
            return None if found is None else found.bytes

        return memory.fit_budget(measure, limit=limit, **search_options(batches, options))


class CompiledStep:
    """What `precompile` returns. Call it in place of the step. It refuses any other shape.

    Attributes:
        report: the arguments, outputs and temporaries of each shape, on one device.
    """

    def __init__(
        self, executables: dict[_Key, _Executable], place: int, report: MemoryReport
    ) -> None:
        self._executables, self._place, self.report = executables, place, report

    def __call__(self, *args: Any) -> Any:
        batch = args[self._place] if self._place < len(args) else None
        executable = self._executables.get(_key(batch))
        if executable is None:
            raise ValueError(
                f"Argument {self._place} has the shapes {jax.tree.map(np.shape, batch)}, for which "
                "the step was not compiled. Call precompile for each plan, with the sharding, "
                "start_step, microbatches, scalars and transform that the loader has."
            )
        return executable(*args)


@dataclass
class _Compiler:
    """Compiles the step for one shape at a time, with the arguments of `precompile`."""

    step: Any
    batches: Batches
    args: Sequence[Any]
    batch_argnum: int | None
    placement: Placement | None
    transform: Transform | None
    resident: Tree

    def __post_init__(self) -> None:
        require_batches(self.batches)
        if not callable(self.step):
            raise ValueError(f"step={self.step!r} cannot be called. Pass the jitted training step.")
        if (kind := type(self.args)) not in (tuple, list):
            raise ValueError(f"args is a {kind.__name__}. Pass a tuple, such as (state,).")
        self.step = self.step if hasattr(self.step, "lower") else jax.jit(self.step)
        self.batches = self.placement.batches if self.placement else self.batches
        last, place = len(self.args), self.batch_argnum
        self.place = last if place is None else whole_number("batch_argnum", place, 0, last)
        self.executables: dict[_Key, _Executable] = {}

    def device_limit(self) -> int | None:
        devices = self.placement.devices if self.placement else jax.local_devices()[:1]
        limits = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
        return min(filter(None, limits), default=None)

    def measure(self, shape: Shape) -> ShapeMemory | None:
        """Add this shape to `executables`, and give its memory, or None if it cannot fit."""
        batch = self.batches.dummy(shape)
        batch = self.transform(batch) if self.transform else batch
        batch = self.placement.specs(batch) if self.placement else batch
        args = [*self.args[: self.place], batch, *self.args[self.place :]]
        lowered = self.step.lower(*args)
        if len(lowered.in_tree.children()[0].children()) != len(args):
            raise ValueError(
                "The step has static arguments, which a compiled step does not take. Bind them "
                "with functools.partial before jit, and leave them out of args."
            )
        try:
            executable = self.executables[_key(batch)] = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler refuses a program that cannot fit, and a GPU's autotuner may fail.
            if "RESOURCE_EXHAUSTED" in str(error):
                return None
            raise
        if (stats := executable.memory_analysis()) is None:
            raise ValueError(
                f"The {jax.default_backend()} backend gives no memory analysis. Warm the step up "
                "on batches.dummies() instead."
            )
        resident = sum(map(_bytes_on_device, jax.tree.leaves(self.resident)))
        parts = {
            "arguments": stats.argument_size_in_bytes,
            # A donated argument and the output that reuses it are one buffer.
            "outputs": stats.output_size_in_bytes - stats.alias_size_in_bytes,
            "temporaries": stats.temp_size_in_bytes,
            "other": stats.generated_code_size_in_bytes + resident,
        }
        return ShapeMemory(shape, parts)


def _placement(
    batches: Batches, sharding: NamedSharding | None, microbatches: int | None, scalars: bool
) -> Placement | None:
    """None stands for NumPy batches, which the loader's options do not apply to."""
    if sharding is None and microbatches is None and scalars is True:
        return None
    return Placement(batches, sharding, microbatches=microbatches, scalars=scalars)


def _key(batch: Tree) -> _Key:
    """The shapes of all arrays of a batch, by which its executable is looked up."""
    return tuple(np.shape(leaf) for leaf in jax.tree.leaves(batch))


def _bytes_on_device(array: Any) -> int:
    if not hasattr(array, "dtype"):
        return 0
    sharding = getattr(array, "sharding", None)
    shape = array.shape if sharding is None else sharding.shard_shape(array.shape)
    return int(math.prod(shape) * array.dtype.itemsize)


def _bar(title: str, progress: bool, shapes: Sequence[Shape] | None = None) -> tqdm:
    return tqdm(shapes, desc=title, unit="shape", disable=not progress or jax.process_index())

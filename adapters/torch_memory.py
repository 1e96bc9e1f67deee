"""Measure a PyTorch step's peak memory in trials that leave no trace, and fit a budget to it."""

import copy
import gc
import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from agnoload import memory
from agnoload.adapters.reading import require_batches
from agnoload.batching.batches import Batch, Batches
from agnoload.core.extras import needs_extra
from agnoload.memory.report import MemoryReport, ShapeMemory, limit_in_bytes, require_room
from agnoload.memory.search import search_options
from agnoload.planning.step import Shape

with needs_extra("torch"):
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    from tqdm.auto import tqdm

    from agnoload.adapters.torch.steps import to_tensors

__all__ = ["check_memory", "fit_budget"]

TrainStep = Callable[[dict[str, torch.Tensor]], object]

# The CPU's allocator and CUDA's libraries raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
# A gradient scaler skips its first updates, and gradient accumulation most of them.
_MOST_SKIPPED_UPDATES = 32
_STATEFUL_TYPES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def check_memory(
    step: TrainStep,
    batches: Batches,
    start_step: int = 0,
    *,
    state: Sequence[object],
    limit: int | str | None = None,
    progress: bool = True,
) -> MemoryReport:
    """Try `step` on a dummy batch of every shape, largest first, and report the peak memory.

    A trial repeats the step until the optimiser has updated, 32 times at most, and then once more,
    so that the optimiser's state counts. On CUDA the peak is `max_memory_allocated`. On a CPU it is
    the tensors of `state` plus the peak of PyTorch's allocator. Memory that depends on token
    values, as in a mixture of experts, can differ from a dummy's.

    Args:
        step: a whole step, the optimiser's included, on a dict of tensors on the model's device.
        batches: this rank's shard of a training or an evaluation plan.
        start_step: where a resumed run starts. Only the shapes from there on are tried.
        state: all that the step changes, such as `[model, optimizer, scheduler, scaler]`. The host
            holds a copy. It is restored even after an error, with its gradients and the global
            random generators.
        limit: the memory of the device, as bytes or as text such as `"12GiB"`. By default it is all
            that this process can have of a GPU, and there is none on a CPU.
        progress: show a bar on stderr.

    Raises:
        ValueError: at the first shape that needs more than `limit`, or runs out of memory.
    """
    with _Trials(step, batches, state) as trials:
        most = trials.device_limit() if limit is None else limit_in_bytes(limit)
        shapes = batches.plan.shapes_from(batches.check_start(start_step))
        with tqdm(shapes, desc="trying", unit="shape", disable=not progress) as bar:
            return MemoryReport(most, tuple(require_room(s, trials.run(s), most) for s in bar))


def fit_budget(
    step: TrainStep,
    batches: Batches,
    *,
    state: Sequence[object],
    limit: int | str | None = None,
    progress: bool = True,
    **options: Any,
) -> memory.Fit:
    """The most rows and the longest example that fit, by trial steps.

    A trial that runs out of memory counts as not fitting. One can exceed the limit several times
    over, so on a CPU keep the limit well under the machine's memory.

    Args:
        step: as for `check_memory`, like every argument that is not listed here.
        batches: one rank's shard of a draft plan with any budget.
        **options: as for `jax_memory.fit_budget`.
    """
    with (
        _Trials(step, batches, state) as trials,
        tqdm(desc="fitting", unit="shape", disable=not progress) as bar,
    ):

        def measure(shape: Shape) -> int | None:
            found = trials.run(shape)
            bar.update()
            return found.bytes if found else None

        most = limit_in_bytes(trials.device_limit() if limit is None else limit)
        return memory.fit_budget(measure, limit=most, **search_options(batches, options))


class _Trials:
    """Runs the step on dummies. At the end of its `with` block, the state is as it was."""

    def __init__(self, step: TrainStep, batches: Batches, state: Sequence[object]) -> None:
        require_batches(batches)
        if not callable(step):
            raise ValueError(f"step={step!r} cannot be called. Pass a function of one batch.")
        if not isinstance(state, list | tuple):
            raise ValueError(f"state is a {type(state).__name__}. Pass [model, optimizer].")
        self._step, self._batches, self._snapshot = step, batches, _Snapshot(state)
        # An optimiser keeps its step counts on the CPU, wherever the model is.
        devices = {tensor.device for tensor in self._snapshot.tensors} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            raise ValueError(
                f"The state is on {sorted(map(str, devices))}, but trials measure one CUDA device "
                "or the CPU. Pass a measurement of your own to agnoload.memory.fit_budget."
            )
        self._device = devices.pop() if devices else torch.device("cpu")
        trains = any(isinstance(held, torch.optim.Optimizer) for held in state)
        self._most_steps, self._updated = _MOST_SKIPPED_UPDATES if trains else 1, False

    def __enter__(self) -> Self:
        self._hook = register_optimizer_step_pre_hook(self._note_update)
        return self

    def __exit__(self, *details: object) -> None:
        self._hook.remove()
        self._snapshot.restore()
        torch.cuda.empty_cache()

    def _note_update(self, optimizer: torch.optim.Optimizer, *call: object) -> None:
        if id(optimizer) not in self._snapshot.held:
            raise ValueError(
                f"The step uses a {type(optimizer).__name__} that is not in state, so trials would "
                "change it for good. Pass state=[model, optimizer]."
            )
        self._updated = True

    def device_limit(self) -> int | None:
        if self._device.type != "cuda":
            return None
        return torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)

    def run(self, shape: Shape) -> ShapeMemory | None:
        self._snapshot.restore()
        for tensor in self._snapshot.tensors:
            if tensor.is_leaf:
                tensor.grad = None  # The saved gradients stay aside, where no trial adds to them.
        measure = self._on_cuda if self._device.type == "cuda" else self._on_cpu
        try:
            held, added = measure(self._batches.dummy(shape))
            return ShapeMemory(shape, {"state": held, "step": added})
        except (RuntimeError, MemoryError) as error:
            exhausted = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
            if not exhausted and not any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise
        # Only out here has the traceback let go of the failed step's tensors.
        gc.collect()
        return None

    def _run_past_update(self, batch: Batch) -> None:
        """The first update makes the optimiser's state, so only a step after it has all to hold."""
        self._updated = False
        for _ in range(self._most_steps):
            self._step(self._tensors(batch))
            if self._updated:
                break
        else:
            self._most_steps = 1  # this step never updates: it is an evaluation
        self._step(self._tensors(batch))

    def _tensors(self, batch: Batch) -> dict[str, torch.Tensor]:
        # Copied on a CPU too, so that the batch is measured and a step may write to it.
        return {name: t.to(self._device, copy=True) for name, t in to_tensors(batch).items()}

    def _on_cuda(self, batch: Batch) -> tuple[int, int]:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        held = torch.cuda.memory_allocated(self._device)
        self._run_past_update(batch)
        torch.cuda.synchronize(self._device)
        return held, torch.cuda.max_memory_allocated(self._device) - held

    def _on_cpu(self, batch: Batch) -> tuple[int, int]:
        """The profiler sees every allocation of PyTorch's, also those inside an operator."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self._run_past_update(batch)
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        storages = [
            t.untyped_storage() for t in self._snapshot.tensors if t.layout == torch.strided
        ]
        held = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return sum(held.values()), max(accumulate((event.nbytes() for event in events), initial=0))


class _Snapshot:
    """The tensors and attributes of some objects, with values copied to the host, and all RNGs.

    `load_state_dict` would not do: it misses gradients and non-persistent buffers, and it gives
    an optimiser new tensors.
    """

    def __init__(self, objects: Sequence[object]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.held: set[int] = set()  # the ids of all that was saved
        self._undo: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),  # noqa: NPY002
        ]
        cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        for value in (*objects, torch.default_generator, *cuda):
            self._save(value, named=True)

    def _save(self, value: object, *, named: bool = False) -> None:
        if id(value) in self.held:
            return
        inside: Iterable[object] = ()
        if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            raise ValueError("The model has lazy weights. Run one forward pass to make them first.")
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self._undo.append(_tensor_restorer(value))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, dict | list | set):
            refill = value.extend if isinstance(value, list) else value.update
            self._undo += [value.clear, partial(refill, copy.copy(value))]
            inside = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            inside = value
        elif isinstance(value, _STATEFUL_TYPES) or (named and hasattr(value, "__dict__")):
            inside = [vars(value)]
        elif named:
            raise ValueError(
                f"A {type(value).__name__} in state cannot be put back. Pass modules, optimisers, "
                "schedulers, scalers, generators or tensors."
            )
        else:
            return
        self.held.add(id(value))
        for each in inside:
            self._save(each)

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def _tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    data, gradient = tensor.data, tensor.grad if tensor.is_leaf else None
    values = _writable(data).to("cpu", copy=True)

    def restore() -> None:
        with torch.inference_mode():  # which may also write to tensors that were made in it
            _writable(data).copy_(values)
        tensor.data = data
        if tensor.is_leaf:
            tensor.grad = gradient

    return restore


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to, but its one real slice can."""
    if tensor.layout != torch.strided or all(tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]

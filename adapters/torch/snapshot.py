"""Training state, put back in place after trial steps."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    import torch

_HOLDERS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


class Snapshot:
    """The tensors and attributes of some objects, with values copied to the host, and all RNGs.

    `load_state_dict` would not do: it misses gradients and non-persistent buffers, and it gives
    an optimiser new tensors.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self._values: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []
        self._seen: set[int] = set()
        for held in objects:
            self._take(held, named=True)
        self._python, self._numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
        cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        for generator in (torch.default_generator, *cuda):
            self._take(generator)

    def holds(self, value: object) -> bool:
        return id(value) in self._seen

    def _take(self, value: Any, *, named: bool = False) -> None:
        if id(value) in self._seen:
            return
        inside: list[Any] = []
        if isinstance(value, torch.Tensor):
            self._take_tensor(value)
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, dict | list | set):
            self._containers.append((value, copy.copy(value)))
            inside = list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, tuple):
            inside = list(value)
        elif isinstance(value, _HOLDERS) or (named and hasattr(value, "__dict__")):
            inside = [vars(value)]
        elif named:
            raise ValueError(
                f"A {type(value).__name__} in state cannot be put back. Pass modules, optimisers, "
                "schedulers, scalers, generators or tensors."
            )
        else:
            return
        self._seen.add(id(value))
        for each in inside:
            self._take(each)

    def _take_tensor(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            raise ValueError("The model has lazy weights. Run one forward pass to make them first.")
        self.tensors.append(tensor)
        gradient = tensor.grad if tensor.is_leaf else None
        self._values.append((tensor.data, _writable(tensor.data).to("cpu", copy=True), gradient))

    def restore(self, *, gradients: bool) -> None:
        """Put everything back. Without `gradients` they stay aside, where no trial adds to them."""
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
            else:
                container.clear()
                container.update(contents)
        for tensor, (data, values, gradient) in zip(self.tensors, self._values, strict=True):
            with torch.inference_mode():  # which may also write to tensors that were made in it
                _writable(data).copy_(values)
            tensor.data = data
            if tensor.is_leaf:
                tensor.grad = gradient if gradients else None
        for generator, state in self._generators:
            generator.set_state(state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to, but its one real slice can."""
    if tensor.layout != torch.strided or all(tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]

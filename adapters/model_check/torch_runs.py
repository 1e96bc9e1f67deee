"""Running a PyTorch model for a trial, and leaving no trace of it."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from agnoload.adapters.model_check.comparisons import Precision
from agnoload.core.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor


@contextmanager
def seeded(seed: int, *, devices: bool = False) -> Iterator[None]:
    """Seed Python, NumPy and torch for a while, then put their states back.

    With `devices`, the state of this process's accelerator is put back too.
    """
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    used = [torch.cuda.current_device()] if devices and torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(used):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


@contextmanager
def on_trial(model: torch.nn.Module, precision: Precision) -> Iterator[None]:
    """Turn off dropout, gradients and compilation, and note in `precision` what types are used."""

    def note(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            rounds = output.is_cuda and torch.backends.cuda.matmul.allow_tf32
            rounds |= output.device.type == "xla"
            precision.is_coarse |= output.element_size() < 4 or rounds

    modes = [(module, module.training) for module in model.modules()]
    with ExitStack() as stack, torch.no_grad(), seeded(0, devices=True):
        if hasattr(torch.compiler, "set_stance"):  # from torch 2.6
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module, _ in modes:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(note))
        model.eval()
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode
                # FSDP keeps the outermost weights gathered until a backward pass.
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]


def measured(loss: Callable[[], Any], precision: Precision) -> float:
    """The value of a loss. Calls with one seed draw the same random numbers."""
    with seeded(precision.seed):
        value = loss()
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        raise TypeError(f"The loss is {value!r}, and not a tensor of one number.")
    precision.resolution = max(torch.finfo(value.dtype).eps, torch.finfo(torch.float32).eps)
    return float(value)


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a backward pass would make the model communicate, or change its wrapper's state."""
    wrappers = (FullyShardedDataParallel, torch.nn.parallel.DistributedDataParallel)
    return (
        any(isinstance(module, wrappers) for module in model.modules())
        or any(isinstance(weight, DTensor) for weight in model.parameters())
        or hasattr(model, "backward")  # as DeepSpeed's engine has
    )


def has_finite_gradient(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> bool:
    """The weights' own `grad` is not written."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.enable_grad():
        value = loss()
        if not weights or not value.requires_grad:
            return True
        gradients = torch.autograd.grad(value, weights, allow_unused=True)
    return all(each is None or each.sum().isfinite() for each in gradients)

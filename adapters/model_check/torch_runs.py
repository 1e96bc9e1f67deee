"""Running a PyTorch model for a trial, and leaving no trace of it."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from agnoload.adapters.model_check.comparisons import Precision, enlargement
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


def seeded_by(*numbers: int) -> AbstractContextManager[None]:
    """`seeded`, with a seed that depends on all these numbers."""
    return seeded(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


@contextmanager
def on_trial(model: torch.nn.Module, precision: Precision) -> Iterator[None]:
    """Turn off dropout, gradients and compilation, enlarge tiny weights and shrink large logits.

    What types the model computes in is noted in `precision`.
    """

    def note(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            rounds = output.is_cuda and torch.backends.cuda.matmul.allow_tf32
            rounds |= output.device.type == "xla"
            precision.is_coarse |= output.element_size() < 4 or rounds

    modes = [(module, module.training) for module in model.modules()]
    with ExitStack() as stack, torch.no_grad(), seeded(0, devices=True):
        if hasattr(torch.compiler, "set_stance"):  # from torch 2.6
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _forget_copies(model)
        stack.callback(_forget_copies, model)
        _enlarge_weights(model, stack)
        for module, _ in modes:
            precision.convolves |= isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d)
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(note))
        for head in [module for module, _ in modes if isinstance(module, torch.nn.Linear)][-1:]:
            stack.enter_context(head.register_forward_hook(_LogitScaler()))
        model.eval()
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode


class _LogitScaler:
    """A hook that scales down the logits of a model that is sure of its answers.

    Its loss would be mostly rounding, and in 16 bits exactly 0. The first call sets the factor.
    """

    factor: float | None = None

    def __call__(self, module: object, inputs: object, logits: torch.Tensor) -> torch.Tensor:
        if type(logits) is not torch.Tensor or not logits.numel() or logits.shape[-1] < 2:
            return logits
        if self.factor is None:
            margins = -logits.detach().topk(2).values.float().diff().nan_to_num(0, 0, 0)
            # Each of a few examples must have a loss. Of many tokens, half are enough.
            margin = float(margins.max() if logits.ndim == 2 else margins.median())
            self.factor = 2.0 ** -round(math.log2(margin)) if margin > 4 else 1.0
        return logits if self.factor == 1 else logits * self.factor


def _forget_copies(model: torch.nn.Module) -> None:
    """Autocast keeps copies of weights, and so does FSDP until a backward pass."""
    torch.clear_autocast_cache()
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def _enlarge_weights(model: torch.nn.Module, undo: ExitStack) -> None:
    """Change weights in place, in ways that `undo` reverses exactly and with no copy of them."""
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        return  # It keeps copies that cannot be dropped from outside.
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    # A frozen weight stays as small as it is.
    for number, weight in enumerate([w for w in weights if w.requires_grad] or weights):
        values = (weight.to_local() if isinstance(weight, DTensor) else weight).data
        if not values.numel() or values.is_meta or values.element_size() < 2:
            continue
        size, wide = values.numel(), torch.promote_types(values.dtype, torch.float32)
        rms = float(torch.linalg.vector_norm(values, dtype=wide)) / size**0.5
        zeros = 1 - int(values.count_nonzero()) / size
        factor, noise = enlargement(weight.shape, rms, zeros, *map(float, values.aminmax()))
        if factor != 1:
            undo.callback(values.mul_(factor).div_, factor)
        if noise:
            is_zero = values == 0
            undo.callback(values.masked_fill_, is_zero, 0)
            generator = torch.Generator().manual_seed(number)
            drawn = torch.randn(values.shape, generator=generator, device="cpu") * noise
            values.add_(drawn.to(values) * is_zero)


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

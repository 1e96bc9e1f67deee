"""The check for anyone's own training loop, in PyTorch or in JAX."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from agnoload.adapters.model_check.comparisons import Fault, Precision, find_faults, report
from agnoload.adapters.model_check.samples import SampleStep
from agnoload.adapters.reading import require_batches
from agnoload.batching.batches import Batch, Batches
from agnoload.core.checks import whole_number

_WAYS_OUT = {
    "random": "Turn dropout and random masking off in the function that is checked.",
    "neighbours": (
        "Give the model the segment ids, as views.causal_mask does, or plan with bucket. A Hugging "
        "Face model needs all that views.hf_packed gives, and bucket if that is not enough."
    ),
    "split": "Divide the summed loss by the global count in the batch, as Shifted.loss does.",
    "filler": (
        "Give no weight to rows whose example_ids are -1, and divide by the global count. For a "
        "loss of the whole batch, as for balancing experts, leave them out with "
        "views.without_filler, and multiply the loss of filler alone by 0."
    ),
    "padding": "Keep slots of segment 0 out of attention and out of the loss.",
    "packing": "Give the model the positions of the batch, or plan with bucket.",
}
_BAD_GRADIENT = Fault("filler", "The gradient of a microbatch of filler alone is not finite.")


def check_model(
    model: Any,
    loss: Callable[[Any, Any], Any],
    batches: Batches,
    *,
    start_step: int = 0,
    row_multiple: int = 1,
    tolerance: float | None = None,
) -> None:
    """Try a model on a tiny made-up step, and raise ValueError if training would be wrong.

    It checks that the examples of a packed row do not affect each other, that padding and filler
    add nothing, and that the losses of a step's parts add up to the loss of the whole. Weights,
    gradients and random states stay as they are. With a sharded model, call it on every rank.
    If the loss cannot be computed on the made-up step, it raises RuntimeError.

    Args:
        model: a `torch.nn.Module`, or for JAX any tree of arrays, such as a model's parameters.
        loss: `loss(model, batch)` is the batch's share of the mean loss of its step. The batch
            holds tensors on the model's device or, under `jax.jit`, JAX arrays.
        batches: those of the run. A few examples are read, to learn what values are valid.
        start_step: the step from which they are read.
        row_multiple: what the rows of a made-up batch must be a multiple of, to be sharded.
        tolerance: the relative difference up to which two losses are equal. By default it follows
            from the types that the model computes in.
    """
    require_batches(batches)
    if not callable(loss):
        raise ValueError(f"loss={loss!r} is not callable. Call check_model(model, loss, batches).")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance={tolerance!r} is not a relative difference. Pass 0.01 for 1%.")
    start_step = batches.check_start(start_step)
    sample = SampleStep(batches, start_step, whole_number("row_multiple", row_multiple))
    is_torch = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    try:
        faults = (_torch_faults if is_torch else _jax_faults)(
            model, loss, sample, Precision(chosen=tolerance)
        )
    except Exception as error:
        raise RuntimeError(
            f"The check could not run, so it says nothing about the model: {error!r}. The loss "
            "must take batches of a few short rows. If it shards them, pass row_multiple."
        ) from error
    report(faults, _WAYS_OUT)


def _torch_faults(model: Any, loss: Any, sample: SampleStep, precision: Precision) -> list[Fault]:
    import torch

    from agnoload.adapters.model_check import torch_runs
    from agnoload.adapters.torch.steps import Parcel

    device = next(model.parameters(), torch.empty(0)).device

    def run(batch: Batch) -> Any:
        tensors = Parcel(batch).open()
        return loss(model, {key: value.to(device) for key, value in tensors.items()})

    def value(batch: Batch) -> float:
        return torch_runs.measured(lambda: run(batch), precision)

    with torch_runs.on_trial(model, precision):
        faults = find_faults(value, sample, precision)
        if faults or torch_runs.is_sharded(model):
            return faults
        is_finite = torch_runs.has_finite_gradient(model, lambda: run(sample.batch([[]])))
    return [] if is_finite else [_BAD_GRADIENT]


def _jax_faults(model: Any, loss: Any, sample: SampleStep, precision: Precision) -> list[Fault]:
    import jax

    compiled = jax.jit(loss)

    def value(batch: Batch) -> float:
        return float(compiled(model, batch))

    def is_finite(model: Any, batch: Any) -> Any:
        gradients = jax.tree.leaves(jax.grad(loss, allow_int=True)(model, batch))
        floats = [each for each in gradients if jax.numpy.issubdtype(each.dtype, np.floating)]
        return jax.numpy.isfinite(sum(each.sum() for each in floats))

    # TPUs multiply 32-bit numbers in 16 bits unless they are told otherwise.
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(loss)(model, sample.apart([0]))
        precision.is_coarse = bool(re.search(r"\b(b?f16|f8\w*)\[", str(program)))
        precision.is_random = bool(re.search("random_bits|threefry|rng_bit", str(program)))
        resolution = float(jax.numpy.finfo(program.out_avals[0].dtype).eps)  # type: ignore[no-untyped-call]
        precision.resolution = max(resolution, precision.resolution)
        faults = find_faults(value, sample, precision)
        return faults or ([] if jax.jit(is_finite)(model, sample.batch([[]])) else [_BAD_GRADIENT])

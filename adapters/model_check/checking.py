"""The check for anyone's own training loop, in PyTorch or in JAX."""

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from agnoload.adapters.model_check.comparisons import (
    Fault,
    Precision,
    enlargement,
    find_fault,
    on_first_that_runs,
)
from agnoload.adapters.model_check.samples import SampleStep, samples_of
from agnoload.adapters.reading import require_batches
from agnoload.batching.batches import Batch, Batches
from agnoload.core.checks import whole_number

_WAYS_OUT = {
    "random": "Turn dropout and random masking off in the function that is checked.",
    "neighbours": (
        "Give the model the segment ids, as views.causal_mask does, or plan with bucket. A Hugging "
        "Face model needs all that views.hf_packed gives, and bucket if that is not enough."
    ),
    "split": (
        "Divide the summed loss by the global count in the batch, as Shifted.loss does. Leave a "
        "term of the whole batch, as for balancing experts, out of the function that is checked."
    ),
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

    It checks that packed examples do not see each other, and that their positions restart and their
    place in the row does not matter. It also checks that padding and filler add nothing, and that
    the losses of a step's parts add up to the loss of the whole. A loss that is meant to depend on
    the batch is refused too, so check it without in-batch negatives, a term that balances experts,
    or attention across documents.

    The step is made of three real examples, cut short and given other tokens. If the loss fails on
    those, it gets whole examples, and then batches of the run's shape. The check takes about 30
    forward passes, five of them on full rows, and one backward pass. JAX compiles about seven
    programs.

    So that a fault shows in an untrained model, tiny weights are scaled up and zeros replaced by
    noise. Weights, gradients and random states are restored afterwards. A torch model runs
    uncompiled, in evaluation mode, and with very large logits scaled down. In JAX, turn dropout off
    yourself.

    Convolutions over floats, such as audio, reach into the padding. That is only a warning if it
    changes the loss by under 10%, and a model of one fixed shape, such as Whisper, may read it.

    With a sharded model, call it on every rank. Under DDP, FSDP and DeepSpeed, the gradient of
    filler is not checked. Under FSDP1 and ZeRO-3, weights are not scaled up.

    Args:
        model: a `torch.nn.Module`, or for JAX any tree of arrays, such as parameters or an NNX
            module.
        loss: `loss(model, batch)` is the batch's share of the mean loss of its step. The batch
            holds tensors on the model's device or, under `jax.jit`, JAX arrays.
        batches: those of the run. A few examples are read, to learn what values are valid.
        start_step: the step from which they are read, so that a resume reads no earlier data.
        row_multiple: what the rows of a made-up batch must be a multiple of, to be sharded.
        tolerance: the relative difference up to which two losses are equal. By default it is
            0.003%, or 3% if any part of the model computes in under 32 bits. That can hide a small
            fault, so check in 32 bits where you can.

    Raises:
        ValueError: for a fault, with its fix.
        RuntimeError: if the loss cannot be computed even on real examples.
    """
    require_batches(batches)
    if not callable(loss):
        raise ValueError(f"loss={loss!r} is not callable. Call check_model(model, loss, batches).")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance={tolerance!r} is not a relative difference. Pass 0.01 for 1%.")
    start_step = batches.check_start(start_step)
    samples = samples_of(batches, start_step, repeats=whole_number("row_multiple", row_multiple))
    is_torch = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    try:
        fault = (_torch_fault if is_torch else _jax_fault)(
            model, loss, samples, Precision(chosen=tolerance)
        )
    except Exception as error:
        raise RuntimeError(
            f"The check could not run, so it says nothing about the model: {error!r}. The loss "
            "must take batches of a few examples. If it shards their rows, pass row_multiple."
        ) from error
    if fault:
        raise ValueError(f"{fault.finding} {_WAYS_OUT[fault.kind]}")


def _torch_fault(
    model: Any, loss: Any, samples: Iterable[SampleStep], precision: Precision
) -> Fault | None:
    import torch

    from agnoload.adapters.model_check import torch_runs
    from agnoload.adapters.torch.steps import to_tensors

    device = next(model.parameters(), torch.empty(0)).device

    def run(batch: Batch) -> Any:
        return loss(model, {key: value.to(device) for key, value in to_tensors(batch).items()})

    def value(batch: Batch) -> float:
        return torch_runs.measured(lambda: run(batch), precision)

    def examine(sample: SampleStep) -> Fault | None:
        if (fault := find_fault(value, sample, precision)) or torch_runs.is_sharded(model):
            return fault
        is_finite = torch_runs.has_finite_gradient(model, lambda: run(sample.batch([[]])))
        return None if is_finite else _BAD_GRADIENT

    with torch_runs.on_trial(model, precision):
        return on_first_that_runs(samples, examine)


def _jax_fault(
    model: Any, loss: Any, samples: Iterable[SampleStep], precision: Precision
) -> Fault | None:
    import jax

    compiled, enlarged = jax.jit(loss), _with_enlarged_weights(model)

    def value(batch: Batch) -> float:
        return float(compiled(enlarged, batch))

    def is_finite(model: Any, batch: Any) -> Any:
        gradients = jax.tree.leaves(jax.grad(loss, allow_int=True)(model, batch))
        floats = [each for each in gradients if jax.numpy.issubdtype(each.dtype, np.floating)]
        return jax.numpy.isfinite(sum(each.sum() for each in floats))

    def examine(sample: SampleStep) -> Fault | None:
        text = str(program := jax.make_jaxpr(loss)(enlarged, sample.apart([0])))
        precision.is_coarse = bool(re.search(r"\b(b?f16|f8\w*)\[", text))
        precision.is_random = bool(re.search("random_bits|threefry|rng_bit", text))
        precision.convolves = "conv_general" in text
        resolution = float(jax.numpy.finfo(program.out_avals[0].dtype).eps)  # type: ignore[no-untyped-call]
        precision.resolution = max(resolution, precision.resolution)
        if fault := find_fault(value, sample, precision):
            return fault
        return None if jax.jit(is_finite)(enlarged, sample.batch([[]])) else _BAD_GRADIENT

    # TPUs multiply 32-bit numbers in 16 bits unless they are told otherwise.
    with jax.default_matmul_precision("highest"):
        return on_first_that_runs(samples, examine)


def _with_enlarged_weights(model: Any) -> Any:
    """A tree that shares all weights with `model` but those that are tiny or zero."""
    import jax
    import jax.numpy as jnp

    def summary(weight: jax.Array) -> jax.Array:
        wide = weight.astype(jnp.float32)
        return jnp.stack([jnp.sqrt((wide**2).mean()), (wide == 0).mean(), wide.min(), wide.max()])

    leaves, tree = jax.tree.flatten(model)
    weights = {
        number: leaf
        for number, leaf in enumerate(leaves)
        if getattr(leaf, "size", 0) and jnp.issubdtype(leaf.dtype, np.floating)
    }
    for number, facts in jax.jit(lambda each: jax.tree.map(summary, each))(weights).items():
        weight = weights[number]
        factor, noise = enlargement(weight.shape, *np.asarray(facts).tolist())
        if factor != 1:
            leaves[number] = (weight.astype(np.float32) * factor).astype(weight.dtype)
        if noise:
            drawn = np.random.default_rng(number).normal(0, noise, weight.shape)
            leaves[number] = jnp.where(weight == 0, drawn.astype(weight.dtype), leaves[number])
    return jax.tree.unflatten(tree, leaves)

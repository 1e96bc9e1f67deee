"""The losses of a made-up step must not depend on how its examples are laid out."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from agnoload.adapters.model_check.samples import Example, Rows, Sample, SampleStep
from agnoload.batching.batches import Batch

Loss = Callable[[Batch], float]
"""A batch's share of its step's loss."""

COARSE = 3e-2
"""The relative difference that rounding to 16 bits may make. Wrong denominators make far more."""

_FINE = 3e-5
_SINGLE = float(np.finfo(np.float32).eps)


@dataclass
class Precision:
    """How exactly a loss is computed, as far as its framework has shown while it ran.

    Attributes:
        is_coarse: whether any part of the model has fewer than 32 bits.
        resolution: the relative distance between two neighbouring values of the loss itself.
        chosen: the tolerance that the user asked for, if any.
        seed: with which random generators are seeded before each loss.
        is_random: whether the loss is known to draw random numbers that `seed` has no say in.
    """

    is_coarse: bool = False
    resolution: float = _SINGLE
    chosen: float | None = None
    seed: int = 0
    is_random: bool = False

    @property
    def tolerance(self) -> float:
        """The relative difference up to which two losses count as equal."""
        return self.chosen or (COARSE if self.is_coarse else _FINE)

    def differ(self, first: float, second: float) -> bool:
        return not math.isclose(first, second, rel_tol=self.tolerance)


@dataclass(frozen=True)
class Fault:
    """One way in which the loss depends on the layout.

    Attributes:
        kind: which comparison failed.
        finding: what was measured, as a sentence.
        is_certain: False if a sound model can give this result too. It is then a warning.
    """

    kind: Literal["random", "neighbours", "split", "filler", "padding", "packing", "future"]
    finding: str
    is_certain: bool = True


Judge = Callable[[Fault], Fault | None]
"""What a fault means for one run, or None if it does no harm there."""


def find_faults(
    loss: Loss,
    sample: Sample,
    precision: Precision,
    unpacked_loss: Loss | None = None,
    judge: Judge = lambda fault: fault,
) -> list[Fault]:
    """The faults up to the first certain one, after which the others mean little.

    `unpacked_loss` is the loss as the model would be run without packing, if that is another.
    """
    found = []
    for fault in filter(None, map(judge, _faults(loss, unpacked_loss or loss, sample, precision))):
        found.append(fault)
        if fault.is_certain:
            break
    return found


def report(faults: Iterable[Fault], ways_out: Mapping[str, str], ending: str = "") -> None:
    """Raise ValueError for a certain fault, and warn of the others."""
    for fault in faults:
        message = f"{fault.finding} {ways_out[fault.kind]}"
        if fault.is_certain:
            raise ValueError(message + ending)
        warnings.warn(message, stacklevel=3)


def _faults(loss: Loss, unpacked: Loss, sample: Sample, precision: Precision) -> Iterator[Fault]:
    together = loss(sample.apart())
    # Random masking may leave nothing to predict.
    if not math.isfinite(together) or not (together or precision.is_random):
        raise FloatingPointError(f"The loss of three short examples is {together}.")
    if sample.is_packed:
        yield from _neighbour_faults(loss, unpacked, sample, precision)
    precision.seed += 1
    is_random = precision.is_random or precision.differ(together, loss(sample.apart()))
    precision.seed -= 1
    if is_random:
        finding = "The loss is random, so padding, filler and microbatches could not be checked."
        yield Fault("random", finding, is_certain=False)
        return
    if precision.differ(together, turned := loss(sample.apart([2, 0, 1]))):
        yield Fault(
            "neighbours",
            f"Examples see each other, even across rows: the loss is {together:.6g}, and "
            f"{turned:.6g} with the same rows in another order.",
        )
    alone = [loss(sample.apart([number])) for number in range(3)]
    if precision.differ(together, sum(alone)):
        finding = (
            f"The loss depends on how a step is split: it is {together:.6g} for three examples "
            f"together, and adds up to {sum(alone):.6g} for one at a time."
        )
        # An auxiliary loss of the whole batch, as for balancing experts, makes a small difference.
        yield Fault("split", finding, not math.isclose(together, sum(alone), rel_tol=COARSE))
    if not isinstance(sample, SampleStep):
        return  # A collator chooses its own padding and packing, and makes no filler.
    a, b, c = sample.examples
    yield from _filler_faults(lambda rows: loss(sample.batch(rows)), c, alone[-1], precision)
    if sample.is_padded:
        bare = loss(sample.batch([[c]], padded=False))
        finding = f"Padding changes the loss of an example from {bare:.6g} to {alone[-1]:.6g}."
        if precision.differ(alone[-1], bare):
            # Convolutions over audio reach into the padding, whatever the mask says.
            yield Fault("padding", finding, not sample.is_continuous)
    if sample.is_packed:
        apart, packed = unpacked(sample.apart()), loss(sample.batch([[a, b], [c], []]))
        if precision.differ(apart, packed):
            yield Fault(
                "packing",
                f"Packing changes the loss of three examples from {apart:.6g} to {packed:.6g}, as "
                "if the model did not count each example's positions from its own start.",
            )


def _neighbour_faults(
    loss: Loss, unpacked: Loss, sample: Sample, precision: Precision
) -> Iterator[Fault]:
    """Whether two examples in a row affect each other's loss.

    If they are kept apart, the loss of a row is a sum of one term for each. All batches here have
    one shape, so each term is rounded alike every time, and the test is sharp even in 16 bits.
    """

    def grid_of(loss: Loss, pair: Callable[[int, int], Batch]) -> NDArray[np.float64]:
        return np.array([[loss(pair(first, second)) for second in range(3)] for first in range(3)])

    grid = grid_of(loss, sample.pair)
    if (effect := _interaction(grid)) <= 2 * precision.resolution * np.abs(grid).max():
        return  # Rounding explains it.
    # Routing to experts and auxiliary losses tie examples in different rows together just as much.
    is_large = effect > 0.05 * grid.std()
    if isinstance(sample, SampleStep):
        between_rows = grid_of(unpacked, partial(sample.pair, joined=False))
        is_certain = effect > 10 * _interaction(between_rows)
    else:
        is_certain = is_large or not precision.is_coarse
    if is_certain or is_large:
        finding = (
            f"The examples of a packed row {'' if is_certain else 'may '}see each other: what one "
            f"adds to the loss changes with the tokens of another, by {effect:.2g} of "
            f"{grid.mean():.4g}."
        )
        yield Fault("neighbours", finding, is_certain)


def _interaction(grid: NDArray[np.float64]) -> float:
    """How far a table of losses is from a sum of a term for the row and one for the column.

    >>> _interaction(np.array([[1.0, 2.0], [3.0, 4.0]])), _interaction(np.array([[1, 2], [3, 8]]))
    (0.0, 1.0)
    """
    return float((grid - grid.mean(axis=0) - grid.mean(axis=1, keepdims=True)).std())


def _filler_faults(
    of: Callable[[Rows], float], example: Example, alone: float, precision: Precision
) -> Iterator[Fault]:
    try:
        beside, only = of([[], [example], []]), of([[]])
    except Exception as error:  # It has just run on the same example without filler.
        yield Fault("filler", f"The loss fails on filler rows, with {error!r}.")
        return
    if precision.differ(alone, beside):
        yield Fault("filler", f"Filler rows change a loss from {alone:.6g} to {beside:.6g}.")
    elif not abs(only) <= _FINE * abs(alone):
        yield Fault("filler", f"A microbatch of filler alone has the loss {only:.6g}, and not 0.")

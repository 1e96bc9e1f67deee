"""The losses of a made-up step must not depend on how its examples are laid out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from agnoload.adapters.model_check.samples import Example, Rows, SampleStep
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


def find_faults(
    loss: Loss, sample: SampleStep, precision: Precision, unpacked_loss: Loss | None = None
) -> Iterator[Fault]:
    """Each fault in turn. A later one may only be the result of an earlier one.

    `unpacked_loss` is the loss as the model would be run without packing, if that is another.
    """

    def of(rows: Rows, *, padded: bool = True) -> float:
        return loss(sample.batch(rows, padded=padded))

    a, b, c = sample.examples
    together = of([[a], [b], [c]])
    if not math.isfinite(together) or not together:
        raise FloatingPointError(f"The loss of three made-up examples is {together}.")
    if sample.is_packed:
        yield from _neighbour_faults(loss, unpacked_loss or loss, sample, precision)
    precision.seed += 1
    is_random = precision.is_random or precision.differ(together, of([[a], [b], [c]]))
    precision.seed -= 1
    if is_random:
        finding = "The loss is random, so padding, filler and microbatches could not be checked."
        yield Fault("random", finding, is_certain=False)
        return
    if precision.differ(together, turned := of([[c], [a], [b]])):
        yield Fault(
            "neighbours",
            f"Examples see each other, even across rows: the loss is {together:.6g}, and "
            f"{turned:.6g} with the same rows in another order.",
        )
    alone = [of([[example]]) for example in sample.examples]
    if precision.differ(together, sum(alone)):
        finding = (
            f"The loss depends on how a step is split: it is {together:.6g} for three examples "
            f"together, and adds up to {sum(alone):.6g} for one at a time."
        )
        # An auxiliary loss of the whole batch, as for balancing experts, makes a small difference.
        yield Fault("split", finding, not math.isclose(together, sum(alone), rel_tol=COARSE))
    yield from _filler_faults(of, c, alone[-1], precision)
    if sample.is_padded and precision.differ(alone[-1], bare := of([[c]], padded=False)):
        finding = f"Padding changes the loss of an example from {bare:.6g} to {alone[-1]:.6g}."
        # Convolutions over audio reach into the padding, whatever the mask says.
        yield Fault("padding", finding, not sample.is_continuous)
    if sample.is_packed:
        apart = (unpacked_loss or loss)(sample.batch([[a], [b], [c]]))
        if precision.differ(apart, packed := of([[a, b], [c], []])):
            yield Fault(
                "packing",
                f"Packing changes the loss of three examples from {apart:.6g} to {packed:.6g}, as "
                "if the model did not count each example's positions from its own start.",
            )


def _neighbour_faults(
    loss: Loss, unpacked_loss: Loss, sample: SampleStep, precision: Precision
) -> Iterator[Fault]:
    """Whether two examples in a row affect each other's loss.

    If they are kept apart, the loss of a row is a sum of one term for each. All batches here have
    one shape, so each term is rounded alike every time, and the test is sharp even in 16 bits.
    """
    a, b, c = sample.examples
    firsts, seconds = ([sample.varied(example) for _ in range(3)] for example in (a, b))

    def grid_of(loss: Loss, rows: Callable[[Example, Example], Rows]) -> NDArray[np.float64]:
        return np.array([[loss(sample.batch(rows(x, y))) for y in seconds] for x in firsts])

    grid = grid_of(loss, lambda first, second: [[first, second], [c], [c]])
    if not (effect := interaction(grid, precision)):
        return
    # Routing to experts and auxiliary losses tie examples in different rows together just as much.
    between_rows = interaction(
        grid_of(unpacked_loss, lambda x, y: [[x], [y], [c]]), Precision(resolution=0)
    )
    if (is_certain := effect > 10 * between_rows) or effect > 0.05 * grid.std():
        finding = (
            f"The examples of a packed row {'' if is_certain else 'may '}see each other: what one "
            f"adds to the loss changes with the tokens of another, by {effect:.2g} of "
            f"{grid.mean():.4g}."
        )
        yield Fault("neighbours", finding, is_certain)


def interaction(grid: NDArray[np.float64], precision: Precision) -> float:
    """How far a table of losses is from a sum of a term for the row and one for the column.

    It is 0 if the rounding of the losses explains the difference.

    >>> interaction(np.array([[1.0, 2.0], [3.0, 4.0]]), Precision())
    0
    >>> interaction(np.array([[1.0, 2.0], [3.0, 8.0]]), Precision())
    1.0
    """
    rest = float((grid - grid.mean(axis=0) - grid.mean(axis=1, keepdims=True)).std())
    return rest if rest > 2 * precision.resolution * np.abs(grid).max() else 0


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

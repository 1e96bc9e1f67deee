"""The losses of a made-up step must not depend on how its examples are laid out."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.batches import Batch

Loss = Callable[[Batch], float]
"""A batch's share of its step's loss."""

Kind = Literal["random", "neighbours", "split", "filler", "padding", "packing", "future"]
AnySample = TypeVar("AnySample")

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
        convolves: whether the model has a convolution.
    """

    is_coarse: bool = False
    resolution: float = _SINGLE
    chosen: float | None = None
    seed: int = 0
    is_random: bool = False
    convolves: bool = False

    @property
    def tolerance(self) -> float:
        """The relative difference up to which two losses count as equal."""
        return self.chosen or (COARSE if self.is_coarse else _FINE)

    def differ(self, first: float, second: float, copies: int = 1) -> bool:
        """Rounding errors average out over the `copies` of an example in a batch."""
        averaged = max(self.tolerance / math.sqrt(copies), _FINE, 2 * self.resolution)
        tolerance = self.chosen or min(self.tolerance, averaged)
        return not math.isclose(first, second, rel_tol=tolerance)


class Fault(NamedTuple):
    """One way in which the loss depends on the layout, and what was measured, as a sentence."""

    kind: Kind
    finding: str


class Comparison(NamedTuple):
    """Two layouts of the same examples, whose losses must add up to the same.

    Attributes:
        finding: a sentence with a place for each sum.
        first: batches, each with the number of times that it counts.
        second: the same for the other layout. Without any, the first must have the loss 0.
        copies: how many short examples each layout is worth, if both are one batch of one shape.
        instead: what is compared if the loss does not take these layouts.
    """

    kind: Kind
    finding: str
    first: Sequence[tuple[int, Batch]]
    second: Sequence[tuple[int, Batch]]
    copies: int = 1
    instead: "Comparison | None" = None

    @property
    def adds_up(self) -> bool:
        """Whether it holds only for a loss that is a sum over examples."""
        return sum(n for n, _ in self.first) != sum(n for n, _ in self.second) > 0


def once(*batches: Batch) -> list[tuple[int, Batch]]:
    """One side of a comparison, in which each batch counts once."""
    return [(1, batch) for batch in batches]


class Sample(Protocol):
    """Three examples to try a loss on.

    Attributes:
        is_packed: whether a row of the run can hold several examples.
        is_made_up: whether examples were given other tokens. If not, they are whole and real.
        is_continuous: whether a sequence holds floats, as audio does.
        needs_losses: whether to give way to the next sample if an example has no loss.
    """

    is_packed: bool
    is_made_up: bool = True
    is_continuous: bool = False
    needs_losses: bool = False

    def apart(self, numbers: Sequence[int] = range(3)) -> Batch:
        """A batch of these examples, in rows of their own where there is a choice."""

    def pair(self, first: int, second: int) -> Batch:
        """A batch whose first row joins two examples, each in one of three variants."""

    def pair_apart(self, first: int, second: int) -> Batch | None:
        """The same examples in rows of their own, if there is a choice."""
        return None

    def comparisons(self) -> Iterable[Comparison]:
        """What must hold, with the plainest cause first."""

    def by_order_and_split(self) -> list[Comparison]:
        order = (
            "Examples see each other, even across rows: the loss is {:.6g}, and {:.6g} with the "
            "same rows in another order."
        )
        split = (
            "The loss depends on how a step is split: it is {:.6g} for three examples together, "
            "and adds up to {:.6g} for one at a time."
        )
        alone = once(*(self.apart([number]) for number in range(3)))
        return [
            Comparison("neighbours", order, once(self.apart()), once(self.apart([2, 0, 1]))),
            Comparison("split", split, once(self.apart()), alone),
        ]


PADDING = "Padding changes the loss from {:.6g} to {:.6g}."
OTHER_PADDING = (
    "The loss takes only padded rows, and depends on the tokens in their padding: it is {:.6g}, "
    "and {:.6g} with others there."
)
FULL_ROW = (
    "A row of full length changes the loss of its examples from {:.6g} to {:.6g}, as if the model "
    "went by their slots in the row, or by its length."
)
SWAPPED = "The loss of a packed row is {:.6g}, and {:.6g} with its examples in another order."


def three_unlike(traits: Sequence[tuple[object, ...]]) -> list[int]:
    """The first three items that repeat least of each other's traits, such as class and length.

    >>> three_unlike([("a", 9), ("a", 9), ("a", 5), ("a", 4), ("b", 4)])
    [0, 4, 2]
    """
    chosen: list[int] = []

    def repeats(number: int) -> list[int]:
        own = enumerate(traits[number])
        return [chosen.count(number), *(sum(traits[n][k] == v for n in chosen) for k, v in own)]

    for _ in range(3):
        chosen.append(min(range(len(traits)), key=repeats))
    return chosen


def on_first_that_runs(
    samples: Iterable[AnySample], examine: Callable[[AnySample], Fault | None]
) -> Fault | None:
    """What `examine` finds. If it takes no sample, the error is of the second: real data."""
    errors = []
    for sample in samples:
        try:
            return examine(sample)
        except Exception as error:
            errors.append(error)
    raise errors[:2][-1]


def find_fault(
    loss: Loss,
    sample: Sample,
    precision: Precision,
    *,
    loss_of_rows: Loss | None = None,
    must_add_up: bool = True,
) -> Fault | None:
    """The first fault, after which the others mean little.

    Args:
        loss_of_rows: a loss that is known to leave examples in their rows, and not to join them.
        must_add_up: False if steps are never split, so that the loss may be of a whole batch.
    """
    together = loss(sample.apart())
    if not math.isfinite(together) or not together:
        raise FloatingPointError(f"The loss of three examples is {together}.")
    fault = _neighbour_fault(loss, loss_of_rows, sample, precision) if sample.is_packed else None
    adds_up = True
    for comparison in () if fault else sample.comparisons():
        if adds_up or not comparison.adds_up:
            fault = _compare(loss, comparison, sample, precision, together)
        if fault and fault.kind == "split" and not must_add_up:
            fault, adds_up = None, False
        if fault:
            break
    if fault is None:
        return None
    precision.seed += 1
    if precision.is_random or precision.differ(together, loss(sample.apart())):
        return Fault("random", "The loss is random, so its layouts cannot be compared.")
    precision.seed -= 1
    return fault


def _compare(
    loss: Loss, comparison: Comparison, sample: Sample, precision: Precision, scale: float
) -> Fault | None:
    kind, finding, first, second, copies, instead = comparison
    try:
        before = [count * loss(batch) for count, batch in first]
        after = [count * loss(batch) for count, batch in second]
    except Exception as error:
        if kind == "filler":  # It has just run on the same examples without filler.
            return Fault(kind, f"The loss fails on filler rows, with {error!r}.")
        if instead is None:
            raise
        return _compare(loss, instead, sample, precision, scale)
    one, other = sum(before), sum(after)
    if kind == "split" and sample.needs_losses and not (all(after) and math.isfinite(other)):
        raise FloatingPointError("A short example has no loss.")  # and so would show nothing
    if not (precision.differ(one, other, copies) if second else not abs(one / scale) <= _FINE):
        return None
    is_by_design = sample.is_continuous and precision.convolves
    if kind == "padding" and is_by_design and math.isclose(one, other, rel_tol=0.1):
        warnings.warn(
            "This model's convolutions reach into the padding of a sequence of floats, as they do "
            "under any loader. That changes its loss by less than 10%.",
            stacklevel=1,
        )
        return None
    return Fault(kind, finding.format(one, other))


def _neighbour_fault(
    loss: Loss, loss_of_rows: Loss | None, sample: Sample, precision: Precision
) -> Fault | None:
    """Whether two examples in a row affect each other's loss.

    If they are kept apart, the loss of a row is a sum of one term for each. Made-up examples keep
    their slots, so each term is rounded alike every time, and the test is sharp even in 16 bits.
    """
    pairs = [(first, second) for first in range(3) for second in range(3)]
    grid = np.reshape([loss(sample.pair(*pair)) for pair in pairs], (3, 3))
    rounding = max(2 * precision.resolution, 0 if sample.is_made_up else precision.tolerance / 10)
    if (effect := _interaction(grid)) <= rounding * np.abs(grid).max():
        return None
    # Routing to experts and auxiliary losses tie examples in different rows together just as much.
    between_rows = math.inf if precision.is_coarse else 0.0
    if all(apart := [sample.pair_apart(*pair) for pair in pairs]):
        losses = [(loss_of_rows or loss)(batch) for batch in apart if batch]
        between_rows = _interaction(np.reshape(losses, (3, 3)))
    is_large = effect > max(0.05 * grid.std(), (precision.chosen or 0) * abs(grid.mean()))
    if effect <= 10 * between_rows and (loss_of_rows or not is_large):
        return None
    return Fault(
        "neighbours",
        "The examples of a packed row see each other: what one adds to the loss changes with the "
        f"tokens of another, by {effect:.2g} of {grid.mean():.4g}.",
    )


def _interaction(grid: NDArray[np.float64]) -> float:
    """How far a table of losses is from a sum of a term for the row and one for the column.

    >>> _interaction(np.array([[1.0, 2.0], [3.0, 4.0]])), _interaction(np.array([[1, 2], [3, 8]]))
    (0.0, 1.0)
    """
    return float((grid - grid.mean(axis=0) - grid.mean(axis=1, keepdims=True)).std())


def enlargement(
    shape: Sequence[int], rms: float, zeros: float, least: float, most: float
) -> tuple[float, float]:
    """How a weight is changed for the check, so that it hides no leak by being tiny or zero.

    It gives a factor, which is a power of two and so can be undone exactly, and the size of the
    noise that is to replace zeros. `zeros` is their share. A mask keeps its zeros.

    >>> enlargement((), 0.0, 1.0, 0.0, 0.0), enlargement((64, 64), 2**-14, 0.0, -1e-4, 1e-4)
    ((1.0, 0.25), (1024.0, 0.0))
    """
    is_matrix = sum(size > 1 for size in shape) > 1
    usual = 0.5 / math.sqrt(max(shape)) if is_matrix else 0.25
    is_tiny = 0 < rms < usual / (4 if is_matrix else 64)
    factor = 2.0 ** min(round(math.log2(usual / rms)), 100) if is_tiny else 1.0
    is_unset = zeros == 1 or (zeros >= 1 / 8 and least < 0 < most)
    return factor, usual if is_unset else 0.0

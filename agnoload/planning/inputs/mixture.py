"""Several sources drawn in set proportions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Context
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal

from agnoload.checks import one_of, whole_number
from agnoload.planning.inputs.lengths import Columns, LengthsLike, check_lengths


@dataclass(frozen=True, eq=False)
class Mixture:
    """What `mix` returns. A source is its lengths, or for `fixed` just its size."""

    sources: Mapping[str, Columns | int]
    weights: tuple[Fraction, ...] | None
    temperature: Fraction
    by: Literal["tokens", "examples"]

    def sizes(self) -> list[int]:
        return [
            s if isinstance(s, int) else len(next(iter(s.values()))) for s in self.sources.values()
        ]

    def amounts(self) -> list[int]:
        """The tokens or examples of each source, whichever the shares are of."""
        if self.by == "examples":
            return self.sizes()
        return [
            sum(int(column.sum(dtype="int64")) for column in source.values())
            for source in self.sources.values()
            if not isinstance(source, int)
        ]

    def shares(self, amounts: Sequence[int]) -> list[Fraction]:
        """The share asked of each source, given how many tokens or examples each holds."""
        weights = self.weights or [_root(amount, self.temperature) for amount in amounts]
        for name, weight, amount in zip(self.sources, weights, amounts, strict=True):
            if not amount and (weight or not any(amounts)):
                raise ValueError(
                    f"The source {name!r} has no {self.by} left to draw. "
                    "Remove it from the mixture, or widen the limits on length."
                )
        return [weight / sum(weights) for weight in weights]

    def passes(self, amounts: Sequence[int]) -> list[Fraction]:
        """Passes over each source in one epoch, which holds as much as all sources together."""
        shares = self.shares(amounts)
        total = sum(amount for amount, share in zip(amounts, shares, strict=True) if share)
        return [share * total / max(n, 1) for share, n in zip(shares, amounts, strict=True)]

    def describe(self) -> dict[str, Any]:
        return {
            "sources": list(self.sources),
            "weights": self.weights and [str(w / sum(self.weights)) for w in self.weights],
            "temperature": str(self.temperature),
            "by": self.by,
        }


def mix(
    sources: Mapping[str, LengthsLike | int],
    *,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    temperature: float | None = None,
    by: Literal["tokens", "examples"] | None = None,
) -> Mixture:
    """Mix sources. Pass the result to a planner in place of `lengths` or `num_examples`.

    Example ids count through the sources in the order given. Each source runs through its own
    passes; one epoch of the mixture holds as many tokens (or examples) as all sources together.

    Args:
        sources: `{name: lengths}`, with the same features in each. For `fixed`, a source's
            number of examples is enough.
        weights: the sources' shares, on any scale, by name or in order.
        temperature: instead of weights, shares in proportion to size ** (1 / temperature).
            With neither, it is 1, and an epoch holds every example once.
        by: what the shares are of. The default is `"tokens"`, summed over features, or
            `"examples"` where sources are given by size.

    >>> mix({"web": [5, 9, 7], "books": [40]}, weights={"web": 3, "books": 1}).shares([21, 40])
    [Fraction(3, 4), Fraction(1, 4)]
    """
    if not isinstance(sources, Mapping) or not sources:
        found = "none" if isinstance(sources, Mapping) else f"a {type(sources).__name__}"
        raise ValueError(f"mix needs named sources, but got {found}. Pass {{name: lengths}}.")
    if weights is not None and temperature is not None:
        raise ValueError(f"Both weights and temperature={temperature} set the shares. Pass one.")
    checked = {name: _source(name, source) for name, source in sources.items()}
    sized = [name for name, source in checked.items() if isinstance(source, int)]
    by = one_of("by", by or ("examples" if sized else "tokens"), ["tokens", "examples"])
    if sized and by == "tokens":
        raise ValueError(
            f"by='tokens' needs lengths, but {sized[0]!r} is only a number of examples. "
            "Pass its lengths, or by='examples'."
        )
    features = {name: list(s) for name, s in checked.items() if not isinstance(s, int)}
    if len(set(map(tuple, features.values()))) > 1:
        raise ValueError(
            f"The sources have different features: {features}. "
            "Rename them to match, with open_source(..., features={new: old})."
        )
    heat = Fraction(1) if temperature is None else _fraction("temperature", temperature)
    if not heat:
        raise ValueError("temperature=0 gives no shares. Pass a positive number, such as 3.3.")
    return Mixture(checked, None if weights is None else _weights(weights, list(checked)), heat, by)


def _source(name: str, source: Any) -> Columns | int:
    if not isinstance(name, str):
        raise ValueError(f"The source name {name!r} is not text. Name sources with str.")
    if isinstance(source, Integral):
        return whole_number(f"sources[{name!r}]", source)
    try:
        return check_lengths(source)
    except ValueError as error:
        raise ValueError(f"In the source {name!r}: {error}") from None


def _weights(weights: Any, names: list[str]) -> tuple[Fraction, ...]:
    if not isinstance(weights, Mapping) and hasattr(weights, "__len__"):
        weights = dict(zip(names, weights, strict=True)) if len(weights) == len(names) else weights
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise ValueError(f"weights={weights} does not match the sources. Give one each: {names}.")
    checked = tuple(_fraction(f"weights[{name!r}]", weights[name]) for name in names)
    if not any(checked):
        raise ValueError(f"weights={weights} are all 0. Make at least one positive.")
    return checked


def _fraction(name: str, value: Any) -> Fraction:
    if not isinstance(value, Real) or not 0 <= float(value) < float("inf"):
        raise ValueError(f"{name}={value!r} is not usable. Pass a finite, non-negative number.")
    # Through text, so that weights of 0.3 and 0.7 give the very plan of 3 and 7.
    return Fraction(str(value))


def _root(amount: int, temperature: Fraction) -> Fraction:
    """amount ** (1 / temperature), in decimal: the C library's pow differs between machines."""
    if temperature == 1 or not amount:
        return Fraction(amount)
    exact = Context(prec=30, rounding="ROUND_HALF_EVEN")
    scaled = exact.multiply(exact.ln(amount), temperature.denominator)
    return Fraction(exact.exp(exact.divide(scaled, temperature.numerator)))

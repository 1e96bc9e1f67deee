"""Several sources drawn in set proportions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Context
from fractions import Fraction
from itertools import islice
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np

from agnoload.core.checks import one_of, whole_number
from agnoload.core.fields import ALONG, named_leader, usual_role
from agnoload.planning.inputs.lengths import Columns, LengthsLike, check_lengths, size_of

By = Literal["tokens", "examples"]
Weights = Mapping[str, float] | Sequence[float]


@dataclass(frozen=True, eq=False)
class Mixture:
    """What `mix` returns.

    Attributes:
        sources: each source's lengths or, for `fixed`, just its size. The sources of an inner
            mixture are listed here too, as "group/name".
        members: what was given to `mix`, by name: an inner mixture, or None for a source.
        weights: the members' weights, or None if their sizes decide.
        temperature: how far those sizes are evened out.
        by: what the shares are of.
        feature: the one whose tokens are shared out, or None for the sum of all.
        max_passes: the most passes over each source of that name, or in the group of that name.
            The name "" stands for every source, also one that is added later.
    """

    sources: Mapping[str, Columns | int]
    members: Mapping[str, "Mixture | None"]
    weights: tuple[Fraction, ...] | None
    temperature: Fraction
    by: By
    feature: str | None = None
    max_passes: Mapping[str, float] = field(default_factory=dict)

    def sharing_out(self, feature: str | None) -> Self:
        """The mixture, and all its groups, with shares of this feature's tokens."""
        members = {name: m and m.sharing_out(feature) for name, m in self.members.items()}
        return replace(self, members=members, feature=feature)

    def with_features(self, features: Collection[str]) -> Self:
        """The mixture with these features in every source. One that a source lacks is empty.

        But a mask is as long as its tokens, so that every source's tokens count equally often.
        """
        sized = {name: s for name, s in self.sources.items() if not isinstance(s, int)}
        lacking = {f for source in sized.values() for f in features if f not in source}
        masks = {
            f
            for f in lacking
            if usual_role(f) in ALONG and all(_has_twin(f, s) for s in sized.values() if f in s)
        }
        sources = dict(self.sources)
        for name, source in sized.items():
            empty = np.broadcast_to(np.uint8(0), size_of(source))
            own = sorted(source, key=lambda f: (usual_role(f) in ALONG, usual_role(f) != "tokens"))
            made = {f: source[named_leader(f, own) or own[0]] for f in masks - source.keys()}
            sources[name] = {f: (made | source).get(f, empty) for f in sorted({*features, *source})}
        return replace(self, sources=sources)

    def sizes(self) -> list[int]:
        """The number of examples in each source."""
        return [s if isinstance(s, int) else size_of(s) for s in self.sources.values()]

    def amounts(self) -> list[int]:
        """The tokens or examples of each source, whichever the shares are of."""
        if self.by == "examples":
            return self.sizes()
        return [
            sum(int(c.sum(dtype="int64")) for f, c in source.items() if self.feature in (f, None))
            for source in self.sources.values()
            if not isinstance(source, int)
        ]

    def shares(self, amounts: Sequence[int]) -> list[Fraction]:
        """The share asked of each source, given how many tokens or examples each holds."""
        parts = self._by_member(amounts)
        weights = self.weights or [_root(sum(part), self.temperature) for part in parts]
        total, shares = sum(weights), []
        for (name, inner), weight, part in zip(self.members.items(), weights, parts, strict=True):
            if not any(part) and (weight or not total):
                raise ValueError(nothing_left(name, self.feature or self.by))
            within = inner.shares(part) if inner and weight else [Fraction(1)] * len(part)
            shares += [weight / total * share for share in within]
        return shares

    def shares_within_groups(self) -> list[float]:
        """Each source's share of the inner mixture that holds it, or 1 if none does."""
        shares: list[Fraction | int] = []
        for inner in self.members.values():
            amounts = inner.amounts() if inner else [0]
            shares += inner.shares(amounts) if inner and any(amounts) else [1] * len(amounts)
        return [float(share) for share in shares]

    def _by_member(self, amounts: Sequence[int]) -> list[list[int]]:
        rest = iter(amounts)
        return [list(islice(rest, len(m.sources) if m else 1)) for m in self.members.values()]

    def describe(self) -> dict[str, Any]:
        """The options as JSON values, for a state."""
        total = sum(self.weights or ())
        groups = {name: inner.describe() for name, inner in self.members.items() if inner}
        return {
            "sources": list(self.members),
            "weights": self.weights and [str(weight / total) for weight in self.weights],
            "temperature": str(self.temperature),
            "by": self.by,
            **({"groups": groups} if groups else {}),
            **({"feature": self.feature} if self.feature else {}),
        }


Sources = Mapping[str, LengthsLike | Mixture | int]
"""`{name: lengths}`, with a mixture for a group of sources, or for `fixed` a number of examples."""


def nothing_left(name: str, by: str) -> str:
    """The message for a source that has a weight but nothing to draw."""
    return (
        f"The source {name!r} has no {by} left to draw. "
        "Remove it from the mixture, or widen the limits on length."
    )


def _has_twin(feature: str, source: Columns) -> bool:
    return any(f != feature and np.array_equal(source[f], source[feature]) for f in source)


def columns_by_source(lengths: LengthsLike | Mixture) -> list[Columns]:
    """The checked lengths of each source. A plain data set is one source."""
    if not isinstance(lengths, Mixture):
        return [check_lengths(lengths)]
    sources = []
    for name, source in lengths.sources.items():
        if isinstance(source, int):
            raise ValueError(
                f"The source {name!r} is only a number of examples ({source}), which suits "
                "`fixed`. Give `mix` its lengths."
            )
        sources.append(source)
    return sources


def mix(
    sources: Sources,
    *,
    weights: Weights | None = None,
    temperature: float | None = None,
    by: By | None = None,
    feature: str | None = None,
    max_passes: float | Mapping[str, float] | None = None,
) -> Mixture:
    """Mix sources. Pass the result to a planner in place of `lengths` or `num_examples`.

    Example ids count through the sources in the order given. Each source runs through its own
    passes; one epoch of the mixture holds as many tokens (or examples) as all sources together.

    Sources take turns evenly. Any positive weight is served, and a rare source comes early in the
    run. The examples of a source with no share are counted as dropped.

    Args:
        sources: `{name: lengths}`. At least one feature must be in all of them. One that a source
            lacks has length 0 there, unless it is a mask, so give a planner's `min_length` by
            feature. For `fixed`, a source's number of examples is enough. A mixture can stand in
            for a source: it is then a group with one weight, and its sources are named
            "group/name".
        weights: the sources' shares, on any scale, by name or in order.
        temperature: instead of weights, shares in proportion to `size ** (1 / temperature)`. With
            neither, it is 1, and an epoch holds every example once.
        by: what the shares are of. The default is `"tokens"`, summed over features, or `"examples"`
            where sources are given by size or inner mixtures are by examples.
        feature: the feature whose tokens are shared out, such as the text beside image patches.
        max_passes: a plan that goes through a source more often is refused, also after a change. It
            is one number, or `{source or group: number}` for some. Skipped steps count, and so does
            the rest of a restarted pass. It changes no step, so a run may resume under another.

    >>> mix({"web": [5, 9, 7], "books": [40]}, weights={"web": 3, "books": 1}).shares([21, 40])
    [Fraction(3, 4), Fraction(1, 4)]
    """
    if not isinstance(sources, Mapping) or not sources:
        found = "none" if isinstance(sources, Mapping) else f"a {type(sources).__name__}"
        raise ValueError(f"mix needs named sources, but got {found}. Pass {{name: lengths}}.")
    if weights is not None and temperature is not None:
        raise ValueError(f"Both weights and temperature={temperature} set the shares. Pass one.")
    checked = _flattened(sources)
    members = {name: s if isinstance(s, Mixture) else None for name, s in sources.items()}
    groups = {name: inner.by for name, inner in members.items() if inner}
    sized = [name for name, source in checked.items() if isinstance(source, int)]
    by = by or ("examples" if sized or "examples" in groups.values() else "tokens")
    by = one_of("by", by, ["tokens", "examples"])
    if odd := [name for name, inner_by in groups.items() if inner_by != by]:
        raise ValueError(
            f"The group {odd[0]!r} has shares by {groups[odd[0]]}, but this mixture has them by "
            f"{by}. Pass the same by= to both."
        )
    if sized and by == "tokens":
        raise ValueError(
            f"by='tokens' needs lengths, but {sized[0]!r} is only a number of examples. "
            "Pass its lengths, or by='examples'."
        )
    features = {name: list(s) for name, s in checked.items() if not isinstance(s, int)}
    if features and not set.intersection(*map(set, features.values())):
        raise ValueError(
            f"The sources have different features, and none is in all of them: {features}. "
            "Rename them to match, with open_source(..., features={new: old})."
        )
    feature = _shared_feature(feature, by, members, features)
    heat = Fraction(1) if temperature is None else _fraction("temperature", temperature)
    if not heat:
        raise ValueError("temperature=0 gives no shares. Pass a positive number, such as 3.3.")
    mixture = Mixture(
        sources=checked,
        members=members,
        weights=None if weights is None else check_weights(weights, list(members)),
        temperature=heat,
        by=by,
        max_passes=_caps(max_passes, members, checked),
    )
    every = {name for names in features.values() for name in names}
    return mixture.sharing_out(feature).with_features(every)


def _shared_feature(
    given: str | None,
    by: By,
    members: Mapping[str, Mixture | None],
    features: Mapping[str, Sequence[str]],
) -> str | None:
    """The `feature` that a mixture or one of its groups names. `features` are by source."""
    named = [given, *(inner.feature for inner in members.values() if inner)]
    if not (found := [each for each in named if each is not None]):
        return None
    feature, *others = found
    if by != "tokens":
        raise ValueError(f"feature={feature!r} shares out tokens, but by={by!r}. Leave one out.")
    one_of("feature", feature, sorted({name for names in features.values() for name in names}))
    if odd := [other for other in others if other != feature]:
        raise ValueError(
            f"A group has shares of feature={odd[0]!r}, but the mixture around it has them of "
            f"{feature!r}. Pass the same feature= to both."
        )
    if lacking := [name for name, own in features.items() if feature not in own]:
        raise ValueError(
            f"The source {lacking[0]!r} has no {feature!r} to share out. Pass as feature= one "
            "that all sources have, or by='examples'."
        )
    return feature


def _caps(
    given: float | Mapping[str, float] | None,
    members: Mapping[str, Mixture | None],
    sources: Collection[str],
) -> dict[str, float]:
    """`max_passes` by name, with those of the groups."""
    caps = {
        f"{name}/{within}".removesuffix("/"): cap
        for name, inner in members.items()
        for within, cap in (inner.max_passes if inner else {}).items()
    }
    if given is None:
        return caps
    for name, value in given.items() if isinstance(given, Mapping) else [("", given)]:
        if not isinstance(name, str) or not any(is_within(each, name) for each in sources):
            raise ValueError(
                f"max_passes names the unknown source {name!r}. The sources are {list(sources)}."
            )
        if not (cap := float(_fraction("max_passes", value))):
            raise ValueError(
                "max_passes=0 allows nothing. To leave a source out, give it weight 0."
            )
        caps[name] = min(cap, caps.get(name, cap))
    return caps


def is_within(source: str, name: str) -> bool:
    """Whether a name is that of this source, of a group that holds it, or "" for all."""
    return name in ("", source) or source.startswith(f"{name}/")


def _flattened(sources: Sources) -> dict[str, Columns | int]:
    flat: dict[str, Columns | int] = {}
    for name, source in sources.items():
        if not isinstance(name, str):
            raise ValueError(f"The source name {name!r} is not text. Name sources with str.")
        if isinstance(source, Mixture):
            found = {f"{name}/{inner}": lengths for inner, lengths in source.sources.items()}
        else:
            found = {name: _source(name, source)}
        if twice := [each for each in found if each in flat]:
            raise ValueError(f"Two sources would both be named {twice[0]!r}. Rename one.")
        flat |= found
    return flat


def _source(name: str, source: LengthsLike | int) -> Columns | int:
    if isinstance(source, Integral):
        return whole_number(f"sources[{name!r}]", source)
    try:
        return check_lengths(source)
    except ValueError as error:
        raise ValueError(f"In the source {name!r}: {error}") from None


def weights_by_name(weights: Weights, names: list[str]) -> Mapping[str, float]:
    """One weight for each name, from a dict or from a sequence in the same order."""
    if not isinstance(weights, Mapping) and hasattr(weights, "__len__"):
        weights = dict(zip(names, weights, strict=True)) if len(weights) == len(names) else weights
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise ValueError(f"weights={weights} does not match the sources. Give one each: {names}.")
    return weights


def check_weights(given: Weights, names: list[str]) -> tuple[Fraction, ...]:
    weights = weights_by_name(given, names)
    checked = tuple(_fraction(f"weights[{name!r}]", weights[name]) for name in names)
    if not any(checked):
        raise ValueError(f"weights={weights} are all 0. Make at least one positive.")
    return checked


def _fraction(name: str, value: Any) -> Fraction:
    if getattr(value, "ndim", None) == 0 and not isinstance(value, Real):
        value = value.item()  # Weights that follow the loss come as JAX, torch or NumPy scalars.
    if not isinstance(value, Real) or not 0 <= float(value) < float("inf"):
        raise ValueError(f"{name}={value!r} is not usable. Pass a finite, non-negative number.")
    # Going through text makes weights of 0.3 and 0.7 give the very plan of 3 and 7.
    return Fraction(str(value))


def _root(amount: int, temperature: Fraction) -> Fraction:
    """`amount ** (1 / temperature)` in decimal arithmetic, since `pow` varies by machine."""
    if temperature == 1 or not amount:
        return Fraction(amount)
    exact = Context(prec=30, rounding="ROUND_HALF_EVEN")
    scaled = exact.multiply(exact.ln(amount), temperature.denominator)
    return Fraction(exact.exp(exact.divide(scaled, temperature.numerator)))

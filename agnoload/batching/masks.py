"""Settling, once, which tokens of each sequence are real and which of them carry a loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agnoload.batching.mask_names import (
    FLAG_MASKS,
    is_companion,
    is_labels,
    named_feature,
    told_names,
    usual_names,
)
from agnoload.batching.samples import Samples
from agnoload.batching.schema import Feature


@dataclass(frozen=True)
class Masks:
    """The masks of one planned feature.

    Attributes:
        padding: the feature that is off where the source itself has padded the example, if any.
        loss: the features that must all be on for a token to carry a loss.
    """

    padding: str | None
    loss: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.padding]), *self.loss]))


def settle_masks(
    features: Mapping[str, Feature],
    samples: Samples,
    told: Any,
    declared: Mapping[str, str],
    held: Sequence[set[str]],
) -> dict[str, Masks]:
    """The masks of each planned feature that has any.

    1. Its `attention_mask` marks its padding. So does -100 in `labels` that are a sequence of their
       own, as a decoder's are.
    2. Its loss mask is the one in `told`; or else the one that the source has `declared`, or holds
       under a usual name.
    3. Its `labels` leave out whatever they have as -100, on top of that.

    If `told` is False, only the first of these applies. In a mixture, `held` has the features of
    each source, and `told` may name a mask for each.
    """
    names = told_names(told)
    owners = _possible_masks(features, samples, {*names, *declared})
    if unknown := [name for name in names if name not in owners]:
        raise ValueError(
            f"loss_mask={unknown[0]!r} is not a sequence feature that is as long as a planned one. "
            f"Pass one of {list(owners)}."
        )
    settled = {}
    for planned in (name for name, feature in features.items() if feature.follows == name):
        own = [name for name, owner in owners.items() if owner == planned]
        given = [name for name in names if name in own and not is_labels(name)]
        if any(len(each.intersection(given)) > 1 for each in held or [set(given)]):
            raise ValueError(
                f"loss_mask has {given}, which all follow {planned!r}. Pass one for each feature, "
                "and say which each follows in aligned={...} if their lengths do not tell."
            )
        flags = [n for n in (*declared, *usual_names(FLAG_MASKS, planned)) if n in own]
        labels = [name for name in names if name in own and is_labels(name)]
        labels += [n for n in usual_names(["labels"], planned) if n in own and _is_int(features[n])]
        loss = [*(given or flags[:1]), *labels[:1]] if names or told is None else []
        padding = next((n for n in usual_names(["attention_mask"], planned) if n in own), None)
        if planned == "labels" and planned not in owners and _is_int(features[planned]):
            padding = padding or planned
        if padding or loss:
            settled[planned] = Masks(padding, tuple(dict.fromkeys(loss)))
    return settled


def _possible_masks(
    features: Mapping[str, Feature], samples: Samples, named: set[str]
) -> dict[str, str]:
    """Each feature with one number for every token of another, and that other feature."""
    flat = {name: f.follows for name, f in features.items() if f.follows and not f.trailing}
    owners = {name: follows for name, follows in flat.items() if follows != name}
    # `pack(source.lengths)` plans masks as features, if the source lists their lengths too.
    planned = [name for name, feature in features.items() if feature.follows == name]
    usual = {n for f in planned for n in usual_names(["labels", *FLAG_MASKS], f)} | named
    masks = [name for name in planned if name in usual or is_companion(name, planned)]
    sequences = [name for name in planned if name not in masks or name == "labels"]
    for mask in (name for name in masks if name in flat):
        alike = [name for name in sequences if name != mask and samples.are_as_long(mask, name)]
        if alike:
            owners[mask] = named_feature(mask, alike) or alike[0]
    # A feature that was aligned with a planned mask belongs to what that mask belongs to.
    return {name: owners.get(owner, owner) for name, owner in owners.items()}


def _is_int(feature: Feature) -> bool:
    return feature.dtype.kind == "i" and not feature.trailing

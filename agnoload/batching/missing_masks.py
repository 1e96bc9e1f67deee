"""Masks that only some sources of a mixture have, or only some examples."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from agnoload.batching.examples import Example
from agnoload.batching.made_features import MadeFeature, end_to_end, filled
from agnoload.batching.mask_names import (
    all_usual_masks,
    is_companion,
    is_labels,
    told_names,
    usual_feature,
)
from agnoload.batching.options import Options
from agnoload.core.ragged import Ints


class MixtureMasks:
    """The masks that some source of a mixture has. All others are given them too.

    `held` are the features of each source. `planned` is None if the plan knows no lengths.
    """

    def __init__(
        self,
        held: Sequence[set[str]],
        declared: Mapping[str, str],
        planned: Sequence[str] | None,
        options: Options,
    ) -> None:
        anywhere: set[str] = set().union(*held)
        if planned is None:
            shared = sorted(anywhere.intersection(*filter(None, held)))
            planned = [name for name in shared if name not in all_usual_masks(shared)]
        planned = list(dict.fromkeys([*planned, *options.pad_to]))
        planned = [name for name in planned if not is_companion(name, planned)]
        best_first = [*told_names(options.loss_mask), *declared, *all_usual_masks(planned)]
        features = {
            name: options.aligned.get(name) or declared.get(name) or usual_feature(name, planned)
            for name in best_first
            if name in anywhere and (options.features is None or name in options.features)
        }
        self._features = {name: feature for name, feature in features.items() if feature}

    def missing_from(self, held: Collection[str]) -> dict[str, MadeFeature]:
        """How to make the masks that are not among these features.

        Each is a copy of the mask that does its job under another name, if one is held. Otherwise
        it has every token on.
        """
        made = {}
        own = {self._job(name): name for name in reversed(self._features) if name in held}
        for mask, feature in self._features.items():
            if mask in held or feature not in held:
                continue
            if stand_in := own.get(self._job(mask)):
                made[mask] = MadeFeature((stand_in,), end_to_end)
            else:
                make = end_to_end if is_labels(mask) else partial(filled, 1)
                made[mask] = MadeFeature((feature,), make)
        return made

    def _job(self, mask: str) -> tuple[str, str]:
        """The feature that a mask belongs to, and what it says about it."""
        kinds = ("decoder_attention_mask", "attention_mask")
        kind = next((kind for kind in kinds if mask.endswith(kind)), "flags")
        return self._features[mask], "labels" if is_labels(mask) else kind


def warn_of_unused_mask(source: str, mask: str) -> None:
    warnings.warn(
        f"The source {source!r} has the mask {mask!r}, but it is not applied, since others lack it "
        "and the plan does not tell which feature it belongs to. Say so in aligned={...}. Or, to "
        "ignore it, pass features=[...].",
        stacklevel=5,
    )


def report_stray_masks(
    examples: Sequence[Example], ids: Ints, masks: Collection[str], is_augmented: bool
) -> None:
    """Speak up if an example has one of these masks, which the batches do not have."""
    for mask in sorted(masks):
        having = (n for n, each in zip(ids, examples, strict=True) if _is_sequence(each.get(mask)))
        if (number := next(having, None)) is None:
            continue
        problem = (
            f"has the mask {mask!r}, but the examples from which batches take their form have "
            "none, so it is not applied. Give every example the mask, with all tokens on where "
            "none is to be left out. Or, to ignore it, pass features=[...]."
        )
        if is_augmented:
            raise ValueError(f"After augment, example {number} {problem}")
        # The text names no example, so that Python shows it only once.
        warnings.warn(f"Some example {problem}", stacklevel=2)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) == 1  # type: ignore[arg-type]

"""How the keys of a batch say which tokens carry a loss. `Batches` writes them; views read them.

A batch holds only arrays, so that it can pass through `jit`, workers and tf.data. A feature `m` is
a loss mask if the batch has the count `m_num_tokens`, or the scalar `m_masks_f`. That *marker* is
there only when it is needed: if the counts are absent, or if `usual_feature` would not find `f`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""The label of a token that carries no loss, as in PyTorch and Hugging Face."""

FLAG_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
"""The names under which a source is taken to hold a loss mask: our own, and those of TRL."""

COUNTS = ("num_tokens", "num_next_tokens", "num_row_targets")
"""The global counts of a feature's or a mask's tokens: all of them, those that do not start a
segment, and those that do not start a row.
"""


def is_labels(mask: str) -> bool:
    """Whether a mask holds labels, of which 0 is one, and not flags."""
    return mask == "labels" or mask.endswith("_labels")


def marker(mask: str, feature: str) -> str:
    return f"{mask}_masks_{feature}"


def stem(feature: str) -> str:
    """What the names of a feature's masks start with.

    >>> stem("chosen_input_ids"), stem("chosen")
    ('chosen_', 'chosen_')
    """
    return feature.removesuffix("input_ids") if feature.endswith("input_ids") else f"{feature}_"


def usual_feature(mask: str, planned: Sequence[str]) -> str | None:
    """The planned feature that a mask belongs to, as far as names can tell.

    >>> usual_feature("chosen_mask", ["chosen", "rejected"]), usual_feature("m", ["a", "b"])
    ('chosen', None)
    """
    if len(planned) == 1:
        return planned[0]
    return named_feature(mask, planned) or ("targets" if "targets" in planned else None)


def named_feature(name: str, planned: Sequence[str]) -> str | None:
    """The planned feature that `name` starts like, if there is one."""
    if name.startswith("decoder_") and "labels" in planned:
        return "labels"
    return max((f for f in planned if name.startswith(stem(f))), key=len, default=None)


def is_companion(name: str, planned: Sequence[str]) -> bool:
    """Whether a tokeniser made this feature beside another, and not as a sequence of its own."""
    kinds = ("attention_mask", "token_type_ids", "special_tokens_mask", "position_ids")
    stems = ["", "decoder_", *map(stem, planned)]
    return len(planned) > 1 and any(name == start + kind for start in stems for kind in kinds)


def usual_names(kinds: Sequence[str], feature: str) -> list[str]:
    """What a tokeniser or trainer would call these kinds of mask of a feature, best first.

    >>> usual_names(["labels"], "chosen_input_ids")
    ['chosen_labels', 'labels']
    """
    decoder = ["decoder_"] if feature in ("labels", "targets") else []
    return [start + kind for start in (stem(feature), *decoder, "") for kind in kinds]


def all_usual_masks(planned: Sequence[str]) -> list[str]:
    """Every name under which a source is taken to hold a mask of these features, best first."""
    kinds = ["attention_mask", "labels", *FLAG_MASKS]
    return [name for feature in planned for name in usual_names(kinds, feature)]


def told_names(told: Any) -> list[str]:
    """The masks that `Batches(loss_mask=told)` names."""
    names = [] if told is None or told is False else [told] if isinstance(told, str) else told
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"loss_mask={told!r} names no feature. Pass a name, a list of names, or False for none."
        )
    return list(names)


def is_on(mask: str, values: NDArray[Any]) -> NDArray[np.bool_]:
    on: NDArray[np.bool_] = np.ones(values.shape, bool) if is_labels(mask) else values != 0
    if values.dtype.kind in "if":
        on &= values != IGNORED
    return on

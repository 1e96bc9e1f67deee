"""What each feature of a source is. This is the only place that goes by the names of features."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from agnoload.core.ragged import DType

IGNORED = -100
"""The label of a token that carries no loss, as in PyTorch and Hugging Face."""

COUNTS = ("num_tokens", "num_next_tokens", "num_row_targets")
"""The global counts of a sequence or a loss mask: over all tokens, over those that do not start a
segment, and over those that do not start a row.
"""

Role = Literal["tokens", "padding_mask", "loss_mask", "labels", "positions", "other"]
MASKS: tuple[Role, ...] = ("padding_mask", "loss_mask", "labels")
"""The roles that decide which tokens count."""
ALONG: tuple[Role, ...] = (*MASKS, "positions")
"""The roles of features that only describe another sequence, token by token."""

SEQ_LENGTHS = "seq_lengths"
"""TRL's name for the lengths of the examples that it has packed into one."""

# The usual names, in any letter case. Each may have a prefix, as in `chosen_labels`.
_USUAL_NAMES: dict[Role, str] = {
    "loss_mask": "(loss|labels?|completion|assistant|response|answer|action)_masks?"
    "|(loss|token)_weights?",
    "padding_mask": "attention_mask|(?<=_)segmentation",
    "labels": "labels|label_ids",
    "positions": "position(s|_ids)?",
    "tokens": "tokens|(input|token|target)_ids|inputs|targets|^ids",
}
_ROLES = {role: re.compile(f"(|.*[_/])({names})") for role, names in _USUAL_NAMES.items()}
# Masks that are known to say nothing about the loss.
_OTHER_MASK = re.compile(r".*(attention|special_tokens?|pixel|image|audio|video|noise)_masks?")
# The ends of other names that hold a value for each token.
_PER_TOKEN = re.compile(r"(mask|label|tag|weight|position|(type|segment|position)_id)s?$")


class Separator(NamedTuple):
    """The id that divides a run of tokens into documents. With None, the run is not divided.

    It is the last token of each document, or the first if it `begins` them.
    """

    id: int | None
    begins: bool = False


class Field(NamedTuple):
    """One feature of a source.

    Attributes:
        dtype: None for text and other objects, which batches cannot hold.
        shape: that of one token, or of the value.
        follows: the sequence that it is known to be aligned with. That is its own name for any
            other sequence, and None for a feature with one value an example.
        separator: set for tokens that were opened with `concatenate=True`, and only for those.
    """

    dtype: DType | None
    shape: tuple[int, ...] = ()
    follows: str | None = None
    role: Role = "other"
    separator: Separator | None = None

    @property
    def is_flat(self) -> bool:
        """Whether it is a sequence with one number a token."""
        return self.follows is not None and not self.shape

    @property
    def holds_ids(self) -> bool:
        return self.is_flat and self.dtype is not None and self.dtype.kind in "iu"


Fields = Mapping[str, Field]


def separator_in(fields: Fields) -> Separator | None:
    """That of a concatenated source, whose examples may be far too long to read whole."""
    return next((field.separator for field in fields.values() if field.separator), None)


def usual_role(name: str) -> Role:
    """
    >>> usual_role("chosen_labels"), usual_role("completionMask"), usual_role("audio")
    ('labels', 'loss_mask', 'other')
    """
    return next((role for role, names in _ROLES.items() if names.fullmatch(_plain(name))), "other")


def _plain(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def sequence_field(name: str, dtype: DType, shape: tuple[int, ...] = ()) -> Field:
    """A sequence of numbers, with the role that its name gives it if it has the form for that."""
    role = usual_role(name)
    fits = not shape and dtype.kind in ("biuf" if role.endswith("mask") else "iu")
    return Field(dtype, shape, name, role if fits else "other")


def renamed_field(field: Field, new_name: str, follows: str | None) -> Field:
    """A mask stays one under any name, unless the new name says that it is something else."""
    if field.follows is None or field.dtype is None:
        return field
    usual = sequence_field(new_name, field.dtype, field.shape).role
    role = field.role if usual == "other" and field.role in MASKS else usual
    return field._replace(follows=follows or new_name, role=role)


def is_unknown_mask(name: str) -> bool:
    """Whether a name says that it is a mask, but not of what kind."""
    return _plain(name).endswith(("mask", "masks")) and not _OTHER_MASK.fullmatch(_plain(name))


def is_per_token(name: str) -> bool:
    return _PER_TOKEN.search(name) is not None


def named_leader(name: str, sequences: Collection[str]) -> str | None:
    """The sequence that a name starts like.

    >>> named_leader("chosen_labels", ["chosen_input_ids", "input_ids"])
    'chosen_input_ids'
    """
    if name.startswith("decoder_") and (
        own := [f for f in ("labels", "targets") if f in sequences]
    ):
        return own[0]
    stems = {
        f: f.removesuffix("input_ids") if f.endswith("input_ids") else f"{f}_" for f in sequences
    }
    found = [f for f, stem in stems.items() if stem and f != name and name.startswith(stem)]
    return max(found, key=len, default=None)


def leader_among(
    name: str, role: Role, alike: Sequence[str], others: Collection[str]
) -> str | None:
    """The sequence that a feature is aligned with, among those that have its lengths.

    `others` are all sequences of the source, since the name may point to one that is not alike.

    >>> leader_among("loss_mask", "loss_mask", ["inputs", "targets"], [])
    'targets'
    >>> leader_among("global_attention_mask", "padding_mask", ["input_ids"], []) is None
    True
    """
    named = named_leader(name, {*alike, *others})
    if named in alike or not alike:
        return named if alike else None
    match = _ROLES[role].fullmatch(_plain(name)) if role in _ROLES else None
    if role in ALONG and (named or (role != "loss_mask" and match and match[1])):
        return None
    usual = [f for f in alike if usual_role(f) == "tokens"] or alike
    if role != "loss_mask" or len(usual) == 1:
        return next((f for f in ("input_ids", "inputs") if f in usual), usual[0])
    if "targets" in usual:
        return "targets"
    raise ValueError(
        f"The loss mask {name!r} is as long as each of {list(usual)}, so it may belong to any. "
        f"Say which, as in Batches(..., aligned={{{name!r}: {usual[-1]!r}}}), or start its name "
        "with that feature's."
    )

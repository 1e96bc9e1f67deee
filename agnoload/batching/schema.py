"""What the batches of a run hold, settled once from the fields of its sources and the options.

All hosts must agree, even one whose rows are all filler. So where a source does not say what a
feature is aligned with, a few examples decide that the plan alone picks.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from agnoload.batching.inputs import Augment
from agnoload.core.checks import one_of, whole_number
from agnoload.core.fields import (
    ALONG,
    IGNORED,
    MASKS,
    Field,
    Fields,
    Role,
    is_per_token,
    is_unknown_mask,
    usual_role,
)
from agnoload.core.ragged import Array, DType, Ints
from agnoload.core.source import PROBE_TOKENS, Source, find_leaders, heads, masks_in
from agnoload.planning.plan import Plan

PadTo = Mapping[str, int | Callable[[dict[str, int]], int]]
LossCounts = ArrayLike | Mapping[str, ArrayLike] | None

_NAMING = (
    " One array of lengths plans 'tokens'. Plan another feature by {name: lengths}, or make "
    "'tokens' from several with Batches(..., join=[...])."
)


@dataclass(frozen=True, eq=False)
class Options:
    """Each field is the argument of `Batches` with the same name."""

    features: Sequence[str] | None
    pad_value: float | Mapping[str, float]
    dtypes: Mapping[str, DTypeLike]
    aligned: Mapping[str, str | None]
    loss_mask: str | Sequence[str] | Literal[False] | None
    loss_counts: LossCounts
    read_ahead: int
    extra_keys: Sequence[str]
    augment: Augment | None
    exact_lengths: bool | Sequence[str]
    pad_to: PadTo
    lengths_only: Sequence[str]
    join: Sequence[str] | None

    def __post_init__(self) -> None:
        for option in ("features", "extra_keys", "exact_lengths", "lengths_only"):
            value = getattr(self, option)
            if isinstance(value, str):
                raise ValueError(f"{option}={value!r} is one string. Pass a list: [{value!r}].")
        if not isinstance(self.exact_lengths, bool | Sequence):
            raise ValueError(
                f"exact_lengths={self.exact_lengths!r} is no truth value. Pass True, False or a "
                "list of the features whose planned lengths are only bounds."
            )
        if not isinstance(self.pad_to, Mapping):
            raise ValueError(f"pad_to={self.pad_to!r} names no feature. Pass {{feature: length}}.")
        if self.join is not None and (isinstance(self.join, str) or len(self.join) < 2):
            raise ValueError(
                f"join={self.join!r} joins nothing. Pass names, such as ['inputs', 'targets']."
            )
        if not isinstance(self.named_masks, Sequence) or {*map(type, self.named_masks)} - {str}:
            raise ValueError(
                f"loss_mask={self.loss_mask!r} names no feature. Pass a name, a list of names, or "
                "False for none."
            )
        for key in self.extra_keys:
            one_of("extra_keys", key, ("source_ids", "epoch", "lengths"))
        whole_number("read_ahead", self.read_ahead, 0)

    @property
    def has_loss(self) -> bool:
        return self.loss_mask is not False

    @property
    def named_masks(self) -> Sequence[str]:
        told = self.loss_mask
        return () if told is None or told is False else [told] if isinstance(told, str) else told


def require_among(option: str, given: Collection[str], names: Collection[str], kind: str) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ValueError(
            f"{option} names the unknown {kind} {unknown[0]!r}. Batches hold {list(names)}."
        )


@dataclass(frozen=True)
class Feature:
    """How one feature is laid out in a batch.

    Attributes:
        follows: the planned feature whose lengths it has, or None for a per-example value.
        dtype: its type in the batch.
        trailing: the shape of one token, or of one example's value.
        pad: what padding and filler hold.
    """

    follows: str | None
    dtype: DType
    trailing: tuple[int, ...]
    pad: Any
    role: Role = "other"


@dataclass(frozen=True)
class Schema:
    """What the batches of a run hold. Adapters get it from `batches.schema`.

    Attributes:
        features: the features of the source that batches hold, and their loss masks, sorted.
        planned: the features whose padded lengths are in `batches.shapes`.
        id_type: the type of `example_ids`.
        with_segments: the planned features that have segment ids and positions.
        with_lengths: the planned features `f` that have `f_lengths`.
        loss_masks: the key of the loss mask of each planned feature that has one.
        missing_counts: the keys of the global counts that this shard cannot know, and lacks.
    """

    features: Mapping[str, Feature]
    planned: tuple[str, ...]
    id_type: DType
    with_segments: tuple[str, ...]
    with_lengths: tuple[str, ...]
    loss_masks: Mapping[str, str]
    missing_counts: tuple[str, ...] = ()

    @property
    def per_example_keys(self) -> set[str]:
        """The keys whose arrays have no axis of tokens, so that only their rows can be sharded."""
        values = (name for name, feature in self.features.items() if feature.follows is None)
        lengths = (f"{name}_lengths" for name in self.with_lengths)
        added = {"example_ids", "example_starts", "source_ids", *lengths} - set(self.features)
        return {*added, *values}


def settle_masks(
    part: Source,
    planned: Collection[str] | None,
    ids: Ints | None,
    named: Collection[str],
    aligned: Mapping[str, str | None],
) -> dict[str, Field]:
    """The fields of one source, with each mask tied to its tokens where it has any.

    Args:
        planned: the sequences that a mask can belong to. None stands for any.
        ids: the examples to go by.
        named: features that the user has called loss masks.
    """
    fields = dict(part.fields)
    for name, field in part.fields.items():
        if name in named and field.is_flat and field.role != "labels":
            fields[name] = field._replace(role="loss_mask")
        if name in aligned and field.follows and (leader := aligned[name]):
            fields[name] = fields[name]._replace(follows=leader)
        elif name in aligned and field.follows:
            fields[name] = field._replace(follows=name, role="other")
    masks = {n: f for n, f in fields.items() if f.role in ALONG}
    candidates = [n for n in planned or fields if n not in masks or n == "labels"]
    leaders = find_leaders(part, masks, candidates, ids)
    # A loss mask that fits no planned sequence may belong to one that is not used.
    left = {n: f for n, f in masks.items() if f.role == "loss_mask" and n not in leaders}
    for name, leader in (leaders | find_leaders(part, left, None, ids)).items():
        fields[name] = fields[name]._replace(follows=leader)
    return fields


def untied(fields: Fields, planned: Collection[str], told: Collection[str]) -> dict[str, Field]:
    """A `fixed` plan stacks the arrays that it has no lengths for, and their masks likewise."""
    found = dict(fields)
    for name, field in fields.items():
        if field.role in ALONG and field.follows not in (name, *planned) and name not in told:
            found[name] = field._replace(
                follows=name, role="labels" if field.role == "labels" else "other"
            )
    return found


def check_labels(
    part: Source, fields: dict[str, Field], planned: Collection[str], ids: Ints, *, are_used: bool
) -> None:
    """Tell labels that repeat the tokens from a decoder's, and refuse those that are shifted."""
    for name, field in list(fields.items()):
        leader = field.follows or name
        if field.role != "labels" or leader == name or not fields.get(leader, field).holds_ids:
            continue
        found = heads(part, ids, [name, leader], PROBE_TOKENS)
        if not np.array_equal(found[name].lengths, found[leader].lengths):
            continue  # Reading them will say so.
        pairs = list(zip(found[name].split(), found[leader].split(), strict=True))
        if all(((labels == tokens) | (labels < 0)).all() for labels, tokens in pairs):
            continue
        if are_used and np.dtype(field.dtype).kind == "u":
            wrapped = np.array(IGNORED).astype(np.dtype(field.dtype))
            if any(((labels == wrapped) & (tokens != wrapped)).any() for labels, tokens in pairs):
                raise ValueError(
                    f"{name!r} is {field.dtype} and holds {wrapped}, which is -100 wrapped round. "
                    "Store labels in a signed type, or fix them with open_source(transform=)."
                )
        if are_used and any(_is_shifted(*pair) for pair in pairs):
            raise ValueError(
                f"{name!r} is shifted already: each is the token of {leader!r} that comes next. "
                "Views and trainers shift, so the model would learn to skip a token. Put each "
                "label beside its own token, with open_source(transform=). If your loss reads "
                f"{name!r} itself, pass loss_mask=False."
            )
        if name in planned:
            fields[name] = field._replace(follows=name)


def _is_shifted(labels: Array, tokens: Array) -> bool:
    on = np.flatnonzero(labels[:-1] >= 0)
    is_next = len(on) > 2 and np.array_equal(labels[on], tokens[on + 1])
    return is_next and not np.array_equal(labels[on], tokens[on])


def chosen_features(
    each: Sequence[Fields], asked: Collection[str], needed: Collection[str], options: Options
) -> list[str]:
    """The features that batches hold. By default, the numeric ones of the first of `each`."""
    if options.features is not None:
        return sorted({*options.features, *needed})
    masks = {name for fields in each for name in masks_in(fields)}
    names = [name for name in {*each[0], *masks} if name in asked and name not in needed]
    if text := [name for name in each[0] if name in names and each[0][name].dtype is None]:
        warnings.warn(
            f"Batches leave out {text}, which are not numbers. To say what they should hold, and "
            "to silence this, pass features=[...].",
            stacklevel=6,
        )
    return sorted({*names, *needed} - {*text})


def masks_to_read(fields: Fields, planned: Collection[str], options: Options) -> Iterator[str]:
    """The masks and positions of one source that apply, whether or not batches hold them."""
    roles = ALONG if options.has_loss else ("padding_mask", "positions")
    for name, field in fields.items():
        if field.role not in roles or not field.follows or not planned:
            continue
        leaders = field.follows, fields.get(field.follows, field).follows
        if field.follows != name and any(leader in planned for leader in leaders):
            yield name


def check_held(own: Fields, wanted: Fields, planned: Collection[str], source: str) -> None:
    """Refuse a source that lacks a feature now, and not at its first turn.

    It may lack any mask. If it has only some planned sequences, it may lack any other sequence.
    """
    has_some = 0 < sum(name in own for name in planned) < len(planned)
    for name, field in wanted.items():
        is_mask = field.role in ALONG and field.follows != name
        if name not in own and not is_mask and not (field.follows and has_some):
            if is_unknown_mask(name):
                raise ValueError(
                    f"The {source} lacks {name!r}, which others have. If that marks the tokens "
                    f"with a loss, pass loss_mask={name!r}. If not, leave it out with features=."
                )
            raise ValueError(
                f"The {source} has no feature {name!r}, only {sorted(own)}. Use the same names in "
                "the plan and in the data: leave it out with features=[...], or rename another "
                "with open_source(features={new: old})."
                + _NAMING
                * (name == "tokens" and name in planned)
            )
        if name in own and field.dtype is None:
            raise ValueError(
                f"{name!r} of the {source} is not an even array of numbers. Tokenise it, or leave "
                "it out with Batches(..., features=[...])."
            )


def bounded_features(
    plan: Plan, padded: Sequence[str], planned: Sequence[str], options: Options
) -> frozenset[str]:
    """The sequences whose planned lengths are only upper bounds."""
    told = options.exact_lengths
    bounded = ([] if told else planned) if isinstance(told, bool) else told
    require_among("exact_lengths", bounded, padded, "planned feature")
    if plan.outline.planner == "chunk" and {*bounded} & {*plan.features}:
        raise ValueError(
            f"exact_lengths={told!r} cannot serve chunk, which cuts rows by the planned lengths: "
            "they would be mostly empty. Plan by exact lengths, or with pack."
        )
    return frozenset([*bounded, *options.pad_to])


def find_features(
    source: Source, plan: Plan, planned: Sequence[str], ids: Ints, options: Options
) -> dict[str, Feature]:
    """How each field of the source is laid out. `ids` are examples of very different lengths."""
    fields = source.fields
    # Sequences that are neither planned nor known to be aligned: their lengths must tell.
    unknown = [n for n, field in fields.items() if field.follows == n and n not in planned]
    guessable = {
        name: fields[name]._replace(role="other")
        for name in unknown
        if name not in options.aligned and fields[name].role != "loss_mask"
    }
    for name, field in fields.items():
        if not field.follows and (name in planned or options.aligned.get(name)):
            raise ValueError(
                f"{name!r} is a single number in each example, so it has no length. Plan and "
                "align sequences only."
            )
    leaders = {name: name for name in planned} | source.aligned
    leaders |= find_leaders(source, guessable, planned, ids)
    leaders = {name: leaders.get(leader, leader) for name, leader in leaders.items()}
    probed = heads(source, ids, unknown) if unknown else {}
    features = {}
    for name, field in fields.items():
        follows, trailing = leaders.get(name), field.shape
        if name in unknown and follows:
            _check_aligned(name, follows, probed[name].whole, plan)
        elif name in unknown:
            _check_per_example(source, name, ids, probed[name].whole)
            trailing = (int(probed[name].whole[0]), *trailing)
        if follows and follows not in planned:
            raise ValueError(
                f"{name!r} is aligned with {follows!r}, which the plan does not have. "
                f"Align it with one of {list(planned)}, or leave it out with features=[...]."
            )
        # Stores hold tokens as uint16 or less, which embeddings reject, and JAX has no int64.
        usual = np.int32 if follows and field.holds_ids else field.dtype
        if field.role == "loss_mask" and field.holds_ids and "weight" in name.lower():
            usual = np.dtype(np.float32)  # Its whole numbers are weights, and not on or off.
        dtype = np.dtype(options.dtypes.get(name, usual))
        role = "other" if name in unknown else field.role
        features[name] = Feature(follows, dtype, trailing, _pad(name, field, dtype, options), role)
    _check_truncation(features, plan)
    return features


def _check_per_example(source: Source, name: str, ids: Ints, sizes: Ints) -> None:
    for odd in np.flatnonzero(sizes != sizes[0])[:1]:
        raise ValueError(varying_length(source.locate(ids[odd]), name, sizes[odd], sizes[0]))


def varying_length(where: str, name: str, length: int, usual: int) -> str:
    return (
        f"{where} has length {length} in {name!r}, but others have {usual}. Plan a feature that "
        "varies in length with bucket or pack, give it a length in pad_to={...}, name the one "
        "that it follows in aligned={...}, or leave it out with features=[...]."
    )


def _check_aligned(name: str, leader: str, sizes: Ints, plan: Plan) -> None:
    """Where all examples have one length, a vector may have that length by chance."""
    if np.ptp(sizes) or plan.num_examples == 1 or is_per_token(name) or leader not in plan.features:
        return
    if plan.outline.planner == "balance":  # In some batch, all rollouts will reach the limit.
        return
    is_same_either_way = {shape[leader][1] for shape in plan.shapes} == {sizes[0]}
    if usual_role(name) == "other" and (plan.outline.max_segments or not is_same_either_way):
        raise ValueError(
            f"{name!r} has {sizes[0]} values in every example, as {leader!r} has, so they may or "
            f"may not be one for each token. Say which: aligned={{{name!r}: {leader!r}}} or "
            f"aligned={{{name!r}: None}}."
        )


def unknown_masks(features: Mapping[str, Feature], options: Options) -> list[str]:
    """The masks of tokens that may or may not mark those with a loss. Views refuse to guess."""
    return [
        name
        for name, feature in features.items()
        if is_unknown_mask(name) and feature.role == "other" and not feature.trailing
        if feature.follows not in (None, name) and _is_tokens(features[feature.follows or name])
        if options.loss_mask is None and name not in options.aligned
    ]


def _check_truncation(features: Mapping[str, Feature], plan: Plan) -> None:
    for name in plan.outline.truncated_unnamed:
        if name in features and features[name].follows == name and not _is_tokens(features[name]):
            raise ValueError(
                f"too_long truncates {name!r}, which is not tokens, so it would no longer match "
                f"the other features. Plan with too_long='drop', or ask for it by name: "
                f"too_long={{{name!r}: 'truncate'}}."
            )


def _is_tokens(feature: Feature) -> bool:
    return feature.dtype.kind in "iu" and not feature.trailing


def _pad(name: str, field: Field, dtype: DType, options: Options) -> Any:
    value = options.pad_value
    is_labels = field.role == "labels" or (name == "labels" and not field.follows)
    if isinstance(value, Mapping) and name in value:
        value = value[name]
    elif is_labels and dtype.kind == "i":
        value = IGNORED  # 0 is a class, and a loss that reads the labels would train on it.
    elif isinstance(value, Mapping) or field.role in MASKS:
        value = 0
    given = np.asarray(value)
    if given.ndim == 0 and given.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            pad = given.astype(dtype)
        if dtype.kind not in "biu" or pad.item() == given.item():
            return pad[()]
    raise ValueError(
        f"pad_value={value!r} does not fit {name!r}, which is {dtype}. "
        "Give pad values by feature, as a dict, or set its type in dtypes={...}."
    )

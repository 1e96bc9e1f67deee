"""Counting, ahead of a run, the tokens that carry a loss in each example."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.examples import Example, as_kind, is_text, read_examples, stack
from agnoload.batching.loss_tokens import count_entries
from agnoload.batching.made_features import declared_masks
from agnoload.batching.mask_names import (
    FLAG_MASKS,
    all_usual_masks,
    is_labels,
    usual_feature,
    usual_names,
)
from agnoload.batching.masks import Masks
from agnoload.batching.parts import first_example, parts_by_name
from agnoload.core.ragged import Ints

_EXAMPLES_AT_ONCE = 1024


def count_loss_tokens(source: Any, loss_mask: str) -> NDArray[np.int32]:
    """Read a mask once, for `Batches(loss_counts=...)`. Save the result with `np.save`.

    Returns [examples, 2]: the tokens that the mask has on, and whether the first token is one. As
    in batches, those that the source's `attention_mask` or `labels` leave out are not counted.

    For a mixture, pass its sources as a dict or a list, in the order that `mix` was given. One that
    lacks the mask is counted by its own masks, or else has every token on.

    >>> count_loss_tokens([{"mask": [0, 1, 1]}, {"mask": [1]}], "mask").tolist()
    [[2, 0], [1, 1]]
    """
    parts = {name: part for name, part in parts_by_name(source).items() if len(part)}
    if not parts:
        return np.empty((0, 2), np.int32)
    firsts = {name: first_example(part) for name, part in parts.items()}
    holder = next((name for name, first in firsts.items() if loss_mask in first), None)
    if holder is None:
        raise ValueError(
            f"loss_mask={loss_mask!r} is not a feature of the data, which have "
            f"{sorted(set().union(*firsts.values()))}. Name one of those. For a mixture, pass all "
            "its sources, as {name: source}."
        )
    features = _masked_features(parts[holder], firsts[holder], loss_mask)
    counts = []
    for name, part in parts.items():
        if loss_mask in firsts[name]:
            counts.append(_count_mask(part, loss_mask))
            continue
        shared = [feature for feature in features if feature in firsts[name]]
        if not shared:
            raise ValueError(
                f"The source {name!r} has neither {loss_mask!r} nor what it masks, one of "
                f"{features}. Rename its tokens with open_source(features={{new: old}})."
            )
        feature = usual_feature(loss_mask, shared) or shared[0]
        own = _own_mask(part, firsts[name], loss_mask, feature)
        counts.append(_count_all(part, feature) if own is None else _count_mask(part, own))
    return np.concatenate(counts)


def _masked_features(source: Any, first: Example, mask: str) -> list[str]:
    """The features that a mask may belong to."""
    if declared := declared_masks([source]).get(mask):
        return [declared]
    sequences = [name for name in first if not is_text(first[name]) and np.ndim(first[name])]
    alike = [name for name in sequences if np.shape(first[name])[:1] == np.shape(first[mask])]
    masks = {mask, *all_usual_masks(alike)}
    return [name for name in alike if name not in masks]


def _own_mask(source: Any, first: Example, lacked: str, feature: str) -> str | None:
    """The mask by which to count a source that lacks the one that was asked for."""
    names = usual_names(["attention_mask"], feature)
    if not lacked.endswith("attention_mask"):
        declared = [mask for mask, of in declared_masks([source]).items() if of == feature]
        flags, labels = usual_names(FLAG_MASKS, feature), usual_names(["labels"], feature)
        names = [*declared, *flags, *labels, *names]
    return next((name for name in names if name in first and np.ndim(first[name]) == 1), None)


def _count_all(source: Any, feature: str) -> NDArray[np.int32]:
    """The counts with every token on. No token is read if the source lists its lengths."""
    if feature in getattr(source, "lengths", ()):
        lengths = np.asarray(source.lengths[feature])
    else:
        columns = (_whole_columns(source, ids, [feature]) for ids in _blocks(len(source)))
        lengths = np.concatenate([each[feature].lengths for each in columns])
    return np.stack([lengths, lengths > 0], axis=1, dtype=np.int32)


def _blocks(size: int) -> Iterator[Ints]:
    for first in range(0, size, _EXAMPLES_AT_ONCE):
        yield np.arange(first, min(first + _EXAMPLES_AT_ONCE, size))


def _count_mask(source: Any, loss_mask: str) -> NDArray[np.int32]:
    counts = np.empty((len(source), 2), np.int32)
    padding, others = _masks_beside(source, loss_mask)
    names = list(dict.fromkeys([loss_mask, *others]))
    for ids in _blocks(len(source)):
        columns = _whole_columns(source, ids, names)
        lengths = columns[loss_mask].lengths
        alike = tuple(name for name in names if np.array_equal(columns[name].lengths, lengths))
        masks = Masks(padding if padding in alike else None, alike)
        counts[ids] = count_entries(masks, columns)[1][:, :2]
    return counts


def _masks_beside(source: Any, mask: str) -> tuple[str | None, list[str]]:
    """The attention mask, and all masks, that `settle_masks` would join to this one."""
    first = first_example(source)
    feature = re.sub(r"_?(loss_|attention_)?[^_]+$", "", mask)

    def found(*names: str) -> list[str]:
        return [name for name in names if name in first and np.ndim(first[name]) == 1][:1]

    padding = found(*usual_names(["attention_mask"], feature))
    if mask.endswith("attention_mask"):
        return mask, []
    labels = found(*usual_names(["labels"], feature))
    flags = found(*declared_masks([source]), *usual_names(FLAG_MASKS, feature))
    return next(iter(padding), None), [*padding, *labels, *(flags if is_labels(mask) else [])]


def _whole_columns(source: Any, ids: Ints, names: list[str]) -> dict[str, Any]:
    if getattr(source, "is_remote", False):
        source.will_read_ranges(ids, {}, {}, names)
    if hasattr(source, "read_columns"):
        found = source.read_columns(ids, names)
        return {name: as_kind(found[name], name, True, ids) for name in names}
    examples = read_examples(source, ids, ids)
    return {name: stack(examples, ids, name, True) for name in names}

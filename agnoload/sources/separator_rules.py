"""What `bos=` and `eos=` put before and after each feature of a source.

Token ids get the ids themselves. A feature that runs in step with them, such as a mask, must grow
by as many places, and what goes into those depends on what the feature is.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from agnoload.core.checks import PerFeature, whole_number
from agnoload.core.ragged import Ragged
from agnoload.sources.features import is_sequence
from agnoload.sources.source import ColumnSource, Source

logger = logging.getLogger("agnoload")

Role = Literal["ids", "labels", "classes", "attention", "special", "loss mask", "other"]

IGNORED = -100  # The label of a token that carries no loss.
_IDS_NAME = re.compile(r"(^|[/_])(tokens|input_ids|inputs|targets)$")
_FOLLOWER_NAME = re.compile(r"(mask|label|tag|weight|position|(type|segment|position)_id)s?$")
_PROBES, _PROBE_TOKENS = 16, 64


@dataclass(frozen=True)
class Rule:
    """How one feature grows.

    Attributes:
        role: "labels" repeat the ids or are -100, and "classes" are any other labels.
        bos: The id that goes before the tokens, which this feature is or runs in step with.
        eos: The id that goes after them. Either may be None.
        dtype: The feature's dtype, widened if it could not hold what is added.
    """

    role: Role
    bos: int | None
    eos: int | None
    dtype: np.dtype[Any]

    @property
    def added(self) -> int:
        return (self.bos is not None) + (self.eos is not None)

    def values(self, neighbours: NDArray[Any], name: str, *, at_end: bool) -> Any:
        """What goes beside these values, each of which is the first or last of an example."""
        token = self.eos if at_end else self.bos
        is_padding = neighbours == (0 if self.role == "attention" else IGNORED)
        if self.role in ("ids", "attention") and is_padding.any():
            raise ValueError(
                f"{name!r} shows that an example is padded, so {'eos' if at_end else 'bos'}= would "
                "put its id outside the padding. Remove the padding with transform=."
            )
        if self.role == "labels":
            return np.where(is_padding, IGNORED, token or 0)
        if self.role == "other" or (self.role == "loss mask" and at_end):
            return neighbours
        return {"ids": token, "classes": IGNORED, "loss mask": 0}.get(self.role, 1)


def checked_ids(name: str, ids: PerFeature | None) -> PerFeature | None:
    """Check `bos=` or `eos=`, before any data are opened."""
    if isinstance(ids, Mapping):
        return {key: whole_number(f"{name}[{key!r}]", value, 0) for key, value in ids.items()}
    return None if ids is None else whole_number(name, ids, least=0)


def rules_for(source: Source, bos: PerFeature | None, eos: PerFeature | None) -> dict[str, Rule]:
    """The rule for each feature that grows."""
    sample = {name: value for name, value in source.sample().items() if is_sequence(value)}
    leaders = _leaders(source, sample, bos, eos)
    heads, tails = _probe(source, list(leaders))
    rules = {}
    for name, leader in leaders.items():
        ids = [each.get(leader) if isinstance(each, Mapping) else each for each in (bos, eos)]
        role = "ids" if name == leader else _role(source, name, tails[name], tails[leader])
        added = [n for n in ids if n is not None and role in ("ids", "labels")]
        dtype = _holding(sample[name].dtype, [IGNORED] if role == "classes" else added)
        rules[name] = Rule(role, bos=ids[0], eos=ids[1], dtype=dtype)
        for option, token, edge in ("bos", ids[0], heads[name]), ("eos", ids[1], tails[name]):
            found = [values[-1] for values in edge if len(values)]
            if role == "ids" and found and all(value == token for value in found):
                logger.warning(
                    "The examples of %r already have the id %d there, so %s= gives each two.",
                    *(name, token, option),
                )
    return rules


def _leaders(
    source: Source, sample: Mapping[str, Any], bos: PerFeature | None, eos: PerFeature | None
) -> dict[str, str]:
    """For each feature that grows, the feature of token ids that it is or runs in step with."""
    lengths, declared = source.lengths, {**source.loss_masks, **source.aligned}
    free = [name for name in sample if name in lengths and name not in declared]
    integers = [name for name in free if sample[name].dtype.kind in "iu" and sample[name].ndim == 1]
    named = [name for ids in (bos, eos) if isinstance(ids, Mapping) for name in ids]
    if unknown := [name for name in named if name not in integers]:
        raise ValueError(
            f"bos= or eos= names {unknown[0]!r}, which is no sequence of token ids. "
            f"Name some of {integers}."
        )

    def in_step(name: str, others: list[str]) -> str | None:
        equal = (o for o in others if o != name and np.array_equal(lengths[name], lengths[o]))
        return next(equal, None)

    chosen = list(dict.fromkeys(named))
    if isinstance(bos, int) or isinstance(eos, int):
        plain = [
            name for name in integers if name not in chosen and not _FOLLOWER_NAME.search(name)
        ]
        for name in plain:
            if not _IDS_NAME.search(name) and (other := in_step(name, plain + chosen)):
                raise ValueError(
                    f"{name!r} and {other!r} are equally long in every example, so one may be "
                    f"ids and the other a value for each id. Name the ids: eos={{{other!r}: id}}."
                )
        chosen += plain
        # Beside inputs of other lengths, Hugging Face's labels are the ids of the target.
        chosen += [n for n in integers if n.endswith("labels") and not in_step(n, chosen)]
    if not chosen:
        raise ValueError(
            f"bos= and eos= need a sequence of token ids, and the source has only {list(sample)}. "
            "Leave them out, or name the feature, as in eos={'tokens': 2}."
        )
    leaders = {name: name for name in chosen}
    for name in free:
        if name not in leaders and not _IDS_NAME.search(name) and (leader := in_step(name, chosen)):
            leaders[name] = leader
    return leaders | {name: leaders[of] for name, of in declared.items() if of in leaders}


def _probe(source: Source, names: list[str]) -> list[dict[str, list[NDArray[Any]]]]:
    """The first token, and the last few, of some examples from all over the source."""
    indices = np.unique(np.linspace(0, len(source) - 1, _PROBES).astype(np.int64))
    if not isinstance(source, ColumnSource):
        examples = [source.read(index) for index in indices.tolist()]
        spans = slice(1), slice(-_PROBE_TOKENS, None)
        return [{name: [e[name][span] for e in examples] for name in names} for span in spans]
    whole = {n: source.lengths[source.aligned.get(n, n)][indices].astype(np.int64) for n in names}
    found = []
    for size in (1, _PROBE_TOKENS):
        lengths = {name: np.minimum(whole[name], size) for name in names}
        starts = {name: (whole[name] - lengths[name]) * (size > 1) for name in names}
        source.will_read_ranges(indices, starts, lengths, names)
        columns = source.read_ranges(indices, starts, lengths, names).items()
        found.append({name: _sequences(column) for name, column in columns})
    return found


def _sequences(column: Any) -> list[NDArray[Any]]:
    assert isinstance(column, Ragged)
    return np.split(column.flatten(), np.cumsum(column.lengths)[:-1])


def _role(source: Source, name: str, values: list[Any], ids: list[Any]) -> Role:
    """What a feature is, going by the source's word, its name, and some of its values."""
    if name in source.loss_masks:
        return "loss mask"
    if re.search(r"position(s|_ids)?$", name):
        raise ValueError(
            f"{name!r} numbers the tokens, and would be wrong once ids are added. Leave it out of "
            "features=: batches get positions of their own."
        )
    if re.search("labels?$", name) and values[0].ndim == 1 and values[0].dtype.kind in "iu":
        labels, tokens = np.concatenate(values), np.concatenate(ids)
        return "labels" if ((labels == tokens) | (labels == IGNORED)).all() else "classes"
    if name.endswith(("attention_mask", "special_tokens_mask")):
        return "attention" if name.endswith("attention_mask") else "special"
    return "loss mask" if re.search("masks?$", name) else "other"


def _holding(dtype: np.dtype[Any], values: list[int]) -> np.dtype[Any]:
    """`dtype`, or a wider one if that is needed to hold these numbers."""
    for value in values:
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            wider = np.result_type(dtype, np.min_scalar_type(value))
            dtype = wider if wider.kind in "iu" else np.dtype(np.int64)
    return dtype

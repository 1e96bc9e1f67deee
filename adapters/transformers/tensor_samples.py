"""Samples for a trial that are made of a model's arguments, and not of a plan's batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agnoload.adapters.model_check.comparisons import (
    OTHER_PADDING,
    PADDING,
    SWAPPED,
    Comparison,
    Sample,
    once,
)
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED

with needs_extra("transformers"):
    import torch

from agnoload.adapters.transformers.losses import Microbatch, is_encoder_decoder

DRAWS = 8
"""How often a transform or collator is called, to see whether it is random."""


class DrawnSample(Sample):
    """What a random transform or collator made once. All layouts are cut from that.

    Args:
        apart: three examples, in rows of their own or joined in one row.
        joined: packed rows, one in each microbatch and the shortest first.
        of: the sample that was drawn from.
        model: if it is an encoder-decoder, labels have slots of their own.
    """

    def __init__(
        self, apart: Microbatch, joined: Sequence[Microbatch], of: Sample, model: torch.nn.Module
    ) -> None:
        self._apart, self._joined, self.is_packed = apart, joined, bool(joined)
        self.is_continuous, self._has_own_labels = of.is_continuous, is_encoder_decoder(model)

    def apart(self, numbers: Sequence[int] = range(3)) -> Microbatch:
        cut = rows_of if has_rows(self._apart) else _segments_of
        return cut(self._apart, numbers)

    def pair(self, first: int, second: int) -> Microbatch:
        return with_other_tokens(self._joined[0], first, second)

    def comparisons(self) -> Iterator[Comparison]:
        if has_rows(self._apart):
            bare = [self._bare(self.apart([number])) for number in range(3)]
            yield by_padding(self._apart, bare)
        yield from self.by_order_and_split()
        yield from map(by_segment_order, self._joined)

    def _bare(self, row: Microbatch) -> Microbatch:
        """A single row without its padding."""
        part, mask = row.changed(), row.get("attention_mask")
        if self._has_own_labels:
            keys = row.keys() & {"input_ids", "attention_mask"} if mask is not None else set()
            return row.changed({key: row[key][:, row["attention_mask"][0] > 0] for key in keys})
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            part.update(_at_slots(row, mask[0].nonzero()[:, 0], mask.shape[1]))
        elif row.width and (slots := row.entries[0].slots):
            part.update(_at_slots(row, torch.arange(row.width)[slots], row.width))
        return part


def by_padding(whole: Microbatch, bare: Sequence[Microbatch]) -> Comparison:
    """The rows of `whole` against the same examples without padding, or else with other padding."""
    other, mask = whole.changed(), tensors(whole).get("attention_mask")
    if mask is not None and "input_ids" in whole and mask.shape == whole["input_ids"].shape:
        tokens = whole["input_ids"]
        other["input_ids"] = tokens.where(mask > 0, tokens[mask > 0].median())
    instead = Comparison("padding", OTHER_PADDING, once(whole), once(other))
    padded = (rows_of(whole, [number]) for number in range(3))
    return Comparison("padding", PADDING, once(*bare), once(*padded), instead=instead)


def by_segment_order(part: Microbatch) -> Comparison:
    """A microbatch of one packed row, against the same with its examples in reverse."""
    numbers = range(int(_places(part).max()) + 1)
    one, other = (once(_segments_of(part, order)) for order in (numbers, numbers[::-1]))
    return Comparison("packing", SWAPPED, one, other)


def tensors(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those of a model's arguments that are tensors, but not scalars."""
    return {key: v for key, v in inputs.items() if isinstance(v, torch.Tensor) and v.ndim}


def are_alike(draws: Sequence[Mapping[str, Any]]) -> bool:
    first, *others = (list(tensors(draw).values()) for draw in draws)
    return all(len(draw) == len(first) and all(map(torch.equal, first, draw)) for draw in others)


def rows_with_labels(part: Microbatch) -> int:
    labels = tensors(part).get("labels", torch.zeros(1))
    return int(labels.reshape(len(labels), -1).ne(IGNORED).any(1).sum())


def has_rows(part: Microbatch) -> bool:
    """Whether every tensor has one row for each example."""
    return {len(values) for values in tensors(part).values()} == {len(part.entries)}


def is_joined(part: Microbatch) -> bool:
    """Whether the first row holds several sequences."""
    positions = part.get("position_ids", torch.empty(0))
    return "input_ids" in part and positions.ndim == 2 and not positions[0, 1:].all()


def rows_of(part: Microbatch, numbers: Sequence[int]) -> Microbatch:
    rows = part.changed({key: values[list(numbers)] for key, values in tensors(part).items()})
    rows.entries = [part.entries[number] for number in numbers]
    return rows


def with_other_tokens(part: Microbatch, first: int, second: int) -> Microbatch:
    """The first two examples of the first row, each made of one of three tokens."""
    other, places = part.changed(), _places(part)
    tokens, some = other["input_ids"], part["input_ids"].unique().repeat(3)
    tokens[0, places == 0], tokens[0, places == 1] = some[first], some[second]
    return other


def _places(part: Microbatch) -> torch.Tensor:
    """For each slot of the first row, the number of its example from 0, or -1 for padding."""
    width, sizes = part["input_ids"].shape[1], part.lengths
    if width not in (part.width, sum(sizes)) or len(sizes) == 1:
        return (part["position_ids"][0] == 0).cumsum(0) - 1  # type: ignore[no-any-return]
    places = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.nn.functional.pad(places, (0, width - len(places)), value=-1)


def _segments_of(part: Microbatch, numbers: Sequence[int]) -> Microbatch:
    """These examples of a microbatch of one row, in this order, and then its padding."""
    if len(part["input_ids"]) != 1:
        raise ValueError("The inputs are random, and have neither one row nor one for each example")
    places = _places(part)
    slots = [(places == number).nonzero()[:, 0] for number in (*numbers, -1)]
    cut = part.changed(_at_slots(part, torch.cat(slots), len(places)))
    for key in part.keys() & {"cu_seq_lens_q", "cu_seq_lens_k"}:
        cut[key] = torch.tensor([0, *map(len, slots[:-1])]).cumsum(0).to(part[key])
    cut.entries = part.entries[: len(numbers)]
    return cut


def _at_slots(part: Microbatch, slots: torch.Tensor, width: int) -> dict[str, torch.Tensor]:
    found = tensors(part)
    for key, values in found.items():
        # An attention mask may have slots on two axes.
        for axis in range(1, values.ndim if "mask" in key else min(values.ndim, 2)):
            if values.shape[axis] == width:
                found[key] = found[key].index_select(axis, slots)
    return found

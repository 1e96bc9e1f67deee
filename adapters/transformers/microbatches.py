"""The loader that the trainer reads: each step of a plan, cut into microbatches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from agnoload.adapters.torch import loader
from agnoload.batching.batches import Batch, Batches
from agnoload.views import hf_padded, hf_padding_free, microbatches
from agnoload.views.keys import is_packed, planned_features

Transform = Callable[[Batch], Mapping[str, Any]]
COUNT = "num_items_in_batch"


@dataclass(frozen=True)
class Microbatches:
    """What the trainer takes for its loader: `parts` items for each step of the plan."""

    batches: Batches
    parts: int
    transform: Transform
    options: Mapping[str, Any]
    start_step: int = 0

    def __len__(self) -> int:
        return (len(self.batches) - self.start_step) * self.parts

    def __iter__(self) -> Iterator[Any]:
        count = self.batches.shard[1]
        self.batches.with_shard(0, count * self.parts).check_start(self.start_step)
        split = partial(_split, parts=self.parts, transform=self.transform)
        group: Any = "self" if count == 1 else None
        steps = loader(self.batches, self.start_step, transform=split, group=group, **self.options)
        return (part for step in steps for part in step)


def _split(batch: Batch, parts: int, transform: Transform) -> list[dict[str, Any]]:
    return [dict(transform(part)) for part in microbatches(batch, parts)]


def for_causal_model(batch: Batch) -> Mapping[str, Any]:
    feature, *others = planned_features(batch)
    if others:
        raise ValueError(
            f"The batches have the sequences {[feature, *others]}, and a causal language model "
            "takes one. Plan by the tokens' lengths alone, with bucket or pack, or pass "
            "transform=, to make the model's arguments."
        )
    masks = [
        name
        for key in batch
        if (name := key.removesuffix("_num_next_tokens")) != key
        and f"{name}_segment_ids" not in batch
    ]
    mask = masks[0] if masks else None
    view = partial(hf_padding_free if is_packed(batch) else hf_padded, loss_mask=mask)
    inputs = view(batch)
    if "labels" not in batch or "labels" in (feature, mask):
        return inputs
    if batch["labels"].shape != batch[feature].shape:
        raise ValueError(
            f"The source's 'labels' have shape {batch['labels'].shape}, and not one for each token "
            f"of {feature!r}, as a causal language model takes. Pass transform=, to make the "
            "model's arguments, or leave them out with Batches(features=[...])."
        )
    # The source's own may ignore a prompt. The plan cannot count them, so the trainer does.
    del inputs[COUNT]
    return {**inputs, "labels": view({**batch, feature: batch["labels"]})["labels"]}

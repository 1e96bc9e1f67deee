"""Training from a loader that a subclass of `Trainer` returns in place of agnoload's."""

import warnings
from collections.abc import Mapping
from typing import Any

from agnoload.adapters.transformers.feeding import has_labels
from agnoload.adapters.transformers.step_loss import Entry, Microbatch
from agnoload.batching.batches import Batches
from agnoload.core.fields import IGNORED

CANNOT_TELL = (
    "get_train_dataloader was replaced, so the trainer cannot tell what a microbatch holds. Leave "
    "it as it is, or subclass transformers.Trainer."
)


def names_its_batches(loader: Any) -> bool:
    return isinstance(getattr(loader, "batches", None), Batches)


def check_other_loader(loader: Any) -> None:
    """Warn of such a loader, or refuse it if it has no `batches` whose state could be saved."""
    if not names_its_batches(loader):
        raise ValueError(CANNOT_TELL)
    warnings.warn(
        f"get_train_dataloader returned a {type(loader).__name__}, and not agnoload's loader. So "
        "the trainer cannot check that a step of the plan is a step of the optimiser, and it takes "
        "the whole plan for one epoch. To change the model's arguments, pass transform= instead.",
        stacklevel=1,
    )


def as_microbatch(inputs: Mapping[str, Any]) -> Microbatch:
    """An item of such a loader. Only its labels can tell which of its rows are examples."""
    if isinstance(inputs, Microbatch):
        return inputs
    if "labels" not in inputs:
        raise ValueError(
            f"The loader gave the keys {list(inputs)}. Add 'labels', with -100 for padding and for "
            "filler rows, since the loss is divided by their number."
        )
    part, labels = Microbatch(inputs), inputs["labels"]
    rows = labels.ne(IGNORED).reshape(len(labels), -1).any(dim=1).nonzero().flatten().tolist()
    part.entries = [Entry(example=-1, start=0, row=row, slots=None) for row in rows]
    part.stands_in = not has_labels(part)
    return part

"""The lengths of a trainer's examples, as its collator will pad them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED
from agnoload.core.ragged import Ints, ceil_div

with needs_extra("transformers"):
    import torch

from agnoload.adapters.model_check.torch_runs import seeded

Collator = Callable[[list[Any]], Mapping[str, Any]]
_SAMPLES = 8
_ROWS_AT_ONCE = 1 << 12


def measure(dataset: Any, collator: Collator, model: Any) -> dict[str, Ints]:
    """The slots that each example takes in the model's input, and in a decoder's labels.

    An example that becomes several rows, as in DPO, takes the slots of them all. Lengths come from
    the data set's columns if a few examples show them to be right. Otherwise every example is
    collated by itself.
    """
    keys = [getattr(model, "main_input_name", "input_ids")]

    def collated(number: int) -> Mapping[str, Any]:
        with seeded(0):
            return collator([dataset[number]])

    first = collated(0)
    if not isinstance(first.get(keys[0]), torch.Tensor) or first[keys[0]].ndim < 2:
        raise ValueError(
            f"The collator gives {list(first)}, and no sequence {keys[0]!r} to measure. Pass "
            "lengths=, with the tokens of each example."
        )
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and (
        "labels" in first and first["labels"].ndim > 1
    ):
        keys.append("labels")

    def slots(numbers: Any) -> Ints:
        batches = (collated(int(number)) for number in numbers)
        return np.array([[np.prod(batch[key].shape[:2]) for key in keys] for batch in batches])

    table = _from_columns(dataset, collator, keys)
    if table is not None:
        spread = np.linspace(0, len(dataset) - 1, _SAMPLES).astype(int)
        telling = np.unique([*table.argmin(axis=0), *table.argmax(axis=0), *spread])
        table = table if np.array_equal(slots(telling), table[telling]) else None
    table = slots(range(len(dataset))) if table is None else table
    return dict(zip(keys, table.T, strict=True))


def count_without_target(dataset: Any) -> int:
    """How many examples of a Hugging Face data set have a list of `labels` that are all -100."""
    if not hasattr(dataset, "with_format") or "labels" not in dataset.column_names:
        return 0
    import pyarrow.compute

    count = 0
    for batch in dataset.select_columns(["labels"]).with_format("arrow").iter(_ROWS_AT_ONCE):
        kind = getattr(batch["labels"].type, "value_type", None)
        if kind is None or not pyarrow.types.is_signed_integer(kind):
            return 0
        lists = batch["labels"].combine_chunks()
        owners = pyarrow.compute.list_parent_indices(lists).to_numpy()
        is_target = lists.flatten().to_numpy(zero_copy_only=False) != IGNORED
        count += len(lists) - int(np.count_nonzero(np.bincount(owners[is_target])))
    return count


def _from_columns(dataset: Any, collator: Any, keys: list[str]) -> Ints | None:
    """[examples, keys], from the offsets of a Hugging Face data set's lists, if it has them."""
    names, pair = set(getattr(dataset, "column_names", ())), ("chosen_ids", "rejected_ids")
    if not hasattr(dataset, "with_format"):
        return None
    rows = 1
    if names >= {"prompt_ids", *pair}:
        longer = np.maximum(*(_list_lengths(dataset, name) for name in pair))
        table, rows = (_list_lengths(dataset, "prompt_ids") + longer)[:, None], 2
        table = table.clip(max=getattr(collator, "max_length", None) or table.max())
    elif names >= set(keys):
        table = np.column_stack([_list_lengths(dataset, key) for key in keys])
    else:
        return None
    multiple = getattr(collator, "pad_to_multiple_of", None) or 1
    return np.asarray(rows * multiple * ceil_div(table, multiple))


def _list_lengths(dataset: Any, name: str) -> Ints:
    import pyarrow.compute

    column = dataset.select_columns([name]).with_format("arrow")
    lists = (batch[name] for batch in column.iter(_ROWS_AT_ONCE))
    lengths = [pyarrow.compute.list_value_length(each).to_numpy() for each in lists]
    return np.concatenate(lengths).astype(np.int64)

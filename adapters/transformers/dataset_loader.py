"""The loader of a trainer that keeps its own data set and collator, and its examples' lengths."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED, usual_role
from agnoload.core.ragged import Array, Ints, ceil_div

with needs_extra("transformers"):
    import torch
    import transformers
    from torch.utils.data import DataLoader

from agnoload.adapters.model_check.checking import report
from agnoload.adapters.model_check.comparisons import COARSE, Fault, Precision, interaction
from agnoload.adapters.model_check.torch_runs import on_trial, seeded
from agnoload.adapters.torch import TokenBatchSampler
from agnoload.adapters.transformers.base import MicrobatchLoader
from agnoload.adapters.transformers.checks import WAY_ROUND, WAYS_OUT, could_not_run
from agnoload.adapters.transformers.losses import (
    Entry,
    LossKind,
    Microbatch,
    Trial,
    expected_kind,
    has_fractions,
    has_own_loss,
    inner_model,
)
from agnoload.adapters.transformers.settings import data_shard, loader_options

Collator = Callable[[list[Any]], Mapping[str, Any]]
_SAMPLES = 8
_ROWS_AT_ONCE = 1 << 12
_WAYS_OUT = {
    **WAYS_OUT,
    "neighbours": "Turn the collator's packing or padding_free off, and let it pad instead.",
    "padding": "Pad on the right, with tokenizer.padding_side = 'right'.",
}


_WEIGHTS = "agnoload_weights"


@dataclass(frozen=True)
class WeightColumns:
    """The loss masks of floats in a trainer's data set, which collators drop or ignore.

    Attributes:
        dataset: the one that the trainer was given, which still has all its columns.
        is_free: False if a loss or a model of the user's may take weights from the collator.
    """

    dataset: Any
    names: list[str]
    is_free: bool

    @classmethod
    def of(cls, trainer: transformers.Trainer, dataset: Any) -> "WeightColumns | None":
        names = {
            name
            for number in _spread(dataset)
            if isinstance(example := dataset[number], Mapping)
            for name, values in example.items()
            if usual_role(str(name)) == "loss_mask" and np.ndim(values) == 1
            if np.asarray(values).dtype.kind == "f" and len(values)
        }
        is_taken = names & inspect.signature(inner_model(trainer).forward).parameters.keys()
        return (
            cls(dataset, sorted(names), not (is_taken or has_own_loss(trainer))) if names else None
        )

    def read(self, ids: Sequence[int], examples: Sequence[Any] | None) -> list[Array]:
        """The product of the masks of each example."""
        return [
            np.prod([np.asarray(example[name], np.float32).clip(0) for name in self.names], axis=0)
            for example in examples or (self.dataset[number] for number in ids)
        ]

    def added_to(self, inputs: dict[str, Any], weights: list[Array]) -> dict[str, Any]:
        """What the collator made, with the weights laid out as its labels are."""
        labels, flat = inputs.get("labels"), np.concatenate(weights)
        if not isinstance(labels, torch.Tensor) or labels.ndim != 2 or labels.is_floating_point():
            return inputs
        tensors = [each for each in inputs.values() if isinstance(each, torch.Tensor)]
        if not self.is_free and any(
            t.is_floating_point() and t.shape[:1] == labels.shape[:1] and t.ndim == 2
            for t in tensors
        ):
            return inputs
        sizes, mask = torch.tensor([len(each) for each in weights]), inputs.get("attention_mask")
        if len(labels) != len(sizes):  # all tokens in one row
            sizes = sizes.sum()[None]
        # A decoder's labels start their rows. Others are where the inputs are.
        layouts = [torch.arange(labels.shape[1]) < sizes[:, None]]
        layouts[:0] = [mask > 0] if isinstance(mask, torch.Tensor) else []
        for real in (each for each in layouts if each.shape == labels.shape):
            if torch.equal(real.sum(1), sizes) and labels[~real].eq(IGNORED).all():
                laid_out = torch.zeros(labels.shape).masked_scatter(real, torch.from_numpy(flat))
                kept = {key: value for key, value in inputs.items() if key not in self.names}
                kept["labels"] = labels.masked_fill(laid_out == 0, IGNORED)
                return {**kept, _WEIGHTS: laid_out} if has_fractions(flat) else kept
        raise ValueError(
            f"The data set has loss weights in {self.names}, but the collator's labels do not have "
            "one slot for each, so it is not known which label has which weight. Truncate the data "
            "set and not in the collator, or apply the weights in a compute_loss of your own."
        )


@dataclass(frozen=True)
class CollatedDataset:
    """A data set whose items are whole batches. It is indexed by an epoch and a list of examples.

    Random numbers depend only on those and `seed`, so a resumed run masks and augments alike.

    Attributes:
        weights: where the examples' loss weights are, if the trainer is to apply any.
    """

    dataset: Any
    collator: Collator
    seed: int
    weights: WeightColumns | None = None

    def __getitem__(self, key: tuple[int, Sequence[int]]) -> dict[str, Any]:
        epoch, ids = key
        with seeded(int(np.random.SeedSequence([self.seed, epoch, ids[0]]).generate_state(1)[0])):
            read = getattr(self.dataset, "__getitems__", None)
            examples = read(list(ids)) if read else [self.dataset[number] for number in ids]
            if self.weights is None:
                return dict(self.collator(examples))
            weights = self.weights.read(
                ids, examples if self.weights.dataset is self.dataset else None
            )
            return self.weights.added_to(dict(self.collator(examples)), weights)

    def microbatch(self, ids: Sequence[int], inputs: Mapping[str, Any] | None = None) -> Microbatch:
        """Without `inputs` it is for a trial, in which every label has the same weight."""
        part = Microbatch(self[0, ids] if inputs is None else inputs)
        weights = part.pop(_WEIGHTS, None)
        part.weights = None if inputs is None else weights
        part.entries = [Entry(example, 0, row, None) for row, example in enumerate(ids)]
        return part


class DatasetLoader(MicrobatchLoader):
    """Gives the batches of a sampler as microbatches, one epoch a pass.

    Args:
        sampler: of this rank. For an evaluation it is of one rank alone, and its batches are dealt
            out, since the examples may be too few for every rank to have some.
        kind: of the loss, or None to try the model before the first batch.

    Attributes:
        first_batch: where in its epoch the next pass starts.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        data: CollatedDataset,
        sampler: TokenBatchSampler,
        kind: LossKind | None,
        *,
        trains: bool,
    ) -> None:
        self._trainer, self._data, self._trains, self._kind = trainer, data, trains, kind
        self.sampler, self.dataset = sampler, data.dataset
        self.num_examples = len(data.dataset)
        self.epoch = self.first_batch = 0
        self._index, self._count = (0, 1) if trains else data_shard(trainer)

    def __len__(self) -> int:
        return len(range(0, len(self.sampler), self._count))

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Microbatch]:
        if not self._trains:
            self.sampler.set_epoch(0)
        whole = list(self.sampler)
        self.epoch = self.sampler.state_dict(consumed=0)["epoch"]
        own, self.first_batch = whole[self._index :: self._count][self.first_batch :], 0
        # All ranks run the model equally often, so one that has no batch left repeats another's.
        stand_ins = [whole[-1]] * (len(self) - len(whole[self._index :: self._count]))
        if self._kind is None:
            self._kind = check_dataset_loss(self._trainer, self._data)
        self.kind = self._kind
        collated: DataLoader[Any] = DataLoader(
            self._data,  # type: ignore[arg-type]
            batch_size=None,
            sampler=[(self.epoch, ids) for ids in own + stand_ins],
            generator=torch.Generator(),
            **loader_options(self._trainer.args),
        )
        for number, (ids, inputs) in enumerate(zip(own + stand_ins, collated, strict=True)):
            part = self._data.microbatch(ids, inputs)
            _refuse_packing_in_context(self._trainer, part)
            yield part if number < len(own) else part.stand_in()


def _refuse_packing_in_context(trainer: transformers.Trainer, part: Microbatch) -> None:
    if (
        trainer.get_cp_size() > 1
        and "position_ids" in part
        and not part["position_ids"][:, 1:].all()
    ):
        raise ValueError(
            "Context parallelism drops the attention mask, so the examples that the collator joins "
            "would see each other. Turn packing and padding_free off, or context parallelism."
        )


def check_dataset_loss(trainer: transformers.Trainer, data: CollatedDataset) -> LossKind:
    """The kind of the trainer's loss, from three short examples together and one at a time."""
    ids = _short_examples(data)
    whole, parts = data.microbatch(ids), [data.microbatch([number]) for number in ids]
    # TRL adds the loss that balances experts, which depends a little on what shares a batch.
    has_experts = hasattr(getattr(inner_model(trainer), "config", None), "router_aux_loss_coef")
    precision, faults = Precision(is_coarse=has_experts and has_own_loss(trainer)), []
    try:
        with on_trial(trainer.model_wrapped, precision):
            trial = Trial(trainer, precision)
            kind = trial.find_kind(whole, parts)
            together, alone = trial.summed(kind, whole), sum(trial.summed(kind, p) for p in parts)
            turned = trial.summed(kind, data.microbatch(ids[::-1]))
            if _neighbours_matter(trial, kind, whole):
                faults.append(Fault("neighbours", "The examples of a joined row see each other."))
    except Exception as error:
        could_not_run(error)
        return expected_kind(trainer, whole)
    # A collator that masks at random gives another loss for every order, and cannot be compared.
    if precision.differ(together, alone) and not precision.differ(together, turned):
        finding = (
            f"The loss depends on what shares a batch: summed over three examples it is "
            f"{together:.6g}, and {alone:.6g} for one at a time."
        )
        mask = whole.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask[:, 0].all():
            cause = "Padding on the left moves positions, or is taken to predict a first token."
            faults.append(Fault("padding", f"{finding} {cause}"))
        else:
            faults.append(Fault("split", finding, abs(together - alone) > COARSE * abs(alone)))
    report(faults, _WAYS_OUT, WAY_ROUND)
    return kind


def _neighbours_matter(trial: Trial, kind: LossKind, whole: Microbatch) -> bool:
    """Whether the first two examples of a joined row affect each other's loss."""
    if "position_ids" not in whole or "input_ids" not in whole or whole["position_ids"].ndim != 2:
        return False
    places = (whole["position_ids"][0] == 0).cumsum(0)
    if places[-1] < 2:
        return False

    def loss(*values: int) -> float:
        tokens = whole["input_ids"].clone()
        for place, value in enumerate(values, 1):
            tokens[0, places == place] = value
        part = copy.copy(whole)
        part["input_ids"] = tokens
        return trial.summed(kind, part)

    some = whole["input_ids"].unique()[:3].tolist()
    grid = np.array([[loss(first, second) for second in some] for first in some])
    noise = 0.05 * float(grid.std()) if trial.precision.is_coarse else 0
    return interaction(grid, trial.precision) > noise


def _spread(dataset: Sized) -> list[int]:
    return sorted(set(np.linspace(0, len(dataset) - 1, 24).astype(int).tolist()))


def _short_examples(data: CollatedDataset) -> list[int]:
    """Up to three of the shortest among a few examples."""
    sizes: dict[int, list[int]] = {}
    for number in _spread(data.dataset):
        tensors = [each for each in data[0, [number]].values() if isinstance(each, torch.Tensor)]
        sizes.setdefault(sum(each.numel() for each in tensors), []).append(number)
    # Examples of unlike lengths come first, since they tell the kinds of means apart.
    ranked = sorted((place, size, n) for size, ids in sizes.items() for place, n in enumerate(ids))
    return [number for _, _, number in ranked[:3]]


def measure(
    dataset: Any, collator: Collator, model: transformers.PreTrainedModel
) -> dict[str, Ints]:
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

    def slots(numbers: Iterable[int]) -> Ints:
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

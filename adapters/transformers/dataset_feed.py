"""What `TokenBudgetMixin` reads: a trainer's own data set and collator, under a sampler."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.adapters.model_check.comparisons import Fault
from agnoload.adapters.model_check.samples import Sample
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED, usual_role
from agnoload.core.ragged import Array, Ints, ceil_div

with needs_extra("transformers"):
    import torch
    import transformers
    from torch.utils.data import DataLoader

from agnoload.adapters.model_check.torch_runs import seeded
from agnoload.adapters.torch import TokenBatchSampler
from agnoload.adapters.transformers.loading import (
    STATE_KEY,
    Feed,
    data_shard,
    loader_options,
    refuse_packing_in_context,
)
from agnoload.adapters.transformers.losses import (
    Entry,
    Microbatch,
    has_fractions,
    has_own_loss,
    inner_model,
)
from agnoload.adapters.transformers.trial import Trial

Collator = Callable[[list[Any]], Mapping[str, Any]]
_ROWS_AT_ONCE = 1 << 12
_WEIGHTS = "agnoload_weights"
_WAYS_OUT = {
    "neighbours": "Turn the collator's packing or padding_free off, and let it pad instead.",
    "padding": "Pad on the right, with tokenizer.padding_side = 'right'.",
}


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
        if not self.is_free and any(
            t.is_floating_point() and t.shape[:1] == labels.shape[:1] and t.ndim == 2
            for t in _tensors(inputs)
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


class DatasetFeed(Feed):
    """Gives the batches of a sampler as microbatches, one epoch a pass.

    Args:
        sampler: of this rank. For an evaluation it is of one rank alone, and its batches are dealt
            out, since the examples may be too few for every rank to have some.

    Attributes:
        first_batch: where in its epoch the next pass starts.
    """

    spans_epochs, first_batch = False, 0

    def __init__(
        self,
        trainer: transformers.Trainer,
        data: CollatedDataset,
        sampler: TokenBatchSampler,
        *,
        trains: bool,
    ) -> None:
        self._trainer, self._data, self.trains = trainer, data, trains
        self.sampler, self.set_epoch = sampler, sampler.set_epoch
        self.dataset, self.num_examples = data.dataset, len(data.dataset)
        self._index, self._count = (0, 1) if trains else data_shard(trainer)

    def __len__(self) -> int:
        return len(range(0, len(self.sampler), self._count))

    def begin(self) -> Hashable:
        if not self.trains:
            self.sampler.set_epoch(0)
        # What training found holds for an evaluation, even of a loss without labels, as DPO's is.
        names = self._data[0, [0]].keys() & {"labels", *self._trainer.label_names}
        self._has_loss = self.trains or bool(names) or "loss" in self._trainer.trials
        return "loss" if self._has_loss else "no loss"

    def read(self, trial: Trial) -> Iterator[list[Microbatch]]:
        whole = list(self.sampler)
        epoch = self.sampler.state_dict(consumed=0)["epoch"]
        dealt = whole[self._index :: self._count]
        own, self.first_batch = dealt[self.first_batch :], 0
        # All ranks run the model equally often, so one that has no batch left repeats another's.
        batches = own + whole[-1:] * (len(self) - len(dealt))
        collated: DataLoader[Any] = DataLoader(
            self._data,  # type: ignore[arg-type]
            batch_size=None,
            sampler=[(epoch, ids) for ids in batches],
            generator=torch.Generator(),
            **loader_options(self._trainer.args),
        )
        for number, (ids, inputs) in enumerate(zip(batches, collated, strict=True)):
            part, positions = _microbatch(ids, inputs), inputs.get("position_ids")
            if (
                self._trainer.get_cp_size() > 1
                and positions is not None
                and not positions[:, 1:].all()
            ):
                refuse_packing_in_context()
            yield [part if number < len(own) else part.stand_in()]

    def record(
        self, state: transformers.TrainerState, control: transformers.TrainerControl
    ) -> None:
        """What a resumed run must share with this one. It finds its batch from its step."""
        state.stateful_callbacks[STATE_KEY] = {
            "sampler": self.sampler.state_dict(consumed=0),
            "ranks": self.sampler.world_size,
            "microbatches": self._trainer.args.gradient_accumulation_steps,
        }

    def examine(self, trial: Trial) -> list[Fault]:
        if not self._has_loss:
            return []
        sample, config = (
            _CollatedSample(self._data),
            getattr(inner_model(self._trainer), "config", None),
        )
        # TRL adds the loss that balances experts, which depends a little on what shares a batch.
        if hasattr(config, "router_aux_loss_coef") and has_own_loss(self._trainer):
            trial.precision.is_coarse = True
        trial.precision.is_random = sample.is_random
        trial.ways_out |= _WAYS_OUT
        trial.kind = trial.find_kind(sample, copy.copy)
        return trial.find_faults(sample, copy.copy, copy.copy, sample.judged)


def _microbatch(ids: Sequence[int], inputs: Mapping[str, Any]) -> Microbatch:
    part = Microbatch(inputs)
    part.weights = part.pop(_WEIGHTS, None)
    part.entries = [Entry(example, 0, row, None) for row, example in enumerate(ids)]
    return part


class _CollatedSample(Sample):
    """Three short real examples, as the collator lays them out. All labels have one weight.

    Attributes:
        is_random: whether the collator makes something else of them each time, as in masking.
    """

    def __init__(self, data: CollatedDataset) -> None:
        sizes: dict[int, list[int]] = {}
        for number in _spread(data.dataset):
            sizes.setdefault(sum(t.numel() for t in _tensors(data[0, [number]])), []).append(number)
        # Examples of unlike lengths come first, since they tell the kinds of means apart.
        ranked = sorted((k, size, n) for size, ids in sizes.items() for k, n in enumerate(ids))
        self._data, self._ids = data, [number for _, _, number in ranked * 3][:3]
        self._whole = whole = self.apart()
        first, *others = (_tensors(data[epoch, self._ids]) for epoch in range(8))
        self.is_random = not all(all(map(torch.equal, first, each)) for each in others)
        positions = whole.get("position_ids", torch.empty(0))
        self.is_packed = "input_ids" in whole and positions.ndim == 2 and not positions[0, 1:].all()

    def apart(self, numbers: Sequence[int] = range(3)) -> Microbatch:
        ids = [self._ids[number] for number in numbers]
        return _microbatch(ids, {**self._data[0, ids], _WEIGHTS: None})

    def pair(self, first: int, second: int) -> Microbatch:
        part, tokens = copy.copy(self._whole), self._whole["input_ids"].clone()
        places, some = (part["position_ids"][0] == 0).cumsum(0), tokens.unique().repeat(3)
        tokens[0, places == 1], tokens[0, places == 2] = some[first], some[second]
        part["input_ids"] = tokens
        return part

    def judged(self, fault: Fault) -> Fault | None:
        mask = self._whole.get("attention_mask")
        pads_left = isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask[:, 0].all()
        if fault.kind == "split" and pads_left:
            cause = "Padding on the left moves positions, or is taken to predict a first token."
            return Fault("padding", f"{fault.finding} {cause}")
        return None if fault.kind == "random" and self.is_random else fault


def _tensors(inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    return [each for each in inputs.values() if isinstance(each, torch.Tensor)]


def _spread(dataset: Sized) -> list[int]:
    return sorted(set(np.linspace(0, len(dataset) - 1, 24).astype(int).tolist()))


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

    if _has_columns(dataset, keys):
        import pyarrow.compute

        lengths = [
            np.concatenate(
                [pyarrow.compute.list_value_length(each) for each in _column(dataset, key)]
            )
            for key in keys
        ]
        multiple = getattr(collator, "pad_to_multiple_of", None) or 1
        table = multiple * ceil_div(np.column_stack(lengths).astype(np.int64), multiple)
        telling = np.unique([*table.argmin(axis=0), *table.argmax(axis=0), *_spread(dataset)])
        if np.array_equal(slots(telling), table[telling]):
            return dict(zip(keys, table.T, strict=True))
    return dict(zip(keys, slots(range(len(dataset))).T, strict=True))


def count_without_target(dataset: Any) -> int:
    """How many examples of a Hugging Face data set have a list of `labels` that are all -100."""
    if not _has_columns(dataset, ["labels"]):
        return 0
    import pyarrow.compute

    count = 0
    for lists in _column(dataset, "labels"):
        if not pyarrow.types.is_signed_integer(getattr(lists.type, "value_type", pyarrow.null())):
            return 0
        owners = pyarrow.compute.list_parent_indices(lists).to_numpy()
        is_target = lists.flatten().to_numpy(zero_copy_only=False) != IGNORED
        count += len(lists) - int(np.count_nonzero(np.bincount(owners[is_target])))
    return count


def _has_columns(dataset: Any, names: list[str]) -> bool:
    return hasattr(dataset, "with_format") and set(names) <= set(dataset.column_names)


def _column(dataset: Any, name: str) -> Iterator[Any]:
    """A column of a Hugging Face data set, as Arrow arrays."""
    for batch in dataset.select_columns([name]).with_format("arrow").iter(_ROWS_AT_ONCE):
        yield batch[name].combine_chunks()

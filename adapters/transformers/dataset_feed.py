"""What `TokenBudgetMixin` reads: a trainer's own data set and collator, under a sampler."""

import inspect
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from agnoload.adapters.model_check.comparisons import (
    FULL_ROW,
    SWAPPED,
    Comparison,
    Fault,
    Sample,
    on_first_that_runs,
    once,
    three_unlike,
)
from agnoload.adapters.reading import Facts
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED, usual_role
from agnoload.core.ragged import Array, Ints, ceil_div
from agnoload.planning.state import digest

with needs_extra("transformers"):
    import torch
    import transformers
    from torch.utils.data import DataLoader

from agnoload.adapters.model_check.torch_runs import seeded, seeded_by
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
    inner_model,
    is_encoder_decoder,
    may_apply_weights,
)
from agnoload.adapters.transformers.tensor_samples import (
    DRAWS,
    DrawnSample,
    are_alike,
    by_padding,
    by_segment_order,
    has_rows,
    is_joined,
    rows_with_labels,
    tensors,
    with_other_tokens,
)
from agnoload.adapters.transformers.trial import Trial

Collator = Callable[[list[Any]], Mapping[str, Any]]
_ROWS_AT_ONCE = 1 << 12
_WEIGHTS = "agnoload_weights"
_PAD = "Turn the collator's packing or padding_free off, and let it pad instead."
_WAYS_OUT = {
    "neighbours": _PAD,
    "packing": _PAD,
    "padding": (
        "Pad on the right, with tokenizer.padding_side = 'right', and give the model an "
        "attention_mask and the label -100 for padding."
    ),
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
        is_free = not (is_taken or may_apply_weights(trainer))
        return cls(dataset, sorted(names), is_free) if names else None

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
            for t in tensors(inputs).values()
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
        with seeded_by(self.seed, epoch, ids[0]):
            read = getattr(self.dataset, "__getitems__", None)
            examples = read(list(ids)) if read else [self.dataset[number] for number in ids]
            if self.weights is None:
                return dict(self.collator(examples))
            weights = self.weights.read(
                ids, examples if self.weights.dataset is self.dataset else None
            )
            return self.weights.added_to(dict(self.collator(examples)), weights)

    def hashes(self) -> dict[str, str]:
        """For some examples, a hash of each column and of each thing that the collator makes.

        What changes from read to read has none. Nor have floats, which vary between machines.
        """
        few, found = _spread(self.dataset), list[dict[str, str]]()
        for draw in range(2):
            with seeded(draw):
                first = self.dataset[0]
                is_cheap = isinstance(first, Mapping) and len(_integers(first)) == len(first)
                rows = [self.dataset[n] for n in (_spread(self.dataset, 256) if is_cheap else few)]
            collated = [self[draw, few[n : n + 2]] for n in range(0, len(few), 2)]
            sums: dict[str, list[int]] = {}
            for owner, items in ("the data set", rows), ("the collator", collated):
                for item in (each for each in items if isinstance(each, Mapping)):
                    for key, values in _integers(item).items():
                        sums.setdefault(f"{owner}'s {key!r}", []).append(zlib.crc32(values))
            found.append({name: digest(each)[:8] for name, each in sums.items()})
        return dict(found[0].items() & found[1].items())


def _integers(item: Mapping[str, Any]) -> dict[str, bytes]:
    """The bytes of each value that is text, whole numbers or loss weights."""
    found = {}
    for key, value in item.items():
        if isinstance(value, str):
            found[key] = value.encode(errors="replace")
        elif isinstance(value, int | list | np.ndarray | torch.Tensor):
            with suppress(TypeError, ValueError):  # from lists of unlike things, or of bfloat16
                values = np.asarray(value)
                if values.dtype.kind in "biu" or key == _WEIGHTS:
                    found[key] = values.astype("<f8").tobytes()
    return found


class DatasetFeed(Feed):
    """Gives the batches of a sampler as microbatches, one epoch a pass.

    Args:
        sampler: of this rank. For an evaluation it is of one rank alone, and its batches are dealt
            out, since the examples may be too few for every rank to have some.
        max_tokens: the most slots in a batch.

    Attributes:
        first_batch: where in its epoch the next pass starts.
        hashes: of the training data, for states.
        accepts_other_data: whether ranks may have other `hashes`.
    """

    spans_epochs, first_batch, accepts_other_data = False, 0, False

    def __init__(
        self,
        trainer: transformers.Trainer,
        data: CollatedDataset,
        sampler: TokenBatchSampler,
        max_tokens: int,
        *,
        trains: bool,
    ) -> None:
        self._trainer, self._data, self._max_tokens, self.trains = trainer, data, max_tokens, trains
        self.sampler, self.set_epoch = sampler, sampler.set_epoch
        self.dataset, self.num_examples = data.dataset, len(data.dataset)
        self.hashes = data.hashes() if trains else {}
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

    def facts(self) -> Facts:
        plan = self.sampler.state_dict(consumed=0)["plan"]
        hashes = {} if self.accepts_other_data else self.hashes
        hashes = {f"the hash of {name}": value for name, value in sorted(hashes.items())}
        return {
            "the fingerprint": plan["fingerprint"],
            "the number of batches": len(self),
            **hashes,
        }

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
            "data": self.hashes,
        }

    def examine(self, trial: Trial) -> Fault | None:
        if not self._has_loss:
            return None
        trial.ways_out |= _WAYS_OUT
        samples = (
            _CollatedSample(self._data, self._max_tokens, made_up) for made_up in (True, False)
        )
        return on_first_that_runs(samples, partial(self._examine, trial))

    def _examine(self, trial: Trial, collated: "_CollatedSample") -> Fault | None:
        trainer = self._trainer
        sample = collated.drawn(inner_model(trainer)) or collated
        trial.kind = trial.find_kind(sample, Microbatch.changed)
        is_split = data_shard(trainer)[1] * trainer.args.gradient_accumulation_steps > 1
        # Where an example is not one row, only a split shows what padding does.
        is_split |= collated.is_packed or not has_rows(collated.apart())
        return trial.find_fault(sample, Microbatch.changed, is_split=is_split)


def _microbatch(ids: Sequence[int], inputs: Mapping[str, Any]) -> Microbatch:
    part = Microbatch(inputs)
    part.weights = part.pop(_WEIGHTS, None)
    part.entries = [Entry(example, 0, row, None) for row, example in enumerate(ids)]
    return part


class _CollatedSample(Sample):
    """Three short real examples, as the collator lays them out. All labels have one weight.

    They have labels, and are packed rows themselves, if the data set has such examples.
    """

    def __init__(self, data: CollatedDataset, max_tokens: int, is_made_up: bool) -> None:
        self._data, self.is_made_up = data, is_made_up
        found = []
        for number in _spread(data.dataset):
            arrays = tensors(part := self._collated([number])).values()
            classes = [values.tolist() for values in arrays if values.ndim == 1]
            flaws = not part.has_labels, not is_joined(part)
            found.append((flaws, sum(map(torch.numel, arrays)), classes, number))
        found = sorted(each for each in found if each[0] == min(found)[0])
        # Unlike classes and lengths tell the kinds of means apart.
        chosen = three_unlike([(classes, size) for _, size, classes, _ in found])
        self._ids, self._longest = [found[place][-1] for place in chosen], found[-1][-1]
        whole = self.apart()
        self.is_packed = is_joined(whole)
        self.is_continuous = any(
            t.is_floating_point() and t.ndim > 1 for t in tensors(whole).values()
        )
        self._copies = (
            max_tokens // self.apart([0, 1])["input_ids"].numel() if self.is_packed else 0
        )

    def _collated(self, ids: Sequence[int], draw: int = 0) -> Microbatch:
        return _microbatch(ids, {**self._data[draw, ids], _WEIGHTS: None})

    def drawn(self, model: torch.nn.Module) -> DrawnSample | None:
        """A sample of what the collator gives, if it makes something else each time."""
        draws = [self._collated(self._ids, draw) for draw in range(DRAWS)]
        if are_alike(draws):
            return None
        apart = max(draws, key=rows_with_labels)
        joined = [apart, self._full(0, 1)] if self.is_packed else []
        if len(apart.get("input_ids", ())) > 1:
            joined = [self._collated([self._longest])] if self.is_packed else []
        return DrawnSample(apart, joined, self, model)

    def apart(self, numbers: Sequence[int] = range(3)) -> Microbatch:
        return self._collated([self._ids[number] for number in numbers])

    def pair(self, first: int, second: int) -> Microbatch:
        if self.is_made_up:
            return with_other_tokens(self.apart(), first, second)
        return self.apart([first, second])

    def _full(self, *numbers: int) -> Microbatch:
        return self.apart([number for number in numbers for _ in range(self._copies or 1)])

    def comparisons(self) -> Iterator[Comparison]:
        if has_rows(whole := self.apart()) and not self.is_packed:
            yield by_padding(whole, [self.apart([number]) for number in range(3)])
        yield from self.by_order_and_split()
        longest = self._collated([self._longest])
        if self.is_made_up and is_joined(longest) and len(longest["input_ids"]) == 1:
            yield by_segment_order(longest)  # The data set's examples are packed rows.
        if self._copies > 1:
            alone = [(self._copies, self.apart([number])) for number in range(2)]
            yield Comparison("packing", FULL_ROW, alone, once(self._full(0, 1)))
            orders = once(self._full(0, 1)), once(self._full(1, 0))
            yield Comparison("packing", SWAPPED, *orders, copies=self._copies)


def _spread(dataset: Sized, count: int = 24) -> list[int]:
    return sorted(set(np.linspace(0, len(dataset) - 1, count).astype(int).tolist()))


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
    if is_encoder_decoder(model) and "labels" in first and first["labels"].ndim > 1:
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

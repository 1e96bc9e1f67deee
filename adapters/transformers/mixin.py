"""Token-budget batches for any `transformers` trainer, from its own data set and collator."""

import warnings
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import partial
from typing import Any

from agnoload.core.checks import PerFeature, flag
from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import torch
    import transformers
    from accelerate.utils import recursively_apply

from agnoload.adapters.model_check.torch_runs import seeded
from agnoload.adapters.torch import TokenBatchSampler
from agnoload.adapters.transformers.base import NO_LABELS, TrainerBase
from agnoload.adapters.transformers.dataset_feed import (
    CollatedDataset,
    DatasetFeed,
    WeightColumns,
    count_without_target,
    measure,
)
from agnoload.adapters.transformers.evaluation import by_example
from agnoload.adapters.transformers.loading import MicrobatchLoader, data_shard
from agnoload.adapters.transformers.losses import MeanOver, Microbatch, inner_model


class TokenBudgetMixin(TrainerBase):
    """Replaces a trainer's batch sizes by a budget of tokens. Name it before the trainer.

    Each epoch holds every example once, in a new order. Each microbatch is weighted by its labels
    or examples, whichever the loss is a mean over. The collator's random numbers depend only on the
    seed, the epoch and the batch, so masking resumes exactly, unless it has a generator of its own.
    A streamed data set is refused, and so is a trainer that generates its sequences or has its own
    sampler.

    Evaluation runs under the same budget, raised to its longest example if need be. Where `predict`
    or `compute_metrics` need outputs whose rows are not examples, as with DPO or `padding_free`,
    the trainer's own loader and `per_device_eval_batch_size` are used. Generated tokens are padded
    with the pad token, as by `Seq2SeqTrainer`.

    Args:
        *args: those of the trainer.
        max_tokens: the most tokens, padding included, in one microbatch on one rank. DPO's chosen
            and rejected rows share it. An encoder-decoder model has it for `input_ids` and for
            `labels`, or takes a dict of both.
        lengths: of the training examples, or a `mix` of them. By default they come from the columns
            of a Hugging Face data set, or else from collating each example once.
        sampler_options: for the training data's `TokenBatchSampler`, such as `max_rows` or
            `too_long="drop"`. The seed is the training arguments' `data_seed`, or their `seed`.
        check_model: as for `Trainer`.
        mean_over: as for `Trainer`.
        accept_other_data: resume on other examples of the same lengths, or under another collator,
            and do not compare the ranks' data. Otherwise that is refused, as far as the lengths and
            a hash of up to 256 examples show it.
        **options: those of the trainer.
    """

    def __init__(
        self,
        *args: Any,
        max_tokens: PerFeature,
        lengths: Any = None,
        sampler_options: Mapping[str, Any] | None = None,
        check_model: bool = True,
        mean_over: MeanOver = None,
        accept_other_data: bool = False,
        **options: Any,
    ) -> None:
        self._accepts_other_data = flag("accept_other_data", accept_other_data)
        self._max_tokens, self._given_lengths = max_tokens, lengths
        self._sampler_options = dict(sampler_options or {})
        self._evaluated: dict[int, tuple[Any, Any]] = {}
        if self._sampler_options.get("too_long") == "truncate":
            raise ValueError(
                "too_long='truncate' cannot cut what the collator makes, so batches would go over "
                "the budget. Truncate the data set, or pass too_long='drop'."
            )
        super().__init__(*args, check_model=check_model, mean_over=mean_over, **options)
        # Trainers such as DPO's gather a value for each example, and ranks now hold unlike numbers.
        self.accelerator.gather = partial(
            recursively_apply, partial(_gather, self.accelerator.gather)
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(TokenBudgetMixin)]:
            raise TypeError(
                f"{cls.__name__} names TokenBudgetMixin after its trainer, where it has no effect. "
                "Name it first."
            )

    def get_train_dataloader(self) -> MicrobatchLoader:
        args, (rank, size) = self.args, data_shard(self)
        plain = super().get_train_dataloader()
        data = self._collated_dataset(plain, self.train_dataset)
        _check_sampler(plain)
        if count := count_without_target(data.dataset):
            message = f"{count:,} of {len(data.dataset):,} examples have no label other than -100."
            if count == len(data.dataset):
                raise ValueError(f"{message} {NO_LABELS}")
            warnings.warn(f"{message} {NO_LABELS}", stacklevel=1)
        if (lengths := self._given_lengths) is None:
            lengths = measure(data.dataset, data.collator, inner_model(self))
        options: dict[str, Any] = {"seed": data.seed, "accept_other_data": self._accepts_other_data}
        options |= self._sampler_options
        if args.dataloader_drop_last:
            options.setdefault("remainder", "drop")
        sampler = TokenBatchSampler(
            lengths, max_tokens=self._max_tokens, rank=rank, world_size=size, **options
        )
        sampler.loader(data.dataset)  # It raises unless there is one length for each example.
        if options.get("too_long") == "drop":
            warnings.warn(f"Long examples may be left out:\n{sampler.report()}", stacklevel=1)
        feed = DatasetFeed(self, data, sampler, _least(self._max_tokens), trains=True)
        feed.accepts_other_data = self._accepts_other_data
        self._check_resume(sampler, feed.hashes)
        return MicrobatchLoader(self, feed)

    def _check_resume(self, sampler: TokenBatchSampler, hashes: Mapping[str, str]) -> None:
        if (saved := self._saved) is None:
            return
        before = saved.get("ranks"), saved.get("microbatches")
        now = sampler.world_size, self.args.gradient_accumulation_steps
        if before != now:
            raise ValueError(
                f"The checkpoint's ranks and gradient_accumulation_steps were {before}, and are "
                f"now {now}. The trainer finds its place from its step, so data would be "
                "repeated or missed. Resume as the run was started. To change them in mid-run, "
                "train on Batches with agnoload's Trainer."
            )
        old = {} if self._accepts_other_data else saved.get("data", {})
        if differing := [
            name for name in sorted(hashes) if old.get(name, hashes[name]) != hashes[name]
        ]:
            raise ValueError(
                f"The checkpoint was saved on other data: {' and '.join(differing)} changed, so "
                "the run could repeat some examples and miss others. Use the run's data set, in "
                "its order, and its collator. To go on at the same places in new data of the same "
                "lengths, pass accept_other_data=True to the trainer."
            )
        sampler.load_state_dict(saved["sampler"])

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.feed.first_batch = num_batches
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        plain = super().get_eval_dataloader(eval_dataset)
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._evaluating(plain, data, needs_outputs=self.compute_metrics is not None)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        plain = super().get_test_dataloader(test_dataset)
        return self._evaluating(plain, test_dataset, needs_outputs=True)

    def _evaluating(self, plain: Any, given: Any, *, needs_outputs: bool) -> Any:
        data, model = self._collated_dataset(plain, given), inner_model(self)
        pair = data[0, [0, 0]].get(getattr(model, "main_input_name", "input_ids"))
        if pair is None or (needs_outputs and len(pair) != 2):
            return plain  # Its examples cannot be measured, or its rows are not examples.
        if id(given) not in self._evaluated:
            # The data set is kept with its lengths, so that no other can take its id.
            self._evaluated[id(given)] = given, measure(data.dataset, data.collator, model)
        lengths, budget = self._evaluated[id(given)][1], self._max_tokens
        if isinstance(budget, Mapping) and set(budget) != set(lengths):
            budget = min(budget.values())
        # No example may be left out of an evaluation, so one that is over the budget raises it.
        budgets = {
            name: max(budget[name] if isinstance(budget, Mapping) else budget, int(each.max()))
            for name, each in lengths.items()
        }
        max_rows = self._sampler_options.get("max_rows")
        sampler = TokenBatchSampler(
            lengths, max_tokens=budgets, max_rows=max_rows, rank=0, world_size=1, shuffle=False
        )
        return MicrobatchLoader(
            self, DatasetFeed(self, data, sampler, _least(budgets), trains=False)
        )

    def _collated_dataset(self, plain: Any, given: Any) -> CollatedDataset:
        """The data set and collator of the trainer's own loader, without unused columns."""
        if not hasattr(plain, "dataset") or not hasattr(plain, "collate_fn"):
            raise ValueError(
                f"The trainer's own loader is a {type(plain).__name__}, which has no data set and "
                "collator to put under a budget. Return a DataLoader from it."
            )
        if not hasattr(plain.dataset, "__getitem__") or isinstance(
            plain.dataset, torch.utils.data.IterableDataset
        ):
            raise ValueError(
                "A token budget needs every example's length first, and a streamed data set has "
                "none. Load it without streaming=True."
            )
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        # A subclass may have made its loader of other data.
        is_same = isinstance(given, Sized) and len(given) == len(plain.dataset)
        weights = WeightColumns.of(self, given if is_same else plain.dataset)
        with seeded(0):
            collated = plain.collate_fn([plain.dataset[0]])
        if not isinstance(collated, Mapping):
            raise ValueError(
                f"The collator gives a {type(collated).__name__}, and not the model's arguments. "
                "A trainer that generates its own sequences, as GRPOTrainer does, has no lengths "
                "to plan by. Use it without TokenBudgetMixin. agnoload.balance splits rollouts "
                "into microbatches."
            )
        return CollatedDataset(plain.dataset, plain.collate_fn, seed, weights)

    def own_predictions(
        self,
        model: transformers.PreTrainedModel,
        part: Microbatch,
        ignore_keys: Sequence[str] | None,
    ) -> list[Any] | None:
        """What the trainer's own `prediction_step` gives, if it has one, as for generation."""
        step = super(TrainerBase, self).prediction_step
        if step.__func__ is transformers.Trainer.prediction_step:
            return None
        _, outputs, _ = step(model, dict(part), False, ignore_keys=ignore_keys)
        arrays = outputs if isinstance(outputs, tuple) else [outputs]
        columns = [
            by_example(part, each, per_token=False) for each in arrays if torch.is_tensor(each)
        ]
        return list(zip(*columns, strict=True))


def _least(budget: PerFeature) -> int:
    return int(min(budget.values()) if isinstance(budget, Mapping) else budget)


def _check_sampler(plain: torch.utils.data.DataLoader[Any]) -> None:
    """Refuse a sampler that does more than order the examples, since the budget's replaces it."""
    sampler: object = plain
    while (inner := getattr(sampler, "batch_sampler", None)) is not None:
        sampler = inner
    sampler, known = getattr(sampler, "sampler", sampler), torch.utils.data
    is_plain = isinstance(
        sampler, known.RandomSampler | known.SequentialSampler | known.DistributedSampler
    )
    if not is_plain and not type(sampler).__module__.startswith("transformers."):
        raise ValueError(
            f"The trainer chooses its examples with a {type(sampler).__name__}, which the token "
            "budget would replace. Leave it out. To weigh sources, pass lengths=agnoload.mix(...)."
        )


def _gather(gather: Callable[[Any], Any], values: torch.Tensor) -> Any:
    """`Accelerator.gather`, for a tensor whose first dimension may differ from rank to rank."""
    if not values.ndim:
        return gather(values)
    sizes = gather(torch.tensor([len(values)], device=values.device)).tolist()
    padding = values.new_zeros(max(sizes) - len(values), *values.shape[1:])
    by_rank = gather(torch.cat([values, padding])).tensor_split(len(sizes))
    return torch.cat([each[:size] for each, size in zip(by_rank, sizes, strict=True)])

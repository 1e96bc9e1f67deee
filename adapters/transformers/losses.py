"""How the losses of microbatches on all ranks add up to the loss of one step."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from agnoload.adapters.model_check.comparisons import COARSE
from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED
from agnoload.core.ragged import Array

with needs_extra("transformers"):
    import torch
    import transformers
    from torch.nn.functional import cross_entropy, pad


ComputeLoss = Callable[..., Any]
Count = Callable[[Mapping[str, Any]], Any]
MeanOver = Literal["labels", "examples"] | Count | None
"""What a loss is a mean over: a name, or a function that counts it in the model's arguments."""
# The library's own name for the task, and what people call it in their models.
_CAUSAL_TASK = re.compile(r"Causal|Autoregressive|LM|LanguageModel|NextToken")


class Entry(NamedTuple):
    """Where an example, or a piece of one, lies in a microbatch.

    Attributes:
        example: its index in the data set.
        start: the first of its tokens that this piece holds.
        row: its row.
        slots: the slots of the row that its labels take, or None if they are not known.
        has_prompt: whether the data's labels or mask take the loss from its first token.
    """

    example: int
    start: int
    row: int
    slots: slice | None
    has_prompt: bool = False


class Microbatch(dict[str, Any]):
    """The arguments of a model, and what the trainer must know about them.

    Attributes:
        entries: its examples.
        width: the slots of a row, to which the entries refer.
        weights: those of its labels in the loss, in their shape, or None if all are 1.
        stands_in: whether it is a copy of another, in the place of one that has nothing to predict.
            The model must still run on it, since other ranks wait for it, but it has no weight.
    """

    entries: Sequence[Entry] = ()
    width: int | None = None
    weights: torch.Tensor | None = None
    stands_in = False

    def changed(self, arguments: Mapping[str, Any] | None = None) -> "Microbatch":
        """A copy with tensors of its own, and these arguments."""
        other = copy.copy(self)
        other.update({key: v.clone() for key, v in self.items() if isinstance(v, torch.Tensor)})
        other.update(arguments or {})
        return other

    def stand_in(self) -> "Microbatch":
        other = Microbatch(copy.deepcopy(dict(self)))
        other.stands_in = True
        return other

    @property
    def lengths(self) -> list[int]:
        """The number of slots of each entry whose slots are known."""
        return [entry.slots.stop - entry.slots.start for entry in self.entries if entry.slots]

    @property
    def has_labels(self) -> bool:
        """False if all labels are -100, so that the model's mean would be NaN."""
        return not hasattr(self.get("labels"), "ne") or bool(self["labels"].ne(IGNORED).any())


@dataclass(frozen=True)
class LossKind:
    """What a trainer's `compute_loss` gives for one microbatch.

    Attributes:
        unit: what the loss is a mean over. "next labels" are all but the first of each row.
            A function is the user's own count.
        reduction: "mean" or "sum" of the microbatch, or "share" if the sum is divided by the
            `num_items_in_batch` that is passed, and multiplied by the number of ranks.
    """

    unit: Literal["next labels", "labels", "examples"] | Count
    reduction: Literal["mean", "sum", "share"]

    def count(self, part: Microbatch) -> float:
        """How many units the loss of this microbatch is over. A label counts for its weight."""
        if part.stands_in:
            return 0
        if callable(self.unit):
            return float(self.unit(part))
        if self.unit == "examples" or "labels" not in part:
            return len(part.entries)
        if part.weights is not None:
            return float(self.targets(part)[1].sum(dtype=torch.float64))
        labels = part["labels"][..., 1:] if self.unit == "next labels" else part["labels"]
        return int(part.get("shift_labels", labels).ne(IGNORED).sum())

    def targets(self, part: Microbatch) -> tuple[torch.Tensor, torch.Tensor]:
        """For a microbatch with weights: what each slot predicts, and with what weight."""
        assert part.weights is not None
        labels, weights = part["labels"], part.weights
        if self.unit == "next labels":
            labels, weights = pad(labels[:, 1:], (0, 1), value=IGNORED), weights.roll(-1, 1)
        return labels, weights * labels.ne(IGNORED)


def has_fractions(weights: Array) -> bool:
    return bool(((weights != 0) & (weights != 1)).any())


def with_token_weights(
    trainer: transformers.Trainer, kind: LossKind, part: Microbatch, plain: ComputeLoss
) -> ComputeLoss:
    """`plain`, a trainer's `compute_loss`, with each label of `part` counting for its weight.

    No model takes weights, so the cross entropy is worked out again from its logits. That is right
    only if the loss is that cross entropy, which is checked on every microbatch.
    """

    def refuse(cause: str) -> NoReturn:
        raise ValueError(
            f"The loss mask has weights other than 0 and 1, which cannot be applied: {cause}. "
            "Train on the model's plain cross entropy, or hand the "
            "weights to a compute_loss of your own, from your transform or collator."
        )

    is_over_labels = kind.unit in ("labels", "next labels")
    if not is_over_labels or trainer.label_smoother or trainer.get_cp_size() > 1:
        refuse("the loss is no mean over labels, smooths them, or is under context parallelism")
    labels, weights = (each.to(trainer.args.device) for each in kind.targets(part))

    def weighted(
        model: transformers.PreTrainedModel,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        # TRL's loss would raise a count that is less than 1.
        count = None if num_items_in_batch is None else num_items_in_batch.clamp(min=1)
        seen: list[object] = []  # Not every compute_loss can return the outputs.
        with model.register_forward_hook(lambda _, __, outputs: seen.append(outputs)):
            result = plain(model, inputs, return_outputs=return_outputs, num_items_in_batch=count)
        loss = result[0] if return_outputs else result
        if not seen or (found := _token_losses(seen[0], labels)) is None:
            refuse("the model gives no logits for each label")
        losses, tolerance = found
        even, uneven = losses.sum(), (losses * weights).sum()
        if num_items_in_batch is not None and count is not None:
            ranks = trainer.args.world_size // trainer.get_tp_size()
            even, uneven = even * ranks / count, uneven * ranks / num_items_in_batch
        elif weights.any():
            even, uneven = even / labels.ne(IGNORED).sum(), uneven / weights.sum()
        if balances_experts(trainer):
            uneven = uneven + loss - even
        elif abs(loss - even) > tolerance * even + 1e-6:
            refuse(f"the loss is {loss.item():.6g}, and the cross entropy {even.item():.6g}")
        return (uneven, result[1]) if return_outputs else uneven

    return weighted


def _token_losses(outputs: object, labels: torch.Tensor) -> tuple[torch.Tensor, float] | None:
    """The cross entropy in each slot, and how far a mean of it may be from the model's own."""
    named = outputs if isinstance(outputs, Mapping) else {"logits": outputs}
    if (
        isinstance(logits := named.get("logits"), torch.Tensor)
        and logits.shape[:-1] == labels.shape
    ):
        losses = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        return losses.view(labels.shape), COARSE if logits.element_size() < 4 else 1e-3
    # A fused head, as TRL uses, builds no logits. It has no value for the last slot of a row.
    if isinstance(log_probs := named.get("log_probs"), torch.Tensor):
        losses = pad(-log_probs.float(), (0, labels.shape[1] - log_probs.shape[-1]))
        if losses.shape == labels.shape:
            return losses * labels.ne(IGNORED), 1e-3
    return None


def inner_model(trainer: transformers.Trainer) -> Any:
    """The `transformers` model, without the wrappers of Accelerate and PEFT."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_causal(model: transformers.PreTrainedModel) -> bool:
    """Whether a model predicts each token from those before it. One of unknown make is taken to."""
    if not isinstance(model, transformers.PreTrainedModel):
        return True
    # The library's own models name their task, as BertForMaskedLM does.
    tasks = [kind.__name__.partition("For")[2] for kind in type(model).__mro__]
    has_other_task = any(task[:1].isupper() and not _CAUSAL_TASK.match(task) for task in tasks)
    return not model.config.is_encoder_decoder and (model.can_generate() or not has_other_task)


def is_replaced(trainer: transformers.Trainer, method: str) -> bool:
    """Whether the trainer, or any of its classes but the library's and ours, has this method."""
    others = (kind for kind in type(trainer).__mro__ if kind is not transformers.Trainer)
    owners = [trainer, *(kind for kind in others if not kind.__module__.startswith("agnoload."))]
    return any(method in vars(owner) for owner in owners)


def has_own_loss(trainer: transformers.Trainer) -> bool:
    """Whether a subclass or a function has a say in the loss, and may expect the step's count."""
    return is_replaced(trainer, "compute_loss") or trainer.compute_loss_func is not None


def may_apply_weights(trainer: transformers.Trainer) -> bool:
    """Whether code of the user's sees the model's arguments, and may use loss weights in them."""
    return has_own_loss(trainer) or is_replaced(trainer, "training_step")


def text_config(trainer: transformers.Trainer) -> Any:
    """The config of the model's language part, or None."""
    config: Any = getattr(inner_model(trainer), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def balances_experts(trainer: transformers.Trainer) -> bool:
    """Whether a loss for balancing experts is added, by the model or by one of TRL's trainers."""
    config = text_config(trainer)
    return bool(
        getattr(config, "output_router_logits", False)
        or getattr(trainer, "aux_loss_enabled", False)
    )


def is_encoder_decoder(model: transformers.PreTrainedModel) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def expected_kind(trainer: transformers.Trainer, part: Microbatch) -> LossKind:
    """The kind of loss that the user has declared, or else that models like this one have."""
    model, labels, declared = inner_model(trainer), part.get("labels"), trainer.mean_over
    if declared not in (None, "labels"):
        return LossKind(declared, "mean")
    ctc = getattr(getattr(model, "config", None), "ctc_loss_reduction", None)
    if ctc and type(model).__name__.endswith("CTC") and not declared:
        return LossKind("examples", "sum" if ctc == "sum" else "mean")
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return LossKind("labels" if declared else "examples", "mean")
    shifts = is_causal(model) and labels.ndim > 1
    takes_count = trainer.compute_loss_func or (shifts and trainer.model_accepts_loss_kwargs)
    # Where there is a choice the model's own mean is weighed, so that auxiliary losses are too.
    needs_count = has_own_loss(trainer) or trainer.get_cp_size() > 1
    return LossKind(
        "next labels" if shifts else "labels", "share" if takes_count and needs_count else "mean"
    )


def compute_loss(
    trainer: transformers.Trainer,
    model: transformers.PreTrainedModel,
    part: Microbatch,
    count: int | None,
    *,
    kind: LossKind | None = None,
    outputs: bool = False,
) -> Any:
    """The trainer's own loss, outside a training step. Given its `kind`, token weights apply."""
    loss = trainer.compute_loss
    if kind is not None and part.weights is not None:
        loss = with_token_weights(trainer, kind, part, loss)
    # No public method moves inputs to the device and gives floats the type that DeepSpeed needs.
    inputs = trainer._prepare_inputs(dict(part))
    given = None if count is None else torch.tensor(count, device=trainer.args.device)
    with (
        trainer.compute_loss_context_manager(),
        changed(trainer, current_gradient_accumulation_steps=1),
    ):
        return loss(model, inputs, return_outputs=outputs, num_items_in_batch=given)


def summed_loss(
    trainer: transformers.Trainer,
    kind: LossKind,
    part: Microbatch,
    loss: Callable[[int | None], float],
) -> float:
    """The loss summed over a microbatch's units. `loss` takes `num_items_in_batch`."""
    value, count = loss(1 if kind.reduction == "share" else None), kind.count(part)
    if not count:
        return 0  # and not the NaN that is the mean of nothing
    if kind.reduction == "share":
        return value / int(trainer.args.world_size // trainer.get_tp_size())
    return value * count if kind.reduction == "mean" else value


@contextmanager
def changed(owner: object, **attributes: object) -> Iterator[None]:
    """Give an object these attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes.keys() & own.keys()}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)

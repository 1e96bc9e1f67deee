"""The loader that both trainers read. A feed gives it a plan's steps or a collator's batches."""

import importlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

from agnoload.adapters.model_check.comparisons import Fault
from agnoload.adapters.reading import Facts
from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import transformers
    from transformers import TrainerControl, TrainerState

from agnoload.adapters.torch.ranks import Ranks
from agnoload.adapters.transformers.losses import LossKind, Microbatch
from agnoload.adapters.transformers.trial import Trial

STATE_KEY = "agnoload"
"""Where the position in the data is kept, among the callbacks' states in trainer_state.json."""


class Feed(Protocol):
    """Where one rank's microbatches come from. Its length is their number in a pass.

    Attributes:
        trains: False for an evaluation or a prediction.
        spans_epochs: whether one pass serves all the trainer's epochs.
        num_examples: the size of the data set.
    """

    trains: bool
    spans_epochs: bool
    num_examples: int

    def __len__(self) -> int: ...

    def begin(self) -> Hashable:
        """Get ready for a pass, and give the form of its batches. Each form is tried once."""

    def facts(self) -> Facts:
        """What all ranks must agree on before they train."""

    def examine(self, trial: Trial) -> Fault | None:
        """Try the model on examples of this feed."""

    def read(self, trial: Trial) -> Iterator[Sequence[Microbatch | None]]:
        """The microbatches in groups, with None for filler. No group is filler alone."""

    def record(self, state: TrainerState, control: TrainerControl) -> None:
        """Keep the position in the trainer's state."""


class MicrobatchLoader:
    """Tries the model, and then gives a feed's microbatches. It has the feed's attributes too.

    Attributes:
        kind: of the trainer's loss. It is known once iteration has started.
    """

    kind: LossKind
    _was_compared = False

    def __init__(self, trainer: transformers.Trainer, feed: Feed) -> None:
        self._trainer, self.feed = trainer, feed
        self._reading: Iterator[Microbatch] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("feed"), name)

    def __len__(self) -> int:
        return len(self.feed)

    def __iter__(self) -> Iterator[Microbatch]:
        if not self.feed.spans_epochs:
            yield from self._read()
            return
        while True:
            self._reading = self._reading or self._read()
            if (part := next(self._reading, None)) is None:
                return self.close()
            yield part

    def close(self) -> None:
        """End the workers, and discard what they have read ahead."""
        self._reading, self._was_compared = None, False

    def _read(self) -> Iterator[Microbatch]:
        trainer, feed = self._trainer, self.feed
        trial = trainer.trials.get(form := feed.begin(), Trial(trainer))
        if feed.trains and not self._was_compared and trainer.args.world_size > 1:
            # Before the trial, in which ranks with other data could wait for each other for ever.
            facts = {
                **feed.facts(),
                "the trainer's step": trainer.state.global_step,
                "gradient_accumulation_steps": trainer.args.gradient_accumulation_steps,
            }
            Ranks("world").check_start(facts, data_shard(trainer))
            self._was_compared = True
        if trainer.checks_model and form not in trainer.trials:
            trial.run(feed.examine)
        trainer.trials[form] = trial
        for parts in feed.read(trial):
            real = [part for part in parts if part is not None]
            donor = next((part for part in real if part.has_labels), real[0])
            self.kind = trial.kind or trial.assume_kind(donor)
            # All copies are made first, since training may change a microbatch in place.
            yield from [
                donor.stand_in() if part is None or (feed.trains and not part.has_labels) else part
                for part in parts
            ]


class Position(transformers.TrainerCallback):  # type: ignore[misc]
    """Lets the feed keep the trainer's state up to date, and marks the steps of torch_xla."""

    def on_substep_end(
        self, args: transformers.TrainingArguments, *others: object, **objects: object
    ) -> None:
        # XLA runs what it has recorded only when told to, which transformers leaves to the loader.
        if args.device.type == "xla":
            importlib.import_module("torch_xla").sync()

    def on_step_end(
        self,
        args: transformers.TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **objects: Any,
    ) -> None:
        self.on_substep_end(args)
        objects["train_dataloader"].feed.record(state, control)

    on_train_begin = on_step_end


def data_shard(trainer: transformers.Trainer) -> tuple[int, int]:
    """This rank's place among the trainer's data-parallel ranks, and their number."""
    args = trainer.args
    if trainer.get_sp_size() > 1 or args.n_gpu > 1:
        raise ValueError(
            "Sequence parallelism and DataParallel divide batches in ways of their own. Start "
            "one process a GPU, with torchrun, and without sequence parallelism."
        )
    if getattr(trainer, "is_fsdp_xla_v2_enabled", False):
        raise ValueError(
            "xla_fsdp_v2 shards batches in a loader of its own. Train without it, with one process "
            "a device, or write the loop with agnoload.adapters.torch.loader."
        )
    peers = trainer.get_tp_size() * trainer.get_cp_size()
    if args.world_size > peers and not args.average_tokens_across_devices:
        raise ValueError(
            "average_tokens_across_devices=False gives the wrong loss where ranks hold "
            "different numbers of tokens. Set it to True."
        )
    return args.process_index // peers, args.world_size // peers


def loader_options(args: transformers.TrainingArguments) -> dict[str, Any]:
    """The training arguments that are passed on to a `DataLoader`."""
    names = ("num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context")
    return {name: getattr(args, f"dataloader_{name}") for name in names}


def refuse_packing_in_context() -> NoReturn:
    raise ValueError(
        "Context parallelism drops the attention mask, so the examples of a packed row would see "
        "each other. Plan with bucket, turn a collator's packing and padding_free off, or train "
        "without context parallelism."
    )

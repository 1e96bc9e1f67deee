"""What the loaders need from a trainer's arguments and from its checkpoint."""

from typing import Any

from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

STATE_KEY = "agnoload"
"""Where the position in the data is kept, among the callbacks' states in trainer_state.json."""


def data_shard(trainer: transformers.Trainer) -> tuple[int, int]:
    """This rank's place among the trainer's data-parallel ranks, and their number."""
    args = trainer.args
    if trainer.get_sp_size() > 1 or args.n_gpu > 1:
        raise ValueError(
            "Sequence parallelism and DataParallel divide batches in ways of their own. Start "
            "one process a GPU, with torchrun, and without sequence parallelism."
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


def saved_state(args: transformers.TrainingArguments, checkpoint: str | bool | None) -> Any:
    """The position in the data that a checkpoint holds, or None if the run does not resume."""
    if args.ignore_data_skip:
        raise ValueError(
            "ignore_data_skip=True would repeat data after a resume. Leave it out: resuming "
            "reads no earlier data."
        )
    if not (folder := get_last_checkpoint(args.output_dir) if checkpoint is True else checkpoint):
        return None
    states = transformers.TrainerState.load_from_json(f"{folder}/trainer_state.json")
    if STATE_KEY not in states.stateful_callbacks:
        raise ValueError(
            "The checkpoint was not written by agnoload's Trainer, so its step says nothing "
            "about these batches. Load its weights, and train without resume_from_checkpoint."
        )
    return states.stateful_callbacks[STATE_KEY]

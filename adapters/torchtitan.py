"""A data loader for torchtitan's config: `config.dataloader = DataLoader.Config(data=...)`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from agnoload.adapters.call_stack import callers
from agnoload.adapters.fixed_shape import (
    StepSize,
    for_evaluation,
    for_training,
    hooks_of,
    most_segments,
    num_shards,
    shifted,
)
from agnoload.adapters.meter import Meter, Stats
from agnoload.adapters.reading import Place
from agnoload.adapters.torch import loader
from agnoload.adapters.torch.ranks import Group
from agnoload.batching.batches import Batch, Batches
from agnoload.config.batches import from_config
from agnoload.config.building import ConfigLike
from agnoload.views.loss import global_count
from agnoload.views.segments import planned

__all__ = ["TESTED_WITH", "DataLoader"]

TESTED_WITH = "0.4.0"

with hooks_of("torchtitan", TESTED_WITH):
    from torchtitan.components.data.collators import TextCollator
    from torchtitan.components.data.dataset import TextSequence
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import DatasetBuildContext, TrainingMicrobatch
    from torchtitan.components.loss import IGNORE_INDEX
    from torchtitan.components.validator import Validator
    from torchtitan.trainer import Trainer


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """The microbatches of a config. torchtitan builds it from a `DataLoader.Config`.

    It needs torchtitan's `Trainer` or `Validator`, so torchft's trainer is refused. One step of the
    plan is one update, however it is split among ranks, pipeline microbatches and gradient
    accumulation. All ranks have the same state and end together.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        data: ConfigLike
        """What `from_config` takes: a path, a URL or a mapping."""
        num_workers: int = 0
        """Processes that read ahead."""
        repeat: bool = False
        """torchtitan's validator sets this. It has no effect: the plan says how long it is."""
        _plans: dict[str, Batches] = field(default_factory=dict, repr=False, compare=False)
        """The validator builds a loader for each validation. They share the plan through this."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: object,
    ) -> None:
        self._config, self._rank, self._ranks = config, dp_rank, dp_world_size
        self._length, self._owner = max_context_length, _owner()
        self.max_num_documents = config.max_num_documents
        self._rows, left = divmod(num_tokens_per_microbatch, max_context_length)
        if left:
            raise ValueError(
                f"training.num_tokens_per_microbatch_per_dp_rank={num_tokens_per_microbatch} is no "
                f"whole number of rows. Make it a multiple of {max_context_length}, the "
                "max_context_length."
            )
        with hooks_of("torchtitan", TESTED_WITH):
            model = self._owner.config.model if isinstance(self._owner, Trainer) else None
            self._vocab_size = getattr(model, "vocab_size", None)
            depth = config.num_mtp_layers or len(getattr(model, "mtp_layers", None) or ())
            context = DatasetBuildContext(
                tokenizer=None,
                read_options=None,
                max_context_length=max_context_length,
                num_tokens_per_microbatch=num_tokens_per_microbatch,
                num_mtp_layers=depth,
            )
            self._collate = TextCollator.Config().build(context=context)
        self._place, self._stats = Place(self._batches(), 0), Meter().stats

    def _batches(self) -> Batches:
        data, plans = self._config.data, self._config._plans
        if isinstance(self._owner, Trainer):
            return from_config(data)
        with hooks_of("torchtitan", TESTED_WITH):
            owner, count = self._owner, self._microbatches()
            limit = owner.config.steps
        setting = "training.num_tokens_per_microbatch_per_dp_rank"
        size = self._size(count, f"{setting} on {self._ranks} ranks")
        if (key := repr((data, size, limit))) not in plans:
            plans[key] = for_evaluation(from_config(data), size, limit, "validator.steps")
        return plans[key]

    def _microbatches(self) -> int:
        """How many of them this rank takes for one step."""
        owner = self._owner
        if isinstance(owner, Trainer):
            return int(owner.gradient_accumulation_steps * owner.num_pp_microbatches)
        return owner.parallelism.num_pp_microbatches if owner.parallelism_context.pp_enabled else 1

    def _size(self, microbatches: int, setting: str) -> StepSize:
        rows = self._rows * microbatches * self._ranks
        return StepSize(rows, self._length, setting, "training.max_context_length")

    def __iter__(self) -> Iterator[TrainingMicrobatch]:
        # Only now has the trainer loaded its checkpoint.
        owner, stop = self._owner, None
        with hooks_of("torchtitan", TESTED_WITH):
            count = self._microbatches()
            if is_training := isinstance(owner, Trainer):
                done, total = owner.engine.num_completed_steps, owner.config.training.steps
        if is_training:
            size = self._size(count, "training.num_tokens_per_train_step")
            self._place = for_training(self._place, size, done, total, "training.steps")
            stop = self._place.step + total - done
        _check_documents(self._rows * most_segments(self._place, stop), self.max_num_documents)
        batches, shards = self._place.batches, num_shards(self._place, self._ranks)
        # Where the rows of a step do not divide among the ranks, several read a shard and share it.
        sharers = self._ranks // shards
        shard, share = divmod(self._rank, sharers)
        parts = range(share, count * sharers, sharers)
        split = partial(_split, parts=parts, length=self._length, vocab_size=self._vocab_size)
        steps = loader(
            batches.with_shard(shard, shards),
            self._place.step,
            transform=split,
            group=_peers(),
            num_workers=self._config.num_workers,
        )
        self._stats = steps.stats
        for microbatches, has_targets in steps:
            # torchtitan saves only between steps.
            self._place = Place(batches, self._place.step + 1)
            for arrays in microbatches:
                _check_documents(int((arrays["positions"] == 0).sum()), self.max_num_documents)
                microbatch = self._collate([TextSequence(**arrays)])
                if is_training and not has_targets:  # torchtitan would divide 0 by 0, and stop.
                    microbatch.loss_token_counts.fill_(1)
                yield microbatch

    def stats(self) -> Stats:
        """Totals since training began, as the PyTorch loader's `stats` gives them."""
        return self._stats()

    def state_dict(self) -> dict[str, str]:
        """One text, since the checkpointer loads only the keys that a fresh loader's state has."""
        return {"agnoload": json.dumps(self._place.state())}

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        self._place = self._place.resumed(json.loads(state_dict["agnoload"]))


def _owner() -> Any:
    """The trainer or validator that is building a loader.

    torchtitan does not tell a loader how many microbatches make a step, nor how many steps it will
    take. Copies of those settings could be out of date, so they are read from the caller.
    """
    for frame in callers():
        if isinstance(caller := frame.f_locals.get("self"), Trainer | Validator):
            return caller
    raise ValueError(
        f"This loader must be built by a Trainer or a Validator, as in torchtitan {TESTED_WITH}. "
        "Set it as config.dataloader. For a loop of your own, use agnoload.adapters.torch.loader."
    )


def _peers() -> Group:
    """A group that leaves each rank's shard as it is, and has all ranks compare their plans."""
    if dist.get_backend() == "fake":  # torchtitan's dry run, whose other ranks do not exist
        return "self"
    return DeviceMesh("cpu", [dist.get_rank()], _init_backend=False)


def _split(
    batch: Batch, parts: range, length: int, vocab_size: int | None
) -> tuple[list[Batch], bool]:
    """The given parts of the rows, each as one sequence, and whether any rank has a target.

    The loader's `microbatches=` needs rows that divide evenly. Here a part may be short or empty.
    """
    rows = shifted(batch, length, vocab_size)
    arrays = {
        "input_ids": rows["inputs"],
        "labels": np.where(rows["has_loss"], rows["targets"].astype(np.int64), IGNORE_INDEX),
        "positions": rows["positions"],
    }
    every = np.array_split(np.arange(len(rows["inputs"])), len(parts) * parts.step)
    sequences = [
        {key: x[own][rows["segment_ids"][own] > 0].astype(np.int64) for key, x in arrays.items()}
        for own in map(every.__getitem__, parts)
    ]
    return sequences, bool(global_count(batch, planned(batch, None), None, "num_next_tokens"))


def _check_documents(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise ValueError(
            f"max_num_documents={limit}, but a microbatch can hold {count}. Raise it, or plan with "
            "pack and a lower max_segments."
        )
